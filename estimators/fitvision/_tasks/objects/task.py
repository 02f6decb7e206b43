"""Training a network to find objects: their boxes, and their masks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fitvision._data.batching.batches import Examples
from fitvision._data.batching.loading import Loader
from fitvision._data.batching.object_table import ObjectTable
from fitvision._data.images.samples import Samples
from fitvision._data.images.sequences import Survey
from fitvision._data.images.spec import InputSpec
from fitvision._inference.runner import Runner
from fitvision._models.blueprints import Blueprint, Request
from fitvision._parameters import Settings
from fitvision._tasks.base import Progress, Task
from fitvision._tasks.class_weights import class_weights
from fitvision._tasks.lessons import Answer, Teacher
from fitvision._tasks.mirroring import Regions, survive_mirroring
from fitvision._tasks.objects import batches as object_batches
from fitvision._tasks.objects import lessons
from fitvision._tasks.objects.crops import objects_in, sample
from fitvision._tasks.objects.head import ObjectHead, objects_known_to
from fitvision._tasks.objects.passes import outputs_of
from fitvision._tasks.objects.recipe import SMALL_SET, choose
from fitvision._tasks.objects.scoring import SCORING_CONF, ObjectScorer
from fitvision._tasks.objects.targets import classes_in
from fitvision._tasks.recipes import DENSE_HEAD, FINE_STAGES, Cost, Recipe
from fitvision._tasks.setup import HeldOut, Labelled, Setup, lost_in_any
from fitvision._tasks.targets import hold_out
from fitvision._tasks.tiling import crops_of
from fitvision._utils.hashing import derive
from fitvision.metrics.matching import DEFAULT_CONF
from fitvision.nets.object_nets import ObjectNet
from fitvision.structures import Batch, BatchSource, Instances
from fitvision.structures.arguments import Inputs, Targets
from fitvision.structures.fields import BOXES, Outline
from fitvision.structures.instances import as_instances
from fitvision.structures.letterbox import Letterbox
from fitvision.structures.objects import Objects

_COUNTED, _FEWEST_COUNTED = 100, 4  # training images, on which the threshold is chosen
_FEWEST_OBJECTS = 10  # in validation; among fewer, one miss pulls the threshold down to noise
_COUNTING_SHARE = 0.05  # of a time limit


@dataclass(eq=False, kw_only=True)
class Detection(ObjectScorer, Task[ObjectNet]):
    """A batch's targets are its :class:`Objects`."""

    name: ClassVar[str] = "detect"
    outline: ClassVar[Outline] = BOXES  # which tells how much of an object a tile shows
    quick_statistics, validates_final_weights, score_name = True, True, "box AP"
    inherited = ("classes_",)

    @property
    def mirrored_keypoints(self) -> np.ndarray | None:
        return None

    def head(self) -> ObjectHead:
        return ObjectHead(self.name, len(self.keypoint_sigmas), self.tile_input)

    def check_targets(self, y: Targets, samples: Samples, names: tuple[str, str]) -> np.ndarray:
        return self.checked(y, samples, names, self.scored)

    def ask(self, teacher: Teacher, X: Inputs) -> list[Answer]:
        return lessons.answers_of(teacher, X)

    def as_targets(self, answers: list[Answer], truth: np.ndarray | None) -> Targets:
        return lessons.targets_of(answers, truth)

    def labels_in(self, y: np.ndarray) -> np.ndarray:
        return classes_in(y)

    def inspect(self, given: Labelled, seen: Survey | None, settings: Settings) -> None:
        if seen is not None:
            labels = classes_in(given.y)  # which refuses a set without objects
            self.classes_ = labels if self.classes_ is None else self.classes_  # a teacher's
        if isinstance(self.class_weight, dict):  # whose mistakes need not wait for the images
            self._weights_for(np.ones(self.n_outputs))

    def plan(self, request: Request) -> None:
        self.choose_tiles(request)

    def keep_classes(self, blueprint: Blueprint, y: np.ndarray) -> None:
        """They stay if y says which classes were looked for. Otherwise it shows them as absent."""
        known = objects_known_to(blueprint)
        if not known or all(truth.annotated_classes is None for truth in y):
            return
        is_text = self.classes_.dtype.kind in "UO"
        if not is_text and any(isinstance(label, str) for label in known):
            raise ValueError(
                f"The starting model names its classes, such as {known[0]!r}, and y numbers them. "
                "Name them in y too."
            )
        self.classes_ = np.union1d(self.classes_, [*map(str, known)] if is_text else known)

    def _weights_for(self, counts: np.ndarray) -> tuple[float, ...]:
        """Give each class's weight, scaled so that the objects' weights average 1."""
        if self.class_weight is None:
            return ()
        weights = class_weights(self.class_weight, self.classes, counts, ())
        return tuple((weights * counts.sum() / (weights @ counts)).tolist())

    def declare_classes(self, classes: Targets) -> None:
        self.classes_ = np.array(classes)

    def split(
        self, y: np.ndarray, rows: np.ndarray, fraction: float, seed: int
    ) -> tuple[np.ndarray, np.ndarray]:
        return hold_out(rows, fraction, np.array([not len(truth) for truth in y], int), seed)

    def encode(self, y: np.ndarray, spec: InputSpec, name: str) -> ObjectTable:
        if name == "y" and (problem := self.unknown_labels(y)):
            raise ValueError(
                f"{problem}. To learn new classes, fit anew with pretrained='<saved model>'."
            )
        return self.table(y, [spec.letterbox(truth.image_size) for truth in y], name)

    def table(self, y: np.ndarray, letterboxes: Sequence[Letterbox], name: str) -> ObjectTable:
        """Encode the objects of images or crops that lie in these letterboxes."""
        numbers = {label: number for number, label in enumerate(self.classes)}
        return ObjectTable.encode(y, letterboxes, numbers, name, self.blank())

    def blank(self) -> Instances:
        """Give no objects, with the fields that are trained on."""
        return as_instances({self.scored: []}, self.name)

    def examples(
        self, whole: Examples, given: Labelled, loader: Loader, *, training: bool
    ) -> Examples:
        spec, y, name = loader.spec, given.y[whole.rows], "X" if training else "X_val"
        if training:
            self.learn_scale(given.y, spec)
        name_of = None if training else lambda _: "A validation image"
        sizes = [truth.image_size for truth in y]
        plans = self.plan_views(given.samples, spec, sizes, name_of=name_of, training=training)
        if all(views.tile is None for views in plans):
            return whole
        crops, letterboxes, objects = crops_of(given.samples, spec, whole.rows, plans), [], []
        for truth, views in zip(y, plans, strict=True):
            letterboxes += views.letterboxes(spec.letterbox)
            objects += objects_in(truth, views, letterboxes[-len(views) :], self.outline)
        chosen = np.arange(len(crops))
        if training:
            chosen = sample(plans, objects, derive(loader.seed, "crops"))
        loaded = loader.load(crops[chosen], name, whole=not training)
        truths = np.fromiter((objects[i] for i in chosen), object, len(chosen))
        table = self.table(truths, [letterboxes[i] for i in chosen], name)
        table = table if training else replace(table, images=list(zip(y, plans, strict=True)))
        taught = whole.taught_among(crops.items["image"][chosen])
        return Examples(loaded.store, loaded.readable, table, None, loader.to, taught)

    def check_examples(
        self, given: Labelled, train: Examples[ObjectTable], held: Examples[ObjectTable] | None
    ) -> None:
        if not len(train.targets[train.rows]):
            raise ValueError("y has no object to train on: all are crowds, or have no area.")
        if held and not any(map(len, held.targets.truth[held.rows])):
            raise ValueError("The validation images have no object, and so no score. Use others.")

    def frozen_stages(self, setup: Setup[ObjectNet]) -> int:
        if setup.family.real_time:
            return FINE_STAGES
        n_stages = len(setup.stages) if setup.family.has_backbone else 0
        whole = len(setup.train) < SMALL_SET or setup.family.warps_maps
        return n_stages if whole else 2 * n_stages // 5

    def recipe(self, setup: Setup[ObjectNet]) -> Recipe:
        return choose(setup)

    def cost(self, setup: Setup[ObjectNet], recipe: Recipe) -> Cost:
        if setup.regime == "head" and setup.family.has_backbone:
            return object_batches.frozen_cost(setup, recipe)
        return Cost(0, super().cost(setup, recipe).each_epoch + DENSE_HEAD)

    def survives_mirroring(self, setup: Setup[ObjectNet]) -> bool:
        rows = setup.train.rows
        regions = Regions.of_objects(rows, setup.train.targets[rows])
        return survive_mirroring(setup.train, regions, self.classes)

    def prepare(self, setup: Setup[ObjectNet], recipe: Recipe) -> Setup[ObjectNet]:
        self.coder(setup.net.model)  # which checks loss_gains
        objects = setup.train.targets[setup.train.rows]
        self.most_objects = int(np.bincount(objects.images).max())
        counts = np.bincount(objects.labels, minlength=self.n_outputs)
        self.class_weights, self.class_counts = self._weights_for(counts), tuple(counts.tolist())
        setup = self.with_maps(setup, recipe)
        if _counts_in_training(setup):
            setup.clock.reserve += 2 * setup.forward_seconds * _n_counted(setup)
        return setup

    def with_maps(self, setup: Setup[ObjectNet], recipe: Recipe) -> Setup[ObjectNet]:
        return object_batches.prepared(setup, recipe)

    def batches(self, setup: Setup[ObjectNet], recipe: Recipe, progress: Progress) -> BatchSource:
        return object_batches.batches(setup, recipe, progress, self.mirrored_keypoints)

    def losses(self, net: Runner[ObjectNet], batch: Batch[Objects]) -> dict[str, Tensor]:
        coder = self.coder(net.model)
        outputs = outputs_of(net, batch.inputs, batch.features, coder.hints(net.model, batch))
        return coder.losses(outputs, batch)

    def validation_order(self, held: Examples[ObjectTable], rng: np.random.Generator) -> np.ndarray:
        wholes = held.targets.wholes(held.rows)  # so that only one image is cut short
        return np.concatenate([wholes[i].rows for i in rng.permutation(len(wholes))])

    def validate(self, net: Runner[ObjectNet], held: HeldOut) -> dict[str, float]:
        loss, evaluation = self.score_held_out(net, held, self.scored)
        self.best_conf = evaluation.tally().counting_conf(SCORING_CONF)
        return {"val_loss": loss, "val_score": evaluation.summary()["AP"]}

    @torch.no_grad()
    def finish(self, setup: Setup[ObjectNet], recipe: Recipe) -> None:
        """Choose the threshold that counts right: on enough validation data, or else training."""
        settings, held, train = setup.settings, setup.validation, setup.train.surest()
        if held is None or _counts_in_training(setup):
            rows = np.random.default_rng(derive(setup.seed, "counted")).permutation(train.rows)
            lost = lost_in_any(train, setup.process_group)
            rows = np.setdiff1d(rows[: _n_counted(setup)], [*lost])
            seen = HeldOut(replace(train, rows=rows), recipe.batch_size, setup.process_group)
            tally = self.score_held_out(setup.net, seen, self.outline.name)[1].tally()
            self.best_conf = tally.counting_conf_near(DEFAULT_CONF, SCORING_CONF)
        # These leave other weights than the ones that were validated last.
        elif settings.early_stopping or settings.precise_bn not in ("auto", False):
            self.validate(setup.net, HeldOut(held, recipe.batch_size, setup.process_group))


def _counts_in_training(setup: Setup[ObjectNet]) -> bool:
    held = setup.validation
    return held is None or len(held.targets[held.rows]) < _FEWEST_OBJECTS


def _n_counted(setup: Setup[ObjectNet]) -> int:
    """Give the number of training images that there is time to choose the threshold on."""
    affordable = _COUNTING_SHARE * setup.clock.limit / max(2 * setup.forward_seconds, 1e-9)
    count = min(max(affordable, _FEWEST_COUNTED), _COUNTED, len(setup.train))
    return setup.process_group.broadcast(int(count))


@dataclass(eq=False, kw_only=True)
class Segmentation(Detection):
    name, scored, score_name = "segment", "masks", "mask AP"
    output_names = ("predictions", "prototypes")
