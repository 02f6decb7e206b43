"""The scale at which objects are seen: in which tiles, by the size of the objects."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fitvision._data.images.samples import Samples
from fitvision._data.images.spec import InputSpec
from fitvision._tasks.learning import learned
from fitvision._tasks.tiling import TilePlanner
from fitvision.structures.boxes import box_areas
from fitvision.structures.fields import crowds
from fitvision.structures.letterbox import Letterbox, Size
from fitvision.structures.views import Tiling, Views

if TYPE_CHECKING:
    from fitvision._models.blueprints import Request
    from fitvision._models.families import Shape

# Of a square with the input's area. They are few, so that the folds of a set get the same one.
SIDES = (256, 320, 400, 512, 640)
SMALL_OBJECT = 26  # pixels; 95% of the objects should be larger
_TOO_SMALL = 20  # input pixels; fit tiles if over 5% of the objects would be smaller
_WORTH_TILING = 1.5  # the least that tiles must enlarge the objects by
_TILE_SIDES = 320, 512  # the least and the most input pixels of an automatic tile
_MUCH_LARGER = 1.8  # times the largest image in training
_SUSPECT_ZOOM = 1 / 8  # for a model that has no record of its training


class Scale(NamedTuple):
    """The ``usual`` and the ``most`` original pixels along the input's longer side, in training.

    95% of the objects were no longer than ``large`` original pixels.
    """

    usual: float
    most: float
    large: float


def largest_automatic_zoom(size: Shape) -> float:
    """Give the most that "auto" scales the typical image by, which has this (height, width)."""
    return min(SIDES[-1] / math.sqrt(size[0] * size[1]), 1)


def _boxes(y: np.ndarray) -> list[np.ndarray]:
    return [truth.boxes[~crowds(truth) & (box_areas(truth.boxes) > 0)] for truth in y]


def _large(boxes: np.ndarray) -> float:
    lengths = (boxes[:, 2:] - boxes[:, :2]).max(1)
    return float(np.quantile(lengths, 0.95)) if len(lengths) else 0.0


def _zoom(image: Sequence[float], canvas: Sequence[float]) -> float:
    return min(canvas[0] / image[0], canvas[1] / image[1])


def _span(image: Size, spec: InputSpec) -> float:
    """Give the original pixels along the input's longer side, if this image is seen whole."""
    return max(spec.size) / _zoom(image, spec.size)


def _tile_zoom(tile: Size, spec: InputSpec) -> float:
    """Scale a tile to the input, unless that is only the tile's own size rounded up."""
    rounded = tuple(spec.multiple * math.ceil(side / spec.multiple) for side in tile)
    return 1.0 if rounded == spec.size else _zoom(tile, spec.size)


def _tile_and_input(y: np.ndarray, shape: Shape, given: Shape | None) -> tuple[Size, Size] | None:
    """Give a tile and the input's size, if whole images would leave the objects too small.

    ``shape`` is the typical image's. A small ``given`` input is no reason to tile ordinary images.
    """
    by_image, zoom = _boxes(y), max(largest_automatic_zoom(shape), _zoom(shape, given or (0, 0)))
    boxes, canvas = np.concatenate(by_image), (shape[0] * zoom, shape[1] * zoom)
    sizes = np.sqrt(box_areas(boxes))
    zooms = np.repeat([_zoom(truth.image_size, canvas) for truth in y], list(map(len, by_image)))
    if not len(zooms) or np.quantile(sizes * zooms, 0.05) >= _TOO_SMALL:
        return None
    wanted = min(_WORTH_TILING * SMALL_OBJECT / np.quantile(sizes, 0.05), 1)
    if wanted < _WORTH_TILING * np.median(zooms):
        return None
    side = 32 * round(float(np.clip(3 * _large(boxes) * wanted, *_TILE_SIDES)) / 32)
    height, width = given or (side, side)
    return (round(height / wanted), round(width / wanted)), (height, width)


