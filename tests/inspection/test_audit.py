import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GroupKFold, ShuffleSplit
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors
from sklearn.svm import SVC
from torch import nn

from fitvision import Detector, Embedder, Instances
from fitvision.datasets import load_image_folder, make_shapes
from fitvision.inspection import audit
from fitvision.nets import backbones
from helpers import blobs, finder, matcher, quick, striped


def flipped(y, rows, n_classes=3):
    return np.where(np.isin(np.arange(len(y)), rows), (y + 1) % n_classes, y)


def scenes(n, size=(96, 128)):
    """Smooth random colour images."""
    coarse = np.random.default_rng(0).integers(0, 256, (n, 6, 8, 3), np.uint8)
    return [
        Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BICUBIC) for pixels in coarse
    ]


@pytest.mark.parametrize(
    ("data", "estimator"),
    [
        (blobs, None),
        (blobs, LogisticRegression()),
        (striped, quick(epochs=4)),
        (striped, Embedder(nn.AdaptiveAvgPool2d(4))),
    ],
)
def test_flipped_labels_come_first_with_the_right_ones(data, estimator):
    (X, y), names, rows = data(), np.array(["cat", "dog", "eel"]), [5, 21, 40]
    found = audit(X, names[flipped(y, rows)], estimator=estimator, cv=3, random_state=0)
    first = found.label_errors[:3]
    assert sorted(first) == rows and len(found.label_errors) < 12
    assert found.suggested_labels[:3].tolist() == names[y[first]].tolist()
    assert not found.duplicates and not hasattr(estimator, "model_")


def test_a_wrong_number_and_a_wrong_tag_are_found():
    X, y = blobs()
    values = X @ np.arange(5.0) + 40 * (np.arange(60) == 9)
    found = audit(X, values, estimator=LinearRegression(), random_state=0)
    assert found.label_errors[0] == 9 and found.suggested_labels[0] == pytest.approx(values[9] - 40)
    assert audit(X, values, cv=2, random_state=0).label_errors[0] == 9
    tags = np.eye(3, dtype=int)[flipped(y, [4])]
    found = audit(X, tags, estimator=KNeighborsClassifier(), random_state=0)
    assert found.label_errors[0] == 4 and found.suggested_labels[0].tolist() == [0, 1, 0]


def test_a_copy_never_vouches_for_a_wrong_label_and_a_lone_class_is_not_judged():
    X, y = blobs()
    y = flipped(y, [0])
    y[1] = 7
    rows = [*range(60), 0, 0]
    for cv in (5, GroupKFold(3)):
        found = audit(X[rows], y[rows], estimator=KNeighborsClassifier(1), cv=cv, random_state=0)
        assert {0, 60, 61} <= set(found.label_errors) and 1 not in found.label_errors
    assert [group.tolist() for group in found.duplicates] == [[0, 60, 61]]


def test_resized_and_recompressed_copies_are_grouped_and_a_blank_stands_out(tmp_path):
    images = scenes(30)
    patched = images[3].copy()
    patched.paste("white", (40, 40, 56, 56))
    images += [
        images[0],
        images[0].resize((48, 36)),
        images[1].resize((300, 200)),
        images[2],
        patched,
    ]
    images.append(Image.new("RGB", (70, 70)))
    for index, image in enumerate(images):
        image.save(tmp_path / f"{index:02}.jpg", quality=20 if index == 33 else 90)
    found = audit(iter(sorted(tmp_path.iterdir())), estimator=quick())
    assert [rows.tolist() for rows in found.duplicates] == [[0, 30, 31], [1, 32], [2, 33]]
    assert len(set(found.groups)) == 32 and found.groups[0] == found.groups[31]
    assert found.outliers.tolist() == [35] and not len(found.label_errors)


def test_deep_images_are_compared_on_their_own_scale():
    X = load_digits().images[:200] * 100 - 300
    found = audit(np.concatenate([X, X[[7]] + np.eye(8) * 20]))
    assert [rows.tolist() for rows in found.duplicates] == [[7, 200]]


