"""COCO's JSON format: boxes, polygons, run lengths, crowds and keypoints."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fitvision.checkpoint.journal import replace_file
from fitvision.datasets.annotations import Collector, Size, class_list, class_name, labelled_files
from fitvision.datasets.decoding import MAX_PIXELS
from fitvision.datasets.documents import read_json
from fitvision.structures import Instances, masks
from fitvision.structures.instances import with_room

_Path = str | os.PathLike[str]


@contextmanager
def _blaming(where: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{where} lacks {error}.") from None
    except (ValueError, TypeError, AttributeError, IndexError, OverflowError) as error:
        raise ValueError(f"{where} is malformed: {error}") from None


def _key(identifier: Any) -> str:
    """Match 7, 7.0 and "7"."""
    whole = isinstance(identifier, float) and identifier.is_integer()
    return str(int(identifier) if whole else identifier)


def _by_id(file: Path, content: Any, section: str) -> dict[str, Any]:
    with _blaming(str(file)):
        entries = list(content[section])
    found = {}
    for position, entry in enumerate(entries):
        with _blaming(f"{file}, {section}[{position}]"):
            if _key(entry["id"]) in found:
                raise ValueError(f"the id {entry['id']} is used twice.")
            found[_key(entry["id"])] = entry
    return found


def _mirror_images(names: list[str]) -> list[int] | None:
    """Pair keypoints whose names differ by "left" and "right"."""
    names = [str(name).lower() for name in names]
    swapped = ["left".join(p.replace("left", "right") for p in n.split("right")) for n in names]
    if swapped == names or len(set(names)) < len(names) or set(swapped) != set(names):
        return None
    return [names.index(name) for name in swapped]


def _pose_of(categories: dict[str, Any]) -> dict[str, Any]:
    posed = next((c for c in categories.values() if c.get("keypoints")), None)
    if posed is None:
        return {}
    bones = np.array(posed.get("skeleton") or [], int).reshape(-1, 2)
    first = min(bones.min(initial=1), 1)  # COCO counts from 1, and some tools from 0
    return {"flip_idx": _mirror_images(posed["keypoints"]), "skeleton": bones - first}


def _object(entry: dict[str, Any], size: Size, n_points: int, with_masks: bool) -> dict[str, Any]:
    """Read one annotation. In a set with masks, an object without one gets its box."""
    shape = entry.get("segmentation") or []
    if isinstance(shape, list):
        pieces = [shape] if shape and not isinstance(shape[0], list) else shape
        shape = [piece for piece in pieces if len(piece) >= 6]
    points = entry.get("keypoints") or [0] * 3 * n_points
    if len(points) != 3 * n_points:
        raise ValueError(f"it has {len(points)} keypoint values, not {n_points} × 3.")
    corners = None
    if entry.get("bbox") or not (shape or any(points)):
        x, y, width, height = map(float, entry["bbox"])
        right, bottom = x + max(width, 0), y + max(height, 0)
        corners = [[x, y, right, bottom]]
        shape = shape or [[x, y, right, y, right, bottom, x, bottom]]
    one = Instances(
        corners,
        masks=[shape] if with_masks else None,
        keypoints=np.reshape(points, (1, -1, 3)) if n_points else None,
        image_size=size,
    )
    one, area = with_room(one, size, flat_only=True), entry.get("area")
    return {
        "boxes": one.boxes[0],
        "masks": one._shapes and one._shapes[0],
        "keypoints": None if one.keypoints is None else one.keypoints[0],
        "iscrowd": int(entry.get("iscrowd") or 0),
        "area": float(np.prod(one.boxes[0, 2:] - one.boxes[0, :2]) if area is None else area),
        "scores": float(entry.get("score", 1)),
    }


def _picture_folder(file: Path, first: str) -> Path:
    split = file.stem.rpartition("_")[2]
    beside, above = file.parent, file.parent.parent
    usual = [beside, beside / "images", above / split, above / "images" / split, above / "images"]
    return next((folder for folder in [*usual, above] if (folder / first).is_file()), beside)


def load_coco(json_file: _Path, images: _Path | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Read a COCO annotation file.

    Labels are the categories' names, so two ids with one name are one class.

    Parameters
    ----------
    json_file : path
        The annotations.
    images : path, optional
        The pictures' folder. By default they are looked for beside the file, in ``images``, and
        in the folder that its name ends with, such as ``../val2017``.

    Returns
    -------
    X : ndarray of str objects
        The pictures' paths, in the file's order.
    y : ndarray of Instances
        With ``iscrowd`` and ``area``; and with masks, keypoints or scores if the file has any.

    Examples
    --------
    >>> from fitvision.datasets import load_coco
    >>> X, y = load_coco("annotations/instances_val2017.json")  # doctest: +SKIP
    """
    file = Path(json_file).expanduser().absolute()
    content = read_json(file)
    if not isinstance(content, dict):
        raise ValueError(f"{file} is no COCO data set, which has images, annotations, categories.")
    pictures, categories = (_by_id(file, content, name) for name in ("images", "categories"))
    with _blaming(str(file)):
        entries = list(content["annotations"])
        names = {key: class_name(category.get("name")) for key, category in categories.items()}
        pose = _pose_of(categories)
        n_points = next((len(e["keypoints"]) // 3 for e in entries if e.get("keypoints")), 0)
        present = {"masks": any(e.get("segmentation") for e in entries), "keypoints": n_points}
        present["scores"] = any("score" in entry for entry in entries)
    fields = ["boxes", "iscrowd", "area", *(name for name, there in present.items() if there)]
    collector, by_picture = Collector(file), defaultdict(list)
    for position, entry in enumerate(entries):
        where = f"annotations[{position}]"
        with _blaming(f"{file}, {where}"):
            for name, known in (("image_id", pictures), ("category_id", names)):
                if _key(entry[name]) not in known:
                    raise ValueError(f"its {name} {entry[name]} is not listed.")
            by_picture[_key(entry["image_id"])].append((where, entry))
    folder = None if images is None else Path(images).expanduser().absolute()
    for key, picture in pictures.items():
        with _blaming(f"{file}, image {key}"):
            name = picture["file_name"].replace("\\", "/")
            size = int(picture["height"]), int(picture["width"])
            if min(size) < 1 or size[0] * size[1] > MAX_PIXELS:
                raise ValueError(f"its size {size} is not within 1 to {MAX_PIXELS:,} pixels.")
        objects = []
        for where, entry in by_picture[key]:
            with _blaming(f"{file}, {where}"):
                objects.append(_object(entry, size, n_points, bool(present["masks"])))
        columns: dict[str, Any] = {field: [one[field] for one in objects] for field in fields}
        if n_points:
            columns.update(pose, keypoints=np.reshape(columns["keypoints"], (-1, n_points, 3)))
        labels = np.array([names[_key(entry["category_id"])] for _, entry in by_picture[key]], str)
        with _blaming(f"{file}, image {key}"):
            found = Instances(labels=labels, image_size=size, **columns)
        folder = folder or _picture_folder(file, name)
        places, path = [where for where, _ in by_picture[key]], os.path.normpath(folder / name)
        collector.add_in_pixels(path, found, places, f"{file}, image {key},")
    return collector.result('its "annotations"')


def _entry(found: Instances, index: int, size: Size) -> dict[str, Any]:
    x1, y1, x2, y2 = found.boxes[index].tolist()
    entry: dict[str, Any] = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
    entry["iscrowd"] = int(found.iscrowd is not None and found.iscrowd[index])
    if found._shapes is not None:
        shape = found._shapes[index]
        polygons = isinstance(shape, list) and [piece.ravel().tolist() for piece in shape]
        entry.update(segmentation=polygons or masks.run_lengths(shape, size))
        entry.update(area=float(masks.areas([masks.run_lengths(shape, size)])[0]))
    if found.area is not None:
        entry["area"] = float(found.area[index])
    if found.keypoints is not None:
        points = found.keypoints[index]
        entry.update(keypoints=points.ravel().tolist(), num_keypoints=int((points[:, 2] > 0).sum()))
    if found.scores is not None:
        entry["score"] = float(found.scores[index])
    return entry


def _pose_entry(found: Instances) -> dict[str, Any]:
    """Describe the keypoints. Their names are the format's only way to say which are paired."""
    assert found.keypoints is not None
    flips = range(found.keypoints.shape[1]) if found.flip_idx is None else found.flip_idx.tolist()
    names = [
        f"point_{i}" if i == j else f"{'left' if i < j else 'right'}_point_{min(i, j)}"
        for i, j in enumerate(flips)
    ]
    return {
        "keypoints": names,
        "skeleton": [] if found.skeleton is None else (found.skeleton + 1).tolist(),
    }


def write_coco(X: Any, y: Any, json_file: _Path, *, classes: Sequence[Any] | None = None) -> None:
    """Write labels or predictions as a COCO annotation file, atomically.

    Parameters
    ----------
    X : sequence of paths
        The pictures. They are named relative to the file, and not copied.
    y : sequence of Instances or dict
        Each picture's objects.
    json_file : path
        The file to write.
    classes : sequence, optional
        The categories, numbered from 1. By default the labels in ``y``, sorted.

    Examples
    --------
    >>> import tempfile
    >>> from fitvision import Instances
    >>> from fitvision.datasets import load_coco, write_coco
    >>> file = tempfile.mkdtemp() + "/labels.json"
    >>> write_coco(["a.jpg"], [Instances([[1, 2, 5, 9]], ["cat"], image_size=(10, 10))], file)
    >>> load_coco(file)[1][0].boxes
    array([[1., 2., 5., 9.]])
    """
    file, rows = Path(json_file).expanduser().absolute(), labelled_files(X, y)
    numbers = {name: number for number, name in enumerate(class_list(rows, classes), 1)}
    posed = next((f for _, f, _ in rows if len(f) and f.keypoints is not None), None)
    pose = {} if posed is None else _pose_entry(posed)
    pictures: list[dict[str, Any]] = []
    entries: list[dict[str, Any]] = []
    for number, (path, found, size) in enumerate(rows, 1):
        name = Path(os.path.relpath(path, file.parent)).as_posix()
        pictures.append({"id": number, "file_name": name, "height": size[0], "width": size[1]})
        for index, label in enumerate(found.labels.tolist()):
            ids = {"id": len(entries) + 1, "image_id": number, "category_id": numbers[str(label)]}
            entries.append(ids | _entry(found, index, size))
    categories = [{"id": number, "name": name, **pose} for name, number in numbers.items()]
    text = json.dumps(
        {"info": {}, "images": pictures, "annotations": entries, "categories": categories}
    )
    replace_file(file, lambda temporary: temporary.write_text(text, "utf-8"))
