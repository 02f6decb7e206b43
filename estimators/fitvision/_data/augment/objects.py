"""Augmenting a batch of images together with their boxes, masks and keypoints.

Every image is resampled once: a mosaic, zoom, turn and mirror make one affine map.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from fitvision._data.augment.images import on_device_of
from fitvision._data.augment.warping import Size, warped
from fitvision._utils.messages import unknown
from fitvision.structures import Batch
from fitvision.structures.fields import Motion, translations
from fitvision.structures.letterbox import GREY
from fitvision.structures.objects import Objects

# The largest value of each strength. All are 0 when off.
LIMITS = {
    **{"mosaic": 1, "close_mosaic": 1, "scale": 0.95, "translate": 1, "degrees": 180, "shear": 45},
    **{"flip": 1, "flip_vertical": 1, "hue": 1, "saturation": 1, "brightness": 1, "mixup": 1},
}
PRESETS: dict[str, dict[str, float]] = {
    "mosaic": {"mosaic": 1.0, "close_mosaic": 0.25},
    "affine": {"scale": 0.5, "translate": 0.1},
    "colour": {"hue": 0.015, "saturation": 0.7, "brightness": 0.4},
    "flip": {"flip": 0.5},
}
_LEAST_SIDE, _LEAST_SHARE = 2, 0.1  # of a box that augmentation leaves
_SHARP_SHARE, _ALL_SHARP_FROM = 0.25, 0.7  # of the images, and of the run


def parse(choice: Mapping[str, float] | Iterable[str] | None) -> dict[str, float]:
    """Check an ``augment`` parameter, and give the strengths that are not 0."""
    if not isinstance(choice, Mapping):
        strengths: dict[str, float] = {}
        for name in [choice] if isinstance(choice, str) else map(str, choice or ()):
            if (preset := PRESETS.get("colour" if name == "color" else name)) is None:
                raise ValueError(unknown("augmentation", name, PRESETS))
            strengths |= preset
        return parse(strengths)
    for name, value in choice.items():
        if name not in LIMITS:
            raise ValueError(unknown("augmentation strength", name, LIMITS))
        if not (isinstance(value, Real) and 0 <= float(value) <= LIMITS[name]):
            raise ValueError(f"augment[{name!r}] must be from 0 to {LIMITS[name]}. Got {value!r}.")
    return {name: float(choice[name]) for name in LIMITS if choice.get(name)}


@dataclass(frozen=True)
class ObjectAugmentation:
    """``progress`` tells the share of the run that is done. ``flip_idx`` pairs keypoints."""

    strengths: Mapping[str, float]
    progress: Callable[[], float] = float
    flip_idx: np.ndarray | None = None
    padding: float = GREY

    def __call__(self, batch: Batch, rng: Generator) -> Batch:
        images, objects = batch.inputs, batch.targets
        if self.strengths.keys() - PRESETS["colour"].keys():
            images, objects = self._moved(images, objects, rng)
        if "mixup" in self.strengths and len(images) > 1 and self._is_open():
            images, objects = self._mixed(images, objects, rng)
        if self.strengths.keys() & PRESETS["colour"].keys():
            images = self._recoloured(images, rng)
        return replace(batch, inputs=images, targets=objects)

    def moves(
        self, objects: Objects, size: Size, cell: int, rng: Generator
    ) -> tuple[np.ndarray, Objects]:
        """Draw an (N, 3, 3) map for each input of this (width, height), and move its objects.

        These are for feature maps, which resampling blurs, while prediction sees them sharp. So
        some only flip and shift by whole cells of ``cell`` pixels, and late in the run all do.
        """
        n, size = len(objects.windows), np.array(size)
        middles = objects.windows.reshape(n, 2, 2).mean(1)
        places = middles + size * self._either_way("translate", rng, n, 2)
        maps = translations(places) @ self.distortions(rng, n) @ translations(-middles)
        sharp = (rng.random(n) < _SHARP_SHARE) | (self.progress() > _ALL_SHARP_FROM)
        flips = np.sign(maps[sharp, :2, :2]) * np.eye(2)
        shifts = places[sharp] - flips.diagonal(0, 1, 2) * middles[sharp]
        maps[sharp, :2, :2], maps[sharp, :2, 2] = flips, cell * np.round(shifts / cell)
        objects = replace(objects, windows=np.tile([0, 0, *size], (n, 1)))
        return maps, self.followed(objects, maps[objects.images], size)

    def _either_way(self, name: str, rng: Generator, *shape: int) -> np.ndarray:
        return rng.uniform(-1, 1, shape) * self.strengths.get(name, 0)

    def _chance(self, name: str, rng: Generator, n: int) -> np.ndarray:
        return rng.random(n) < self.strengths.get(name, 0)

    def _is_open(self) -> bool:
        """Tell whether mosaic and mixup still apply."""
        return self.progress() < 1 - self.strengths.get("close_mosaic", 0)

    def _mixed(self, images: Tensor, objects: Objects, rng: Generator) -> tuple[Tensor, Objects]:
        """Blend some images about evenly with the next in the batch, and add its objects."""
        n = len(images)
        chosen = self._chance("mixup", rng, n)
        shares = on_device_of(images, (rng.beta(32, 32, n) * chosen).reshape(n, 1, 1, 1))
        targets, offsets = np.nonzero(np.stack([np.ones(n, bool), chosen], 1))
        both = objects.of_images((targets + offsets) % n).gathered(targets, objects.windows)
        return images.lerp(images.roll(-1, 0), shares), both

    def distortions(self, rng: Generator, n: int) -> np.ndarray:
        """Draw (n, 3, 3) maps that leave the origin in place."""
        zoom = 1 + self._either_way("scale", rng, n)
        angle = np.radians(self._either_way("degrees", rng, n))
        turn, shear, mirror = np.tile(np.eye(3), (3, n, 1, 1))
        turn[:, 0, 0] = turn[:, 1, 1] = zoom * np.cos(angle)
        turn[:, 1, 0], turn[:, 0, 1] = zoom * np.sin(angle), -zoom * np.sin(angle)
        shear[:, [0, 1], [1, 0]] = np.tan(np.radians(self._either_way("shear", rng, n, 2)))
        mirror[self._chance("flip", rng, n), 0, 0] = -1
        mirror[self._chance("flip_vertical", rng, n), 1, 1] = -1
        return shear @ turn @ mirror

    def _moved(self, images: Tensor, objects: Objects, rng: Generator) -> tuple[Tensor, Objects]:
        n, _, height, width = images.shape
        size = np.array([width, height])
        mosaic = self._chance("mosaic", rng, n) & self._is_open()
        # In a mosaic an image and three others of its batch meet in the middle of a sheet.
        sources = rng.integers(n, size=(n, 4))
        sources[np.arange(n), rng.integers(4, size=n) * mosaic] = np.arange(n)
        targets, quarters = np.nonzero(mosaic[:, None] | (np.arange(4) == 0))
        sources = sources[targets, quarters]
        tiles = objects.of_images(sources)
        beyond = np.stack([quarters % 2, quarters // 2], 1) == 1
        touching = np.where(beyond, tiles.windows[:, :2], tiles.windows[:, 2:])
        offsets = (size - touching) * mosaic[targets, None]
        sheets = images - self.padding / 255  # so that the sampler's zeros come out grey
        if mosaic.any():
            sheets = _pasted(sheets, sources, targets, tiles.windows, offsets)

        middles = objects.windows.reshape(n, 2, 2).mean(1)
        pivots = np.where(mosaic[:, None], size * rng.uniform(0.5, 1.5, (n, 2)), middles)
        places = np.where(mosaic[:, None], size / 2, middles)
        places = places + size * self._either_way("translate", rng, n, 2)
        maps = translations(places) @ self.distortions(rng, n) @ translations(-pivots)
        images = warped(sheets, maps, sheets.shape[:1:-1], size, size).add_(self.padding / 255)
        by_object = (maps[targets] @ translations(offsets))[tiles.images]
        if regions := tiles.unannotated:
            from_middle = (translations(-size[None]) @ np.linalg.inv(maps))[targets, :2]
            bounds = from_middle * (np.where(beyond, 1, -1) * mosaic[targets, None])[..., None]
            tiles = replace(tiles, unannotated=replace(regions, bounds=bounds[regions.images]))
        tiles = tiles.gathered(targets, np.tile([0, 0, *size], (n, 1)))
        return images, self.followed(tiles, by_object, size)

    def followed(self, objects: Objects, maps: np.ndarray, size: np.ndarray) -> Objects:
        """Move each object by its map, and keep those that an input of this size still shows."""
        motion, window = Motion(maps, self.flip_idx), np.array([0, 0, *size])
        whole = objects.changed(lambda field, values: field.moved(values, motion))
        inside = whole.changed(lambda field, values: field.clipped(values, window))
        sides, whole_sides = (part.boxes[:, 2:] - part.boxes[:, :2] for part in (inside, whole))
        # A box that was thin from the start is kept.
        visible = ((sides > _LEAST_SIDE) | (sides == whole_sides)).all(1)
        visible &= inside.areas > _LEAST_SHARE * whole.areas
        return inside[visible]

    def _recoloured(self, images: Tensor, rng: Generator) -> Tensor:
        """Turn and stretch the colours about the grey axis, and scale them, with one matrix."""
        n, channels = images.shape[:2]
        angle = 2 * math.pi * self._either_way("hue", rng, n, 1, 1)
        saturation = 1 + self._either_way("saturation", rng, n, 1, 1)
        brightness = 1 + self._either_way("brightness", rng, n, 1, 1)
        matrices = np.eye(channels) * brightness
        if channels == 3:
            grey = np.full((3, 3), 1 / 3)
            across = np.cross(np.eye(3), np.ones(3) / math.sqrt(3))
            turned = np.cos(angle) * (np.eye(3) - grey) + np.sin(angle) * across
            matrices = (grey + saturation * turned) @ matrices
        # Values outside 0 to 1 are not 8-bit pixels, and keep their range.
        low, high = torch.aminmax(images)
        mixed = on_device_of(images, matrices) @ images.flatten(2)
        return mixed.clamp_(low.clamp(max=0), high.clamp(min=1)).view(images.shape)


def _pasted(
    images: Tensor,
    sources: np.ndarray,
    targets: np.ndarray,
    windows: np.ndarray,
    offsets: np.ndarray,
) -> Tensor:
    n, channels, height, width = images.shape
    sheets = images.new_zeros(n, channels, 2 * height, 2 * width)
    for source, target, window, (dx, dy) in zip(sources, targets, windows, offsets, strict=True):
        left, top, right, bottom = window
        tile = images[source, :, top:bottom, left:right]
        sheets[target, :, top + dy : bottom + dy, left + dx : right + dx] = tile
    return sheets
