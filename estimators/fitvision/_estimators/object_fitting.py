"""The set-up, the recipe and the run of a fit on objects."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from fitvision._estimators import object_blueprints, recipes
from fitvision._estimators.fit_data import Labelled
from fitvision._estimators.fitting import Fit
from fitvision._estimators.object_targets import classes_in, keypoint_count
from fitvision._estimators.training import Training
from fitvision._utils.messages import warn
from fitvision.datasets import object_augment
from fitvision.datasets.batches import ShuffledBatches
from fitvision.datasets.object_augment import PRESETS, ObjectAugmentation
from fitvision.datasets.pictures import Survey
from fitvision.engine.batch_norm import QuickStatistics
from fitvision.engine.callbacks import Callback
from fitvision.nets import yunet
from fitvision.nets.object_nets import ObjectNet
from fitvision.nets.pyramid import Pyramid
from fitvision.structures import Batch

if TYPE_CHECKING:
    from fitvision._estimators.objects import ObjectEstimator

_USUAL = {**PRESETS["mosaic"], **PRESETS["affine"], **PRESETS["colour"], **PRESETS["flip"]}
_GENTLE = {"scale": 0.25, "translate": 0.1, "saturation": 0.3, "brightness": 0.2, "flip": 0.5}
_MANY_EPOCHS = 30  # in fewer, mosaics cost more than they bring


def _rates(optimizer: str, *, tiny: bool) -> tuple[float, float]:
    if optimizer == "sgd":
        return 0.01, 5e-4
    return 1e-2 if tiny and optimizer != "muon" else 2e-3, 0.0 if optimizer == "adam" else 0.05


class ObjectFit(Fit):
    """A fit of a Detector, a Segmenter or a PoseEstimator."""

    estimator: ObjectEstimator

    def _draw_up(self, given: Labelled, seen: Survey) -> object_blueprints.ObjectBlueprint:
        est = self.estimator
        classes_in(given.y)
        count = keypoint_count(given.y, "y") if est._task_name == "pose" else 0
        return object_blueprints.draw_up(
            est.model, est.pretrained, est.image_size, seen, given.y, est._task_name, count
        )

    def _adapt_to(self, given: Labelled) -> None:
        self.estimator._learn_structure(given.y)

    def _network(self, blueprint: Any) -> nn.Module:
        return blueprint.build_for(self.estimator.classes_.tolist())

    def _automatic_freeze(self, n_stages: int) -> int:
        on_backbone = isinstance(self.estimator.model_.body, Pyramid)
        return 2 * n_stages // 5 if on_backbone else 0

    def _recipe(self, given: Labelled) -> recipes.Recipe:
        est, n = self.estimator, len(self.data.train)
        if not len(self.data.train.targets[self.data.train.rows]):
            raise ValueError("y has no object to train on: all are crowds, or have no area.")
        parameters = est.get_params(deep=False)
        usual = (20 if est.pretrained_ else 60) * math.sqrt(200 / n)
        epochs = recipes.length(parameters, round(min(max(usual, 10), 300)))
        affordable = self.clock.remaining() / max(3 * self.forward_seconds * n, 1e-9)
        automatic = _USUAL if min(epochs, affordable) >= _MANY_EPOCHS else _GENTLE
        strengths = object_augment.parse(recipes.given(parameters, "augment", automatic))
        flips = strengths.keys() & {"flip", "flip_vertical"}
        if flips and est._task_name == "pose" and est._mirroring() is None:
            strengths = {name: value for name, value in strengths.items() if name not in flips}
            if est.augment != "auto":
                warn("Keypoints are never flipped without flip_idx, so augment's flips are off.")
        tiny = est.model_.architecture.name in yunet.NAMES
        return recipes.Recipe(
            epochs=epochs,
            batch_size=int(recipes.given(parameters, "batch_size", 4 if n < 1000 else 16)),
            augment=strengths,
            **recipes.descent(parameters, "muon", functools.partial(_rates, tiny=tiny)),
        )

    def _training(self, *, fresh: bool) -> ObjectTraining:
        return ObjectTraining(self, fresh=fresh)


class ObjectTraining(Training):
    """Trains on every cell of a pyramid."""

    estimator: ObjectEstimator
    model: ObjectNet

    def _prepare(self) -> None:
        self.task = self.estimator._task()

    def _source(self) -> ShuffledBatches:
        est = self.estimator
        augment = ObjectAugmentation(est.augment_, lambda: self.run.progress, est._mirroring())
        return ShuffledBatches(self.train_set, est.batch_size_, est.seed_, augment)

    def _losses(self, batch: Batch) -> dict[str, Tensor]:
        return self.task.losses(self._outputs(batch.inputs), batch)

    def _evaluate(self) -> dict[str, float]:
        assert self.validation_set is not None
        est, examples, table = self.estimator, self.validation_set, self.validation_set.targets
        evaluation, select, losses = est._evaluation(None), est._selection(scoring=True), []
        rows = iter(examples.rows)
        for batch in examples.in_order(est.batch_size_):
            here = [next(rows) for _ in range(len(batch))]
            frames, found = [table.frames[row] for row in here], {}
            for chosen, x in est._trimmed(batch.inputs, frames):
                outputs = self._outputs(x)
                part = replace(batch, inputs=x, targets=batch.targets.of_pictures(np.array(chosen)))
                losses += [loss * len(x) for loss in self.task.losses(outputs, part).values()]
                decoded = zip(chosen, *self.task.decode(outputs), strict=True)
                found.update({i: select(frames[i], *values) for i, *values in decoded})
            for index, row in enumerate(here):
                evaluation.add(table.truth[row], found[index])
        return {
            "val_loss": float(torch.stack(losses).sum()) / len(examples),
            "val_score": evaluation.summary()["AP"],
        }

    def _rate_scales(self) -> dict[nn.Parameter, float]:
        return super()._rate_scales() if isinstance(self.model.body, Pyramid) else {}

    def _hidden_weights(self) -> list[nn.Parameter]:
        return self.model.hidden_weights()

    def _own_callbacks(self) -> list[Callback]:
        return [QuickStatistics()]
