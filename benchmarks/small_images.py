"""Fashion-MNIST beside skorch: throughput, time to accuracy, memory and checkpoint cost."""

from __future__ import annotations

import argparse
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import nn

from common import (
    FASHION_MNIST,
    alone,
    fashion_mnist,
    finish_imports,
    memory_mib,
    report,
    report_machine,
    timed,
)
from fitvision import Classifier
from fitvision._estimators.training import Training

Network = Callable[[], nn.Module]
Result = tuple[float, float]  # seconds, test accuracy


def mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in ((1, 32), (32, 64)):
        conv = nn.Conv2d(before, after, 3, padding=1)
        layers += [conv, nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]
    head = (nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10))
    return nn.Sequential(*layers, *head)


def with_skorch(data: Path, network: Network, epochs: int, seed: int) -> Result:
    from skorch import NeuralNetClassifier

    (X, y), (X_test, y_test) = fashion_mnist(data, "train"), fashion_mnist(data, "t10k")
    X, X_test = (x[:, None].astype(np.float32) / 255 for x in (X, X_test))
    finish_imports()
    torch.manual_seed(seed)
    net = NeuralNetClassifier(
        network(),
        criterion=nn.CrossEntropyLoss,
        optimizer=torch.optim.Adam,
        lr=1e-3,
        batch_size=128,
        max_epochs=epochs,
        iterator_train__shuffle=True,
        train_split=None,
        verbose=0,
    )
    return timed(net.fit, X, y), float(net.score(X_test, y_test))


def with_fitvision(data: Path, clf: Classifier) -> Result:
    train, test = fashion_mnist(data, "train"), fashion_mnist(data, "t10k")
    finish_imports()
    return timed(clf.fit, *train), clf.score(*test)


def same_recipe(network: Network, epochs: int, seed: int) -> Classifier:
    recipe = {"optimizer": "adam", "lr": 1e-3, "schedule": "constant", "batch_size": 128}
    return Classifier(network, epochs=epochs, random_state=seed, device="cpu", verbose=0, **recipe)


def compare(name: str, pairs: list[tuple[Result, Result]]) -> None:
    theirs, ours = np.median(pairs, axis=0).tolist()
    ratios = [round(peer[0] / own[0], 2) for peer, own in pairs]
    report(
        name,
        skorch_seconds=theirs[0],
        skorch_accuracy=theirs[1],
        seconds=ours[0],
        accuracy=ours[1],
        speed_up=statistics.median(ratios),
        each_speed_up=ratios,
    )


def throughput(data: Path, network: Network, repeats: int) -> None:
    pairs = [
        (
            alone(with_skorch, data, network, 3, seed),
            alone(with_fitvision, data, same_recipe(network, 3, seed)),
        )
        for seed in range(repeats)
    ]
    compare(f"same {network.__name__} and recipe, 3 epochs", pairs)


def defaults(data: Path, repeats: int) -> None:
    pairs = [
        (
            alone(with_skorch, data, cnn, 8, seed),
            alone(with_fitvision, data, Classifier(random_state=seed, device="cpu", verbose=0)),
        )
        for seed in range(repeats)
    ]
    compare("defaults against skorch's CNN for 8 epochs", pairs)


def one_epoch(data: Path, n: int) -> dict[str, float]:
    """Train the default CNN on ``n`` images; memory is counted from before they are loaded."""
    finish_imports()
    before = memory_mib("VmRSS")
    X, y = fashion_mnist(data, "train")
    X, y = np.resize(X, (n, 28, 28)), np.resize(y, n)
    seconds = timed(Classifier(epochs=1, batch_size=128, device="cpu", verbose=0).fit, X, y)
    return {"data_mib": X.nbytes / 2**20, "mib": memory_mib("VmHWM") - before, "seconds": seconds}


def checkpoint_share(data: Path) -> dict[str, float]:
    """Time the saves inside one default run, since two runs differ by more than saving costs."""
    spent, save = [], Training._save

    def timed_save(*args: object, **kwargs: object) -> None:
        spent.append(timed(lambda: save(*args, **kwargs)))

    Training._save = timed_save
    with tempfile.TemporaryDirectory() as folder:
        clf = Classifier(checkpoint_dir=folder, random_state=1, device="cpu", verbose=0)
        seconds, accuracy = with_fitvision(data, clf)
    return {"seconds": seconds, "accuracy": accuracy, "saving_share": sum(spent) / seconds}


def main() -> None:
    parts = ["mlp", "cnn", "defaults", "memory", "checkpoints"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=FASHION_MNIST, help="the IDX files' folder")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    report_machine()
    for network in (mlp, cnn):
        if network.__name__ in args.only:
            throughput(args.data, network, args.repeats)
    if "defaults" in args.only:
        defaults(args.data, args.repeats)
    if "memory" in args.only:
        for n in (6_000, 60_000):
            report(f"one epoch of {n} images", **alone(one_epoch, args.data, n))
    if "checkpoints" in args.only:
        report("default run with checkpoints", **alone(checkpoint_share, args.data))


if __name__ == "__main__":
    main()
