"""The head that remembers good images: its input, and what it takes from earlier weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import nn

from fitvision._models.blueprints import Blueprint, Head, Request
from fitvision._models.families import Options, Weights, scaled_size
from fitvision._models.families.small import Cnn, Identity
from fitvision._models.linear_head import input_shape
from fitvision._tasks.anomaly.scale import SIDE
from fitvision.checkpoint.matching import copy_matching
from fitvision.nets import anomaly, backbones
from fitvision.nets.built_in import renamed_for
from fitvision.structures.letterbox import Size


@dataclass
class AnomalyHead(Head):
    """The network is sized for any ``tile``, and not for the images. ``most`` bounds its side."""

    level: str
    tile: Size | None = None
    most: int = SIDE

    task, families = "anomaly", (Identity, Cnn)
    choices = ("auto", "cnn", anomaly.IDENTITY)

    def default(self, request: Request) -> tuple[str, str, Options]:
        name = backbones.DINOV2 if len(request.seen.shape) == 3 else anomaly.IDENTITY
        return name, name, {}

    def renames_weights(self, model: object) -> bool:
        return not callable(model)

    def complete(self, draft: Blueprint, request: Request) -> Blueprint:
        seen, family = request.seen, draft.family
        if self.tile:
            seen = replace(seen, shape=(seen.shape[0], *map(min, self.tile, seen.shape[1:])))
        shape = input_shape(draft, replace(request, seen=seen, most_side=self.most))
        if len(shape) == 3 and request.settings.image_size == "auto":
            if draft.earlier_shape:
                shape = draft.earlier_shape
            elif math.prod(shape[1:]) > 4 * self.most**2:  # as the user's module would get
                shape = (shape[0], *scaled_size(shape, 2 * self.most, family.multiple))
        whole = len(shape) == 1 or draft.model == anomaly.IDENTITY
        options = {**draft.options, "task": self.task, "level": "image" if whole else self.level}
        return replace(draft, shape=shape, options=options)

    def transfer(
        self, net: nn.Module, weights: Weights, blueprint: Blueprint, classes: Sequence[object]
    ) -> None:
        state, given = net.state_dict(), renamed_for(net, weights)
        unused = {
            name for name in (*given, *state) if name.startswith("head.") or name not in state
        }
        copy_matching(given, net, blueprint.source, unused)
