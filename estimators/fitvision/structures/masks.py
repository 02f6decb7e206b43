"""Masks in compact form: COCO's run lengths, or polygons."""

from __future__ import annotations

from typing import Any

import numpy as np

# Run lengths as {"size": [height, width], "counts": text}, or pieces of (points, 2) as x and y.
Shape = dict[str, Any] | list[np.ndarray]


def _codec() -> Any:
    from faster_coco_eval.core import mask

    return mask


def _as_text(rle: dict[str, Any]) -> dict[str, Any]:
    counts = rle["counts"]
    text = counts.decode("ascii") if isinstance(counts, bytes) else counts
    return {"size": [int(side) for side in rle["size"]], "counts": text}


def encode(mask: np.ndarray) -> dict[str, Any]:
    """Give the run lengths of an (H, W) mask."""
    return _as_text(_codec().encode(np.asfortranarray(mask, np.uint8)[:, :, None])[0])


def checked_runs(rle: dict[str, Any], size: tuple[int, int]) -> dict[str, Any]:
    """Check that run lengths, packed or listed, fill an image of this size, and pack them."""
    if tuple(rle["size"]) != size:
        raise ValueError(f"its mask has size {tuple(rle['size'])}, and the image {size}")
    counts = rle["counts"]
    runs = counts if isinstance(counts, list) else _unpacked(_as_text(rle)["counts"])
    if min(runs, default=0) < 0 or sum(runs) != size[0] * size[1]:
        raise ValueError("its mask's run lengths do not add up to the image")
    return _as_text(_codec().frPyObjects(rle, *size) if isinstance(counts, list) else rle)


def _unpacked(text: str) -> list[int]:
    """Read COCO's packing: signed 5-bit groups, each run from the third on as a difference."""
    runs: list[int] = []
    value = shift = 0
    for code in (ord(character) - 48 for character in text):
        if not 0 <= code < 64 or shift > 35:
            return [-1]
        value, shift = value | (code & 31) << shift, shift + 5
        if not code & 32:
            value -= (1 << shift) * bool(code & 16)
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return [-1] if shift else runs


def run_lengths(shape: Shape, size: tuple[int, int]) -> dict[str, Any]:
    """Give any shape as run lengths. Pieces are united; within one, overlaps make holes."""
    if isinstance(shape, dict):
        return shape
    if not shape:
        return checked_runs({"size": size, "counts": [size[0] * size[1]]}, size)
    pieces = _codec().frPyObjects([piece.ravel().tolist() for piece in shape], *size)
    return _as_text(_codec().merge(pieces))


def decode(shape: Shape, size: tuple[int, int]) -> np.ndarray:
    """Give the (H, W) boolean mask."""
    return _codec().decode([run_lengths(shape, size)])[:, :, 0].astype(bool)


def area(shape: Shape, size: tuple[int, int]) -> float:
    """Count the mask's pixels."""
    return float(_codec().area([run_lengths(shape, size)])[0])


def extent(shape: Shape) -> np.ndarray:
    """Give the enclosing box, (x1, y1, x2, y2)."""
    if isinstance(shape, dict):
        x, y, width, height = _codec().toBbox([shape])[0]
        return np.array([x, y, x + width, y + height])
    points = np.concatenate(shape) if shape else np.zeros((1, 2))
    return np.concatenate([points.min(0), points.max(0)])


def outline(mask: np.ndarray) -> np.ndarray:
    """Give one polygon that fills exactly ``mask``, holes and separate pieces included.

    It runs along pixel edges, and reaches each further ring over a path that it then retraces.
    """
    padded = np.pad(mask, 1)
    ys, xs = np.nonzero(padded[:-1, :-1] ^ padded[:-1, 1:] ^ padded[1:, :-1] ^ padded[1:, 1:])
    # Corners pair up along each row, as 2k and 2k + 1, and likewise along each column.
    by_column = np.lexsort((ys, xs))
    vertical = np.empty(len(xs), int)
    vertical[by_column] = by_column[np.arange(len(xs)) ^ 1]
    path, starts, seen = [], [], np.zeros(len(xs), bool)
    for start in range(0, len(xs), 2):
        if not seen[start]:
            corner = start
            while not seen[corner]:
                seen[[corner, corner ^ 1]] = True
                path += [corner, corner ^ 1]
                corner = int(vertical[corner ^ 1])
            path.append(start)
            starts.append(start)
    path = path[:-1] if len(starts) == 1 else path + starts[-2:0:-1]
    return np.stack([xs[path], ys[path]], axis=1).astype(float)
