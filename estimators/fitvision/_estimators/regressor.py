"""Regression on images and feature rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.preprocessing import StandardScaler
from sklearn.utils import Tags

from fitvision._estimators.supervised import Supervised
from fitvision._estimators.targets import as_targets, as_weights
from fitvision.tasks.regression import Regression


@dataclass(eq=False, repr=False, kw_only=True)
class Regressor(RegressorMixin, Supervised):
    """A neural network regressor for images and feature rows, with one or many outputs.

    The network and any ``criterion`` work on standardised targets. Predictions are in the units
    and the shape of ``y``.

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    n_outputs_ : int
        The numbers predicted for each sample.
    target_mean_, target_scale_ : ndarray of shape (n_outputs_,)
        The standardisation of the targets.
    {attributes}

    Examples
    --------
    >>> import numpy as np
    >>> from fitvision import Regressor
    >>> X = np.linspace(0, 1, 50)[:, None]
    >>> y = 100_000 + 500 * X[:, 0]
    >>> Regressor(random_state=0, verbose=0).fit(X, y).score(X, y) > 0.99
    True
    """

    _saved_as: ClassVar[str] = "Regressor"
    _output_names: ClassVar[tuple[str, ...]] = ("predictions",)
    _augments_unasked: ClassVar[bool] = False

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Train one more epoch on these samples, at a constant rate and without validation.

        The first call fixes the scaling of inputs and targets, so give it typical samples.

        Parameters
        ----------
        X, y, sample_weight : array-like
            As for ``fit``.

        Returns
        -------
        self

        Examples
        --------
        >>> from fitvision import Regressor
        >>> Regressor(verbose=0).partial_fit([[0.0], [1.0]], [2.0, 4.0]).n_iter_
        1
        """
        return self._fit(X, y, sample_weight, partial=True)

    def predict(self, X: Any) -> np.ndarray:
        """Predict the targets.

        Parameters
        ----------
        X : array-like
            Samples, in any form that ``fit`` takes.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_outputs)
            1-D if ``y`` was.

        Examples
        --------
        >>> from fitvision import Regressor
        >>> Regressor(verbose=0).fit([[0.0], [1.0]], [[2, 5], [4, 9]]).predict([[1.0]]).round()
        array([[4., 9.]])
        """
        outputs = self._outputs(X)
        predicted = self._task().decode(outputs).numpy()
        return predicted[:, 0] if self._details["flat"] else predicted

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Give R², averaged over the outputs.

        Parameters
        ----------
        X, y, sample_weight : array-like
            As for ``fit``.

        Returns
        -------
        float

        Examples
        --------
        >>> from fitvision import Regressor
        >>> X, y = [[0.0], [1.0]], [2.0, 4.0]
        >>> round(Regressor(verbose=0).fit(X, y).score(X, y), 2)
        1.0
        """
        y, predicted = self._truth(X, y), self.predict(X)
        y, weights = as_targets(y, len(predicted)), as_weights(sample_weight, len(predicted))
        return float(r2_score(y, predicted, sample_weight=weights))

    def _check_targets(self, y: np.ndarray) -> np.ndarray:
        if y.ndim > 2 or not y.size:
            raise ValueError(f"y has shape {y.shape}. Give a number, or a row of them, a sample.")
        try:
            return as_targets(y.astype(np.float64), len(y))
        except (TypeError, ValueError) as error:
            raise ValueError(f"y must be numbers ({error}). For labels, use Classifier.") from None

    def _learn_targets(self, y: np.ndarray, rows: np.ndarray, weights: np.ndarray | None) -> None:
        kept = None if weights is None else weights[rows]
        scaler = StandardScaler().fit(y[rows].reshape(len(rows), -1), sample_weight=kept)
        self.target_mean_, self.target_scale_ = scaler.mean_, scaler.scale_
        self.n_outputs_, self._details["flat"] = len(scaler.mean_), y.ndim == 1

    def _encode(self, y: np.ndarray, name: str = "y") -> np.ndarray:
        y = y.reshape(len(y), -1)
        if y.shape[1] != self.n_outputs_:
            raise ValueError(f"{name} has {y.shape[1]} outputs; the model has {self.n_outputs_}.")
        return (y - self.target_mean_) / self.target_scale_

    def _n_outputs(self) -> int:
        return self.n_outputs_

    def _task(self, criterion: Any = None) -> Regression:
        return Regression(self.target_mean_, self.target_scale_, criterion)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
