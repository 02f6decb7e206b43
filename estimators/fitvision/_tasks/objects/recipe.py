"""The settings that "auto" stands for, for objects."""

from __future__ import annotations

import functools
import math

import numpy as np

from fitvision._data.augment.objects import PRESETS, parse
from fitvision._tasks.recipes import Recipe, complete, given, length
from fitvision._tasks.setup import Setup
from fitvision.nets.object_nets import ObjectNet
from fitvision.nets.stages import parameters_before

_USUAL = {**PRESETS["mosaic"], **PRESETS["affine"], **PRESETS["colour"], **PRESETS["flip"]}
_GENTLE = {"scale": 0.25, "translate": 0.1, "saturation": 0.3, "brightness": 0.2, "flip": 0.5}
_STRONG = {"scale": 0.45, "translate": 0.15, **PRESETS["colour"], **PRESETS["flip"]}
ON_MAPS = {"scale": 0.25, "translate": 0.2, "flip": 0.5}  # all that can be done to feature maps
SMALL_SET = 1000  # images; on fewer, a frozen backbone and small batches learn soonest
_FEW_WEIGHTS = 2e6  # as in YuNet, or in a pyramid and a head; these take a higher rate
_BATCH_PIXELS = 1 << 20  # which bounds the memory of a step
_CROWD = 8  # objects an image; with this many, a small batch has enough of them
_SPARING_RATE = 0.1  # of the usual one, at which classes without examples would be forgotten
_MANY_EPOCHS = 30  # mosaics are for runs this long, in which more than the head trains


def _rates(optimizer: str, *, setup: Setup[ObjectNet], few_weights: bool) -> tuple[float, float]:
    share = _SPARING_RATE if _keeps_unseen_classes(setup) else 1
    if optimizer == "sgd":
        return share * 0.01, 5e-4
    return share * (5e-3 if few_weights else 2e-3), 0.0 if optimizer == "adam" else 0.05


def _keeps_unseen_classes(setup: Setup[ObjectNet]) -> bool:
    """Tell whether the starting weights know a class of which training has no example."""
    objects = setup.train.targets[setup.train.rows]
    if objects.unannotated is None or not setup.pretrained:
        return False
    return not np.isin(np.flatnonzero(objects.unannotated.classes.any(0)), objects.labels).all()


def choose(setup: Setup[ObjectNet]) -> Recipe:
    if setup.family.real_time and setup.regime == "tune":
        return _for_fine_tuning(setup)
    settings, n, model = setup.settings, len(setup.train), setup.net.model
    usual = (20 if setup.pretrained else 60) * math.sqrt(200 / n)
    on_maps = setup.family.warps_maps and setup.regime == "head"
    epochs = length(settings, round(min(max(usual, 10), 300)), on_maps=on_maps)
    long = min(epochs, setup.affordable_epochs(3)) >= _MANY_EPOCHS and setup.regime != "head"
    automatic = setup.family.augmentation or (_USUAL if long else ON_MAPS if on_maps else _GENTLE)
    strengths = parse(given(settings.augment, automatic))
    affordable_batch = min(max(_BATCH_PIXELS // math.prod(setup.inputs.spec.size), 4), 16)
    frozen = () if setup.first_trained is None else parameters_before(model, setup.first_trained)
    n_weights = sum(p.numel() for p in set(model.parameters()).difference(frozen))
    return complete(
        settings,
        "muon",
        functools.partial(_rates, setup=setup, few_weights=n_weights < _FEW_WEIGHTS),
        epochs=epochs,
        batch_size=int(given(settings.batch_size, 4 if n < SMALL_SET else affordable_batch)),
        augment=strengths,
    )


def _for_fine_tuning(setup: Setup[ObjectNet]) -> Recipe:
    """Give a real-time network's recipe. Strong augmentation pays only in a long run."""
    settings, n = setup.settings, len(setup.train)
    epochs = length(settings, round(min(max(40 * math.sqrt(200 / n), 10), 300)))
    long = min(epochs, setup.affordable_epochs(3)) >= _MANY_EPOCHS
    crowded = len(setup.train.targets[setup.train.rows]) >= _CROWD * n
    return complete(
        settings,
        "muon",
        functools.partial(_rates, setup=setup, few_weights=True),
        epochs=epochs,
        batch_size=int(given(settings.batch_size, 4 if crowded and n < SMALL_SET else 8)),
        augment=parse(given(settings.augment, _STRONG if long else _GENTLE)),
    )
