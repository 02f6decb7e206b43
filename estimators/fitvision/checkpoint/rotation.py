"""The checkpoints of one run: the last, the one before it, and the best."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from fitvision._utils.messages import warn
from fitvision.checkpoint import folder, journal
from fitvision.checkpoint.errors import DamagedError

LAST, PREVIOUS, BEST, REPLACED = "last", "previous", "best", "replaced"
KEPT_RUNS = 5  # a search restarts once for each fit, and must not fill the disk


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
        """Make room for a new run, keeping the earlier one as ``replaced/<number>``."""
        names = [name for name in (PREVIOUS, BEST, LAST) if folder.exists(self.root / name)]
        if not names:
            return
        earlier = sorted(int(p.name) for p in self.root.glob(f"{REPLACED}/*") if p.name.isdecimal())
        kept = self.root / REPLACED / str(max(earlier, default=0) + 1)
        for name in names:
            folder.duplicate(self.root / name, kept / name)
        for name in names:
            folder.discard(self.root / name)
        for number in earlier[: 1 - KEPT_RUNS]:
            oldest = self.root / REPLACED / str(number)
            for path in (oldest / PREVIOUS, oldest / BEST, oldest / LAST, oldest):
                if path.is_dir():
                    folder.discard(path)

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
    own, last = path / folder.MANIFEST, path / LAST / folder.MANIFEST
    if own.is_file() and last.is_file() and last.stat().st_mtime > own.stat().st_mtime:
        warn(f"Loading the model saved in {path}, but the checkpoint {path / LAST} is newer.")
    return folder.read(path)
