"""Choosing the resolution at which images are segmented: whole, or in tiles."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fitvision._data.images.mask_files import TRANSPARENT
from fitvision._data.images.spec import InputSpec
from fitvision._tasks.learning import learned
from fitvision._tasks.scenes import SceneScale
from fitvision.structures.label_maps import LabelMap
from fitvision.structures.letterbox import Size, nearest_power
from fitvision.structures.views import Tiling, Views

if TYPE_CHECKING:
    from fitvision._models.blueprints import Request

# Sides, of a square with the same area, in the input's pixels.
_LEAST, _USUAL, _MOST_WHOLE, _WITHOUT_EDGES = 224, 448, 640, 896
_TILE, _THINNEST = 384, 12
_MEASURED = 32  # masks
_STEP = math.sqrt(2)  # between the automatic sides of inputs and tiles, and their proportions


def thinnest(maps: Sequence[LabelMap]) -> float | None:
    """Give the least width of a class's regions: twice its area over its border with others."""
    areas, borders = Counter[int](), Counter[int]()
    for runs in maps[:: -(-len(maps) // _MEASURED)]:
        array = runs.array(0, min(runs.size[0], max((1 << 23) // runs.size[1], 2)))
        areas.update(LabelMap.of(array).counts())
        for first, second in ((array[1:], array[:-1]), (array[:, 1:], array[:, :-1])):
            edge = (first != second) & (first != TRANSPARENT) & (second != TRANSPARENT)
            values, counts = np.unique([first[edge], second[edge]], return_counts=True)
            borders.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
    return min((2 * areas[label] / border for label, border in borders.items()), default=None)


@dataclass(eq=False, kw_only=True)
class MapScale(SceneScale):
    """The input's size and the tiles, as the training masks call for them."""

    input_size: Size = learned((0, 0))
    typical_size: Size = learned()

    @property
    def usual_image(self) -> Size:
        return self.typical_size

    def learn_scale(self, maps: Sequence[LabelMap], request: Request) -> None:
        sizes = np.array([runs.size for runs in maps])
        areas, size, tile = sizes.prod(1), request.given_size or self.given_tile(), None
        self.typical_size = maps[np.argsort(areas)[len(areas) // 2]].size
        self.largest_area, side = int(areas.max()), math.sqrt(math.prod(self.typical_size))
        if size is None:
            wanted = self._wanted_side(maps, side, request)
            if self.tile_size is not None and wanted > _MOST_WHOLE:
                tile = (round(_TILE * nearest_power(side / wanted, _STEP)),) * 2
                size = _TILE, _TILE
            else:
                size = self._whole_size(sizes, wanted)
        self.input_size = int(size[0]), int(size[1])
        self.settle_tiles(tile)
        self.expect_tiles(self.typical_size, self.tile_size_)

    def _whole_size(self, sizes: np.ndarray, side: float) -> Size:
        """Round the side and the proportions, but not those that most images have."""
        height, width = self.typical_size
        ratio, is_usual = width / height, (sizes == self.typical_size).all(1).mean() > 0.5
        if not is_usual:
            ratio = nearest_power(float(np.median(sizes[:, 1] / sizes[:, 0])), _STEP)
        if not (is_usual and side == math.sqrt(height * width)):
            side = nearest_power(side, _STEP, _USUAL)
        side = min(side, _MOST_WHOLE)
        return round(side / math.sqrt(ratio)), round(side * math.sqrt(ratio))

    @staticmethod
    def _wanted_side(maps: Sequence[LabelMap], side: float, request: Request) -> float:
        """Shrink the typical image as far as its thinnest class allows."""
        width = thinnest(maps)
        needed = _WITHOUT_EDGES if width is None else max(side * _THINNEST / width, _USUAL)
        return min(needed, side if callable(request.settings.model) else max(side, _LEAST))

    def lay_out(self, image: Size, tiling: Tiling, spec: InputSpec, *, training: bool) -> Views:
        """A tile that is cut short by its image's edge keeps the scale of a full one."""
        zoom = math.inf
        if self.tile_size_:
            full = tiling.size if self.tile_size == "auto" else self.tile_size_
            zoom = min(np.divide(spec.size, full))
        return Views.grid(image, Tiling(tiling.size, 0) if training else tiling, zoom)

    def is_cut(self, plans: Sequence[Views]) -> bool:
        """Tell whether these views differ from the images as they are read on their own."""
        return self.tile_size_ is not None or any(len(views) > 1 for views in plans)
