"""Reaching an estimator through scikit-learn's pipelines and searches."""

from __future__ import annotations

from typing import Any


def unwrapped(estimator: Any, X: Any = None) -> tuple[Any, Any]:
    """Give the estimator inside any pipelines and searches, and X as it gets it."""
    while hasattr(estimator, "steps") or hasattr(estimator, "best_estimator_"):
        if X is not None and len(getattr(estimator, "steps", ())) > 1:
            X = estimator[:-1].transform(X)
        estimator = estimator[-1] if hasattr(estimator, "steps") else estimator.best_estimator_
    return estimator, X
