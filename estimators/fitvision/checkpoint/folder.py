"""A saved estimator: tensor files, and ``estimator.json`` with their checksums."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fitvision._utils.files import when_free
from fitvision._utils.ownership import in_the_way
from fitvision._version import __version__
from fitvision.checkpoint import journal, tensors
from fitvision.checkpoint.codec import Json
from fitvision.checkpoint.errors import CheckpointError, DamagedError

# 2 added galleries and the whitened CNN, 3 the way that image files are read and weights in two
# files, and 4 what the defaults decide from the data, such as the pixels' scale.
FORMAT, _FIRST_READ_BY = 4, "0.4.0"
MANIFEST, NET, OPT, RUN = "estimator.json", "net.pth", "opt.pth", "run.pth"
GALLERY = "gallery.pth"
# NET in two parts, of which a run's checkpoints share the second. The first has every key, in
# order, with None for the tensors to take from the second, which may hold others too.
TRAINED, FROZEN = "trained.pth", "frozen.pth"
_TENSOR_FILES = (NET, OPT, RUN, GALLERY, TRAINED, FROZEN)
MAX_MANIFEST_BYTES = 256 << 20
_READ_ATTEMPTS = 20


@dataclass
class Saved:
    """The content of a folder: its description, still encoded, and each tensor file's."""

    folder: Path
    description: dict[str, Json]
    states: dict[str, Any]


def _checksum(manifest: Json) -> str:
    """Hash the content, not the bytes, so that line ends and indentation may change."""
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def pack(
    description: Mapping[str, object], states: Mapping[str, object], frozen: str | None = None
) -> dict[str, bytes]:
    """Serialise a description, already encoded, and tensor files by name.

    ``frozen`` is the checksum of that file, if the caller will add it.
    """
    files = {name: tensors.to_bytes(state, name) for name, state in states.items()}
    checksums = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    manifest = {
        "format": FORMAT,
        "needs_version": _FIRST_READ_BY,
        "written_by": __version__,
        **description,
        "files": {**checksums, FROZEN: frozen} if frozen else checksums,
    }
    return {**files, MANIFEST: _sealed(manifest)}


def _sealed(manifest: Mapping[str, object]) -> bytes:
    content = {**manifest, "checksum": _checksum(manifest)}
    return json.dumps(content, indent=1, allow_nan=False).encode() + b"\n"


def write(folder: Path, files: Mapping[str, journal.Content]) -> None:
    """Commit packed files, then drop those of the earlier save that this one lacks."""
    earlier = _checksums(folder)
    journal.commit(folder, files)
    for name in earlier.keys() - files.keys():
        when_free((folder / name).unlink, missing_ok=True)


def save(
    folder: Path,
    description: Mapping[str, object],
    states: Mapping[str, object],
    *,
    overwrite: bool = False,
) -> None:
    """Write a folder atomically, waiting up to a minute for another save to it."""
    files = pack(description, states)
    with journal.locked(folder, timeout=60):
        if not overwrite and (foreign := foreign_files(folder, files)):
            raise in_the_way(foreign)
        write(folder, files)


def foreign_files(folder: Path, names: Collection[str] = (NET, OPT, GALLERY)) -> list[Path]:
    """List what a save of these files would replace or drop, and no save left as it is."""
    checksums, foreign = _checksums(folder), []
    for name in sorted({MANIFEST, *names, *checksums}):
        if not journal.has(folder, name) or (name == MANIFEST and checksums):
            continue
        with journal.open_current(folder, name) as file:
            if hashlib.sha256(file.read()).hexdigest() != checksums.get(name):
                foreign.append(folder / name)
    return foreign


def duplicate(source: Path, target: Path) -> None:
    """Save ``source``'s files in ``target`` too, by hard links where possible."""
    journal.settle(source)
    listed = _checksums(source) or _TENSOR_FILES  # a kill may have left files of an earlier save
    names = [name for name in (*listed, MANIFEST) if (source / name).is_file()]
    write(target, {name: source / name for name in names})


def discard(folder: Path) -> None:
    """Remove a save, and its folder if nothing else is there."""
    journal.settle(folder)
    for name in (MANIFEST, *(_checksums(folder) or _TENSOR_FILES)):
        when_free((folder / name).unlink, missing_ok=True)
    if not any(folder.iterdir()):
        folder.rmdir()


