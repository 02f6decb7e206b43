"""No reader takes an untouched draft for the truth."""

import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fitvision import Instances, datasets
from fitvision._cli.main import main
from fitvision.datasets import load_coco, load_dataset, write_coco, write_labelme, write_yolo

SIZE = (60, 80)
WRITERS = {
    "labelme": "set",
    "yolo": "set",
    "voc": "set",
    "dota": "set",
    "coco": "set.json",
    "label_studio": "set.json",
    "geojson": "set.geojson",
}
KINDS = ("boxes", "masks", "corners", "keypoints")
pytestmark = pytest.mark.filterwarnings(
    "ignore:The VOC format", "ignore:.* still has", "ignore:Reading"
)


@pytest.fixture
def X(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 255, (3, *SIZE, 3))):
        Image.fromarray(np.uint8(pixels)).save(f"photos/{index}.png")
    return [str(tmp_path / "photos" / f"{index}.png") for index in range(3)]


def predicted(kind="boxes", seed=0):
    """Two objects, of which one reaches past the image's edge."""
    rng = np.random.default_rng(seed)
    centres = np.array([[25, 25], [72, 40]]) + rng.uniform(-3, 3, (2, 2))
    fields = {"boxes": np.c_[centres - 12, centres + 12].clip(0, [80, 60, 80, 60])}
    if kind == "masks":
        y, x = np.indices(SIZE)
        distances = [np.hypot(x - cx, y - cy) for cx, cy in centres]
        fields["masks"] = np.array([(d < 11) & (d > 4) & (abs(y - 25) > 1) for d in distances])
    elif kind == "corners":
        fields = {"oriented_boxes": np.c_[centres, [24, 24], [10, 10], rng.uniform(10, 80, 2)]}
    elif kind == "keypoints":
        points = centres[:, None] + rng.uniform(-4, 4, (2, 3, 2))
        fields["keypoints"] = np.dstack([points, [[0.9, 0.2, 0.7]] * 2])
    return Instances(labels=["cat", "dog"], scores=[0.9, 0.6], image_size=SIZE, **fields)


def true(objects):
    objects = objects[:]
    objects.scores = None
    if objects.keypoints is not None:
        objects.keypoints[..., 2] = 2
    return objects


def stems(path, **options):
    return [Path(image).stem for image in load_dataset(path, **options)[0]]


def edit(file, change):
    """Save a JSON file as a tool does: in its own layout, with what the change does."""
    content = json.loads(Path(file).read_bytes())
    change(content)
    Path(file).write_bytes(b"\xef\xbb\xbf" + json.dumps(content, indent=2, sort_keys=True).encode())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("format", WRITERS)
def test_every_format_leaves_out_its_drafts_until_they_are_accepted(X, format, kind):
    y = [true(predicted(kind, 0)), predicted(kind, 1), predicted(kind, 2)]
    getattr(datasets, f"write_{format}")(X, y, path := WRITERS[format])
    with pytest.warns(UserWarning, match=r"drafts that nobody has changed.*\(2\)"):
        assert stems(path) == ["0"]
    assert stems(path, unlabelled="background") == ["0"]
    images, labels = load_dataset(path, unlabelled="keep")
    assert len(images) == 3 and [entry is None for entry in labels] == [False, True, True]
    assert stems(path, drafts="accept") == ["0", "1", "2"]
    assert main(["label", path, "--accept", "2.png"]) == 0
    assert stems(path) == ["0", "2"]


@pytest.mark.parametrize("kind", ["boxes", "masks"])
@pytest.mark.parametrize("export", ["coco", "voc", "yolo", "labelme"])
def test_a_draft_is_known_in_a_tools_export_of_another_format(X, export, kind):
    write_labelme(X, [predicted(kind, seed) for seed in range(3)], "drafts")
    images, y = load_dataset("drafts", drafts="accept")
    y = [true(objects) for objects in y]
    y[1].labels[0] = "dog"
    Path("elsewhere").mkdir()
    copies = [shutil.copy(image, f"elsewhere/renamed_{Path(image).name}") for image in images]
    getattr(datasets, f"write_{export}")(copies, y, f"elsewhere/{WRITERS[export]}")
    shutil.move("elsewhere", "drafts/export")
    assert stems(f"drafts/export/{WRITERS[export]}") == ["renamed_1"]


