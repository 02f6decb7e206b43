"""The default estimators' scores under time limits, and the plan that each limit gets.

python benchmarks/time_limits.py raccoon DATA/raccoon --limits 60 0 900

A limit of 0 is a fit without one. Times are wall times, so leave each thread a core to itself.
To compare recipes, --trial holds out training images and scores them instead of the validation
split. It uses only public names, so that it also times an earlier version that is first on
PYTHONPATH.
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np

import label_maps
import object_defaults
import trashnet_split
from common import OURS, finish_imports, record, report, report_machine
from fitvision import Classifier, Detector, SemanticSegmenter

SETS = {  # each one's workload in the table, estimator and score
    "aquarium": ("Aquarium", Detector, "box AP"),
    "road-signs": ("Road signs", Detector, "box AP"),
    "raccoon": ("Raccoons", Detector, "box AP"),
    "bccd": ("Blood cells", Detector, "box AP"),
    "dubai": ("Dubai", SemanticSegmenter, "mean IoU"),
    "trashnet": ("TrashNet", Classifier, "accuracy"),
}


def read(name: str, folder: Path) -> tuple[Any, Any, Any, Any]:
    if name == "trashnet":
        return trashnet_split.split(folder)
    if name == "dubai":
        return *label_maps.parts(folder, range(1, 7)), *label_maps.parts(folder, range(7, 10))
    return *object_defaults.read(name, folder, "train"), *object_defaults.read(name, folder, "val")


def measure(options: argparse.Namespace, limit: int) -> None:
    X, y, X_test, y_test = read(options.name, options.folder)
    rows = np.random.default_rng(options.seed).permutation(len(X))
    if options.trial:
        X_test, y_test = X[rows[: options.trial]], y[rows[: options.trial]]
    rows = np.sort(rows[options.trial :][: options.images])
    workload, kind, score = SETS[options.name]
    model = kind(max_time=limit or None, random_state=options.seed, **OURS | {"verbose": 1})
    finish_imports()
    started = time.perf_counter()
    model.fit(X[rows], y[rows])
    fitted = time.perf_counter()
    if kind is Detector:
        metrics = model.evaluate(X_test, y_test)
        row = {score: metrics["AP"], "AP50": metrics["AP50"]}
    else:
        row = {score: model.score(X_test, y_test)}
    row |= {"predict ms": 1000 * (time.perf_counter() - fitted) / len(X_test)}
    row |= {"seconds": fitted - started}
    plan = {"network": model.model_.architecture.name, "input": model.image_size_}
    report(options.name, limit=limit, **plan, freeze=model.freeze_, epochs=model.n_iter_, **row)
    if options.save:
        model.save(options.save / f"{options.name}-{limit}")
    if not options.trial:
        some = f", {options.images:,} images" if options.images else ""
        side = options.side or (f"max_time={limit}" if limit else "no limit")
        record(f"{workload}{some}, by time", side, row)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SETS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--limits", type=int, nargs="+", default=[0])
    parser.add_argument("--images", type=int, help="train on this many, chosen at random")
    parser.add_argument("--trial", type=int, default=0, help="score this many training images")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--side", help="the row's name in the table, if not the limit")
    parser.add_argument("--save", type=Path, help="a folder for the models")
    report_machine("timm")
    arguments = parser.parse_args()
    for seconds in arguments.limits:
        measure(arguments, seconds)
