"""What makes two runs the same run, so that only its own checkpoint resumes one."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
import types
from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import nn

from fitvision.checkpoint import CheckpointError

# These change how long, where or how visibly a run trains, but not what it computes.
_FREE = {
    *("epochs", "max_time", "device", "workers", "verbose", "callbacks", "tta"),
    *("checkpoint_dir", "checkpoint_every", "resume", "warm_start"),
}
_MAX_DEPTH = 8
_SIMPLE = (bool, int, float, str, bytes, type(None), Enum, torch.dtype)


def digest(value: Any) -> str | None:
    """Hash the values of an array."""
    if value is None:
        return None
    array = np.asarray(value)
    data = repr(array.tolist()).encode() if array.dtype.kind in "OU" else array.tobytes()
    return hashlib.sha256(repr(array.shape).encode() + data).hexdigest()


def _outline(value: Any, depth: int = 0) -> Any:
    """Reduce a parameter to what would be the same if the same script ran again."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, _SIMPLE):
        return repr(value)
    if isinstance(value, np.ndarray | torch.Tensor):
        return digest(value.detach().cpu().double() if isinstance(value, torch.Tensor) else value)
    name = getattr(value, "__qualname__", type(value).__qualname__)
    if depth > _MAX_DEPTH or isinstance(value, type | np.random.RandomState):
        return name
    inner = functools.partial(_outline, depth=depth + 1)
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, Mapping):
        return sorted(([inner(key), inner(item)] for key, item in value.items()), key=str)
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, types.FunctionType):
        code = value.__code__
        used = [value.__globals__.get(global_name) for global_name in code.co_names]
        used += [cell.cell_contents for cell in value.__closure__ or ()]
        settings = [
            item for item in (*code.co_consts, *used) if isinstance(item, int | float | str)
        ]
        return inner([name, code.co_names, settings, value.__defaults__, value.__kwdefaults__])
    if isinstance(value, nn.Module):
        # Not its weights: a script that sets no seed starts from other ones each time.
        layers = [[path, _settings(module, inner)] for path, module in value.named_modules()]
        return [layers, re.sub(r"0x[0-9a-fA-F]+", "", repr(value))]
    return _settings(value, inner)


def _settings(value: Any, inner: Any) -> list[Any]:
    attributes = getattr(value, "__dict__", {})
    public = {k: v for k, v in attributes.items() if not k.startswith("_") and k != "training"}
    return [type(value).__qualname__, inner(public)]


def of_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Describe each parameter that decides the result: plain values as text, code by a hash."""
    described = {}
    for name, value in parameters.items():
        if name not in _FREE:
            outline = [_outline(value)]
            if name == "criterion" and isinstance(value, nn.Module):
                outline.append(_outline(value.state_dict()))
            text = json.dumps(outline)
            code = f"{getattr(value, '__name__', type(value).__name__)} #"
            plain = isinstance(outline[0], str) and not callable(value)
            described[name] = outline[0] if plain else code + str(digest(text))[:12]
    return described


def check_same(saved: Mapping[str, Any], current: Mapping[str, Any], where: object) -> None:
    """Refuse a checkpoint from another run, naming each difference."""
    differences = []
    for name, value in current.items():
        if name in saved and saved[name] != value:
            hashed = any(re.fullmatch("[0-9a-f]{64}", str(v)) for v in (value, saved[name]))
            change = "differs" if hashed else f"was {saved[name]} and is now {value}"
            differences.append(f"{name} {change}")
    if differences:
        raise CheckpointError(
            f"The checkpoint in {where} is from another run: {'; '.join(differences)}. Give each "
            "run its own checkpoint_dir, or set resume=False to start again."
        )
