"""Makes every test repeatable, and gives each parallel process one thread for its tiny networks."""

import os
import random

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import torch


def _seed() -> None:
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


def pytest_collectstart() -> None:
    """A layer that a file builds as it is imported draws its weights from the global generator."""
    _seed()


def pytest_runtest_setup() -> None:
    _seed()
