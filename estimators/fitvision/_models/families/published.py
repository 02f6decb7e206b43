"""Published detection transformers: their files, sizes and recipes."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from fitvision._data.batching.batches import Examples
from fitvision._models.detection.assignment import overlaps
from fitvision._models.detection.new_classes import rows_showing
from fitvision._models.detection.query_coder import QueryCoder, scores_of, true_boxes
from fitvision._models.families.base import Family, Options, Shape, Weights
from fitvision._parameters.settings import Model, Settings
from fitvision._registry import TASKS
from fitvision._utils.private_paths import without_source
from fitvision.nets import Architecture, BuiltIn, detr_files, detrs, hub_names
from fitvision.nets.detrs import QueryNet
from fitvision.nets.stages import parameters_before
from fitvision.nets.weight_files import WeightFile

_LEAST_IOU = 0.5  # in the search for known classes that look like new ones


class PublishedDetector(Family):
    """A detection transformer in the format of transformers, by its repository or its folder."""

    names, coder = tuple(detrs.NETS), QueryCoder
    has_backbone, publishes, grad_clip = False, True, 0.1
    augmentation: ClassVar = {"scale": 0.25, "translate": 0.1, "brightness": 0.2, "flip": 0.5}

    def claims(self, model: Model) -> bool:
        return detr_files.is_source(model) or hub_names.is_cached(model)

    def describe(self, model: Model, task: str) -> tuple[Model, Options]:
        if TASKS[task].labels != "boxes":
            raise ValueError(f"model={str(model)!r} finds only boxes. Use it in a Detector.")
        assert isinstance(model, str | os.PathLike)
        published = detr_files.Published.read(model)
        framing: Options = {"fills": published.fills}
        if published.pad_size:
            framing["padding"] = published.neutral_grey
        return published.name, {**published.architecture.options, "framing": framing}

    def framing(self, options: Options) -> Options:
        return dict(options.get("framing", {}))

    def object_multiple(self, options: Options) -> int:
        return self._kind(options).multiple_for(options["config"])

    def object_size(self, options: Options, usual: Shape) -> Shape:
        if self.framing(options).get("fills"):
            return tuple(options["size"])
        return self._kind(options).training_size(options["size"], usual)

    def _kind(self, options: Options) -> type[detrs.QueryNet]:
        return detrs.NETS[options["config"]["model_type"]]

    def published_weights(self, name: str, options: Options) -> WeightFile:
        return detr_files.Published.read(options["source"]).weights()

    def build(
        self,
        architecture: Architecture,
        weights: Weights | None = None,
        backbone: nn.Module | None = None,
    ) -> BuiltIn:
        return detrs.build(architecture)

    def sources(self, architecture: Architecture) -> dict[str, str | None]:
        return {self.title(architecture): None}

    def title(self, architecture: Architecture) -> str:
        return without_source(architecture.to_dict())["options"].get("source", architecture.name)

    def class_layers(self, net: nn.Module) -> list[nn.Module]:
        assert isinstance(net, QueryNet)
        return net.class_layers()

    @torch.no_grad()
    def start_classes(
        self, net: nn.Module, start: WeightFile, classes: Sequence[object], train: Examples
    ) -> None:
        """Give each new class a blend of the rows of the known classes that fire on its objects."""
        new = start.lacks(classes)
        in_layers = set(nn.ModuleList(self.class_layers(net)).parameters())
        ours = {name: p for name, p in net.named_parameters() if p in in_layers}
        theirs = {
            name: start.weights[name].to(p) for name, p in ours.items() if name in start.weights
        }
        if not new or any(
            n not in theirs or theirs[n].shape[1:] != ours[n].shape[1:] for n in ours
        ):
            return
        votes = _votes(net, theirs, train, rows_showing(train, new), len(classes))
        seen = [label for label in new if votes[label].any()]
        shares = (votes[seen] / votes[seen].amax(1, keepdim=True)) ** 2
        for name, parameter in ours.items():
            parameter[seen] = (shares / shares.sum(1, keepdim=True)) @ theirs[name]

    def defaults(self, settings: Settings, n_samples: int) -> Options:
        chosen = settings.optimizer
        name = chosen["name"] if isinstance(chosen, dict) else chosen
        rates = {"lr": 1e-4, "weight_decay": 1e-4} if name != "sgd" and not callable(name) else {}
        return {
            "optimizer": "adamw",
            "epochs": round(min(max(8 * math.sqrt(200 / n_samples), 5), 30)),
            "freeze": n_samples < 1000,
            **rates,
        }

    def rate_scales(self, net: nn.Module, stages: list[nn.Module]) -> dict[nn.Parameter, float]:
        return dict.fromkeys(parameters_before(net, stages[0]), 0.1)


def _votes(
    net: nn.Module, known: dict[str, Tensor], train: Examples, rows: np.ndarray, n_classes: int
) -> Tensor:
    """Give (classes, known classes): how the ``known`` class layers score the objects in rows."""
    some = next(iter(known.values()))
    votes = some.new_zeros(n_classes, len(some))
    for batch in train.read(list(rows[:, None])):
        outputs = torch.func.functional_call(net.eval(), known, batch.inputs)
        iou, _ = overlaps(outputs.boxes[-1], true_boxes(batch.targets, some)[:, None])
        scores = scores_of(outputs)[-1, 0]
        for label, near in zip(batch.targets.labels.tolist(), iou > _LEAST_IOU, strict=True):
            votes[label] += (scores * near[:, None]).amax(0)
    return votes
