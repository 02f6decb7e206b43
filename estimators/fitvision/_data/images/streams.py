"""Turning files, folders, globs, videos and iterables into one image after another."""

from __future__ import annotations

import functools
import glob
import itertools
import os
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, MappingView, Set
from contextlib import closing, suppress
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from fitvision._data.images import animations, decoding, live, video
from fitvision._data.images.arrays import from_tensor
from fitvision._data.images.kinds import is_file, is_path
from fitvision._data.images.names import Held, Name, NumberName, Rereader, TextName
from fitvision._data.listing import ROUNDS, files_under, has_rounds, readable_images
from fitvision._data.torch_datasets import DatasetInputs, inputs_of
from fitvision._utils.files import expanded
from fitvision._utils.notes import Notes
from fitvision._utils.without_torch import is_torch_data

_HELD = 1 << 25  # pixels of the latest images, if they cannot be read again
_LEAST_PIXELS = 1 << 14  # that an image counts for
_Result = TypeVar("_Result")
LEFT_OUT = "Left out images that cannot be read"


class _Listed(str):
    """The path of a file that was not named itself, but is in a folder or matches a glob."""


FrameName = TextName  # as pickles have it


@dataclass(frozen=True)
class Entry:
    """An image, and the ``position`` in the source of the input that it is, or is a frame of.

    An ``optional`` one came with a folder or a glob, and is left out if it cannot be read.
    """

    image: Any
    position: int
    path: str | None = None
    frame: int | None = None
    time: float | None = None
    rate: float = video.USUAL_RATE
    optional: bool = False
    again: Callable[[], object] | None = None  # gives the image later, without holding it

    @property
    def is_live(self) -> bool:
        return self.frame is not None and self.again is None

    @property
    def name(self) -> Name:
        name: Name = NumberName(self.position)
        if self.path is not None:
            name = TextName(self.path if self.frame is None else f"{self.path}:{self.frame}")
        name.path, name.frame, name.time = self.path, self.frame, self.time
        name._held, name._again, name._rate = Held(self.image), self.again, self.rate
        return name


def n_pixels(image: Any) -> int:
    """Count what an image holds in memory, which for a file is nothing."""
    if isinstance(image, decoding.RawFrame):
        image = image.pixels
    if hasattr(image, "shape"):
        return int(np.prod(sorted(image.shape)[-2:]))
    return getattr(image, "width", 0) * getattr(image, "height", 0)


def named(
    results: Generator[tuple[Entry, _Result], None, None],
) -> Generator[tuple[Name, _Result], None, None]:
    """Give each entry's name in its place. Of the names that are kept, the latest hold pixels."""
    latest: deque[tuple[weakref.ref[Held], int]] = deque()
    total = 0
    with closing(results):
        for entry, result in results:
            name = entry.name
            latest.append((weakref.ref(name._held), max(n_pixels(entry.image), _LEAST_PIXELS)))
            total += latest[-1][1]
            while total > (0 if entry.again else _HELD) and len(latest) > 2:
                reference, size = latest.popleft()
                total -= size
                (reference() or Held()).image = None
            yield name, result


def is_live(inputs: Iterable[object]) -> bool:
    """Tell whether :func:`inputs_in` gave a camera or an address, which must not be read ahead."""
    return isinstance(inputs, list) and isinstance(inputs[0], live.Source)


def inputs_in(source: Any, *, videos_among_images: bool = True) -> Iterable[Any]:
    """List the files and images of a source, checking that they exist. An iterator stays lazy.

    Unless ``videos_among_images``, a folder or a glob gives its videos only if it has no images.
    """
    is_local = isinstance(source, str) and source.isdecimal() and os.path.exists(source)
    if not is_local and (camera := live.Source.named_by(source)):
        camera.check()
        return [camera]
    if is_torch_data(source, "Dataset") and not is_torch_data(source, "IterableDataset"):
        source = inputs_of(source)
    if isinstance(source, DatasetInputs) or getattr(source, "ndim", None) == 4:
        inputs = source
    else:
        notes = Notes()
        inputs = _flattened(source, notes, videos_among_images)
        # Having a length is not enough: a progress bar or a video reader makes its items on demand.
        held = isinstance(source, list | tuple | Set | MappingView) or hasattr(source, "ndim")
        if not (_is_one(source) or held):
            return _then_warning(inputs, notes)
        inputs = list(inputs)
        notes.warn("the inputs")
    if not len(inputs):
        raise ValueError("source holds no images.")
    return inputs


def _then_warning(inputs: Iterator[object], notes: Notes) -> Iterator[object]:
    yield from inputs
    notes.warn("the inputs")


def _is_one(item: object) -> bool:
    return is_file(item) or isinstance(item, Image.Image) or getattr(item, "ndim", 0) in (2, 3)


