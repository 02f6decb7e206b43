"""timm's networks, and their published weights."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fitvision._utils.messages import first_few, unknown

if TYPE_CHECKING:
    from timm.models import PretrainedCfg, VisionTransformer

Weights = Mapping[str, Tensor]
TimmNetwork = Any  # they share attributes, such as num_features, and no class that has them
DINOV2 = "vit_small_patch14_dinov2.lvd142m"
DINOV2_BASE = "vit_base_patch14_dinov2.lvd142m"
RESNET18 = "resnet18.a1_in1k"
DINOV2_PATCH = 14  # pixels
DINOV2_FLOPS_A_PIXEL = 245e3
DINOV2_COPIES = {  # its authors' own
    DINOV2: "facebook/dinov2-small",
    DINOV2_BASE: "facebook/dinov2-base",
}


class WeightsUnavailableError(OSError):
    """Published weights exist, but cannot be downloaded."""


def is_name(name: str) -> bool:
    """Tell whether timm has registered this name."""
    import timm

    return ":" not in name and timm.is_model(name)


def not_a_name(name: object, *ours: str) -> str:
    """Say that a model is neither one of ``ours`` nor timm's."""
    import timm

    return (
        f"{unknown('model', name, [*ours, *timm.list_models()])} Use {', '.join(map(repr, ours))}, "
        "a name from timm.list_models(), or your own module."
    )


def configuration(name: str) -> PretrainedCfg:
    """Give timm's description of a model's weights. Only registered names are accepted."""
    import timm

    if not is_name(name):
        raise ValueError(not_a_name(name, "auto", "mlp", "cnn"))
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        tags = timm.list_pretrained(name.partition(".")[0] + ".*")
        raise ValueError(unknown("model", name, tags)) from None


def hub_file(repository: str, name: str) -> Path:
    """Give a file of a repository on huggingface.co, from the cache if it is there."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, local_files_only=True))
    except FileNotFoundError:
        return Path(hf_hub_download(repository, name))


def _repository(name: str) -> str | None:
    copies = (copy for full, copy in DINOV2_COPIES.items() if name in (full, full.split(".")[0]))
    return next(copies, None) or configuration(name).hf_hub_id


def licences(*names: str) -> dict[str, str | None]:
    """Give the repository of each network's weights, with the licence that timm states."""
    return {_repository(name) or name: configuration(name).license for name in names}


def published_weights(name: str) -> dict[str, Tensor] | None:
    """Fetch the weights from the cache or huggingface.co; ``None`` if it has none for ``name``."""
    from safetensors.torch import load_file

    if not (repository := _repository(name)):
        return None
    try:
        file = hub_file(repository, "model.safetensors")
    except Exception as error:  # the hub raises its HTTP client's errors as well as its own
        raise WeightsUnavailableError(
            f"The weights of {name} could not be downloaded from huggingface.co/{repository} "
            f"({type(error).__name__})."
        ) from error
    return load_file(file)


def _renamed_for_timm(weights: Weights) -> dict[str, Tensor]:
    """Turn DINOv2 weights from the names of the transformers library into timm's."""
    renames = {
        "embeddings.patch_embeddings.projection": "patch_embed.proj",
        "embeddings.position_embeddings": "pos_embed",
        "embeddings.": "",
        "encoder.layer.": "blocks.",
        "attention.output.dense": "attn.proj",
        "attention.attention.query": "attn.qkv",
        "layer_scale": "ls",
        "lambda1": "gamma",
        "layernorm": "norm",
    }
    result = {}
    for key, tensor in weights.items():
        if ".query." in key:
            parts = ("query", "key", "value")
            tensor = torch.cat([weights[key.replace("query", part)] for part in parts])
        elif ".key." in key or ".value." in key or key.endswith("mask_token"):
            continue
        for old, new in renames.items():
            key = key.replace(old, new)
        result[key] = tensor
    return result


class _TokenAndMean(nn.Module):
    """Joins a transformer's class token to the mean of its patch tokens."""

    def __init__(self, network: VisionTransformer) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.network.forward_features(x)
        return torch.cat([tokens[:, 0], tokens[:, self.network.num_prefix_tokens :].mean(1)], 1)