@pytest.mark.parametrize("n", [300, 12_000])
def test_near_rows_and_far_ones_are_found_exactly_or_by_cells(n):
    draws = np.random.default_rng(0)
    X = draws.normal(size=(n, 24)) * np.logspace(0, 4, 24) + 1e6
    X[-20:] = X[:20] + 0.02 * X.std(0) * draws.normal(size=(20, 24))
    X[50] += 5 * X.std(0)
    found = audit(X)
    assert [rows.tolist() for rows in found.duplicates] == [[i, n - 20 + i] for i in range(20)]
    assert found.outliers[0] == 50 and len(found.outliers) < 0.01 * n
    scaled = ((X - X.mean(0)) / X.std(0))[:-20]
    exact = NearestNeighbors(n_neighbors=11).fit(scaled).kneighbors(scaled[:200])[0][:, -1]
    ratios = found.outlier_scores[:200] / exact
    assert ratios.min() > 0.9999 and ratios.mean() < (1.0001 if n < 1000 else 1.1)


@pytest.mark.parametrize(
    "X", [np.ones((1, 3)), np.ones((5, 3)), np.eye(2), np.zeros((4, 9, 9), np.uint8)]
)
def test_tiny_and_constant_sets_have_no_outliers(X):
    found = audit(X)
    assert not len(found.outliers) and len(set(found.groups)) == len(np.unique(X, axis=0))


@pytest.mark.slow
def test_images_with_missing_or_mislabelled_boxes_are_ranked_first(tmp_path):
    X, y = make_shapes(60, max_objects=2, random_state=0)
    for found in y:
        found.labels = np.where(found.labels == "ring", "ring", "solid")
    lost, y[3] = y[3], y[3][:0]
    y[8].labels = np.where(y[8].labels == "ring", "solid", "ring")
    detector = finder(
        epochs=25, lr=0.02, augment="flip", ema=False, checkpoint_dir=tmp_path / "run"
    )
    found = audit(X, y, estimator=detector, cv=2, random_state=0)
    assert {3, 8} <= set(found.label_errors[:8]) and not (tmp_path / "run").exists()
    suggested = found.suggested_labels[found.label_errors.tolist().index(3)]
    assert np.abs(suggested.boxes[0] - lost.boxes).max(1).min() < 5


def test_the_threshold_for_counting_does_not_hide_a_likely_object(monkeypatch):
    def predict(self, X):
        found = Instances([[1, 1, 9, 9]], ["unseen"], scores=[0.5])
        return [found[found.scores > (self.conf_ if self.conf == "auto" else self.conf)] for _ in X]

    monkeypatch.setattr(Detector, "predict", predict)
    monkeypatch.setattr(Detector, "conf_", 0.7, raising=False)
    X, y = make_shapes(4, 32, random_state=0)
    found = audit(X, y, estimator=finder(epochs=1, conf="auto"), cv=2, random_state=0)
    assert sorted(found.label_errors) == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore:The groups parameter")
def test_what_cannot_be_audited_is_named():
    X, y = blobs()
    for options, error, words in [
        ({"estimator": SVC()}, TypeError, "predict_proba"),
        ({"estimator": matcher()}, ValueError, "only once it is fitted"),
        ({"cv": 1}, ValueError, "cv must be from 2"),
        ({"cv": ShuffleSplit()}, ValueError, "every sample once"),
    ]:
        with pytest.raises(error, match=words):
            audit(X, y, **options)
    with pytest.raises(ValueError, match="X has 60 and y has 59"):
        audit(X, y[1:])
    with pytest.raises(TypeError, match="y holds objects"):
        audit(*make_shapes(6), estimator=LogisticRegression())


@pytest.mark.slow
def test_photos_are_audited_on_dinov2s_features(shared, weights):
    weights(backbones.DINOV2)
    X, y = load_image_folder(shared / "trashnet" / "train")
    rows = np.concatenate([np.flatnonzero(y == name)[:200:10] for name in ("cardboard", "glass")])
    X, y = X[rows], y[rows]
    y[4] = "glass"
    assert audit(X, y, random_state=0).label_errors[0] == 4
