"""What "auto" stands for in training a class for every pixel."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

import numpy as np
from torch import nn

from fitvision._tasks import recipes
from fitvision._tasks.setup import Setup
from fitvision._utils.messages import unknown

_AUGMENTATIONS = ("crop", "flip", "flip_vertical", "dropout")
_MOST_STEPS = 3000


def choose(setup: Setup[nn.Module]) -> recipes.Recipe:
    settings, n, frozen = setup.settings, len(setup.train), is_frozen(setup)
    can_crop = frozen or setup.family.real_time
    can_drop = frozen or setup.family.head_first
    automatic = ["flip", *["crop"] * can_crop, *["dropout"] * can_drop]
    names = _checked(recipes.given(settings.augment, automatic))
    if "crop" in names and setup.family.built_in and not can_crop:
        raise ValueError(
            "augment='crop' needs a frozen backbone, 'fast' or your own module. Leave it out."
        )
    if "dropout" in names and not can_drop:
        raise ValueError("augment='dropout' needs a frozen backbone, or DINOv2. Leave it out.")
    batch_size = int(recipes.given(settings.batch_size, 8 if "crop" in names else 4))
    steps = 110 * math.sqrt(_labelled_area(setup)) if can_crop else 75 * math.sqrt(n)
    steps, an_epoch = min(max(steps, 150), _MOST_STEPS), math.ceil(n / batch_size)
    epochs = math.ceil(max(steps, min(3 * an_epoch, _MOST_STEPS)) / an_epoch)
    return recipes.complete(
        settings,
        "muon" if setup.family.built_in else "adamw",
        functools.partial(_rates, built_in=setup.family.built_in),
        epochs=recipes.length(settings, epochs, on_maps=frozen),
        batch_size=batch_size,
        augment=names,
    )


def dropout_rate(setup: Setup[nn.Module]) -> float:
    """The fewer the labels, the sooner a decoder learns them by heart."""
    return float(np.clip(0.55 - 0.15 * np.log10(_labelled_area(setup)), 0.1, 0.7))


def _checked(augment: str | Iterable[str] | None) -> tuple[str, ...]:
    names = [augment] if isinstance(augment, str) else list(augment or ())
    for name in names:
        if name not in _AUGMENTATIONS:
            raise ValueError(unknown("augmentation", name, _AUGMENTATIONS))
    return tuple(name for name in _AUGMENTATIONS if name in names)


def is_frozen(setup: Setup[nn.Module]) -> bool:
    return setup.family.built_in and setup.regime == "head"


def _labelled_area(setup: Setup[nn.Module]) -> float:
    return setup.train.targets[setup.train.rows].labelled_area()


def _rates(optimizer: str, *, built_in: bool) -> tuple[float, float]:
    if optimizer == "sgd":
        return 0.02, 1e-4
    return 5e-3 if built_in else 2e-3, 0.0 if optimizer == "adam" else 0.05
