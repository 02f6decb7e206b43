"""Running a network on the views of images, and choosing the objects in each."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fitvision._data.images.samples import Samples
from fitvision._inference.predictor import Predictor, not_a_number
from fitvision._inference.runner import Runner
from fitvision._models.detection.coders import ObjectCoder
from fitvision._models.detection.postprocessing import PostProcessor
from fitvision._tasks.objects.gathering import View, gathered
from fitvision.nets.object_nets import ObjectNet
from fitvision.structures import Instances
from fitvision.structures.letterbox import Letterbox
from fitvision.structures.views import Views


class Pass(NamedTuple):
    """Some images of a batch, by their places in it, on their way through the network."""

    chosen: list[int]
    letterboxes: list[Letterbox]
    x: Tensor
    outputs: object
    decoded: tuple[Tensor, ...]


def outputs_of(
    net: Runner[ObjectNet], x: Tensor, maps: list[Tensor] | None, hints: object = None
) -> object:
    """Run the network, or only what follows the backbone if its ``maps`` are known."""
    if maps is None and hints is None:
        return net(x)
    with net.runtime.autocast():
        if maps is None:
            return net.compiled(net.model)(net.runtime.arrange(x), hints)
        return net.compiled(net.model.from_features)(maps, *x.shape[2:])


def passes_of(
    net: Runner[ObjectNet],
    coder: ObjectCoder,
    batch: Tensor,
    letterboxes: Sequence[Letterbox],
    maps: list[Tensor] | None = None,
) -> list[Pass]:
    """Run each group of images that needs one size, with the other padding cut off."""
    groups, passes = defaultdict(list), []
    for index, letterbox in enumerate(letterboxes):
        groups[letterbox.padded if net.model.drops_padding else batch.shape[2:]].append(index)
    for (height, width), chosen in groups.items():
        x = batch[chosen, :, :height, :width]
        outputs = outputs_of(net, x, maps and [level[chosen] for level in maps])
        passes.append(
            Pass(chosen, [letterboxes[i] for i in chosen], x, outputs, coder.decode(outputs))
        )
    return passes


def selected(
    passes: list[Pass],
    coder: ObjectCoder,
    postprocessors: Sequence[PostProcessor],
    with_masks: bool = True,
) -> Iterator[Instances]:
    """Give the objects of a batch's images, in their order, each by its own post-processor."""
    places = {image: (part, row) for part in passes for row, image in enumerate(part.chosen)}
    adapted = functools.cache(coder.postprocessor)
    for image, postprocessor in enumerate(postprocessors):
        part, row = places[image]
        decoded = part.decoded if with_masks else part.decoded[:1]
        yield adapted(postprocessor).instances(part.letterboxes[row], *(x[row] for x in decoded))


def find_objects(
    predictor: Predictor[ObjectNet],
    coder: ObjectCoder,
    samples: Samples,
    plans: Sequence[Views],
    postprocessor: PostProcessor,
    with_masks: bool,
    warn_above: float | None,
) -> Iterator[Instances]:
    """Yield each image's objects. ``max_detections`` holds for each of its views."""
    in_views = functools.partial(_in_views, predictor, coder, with_masks)
    spec, name_of = predictor.spec, predictor.name_of
    return gathered(in_views, samples, spec, plans, postprocessor, name_of, warn_above)


@torch.no_grad()
def _in_views(
    predictor: Predictor[ObjectNet],
    coder: ObjectCoder,
    with_masks: bool,
    samples: Samples,
    views: Sequence[View[PostProcessor]],
) -> Generator[Instances, None, None]:
    done = 0
    for net, batch in predictor.batches(samples):
        rows, letterboxes, postprocessors = zip(*views[done : done + len(batch)], strict=True)
        passes = passes_of(net, coder, batch, letterboxes)
        for part in passes:
            if (broken := part.decoded[0].sum((1, 2)).isnan()).any():
                raise not_a_number(rows[part.chosen[int(broken.int().argmax())]])
        yield from selected(passes, coder, postprocessors, with_masks)
        done += len(batch)
