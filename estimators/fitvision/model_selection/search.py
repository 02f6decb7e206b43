"""A grid search that trains like candidates together."""

from __future__ import annotations

import copy
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
from joblib import parallel_config
from sklearn.base import is_classifier
from sklearn.metrics import check_scoring
from sklearn.model_selection import GridSearchCV, ParameterGrid, check_cv
from sklearn.utils import indexable

from fitvision._data.feature_cache.search import sharing_features
from fitvision._fitting.records import is_fitted_name
from fitvision._parameters import Settings
from fitvision.model_selection.schedule import Schedule, Scheduled
from fitvision.structures.arguments import Inputs, Targets


class StackedSearchCV(GridSearchCV):
    """``GridSearchCV``, with the fits that share an architecture trained as one batched model.

    It takes the same arguments, and gives the same results within rounding. Candidates of a
    :class:`~fitvision.Classifier` or :class:`~fitvision.Regressor` that differ only in ``lr``,
    ``weight_decay`` and ``random_state`` train together, over all folds. Each image is decoded
    once, and a frozen backbone runs once on it, as far as the estimator's ``memory_limit`` allows.

    Ordinary fits are left for a Pipeline, the other estimators and a Dataset without y; for
    ``max_time``, ``callbacks``, ``checkpoint_dir``, ``accumulate``, ``compile``, float16, L-BFGS
    and several devices; for fine-tuning in two phases; for a module that has dropout, changes its
    own attributes or cannot run under ``torch.vmap``; and for networks too large to gain.
    ``n_jobs`` applies only if the parameters rule out stacking for every candidate. With
    ``random_state=None``, the candidates of a fold share one seed.

    Attributes
    ----------
    cv_results_, best_params_, best_score_, best_estimator_ : various
        As in ``GridSearchCV``, like all its other attributes. Stacked fits share their time evenly.
    stacked_ : ndarray of bool, of shape (n_candidates, n_splits)
        Which fits were stacked.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from fitvision import Classifier
    >>> from fitvision.model_selection import StackedSearchCV
    >>> clf = Classifier(epochs=2, random_state=0, verbose=0)
    >>> search = StackedSearchCV(clf, {"lr": [1e-6, 1e-2]}, cv=2).fit(*load_digits(return_X_y=True))
    >>> search.best_params_, bool(search.stacked_.all())
    ({'lr': 0.01}, True)
    """

    def fit(self, X: Inputs, y: Targets | None = None, **params: Any) -> Self:
        """Run the search.

        Parameters
        ----------
        X, y : array-like
            As the estimator's ``fit`` takes them.
        **params
            ``groups`` for the splitter, and arguments of the estimator's ``fit``.

        Returns
        -------
        self
        """
        self._validate_params()
        X, y = indexable(X, y)
        splitter = check_cv(self.cv, y, classifier=is_classifier(self.estimator))
        groups = params.pop("groups", None)
        splits = list(splitter.split(X, y, **({} if groups is None else {"groups": groups})))
        candidates, folds = list(ParameterGrid(self.param_grid)), [train for train, _ in splits]
        schedule = Schedule(self.estimator, candidates, folds, (X, y, params))
        # scikit-learn runs the search, on the same splits, and is handed the fits that are ready.
        plain = copy.copy(self)
        plain.cv, plain.n_jobs = splits, 1 if schedule.may_stack else self.n_jobs
        with ExitStack() as stack:
            limit = getattr(self.estimator, "memory_limit", Settings.memory_limit)
            stack.enter_context(sharing_features(limit * 2**20 if np.isreal(limit) else 0))
            if schedule.may_stack:
                stack.enter_context(parallel_config(backend="sequential"))
                plain.estimator = Scheduled(self.estimator, schedule)
            GridSearchCV.fit(plain, X, y, **params)
        self.__dict__.update({k: v for k, v in vars(plain).items() if is_fitted_name(k)})
        if self.scoring is None:  # that scorer holds the estimator that it was made for
            self.scorer_ = check_scoring(self.estimator)
        self.stacked_ = ~np.isnan(schedule.seconds)
        whole = self.stacked_.all(1)
        self.cv_results_["mean_fit_time"][whole] = schedule.seconds[whole].mean(1)
        self.cv_results_["std_fit_time"][whole] = schedule.seconds[whole].std(1)
        return self
