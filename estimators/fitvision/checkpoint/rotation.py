"""The checkpoints of one run: the last, the one before it, and the best."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from fitvision._utils.messages import warn
from fitvision.checkpoint import folder, journal
from fitvision.checkpoint.errors import DamagedError

LAST, PREVIOUS, BEST, REPLACED = "last", "previous", "best", "replaced"


class Checkpoints:
    """A ``checkpoint_dir``. A writer holds its lock throughout."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._last_is_good = False

    def exist(self) -> bool:
        """Tell whether a run has saved here, even if its files were damaged since."""
        names = (folder.MANIFEST, folder.RUN)
        return any(journal.has(self.root / d, name) for d in (LAST, PREVIOUS) for name in names)

    def latest(self) -> folder.Saved:
        """Read the last checkpoint; if it is damaged, warn and read an earlier one."""
        problems = []
        for name in (LAST, PREVIOUS, BEST):
            try:
                saved = folder.read(self.root / name)
            except (DamagedError, FileNotFoundError) as error:
                problems.append(str(error))
                continue
            if problems:
                warn(f"{problems[0]} Using the earlier checkpoint {saved.folder} instead.")
            self._last_is_good = name == LAST
            return saved
        raise DamagedError(f"{self.root} has no good checkpoint. {' '.join(problems)}")

    def set_aside(self) -> None:
        """Make room for a new run, keeping the earlier one under ``replaced``."""
        kept = self.root / REPLACED
        if (kept / BEST).is_dir() and not folder.exists(self.root / BEST):
            folder.discard(kept / BEST)
        for name in (LAST, BEST):
            if folder.exists(self.root / name):
                folder.duplicate(self.root / name, kept / name)
        for name in (PREVIOUS, BEST, LAST):
            if (self.root / name).is_dir():
                folder.discard(self.root / name)

    def write(self, files: Mapping[str, bytes], *, best: bool) -> None:
        """Add a checkpoint. The best goes first: a run killed in between writes it again."""
        if best:
            folder.write(self.root / BEST, files)
        if self._last_is_good:
            folder.duplicate(self.root / LAST, self.root / PREVIOUS)
        folder.write(self.root / LAST, files)
        self._last_is_good = True


def read_saved(path: Path) -> folder.Saved:
    """Read a ``save`` folder, or the latest checkpoint of a ``checkpoint_dir``."""
    checkpoints = Checkpoints(path)
    if not folder.exists(path) and path.is_dir() and checkpoints.exist():
        return checkpoints.latest()
    return folder.read(path)
