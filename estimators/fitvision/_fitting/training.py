"""Assembling the run of a fit that is set up, and turning its end into the fitted record."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fitvision._data.batching.batches import ShuffledBatches
from fitvision._engine.batch_norm import batches_for, recompute_statistics
from fitvision._engine.callbacks.base import Callback, as_callbacks
from fitvision._engine.callbacks.progress import Progress
from fitvision._engine.callbacks.weights import Ema, Validation
from fitvision._engine.loop import Run
from fitvision._engine.optim import optimizers
from fitvision._engine.optim.schedules import make_schedule, whole_run
from fitvision._engine.quick_statistics import CompiledQuickStatistics, QuickStatistics
from fitvision._fitting.head_first import Phases, has_time_to_tune, head_alone, head_recipe
from fitvision._fitting.plan.statement import in_words
from fitvision._fitting.records import Trained, TrainingRecord
from fitvision._fitting.time_budget import TimeBudget
from fitvision._tasks.recipes import Recipe
from fitvision._tasks.setup import Setup
from fitvision._utils.devices import capabilities
from fitvision._utils.messages import warn
from fitvision._utils.modules import put
from fitvision.checkpoint import tensors
from fitvision.nets.stages import frozen_before, modules_before
from fitvision.structures import Batch, BatchSource

_SHORT_RUN = 100  # steps; after fewer, running statistics still lag behind the weights


@dataclass(eq=False)
class Trainer:
    """The run of one fit: its parts and its end. ``start`` is not trained yet.

    Once it is prepared, ``setup`` is that of the phase under way.
    """

    start: Trained
    setup: Setup[nn.Module]
    recipe: Recipe

    def __post_init__(self) -> None:
        self.task, self.model = self.start.task, self.start.model
        self.settings, self.budget = self.setup.settings, TimeBudget(self.task)
        self.freeze = self.setup.freeze
        self.display: Progress | None = None
        self._tuning: Setup[nn.Module] | None = None  # what follows, while the head trains alone
        self._phases = Phases(self.recipe.head_epochs, self._begin_tuning)

    def train(self) -> Trained:
        """Train from the start to the end, without checkpoints."""
        with self.prepared():
            self.assemble()
            self.hold_back_time()
            self.run.train()
            self.finish()
        return self.fitted()

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """Let the task prepare. For the block, show progress and hold the frozen stages."""
        self.display = self._display()
        with self.display or nullcontext(), frozen_before(self.model, self.setup.first_trained):
            done = len(self.start.training.history) if self.start.training else 0
            if done < self.recipe.head_epochs:
                self._tuning, self.setup = self.setup, head_alone(self.setup)
            self.setup = self.budget.prepare(self.setup, self._phase_recipe())
            yield

    def assemble(self) -> Run:
        """Build the optimizer, the batches and the callbacks."""
        setup, settings = self.setup, self.settings
        schedule = settings.schedule
        if setup.partial or schedule is None or isinstance(schedule, str):
            schedule = self.recipe.schedule
        self.run = Run(
            model=self.model,
            callbacks=self._callbacks(),
            optimizer=self._optimizer(),
            losses=self._losses,
            source=self._batches(),
            runtime=setup.net.runtime,
            epochs=self.recipe.epochs,
            seed=setup.seed,
            set_rate=make_schedule(
                schedule, self._phases.course if self.recipe.head_epochs else whole_run
            ),
            grad_clip=settings.grad_clip or setup.family.grad_clip,
            accumulate=int(settings.accumulate),
            frozen=self._frozen_modules(),
            clock=setup.clock,
            process_group=setup.process_group,
            halved=self._halved,
            history=list(self.start.training.history) if self.start.training else [],
        )
        return self.run

    def hold_back_time(self) -> None:
        """Under ``max_time``, reserve the seconds for what follows the last step."""
        if self.settings.max_time is not None and self.setup.process_group.is_main:
            n_samples = self.recipe.batch_size * self._precise_bn_batches()
            self.budget.reserve(self.setup, self.run, self.validation, n_samples)

    def finish(self) -> None:
        """Give the model the weights that it will predict with, and let the task finish."""
        run = self.run
        if self.validation.best_weights is not None:
            put(self.model, self.validation.best_weights)
        elif self.ema is not None:
            put(self.model, self.ema.average)
        if n_batches := self._precise_bn_batches():
            plain = ShuffledBatches(self.setup.train, self.recipe.batch_size, self.setup.seed)
            batches = itertools.islice(plain.batches(0, 0), n_batches)
            in_time = self.budget.statistics_batches(run, self.validation, batches, n_batches)
            run.enter_training_mode()
            with run.randomness("statistics"):
                recompute_statistics(self.model, self.setup.net, (b.inputs for b in in_time))
        run.process_group.broadcast_tensors(self.model.buffers())
        self.model.eval().zero_grad()
        self.task.finish(self.setup, self.recipe)

    def fitted(self, *, copy: bool = False) -> Trained:
        """Give the record of the run so far. In a ``copy``, only the model changes later."""
        run, best = self.run, self.validation.best_epoch or None
        training = TrainingRecord(
            recipe=self.recipe,
            freeze=self.freeze,
            history=list(run.history),
            best_epoch=best,
            best_score=run.history[best - 1].get("val_score") if best else None,
            optimizer_class=type(run.optimizer).__name__,
            optimized=optimizers.trained_names(run.optimizer, self.model),
            optimizer_state=tensors.plain(
                run.optimizer.state_dict(), "The optimizer's state", copy
            ),
        )
        return replace(self.start, training=training)

    def _halved(self) -> BatchSource | None:
        """Give batches of half the size, which validation and the fitted model then have too."""
        size = self.recipe.batch_size
        if (half := self.task.half_batch(size)) is None:
            return None
        warn(
            f"The device has no room for batches of {size}, so training goes on with "
            f"batch_size={half} and accumulate={2 * self.run.accumulate}."
        )
        self.recipe, self.setup.net.accumulates = replace(self.recipe, batch_size=half), True
        return self._batches()

    def _phase_recipe(self) -> Recipe:
        return head_recipe(self.task, self._tuning, self.recipe) if self._tuning else self.recipe

    def _batches(self) -> BatchSource:
        return self.task.batches(self.setup, self._phase_recipe(), self._progress)

    def _frozen_modules(self) -> list[nn.Module]:
        first = self.setup.first_trained
        return modules_before(self.model, first) if first else []

    def _losses(self, batch: Batch) -> dict[str, Tensor]:
        """Where features cannot be kept, the stages that train later are still run."""
        if self._tuning is None:
            return self.task.losses(self.setup.net, batch)
        with frozen_before(self.model, self.setup.first_trained):
            return self.task.losses(self.setup.net, batch)

    def _begin_tuning(self) -> None:
        """Go on with the same validation samples, so that the phases' scores can be compared."""
        setup, held, run = self._tuning, self.setup.validation, self.run
        assert setup is not None
        if setup.validation is not None and held is not None:
            setup = replace(setup, validation=replace(setup.validation, rows=held.rows))
        if not has_time_to_tune(self.task, setup, self.recipe):
            warn("max_time leaves time to train only the head. Raise it to fine-tune as well.")
            run.stop()
            return
        setup.net.accumulates, reserved = run.accumulate > 1, run.clock.reserve
        self.model.eval()
        self.setup, self._tuning = self.task.prepare(replace(setup, views=None), self.recipe), None
        run.clock.reserve = reserved  # the task has asked for its share already
        run.source, run.frozen = self._batches(), self._frozen_modules()
        self.validation.expect(run, 1.5 * setup.forward_seconds * len(held or ()))
        run.clock.forget_steps()

    def _progress(self, every: int) -> float:
        run = self.run
        epoch = run.epoch - run.epoch % every
        return self._phases.progress(run, epoch)

    def _validate(self) -> dict[str, float]:
        setup = self.setup
        assert setup.validation is not None
        # Each process has other running statistics.
        setup.process_group.broadcast_tensors(self.model.buffers())
        scores, held = self.task.safe_validate(setup, setup.validation, self.recipe.batch_size)
        self.setup = replace(setup, validation=held)
        return scores

    def _callbacks(self) -> list[Callback]:
        setup, settings = self.setup, self.settings
        decay = 0.9999 if settings.ema == 1 else settings.ema  # True, from Python or NumPy
        self.ema = Ema(self.model, float(decay)) if decay else None
        validate = None if setup.validation is None else self._validate
        patience = int(settings.patience) if settings.early_stopping and validate else None
        self.validation = Validation(validate, self.ema, patience, self.recipe.head_epochs)
        self.stateful: dict[str, Callback] = {"ema": self.ema} if self.ema else {}
        self.stateful["validation"] = self.validation
        if self.recipe.head_epochs:
            self.stateful["phases"] = self._phases
        # Numbered within their class, so that adding a logger moves none.
        for callback in as_callbacks(settings.callbacks):
            name = type(callback).__qualname__
            number = sum(key.startswith(f"{name} ") for key in self.stateful)
            self.stateful[f"{name} {number}"] = callback
        callbacks = list(self.stateful.values())
        if self.task.quick_statistics or setup.family.slow_statistics:
            kind = CompiledQuickStatistics if settings.compile else QuickStatistics
            callbacks.insert(0, kind())
        return [*callbacks, self.display] if self.display else callbacks

    def _display(self) -> Progress | None:
        setup, verbose = self.setup, self.settings.verbose
        if not (verbose and setup.process_group.is_main):
            return None
        unit, name = "images" if setup.inputs.spec.is_image else "rows", self.task.score_name
        loading = setup.clock.elapsed()
        plan = "" if setup.partial else in_words(self.task, setup, self.recipe)
        return Progress(
            unit, name, loading, plan=plan, each_epoch=verbose > 1, table=not setup.partial
        )

    def _optimizer(self) -> torch.optim.Optimizer:
        setup, choice, last = self.setup, self.settings.optimizer, self.start.training
        by_stage = self.task.layerwise_decay and (self._tuning or setup).regime == "tune"
        optimizer = optimizers.make_optimizer(
            self.recipe.optimizer if isinstance(choice, str) else choice,
            self.model,
            lr=self.recipe.lr,
            weight_decay=self.recipe.weight_decay,
            rate_scales=setup.family.rate_scales(self.model, setup.stages) if by_stage else {},
            fused=capabilities(setup.net.runtime.device).fused_optimizers,
            hidden=setup.family.hidden_weights(self.model),
        )
        if last and last.optimizer_state and last.optimizer_class == type(optimizer).__name__:
            optimizers.restore_state(optimizer, self.model, last.optimizer_state, last.optimized)
        return optimizer

    def _precise_bn_batches(self) -> int:
        setup, choice = self.setup, self.settings.precise_bn
        if isinstance(choice, str):
            # Not after validation, whose scores would then describe another model.
            plain = self.settings.max_time is None and setup.validation is None
            short = plain and self.run.step < _SHORT_RUN and not setup.partial
            choice = 16 if short and self.task.recalibrates(setup) else 0
        return min(batches_for(choice), len(self.run.source))
