"""Grid searches: on digits beside skorch, and over frozen heads beside a single fit."""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import torch
from joblib.externals.loky import get_reusable_executor
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from torch import nn

from common import DEVICE, OURS, alone, finish_imports, report, report_machine, timed
from fitvision import Classifier
from fitvision.datasets import load_image_folder
from fitvision.model_selection import StackedSearchCV

RATES, DECAYS = [3e-4, 1e-3, 3e-3, 1e-2], [0.0, 1e-4, 1e-2]


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def _searched(search: GridSearchCV) -> dict[str, float]:
    X, y = load_digits(return_X_y=True)
    finish_imports()
    seconds = timed(search.fit, (X / 16).astype(np.float32), y)
    return {"seconds": seconds, "score": float(search.best_score_)}


def with_skorch(seed: int) -> dict[str, float]:
    """Time the second of two searches, so that its workers have started and imported torch."""
    from skorch import NeuralNetClassifier

    torch.manual_seed(seed)
    net = NeuralNetClassifier(
        mlp(),
        criterion=nn.CrossEntropyLoss,
        optimizer=torch.optim.Adam,
        max_epochs=20,
        iterator_train__shuffle=True,
        train_split=None,
        device=DEVICE,
        verbose=0,
    )
    starting = _searched(GridSearchCV(net, {"max_epochs": [1]}, cv=4, n_jobs=2))["seconds"]
    grid = {"lr": RATES, "optimizer__weight_decay": DECAYS}
    figures = _searched(GridSearchCV(net, grid, cv=5, n_jobs=2))
    get_reusable_executor(reuse=True).shutdown()  # or this process would wait for them to idle out
    return {**figures, "starting": starting}


def with_fitvision(seed: int) -> dict[str, float]:
    recipe = {"optimizer": "adam", "schedule": "constant", "batch_size": 128, "epochs": 20}
    clf = Classifier(mlp, random_state=seed, **recipe, **OURS)
    return _searched(StackedSearchCV(clf, {"lr": RATES, "weight_decay": DECAYS}, cv=5))


def frozen_heads(data: Path, model: str, search: bool) -> float:
    clf = Classifier(model, freeze=True, image_size=160, random_state=0, **OURS)
    grid = {"lr": RATES, "weight_decay": [0.01, 0.3, 3.0]}
    X, y = load_image_folder(data / "train")
    Classifier(model, freeze=True, epochs=1, **OURS).fit(X[::400], y[::400])  # its imports
    return timed((StackedSearchCV(clf, grid, cv=5) if search else clf).fit, X, y)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder with train/<class>")
    parser.add_argument("--model", default="resnet18.a1_in1k")
    args = parser.parse_args()
    report_machine()
    one, all_ = (alone(frozen_heads, args.photos, args.model, search) for search in (False, True))
    report("12 × 5 frozen heads", one_fit=one, search=all_, in_fits=all_ / one)


if __name__ == "__main__":
    main()
