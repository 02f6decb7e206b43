"""A network that is chosen but not yet built, and the interface of the heads that complete it."""

from __future__ import annotations

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from fitvision._data.batching.batches import Examples
from fitvision._data.images.spec import InputSpec, Survey
from fitvision._models.families import Family, Options, Shape, Weights
from fitvision._parameters.settings import Model, ModelSettings
from fitvision._utils.calling import wanted
from fitvision._utils.modules import copied
from fitvision.checkpoint import CheckpointError
from fitvision.checkpoint.matching import copy_matching
from fitvision.nets import Architecture, BuiltIn, backbones
from fitvision.nets.built_in import OWN_BACKBONE
from fitvision.nets.layers import Standardize
from fitvision.nets.weight_files import WeightFile

_MOST_CONTRAST = 8  # as a multiple of what starting weights expect


@dataclass(frozen=True)
class Request:
    """What a network is chosen for: the parameters, a survey of X, and the checked y.

    ``most_side`` bounds the default backbone's input, where it sees whole images.
    """

    settings: ModelSettings
    seen: Survey
    y: np.ndarray
    partial: bool = False  # more samples will follow
    most_side: float = 224

    @property
    def given_size(self) -> Shape | None:
        """``image_size`` as (height, width), unless it is "auto"."""
        size = self.settings.image_size
        if size is None or isinstance(size, str):
            return self.seen.shape[1:] if size is None else None
        return tuple(map(int, size if isinstance(size, tuple | list) else (size, size)))


@dataclass(frozen=True)
class Blueprint:
    """A network to build. ``model`` is a name, or the user's module or builder.

    ``start`` has the weights to begin with, which were read from ``source``.
    """

    family: Family
    model: Model
    options: Options = field(default_factory=dict)
    start: WeightFile | None = None
    source: object = None
    shape: Shape = ()
    padded_to: int | None = None  # images are letterboxed to a multiple of this, not stretched
    framing: Options = field(default_factory=dict)  # any changes to that, as fields of an InputSpec

    @property
    def earlier(self) -> Architecture | None:
        """The architecture that the starting weights are from, if they say."""
        return self.start.architecture if self.start else None

    @property
    def whole_weights(self) -> Weights | None:
        """The starting weights, if they are for the whole network and not just its backbone."""
        if self.start and (not self.family.has_backbone or "scale.mean" in self.start.weights):
            return self.start.weights
        return None

    @property
    def earlier_shape(self) -> Shape | None:
        """The (C, H, W) of the images that the starting weights took, if they say."""
        shape = self.earlier.input_shape if self.earlier else ()
        return shape if len(shape) == 3 else None

    def check_size(self) -> None:
        """Refuse an input that is over a built-in network's limit, before any is decoded."""
        if self.family.built_in:
            self._architecture(0)

    def _architecture(self, n_outputs: int) -> Architecture:
        name = self.model if isinstance(self.model, str) else OWN_BACKBONE
        return Architecture(name, self.shape, n_outputs, self.options)

    def create(self, n_outputs: int) -> nn.Module:
        """Build the network from the global generator, with any weights for its backbone."""
        weights = self.start.weights if self.start and self.whole_weights is None else None
        if not self.family.built_in:
            return own_module(self.model, self.shape, n_outputs)
        architecture = self._architecture(n_outputs)
        if not isinstance(self.model, str):
            backbone = own_module(self.model, self.shape, n_outputs)
            backbone.to("cpu", torch.float32)  # as it is probed
            if weights is not None:
                copy_matching(weights, backbone, self.source)
            return self.family.build(architecture, backbone=backbone)
        if weights is None:
            return self.family.build(architecture)
        try:
            net = self.family.build(architecture, weights)
        except (RuntimeError, KeyError) as error:
            raise CheckpointError(
                f"The weights in {self.source} do not fit {self.model}. Set model to the "
                f"architecture that they belong to. {str(error)[:300]}"
            ) from None
        net.use_published_scale()
        return net

    def fit_scaling(
        self, net: nn.Module, spec: InputSpec, batches: Iterable[tuple[Tensor, Tensor | None]]
    ) -> None:
        """Standardise by these weighted batches, unless the weights bring a scaling that suits."""
        if not isinstance(net, BuiltIn) or (self.family.built_in and callable(self.model)):
            return  # a user's backbone gets the values that it would get on its own
        if self.whole_weights is None:
            inherits = self.start is not None and spec.in_unit_range and not spec.is_dark
        else:
            inherits = len(self.whole_weights.get("scale.mean", ())) == spec.shape[0]
        if not inherits:
            net.scale.fit(batches)
        elif spec.is_image and spec.family != "uint8":
            _adapt_scaling(net.scale, spec, batches)

    @torch.no_grad()
    def keep_known(self, net: nn.Module, names: list[str], classes: Sequence[object]) -> None:
        """In these tensors, which have a row for each class, give known classes their own."""
        assert self.start is not None
        numbers = {str(label): number for number, label in enumerate(self.start.classes or ())}
        rows = [row for row, label in enumerate(classes) if str(label) in numbers]
        theirs, state = [numbers[str(classes[row])] for row in rows], net.state_dict()
        for name in names if rows else ():
            state[name][rows] = self.start.weights[name][theirs].to(state[name].dtype)


