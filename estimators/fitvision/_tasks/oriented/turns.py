"""Turning the training images: how far, and for a frozen backbone how to do so seldom."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from fitvision._data.augment.objects import ObjectAugmentation
from fitvision._data.augment.warping import warped, warped_features
from fitvision._data.batching.batches import KeptMaps
from fitvision._tasks.objects.batches import stacked
from fitvision._utils.hashing import derive
from fitvision.structures import Batch, rectangles
from fitvision.structures.fields import translations
from fitvision.structures.objects import Objects

TURNS = frozenset({"degrees", "shear", "flip", "flip_vertical"})
_LEAST_DEGREES, _MOST_DEGREES = 10, 45
_UPRIGHT = 0.5  # degrees
_FEWEST_OF_A_CLASS = 5


def _spread(degrees: np.ndarray, fold: int) -> float:
    """Give the circular deviation of angles that repeat ``fold`` times a turn, in degrees."""
    n, mean = len(degrees), np.exp(1j * fold * np.radians(degrees)).mean()
    agreement = np.clip((n * abs(mean) ** 2 - 1) / (n - 1), 1e-9, 1)  # of two different objects
    return float(np.degrees(np.sqrt(-np.log(agreement)) / fold))


def usual_degrees(objects: Objects) -> float:
    """Turn about as far as the angles vary in the steadiest class, which may be known by its angle.

    Upright boxes are never turned, since they say nothing of the angles of their objects.
    """
    _, _, widths, heights, degrees = rectangles.oriented_boxes(objects.extras["corners"]).T
    if (np.abs((degrees + 45) % 90 - 45) < _UPRIGHT).all():
        return 0
    degrees = degrees + 90 * (heights > widths)
    classes = (degrees[objects.labels == label] for label in np.unique(objects.labels))
    spreads = [_spread(c, fold) for c in classes if len(c) >= _FEWEST_OF_A_CLASS for fold in (2, 4)]
    reach = np.sqrt(3) * min(spreads, default=0)  # of a uniform draw with that deviation
    return float(np.clip(5 * round(reach / 5), _LEAST_DEGREES, _MOST_DEGREES))


@dataclass(frozen=True)
class TurnedViews:
    """Each image has a few views, of which the first is the image and the others are turned.

    The channels of a feature map stand for directions, so a map that was turned or mirrored would
    contradict its labels. The backbone runs on each view, and its maps are only zoomed and shifted.
    """

    augment: ObjectAugmentation
    seed: int

    def turn(self, row: int, view: int, size: np.ndarray) -> np.ndarray:
        """Give the (3, 3) map of a view, for inputs of this (width, height)."""
        if not view:
            return np.eye(3)
        strengths = {k: v for k, v in self.augment.strengths.items() if k in TURNS}
        rng = np.random.default_rng(derive(self.seed, "turns", row, view))
        there, back = translations(np.array([size / 2, -size / 2]))
        return there @ ObjectAugmentation(strengths).distortions(rng, 1)[0] @ back

    def look(self, row: int, image: Tensor, view: int) -> Tensor:
        if not view:
            return image
        size, grey = np.array(image.shape[:0:-1]), self.augment.padding / 255
        return warped(image[None] - grey, self.turn(row, view, size)[None], *[size] * 3)[0] + grey

    def batch(
        self,
        features: KeptMaps,
        n_views: int,
        stride: int,
        batch: Batch[Objects],
        rng: np.random.Generator,
    ) -> Batch[Objects]:
        """Give a batch the maps of one view of each image, zoomed and shifted."""
        assert batch.rows is not None
        x, size, rows = batch.inputs, np.array(batch.inputs.shape[:1:-1]), batch.rows.tolist()
        views = rng.integers(n_views, size=len(rows)).tolist()
        turns = np.array([self.turn(*pair, size) for pair in zip(rows, views, strict=True)])
        objects = self.augment.followed(batch.targets, turns[batch.targets.images], size)
        others = {k: v for k, v in self.augment.strengths.items() if k not in TURNS}
        moves, objects = replace(self.augment, strengths=others).moves(objects, size, stride, rng)
        maps = stacked(features(rows, x, views), x)
        maps = [warped_features(level, moves, size) for level in maps]
        return replace(batch, targets=objects, features=maps)
