"""Users' paths, and writing a file so that it is never seen half-written."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from pathlib import Path


def expanded(*parts: str | os.PathLike[str]) -> Path:
    """Join a path, and expand ``~``. pathlib's own raises on a name such as ``~copy.csv``."""
    return Path(os.path.expanduser(Path(*parts)))


def replace_file(path: Path, write: Callable[[Path], object]) -> None:
    """Create or replace one file atomically; ``write`` fills a temporary file beside it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{os.urandom(4).hex()}.{path.name}")
    try:
        write(temporary)
        with open(temporary, "r+b") as file:
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Make the names in a folder survive a power cut."""
    if os.name != "posix":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)
