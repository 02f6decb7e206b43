"""Generated images in the layouts of the notebooks' data sets, for running without those.

Each function writes a temporary folder, and returns it with the parameters to train with. The
tests set FITVISION_QUICK, which gives a few images, a short run and no download.
"""

import json
import os
import tempfile
import warnings
from pathlib import Path

import numpy as np
from PIL import Image

from fitvision import Instances
from fitvision.datasets import make_shapes, write_coco, write_voc

QUICK = "FITVISION_QUICK" in os.environ
_FOLDER = tempfile.TemporaryDirectory()
_OF_OBJECTS = {"pretrained": False, "epochs": 1} if QUICK else {}
_NAMES = ("ring", "square", "triangle")


def _folder():
    print("The data set is not there, so generated images stand in for it.")
    return Path(tempfile.mkdtemp(dir=_FOLDER.name))


def _saved(pixels, file):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(file)
    return str(file)


def _shapes(folder, n, seed, names=_NAMES, suffix="png"):
    """Save images of shapes, and give their paths and objects, whose classes are ``names``."""
    X, y = make_shapes(4 if QUICK else n, 64 if QUICK else 128, random_state=0 if QUICK else seed)
    X[:, 0, 0] = seed  # a quick run's splits show the same shapes, and exact copies are not scored
    paths = [_saved(pixels, folder / f"{seed}_{i}.{suffix}") for i, pixels in enumerate(X)]
    for objects in y:
        objects.labels = np.array([names[_NAMES.index(label)] for label in objects.labels])
    return paths, y


def waste():
    folder = _folder()
    X, y = make_shapes(40 if QUICK else 200, 32 if QUICK else 96, max_objects=1, random_state=0)
    for index, (pixels, objects) in enumerate(zip(X, y, strict=True)):
        _saved(pixels, folder / objects.labels[0] / f"{index}.png")
    return folder, {"model": "cnn", "pretrained": False, "image_size": 8} if QUICK else {}


def cells():
    folder = _folder()
    for seed, (split, n) in enumerate({"train": 60, "val": 20, "test": 20}.items()):
        paths, y = _shapes(folder / "drawn", n, seed, ("RBC", "Platelets", "WBC"))
        write_voc(paths, [Instances(o.boxes, o.labels) for o in y], folder / "voc", split)
    # Choosing a threshold needs a model that finds something.
    tiny = {"model": "yunet-n", "epochs": 30, "lr": 0.02, "augment": None, "precise_bn": 1}
    return folder / "voc", tiny if QUICK else {}


def unlabelled_cells():
    """Also give the images of a round, and the keys of the command and of the student."""
    folder = _folder()
    X, y = make_shapes(23 if QUICK else 120, 32 if QUICK else 128, random_state=0)
    paths = [_saved(pixels, folder / "drawn" / f"{i}.png") for i, pixels in enumerate(X)]
    for split, rows in (("train", slice(len(X) // 7, None)), ("test", slice(len(X) // 7))):
        write_voc(
            paths[rows], [Instances(o.boxes, o.labels) for o in y[rows]], folder / "voc", split
        )
    if not QUICK:
        return folder / "voc", 8, "verbose=0", {}
    warnings.filterwarnings("ignore", ".* above conf=0 ")  # at which an untrained model drafts
    keys = "model=yunet-n pretrained=false epochs=1 conf=0 max_detections=2 verbose=0"
    return folder / "voc", 4, keys, {"model": "yunet-n", "tile_size": None, **_OF_OBJECTS}


def cells_for_yolo():
    return cells()[0], {"epochs": 1, "imgsz": 64} if QUICK else {"epochs": 20, "imgsz": 128}


def facades():
    folder = _folder()
    for seed, (split, n) in enumerate({"train": 60, "valid": 20}.items()):
        paths, y = _shapes(folder / split, n, seed, ("vegetation", "facade", "window"))
        y = [Instances(labels=o.labels, masks=o.masks) for o in y]
        write_coco(paths, y, folder / split / "_annotations.coco.json")
    return folder, _OF_OBJECTS


def tubes():
    folder = _folder()
    for seed, (split, n) in enumerate({"train": 60, "test": 20}.items()):
        paths, y = _shapes(folder / split / "images", n, seed, suffix="jpg")
        (folder / split / "annotations").mkdir()
        for path, objects in zip(paths, y, strict=True):
            labels = {
                "bboxes": objects.boxes.tolist(),
                "keypoints": objects.keypoints[:, :2].tolist(),
            }
            file = folder / split / "annotations" / f"{Path(path).stem}.json"
            file.write_text(json.dumps(labels))
    return folder, _OF_OBJECTS


def characters():
    folder, rng = _folder(), np.random.default_rng(0)
    for part in (1, 2):
        for character in range(4 if QUICK else 30):
            pattern = np.kron(rng.random((7, 7)) > 0.6, np.ones((5, 5)))
            place = folder / f"images_background_small{part}" / f"script{part}" / str(character)
            for writer in range(1, 5 if QUICK else 11):
                pixels = np.roll(pattern, rng.integers(-2, 3, 2), (0, 1)) * 200
                pixels = np.uint8(pixels + rng.integers(0, 55, pixels.shape))
                _saved(pixels, place / f"{character:04}_{writer:02}.png")
    return folder, {"epochs": 1 if QUICK else 5}


def spindle():
    folder, rng = _folder(), np.random.default_rng(0)
    (folder / "label").mkdir()
    for place in range(4):
        for scan in range(14):
            name = f"01_{scan:012}_{place:06}_000_crop_2"
            pixels = np.uint8(120 + 40 * np.sin(np.arange(96) / 4) + rng.normal(0, 5, (48, 96)))
            if size := max(2 * (scan - 9), 0):
                pixels[20 : 22 + size, 15 * place + 10 : 15 * place + 12 + size] = 10
                (folder / "label" / f"{name}.json").touch()
            _saved(pixels, folder / "data" / f"{name}.jpg")
    return folder, {"model": "cnn"} if QUICK else {}
