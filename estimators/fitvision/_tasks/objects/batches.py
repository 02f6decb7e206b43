"""Feeding the loop with objects, so that a frozen backbone runs as seldom as the recipe allows.

| The backbone | The augmentation | The backbone runs on each image |
|---|---|---|
| trains | any | every epoch |
| is frozen | any | every third epoch |
| is frozen, and its family ``warps_maps`` | zoom, shift and flip alone | once or twice in all |
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from fitvision._data.augment.objects import ObjectAugmentation
from fitvision._data.augment.warping import warped_features
from fitvision._data.batching.batches import KeptMaps, ShuffledBatches
from fitvision._data.feature_cache.cache import Budget, FeatureCache, InMemory, Maps
from fitvision._tasks.base import Progress, shuffled
from fitvision._tasks.frozen_maps import channels_last_batch, with_frozen_maps
from fitvision._tasks.frozen_views import varies
from fitvision._tasks.objects.recipe import ON_MAPS, SMALL_SET
from fitvision._tasks.recipes import DENSE_HEAD, Cost, Recipe
from fitvision._tasks.setup import Setup
from fitvision._utils.hashing import derive
from fitvision._utils.modules import copied
from fitvision.checkpoint import fuse_model
from fitvision.nets.object_nets import ObjectNet
from fitvision.structures import Batch, BatchSource
from fitvision.structures.objects import Objects

_USES = 3  # epochs for each augmented view, when the backbone is frozen


def keeps_maps(setup: Setup[ObjectNet], recipe: Recipe, possible: Set[str]) -> bool:
    """Tell whether frozen maps can serve the whole run, with these augmentations at most."""
    frozen = setup.family.warps_maps and setup.regime == "head"
    return frozen and possible >= set(recipe.augment) and not varies(setup.train)


def n_views(setup: Setup[ObjectNet], wanted: int) -> int:
    """Give the views of each image that there is time for. A resumed run keeps its number."""
    if setup.views:
        return setup.views
    each = max(len(setup.train) * setup.forward_seconds, 1e-9)
    affordable = max(setup.clock.remaining() / 2 / each, 1)
    return setup.process_group.broadcast(int(min(wanted, affordable)))


def _wanted_views(setup: Setup[ObjectNet], recipe: Recipe) -> int:
    return 1 + ("flip" in recipe.augment and len(setup.train) < SMALL_SET)


def frozen_cost(setup: Setup[ObjectNet], recipe: Recipe) -> Cost:
    """Estimate the work of training under a frozen backbone."""
    if setup.family.warps_maps and ON_MAPS.keys() >= set(recipe.augment):
        return Cost(_wanted_views(setup, recipe), DENSE_HEAD)
    return Cost(0, 1 / _USES + DENSE_HEAD)


def prepared(setup: Setup[ObjectNet], recipe: Recipe) -> Setup[ObjectNet]:
    """Compute the frozen maps, if they will serve the whole run."""
    if not keeps_maps(setup, recipe, ON_MAPS.keys()):
        return setup
    return with_frozen_maps(setup, n_views(setup, _wanted_views(setup, recipe)))


def stacked(maps: Sequence[list[Tensor]], like: Tensor) -> list[Tensor]:
    """Turn each image's kept maps into a channels-last batch of each level."""
    return [channels_last_batch(level, like) for level in zip(*maps, strict=True)]


@dataclass(frozen=True)
class _WarpedMaps:
    """Moves the images' maps in place of their pixels.

    A flip takes the mirror image's own maps if ``has_mirrors``, and else flips the plain ones.
    """

    augment: ObjectAugmentation
    features: KeptMaps
    stride: int
    has_mirrors: bool

    def __call__(self, batch: Batch[Objects], rng: np.random.Generator) -> Batch[Objects]:
        assert batch.rows is not None
        x, size = batch.inputs, batch.inputs.shape[:1:-1]
        moves, objects = self.augment.moves(batch.targets, size, self.stride, rng)
        mirrored = (np.linalg.det(moves) < 0) & self.has_mirrors
        moves[mirrored] = moves[mirrored] @ [[-1, 0, size[0]], [0, 1, 0], [0, 0, 1]]
        maps = stacked(self.features(batch.rows.tolist(), x, mirrored.tolist()), x)
        maps = [warped_features(level, moves, size) for level in maps]
        return replace(batch, targets=objects, features=maps)


@dataclass
class _RepeatedBatches:
    """Draws new batches every few epochs, and reorders them in between.

    Their features are kept within ``memory_limit`` bytes, and any others are computed again.
    """

    source: ShuffledBatches
    backbone: Callable[[Tensor], Maps]
    memory_limit: float
    _view: int = -1
    _cache: FeatureCache[Maps] = field(init=False)
    _without_pixels: dict[int, Batch] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.source)

    def batches(self, epoch: int, start: int) -> Iterator[Batch]:
        if self._view != epoch // _USES:
            self._view = epoch // _USES
            self._cache = FeatureCache(InMemory(Budget(self.memory_limit)))
        rng = np.random.default_rng(derive(self.source.seed, "reuse", epoch))
        order = rng.permutation(len(self))[start:].tolist()
        kept = self._cache.read(order)
        fresh = self.source.at(self._view, [position for position in order if position not in kept])
        for position in order:
            maps = self._cache.get(position, functools.partial(self._computed, position, fresh))
            yield replace(self._without_pixels[position], features=maps)

    @torch.no_grad()
    def _computed(self, position: int, fresh: Iterator[Batch]) -> Maps:
        batch = next(fresh)
        shape_only = batch.inputs.new_zeros(()).expand_as(batch.inputs)
        self._without_pixels[position] = replace(batch, inputs=shape_only)
        return self.backbone(batch.inputs)


def batches(
    setup: Setup[ObjectNet], recipe: Recipe, progress: Progress, flip_idx: np.ndarray | None
) -> BatchSource:
    """Give the batch source for a set-up that is :func:`prepared`."""
    assert isinstance(recipe.augment, dict)
    runtime, features = setup.net.runtime, setup.train.targets.features
    reuses = features is None and setup.family.has_backbone and setup.regime == "head"
    drawn_at = functools.partial(progress, _USES if reuses else 1)
    augment = ObjectAugmentation(recipe.augment, drawn_at, flip_idx, setup.inputs.spec.padding)
    source = shuffled(setup, recipe, augment, drawn_at)
    if features is not None:
        warp = _WarpedMaps(augment, features, setup.family.map_stride, setup.views == 2)
        return replace(source, augment=warp)
    if not reuses:
        return source
    fused = fuse_model(copied(setup.net.model).eval(), runtime.arrange(setup.example[:1]))
    runtime.place(fused)
    backbone = functools.partial(runtime.forward, fused.features)
    return _RepeatedBatches(source, backbone, setup.memory_left)
