"""From a format's annotations to ``Instances``, mending what is slightly wrong and noting where."""

from __future__ import annotations

import itertools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fitvision._data.boxes import NORMALISED, SLACK, clip_boxes
from fitvision._data.errors import UnreadableImageError
from fitvision._data.images import decoding
from fitvision._data.images.kinds import is_path
from fitvision._utils.documents import Json
from fitvision._utils.messages import first_few
from fitvision._utils.notes import Notes
from fitvision._utils.text import EncodingError
from fitvision.datasets.formats import geometry, oriented
from fitvision.datasets.formats.copies import COPIES, copies_among
from fitvision.datasets.formats.layout import NO_IMAGE, NO_LABELS
from fitvision.datasets.formats.parts import EmptySplitError, Part, Source
from fitvision.structures import Instances, masks
from fitvision.structures.boxes import box_areas
from fitvision.structures.instances import as_instances, with_room
from fitvision.structures.letterbox import Size

ImageFile = str | Mapping[str, Any]  # a path, or the bytes and path of an embedded image
MAX_KEYPOINTS = 10_000
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError)
_DROPPED = "Dropped, as they are malformed"
# The fields that a set may lack, each with its name in an annotation.
_OPTIONAL = {"masks": "shape", "scores": "score", "track_ids": "track"}
_OPTIONAL |= {"iscrowd": "iscrowd", "area": "area"}


def class_name(text: object) -> str:
    """Spell a class one way, whichever system typed its accents."""
    name = unicodedata.normalize("NFC", "" if text is None else str(text)).strip()
    if not name:
        raise ValueError("it has no class name")
    return name


def track_number(given: Json) -> int | None:
    """Read the number of an object's track. Tools also keep names there, which are not used."""
    return int(float(given)) if re.fullmatch(r"\d{1,15}(\.0)?", str(given)) else None


def upright_size(path: object) -> Size:
    """Give an image's upright (height, width), from its header."""
    try:
        return decoding.header(path).size
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise UnreadableImageError(f"{path}: {error}. Fix or remove it.") from error


def stated_size(height: Json, width: Json) -> Size | None:
    """Read the size that labels state. Some tools leave it out, or write 0 or null."""
    try:
        size = int(float(height)), int(float(width))
    except MALFORMED:
        return None
    if size[0] * size[1] > decoding.MAX_PIXELS:
        raise ValueError(f"its size {size} is not within 1 to {decoding.MAX_PIXELS:,} pixels")
    return size if min(size) > 0 else None


def image_of(source: Source, file: str, stated: str = "") -> str | None:
    """Find the image of a label file, which may state the image's name."""
    return source.finder.paired(file, stated) or source.finder.elsewhere(file, stated)


@contextmanager
def dropping(notes: Notes, place: object, what: str = _DROPPED) -> Iterator[None]:
    """Note a malformed entry, and go on without it."""
    try:
        yield
    except EncodingError:  # leaving such files out would lose the classes that they name
        raise
    except MALFORMED as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else error
        notes.add(what, place, why=why)


def no_labels(problem: str, notes: Notes) -> ValueError:
    is_damaged = _DROPPED in notes.places
    return ValueError(f"{problem} {notes}") if is_damaged else EmptySplitError(problem, notes)


def disagreement(first: object, second: object, image: object) -> ValueError:
    return ValueError(
        f"{first} and {second} label {image} differently. Remove one of the two files, or give "
        "the path of the other."
    )


def unclear(file: object, what: str, candidates: Sequence[str]) -> ValueError:
    return ValueError(
        f"{file} does not show which {what} (candidates: {first_few(candidates) or 'none'}). "
        "Pass one of them as label=."
    )


class Pose(NamedTuple):
    """What the keypoints of a set's objects have in common."""

    n_points: int = 0
    flip_idx: list[int] | None = None
    skeleton: list[list[int]] | None = None


@dataclass(slots=True)
class Annotation:
    """One object in pixels. Without a box, it gets that of its shape or its (K, 3) keypoints."""

    label: str | int
    place: str
    box: np.ndarray | None = None
    shape: masks.Shape | None = None
    keypoints: np.ndarray | None = None
    score: float | None = None
    track: int | None = None
    iscrowd: bool | None = None
    area: float | None = None
    is_rotated: bool = False  # its shape was drawn as an oriented box

    def rotate(self, degrees: float) -> None:
        """Turn a box about its centre, into a polygon."""
        if self.box is not None and self.shape is None:
            self.shape, self.box = [geometry.rotated(geometry.corners(self.box), degrees)], None
            self.is_rotated = True


def boxes_of(annotations: Iterable[Annotation]) -> np.ndarray:
    return np.reshape([one.box for one in annotations if one.box is not None], (-1, 4))


@dataclass(slots=True)
class _Image:
    item: ImageFile
    size: Size  # as the labels see it
    orientation: int  # which makes that upright
    annotations: list[Annotation]
    file: object
    is_labelled: bool
    absent: Sequence[str] | None


