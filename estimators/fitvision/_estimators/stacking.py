"""Fitting the candidates and folds of a search that share an architecture, as one batched model."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fitvision._estimators.sample_training import SampleTraining
from fitvision._estimators.supervised import Supervised
from fitvision.engine import launching, stack
from fitvision.engine.clock import Clock
from fitvision.engine.runtime import resolve_device
from fitvision.engine.team import Team

Place = tuple[int, int]  # a candidate and a fold
OF_DESCENT = ("lr", "weight_decay")  # candidates that differ only in these share their set-up
_ACTIVATIONS = {"cpu": 1 << 23}  # values in a stacked step; beyond, a CPU gains nothing by it
_ACTIVATIONS_ON_A_GPU = 1 << 28
_BYTES_A_WEIGHT = 32  # with its gradients, moments and copies


@dataclass(frozen=True)
class SetUp:
    """One fold for one estimator, and the ``changes`` of rate and decay to fit it with."""

    estimator: Supervised
    data: tuple[Any, Any, Any, Any, Any]  # X, y, sample_weight, X_val, y_val
    changes: Mapping[Place, Mapping[str, Any]]


def may_stack(estimator: Any) -> bool:
    """Tell whether the parameters allow it. The network may still rule it out."""
    if not isinstance(estimator, Supervised) or type(estimator).fit is not Supervised.fit:
        return False
    own_course = estimator.max_time or estimator.checkpoint_dir or estimator.callbacks
    several = isinstance(estimator.device, list | tuple) or launching.under_torchrun()
    return not (own_course or several or estimator.resume or estimator.compile)


@torch.no_grad()
def _capacity(training: SampleTraining, weights: int, n_members: int) -> int:
    """Count the members that one stack may have."""
    values = []

    def count(module: nn.Module, inputs: Any, outputs: Any) -> None:
        values.append(outputs.numel() if isinstance(outputs, Tensor) else 0)

    est, two = training.estimator, next(training.train_set.in_order(2)).inputs
    if _BYTES_A_WEIGHT * weights * n_members > est.memory_limit * 2**20:
        return 0
    with ExitStack() as hooks:
        for module in training.model.eval().modules():
            if not list(module.children()):
                hooks.enter_context(module.register_forward_hook(count))
        training._outputs(two)
    each = (sum(values) + two.numel()) / len(two) * min(est.batch_size_, len(training.train_set))
    return int(_ACTIVATIONS.get(two.device.type, _ACTIVATIONS_ON_A_GPU) / (each + weights))


def _likeness(member: SampleTraining) -> Hashable:
    """Give what the members of one stack must have in common."""
    est, examples = member.estimator, member.train_set
    tensors = stack.own_tensors(member.model, member.shared)
    shapes = tuple((name, t.shape, t.dtype, t.requires_grad) for name, t in tensors.items())
    recipe = est.batch_size_, est.augment_, est.precision_, member.views > 0
    return (
        shapes,
        recipe,
        len(examples),
        est._spec.shape,
        est._n_outputs(),
        examples.weights is None,
    )


def fit_together(set_ups: Sequence[SetUp]) -> dict[Place, Supervised]:
    """Give the fitted estimators. One that is absent needs an ordinary fit."""
    n_members = sum(len(set_up.changes) for set_up in set_ups)
    alike: dict[Hashable, dict[Place, SampleTraining]] = defaultdict(dict)
    capacity, fitted = 0, {}
    with ExitStack() as held:
        for set_up in set_ups:
            est = set_up.estimator
            try:
                est._check_parameters()
                fit = est._fitting(est, Clock(), Team(), resolve_device(est.device), partial=False)
                fit.verbose = 0
                training = held.enter_context(fit.prepared(*set_up.data, None))
                assert isinstance(training, SampleTraining)
                held.enter_context(training.holding())
                tensors = stack.own_tensors(training.model, training.shared)
                if not capacity:
                    capacity = _capacity(
                        training, sum(t.numel() for t in tensors.values()), n_members
                    )
                    if capacity < 2 or not stack.can_stack(training.variant({}).run, tensors):
                        return {}
                members = {
                    name: training.variant(change) for name, change in set_up.changes.items()
                }
            except Exception:  # the ordinary fit raises it again, where the search expects it
                continue
            alike[_likeness(next(iter(members.values())))].update(members)
        for members in alike.values():
            names, first = list(members), next(iter(members.values()))
            own = list(stack.own_tensors(first.model, first.shared))
            size = math.ceil(len(names) / math.ceil(len(names) / capacity))
            for start in range(0, len(names), size):
                runs = {members[name].run: name for name in names[start : start + size]}
                for run in stack.train_together(list(runs), own):
                    fitted[runs[run]] = members[runs[run]].conclude()
    return fitted
