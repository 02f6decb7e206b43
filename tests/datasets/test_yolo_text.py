"""What the numbers in YOLO label files are, and what an image without labels is."""

import json
import warnings

import numpy as np
import pytest

import exports
from exports import image, images, write
from fitvision.datasets import load_dataset, load_yolo

pytestmark = pytest.mark.filterwarnings("error")
SCALE = np.array(exports.SIZE[::-1])


def folder(root, files):
    for number, rows in enumerate(files):
        image(root / "images" / f"{number:02}.png")
        lines = (" ".join(f"{value:.6g}" for value in [0, *row]) for row in rows)
        write(root / "labels" / f"{number:02}.txt", "\n".join(lines))
    return root


def drawn(rng, form):
    """Give an object's numbers, and its box, keypoints and whether it has a mask."""
    sides = rng.uniform(0.08, 0.45, 2)
    centre = rng.uniform(sides / 2, 1 - sides / 2)
    box = np.r_[centre - sides / 2, centre + sides / 2]
    if form == "box":
        return [*centre, *sides], box, None
    if form in ("polygon", "corners", "box and polygon"):
        count = 4 if form == "corners" else rng.integers(5, 14)
        turns = (np.arange(count) + rng.uniform(0, 0.8, count)) / count + rng.random()
        ring = np.c_[np.cos(2 * np.pi * turns), np.sin(2 * np.pi * turns)]
        ring = centre + ring * sides / 2 * rng.uniform(0.6, 1, (count, 1))
        low, high = ring.min(0), ring.max(0)
        first = [*(low + high) / 2, *(high - low)] if form == "box and polygon" else []
        return [*first, *ring.ravel()], np.r_[low, high], None
    count, third = form
    points = rng.uniform(box[:2], box[2:], (count, 2))
    thirds = {"none": np.zeros((count, 0)), "flag": rng.integers(1, 3, (count, 1))}
    thirds |= {"ones": np.ones((count, 1)), "confidence": rng.uniform(0.55, 1, (count, 1))}
    return [*centre, *sides, *np.c_[points, thirds[third]].ravel()], box, points


POSES = [(count, third) for count in (2, 17) for third in ("none", "flag", "ones")]
FORMS = ["box", "polygon", "corners", "box and polygon", *POSES, (1, "flag"), (4, "confidence")]


@pytest.mark.slow
@pytest.mark.parametrize("extra", ["", "score", "track", "score track"])
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_the_folder_shows_what_its_numbers_are(form, extra, tmp_path):
    rng = np.random.default_rng(list(f"{form}{extra}".encode()))
    objects = [[drawn(rng, form) for _ in range(5)] for _ in range(5)]
    scores = rng.uniform(0.25, 1, (5, 5))
    files = [
        [
            [*one[0], *[scores[i, j]] * ("score" in extra), *[1 + i + j] * ("track" in extra)]
            for j, one in enumerate(own)
        ]
        for i, own in enumerate(objects)
    ]
    for found, own, sure in zip(
        load_dataset(folder(tmp_path, files))[1], objects, scores, strict=True
    ):
        np.testing.assert_allclose(found.boxes, [o[1] * np.tile(SCALE, 2) for o in own], atol=0.01)
        assert ("masks" in found) == (form in FORMS[1:4])
        assert ("keypoints" in found) == isinstance(form, tuple)
        if "keypoints" in found:
            expected = [o[2] * SCALE for o in own]
            np.testing.assert_allclose(found.keypoints[..., :2], expected, atol=0.01)
        assert (
            found.scores == pytest.approx(sure, abs=1e-5)
            if "score" in extra
            else "scores" not in found
        )


BOX = [0.5, 0.5, 0.625, 1 / 6]  # 40 by 8 pixels


@pytest.mark.parametrize(
    "angles", [[90, 30, 0], [45, 45, 2], [-12.5, 3, 88], [1.4, 0.3, 0.6], [0.5, 0.02, 0.9]]
)
def test_an_angle_is_no_score_and_no_track(angles, tmp_path):
    with pytest.raises(ValueError, match=r"00\.txt, line \d.*extra: degrees"):
        load_dataset(folder(tmp_path, [[[*BOX, angle] for angle in angles]]))


