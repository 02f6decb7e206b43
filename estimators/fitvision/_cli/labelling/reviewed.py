"""The labels that ``fitvision label`` learns from."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fitvision._cli.labelling.rounds import Round
from fitvision._cli.terminal import say
from fitvision._runs import hold_out
from fitvision._utils.notes import Notes
from fitvision.datasets.formats import tags
from fitvision.datasets.formats.copies import COPIES
from fitvision.datasets.formats.drafts import TAGS, UNTOUCHED
from fitvision.datasets.formats.layout import NOT_YET, Layout
from fitvision.datasets.formats.parts import EmptySplitError, Part
from fitvision.datasets.recognition import recognise
from fitvision.structures import Instances
from fitvision.structures.instances import as_instances
from fitvision.structures.tags import named

_SCORED_SPLITS = ("val", "test")
_EXPECTED = (
    UNTOUCHED,
    NOT_YET,
    COPIES,
    "Left out images that no label",
    "Left out images without labels",
)


@dataclass(frozen=True)
class Reviewed:
    """Labelled images, and which of them are kept for the score."""

    part: Part
    is_held_out: np.ndarray

    @property
    def train(self) -> Part:
        return self.part[~self.is_held_out]

    @property
    def held_out(self) -> Part:
        return self.part[self.is_held_out]

    @property
    def classes(self) -> list[str]:
        if not len(self.part.y):
            return []
        names = self.part.classes if self.part.y.ndim > 1 else np.unique(self.part.labels())
        return list(map(str, () if names is None else names))

    def as_objects(self) -> list[Instances]:
        """Give each image's labels in the form that the writers take, as true labels."""
        if self.part.holds_objects:
            every = [objects[:] for objects in self.part.y]
            for objects in every:
                objects.scores = None
            return every
        classes = self.classes
        rows = tags.aligned(self.part, classes, "y").y.astype(bool).tolist()
        flags = (dict(zip(classes, row, strict=True)) for row in rows)
        return [as_instances({"boxes": [], TAGS: each}, "y") for each in flags]


_NOTHING = Reviewed(Part(np.zeros(0, object), np.zeros(0, object)), np.zeros(0, bool))


def say_warnings(notes: Notes) -> None:
    """Print what was left out, apart from the images that only wait for their labels."""
    for what, line in zip(notes.places, notes.lines(), strict=True):
        if not what.startswith(_EXPECTED):
            say(f"warning: {line}")


def from_layout(layout: Layout) -> Reviewed:
    """Read every split. A set's own validation and test images are never trained on."""
    names = [name for name in layout.splits if name != "trainval" or "train" not in layout.splits]
    parts, notes = dict[str, Part](), Notes()
    for name in names:
        try:
            parts[name] = layout.read(name, keep=True)
            notes.extend([parts[name].notes])
        except EmptySplitError as error:
            notes.extend([error.notes])
    say_warnings(notes)
    if not parts:
        return _NOTHING
    X, y = (np.concatenate([getattr(part, k) for part in parts.values()]) for k in ("X", "y"))
    is_scored = np.repeat(np.isin(list(parts), _SCORED_SPLITS), [len(p.y) for p in parts.values()])
    first = next(iter(parts.values()))
    return Reviewed(replace(first, X=X, y=named(y, first.classes) if y.ndim > 1 else y), is_scored)


def earlier_labels(folder: Path, task: str | None, *, of_classes: bool) -> Layout | None:
    """Recognise the labels that a folder has before its first round, in any format."""
    try:
        layout = recognise(folder, task=task)
        layout.first_part()
    except EmptySplitError:
        return None
    if layout.format != "folders":
        return layout
    # Subfolders are classes only beside images that have none. Else they are days or cameras.
    return layout if of_classes and layout.read(keep=True).unlabelled else None


def read(folder: Path, format: str, task: str | None, rounds: list[Round]) -> Reviewed:
    """Read all that has been reviewed in a folder. Each image counts once."""
    try:
        reviewed = from_layout(recognise(folder, format, task=task))
    except EmptySplitError as error:
        say_warnings(error.notes)
        return _NOTHING
    originals = {copy: image for each in rounds for copy, image in each.originals.items()}
    held_out = {originals[copy] for each in rounds for copy in each.held_out}
    rows = {originals.get(x, x): row for row, x in enumerate(reviewed.part.X) if isinstance(x, str)}
    kept = np.array(list(rows.values()), int)
    is_held_out = reviewed.is_held_out[kept] | np.array([x in held_out for x in rows], bool)
    part = reviewed.part[kept]
    leaks = ~is_held_out & hold_out.copies(part, part[is_held_out]) if len(kept) else is_held_out
    return Reviewed(part[~leaks], is_held_out[~leaks])
