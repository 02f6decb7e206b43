"""Settings and advice for CUDA devices."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

# The settings are process-wide, so the last of several overlapping fits puts them back.
_lock, _undo, _fits = threading.Lock(), ExitStack(), 0


@contextmanager
def tuned(device: torch.device, precision: str) -> Iterator[None]:
    """Let cuDNN time its kernels, and under "auto" precision allow TF32, for one block."""
    settings = [(torch.backends.cuda.matmul, "allow_tf32"), (torch.backends.cudnn, "allow_tf32")]
    settings = settings if precision == "auto" else []
    if not (torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()):
        settings.append((torch.backends.cudnn, "benchmark"))
    global _fits
    with _lock:
        _fits += 1
        for owner, name in settings if device.type == "cuda" else ():
            with suppress(RuntimeError):  # the user has chosen through torch's newer settings
                _undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, True)
    try:
        yield
    finally:
        with _lock:
            _fits -= 1
            if not _fits:
                _undo.close()


def compiled(forward: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """Compile a forward pass; on a GPU, into CUDA graphs."""
    return torch.compile(forward, mode="reduce-overhead" if device.type == "cuda" else None)


def out_of_memory(error: Exception, batch_size: int | None, size: Any) -> torch.OutOfMemoryError:
    """Say what to change when the device is full."""
    mends = [] if batch_size else ["a smaller batch_size"]
    if batch_size and batch_size > 1:
        mends.append(f"batch_size={batch_size // 2} with twice the accumulate")
    mends += [f"an image_size below {size}"] if size else []
    listed = ", ".join([*mends, "freezing more stages, or a smaller model"])
    return torch.OutOfMemoryError(f"The device ran out of memory. Try {listed}. {error}")
