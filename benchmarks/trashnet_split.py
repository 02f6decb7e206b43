"""A split of TrashNet that keeps the photos of one object together, as its usual split does not.

TrashNet does not say which photos show the same object, and they differ too much for ``audit`` to
call them copies. So each class is clustered by the features of ResNet-50, which no side of a
benchmark uses, and whole clusters are held out.
"""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
from joblib import Memory
from sklearn.cluster import AgglomerativeClustering
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.preprocessing import normalize

from fitvision import Embedder
from fitvision.datasets import load_image_folder

PHOTOS_A_CLUSTER, N_TRAINED = 20, 1000


@Memory(Path(tempfile.gettempdir(), "fitvision-benchmarks"), verbose=0).cache
def features_of(paths: list[str]) -> np.ndarray:
    return normalize(Embedder("resnet50.a1_in1k", image_size=(96, 128)).fit_transform(paths))


def split(folder: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Give X and y of 1,000 photos to train on, and of a fifth of all to score."""
    parts = [load_image_folder(folder / name) for name in ("train", "val")]
    X, y = map(np.concatenate, zip(*parts, strict=True))
    features, groups = features_of(X.tolist()), np.zeros(len(y), int)
    for label in np.unique(y):
        rows = y == label
        clusters = AgglomerativeClustering(rows.sum() // PHOTOS_A_CLUSTER)
        groups[rows] = groups.max() + 1 + clusters.fit_predict(features[rows])
    train, test = next(StratifiedGroupKFold(5, shuffle=True, random_state=0).split(X, y, groups))
    train = np.sort(np.random.default_rng(0).permutation(train)[:N_TRAINED])
    return X[train], y[train], X[test], y[test]
