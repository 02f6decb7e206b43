"""The layers from which the v8 networks are put together."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fitvision.nets.layers import Residual


class Conv(nn.Module):
    """A convolution that keeps the size at stride 1, BatchNorm, and SiLU unless ``linear``."""

    def __init__(
        self, inputs: int, width: int, kernel: int = 1, stride: int = 1, *, linear: bool = False
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, width, kernel, stride, kernel // 2, bias=False)
        self.norm = nn.BatchNorm2d(width)
        self.linear = linear

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(self.conv(x))
        return x if self.linear else F.silu(x, inplace=not x.requires_grad)


class C2f(nn.Module):
    """Chains pairs of convolutions on half of the channels, and merges every stage of that."""

    def __init__(self, inputs: int, width: int, n_pairs: int, residual: bool) -> None:
        super().__init__()
        half, pair = width // 2, Residual if residual else nn.Sequential
        self.enter = Conv(inputs, 2 * half)
        self.chain = nn.ModuleList(
            pair(Conv(half, half, 3), Conv(half, half, 3)) for _ in range(n_pairs)
        )
        self.merge = Conv((2 + n_pairs) * half, width)

    def forward(self, x: Tensor) -> Tensor:
        stages = [self.enter(x)]
        x = stages[0][:, stages[0].shape[1] // 2 :]
        for pair in self.chain:
            stages.append(x := pair(x))
        return self.merge(torch.cat(stages, 1))


class SPPF(nn.Module):
    """Merges a map with its maxima over three growing windows."""

    def __init__(self, inputs: int, width: int, window: int = 5, *, linear: bool = False) -> None:
        super().__init__()
        self.enter = Conv(inputs, inputs // 2, linear=linear)
        self.merge = Conv(4 * (inputs // 2), width)
        self.window = window

    def forward(self, x: Tensor) -> Tensor:
        stages = [self.enter(x)]
        for _ in range(3):
            stages.append(F.max_pool2d(stages[-1], self.window, 1, self.window // 2))
        return self.merge(torch.cat(stages, 1))


class Concat(nn.Module):
    """Joins maps along their channels."""

    def forward(self, maps: list[Tensor]) -> Tensor:
        return torch.cat(maps, 1)
