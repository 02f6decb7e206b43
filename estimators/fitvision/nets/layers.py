"""Layers that several networks share."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn


class Standardize(nn.Module):
    """Subtracts a mean and divides by a deviation, for each feature or channel (axis 1)."""

    mean: Tensor
    std: Tensor

    def __init__(self, n: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(n))
        self.register_buffer("std", torch.ones(n))

    def forward(self, x: Tensor) -> Tensor:
        shape = (-1, *[1] * (x.ndim - 2))
        return (x - self.mean.view(shape)) / self.std.view(shape)

    @torch.no_grad()
    def fit(self, batches: Iterable[tuple[Tensor, Tensor | None]]) -> None:
        """Take the statistics of batches of values, each with its samples' weights or ``None``."""
        total, origin = 0.0, None
        first, second = torch.zeros(2, len(self.mean), dtype=torch.float64)
        for values, weights in batches:
            x = values.cpu().double().reshape(len(values), len(self.mean), -1)
            # Sums about a sample keep their precision when the mean dwarfs the spread.
            origin = x[0, :, 0].clone() if origin is None else origin
            x = x - origin[:, None]
            w = x.new_ones(len(x)) if weights is None else weights.cpu().double()
            first += w @ x.mean(2)
            second += w @ x.square().mean(2)
            total += float(w.sum())
        assert origin is not None
        mean = origin + first / total
        std = (second / total - (first / total) ** 2).clamp(min=0).sqrt()
        constant = std <= 4 * torch.finfo(self.std.dtype).eps * mean.abs()
        self.mean.copy_(mean)
        self.std.copy_(torch.where(constant, mean.abs().clamp(min=1), std))


class Residual(nn.Sequential):
    """Adds its input to the output of its layers."""

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)
