"""Making an estimator fitted with a network that was trained elsewhere."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from fitvision._data.images.spec import READER, InputSpec
from fitvision._engine.runtime import device_for, resolve_device
from fitvision._estimators.base import Estimator, adopt, new_task, record_of
from fitvision._fitting.records import Fitted
from fitvision._inference.inputs import InputFormat
from fitvision._models.families import Shape, family_named
from fitvision._models.families.base import rounded_up
from fitvision._parameters import ModelSettings, PathLike
from fitvision._registry import OBJECT_TASKS, TASKS
from fitvision._utils.files import expanded
from fitvision._utils.seeds import PrivateGenerator
from fitvision.checkpoint import CheckpointError, tensors
from fitvision.nets import (
    Architecture,
    BuiltIn,
    detr_files,
    hub_names,
    weight_files,
    yolo_downloads,
)
from fitvision.nets.detr_files import Published
from fitvision.nets.weight_files import WeightFile

_E = TypeVar("_E", bound=Estimator)


def take_over(
    estimator: _E,
    net: BuiltIn,
    classes: np.ndarray,
    size: Sequence[int],
    framing: str,
    best_conf: float | None = None,
    **more: Any,
) -> _E:
    """Adopt a network for 8-bit images of this size. ``more`` are fields of its ``InputSpec``."""
    shape, multiple = (net.architecture.input_shape[0], *size), getattr(net, "multiple", 32)
    spec = InputSpec(shape, "uint8", 255.0, False, True, framing=framing, multiple=multiple)
    inputs = InputFormat(replace(spec, reader=READER, **more), shape[0] == 1)
    n_keypoints = net.architecture.options.get("kpt_shape", [0])[0]
    state = {"classes_": classes, "n_keypoints_": n_keypoints, "best_conf": best_conf}
    task = new_task(estimator, state)
    device = str(net.scale.mean.device)
    adopt(estimator, Fitted(task=task, model=net, inputs=inputs, pretrained=True, device=device))
    return estimator


def opened(kind: type[_E], source: PathLike, parameters: dict[str, Any]) -> _E:
    """Open a published detector, a saved folder or a YOLO file as a fitted estimator."""
    if taken := sorted(parameters.keys() & {"model", "pretrained"}):
        raise TypeError(f"from_pretrained sets {taken[0]} itself. Leave it out.")
    new_task(estimator := kind(**parameters))  # so that a mistake costs no download
    if detr_files.may_be_source(source):
        _check_task(kind, detr_files.TASK, source)
        published = Published.read(source)
        return _with_published(estimator.set_params(model=os.fspath(source)), published)
    if expanded(source).is_dir():
        now = {name: parameters[name] for name in parameters.keys() & {"image_size", "device"}}
        saved = record_of(kind().load(source, **now))
        adopt(estimator.set_params(pretrained=os.fspath(source)), saved)
        return estimator
    if not (path := yolo_downloads.located(source)).exists():
        raise FileNotFoundError(
            f"There is no {path}. Give a YOLO .pt file, or a folder. {hub_names.HINT}"
        )
    held = weight_files.read(path)
    if held.architecture is None:
        raise CheckpointError(f"{path} describes no network. Give it to fit as pretrained.")
    _check_task(kind, held.architecture.options.get("task"), source)
    size = input_size(estimator, held.architecture)
    net = built(estimator, held.architecture, size, held, source)
    classes = np.array(held.classes or range(held.architecture.n_outputs))
    return take_over(estimator.set_params(pretrained=str(path)), net, classes, size, "pad")


def _check_task(kind: type[Estimator], task: object, source: PathLike) -> None:
    owner = TASKS[str(task)].estimator if task in OBJECT_TASKS else None
    if owner != kind._saved_as:
        remedy = f"Use {owner}.from_pretrained." if owner else "It finds no objects."
        raise ValueError(f"{source} holds no {kind._saved_as}. {remedy}")


def _is_resized(estimator: Estimator) -> bool:
    return estimator.image_size not in ("auto", None)


def input_size(estimator: Estimator, architecture: Architecture) -> Shape:
    given = estimator.image_size if _is_resized(estimator) else architecture.input_shape[1:]
    multiple = family_named(architecture.name).object_multiple(dict(architecture.options))
    return rounded_up(np.broadcast_to(np.array(given), 2).tolist(), multiple)


def built(
    settings: ModelSettings,
    architecture: Architecture,
    size: Shape,
    held: WeightFile,
    source: PathLike,
) -> BuiltIn:
    architecture = replace(architecture, input_shape=(architecture.input_shape[0], *size))
    with PrivateGenerator():
        net = family_named(architecture.name).build(architecture)
    tensors.load_exactly(net, held.weights, expanded(source))
    return net.to(device_for(settings.precision, resolve_device(settings.device))).eval()


def _with_published(estimator: _E, published: Published) -> _E:
    """Adopt a published detector, which frames images as its own preprocessor does."""
    architecture, resized = published.architecture, _is_resized(estimator)
    size, framing = input_size(estimator, architecture), dict[str, Any](fills=published.fills)
    if published.pad_size:
        least = size if resized else map(max, size, published.pad_size)
        padded = {"pad_size": list(rounded_up(least, published.multiple))}
        architecture = replace(architecture, options={**architecture.options, **padded})
        framing["padding"] = published.neutral_grey
    net = built(estimator, architecture, size, published.weights(), published.source)
    if net.takes_any_size or published.pad_size:  # or else it pads for itself
        framing["multiple"] = 1
        if not resized:
            size, framing["shorter_side"] = published.size, published.shorter_side
    return take_over(estimator, net, np.array(published.classes), size, "pad", **framing)
