"""Resolving ``model``, ``pretrained`` and ``image_size``, for every task."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace

from fitvision._models import families
from fitvision._models.blueprints import Blueprint, Head, Request
from fitvision._models.families import Options
from fitvision._parameters.settings import Model, ModelSettings
from fitvision._utils.files import expanded
from fitvision.nets import weight_files
from fitvision.nets.backbones import WeightsUnavailableError
from fitvision.nets.built_in import OWN_BACKBONE
from fitvision.nets.weight_files import WeightFile

_REMEDY = (
    "Connect once to fetch them, or pass a local file as pretrained='weights.pth'. To start from "
    "random weights, which needs far more data, pass pretrained=False."
)


def is_file(pretrained: object) -> bool:
    """Tell whether the ``pretrained`` parameter is a path."""
    return isinstance(pretrained, str | os.PathLike) and pretrained != "auto"


def is_automatic(settings: ModelSettings) -> bool:
    """Tell whether neither ``model`` nor a file of weights names the network."""
    is_open = isinstance(settings.model, str) and settings.model == "auto"
    return is_open and not is_file(settings.pretrained)


def resolve(head: Head, request: Request) -> Blueprint:
    """Choose the network, its input and its starting weights."""
    model, pretrained = request.settings.model, request.settings.pretrained
    start, source = head.as_weights(model), "model"
    automatic = start is not None or (isinstance(model, str) and model == "auto")
    if is_file(pretrained):
        path = expanded(pretrained)  # type: ignore[arg-type]
        start, source = weight_files.read(path, convert=head.renames_weights(model)), str(path)
    if start is None:
        model, untrained, options = head.default(request) if automatic else (model, model, {})
        return _published(
            _draft(head, model, options), _draft(head, untrained, options), head, request
        )
    draft = _inherited(head, start, source) if automatic else _draft(head, model, {})
    options = {**draft.options, **draft.family.options_of(start.weights)}
    return head.complete(replace(draft, options=options, start=start, source=source), request)


def _draft(head: Head, model: Model, options: Options) -> Blueprint:
    for family in families.FAMILIES:
        if head.suits(family) and family.claims(model):
            name, described = family.describe(model, head.task)
            return Blueprint(family, name, {**options, **described})
    raise ValueError(head.unknown(model))


def _inherited(head: Head, start: WeightFile, source: str) -> Blueprint:
    earlier = start.architecture
    if earlier is None or earlier.name == OWN_BACKBONE:
        raise ValueError(f"{source} does not name its architecture. Set model as well.")
    family, options = families.family_named(earlier.name), head.inherit(earlier, source)
    if not head.suits(family):
        raise ValueError(f"{source} names no backbone for this task. Set model as well.")
    if family.claims(earlier.name):
        family.describe(earlier.name, head.task)  # which may refuse the task
    return Blueprint(family, earlier.name, options)


def _published(draft: Blueprint, untrained: Blueprint, head: Head, request: Request) -> Blueprint:
    """Add the published weights that ``pretrained`` asks for. Without any, give ``untrained``."""
    plain = head.complete(untrained, request)  # first, so that a mistake costs no download
    model, pretrained = request.settings.model, request.settings.pretrained
    if not pretrained or callable(model) or (pretrained == "auto" and not draft.family.publishes):
        return plain
    if not draft.family.publishes:
        named = draft.model if model == "auto" else model
        name = "model" if isinstance(model, Mapping) else f"model={str(named)!r}"
        raise WeightsUnavailableError(
            f"{name} has no published weights. Give pretrained a file of them, or False."
        )
    try:
        if (start := draft.family.published_weights(str(draft.model), draft.options)) is None:
            raise WeightsUnavailableError(f"{draft.model} has no weights on huggingface.co.")
    except WeightsUnavailableError as error:
        raise WeightsUnavailableError(f"{error} {_REMEDY}") from error
    return head.complete(replace(draft, start=start, source="the published file"), request)