def _flattened(source: Any, notes: Notes, mixed: bool) -> Iterator[object]:
    if is_path(source):
        yield from _files(os.fspath(source), notes, mixed)
    elif hasattr(source, "columns"):
        yield from _flattened(np.asarray(source).ravel(), notes, mixed)
    elif _is_one(source):
        yield source
    elif isinstance(source, Iterable) and getattr(source, "ndim", 1) in (1, 4):
        for item in source:
            yield from _flattened(item, notes, mixed)
    else:
        raise TypeError(
            f"source holds {source!r:.60}, which is no image. Give files, PIL images or arrays "
            "of 2 or 3 axes, without labels."
        )


def _opens(file: str, notes: Notes) -> bool:
    try:
        return bool(decoding.header(file))
    except Exception as error:  # each of Pillow's decoders fails in its own way
        notes.add(LEFT_OUT, file, why=error)
        return False


def _listed(name: str, notes: Notes, mixed: bool) -> tuple[list[str], list[str]]:
    """Give the files to read of a folder or a glob, and the videos among those."""
    if (camera := live.Source.named_by(name)) and not os.path.isdir(name):
        raise FileNotFoundError(
            f"{camera} is no file. A camera or an address is read only as the whole source of "
            "predict_iter, track or `fitvision track`."
        )
    if os.path.isdir(path := expanded(name)):
        files = list(files_under(path))
    else:
        files = sorted(filter(os.path.isfile, glob.glob(str(path), recursive=True)))
    images = [file for file in readable_images(files, notes) if _opens(file, notes)]
    videos = list(filter(video.names_video, files))
    if images and not mixed:
        notes.add("Left out videos among the images; name them to have them read", *videos)
        videos = []
    chosen = {*images, *videos}
    return [_Listed(file) for file in files if file in chosen], videos


def _files(name: str, notes: Notes, mixed: bool) -> list[str]:
    if os.path.isfile(path := str(expanded(name))):
        files, videos = [path], [path] if video.names_video(path) else []
    else:
        files, videos = _listed(name, notes, mixed)
        if has_rounds(path):
            files = [file for file in files if Path(path, ROUNDS) not in Path(file).parents]
    if not files:
        raise FileNotFoundError(
            f"source={name!r} names no image or video. Give a file, a folder, a glob or an "
            f"array. {notes}".strip()
        )
    for file in videos:
        video.stated_frames(file)  # which refuses a damaged one
    return files


def has_frames(item: Any) -> bool:
    """Tell whether this is a video, or an image file with several frames or pages."""
    return is_path(item) and (video.names_video(item) or animations.has_frames(item))


def _snapshot(item: Any) -> Any:
    """Copy an image that its source may fill again, wind on or close before its turn comes."""
    if hasattr(item, "ndim"):
        return item.clone() if hasattr(item, "clone") else np.array(from_tensor(item))
    if isinstance(item, Image.Image):
        with suppress(Exception):  # reading it reports any damage
            if item.format != "TIFF" or getattr(item, "is_animated", False):  # else, from its file
                return item.copy()
    return item


def _frames(item: Any, position: int, stride: int, first: int) -> Generator[Entry, None, None]:
    if isinstance(item, live.Source):
        frames, reread = live.frames(item, first, stride), None
    else:
        read = video.frames if video.names_video(item) else animations.frames
        frames, reread = read(item, first, stride), Rereader(read, os.path.abspath(item))
    with closing(frames):
        for number, seconds, rate, image in frames:
            again = functools.partial(reread, number) if reread else None
            yield Entry(image, position, str(item), number, seconds, rate, again=again)


def check_stride(stride: object) -> None:
    if not isinstance(stride, Integral) or stride < 1:
        raise ValueError(f"frame_stride must be a positive integer. Got {stride!r}.")


def entries(inputs: Iterable[Any], stride: int = 1, first: int = 0) -> Generator[Entry, None, None]:
    """Yield each image, and of a file's frames every ``stride``-th from the number ``first``."""
    held = inputs if hasattr(inputs, "__getitem__") else None
    if isinstance(inputs, DatasetInputs):
        inputs = map(inputs.__getitem__, range(len(inputs)))
    for position, item in zip(itertools.count(), inputs):
        if optional := isinstance(item, _Listed):
            item = str(item)
        if isinstance(item, live.Source) or has_frames(item):
            yield from _frames(item, position, stride, first)
        elif is_path(item):
            again = functools.partial(os.fspath, item)
            yield Entry(item, position, item, optional=optional, again=again)
        else:
            item = _snapshot(item) if isinstance(inputs, Iterator) else item
            found = None if held is None else functools.partial(held.__getitem__, position)
            yield Entry(item, position, again=found)
