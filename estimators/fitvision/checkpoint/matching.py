"""Copying the weights that fit from one network to another."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from torch import Tensor, nn

from fitvision._utils.messages import first_few, warn
from fitvision._utils.modules import put
from fitvision.checkpoint.errors import CheckpointError


def copy_matching(
    state: Mapping[str, Tensor], model: nn.Module, source: object, leave: Collection[str] = ()
) -> None:
    """Copy the tensors that match in name and shape, and warn of the rest.

    The tensors named in ``leave`` are passed over without a word.
    """
    own = model.state_dict()
    if not own.keys() & state.keys():  # saved from inside DataParallel or torch.compile
        state = {k.removeprefix("module.").removeprefix("_orig_mod."): v for k, v in state.items()}
    offered = {name: tensor for name, tensor in state.items() if name not in leave}
    matched = {k: v for k, v in offered.items() if k in own and own[k].shape == v.shape}
    if not any(tensor.is_floating_point() for tensor in matched.values()):
        raise CheckpointError(
            f"No weight in {source} matches this {type(model).__name__} in name and shape. It has "
            f"{first_few(list(state))}; the model has {first_few(list(own))}. Pass the "
            "architecture that was saved."
        )
    put(model, matched)
    skipped = [name for name in offered if name not in matched]
    unset = [name for name in own if name not in offered and name not in leave]
    notes = [f"Skipped, as the name or shape differs: {first_few(skipped)}."] if skipped else []
    notes += [f"Not in the file, so left as they were: {first_few(unset)}."] if unset else []
    if notes:
        warn(f"Loaded {len(matched)} tensors from {source}. {' '.join(notes)}")
