"""What classification and regression share: each whole sample has one target."""

from __future__ import annotations

import copy
import functools
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor, nn

from fitvision._data.errors import UnreadableImageError
from fitvision._data.images import transforms
from fitvision._data.images.sequences import ImageSequence
from fitvision._data.images.spec import InputSpec, Survey
from fitvision._inference.runner import Runner
from fitvision._models.outputs import as_matrix
from fitvision._models.probing import first_outputs
from fitvision._parameters import Settings, parameter, require
from fitvision._parameters.kinds import BOOL, CALLABLE
from fitvision._tasks.base import Progress, Task, Transform, learned
from fitvision._tasks.frozen_views import MOST_VIEWS, standardise_head, with_cached_features
from fitvision._tasks.recipes import Cost, Recipe
from fitvision._tasks.setup import HeldOut, Labelled, Setup
from fitvision._tasks.weighting import Criterion, Weighted
from fitvision._utils.messages import warn
from fitvision._utils.seeds import PrivateGenerator
from fitvision.structures import Batch, BatchSource
from fitvision.structures.tags import named, names_in


@dataclass(eq=False, repr=False, kw_only=True)
class SampleParameters:
    criterion: Callable[..., Tensor] | None = parameter(None, None, CALLABLE)
    transform: Transform = parameter(None, None, CALLABLE)
    predict_transform: Transform | str = parameter("same", "same", None, CALLABLE, affects="both")
    tta: bool = parameter(False, BOOL, affects="prediction")


