"""What the readers of object labels share: picture sizes, mending, and one summary warning."""

from __future__ import annotations

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from fitvision._utils.messages import first_few, warn
from fitvision.datasets import decoding
from fitvision.datasets.errors import UnreadableImageError
from fitvision.structures import Instances, masks
from fitvision.structures.frames import Size
from fitvision.structures.instances import SURE_POINT, as_instances, with_room

NORMALISED = 1.5  # coordinates that all stay below this are shares of the picture, not pixels


def class_name(text: object) -> str:
    """Spell a class one way, whichever system typed its accents."""
    name = unicodedata.normalize("NFC", "" if text is None else str(text)).strip()
    if not name:
        raise ValueError("a class has no name")
    return name


def upright_size(path: str | os.PathLike[str]) -> tuple[Size, int]:
    """Give a picture's upright (height, width) and its EXIF orientation, from its header."""
    try:
        with decoding.opened(path) as image:
            sideways = decoding.is_sideways(image)
            size = image.size if sideways else image.size[::-1]
            return (size[0], size[1]), decoding.orientation(image) if sideways else 1
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise UnreadableImageError(f"{path}: {error}. Mend or remove it.") from error


def _turned(found: Instances, orientation: int) -> Instances:
    """Carry labels from a sideways picture's stored pixels to its upright ones."""
    assert found.image_size is not None
    height, width = found.image_size

    def move(points: np.ndarray) -> np.ndarray:
        x, y = points[..., 0], points[..., 1]
        moved = points.copy()
        moved[..., 0] = height - y if orientation in (6, 7) else y
        moved[..., 1] = width - x if orientation in (7, 8) else x
        return moved

    def turn(shape: masks.Shape) -> Any:
        if isinstance(shape, list):
            return [move(piece) for piece in shape]
        stored = Image.fromarray(masks.decode(shape, (height, width)))
        return masks.encode(np.asarray(decoding.upright(stored, orientation)))

    turned = found[:]
    turned.image_size = (width, height)
    turned.boxes = np.sort(move(found.boxes.reshape(-1, 2, 2)), axis=1).reshape(-1, 4)
    turned.keypoints = None if found.keypoints is None else move(found.keypoints)
    turned._shapes = None if found._shapes is None else [turn(shape) for shape in found._shapes]
    return turned


class Collector:
    """Gathers a set's pictures and objects, mending what is slightly wrong and noting where."""

    def __init__(self, source: object) -> None:
        self.source = source
        self.paths: list[str] = []
        self.targets: list[Instances] = []
        self.notes: defaultdict[str, list[str]] = defaultdict(list)
        self._largest = 0.0

    def note(self, what: str, where: str) -> None:
        self.notes[what].append(where)

    def add(self, path: object, found: Instances, places: Sequence[str], slack: float = 0) -> None:
        """Add a picture. ``places`` says where each object is written.

        Boxes are clipped to the picture; those within ``slack`` pixels of it without a note.
        """
        assert found.image_size is not None
        self._largest = max(self._largest, found.boxes.max(initial=0))
        clipped = found.boxes.clip(0, found.image_size[::-1] * 2)
        moved = np.abs(clipped - found.boxes).max(1, initial=0) > slack
        empty = (clipped[:, 2] <= clipped[:, 0]) | (clipped[:, 3] <= clipped[:, 1])
        for index in np.flatnonzero(moved | empty).tolist():
            what = "Dropped, as they have no area" if empty[index] else "Clipped to the picture"
            self.note(what, places[index])
        found.boxes = clipped
        if found.keypoints is not None:
            points, labelled = found.keypoints[..., :2], found.keypoints[..., 2] > 0
            inside = points.clip(0, found.image_size[::-1])
            beyond = labelled & (np.abs(inside - points) > slack).any(2)
            for index in np.flatnonzero(beyond.any(1)).tolist():
                self.note("Keypoints clipped to the picture", places[index])
            points[beyond] = inside[beyond]
        self.paths.append(str(path))
        self.targets.append(found[~empty])

    def add_in_pixels(self, path: str, found: Instances, places: Sequence[str], where: str) -> None:
        """Add labels that state their picture's size, checking that against the picture."""
        if os.path.isfile(path):
            size, orientation = upright_size(path)
            if orientation > 4 and found.image_size == size[::-1] != size:
                found = _turned(found, orientation)
            elif found.image_size != size:
                raise ValueError(
                    f"{where} is for (height, width) {found.image_size}, but {path} is {size}. "
                    "If the pictures were resized, resize the labels too."
                )
        self.add(path, found, places, slack=1)

    def result(self, looked_in: object) -> tuple[np.ndarray, np.ndarray]:
        """Give ``(X, y)``, with one warning for all the notes."""
        notes = " ".join(
            f"{what} ({len(places)}): {first_few(places, '; ')}."
            for what, places in self.notes.items()
        )
        if not any(map(len, self.targets)):
            raise ValueError(
                f"{self.source} has no usable labels for its {len(self.paths)} pictures. They "
                f"were looked for in {looked_in}. {notes}".strip()
            )
        if self._largest < NORMALISED:
            raise ValueError(
                f"No box in {self.source} reaches far past 1, so they look normalised. This format "
                "needs pixels: multiply by the width and the height."
            )
        if notes:
            warn(f"Reading {self.source}: {notes}")
        y = np.fromiter(self.targets, object, len(self.targets))
        return np.array(self.paths, dtype=object), y


def labelled_files(X: Any, y: Any) -> list[tuple[str, Instances, Size]]:
    """Check a writer's arguments, and give each path with its objects and size."""
    if len(X) != len(y):
        raise ValueError(f"X has {len(X)} pictures but y has {len(y)} entries. Give one each.")
    rows = []
    for index, (path, target) in enumerate(zip(X, y, strict=True)):
        if not decoding.is_path(path):
            raise TypeError(f"Sample {index} is no path. Label files refer to pictures by name.")
        size = getattr(target, "image_size", None) or upright_size(path)[0]
        found = with_room(as_instances(target, f"Sample {index}", size), size, flat_only=True)
        if found.scores is not None and found.keypoints is not None:
            found = found[:]  # label files have a visibility where predictions have a confidence
            third = found.keypoints[..., 2]
            third[...] = np.where(third % 1 > 0, 2 * (third > SURE_POINT), third)
        rows.append((os.path.abspath(path), found, size))
    return rows


def class_list(rows: list[tuple[str, Instances, Size]], classes: Any) -> list[str]:
    """Give the class names to write: those given, or else the labels in sorted order."""
    used = {label for _, found, _ in rows for label in found.labels.tolist()}
    if classes is None:
        return [str(label) for label in sorted(used)]
    names = [str(name) for name in classes]
    if missing := sorted({str(label) for label in used} - set(names)):
        raise ValueError(f"y has labels that are not in classes: {first_few(missing)}.")
    return names
