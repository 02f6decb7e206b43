"""Saying in one line what a fit has chosen, and how long it will take."""

from __future__ import annotations

import math

from torch import nn

from fitvision._fitting.head_first import head_alone, head_recipe
from fitvision._models.families import title_of
from fitvision._tasks.base import Task
from fitvision._tasks.recipes import Recipe
from fitvision._tasks.setup import Setup
from fitvision._utils.messages import first_few

_LEAST_STEP = 1e-3  # seconds


def expected_seconds(task: Task[nn.Module], setup: Setup[nn.Module], recipe: Recipe) -> float:
    """Estimate the whole fit, from the time of one forward pass."""
    phases = [(task.cost(setup, recipe), recipe.epochs - recipe.head_epochs)]
    if recipe.head_epochs:
        head = task.cost(head_alone(setup), head_recipe(task, setup, recipe))
        phases.append((head, recipe.head_epochs))
    n_train, n_held = len(setup.train), len(setup.validation or ())
    passes = sum(
        n_train * cost.passes(epochs) + n_held * cost.scoring_passes(epochs)
        for cost, epochs in phases
    )
    computing = passes * setup.forward_seconds / setup.process_group.size
    stepping = _LEAST_STEP * recipe.epochs * n_train / recipe.batch_size
    return min(setup.clock.elapsed() + computing + stepping, setup.clock.limit)


def _roughly(seconds: float) -> str:
    if seconds < 60:
        return "under a minute"
    if seconds < 2 * 3600:
        minutes = seconds / 60
        count = round(minutes) if minutes < 20 else 5 * round(minutes / 5)
        return f"about {count} minute{'s' * (count > 1)}"
    return f"about {math.ceil(seconds / 3600)} hours"


def _trained_part(setup: Setup[nn.Module], recipe: Recipe) -> str:
    if setup.regime == "head":
        return "the head of "
    if not recipe.head_epochs:
        return ""
    count = len(setup.stages) - setup.freeze
    later = f"the last {count} stage{'s' * (count > 1)}" if setup.freeze else "all"
    return f"the head and then {later} of "


def in_words(task: Task[nn.Module], setup: Setup[nn.Module], recipe: Recipe) -> str:
    spec, n, classes = setup.inputs.spec, len(setup.train), task.classes
    origin = "pretrained " if setup.pretrained else ""
    size = "inputs of {} × {} pixels".format(*spec.size) if spec.is_image else "rows"
    most = "up to " if setup.settings.max_time or setup.settings.early_stopping else ""
    line = f"Training {_trained_part(setup, recipe)}{origin}{title_of(setup.net.model)}"
    line += f" on {n:,} {size}, for {most}{recipe.epochs:,} epoch{'s' * (recipe.epochs != 1)}"
    line += f", in {_roughly(expected_seconds(task, setup, recipe))}"
    return f"{line}. Classes: {first_few(list(map(repr, classes)))}" if classes else line
