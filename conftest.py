"""Makes every test repeatable, and the suite quick."""

import gc
import os
import random

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # the tests' networks are tiny
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process that a test starts compiles anew
gc.set_threshold(50_000)  # with torch imported, a full collection takes longer than most tests

import numpy as np  # noqa: E402
import torch  # noqa: E402


def _seed() -> None:
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


def pytest_collectstart() -> None:
    """A layer that a file builds as it is imported draws its weights from the global generator."""
    _seed()


def pytest_runtest_setup() -> None:
    _seed()
