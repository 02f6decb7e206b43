"""Detection transformers from the transformers library, as networks from tensors to tensors."""

from __future__ import annotations

import copy
import functools
import math
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple, Self

import torch
from torch import Tensor, nn

from fitvision._registry import TASKS
from fitvision._utils.devices import sent_like, trainable_sampling
from fitvision._utils.documents import Json
from fitvision._utils.seeds import PrivateGenerator
from fitvision.nets import detr_configs
from fitvision.nets.built_in import Architecture
from fitvision.nets.noisy_queries import NoisyQueries, with_noisy_queries
from fitvision.nets.object_nets import ObjectNet

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.utils import ModelOutput

Size = tuple[int, ...]
# Each decoder layer gets heads of its own, and nothing is fixed to one input size.
_CHANGES = {"tie_word_embeddings": False, "anchor_image_size": None, "num_denoising": 0}


class QueryOutputs(NamedTuple):
    """(sets, N, queries, …) predictions. The last set is the answer; the others only train.

    ``boxes`` are centres and sides in pixels. With ``background``, the logit of no object, the
    classes share a softmax; without it, each has a sigmoid.
    """

    logits: Tensor
    boxes: Tensor
    background: Tensor | None = None
    denoised: tuple[NoisyQueries, QueryOutputs] | None = None