class Collector:
    """Gathers a split's images and their objects.

    ``unlabelled`` is the option of that name. Under "auto", images that may not have been labelled
    are backgrounds if they are no more than the share ``most``.
    """

    def __init__(
        self,
        source: object,
        notes: Notes | None = None,
        *,
        unlabelled: str = "auto",
        most: float = 1 / 2,  # for exports that list every image, opened or not
    ) -> None:
        self._unlabelled, self._most = unlabelled, most
        self.source, self.notes = source, Notes() if notes is None else notes
        self._images: list[_Image] = []
        self._by_path: dict[str, _Image] = {}
        self._n_seen = self._n_boxes = 0
        self._backwards: list[str] = []

    def add(
        self,
        item: ImageFile,
        entries: Iterable[Any],
        file: object,
        stated: Size | None = None,
        *,
        is_labelled: bool = True,
        absent: Sequence[str] | None = None,
        parse: Callable[[Any, Size], Annotation] = lambda annotation, size: annotation,
    ) -> None:
        """Add an image with the objects that ``file`` gives it.

        Each entry has a ``place``, and ``parse`` makes it an annotation for an image of some size.
        If any classes are stated to be ``absent``, only they and the objects' were looked for.
        """
        self._n_seen += 1
        if (seen_as := self._view(item, stated, file)) is None:
            return
        image = _Image(item, *seen_as, [], file, is_labelled, absent)
        for entry in entries:
            with dropping(self.notes, entry.place):
                image.annotations.append(self._checked(parse(entry, image.size), image.size))
        earlier = self._by_path.setdefault(item, image) if isinstance(item, str) else image
        differs = earlier is not image and _summary(earlier) != _summary(image)
        if earlier.file == file:
            self._images.append(image)
            if differs:
                what = "Images that are listed again with other objects, and stay separate samples"
                self.notes.add(what, item)
        elif differs:
            raise disagreement(earlier.file, file, item)

    def has(self, image: str) -> bool:
        return image in self._by_path

    def _view(self, item: ImageFile, stated: Size | None, file: object) -> tuple[Size, int] | None:
        """Give the size that the labels are for, and the orientation that makes it upright."""
        name = item if is_path(item) else file
        if isinstance(item, str) and not os.path.isfile(item):
            if stated is None:
                self.notes.add(NO_IMAGE, item)
            return stated and (stated, 1)
        try:
            size, orientation, _ = decoding.header(item)
        except Exception as error:  # each of Pillow's decoders fails in its own way
            self.notes.add("Left out images that cannot be read", name, why=error)
            return None
        if stated in (None, size):
            return size, 1
        if orientation > 4 and stated == size[::-1]:
            return size[::-1], orientation
        self.notes.add(
            "Left out images of another size than their labels state; if they were resized, "
            "resize the labels too",
            name,
            why=f"(height, width) is {size}, and {file} says {stated}",
        )
        return None

    def _checked(self, one: Annotation, size: Size) -> Annotation:
        if one.shape is not None:
            try:
                one.shape = masks.checked(one.shape, size)
            except MALFORMED as error:
                if one.box is None:
                    raise
                self.notes.add("Kept the box of a malformed mask", one.place, why=error)
                one.shape = None
        if one.box is None and one.shape is not None:
            one.box = masks.extent(one.shape)
        elif one.box is None and one.keypoints is not None:
            points = Instances(keypoints=one.keypoints[None], image_size=size)
            one.box = with_room(points, size, flat_only=True).boxes[0]
        elif one.box is None:
            raise ValueError("it has no box, mask or keypoints")
        self._n_boxes += 1
        x1, y1, x2, y2 = geometry.numbers(one.box, 4).tolist()
        if x2 < x1 or y2 < y1:
            self._backwards.append(one.place)
            one.box = np.array([min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)])
        return one

    def _leave_out_copies(self) -> None:
        files = [(i.item, i.is_labelled) for i in self._images if isinstance(i.item, str)]
        labelled = {path for path, is_labelled in files if is_labelled}
        copies = copies_among({path for path, _ in files} - labelled, labelled)
        self.notes.add(COPIES, *sorted(copies))
        self._images = [i for i in self._images if not (is_path(i.item) and i.item in copies)]

    def _leave_out_unlabelled(self) -> None:
        """Training on an image that nobody labelled would teach that its objects are background."""
        if self._unlabelled == "skip":
            what = "Left out images without objects"
            kept = [bool(image.annotations) for image in self._images]
        else:
            what = NO_LABELS
            kept = [image.is_labelled for image in self._images]
            most = {"background": 1, "keep": 0}.get(self._unlabelled, self._most)
            if kept.count(False) <= most * len(kept):
                return
        left = (image for image, keep in zip(self._images, kept, strict=True) if not keep)
        self.notes.add(what, *(i.item if is_path(i.item) else i.file for i in left))
        self._images = list(itertools.compress(self._images, kept))

    def part(
        self,
        looked_in: object,
        *,
        with_masks: bool = False,
        pose: Pose | None = None,
        classes: list[str] | None = None,
        task: str | None = None,
    ) -> Part:
        """Give the split. Where any object has a mask or keypoints, all get them."""
        if 2 * len(self._backwards) > self._n_boxes:
            raise ValueError(
                f"{self._backwards[0]}: the box ends before it starts, as most do, so they look "
                "like (x, y, width, height). This format needs the far corner."
            )
        what = "Swapped the corners of boxes that ended before they began"
        self.notes.add(what, *self._backwards)
        self._leave_out_copies()
        self._leave_out_unlabelled()
        every = [one for image in self._images for one in image.annotations]
        given = {k for k, v in _OPTIONAL.items() if any(getattr(a, v) is not None for a in every)}
        given |= {"masks"} if with_masks else set()
        y = [self._upright_and_clipped(i, _instances(i, given, pose)) for i in self._images]
        if not any(map(len, y)):
            raise no_labels(
                f"{self.source} has no usable labels for its {self._n_seen} images. They were "
                f"looked for in {looked_in}.",
                self.notes,
            )
        if boxes_of(every).max() < NORMALISED:
            raise ValueError(
                f"No box in {self.source} reaches far past 1, so they look normalised. This format "
                "needs pixels: multiply by the width and the height."
            )
        verdict = oriented.judged([one.shape for one in every], any(a.is_rotated for a in every))
        y = list(map(oriented.with_corners, y)) if verdict.has_corners else y
        task = oriented.TASK if verdict.suits_task and not (pose and pose.n_points) else task
        note_namesakes({one.label for one in every}, self.notes)
        X = np.fromiter((image.item for image in self._images), object)
        return Part(X, np.fromiter(y, object), notes=self.notes, classes=classes, task=task)

    def _upright_and_clipped(self, image: _Image, objects: Instances) -> Instances:
        every = image.annotations
        if image.orientation > 4:
            objects = geometry.turned(objects, image.orientation)
        has_area = clip_boxes(objects, self.notes, lambda index: every[index].place)
        if objects.keypoints is not None and objects.image_size is not None:
            points, labelled = objects.keypoints[..., :2], objects.keypoints[..., 2] > 0
            inside = points.clip(0, objects.image_size[::-1])
            beyond = labelled & (np.abs(inside - points) > SLACK).any(2)
            for one in itertools.compress(every, beyond.any(1)):
                self.notes.add("Keypoints clipped to the image", one.place)
            points[beyond] = inside[beyond]
        return objects if has_area.all() else objects[has_area]


