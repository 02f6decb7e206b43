"""The command line and YOLO take what load_dataset takes, and write labels in every format."""

import csv
import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

import exports
from exports import image, images, write
from fitvision import YOLO, Classifier, Detector, Segmenter, load
from fitvision._cli.main import main
from fitvision._cli.outputs import HELD_OUT
from fitvision._runs import hold_out, trained_on
from fitvision.datasets import load_dataset
from fitvision.datasets.formats.parts import Part
from helpers import finder, quick, tiny_description

QUICK = ["epochs=1", "device=cpu", "verbose=0", "pretrained=false", "output_dir=run"]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for head in ("Detect", "Segment"):
        write(tmp_path / f"{head}.yaml", yaml.safe_dump(tiny_description(head)))

    def call(*words, status=0):
        found = main([*map(str, words), *["--debug"] * (status == 0)])
        said = "".join(capsys.readouterr())
        assert found == status, said
        return said

    return call


@pytest.mark.slow
def test_a_models_head_decides_the_task_of_rotated_boxes(run):
    for path in images(Path("set"), 3):
        write(path.with_suffix(".txt"), "32 4 52 24 32 44 12 24 ship 0")
    assert "Task: obb" in run("inspect", "set")
    run("train", "data=set", "model=Detect.yaml", "image_size=32", *QUICK)
    assert type(load("run")) is Detector


@pytest.mark.slow
def test_a_run_says_what_it_read(run):
    for split, n in (("train", 3), ("val", 2)):
        exports.coco(Path("set"), n, split)
    image(Path("set/images/train/spare.png"))
    said = run("train", "data=set", "model=Detect.yaml", "image_size=32", *QUICK)
    assert type(load("run")) is Detector
    for text in (said, Path("run/log.txt").read_text()):
        assert "format coco, with the splits train, val" in text and "spare.png" in text
        assert "train: 3 images, 6 objects, 2 classes: bolt, nut" in text
        assert "val: 2 images, 4 objects" in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tool", "kind"),
    [
        *itertools.product(["labelme", "cvat1.1", "via", "coco1.0"], [Segmenter]),
        *itertools.product(["labelImg", "voc1.1", "yolo", "yolo1.1"], [Detector]),
    ],
)
def test_a_real_export_trains_the_right_estimator(tool, kind, run, shared):
    model = f"model={'Detect' if kind is Detector else 'Segment'}.yaml"
    run("train", f"data={shared / 'exports/tools' / tool}", model, "image_size=32", *QUICK)
    assert type(load("run")) is kind and "strawberry" in load("run").classes_


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_holding_out_leaves_every_class_in_training(seed, run):
    lines = [f"{k} 0.5 0.5 0.5 0.5" for k in (0, 1, 2, 2, 3)]
    for path, line in zip(images(Path("set"), 6), [*lines, ""], strict=True):
        write(path.with_suffix(".txt"), line)
    run("train", "data=set", "model=Detect.yaml", "image_size=32", f"random_state={seed}", *QUICK)
    assert load("run").classes_.tolist() == [0, 1, 2, 3]
    scores = Path("run/metrics.json").read_text()
    assert list(json.loads(scores)["AP_by_class"]) == ["2"]
    run("train", "--eval-only", "output_dir=run")
    assert Path("run/metrics.json").read_text() == scores


@pytest.mark.slow
def test_a_run_that_does_not_record_its_hold_out_resumes_on_its_random_one(run):
    for k, path in enumerate(images(Path("set"), 5)):
        write(path.with_suffix(".txt"), f"{k} 0.5 0.5 0.5 0.5")
    run("train", "data=set", "model=Detect.yaml", "image_size=32", "hold_out=random", *QUICK)
    write(config := Path("run/config.yaml"), config.read_text().replace("hold_out: random", ""))
    run("train", "--resume", "output_dir=run", "epochs=2")
    assert (len(load("run").classes_), load("run").n_iter_) == (4, 2)


def scored_files():
    with open("run/" + HELD_OUT, encoding="utf-8-sig") as file:
        rows = [(row["set"], Path(row["path"]).parts[-3:]) for row in csv.DictReader(file)]
    return {name: [path for own, path in rows if own == name] for name, _ in rows}


@pytest.mark.slow
def test_a_validation_split_that_repeats_training_gives_way_to_a_hold_out(run):
    exports.yolo(Path("set"), 5)
    write(Path("set/data.yaml"), "train: images\nval: images\nnames: [nut, bolt]")
    said = run("train", "data=set", "model=Detect.yaml", "image_size=32", *QUICK)
    assert "on 4 samples" in said and len(scored_files()["validation"]) == 1


