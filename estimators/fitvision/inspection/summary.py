"""What a reader should know first: the score with its interval, and what to try next."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fitvision._data.grouping import sample_groups
from fitvision._tasks.outcomes import Assessment, Metrics, Outcome
from fitvision._utils.messages import printable
from fitvision.inspection import tables
from fitvision.metrics import resampling
from fitvision.metrics.resampling import Interval

History = Sequence[Mapping[str, float]]
_WEAKEST = 3  # classes
_WANTED_MARGIN = 0.05
_GOOD_ENOUGH = 0.98  # a score that needs no advice on training
_RISE = 0.02  # of the validation score, over the last quarter of a run
_OVERFITTED = 2  # the validation loss over the training loss
_LEAST_EPOCHS, _LEAST_CONFUSED, _LEAST_CALIBRATED = 4, 5, 200  # for a figure to mean anything
_LARGE_GAP = 0.25


class Summary(NamedTuple):
    """A score that cannot be resampled has no ``interval``."""

    name: str
    score: float | None
    interval: Interval | None
    weakest: str | None
    advice: list[str]

    @property
    def decimals(self) -> int:
        return tables.DECIMALS if self.interval is None else self.interval.decimals

    def worded(self, *, percent: bool = False) -> str:
        if self.interval is None:
            return "-" if self.score is None else tables.formatted(self.score)
        return self.interval.worded(percent=percent)


def related(assessment: Assessment) -> np.ndarray | None:
    """Group copies and neighbouring frames, which are less evidence than their number."""
    score, images = assessment.outcome.score, assessment.images
    return (
        None if score is None or score.groups is not None or not images else sample_groups(images)
    )


def summarised(assessment: Assessment, history: History = ()) -> Summary:
    outcome, interval = assessment.outcome, None
    if outcome.score is not None:
        interval = resampling.interval(outcome.score, related(assessment))
    summary = Summary(assessment.score_name, assessment.score, interval, None, [])
    advice = [*_on_certainty(interval, assessment.n_samples)]
    if interval is not None and interval.score < _GOOD_ENOUGH:
        advice += [*_on_training(history), *_on_mistakes(outcome, assessment.n_samples)]
    return summary._replace(weakest=_weakest(outcome.metrics, summary.decimals), advice=advice)


def _weakest(metrics: Metrics, decimals: int) -> str | None:
    if (merit := tables.merit_of(metrics)) is None:
        return None
    name, each = merit
    known = {label: value for label, value in each.items() if not math.isnan(value)}
    best = max(known.values(), default=0)
    labels = [label for label in sorted(known, key=known.__getitem__) if known[label] < best]
    listed = (f"{printable(k)} {tables.formatted(known[k], decimals)}" for k in labels[:_WEAKEST])
    return f"Weakest by {name}: {', '.join(listed)}" if labels else None


def _on_certainty(interval: Interval | None, n_samples: int) -> Iterator[str]:
    margin = math.nan if interval is None else (interval.high - interval.low) / 2
    if 1.5 * _WANTED_MARGIN < margin < 0.5:
        needed = float(f"{n_samples * (margin / _WANTED_MARGIN) ** 2:.2g}")
        yield (
            f"Score on more samples. About {needed:,.0f} would narrow the interval to "
            f"{_WANTED_MARGIN} either side."
        )


def _on_training(history: History) -> Iterator[str]:
    rows = [row for row in history if {"loss", "val_loss", "val_score"} <= row.keys()]
    if len(rows) < _LEAST_EPOCHS:
        return
    cut, last = len(rows) - len(rows) // 4, rows[-1]
    if (rise := last["val_score"] - max(row["val_score"] for row in rows[:cut])) > _RISE:
        yield (
            f"Start a new run of over {len(history)} epochs. The validation score still rose by "
            f"{rise:.2f} in the last quarter of the run."
        )
    elif last["val_loss"] > _OVERFITTED * last["loss"] > 0:
        yield (
            "Label more samples, or augment them more. The validation loss is over twice the "
            "training loss."
        )


def _on_mistakes(outcome: Outcome, n_samples: int) -> Iterator[str]:
    metrics = outcome.metrics
    errors = {pair: n for pair, n in (outcome.confusion or {}).items() if pair[0] != pair[1]}
    confused = {pair: n for pair, n in errors.items() if None not in pair}
    pair = max(confused, key=confused.__getitem__, default=None)
    if (
        pair
        and len(errors) > 2
        and confused[pair] >= max(_LEAST_CONFUSED, sum(errors.values()) / 3)
    ):
        true, predicted = map(printable, pair)
        share = confused[pair] / sum(errors.values())
        yield f"Check the labels of {true}: {share:.0%} of the mistakes take it for {predicted}."
    larger = np.fmax(metrics.get("AP_medium", math.nan), metrics.get("AP_large", math.nan))
    if larger - metrics.get("AP_small", math.nan) > _LARGE_GAP:
        yield "Raise image_size, or set tile_size. Small objects score far below larger ones."
    if n_samples >= _LEAST_CALIBRATED and metrics.get("calibration_error", 0) > 0.1:
        yield "Calibrate the probabilities before you rely on them, as with CalibratedClassifierCV."
