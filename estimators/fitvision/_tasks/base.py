"""The interface between a task and the shared code."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, fields, replace
from typing import Any, ClassVar, Generic, Self

import numpy as np
from torch import Tensor

from fitvision._data.augment.images import Augmentation
from fitvision._data.batching.batches import Augment, Examples, ShuffledBatches, Table
from fitvision._data.batching.loading import Loader
from fitvision._data.errors import UnreadableImageError
from fitvision._data.images.samples import Samples
from fitvision._data.images.sequences import Survey
from fitvision._data.images.spec import InputSpec
from fitvision._engine.clock import Clock
from fitvision._inference.export.pipeline import Exportable, Pipeline
from fitvision._inference.predictor import Predictor
from fitvision._inference.runner import Net, Runner
from fitvision._models.blueprints import Blueprint, Head, Request
from fitvision._models.linear_head import LinearHead
from fitvision._parameters import Settings
from fitvision._tasks import recipes
from fitvision._tasks.learning import learned as learned
from fitvision._tasks.lessons import Answer, Lessons, Teacher
from fitvision._tasks.mirroring import FLIPS, without_flips
from fitvision._tasks.recipes import Cost, Recipe
from fitvision._tasks.setup import HeldOut, Labelled, Setup, lost_in_any
from fitvision._tasks.targets import as_targets, hold_out
from fitvision.structures import Batch, BatchSource
from fitvision.structures.arguments import Inputs, Targets

Transform = Callable[..., object] | None
Progress = Callable[[int], float]  # the share of the run that was done at the last n-th epoch


def shuffled(
    setup: Setup[Net], recipe: Recipe, augment: Augment | None, progress: Callable[[], float]
) -> ShuffledBatches:
    """Give this process's share of the training batches."""
    size, shard = recipe.batch_size, setup.process_group.shard
    return ShuffledBatches(setup.train, size, setup.seed, augment, shard, progress=progress)


@functools.cache
def _fields(kind: type, mark: str, wanted: bool = True) -> tuple[Field[object], ...]:
    return tuple(f for f in fields(kind) if f.metadata.get(mark, False) == wanted)


@dataclass(eq=False, kw_only=True)
class BaseTask(ABC, Generic[Net]):
    """A job for a network. It never sees the estimator.

    A field is either :func:`learned`, or a copy of the estimator's parameter of that name.
    """

    output_names: ClassVar[tuple[str, ...]] = ("predictions",)  # in an exported file

    @abstractmethod
    def predict(self, net: Runner[Net], x: Tensor) -> Tensor | tuple[Tensor, ...]:
        """Map a batch to predictions, in operations that can be exported."""

    @property
    def n_outputs(self) -> int:
        """The width of the head, or 0 for none."""
        return 0

    @property
    def classes(self) -> list[object]:
        """The label of each output, by which starting weights keep what they know of it."""
        return []

    def check_targets(self, y: Targets, samples: Samples, names: tuple[str, str]) -> np.ndarray:
        """Check y, and give it with one entry a sample. ``names`` are those of X and y."""
        return as_targets(y, len(samples), names)

    def plan(self, request: Request) -> None:
        """Learn what the choice of a new network depends on."""

    def head(self) -> Head:
        """Say what goes on the network."""
        return LinearHead()

    def check_network(self, model: Net, example: Tensor) -> None:
        """Try a new network on a batch, and refuse one that does not suit."""

    def resizes(self, model: Net) -> bool:
        """Tell whether a fitted network can be given another ``image_size``."""
        return False

    def transform_for(self, *, training: bool) -> Transform:
        """Give the user's function for each image as it is read."""
        return None

    def export_metadata(self, model: Net) -> dict[str, object]:
        """Give what a user of an exported file needs to know."""
        return {}

    def end_to_end(self, source: Exportable[Net]) -> Pipeline:
        """Give the module that an exported file traces, from one image to its results."""
        return Pipeline(source, self.predict, self.output_names)

    def arrays_to_save(self) -> dict[str, np.ndarray]:
        """Give those of the large arrays that ``save`` writes."""
        arrays = {name: getattr(self, name) for name in self.large_names()}
        return {name: array for name, array in arrays.items() if array is not None}

    def after_new_statistics(self) -> None:
        """React to ``precise_bn`` on the fitted network."""

    @classmethod
    def with_parameters_of(cls, holder: object, state: Mapping[str, object] | None = None) -> Self:
        """Give a task whose learned fields are those in ``state``, if any."""
        plain = _fields(cls, "learned", False)
        parameters = {f.name: getattr(holder, f.name, f.default) for f in plain}
        known = {f.name: (state or {}).get(f.name, f.default) for f in _fields(cls, "learned")}
        return cls(**parameters, **known)

    @classmethod
    def upgraded(cls, attributes: Mapping[str, object]) -> dict[str, Any]:
        """Give fitted attributes, which an earlier release may have saved, in today's form."""
        return dict(attributes)

    @classmethod
    def large_names(cls) -> list[str]:
        return [f.name for f in _fields(cls, "large")]

    def state(self) -> dict[str, object]:
        """Give the learned fields."""
        return {f.name: getattr(self, f.name) for f in _fields(type(self), "learned")}