@pytest.mark.slow
def test_the_test_split_is_scored_once_and_copies_stay_on_one_side(run):
    for split, label, k in itertools.product(("train", "test"), "ab", range(15)):
        image(Path("set", split, label, f"{k}.png"), seed=[len(split), ord(label), k % 5])
    for words in (["data=set", "model=mlp", *QUICK], ["--eval-only", "output_dir=run"]):
        run("train", *words)
        scored = scored_files()
        assert len(scored["test"]) == 30 and len(scored["validation"]) == 6
        assert len({(*path[:2], int(path[2][:-4]) % 5) for path in scored["validation"]}) == 2
        assert {path[0] for path in scored["validation"]} == {"train"}
    assert "must not choose" in run("train", "data=set", "val_data=set", status=1)


@pytest.mark.slow
def test_training_images_are_scored_under_no_other_name(run):
    for label, k in itertools.product("ab", range(5)):
        image(Path("set", label, f"{k}.png"), seed=[ord(label), k])
    run("train", "data=set", "test_data=set", "model=mlp", *QUICK)
    assert scored_files()["set"] == scored_files()["validation"]
    run("train", "data=set", "val_data=set", "model=mlp", *QUICK, "--overwrite")
    assert list(scored_files()) == ["validation (training images)"]


def classes_in(folder, seed, n=5):
    return [
        image(Path(folder, c, f"{k}.png"), seed=[seed, ord(c), k]) for c in "ab" for k in range(n)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("how", [shutil.copy, os.symlink])
def test_copies_and_links_of_training_images_are_scored_under_no_other_name(how, run):
    for file, split in itertools.product(classes_in("set/train", 0), ("val", "test")):
        Path("set", split, file.parent.name).mkdir(parents=True, exist_ok=True)
        how(file.absolute(), Path("set", split, file.parent.name, f"same{file.name}"))
    assert "repeats training" in run("train", "data=set", "test_data=set", "model=mlp", *QUICK)
    held = scored_files()["validation"]
    assert [split for split, *_ in held] == ["train"] * 2
    copies = [(label, f"same{name}") for _, label, name in held]
    assert [path[1:] for path in scored_files()["set"]] == copies
    for key in ("data", "val_data"):
        run("train", "--eval-only", "output_dir=run", f"{key}=set/val")
        assert [path[1:] for path in scored_files()["validation"]] == copies


@pytest.mark.slow
@pytest.mark.parametrize("is_the_only_one", [False, True])
def test_a_shared_image_leaves_training_unless_its_class_would(is_the_only_one, run):
    classes_in("set/train", 0), classes_in("set/val", 1, 2)
    for k in range(1 if is_the_only_one else 2):
        image(Path(f"set/train/c/{k}.png"), seed=k)
    image(Path("set/val/c/copy.png"), seed=0)
    assert "on 11 samples" in run("train", "data=set", "model=mlp", *QUICK)
    assert len(scored_files()["validation"]) == (4 if is_the_only_one else 5)


@pytest.mark.slow
@pytest.mark.parametrize(("values", "name"), [(1000, "b.csv (training images)"), (2, "b.csv")])
def test_equal_rows_are_copies_unless_chance_explains_them(values, name, run):
    rows = np.c_[np.random.default_rng(0).integers(0, values, (40, 3)), np.arange(40) % 2]
    for file in ("a.csv", "b.csv"):
        np.savetxt(file, rows, "%d", ",", header="a,b,c,label", comments="")
    run("train", "data=a.csv", "test_data=b.csv", "validation_fraction=null", *QUICK)
    assert list(json.loads(Path("run/metrics.json").read_text())["sets"]) == [name]


@pytest.mark.slow
def test_other_data_without_a_validation_split_is_scored_under_its_own_name(run):
    classes_in("set", 0), classes_in("other/train", 1)
    run("train", "data=set", "model=mlp", *QUICK)
    for name in ("train", "test"):
        run("train", "--eval-only", "output_dir=run", "data=other")
        assert list(scored_files()) == [name]
        classes_in("other/test", 2)


@pytest.mark.slow
def test_the_keys_are_the_options_of_load_dataset(run):
    images(Path("far/shots"), 6)
    rows = [f"p{i},x,{('猫', '犬')[i % 2]}" for i in range(6)]
    Path("a.csv").write_bytes("\n".join(["key,note,breed", *rows]).encode("gbk"))
    keys = "images=far", "encoding=gbk", "path_column=key", "label=breed", "separator=null"
    run("train", "data=a.csv", "format=csv", *keys, "model=mlp", *QUICK)
    assert load("run").classes_.tolist() == ["犬", "猫"]
    assert "val" in run("train", "--eval-only", "output_dir=run")
    assert "coco" in run("train", "data=a.csv", "format=cocoa", status=1)


def test_queries_and_a_gallery_from_one_camera_are_scored(run):
    for folder, first in (("bounding_box_train", 1), ("query", 5), ("bounding_box_test", 5)):
        for who, k in itertools.product(range(first, first + 3), range(2)):
            image(Path("set", folder, f"{who:04}_c1s1_{k:06}_00.png"), (16, 8), who)
    assert "one camera" in run("train", "data=set", "model=cnn", *QUICK)
    assert '"mAP": 1.0' in Path("run/metrics.json").read_text()


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    y = [{"boxes": [[4, 4, 30, 30]] * 3, "labels": ["a", "b", "c"]}] * 2
    finder(epochs=1, conf=0.0, max_detections=1).fit(images(folder, 2), y).save(folder / "model")
    return folder / "model"


@pytest.mark.parametrize("format", ["coco", "yolo", "voc", "labelme"])
def test_batches_of_pre_labels_have_all_the_models_classes(format, detector, run):
    X, output = images(Path("new"), 2), "out/labels.json" if format == "coco" else "out"
    write(Path("new/scan.dcm"), "")
    write(Path("new/empty.jpg"), "")
    with pytest.warns(UserWarning, match=r"scan\.dcm.*empty\.jpg"):
        run("predict", detector, "new", "--output", output, "--format", format)
    with pytest.raises(ValueError, match="drafts that nobody has changed"):
        load_dataset(output)
    drafts = load_dataset(output, drafts="accept")[1]
    for found, expected in zip(drafts, load(detector).predict(X), strict=True):
        assert len(found) == 1 and found.labels.tolist() == expected.labels.tolist()
        np.testing.assert_allclose(found.boxes, expected.boxes, atol=1e-3)
    if format == "coco":
        listed = [c["name"] for c in yaml.safe_load(Path(output).read_text())["categories"]]
    elif format == "yolo":
        listed = list(yaml.safe_load(Path("out/data.yaml").read_text())["names"].values())
    else:
        listed = next(Path("out").glob("*.txt")).read_text().split()
    assert listed == ["a", "b", "c"]
    if format != "coco":
        words = "predict", detector, "new", "--output", output, "--format", format
        assert "would be written over" in run(*words, status=1)


def test_an_image_without_detections_keeps_its_row(detector, run):
    X = images(Path("new"), 2)
    run("predict", detector, "new", "--output", "a.csv", "--set", "conf=1")
    rows = list(csv.DictReader(Path("a.csv").read_text("utf-8").splitlines()))
    assert [(row["path"], row["label"], row["y2"]) for row in rows] == [(str(x), "", "") for x in X]


@pytest.mark.parametrize("key", ["cnof", "metric", "epochs", "output_dir"])
def test_set_offers_only_the_models_own_prediction_parameters(detector, run, key):
    images(Path("new"), 1)
    error = run("predict", detector, "new", "--output", "a.csv", "--set", f"{key}=1", status=1)
    assert f"Unknown Detector prediction parameter {key!r}" in error
    choices = error.partition("The choices are")[2]
    assert "'conf'" in choices and "'metric'" not in choices and "'epochs'" not in choices
    assert not Path("a.csv").exists()


def test_an_array_file_is_one_image_or_many_by_its_shape(run):
    X = np.random.default_rng(0).random((6, 8, 8, 5), np.float32)
    fitted = quick("mlp", epochs=1).fit(X, [0, 1] * 3)
    fitted.save("model")
    for name, array in (("all", X), ("a", X[0]), ("b", X[1])):
        np.save(name, array)
    for inputs, n in ((["all.npy"], 6), (["a.npy"], 1), (["a.npy", "b.npy"], 2)):
        run("predict", "model", *inputs, "--output", "a.csv")
        scores = [
            float(row["score"]) for row in csv.DictReader(Path("a.csv").read_text().splitlines())
        ]
        np.testing.assert_allclose(scores, fitted.predict_proba(X[:n]).max(1), atol=1e-5)


def test_yolo_trains_on_an_export_without_splits(run):
    exports.labelme(Path("set"), n=5)
    model = YOLO("Detect.yaml")
    with pytest.warns(UserWarning, match=r"Held out to validate on.*\(1\)"):
        model.train(data="set", epochs=1, imgsz=32, device="cpu", verbose=False, plots=False)
    assert model.names == {0: "bolt", 1: "nut"}
    with pytest.raises(ValueError, match="no test split"):
        model.val(split="test")
    assert model.val().evaluation["n_true"] == 2
    for name in ("cat", "dog"):
        images(Path("pets", name), 1)
    with pytest.raises(ValueError, match="read as folders, and lacks boxes"):
        model.val("pets")


def test_a_test_split_without_labels_is_left_out(run):
    exports.coco(Path("set"), 5, "train")
    write(
        file := exports.coco(Path("set"), 2, "test"), file.read_text().replace("annotations", "a")
    )
    assert "test: left out" in run("audit", "data=set", "--cv", "0")
    said = run("train", "data=set", "model=Detect.yaml", "image_size=32", *QUICK)
    assert "test: left out" in said and "on 4 samples" in said


def test_a_sole_split_of_any_name_is_trained_on_and_a_wrong_task_or_option_is_named(run):
    exports.yolo(Path("set"))
    write(Path("set/default.txt"), "data/images/p0.png\ndata/images/p1.png\n")
    write(Path("set/data.yaml"), "default: default.txt\nnames: [nut, bolt]\n")
    said = run("train", "data=set", "task=classify", "difficult=ignore", status=1)
    assert "default: 2 images, 4 objects" in said and said.count("warning") == 1
    assert "no use for (1): difficult" in said and "labels are for task=detect" in said


def tagged(folder, cells):
    Path(folder).mkdir()
    for index, cell in enumerate(cells):
        colour = tuple(200 * (name in cell) + len(folder) for name in ("red", "green", "blue"))
        Image.new("RGB", (4, 4), colour).save(f"{folder}/{index}.png")
    lines = (f"{index}.png,{cell}\n" for index, cell in enumerate(cells))
    Path(folder, "labels.csv").write_text("".join(["file,tags\n", *lines]))


@pytest.mark.slow
def test_tags_keep_their_names_and_are_matched_by_name_between_sets(run):
    tagged("all", ["red", "green", "blue", "red green", "blue red", "green blue"] * 4)
    tagged("fewer", ["red", "green", "red green"])
    tagged("single", ["red", "blue"])
    tagged("other", ["red", "green", "red zebra"])
    words = ["train", "data=all", "model=mlp", "epochs=30", "verbose=0", "output_dir=run"]
    assert "training set lacks: zebra" in run(*words, "val_data=other", status=1)
    run(*words, "val_data=fewer")
    assert list(load("run").classes_) == list(load("run/last").classes_) == ["blue", "green", "red"]
    run("train", "--resume", "output_dir=run", "epochs=31")
    run("train", "--eval-only", "output_dir=run", "test_data=single")
    sets = json.loads(Path("run/metrics.json").read_text())["sets"]
    assert sets["validation"]["n_true_by_class"] == {"blue": 0, "green": 2, "red": 2}
    assert sets["single"]["n_true_by_class"] == {"blue": 1, "green": 0, "red": 1}
    assert sets["validation"]["accuracy"] == sets["single"]["accuracy"] == 1
    run("predict", "run", "fewer/2.png", "--output", "out.csv")
    assert Path("out.csv").read_text() == 'path,blue,green,red\n"fewer/2.png",0,1,1\n'
    shutil.copy("all/0.png", "fewer/2.png")
    said = run("audit", "data=all", "val_data=fewer", "--cv", "0")
    assert "labelled both green, red and red" in said


def test_a_model_without_names_for_its_tags_takes_those_of_the_first_full_set(run):
    tagged("all", ["red", "green", "blue", "red green", "blue red", "green blue"] * 4)
    tagged("fewer", ["red", "green", "red green"])
    tagged("other", ["red", "green", "red zebra"])
    with pytest.warns(UserWarning, match="multi-label"):
        X, y = load_dataset("all")
    model = Classifier("mlp", epochs=30, verbose=0, random_state=0).fit(X, np.array(y))
    model.save("model")
    words = ["train", "--eval-only", "weights=model", "output_dir=scores"]
    assert "3 tags without names" in run(*words, "val_data=fewer", status=1)
    with pytest.warns(UserWarning, match="in this order: blue, green, red"):
        assert "lacks: zebra" in run(*words, "val_data=all", "test_data=other", status=1)
        run(*words, "val_data=all", "test_data=fewer")
    fewer = json.loads(Path("scores/metrics.json").read_text())["sets"]["fewer"]
    assert list(fewer["n_true_by_class"].values()) == [0, 2, 2] and fewer["accuracy"] == 1
    model.classes_ = np.array(["blue", "green", "red"])
    model.save("model")
    run(*words, "val_data=fewer")


def test_an_embedded_image_is_known_by_its_content_as_its_file_is(photos, tmp_path):
    def part(*samples):
        return Part(np.fromiter(samples, object), np.zeros(len(samples)))

    def embedded(path):
        return {"bytes": Path(path).read_bytes(), "path": "scan.png"}

    first, second, third = photos[0][:3]
    trained, later = part(embedded(first), second), part(embedded(first), embedded(second), third)
    trained_on.record(tmp_path, trained.X)
    assert trained_on.recorded(tmp_path)(later).tolist() == [True, True, False]
    assert hold_out.copies(later, trained).tolist() == [True, True, False]
