"""Fine-tuning in two phases of one run: the head alone, and then all that is not frozen.

The first phase is the fit that ``freeze=True`` gives, on features that are computed once. So it is
cheap, and the pretrained layers never get the gradients of a random head.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import nn
from torch.optim.optimizer import StateDict

from fitvision._engine.callbacks.base import Callback
from fitvision._engine.loop import Run
from fitvision._tasks.base import Task
from fitvision._tasks.mirroring import FLIPS, without_flips
from fitvision._tasks.recipes import Recipe
from fitvision._tasks.setup import Setup

_TUNING_RATE = 0.4  # the second phase's peak, as a share of the first's


def head_alone(setup: Setup[nn.Module]) -> Setup[nn.Module]:
    return replace(setup, freeze=len(setup.stages))


def head_recipe(task: Task[nn.Module], setup: Setup[nn.Module], whole: Recipe) -> Recipe:
    """Give the first phase's recipe. It flips only if the ``whole`` run does."""
    augment = task.recipe(head_alone(setup)).augment
    augment = without_flips(augment) if FLIPS.isdisjoint(whole.augment) else augment
    return replace(whole, epochs=whole.head_epochs, augment=augment)


def has_time_to_tune(task: Task[nn.Module], setup: Setup[nn.Module], recipe: Recipe) -> bool:
    """Tell whether one epoch fits. Tuning on a few samples would undo what the head has learned."""
    cost, n_held = task.cost(setup, recipe), len(setup.validation or ())
    passes = (
        min(cost.once, 1) + cost.each_epoch + cost.scoring_passes(1) * n_held / len(setup.train)
    )
    return setup.process_group.broadcast(setup.affordable_epochs(passes) >= 1)


@dataclass(eq=False)
class Phases(Callback):
    """Calls ``begin_tuning`` after the head's epochs. Each phase has a schedule of its own."""

    head_epochs: int
    begin_tuning: Callable[[], None]
    head_time: float = 0.0  # the share of a time limit that the first phase took

    def on_epoch_end(self, run: Run) -> None:
        if run.epoch - run.first_epoch == self.head_epochs:
            if not run.finished:
                self.begin_tuning()
            self.head_time = min(run.clock.share_used(), 0.999)

    def _is_tuning(self, run: Run) -> bool:
        return run.epoch - run.first_epoch >= self.head_epochs

    def progress(self, run: Run, epoch: float) -> float:
        """Give the share of this phase that was done at ``epoch``, or that its time has reached."""
        done, timed = epoch - run.first_epoch, run.clock.share_used()
        if not self._is_tuning(run):
            return max(done / min(self.head_epochs, run.epochs), timed)
        by_epochs = (done - self.head_epochs) / max(run.epochs - self.head_epochs, 1)
        return max(by_epochs, (timed - self.head_time) / (1 - self.head_time), 0)

    def course(self, run: Run) -> tuple[float, float]:
        """Give the schedule's position and its peak."""
        middle_of_step = run.epoch + (run.batch + run.accumulate / 2) / len(run.source)
        peak = _TUNING_RATE if self._is_tuning(run) else 1.0
        return self.progress(run, middle_of_step), peak

    def state_dict(self) -> StateDict:
        return {"head_time": self.head_time}

    def load_state_dict(self, state: StateDict) -> None:
        self.head_time = state["head_time"]