def _at_least_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _widened(layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return _at_least_float32(output)


def _in_pixels(outputs: QueryOutputs, x: Tensor) -> QueryOutputs:
    logits, boxes = outputs.logits.to(x.dtype), outputs.boxes.to(x.dtype)
    background = None if outputs.background is None else outputs.background.to(x.dtype)
    across, down = boxes[..., 0::2] * x.shape[3], boxes[..., 1::2] * x.shape[2]
    return QueryOutputs(logits, torch.stack([across, down], 4).flatten(3), background)


class QueryNet(ObjectNet, ABC):
    """Wraps the layers of ``source``. Its architecture's options are ``config`` and ``size``.

    It has two stages: the backbone, and all that follows.
    """

    body: PreTrainedModel
    body_gives_features = False
    normalized = True  # by ImageNet's statistics, unless a preprocessor says otherwise

    def __init__(self, architecture: Architecture, source: PreTrainedModel) -> None:
        super().__init__(architecture, source.model, self._head_of(source))
        self.body.backbone.requires_grad_(True)
        for layer in self._before_anchors():
            layer.register_forward_hook(_widened)
        if TASKS[architecture.options["task"]].labels != "boxes":
            raise ValueError(
                "These weights are of a network that finds only boxes. Use a Detector."
            )
        if (channels := architecture.input_shape[0]) != 3:
            raise ValueError(
                f"A published detector takes RGB images, and these have {channels} channels. "
                "Use model='auto'."
            )
        self._check_size(architecture.input_shape[1:])

    @abstractmethod
    def _head_of(self, source: PreTrainedModel) -> nn.Module: ...

    def _before_anchors(self) -> list[nn.Module]:
        """List the layers in whose outputs' number format the body makes its first boxes."""
        return []

    @abstractmethod
    def _queries(self, outputs: ModelOutput) -> QueryOutputs:
        """Read the body's outputs. These boxes are in shares of the input's sides."""

    @abstractmethod
    def class_layers(self) -> list[nn.Module]:
        """List the layers that have a row for each class."""

    @staticmethod
    @abstractmethod
    def usual_size(config: Json) -> dict[str, int]:
        """Give a preprocessor's ``size``, for a folder that has none."""

    @staticmethod
    @abstractmethod
    def training_size(published: Size, dense: Size) -> Size:
        """Resolve ``image_size="auto"``, given the size that would suit a dense head."""

    @staticmethod
    def multiple_for(config: Json) -> int:
        return 32

    def _check_size(self, size: Size) -> None:
        """Refuse an input that the layers cannot take."""

    @property
    def multiple(self) -> int:
        return self.multiple_for(self.architecture.options["config"])

    @property
    def strides(self) -> tuple[int, ...]:
        return ()

    @property
    def takes_any_size(self) -> bool:
        return False

    @property
    def drops_padding(self) -> bool:
        return self.takes_any_size or "pad_size" in self.architecture.options

    def _padded(self, x: Tensor) -> Tensor:
        """Add zeros below and to the right, up to any ``pad_size`` that it was trained with."""
        least = self.architecture.options.get("pad_size")
        if least is None or self.takes_any_size:  # which is told to ignore its padding
            return x
        below, right = (max(0, a - b) for a, b in zip(least, x.shape[2:], strict=True))
        return nn.functional.pad(x, (0, right, 0, below))

    @property
    def n_denoising(self) -> int:
        """The pairs of noisy queries for each image, if its published recipe has any."""
        return 0

    def _with_queries(self, noisy: NoisyQueries | None) -> AbstractContextManager[object]:
        """Have the decoder take these after its own, for one block."""
        return nullcontext()

    def forward(  # type: ignore[override]
        self, x: Tensor, noisy: NoisyQueries | None = None
    ) -> QueryOutputs:
        size, x = x.shape[2:], self._padded(self.scale(x))
        if noisy is not None and size != x.shape[2:]:
            shares = [size[1] / x.shape[3], size[0] / x.shape[2]] * 2
            noisy = noisy._replace(boxes=noisy.boxes * sent_like(x, shares))
        with trainable_sampling(x.device), self._with_queries(noisy):
            outputs, kind = self.body(x), x.device.type
        # In bfloat16, a coordinate of a 640-pixel input would have steps of over 2 pixels.
        with (
            torch.autocast(kind, enabled=False)
            if torch.is_autocast_enabled(kind)
            else nullcontext()
        ):
            answer = _in_pixels(self._queries(outputs), x)
            if noisy is None:
                return answer
            return answer._replace(denoised=(noisy, _in_pixels(self._denoised(outputs), x)))

    def _denoised(self, outputs: ModelOutput) -> QueryOutputs:
        """Read the outputs of the noisy queries."""
        raise NotImplementedError

    def stage_starts(self) -> list[nn.Module]:
        return [list(self.body.children())[1]]

    def inference_layout(self) -> tuple[bool, None]:
        return True, None

    def hidden_weights(self) -> list[nn.Parameter]:
        layers = (m for m in self.body.decoder.layers.modules() if isinstance(m, nn.Linear))
        return [layer.get_parameter("weight") for layer in layers]

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the weights alone, since transformers' layers have local functions as hooks."""
        return _restored, (self.architecture, self.state_dict(), self.training)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


class Detr(QueryNet):
    """The original, whose last class is no object."""

    def _head_of(self, source: PreTrainedModel) -> nn.Module:
        both = source.class_labels_classifier
        head = nn.ModuleDict({"boxes": source.bbox_predictor})
        for name, rows in (("classes", slice(-1)), ("background", slice(-1, None))):
            head[name] = nn.Linear(both.in_features, len(both.bias[rows]))
            head[name].load_state_dict({"weight": both.weight[rows], "bias": both.bias[rows]})
        return head

    def _queries(self, outputs: ModelOutput) -> QueryOutputs:
        every = outputs.intermediate_hidden_states if self.training else None
        states = _at_least_float32(outputs.last_hidden_state[None] if every is None else every)
        head = self.head
        return QueryOutputs(
            head.classes(states), head.boxes(states).sigmoid(), head.background(states)
        )

    def class_layers(self) -> list[nn.Module]:
        return [self.head.classes]

    @staticmethod
    def usual_size(config: Json) -> dict[str, int]:
        return {"shortest_edge": 800, "longest_edge": 1333}

    @staticmethod
    def training_size(published: Size, dense: Size) -> Size:
        """Its one map has a stride of 32, so it needs more pixels than a pyramid does."""
        return tuple(32 * round(1.5 * side / 32) for side in dense)

    @property
    def takes_any_size(self) -> bool:
        return True


class RtDetr(QueryNet):
    """RT-DETR, its second version and D-FINE, whose decoders hold their own heads."""

    normalized = False

    def _head_of(self, source: PreTrainedModel) -> nn.Module:
        source.model._modules.pop("denoising_class_embed", None)
        return nn.Identity()

    def _before_anchors(self) -> list[nn.Module]:
        return list(self.body.decoder_input_proj)

    def _queries(self, outputs: ModelOutput) -> QueryOutputs:
        logits = outputs.intermediate_logits.transpose(0, 1)
        boxes = outputs.intermediate_reference_points.transpose(0, 1)
        if not self.training:
            return QueryOutputs(logits[-1:], boxes[-1:])
        count = self.body.config.num_queries
        return QueryOutputs(
            torch.cat([outputs.enc_topk_logits[None], logits[:, :, :count]]),
            torch.cat([outputs.enc_topk_bboxes[None], boxes[:, :, :count]]),
        )

    @property
    def n_denoising(self) -> int:
        return int(self.architecture.options["config"].get("num_denoising", 100))

    def _with_queries(self, noisy: NoisyQueries | None) -> AbstractContextManager[object]:
        if noisy is None:
            return nullcontext()
        # A class's row stands for it, so that training adds no weights to the network.
        rows = self.body.enc_score_head.weight.detach()[noisy.labels]
        content = nn.functional.layer_norm(rows, rows.shape[2:]) * noisy.real[..., None]
        hook = functools.partial(with_noisy_queries, content, noisy)
        return self.body.decoder.register_forward_pre_hook(hook, with_kwargs=True)

    def _denoised(self, outputs: ModelOutput) -> QueryOutputs:
        each = outputs.intermediate_logits, outputs.intermediate_reference_points
        logits, boxes = (v.transpose(0, 1)[:, :, self.body.config.num_queries :] for v in each)
        return QueryOutputs(logits, boxes)

    def class_layers(self) -> list[nn.Module]:
        return [self.body.enc_score_head, *self.body.decoder.class_embed]

    @staticmethod
    def usual_size(config: Json) -> dict[str, int]:
        return {"height": 640, "width": 640}

    @staticmethod
    def training_size(published: Size, dense: Size) -> Size:
        zoom = math.sqrt(math.prod(published) / math.prod(dense))
        return tuple(32 * max(round(zoom * side / 32), 1) for side in dense)

    def _check_size(self, size: Size) -> None:
        config = self.body.config
        cells = sum(math.prod(size) // stride**2 for stride in config.feat_strides)
        _check_cells(cells, config.num_queries, size)


class RfDetr(QueryNet):
    """It trains several groups of queries side by side, and predicts with the first."""

    def _head_of(self, source: PreTrainedModel) -> nn.Module:
        return nn.ModuleDict({"classes": source.class_embed, "boxes": source.bbox_embed})

    def _before_anchors(self) -> list[nn.Module]:
        return [self.body.backbone.projector]

    def _queries(self, outputs: ModelOutput) -> QueryOutputs:
        states, anchors = (
            outputs.last_hidden_state[None],
            outputs.intermediate_reference_points[-1:],
        )
        if self.training:
            states, anchors = (
                outputs.intermediate_hidden_states,
                outputs.intermediate_reference_points,
            )
        states = _at_least_float32(states)
        logits, (shifts, zooms) = self.head.classes(states), self.head.boxes(states).chunk(2, 3)
        middles, sides = anchors.chunk(2, 3)
        boxes = torch.cat([middles + shifts * sides, sides * zooms.exp()], 3)
        if not self.training:
            return QueryOutputs(logits, boxes)
        count = self.body.num_queries
        groups = zip(
            self.body.enc_out_class_embed, outputs.enc_outputs_class.split(count, 1), strict=True
        )
        proposed = torch.cat([layer(features) for layer, features in groups], 1)
        logits = torch.cat([proposed[None], logits])
        boxes = torch.cat([outputs.enc_outputs_coord_logits[None], boxes])
        return QueryOutputs(torch.cat(logits.split(count, 2)), torch.cat(boxes.split(count, 2)))

    def class_layers(self) -> list[nn.Module]:
        return [*self.body.enc_out_class_embed, self.head.classes]

    def stage_starts(self) -> list[nn.Module]:
        return [self.body.backbone.projector]

    @staticmethod
    def usual_size(config: Json) -> dict[str, int]:
        side = detr_configs.configuration(config, 1).backbone_config.image_size
        return {"height": side, "width": side}

    @staticmethod
    def training_size(published: Size, dense: Size) -> Size:
        return min(published), min(published)

    @staticmethod
    def multiple_for(config: Json) -> int:
        backbone = detr_configs.configuration(config, 1).backbone_config
        return backbone.patch_size * backbone.num_windows

    def _check_size(self, size: Size) -> None:
        if size[0] != size[1]:  # transformers would mix up the windows
            raise ValueError(
                f"RF-DETR needs a square input, not {size}. Give image_size and tile_size as one "
                "number each."
            )
        patch = self.body.config.backbone_config.patch_size
        _check_cells((size[0] // patch) ** 2, self.body.num_queries, size)


def _check_cells(cells: int, queries: int, size: Size) -> None:
    if cells < queries:
        raise ValueError(
            f"An input of {size[1]} × {size[0]} pixels has {cells} cells, and this detector "
            f"chooses {queries} queries among them. Raise image_size."
        )


NETS: dict[str, type[QueryNet]] = {
    "detr": Detr,
    **dict.fromkeys(("d_fine", "rt_detr", "rt_detr_v2"), RtDetr),
    "rf_detr": RfDetr,
}


def build(architecture: Architecture) -> QueryNet:
    """Build it offline, with random weights."""
    name, content = architecture.name, architecture.options["config"]
    config = detr_configs.configuration(content, architecture.n_outputs, **_CHANGES)
    return NETS[name](architecture, detr_configs.detector_class(name)(config))


def _restored(architecture: Architecture, weights: dict[str, Tensor], training: bool) -> QueryNet:
    with PrivateGenerator():
        net = build(architecture)
    net.to(weights["scale.mean"].dtype).load_state_dict(weights)
    return net.train(training)
