"""What a family of networks answers for itself, so that no other code asks which it has."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar

from torch import Tensor, nn

from fitvision._data.batching.batches import Examples
from fitvision._models.detection.coders import ObjectCoder
from fitvision._models.detection.new_classes import fit_rows
from fitvision._models.detection.v8_coder import V8Coder
from fitvision._parameters.settings import Model, Settings
from fitvision._utils.documents import Json
from fitvision.nets import Architecture, BuiltIn, backbones, build, descriptions
from fitvision.nets.backbones import Weights
from fitvision.nets.layers import Whitening
from fitvision.nets.object_nets import ObjectNet
from fitvision.nets.stages import parameters_before
from fitvision.nets.weight_files import WeightFile
from fitvision.structures.letterbox import nearest_power

Shape = tuple[int, ...]
Options = dict[str, Json]  # of an Architecture, which saves them as JSON
_BACKBONE_RATE, _RATE_BY_STAGE = 0.3, 0.5


def scaled_size(shape: tuple[float, ...], side: float, multiple: int) -> Shape:
    """Give a size of about ``side`` squared pixels, in the proportions of ``shape`` up to 4:1."""
    stretch = math.sqrt(min(max(shape[2] / shape[1], 1 / 4), 4))
    return tuple(max(1, round(s / multiple)) * multiple for s in (side / stretch, side * stretch))


def rounded_up(size: Iterable[float], multiple: int) -> Shape:
    """Give the least positive multiples that hold the sides."""
    return tuple(multiple * max(math.ceil(side / multiple), 1) for side in size)


class Family:
    """A family of networks. The defaults suit a backbone that fitvision puts a head on."""

    names: ClassVar[tuple[str, ...]] = ()  # as an Architecture has them
    general = False  # it goes under any head, and not only under those that list it
    built_in = True  # rebuilt from an Architecture, and known to work in any layout and precision
    has_backbone = True  # a part whose weights may come on their own, and stay frozen
    publishes = False  # whether weights can be downloaded
    takes_rows = False
    prefers_rgb = False  # grey images are repeated over three channels
    small = False  # trained from scratch, by the recipe of its name
    real_time = False  # light enough to fine-tune on any set, and to keep a fused copy of
    layerwise_decay = True  # in fine-tuning, earlier stages get lower learning rates
    slow_statistics = False  # BatchNorm has a low momentum
    keeps_classes = False  # a classifier keeps the outputs of the classes that its weights know
    predicts_in_float64 = False
    head_first = False  # in fine-tuning, the head trains alone before any pretrained layer does
    rival: str | None = None  # a model that "auto" tries beside this default, if there is time
    warps_maps = False  # while its backbone is frozen, objects are augmented on the feature maps
    map_stride = 1  # of the coarsest of those maps
    grad_clip: float | None = None  # unless the parameter gives one
    if_nothing_found: str | None = None  # advice, for when many images all come out empty
    multiple, least_side = 16, 64  # of an automatic input size
    coder: ClassVar[type[ObjectCoder]] = V8Coder
    augmentation: ClassVar[Mapping[str, float] | None] = None  # its own "auto", for objects

    def claims(self, model: Model) -> bool:
        """Tell whether this value of the ``model`` parameter is of the family."""
        return isinstance(model, str) and model in self.names

    def describe(self, model: Model, task: str) -> tuple[Model, Options]:
        """Give the architecture's name, or the user's code, and any options."""
        return (str(model) if isinstance(model, str) else model), {}

    def check_trainable(self) -> None:
        """Refuse to go on training a network that only predicts."""

    def larger(self, name: str) -> str | None:
        """Name the network that "auto" takes in place of this default, if there is time."""
        return None

    def flops_a_pixel(self, name: str) -> float | None:
        """Give the work of a forward pass, if it is heavy enough to plan for."""
        return None

    def options_of(self, weights: Weights) -> Options:
        """Give the options that starting weights imply."""
        return {}

    def options_from_scratch(self, shape: Shape) -> Options:
        """Give the options for a new network that will see the whole training set."""
        return {}

    def fixed_size(self, name: str, shape: Shape) -> Shape | None:
        """Give the size for images of this typical shape, if the family leaves no choice."""
        return None

    def usual_side(self, name: str, side: float, most: float) -> float:
        """Give the input's side for classifying images of this typical ``side``."""
        return min(max(side, self.least_side), 224)

    def automatic_size(self, name: str, shape: Shape, most: float) -> Shape:
        """Resolve ``image_size="auto"`` for whole images."""
        if fixed := self.fixed_size(name, shape):
            return fixed
        side = self.usual_side(name, math.sqrt(shape[1] * shape[2]), most)
        coarse = shape[0], 1, nearest_power(shape[2] / shape[1], 4 / 3)
        return scaled_size(coarse if self.publishes else shape, side, self.multiple)

    def check_size(self, size: Shape, image_size: object) -> None:
        """Refuse an ``image_size`` that the networks cannot take."""

    def object_multiple(self, options: Options) -> int:
        """Give what the sides of an input for objects must be divisible by."""
        return descriptions.multiple_of(options.get("description"))

    def object_size(self, options: Options, usual: Shape) -> Shape:
        """Resolve ``image_size="auto"`` for objects, given the size that suits a dense head."""
        return usual

    def framing(self, options: Options) -> Options:
        """Give the fields of the input's spec by which published weights frame whole images."""
        return {}

    def published_weights(self, name: str, options: Options) -> WeightFile | None:
        weights = backbones.published_weights(name)
        return None if weights is None else WeightFile(weights)

    def sources(self, architecture: Architecture) -> dict[str, str | None]:
        """Name the published weights that a network starts from, each with any known licence."""
        return backbones.licences(architecture.name) if self.publishes else {}

    def title(self, architecture: Architecture) -> str:
        """Name a network for its user."""
        return architecture.name

    def build(
        self,
        architecture: Architecture,
        weights: Weights | None = None,
        backbone: nn.Module | None = None,
    ) -> BuiltIn:
        """Build a network offline, with a backbone's ``weights`` or on the user's ``backbone``."""
        return build(architecture, weights, backbone)

    def calibrate(self, net: nn.Module, given: Weights, images: Callable[[], Tensor]) -> None:
        """Fit any fixed layers that the ``given`` weights lack to some training images."""

    def class_layers(self, net: nn.Module) -> list[nn.Module]:
        """Give the layers of a network for objects that have a row for each class."""
        branches = net.get_submodule("head.classes").children()
        return [list(branch.modules())[-1] for branch in branches]

    def start_classes(
        self, net: ObjectNet, start: WeightFile, classes: Sequence[object], train: Examples
    ) -> None:
        """Give the classes that the starting weights lack a better start than a random one."""
        if 0 < len(new := start.lacks(classes)) < len(classes):
            fit_rows(net, self.class_layers(net)[: len(net.strides)], net.strides, new, train)

    def defaults(self, settings: Settings, n_samples: int) -> Options:
        """Give the parameters for which the family, and not the task, decides what "auto" is."""
        return {}

    def frozen_stages(self, net: nn.Module, n_stages: int) -> int:
        """Count the pretrained stages that stay frozen under a linear head."""
        return n_stages - max(1, n_stages // 4)

    def rate_scales(self, net: nn.Module, stages: list[nn.Module]) -> dict[nn.Parameter, float]:
        """Give the factors of the pretrained parameters' learning rates."""
        convolutional = any(isinstance(module, nn.BatchNorm2d) for module in net.modules())
        top = _BACKBONE_RATE if convolutional else _BACKBONE_RATE / 10
        scales: dict[nn.Parameter, float] = {}
        for depth, start in enumerate(reversed(stages) if self.layerwise_decay else ()):
            scale = top * _RATE_BY_STAGE ** (4 * depth / len(stages))
            scales.update(dict.fromkeys(parameters_before(net, start), scale))
        return scales

    def hidden_weights(self, net: nn.Module) -> list[nn.Parameter] | None:
        """List the weights for Muon, if they are not the usual ones."""
        listed = net.hidden_weights() if isinstance(net, BuiltIn) else None
        if listed is None and any(isinstance(module, Whitening) for module in net.modules()):
            return [p for p in net.parameters() if p.requires_grad and p.ndim > 1][:-1]
        return listed

    def inference_layout(self, net: nn.Module) -> tuple[bool, int | None]:
        return net.inference_layout() if isinstance(net, BuiltIn) else (False, None)
