"""Trying two networks on a part of the data, to find the better one for the whole.

Each trial gets the time an image that the real run would, so a network that is slow to learn is not
judged by its first steps.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np
import torch

from fitvision._engine.bars import announce
from fitvision._fitting.records import FitData, Job
from fitvision._fitting.training import Trainer
from fitvision._parameters.settings import DETACHED
from fitvision._tasks.targets import as_weights
from fitvision._tasks.unlabelled import rows_of, sliceable, targets_of
from fitvision._utils.hashing import derive

SHARE = 0.08  # of the time, for each trial
FEWEST = 400  # samples; on fewer, a trial would take much of the set, and could hardly tell
_LEAST_TRAINED, _LEAST_SCORED, _MOST_SCORED = 100, 100, 300


def sizes(n_samples: int) -> tuple[int, int]:
    """Count the samples that a trial trains on, and those that it is scored on."""
    n_trained = max(round(SHARE * n_samples), _LEAST_TRAINED)
    return n_trained, min(max(n_trained, _LEAST_SCORED), _MOST_SCORED)


@dataclass(frozen=True)
class Trials:
    """``prepared`` sets up a job as ``fit`` does. Each trial is trained for ``seconds``."""

    job: Job
    n_samples: int
    seed: int
    seconds: float
    prepared: Callable[[Job], AbstractContextManager[Trainer]]
    verbose: bool

    def rival_wins(self, rival: str, default: str) -> bool:
        """Tell whether the rival scores higher than the default does."""
        n_trained = sizes(self.n_samples)[0]
        announce(f"Trying {default!r} and {rival!r} on {n_trained:,} images", self.verbose)
        try:
            with warnings.catch_warnings(action="ignore"):  # the real run gives any that hold
                theirs, ours = self._score(rival), self._score(default)
        except (ValueError, OSError):  # the part may not suit, and fit reports a fault of the whole
            return False
        announce(f"Their {self.job.task.score_name} is {ours:.3f} and {theirs:.3f}", self.verbose)
        return theirs > ours

    def _score(self, model: str) -> float:
        with self.prepared(self._job(model)) as trainer:
            scored = trainer.setup  # once, and not after each epoch
            assert scored.validation is not None
            trainer.setup = replace(scored, validation=None)
            trainer.train()
            with torch.no_grad():
                size = trainer.recipe.batch_size
                return trainer.task.safe_validate(scored, scored.validation, size)[0]["val_score"]

    def _job(self, model: str) -> Job:
        data, (n_trained, n_scored) = self.job.data, sizes(self.n_samples)
        order = np.random.default_rng(derive(self.seed, "trials")).permutation(self.n_samples)
        rows = np.sort(order[: n_trained + n_scored])
        y, weights = targets_of(data.y, rows), as_weights(data.sample_weight, self.n_samples)
        part = FitData(
            rows_of(sliceable(data.X), rows), y, None if weights is None else weights[rows]
        )
        settings = replace(
            self.job.settings,
            model=model,
            max_time=self.seconds,
            validation_fraction=n_scored / len(rows),
            random_state=self.seed,
            early_stopping=False,
            verbose=0,
            **DETACHED,
        )
        return replace(self.job, data=part, settings=settings)
