"""The set-up of ``fit``: from the arguments to a network, examples and a recipe."""

from __future__ import annotations

import functools
import math
from contextlib import ExitStack
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from fitvision._estimators import blueprints, identity, persistence, probing, recipes
from fitvision._estimators.fit_data import FitData, Labelled, label_hashes
from fitvision._estimators.frozen import varies
from fitvision._estimators.resuming import RunRecord
from fitvision._estimators.training import Training
from fitvision._utils.messages import warn
from fitvision._utils.modules import copied
from fitvision._utils.seeds import derive, draw_seed, generators_restored, seeded
from fitvision.datasets.batches import split
from fitvision.datasets.loading import Loader
from fitvision.datasets.pictures import Pictures, Survey
from fitvision.datasets.samples import survey, with_transform
from fitvision.datasets.spec import InputSpec
from fitvision.datasets.stores import Placement, automatic_workers
from fitvision.engine.allocator import memory_reused
from fitvision.engine.clock import Clock
from fitvision.engine.progress import with_bar
from fitvision.engine.runtime import Runtime, resolve_device, resolve_precision
from fitvision.nets import BuiltIn, backbones
from fitvision.nets.built_in import OWN_NAMES
from fitvision.nets.stages import stage_starts

if TYPE_CHECKING:
    from fitvision._estimators.supervised import Supervised

_SCALING_VALUES = 1 << 22  # pixels enough for a channel's mean and deviation


