"""A linear layer on each sample's features, or the user's module as it is."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn

from fitvision._data.batching.batches import Examples
from fitvision._models.blueprints import Blueprint, Head, Request
from fitvision._models.families import Options, Shape, Weights
from fitvision._models.families.fast import Fast
from fitvision._models.families.small import Cnn, Mlp
from fitvision._models.families.user import UserModule
from fitvision._models.families.yolo import Yolo
from fitvision._parameters.settings import Model
from fitvision._utils.modules import put
from fitvision.checkpoint.matching import copy_matching
from fitvision.nets import Architecture, BuiltIn, backbones
from fitvision.nets.built_in import renamed_for
from fitvision.nets.stages import head_of

SMALL_IMAGE_PIXELS = 64 * 64
_CALIBRATION_VALUES = 1 << 20


@dataclass
class LinearHead(Head):
    """Unless it ``trains``, a network needs published weights, and keeps its last layer."""

    trains: bool = True

    task, families = "classify", (UserModule, Mlp, Cnn, Yolo, Fast)
    choices = ("auto", "fast", "mlp", "cnn")

    def default(self, request: Request) -> tuple[str, str, Options]:
        shape, pretrained = _seen_shape(request), request.settings.pretrained
        if len(shape) == 1 and pretrained and not self.trains:
            raise ValueError("Pretrained networks take images, and X has feature rows. Reshape X.")
        if len(shape) == 1:
            return "mlp", "mlp", {}
        photos = math.prod(shape[1:]) > SMALL_IMAGE_PIXELS and shape[0] in (1, 3)
        suited = pretrained and (photos or pretrained != "auto" or not self.trains)
        return backbones.DINOV2 if suited else "cnn", "cnn", {}

    def renames_weights(self, model: Model) -> bool:
        return not callable(model)

    def inherit(self, earlier: Architecture, source: object) -> Options:
        if (task := earlier.options.get("task", self.task)) != self.task:
            raise ValueError(f"{source} holds a {task} model. Set model to what should be trained.")
        return dict(earlier.options)

    def complete(self, draft: Blueprint, request: Request) -> Blueprint:
        shape, options = input_shape(draft, request), draft.options
        if draft.family.built_in and len(shape) == 3 and (earlier := draft.earlier_shape):
            kept = request.settings.image_size in ("auto", None)
            shape = earlier if kept else (earlier[0], *shape[1:])
        if self.trains and draft.start is None and not request.partial:
            options = {**options, **draft.family.options_from_scratch(shape)}
        return replace(draft, shape=shape, options=options)

    def build(self, blueprint: Blueprint, n_outputs: int, classes: Sequence[object]) -> nn.Module:
        net, weights = super().build(blueprint, n_outputs, classes), blueprint.whole_weights or {}
        if isinstance(net, BuiltIn) and blueprint.start is not None:
            for parameter in net.head.parameters():  # so that its first gradients harm nothing
                nn.init.zeros_(parameter)
        if blueprint.family.keeps_classes and "head.1.bias" in weights and classes:
            put(net, {name: weights[name] for name in ("head.0.mean", "head.0.std")})
            blueprint.keep_known(net, ["head.1.weight", "head.1.bias"], classes)
        return net

    def transfer(
        self, net: nn.Module, weights: Weights, blueprint: Blueprint, classes: Sequence[object]
    ) -> None:
        built_in, in_folder = blueprint.family.built_in, os.path.isdir(str(blueprint.source))
        new_head = (in_folder or blueprint.earlier) if built_in else (in_folder and self.trains)
        head = next(name for name, module in net.named_modules() if module is head_of(net))
        names = {*net.state_dict(), *weights} if new_head and head else ()
        leave = [name for name in names if name.startswith(f"{head}.")]
        copy_matching(renamed_for(net, weights), net, blueprint.source, leave)

    def calibrate(self, net: nn.Module, blueprint: Blueprint, train: Examples) -> None:
        def images() -> Tensor:
            step = -(-len(train) * math.prod(blueprint.shape) // _CALIBRATION_VALUES)
            return next(train.read([train.rows[::step]])).inputs

        blueprint.family.calibrate(net, blueprint.whole_weights or {}, images)


def _seen_shape(request: Request) -> Shape:
    """Give the typical sample's shape. A built-in network leaves out an alpha that says nothing."""
    seen = request.seen
    dropped = seen.opaque and not callable(request.settings.model)
    return (3, *seen.shape[1:]) if dropped else seen.shape


def input_shape(draft: Blueprint, request: Request) -> Shape:
    """Give the shape in which the network takes a whole sample."""
    family, shape, image_size = draft.family, _seen_shape(request), request.settings.image_size
    if len(shape) == 1:
        if not family.takes_rows:
            raise ValueError(
                f"model={draft.model!r} takes images, and X has feature rows. Reshape X."
            )
        if image_size not in ("auto", None):
            raise ValueError(f"image_size={image_size!r} needs images, and X has feature rows.")
        return shape
    if size := request.given_size:
        family.check_size(size, image_size)
    size = size or family.automatic_size(str(draft.model), shape, request.most_side)
    return 3 if family.prefers_rgb and shape[0] == 1 else shape[0], *size
