"""The networks of timm, and DINOv2 among them."""

from __future__ import annotations

from torch import nn

from fitvision._models.families.base import Family, Options, Shape
from fitvision._parameters.settings import Model
from fitvision.nets import BuiltIn, backbones, fast

_BASE_WORK = 3.6  # times the small network's


class Timm(Family):
    """Any network that timm has registered."""

    general, publishes, prefers_rgb = True, True, True

    def claims(self, model: Model) -> bool:
        return isinstance(model, str) and backbones.is_name(model)

    def describe(self, model: Model, task: str) -> tuple[Model, Options]:
        backbones.configuration(str(model))  # which refuses an unknown tag
        return super().describe(model, task)

    def fixed_size(self, name: str, shape: Shape) -> Shape | None:
        described = backbones.configuration(name)
        return tuple(described.input_size[1:]) if described.fixed_input_size else None

    def usual_side(self, name: str, side: float, most: float) -> float:
        return min(max(side, self.least_side), backbones.configuration(name).input_size[1])


class Dinov2(Timm):
    multiple, head_first, rival = backbones.DINOV2_PATCH, True, fast.NAME

    def claims(self, model: Model) -> bool:
        return isinstance(model, str) and "dinov2" in model and super().claims(model)

    def larger(self, name: str) -> str:
        return backbones.DINOV2_BASE

    def flops_a_pixel(self, name: str) -> float:
        return backbones.DINOV2_FLOPS_A_PIXEL * (1 if "small" in name else _BASE_WORK)

    def fixed_size(self, name: str, shape: Shape) -> None:
        return None

    def usual_side(self, name: str, side: float, most: float) -> float:
        return min(max(side, 112), most)

    def check_size(self, size: Shape, image_size: object) -> None:
        if min(size) < self.multiple:
            raise ValueError(
                f"image_size={image_size!r} is below DINOv2's patch of {self.multiple} pixels."
            )

    def frozen_stages(self, net: nn.Module, n_stages: int) -> int:
        default = isinstance(net, BuiltIn) and net.architecture.name in backbones.DINOV2_COPIES
        return n_stages if default else super().frozen_stages(net, n_stages)
