"""Training on a frozen part's features, which are computed once for a few views of each sample."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from fitvision._data.augment.images import Augmentation
from fitvision._data.batching.batches import Augment, Examples, ShuffledBatches, split
from fitvision._data.batching.stores import FixedViews
from fitvision._data.feature_cache.search import current_search
from fitvision._data.images.samples import Samples, keys_of
from fitvision._inference.frozen import hash_of
from fitvision._inference.predictor import Predictor
from fitvision._inference.runner import Runner
from fitvision._models.families import family_of
from fitvision._tasks.recipes import Recipe
from fitvision._tasks.setup import Setup, lost_in_any, progress_bar
from fitvision._utils.hashing import derive
from fitvision._utils.messages import warn
from fitvision.nets import BuiltIn
from fitvision.nets.layers import Standardize
from fitvision.nets.stages import Remainder, input_of, modules_before, parameters_before

MOST_VIEWS = 4
_BATCH = 32
_OfRows = Callable[[Tensor, np.ndarray], Tensor]  # from unchanged images and their rows


def time_to_spare(setup: Setup[Any], share: float) -> float:
    """Give the seconds of ``max_time`` at which computing features must stop."""
    keeps_time = setup.settings.max_time and setup.process_group.is_main
    return share * setup.clock.remaining() if keeps_time else -math.inf


def warn_of_time(done: int, total: int, what: str) -> None:
    warn(
        f"max_time leaves time for the features of only {done} of the {total} {what}. Raise "
        "max_time, or lower image_size, to train on them all."
    )


def _extractor(net: Runner[nn.Module], start: nn.Module) -> Callable[[Tensor], Tensor]:
    """Give the function from a batch to the input of ``start``."""
    model = net.model
    part: Callable[[Tensor], Tensor] = functools.partial(input_of, model, start)
    if isinstance(model, BuiltIn) and start is model.head:
        part = functools.partial(input_of, net.with_memory.model, start)  # as in predict
    elif net.frozen:
        before = itertools.takewhile(lambda module: module is not start, model.modules())
        part = net.frozen.cached(part, before)
    return torch.no_grad()(lambda images: net.run(part, images).to(net.runtime.dtype))


def _shared_in_search(
    setup: Setup[nn.Module], start: nn.Module, extract: Callable[[Tensor], Tensor], recipe: Recipe
) -> _OfRows | None:
    """Give the samples' plain features through the cache of a running search, if there is one."""
    search, model = current_search.get(), setup.net.model
    # Built-in networks alone, as equal weights say nothing about a user's forward.
    if search is None or not isinstance(model, BuiltIn):
        return None
    if (keys := keys_of(setup.given.samples, setup.inputs.spec)) is None:
        return None
    buffers = [buffer for module in modules_before(model, start) for buffer in module.buffers()]
    layers = repr((model.architecture.name, model.architecture.options)).encode()
    weights = hash_of([*parameters_before(model, start), *buffers], layers)
    backbone = weights, setup.net.runtime.precision
    if start is model.head and not recipe.head_epochs:  # after which the body would change
        search.backbones[model.body] = backbone

    def features(images: Tensor, rows: np.ndarray) -> Tensor:
        wanted = [(backbone, keys[row]) for row in rows]
        return torch.stack(search.features.fetch(wanted, lambda new: extract(images[new]).cpu()))

    return features


