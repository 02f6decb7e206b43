"""Describing pictures for a search: whole ones at the input size, partial ones in proportion."""

from __future__ import annotations

import functools
import math
import tempfile
from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fitvision._estimators import inference
from fitvision.datasets.loading import conform
from fitvision.datasets.samples import Samples, sizes_of
from fitvision.metrics.distances import Descriptors
from fitvision.nets.reid import LEAST_PART
from fitvision.structures.frames import Size

if TYPE_CHECKING:
    from fitvision._estimators.reidentifier import ReIdentifier

_WHOLE = 0.7  # of a side; with more of it, a picture counts as whole and is stretched
_CELL = 16  # pixels


def _part_of(side: int, share: float) -> int:
    """Give a share of an input's side, in whole cells."""
    return min(max(round(side * share / _CELL) * _CELL, LEAST_PART), side)


def size_for(picture: Size | None, estimator: ReIdentifier) -> Size:
    """Choose a picture's input size. One far from the training pictures' proportions is a part."""
    whole, usual = estimator._spec.size, estimator._details["proportions"]
    share = 1.0 if picture is None else picture[0] / picture[1] / usual
    if share < _WHOLE:
        return _part_of(whole[0], share), whole[1]
    return (whole[0], _part_of(whole[1], 1 / share)) if 1 / share < _WHOLE else whole


def _zeros(shape: tuple[int, ...], memory_limit: float) -> np.ndarray:
    """Make room for float16 parts, in a temporary file if they are many."""
    if 2 * math.prod(shape) <= memory_limit:
        return np.zeros(shape, np.float16)
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, np.float16, "w+", shape=shape)


@torch.no_grad()
def parts_shape(model: Any) -> tuple[int, int]:
    """Count the local vectors of a whole picture, and their values."""
    count, width = model.head.parts(model.embed(model.example()))[0].shape[1:]
    return count, width


@torch.no_grad()
def describe(estimator: ReIdentifier, samples: Samples, name: str, *, parts: bool) -> Descriptors:
    """Run the network on checked samples; with ``parts``, keep what DSR needs too."""
    model, spec, n = estimator.model_, estimator._spec, len(samples)
    groups: dict[Size, list[int]] = defaultdict(list)
    if estimator.keep_ratio and model.takes_any_size:
        for row, picture in enumerate(sizes_of(samples, name)):
            groups[size_for(picture, estimator)].append(row)
    embeddings, vectors, weights = np.empty((n, model.n_features), np.float32), None, None
    if parts:
        shape = (n, *parts_shape(model))
        vectors = _zeros(shape, estimator.memory_limit * 2**20)
        weights = np.zeros(shape[:2], np.float32)
    for size, members in (groups or {spec.size: list(range(n))}).items():
        sized, rows = replace(spec, shape=(spec.shape[0], *size)), np.array(members)
        chosen = conform(samples if len(rows) == n else samples[rows], sized, name)
        with closing(estimator._batches(chosen, sized)) as batches:
            for net, runtime, x in batches:
                here, rows = rows[: len(x)], rows[len(x) :]
                maps = estimator._maps(functools.partial(runtime.forward, net.embed), x)
                head: Any = net.head
                embeddings[here] = head(maps).cpu()
                if vectors is not None and weights is not None:
                    found, scores = head.parts(maps)
                    vectors[here, : found.shape[1]] = found.cpu().half()
                    weights[here, : found.shape[1]] = scores.cpu()
    if (broken := np.isnan(embeddings).any(1)).any():
        raise inference.not_a_number(int(broken.argmax()))
    return Descriptors(embeddings, vectors, weights)
