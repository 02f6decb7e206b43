"""Learning rates as functions of a run's position, so that they need no saved state."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from fitvision._utils.calling import wanted
from fitvision.engine.loop import Run

_WARM_UP = 0.1
_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}
SCHEDULES = ("constant", *_DECAYS)


def rate_factor(name: str, progress: float) -> float:
    """Give the share of the peak rate: a linear warm-up over a tenth of the run, then decay."""
    if progress < _WARM_UP:
        return progress / _WARM_UP
    return _DECAYS[name]((progress - _WARM_UP) / (1 - _WARM_UP))


def make_schedule(schedule: Any) -> Callable[[Run], None] | None:
    """Turn a name or a factory into the run's ``set_rate``."""
    if not isinstance(schedule, str):
        return _TorchScheduler(schedule)
    if schedule == "constant":
        return None

    def set_rate(run: Run) -> None:
        middle_of_step = min(max(run.progress, (run.step + 0.5) / run.total_steps), 0.999)
        factor = rate_factor(schedule, middle_of_step)
        for group in run.optimizer.param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor

    return set_rate


class _TorchScheduler:
    """Drives a user's scheduler. On resuming, it is built anew and stepped to the position."""

    def __init__(self, factory: Callable[..., Any]) -> None:
        self.factory = factory
        self.scheduler: Any = None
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
                self.scheduler.step(*self._metric(run))
            self.done += 1

    def _metric(self, run: Run) -> list[float]:
        if not isinstance(self.scheduler, ReduceLROnPlateau):
            return []
        row = run.history[run.first_epoch + self.done]
        if self.scheduler.mode == "max":
            return [row.get("val_score", -row["loss"])]
        return [row.get("val_loss", row["loss"])]
