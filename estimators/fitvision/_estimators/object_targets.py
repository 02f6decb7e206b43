"""Checking the objects in y against their pictures."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from fitvision._utils.messages import first_few
from fitvision.datasets.samples import Samples, sizes_of
from fitvision.structures import Instances
from fitvision.structures.instances import as_instances

_MARGIN, _LEAST_SHAPE, _LONE_POINT = 0.1, 0.25, 0.05


def checked_objects(y: Any, samples: Samples, names: tuple[str, str], needs: str) -> np.ndarray:
    """Give an Instances for each picture, which knows its size and has the field it ``needs``."""
    if isinstance(y, Instances | Mapping) or not hasattr(y, "__iter__"):
        raise TypeError(
            f"{names[1]} must hold the objects of each picture. For one, pass [objects]."
        )
    y = list(y)
    if len(y) != len(samples):
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: {names[0]} has "
            f"{len(samples)} and {names[1]} has {len(y)}. Give one entry for each picture."
        )
    checked = np.empty(len(y), object)
    for row, (target, size) in enumerate(zip(y, sizes_of(samples, names[0]), strict=True)):
        where = f"Sample {row} of {names[1]}"
        checked[row] = found = as_instances(target, where, size)[:]
        if size and found.image_size not in (None, size) and len(found):
            raise ValueError(
                f"{where} is for a picture of (height, width) {found.image_size}, but that in "
                f"{names[0]} is {size}. Resize the labels with the pictures."
            )
        found.image_size = size or found.image_size or (2**20, 2**20)  # unreadable; never used
        _check_fields(found, where, needs)
    largest = max(found.boxes.max(initial=0) for found in checked)
    if 0 < largest <= 1:
        raise ValueError(
            f"No box in {names[1]} reaches past 1, so they look normalised. Give (x1, y1, x2, y2) "
            "in pixels: multiply by the width and the height."
        )
    return checked


def _check_fields(found: Instances, where: str, needs: str) -> None:
    field = {"masks": found._shapes, "keypoints": found.keypoints}.get(needs, ())
    if len(found) and field is None:
        raise ValueError(f"{where} has no {needs}. Give each object its own, or use a Detector.")
    if any(label is None or label != label for label in found.labels.tolist()):
        raise ValueError(f"{where} has a label that is None or NaN. Name it, or drop the object.")
    if needs == "keypoints" and found.keypoints is not None and len(found):
        points = found.keypoints[found.keypoints[..., 2] > 0, :2]
        if len(points) > 1 and points.max() <= 1 < found.boxes[:, :2].max():
            raise ValueError(f"The keypoints of {where.lower()} look normalised. Give pixels.")
        found.boxes = _with_room(found)


def _with_room(found: Instances) -> np.ndarray:
    """Widen the boxes that are no more than their points' extent, which may have no area."""
    assert found.image_size is not None
    extents = Instances(keypoints=found.keypoints).boxes
    derived = (extents == found.boxes).all(1) & found.boxes.any(1)
    middle, sides = (extents[:, :2] + extents[:, 2:]) / 2, extents[:, 2:] - extents[:, :2]
    longest = sides.max(1, keepdims=True)
    longest = np.where(longest > 0, longest, _LONE_POINT * max(found.image_size))
    sides = np.maximum(sides, _LEAST_SHAPE * longest) + 2 * _MARGIN * longest
    roomy = np.hstack([middle - sides / 2, middle + sides / 2]).clip(0, found.image_size[::-1] * 2)
    return np.where(derived[:, None], roomy, found.boxes)


def classes_in(y: np.ndarray) -> np.ndarray:
    """Give the sorted labels, which must all be text or all be numbers."""
    rows = {isinstance(k, str): row for row, found in enumerate(y) for k in found.labels.tolist()}
    if not rows:
        raise ValueError(f"None of the {len(y)} training pictures has an object. Label some.")
    if len(rows) > 1:
        raise ValueError(
            f"y mixes labels: sample {rows[True]} has text, and sample {rows[False]} has "
            f"{first_few(y[rows[False]].labels.tolist())}. Use one type; an object without a "
            "label counts as 0."
        )
    return np.unique(np.concatenate([found.labels for found in y if len(found)]))


def keypoint_count(y: np.ndarray, name: str, expected: int | None = None) -> int:
    """Give the number of keypoints, which every object must have."""
    for row, found in enumerate(y):
        if len(found):
            count = found.keypoints.shape[1]
            expected = expected or count
            if count != expected or not count:
                raise ValueError(
                    f"Sample {row} of {name} has {count} keypoints an object, where "
                    f"{expected or 'some'} are expected. Give every point; an unlabelled one is "
                    "(0, 0, 0)."
                )
    return expected or 0
