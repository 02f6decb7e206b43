"""Labelled examples, and the shuffled, augmented batches that the loop gets of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fitvision._utils.seeds import derive
from fitvision.datasets.stores import Placement, Store
from fitvision.structures import Batch

Augment = Callable[[Batch, np.random.Generator], Batch]


@dataclass(frozen=True)
class Examples:
    """Some ``rows`` of a store. ``targets`` and ``weights`` are indexed as the store is."""

    store: Store
    rows: np.ndarray
    targets: Any
    weights: np.ndarray | None
    to: Placement

    def __len__(self) -> int:
        return len(self.rows)

    def only(self, rows: np.ndarray) -> Examples:
        """Keep these rows, with their weights scaled to average 1."""
        weights = None if self.weights is None else self.weights / self.weights[rows].mean()
        return replace(self, rows=rows, weights=weights)

    def read(self, chunks: list[np.ndarray], epoch: int = 0) -> Iterator[Batch]:
        """Yield a batch for each chunk of rows."""
        for inputs, rows in zip(self.store.read(chunks, epoch), chunks, strict=True):
            weights = None if self.weights is None else self._send(self.weights[rows])
            yield Batch(inputs, self._send(self.targets[rows]), weights)

    def in_order(self, batch_size: int) -> Iterator[Batch]:
        """Yield every example once, unshuffled."""
        return self.read(split(self.rows, batch_size))

    def _send(self, values: Any) -> Any:
        if not isinstance(values, np.ndarray):  # objects, which stay on the host
            return values
        tensor = self.to.send(values)
        return tensor.to(self.to.dtype) if tensor.is_floating_point() else tensor


def count_batches(n: int, batch_size: int) -> int:
    """Count an epoch's batches. A last sample on its own joins the batch before it."""
    return -(-n // batch_size) - (n > batch_size > 1 and n % batch_size == 1)


def split(rows: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """Cut ``rows`` into the batches that :func:`count_batches` counts."""
    return np.split(rows, batch_size * np.arange(1, count_batches(len(rows), batch_size)))


@dataclass(frozen=True)
class ShuffledBatches:
    """A batch source whose order comes from (seed, epoch), and augmentation from the position."""

    examples: Examples
    batch_size: int
    seed: int
    augment: Augment | None = None

    def __len__(self) -> int:
        return count_batches(len(self.examples), self.batch_size)

    def batches(self, epoch: int, start: int) -> Iterator[Batch]:
        return self.at(epoch, range(start, len(self)))

    def at(self, epoch: int, positions: Sequence[int]) -> Iterator[Batch]:
        """Yield these of an epoch's batches."""
        order = np.random.default_rng(derive(self.seed, "order", epoch))
        chunks = split(order.permutation(self.examples.rows), self.batch_size)
        batches = self.examples.read([chunks[position] for position in positions], epoch)
        for batch, position in zip(batches, positions, strict=True):
            if self.augment is not None:
                draws = np.random.default_rng(derive(self.seed, "augment", epoch, position))
                batch = self.augment(batch, draws)
            yield batch
