"""An estimator as the description and the tensors of a saved folder, and back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.modules.lazy import LazyModuleMixin

from fitvision._estimators.blueprints import own_module
from fitvision._estimators.constraints import require
from fitvision._estimators.probing import first_outputs
from fitvision._utils.messages import unknown
from fitvision._utils.modules import copied
from fitvision._utils.seeds import derive, generators_restored, seeded
from fitvision.checkpoint import CheckpointError, codec, folder, tensors
from fitvision.engine.runtime import available, resolve_device
from fitvision.nets import Architecture, BuiltIn, build
from fitvision.nets.built_in import OWN_BACKBONE

if TYPE_CHECKING:
    from fitvision._estimators.base import Estimator

_SETTINGS = ("_details", "_sklearn_output_config")


def is_fitted_name(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


def describe(estimator: Estimator) -> dict[str, Any]:
    """Give the parameters and the fitted attributes, encoded for JSON."""
    in_tensor_files = ("model_", *estimator._gallery_arrays)
    fitted = {
        name: value
        for name, value in vars(estimator).items()
        if (is_fitted_name(name) and name not in in_tensor_files) or name in _SETTINGS
    }
    history = tensors.plain(fitted.pop("history_", []), "history_")
    if hasattr(estimator, "history_"):  # callbacks may have added tensors to its rows
        fitted["history_"] = [
            {k: v.tolist() if isinstance(v, torch.Tensor) else v for k, v in row.items()}
            for row in history
        ]
    model, parameters = estimator.model_, estimator.get_params(deep=False)
    return {
        "estimator": estimator._saved_as,
        "architecture": model.architecture.to_dict() if isinstance(model, BuiltIn) else None,
        "parameters": {name: codec.encode_or_note(value) for name, value in parameters.items()},
        "fitted": codec.encode(fitted),
    }


def states_of(estimator: Estimator, *, strip: bool) -> dict[str, Any]:
    """Give the content of each tensor file."""
    weights, gallery = estimator.model_.state_dict(), estimator._gallery_to_save()
    states = {folder.GALLERY: gallery} if gallery else {}
    if strip:
        # Scaling statistics stay whole: float16 cannot tell a mean of 10,000 from its spread.
        scaling = ("scale.", "head.0.") if isinstance(estimator.model_, BuiltIn) else ()
        kept = {name: tensor for name, tensor in weights.items() if name.startswith(scaling)}
        return {folder.NET: {**tensors.halved(weights), **kept}, **states}
    if estimator._optimizer_state is not None:
        states[folder.OPT] = estimator._optimizer_state
    return {folder.NET: weights, **states}


def decoded(saved: folder.Saved, part: str) -> dict[str, Any]:
    """Decode one part of a description."""
    try:
        return dict(codec.decode(saved.description[part]))
    except (KeyError, TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise CheckpointError(
            f"{saved.folder / folder.MANIFEST} has no valid {part!r} ({error!r}). It was not "
            "written by save()."
        ) from None


@contextmanager
def explained(saved: folder.Saved) -> Iterator[None]:
    """Name the folder in any error that comes of acting on its description."""
    try:
        yield
    except CheckpointError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise CheckpointError(
            f"{saved.folder / folder.MANIFEST} is not valid: {error!r}"
        ) from error


def restore_fitted(estimator: Estimator, saved: folder.Saved, device: torch.device) -> None:
    """Give ``estimator`` the saved network, optimizer state and fitted attributes."""
    if (kind := saved.description.get("estimator")) != estimator._saved_as:
        raise CheckpointError(
            f"{saved.folder} holds a {kind}, not a {estimator._saved_as}. Open it with "
            "fitvision.load(dir)."
        )
    estimator._forget()
    fitted = decoded(saved, "fitted")
    estimator.__dict__.update(
        {k: v for k, v in fitted.items() if is_fitted_name(k) or k in _SETTINGS}
    )
    with explained(saved):
        shape, n_outputs = estimator._spec.shape, estimator._details["n_outputs"]
    # The seed of fit, for what a builder draws and a state dict does not hold.
    with generators_restored(), seeded(derive(fitted.get("seed_"), "network")):
        model: Any = None
        described = saved.description.get("architecture") and decoded(saved, "architecture")
        if not described or described.get("name") == OWN_BACKBONE:
            if isinstance(own := require("model", estimator.model), str):
                require("model", codec.Missing(f"a module, in {saved.folder}"))
            model = own_module(own, shape, n_outputs)
        if described:
            with explained(saved):
                model = build(Architecture.from_dict(described), backbone=model)
    dtype = torch.float64 if fitted.get("precision_") == "float64" else torch.float32
    tensors.load_exactly(model.to(dtype), saved.states[folder.NET], saved.folder / folder.NET)
    if any(isinstance(module, LazyModuleMixin) for module in model.modules()):
        first_outputs(model, torch.zeros(2, *estimator._spec.shape, dtype=dtype))  # settles them
    estimator.model_ = model.to(device).eval()
    estimator._optimizer_state = saved.states.get(folder.OPT)
    for name, values in saved.states.get(folder.GALLERY, {}).items():
        if name in estimator._gallery_arrays:
            setattr(estimator, name, values.numpy())


def restore(estimator: Estimator, saved: folder.Saved, objects: Mapping[str, Any]) -> None:
    """Turn ``estimator`` into the saved one. Code comes from ``objects``, or from itself."""
    own = estimator.get_params(deep=False)
    for name in objects.keys() - own.keys():
        raise TypeError(f"load: {unknown('parameter', name, own)}")
    parameters = {k: v for k, v in decoded(saved, "parameters").items() if k in own}
    for name, value in parameters.items():
        is_code = codec.encode_or_note(own[name])
        if isinstance(value, codec.Missing) and isinstance(is_code, dict) and "$code" in is_code:
            parameters[name] = own[name]
    if own["device"] != "auto":
        parameters["device"] = own["device"]
    elif "device" not in objects:
        parameters["device"] = available(parameters.get("device", "auto"), "auto")
    estimator.set_params(**{**parameters, **objects})
    restore_fitted(estimator, saved, resolve_device(estimator.device))


def portable(state: dict[str, Any]) -> dict[str, Any]:
    """Give pickle a state that opens on a machine without this one's GPU."""
    model = state.get("model_")
    if model is None or all(p.device.type == "cpu" for p in model.parameters()):
        return state
    return {**state, "model_": copied(model).cpu()}
