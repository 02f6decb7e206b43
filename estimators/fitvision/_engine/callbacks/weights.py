"""Callbacks that tend the weights: their average, and the best so far."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from time import monotonic

import torch
from torch import Tensor, nn
from torch.optim.optimizer import StateDict
from torch.optim.swa_utils import get_ema_multi_avg_fn

from fitvision._engine.callbacks.base import Callback
from fitvision._engine.loop import Run
from fitvision._utils.modules import put


def moving_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Give the model's tensors that training changes: buffers, and unfrozen parameters."""
    return {
        name: tensor.detach()
        for name, tensor in model.state_dict(keep_vars=True).items()
        if isinstance(tensor, Tensor)
        and (tensor.requires_grad or not isinstance(tensor, nn.Parameter))
    }


def snapshot(model: nn.Module) -> dict[str, Tensor]:
    """Copy the tensors that training changes."""
    return {name: tensor.clone() for name, tensor in moving_tensors(model).items()}


class Ema(Callback):
    """A moving average of the weights, whose decay after step t is ``decay·(1 - e^(-t/2000))``."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay = decay
        self.updates = 0
        self.average = {k: v for k, v in snapshot(model).items() if v.is_floating_point()}
        # Looked up on each step, since a forward may rebind a buffer rather than write to it.
        paths = (name.rpartition(".") for name in self.average)
        self._places = [(model.get_submodule(owner), name) for owner, _, name in paths]

    def on_step_end(self, run: Run) -> None:
        self.updates += 1
        decay = self.decay * (1 - math.exp(-self.updates / 2000))
        update = get_ema_multi_avg_fn(decay)
        update(list(self.average.values()), [getattr(*place) for place in self._places], None)

    def state_dict(self) -> StateDict:
        return {"updates": self.updates, "average": self.average}

    def load_state_dict(self, state: StateDict) -> None:
        self.updates = state["updates"]
        for name, tensor in self.average.items():
            tensor.copy_(state["average"][name])


class Validation(Callback):
    """Scores each epoch and tracks the best; given a ``patience``, it also stops early.

    The best epoch has the highest ``val_score``, then the lowest ``val_loss``. Without
    validation data, it has the lowest training loss. The first ``grace`` epochs cost no patience.
    """

    def __init__(
        self,
        evaluate: Callable[[], dict[str, float]] | None,
        ema: Ema | None,
        patience: int | None,
        grace: int = 0,
    ) -> None:
        self.evaluate, self.ema, self.patience, self.grace = evaluate, ema, patience, grace
        self.best_rank: list[float] | None = None
        self.best_epoch = 0
        self.best_weights: dict[str, Tensor] | None = None
        self.waited = 0
        self.seconds = 0.0

    def on_epoch_end(self, run: Run) -> None:
        row = run.history[-1]
        if self.evaluate is None:
            self._compare(run, [-row["loss"]])
            return
        started = monotonic()
        with ExitStack() as undo:
            if self.ema is not None:
                undo.callback(put, run.model, snapshot(run.model))
                put(run.model, self.ema.average)
            run.model.eval()
            with torch.no_grad(), run.randomness("validation"):
                row.update(self.evaluate())
            rank = [row["val_score"], -row.get("val_loss", 0.0)]
            self._compare(run, [-math.inf if math.isnan(value) else value for value in rank])
        self.expect(run, monotonic() - started)
        if run.clock.remaining() <= 0:
            run.stop()

    def expect(self, run: Run, seconds: float) -> None:
        """Hold back time for the validation that follows the last step."""
        run.clock.reserve += seconds - self.seconds
        self.seconds = seconds

    def _compare(self, run: Run, rank: list[float]) -> None:
        if self.best_rank is None or rank > self.best_rank:
            self.best_rank, self.best_epoch, self.waited = rank, run.epoch, 0
            if self.patience is not None:
                self.best_weights = snapshot(run.model)
            return
        self.waited += run.epoch - run.first_epoch > self.grace
        if self.patience is not None and self.waited >= self.patience:
            run.stop()

    def state_dict(self) -> StateDict:
        names = ("best_rank", "best_epoch", "best_weights", "waited")
        return {name: getattr(self, name) for name in names}

    def load_state_dict(self, state: StateDict) -> None:
        self.best_rank, self.best_epoch = state["best_rank"], state["best_epoch"]
        self.best_weights, self.waited = state["best_weights"], state["waited"]
