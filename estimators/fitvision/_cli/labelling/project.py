"""A folder that is being labelled: its settings, its rounds, and what has been reviewed."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fitvision._cli.config import ESTIMATORS, Config
from fitvision._cli.drafts import TOOLS
from fitvision._cli.labelling import reviewed
from fitvision._cli.labelling.reviewed import Reviewed
from fitvision._cli.labelling.rounds import Round, Settings, rounds_in
from fitvision._cli.settings import Setting, from_words
from fitvision._cli.terminal import counted, say
from fitvision._data.images.sequences import ImageSequence
from fitvision._data.listing import ROUNDS, readable_images
from fitvision._parameters import declarations
from fitvision._registry import TASKS
from fitvision._runs import hold_out
from fitvision._utils.notes import Notes
from fitvision.datasets.files.tree import Tree
from fitvision.datasets.formats.annotations import class_name, dropping, upright_size
from fitvision.datasets.formats.label_studio_writing import checked_class
from fitvision.datasets.formats.parts import Part

_FEATURES = ".features"


def task_for(labels: str) -> str:
    return next(name for name, entry in TASKS.items() if entry.labels == labels)


class Project:
    """Making one reads the folder, and refuses a round that could not be done. It writes nothing.

    ``earlier`` are labels in another format, which the first round carries over.
    """

    def __init__(self, folder: Path, settings: Settings, earlier: Reviewed | None = None) -> None:
        self.folder, self.settings, self.earlier = folder, settings, earlier
        given = [Setting(key, value, "The command line") for key, value in settings.keys.items()]
        config = Config.resolve(given)
        self.task: str = config.get("task")
        self.labels, self.estimator = TASKS[self.task].labels, ESTIMATORS[self.task]
        for key in config.values.keys() - {"task", *declarations(self.estimator)}:
            raise config.problem(key, f"{key} is no parameter of {self.estimator.__name__}.")
        usual = {"random_state": 0, "memory": str(folder / ROUNDS / _FEATURES)}
        self.parameters: dict[str, Any] = usual | config.parameters(self.task)
        self._check_kind()
        self._read()
        self._check_classes()

    def _read(self) -> None:
        self.rounds = rounds_in(self.folder, self.settings.format)
        self.reviewed = reviewed.read(self.folder, self.settings.format, self.task, self.rounds)

    def _check_kind(self) -> None:
        if self.labels not in TOOLS[format := self.settings.format]:
            raise ValueError(f"The format {format} cannot hold {self.labels}. Choose another task.")
        if self.settings.text and self.labels not in ("boxes", "masks", "label maps"):
            raise ValueError(f"--text finds things, and cannot draft {self.labels}. Use --classes.")

    def _check_classes(self) -> None:
        classes = [*self.classes, *(self.earlier.classes if self.earlier else ())]
        if not classes and (self.labels == "classes" or self.settings.format == "labelstudio"):
            raise ValueError("The tool needs the classes to offer. Add --classes cat,dog.")
        for name in classes if self.settings.format == "labelstudio" else ():
            checked_class(name)

    def begin(self) -> None:
        """Save the settings, and make round 0 of any earlier labels."""
        if self.earlier is not None and len(self.earlier.part.y):
            order, path = np.argsort(self.earlier.is_held_out), self.folder / ROUNDS / "0"
            images, every = self.earlier.part.X[order].tolist(), self.earlier.as_objects()
            first = Round.create(path, self.settings.format, images, len(self.earlier.held_out.y))
            labels = zip(first.originals, (every[row] for row in order), strict=True)
            first.write(dict(labels), self.earlier.classes)
            say(f"Copied {counted(len(images), 'image')} with their labels to {path}.")
            self._read()
        self.settings.save(self.folder)

    @property
    def classes(self) -> list[str]:
        known = [*self.settings.classes, *self.settings.text, *self.reviewed.classes]
        return list(dict.fromkeys(known))

    @property
    def to_run(self) -> dict[str, Any]:
        """The parameters that also suit a model that is not trained here."""
        names = ("memory", "disk_limit", "verbose", "device")
        return {key: value for key, value in self.parameters.items() if key in names}

    def waiting(self, one: Round) -> list[str]:
        """List a round's images that have been neither reviewed nor deleted."""
        done = set(self.reviewed.part.X)
        copies = (copy for copy, image in one.originals.items() if done.isdisjoint([copy, image]))
        return list(filter(os.path.isfile, copies))

    def handed_out(self) -> list[str]:
        return [*self.reviewed.part.X, *(x for one in self.rounds for x in self.waiting(one))]

    def unlabelled(self, *, decodes: bool = False) -> list[str]:
        """List the images that have no labels, and that no round has had under any name.

        Unless it ``decodes`` them, it finds only those unreadable whose headers are.
        """
        tree, notes = Tree(self.folder), Notes()
        taken = {*self.reviewed.part.X, *(x for one in self.rounds for x in one.originals.values())}
        inside, images = os.path.join(self.folder, ROUNDS, ""), []
        for image in readable_images(tree.images, notes):
            if not (image.startswith(inside) or image in taken or image in tree.masks.all):
                with dropping(notes, image, "Left out images that cannot be read"):
                    upright_size(image)
                    if decodes:
                        ImageSequence([image]).before_transform(0)
                    images.append(image)
        reviewed.say_warnings(notes)
        pool, used = (
            Part(np.array(X, object), np.zeros(len(X))) for X in (images, self.handed_out())
        )
        return pool.X[~hold_out.copies(pool, used)].tolist() if images else []


