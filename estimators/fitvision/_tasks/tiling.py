"""Planning the views in which a network sees each image: whole, or in tiles."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fitvision._data.images.crops import Crops
from fitvision._data.images.samples import Samples
from fitvision._data.images.spec import InputSpec
from fitvision._parameters import parameter
from fitvision._parameters.kinds import Kind, integer
from fitvision._tasks.learning import learned
from fitvision._utils.messages import warn
from fitvision.structures.letterbox import Size
from fitvision.structures.views import Tiling, Views

_SIDE = integer(32)
_SIDES = Kind(
    "such a (height, width)",
    lambda v: isinstance(v, tuple | list) and len(v) == 2 and all(map(_SIDE.holds, v)),
)


@dataclass(eq=False, repr=False, kw_only=True)
class TileParameters:
    """Both are in pixels of the original image. ``None`` is no tiling, or no overlap."""

    tile_size: int | tuple[int, int] | str | None = parameter(
        "auto", "auto", None, _SIDE, _SIDES, affects="both"
    )
    tile_overlap: int | str | None = parameter("auto", "auto", None, integer(0), affects="both")


@dataclass(eq=False, kw_only=True)
class TilePlanner(TileParameters, ABC):
    """The part of a task that tiles. The methods before :meth:`given_tile` are its policy."""

    tile_size_: Size | None = learned()
    tile_overlap_: int | None = learned()
    inputs_an_image: float = 1.0  # roughly, for a new network's training images

    square_tiles: ClassVar[bool] = True  # for a single number; else shaped like the input

    @abstractmethod
    def automatic_tile(
        self, samples: Samples, spec: InputSpec, row: int, image: Size
    ) -> Size | None:
        """Resolve ``tile_size="auto"`` for the image of this row and size. ``None`` is whole."""

    def automatic_overlap(self, tile: Size) -> int:
        return min(tile) // 8

    @abstractmethod
    def lay_out(self, image: Size, tiling: Tiling, spec: InputSpec, *, training: bool) -> Views:
        """Give the views of an image that is tiled."""

    @abstractmethod
    def advice(self, image: Size, spec: InputSpec) -> str | None:
        """Give a warning, without its subject, if seeing this image whole shrinks it too far."""

    @abstractmethod
    def largest_whole(self, spec: InputSpec) -> str | None:
        """Give the pixels beyond which "auto" may tile an image, if it ever does."""

    def given_tile(self, input_size: Sequence[int] = (1, 1)) -> Size | None:
        """Give the user's ``tile_size`` as (height, width), unless it is "auto" or ``None``."""
        size = self.tile_size
        if isinstance(size, str | None):
            return None
        if isinstance(size, Sequence):
            return int(size[0]), int(size[1])
        shape = (1, 1) if self.square_tiles else input_size
        height, width = (max(round(size * side / max(shape)), 1) for side in shape)
        return height, width

    def expect_tiles(self, image: Sequence[int], tile: Sequence[int] | None) -> None:
        """Note how many tiles the typical ``image`` has."""
        self.inputs_an_image = max(math.prod(image) / math.prod(tile or image), 1)

    def tiling(self, tile: Size) -> Tiling:
        """Resolve ``tile_overlap``, and check it."""
        if isinstance(self.tile_overlap, str):
            return Tiling(tile, self.automatic_overlap(tile))
        return Tiling(tile, int(self.tile_overlap or 0))

    def settle_tiles(self, automatic: Size | None, input_size: Sequence[int] = (1, 1)) -> None:
        """Record the tiles that ``fit`` uses: the user's, or for "auto" these."""
        self.tile_size_ = automatic if self.tile_size == "auto" else self.given_tile(input_size)
        if self.tile_size_:
            self.tile_overlap_ = self.tiling(self.tile_size_).overlap

    def plan_views(
        self,
        samples: Samples,
        spec: InputSpec,
        sizes: Sequence[Size | None],
        rows: Sequence[int] | None = None,
        *,
        name_of: Callable[[int], str] | None = None,
        training: bool = False,
    ) -> list[Views]:
        """Give the views of these ``rows``, by default all. An unreadable image has no size.

        With ``name_of``, it warns of the first image that is shrunk too far.
        """
        tile, plans = self.given_tile(spec.size), []
        for row, image in zip(rows or range(len(sizes)), sizes, strict=True):
            if image and self.tile_size == "auto":
                tile = self.automatic_tile(samples, spec, row, image)
            if image and tile:
                plans.append(self.lay_out(image, self.tiling(tile), spec, training=training))
                continue
            plans.append(Views.whole(image or (1, 1)))
            if image and name_of and (advice := self.advice(image, spec)):
                warn(f"{name_of(row)} {advice}")
                name_of = None
        return plans

    @property
    def usual_tile_size(self) -> int | Size | None:
        """``tile_size``, with what ``fit`` chose for "auto"."""
        return self.tile_size_ if isinstance(self.tile_size, str) else self.tile_size

    def check_seen_whole(self, spec: InputSpec) -> None:
        """Warn if ``predict`` would tile what an end-to-end file, run on its own, sees whole."""
        if self.usual_tile_size is not None:
            case = f"This model predicts in tiles (tile_size={self.usual_tile_size})"
        elif self.tile_size == "auto" and (limit := self.largest_whole(spec)):
            case = f"For large images only: predict may see one of over {limit} pixels in tiles"
        else:
            return
        warn(
            f"{case}. fitvision.load does so with the file too, but another runtime shrinks an "
            "image whole, which may lose small things. Give that one tile at a time."
        )


def crops_of(
    samples: Samples, spec: InputSpec, rows: Sequence[int] | np.ndarray, plans: Sequence[Views]
) -> Crops:
    """Give all the views of these rows as samples, one image after another."""
    counts = [len(views) for views in plans]
    zooms = np.repeat([views.zoom for views in plans], counts)
    uncut = np.repeat([views.tile is None for views in plans], counts)
    windows = np.concatenate([views.windows for views in plans])
    return Crops.of(samples, spec, np.repeat(rows, counts), windows, zooms, uncut)
