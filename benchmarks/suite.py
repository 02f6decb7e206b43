"""Run every workload beside its peers, and record its rows for the table in the docs.

Each finished run is kept in the work folder, so the suite goes on where it stopped.
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
import json
import os
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import objects
import searches
import small_images as small
from common import FASHION_MNIST, OURS, alone, machine, record, report
from fitvision import Classifier
from object_sets import WORKLOADS as OBJECT_SETS

_PACKAGES = {"skorch": "skorch", "Lightning": "lightning", "Ultralytics": "ultralytics"}


@dataclass(frozen=True)
class Turn:
    """What a side is told: where things are, its seed, and the first peer's median time."""

    args: argparse.Namespace
    seed: int
    peer_seconds: float

    @property
    def work(self) -> Path:
        return self.args.work / f"seed{self.seed}" if self.seed else self.args.work


Side = Callable[[Turn], dict[str, Any]]


def _same_network(network: small.Network) -> dict[str, Side]:
    return {
        "skorch": lambda t: alone(small.with_skorch, t.args.fashion, network, 3, t.seed),
        "Lightning": lambda t: alone(small.with_lightning, t.args.fashion, network, 3, t.seed),
        "fitvision": lambda t: _classifier(t, small.same_recipe(network, 3, t.seed)),
    }


def _classifier(turn: Turn, clf: Classifier, data: Path | None = None) -> dict[str, Any]:
    clf.set_params(device=turn.args.device, precision=turn.args.precision, random_state=turn.seed)
    return alone(small.with_fitvision, data or turn.args.fashion, clf)


def _fashion(turn: Turn, share: float = 0, seconds: float | None = None) -> dict[str, Any]:
    return _classifier(turn, Classifier(max_time=share * turn.peer_seconds or seconds, **OURS))


def _objects(name: str, share: float, words: str) -> dict[str, Side]:
    load = OBJECT_SETS[name]

    def ours(turn: Turn) -> dict[str, Any]:
        parameters = {"max_time": share * turn.peer_seconds, "random_state": turn.seed}
        return alone(objects.ours, load, turn.args.data, turn.work, parameters)

    def peer(turn: Turn) -> dict[str, Any]:
        return alone(objects.peer, load, turn.args.data, turn.work, turn.seed)

    return {"Ultralytics": peer, words: ours}


# Each has its title and its score's name. The first side is the peer that sets the others' time.
WORKLOADS: dict[str, tuple[str, dict[str, Side]]] = {
    "mlp": (
        "Same MLP, accuracy",
        {
            **_same_network(small.mlp),
            "scikit-learn": lambda t: alone(small.with_sklearn, t.args.fashion, t.seed),
        },
    ),
    "cnn": ("Same CNN, accuracy", _same_network(small.cnn)),
    "fashion": (
        "Fashion-MNIST, accuracy",
        {
            "skorch": lambda t: alone(small.with_skorch, t.args.fashion, small.cnn, 8, t.seed),
            "fitvision, a tenth": functools.partial(_fashion, share=1 / 10),
            "fitvision, a sixth": functools.partial(_fashion, share=1 / 6),
            "fitvision, ten minutes": functools.partial(_fashion, seconds=600),
        },
    ),
    "cifar": (
        "Part of CIFAR-10, accuracy",
        {
            "skorch": lambda t: alone(
                small.with_skorch, t.args.cifar, functools.partial(small.cnn, 3, 32), 8, t.seed
            ),
            "fitvision, a sixth": lambda t: _classifier(
                t, Classifier(max_time=t.peer_seconds / 6, **OURS), t.args.cifar
            ),
        },
    ),
    "bccd": ("Blood cells, box AP", _objects("bccd", 1 / 3, "fitvision, a third")),
    "facades": ("Facades, mask AP", _objects("facades", 1 / 6, "fitvision, a sixth")),
    "glue-tubes": ("Glue tubes, keypoint AP", _objects("glue-tubes", 1 / 6, "fitvision, a sixth")),
    "digits": (
        "Grid search on digits, accuracy",
        {
            "skorch": lambda t: alone(searches.with_skorch, t.seed),
            "fitvision": lambda t: alone(searches.with_fitvision, t.seed),
        },
    ),
}


def _lacking(name: str, side: str, args: argparse.Namespace) -> str | None:
    """Say what keeps a side from running here."""
    if side in _PACKAGES and not importlib.util.find_spec(_PACKAGES[side]):
        return f"pip install {_PACKAGES[side]}"
    own = {**dict.fromkeys(("mlp", "cnn", "fashion"), args.fashion), "cifar": args.cifar}
    folder = own.get(name, args.data / name)
    return None if name == "digits" or folder.is_dir() else f"there is no folder {folder}"


def run(args: argparse.Namespace, kept: dict[str, Any], file: Path) -> None:
    """Take turns, seed by seed, so that a slow spell of the machine falls on all sides alike."""
    for name in args.only:
        runs, sides = kept["runs"].setdefault(name, {}), WORKLOADS[name][1]
        first = runs.setdefault(next(iter(sides)), [])
        for seed in range(args.repeats):
            for side, job in sides.items():
                if len(done := runs.setdefault(side, [])) > seed or side in args.without:
                    continue
                unpaced = "its peer has not run" if done is not first and not first else None
                if reason := _lacking(name, side, args) or unpaced:
                    print(f"Skipping {name}, {side}: {reason}.")
                    continue
                seconds = statistics.median([run["seconds"] for run in first] or [0])
                done.append(job(Turn(args, seed, seconds)))
                report(f"{name}, {side}", **done[-1])
                file.with_suffix(".new").write_text(json.dumps(kept, indent=1))
                file.with_suffix(".new").replace(file)


def record_runs(name: str, sides: dict[str, list[dict[str, Any]]], precision: str) -> None:
    title, score = WORKLOADS[name][0].split(", ")
    for side, runs in sides.items():
        if not runs:
            continue
        figures = {score: [run["score"] for run in runs]}
        for key, shown in {"outside": "% outside", "of_peak": "% of peak"}.items():
            if key in runs[0]:
                figures[shown] = round(100 * statistics.median(run[key] for run in runs))
        named = f", {precision}" * (side.startswith("fitvision") and precision != "auto")
        record(title, side + named, {**figures, "seconds": [run["seconds"] for run in runs]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, default=Path("datasets"), help="holds bccd and the others")
    add("--fashion", type=Path, default=FASHION_MNIST, help="the IDX files' folder")
    add("--cifar", type=Path, default=Path("datasets/cifar10"), help="holds train and test")
    add("--work", type=Path, default=Path("runs/benchmarks"), help="keeps the runs")
    add("--only", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    add("--without", nargs="+", default=[], metavar="SIDE", help="such as Lightning")
    add("--repeats", type=int, default=3)
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--precision", default="auto")
    args = parser.parse_args()
    os.environ.update(BENCHMARK_DEVICE=args.device, BENCHMARK_PRECISION=args.precision)
    args.work.mkdir(parents=True, exist_ok=True)
    file = args.work / f"{args.device}-{args.precision}.json"
    kept = json.loads(file.read_text()) if file.exists() else {"runs": {}}
    if "machine" not in kept:
        kept["machine"] = {**alone(machine, *_PACKAGES.values()), "precision": args.precision}
    run(args, kept, file)
    for name in args.only:
        record_runs(name, kept["runs"][name], args.precision)


if __name__ == "__main__":
    main()
