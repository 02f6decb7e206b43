"""Saving and loading weights, without ever running code from a file."""

from fitvision.checkpoint.errors import CheckpointError
from fitvision.checkpoint.fusion import fuse_model
from fitvision.checkpoint.single_file import (
    load_checkpoint,
    load_state_dict,
    save_checkpoint,
    strip_optimizer,
)

__all__ = [
    "CheckpointError",
    "fuse_model",
    "load_checkpoint",
    "load_state_dict",
    "save_checkpoint",
    "strip_optimizer",
]
