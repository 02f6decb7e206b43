"""Any X that a user gives, as either one array or a sequence of images."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Hashable, Iterator, Sequence, Sized
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from fitvision._data import records
from fitvision._data.errors import UnreadableImageError
from fitvision._data.images.arrays import (
    as_nchw,
    check_finite,
    chunks_of,
    from_tensor,
    is_opaque,
    real,
)
from fitvision._data.images.kinds import is_file, is_path, looks_like_image, names_image
from fitvision._data.images.sequences import ImageSequence
from fitvision._data.images.spec import READER, InputSpec, Survey, family_of, has_fractions, is_dim
from fitvision._data.torch_datasets import DatasetInputs, inputs_of, labels_of
from fitvision._utils.messages import warn
from fitvision._utils.without_torch import is_tensor, is_torch_data

if TYPE_CHECKING:
    from fitvision._data.images.transforms import Step

Samples = np.ndarray | ImageSequence  # an array is (N, features) or (N, C, H, W)


def _are_pairs(X: object) -> bool:
    """Recognise ``(image, label, ...)`` items, which a splitter makes of a Dataset."""
    first = X[0] if isinstance(X, list) and X else None
    if records.is_record(first):
        return True
    if not (isinstance(first, tuple) and len(first) > 1):
        return False
    image, label = first[:2]
    if isinstance(image, np.ndarray) or is_tensor(image):
        return image.ndim > np.ndim(from_tensor(label))
    return isinstance(image, Image.Image) or names_image(image)


def _is_lazy_column(X: object) -> bool:
    """Recognise a sequence that decodes its images as they are read, as Hugging Face's does."""
    if not isinstance(X, Sequence) or isinstance(X, list | tuple):
        return False
    return len(X) > 0 and _is_encoded(X[0])


def listed(X: Any) -> Any:
    """Turn a generator, such as ``Path.glob()``, into a list, so that it can be read twice."""
    return list(X) if isinstance(X, Iterator) else X


def as_several(X: Any) -> Any:
    """Put one image in a list, where it cannot be anything else: a PIL image, or a file's path."""
    is_one_file = is_path(X) and looks_like_image(X) and (os.path.isfile(X) or "*" not in str(X))
    return [X] if is_one_file or isinstance(X, Image.Image) else X


def labels_within(X: Any) -> np.ndarray | None:
    """Give the labels that X itself carries, if it is a Dataset or a list of its items."""
    if _are_pairs(X) and not records.is_record(X[0]):
        warn(
            "X is a list of a Dataset's items. If a search made it, that read every image and "
            "did not stratify: pass it `*fitvision.datasets.from_dataset(dataset)` instead."
        )
    has_labels = is_torch_data(X, "Dataset") or records.is_table(X) or _are_pairs(X)
    return labels_of(X) if has_labels else None


def as_samples(X: object, layout: str, name: str = "X", channels: int | None = None) -> Samples:
    """Check X and sort it into one of the two forms, reading no image."""
    if type(X) is np.ndarray and X.ndim > 2:
        return _as_array(X, layout, name, channels)
    if _is_encoded(X):
        raise TypeError(
            f"{name} must hold many images. For one, pass [image]; for a labelled folder, "
            "use fitvision.datasets.load_dataset; for a folder or a video, use predict_iter."
        )
    X = without_labels(X)
    if isinstance(X, list | tuple) and not X:
        raise ValueError(f"{name} has no samples. If it came from a generator, that was used up.")
    if isinstance(X, DatasetInputs) and len(X):
        lazy = ImageSequence(X, layout)
        if not lazy.holds_rows():
            return lazy
        X = [X[index] for index in range(len(X))]
    X = _stacked(X, name)
    if isinstance(X, np.ndarray) and X.ndim == 1 and _holds_images(X):
        return ImageSequence(X, layout)
    return _as_array(X, layout, name, channels)


def without_labels(X: Any) -> object:
    """Take the inputs out of a Dataset, a list of its items, a generator or a tensor."""
    if is_torch_data(X, "Dataset", "DataLoader") or records.is_table(X) or _is_lazy_column(X):
        return inputs_of(X)
    if _are_pairs(X):
        return [records.as_tuple(item)[0] for item in X]
    if not (isinstance(X, Sized) or hasattr(X, "__array__")) and hasattr(X, "__iter__"):
        return list(X)  # a generator, such as Path.glob()
    return from_tensor(X)


def _stacked(X: Any, name: str) -> object:
    """Stack a sequence whose items agree in shape and dtype; else give it as a 1-D array."""
    if hasattr(X, "columns"):
        if X.shape[1] > 1 and any(map(names_image, np.asarray(X[:1]).ravel())):
            raise ValueError(f"{name} has paths among other columns. Pass that column alone.")
        column = np.asarray(X)[:, 0] if X.shape[1] == 1 else None
        return column if column is not None and _holds_images(column) else X
    if isinstance(X, list | tuple):
        return _stacked_items(X, name)
    if hasattr(X, "tocsr") or not hasattr(X, "__array__"):  # the first is a sparse matrix
        return X
    array = np.asarray(X)
    if array.dtype.kind not in "OU":
        return array
    if array.shape[1:] == (1,) and len(array) and names_image(array[0, 0]):
        return array[:, 0]
    return _stacked_items(array, name) if array.ndim == 1 else array


