"""Settings for the tests and the docstring examples alike."""

import os

os.environ.setdefault("MPLBACKEND", "agg")