@dataclass(eq=False, kw_only=True)
class SampleTask(SampleParameters, Task[nn.Module]):
    """Trains on a matrix of outputs, and on cached features where stages are frozen."""

    random_steps: list[str] | None = learned()  # of the transform
    squashed: bool = learned(False)  # the module ends in a softmax or sigmoid

    fewest_to_tune = 1000  # a sample has only one label, so a few are soon learned by heart

    @abstractmethod
    def default_criterion(self) -> Criterion: ...

    @abstractmethod
    def decode(self, outputs: Tensor) -> Tensor:
        """Turn (N, outputs) into predictions."""

    @abstractmethod
    def score(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        """Score decoded predictions against encoded targets."""

    def unmatched_by(self, width: int) -> str | None:
        """Say what ``n_outputs`` counts, if a module with this many outputs does not suit."""
        return None if width == self.n_outputs else "for each sample"  # it would be broadcast

    @functools.cached_property
    def weighted(self) -> Weighted:
        return Weighted(self.default_criterion() if self.criterion is None else self.criterion)

    @property
    @abstractmethod
    def column_names(self) -> list[str] | None:
        """The names of the columns of the y that the targets were learned from, if it had any."""

    def in_own_order(self, y: np.ndarray, name: str) -> np.ndarray:
        """Match the columns of y to the model's outputs by name, if both have names."""
        given, known = names_in(y), self.column_names
        if given is None or known is None:
            return y
        if set(given) != set(known):
            lacking, others = sorted({*known} - {*given}), sorted({*given} - {*known})
            raise ValueError(
                f"{name} must have the columns that the model was fitted on. It lacks {lacking}, "
                f"and has {others} beside them. Add or drop those columns."
            )
        return np.asarray(y)[:, [given.index(column) for column in known]]

    def like_teacher(self, y: np.ndarray) -> np.ndarray:
        return named(self.in_own_order(y, "y"), self.column_names or names_in(y))

    def loss(self, outputs: Tensor, batch: Batch[Tensor]) -> Tensor:
        return self.weighted(outputs, batch.targets, batch)

    def transform_for(self, *, training: bool) -> Transform:
        if not (training or isinstance(self.predict_transform, str)):
            return require("predict_transform", self.predict_transform)
        transform = require("transform", self.transform)
        if training or transform is None:
            return transform
        return transforms.without(transform, self.random_steps or ())

    def inspect(self, given: Labelled, seen: Survey | None, settings: Settings) -> None:
        if seen and self.transform is not None and isinstance(given.samples, ImageSequence):
            self.random_steps = _random_steps(self.transform, given.samples, seen)

    def check_network(self, model: nn.Module, example: Tensor) -> None:
        outputs, self.squashed = first_outputs(model, example)
        width = outputs.numel() // len(example)
        if counted := self.unmatched_by(width):
            raise ValueError(
                f"The model gives {width} outputs, but y has {self.n_outputs} {counted}. Give its "
                "last layer that many, or pass a function that builds it from `n_outputs`."
            )

    @property
    def needs_float32(self) -> bool:
        return self.squashed  # bfloat16 would round a sigmoid's confident mistakes to 1

    def cost(self, setup: Setup[nn.Module], recipe: Recipe) -> Cost:
        views = min(MOST_VIEWS, recipe.epochs) if recipe.augment else 1
        return Cost(views * (1 - setup.trained_share), 3 * setup.trained_share)

    def prepare(self, setup: Setup[nn.Module], recipe: Recipe) -> Setup[nn.Module]:
        if isinstance(self.criterion, type):
            self.criterion = self.criterion()
        if isinstance(self.criterion, nn.Module):
            runtime = setup.net.runtime
            self.criterion = copy.deepcopy(self.criterion).to(runtime.device, runtime.dtype)
            vars(self).pop("weighted", None)  # which has the copy of an earlier phase
            if any(weight.requires_grad for weight in self.criterion.parameters()):
                warn("The criterion's own parameters are not trained. Move them into the model.")
        setup = replace(setup, criterion=self.criterion)
        if setup.first_trained is not None:
            setup = with_cached_features(setup, setup.first_trained, recipe)
            standardise_head(setup)
        return setup

    def batches(self, setup: Setup[nn.Module], recipe: Recipe, progress: Progress) -> BatchSource:
        if setup.views:  # which have been through the others
            recipe = replace(recipe, augment=("mixup",) if "mixup" in recipe.augment else ())
        return super().batches(setup, recipe, progress)

    def losses(self, net: Runner[nn.Module], batch: Batch[Tensor]) -> dict[str, Tensor]:
        loss = self.loss(_forward(net, batch.inputs), batch)
        if batch.part and getattr(self.criterion, "reduction", "") == "sum":
            return {"loss": loss * batch.part[1] / len(batch)}  # as of the whole batch
        return {"loss": loss}

    def validate(self, net: Runner[nn.Module], held: HeldOut) -> dict[str, float]:
        sums = []

        def step(batch: Batch[Tensor]) -> Tensor:
            outputs = _forward(net, batch.inputs)
            sums.append(self.loss(outputs, batch) * len(batch))
            return outputs

        predictions = self.decode(held.collect(step).double()).numpy()
        return {"val_loss": held.mean(sums), "val_score": self.score(predictions, held.targets)}

    def recalibrates(self, setup: Setup[nn.Module]) -> bool:
        return setup.regime == "cnn"

    def outputs(self, net: Runner[nn.Module], x: Tensor) -> Tensor:
        """Give the outputs to predict from."""
        if not self.tta:
            return _forward(net, x)
        if x.ndim != 4:
            raise ValueError("tta=True mirrors images, and X has feature rows. Set tta=False.")
        return (_forward(net, x) + _forward(net, x.flip(3))) / 2

    def predict(self, net: Runner[nn.Module], x: Tensor) -> Tensor:
        return self.decode(self.outputs(net, x))


def _random_steps(transform: transforms.Step, sequence: ImageSequence, seen: Survey) -> list[str]:
    spec, images = InputSpec.of(seen.shape, seen, literal=False), []
    for index in transforms.rows_to_try(len(sequence)):
        with suppress(UnreadableImageError), PrivateGenerator():  # loading reports it
            images.append(sequence.before_transform(index))

    def as_input(image: object) -> np.ndarray:
        pixels = ImageSequence([image], channels=seen.shape[0]).raw(0, None, 0)
        return pixels.transpose(2, 0, 1) / spec.divisor_for(pixels)

    return transforms.random_steps(transform, images, as_input) if images else []


def _forward(net: Runner[nn.Module], x: Tensor) -> Tensor:
    outputs, dtype = as_matrix(net(x)), net.runtime.dtype
    outputs = outputs if outputs.shape[0] == x.shape[0] else outputs.reshape(x.shape[0], -1)
    return outputs if outputs.dtype == dtype else outputs.to(dtype)