def _instances(image: _Image, given: set[str], pose: Pose | None) -> Instances:
    """Give all of an image's objects the fields that are ``given`` for any object of the set."""
    every, boxes = image.annotations, boxes_of(image.annotations)
    labels = np.array([one.label for one in every], None if every else str)
    target: dict[str, object] = {"boxes": boxes, "labels": labels}
    if image.absent is not None:
        target["annotated_classes"] = [*image.absent, *labels]
    for field in given:
        target[field] = column = _unstated(field, boxes, image.size)
        for row, one in enumerate(every):
            if (value := getattr(one, _OPTIONAL[field])) is not None:
                column[row] = value
    if pose and pose.n_points:
        keypoints = np.zeros((len(every), pose.n_points, 3))
        for points, one in zip(keypoints, every, strict=True):
            if one.keypoints is not None:
                points[: len(one.keypoints)] = one.keypoints
        target.update(keypoints=keypoints, flip_idx=pose.flip_idx, skeleton=pose.skeleton)
    return as_instances(target, str(image.file), image.size)


def _unstated(field: str, boxes: np.ndarray, size: Size) -> np.ndarray | list[masks.Shape]:
    """Give a field's values for objects that state none."""
    if field == "masks":
        return [[geometry.corners(box)] for box in boxes.clip(0, size[::-1] * 2)]
    if field == "area":
        return box_areas(boxes)
    return np.full(len(boxes), {"scores": 1.0, "track_ids": -1, "iscrowd": False}[field])


def _summary(image: _Image) -> list[tuple[str, list[float]]]:
    return sorted((str(a.label), np.round(np.asarray(a.box)).tolist()) for a in image.annotations)


def note_namesakes(labels: Iterable[object], notes: Notes) -> None:
    """Note classes that differ only in case, width or a full stop. Single letters may."""
    alike = defaultdict(list)
    for label in sorted(label for label in labels if isinstance(label, str) and len(label) > 1):
        alike[unicodedata.normalize("NFKC", label).casefold().rstrip(".")].append(repr(label))
    pairs = (" and ".join(names) for names in alike.values() if len(names) > 1)
    notes.add("Kept apart classes that are spelt almost alike", *pairs)
