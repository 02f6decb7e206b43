"""Saving labels: words in place of any, chosen images beside random ones, and masks from boxes.

python benchmarks/few_labels.py words raccoon DATA/raccoon WORK [--seeds 0 1] [--record]
python benchmarks/few_labels.py chosen trashnet|bccd DATA/NAME WORK
python benchmarks/few_labels.py masks facades DATA/facades WORK

The true labels stand in for the person. WORK keeps the frozen features, which all seeds share.
"""

from __future__ import annotations

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import time_limits
from common import OURS, record, report, report_machine
from fitvision import Classifier, Detector, Instances, Segmenter
from fitvision.annotation import masks_from_boxes, suggest_images

Split = tuple[np.ndarray, np.ndarray]
Models = Iterator[tuple[str, Any]]
POOL = 1000  # images, which each seed draws from a larger training split
SETS = {  # each one's workload in the table, and score
    "raccoon": ("Raccoons, no labels", "box AP"),
    "trashnet": ("TrashNet, chosen images", "accuracy"),
    "bccd": ("Blood cells, chosen images", "box AP"),
    "facades": ("Facades, from boxes", "mask AP"),
}


def words(train: Split, seed: int, usual: dict[str, Any]) -> Models:
    teacher = Detector.from_text(["raccoon"], **usual)
    yield "`from_text`", teacher
    yield (
        "default, taught by that",
        teacher.distill(train[0], model="auto", random_state=seed, **usual),
    )


def chosen(train: Split, seed: int, usual: dict[str, Any]) -> Models:
    """Choose in two rounds, the second with the first's model."""
    rows = np.random.default_rng(seed).permutation(len(train[0]))[:POOL]
    X, y = train[0][rows], train[1][rows]
    kind, n = (Detector, 20) if isinstance(y[0], Instances) else (Classifier, 60)
    known, model = np.zeros(0, int), None
    for _ in range(2):
        partly = np.where(np.isin(np.arange(len(y)), known), y, None)
        options = {"estimator": model, "random_state": seed, "memory": usual["memory"]}
        known = np.r_[known, suggest_images(X, n // 2, y=partly, **options)]
        model = kind(random_state=seed, **usual).fit(X[known], y[known])
    yield f"{n} chosen", model
    for count in (n, 2 * n):
        yield f"{count} at random", kind(random_state=seed, **usual).fit(X[:count], y[:count])


def masks(train: Split, seed: int, usual: dict[str, Any]) -> Models:
    boxes = [Instances(truth.boxes, truth.labels) for truth in train[1]]
    y = masks_from_boxes(train[0], boxes, **usual)
    yield "`masks_from_boxes`", Segmenter(random_state=seed, **usual).fit(train[0], y)


def measure(options: argparse.Namespace) -> None:
    X, y, *held = time_limits.read(options.name, options.folder)
    job, scores = JOBS[options.job], defaultdict(list)
    workload, score = SETS[options.name]
    for seed in options.seeds:
        for side, model in job((X, y), seed, {"memory": options.work, **OURS}):
            scores[side].append(model.score(*held))
            report(options.name, side=side, seed=seed, score=scores[side][-1])
    for side in scores if options.record else ():
        record(workload, side, {score: scores[side]}, cpu_time=True)


JOBS = {job.__name__: job for job in (words, chosen, masks)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("name", choices=SETS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--record", action="store_true", help="keep the figures for the table")
    report_machine("transformers")
    measure(parser.parse_args())
