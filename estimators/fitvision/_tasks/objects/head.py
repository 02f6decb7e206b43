"""The head that finds objects: its input size, and what it takes over from earlier weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from fitvision._data.batching.batches import Examples
from fitvision._models.blueprints import Blueprint, Head, Request
from fitvision._models.families import Options, Shape, Weights
from fitvision._models.families.base import rounded_up
from fitvision._models.families.fast import Fast
from fitvision._models.families.hybrid import Hybrid
from fitvision._models.families.prompted import OpenVocabulary
from fitvision._models.families.published import PublishedDetector
from fitvision._models.families.yolo import Yolo
from fitvision._models.families.yunet import YuNet
from fitvision._parameters.settings import Model
from fitvision._registry import OBJECT_TASKS
from fitvision._tasks.objects.scale import SIDES, SMALL_OBJECT
from fitvision._utils.documents import Json
from fitvision._utils.messages import unknown
from fitvision.checkpoint.matching import copy_matching
from fitvision.nets import Architecture, backbones, descriptions, hub_names, hybrid, yunet
from fitvision.nets.built_in import OWN_BACKBONE, renamed_for
from fitvision.nets.object_nets import ObjectNet
from fitvision.nets.weight_files import WeightFile
from fitvision.structures.boxes import box_areas
from fitvision.structures.letterbox import nearest_power


@dataclass
class ObjectHead(Head):
    """Boxes, and for the tasks "segment" and "pose" also masks or keypoints."""

    task: str
    n_keypoints: int = 0
    tile_input: Shape | None = None  # the input's size, if it takes tiles

    families = (Yolo, YuNet, Hybrid, Fast, OpenVocabulary, PublishedDetector)
    choices = ("auto", *Fast.names, hybrid.NAME, *descriptions.NAMES, *yunet.NAMES)

    def default(self, request: Request) -> tuple[str, str, Options]:
        return hybrid.NAME, backbones.RESNET18, {}

    def unknown(self, model: Model) -> str:
        if hub_names.is_spelt_as_name(model):
            return f"model={model!r} is no folder with a config.json. {hub_names.HINT}"
        import timm

        return (
            f"{unknown('model', model, [*self.choices, *timm.list_models()])} Use 'auto', "
            "'fast', 'yolov8n' and its kin, a model YAML, 'yunet-n', or a name from "
            "timm.list_models(). Weights go in pretrained."
        )

    def as_weights(self, model: Model) -> WeightFile | None:
        if isinstance(model, ObjectNet) and model.architecture.name != OWN_BACKBONE:
            return WeightFile(model.state_dict(), model.architecture)
        return None

    def inherit(self, earlier: Architecture, source: object) -> Options:
        options = dict(earlier.options)
        if options.get("task") not in OBJECT_TASKS:
            raise ValueError(f"{source} holds no detector. Set model to the network to train.")
        if "description" in options and options["task"] != self.task:
            *rows, last = options["description"]["head"]
            described = {"kpt_shape": [1, 3], **options["description"]}
            head = [*rows, [last[0], 1, self.task.title(), ["nc"]]]
            options["description"] = descriptions.checked({**described, "head": head}, source)
        return options

    def complete(self, draft: Blueprint, request: Request) -> Blueprint:
        options, seen, size = {**draft.options, "task": self.task}, request.seen, request.given_size
        size = self.tile_input or size
        options.pop("kpt_shape", None)
        if count := self.n_keypoints:
            described = options.get("description", {}).get("kpt_shape")
            options["kpt_shape"] = described if described == [count, 2] else [count, 3]
        channels = 3 if seen.shape[0] in (1, 2) or seen.opaque else seen.shape[0]
        if (earlier := draft.earlier) and earlier.options.get("task") in OBJECT_TASKS:
            options["sized_for"] = earlier.options.get("sized_for", earlier.n_outputs)
            channels, size = earlier.input_shape[0], size or earlier.input_shape[1:]
        multiple = draft.family.object_multiple(options)
        if size is None:
            usual = _automatic_size(request.y, multiple)
            size = draft.family.object_size(options, usual)
        shape = channels, *rounded_up(size, multiple)
        framing = {} if self.tile_input else draft.family.framing(options)
        return replace(draft, shape=shape, options=options, padded_to=multiple, framing=framing)

    def transfer(
        self, net: nn.Module, weights: Weights, blueprint: Blueprint, classes: Sequence[object]
    ) -> None:
        ours, given = net.state_dict(), renamed_for(net, weights)
        layers = blueprint.family.class_layers(net)
        owners = [name for name, module in net.named_modules() if module in layers]
        by_class = [f"{name}.{kind}" for name in owners for kind in ("weight", "bias")]
        differs = _parts_that_differ(ours, given, by_class)
        anew = tuple(f"head.{part}." for part in differs)
        leave = {name for name in (*ours, *given) if name in by_class or name.startswith(anew)}
        copy_matching(given, net, blueprint.source, leave)
        blueprint.keep_known(net, [] if "classes" in differs else by_class, classes)

    def start_classes(
        self, net: nn.Module, blueprint: Blueprint, classes: Sequence[object], train: Examples
    ) -> None:
        if blueprint.start is not None and objects_known_to(blueprint):
            assert isinstance(net, ObjectNet)
            blueprint.family.start_classes(net, blueprint.start, classes, train)


def objects_known_to(blueprint: Blueprint) -> list[Json]:
    """Give the classes of the starting weights, unless those are of whole images or of pixels."""
    start, earlier = blueprint.start, blueprint.earlier
    is_other = earlier is not None and earlier.options.get("task") not in OBJECT_TASKS
    return [] if start is None or is_other else start.classes or []


def _parts_that_differ(ours: Weights, given: Weights, by_class: list[str]) -> set[str]:
    """Name the parts of the head that are for another task or other keypoints, and start anew."""
    alike = {name for name in ours.keys() & given.keys() if ours[name].shape == given[name].shape}
    others = {*ours, *given} - alike - set(by_class)
    parts = {name.split(".")[1] for name in others if name.startswith("head.")}
    return parts | {"extras"} if "prototypes" in parts else parts


def _typical_image(y: np.ndarray) -> tuple[float, float]:
    """Give the side of a square with its area, and its width over its height.

    If most images have other proportions than the median, those are rounded to a power of 4/3.
    """
    sizes = np.array([objects.image_size for objects in y], float)
    ratios = np.sort(sizes[:, 1] / sizes[:, 0])
    ratio = ratios[len(ratios) // 2]
    if np.isclose(ratios, ratio, 0.01).mean() < 0.5:
        ratio = nearest_power(ratio, 4 / 3)
    return math.sqrt(np.median(sizes.prod(1))), float(ratio)


def _automatic_size(y: np.ndarray, multiple: int) -> Shape:
    """Shrink the typical image as far as its small objects allow, within bounds."""
    side, ratio = _typical_image(y)
    shares = [np.sqrt(box_areas(truth.boxes) / math.prod(truth.image_size)) for truth in y]
    small = np.quantile(np.concatenate(shares), 0.05)
    needed = SMALL_OBJECT / max(small, 1e-9)
    wanted = min(min(SIDES, key=lambda option: abs(math.log(option / needed))), max(side, 64))
    size = wanted / math.sqrt(ratio), wanted * math.sqrt(ratio)
    # The longer side is rounded, and the shorter one gets room to follow.
    zoom = multiple * max(round(max(size) / multiple), 1) / max(size)
    return tuple(round(length * zoom) for length in size)
