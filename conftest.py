"""Gives each parallel test process one thread, since the tests' networks are tiny."""

import os

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
