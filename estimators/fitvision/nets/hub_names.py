"""Telling a repository's name on huggingface.co from the path of a folder that is not there.

Both are spelt owner/name, and a user's path should not be sent anywhere.
"""

from __future__ import annotations

import difflib
import os
import re
from pathlib import Path
from typing import TypeGuard

from fitvision.checkpoint.hub import PREFIX, REPOSITORY

HINT = f"For a repository on huggingface.co, write '{PREFIX}owner/name'."
_NAME = re.compile(REPOSITORY, re.ASCII)
_FILES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".onnx", ".json", ".yaml", ".yml")
# How the names of the supported models begin.
_PUBLISHED = ("facebook/", "pekingu/", "ustc-community/", "roboflow/", "google/owl")
_FOLDER_WORDS = re.compile(
    r"(run|model|weight|checkpoint|ckpt|output|out|result|experiment|exp|save|saved|log|artifact"
    r"|project|work|data|dataset|train|trained|training|tuned|finetuned|tmp|temp|cache|download"
    r"|document|desktop|home|my|best|last|latest|final|previous|version|v|dir|folder)s?"
)
# Of a folder that holds models. A repository may be called so, but hardly its owner.
_MODEL_WORDS = re.compile(
    r"(detector|detection|classifier|segmenter|estimator|net|network|backbone|pretrained|published"
    r"|export|exported|local|yolo|detr|rtdetr|dfine)s?"
)


def is_certain(model: object) -> bool:
    """Tell whether this has the prefix, or is a name of one of the detectors' publishers."""
    if not isinstance(model, str) or not _NAME.fullmatch(model.removeprefix(PREFIX)):
        return False
    owner = model.partition("/")[0]
    is_path = model.lower().endswith(_FILES) or os.path.lexists(owner)
    return model.startswith(PREFIX) or (model.lower().startswith(_PUBLISHED) and not is_path)


def is_spelt_as_name(model: object) -> TypeGuard[str]:
    if not isinstance(model, str):
        return False
    return bool(_NAME.fullmatch(model)) and not model.lower().endswith(_FILES)


def is_cached(model: object) -> bool:
    """Tell, without a connection, whether a repository of this name has been downloaded before."""
    if not is_spelt_as_name(model):
        return False
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(model, "config.json"), str)


def is_likely(model: object) -> bool:
    """Tell whether this is spelt as a name, and nothing about it suggests a folder."""
    if is_certain(model):
        return True
    if not is_spelt_as_name(model):
        return False
    owner, name = (re.findall("[a-z]+", part) for part in model.lower().split("/"))
    if any(map(_FOLDER_WORDS.fullmatch, owner)) or all(map(_FOLDER_WORDS.fullmatch, name)):
        return False
    return not any(map(_MODEL_WORDS.fullmatch, owner)) and not _is_near_a_folder(*model.split("/"))


def _is_near_a_folder(owner: str, name: str) -> bool:
    """Tell whether the path exists from a folder near this one, or spelt a little otherwise."""
    here = Path.cwd()
    folders = [entry for entry in here.iterdir() if os.path.isdir(entry)]
    if difflib.get_close_matches(owner.lower(), [f.name.lower() for f in folders], cutoff=0.75):
        return True
    paths = [
        *(folder / owner for folder in (*here.parents, *folders)),
        *(f / name for f in folders),
    ]
    return any(map(os.path.isdir, paths))
