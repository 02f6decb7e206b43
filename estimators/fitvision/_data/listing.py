"""Listing the files under a folder."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from fitvision._data.images.kinds import looks_like_image, why_unsupported
from fitvision._utils.notes import Notes

MAX_DEPTH = 64
ROUNDS, ROUND_SETTINGS = "rounds", "settings.fitvision"  # the copies of `fitvision label` lie there
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "__pycache__"}
_IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP", re.DOTALL)


def has_rounds(folder: str | Path) -> bool:
    """Tell whether ``fitvision label`` keeps copies of this folder's images in it."""
    return Path(folder, ROUNDS, ROUND_SETTINGS).is_file()


def visible(folder: str | Path) -> list[os.DirEntry[str]]:
    """List a folder in order, without what operating systems add to it."""
    with os.scandir(folder) as found:
        entries = [e for e in found if not e.name.startswith(".") and e.name not in _SYSTEM_FOLDERS]
    return sorted(entries, key=lambda entry: unicodedata.normalize("NFC", entry.name))


def files_under(
    folder: str | Path, seen: set[str] | None = None, levels: int | None = None, depth: int = 0
) -> Iterator[str]:
    """Yield the visible files, following links but entering no folder twice.

    With ``levels``, go only so deep, and pass over the folders that cannot be opened.
    """
    if depth > MAX_DEPTH:
        raise ValueError(f"{folder} is nested over {MAX_DEPTH} folders deep. Flatten it.")
    seen = set() if seen is None else seen
    if (target := os.path.realpath(folder)) in seen:
        return
    seen.add(target)
    for entry in visible(folder):
        if not entry.is_dir():
            yield entry.path
        elif levels is None or (depth < levels and os.access(entry, os.R_OK | os.X_OK)):
            yield from files_under(entry.path, seen, levels, depth + 1)


def _holds_image(file: str) -> bool:
    """Tell a photo that was saved under a name such as ``a`` or ``a.jpg_large``."""
    if file.lower().endswith((".txt", ".json", ".xml")) or not os.path.isfile(file):
        return False
    with suppress(OSError), open(file, "rb") as stream:
        return bool(_IMAGE_START.match(stream.read(12)))
    return False


def readable_images(files: Iterable[str], notes: Notes) -> list[str]:
    """Choose the images that can be read, and note the others."""
    images = []
    for file in files:
        if looks_like_image(file):
            images.append(file)
        elif _holds_image(file):
            notes.add("Left out images whose names lack an extension such as .jpg", file)
    with_pictures = {os.path.dirname(f) for f in images if not f.lower().endswith(".npy")}
    chosen = []
    for file in images:
        if reason := why_unsupported(file):
            notes.add(f"Left out images that cannot be read; {reason}", file)
        elif file.lower().endswith(".npy") and os.path.dirname(file) in with_pictures:
            notes.add("Left out .npy files that lie among other images, as caches do", file)
        else:
            chosen.append(file)
    return chosen
