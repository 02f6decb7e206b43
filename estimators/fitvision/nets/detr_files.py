"""Reading a detector in the format of transformers, from a folder or from huggingface.co."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from fitvision._utils.documents import Json, read_json
from fitvision._utils.files import expanded
from fitvision._utils.seeds import PrivateGenerator
from fitvision.nets import detr_configs, hub_files, hub_names
from fitvision.nets.built_in import Architecture
from fitvision.nets.detrs import NETS, Size
from fitvision.nets.hub_files import CONFIG, IMAGENET
from fitvision.nets.weight_files import WeightFile

TASK = "detect"


def is_source(model: object) -> bool:
    """Tell whether this is a folder with a config.json, or beyond doubt a repository's name."""
    if not isinstance(model, str | os.PathLike):
        return False
    return os.path.isfile(expanded(model) / CONFIG) or hub_names.is_certain(model)


def may_be_source(model: object) -> bool:
    """Tell the same where a name is expected, so that any owner's is taken for one."""
    return is_source(model) or hub_names.is_likely(model)


def _classes(content: Mapping[str, Json]) -> list[str]:
    """List the names. One that repeats, as the "N/A" of COCO's gaps does, gets its number."""
    names = content.get("id2label") or {
        str(index): f"LABEL_{index}" for index in range(content.get("num_labels", 2))
    }
    if names.keys() != set(map(str, range(len(names)))):
        raise ValueError(f"id2label must number its {len(names)} classes from 0, with no gaps.")
    classes = dict[str, None]()
    for index in range(len(names)):
        name = f"LABEL_{index}" if (given := names[str(index)]) in (None, "") else str(given)
        while name in classes:
            name = f"{name} ({index})"
        classes[name] = None
    return list(classes)


def _framing(given: Mapping[str, Json]) -> tuple[Size, bool, int | None]:
    """Give the input's size, whether images are stretched to it, and any shorter side."""
    size, shorter = given["size"], None
    if not isinstance(size, Mapping):
        size = {"shortest_edge": size, "longest_edge": given.get("max_size")}
    if fills := bool(size.get("height")):
        sides = size["height"], size.get("width")
    elif shorter := size.get("shortest_edge"):
        sides = (size.get("longest_edge") or 1333,) * 2
    else:
        sides = size.get("max_height"), size.get("max_width")
    if not all(type(side) is int and side > 0 for side in (*sides, shorter or 1)):
        raise ValueError(f"Its size must be in whole pixels. Got {given['size']!r}.")
    return sides, fills, shorter


def _pad_size(given: Mapping[str, Json]) -> Size | None:
    """Give the size up to which zeros are added below an image and to its right, if any."""
    if not (given.get("do_pad") and (size := given.get("pad_size"))):
        return None
    sides: Json = (
        (size.get("height"), size.get("width")) if isinstance(size, Mapping) else (size, size)
    )
    if not all(type(side) is int and side > 0 for side in sides):
        raise ValueError(f"Its pad_size must be in whole pixels. Got {size!r}.")
    return sides


@dataclass(frozen=True)
class Published:
    """What a detector's files say. The fields from ``size`` on frame its images."""

    source: str
    config: dict[str, Json]
    classes: list[str]
    scaling: dict[str, Tensor]
    size: Size
    fills: bool
    shorter_side: int | None
    pad_size: Size | None

    @classmethod
    def read(cls, source: str | os.PathLike[str]) -> Published:
        """Read all but the weights."""
        detr_configs.library()  # before any download
        content = read_json(file := hub_files.located(source := os.fspath(source), CONFIG))
        with hub_files.naming(file):
            config, classes = detr_configs.checked(content), _classes(content)
            detr_configs.configuration(config, len(classes))
            kind = NETS[config["model_type"]]
            usual = {"size": kind.usual_size(config), "do_normalize": kind.normalized, **IMAGENET}
        with hub_files.preprocessing(source, usual) as given:
            scaling = hub_files.scale_weights(given)
            return cls(source, config, classes, scaling, *_framing(given), _pad_size(given))

    @property
    def name(self) -> str:
        return self.config["model_type"]

    @property
    def neutral_grey(self) -> int:
        """The grey that is nearest to 0 once it is normalised, as a ``pad_size`` is filled."""
        return round(255 * float(self.scaling["scale.mean"].mean()))

    @property
    def multiple(self) -> int:
        return NETS[self.name].multiple_for(self.config)

    @property
    def architecture(self) -> Architecture:
        multiple = self.multiple
        sides = (self.shorter_side or side for side in self.size)
        size = [multiple * math.ceil(side / multiple) for side in sides]
        options = {"task": TASK, "source": self.source, "config": self.config, "size": size}
        return Architecture(self.name, (3, *size), len(self.classes), options)

    def weights(self) -> WeightFile:
        config = detr_configs.configuration(self.config, len(self.classes))
        theirs = hub_files.pretrained(self.source, detr_configs.detector_class(self.name), config)
        with hub_files.naming(hub_files.located(self.source, CONFIG)), PrivateGenerator():
            net = NETS[self.name](self.architecture, theirs)
        return WeightFile({**net.state_dict(), **self.scaling}, classes=list(self.classes))
