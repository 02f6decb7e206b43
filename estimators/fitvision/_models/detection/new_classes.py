"""Starting the classes that a trained detector lacks.

Beside known classes, a random row learns slowly. The shared layers have learnt to take its objects
for background, and their gradients come mostly from the known classes, whose boxes fit well and
so weigh more. Its row is therefore fitted to those layers' features before training.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import torch
from torch import nn

from fitvision._data.batching.batches import Examples
from fitvision._models.detection.coders import grid

_MOST_IMAGES, _MOST_BACKGROUND = 16, 1000  # the latter are cells, of each level of an image
_MIDDLE = 0.25  # of a box's sides: how far from its centre the cells that should find it lie
_CELLS_ACROSS = 6  # the most of an object, on any level but the coarsest


def rows_showing(train: Examples, new: Sequence[int]) -> np.ndarray:
    """Choose a few images that have these classes, taking the classes in turn."""
    objects, rng = train.targets[train.rows], np.random.default_rng(0)
    each = [rng.permutation(np.unique(objects.images[objects.labels == label])) for label in new]
    turns = np.concatenate([np.arange(len(images)) for images in each])
    in_turn = np.concatenate(each)[np.argsort(turns, kind="stable")]
    return train.rows[list(dict.fromkeys(in_turn.tolist()))[:_MOST_IMAGES]]


def _should_fire(
    centres: np.ndarray, boxes: np.ndarray, level: int, strides: np.ndarray
) -> np.ndarray:
    """Mark the cells at the middle of those boxes whose size suits this level."""
    middles, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    suits = np.searchsorted(_CELLS_ACROSS * strides[:-1], sides.max(1)) == level
    reach = (_MIDDLE * sides[suits]).clip(min=strides[level] / 2)
    return (np.abs(centres[:, None] - middles[suits]) <= reach).all(2).any(1)


@torch.no_grad()
def fit_rows(
    net: nn.Module,
    layers: Sequence[nn.Module],
    strides: Sequence[int],
    new: list[int],
    train: Examples,
) -> None:
    """Fit the ``new`` rows of each level's class layer by logistic regression on its input."""
    from sklearn.linear_model import LogisticRegression

    rng, seen = np.random.default_rng(0), dict[nn.Module, torch.Tensor]()
    samples: dict[tuple[int, int], list[tuple[np.ndarray, np.ndarray]]] = {}
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(
                layer.register_forward_pre_hook(lambda m, x: seen.update({m: x[0]}))
            )
        for batch in train.read(list(rows_showing(train, new)[:, None])):
            net.eval()(batch.inputs)
            for level, layer in enumerate(layers):
                corners, sides = grid([seen[layer]], [strides[level]], "cpu")
                centres, features = (corners + sides / 2).numpy(), seen[layer][0].flatten(1).T.cpu()
                is_sampled = rng.permutation(len(centres)) < _MOST_BACKGROUND
                for label in np.intersect1d(new, batch.targets.labels).tolist():
                    boxes = batch.targets.boxes[batch.targets.labels == label]
                    fires = _should_fire(centres, boxes, level, np.array(strides))
                    kept = fires | is_sampled
                    pair = features.float().numpy()[kept], fires[kept]
                    samples.setdefault((level, label), []).append(pair)
    for (level, label), pairs in samples.items():
        inputs, fires = map(np.concatenate, zip(*pairs, strict=True))
        if fires.any() and not fires.all():
            fitted = LogisticRegression(solver="newton-cholesky").fit(inputs, fires)
            weight, bias = (layers[level].get_parameter(name) for name in ("weight", "bias"))
            weight[label] = torch.from_numpy(fitted.coef_).view_as(weight[label])
            bias[label] = float(fitted.intercept_[0])
