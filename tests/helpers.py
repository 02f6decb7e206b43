"""Small data and networks that many tests use."""

import os

import numpy as np
import pytest
import torch
from torch import nn

from fitvision import Callback, Classifier

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and POSIX signals")


def striped(n=48, shape=(8, 8), n_classes=3, seed=0):
    """Noisy uint8 images whose class is the place of a bright band."""
    rng = np.random.default_rng(seed)
    X, y = rng.integers(0, 100, (n, *shape), dtype=np.uint8), np.arange(n) % n_classes
    band = shape[0] // n_classes
    for image, label in zip(X, y, strict=True):
        image[label * band : (label + 1) * band] += 150
    return X, y


def blobs(n=60, n_classes=3, seed=0):
    y = np.arange(n) % n_classes
    return np.random.default_rng(seed).normal(size=(n, 5)) + 4 * np.eye(5)[y], y


def small_cnn(n_outputs=3, in_channels=1):
    """Has BatchNorm of both kinds and dropout: all that makes a run hard to repeat."""
    return nn.Sequential(
        nn.Conv2d(in_channels, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(64, 16),
        nn.BatchNorm1d(16),
        nn.Linear(16, n_outputs),
    )


def seeded(build, *args, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return build(*args)


def quick(model="auto", kind=Classifier, **parameters):
    defaults = {"epochs": 2, "batch_size": 16, "random_state": 0, "verbose": 0, "device": "cpu"}
    return kind(model, **{**defaults, "precision": "float32", **parameters})


def same_weights(first, second):
    a, b = (getattr(x, "model_", x).state_dict() for x in (first, second))
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


class Crash(Exception):
    pass


class AtStep(Callback):
    """Does something once, after a given step: by default, crashes."""

    def __init__(self, step, action=None):
        self.step, self.action = step, action

    def on_step_end(self, run):
        if run.step == self.step:
            if self.action is None:
                raise Crash
            self.action(run)
