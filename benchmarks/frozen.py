"""The default Classifier on photos beside skorch: in float32 and int8, and with memory=.

python benchmarks/frozen.py DATA/trashnet

Times are the process's CPU seconds. To compare with an earlier commit, run ``--only float32`` with
that commit's package on PYTHONPATH.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import timm  # noqa: F401 (so that no fit pays for the import)
from sklearn.model_selection import StratifiedKFold, cross_val_predict

import photos
import trashnet_split
from common import finish_imports, record, report, report_machine
from fitvision import Classifier, load
from fitvision.metrics import evaluate_objects

PRECISIONS = ("float32", "int8")
SIDES = {"float32": "fitvision", "int8": "fitvision, int8", "fast": "fitvision, fast"}


def spent(job: Callable[..., Any], *args: Any, **options: Any) -> tuple[float, Any]:
    """Give the CPU seconds that a call takes, and its result."""
    started = time.process_time()
    result = job(*args, **options)
    return time.process_time() - started, result


def fit_and_predict(name: str, data: Path, **parameters: Any) -> tuple[Classifier, float]:
    *train, X, y = trashnet_split.split(data)
    clf = Classifier(device="cpu", random_state=0, verbose=0, **parameters)
    fit, _ = spent(clf.fit, *train)
    predict, predicted = spent(clf.predict, X)
    figures = {"accuracy": np.mean(predicted == y), "seconds to predict": predict, "seconds": fit}
    report(name, input=clf.image_size_, **figures)
    if name in SIDES:
        record("TrashNet", SIDES[name], figures, cpu_time=True)
    return clf, fit


def peer(data: Path) -> None:
    found = photos.with_skorch(data, None, 0)
    report("skorch", **found)
    times = {"seconds to predict": found["predict_cpu"], "seconds": found["fit_cpu"]}
    record("TrashNet", "skorch", {"accuracy": found["score"], **times}, cpu_time=True)


def with_memory(data: Path, folder: str) -> None:
    clf, first = fit_and_predict("float32 with memory", data, precision="float32", memory=folder)
    X, y, _, _ = trashnet_split.split(data)
    second, _ = spent(clf.fit, X, y)
    report("a second fit", seconds=second, share_of_first=second / first)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    seconds, _ = spent(cross_val_predict, clf, X, y, cv=folds)
    # On an empty folder, the folds would do the first fit's work once more at the most.
    report("five folds", seconds=seconds, fits_with_the_first=1 + seconds / first)
    report("on disk", mib=sum(file.stat().st_size for file in Path(folder).iterdir()) / 2**20)


def detection(model: Path, data: Path) -> None:
    """Have the two precisions take turns, since the machine's speed drifts."""
    from fitvision.datasets import load_dataset  # which earlier commits lack

    detector, (X, y) = load(model, device="cpu", verbose=0), load_dataset(data, "test")
    seconds = dict.fromkeys(("float32", "int8"), 0.0)
    found: dict[str, list[Any]] = {precision: [] for precision in seconds}
    detector.set_params(conf=0.001, precision="int8").predict(X[:1])
    for start in range(0, len(X), 8):
        for precision in seconds:
            detector.set_params(precision=precision)
            taken, objects = spent(detector.predict, X[start : start + 8])
            seconds[precision] += taken
            found[precision] += list(objects)
    for precision, objects in found.items():
        score = evaluate_objects(y, objects)["AP"]
        report(f"detection in {precision}", predict=seconds[precision], score=score)


def main() -> None:
    parts = [*PRECISIONS, "memory", "fast", "skorch"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train/<class> and val/<class>")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--detector", type=Path, help="time this saved one on data's test split")
    parser.add_argument("--save", type=Path, help="a folder for the fast classifier")
    args = parser.parse_args()
    report_machine()
    finish_imports()
    if args.detector:
        return detection(args.detector, args.data)
    for name in args.only:
        if name in PRECISIONS:
            fit_and_predict(name, args.data, precision=name)
        elif name == "skorch":
            peer(args.data)
        elif name == "fast":
            clf, _ = fit_and_predict(name, args.data, model=name)
            if args.save:
                clf.save(args.save)
        else:
            with tempfile.TemporaryDirectory() as folder:
                with_memory(args.data, folder)


if __name__ == "__main__":
    main()
