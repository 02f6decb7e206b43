"""Finding objects that the labels lack, by the predictions of a model that never saw them."""

from __future__ import annotations

import numpy as np
from sklearn.base import BaseEstimator

from fitvision._tasks.evaluator import LabelCheck
from fitvision._tasks.lessons import with_settings
from fitvision._tasks.outcomes import Suspicions
from fitvision.metrics.matching import same_labels
from fitvision.metrics.pairs import compared
from fitvision.structures import Instances
from fitvision.structures.arguments import Inputs
from fitvision.structures.fields import CORNERS, outline_of
from fitvision.structures.instances import rectangles_of, were_annotated

_SAME_PLACE, _PART_OF = 0.5, 0.6  # IoU; and the share of a prediction inside a true box
_LIKELY = 0.25  # the least evidence of a missing or mislabelled box


def _evidence(truth: Instances, predicted: Instances) -> np.ndarray:
    """Give each prediction's score, less what speaks for the label at its place.

    It is 0 for one that a true object of its class explains, even if placed loosely.
    """
    assert predicted.scores is not None
    outline, regions = outline_of(predicted), truth[:]
    if outline is CORNERS:
        regions.corners = rectangles_of(truth)
    overlaps, same = compared(predicted, regions, outline), same_labels(predicted, truth)
    regions.iscrowd = np.ones(len(truth), bool)
    inside = compared(predicted, regions, outline) > _PART_OF
    explained = (same & (inside | (overlaps > _SAME_PLACE / 2))).any(1)
    on = overlaps >= _SAME_PLACE
    support = (predicted.scores[:, None] * (on & same)).max(0, initial=0)
    return (predicted.scores - (on * support).max(1, initial=0)).clip(min=0) * ~explained


def _suspicions(model: BaseEstimator, X: Inputs, y: np.ndarray) -> Suspicions:
    """An image is suspect if it has a confident prediction with no true object of that class."""
    if getattr(model, "conf", None) == "auto":  # which is for counting, and may hide the likely
        model = with_settings(model, conf=min(model.conf_, _LIKELY))
    scores, suggested = np.zeros(len(y)), np.empty(len(y), object)
    for row, (truth, predicted) in enumerate(zip(y, model.predict(X), strict=True)):
        predicted = predicted[were_annotated(truth, predicted.labels.tolist())]
        evidence = _evidence(truth, predicted) if len(predicted) else np.zeros(0)
        scores[row], suggested[row] = evidence.max(initial=0), predicted[evidence > _LIKELY]
    return Suspicions(scores, scores > _LIKELY, suggested)


OBJECTS = LabelCheck("detect", _suspicions)
