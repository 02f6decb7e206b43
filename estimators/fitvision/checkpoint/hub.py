"""A saved folder as a model repository on the Hugging Face Hub."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fitvision.checkpoint import folder

PREFIX, REPOSITORY = "hf://", r"\w[\w.-]*/\w[\w.-]*"
_ADDRESS = re.compile(rf"{PREFIX}({REPOSITORY})(?:@(.+))?", re.ASCII)
_FILES = [folder.MANIFEST, folder.NET, folder.OPT, folder.GALLERY]


def is_address(source: object) -> bool:
    return isinstance(source, str) and source.startswith(PREFIX)


def parsed(address: str) -> tuple[str, str | None]:
    """Give the repository and any revision of ``hf://owner/name@revision``."""
    if not (parts := _ADDRESS.fullmatch(address)):
        raise ValueError(f"{address} is not like {PREFIX}owner/name, or that with @revision.")
    return parts[1], parts[2]


@contextmanager
def _explained(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub raises its HTTP client's errors as well as its own
        raise OSError(
            f"{problem} ({type(error).__name__}). Check the name and the connection, and log in "
            "with `hf auth login`."
        ) from error


def downloaded(address: str, revision: str | None = None) -> Path:
    """Give a folder with those files of one commit that a save has. Offline, it is the cached."""
    from huggingface_hub import HfApi

    repository, stated = parsed(address)
    if stated and revision not in (None, stated):
        raise ValueError(f"{address} names another revision than {revision!r}. Give one.")
    with _explained(f"{address} could not be downloaded"):
        place = HfApi().snapshot_download(
            repository, revision=stated or revision, allow_patterns=_FILES
        )
    return Path(str(place))


def upload(place: Path, repository: str, *, private: bool) -> str:
    """Commit a folder in place of any earlier save, and give that commit's address."""
    from huggingface_hub import HfApi

    api, problem = HfApi(), f"Nothing was uploaded to {repository}"
    with _explained(problem):
        api.create_repo(repository, private=private, exist_ok=True)
        is_public = not api.model_info(repository).private
    if private and is_public:  # creating leaves an existing repository as it is
        raise ValueError(f"{problem}, which is public. Pass private=False, or give another name.")
    with _explained(problem):
        commit = api.upload_folder(
            repo_id=repository,
            folder_path=place,
            ignore_patterns=".*",
            delete_patterns=_FILES,
            commit_message="Save a fitvision model",
        )
    return f"{PREFIX}{repository}@{commit.oid}"
