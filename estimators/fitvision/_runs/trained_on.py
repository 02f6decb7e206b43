"""The record of what a run trained on, which stays true when its data set grows or moves."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import cast

import numpy as np

from fitvision._data.grouping import has_many_combinations
from fitvision._data.images.decoding import stream_of
from fitvision._data.images.kinds import is_file
from fitvision._utils.ownership import write_own
from fitvision._utils.text import read_text
from fitvision.datasets.formats.parts import Part

TRAINED_ON = "trained_on.txt"
Seen = Callable[[Part], np.ndarray]  # marks the samples that a model trained on
_DIGITS, _MOST_BYTES = 16, 1 << 30


def content_hash(sample: object) -> str:
    """Hash a file's content, be it embedded or on disk, or an array's values.

    A file that cannot be read has an empty hash.
    """
    if not is_file(sample):
        return hashlib.sha256(np.asarray(sample).tobytes()).hexdigest()[:_DIGITS]
    with suppress(OSError), stream_of(sample) as file:
        return hashlib.file_digest(cast(BufferedReader, file), "sha256").hexdigest()[:_DIGITS]
    return ""


def record(folder: Path, X: np.ndarray) -> None:
    """Write a hash of each sample, unless they are rows that may well be equal by chance."""
    if X.ndim != 2 or has_many_combinations(X):
        hashes: Iterable[str] = filter(None, map(content_hash, X))
        text = "".join(f"{each}\n" for each in sorted(hashes))
        write_own(folder / TRAINED_ON, lambda file: file.write_text(text, "ascii"))


def recorded(folder: Path) -> Seen | None:
    if not (file := folder / TRAINED_ON).is_file():
        return None
    hashes = set(read_text(file, _MOST_BYTES).split())
    return lambda part: np.array([content_hash(sample) in hashes for sample in part.X], bool)
