"""COCO's average precision, gathered a picture at a time so that no mask has to be kept."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fitvision._utils.messages import first_few, unknown
from fitvision.metrics import similarity
from fitvision.structures import Instances
from fitvision.structures.instances import as_instances, with_room

KINDS = ("boxes", "masks", "keypoints")
THRESHOLDS, RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)
_SIZES = np.array([[0, 1e10], [0, 32**2], [32**2, 96**2], [96**2, 1e10]])  # all, then by size


class _Outcome(NamedTuple):
    """One class in one picture. ``hits`` and ``misses`` are (sizes, thresholds, detections)."""

    scores: np.ndarray
    hits: np.ndarray
    misses: np.ndarray
    n_true: np.ndarray


def _outside(areas: np.ndarray) -> np.ndarray:
    return (areas < _SIZES[:, :1]) | (areas > _SIZES[:, 1:])


def _matched(overlaps: np.ndarray, ignored: np.ndarray, crowd: np.ndarray) -> np.ndarray:
    """Give (sizes, thresholds, detections) the true object that each takes in turn, or -1.

    A detection takes the free object that it overlaps most, and an ignored one only if no other
    will do. Crowds stay free.
    """
    matches = np.full((len(_SIZES), len(THRESHOLDS), len(overlaps)), -1)
    free = np.ones((len(_SIZES), len(THRESHOLDS), overlaps.shape[1]), bool)
    for index in np.flatnonzero((overlaps >= THRESHOLDS[0]).any(1)):
        able = free & (overlaps[index] >= THRESHOLDS[:, None])
        counted = able & ~ignored[:, None]
        able = np.where(counted.any(2, keepdims=True), counted, able)
        best = len(crowd) - 1 - (able * overlaps[index])[..., ::-1].argmax(2)  # the last of equals
        sizes, thresholds = np.nonzero(able.any(2))
        matches[sizes, thresholds, index] = taken = best[sizes, thresholds]
        free[sizes, thresholds, taken] = crowd[taken]
    return matches


class Evaluation:
    """Matches predictions to the truth, and sums the outcomes up."""

    def __init__(self, kind: str, sigmas: Any = None) -> None:
        if kind not in KINDS:
            raise ValueError(unknown("kind", kind, KINDS))
        self.kind, self.sigmas = kind, sigmas
        self.outcomes: defaultdict[Any, list[_Outcome]] = defaultdict(list)
        self.pixel_errors: list[np.ndarray] = []
        self.n_pictures = self.n_keypoints = 0

    def add(self, truth: Instances, found: Instances) -> None:
        """Add one picture."""
        try:
            if len(found) and found.scores is None:
                raise ValueError("its predictions have no scores")
            for whose, objects in (("true", truth), ("predicted", found)):
                if len(objects) and self.kind not in objects:
                    raise ValueError(f"its {whose} objects have no {self.kind}")
            labels = truth.labels.tolist(), found.labels.tolist()
            for label in {*labels[0], *labels[1]}:
                rows = [np.array([entry == label for entry in part], bool) for part in labels]
                self.outcomes[label].append(self._outcome(truth[rows[0]], found[rows[1]]))
        except ValueError as error:
            raise ValueError(f"Sample {self.n_pictures} cannot be scored: {error}.") from None
        self.n_pictures += 1

    def state(self) -> list[tuple[Any, list[_Outcome]]]:
        """Give each class's outcomes, for another process to sum up."""
        return list(self.outcomes.items())

    def restore(self, states: list[list[tuple[Any, list[_Outcome]]]]) -> None:
        """Replace the outcomes by those of several states, in order."""
        self.outcomes.clear()
        for label, outcomes in (entry for state in states for entry in state):
            self.outcomes[label] += [_Outcome(*map(np.asarray, fields)) for fields in outcomes]

    def _outcome(self, truth: Instances, found: Instances) -> _Outcome:
        scores = np.zeros(0) if found.scores is None else found.scores
        order = np.argsort(-scores, kind="stable")[: 20 if self.kind == "keypoints" else 100]
        found, crowd = found[order], similarity.crowds(truth)
        ignored = crowd | _outside(similarity.true_areas(truth))
        if self.kind == "keypoints":
            overlaps, areas = similarity.of_keypoints(found, truth, self.sigmas)
            if truth.keypoints is not None:
                ignored |= ~(truth.keypoints[..., 2] > 0).any(1)
                self._note_errors(truth[~ignored[0]], found)
        else:
            measure = similarity.of_boxes if self.kind == "boxes" else similarity.of_masks
            overlaps, areas = measure(found, truth)
        matches = _matched(overlaps, ignored, crowd)
        counts = np.pad(~ignored, ((0, 0), (0, 1)))  # a match of -1 finds the added False
        hits = counts[np.arange(len(_SIZES))[:, None, None], matches]
        misses = (matches < 0) & ~_outside(areas)[:, None]
        return _Outcome(scores[order], hits, misses, counts.sum(1))

    def _note_errors(self, truth: Instances, found: Instances) -> None:
        """Pair objects by their boxes, since pairing them by their points would hide errors."""
        assert truth.keypoints is not None
        self.n_keypoints = max(self.n_keypoints, truth.keypoints.shape[1])
        if found.keypoints is None:
            return
        none = np.zeros((len(_SIZES), len(truth)), bool)
        matches = _matched(similarity.of_boxes(found, truth)[0], none, none[0])[0, 0]
        for index in np.flatnonzero(matches >= 0):
            given = truth.keypoints[matches[index]]
            distances = np.hypot(*(found.keypoints[index, :, :2] - given[:, :2]).T)
            self.pixel_errors.append(np.where(given[:, 2] > 0, distances, np.nan))

    def curves(self) -> dict[Any, tuple[np.ndarray, np.ndarray]]:
        """Give each true class's precision (sizes, thresholds, RECALLS) and its final recall."""
        curves = {label: _curve(outcomes) for label, outcomes in self.outcomes.items()}
        true = [label for label, (_, recall) in curves.items() if not np.isnan(recall[0, 0])]
        guessed = [k for k, outcomes in self.outcomes.items() if any(len(o[0]) for o in outcomes)]
        if true and guessed and len({isinstance(k, str) for k in (*true, *guessed)}) > 1:
            raise ValueError(
                f"The true labels are {first_few(list(map(repr, true)))}, and the predicted ones "
                f"{first_few(list(map(repr, guessed)))}. Give both as text, or both as numbers."
            )
        return {label: curves[label] for label in sorted(true, key=lambda k: (str(type(k)), k))}

    def summary(self) -> dict[str, Any]:
        """Give the figures of :func:`evaluate_objects`."""
        curves = self.curves()
        shape = (len(curves), len(_SIZES), len(THRESHOLDS))
        precision = np.reshape([curve.mean(2) for curve, _ in curves.values()], shape)
        figures: dict[str, Any] = {
            "AP": _mean(precision[:, 0]),
            "AP50": _mean(precision[:, 0, 0]),
            "AP75": _mean(precision[:, 0, 5]),
            "recall": _mean(np.array([recall[0] for _, recall in curves.values()])),
            "AP_small": _mean(precision[:, 1]),
            "AP_medium": _mean(precision[:, 2]),
            "AP_large": _mean(precision[:, 3]),
            "AP_by_class": dict(zip(curves, map(_mean, precision[:, 0]), strict=True)),
        }
        if self.kind == "keypoints":
            errors = np.reshape(self.pixel_errors, (len(self.pixel_errors), self.n_keypoints))
            figures["pixel_error"] = np.array([_mean(column) for column in errors.T])
        return figures


