"""Training on a frozen backbone's feature maps, which are computed once for each image."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fitvision._data.batching.batches import Examples, split
from fitvision._data.feature_cache.cache import (
    Budget,
    FeatureCache,
    InMemory,
    InTemporaryFile,
    Maps,
    OnHost,
)
from fitvision._inference.runner import Runner
from fitvision._tasks.frozen_views import time_to_spare, warn_of_time
from fitvision._tasks.setup import HeldOut, Setup, progress_bar
from fitvision._utils.devices import capabilities, room_for_data
from fitvision._utils.hashing import derive
from fitvision._utils.messages import warn

_PIXELS_AT_ONCE = 1 << 22
_Net = TypeVar("_Net", bound=nn.Module)
Look = Callable[[int, Tensor, int], Tensor]  # from a row, its image and a number to that view


def _mirrored(row: int, image: Tensor, view: int) -> Tensor:
    return image.flip(2) if view else image


def channels_last_batch(maps: Iterable[Tensor], like: Tensor) -> Tensor:
    """Stack the images' kept (C, h, w) maps of one level, without reordering their memory."""
    return torch.stack([m.permute(1, 2, 0) for m in maps]).to(like.dtype).permute(0, 3, 1, 2)


def _at_once(examples: Examples[Any], size: Sequence[int]) -> int:
    """Count the images of a pass. A CPU takes one, whose maps then never depend on others."""
    return (
        1 if capabilities(examples.to.device).host else max(_PIXELS_AT_ONCE // math.prod(size), 1)
    )


def _served(
    examples: Examples[Any], net: Runner[Any], cache: FeatureCache[Maps], name: str, look: Look
) -> Examples[Any]:
    """Give the examples' table its :class:`KeptMaps`, in float16 under the ``name`` of the set."""

    @torch.no_grad()
    def compute(images: list[Tensor]) -> Iterator[Maps]:
        runner, count = net.with_memory, _at_once(examples, images[0].shape[1:])
        for start in range(0, len(images), count):
            levels = runner.run(runner.model.features, torch.stack(images[start : start + count]))
            for maps in zip(*(level.permute(0, 2, 3, 1) for level in levels), strict=True):
                yield [
                    m.to(torch.half, copy=True, memory_format=torch.contiguous_format) for m in maps
                ]

    def features(rows: Sequence[int], images: Tensor, views: Sequence[int] = ()) -> list[Maps]:
        keys = [(name, row, view) for row, view in zip(rows, views or [0] * len(rows), strict=True)]
        kept = cache.fetch(
            keys, lambda new: compute([look(rows[i], images[i], keys[i][2]) for i in new])
        )
        return [[examples.to.send(level).permute(2, 0, 1) for level in maps] for maps in kept]

    return replace(examples, targets=replace(examples.targets, features=features))


def with_frozen_maps(setup: Setup[_Net], views: int = 1, look: Look = _mirrored) -> Setup[_Net]:
    """Compute the maps that there is room for, and drop the images that time cuts off.

    They go on a GPU, then in memory, and then in a file. The first view is the image itself, and
    by default a second is its mirror image.
    """
    process_group, settings = setup.process_group, setup.settings
    on_disk = InTemporaryFile(Budget(settings.disk_limit * 2**20 / process_group.size))
    in_memory = InMemory[Maps](Budget(setup.memory_left))
    on_device = InMemory[Maps](Budget(room_for_data(setup.train.to.device)))
    cache = FeatureCache[Maps](on_device, OnHost(in_memory), OnHost(on_disk))
    count = _at_once(setup.train, setup.inputs.spec.size)
    train, held = _served(setup.train, setup.net, cache, "train", look), setup.validation
    if held is not None:  # now, so that a time limit can count on quick validation
        held = _served(held, setup.net, cache, "validation", look)
        for batch, some in HeldOut(held, count, process_group).batches():
            held.targets.features(some.tolist(), batch.inputs)
    rows = np.random.default_rng(derive(setup.seed, "maps")).permutation(train.rows)
    spare = time_to_spare(setup, 0.5)
    chunks, done = split(rows, count), 0
    for batch in progress_bar("features", settings, process_group)(train.read(chunks), len(chunks)):
        assert batch.rows is not None  # some stand in for images that have gone bad
        for view in range(views):
            train.targets.features(batch.rows.tolist(), batch.inputs, [view] * len(batch))
        last, done = ("train", int(batch.rows[-1]), views - 1), done + len(batch)
        is_kept = any(last in store for store in (on_device, in_memory, on_disk))
        is_late, is_full = process_group.all_reduce_max(
            setup.clock.remaining() < spare, not is_kept
        )
        if is_late and done < len(rows):
            warn_of_time(done, len(rows), "images or tiles")
            train = train.only(np.sort(rows[:done]))
        elif is_full:
            warn(
                f"There is room for the features of only {done - len(batch)} of the {len(rows)} "
                "images or tiles, so the others are computed in every epoch, which is slow. "
                "Raise memory_limit or disk_limit, free some disk space, or lower image_size."
            )
        if is_late or is_full:
            break
    return replace(setup, train=train, validation=held, views=views)