@dataclass(eq=False, kw_only=True)
class UntrainedTask(BaseTask[Net]):
    """``fit`` builds its network for the samples that it chooses, and lets it learn from them."""

    def start_clock(self) -> Clock:
        return Clock(None)

    def chosen(self, samples: Samples, y: Targets | None) -> Samples:
        """Give the samples to learn from."""
        return samples

    def learn(self, predictor: Predictor[Net], samples: Samples, seed: int, clock: Clock) -> None:
        """Learn what needs the network's outputs, such as a memory bank."""


@dataclass(eq=False, kw_only=True)
class Task(BaseTask[Net]):
    """A job for the training loop. The methods are in the order that ``fit`` calls them.

    After :meth:`check_targets`, ``y`` is as that gave it. A fit that resumes or goes on from a
    fitted model starts with the learned fields set.
    """

    lessons: Lessons | None = None  # if a teacher has labelled some of the samples
    inputs_an_image: float = 1.0  # of the network, for each training image, as plan chose them
    most_inputs: int | None = learned()  # to train on, if the task samples a larger set

    inherited: ClassVar[tuple[str, ...]] = ()  # the learned fields that a teacher sets, if it can
    score_name: ClassVar[str] = "score"  # what val_score is called where it is shown
    layerwise_decay: ClassVar[bool] = True  # in fine-tuning, where the family has it
    quick_statistics: ClassVar[bool] = False  # new BatchNorm layers always get a head start
    validates_final_weights: ClassVar[bool] = False  # in finish, unless they were the last scored
    fewest_to_tune: ClassVar[int] = 50  # inputs; on fewer, "auto" leaves DINOv2 frozen

    def keep_classes(self, blueprint: Blueprint, y: np.ndarray) -> None:
        """Add to those of y any classes of the starting weights that should stay."""

    def ask(self, teacher: Teacher, X: Inputs) -> list[Answer]:
        """Give what a teacher says of each sample."""
        return list(np.asarray(teacher.predict(X)))

    def as_targets(self, answers: list[Answer], truth: np.ndarray | None) -> Targets:
        """Turn a teacher's answers into entries of y. ``truth`` has any true ones."""
        return np.array(answers)

    def like_teacher(self, y: np.ndarray) -> np.ndarray:
        """Give true targets in the form of :meth:`as_targets`, so that the two can be joined."""
        return y

    def labels_in(self, y: np.ndarray) -> np.ndarray | None:
        """Give any classes, by which a checkpoint from other data is refused in plain words."""
        return None

    def inspect(self, given: Labelled, seen: Survey | None, settings: Settings) -> None:
        """Look at the arguments before any image is loaded. Only a fresh fit has a survey."""

    def declare_classes(self, classes: Targets) -> None:
        """Take the classes from the caller, instead of learning them from y."""
        raise NotImplementedError

    def sample_weights(self, y: np.ndarray, weights: np.ndarray | None) -> np.ndarray | None:
        return weights

    def split(
        self, y: np.ndarray, rows: np.ndarray, fraction: float, seed: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Split ``rows`` into those for training and those for validation."""
        return hold_out(rows, fraction, None, seed)

    def learn_targets(self, y: np.ndarray, rows: np.ndarray, weights: np.ndarray | None) -> None:
        """Set the learned fields of the encoding. Only ``rows`` will be trained on."""

    @abstractmethod
    def encode(self, y: np.ndarray, spec: InputSpec, name: str) -> Table:
        """Give the targets as the losses take them. Indexing by rows gives a batch's."""

    def examples(
        self, whole: Examples, given: Labelled, loader: Loader, *, training: bool
    ) -> Examples:
        """Give what stands for the ``whole`` samples in training or validation, such as tiles."""
        return whole

    def check_examples(self, given: Labelled, train: Examples, held: Examples | None) -> None:
        """Refuse examples that cannot be trained on or scored."""

    @property
    def needs_float32(self) -> bool:
        """Whether ``precision="auto"`` must stay away from 16 bits."""
        return False

    def frozen_stages(self, setup: Setup[Net]) -> int:
        """Resolve ``freeze="auto"`` for a pretrained network."""
        return setup.family.frozen_stages(setup.net.model, len(setup.stages))

    def recipe(self, setup: Setup[Net]) -> Recipe:
        """Resolve the other training parameters."""
        return recipes.for_whole_samples(setup)

    def cost(self, setup: Setup[Net], recipe: Recipe) -> Cost:
        """Estimate the work of training. A backward pass takes about twice a forward one."""
        return Cost(0, 1 + 2 * setup.trained_share)

    def survives_mirroring(self, setup: Setup[Net]) -> bool:
        """Tell from the training data whether ``augment="auto"`` may keep the recipe's flips."""
        return False

    def safe_recipe(self, setup: Setup[Net]) -> Recipe:
        """Give the recipe, without automatic flips unless the data allow them.

        The few samples of one ``partial_fit`` cannot show that they do.
        """
        recipe = self.recipe(setup)
        if setup.settings.augment != "auto" or FLIPS.isdisjoint(recipe.augment):
            return recipe
        surest = replace(setup, train=setup.train.surest())
        if not setup.partial and self.survives_mirroring(surest):
            return recipe
        return replace(recipe, augment=without_flips(recipe.augment))

    def prepare(self, setup: Setup[Net], recipe: Recipe) -> Setup[Net]:
        """Do what must precede the first step, with the frozen stages held."""
        return setup

    def batches(self, setup: Setup[Net], recipe: Recipe, progress: Progress) -> BatchSource:
        """Give the training batches."""
        augment = Augmentation(tuple(recipe.augment)) if recipe.augment else None
        return shuffled(setup, recipe, augment, functools.partial(progress, 1))

    def half_batch(self, size: int) -> int | None:
        """Give the batch size to go on with when the device is full, if there is a smaller one."""
        return -(-size // 2) if size > 1 else None

    @abstractmethod
    def losses(self, net: Runner[Net], batch: Batch) -> dict[str, Tensor]:
        """Run the network on a batch, and give named scalars whose sum is minimised."""

    def validation_order(self, held: Examples, rng: np.random.Generator) -> np.ndarray:
        """Order the validation rows so that the first few can stand for all, if time is short."""
        return rng.permutation(held.rows)

    @abstractmethod
    def validate(self, net: Runner[Net], held: HeldOut) -> dict[str, float]:
        """Give ``val_score``, for which higher is better, and ``val_loss`` if there is one."""

    def safe_validate(
        self, setup: Setup[Net], held: Examples, batch_size: int
    ) -> tuple[dict[str, float], Examples]:
        """Give the scores, and the examples that they are of: those that have not gone bad."""
        group, skips = setup.process_group, setup.settings.on_error == "skip"
        while len(held):
            scores = self.validate(setup.net, HeldOut(held, batch_size, group))
            lost = np.isin(held.rows, [*lost_in_any(held, group)] if skips else [])
            if not lost.any():
                return scores, held
            held = replace(held, rows=held.rows[~lost])
        raise UnreadableImageError("No validation image can be read any more. Restore them.")

    def recalibrates(self, setup: Setup[Net]) -> bool:
        """Tell whether ``precise_bn="auto"`` recomputes the statistics after a short run."""
        return False

    def finish(self, setup: Setup[Net], recipe: Recipe) -> None:
        """Learn what needs the final weights, such as a gallery or a threshold."""

    def for_stack(self) -> Self:
        """Give the task as it runs under ``vmap`` in a stacked search."""
        return self
