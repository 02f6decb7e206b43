"""The settings that "auto" stands for."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fitvision._data.augment import images as augment
from fitvision._inference.runner import Net
from fitvision._parameters import Settings
from fitvision._tasks.setup import Setup

Augment = tuple[str, ...] | dict[str, float]  # names, or strengths
FINE_STAGES = 3  # of a real-time network, up to stride 8; their large maps cost most to train
DENSE_HEAD = 0.22  # a step of a head on the default network's maps, in forward passes
_MAY_FILL, _MAY_FILL_ON_MAPS = 10, 1.5  # times its automatic length, under max_time


@dataclass(frozen=True)
class Recipe:
    """Resolved settings. ``None`` leaves a rate or a decay to the user's optimizer factory."""

    epochs: int
    batch_size: int
    lr: float | None
    weight_decay: float | None
    optimizer: str
    schedule: str
    augment: Augment
    head_epochs: int = 0  # the first of the epochs, in which only the head trains


class Cost(NamedTuple):
    """What a run spends on each input, in forward passes of the whole network."""

    once: float  # on frozen features
    each_epoch: float

    def passes(self, epochs: int) -> float:
        return self.once + epochs * self.each_epoch

    def scoring_passes(self, epochs: int) -> float:
        """Give the same for an input that is validated on."""
        return min(self.once, 1) + epochs * min(self.each_epoch / 2, 1)


def batch_size_for(regime: str, n: int) -> int:
    """Give the automatic batch size."""
    if regime == "tune":
        return 32 if n >= 500 else 16
    if regime == "mlp":  # a small set is one batch, where weighting equals repeating
        return 128 if n < 20_000 else 256
    return 32 if n < 1000 else 64 if n < 10_000 else 128 if n < 40_000 else 256


def _epochs(regime: str, n: int, steps: int) -> int:
    if regime == "tune":
        return round(min(max(5 * math.sqrt(1500 / n), 3), 15))
    if regime == "cnn":
        return round(min(max(5 * math.sqrt(60_000 / n), 4), 40))
    least_epochs, least_steps, most_epochs = {
        "mlp": (10, 400, 100),
        "head": (10, 600, 100),
        "custom": (10, 500, 100),
    }[regime]
    return min(max(least_epochs, math.ceil(least_steps / steps)), most_epochs)


def _rates(optimizer: str, regime: str, n: int, *, one_epoch: bool) -> tuple[float, float]:
    """Give the rate and the decay. An MLP or a head has no other guard against overfitting."""
    lr, decay = 3e-3, 0.05
    if one_epoch:  # a constant rate, and no telling how large the whole set is
        lr, decay = 1e-3, 0.01
    elif regime == "mlp":
        lr, decay = 1e-2 if n < 5000 else 3e-3, min(800 / n, 2)
    elif regime == "head":
        decay = min(3000 / n, 2)
    if optimizer == "sgd":
        lr = 0.01 if regime in ("head", "tune") or one_epoch else 0.05
    return lr, 0.0 if optimizer in ("sgd", "adam") else decay  # these would add it to the gradient


def given(value: object, automatic: object) -> Any:
    """Give a parameter's value, or what stands for "auto"."""
    return automatic if isinstance(value, str) and value == "auto" else value


def length(settings: Settings, automatic: int, *, on_maps: bool = False) -> int:
    """Resolve ``epochs``. Under a time limit, a run may grow to fill it.

    A head ``on_maps`` that are kept hardly may, as it would learn them by heart.
    """
    most = 1 if settings.max_time is None else _MAY_FILL_ON_MAPS if on_maps else _MAY_FILL
    return int(given(settings.epochs, math.ceil(automatic * most)))


def _name(choice: object) -> str:
    if callable(choice):
        return "custom"
    return str(choice["name"] if isinstance(choice, dict) else choice)


def complete(
    settings: Settings,
    optimizer: str,
    rates: Callable[[str], tuple[float, float]],
    *,
    epochs: int,
    batch_size: int,
    augment: Augment,
) -> Recipe:
    """Resolve the optimizer, schedule, rate and decay. ``rates`` gives an optimizer's usual two."""
    optimizer = _name(given(settings.optimizer, optimizer))
    lr, decay = None, None
    if optimizer != "custom":
        lr, decay = rates(optimizer)
        # A step shrinks weights by rate × decay, which a higher rate must not make ruinous.
        decay *= min(1, lr / given(settings.lr, lr))
    lr, decay = given(settings.lr, lr), given(settings.weight_decay, decay)
    lr, decay = (None if value is None else float(value) for value in (lr, decay))
    schedule = _name(given(settings.schedule, "linear") or "constant")
    return Recipe(epochs, batch_size, lr, decay, optimizer, schedule, augment)


def for_whole_samples(setup: Setup[Net]) -> Recipe:
    """Give the recipe for a linear head. ``partial_fit`` gets one epoch at a constant rate.

    "auto" does not augment, since only a task can know that its targets stay the same.
    """
    settings, regime, n = setup.settings, setup.regime, len(setup.train)
    if setup.partial:
        settings = replace(settings, epochs=1, schedule=None)
    batch_size = int(given(settings.batch_size, batch_size_for(regime, n)))
    usual = _epochs(regime, n, math.ceil(n / batch_size / settings.accumulate))
    epochs = int(given(settings.epochs, usual)) if regime == "head" else length(settings, usual)
    return complete(
        settings,
        "muon" if regime == "cnn" else "adamw",
        functools.partial(_rates, regime=regime, n=n, one_epoch=setup.partial),
        epochs=epochs,
        batch_size=batch_size,
        augment=augment.parse(given(settings.augment, ()), images=setup.inputs.spec.is_image),
    )
