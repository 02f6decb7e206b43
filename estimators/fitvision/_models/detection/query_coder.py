"""The losses and decoding of detection transformers, whose queries each find one object."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fitvision._models.detection.assignment import focal_cost, hungarian, overlaps
from fitvision._models.detection.coders import ObjectCoder, annotated_at
from fitvision._models.detection.denoising import noisy_queries
from fitvision._models.detection.postprocessing import PostProcessor
from fitvision._utils.devices import send, sent_like
from fitvision.nets.detrs import QueryNet, QueryOutputs
from fitvision.nets.noisy_queries import NoisyQueries
from fitvision.structures import Batch
from fitvision.structures.objects import Objects

_NO_OBJECT_WEIGHT = 0.1  # in DETR's cross-entropy
_NEGATIVE_WEIGHT = 0.75  # in the varifocal loss


def scores_of(outputs: QueryOutputs) -> Tensor:
    """Give the classes' probabilities."""
    if outputs.background is None:
        return outputs.logits.sigmoid()
    return torch.cat([outputs.logits, outputs.background], 3).softmax(3)[..., :-1]


def true_boxes(objects: Objects, like: Tensor) -> Tensor:
    """Give the objects' centres and sides, in pixels."""
    low, high = sent_like(like, objects.boxes).chunk(2, 1)
    return torch.cat([(low + high) / 2, high - low], 1)


class _Truth(NamedTuple):
    """A batch's objects on the device. ``boxes`` are in shares of the input's ``size``."""

    given: Objects
    size: Tensor
    boxes: Tensor
    images: Tensor
    labels: Tensor

    @classmethod
    def of(cls, batch: Batch[Objects], like: Tensor) -> _Truth:
        given, (height, width) = batch.targets, batch.inputs.shape[2:]
        size = sent_like(like, [width, height] * 2)
        images, labels = (
            send(torch.from_numpy(values).long(), like.device)
            for values in (given.images, given.labels)
        )
        return cls(given, size, true_boxes(given, like) / size, images, labels)


