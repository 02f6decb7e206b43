"""What every estimator that trains shares: the parameters of a run, and starting one."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from sklearn.base import BaseEstimator
from typing_extensions import TypeVar

from fitvision._data.images.samples import labels_within, listed
from fitvision._estimators.base import Estimator, adopt, header_of, new_task, record_of
from fitvision._estimators.docstrings import filled
from fitvision._fitting.fitting import fit
from fitvision._fitting.records import FitData, Job
from fitvision._parameters import Settings, settings_of
from fitvision._parameters.settings import DETACHED
from fitvision._tasks.base import Task
from fitvision._tasks.unlabelled import only_labelled, unlabelled_rows
from fitvision._utils.wrappers import unwrapped

TrainedTask = TypeVar("TrainedTask", bound=Task[Any], default=Task[Any], covariant=True)


@dataclass(eq=False, repr=False, kw_only=True)
class Trainable(Estimator[TrainedTask], Settings):
    """An estimator whose ``fit`` runs the training loop."""

    _parameter_docs: ClassVar[str] = ""

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__doc__ and "{attributes}" in cls.__doc__:
            cls.__doc__ = filled(cls.__doc__, cls._parameter_docs)

    def _fit(self, data: FitData) -> Self:
        """Train. The estimator changes only at the end, so a failure leaves it as it was."""
        job = job_of(self, data)
        with counting_labelled(data):
            adopt(self, fit(job), forget=job.start is None)
        return self


@contextmanager
def counting_labelled(data: FitData) -> Iterator[None]:
    """Say of an error that names a sample that it does not count as the user would."""
    try:
        yield
    except (ValueError, TypeError, OSError) as error:
        has_number = re.search(r"(?i)\b(row|sample) \d|y\[\d", str(error))
        if has_number and len(unlabelled_rows(data.y)):
            error.add_note("Samples are counted without the unlabelled ones that are left out.")
        raise


def _labelled(data: FitData, *, keep_unlabelled: bool) -> FitData:
    """Take any Dataset's labels, and leave out the samples that have none."""
    X, X_val, weights = listed(data.X), listed(data.X_val), data.sample_weight
    y = labels_within(X) if data.y is None else data.y
    y_val = labels_within(X_val) if data.y_val is None else data.y_val
    if not keep_unlabelled:
        X, y, weights = only_labelled(X, y, weights)
    if X_val is not None:
        X_val, y_val, _ = only_labelled(X_val, y_val, names=("X_val", "y_val"))
    return replace(data, X=X, y=y, sample_weight=weights, X_val=X_val, y_val=y_val)


def job_of(estimator: Trainable, data: FitData, *, keep_unlabelled: bool = False) -> Job:
    """Check the parameters, and give all that a fit needs, without the estimator."""
    task, state = new_task(estimator), vars(estimator)
    warm = estimator.__sklearn_is_fitted__() and (data.partial or estimator.warm_start)
    header = header_of(estimator, {k: state[k] for k in state.keys() & {"_sklearn_output_config"}})
    data = _labelled(data, keep_unlabelled=keep_unlabelled)
    start = record_of(estimator, warns=False) if warm else None
    return Job(task, data, settings_of(Settings, estimator), header, start)


def detached(model: BaseEstimator) -> BaseEstimator:
    """Keep a clone from writing into, or resuming from, the user's own run."""
    if isinstance(inner := unwrapped(model)[0], Trainable):
        inner.set_params(**DETACHED)
    return model
