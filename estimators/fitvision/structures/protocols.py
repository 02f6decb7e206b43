"""What the loop asks of a batch source."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

from fitvision.structures.batch import Batch


class BatchSource(Protocol):
    """Training batches, addressed by position so that a run can resume mid-epoch."""

    def __len__(self) -> int:
        """Count the batches of an epoch."""

    def batches(self, epoch: int, start: int) -> Iterator[Batch]:
        """Yield the batches of ``epoch``, leaving out the first ``start``."""