@pytest.mark.parametrize(("low", "high"), [(0, 0.8), (0, np.pi), (-1.5, 1.5), (0, 90), (-90, 0)])
@pytest.mark.parametrize("count", [1, 40])
def test_a_box_with_an_angle_and_a_score_is_no_triangle(low, high, count, tmp_path):
    rng = np.random.default_rng(0)
    ends = rng.uniform([low, 0.25], [high, 1], (count, 2))
    folder(tmp_path, [[[*drawn(rng, "box")[0], *two] for two in ends]])
    with pytest.raises(ValueError, match=r"00\.txt, line 1.*extra: \[degrees, score\]"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(("last", "task"), [(0.85, None), (0.45, "segment")])
def test_triangles_are_told_by_the_folder_or_by_the_task(last, task, tmp_path):
    rows = [[x, 0.2, x + 0.1, 0.2, x, 0.7] for x in np.linspace(0.35, last, 12)]
    (found,) = load_dataset(folder(tmp_path, [rows]), task=task)[1]
    np.testing.assert_allclose(found.boxes[0], np.r_[[0.35, 0.2] * SCALE, [0.45, 0.7] * SCALE])


@pytest.mark.parametrize(
    ("extra", "numbers", "box", "score"),
    [
        ("degrees", [90], [28, 4, 36, 44], None),
        ("[radians, score]", [np.pi / 2, 0.1], [28, 4, 36, 44], 0.1),
        ("track", [90], [12, 20, 52, 28], None),
        ("score", [0.1], [12, 20, 52, 28], 0.1),
    ],
)
def test_a_yaml_names_the_numbers_after_a_box(extra, numbers, box, score, tmp_path):
    write(folder(tmp_path, [[[*BOX, *numbers]]]) / "data.yaml", f"extra: {extra}")
    (found,) = load_dataset(tmp_path)[1]
    np.testing.assert_allclose(found.boxes, [box], atol=0.01)
    assert (found.scores and found.scores[0]) == score


@pytest.mark.parametrize(("first", "scores"), [([7, 512], None), ([0.98, 0.9], [0.98, 0.9])])
def test_a_track_or_a_confidence_may_come_before_the_box(first, scores, tmp_path):
    (found,) = load_dataset(folder(tmp_path, [[[value, *BOX] for value in first]]))[1]
    np.testing.assert_allclose(found.boxes, [[12, 20, 52, 28]] * 2, atol=0.01)
    assert scores == (None if found.scores is None else found.scores.tolist())
    assert found["scores" if scores else "track_ids"].tolist() == first


def test_a_line_that_fits_two_forms_is_settled_by_the_task_or_by_another_split(tmp_path):
    row = [0.5, 0.5, 0.4, 0.4, 0.55, 0.45]
    folder(tmp_path / "val", [[row]])
    with pytest.raises(ValueError, match=r"task='segment'.*kpt_shape: \[1, 2\]"):
        load_dataset(tmp_path / "val")
    assert "masks" in load_dataset(tmp_path / "val", task="segment")[1][0]
    assert "keypoints" in load_dataset(tmp_path / "val", task="pose")[1][0]
    rng = np.random.default_rng(0)
    folder(tmp_path / "train", [[drawn(rng, (1, "none"))[0] for _ in range(30)]])
    assert "keypoints" in load_dataset(tmp_path, "val")[1][0]


def test_many_tracks_are_told_from_whole_degrees_by_their_motion(tmp_path):
    rng = np.random.default_rng(0)

    def frame():
        return [[*drawn(rng, "box")[0], number] for number in range(1, 41)]

    with pytest.raises(ValueError, match="extra: degrees"):
        load_dataset(folder(tmp_path, [frame() for _ in range(3)]))
    (found, *_) = load_dataset(folder(tmp_path, [frame()] * 3))[1]
    assert found["track_ids"].tolist() == [*range(1, 41)] and "scores" not in found


def test_a_pair_of_zeros_is_an_unlabelled_keypoint(tmp_path):
    row = [0.7, 0.7, 0.2, 0.2, 0.65, 0.75, 0, 0, 0.75, 0.62]
    assert load_dataset(folder(tmp_path, [[row]]))[1][0].keypoints[0, :, 2].tolist() == [2, 0, 2]


def counts(*args, loader=load_dataset, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        y = loader(*args, **options)[1]
    return len(y), sum(not len(found) for found in y), " ".join(str(w.message) for w in caught)


@pytest.mark.parametrize("loader", [load_dataset, load_yolo])
@pytest.mark.parametrize("described", [False, True])
def test_only_a_few_missing_label_files_are_backgrounds(described, loader, tmp_path):
    exports.yolo(tmp_path, n=8)
    if described:
        write(tmp_path / "data.yaml", "train: images\nnames: [nut, bolt]")
    write(tmp_path / "labels/p7.txt", "")
    images(tmp_path / "images", 10)
    assert counts(tmp_path, loader=loader) == (10, 3, "")
    assert counts(tmp_path, loader=loader, unlabelled="skip")[:2] == (7, 0)
    images(tmp_path / "images", 11)
    total, empty, said = counts(tmp_path, loader=loader)
    assert (total, empty) == (8, 1) and "unlabelled='background' keeps them (3)" in said
    assert counts(tmp_path, loader=loader, unlabelled="background") == (11, 4, "")


def with_unopened_images(export, root, count):
    """Export two labelled images, and others in which nothing was drawn."""
    file = export(root, attributes={"occluded": False}) if export is exports.coco else export(root)
    folder = next(root.rglob("p0.png")).parent
    names = [image(folder / f"q{i}.png", seed=10 + i).name for i in range(count)]
    if export is exports.cvat:
        entries = "".join(f'<image name="{name}" width="64" height="48"/>' for name in names)
        return write(file, file.read_text().replace("</annotations>", f"{entries}</annotations>"))
    content = json.loads(file.read_text())
    if export is exports.via:
        content |= {name: {"filename": name, "regions": []} for name in names}
    else:
        content["images"] += [{"id": name, "file_name": name} for name in names]
    return write(file, content)


@pytest.mark.parametrize("export", [exports.cvat, exports.via, exports.coco])
def test_an_unfinished_project_does_not_teach_background(export, tmp_path):
    assert counts(with_unopened_images(export, tmp_path / "a", 2)) == (4, 2, "")
    file = with_unopened_images(export, tmp_path / "b", 3)
    assert counts(file)[:2] == (2, 0)
    assert counts(file, unlabelled="background") == (5, 3, "")