@dataclass(eq=False, kw_only=True)
class ObjectScale(TilePlanner):
    """Sees a tiled image as a pyramid, whose coarser levels show the objects beyond a tile."""

    scale: tuple[float, ...] | None = learned()  # a Scale; a published detector has none
    tile_input: Shape | None = None  # the input's size, if choose_tiles chose any

    square_tiles = False

    def choose_tiles(self, request: Request) -> None:
        """Choose the tiles as far as the size of a new network's input depends on them."""
        if self.tile_size == "auto":
            chosen = _tile_and_input(request.y, request.seen.shape[1:], request.given_size)
            self.tile_size_, self.tile_input = chosen or (None, None)
        elif tile := self.given_tile():
            given = None if request.settings.image_size is None else request.given_size
            self.tile_input = given or tile
            self.settle_tiles(None, self.tile_input)  # to refuse an overlap before any loading
        self.expect_tiles(request.seen.shape[1:], self.tile_size_)

    def learn_scale(self, y: np.ndarray, spec: InputSpec) -> None:
        """Record how the training images are scaled: whole, or in tiles."""
        tile = self.tile_size_ if self.tile_size == "auto" else self.given_tile(spec.size)
        if tile:
            spans = [max(spec.size) / _tile_zoom(tile, spec)]
        else:
            spans = [_span(truth.image_size, spec) for truth in y]
        self.scale = float(np.median(spans)), float(max(spans)), _large(np.concatenate(_boxes(y)))
        self.tile_overlap_ = None
        self.settle_tiles(tile, spec.size)

    @property
    def _trained(self) -> Scale:
        """Without a record, no image counts as larger than those of training."""
        return Scale(*self.scale or (math.inf,) * 3)

    def _longest_span(self, spec: InputSpec) -> float:
        """An image that fits the input as it is, say after ``image_size`` was raised, is within."""
        return max(_MUCH_LARGER * self._trained.most, *spec.size)

    def automatic_tile(
        self, samples: Samples, spec: InputSpec, row: int, image: Size
    ) -> Size | None:
        if self.tile_size_ or _span(image, spec) <= self._longest_span(spec):
            return self.tile_size_
        zoom = max(spec.size) / self._trained.usual
        return round(spec.size[0] / zoom), round(spec.size[1] / zoom)

    def automatic_overlap(self, tile: Size) -> int:
        """Fit most objects in the overlap, at an eighth to a quarter of a tile."""
        large = self._trained.large if self.scale else min(tile) / 5
        return int(np.clip(large, min(tile) / 8, min(tile) / 4))

    def lay_out(self, image: Size, tiling: Tiling, spec: InputSpec, *, training: bool) -> Views:
        """Outside training, tiles overlap no more than they must, and so cost less."""
        tentative = self.usual_tile_size is None
        zoom = max(spec.size) / self._trained.usual if tentative else _tile_zoom(tiling.size, spec)
        tiling = tiling if training else replace(tiling, step=spec.multiple / zoom)
        return replace(Views.pyramid(image, tiling, zoom), tentative=tentative)

    def advice(self, image: Size, spec: InputSpec) -> str | None:
        if (span := _span(image, spec)) > self._longest_span(spec):
            remedy = (
                f"{span / self._trained.usual:.1f} times as far as in training, so objects may be "
                "missed. Set tile_size='auto' to see it in tiles."
            )
        elif not self.scale and self.tile_size and _zoom(image, spec.size) < _SUSPECT_ZOOM:
            remedy = (
                "so small objects may be missed. This model has no record of its training images' "
                "size: set tile_size to that, or to None if shrinking is right."
            )
        else:
            return None
        height, width = Letterbox.fit(image, spec.size, 1).scaled
        return f"is shrunk from {image[1]} × {image[0]} to {width} × {height} pixels, {remedy}"

    def largest_whole(self, spec: InputSpec) -> str | None:
        if not self.scale:
            return None
        height, width = (int(n * self._longest_span(spec) / max(spec.size)) for n in spec.size)
        return f"{width} × {height}"