class QueryCoder(ObjectCoder[QueryOutputs]):
    """Hungarian matching, and no non-maximum suppression. Losses are averaged over the sets."""

    GAINS: ClassVar[dict[str, float]] = {"cls": 1.0, "box": 5.0, "giou": 2.0, "denoising": 1.0}

    def hints(self, net: nn.Module, batch: Batch[Objects]) -> NoisyQueries | None:
        assert isinstance(net, QueryNet)
        if not (net.training and net.n_denoising):
            return None
        return noisy_queries(batch, net.architecture.n_outputs, net.n_denoising)

    def losses(self, outputs: QueryOutputs, batch: Batch[Objects]) -> dict[str, Tensor]:
        truth = _Truth.of(batch, outputs.logits)
        scores = scores_of(outputs).detach().transpose(2, 3)[:, truth.images, truth.labels]
        costs = focal_cost(scores) if outputs.background is None else -scores
        boxes = outputs.boxes[:, truth.images] / truth.size
        sets, objects, queries = hungarian(costs, boxes, truth.boxes, truth.given.images)
        total = len(outputs.logits) * max(len(truth.given), 1)
        matched = sets, truth.images[objects], queries
        losses = self._of_matches(outputs, truth, matched, objects, total)
        if outputs.denoised is not None:
            losses |= self.with_gains({"denoising": self._denoising(*outputs.denoised, truth)})
        return losses

    def _denoising(self, noisy: NoisyQueries, outputs: QueryOutputs, truth: _Truth) -> Tensor:
        n_sets, n_matches = len(outputs.logits), noisy.matches.shape[1]
        sets = torch.arange(n_sets, device=truth.images.device)[:, None].expand(-1, n_matches)
        images, queries, objects = noisy.matches.repeat(1, n_sets)
        matched, total = (sets.flatten(), images, queries), n_sets * max(n_matches, 1)
        losses = self._of_matches(outputs, truth, matched, objects, total, noisy.real)
        return torch.stack([*losses.values()]).sum()

    def _of_matches(
        self,
        outputs: QueryOutputs,
        truth: _Truth,
        matched: tuple[Tensor, ...],
        objects: Tensor,
        total: int,
        counted: Tensor | float = 1.0,
    ) -> dict[str, Tensor]:
        """Give the losses, where the ``matched`` sets, images and queries find these objects."""
        logits, labels, wanted = outputs.logits, truth.labels[objects], truth.boxes[objects]
        boxes = outputs.boxes[matched] / truth.size
        iou, generalized = overlaps(boxes, wanted)
        weights = logits.new_ones(logits.shape[:3]) * counted
        if self.class_weights:
            weights[matched] = sent_like(logits, self.class_weights)[labels]
        annotated = _annotated(truth.given, outputs, matched)
        if outputs.background is None:
            errors = _varifocal(logits, (*matched, labels), iou.detach(), annotated) / total
        else:
            with_background = torch.cat([logits, outputs.background], 3)
            errors = _cross_entropy(with_background, matched, labels, annotated)
        losses = {
            "cls": (weights * errors).sum(),
            "box": (boxes - wanted).abs().sum() / total,
            "giou": (1 - generalized).sum() / total,
        }
        return self.with_gains(losses)

    def decode(self, outputs: QueryOutputs) -> tuple[Tensor, ...]:
        scores, boxes = scores_of(outputs)[-1], outputs.boxes[-1]
        if outputs.background is None:
            # A query may then be of several classes, so the candidates are the best such pairs.
            n_queries, n_classes = scores.shape[1:]
            best, pairs = scores.flatten(1).topk(n_queries)
            boxes = boxes.gather(1, (pairs // n_classes)[..., None].expand(-1, -1, 4))
            classes = torch.arange(n_classes, device=pairs.device)
            scores = best[..., None] * ((pairs % n_classes)[..., None] == classes)
        return (torch.cat([boxes, scores], 2).transpose(1, 2),)

    def postprocessor(self, usual: PostProcessor) -> PostProcessor:
        return replace(usual, iou=None)


def _annotated(given: Objects, outputs: QueryOutputs, matched: tuple[Tensor, ...]) -> Tensor:
    """Mark with 1 the logits of the classes that were looked for, and all of a matched query's."""
    marks = torch.ones_like(outputs.logits)
    for index, boxes in enumerate(outputs.boxes.detach() if given.unannotated else ()):
        if (annotated := annotated_at(given, boxes[..., :2].to(marks.dtype))) is not None:
            marks[index] = annotated
    return marks.index_put(matched, marks.new_ones(()))


def _cross_entropy(
    logits: Tensor, matched: tuple[Tensor, ...], labels: Tensor, annotated: Tensor
) -> Tensor:
    """Give each query's part of a weighted mean, in which the last class is no object.

    A class that was not ``annotated`` is as right as no object is.
    """
    targets = labels.new_full(logits.shape[:3], logits.shape[3] - 1).index_put(matched, labels)
    weights = torch.where(targets == logits.shape[3] - 1, _NO_OBJECT_WEIGHT, 1.0)
    is_right = targets[..., None] == torch.arange(logits.shape[3], device=logits.device)
    is_right |= F.pad(annotated, (0, 1), value=1) == 0
    errors = -logits.log_softmax(3).masked_fill(~is_right, -torch.inf).logsumexp(3)
    return errors * weights / weights.sum()


def _varifocal(
    logits: Tensor, positives: tuple[Tensor, ...], iou: Tensor, annotated: Tensor
) -> Tensor:
    """Give each query's loss, which teaches a match's score its IoU."""
    targets = torch.zeros_like(logits).index_put(positives, iou)
    weights = (_NEGATIVE_WEIGHT * annotated * logits.detach().sigmoid() ** 2).index_put(
        positives, iou
    )
    return (weights * F.binary_cross_entropy_with_logits(logits, targets, reduction="none")).sum(3)
