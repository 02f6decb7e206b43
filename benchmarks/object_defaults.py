"""The object estimators' defaults: AP, the time to fit, and the time to predict one image.

python benchmarks/object_defaults.py raccoon DATA/raccoon [--images 20] [--set model=resnet18]

It uses only public names, so that it also times an earlier version that is first on PYTHONPATH.
To compare recipes, --trial holds out training images and scores them instead of the validation
split. Times are process times. For "hit-uav", give the set's normal_xml folder.
"""

from __future__ import annotations

import argparse
import csv
import time
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from common import OURS, finish_imports, record, report, report_machine
from fitvision import Detector, PoseEstimator, Segmenter
from fitvision.datasets import load_voc, load_yolo
from object_sets import WORKLOADS

SETS = {  # each one's workload in the table, estimator and score
    "raccoon": ("Raccoons", Detector, "box AP"),
    "bccd": ("Blood cells", Detector, "box AP"),
    "facades": ("Facades", Segmenter, "mask AP"),
    "glue-tubes": ("Glue tubes", PoseEstimator, "keypoint AP"),
    "road-signs": ("Road signs", Detector, "box AP"),
    "hit-uav": ("HIT-UAV", Detector, "box AP"),
}


def read(name: str, folder: Path, split: str) -> tuple[Any, Any]:
    """Read "train" or "val"."""
    if name in WORKLOADS:
        return WORKLOADS[name].read(folder.parent, split)
    if name in ("road-signs", "aquarium"):
        return load_yolo(folder / "data.yaml", split)
    if name == "hit-uav":
        X, y = load_voc(folder, split)
        y[:] = [objects[objects.labels != "DontCare"] for objects in y]
        return X, y
    X, y = load_voc(folder)
    with open(folder / ("train_labels.csv" if split == "train" else "test_labels.csv")) as file:
        listed = {row["filename"] for row in csv.DictReader(file)}
    chosen = [Path(path).name in listed for path in X]
    return X[chosen], y[chosen]


def measure(options: argparse.Namespace) -> None:
    (X, y), held = (read(options.name, options.folder, split) for split in ("train", "val"))
    rows = np.random.default_rng(options.seed).permutation(len(X))
    if options.trial:
        held = X[rows[: options.trial]], y[rows[: options.trial]]
    rows = np.sort(rows[options.trial :][: options.images])
    given = {key: yaml.safe_load(value) for key, value in (p.split("=") for p in options.set)}
    workload, kind, score = SETS[options.name]
    model = kind(random_state=options.seed, **OURS | given)
    finish_imports()
    started = time.process_time()
    model.fit(X[rows], y[rows])
    fitted = time.process_time()
    figures = model.evaluate(*held)
    scored = time.process_time()
    model.predict(some := held[0][:40])
    each = 1000 * (time.process_time() - scored) / len(some)
    row = {score: figures["AP"], "predict ms": each, "seconds": fitted - started}
    report(options.name, **given, input=model.image_size_, epochs_run=model.n_iter_, **row)
    if options.side and not options.trial:
        record(workload, options.side, row, cpu_time=True)
    if options.save:
        model.save(options.save)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SETS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, help="train on this many, chosen at random")
    parser.add_argument("--trial", type=int, default=0, help="score this many training images")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", nargs="*", default=[], metavar="PARAMETER=VALUE")
    parser.add_argument("--side", help="record the figures in the table, under this name")
    parser.add_argument("--save", type=Path)
    report_machine("timm")
    measure(parser.parse_args())
