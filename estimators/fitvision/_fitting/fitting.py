"""``fit``, and its set-up: from the arguments to a network, examples and a recipe."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from fitvision._data.batching.batches import Examples, split
from fitvision._data.batching.loading import Loader
from fitvision._data.batching.stores import Placement, automatic_workers, storage_dtype
from fitvision._data.images.samples import Samples, survey
from fitvision._data.images.sequences import Survey
from fitvision._data.images.spec import READER, InputSpec
from fitvision._engine import cuda
from fitvision._engine.allocator import memory_reused
from fitvision._engine.clock import Clock
from fitvision._engine.distributed import launching
from fitvision._engine.distributed.process_group import ProcessGroup
from fitvision._engine.runtime import Runtime, device_for, moved, resolve_precision
from fitvision._fitting import data, run_facts, saving
from fitvision._fitting.checkpointing import Checkpointing
from fitvision._fitting.plan import training, trials
from fitvision._fitting.plan.budget import Budget
from fitvision._fitting.plan.network import NetworkPlan, most_inputs
from fitvision._fitting.records import Fitted, Job, Trained
from fitvision._fitting.resuming import RunFolder
from fitvision._fitting.training import Trainer
from fitvision._inference.inputs import Columns
from fitvision._inference.runner import Runner
from fitvision._models import probing
from fitvision._models.blueprints import Blueprint, Request
from fitvision._models.families import family_of, title_of
from fitvision._tasks import recipes
from fitvision._tasks.base import Task
from fitvision._tasks.setup import Labelled, Setup, progress_bar
from fitvision._utils.devices import capabilities
from fitvision._utils.hashing import derive
from fitvision._utils.messages import warn
from fitvision._utils.modules import copied
from fitvision._utils.seeds import draw_seed, generators_restored, seeded
from fitvision.checkpoint.digests import digest
from fitvision.nets.stages import stage_starts

_SCALING_VALUES = 1 << 22  # pixels enough for a channel's mean and deviation
_USUAL_BATCH = 32


def fit(job: Job, clock: Clock | None = None) -> Trained:
    """Train, in as many processes as the device and the launcher call for."""
    clock = clock or Clock(job.settings.max_time)

    def work(process_group: ProcessGroup, device: torch.device) -> Trained:
        preparation = Preparation(job, clock, process_group, device)
        with preparation.trainer() as trainer:
            folder, runtime = preparation.folder, trainer.setup.net.runtime
            if folder.checkpoints is None:
                fitted = trainer.train()
            else:
                fitted = Checkpointing(trainer, folder, folder.checkpoints).train()
            Runtime(runtime.device, runtime.precision).place(fitted.model).eval()
        process_group.barrier()  # no process goes on before the last checkpoint is written
        return fitted

    return launching.run(job.settings.device, work)


@dataclass
class Preparation:
    """One process's set-up of a job.

    A run starts anew, or from a fitted model (``warm_start`` and ``partial_fit``), or from a
    checkpoint, which is a fitted model plus a position.
    """

    job: Job
    clock: Clock
    process_group: ProcessGroup
    device: torch.device

    @contextmanager
    def trainer(self) -> Iterator[Trainer]:
        """Set up, and hold what training needs for the length of the block."""
        if not self.process_group.is_main:
            self.clock.defer()
        trainer = None
        with ExitStack() as stack:
            stack.enter_context(generators_restored(self.device))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(cuda.tuned(self.device, self.job.settings.precision))
            try:
                trainer = self._set_up(stack)
                yield trainer
            except torch.OutOfMemoryError as error:
                if trainer is None:
                    raise cuda.out_of_memory(error, None, None) from None
                spec = trainer.setup.inputs.spec
                size = spec.size if spec.is_image else None
                raise cuda.out_of_memory(error, trainer.recipe.batch_size, size) from None

    def _set_up(self, stack: ExitStack) -> Trainer:
        job = self.job
        self.folder = folder = RunFolder(job, self.process_group, stack)
        given, start, blueprint = self._starting_point()
        task, spec, precision = start.task, start.inputs.spec, self._precision(given.samples, start)
        asked, self.device = self.device, device_for(precision, self.device)
        if self.device != asked and job.settings.device != "auto":
            warn(f"This model needs float64, which {asked} lacks, so it runs on the CPU.")
        loader = stack.enter_context(closing(self._loader(start, precision)))
        loaded = self._load(given, start, loader, fresh=blueprint is not None)
        stack.enter_context(memory_reused(spec.is_image and capabilities(self.device).host))
        example = next(loaded.train.read([loaded.train.rows[:2]])).inputs
        with seeded(derive(start.seed, "network"), self.device):
            if blueprint is not None:
                start = replace(start, model=_built(task, blueprint, spec, loaded.train, example))
            setup = Setup(
                settings=job.settings,
                given=given,
                readable=loaded.readable,
                train=loaded.train,
                validation=loaded.validation,
                example=example,
                inputs=start.inputs,
                net=self._runner(start, example, precision, loader.to.dtype),
                stages=stage_starts(start.model),
                seed=start.seed,
                pretrained=start.pretrained,
                fresh=blueprint is not None,
                partial=job.data.partial,
                clock=self.clock,
                process_group=self.process_group,
                memory_left=loader.memory_limit,
                views=None if folder.earlier is None else folder.earlier["views"],
            )
            setup, recipe = training.resolved(setup, start, resumes=folder.saved is not None)
        start = replace(start, device=str(self.device), precision=setup.net.runtime.precision)
        return Trainer(start, setup, recipe)

    def _load(
        self, given: Labelled, start: Trained, loader: Loader, *, fresh: bool
    ) -> data.LoadedData:
        """Read the data, and confirm that any checkpoint and any other process have the same."""
        job, task, folder = self.job, start.task, self.folder
        held = data.validation_data(job, start.inputs)
        labels = data.label_hashes(given, held) if loader.wants_digest else {}
        folder.confirm_early(labels)
        if job.data.classes is not None:
            task.declare_classes(job.data.classes)
        learn = fresh and job.data.classes is None
        loaded = data.load(job, task, given, held, loader, folder.samples, learn=learn)
        facts = {**labels, **loaded.hashes}
        folder.confirm({k: fact for k, fact in facts.items() if k not in folder.samples.vouched})
        task.check_examples(given, loaded.train, loaded.validation)
        facts["the readable samples"] = digest(loaded.readable)
        by_rank = self.process_group.all_gather(facts)
        if odd := [name for name in facts if any(other[name] != facts[name] for other in by_rank)]:
            raise ValueError(
                f"The processes differ in {', '.join(odd)}. Give each the same, whole data: "
                "fit splits every batch itself. Fix the seed of any split that precedes it."
            )
        return loaded

    def _runner(
        self, start: Trained, example: Tensor, precision: str, dtype: torch.dtype
    ) -> Runner[nn.Module]:
        model, settings = start.model, self.job.settings
        self.process_group.broadcast_tensors(model.state_dict().values())
        raw_rows = not (family_of(model).built_in or start.inputs.spec.is_image)
        if precision == "auto" and (raw_rows or start.task.needs_float32):
            precision = "float32"  # bfloat16 would blur unscaled columns
        moved(model, self.device, dtype).eval()
        runtime = probing.fastest_runtime(model, example, precision)
        compiles, accumulates = bool(settings.compile), settings.accumulate > 1
        return Runner(runtime.place(model), runtime, compiles, accumulates)

    def _starting_point(self) -> tuple[Labelled, Trained, Blueprint | None]:
        """Give the checked data and the record to start from. A new one has a blueprint too."""
        job, settings, folder, saved = self.job, self.job.settings, self.folder, self.folder.saved
        start = job.start if saved is None else None
        given, columns = data.training_data(job, start.inputs if start else None)
        budget = Budget(given.samples, self.clock, self.device, self.process_group)
        if folder.checkpoints is not None and (labels := job.task.labels_in(given.y)) is not None:
            folder.confirm_early(run_facts.of_classes(labels))
        if saved is not None:
            name, model = job.header.saved_as, settings.model
            attributes = saving.read_attributes(saved, name, job.task, model, self.device)
            start = Fitted.from_attributes(job.task, attributes)
            _survey(given.samples, columns, folder, start.inputs.spec.reader)
        elif start is not None:
            family, name = family_of(start.model), title_of(start.model)
            family.check_trainable()
            most = most_inputs(family, name, start.inputs.spec.shape, settings, budget)
            task = replace(start.task, most_inputs=most)
            start = replace(start, task=task, model=copied(start.model))
        if start is not None:
            start.task.inspect(given, None, settings)
            return given, start, None

        seed = self.process_group.broadcast(draw_seed(settings.random_state))
        task, seen = replace(job.task), _survey(given.samples, columns, folder)
        task.inspect(given, seen, settings)
        plan = NetworkPlan(task, settings, budget, columns, self._trials(given, seed).rival_wins)
        blueprint, inputs = plan.choose(Request(settings, seen, given.y, job.data.partial))
        name = str(blueprint.model)
        task.most_inputs = most_inputs(blueprint.family, name, blueprint.shape, settings, budget)
        task.keep_classes(blueprint, given.y)
        later = nn.Identity()  # the network is built once the targets are known
        pretrained = blueprint.start is not None
        start = Fitted(task=task, model=later, inputs=inputs, seed=seed, pretrained=pretrained)
        return given, start, blueprint

    def _trials(self, given: Labelled, seed: int) -> trials.Trials:
        def prepared(job: Job) -> AbstractContextManager[Trainer]:
            return replace(self, job=job, clock=Clock(job.settings.max_time)).trainer()

        verbose = bool(self.job.settings.verbose) and self.process_group.is_main
        seconds = trials.SHARE * self.clock.limit
        return trials.Trials(self.job, len(given.y), seed, seconds, prepared, verbose)

    def _precision(self, rows: Samples, start: Trained) -> str:
        """Under "auto", take float64 for rows that float32 would blur, such as timestamps."""
        settings = self.job.settings
        may_choose = settings.precision == "auto" and isinstance(settings.model, str)
        if may_choose and isinstance(rows, np.ndarray) and rows.ndim == 2:
            lowest, highest = rows.min(0).astype(float), rows.max(0).astype(float)
            blurred = (highest > lowest) & (highest - lowest < 1e-4 * np.abs(highest))
            if blurred.any() or start.precision == "float64":
                return "float64"
        return settings.precision

    def _loader(self, start: Trained, precision: str) -> Loader:
        settings, clock, left = self.job.settings, self.clock, self.clock.remaining()
        alone = self.process_group.size == 1
        may_stop = settings.max_time and alone  # processes must have the same rows
        plain = Runtime(self.device, resolve_precision(precision, self.device, heavy=False))
        spec, limit, workers = start.inputs.spec, settings.memory_limit * 2**20, settings.workers
        if isinstance(workers, str):  # each reads two batches ahead
            size = int(recipes.given(settings.batch_size, _USUAL_BATCH)) * math.prod(spec.shape)
            ahead = 2 * size * np.dtype(storage_dtype(spec)).itemsize
            workers = int(min(automatic_workers(), limit / ahead))
        return Loader(
            spec=spec,
            to=Placement(self.device, plain.dtype),
            seed=start.seed,
            memory_limit=limit,
            workers=int(workers),
            skip_unreadable=settings.on_error == "skip",
            wants_digest=self.folder.checkpoints is not None or not alone,
            watch=progress_bar("reading", settings, self.process_group),
            out_of_time=(lambda: clock.remaining() < left / 2) if may_stop else None,
        )


def _survey(samples: Samples, columns: Columns, folder: RunFolder, reader: int = READER) -> Survey:
    seen, names = survey(samples, reader), digest(columns.get("feature_names_in_"))
    folder.confirm_early({"the shape of a sample": str(seen.shape), "the column names": names})
    return seen


def _built(
    task: Task[nn.Module], blueprint: Blueprint, spec: InputSpec, train: Examples, example: Tensor
) -> nn.Module:
    head, values = task.head(), math.prod(spec.shape)
    model = head.build(blueprint, task.n_outputs, task.classes)
    moved(model, train.to.device, train.to.dtype)
    step = max(1, len(train) * values // _SCALING_VALUES) if spec.is_image else 1
    batches = train.read(split(train.rows[::step], max(1, (1 << 19) // values)))
    blueprint.fit_scaling(model, spec, ((batch.inputs, batch.weights) for batch in batches))
    head.calibrate(model, blueprint, train)
    head.start_classes(model, blueprint, task.classes, train)
    task.check_network(model, example)
    return model
