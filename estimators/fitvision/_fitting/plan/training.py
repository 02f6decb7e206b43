"""Planning once the network is built: the frozen stages, and then the recipe and its length."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from torch import nn

from fitvision._fitting.head_first import head_alone
from fitvision._fitting.plan.network import may_grow
from fitvision._fitting.records import Trained
from fitvision._inference.frozen import Frozen
from fitvision._models import probing
from fitvision._parameters import Settings
from fitvision._tasks.base import Task
from fitvision._tasks.recipes import Recipe, batch_size_for, given, length
from fitvision._tasks.setup import Setup
from fitvision._utils.devices import capabilities

_TUNED_STAGES = 4  # the last ones, where there is time for them
_LEAST_TUNING = 3  # epochs
_MOST_HEAD_SHARE = 2 / 3  # of the epochs that the user gives, and of the time
_CPU_TUNING, _GPU_TUNING = 0.5, 3  # times the usual epochs


def resolved(
    setup: Setup[nn.Module], start: Trained, *, resumes: bool
) -> tuple[Setup[nn.Module], Recipe]:
    """Give the set-up with its stages frozen, and the recipe. A resumed run keeps what it had."""
    net, settings, task = setup.net, setup.settings, start.task
    earlier = start.training if resumes else None
    setup = _timed(replace(setup, freeze=earlier.freeze if earlier else _frozen(setup, start)))
    if not earlier and _affords_tuning(task, setup):
        setup = replace(setup, freeze=len(setup.stages) - _TUNED_STAGES)
    frozen = Frozen.of(net.model, setup.freeze, settings, net.runtime)
    setup = replace(setup, net=replace(net, frozen=frozen))
    if earlier:  # only the run's length may change
        epochs = int(given(settings.epochs, earlier.recipe.epochs))
        return setup, replace(earlier.recipe, epochs=epochs)
    usual = replace(setup, settings=_family_settings(setup))
    has_phases = _starts_with_head(setup) and setup.regime == "tune"
    recipe = _in_two_phases(task, usual) if has_phases else task.safe_recipe(usual)
    return setup, Recipe(**setup.process_group.broadcast(vars(recipe)))


def _timed(setup: Setup[nn.Module]) -> Setup[nn.Module]:
    """Time the network, if a limit or the stated estimate needs that."""
    net, n = setup.net, len(setup.train)
    is_stated = setup.settings.verbose and not setup.partial
    if setup.settings.max_time is None and not is_stated:
        return setup
    size = min(n, batch_size_for(setup.regime, n))
    seconds = probing.seconds_a_sample(net.model, net.runtime, setup.example, size)
    return replace(setup, forward_seconds=seconds)


def _family_settings(setup: Setup[nn.Module]) -> Settings:
    """Replace each "auto" that the network's family has a value for."""
    settings = setup.settings
    usual = setup.family.defaults(settings, len(setup.train))
    if "epochs" in usual:
        usual["epochs"] = length(settings, usual["epochs"])
    return replace(settings, **{k: given(getattr(settings, k), v) for k, v in usual.items()})


def _frozen(setup: Setup[nn.Module], start: Trained) -> int:
    """Count the stages that the user freezes, or that the task does if time is not to spare."""
    freeze = (_family_settings(setup) if start.pretrained else setup.settings).freeze
    n_stages = len(setup.stages)
    if isinstance(freeze, str):
        return start.task.frozen_stages(setup) if start.pretrained else 0
    count = n_stages if isinstance(freeze, bool | np.bool_) and freeze else int(freeze or 0)
    if count > n_stages:
        raise ValueError(
            f"freeze={count} leaves nothing to train: the model has {n_stages} stages "
            "before its head. Use at most that many, or freeze=True."
        )
    return count


def _starts_with_head(setup: Setup[nn.Module]) -> bool:
    return setup.family.head_first and setup.pretrained and setup.fresh and not setup.partial


def _on_gpu(setup: Setup[nn.Module]) -> bool:
    return not capabilities(setup.net.runtime.device).host


def _unlimited_recipe(task: Task[nn.Module], setup: Setup[nn.Module]) -> Recipe:
    settings = replace(setup.settings, epochs="auto", max_time=None)
    return task.recipe(replace(setup, settings=settings))


def _affords_tuning(task: Task[nn.Module], setup: Setup[nn.Module]) -> bool:
    """Tell whether "auto" should go on to the last stages, once the head is trained.

    Not if the user chose augmentations, or code that sets the rates: those may suit only a head.
    """
    settings = setup.settings
    is_open = settings.freeze == "auto" == settings.augment
    is_open &= not (callable(settings.optimizer) or callable(settings.schedule))
    suits = _starts_with_head(setup) and setup.regime == "head" and may_grow(settings)
    if not (is_open and suits and len(setup.train) >= task.fewest_to_tune):
        return False
    if given(settings.epochs, math.inf) < _LEAST_TUNING / (1 - _MOST_HEAD_SHARE):
        return False
    if settings.max_time is None:
        return _on_gpu(setup)
    head = _unlimited_recipe(task, setup)
    tuning = replace(setup, freeze=len(setup.stages) - _TUNED_STAGES)
    needed = task.cost(setup, head).passes(head.epochs)
    needed += task.cost(tuning, _unlimited_recipe(task, tuning)).passes(_LEAST_TUNING)
    return setup.process_group.broadcast(setup.affordable_epochs(needed) >= 1)


def _in_two_phases(task: Task[nn.Module], setup: Setup[nn.Module]) -> Recipe:
    """Give the second phase's recipe, with the head's rates and the epochs of both."""
    settings, alone = setup.settings, head_alone(setup)
    head = _unlimited_recipe(task, alone)
    in_time = max(setup.affordable_epochs(task.cost(alone, head).each_epoch), 0)
    most = _MOST_HEAD_SHARE * min(in_time, given(settings.epochs, math.inf))
    if not (head_epochs := int(min(head.epochs, most))):
        return task.safe_recipe(setup)
    share = _GPU_TUNING if _on_gpu(setup) else _CPU_TUNING
    usual = length(settings, math.ceil(share * _unlimited_recipe(task, setup).epochs))
    later = usual if settings.epochs == "auto" else usual - head_epochs
    tuning = task.safe_recipe(replace(setup, settings=replace(settings, epochs=later)))
    rates = replace(tuning, lr=head.lr, weight_decay=head.weight_decay)
    return replace(rates, epochs=head_epochs + later, head_epochs=head_epochs)
