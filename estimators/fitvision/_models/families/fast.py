"""``model="fast"``: a small pretrained network for real-time use, which is fine-tuned."""

from __future__ import annotations

from torch import nn

from fitvision._models.families.base import Family, Options
from fitvision._models.families.hybrid import HybridCoder
from fitvision.nets import Architecture, backbones, fast, mobilenet
from fitvision.nets.weight_files import WeightFile

_BACKBONE_RATE = 0.2


class FastCoder(HybridCoder):
    REFINED = 256


class Fast(Family):
    names, coder = (fast.NAME,), FastCoder
    publishes, prefers_rgb, real_time = True, True, True
    multiple = 32

    def published_weights(self, name: str, options: Options) -> WeightFile:
        return WeightFile(backbones.published_weights(mobilenet.PUBLISHED) or {})

    def sources(self, architecture: Architecture) -> dict[str, str | None]:
        return backbones.licences(mobilenet.PUBLISHED)

    def usual_side(self, name: str, side: float, most: float) -> float:
        return min(max(side, 96), 224)

    def frozen_stages(self, net: nn.Module, n_stages: int) -> int:
        return n_stages - 2  # those at stride 32 train

    def rate_scales(self, net: nn.Module, stages: list[nn.Module]) -> dict[nn.Parameter, float]:
        return dict.fromkeys(net.get_submodule("body").parameters(), _BACKBONE_RATE)

    def inference_layout(self, net: nn.Module) -> tuple[bool, int | None]:
        return True, super().inference_layout(net)[1]
