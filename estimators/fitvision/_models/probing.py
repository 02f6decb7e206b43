"""Trying a network on a batch before training: what it can take, and how fast it is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from time import monotonic

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fitvision._engine.batch_norm import lone_sample_allowed
from fitvision._engine.runtime import Runtime, resolve_precision
from fitvision._models.families import family_of
from fitvision._models.outputs import as_matrix
from fitvision._utils.modules import copied


def has_convolutions(model: nn.Module) -> bool:
    return any(isinstance(module, nn.Conv2d) for module in model.modules())


def fastest_runtime(model: nn.Module, x: Tensor, precision: str) -> Runtime:
    """Give the quickest runtime in which ``model`` works. One that calls ``.view`` may not."""
    convolutional = has_convolutions(model)
    heavy = convolutional or sum(p.numel() for p in model.parameters()) > 1e6
    fast = Runtime(x.device, resolve_precision(precision, x.device, heavy=heavy), convolutional)
    plain = Runtime(x.device, resolve_precision(precision, x.device, heavy=False))
    if family_of(model).built_in or fast == plain:
        return fast
    others = (replace(fast, channels_last=False), replace(plain, channels_last=convolutional))
    for runtime in dict.fromkeys((fast, *others)):
        if runtime == plain:
            continue
        try:
            trial = runtime.place(copied(model)).train()
            with lone_sample_allowed(trial):
                outputs = as_matrix(runtime.forward(trial, x))
            if outputs.requires_grad:
                outputs.sum().backward()
        except (RuntimeError, TypeError):
            continue
        return runtime
    return plain


class _Squashed(TorchFunctionMode):
    """Collects the tensors whose values come straight from a softmax or a sigmoid."""

    _KEEP_VALUES = (
        *("view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "float", "to"),
        *("clone", "dropout", "clamp", "__getitem__"),
    )

    def __init__(self) -> None:
        super().__init__()
        self.tensors: set[Tensor] = set()

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if isinstance(result, Tensor):
            kept = name in self._KEEP_VALUES and args and args[0] in self.tensors
            squashes = kept or name in ("softmax", "sigmoid", "sigmoid_")
            if squashes:
                self.tensors.add(result)
            else:
                self.tensors.discard(result)
        return result


@torch.no_grad()
def first_outputs(model: nn.Module, x: Tensor) -> tuple[Tensor, bool]:
    """Run the model once, which also sizes its lazy layers.

    Gives its outputs, and whether they are probabilities.
    """
    try:
        with _Squashed() as squashed:
            outputs = as_matrix(model.eval()(Runtime(x.device).arrange(x)))
    except (RuntimeError, AssertionError, ValueError, IndexError) as error:
        raise ValueError(
            f"The model fails on a batch of shape {tuple(x.shape)}: {error}\nA module gets rows "
            "as (N, features) and images as (N, channels, height, width). Set image_size or "
            "layout if that shape is not the one it expects."
        ) from error
    if len(outputs) != len(x) > 1:
        raise ValueError(
            f"The model gives shape {tuple(outputs.shape)} for a batch of {tuple(x.shape)}. It "
            "must give one row a sample; set image_size if it expects another size."
        )
    return outputs, outputs in squashed.tensors


@torch.no_grad()
def seconds_a_sample(model: nn.Module, runtime: Runtime, x: Tensor, batch_size: int) -> float:
    """Time a forward pass, on a batch that grows until its fixed costs hardly count."""

    def timed(n: int) -> float:
        inputs, started = x[:1].expand(n, *x.shape[1:]).contiguous(), monotonic()
        runtime.forward(model, inputs)
        inputs.flatten()[:1].cpu()  # waits for the device
        return monotonic() - started

    n = min(2, batch_size)
    # Twice each, as the first call with a shape also prepares its kernels.
    while (seconds := min(timed(n), timed(n))) < 0.05 and n < batch_size:
        n = min(8 * n, batch_size)
    return seconds / n
