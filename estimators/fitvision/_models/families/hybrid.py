"""The default for objects and pixels. Heatmaps refine the boxes and keypoints of a v8 head."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from fitvision._models.detection import refinement
from fitvision._models.detection.coders import ObjectCoder
from fitvision._models.detection.refinement import Posterior
from fitvision._models.detection.v8_coder import V8Coder
from fitvision._models.families.base import Family, Options
from fitvision._utils.devices import sent_like
from fitvision.nets import Architecture, backbones, fast, hybrid
from fitvision.nets.hybrid import FINE_STRIDE, HybridOutputs
from fitvision.nets.weight_files import WeightFile
from fitvision.structures import Batch
from fitvision.structures.objects import Objects

_MOST_EMPHASIS = 10  # of a rare class, next to the commonest
# Training refines the truth, moved by these deviations. The head's own guesses would not do: on
# the training images they are far better than on new ones. A row has x1, y1, x2 and y2, or x and y.
_ERRORS = (
    (-1.4, 0.4, 1.4, -0.4),
    (-0.4, -1.4, 0.4, 1.4),
    (0.4, 1.4, -1.4, 0.4),
    (1.4, -0.4, -0.4, -1.4),
)


def _by_image(values: np.ndarray, images: np.ndarray, like: Tensor) -> Tensor:
    """Lay objects out as (N, M, ...) with zeros for padding, and repeat them for each error."""
    places = np.arange(len(images)) - np.searchsorted(images, images)
    table = np.zeros((len(like), places.max(initial=0) + 1, *values.shape[1:]))
    table[images, places] = values
    return sent_like(like, table.repeat(len(_ERRORS), 1))


def _mean_loss(posteriors: Iterable[Posterior], truth: Tensor, weights: Tensor) -> Tensor:
    losses = torch.stack([each.loss(truth[..., i]) for i, each in enumerate(posteriors)], 2)
    return (losses * weights).sum() / weights.expand_as(losses).sum().clamp(min=1)


def _means(posteriors: Iterable[Posterior]) -> Tensor:
    return torch.stack([posterior.mean for posterior in posteriors], 2)


def heatmaps_of(outputs: HybridOutputs) -> Tensor:
    dtype = torch.promote_types(outputs.heatmaps.dtype, torch.float32)
    return outputs.heatmaps.to(dtype).contiguous()


class HybridCoder(ObjectCoder[HybridOutputs]):
    """Reads the dense outputs as :class:`V8Coder` does, and refines what that finds."""

    GAINS: ClassVar[dict[str, float]] = {**V8Coder.GAINS, "edge": 1.0, "heatmap": 1.0}
    REFINED: ClassVar[int] = 2048  # cells of an image, the likeliest
    DENSE: ClassVar[type[V8Coder]] = V8Coder

    @property
    def _dense(self) -> V8Coder:
        """AP averages over classes, so each is emphasised by one over the root of its count."""
        plain = self.DENSE(self.strides, self.gains, self.sigmas, self.class_weights)
        if len(counts := np.array(self.class_counts)) < 2:
            return plain
        weights = counts.clip(min=counts.max() / _MOST_EMPHASIS**2) ** -0.5
        return replace(plain, emphasis=(weights * counts.sum() / (weights @ counts)).tolist())

    def losses(self, outputs: HybridOutputs, batch: Batch[Objects]) -> dict[str, Tensor]:
        objects, heatmaps = batch.targets, heatmaps_of(outputs)
        boxes = _by_image(objects.boxes, objects.images, heatmaps)
        real = _by_image(np.ones((len(objects), 1)), objects.images, heatmaps)
        errors = sent_like(boxes, _ERRORS).repeat(boxes.shape[1] // len(_ERRORS), 1)
        spreads = refinement.side_spreads(boxes)
        sides = refinement.sides(heatmaps, boxes + errors * spreads, spreads, FINE_STRIDE)
        losses = {"edge": _mean_loss(sides, boxes, real)}
        if objects.keypoints is not None:
            truth = _by_image(objects.keypoints, objects.images, heatmaps)
            spreads = refinement.point_spreads(boxes)
            rough = truth[..., :2] + (errors[:, :2] * spreads)[:, :, None]
            points = refinement.points(heatmaps[:, 4:], rough, spreads, FINE_STRIDE)
            labelled = (truth[..., 2:] > 0).expand_as(rough).flatten(2).to(truth.dtype)
            losses["heatmap"] = _mean_loss(points, truth[..., :2].flatten(2), labelled)
        return self._dense.losses(outputs.dense, batch) | self.with_gains(losses)

    def decode(self, outputs: HybridOutputs) -> tuple[Tensor, ...]:
        cells, *prototypes = self._dense.decode(outputs.dense)
        cells, n_classes = cells.transpose(1, 2), outputs.dense.classes[0].shape[1]
        count = torch.sym_min(cells.shape[1], self.REFINED)  # an exported file's cells vary
        best = cells[..., 4 : 4 + n_classes].amax(2).topk(count, 1).indices
        best = best[..., None].expand(-1, -1, cells.shape[2])
        refined = self._refined(cells.gather(1, best), heatmaps_of(outputs), n_classes)
        return cells.scatter(1, best, refined).transpose(1, 2), *prototypes

    def _refined(self, cells: Tensor, heatmaps: Tensor, n_classes: int) -> Tensor:
        middles, sizes, scores = cells[..., :2], cells[..., 2:4], cells[..., 4 : 4 + n_classes]
        boxes = torch.cat([middles - sizes / 2, middles + sizes / 2], 2)
        extras, spreads = cells[..., 4 + n_classes :], refinement.side_spreads(boxes)
        sides = list(refinement.sides(heatmaps, boxes, spreads, FINE_STRIDE))
        (low, high), scores = _means(sides).chunk(2, 2), refinement.rescored(scores, sides, sizes)
        if count := len(self.sigmas):
            rough, spreads = extras.unflatten(2, (count, -1)), refinement.point_spreads(boxes)
            points = _means(
                refinement.points(heatmaps[:, 4:], rough[..., :2], spreads, FINE_STRIDE)
            )
            extras = torch.cat([points.unflatten(2, (count, 2)), rough[..., 2:]], 3).flatten(2)
        return torch.cat([(low + high) / 2, (high - low).clamp(min=0), scores, extras], 2)


class Hybrid(Family):
    """DINOv2 with the first stages of ResNet-18, under a light head for objects or pixels."""

    names, coder = (hybrid.NAME,), HybridCoder
    publishes, prefers_rgb = True, True
    warps_maps, map_stride = True, hybrid.TOKEN_STRIDE
    head_first, rival = True, fast.NAME

    def flops_a_pixel(self, name: str) -> float:
        return backbones.DINOV2_FLOPS_A_PIXEL  # the CNN costs what the smaller patches would

    def published_weights(self, name: str, options: Options) -> WeightFile:
        weights: dict[str, Tensor] = {}
        for part, backbone in hybrid.PARTS.items():
            published = backbones.published_weights(backbone) or {}
            weights |= {f"{part}.{key}": tensor for key, tensor in published.items()}
        return WeightFile(weights)

    def sources(self, architecture: Architecture) -> dict[str, str | None]:
        return backbones.licences(*hybrid.PARTS.values())

    def rate_scales(self, net: nn.Module, stages: list[nn.Module]) -> dict[nn.Parameter, float]:
        scales, transformer = super().rate_scales(net, stages), net.get_submodule("body.vit")
        return scales | {p: scales[p] / 10 for p in transformer.parameters()}
