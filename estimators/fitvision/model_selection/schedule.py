"""The fits that a grid search is about to ask for, made ahead of it in stacks."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.utils import _safe_indexing

from fitvision._estimators import stacking
from fitvision._estimators.stacking import OF_DESCENT, SetUp

_OF_MEMBER = (*OF_DESCENT, "random_state")


def _settings(candidate: Mapping[str, Any], leave: Sequence[str]) -> Hashable:
    """Name a candidate's other settings. A grid gives each of its objects to all who have it."""

    def name(value: Any) -> Hashable:
        return repr(value) if isinstance(value, str | int | float | np.generic) else id(value)

    return tuple(sorted((key, name(value)) for key, value in candidate.items() if key not in leave))


class Schedule:
    """Hands a search each fit in turn: every fold of the first candidate, then of the next."""

    def __init__(
        self,
        estimator: Any,
        candidates: Sequence[Mapping[str, Any]],
        folds: Sequence[np.ndarray],
        data: tuple[Any, Any, Mapping[str, Any]],
    ) -> None:
        self.estimator, self.candidates, self.folds, self.data = estimator, candidates, folds, data
        self.seconds = np.full((len(candidates), len(folds)), np.nan)  # of each stacked fit
        self._turns = itertools.product(range(len(candidates)), range(len(folds)))
        self._ready: dict[Hashable, Any] = {}
        self._waiting: dict[Hashable, list[int]] = defaultdict(list)
        _, y, parameters = data
        plain = y is not None and parameters.keys() <= {"sample_weight", "X_val", "y_val"}
        for number, candidate in enumerate(candidates if plain else ()):
            if stacking.may_stack(estimator) and stacking.may_stack(self._configured(number)):
                self._waiting[_settings(candidate, _OF_MEMBER)].append(number)

    @property
    def may_stack(self) -> bool:
        return bool(self._waiting)

    def _configured(self, number: int) -> Any:
        return clone(self.estimator).set_params(**clone(self.candidates[number], safe=False))

    def _fold(self, rows: np.ndarray) -> tuple[Any, Any, Any, Any, Any]:
        X, y, given = self.data
        weights: Any = given.get("sample_weight")
        weights = _safe_indexing(weights, rows) if np.ndim(weights) else weights
        held = given.get("X_val"), given.get("y_val")
        return _safe_indexing(X, rows), _safe_indexing(y, rows), weights, *held

    def _fit_family(self, family: list[int]) -> None:
        started, by_seed = perf_counter(), defaultdict(list)
        for number in family:
            by_seed[_settings(self.candidates[number], OF_DESCENT)].append(number)
        set_ups = []
        for fold, rows in enumerate(self.folds):
            data = self._fold(rows)
            for numbers in by_seed.values():
                changes = {
                    (n, fold): {
                        k: self.candidates[n].get(k, getattr(self.estimator, k)) for k in OF_DESCENT
                    }
                    for n in numbers
                }
                set_ups.append(SetUp(self._configured(numbers[0]), data, changes))
        self._ready.update(fitted := stacking.fit_together(set_ups))
        for place in fitted:
            self.seconds[place] = (perf_counter() - started) / len(fitted)

    def supply(self, estimator: Any, y: Any) -> bool:
        """Give ``estimator`` the fitted state of this turn, if it was stacked."""
        if (turn := next(self._turns, None)) is None:
            return False
        candidate, expected = (
            self.candidates[turn[0]],
            _safe_indexing(self.data[1], self.folds[turn[1]]),
        )
        own = (repr(getattr(estimator, name)) for name in OF_DESCENT)
        asked = (repr(candidate.get(name, getattr(self.estimator, name))) for name in OF_DESCENT)
        if list(own) != list(asked) or repr(y) != repr(expected):  # a scorer's own fit, perhaps
            self._turns, self.seconds[turn[0] :] = iter(()), np.nan  # type: ignore[assignment]
            return False
        if turn[0] in self._waiting.get(key := _settings(candidate, _OF_MEMBER), ()):
            self._fit_family(self._waiting.pop(key))
        if (fitted := self._ready.pop(turn, None)) is None:
            return False
        parameters = estimator.get_params(deep=False)
        vars(estimator).update({k: v for k, v in vars(fitted).items() if k not in parameters})
        return True