def _names(words: Sequence[str]) -> list[str]:
    return [name.strip() for word in words for name in word.split(",") if name.strip()]


def _updated(earlier: Settings, args: argparse.Namespace) -> Settings:
    if args.format not in (None, earlier.format):
        raise ValueError(f"These rounds are in the format {earlier.format}. Leave --format out.")
    keys = earlier.keys | {each.key: each.value for each in from_words(args.opts)}
    described = (word.partition("=") for word in _names(args.text))
    text = {class_name(name): (words or name).strip() for name, _, words in described}
    classes = dict.fromkeys([*earlier.classes, *map(class_name, _names(args.classes))])
    text = text if args.text else earlier.text
    return Settings(earlier.format, keys, text, list(classes), earlier.trained_on)


def _new_project(folder: Path, args: argparse.Namespace) -> Project:
    """Take the format and the task from any labels that the folder has, unless they are given."""
    if not Tree(folder).images:
        raise ValueError(f"{folder} has no images.")
    if any((folder / ROUNDS).glob("[!.]*")):
        raise FileExistsError(f"{folder / ROUNDS} is needed for the rounds. Rename that folder.")
    settings = _updated(Settings(args.format or "labelme"), args)
    task, earlier = Config.resolve(from_words(args.opts)).get("task"), None
    if layout := reviewed.earlier_labels(folder, task, of_classes=task == task_for("classes")):
        part = layout.first_part()
        if TASKS[part.suggested_task()].labels == "label maps" and not part.holds_objects:
            raise ValueError(
                f"{folder} has masks as image files, and rounds are drawn as polygons. Put the "
                "unlabelled images in a folder of their own."
            )
        task = task or part.suggested_task()
        settings.format = args.format or (layout.format if layout.format in TOOLS else "labelme")
        earlier = None if layout.format == settings.format else reviewed.from_layout(layout)
    settings.keys["task"] = task or task_for("boxes")
    return Project(folder, settings, earlier)


def opened(folder: Path, args: argparse.Namespace) -> Project:
    """Give a folder's project, with what the arguments add to its settings."""
    earlier = Settings.of(folder)
    return Project(folder, _updated(earlier, args)) if earlier else _new_project(folder, args)