def test_rounding_to_whole_pixels_is_no_correction_and_moving_a_side_is(X):
    y = [predicted(seed=seed) for seed in range(3)]
    datasets.write_voc(X, y, "set")
    whole = [Instances(np.floor(objects.boxes), objects.labels) for objects in y]
    whole[2].boxes[0, 2] += 2
    datasets.write_voc(X, whole, "saved")
    shutil.copytree("saved/Annotations", "set/Annotations", dirs_exist_ok=True)
    assert stems("set") == ["2"]


CORRECTIONS = {
    "tick": lambda content: content["flags"].update({"draft reviewed": True}),
    "delete": lambda content: content["shapes"].pop(),
    "rename": lambda content: content["shapes"][0].update(label="fox"),
    "move one point": lambda content: content["shapes"][0]["points"][2].__setitem__(0, 24.5),
}


@pytest.mark.parametrize("keeps_list", [True, False])
@pytest.mark.parametrize("correction", CORRECTIONS)
def test_a_labelme_draft_counts_once_it_is_changed_or_ticked(X, correction, keeps_list):
    write_labelme(X, [predicted("masks", seed) for seed in range(3)], "drafts")
    if not keeps_list:  # as when the pairs of files are copied to another folder
        Path("drafts/drafts.fitvision").unlink()
    edit("drafts/0.json", lambda content: content["shapes"].reverse())
    with pytest.raises(ValueError, match="drafts that nobody has changed.*--accept"):
        load_dataset("drafts")
    edit("drafts/1.json", CORRECTIONS[correction])
    images, y = load_dataset("drafts")
    assert [Path(image).stem for image in images] == ["1"] and y[0].scores is None


def test_a_coco_draft_is_known_by_its_own_mark_and_by_the_list_alone(X):
    write_coco(X, [predicted(seed=0), predicted(seed=1), predicted()[:0]], "drafts.json")
    edit("drafts.json", lambda content: content["annotations"][0].update(category_id=2))
    Path("moved").mkdir()
    shutil.copy("drafts.json", "moved/labels.json")

    def as_cvat_exports(content):
        for image in content["images"]:
            del image["fitvision_draft"]
        for entry in content["annotations"]:
            entry.update(bbox=np.round(entry["bbox"], 2).tolist(), score=None)

    edit("drafts.json", as_cvat_exports)
    shutil.copy("drafts.json", "export.json")
    assert stems("drafts.json") == stems("export.json") == ["0"]
    Path(".drafts.json.drafts.fitvision").unlink()
    assert stems("moved/labels.json", images="photos") == ["0"]
    assert len(load_coco("moved/labels.json", "photos", drafts="accept")[0]) == 3


def test_predicting_on_a_set_leaves_its_true_labels_alone(X):
    y = [predicted(seed=0), predicted(seed=1), predicted()[:0]]
    write_coco(X, [Instances(objects.boxes.round(), objects.labels) for objects in y], "true.json")
    write_coco(X, y, "predicted.json")
    with warnings.catch_warnings(action="error"):
        assert stems("true.json") == ["0", "1", "2"]


def test_true_labels_that_are_written_over_a_draft_count(X):
    y = [predicted(seed=seed) for seed in range(3)]
    write_yolo(X, y, "set")
    write_yolo(X[:1], [true(y[0])], "set", overwrite=True)
    assert stems("set") == ["0"]


def test_a_damaged_list_is_named_and_a_resaved_one_is_read(X):
    write_yolo(X, [true(predicted()), predicted(seed=1), predicted(seed=2)], "set")
    lines = (listed := Path("set/drafts.fitvision")).read_text().splitlines()
    listed.write_bytes("\r\n".join([*lines, "", ""]).encode("utf-16"))
    assert stems("set") == ["0"]
    listed.write_text("\n".join([lines[0], lines[1][:40]]))
    with pytest.raises(ValueError, match="drafts.fitvision, line 2: not an entry"):
        load_dataset("set")
    listed.unlink()  # which the message offers, once all are reviewed
    assert stems("set") == ["0", "1", "2"]


