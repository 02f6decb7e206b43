"""Rounds of fitvision label, with a simulated person and tiny networks."""

import json
import re
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import yaml
from filelock import FileLock
from PIL import Image

from fitvision import Detector, Instances, annotation, datasets, load, metrics
from fitvision._cli.main import main
from fitvision.datasets import load_dataset, make_shapes, write_labelme
from fitvision.metrics.resampling import Interval
from helpers import finder, tiny_description

QUICK = ["epochs=1", "device=cpu", "verbose=0", "pretrained=false"]
TINY = ["model=tiny.yaml", "conf=0", "max_detections=2", *QUICK]
FEW = ["-n", "4", "--held-out", "2"]
pytestmark = pytest.mark.filterwarnings("ignore:Reading", "ignore:.* above conf=0")


@pytest.fixture
def truth(tmp_path, monkeypatch):
    """Fill the folder photos, and give each image's objects by its name."""
    monkeypatch.chdir(tmp_path)
    Path("tiny.yaml").write_text(yaml.safe_dump(tiny_description("Detect")))
    Path("photos").mkdir()
    X, y = make_shapes(20, 32, max_objects=1, random_state=0)
    for index, pixels in enumerate(X):
        Image.fromarray(pixels).save(f"photos/{index}.png")
    return {f"{i}.png": Instances(f.boxes, f.labels, masks=f.masks) for i, f in enumerate(y)}


@pytest.fixture
def run(capsys):
    def call(*words, status=0):
        found = main([*["--debug"] * (status == 0), "label", "photos", *map(str, words)])
        said = "".join(capsys.readouterr())
        assert found == status, said
        return said

    return call


def members(number):
    listed = json.loads(Path(f"photos/rounds/{number}/round.fitvision").read_text())
    held_out = listed["held_out"]
    return [name for name in listed["originals"] if name not in held_out], held_out


def review(number, truth, format="labelme", names=None, classes=False):
    """Save true labels as the tool would, without fitvision's knowing."""
    folder, drafted = Path(f"photos/rounds/{number}"), [*members(number)[0], *members(number)[1]]
    X, y = [folder / n for n in names or drafted], [truth[n] for n in names or drafted]
    if format == "coco":
        datasets.write_coco(X, y, "photos/made.json")
        content = json.loads(Path("photos/made.json").read_text())
        for image in content["images"]:
            image["file_name"] = Path(image["file_name"]).name
        (folder / "drafts.json").write_text(json.dumps(content))
    elif format == "labelstudio":
        y = [objects.labels[0] for objects in y] if classes else y
        datasets.write_label_studio(X, y, "photos/made.json", root="photos", drafts=False)
        Path("photos/made.json").rename(f"photos/rounds/export{number}.json")
    else:
        write_labelme(X, y, "photos/made.d")
        for image in X:
            shutil.copy(Path("photos/made.d", f"{image.stem}.json"), folder)
        shutil.rmtree("photos/made.d")
    for file in Path("photos").glob("made.*"):
        file.unlink()


def shapes(number, name):
    return json.loads(Path(f"photos/rounds/{number}/{name}").with_suffix(".json").read_text())[
        "shapes"
    ]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["labelme", "labelstudio", "coco"])
def test_rounds_learn_only_from_reviewed_images_and_never_from_those_that_score(
    truth, run, format, monkeypatch
):
    fitted, fit = [], Detector.fit

    def watched(self, X, y):
        fitted.append({Path(image).name for image in X})
        return fit(self, X, y)

    monkeypatch.setattr(Detector, "fit", watched)
    said = run("--format", format, "--classes", "ring,square,triangle", *FEW, *TINY)
    assert "Round 1: 4 images to label, and 2 at random" in said
    assert "0 images reviewed, and 6 waiting" in run() and not Path("photos/rounds/2").exists()
    review(1, truth, format)
    said = run(*FEW)
    assert "Round 2: 4 images with drafts" in said and "warning" not in said
    assert "on 2 images that had no draft" in said and "Change" not in said
    assert len(load_dataset("photos")[0]) == 6
    assert len(load_dataset("photos", drafts="accept")[0]) == 10  # and not the blank sheets
    with pytest.warns(UserWarning, match=r"no label names[^(]*\(14\)"):  # not the six originals
        load_dataset("photos")
    with warnings.catch_warnings(action="error"):
        X, y = load_dataset("photos", unlabelled="keep")
    assert sorted(Path(image).name for image in X) == sorted(truth)  # each photo once
    assert {Path(image).parent.name for image in X[6:]} == {"photos"} and None not in y[:6].tolist()
    first = load("photos/rounds/model")
    run("--accept", "rounds/2")
    said = run(*FEW)
    assert "10 images reviewed, and 2 waiting" in said
    assert fitted == [{*members(1)[0]}, {*members(1)[0], *members(2)[0]}]
    every = [name for number in (1, 2, 3) for names in members(number) for name in names]
    assert len(set(every)) == 18
    held = [f"photos/{name}" for name in members(1)[1]], [truth[name] for name in members(1)[1]]
    model = load("photos/rounds/model")
    score = Interval(**metrics.score_interval(model, *held, random_state=0)).worded()
    change = Interval(**metrics.compare(model, first, *held, random_state=0)).worded(signed=True)
    assert f"{score}, on 2 images" in said and f"same images: {change}" in said