def _as_features(
    setup: Setup[nn.Module],
    examples: Examples,
    extract: Callable[[Tensor], Tensor],
    shared: _OfRows | None,
    views: Sequence[Augment | None] = (None,),
    spare_time: float = -math.inf,
) -> Examples:
    """Give examples whose inputs are the features of these views. ``None`` is the plain one.

    It stops short when only ``spare_time`` seconds are left, keeping whole views if there is one,
    and else the samples done, which are a random choice.
    """
    process_group = setup.process_group
    rows = np.random.default_rng(derive(setup.seed, "views")).permutation(examples.rows)
    chunks = split(rows, _BATCH)
    shape = extract(next(examples.read([rows[:1]])).inputs).shape[1:]
    table = torch.zeros(len(views), len(rows), *shape, dtype=setup.net.runtime.dtype)
    (rank, size), done = process_group.shard, len(views) * len(rows)
    # The processes take the chunks in turn, and all go through as many rounds.
    rounds = list(itertools.product(range(len(views)), range(0, len(chunks), size)))
    batches = (b for view in range(len(views)) for b in examples.read(chunks[rank::size], view))
    for view, first in progress_bar("features", setup.settings, process_group)(rounds, len(rounds)):
        if (position := first + rank) < len(chunks):
            batch, augment = next(batches), views[view]
            if augment is not None:
                rng = np.random.default_rng(derive(setup.seed, "view", view, position))
                features = extract(augment(batch, rng).inputs)
            elif shared is not None:
                features = shared(batch.inputs, chunks[position])
            else:
                features = extract(batch.inputs)
            table[view, _BATCH * position :][: len(batch)] = features
        if process_group.all_reduce_max(setup.clock.remaining() < spare_time)[0]:
            done = view * len(rows) + sum(map(len, chunks[: first + size]))
            break
    process_group.all_reduce_sum(table)
    lost = lost_in_any(examples, process_group)
    if done < len(rows):
        warn_of_time(done, len(rows), "training samples")
        rows = rows[:done]
    table = table[: done // len(rows), : len(rows)]
    return replace(examples, store=FixedViews(table, rows, examples.to, lost), rows=np.sort(rows))


def varies(examples: Examples) -> bool:
    """Tell whether reading the same samples in another epoch gives other pixels."""
    first, second = (next(examples.read([examples.rows[:16]], epoch)) for epoch in (0, 1))
    return not torch.equal(first.inputs, second.inputs)


def with_cached_features(
    setup: Setup[nn.Module], start: nn.Module, recipe: Recipe
) -> Setup[nn.Module]:
    """Swap the inputs for the frozen part's features, where that gives the same result."""
    x = setup.net.runtime.arrange(setup.example)
    if (remainder := Remainder.verified(setup.net.model, start, x)) is None:
        return replace(setup, views=0)
    train, held = setup.train, setup.validation
    of_pixels = tuple(name for name in recipe.augment if name != "mixup")
    wanted = min(MOST_VIEWS, recipe.epochs) if of_pixels or varies(train) else 1
    extract, views = _extractor(setup.net, start), setup.views
    room = setup.memory_left / extract(x)[0].nbytes - len(held or ())  # in samples
    if views is None:
        views = min(wanted, int(room // len(train)))
        if views < min(wanted, 2):  # one view would be no augmentation
            views = 0
    if not views:
        return setup
    spare = time_to_spare(setup, 0.05 if setup.regime == "head" else 0.5)
    shared = _shared_in_search(setup, start, extract, recipe)
    if held is not None:
        held = _as_features(setup, held, extract, shared if held.store is train.store else None)
    augmented = [Augmentation(of_pixels)] * (views - 1)
    train = _as_features(setup, train, extract, shared, [None, *augmented], spare)
    net = replace(setup.net, remainder=remainder)
    return replace(setup, train=train, validation=held, net=net, views=views)


def standardise_head(setup: Setup[nn.Module]) -> None:
    """Give a new linear head on a frozen body the statistics of that body's features."""
    model = setup.net.model
    new = setup.fresh and not (setup.pretrained and setup.family.keeps_classes)
    if not (new and isinstance(model, BuiltIn) and setup.first_trained is model.head):
        return
    scale = model.head.get_submodule("0")
    assert isinstance(scale, Standardize)
    if setup.views:
        scale.fit((batch.inputs, None) for batch in setup.train.in_order(1024))
    else:
        some = itertools.islice(ShuffledBatches(setup.train, 32, setup.seed).batches(0, 0), 8)
        extract = _extractor(setup.net, model.head)
        scale.fit((extract(batch.inputs), None) for batch in some)
    # With few samples, a feature that they happen to agree on must not be magnified.
    scale.std.clamp_(min=0.3 * float(scale.std.mean()))


def outputs_from_kept_features(predictor: Predictor[nn.Module], samples: Samples) -> Tensor | None:
    """Run only the head, if a search keeps this backbone's features."""
    model, search, precision = predictor.model, current_search.get(), predictor.settings.precision
    if not (search and isinstance(model, BuiltIn) and model.body in search.backbones):
        return None
    if family_of(model).predicts_in_float64 or (keys := keys_of(samples, predictor.spec)) is None:
        return None

    def features(rows: list[int]) -> Tensor:
        body = cast(Predictor[BuiltIn], predictor)
        return body.run(lambda net, x: net.run(net.model.embed, x), samples[np.array(rows)])

    backbone = search.backbones[model.body][0], "float32" if precision == "auto" else precision
    kept = search.features.fetch([(backbone, key) for key in keys], features)
    with torch.no_grad():
        outputs = model.head(torch.stack(kept).to(model.scale.mean))
    return None if outputs.isnan().any() else outputs.cpu()
