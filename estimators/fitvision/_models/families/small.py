"""The MLP and the CNN, which train from scratch, and no network at all."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, nn

from fitvision._models.families.base import Family, Options, Shape, Weights, scaled_size
from fitvision.nets import anomaly, small
from fitvision.nets.built_in import renamed_for
from fitvision.nets.layers import Whitening


class _Small(Family):
    has_backbone, small, least_side = False, True, 0
    most_side: int

    def automatic_size(self, name: str, shape: Shape, most: float) -> Shape:
        fits = shape[1] * shape[2] <= self.most_side**2
        return shape[1:] if fits else scaled_size(shape, self.most_side, 8)

    def frozen_stages(self, net: nn.Module, n_stages: int) -> int:
        return 0


class Mlp(_Small):
    """In float64, which it can afford, a row's result does not depend on the rows beside it."""

    names = ("mlp",)
    takes_rows, predicts_in_float64, most_side = True, True, 64


class Identity(Mlp):
    """No layers: a sample's values are its features."""

    names = (anomaly.IDENTITY,)


class Cnn(_Small):
    names, most_side = ("cnn",), 96

    def options_of(self, weights: Weights) -> Options:
        return small.options_of(weights)

    def options_from_scratch(self, shape: Shape) -> Options:
        return {"variant": small.WHITENED} if min(shape[1:]) >= small.LEAST_TO_HALVE else {}

    def calibrate(self, net: nn.Module, given: Weights, images: Callable[[], Tensor]) -> None:
        stem, scale = net.get_submodule("body.0"), net.get_submodule("scale")
        filters = renamed_for(net, given).get("body.0.0.weight")
        channels = len(scale.get_buffer("mean"))
        if isinstance(stem, Whitening) and (filters is None or filters.shape[1] != channels):
            stem.fit(scale(images()))