@pytest.mark.slow
@pytest.mark.parametrize("format", ["labelme", "coco"])
def test_words_draft_the_first_round_and_refreshing_spares_what_was_saved(
    truth, run, format, monkeypatch
):
    def from_text(names, **parameters):
        y = [{"boxes": [[2, 3, 20, 24]], "labels": list(names)}] * 2
        asked.append(names)
        return finder(epochs=1, conf=0.0, max_detections=1).fit(["photos/0.png", "photos/1.png"], y)

    def labels():
        X, y = load_dataset("photos", drafts="accept")
        return {Path(image).name: f.labels[0] for image, f in zip(X, y, strict=True)}

    asked = []
    monkeypatch.setattr(Detector, "from_text", from_text, raising=False)
    run("--text", "cone=an orange cone", "--format", format, *FEW, *TINY)
    (saved, accepted, *others), held_out = members(1)
    assert asked == [{"cone": "an orange cone"}]
    assert labels() == dict.fromkeys([saved, accepted, *others], "cone")
    run("--accept", accepted)
    assert "Refreshed 3 drafts" in run("--text", "post", "--refresh", "-n", "0")
    assert labels() == {accepted: "cone", **dict.fromkeys([saved, *others], "post")}
    assert [Path(image).name for image in load_dataset("photos")[0]] == [accepted]
    file = Path("photos/rounds/1", "drafts.json" if format == "coco" else saved[:-3] + "json")
    file.write_text(text := json.dumps(json.loads(file.read_text()) | {"note": "ask about this"}))
    said = run("--text", "pole", "--refresh", "-n", "0")
    assert f"Refreshed {0 if format == 'coco' else 2} drafts" in said and file.read_text() == text
    assert labels().keys().isdisjoint(held_out)


@pytest.mark.slow
def test_classes_are_drafted_as_flags_and_class_folders_are_carried_over(truth, run):
    for name in list(truth)[:8]:
        Path("photos", truth[name].labels[0]).mkdir(exist_ok=True)
        Path("photos", name).rename(Path("photos", truth[name].labels[0], name))
    assert "Copied 8 images" in run("task=classify", "model=cnn", *QUICK, *FEW)
    (drafted, *_), (held_out, _) = members(1)
    flags = [
        json.loads(Path(f"photos/rounds/1/{name[:-3]}json").read_text())["flags"]
        for name in (drafted, held_out)
    ]
    assert list(flags[0]) == ["ring", "square", "triangle", "draft reviewed"] == list(flags[1])
    assert flags[0][load("photos/rounds/model").predict([f"photos/{drafted}"])[0]]
    assert [sum(each.values()) for each in flags] == [1, 0]
    X, y = load_dataset("photos", task="classify")
    assert dict(zip((Path(x).name for x in X), y, strict=True)) == {
        name: truth[name].labels[0] for name in list(truth)[:8]
    }
    for format, output in (("csv", "a.csv"), ("labelstudio", "a.json"), ("labelme", "a")):
        words = ["photos/rounds/model", "photos/19.png", "--format", format, "--output", output]
        assert main(["predict", *words]) == 0
        with pytest.raises(ValueError, match="drafts that nobody has changed"):
            load_dataset(output)
        expected = load("photos/rounds/model").predict(["photos/19.png"])
        assert load_dataset(output, drafts="accept")[1].tolist() == expected.tolist()


@pytest.mark.slow
def test_label_maps_are_drafted_as_polygons(truth, run):
    everywhere = Instances(labels=["floor"], masks=np.ones((1, 32, 32), bool))
    run("task=semantic", *QUICK, "epochs=4", *FEW)
    review(1, dict.fromkeys(truth, everywhere))
    assert re.search(r"IoU: \d\.\d+ \(", run(*FEW))
    drafted = [shape for name in members(2)[0] for shape in shapes(2, name)]
    assert {(shape["label"], shape["shape_type"]) for shape in drafted} == {("floor", "polygon")}
    assert not any(shapes(2, name) for name in members(2)[1])