def _mean(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else float("nan")


def _curve(outcomes: list[_Outcome]) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(-np.concatenate([outcome.scores for outcome in outcomes]), kind="stable")
    hits = np.concatenate([outcome.hits for outcome in outcomes], 2)[..., order]
    misses = np.concatenate([outcome.misses for outcome in outcomes], 2)[..., order]
    n_true = np.sum([outcome.n_true for outcome in outcomes], 0)
    curve = np.full((len(_SIZES), len(THRESHOLDS), len(RECALLS)), np.nan)
    final = curve[..., 0].copy()
    for place in np.ndindex(final.shape):
        if count := n_true[place[0]]:
            right, wrong = hits[place].cumsum(), misses[place].cumsum()
            precision = np.append(right / (right + wrong + np.spacing(1)), 0)
            envelope = np.maximum.accumulate(precision[::-1])[::-1]
            curve[place] = envelope[np.searchsorted(right / count, RECALLS)]
            final[place] = hits[place].sum() / count
    return curve, final


def _size_of(objects: Any) -> Any:
    """Give the picture's size, if these objects state it or their masks show it."""
    if not isinstance(objects, Mapping):
        return getattr(objects, "image_size", None)
    shape = tuple(getattr(objects.get("masks"), "shape", ()))
    stated = objects.get("image_size")
    if stated is not None:
        return tuple(stated)
    return shape[1:] if len(shape) == 3 and shape[0] else None


def evaluated(y_true: Any, y_pred: Iterable[Any], kind: str, sigmas: Any) -> Evaluation:
    """Match each picture's predictions to its truth."""
    evaluation = Evaluation(kind, sigmas)
    y_true, y_pred = list(y_true), list(y_pred)
    if len(y_true) != len(y_pred):
        raise ValueError(f"y_true has {len(y_true)} pictures, and y_pred has {len(y_pred)}.")
    for row, (truth, found) in enumerate(zip(y_true, y_pred, strict=True)):
        size = _size_of(truth) or _size_of(found)
        found = as_instances(found, f"Sample {row} of y_pred", size)
        truth = as_instances(truth, f"Sample {row} of y_true", size or found.image_size)
        evaluation.add(with_room(truth, truth.image_size or found.image_size), found)
    return evaluation


def evaluate_objects(
    y_true: Any, y_pred: Any, kind: str = "boxes", *, sigmas: Any = None
) -> dict[str, Any]:
    """Score predicted objects as COCO does. A figure with no true object behind it is NaN.

    Parameters
    ----------
    y_true, y_pred : sequence of Instances or dict
        Each picture's objects. Predictions need ``scores``, and should come from a low ``conf``.
    kind : {"boxes", "masks", "keypoints"}, default="boxes"
        What must agree.
    sigmas : float or array-like of shape (K,), optional
        How loosely each keypoint is judged. By default COCO's for 17 points, and else 0.1.

    Returns
    -------
    dict
        ``AP`` (over overlaps of 0.5 to 0.95), ``AP50``, ``AP75``, ``recall``, ``AP_small``,
        ``AP_medium``, ``AP_large`` and ``AP_by_class``. For keypoints also ``pixel_error``: each
        point's mean distance, over the objects whose boxes were found at an IoU of 0.5.

    Examples
    --------
    >>> from fitvision.metrics import evaluate_objects
    >>> truth = [{"boxes": [[0, 0, 10, 10]], "labels": ["cat"]}]
    >>> found = [{"boxes": [[0, 0, 10, 7.2]], "labels": ["cat"], "scores": [0.9]}]
    >>> round(evaluate_objects(truth, found)["AP"], 6)
    0.5
    """
    return evaluated(y_true, y_pred, kind, sigmas).summary()
