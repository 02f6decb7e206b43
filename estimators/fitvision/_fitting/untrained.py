"""Choosing a network for the data, and ``fit`` for a task that does not train it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from fitvision._data.batching.loading import conform, in_order
from fitvision._data.batching.stores import Placement
from fitvision._data.images.samples import survey
from fitvision._data.images.spec import InputSpec
from fitvision._engine.runtime import Runtime, device_for, moved, resolve_device, resolve_precision
from fitvision._fitting.records import Fitted
from fitvision._inference.inputs import Columns, InputFormat, new_samples
from fitvision._inference.predictor import Predictor
from fitvision._models.blueprints import Blueprint, Request
from fitvision._models.resolver import resolve
from fitvision._parameters import ModelSettings
from fitvision._tasks.base import BaseTask, UntrainedTask
from fitvision._utils.hashing import derive
from fitvision._utils.seeds import draw_seed, generators_restored, seeded
from fitvision.structures.arguments import Inputs, Targets

_SCALING_SAMPLES = 256
AnyUntrainedTask = TypeVar("AnyUntrainedTask", bound=UntrainedTask[Any])


def design(
    task: BaseTask[Any], request: Request, columns: Columns
) -> tuple[Blueprint, InputFormat]:
    """Choose the network, and how samples become its input."""
    task.plan(request)
    blueprint, seen = resolve(task.head(), request), request.seen
    blueprint.check_size()
    literal = not isinstance(blueprint.model, str)
    spec = InputSpec.of(blueprint.shape, seen, literal=literal)
    if blueprint.padded_to is not None:
        spec = replace(spec.letterboxed(blueprint.padded_to), **blueprint.framing)
    return blueprint, InputFormat(spec, seen.shape[0] == 1, columns)


def fit(
    task: AnyUntrainedTask,
    X: Inputs,
    y: Targets | None,
    settings: ModelSettings,
    owner: str,
    verbose: bool,
) -> Fitted[AnyUntrainedTask]:
    """Build the network for the samples, and let the task learn. ``owner`` names the estimator."""
    clock = task.start_clock()
    samples, columns = new_samples(X, settings.layout, owner)
    samples = task.chosen(samples, y)
    device = device_for(settings.precision, resolve_device(settings.device))
    seed = draw_seed(settings.random_state)
    precision = resolve_precision(settings.precision, device, heavy=False)
    to = Placement(device, Runtime(device, precision).dtype)
    with generators_restored(device):
        request = Request(settings, survey(samples), np.empty(0))
        blueprint, inputs = design(task, request, columns)
        some = samples[np.arange(0, len(samples), -(-len(samples) // _SCALING_SAMPLES))]
        batches = in_order(conform(some, inputs.spec, "X"), inputs.spec, to, 32)
        with seeded(derive(seed, "network"), device):
            model = task.head().build(blueprint, task.n_outputs, task.classes)
            moved(model, device, to.dtype).eval()
            blueprint.fit_scaling(model, inputs.spec, ((x, None) for x in batches))
            task.check_network(model, torch.zeros(2, *blueprint.shape).to(device, to.dtype))
    predictor = Predictor(model, inputs, settings, owner, verbose=verbose, freeze=None)
    task.learn(predictor, samples, seed, clock)
    return Fitted(
        task=task,
        model=model,
        inputs=inputs,
        seed=seed,
        pretrained=blueprint.start is not None,
        device=str(device),
        precision=precision,
    )
