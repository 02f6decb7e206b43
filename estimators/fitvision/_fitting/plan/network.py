"""Choosing the network, its input, and how much of a large set it gets to see."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from fitvision._fitting.plan import trials
from fitvision._fitting.plan.budget import Budget
from fitvision._fitting.untrained import design
from fitvision._inference.inputs import Columns, InputFormat
from fitvision._models.blueprints import Blueprint, Request
from fitvision._models.families import Family, Shape
from fitvision._models.resolver import is_automatic
from fitvision._parameters import Settings
from fitvision._tasks.base import Task
from fitvision._utils.messages import warn
from fitvision.nets.backbones import DINOV2_FLOPS_A_PIXEL, WeightsUnavailableError

Design = tuple[Blueprint, InputFormat]
_FEATURE_SHARE, _MAP_SHARE = 0.7, 0.4  # of the time; a head on maps takes long to train
_ENOUGH, _LEAST_SIDE = 2000, 112  # images, which are worth more than pixels down to this side
_TRIAL_PASSES = 3  # over its images, which a trial must afford
_WORTH_A_DOWNLOAD = 300  # seconds
_LIGHT_NETWORK = 1e4  # operations for each pixel, if its family does not say


def may_grow(settings: Settings) -> bool:
    """Tell whether the plan may leave the frozen default, whose features ``memory`` keeps."""
    return settings.memory is None


@dataclass(frozen=True)
class NetworkPlan:
    """``rival_wins`` tries two networks by their names, and tells whether the first is better."""

    task: Task[Any]
    settings: Settings
    budget: Budget
    columns: Columns
    rival_wins: Callable[[str, str], bool]

    def choose(self, request: Request) -> Design:
        """Give the default network, unless the budget allows for finding a better one."""
        if self.budget.is_timed and len(request.seen.shape) == 3:
            request = replace(request, most_side=self._side_in_time(request.most_side))
        usual = design(self.task, request, self.columns)
        blueprint = usual[0]
        is_open = is_automatic(self.settings) and may_grow(self.settings) and not request.partial
        if not is_open or blueprint.start is None:
            return usual
        chosen, rival = usual, blueprint.family.rival
        larger = blueprint.family.larger(str(blueprint.model))
        if larger and self._affords(replace(blueprint, model=larger)):
            chosen = self._instead(larger, request, usual)
        default = chosen[0]
        if rival and self._affords_trials(default) and self.rival_wins(rival, str(default.model)):
            return self._instead(rival, request, chosen)
        return chosen

    def _side_in_time(self, most: float) -> float:
        """Shrink whole images only until enough of them fit. Any more are then sampled."""
        count = min(len(self.budget.samples), _ENOUGH)
        pixels = _FEATURE_SHARE * self.budget.flops() / (count * DINOV2_FLOPS_A_PIXEL)
        return min(max(math.sqrt(pixels), _LEAST_SIDE), most)

    def _flops_an_image(self, blueprint: Blueprint) -> float:
        each = _flops_an_input(blueprint.family, str(blueprint.model), blueprint.shape)
        return each * self.task.inputs_an_image

    def _affords_trials(self, blueprint: Blueprint) -> bool:
        """Beside a teacher's labels, a trial would only tell which network copies them better."""
        n = len(self.budget.samples)
        if not self.budget.is_timed or n < trials.FEWEST or self.task.lessons is not None:
            return False
        needed = _TRIAL_PASSES * trials.sizes(n)[0] * self._flops_an_image(blueprint)
        return trials.SHARE * self.budget.flops() >= needed

    def _affords(self, blueprint: Blueprint) -> bool:
        needed = len(self.budget.samples) * self._flops_an_image(blueprint)
        if not self.budget.is_timed:
            return self.budget.on_gpu
        in_time = _FEATURE_SHARE * self.budget.flops() >= needed
        return in_time and self.budget.clock.limit >= _WORTH_A_DOWNLOAD

    def _instead(self, name: str, request: Request, usual: Design) -> Design:
        named = replace(request, settings=replace(self.settings, model=name))
        try:
            return design(self.task, named, self.columns)
        except WeightsUnavailableError as error:
            warn(f"{error.__cause__ or error} The default network is trained instead.")
            return usual


def _flops_an_input(family: Family, name: str, shape: Shape) -> float:
    return (family.flops_a_pixel(name) or _LIGHT_NETWORK) * math.prod(shape[1:])


def most_inputs(
    family: Family, name: str, shape: Shape, settings: Settings, budget: Budget
) -> int | None:
    """Count the inputs that a task should keep to, if it samples a large set.

    A user who sets the input's size has chosen what the whole set will cost.
    """
    if settings.image_size != "auto" or len(shape) != 3:
        return None
    flops = budget.usual_flops
    if budget.is_timed:
        flops = max(flops, _MAP_SHARE * budget.flops())
    return max(int(flops / _flops_an_input(family, name, shape)), 1)
