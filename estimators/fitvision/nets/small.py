"""The bodies that train from scratch: an MLP for rows, and a CNN for images."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor, nn

from fitvision._utils.messages import unknown
from fitvision.nets.layers import Residual, Whitening

_MLP_WIDTH, _CNN_FEATURES = 256, 128
_STAGE_WIDTHS = (64, 96, 128, 192, 256)
WHITENED = "whitened"
LEAST_TO_HALVE = 16  # pixels


def mlp(n_inputs: int) -> tuple[nn.Sequential, int]:
    """Give two hidden layers and their width.

    There is no dropout or BatchNorm, so a sample's weight acts exactly as repeating it does.
    """
    first = nn.Sequential(nn.Flatten(), nn.Linear(n_inputs, _MLP_WIDTH), nn.ReLU())
    second = nn.Sequential(nn.Linear(_MLP_WIDTH, _MLP_WIDTH), nn.ReLU())
    return nn.Sequential(first, second), _MLP_WIDTH


def _convolution(before: int, after: int, kernel: int, stride: int) -> list[nn.Module]:
    conv = nn.Conv2d(before, after, kernel, stride, padding=1, bias=False)
    return [conv, nn.BatchNorm2d(after), nn.ReLU(inplace=True)]


def cnn(
    channels: int, height: int, width: int, variant: str | None = None
) -> tuple[nn.Sequential, int]:
    """Give a CNN that halves its maps until they have about 4 × 4 cells, and its feature count.

    Strided convolutions do the halving, as on a CPU they learn more in a second than pooling.
    The ``variant`` "whitened" starts with a fixed layer.
    """
    if variant not in (None, WHITENED):
        raise ValueError(unknown("variant of the CNN", variant, [WHITENED]))
    halves = variant is not None or min(height, width) >= LEAST_TO_HALVE
    stages: list[nn.Sequential]
    if variant is None:
        stages = [nn.Sequential(*_convolution(channels, 32, *((4, 2) if halves else (3, 1))))]
        channels = 32
    else:
        stem = Whitening(channels)
        stages, channels = [stem], stem.width
    height, width = height // (1 + halves), width // (1 + halves)
    for index, stage_width in enumerate(_STAGE_WIDTHS):
        stages.append(nn.Sequential(*_convolution(channels, stage_width, 3, 2)))
        channels, height, width = stage_width, (height + 1) // 2, (width + 1) // 2
        if index and height * width <= 25:
            break
        stages[-1].append(Residual(*_convolution(channels, channels, 3, 1)))
    # In a small image the place of a feature tells much; in a photo it tells little.
    keeps_place = len(stages) <= 4
    last = nn.Sequential(
        nn.Identity() if keeps_place else nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(channels * height * width if keeps_place else channels, _CNN_FEATURES),
        nn.LayerNorm(_CNN_FEATURES),
        nn.ReLU(),
    )
    return nn.Sequential(*stages, last), _CNN_FEATURES


def options_of(weights: Mapping[str, Tensor]) -> dict[str, str]:
    """Tell the variant of the CNN that these weights are from."""
    names = {name.replace("body.network.", "body.", 1) for name in weights}
    whitened = "body.0.0.weight" in names and "body.0.1.weight" not in names  # no BatchNorm follows
    return {"variant": WHITENED} if whitened else {}
