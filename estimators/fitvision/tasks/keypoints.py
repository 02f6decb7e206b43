"""Reading keypoints from the outputs of a grid's cells."""

from __future__ import annotations

import torch
from torch import Tensor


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
