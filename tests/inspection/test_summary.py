"""The opening of a report: the score with its interval, the weakest classes and the advice."""

import numpy as np
import pytest

from fitvision._data.images.sequences import ImageSequence
from fitvision._tasks.outcomes import Assessment, Outcome
from fitvision.inspection import report
from fitvision.inspection.summary import summarised
from fitvision.inspection.tables import formatted
from fitvision.metrics import weighted
from helpers import blobs, quick


def assessed(n_right, n, images=None, confusion=None, **metrics):
    score = weighted.mean("accuracy", (np.arange(n) < n_right).astype(float))
    outcome = Outcome({"accuracy": n_right / n, **metrics}, confusion=confusion, score=score)
    return Assessment(outcome, n, images)


def history(scores, loss=1.0):
    return [{"loss": loss, "val_loss": 1.1, "val_score": score} for score in scores]


def test_few_samples_give_few_digits_and_ask_for_more():
    few, many = summarised(assessed(11, 18)), summarised(assessed(61_110, 100_000))
    assert few.worded().startswith("0.61 (0.3") and many.worded() == "0.611 (0.608 to 0.614)"
    assert few.advice[0].startswith("Score on more samples. About 340 ") and not many.advice


def test_copies_of_an_image_are_not_more_evidence():
    images = np.random.default_rng(0).integers(0, 256, (10, 3, 16, 16), np.uint8).repeat(20, 0)
    copies = summarised(assessed(120, 200, ImageSequence(images, "NCHW"))).interval
    apart = summarised(assessed(120, 200)).interval
    assert copies.high - copies.low > 3 * (apart.high - apart.low)


@pytest.mark.parametrize(
    ("rows", "given", "expected"),
    [
        (history([0.5, 0.6, 0.6, 0.6]), {}, None),
        (history([0.3, 0.4, 0.5, 0.6]), {}, "Start a new run of over 4 epochs"),
        (history([0.5, 0.6, 0.6, 0.6], loss=0.1), {}, "Label more samples"),
        ([], {"AP_small": 0.1, "AP_medium": 0.6, "AP_large": np.nan}, "Raise image_size"),
        ([], {"AP_small": np.nan, "AP_medium": 0.6}, None),
        ([], {"calibration_error": 0.2}, "Calibrate"),
        ([], {"confusion": {("a", "b"): 8, ("b", "a"): 1, ("c", None): 1}}, "of a: 80% of"),
    ],
)
def test_advice_is_given_only_where_the_data_show_it(rows, given, expected):
    advice = summarised(assessed(600, 1000, **given), rows).advice
    assert [expected in line for line in advice] == ([True] if expected else [])


def test_the_weakest_classes_come_first_and_equals_are_not_named():
    each = {"a": 0.9, "b": 0.2, "c": np.nan, "d": 0.5}
    assert summarised(assessed(6, 9, f1_by_class=each)).weakest == "Weakest by f1: b 0.20, d 0.50"
    assert summarised(assessed(9, 9, f1_by_class={"a": 1.0, "b": 1.0})).weakest is None


def test_figures_in_any_unit_keep_their_first_digits():
    values = [0.6111, 0.0, 1.0, 0.00123, 12.345, 1234.5, -0.5, 3, np.nan]
    expected = ["0.61", "0.00", "1.00", "0.0012", "12.3", "1234", "-0.50", "3", "-"]
    assert [formatted(value, 2) for value in values] == expected


def test_the_report_opens_with_the_score(tmp_path):
    X, y = blobs()
    labels = np.array(["<a>", "b", "c"])
    fitted = quick(epochs=20).fit(X, labels[y])
    truth = labels[np.where(np.arange(len(y)) < 12, 0, y)]
    page = report(fitted, X, truth, tmp_path / "page.html").read_text("utf-8")
    opening = page.partition("All figures")[0]
    assert f"accuracy <strong>{fitted.score(X, truth):.2f} (" in opening
    assert "Weakest by f1" in opening and "Score on more" in opening and "<a>" not in page