class Fit:
    """One call of ``fit`` or ``partial_fit``. It fills in the estimator's fitted attributes.

    A run starts anew, or from a fitted model (``warm_start`` and ``partial_fit``), or from a
    checkpoint, which is a fitted model plus a position.
    """

    def __init__(self, estimator: Supervised, *, partial: bool) -> None:
        self.estimator, self.partial = estimator, partial
        self.clock = Clock(estimator.max_time)
        self.device = resolve_device(estimator.device)
        plain = Runtime(
            self.device, resolve_precision(estimator.precision, self.device, heavy=False)
        )
        self.to = Placement(self.device, plain.dtype)
        self.precision = estimator.precision
        self.record = RunRecord()

    def run(self, X: Any, y: Any, weights: Any, X_val: Any, y_val: Any, classes: Any) -> None:
        """Set up and train."""
        est = self.estimator
        with ExitStack() as stack:
            stack.enter_context(generators_restored(self.device))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            warm = hasattr(est, "model_") and (self.partial or est.warm_start)
            self.record.open(est, stack, warm=warm, partial=self.partial)
            saved = self.record.saved
            fresh = not warm and saved is None
            if warm and saved is None:
                est.model_ = copied(est.model_)
            else:
                est._forget()
            given = Labelled.check(est, X, y, weights, reset=not warm or saved is not None)
            given.samples = with_transform(given.samples, vars(est)["transform"])
            if fresh:
                blueprint = self._design(given)
            elif saved is not None:
                self.record.confirm(est._describe_targets(given.y))
                self._survey(given)
                persistence.restore_fitted(est, saved)
            self._choose_precision(given)
            held = self._validation_data(X_val, y_val)
            if self.record.checkpoints is not None:
                self.record.confirm(est._describe_targets(given.y) | label_hashes(given, held))
            if classes is not None:
                est._declare_classes(classes)
            loader = self._loader()
            stack.callback(loader.close)
            learn = fresh and classes is None
            self.data = FitData.load(est, given, held, loader, learn=learn, partial=self.partial)
            self.record.confirm(self.data.hashes)
            stack.enter_context(memory_reused(est._spec.is_image and self.device.type == "cpu"))
            self.memory_left = loader.memory_limit
            self.example = next(self.data.train.read([self.data.train.rows[:2]])).inputs
            self._warn_of_random_predictions()
            with seeded(derive(est.seed_, "network"), self.device):
                if fresh:
                    self._build(blueprint)
                self._settle_recipe(given)
            Training(self, fresh=fresh).train()

    def _survey(self, given: Labelled) -> Survey:
        seen = survey(given.samples)
        columns = identity.digest(getattr(self.estimator, "feature_names_in_", None))
        self.record.confirm({"the shape of a sample": str(seen.shape), "the column names": columns})
        return seen

    def _choose_precision(self, given: Labelled) -> None:
        """Under "auto", take float64 for rows that float32 would blur, such as timestamps."""
        est, rows = self.estimator, given.samples
        built_in_rows = isinstance(est.model, str) and not est._spec.is_image
        if self.precision == "auto" and built_in_rows and self.device.type != "mps":
            assert isinstance(rows, np.ndarray)
            lowest, highest = rows.min(0).astype(float), rows.max(0).astype(float)
            blurred = (highest > lowest) & (highest - lowest < 1e-4 * np.abs(highest))
            if blurred.any() or getattr(est, "precision_", None) == "float64":
                self.precision, self.to = "float64", Placement(self.device, torch.float64)

    def _design(self, given: Labelled) -> blueprints.Blueprint:
        est = self.estimator
        est.seed_, est.history_ = draw_seed(est.random_state), []
        seen = self._survey(given)
        side = functools.partial(probing.dinov2_side, given.samples, self.clock, self.device)
        blueprint = blueprints.draw_up(est.model, est.pretrained, est.image_size, seen, side)
        literal = not isinstance(blueprint.model, str)
        span = seen.lowest, seen.highest
        est._adopt(InputSpec.learn(blueprint.shape, seen.family, *span, literal=literal), seen)
        est.pretrained_ = blueprint.weights is not None
        est._details["fell_back"] = blueprint.fell_back
        return blueprint

    def _validation_data(self, X_val: Any, y_val: Any) -> Labelled | None:
        if X_val is None:
            if y_val is not None:
                raise ValueError("y_val was given without X_val. Pass both.")
            return None
        return Labelled.check(self.estimator, X_val, y_val, None, reset=False, suffix="_val")

    def watch(self, label: str) -> Any:
        """Give a function that shows the progress of a slow part of the set-up."""
        return functools.partial(with_bar, label=label, shown=bool(self.estimator.verbose))

    def _warn_of_random_predictions(self) -> None:
        est = self.estimator
        shared = vars(est)["transform"] is not None and isinstance(est.predict_transform, str)
        if shared and varies(self.data.train):
            warn(
                "transform is random, and also runs in validation and prediction, where a "
                "picture's result then depends on its row. Set predict_transform to its fixed "
                "steps, or to None."
            )

    def _loader(self) -> Loader:
        est, left = self.estimator, self.clock.remaining()
        return Loader(
            spec=est._spec,
            to=self.to,
            seed=est.seed_,
            memory_limit=est.memory_limit * 2**20,
            workers=automatic_workers() if isinstance(est.workers, str) else int(est.workers),
            skip_unreadable=est.on_error == "skip",
            wants_digest=self.record.checkpoints is not None,
            watch=self.watch("reading"),
            out_of_time=(lambda: self.clock.remaining() < left / 2) if est.max_time else None,
        )

    def _build(self, blueprint: blueprints.Blueprint) -> None:
        est, train = self.estimator, self.data.train
        est._details["n_outputs"] = est._n_outputs()
        est.model_ = model = blueprint.build(est._n_outputs()).to(self.device, self.to.dtype)
        if isinstance(model, BuiltIn) and not blueprint.scales(est._spec):
            values = math.prod(est._spec.shape)
            step = max(1, len(train) * values // _SCALING_VALUES) if est._spec.is_image else 1
            chunks = split(train.rows[::step], max(1, (1 << 19) // values))
            model.scale.fit((batch.inputs, batch.weights) for batch in train.read(chunks))
        outputs, est._details["squashed"] = probing.first_outputs(model, self.example)
        est._task().check_width(outputs.numel() // len(self.example))

    def _frozen_stages(self, n_stages: int) -> int:
        est, model = self.estimator, self.estimator.model_
        if not isinstance(est.freeze, str) and not est._details["fell_back"]:
            whole_body = isinstance(est.freeze, bool | np.bool_) and est.freeze
            count = n_stages if whole_body else int(est.freeze or 0)
            if count > n_stages:
                raise ValueError(
                    f"freeze={count} leaves nothing to train: the model has {n_stages} stages "
                    "before its head. Use at most that many, or freeze=True."
                )
            return count
        name = model.architecture.name if isinstance(model, BuiltIn) else "own"
        if not est.pretrained_ or name in (*OWN_NAMES, "own"):
            return 0
        return n_stages if name == backbones.DINOV2 else n_stages - max(1, n_stages // 4)

    def _settle_recipe(self, given: Labelled) -> None:
        est, model = self.estimator, self.estimator.model_
        model.to(self.device, self.to.dtype).eval()
        self.runtime = probing.fastest_runtime(model, self.example, self.precision)
        self.runtime.place(model)
        est.device_, est.precision_ = str(self.device), self.runtime.precision
        self.stages: list[nn.Module] = stage_starts(model)
        est.freeze_ = self._frozen_stages(len(self.stages))
        self.kind = self._kind()
        n = len(self.data.train)
        self.forward_seconds = 0.0
        if est.max_time is not None:
            size = min(n, recipes.batch_size_for(self.kind, n))
            self.forward_seconds = probing.seconds_a_sample(model, self.runtime, self.example, size)
        if (
            self.record.saved is not None
        ):  # the run keeps its recipe, and only its length may change
            if not isinstance(est.epochs, str):
                est.epochs_ = int(est.epochs)
            return
        lazy = isinstance(given.samples, Pictures) and given.samples.runs_user_code
        situation = recipes.Situation(
            kind=self.kind,
            n_samples=n,
            shape=est._spec.shape,
            may_augment=est._augments_unasked and isinstance(model, BuiltIn) and not lazy,
            affordable_epochs=self.clock.remaining() / max(3.5 * self.forward_seconds * n, 1e-9),
        )
        recipe = recipes.choose(est.get_params(deep=False), situation, one_epoch=self.partial)
        for setting in fields(recipe):
            setattr(est, f"{setting.name}_", getattr(recipe, setting.name))

    def _kind(self) -> str:
        est, model = self.estimator, self.estimator.model_
        if self.stages and est.freeze_ == len(self.stages):
            return "head"
        if isinstance(model, BuiltIn) and model.architecture.name in OWN_NAMES:
            return model.architecture.name
        return "tune" if est.pretrained_ or est.pretrained is True else "custom"