def borrow_frozen(folder: Path, checksum: str, source: Path) -> bool:
    """Replace any frozen file of this checksum by a link to ``source``'s whole network."""
    if _checksums(folder).get(FROZEN) != checksum:
        return False
    manifest = read_manifest(folder)
    manifest["files"][FROZEN] = _checksums(source)[NET]
    journal.commit(folder, {FROZEN: source / NET, MANIFEST: _sealed(manifest)})
    return True


def rewrite(saved: Saved, states: Mapping[str, object], source: Path) -> None:
    """Give a folder these tensor files, and as its frozen one a link to ``source``'s network."""
    files = pack(saved.description, states, _checksums(source)[NET])
    write(saved.folder, {FROZEN: source / NET, **files})


def link_alike(folder: Path, source: Path) -> None:
    """Replace the files that ``source`` has too by hard links, where those are possible."""
    with journal.locked(folder, timeout=60):
        alike = _checksums(folder).items() & _checksums(source).items()
        intact = {name for name, _ in alike} - {file.name for file in foreign_files(source)}
        journal.commit(folder, {name: source / name for name in intact if (source / name).exists()})


def exists(folder: Path) -> bool:
    """Tell whether something was saved here."""
    return journal.has(folder, MANIFEST)


def read(folder: Path) -> Saved:
    """Read and verify a folder. If a live run replaces it meanwhile, read it again."""
    if not exists(folder):
        hint = "Pass the folder that save() wrote, not a file in it." if folder.is_file() else ""
        raise FileNotFoundError(f"{folder} is no saved model: it has no {MANIFEST}. {hint}".strip())
    for _ in range(_READ_ATTEMPTS):
        manifest = read_manifest(folder)
        try:
            states = {name: _read(folder, name, h) for name, h in manifest["files"].items()}
            if FROZEN in states:
                states[NET], frozen = states.pop(TRAINED), states.pop(FROZEN)
                states[NET].update({k: v for k, v in frozen.items() if states[NET].get(k) is None})
            return Saved(folder, manifest, states)
        except DamagedError:
            if read_manifest(folder) == manifest:
                raise
    raise CheckpointError(f"{folder} is being rewritten faster than it can be read. Try again.")


def read_manifest(folder: Path) -> dict[str, Json]:
    """Read and verify ``estimator.json``."""
    path = folder / MANIFEST
    with journal.open_current(folder, MANIFEST) as file:
        if file.seek(0, 2) > MAX_MANIFEST_BYTES:
            raise DamagedError(f"{path} is over the limit of {MAX_MANIFEST_BYTES >> 20} MiB.")
        file.seek(0)
        data = file.read()
    try:
        manifest = json.loads(data)
        version, checksum = manifest["format"], manifest.pop("checksum", None)
        newer, intact = version > FORMAT, checksum == _checksum(manifest)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedError(f"{path} is damaged ({error!r}). Restore it from a copy.") from None
    if newer:
        raise CheckpointError(
            f"{path} has format {version}, which needs fitvision {manifest.get('needs_version')} "
            f"or later. This is {__version__}, which reads up to format {FORMAT}. Upgrade it."
        )
    files = manifest.get("files")
    weights = files.keys() - {OPT, RUN, GALLERY} if isinstance(files, dict) else None
    if not (intact and weights in ({NET}, {TRAINED, FROZEN})):
        raise DamagedError(
            f"{path} is damaged or was edited: its checksum does not match. Restore it from a "
            "copy. To change a parameter, pass it to load()."
        )
    return manifest


def _read(folder: Path, name: str, checksum: str) -> Any:
    try:
        with journal.open_current(folder, name) as file:
            data = file.read()
    except FileNotFoundError:
        raise DamagedError(f"{folder / name} is missing. Copy the whole folder.") from None
    if hashlib.sha256(data).hexdigest() != checksum:
        raise DamagedError(
            f"{folder / name} is damaged: its checksum does not match. Restore it from a copy."
        )
    return tensors.from_bytes(data, folder / name)


def _checksums(folder: Path) -> dict[str, str]:
    try:
        return read_manifest(folder)["files"]
    except (FileNotFoundError, NotADirectoryError, CheckpointError):
        return {}