def _stacked_items(X: Sequence[object] | np.ndarray, name: str) -> np.ndarray:
    items = np.empty(len(X), dtype=object)
    for index, item in enumerate(X):
        items[index] = np.asarray(item) if isinstance(item, list | tuple) else from_tensor(item)
    if any(map(_is_encoded, items)):
        return items
    shapes = [np.shape(item) for item in items]
    if shapes and len(shapes[0]) >= 2:
        dtypes = {getattr(item, "dtype", None) for item in items}
        if len(set(shapes)) > 1 or len(dtypes) > 1:
            return items
    for row, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise ValueError(
                f"Row {row} of {name} has shape {shape}, and row 0 has {shapes[0]}. "
                "Every row needs the same features."
            )
    return np.array(items.tolist())


def _is_encoded(item: object) -> bool:
    return is_file(item) or isinstance(item, Image.Image)


def _holds_images(column: np.ndarray) -> bool:
    return column.dtype.kind in "OU" and any(
        _is_encoded(item) or np.ndim(item) > 1 for item in column
    )


def _as_array(X: object, layout: str, name: str, channels: int | None) -> np.ndarray:
    if not (isinstance(X, np.ndarray) and X.ndim > 2):
        from sklearn.utils import check_array

        rows = check_array(X, ensure_all_finite=False, input_name=name)
        array = real(rows, name)
    elif X.ndim > 4 or not X.size:
        raise ValueError(
            f"{name} has shape {X.shape}. Give at least one sample, as rows (N, features) or as "
            "images (N, H, W), (N, H, W, C) or (N, C, H, W)."
        )
    else:
        array = as_nchw(real(X, name), layout, channels)
    check_finite(array, name)
    return array


def survey(samples: Samples, reader: int = READER) -> Survey:
    """Find the shape, kind and range of the samples."""
    if isinstance(samples, ImageSequence):
        return replace(samples, reader=reader).survey()
    highest = samples.max(axis=tuple(range(1, samples.ndim)))
    return Survey(
        samples.shape[1:],
        family_of(samples.dtype),
        float(samples.min()),
        float(highest.max()),
        opaque=is_opaque(samples, 1),
        continuous=any(has_fractions(samples[chunk]) for chunk in chunks_of(samples)),
        has_dim=is_dim(highest),
    )


def sizes_of(samples: Samples, name: str) -> list[tuple[int, int] | None]:
    """Give each image's (height, width); ``None`` if it is unreadable, which loading reports."""
    if isinstance(samples, np.ndarray):
        if samples.ndim != 4:
            raise ValueError(f"{name} has shape {samples.shape}. Give images; for one, [image].")
        return [(samples.shape[2], samples.shape[3])] * len(samples)
    sizes: list[tuple[int, int] | None] = [None] * len(samples)
    for index in range(len(samples)):
        with suppress(UnreadableImageError):
            sizes[index] = samples.size(index)
    return sizes


def keys_of(samples: Samples, spec: InputSpec) -> list[Hashable] | None:
    """Name each sample by what decides its pixels under ``spec``; not if user code has a say."""
    if isinstance(samples, np.ndarray):
        how = samples.shape[1:], samples.dtype.str, spec.shape
        divisors = np.broadcast_to(spec.divisors_for(samples), len(samples)).tolist()
        return [
            ((*how, divisor), hashlib.sha1(sample.tobytes()).digest())
            for sample, divisor in zip(samples, divisors, strict=True)
        ]
    keys = [samples.key(index, spec) for index in range(len(samples))]
    return None if None in keys else keys


def with_transform(samples: Samples, transform: Step | None, *, training: bool = True) -> Samples:
    """Attach a per-sample transform, or take it off with ``None``. See :class:`ImageSequence`."""
    if isinstance(samples, ImageSequence):
        return ImageSequence(samples.items, samples.layout, transform, training=training)
    if transform is None:
        return samples
    if samples.ndim == 2:
        raise ValueError(
            "transform works on images, and X has feature rows. Reshape X to images, or put a "
            "scikit-learn transformer before this estimator in a Pipeline."
        )
    return ImageSequence(samples, "NCHW", transform, training=training)


def refuse_single_image(X: object, spec: InputSpec, name: str, *, grey: bool) -> None:
    """Keep one colour image from being taken for many grey ones. ``grey`` describes fit's."""
    shape = tuple(getattr(X, "shape", ()))
    if len(shape) == 3 and (
        (shape[2] <= 4 and shape[1:] != spec.size) or (shape[0] == spec.shape[0] > 1 and not grey)
    ):
        raise ValueError(
            f"{name} has shape {shape}, which looks like one image. Pass [image]; or if these are "
            f"{shape[0]} grey images, set layout='NHW'."
        )
