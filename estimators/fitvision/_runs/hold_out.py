"""Dividing a data set into what trains and what validates, with no sample on both sides."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fitvision._data.grouping import first_of_equals, has_many_combinations
from fitvision._data.images.kinds import is_file, is_path
from fitvision._runs.trained_on import content_hash
from fitvision._utils.messages import first_few
from fitvision.datasets.formats.parts import Part

# A run records its method, so that it resumes on its own split. Each adds to the one before it:
# training keeps every class of objects; the test split never validates, and near copies stay
# together; the validation split is compared with training by content, and not by path alone.
RANDOM, BY_CLASS, BY_GROUP, BY_CONTENT = METHODS = ("random", "by_class", "by_group", "by_content")
IN_GROUPS = (BY_GROUP, BY_CONTENT)


class Division(NamedTuple):
    """What trains and what validates."""

    train: Part
    held: Part | None
    rows: np.ndarray = np.zeros(0, int)  # of the training split, which do not train
    is_drawn: bool = False  # whether those are what validates
    note: str = ""  # of what was left out


def copies(part: Part, others: Part) -> np.ndarray:
    """Give a mask of the samples that are among the ``others`` too, under whatever name."""
    if others.X.ndim == 2 and not has_many_combinations(others.X):
        return np.zeros(len(part.X), bool)
    sizes = {x: os.path.getsize(x) for x in (*part.paths, *others.paths) if os.path.isfile(x)}
    on_both_sides = set(map(sizes.get, part.paths)) & set(map(sizes.get, others.paths))
    all_on_disk = len(part.paths) + len(others.paths) == len(part.X) + len(others.X)

    @functools.cache
    def of_path(path: str) -> str:
        is_alone = all_on_disk and sizes.get(path) not in on_both_sides
        return path if is_alone else content_hash(path) or path

    def content(sample: object) -> object:
        if is_path(sample):
            return of_path(str(sample))
        return (content_hash(sample) or str(sample)) if is_file(sample) else sample

    samples = (np.asarray(content(x)) for x in (*others.X, *part.X))
    return first_of_equals(samples)[len(others.X) :] < len(others.X)


def left_out(part: Part, split: str, use: str = "train") -> str:
    """Say that these samples are left out of a split, as they have another use."""
    names = f": {first_few(part.paths)}" if part.paths else ""
    return f"Left out of {split}, as they {use} too ({len(part.y):,}){names}."


def validation_splits(method: str) -> list[str]:
    """List the splits that may choose the best epoch, in order of preference."""
    return ["val"] if method in IN_GROUPS else ["val", "test"]


def apart(train: Part, val: Part, method: str) -> Division | None:
    """Take what two splits share out of one; ``None`` if ``val`` repeats most of training."""
    if method not in IN_GROUPS:
        return Division(train, val)
    paths = set(val.paths)
    by_path = np.array([is_path(x) and x in paths for x in train.X])
    shared = copies(train, val) if method == BY_CONTENT else by_path
    if not shared.any():
        return Division(train, val)
    if shared.mean() > 0.5:
        return None
    rest, labels = train[~shared], train.labels()
    if method == BY_GROUP or labels.dtype.kind == "f" or np.isin(labels, rest.labels()).all():
        note = left_out(train[shared], "training", "validate")
        return Division(rest, val, np.flatnonzero(shared), note=note)
    if (seen := copies(val, train)).all():  # training would lose a class, so it keeps them
        return None
    return Division(train, val[~seen], note=left_out(val[seen], "validation"))


def divide(
    whole: Part, val: Part | None, method: str, draw: Callable[[Part], np.ndarray]
) -> Division:
    """Validate on a set's split for that, or failing it on the rows that ``draw`` gives."""
    if val is not None and (division := apart(whole, val, method)):
        return division
    note = "" if val is None else "The validation split repeats training images, and is not used."
    if not len(rows := draw(whole)):
        return Division(whole, None, note=note)
    rest = np.delete(np.arange(len(whole.y)), rows)
    return Division(whole[rest], whole[rows], rows, is_drawn=True, note=note)


def mended(
    part: Part,
    drawn: np.ndarray,
    method: str,
    in_groups: Callable[[np.ndarray, np.ndarray], np.ndarray],
    seed: int,
) -> np.ndarray:
    """Give the rows to hold out for a random choice. ``in_groups`` takes all rows and those."""
    if method in IN_GROUPS and len(drawn):
        return in_groups(np.arange(len(part.y)), drawn)
    if method == BY_CLASS and part.holds_objects:
        return np.flatnonzero(_keeping_every_class(part.y, drawn, seed))
    return drawn


def _keeping_every_class(y: np.ndarray, drawn: np.ndarray, seed: int) -> np.ndarray:
    """Give a mask of the images of objects to hold out.

    An image goes back to training if that would lack one of its classes, and others take its
    place. If no image with objects can be spared, none is held out.
    """
    classes = [set(objects.labels.tolist()) for objects in y]
    chosen = np.zeros(len(y), bool)
    left = Counter(label for labels in classes for label in labels)

    def take(row: int) -> bool:
        if chosen[row] or any(left[label] == 1 for label in classes[row]):
            return False
        left.subtract(classes[row])
        chosen[row] = True
        return True

    wanted = sum(not take(row) for row in drawn.tolist())
    if not wanted and not any(classes[row] for row in drawn):
        wanted = 1
    for row in np.random.default_rng(seed).permutation(len(y)).tolist():
        if wanted and classes[row] and take(row):
            wanted -= 1
    return chosen & any(classes[row] for row in np.flatnonzero(chosen))
