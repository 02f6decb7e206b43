"""Fitting the candidates and folds of a search that share an architecture, as one batched model."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor, nn

from fitvision._data.batching.batches import count_batches
from fitvision._data.batching.stores import FixedViews, Resident, Store
from fitvision._engine import stack
from fitvision._engine.allocator import memory_reused
from fitvision._engine.clock import Clock
from fitvision._engine.distributed import launching
from fitvision._engine.distributed.process_group import ProcessGroup
from fitvision._engine.runtime import resolve_device
from fitvision._fitting import run_facts
from fitvision._fitting.fitting import Preparation
from fitvision._fitting.records import Job, Trained
from fitvision._fitting.training import Trainer
from fitvision._parameters import Settings
from fitvision._utils.devices import capabilities
from fitvision._utils.messages import warn
from fitvision._utils.modules import copied
from fitvision.checkpoint import digests
from fitvision.nets.stages import modules_before

Place = tuple[int, int]  # a candidate and a fold
Variants = Mapping[Place, Settings]  # of one job, from which they differ only in VARIED
VARIED = ("lr", "weight_decay")
_BYTES_A_WEIGHT = 32  # with its gradients, moments and copies


def may_stack(settings: Settings) -> bool:
    """Tell whether the parameters allow it. The network may still rule it out."""
    custom_course = settings.max_time or settings.checkpoint_dir or settings.callbacks
    several = isinstance(settings.device, list | tuple) or launching.under_torchrun()
    custom_steps = settings.accumulate != 1 or settings.precision == "float16" or settings.compile
    searches_itself = settings.optimizer is torch.optim.LBFGS
    return not (custom_course or several or custom_steps or searches_itself or settings.resume)


def fit_together(
    jobs: Iterable[tuple[Job, Variants]], n_members: int
) -> dict[Place, Trained | Exception]:
    """Give each variant's record, or its set-up's error. One that is absent needs an ordinary fit.

    Jobs are held open together for as long as their data fit within ``memory_limit``.
    """
    capacity, waiting = 0, iter(jobs)
    results: dict[Place, Trained | Exception] = {}
    for first in waiting:
        alike: dict[Hashable, dict[Place, Trainer]] = defaultdict(dict)
        room = first[0].settings.memory_limit * 2**20
        with ExitStack() as held:
            for job, variants in itertools.chain([first], waiting):
                try:
                    trainer, used = _prepared(job, held)
                except Exception as error:  # the search raises it in each of these fits' turns
                    results.update(dict.fromkeys(variants, error))
                    continue
                try:
                    if not (capacity := capacity or _capacity(trainer, n_members)):
                        return results
                    alike[_likeness(trainer)].update(_members(trainer, variants))
                except Exception as error:
                    _warn_of(error)
                if (room := room - used) < used:
                    break
            for members in filter(None, alike.values()):
                results.update(_trained(members, capacity))
    return results


def _warn_of(error: Exception) -> None:
    warn(f"A stack failed with {error!r}, so its candidates are fitted one by one.")


def _prepared(job: Job, held: ExitStack) -> tuple[Trainer, int]:
    """Set a job up, and count the bytes of the samples and features that it holds."""
    quiet = replace(job, settings=replace(job.settings, verbose=0))
    preparation = Preparation(quiet, Clock(), ProcessGroup(), resolve_device(job.settings.device))
    trainer = held.enter_context(preparation.trainer())
    stores = {trainer.setup.train.store}
    held.enter_context(trainer.prepared())
    return trainer, sum(map(_bytes_in, stores | {trainer.setup.train.store}))


def _bytes_in(store: Store) -> int:
    if isinstance(store, Resident):
        return store.array.nbytes
    return store.features.nbytes if isinstance(store, FixedViews) else 0


def _shared(trainer: Trainer) -> list[nn.Module]:
    """List the frozen modules whose features are cached, and which variants therefore share."""
    first = trainer.setup.first_trained
    return modules_before(trainer.model, first) if first and trainer.setup.views else []


def _member_tensors(trainer: Trainer) -> dict[str, Tensor]:
    return stack.member_tensors(trainer.model, _shared(trainer))


def _variant(trainer: Trainer, settings: Settings) -> Trainer:
    """Give an assembled run that starts as this one does, with another rate or decay."""
    setup, task = trainer.setup, trainer.task.for_stack()
    model, stages, remainder = copied(
        (trainer.model, setup.stages, setup.net.remainder), _shared(trainer)
    )
    runtime = replace(setup.net.runtime, channels_last=False)  # which vmap cannot do
    net = replace(setup.net, model=model, runtime=runtime, remainder=remainder)
    setup = replace(setup, settings=replace(settings, verbose=0), net=net, stages=stages)
    start = replace(trainer.start, task=task, model=model)
    twin = Trainer(start, setup, task.recipe(setup))
    twin.assemble()
    return twin


def _members(trainer: Trainer, variants: Variants) -> dict[Place, Trainer]:
    members = {place: _variant(trainer, settings) for place, settings in variants.items()}
    first, *others = members.values()
    for member in others:  # they get the same batches, which are then read once
        member.run.source = first.run.source
    return members


def _capacity(trainer: Trainer, n_members: int) -> int:
    """Count the members that one stack may have, or give 0 if there can be none."""
    values = []

    def count(module: nn.Module, inputs: object, outputs: object) -> None:
        values.append(outputs.numel() if isinstance(outputs, Tensor) else 0)

    train, weights = trainer.setup.train, sum(t.numel() for t in _member_tensors(trainer).values())
    too_large = _BYTES_A_WEIGHT * weights * n_members > trainer.settings.memory_limit * 2**20
    if too_large or trainer.recipe.head_epochs:
        return 0
    with ExitStack() as hooks, torch.no_grad():
        for module in trainer.model.eval().modules():
            if not list(module.children()):
                hooks.enter_context(module.register_forward_hook(count))
        trainer.setup.net(two := next(train.in_order(2)).inputs)
    each = (sum(values) + two.numel()) / len(two) * min(trainer.recipe.batch_size, len(train))
    capacity = int(capabilities(two.device).stacked_values / (each + weights))
    if capacity < 2:
        return 0
    trial = _variant(trainer, trainer.settings)
    before = _unstacked_state(trial)
    stacks = (
        stack.can_stack(trial.run, _member_tensors(trial)) and _unstacked_state(trial) == before
    )
    return capacity if stacks else 0


def _unstacked_state(trainer: Trainer) -> Hashable:
    """Hash what users' code holds, of which a stack has only its first member's."""
    criterion = trainer.setup.criterion
    weights = criterion.state_dict() if isinstance(criterion, nn.Module) else {}
    of_model = None if trainer.setup.family.built_in else run_facts.of_attributes(trainer.model)
    return of_model, run_facts.of_attributes(criterion), digests.of_weights(weights)


def _likeness(trainer: Trainer) -> Hashable:
    """Give what the members of one stack must have in common."""
    setup, recipe, tensors = trainer.setup, trainer.recipe, _member_tensors(trainer)
    shapes = tuple((name, t.shape, t.dtype, t.requires_grad) for name, t in tensors.items())
    method = recipe.batch_size, repr(recipe.augment), setup.net.runtime.precision, bool(setup.views)
    steps = count_batches(len(setup.train), recipe.batch_size)
    data = steps, setup.inputs.spec.shape, trainer.task.n_outputs, setup.train.weights is None
    return shapes, method, data, _unstacked_state(trainer)


def _trained(members: dict[Place, Trainer], capacity: int) -> dict[Place, Trained]:
    places = sorted(members, key=lambda place: len(members[place].setup.train))
    first, fitted = members[places[0]], {}
    size = math.ceil(len(places) / math.ceil(len(places) / capacity))
    for start in range(0, len(places), size):
        runs = {members[place].run: place for place in places[start : start + size]}
        try:
            with memory_reused(capabilities(first.run.runtime.device).host):
                for run in stack.train_together(list(runs), list(_member_tensors(first))):
                    members[runs[run]].finish()
                    fitted[runs[run]] = members[runs[run]].fitted()
        except Exception as error:  # only ordinary fits can tell whose it was
            _warn_of(error)
    return fitted
