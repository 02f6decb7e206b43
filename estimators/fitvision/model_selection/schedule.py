"""The fits that a grid search is about to ask for, made ahead of it in stacks."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import fields
from numbers import Real
from time import perf_counter
from typing import Any

import numpy as np
from PIL.Image import Image
from sklearn.base import clone
from sklearn.utils import _safe_indexing

from fitvision._estimators import digests, stacking
from fitvision._estimators.stacking import OF_DESCENT, Place, SetUp
from fitvision.datasets.torch_datasets import DatasetInputs

_OF_MEMBER = (*OF_DESCENT, "random_state")
_COMPARED = 6  # rows


def _settings(candidate: Mapping[str, Any], leave: Sequence[str]) -> Hashable:
    """Name a candidate's other settings. A grid gives each of its objects to all who have it."""

    def name(value: Any) -> Hashable:
        return repr(value) if isinstance(value, str | int | float | np.generic) else id(value)

    return tuple(sorted((key, name(value)) for key, value in candidate.items() if key not in leave))


def _glance(values: Any, rows: np.ndarray) -> Any:
    """Hash some rows. Those of a Dataset are not read for it."""
    if isinstance(values, DatasetInputs):
        return None
    some = _safe_indexing(values, rows)
    items = some.to_numpy() if hasattr(some, "to_numpy") else some
    return [id(item) if isinstance(item, Image) else digests.digest(item) for item in items]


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
        self._share: dict[Place, float] = {}
        self._turns: Iterator[Place] = itertools.product(range(len(candidates)), range(len(folds)))
        self._ready: dict[Hashable, Any] = {}
        self._waiting: dict[Hashable, list[int]] = defaultdict(list)
        _, y, parameters = data
        plain = y is not None and parameters.keys() <= {"sample_weight", "X_val", "y_val"}
        if plain and np.ndim(weights := parameters.get("sample_weight", 1.0)):
            plain = len(weights) == len(y)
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

    def _set_ups(self, family: list[int]) -> Iterator[SetUp]:
        by_seed = defaultdict(list)
        for number in family:
            by_seed[_settings(self.candidates[number], OF_DESCENT)].append(number)
        for fold, rows in enumerate(self.folds):
            data = self._fold(rows)
            for numbers in by_seed.values():
                changes = {(number, fold): self._descent(number) for number in numbers}
                yield SetUp(self._configured(numbers[0]), data, changes)

    def _descent(self, number: int) -> dict[str, Any]:
        return {k: self.candidates[number].get(k, getattr(self.estimator, k)) for k in OF_DESCENT}

    def _fit_family(self, family: list[int]) -> None:
        started = perf_counter()
        fitted = stacking.fit_together(self._set_ups(family), len(family) * len(self.folds))
        self._ready.update(fitted)
        self._share.update(dict.fromkeys(fitted, (perf_counter() - started) / max(len(fitted), 1)))

    def _is_turn(self, turn: Place, estimator: Any, X: Any, y: Any) -> bool:
        """Tell the search's own fit from any other, such as one that a scorer makes."""
        rows, asked = self.folds[turn[1]], {**self._descent(turn[0]), **self.candidates[turn[0]]}
        plain = {k: v for k, v in asked.items() if isinstance(v, str | Real | None)}
        if type(estimator) is not type(self.estimator) or y is None or len(y) != len(rows):
            return False
        if any(repr(vars(estimator).get(name)) != repr(value) for name, value in plain.items()):
            return False
        some = np.arange(0, len(rows), -(-len(rows) // _COMPARED))
        pairs = zip((X, y), self.data[:2], strict=True)
        return all(_glance(own, some) == _glance(whole, rows[some]) for own, whole in pairs)

    def supply(self, estimator: Any, X: Any, y: Any) -> bool:
        """Give ``estimator`` the fitted state of this turn, if it was stacked."""
        turn = next(self._turns, None)
        if turn is None or not self._is_turn(turn, estimator, X, y):
            self._turns = iter(())
            return False
        if turn[0] in self._waiting.get(key := _settings(self.candidates[turn[0]], _OF_MEMBER), ()):
            self._fit_family(self._waiting.pop(key))
        if (fitted := self._ready.pop(turn, None)) is None:
            return False
        self.seconds[turn] = self._share[turn]
        parameters = {field.name for field in fields(estimator)}
        vars(estimator).update({k: v for k, v in vars(fitted).items() if k not in parameters})
        return True
