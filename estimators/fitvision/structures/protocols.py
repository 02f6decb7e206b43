"""What the loop asks of a batch source, and what an estimator asks of a task."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol

from torch import Tensor

from fitvision.structures.batch import Batch


class BatchSource(Protocol):
    """Training batches, addressed by position so that a run can resume mid-epoch."""

    def __len__(self) -> int:
        """Count the batches of an epoch."""

    def batches(self, epoch: int, start: int) -> Iterator[Batch]:
        """Yield the batches of ``epoch``, leaving out the first ``start``."""


class Task(Protocol):
    """What differs between classification, regression and the other jobs."""

    def losses(self, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        """Give named, weighted scalar losses. The loop minimises their sum."""

    def decode(self, outputs: Any) -> Any:
        """Turn a batch of network outputs into predictions."""

    def score(self, predictions: list[Any], targets: Any) -> float:
        """Score the decoded batches of a whole set. Higher is better."""
