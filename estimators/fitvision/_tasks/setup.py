"""What a task is told about the fit that it takes part in."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np
from torch import Tensor, nn

from fitvision._data.batching.batches import Examples
from fitvision._data.images.samples import Samples
from fitvision._engine.bars import with_bar
from fitvision._engine.clock import Clock
from fitvision._engine.distributed.process_group import ProcessGroup
from fitvision._inference.inputs import InputFormat
from fitvision._inference.runner import Net, Runner
from fitvision._models.families import Family, family_of
from fitvision._parameters import Settings
from fitvision.structures import Batch

_T = TypeVar("_T")


@dataclass(frozen=True)
class Labelled:
    """Checked samples, with their targets still in the user's terms."""

    samples: Samples
    y: np.ndarray
    weights: np.ndarray | None


@dataclass(frozen=True, kw_only=True)
class Setup(Generic[Net]):
    """A fit whose data are loaded and whose network is built.

    ``stages`` has the first module of each stage after the first, and ``freeze`` counts the frozen
    stages. ``forward_seconds`` is the time for one sample, or 0 if nothing needs it.
    """

    settings: Settings
    given: Labelled
    readable: np.ndarray  # the rows of X that could be read
    train: Examples
    validation: Examples | None
    example: Tensor  # a batch of two inputs
    inputs: InputFormat
    net: Runner[Net]
    stages: list[nn.Module]
    freeze: int = 0
    seed: int
    pretrained: bool
    fresh: bool  # neither resumed nor warm-started
    partial: bool
    clock: Clock
    process_group: ProcessGroup
    memory_left: float  # bytes
    forward_seconds: float = 0.0
    views: int | None = None  # of each sample, as cached features; a resumed run keeps its number
    criterion: Callable[..., Tensor] | None = None  # the user's; checkpoints keep a module's state

    @property
    def family(self) -> Family:
        return family_of(self.net.model)

    @property
    def first_trained(self) -> nn.Module | None:
        """The first module after the frozen stages, if there are any."""
        return self.stages[self.freeze - 1] if self.freeze else None

    @property
    def trained_share(self) -> float:
        """The share of the stages before the head that train."""
        return 1 - self.freeze / max(len(self.stages), 1)

    @property
    def regime(self) -> str:
        """Say what trains, which decides the recipe.

        "head" is the last stage alone, and "tune" pretrained layers too. From scratch it is the
        name of a small built-in network, or else "custom".
        """
        if self.stages and self.freeze == len(self.stages):
            return "head"
        if self.family.small:
            return self.family.names[0]
        return "tune" if self.pretrained or self.settings.pretrained is True else "custom"

    def affordable_epochs(self, passes: float) -> float:
        """Estimate the epochs that the time allows, if a step costs this many forward passes."""
        seconds = passes * self.forward_seconds * len(self.train) / self.process_group.size
        return self.clock.remaining() / max(seconds, 1e-9)


def progress_bar(
    label: str, settings: Settings, process_group: ProcessGroup
) -> Callable[[Iterable[_T], int], Iterable[_T]]:
    """Give a function that shows the progress of a slow part of the set-up."""
    shown = bool(settings.verbose) and process_group.is_main
    return functools.partial(with_bar, label=label, shown=shown)


def lost_in_any(examples: Examples, process_group: ProcessGroup) -> set[int]:
    """Give the store's images that any process has found to have gone bad."""
    return set[int]().union(*process_group.all_gather([*examples.store.lost]))


@dataclass(frozen=True)
class HeldOut:
    """The validation set, of which each process scores a share."""

    examples: Examples
    batch_size: int
    process_group: ProcessGroup

    @property
    def targets(self) -> np.ndarray:
        """The encoded targets of the whole set, in the order of :meth:`collect`."""
        return self.examples.targets[self.examples.rows]

    def batches(self, rows: np.ndarray | None = None) -> Iterator[tuple[Batch, np.ndarray]]:
        """Yield this process's batches, each with its rows: those given, or else an even share."""
        if rows is None:
            shares = np.array_split(self.examples.rows, self.process_group.size)
            rows = shares[self.process_group.rank]
        if not len(rows):
            return
        for batch in replace(self.examples, rows=rows).in_order(self.batch_size):
            yield batch, rows[: len(batch)]
            rows = rows[len(batch) :]

    def collect(self, step: Callable[[Batch], Tensor]) -> Tensor:
        """Apply ``step`` to every batch, and join all the processes' results on the CPU."""
        return self.process_group.concatenate([step(batch).cpu() for batch, _ in self.batches()])

    def mean(self, sums: list[Tensor]) -> float:
        """Average over the whole set, given this process's sums of a value over its batches."""
        total = self.process_group.concatenate([value[None].cpu() for value in sums]).sum()
        return float(total) / len(self.examples)