@pytest.mark.parametrize("kind", KINDS)
def test_true_labels_come_back_from_label_studios_tasks(X, kind):
    y = [true(predicted(kind, seed)) for seed in range(3)]
    datasets.write_label_studio(X, y, "out/tasks.json")
    images, read = load_dataset("out/tasks.json", task="obb" if kind == "corners" else None)
    assert images.tolist() == X
    for ours, theirs in zip(read, y, strict=True):
        assert ours.labels.tolist() == theirs.labels.tolist()
        np.testing.assert_allclose(ours[kind], theirs[kind], atol=1e-6)


def test_label_studio_takes_classes_once_it_is_told_whose_they_are(X):
    names = ['<b>"a" & b', "dog", None]
    with pytest.raises(ValueError, match="drafts=True"):
        datasets.write_label_studio(X, names, "tasks.json")
    assert not list(Path().glob("tasks.*"))
    text = datasets.write_label_studio(X, names, "tasks.json", drafts=False).read_text()
    assert '<Choice value="&lt;b&gt;&quot;a&quot; &amp; b" />' in text and '"single"' in text
    assert load_dataset("tasks.json")[1].tolist() == names[:2]
    rows, options = [[1, 1], [0, 1], [1, 0]], {"classes": ["a", "b"], "drafts": True}
    assert "multiple" in datasets.write_label_studio(X, rows, "tags.json", **options).read_text()
    with pytest.raises(ValueError, match="drafts that nobody has changed"):
        load_dataset("tags.json")
    assert load_dataset("tags.json", drafts="accept")[1].tolist() == rows


def test_in_label_studio_submitting_accepts_and_copying_predictions_does_not(X):
    datasets.write_label_studio(X, [predicted(seed=seed) for seed in range(3)], "tasks.json")

    def worked_on(tasks):
        for task, lead_time in zip(tasks, (2.5, None), strict=False):
            (prediction,) = task["predictions"]
            made = {"result": prediction["result"], "prediction": prediction}
            task["annotations"] = [made | {"lead_time": lead_time}]

    edit("tasks.json", worked_on)
    assert stems("tasks.json") == ["0"]
    Path(".tasks.json.drafts.fitvision").unlink()
    assert stems("tasks.json") == ["0"]


@pytest.mark.parametrize("option", ["keep", "background"])
@pytest.mark.parametrize("format", WRITERS)
def test_an_unlabelled_copy_of_a_labelled_image_is_left_out(X, format, option):
    y = [true(predicted("boxes", row)) for row in range(2)]
    getattr(datasets, f"write_{format}")(X[:2], y, path := WRITERS[format])
    first = Path(load_dataset(path)[0][0])
    for name, source in {"copy": first, "new": X[2], "new again": X[2]}.items():
        shutil.copy(source, first.with_stem(name))
    with pytest.warns(UserWarning, match="unlabelled copies of other images.*copy.png"):
        images, _ = load_dataset(path, unlabelled=option)
    assert sorted(Path(image).read_bytes() for image in images) == sorted(
        Path(image).read_bytes() for image in X
    )


def test_a_copy_without_a_yolo_label_file_is_no_background_by_default(tmp_path):
    images, y = datasets.make_shapes(6, 32, random_state=0)
    X = [tmp_path / f"{row}.png" for row in range(6)]
    for pixels, file in zip(images, X, strict=True):
        Image.fromarray(pixels).save(file)
    write_yolo(X, y, tmp_path / "set")
    first = Path(load_dataset(tmp_path / "set")[0][0])
    shutil.copy(first, first.with_stem("0 - Copy"))
    assert stems(tmp_path / "set") == list("012345")


def test_backgrounds_are_not_advised_for_images_that_the_option_would_not_keep(X):
    datasets.write_labelme(X[:2], [true(predicted("boxes", row)) for row in range(2)], "set/done")
    shutil.copy(X[2], "set/later.png")
    with pytest.warns(UserWarning, match=r"that no label names \(1\)"):
        load_dataset("set")
