"""A set's label maps in the network's input, and augmenting them along with their images."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from fitvision._data.batching.batches import KeptMaps
from fitvision._data.images.spec import InputSpec
from fitvision._tasks.frozen_maps import channels_last_batch
from fitvision._utils.devices import send
from fitvision.structures import Batch
from fitvision.structures.label_maps import IGNORED, LabelMap
from fitvision.structures.letterbox import Letterbox, Size
from fitvision.structures.views import Views

_STEP = 32  # pixels; a crop starts at a cell of every feature map
_CROP = 192


def _letterboxed(labels: np.ndarray, letterbox: Letterbox, size: Size) -> np.ndarray:
    """Resize by nearest neighbours, but lose no thin scribble."""
    (across, down), (height, width) = letterbox.zoom, letterbox.scaled
    rows, columns = (np.arange(height) + 0.5) / down, (np.arange(width) + 0.5) / across
    scaled = labels[np.ix_(rows.astype(int), columns.astype(int))]
    if min(across, down) < 1 and (scaled == IGNORED).mean() > 0.5:
        rows, columns = np.nonzero(labels != IGNORED)
        scaled[(rows * down).astype(int), (columns * across).astype(int)] = labels[rows, columns]
    canvas, (left, top, right, bottom) = np.full(size, IGNORED, labels.dtype), letterbox.window
    canvas[top:bottom, left:right] = scaled
    return canvas


@dataclass(frozen=True)
class MapTable:
    """The class number of each input pixel, and the ``rows`` of X that the maps belong to.

    Under a frozen backbone, ``features`` gives the rows' feature maps.
    """

    maps: np.ndarray
    rows: np.ndarray
    features: KeptMaps | None = None

    @classmethod
    def encode(
        cls, y: Iterable[LabelMap], letterboxes: Iterable[Letterbox], size: Size
    ) -> MapTable:
        pairs = zip(y, letterboxes, strict=True)
        arrays = (_letterboxed(runs.array(), letterbox, size) for runs, letterbox in pairs)
        maps = np.fromiter(map(LabelMap.of, arrays), object)
        return cls(maps, np.arange(len(maps)))

    @classmethod
    def of_views(
        cls,
        y: Sequence[LabelMap],
        plans: Sequence[Views],
        spec: InputSpec,
        order: Iterable[int],
        most: int | None,
        *,
        training: bool,
    ) -> MapTable:
        """Give the first views in this ``order`` that have labels, with their numbers as ``rows``.

        In validation only a view's core counts, so no pixel does twice.
        """
        views = [
            (runs, window, window if training else core, letterbox)
            for runs, plan in zip(y, plans, strict=True)
            for window, core, letterbox in zip(
                plan.windows.tolist(),
                plan.cores.tolist(),
                plan.letterboxes(spec.letterbox),
                strict=True,
            )
        ]
        chosen: dict[int, LabelMap] = {}
        for number in order:
            runs, window, core, letterbox = views[number]
            table = cls.encode([runs.window(window, core)], [letterbox], spec.size)
            if table.has_labels()[0]:
                chosen[number] = table.maps[0]
            if len(chosen) == most:
                break
        rows = sorted(chosen)
        return cls(np.fromiter(map(chosen.get, rows), object), np.array(rows, int))

    def __getitem__(self, rows: np.ndarray) -> MapTable:
        return replace(self, maps=self.maps[rows], rows=self.rows[rows])

    def array(self) -> np.ndarray:
        """Give (N, H, W)."""
        return np.stack([runs.array() for runs in self.maps])

    def labelled_area(self) -> float:
        """Count the labelled pixels, in whole inputs."""
        return sum(1 - runs.counts().get(IGNORED, 0) / math.prod(runs.size) for runs in self.maps)

    def has_labels(self) -> np.ndarray:
        return np.array([(runs.values != IGNORED).any() for runs in self.maps], bool)


@dataclass(frozen=True)
class _Crop:
    """A window of an input, as (top, left, height, width), and the axes that it is mirrored in."""

    window: tuple[int, int, int, int]
    mirrored: tuple[int, ...]

    @classmethod
    def draw(cls, labels: np.ndarray, names: tuple[str, ...], rng: Generator) -> _Crop:
        """A crop holds a labelled pixel, however few there are."""
        size = np.array(labels.shape)
        side = np.minimum(size, _CROP) if "crop" in names else size
        labelled = np.flatnonzero(labels >= 0)
        point = np.unravel_index(rng.choice(labelled) if len(labelled) else 0, labels.shape)
        cells = np.array(point) // _STEP - rng.integers(side // _STEP)
        top, left = (_STEP * cells).clip(0, size - side).tolist()
        wanted = zip((-1, -2), ("flip", "flip_vertical"), rng.random(2) < 0.5, strict=True)
        mirrored = tuple(axis for axis, name, chosen in wanted if chosen and name in names)
        return cls((top, left, *side.tolist()), mirrored)

    def of(self, values: Tensor, input_width: int) -> Tensor:
        """Apply it to (..., h, w) values that cover the input at any stride."""
        top, left, height, width = (n * values.shape[-1] // input_width for n in self.window)
        part = values[..., top : top + height, left : left + width]
        return part.flip(self.mirrored) if self.mirrored else part


def share_seen(size: Size, names: tuple[str, ...]) -> float:
    """Give the share of an input that one view of it has."""
    return math.prod(min(_CROP / side, 1) for side in size) if "crop" in names else 1


def view_of(names: tuple[str, ...], batch: Batch[MapTable], rng: Generator) -> Batch[Tensor]:
    """Give a random view of each image, with its labels and any features on the device."""
    table, x, labels = batch.targets, batch.inputs, batch.targets.array()
    crops = [_Crop.draw(label_map, names, rng) for label_map in labels]

    def cropped(each: Iterable[Tensor]) -> list[Tensor]:
        return [crop.of(values, x.shape[3]) for crop, values in zip(crops, each, strict=True)]

    maps = table.features(table.rows.tolist(), x) if table.features else ()
    features = [channels_last_batch(cropped(level), x) for level in zip(*maps, strict=True)]
    targets = send(torch.stack(cropped(torch.from_numpy(labels))), x.device).long()
    return Batch(torch.stack(cropped(x)), targets, features=features or None)
