"""Contrastive denoising (Zhang et al., 2022): extra queries that start near the true boxes.

Their targets are known, so they teach the decoder from the first step, while Hungarian matching is
still unstable. Each group has two for every object: one that is near and must find it, and one that
is farther off and must find nothing.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from fitvision._utils.devices import send
from fitvision.nets.noisy_queries import NoisyQueries
from fitvision.structures import Batch
from fitvision.structures.objects import Objects

_WRONG_LABELS = 0.25


def noisy_queries(batch: Batch[Objects], n_classes: int, count: int) -> NoisyQueries:
    """Draw about ``count`` pairs of queries for each image, from the global generator."""
    given, x = batch.targets, batch.inputs
    places = np.arange(len(given)) - np.searchsorted(given.images, given.images)
    width = min(int(places.max(initial=0)) + 1, count)
    n_groups, kept = count // width, np.flatnonzero(places < width)
    objects = torch.full((len(x), n_groups, 2, width), -1)
    objects[given.images[kept], :, :, places[kept]] = torch.from_numpy(kept)[:, None, None]
    is_far = torch.arange(2)[:, None].expand_as(objects)

    # A last row stands for the padding, whose number is -1.
    corners = np.vstack([given.boxes / np.tile(x.shape[:1:-1], 2), [0.4, 0.4, 0.6, 0.6]])
    true_labels = torch.from_numpy(np.append(given.labels, 0)).long()[objects]
    is_wrong = torch.rand(objects.shape) < _WRONG_LABELS
    labels = torch.where(is_wrong, torch.randint(n_classes, objects.shape), true_labels)
    boxes = _jittered(torch.from_numpy(corners).to(x.dtype)[objects], is_far)

    is_near = (is_far == 0) & (objects >= 0)
    images, queries = is_near.flatten(1).nonzero().T
    parts = (
        *(values.flatten(1, 3) for values in (labels, boxes, objects >= 0)),
        torch.arange(n_groups).repeat_interleave(2 * width),
        torch.stack([images, queries, objects[is_near]]),
    )
    return NoisyQueries(*(send(part, x.device) for part in parts))


def _jittered(corners: Tensor, is_far: Tensor) -> Tensor:
    """Move each corner by up to half a side, or by a half to a whole. Gives centres and sides."""
    halves = ((corners[..., 2:] - corners[..., :2]) / 2).tile(2)
    signs = 2 * torch.randint(2, corners.shape) - 1
    moved = corners + signs * halves * (torch.rand(corners.shape) + is_far[..., None])
    first, second = moved.clamp(0, 1).chunk(2, -1)
    return torch.cat([(first + second) / 2, (second - first).abs()], -1)
