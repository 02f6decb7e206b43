"""Bilinear resampling of images and feature maps by affine maps. Sizes are (width, height)."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fitvision._data.augment.images import on_device_of
from fitvision._utils.devices import capabilities

Size = Sequence[int] | np.ndarray


def _from_unit_square(width: int, height: int) -> np.ndarray:
    return np.array([[width / 2, 0, width / 2], [0, height / 2, height / 2], [0, 0, 1]])


def _grid(like: Tensor, maps: np.ndarray, before: Size, after: Size, cells: Size) -> Tensor:
    """Give where each cell comes from, as ``affine_grid`` does."""
    back = np.linalg.inv(maps @ _from_unit_square(*before))
    theta = on_device_of(like, (back @ _from_unit_square(*after))[:, :2])
    x, y = (on_device_of(like, (2 * np.arange(side) + 1) / side - 1) for side in cells)
    across = x[:, None] * theta[:, None, :, 0] + theta[:, None, :, 2]
    return across[:, None] + (y[:, None] * theta[:, None, :, 1])[:, :, None]


def warped(values: Tensor, maps: np.ndarray, before: Size, after: Size, cells: Size) -> Tensor:
    """Resample (N, C, h, w) values, with zeros outside them.

    They cover ``before`` pixels, which the (N, 3, 3) ``maps`` move. The result has ``cells``, and
    covers ``after`` pixels.
    """
    return F.grid_sample(values, _grid(values, maps, before, after, cells), align_corners=False)


def warped_features(values: Tensor, maps: np.ndarray, size: Size) -> Tensor:
    """Do the same for channels-last values with many channels, which keep their size.

    On a CPU, summing four whole rows of channels is several times as fast as ``grid_sample``.
    """
    n, channels, height, width = values.shape
    if not capabilities(values.device).host:
        return warped(values, maps, size, size, (width, height))
    sides = torch.tensor([width, height])
    places = ((_grid(values, maps, size, size, (width, height)) + 1) * sides - 1) / 2
    nearest = places.floor()[..., None, :] + torch.arange(2)[:, None]  # (N, h, w, 2, x and y)
    shares = (1 - (nearest - places[..., None, :]).abs()) * ((nearest >= 0) & (nearest < sides))
    columns, rows = nearest.long().clamp(min=0).minimum(sides - 1).unbind(4)
    rows = rows + height * torch.arange(n).view(n, 1, 1, 1)
    cells = (width * rows[..., :, None] + columns[..., None, :]).view(-1, 4)
    weights = (shares[..., :, None, 1] * shares[..., None, :, 0]).view(-1, 4)
    table = values.permute(0, 2, 3, 1).reshape(-1, channels)
    sums = F.embedding_bag(cells, table, per_sample_weights=weights, mode="sum")
    return sums.view(n, height, width, channels).permute(0, 3, 1, 2)
