"""What a family that finds objects supplies: its losses, decoding and post-processing."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from fitvision._models.detection.postprocessing import PostProcessor
from fitvision._utils.devices import send, sent_like
from fitvision.structures import Batch
from fitvision.structures.objects import Objects

Outputs = TypeVar("Outputs")


@dataclass(frozen=True)
class ObjectCoder(ABC, Generic[Outputs]):
    """Reads a network's raw outputs. ``sigmas`` has an entry for each keypoint, if there are any.

    ``gains`` weigh the losses, by the names in ``GAINS``, which has the usual ones. Any
    ``class_weights`` multiply the classification loss of the cells that predict an object.
    ``class_counts`` are the training set's objects of each class.
    """

    strides: Sequence[int]
    gains: Mapping[str, float]
    sigmas: Sequence[float] = ()
    class_weights: Sequence[float] = ()
    class_counts: Sequence[int] = ()

    GAINS: ClassVar[dict[str, float]]

    def hints(self, net: nn.Module, batch: Batch[Objects]) -> object:
        """Give any second argument of the network in a training step, made from the truth."""
        return None

    @abstractmethod
    def losses(self, outputs: Outputs, batch: Batch[Objects]) -> dict[str, Tensor]:
        """Give the weighted losses, by name."""

    @abstractmethod
    def decode(self, outputs: Outputs) -> tuple[Tensor, ...]:
        """Give (N, 4 + classes + extras, candidates), and then any mask prototypes.

        A candidate has its box's centre, width and height in pixels, class probabilities, and then
        mask coefficients, or each keypoint's pixels and any confidence. Export ends here.
        """

    def with_gains(self, losses: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Weigh the losses, and name them as the history does."""
        return {f"{name}_loss": self.gains[name] * loss for name, loss in losses.items()}

    def extra_weights(self, labels: Tensor, live: Tensor, like: Tensor) -> Tensor:
        """Give (objects, slots): how much more than once each cell's classification counts."""
        return (sent_like(like, self.class_weights)[labels, None] - 1) * live

    def postprocessor(self, usual: PostProcessor) -> PostProcessor:
        """Adapt the post-processor of the task's settings to the family."""
        return replace(usual, prototype_stride=self.strides[0] / 2)


def annotated_at(objects: Objects, points: Tensor) -> Tensor | None:
    """Mark (N, P, classes) with 1 where a class was looked for, unless all were everywhere.

    The ``points`` are (P, 2) pixels, or each image's own as (N, P, 2).
    """
    if (regions := objects.unannotated) is None:
        return None
    n, images = len(objects.windows), send(torch.from_numpy(regions.images), points.device)
    bounds, classes = sent_like(points, regions.bounds), sent_like(points, regions.classes)
    sides = (points.expand(n, -1, -1)[images, :, None] * bounds[:, None, :, :2]).sum(3)
    marks = (sides + bounds[:, None, :, 2] >= 0).all(2, keepdim=True) * classes[:, None]
    return (marks.new_zeros(n, *marks.shape[1:]).index_add_(0, images, marks) == 0).to(marks.dtype)


def points_of(values: Tensor, corners: Tensor, steps: Tensor, count: int) -> Tensor:
    """Turn (..., K · D) outputs into (..., K, D): pixels, and any visibility logit.

    An output of 1 is ``steps`` pixels from the cell's corner.
    """
    values = values.unflatten(-1, (count, values.shape[-1] // count))
    pixels = values[..., :2] * steps[..., None] + corners[..., None, :]
    return torch.cat([pixels, values[..., 2:]], -1)


def with_confidence(points: Tensor) -> Tensor:
    """Turn (N, cells, K, D) points into (N, cells, K · D), with probabilities for logits."""
    return torch.cat([points[..., :2], points[..., 2:].sigmoid()], 3).flatten(2)


def flat(maps: Sequence[Tensor]) -> Tensor:
    """Turn (N, C, H, W) maps, from fine to coarse, into (N, cells, C) in at least float32."""
    values = torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in maps], 1)
    return values.to(torch.promote_types(values.dtype, torch.float32))


def grid(
    maps: Sequence[Tensor], strides: Sequence[int], device: torch.device | str | None = None
) -> tuple[Tensor, Tensor]:
    """Give each cell's top left corner (cells, 2) as x and y, and its side (cells, 1)."""
    cells = []
    for level, stride in zip(maps, strides, strict=True):
        ranges = (torch.arange(n, device=device or level.device) for n in level.shape[2:])
        y, x = torch.meshgrid(*ranges, indexing="ij")
        cells.append(stride * torch.stack([x, y, torch.ones_like(x)], 2).flatten(0, 1).float())
    joined = torch.cat(cells)
    return joined[:, :2], joined[:, 2:]
