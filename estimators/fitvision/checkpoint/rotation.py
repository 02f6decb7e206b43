"""The checkpoints of one run: the last, the one before it, and the best."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fitvision._utils.messages import warn
from fitvision._utils.ownership import in_the_way
from fitvision.checkpoint import folder, journal, tensors
from fitvision.checkpoint.errors import CheckpointError, DamagedError

LAST, PREVIOUS, BEST, REPLACED = "last", "previous", "best", "replaced"
KEPT_RUNS = 5  # of those set aside; an earlier one stays only if it had finished
_WORTH_SHARING = 0.1  # of the weights' bytes


@dataclass
class _SharedFile:
    """The file of a run's frozen tensors: its bytes until it is written, and then its place."""

    fingerprint: object
    checksum: str
    content: journal.Content


def _fingerprint(state: Mapping[str, Tensor]) -> object:
    """Tell tensors apart by their values, as a callback may change even frozen ones."""
    flat = (tensor.detach().cpu().reshape(-1).view(torch.uint8) for tensor in state.values())
    return [*state], [zlib.crc32(values.numpy().data) for values in flat]


def _without_frozen(states: Mapping[str, Any], frozen: Collection[str]) -> dict[str, Any]:
    weights = states[folder.NET]
    trained = tensors.versioned({**weights, **dict.fromkeys(frozen)}, weights)
    return {folder.TRAINED: trained, **{k: v for k, v in states.items() if k != folder.NET}}


def _is_used(place: Path) -> bool:
    return folder.exists(place) or journal.has(place, folder.RUN)


def _prune(run: Path) -> None:
    """Remove a run that was set aside, if it never finished and its files are as it left them."""
    places = [run / name for name in (PREVIOUS, BEST, LAST) if _is_used(run / name)]
    try:
        if any(folder.read(place).states[folder.RUN]["finished"] for place in reversed(places)):
            return
    except (CheckpointError, FileNotFoundError, KeyError):
        return
    for place in places:
        folder.discard(place)
    with suppress(OSError):  # it holds other files too
        run.rmdir()


class Checkpoints:
    """A ``checkpoint_dir``. A writer holds its lock throughout."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._last_is_good = False
        self._shared: _SharedFile | None = None

    def exist(self) -> bool:
        """Tell whether a run has saved here, even if its files were damaged since."""
        return _is_used(self.root / LAST) or _is_used(self.root / PREVIOUS)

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

    def refuse_foreign(self) -> None:
        """Refuse a user's files where the checkpoints go. A run's own are set aside or resumed."""
        for place in (self.root / name for name in (LAST, PREVIOUS, BEST)):
            if not journal.has(place, folder.RUN) and (foreign := folder.foreign_files(place)):
                raise in_the_way(foreign, "give the run a folder of its own")

    def set_aside(self) -> None:
        """Make room for a new run, keeping the earlier one as ``replaced/<number>``."""
        names = [name for name in (PREVIOUS, BEST, LAST) if _is_used(self.root / name)]
        if not names:
            return
        earlier = sorted(int(p.name) for p in self.root.glob(f"{REPLACED}/*") if p.name.isdecimal())
        kept = self.root / REPLACED / str(max(earlier, default=0) + 1)
        for name in names:
            folder.duplicate(self.root / name, kept / name)
        for name in names:
            folder.discard(self.root / name)
        if len(earlier) >= KEPT_RUNS:
            _prune(self.root / REPLACED / str(earlier[-KEPT_RUNS]))

    def write(
        self,
        places: Collection[str],
        description: Mapping[str, object],
        states: Mapping[str, Any],
        frozen: Collection[str] = (),
        *,
        final: bool = False,
    ) -> None:
        """Add a checkpoint as the best, the last or both.

        The best goes first: a run killed in between writes it again. The weights named in
        ``frozen`` are written once, and later checkpoints get a hard link to that file. The
        ``final`` one has all weights in one file, to which the earlier ones then link instead.
        """
        weights = states[folder.NET]
        known = self._shared_file(weights, frozen)
        if shared := None if final else known:
            states = _without_frozen(states, frozen)
        files: Mapping[str, journal.Content]
        files = folder.pack(description, states, shared.checksum if shared else None)
        for place in (place for place in (BEST, LAST) if place in places):
            if place == LAST and self._last_is_good:
                folder.duplicate(self.root / LAST, self.root / PREVIOUS)
            linked = {folder.FROZEN: shared.content} if shared else {}
            folder.write(self.root / place, {**linked, **files})
            if final and known:
                files = {**files, folder.NET: self.root / place / folder.NET}
            if shared:
                shared.content = self.root / place / folder.FROZEN
        self._last_is_good |= LAST in places
        for place in (PREVIOUS, BEST) if final else ():
            if known and place not in places:
                self._borrow(self.root / place, known, frozen)

    def _borrow(self, place: Path, known: _SharedFile, frozen: Collection[str]) -> None:
        """Have a checkpoint take its frozen weights from the final one, if they are the same."""
        if folder.borrow_frozen(place, known.checksum, self.root / LAST):
            return
        with suppress(CheckpointError, FileNotFoundError, KeyError):  # it then stays as it is
            saved = folder.read(place)  # from before the run was extended
            weights = saved.states[folder.NET]
            is_same = _fingerprint({name: weights[name] for name in frozen}) == known.fingerprint
            if is_same and saved.description["format"] == folder.FORMAT:
                folder.rewrite(saved, _without_frozen(saved.states, frozen), self.root / LAST)

    def _shared_file(
        self, weights: Mapping[str, Tensor], frozen: Collection[str]
    ) -> _SharedFile | None:
        state = {name: weights[name] for name in frozen}
        total = sum(getattr(value, "nbytes", 0) for value in weights.values())
        if sum(tensor.nbytes for tensor in state.values()) <= _WORTH_SHARING * total:
            self._shared = None
            return None
        fingerprint, known = _fingerprint(state), self._shared
        gone = known and isinstance(known.content, Path) and not known.content.is_file()
        if known is None or gone or known.fingerprint != fingerprint:
            data = tensors.to_bytes(state, folder.FROZEN)
            self._shared = _SharedFile(fingerprint, hashlib.sha256(data).hexdigest(), data)
        return self._shared


def run_of(saved: folder.Saved) -> Path | None:
    """Give the ``checkpoint_dir`` that a checkpoint lies in, if it is one and still does."""
    root = saved.folder.parent
    in_place = folder.RUN in saved.states and saved.folder.name in (LAST, PREVIOUS, BEST)
    return root if in_place and Checkpoints(root).exist() else None


def read_saved(path: Path) -> folder.Saved:
    """Read a ``save`` folder, or the latest checkpoint of a ``checkpoint_dir``."""
    checkpoints = Checkpoints(path)
    if not folder.exists(path) and path.is_dir() and checkpoints.exist():
        return checkpoints.latest()
    saved, last = path / folder.MANIFEST, path / LAST / folder.MANIFEST
    if saved.is_file() and last.is_file() and last.stat().st_mtime > saved.stat().st_mtime:
        warn(f"Loading the model saved in {path}, but the checkpoint {path / LAST} is newer.")
    return folder.read(path)