class Head(ABC):
    """What a task puts on a family's network. It decides the default model and the input size."""

    task: str  # its row in the table of tasks, which names the network
    families: tuple[type[Family], ...]  # those that it goes on, besides the general ones
    choices: tuple[str, ...]  # for the error about an unknown model

    def suits(self, family: Family) -> bool:
        return family.general or type(family) in self.families

    def default(self, request: Request) -> tuple[str, str, Options]:
        """Give the name that "auto" stands for, the one to train from scratch, and options."""
        return backbones.RESNET18, backbones.RESNET18, {}

    def unknown(self, model: Model) -> str:
        return backbones.not_a_name(model, *self.choices)

    def as_weights(self, model: Model) -> WeightFile | None:
        """Give the weights of a ``model`` that is a whole network with this head."""
        return None

    def renames_weights(self, model: Model) -> bool:
        """Tell whether a foreign checkpoint's tensors should get our networks' names."""
        return True

    def inherit(self, earlier: Architecture, source: object) -> Options:
        """Give the options that ``model="auto"`` takes over from a saved network."""
        return {}

    @abstractmethod
    def complete(self, draft: Blueprint, request: Request) -> Blueprint:
        """Add the input's shape and the head's own options."""

    @abstractmethod
    def transfer(
        self, net: nn.Module, weights: Weights, blueprint: Blueprint, classes: Sequence[object]
    ) -> None:
        """Copy a whole network's weights, but for the parts of the head that start anew."""

    def build(self, blueprint: Blueprint, n_outputs: int, classes: Sequence[object]) -> nn.Module:
        """Build the network, with its starting weights."""
        net = blueprint.create(n_outputs)
        if blueprint.whole_weights is not None:
            self.transfer(net, blueprint.whole_weights, blueprint, classes)
        return net

    def calibrate(self, net: nn.Module, blueprint: Blueprint, train: Examples) -> None:  # noqa: B027
        """Fit what the loop does not train to the training images."""

    def start_classes(  # noqa: B027
        self, net: nn.Module, blueprint: Blueprint, classes: Sequence[object], train: Examples
    ) -> None:
        """Prepare the outputs of the classes that the starting weights lack."""


def _adapt_scaling(
    scale: Standardize, spec: InputSpec, batches: Iterable[tuple[Tensor, Tensor | None]]
) -> None:
    """Change a scaling that came with the weights, if they would see black or glare under it."""
    fitted = copied(scale)
    fitted.fit(batches)
    if scale.mean.any() or (scale.std != 1).any():
        if not 1 / _MOST_CONTRAST < float((fitted.std / scale.std).mean()) < _MOST_CONTRAST:
            scale.load_state_dict(fitted.state_dict())
    elif spec.highest > 0 and (spec.is_dark or not spec.in_unit_range):  # the weights take 0…1
        scale.std.fill_(spec.highest / spec.divisor)
    elif 0 < (bright := float((fitted.mean + 3 * fitted.std).max())) < 1 / _MOST_CONTRAST:
        scale.std.fill_(bright)  # a few hot pixels chose the divisor


def own_module(model: Model, shape: Shape, n_outputs: int) -> nn.Module:
    """Copy the user's module, or call their builder with the sizes that it names."""
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("model is TorchScript, which cannot be copied to train. Pass its source.")
    if isinstance(model, nn.Module):
        return copied(model)
    assert callable(model)
    offered = {
        **dict.fromkeys(("n_outputs", "n_classes", "num_classes"), n_outputs),
        **{"input_shape": shape, "in_channels": shape[0], "n_features": math.prod(shape)},
    }
    sizes = wanted(model, offered)
    try:
        inspect.signature(model).bind(**sizes)
    except TypeError as error:
        raise TypeError(
            f"model cannot be called: {error}. A builder may name any of {', '.join(offered)}; "
            "fix its other arguments with functools.partial."
        ) from None
    net = model(**sizes)
    if not isinstance(net, nn.Module):
        raise TypeError(f"model gave a {type(net).__name__}. It must build a torch.nn.Module.")
    return copied(net)  # a builder may hand out layers that the caller still holds
