"""Re-identification on part of Market-1501, beside a plain PyTorch loop. Times are CPU seconds.

python benchmarks/identities.py peer|ours --data MARKET
python benchmarks/identities.py trial --data MARKET --set '{"epochs": 5}'
python benchmarks/identities.py memory
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from time import process_time
from typing import Any

import numpy as np
import torch
from PIL import Image

import plain_reid
from common import (
    DEVICE,
    OURS,
    alone,
    finish_imports,
    memory_mib,
    record,
    report,
    report_machine,
    timed,
)
from fitvision import ReIdentifier
from fitvision.datasets import load_market
from fitvision.metrics import evaluate_retrieval

Part = tuple[np.ndarray, np.ndarray, np.ndarray]  # paths, identities, cameras


def identities(root: Path, split: str, start: int, stop: int) -> Part:
    """Take the pictures of the identities from place ``start`` to ``stop``, without distractors."""
    X, y, cameras = load_market(root, split)
    kept = np.isin(y, np.unique(y[y > 0])[start:stop])
    return X[kept], y[kept], cameras[kept]


def test_sets(root: Path) -> tuple[Part, Part]:
    return identities(root, "query", 0, 100), identities(root, "gallery", 0, 100)


def held_out_sets(root: Path) -> tuple[Part, Part]:
    """Make queries and a gallery of the next 60 training identities, for choosing recipes."""
    X, y, cameras = gallery = identities(root, "train", 150, 210)
    firsts = np.unique(np.stack([y, cameras]), axis=1, return_index=True)[1]
    return (X[firsts], y[firsts], cameras[firsts]), gallery


def upper_half(path: str) -> Image.Image:
    with Image.open(path) as picture:
        return picture.crop((0, 0, picture.width, picture.height // 2))


def scored(distances: np.ndarray, queries: Part, gallery: Part) -> float:
    cameras = {"query_cameras": queries[2], "gallery_cameras": gallery[2]}
    return evaluate_retrieval(distances, queries[1], gallery[1], **cameras)["mAP"]


def peer(root: Path, work: Path) -> dict[str, float]:
    """Train the plain loop, unless ``work`` has its run, and score it."""
    file, net = work / "plain_reid.pt", plain_reid.Baseline(150)
    X, y, _ = identities(root, "train", 0, 150)
    if not file.exists():
        finish_imports()
        net, seconds = plain_reid.train(X, y, 0, DEVICE)
        work.mkdir(parents=True, exist_ok=True)
        torch.save({"seconds": seconds, "weights": net.state_dict()}, file)
    saved, (queries, gallery) = torch.load(file, weights_only=True), test_sets(root)
    net.eval().load_state_dict(saved["weights"])
    whiten = plain_reid.whitener(plain_reid.embed(net, list(map(Image.open, X))), y)
    known = plain_reid.embed(net, list(map(Image.open, gallery[0])))
    figures = {"seconds": saved["seconds"]}
    for name, read in (("score", Image.open), ("upper_halves", upper_half)):
        asked = plain_reid.embed(net, list(map(read, queries[0])))
        figures[name] = scored(1 - whiten(asked) @ whiten(known).T, queries, gallery)
        figures[f"{name}_unwhitened"] = scored(1 - asked @ known.T, queries, gallery)
    return figures


def figures_of(reid: ReIdentifier, queries: Part, gallery: Part) -> dict[str, float]:
    reid.set_gallery(*gallery[:2])
    halves = [upper_half(path) for path in queries[0]]
    cases = {
        "score": (queries[0], "cosine", True),
        "upper_halves_cosine": (halves, "cosine", True),
        "upper_halves_cosine_stretched": (halves, "cosine", False),
        "upper_halves_dsr": (halves, "dsr", True),
    }
    return {
        name: scored(reid.set_params(metric=metric, keep_ratio=keep).distances(X), queries, gallery)
        for name, (X, metric, keep) in cases.items()
    }


def ours(root: Path, parameters: dict[str, Any], test: bool) -> dict[str, Any]:
    X, y, _ = identities(root, "train", 0, 150)
    reid = ReIdentifier(**{"random_state": 0, **OURS, **parameters})
    finish_imports()
    started = process_time()
    reid.fit(X, y)
    seconds = process_time() - started
    figures = figures_of(reid, *(test_sets if test else held_out_sets)(root))
    return {"seconds": seconds, "epochs": reid.n_iter_, **figures}


def large_search() -> dict[str, float]:
    """Search and evaluate 3,000 pictures against 100,000 embeddings of the default length."""
    draws = np.random.default_rng(0)
    X, y = draws.integers(0, 256, (100_000, 8, 8), np.uint8), np.arange(100_000) // 10
    wide = torch.nn.Conv2d(1, 512, 8)
    reid = ReIdentifier(wide, epochs=1, device="cpu", verbose=0).fit(X[:100], y[:100])
    evaluating = timed(reid.evaluate, X[:3000], y[:3000], X, y)
    searching = timed(reid.set_gallery(X, y).kneighbors, X[:3000])
    return {"evaluate": evaluating, "kneighbors": searching, "peak_mib": memory_mib("VmHWM")}


def keep(side: str, figures: dict[str, Any]) -> None:
    report(side, **figures)
    row = {"mAP": figures["score"], "seconds": figures["seconds"]}
    record("Market-1501", side, row, cpu_time=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["peer", "ours", "trial", "memory"])
    parser.add_argument("--data", type=Path, help="Market-1501's folder")
    parser.add_argument("--work", type=Path, default=Path("runs"), help="keeps the peer's run")
    parser.add_argument("--set", type=json.loads, default={}, help="our parameters, as JSON")
    args = parser.parse_args()
    report_machine("timm")
    if args.job == "memory":
        report("3,000 queries, 100,000 embeddings", **alone(large_search))
    elif args.job == "trial":
        report(f"held-out identities, {args.set}", **ours(args.data, args.set, test=False))
    elif args.job == "peer":
        keep("plain loop", peer(args.data, args.work))
    else:
        side = ", ".join(["fitvision", *(f"{key}={value}" for key, value in args.set.items())])
        keep(side, ours(args.data, args.set, test=True))


if __name__ == "__main__":
    main()