def created(
    name: str, shape: tuple[int, ...], weights: Weights | None, **options: object
) -> TimmNetwork:
    """Build a timm network for (C, H, W) inputs, with all of ``weights`` if they are given."""
    import timm

    described = configuration(name)
    options["in_chans"] = shape[0]
    if described.fixed_input_size and tuple(described.input_size[1:]) != shape[1:]:
        options["img_size"] = shape[1:]
    if weights is not None:
        state = _renamed_for_timm(weights) if "embeddings.cls_token" in weights else dict(weights)
        options.update(pretrained=True, pretrained_cfg_overlay={"state_dict": state})
    network = timm.create_model(name, **options)
    if weights is not None and not dict(network.named_parameters()).keys() <= state.keys():
        # timm renames older layouts, and passes over what is missing. What differs in a second
        # build was drawn at random, not loaded.
        twin = timm.create_model(name, **options).state_dict()
        if unset := [k for k, v in network.state_dict().items() if not v.equal(twin[k])]:
            raise RuntimeError(f"They lack {first_few(unset)}.")
    return network


def feature_maps(
    name: str, shape: tuple[int, ...], weights: Weights | None, **options: object
) -> tuple[nn.Module, tuple[int, int] | None]:
    """Give the network as one that returns maps, and the only size it takes if it has one."""
    size, options["features_only"] = None, True
    if configuration(name).fixed_input_size:
        patch = DINOV2_PATCH if "patch14" in name else 1
        size = patch * round(shape[1] / patch), patch * round(shape[2] / patch)
    try:
        return created(name, (shape[0], *(size or shape[1:])), weights, **options), size
    except (AttributeError, NotImplementedError, AssertionError) as error:
        raise ValueError(f"{name} gives no feature maps ({error}). Try 'resnet18'.") from None


def as_maps(outputs: object, network: nn.Module) -> list[Tensor]:
    """Read a backbone's one, list or dict of outputs, with each map as (N, C, H, W).

    Gives none if they are not all tensors.
    """
    if isinstance(outputs, Mapping):
        outputs = list(outputs.values())
    maps = [outputs] if isinstance(outputs, Tensor) else outputs
    if not isinstance(maps, list | tuple) or not all(isinstance(m, Tensor) for m in maps):
        return []
    channels_last = getattr(network, "output_fmt", None) == "NHWC"
    return [each.permute(0, 3, 1, 2) if channels_last and each.ndim == 4 else each for each in maps]


def backbone(name: str, shape: tuple[int, ...], weights: Weights | None) -> tuple[nn.Module, int]:
    """Give the network without its classifier, for (C, H, W) inputs, and its feature count."""
    network = created(name, shape, weights, num_classes=0)
    if "dinov2" in name:
        return _TokenAndMean(network), 2 * network.num_features
    return network, getattr(network, "head_hidden_size", None) or network.num_features


def stage_starts(body: nn.Module) -> list[nn.Module]:
    """Give the first module of each stage after the stem, by timm's own grouping."""
    from timm.models import group_parameters

    network: TimmNetwork = body.network if isinstance(body, _TokenAndMean) else body
    if not hasattr(network, "group_matcher"):
        return list(network.children())[1:]
    groups = group_parameters(network, network.group_matcher(coarse=True))
    starts, earlier = [], set[str]()
    for names in (groups[key] for key in sorted(groups)):
        # The outermost module that holds this group's first parameter and none from before.
        paths = [_owners(name) for name in names]
        start = next((path for path in paths[0] if path not in earlier), None)
        if earlier and start is not None:
            starts.append(_callable(network.get_submodule(start)))
        earlier.update(path for owners in paths for path in owners)
    return starts


def _owners(parameter: str) -> list[str]:
    parts = parameter.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts))]


def _callable(module: nn.Module) -> nn.Module:
    """Step into containers, which a forward may loop over without calling."""
    while isinstance(module, nn.Sequential | nn.ModuleList):
        module = module[0]
    return module
