"""The parameters that estimators share. They inherit these classes; ``fit`` gets a plain copy."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeVar

import numpy as np
import torch
from joblib import Memory
from torch.optim.lr_scheduler import LRScheduler

from fitvision._data.images.arrays import LAYOUTS
from fitvision._engine.callbacks.base import Callback
from fitvision._engine.optim.optimizers import OPTIMIZERS
from fitvision._engine.optim.schedules import SCHEDULES
from fitvision._engine.runtime import PRECISIONS
from fitvision._parameters.declarations import declarations, parameter
from fitvision._parameters.kinds import (
    BELOW_ONE,
    BOOL,
    CALLABLE,
    FRACTION,
    NOT_NEGATIVE,
    PATH,
    POSITIVE,
    SIZE,
    UNIT,
    Kind,
    instance,
    integer,
    named_dict,
)
from fitvision.nets.descriptions import is_description

PathLike = str | os.PathLike[str]
Model = PathLike | Mapping[str, object] | Callable[..., object]  # a module is callable too
ImageSize = int | tuple[int, int] | str | None
Device = int | str | torch.device

ENTRIES = {  # of a parameter that is given as a dict, beside its "name"
    "optimizer": {"momentum": BELOW_ONE},
    "schedule": {"warm_up": BELOW_ONE, "final": UNIT, "start": UNIT, "hold": BELOW_ONE},
}
_NAME = Kind(
    "a name or a model YAML (weights go in pretrained)",
    lambda v: (
        isinstance(v, str) or is_description(v) or (isinstance(v, os.PathLike) and os.path.isdir(v))
    ),
)
_DEVICE, _GPU = instance("a device or its name", str, torch.device), integer(0).holds
_DEVICES = Kind(
    "a list of those",
    lambda v: (
        isinstance(v, list | tuple) and bool(v) and all(_DEVICE.holds(d) or _GPU(d) for d in v)
    ),
)
_AUGMENTATIONS = instance("'auto', a name or a list of names", str, list, tuple, dict)
_CALLBACKS = Kind("callbacks", lambda value: not isinstance(value, str | Real | Mapping))

# With these, a clone or a trial leaves the folder and the callbacks of the original run alone.
DETACHED: dict[str, Any] = {"callbacks": None, "checkpoint_dir": None, "resume": False}


@dataclass(eq=False, repr=False)
class _Positional:
    model: Model = parameter("auto", _NAME, Kind("a torch module, or a function for one", callable))


@dataclass(eq=False, repr=False, kw_only=True)
class ModelSettings(_Positional):
    """What every estimator has: the network, its input, and where it runs."""

    pretrained: bool | PathLike = parameter("auto", "auto", BOOL, PATH)
    image_size: ImageSize = parameter("auto", "auto", None, integer(1), SIZE)
    layout: str = parameter("auto", *LAYOUTS, affects="both")
    batch_size: int | str = parameter("auto", "auto", integer(1), affects="both")
    device: Device | Sequence[Device] = parameter(
        "auto", _DEVICE, Kind("a GPU's number", _GPU), _DEVICES, affects="prediction"
    )
    precision: str = parameter("auto", *PRECISIONS, affects="both")
    memory: PathLike | Memory | None = parameter(
        None, None, PATH, instance("a joblib.Memory", Memory), affects="prediction"
    )
    disk_limit: float = parameter(10240, NOT_NEGATIVE, affects="prediction")
    random_state: int | np.random.RandomState | None = parameter(
        None, None, integer(0), instance("a RandomState", np.random.RandomState)
    )


@dataclass(eq=False, repr=False, kw_only=True)
class Settings(ModelSettings):
    """What every estimator that trains has."""

    freeze: bool | int | str | None = parameter("auto", "auto", None, BOOL, integer(0))
    epochs: int | str = parameter("auto", "auto", integer(1), affects="length")
    max_time: float | None = parameter(None, None, POSITIVE, affects="length")
    lr: float | str = parameter("auto", "auto", POSITIVE)
    weight_decay: float | str = parameter("auto", "auto", NOT_NEGATIVE)
    optimizer: str | dict[str, object] | Callable[..., torch.optim.Optimizer] = parameter(
        "auto", "auto", *OPTIMIZERS, named_dict(OPTIMIZERS, ENTRIES["optimizer"]), CALLABLE
    )
    schedule: str | dict[str, object] | Callable[..., LRScheduler] | None = parameter(
        "auto", "auto", None, *SCHEDULES, named_dict(SCHEDULES, ENTRIES["schedule"]), CALLABLE
    )
    grad_clip: float | None = parameter(None, None, POSITIVE)
    accumulate: int = parameter(1, integer(1))
    ema: bool | float | None = parameter(False, None, BOOL, FRACTION)
    precise_bn: bool | int | str = parameter("auto", "auto", BOOL, integer(1))
    augment: Sequence[str] | dict[str, float] | None = parameter("auto", None, _AUGMENTATIONS)
    on_error: str = parameter("raise", "raise", "skip")
    memory_limit: float = parameter(2048, NOT_NEGATIVE, affects="prediction")
    workers: int | str = parameter("auto", "auto", integer(0), affects="execution")
    validation_fraction: float | None = parameter(None, None, BELOW_ONE)
    early_stopping: bool = parameter(False, BOOL)
    patience: int = parameter(5, integer(1))
    callbacks: Iterable[Callback | Callable[..., object]] | Callback | None = parameter(
        None, None, _CALLBACKS, affects="execution"
    )
    checkpoint_dir: PathLike | None = parameter(None, None, PATH, affects="execution")
    checkpoint_every: float | None = parameter(300, None, NOT_NEGATIVE, affects="execution")
    resume: bool = parameter(False, BOOL, affects="execution")
    warm_start: bool = parameter(False, BOOL, affects="execution")
    compile: bool = parameter(False, BOOL, affects="execution")
    verbose: int = parameter(1, BOOL, integer(0), affects="execution")


_Settings = TypeVar("_Settings", bound=ModelSettings)


def settings_of(kind: type[_Settings], estimator: _Settings) -> _Settings:
    """Copy an estimator's parameters into a plain object of one of the classes above."""
    return kind(**{name: getattr(estimator, name) for name in declarations(kind)})
