"""Learning rates as functions of a run's position, so that they need no saved state."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from fitvision._engine.loop import Run
from fitvision._utils.calling import wanted

_WARM_UP = 0.1
_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}
SCHEDULES = tuple(_DECAYS)


def rate_factor(
    name: str,
    progress: float,
    warm_up: float = _WARM_UP,
    final: float = 0,
    start: float = 0,
    hold: float = 0,
) -> float:
    """Give the share of the peak rate.

    It rises from ``start`` until ``warm_up``, stays until ``hold``, and then decays to ``final``.
    """
    if progress < warm_up:
        return start + (1 - start) * progress / warm_up
    hold = max(hold, warm_up)
    return final + (1 - final) * _DECAYS[name](max(progress - hold, 0) / (1 - hold))


def whole_run(run: Run) -> tuple[float, float]:
    return max(run.progress, (run.step + 0.5) / run.total_steps), 1.0


def make_schedule(
    schedule: str | Mapping[str, object] | Callable[..., LRScheduler],
    course: Callable[[Run], tuple[float, float]] = whole_run,
) -> Callable[[Run], None] | None:
    """Turn a name, a dict of settings or a factory into the run's ``set_rate``.

    For a named one, ``course`` gives the progress at the middle of the step, and the peak.
    """
    if callable(schedule):
        return _TorchScheduler(schedule)
    if schedule == "constant":
        if course is whole_run:
            return None
        schedule = {"name": "constant", "warm_up": 0}
    settings: Mapping[str, Any] = schedule if isinstance(schedule, Mapping) else {"name": schedule}

    def set_rate(run: Run) -> None:
        progress, peak = course(run)
        factor = peak * rate_factor(progress=min(progress, 0.999), **settings)
        for group in run.optimizer.param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor

    return set_rate


class _TorchScheduler:
    """Drives a user's scheduler. On resuming, it is built anew and stepped to the position."""

    def __init__(self, factory: Callable[..., LRScheduler]) -> None:
        self.factory = factory
        self.scheduler: LRScheduler | None = None
        self.by_step = False
        self.done = 0

    def __call__(self, run: Run) -> None:
        if self.scheduler is None:
            sizes = wanted(self.factory, {"total_steps": run.total_steps})
            self.by_step = bool(sizes)
            self.scheduler = self.factory(run.optimizer, **sizes)
        position = run.step if self.by_step else run.epoch - run.first_epoch
        while self.done < position:
            with warnings.catch_warnings():  # catching up looks like stepping in the wrong order
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                if isinstance(self.scheduler, ReduceLROnPlateau):
                    row: Mapping[str, float] = run.history[run.first_epoch + self.done]
                    score = row.get("val_score", -row["loss"])
                    loss = row.get("val_loss", row["loss"])
                    self.scheduler.step(score if self.scheduler.mode == "max" else loss)
                else:
                    self.scheduler.step()
            self.done += 1
