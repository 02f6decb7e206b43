"""A recognised set, whose splits are read, checked and accounted for on demand."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from fitvision._data.images import decoding
from fitvision._data.images.kinds import is_path, looks_like_image
from fitvision._data.listing import has_rounds, readable_images, visible
from fitvision._utils.messages import first_few, unknown
from fitvision._utils.notes import Notes
from fitvision.datasets.files.names import ALL, OTHER, split_named, stem_of
from fitvision.datasets.formats import last_check, oriented
from fitvision.datasets.formats.copies import COPIES, copies_among
from fitvision.datasets.formats.draft_check import without_drafts
from fitvision.datasets.formats.drafts import UNTOUCHED
from fitvision.datasets.formats.parts import Part, Source

NO_IMAGE = "Left out labels whose image is missing or ambiguous"
NO_LABELS = "Left out images without labels; unlabelled='background' keeps them"
NO_FOLDER, NO_MASK = "Left out images outside any class folder", "Left out images without a mask"
NOT_YET = "Left out images that were skipped or not yet labelled"
_UNNAMED = "Left out images that no label names"
_UNLABELLED_CLASSES = ("unlabelled", "unlabeled")  # as folders
_MALFORMED = "Dropped, as they are malformed"
IMAGES_ADVICE = "images= (in load_csv, root=)"
_MAIN_SPLITS = ("train", "val", "test", "trainval", "query", "gallery", ALL, OTHER)


@dataclass(eq=False)
class Layout:
    """A recognised data set: its format, a file or folder that shows it, and its splits.

    ``unread`` has the errors of the other formats whose labels the set seems to hold.
    """

    format: str
    source: Source
    evidence: str | Path
    readers: Mapping[str, Callable[[], Part]]
    notes: Notes = field(default_factory=Notes)
    unread: dict[str, Exception] = field(default_factory=dict)
    as_rectangles: bool = False  # whether oriented boxes are wanted in the place of masks
    _parts: dict[str, Part] = field(default_factory=dict)

    @classmethod
    def of_parts(
        cls, format: str, source: Source, evidence: str, parts: Mapping[str, Part], notes: Notes
    ) -> Layout:
        """Give the layout of splits that have been read already."""
        readers = {name: functools.partial(parts.__getitem__, name) for name in parts}
        return cls(format, source, evidence, readers, notes)

    @property
    def splits(self) -> list[str]:
        """The splits that make up the set, without further lists such as VOC's by class."""
        return [name for name in _MAIN_SPLITS if name in self.readers] or list(self.readers)

    def resolve(self, split: str | None) -> str:
        """Give a split's name here. Where no split is named, the set is its own training split."""
        name = "train" if split is None else split_named(split)
        for spelling in (split or name, name):
            if spelling in self.readers:
                return spelling
        if name == "train" and (whole := {"trainval", ALL} & self.readers.keys()):
            return max(whole)
        is_odd = name == "train" and self.readers.keys().isdisjoint(_MAIN_SPLITS)  # as "default"
        if (split is None or is_odd) and len(self.readers) == 1:
            return next(iter(self.readers))
        self._check_other_formats()  # which may have this split
        if list(self.readers) == [ALL]:
            raise ValueError(
                f"{self.source.path} has no splits, so no {split!r}. Leave split out, and use "
                "sklearn.model_selection.train_test_split."
            )
        problem = unknown("split", name, self.readers)
        raise ValueError(f"{self.source.path}: {problem} {self.notes}".strip())

    def has(self, split: str) -> bool:
        """Tell whether :meth:`read` can give this split."""
        try:
            return bool(self.resolve(split))
        except ValueError:
            return False

    def first_part(self) -> Part:
        """Read the training split, or else another, to judge the set by."""
        return self.part("train" if "train" in self.readers else self.splits[0])

    def part(self, name: str) -> Part:
        """Read a split as its labels describe it."""
        if name not in self._parts:
            part, trains = self.readers[name](), name in ("train", "trainval", ALL)
            part = without_drafts(part, self.source, Path(self.evidence))
            self._parts[name] = last_check.checked(part, self.source, is_for_training=trains)
        return self._parts[name]

    def readable(self, name: str | None = None) -> Part | None:
        """Read a split, by default the first, unless it has an error for :meth:`read` to report."""
        with suppress(ValueError, OSError):
            return self.part(name) if name else self.first_part()
        return None

    def read(self, split: str | None = None, *, keep: bool = False) -> Part:
        """Read a split, and account for the images that are missing or have no labels.

        With ``keep``, or the option of that name, the latter are its ``unlabelled``.
        """
        name = self.resolve(split)
        part, notes = self.part(name), Notes()
        notes.extend([part.notes, self.notes])
        for what in (UNTOUCHED, NOT_YET):
            notes.discard(what, part.paths)  # a later export has their labels
        unused = readable_images(self._unused(name), notes)
        if has_rounds(self.source.path):
            unused = self._without_copies(unused, notes)
        there = np.array([not is_path(x) or os.path.isfile(x) for x in part.X], bool)
        if there.any():
            notes.add(NO_IMAGE, *part.X[~there])
            part = replace(part if there.all() else part[there], notes=notes)
            if not self.source.format_is_known:
                self._check_use(part, unused)
        else:
            notes.add(f"Images that were not found; {IMAGES_ADVICE} names their folder", *part.X)
            notes.add("Left out zip files, which images= reads", *self.source.tree.ending(".zip"))
        part = self._with_unlabelled(replace(part, notes=Notes()), name, unused)
        part.notes.extend([notes])
        if OTHER in self.readers and name == self.splits[0] and (rest := self.readable(OTHER)):
            what = f"Left out images in no known split, which split={OTHER!r} reads"
            part.notes.add(what, *(rest.paths or ["some rows"]))
        if keep or self.source.options.unlabelled == "keep":
            part = self._keeping(part, name)
        if self.as_rectangles and part.holds_objects:
            y = np.fromiter(map(oriented.as_rectangles, part.y), object)
            return replace(part, y=y, task=oriented.TASK)
        return part

    def _keeping(self, part: Part, name: str) -> Part:
        """Take the split's images that were left out for having no labels out of the notes."""
        images, split_of = [], self.source.image_tree.split_of
        kinds = NO_LABELS, NO_FOLDER, NO_MASK, _UNNAMED, UNTOUCHED, NOT_YET
        for what in [what for what in part.notes.places if what.startswith(kinds)]:
            for image in part.notes.places.pop(what):
                is_here = name == ALL or (split_of(image) or self.splits[0]) == name
                if is_here and looks_like_image(image):
                    images.append(image)
                else:
                    part.notes.add(what, image)
        if self.format == "folders":
            bare = np.isin(np.char.lower(part.y.astype(str)), _UNLABELLED_CLASSES)
            part, images = part[~bare], [*images, *part.X[bare]]
        return replace(part, unlabelled=self._without_copies(sorted(set(images)), part.notes))

    def _without_copies(self, images: list[str], notes: Notes) -> list[str]:
        """Leave out the unlabelled images that any split has already, under another name."""
        if not images:  # which spares reading the other splits
            return images
        parts = filter(None, map(self.readable, self.splits))
        labelled = {path for part in parts for path in part.paths}.difference(images)
        copies = copies_among(images, labelled)
        if not has_rounds(self.source.path):  # whose originals are used, through their copies
            notes.add(COPIES, *sorted(copies))
        return [image for image in images if image not in copies]

    def _with_unlabelled(self, part: Part, name: str, unused: list[str]) -> Part:
        """Note the images that no label names, or add them to objects as background."""
        if not (part.holds_objects and unused):
            part.notes.add(_UNNAMED, *unused)
            return part
        folders, split_of = set(map(os.path.dirname, part.paths)), self.source.image_tree.split_of
        beside = []
        for image in unused:
            if os.path.dirname(image) in folders and (split_of(image) or self.splits[0]) == name:
                beside.append(image)
            else:
                part.notes.add(_UNNAMED, image)
        if self.source.options.unlabelled != "background":
            advice = "; unlabelled='background' keeps them as images without objects"
            part.notes.add(_UNNAMED + advice, *beside)
            return part
        X, y = list(part.X), list(part.y)
        for image in self._without_copies(beside, part.notes):
            nothing = part.y[0][:0]
            nothing.georeference = None  # which was the other image's
            try:
                nothing.image_size = decoding.header(image).size
            except Exception as error:  # each of Pillow's decoders fails in its own way
                part.notes.add("Left out images that cannot be read", image, why=error)
            else:
                X.append(image)
                y.append(nothing)
        return replace(part, X=np.fromiter(X, object), y=np.fromiter(y, object))

    def load(self, split: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Give a split's X and y, with one warning for all the notes."""
        part = self.read(split)
        part.notes.warn(self.source.path)
        return part.with_unlabelled(part.unlabelled)

    def _images_around(self, name: str) -> list[str]:
        """List the images that a split might have, other than masks."""
        if not self.source.is_folder:
            folders = dict.fromkeys(map(os.path.dirname, self.part(name).paths))
            entries = (entry for f in folders if os.path.isdir(f) for entry in visible(f))
            return [entry.path for entry in entries if looks_like_image(entry.name)]
        tree = self.source.image_tree
        others = self.readers.keys() - {name} if name != "trainval" else {"test"}
        images = [image for image in tree.images if tree.split_of(image) not in others]
        return [image for image in images if image not in self.source.tree.masks.all]

    def _unused(self, name: str) -> list[str]:
        """List the images that no split has. Other splits are read only where they might."""
        drafted = self.notes.places.get(UNTOUCHED, ())
        images = [image for image in self._images_around(name) if image not in drafted]
        for part in filter(None, map(self.readable, (name, *self.splits))):
            known = {*part.paths, *part.label_files, *part.notes.all_places()}
            if not (images := [image for image in images if image not in known]):
                break
        return images

    def _refusal(self, problem: str) -> ValueError:
        settles = f"To read only what the format {self.format!r} has, pass format={self.format!r}."
        return ValueError(f"{problem} {settles}")

    def _check_other_formats(self) -> None:
        for name, error in self.unread.items():
            problem = f"{self.source.path} has labels ({name}) that cannot be read."
            raise self._refusal(f"{problem} {error}")

    def _unread_files(self, part: Part, unused: list[str], empty: set[str]) -> list[str]:
        """List the label files in no known format, if they are most of the set's labels."""
        source, n_labelled = self.source, len(part.y) - len(empty)
        files = source.ending(".json", ".xml", *last_check.OF_TEXT) if source.is_folder else []
        if self.format == "folders":  # whose documents are more often metadata, and only counted
            passed_over = {*source.tree.images, *source.ending(".json", ".xml")}
            files = [file for file in source.tree.files if file not in passed_over]
        if not (part.holds_objects or part.task == "semantic"):
            images = set() if source.options.task else set(part.paths)
            return last_check.files_of_shapes(files, images, n_labelled // 2)
        if not last_check.files_of_shapes(files, {*unused, *empty}, n_labelled):
            return []
        # They may label another view of the labelled images, as from a second camera.
        splits = filter(None, map(self.readable, self.splits))
        labelled = {stem_of(path) for split in splits for path in split.paths}
        labelled.update(map(stem_of, part.notes.places.get(UNTOUCHED, ())))
        others = {image for image in unused if stem_of(image) not in labelled}
        return last_check.files_of_shapes(files, others | empty, n_labelled)

    def _check_use(self, part: Part, unused: list[str]) -> None:
        """Refuse a reading that leaves most of the labels unused."""
        path, split_of = self.source.path, self.source.image_tree.split_of
        counts = np.array(list(map(len, part.y))) if part.holds_objects else np.ones(len(part.y))
        empty = {image for image in part.X[counts == 0] if isinstance(image, str)}
        n_labelled, bare = len(part.y) - len(empty), {*unused, *empty}
        if files := self._unread_files(part, unused, empty):
            problem = f"{path} has label files in no format that is recognised ({len(files)})"
            raise self._refusal(f"{problem}: {first_few(files)}. Convert them.")
        if self.format == "folders" or len(bare) > n_labelled:
            self._check_other_formats()
        malformed = list(part.notes.places.get(_MALFORMED, {}).values())
        if len(malformed) > counts.sum():
            problem = f"Most labels in {path} are malformed ({len(malformed)})"
            raise self._refusal(f"{problem}: {first_few(malformed, '; ')}. Fix them.")
        missing, splits = list(part.notes.places.get(NO_IMAGE, ())), set(map(split_of, part.paths))
        unnamed = {*(bare if self.source.options.unlabelled == "background" else unused)}
        unnamed.update(part.notes.places.get(NO_LABELS, ()))
        spare = sorted(image for image in unnamed if split_of(image) in splits)
        if min(len(missing), len(spare)) > n_labelled and self.source.options.images is None:
            raise ValueError(
                f"Most labels in {path} name no image ({len(missing)}: {first_few(missing)}), and "
                f"most images have no labels ({len(spare)}: {first_few(spare)}). Give them the "
                "same names; or to read the few that match, give load_dataset their folder as "
                "images=."
            )