def test_the_images_that_score_are_not_chosen_by_the_model_and_copies_count_once(
    truth, run, monkeypatch
):
    monkeypatch.setattr(annotation, "suggest_images", lambda X, n, **_: np.arange(n))
    Path("photos/broken.png").write_bytes(b"no image")
    assert "broken.png" in run(*FEW)
    chosen, held_out = members(1)
    assert sorted(chosen + held_out) != sorted(truth)[:6]
    Path("photos/again").mkdir()
    shutil.copy(f"photos/{held_out[0]}", "photos/again/copy.png")
    run("--more", "-n", "50")
    assert sorted([*chosen, *held_out, *members(2)[0], *members(2)[1]]) == sorted(truth)
    assert "Every image is in a round" in run("--more")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["task=classify", "--format", "coco"], "coco cannot hold classes"),
        (["task=regress"], "cannot hold values"),
        (["task=classify"], "Add --classes"),
        (["--format", "labelstudio"], "Add --classes"),
        (["--format", "labelstudio", "--classes", "$5"], "Take out its $"),
        (["task=classify", "--text", "cat"], "cannot draft classes"),
        (["data=photos"], "data is no parameter of Detector"),
        (["epoch=3"], "epochs"),
        (["--accept", "0.png"], "has no draft for 0.png"),
    ],
)
def test_a_first_round_that_cannot_be_done_is_refused_and_leaves_nothing(
    truth, run, words, message
):
    assert message in run(*words, status=1)
    assert not Path("photos/rounds").exists()


def test_words_do_not_block_a_folder(truth, run, monkeypatch):
    def from_text(names, **parameters):
        raise ImportError("This needs transformers.")

    monkeypatch.setattr(Detector, "from_text", from_text, raising=False)
    assert "needs transformers" in run("--text", "cone", *FEW, *TINY, status=1)
    assert "Round 1: 4 images to label" in run(*FEW, *TINY)
    settings = Path("photos/rounds/settings.fitvision")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"text": {"cone": "cone"}}))
    assert "needs transformers" in run("--more", *FEW, status=1)
    assert "Round 2: 4 images to label" in run("--text", "", "--more", *FEW)


def test_other_peoples_files_and_runs_are_left_alone(truth, run):
    Path("photos/rounds").mkdir()
    Path("photos/rounds/notes.txt").write_text("mine")
    assert "Rename that folder" in run(status=1)
    Path("photos/rounds/notes.txt").unlink()
    run("-n", "20")
    assert "in the format labelme" in run("--format", "coco", status=1)
    with FileLock("photos/rounds/.lock"):
        assert "Another fitvision label is running" in run(status=1)


@pytest.mark.slow
def test_the_images_that_score_are_not_trained_on_as_copies_or_by_train(truth, run, capsys):
    run("-n", 8, "--held-out", 2, *TINY)
    review(1, truth)
    held_out = members(1)[1]
    shutil.copy(f"photos/{held_out[0]}", "photos/extra.png")
    write_labelme(["photos/extra.png"], [truth[held_out[0]]], "photos")
    assert "Training on 8 images" in run("-n", 0)
    assert main(["--debug", "train", "data=photos", "output_dir=run", *TINY]) == 0
    scored = set(re.findall(r"\w+\.png", Path("run/held_out.csv").read_text()))
    assert scored == {*held_out, "extra.png"}
    assert main(["--debug", "compare", "run", "photos/rounds/model"]) == 0
    assert "not known" not in capsys.readouterr().out
    assert len(list(load("run").predict_iter("photos"))) == len(truth) + 1


@pytest.mark.slow
def test_a_round_that_was_interrupted_is_completed(truth, run, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("fitvision._cli.labelling.rounds.Round.write", interrupt)
        run(*FEW, *TINY, status=130)
    run()
    assert len(list(Path("photos/rounds/1").glob("*.json"))) == 6


@pytest.mark.slow
def test_an_image_that_is_cut_off_is_left_out(truth, run):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    Image.fromarray(noise).save(cut := Path("photos/cut.jpg"))
    cut.write_bytes(cut.read_bytes()[:1000])
    said = run("-n", 4, "--held-out", 0, *TINY)
    assert "cannot be read" in said and "cut.jpg" in said and "Round 1: 4 images" in said
