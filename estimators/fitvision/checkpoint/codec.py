"""Values as strict JSON, with their types kept. Code is replaced by a note that it was there."""

from __future__ import annotations

import datetime
import math
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

_MAX_ARRAY_BYTES = 1 << 30


@dataclass(frozen=True)
class Missing:
    """Stands for code that a file could not hold, until the user hands it back."""

    description: str

    def __repr__(self) -> str:
        return f"<{self.description}: not in the saved file>"


class NotData(TypeError):
    """The value is code, or an object that only code could rebuild."""


def encode(value: Any) -> Any:
    """Turn ``value`` into JSON's types. Others become an object with one ``$``-prefixed key."""
    if isinstance(value, np.ndarray):
        return {"$array": _encode_array(value)}
    if isinstance(value, np.generic):
        return {"$scalar": _encode_array(np.asarray(value))}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, tuple):
        return {"$tuple": [encode(item) for item in value]}
    if isinstance(value, dict):
        if all(type(key) is str and not key.startswith("$") for key in value):
            return {key: encode(item) for key, item in value.items()}
        return {"$dict": [[encode(key), encode(item)] for key, item in value.items()]}
    if isinstance(value, str):  # a subclass, such as a string enumeration
        return str.__str__(value)
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    if isinstance(value, PurePath):
        return {"$path": value.as_posix()}
    if isinstance(value, torch.device):
        return {"$device": str(value)}
    if isinstance(value, datetime.date):
        kind = "$datetime" if isinstance(value, datetime.datetime) else "$date"
        return {kind: value.isoformat()}
    if isinstance(value, np.random.RandomState):
        return {"$random": encode(value.get_state())}
    if isinstance(value, Missing):
        return {"$code": value.description}
    raise NotData(f"A {type(value).__name__} cannot be saved as data.")


def encode_or_note(value: Any) -> Any:
    """Encode ``value``, or note that it is code."""
    try:
        return encode(value)
    except NotData:
        return encode(Missing(getattr(value, "__name__", type(value).__name__)))


def decode(value: Any) -> Any:
    """Undo :func:`encode`."""
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if len(value) == 1:
        ((tag, content),) = value.items()
        if tag.startswith("$"):
            return _DECODERS[tag](content)
    return {key: decode(item) for key, item in value.items()}


def _encode_array(array: np.ndarray) -> dict[str, Any]:
    if array.dtype.kind not in "biufUSOMm":
        raise NotData(f"An array of {array.dtype} cannot be saved as data.")
    values = array.astype(np.int64) if array.dtype.kind in "Mm" else array
    flat = [encode(item) for item in values.ravel().tolist()]
    return {"dtype": array.dtype.str, "shape": list(array.shape), "values": flat}


def _decode_array(content: dict[str, Any]) -> np.ndarray:
    dtype, values = np.dtype(content["dtype"]), decode(content["values"])
    if dtype.kind not in "biufUSOMm" or dtype.itemsize * len(values) > _MAX_ARRAY_BYTES:
        raise ValueError(f"an array of {len(values)} × {dtype} is not allowed")
    return np.array(values, dtype=dtype).reshape(content["shape"])


def _decode_random_state(content: Any) -> np.random.RandomState:
    random_state = np.random.RandomState(0)
    random_state.set_state(decode(content))
    return random_state


_DECODERS: dict[str, Any] = {
    "$array": _decode_array,
    "$scalar": lambda content: _decode_array(content)[()],
    "$float": float,
    "$tuple": lambda content: tuple(decode(content)),
    "$dict": lambda content: dict(decode(content)),
    "$bytes": bytes.fromhex,
    "$path": Path,
    "$device": torch.device,
    "$date": datetime.date.fromisoformat,
    "$datetime": datetime.datetime.fromisoformat,
    "$random": _decode_random_state,
    "$code": lambda content: Missing(str(content)),
}
