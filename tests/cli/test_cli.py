import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from fitvision import Regressor, load
from fitvision._cli import settings
from fitvision._cli.config import Config
from fitvision._cli.data import recognise
from fitvision._cli.main import main
from fitvision._cli.outputs import Recorder
from fitvision._utils.csv_writing import cell
from fitvision.datasets import load_coco, load_image_folder, make_shapes, write_coco, write_yolo
from fitvision.plotting import results
from helpers import blobs, individuals, quick, same_weights, striped, tiny_description

CONFIGS = Path(__file__).resolve().parents[2] / "datasets"
QUICK = ["epochs=2", "device=cpu", "verbose=0", "output_dir=run"]


def saved(pixels, names):
    for picture, name in zip(pixels, names, strict=True):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(name)
    return [str(Path(name).absolute()) for name in names]


def other_photos(folder):
    for file in Path("photos").glob("*/*"):
        saved([np.asarray(Image.open(file)) ^ 1], [Path(folder, *file.parts[1:])])


@pytest.fixture(autouse=True)
def classes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = striped(30)
    return saved(X, [f"photos/{['=1+1', '-1', 'a;@b'][k]}/{i}.png" for i, k in enumerate(y)])


@pytest.fixture
def run(capsys):
    def call(*words, status=0):
        found = main([*map(str, words), *["--debug"] * (status == 0)])
        out, err = capsys.readouterr()
        assert found == status and "Traceback" not in err, err
        return err if status else out

    return call


def rows(file):
    return list(csv.DictReader(Path(file).read_text("utf-8").splitlines()))


def metrics(folder="run"):
    return json.loads(Path(folder, "metrics.json").read_text())


def test_help_has_examples_and_imports_nothing_heavy():
    for words in ([], ["inspect"], ["train"], ["predict"], ["export"]):
        command = [sys.executable, "-X", "importtime", "-m", "fitvision", *words, "--help"]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        assert "examples:" in done.stdout and not {"torch", "numpy"} & set(done.stderr.split())


@pytest.mark.slow
def test_a_run_can_be_loaded_repeated_evaluated_and_extended(run, offline):
    said = run("train", "data", "photos", *QUICK, "lr=3e-3", "random_state=null", "tensorboard=1")
    first, score = load("run"), metrics()["score"]
    assert f"| validation | {score:.2f} " in said and score == first.history_[-1]["val_score"]
    assert [row["epoch"] for row in rows("run/history.csv")] == ["1", "2"]
    assert "val_score" in Path("run/log.txt").read_text() and any(Path("run/tensorboard").iterdir())
    assert "already holds a run" in run("train", "--config-file", "run/config.yaml", status=1)
    run("train", "--config-file", "run/config.yaml", "OUTPUT_DIR", "again")
    assert same_weights(load("again"), first)
    run(
        "train",
        "--eval-only",
        "MODEL.WEIGHTS",
        "run/net.pth",
        "output_dir=scored",
        "test_data=photos",
    )
    assert metrics("scored")["score"] == score and list(metrics("scored")["sets"]) == [
        "validation",
        "photos",
    ]
    assert "Resuming a Classifier" in run("train", "output_dir=run", "epochs=3", "--resume")
    assert load("run").history_[:2] == first.history_ and len(rows("run/history.csv")) == 3
    before = Path("run/config.yaml").read_text()
    assert "lr was" in run("train", "--resume", "output_dir=run", "lr=1", status=1)
    assert Path("run/config.yaml").read_text() == before
    run("train", "--overwrite", "data=photos", *QUICK)
    assert load("run").n_iter_ == 2 and load("run/replaced/1").n_iter_ == 3


@pytest.mark.slow
def test_a_run_leaves_a_report_and_its_held_out_files_and_prints_each_class(run, classes):
    said = run("train", "data=photos", *QUICK)
    held = [row["path"] for row in rows("run/held_out.csv")]
    labels = [Path(path).parent.name for path in held]
    figures, page = load("run").evaluate(held, labels), Path("run/report.html").read_text("utf-8")
    assert len(held) == 6 and all(path.startswith("photos/") for path in held)
    assert all(path.removeprefix("photos/") in page for path in held)
    assert metrics()["log_loss"] == pytest.approx(figures["log_loss"])
    assert f"| a;@b  | {figures['precision_by_class']['a;@b']:.2f} " in said
    run("train", "--overwrite", "data=photos", *QUICK, "validation_fraction=null")
    assert (
        not rows("run/held_out.csv") and "nothing to score" in Path("run/report.html").read_text()
    )


def test_audit_lists_wrong_labels_copies_across_splits_and_broken_files(run):
    X, y = striped(40)
    y[7], X[35], X[5] = 0, X[2], X[8]
    names = [f"set/{'train' if i < 30 else 'val'}/c{k}/{i:02}.png" for i, k in enumerate(y)]
    saved(X, paths := names)
    Path(paths[20]).write_bytes(b"not an image")
    said = run("audit", "data=set", "--cv", 2, "epochs=6")
    found = {row["problem"]: row for row in reversed(rows("runs/audit/audit.csv"))}
    assert (found["label"]["image"], found["label"]["finding"]) == (
        paths[7],
        "labelled c0; looks like c1",
    )
    assert (found["shared"]["image"], found["shared"]["copy_of"]) == (paths[35], paths[2])
    assert (found["duplicate"]["image"], found["unreadable"]["image"]) == (paths[8], paths[20])
    assert f"Duplicates shared by splits: 1\n  {paths[35]} = {paths[2]}: in val and train" in said
    assert "c0/07.png" in Path("runs/audit/audit.html").read_text("utf-8")
    assert "wrong labels" not in run("audit", "data=set", "--cv", 0)
    assert {row["problem"] for row in rows("runs/audit2/audit.csv")} >= {"shared", "duplicate"}


@pytest.mark.slow
def test_an_interrupted_run_resumes_to_the_same_weights(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "on_step_end", lambda self, r: r.step == 3 and interrupt())
        assert "--resume" in run("train", "data=photos", *QUICK, "batch_size=12", status=130)
    assert load("run").n_iter_ == 1
    run("train", "--overwrite", "data=photos", *QUICK, "batch_size=12", "output_dir=unbroken")
    run("train", "--resume", "output_dir=run")
    assert same_weights(load("run"), load("unbroken"))


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.slow
def test_predictions_stay_text_in_a_spreadsheet(run, classes):
    run("train", "data=photos", *QUICK, "epochs=10")
    run("predict", "run", "photos", "--output", "out/labels.csv")
    assert {row["label"] for row in rows("out/labels.csv")} == {"'=1+1", "-1", "a;@b"}
    assert [row["path"] for row in rows("out/labels.csv")] == [
        str(p) for p in sorted(Path("photos").glob("*/*"))
    ]
    assert '"a;@b"' in Path("out/labels.csv").read_text()
    run("predict", "run", *classes[:2], "--output", "drawn")
    assert len(list(Path("drawn").iterdir())) == 2
    assert "written over" in run("predict", "run", classes[0], "--output", classes[0], status=1)
    assert "Use .csv" in run("predict", "run", "photos", "--output", "x.json", status=1)
    run("export", "run", "--output", "model.pt2")
    assert torch.export.load("model.pt2").module()(torch.zeros(2, 1, 8, 8)).shape == (2, 3)
    run("export", "run", "--output", "a.onnx", "--end-to-end", "--precision", "int8")
    session = pytest.importorskip("onnxruntime").InferenceSession("a.onnx")
    assert session.run(["probabilities"], {"image": np.zeros((9, 20, 3), np.uint8)})[0].shape == (
        3,
    )
    assert session.get_modelmeta().custom_metadata_map["precision"] == '"int8"'


def test_no_cell_starts_a_formula():
    for text in ("=A1", "+x", "-1+1", "@SUM(1)", "\t1", " =1", "-inf"):
        assert cell(text) == f"'{text}"
    assert [cell(v) for v in ("-1", "+2.5e3", -1, np.float32(-0.5), "a-b")] == [
        "-1",
        "+2.5e3",
        -1,
        -0.5,
        "a-b",
    ]


def test_a_cell_has_all_the_digits_of_its_type_and_no_others():
    assert (cell(np.float64(1700000123.5)), cell(np.float32(0.9))) == (1700000123.5, 0.9)


def test_splits_that_number_their_pictures_alike_keep_their_own():
    X, y = make_shapes(2, random_state=0)
    for split in ("train", "val"):
        write_coco(saved(X, [f"{split}/{i}.png" for i in range(2)]), y, f"{split}/labels.json")
    Path("train/labels.json").rename("labels.json")
    shutil.copy("labels.json", "more.json")
    for given, file, folder in (
        ("labels.json", "labels.json", "train"),
        ("labels.json", "val/labels.json", "val"),
        ("labels.json", "more.json", "train"),
        ("val/labels.json", "val/labels.json", "train"),
    ):
        config = Config.resolve(settings.from_words([f"data={given}", "images=train"]))
        found = recognise(Path(file).absolute(), config).train().X
        assert {Path(path).parent.name for path in found} == {folder}


@pytest.mark.parametrize(("switch", "expected"), [("True", "own.pth"), ("False", False)])
def test_fast_reids_switch_and_path_of_weights_combine_in_any_order(switch, expected):
    words = [f"MODEL.BACKBONE.PRETRAIN={switch}", "MODEL.BACKBONE.PRETRAIN_PATH=own.pth"]
    for order in (words, words[::-1]):
        assert Config.resolve(settings.from_words(order)).values == {"pretrained": expected}


@pytest.mark.slow
def test_a_name_may_start_with_a_tilde(run):
    Path("photos").rename("~our-photos")
    Path("~base.yaml").write_text("data: ~our-photos")
    Path("~own.yaml").write_text("_BASE_: ~base.yaml")
    run("train", "--config-file", "~own.yaml", *QUICK, "output_dir=~first-run")
    run("predict", "~first-run", "~our-photos", "--output", "~labels.csv")
    assert len(rows("~labels.csv")) == 30


def test_a_missing_extra_names_its_command(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert "pip install" in run("train", "data=photos", "tensorboard=true", *QUICK, status=1)


@pytest.mark.slow
def test_regression_from_a_csv_and_prediction_on_rows_without_labels(run):
    X, _ = blobs()
    np.savetxt(
        "rows.csv", np.c_[X, X[:, 0] * 2], delimiter=",", header="a,b,c,d,e,target", comments=""
    )
    np.savetxt("new.csv", X[:4], delimiter=",")
    run("train", "--config-file", CONFIGS / "regress.yaml", "data=rows.csv", *QUICK, "epochs=40")
    run("predict", "run", "new.csv", "--output", "values.csv")
    found = [float(row["value"]) for row in rows("values.csv")]
    np.testing.assert_allclose(found, load("run").predict(X[:4]), rtol=1e-5)
    assert metrics()["R2"] == metrics()["score"] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("task", ["detect", "segment", "pose"])
def test_objects_train_from_their_config_and_predict(task, run):
    X, y = make_shapes(6, random_state=0)
    paths = saved(X, [f"shapes/{i}.png" for i in range(6)])
    if task == "detect":
        boxes = [{"boxes": found.boxes, "labels": found.labels} for found in y]
        for split in ("train", "val"):
            write_yolo(paths, boxes, data := "yolo", split)
    else:
        write_coco(paths, y, data := "shapes/labels.json")
    Path("tiny.yaml").write_text(yaml.safe_dump(tiny_description(task.title())))
    longer = ["model=tiny.yaml", *QUICK, "epochs=20", "lr=0.01", "batch_size=3", "augment=none"]
    run("train", "--config-file", CONFIGS / f"{task}.yaml", "data", data, "val_data", data, *longer)
    assert metrics()["score"] == metrics()["AP"] > 0.05
    for output in ("found.csv", "found.json"):
        run(
            "predict",
            "run",
            *paths[:2],
            "--output",
            output,
            "--set",
            "conf=0",
            "--set",
            "max_detections=3",
        )
    expected = load("run", conf=0, max_detections=3).predict(paths[:2])
    assert [float(row["x2"]) for row in rows("found.csv")] == pytest.approx(
        [x for e in expected for x in e.boxes[:, 2]]
    )
    assert ("keypoint2_y" in rows("found.csv")[0]) == (task == "pose")
    assert len(load_coco("found.json", drafts="accept")[0]) == 2
    run("predict", "run", paths[0], "--output", "drawn.png", "--set", "conf=0")
    assert not np.array_equal(Image.open("drawn.png"), X[0])


def market(root, name_of):
    X, y = individuals(6, 4)
    for folder, camera in (("bounding_box_train", 1), ("query", 1), ("bounding_box_test", 2)):
        saved(
            X,
            [
                f"{root}/{folder}/{name_of(folder, k + 1):04}_c{camera}s1_{i}.jpg"
                for i, k in enumerate(y)
            ],
        )
    saved(
        X[:, :16],
        [f"datasets/Partial_REID/partial_body_images/{k:03}_{i}.jpg" for i, k in enumerate(y)],
    )
    saved(X, [f"datasets/Partial_REID/whole_body_images/{k:03}_{i}.jpg" for i, k in enumerate(y)])


@pytest.mark.slow
def test_fast_reids_launch_lines_carry_over(run, offline):
    market("datasets/Market-1501-v15.09.15", lambda folder, identity: identity)
    published = ["train", "--config-file", CONFIGS / "reid_resnet50.yaml", "OUTPUT_DIR", "run"]
    smaller = (
        "MODEL.BACKBONE.PRETRAIN False model test_resnet INPUT.SIZE_TRAIN (32,16) MODEL.DEVICE cpu"
    )
    solver = "SOLVER.MAX_EPOCH 2 SOLVER.IMS_PER_BATCH 8 SOLVER.WARMUP_ITERS 1 SOLVER.OPT Adam"
    run(*published, *smaller.split(), *solver.split())
    reid = load("run")
    assert reid.schedule == {
        "name": "cosine",
        "start": 0.1,
        "warm_up": pytest.approx(1 / 6),
        "hold": 0.9,
    }
    assert (reid.lr_, reid.batch_size_, reid.image_size_) == (7e-4, 8, (32, 16))
    tests = ["DATASETS.TESTS", '("PartialREID", "Market1501",)', "TEST.PRECISE_BN.ENABLED", "True"]
    said = run(
        *published,
        "--eval-only",
        "MODEL.WEIGHTS",
        "run",
        *tests,
        "TEST.PRECISE_BN.DATASET",
        "Market1501",
    )
    assert (
        said.count("| Rank-1 ") == 2
        and metrics()["score"] == metrics()["sets"]["Partial_REID"]["mAP"]
    )
    assert same_weights(load("run"), reid)
    run("predict", "run", "datasets/Partial_REID", "--output", "who.csv", "--set", "metric=cosine")
    assert list(rows("who.csv")[0]) == ["path", "label", "distance"]


def test_queries_that_cannot_be_evaluated_are_refused_before_training(run):
    market("market", lambda folder, identity: identity + 10 * (folder == "query"))
    assert "cannot be evaluated" in run("train", "data=market", *QUICK, status=1)
    assert not Path("run").exists()


def test_bases_then_the_file_then_overrides_with_their_types():
    Path("deep").mkdir()
    Path("deep/first.yaml").write_text(
        "lr: 1\nepochs: 1\nSOLVER:\n  WEIGHT_DECAY: 5e-4\ndata: ../photos\n"
    )
    Path("deep/second.yaml").write_text("_BASE_: first.yaml\nlr: 2\noptimizer: sgd\nema: yes\n")
    Path("own.yaml").write_text("lr: 1e-3\n_BASE_: deep/second.yaml\nclass_weight: {no: 2}\n")
    words = ["epochs", "1e2", "image_size=32x16", "augment=flip,shift", "optimizer.momentum=.5"]
    words += [
        "max_time=none",
        "freeze=1",
        "tta=0",
        "device=1",
        "output_dir=007",
        "unknown_label",
        "-1",
    ]
    config = Config.resolve(settings.from_file(Path("own.yaml")) + settings.from_words(words))
    assert repr(config.values) == repr(
        {
            **{
                "lr": 0.001,
                "epochs": 100,
                "weight_decay": 0.0005,
                "data": str(Path("photos").absolute()),
            },
            **{
                "optimizer": {"name": "sgd", "momentum": 0.5},
                "ema": True,
                "class_weight": {"no": 2},
            },
            **{"image_size": [32, 16], "augment": ["flip", "shift"], "max_time": None, "freeze": 1},
            **{"tta": False, "device": 1, "output_dir": "007", "unknown_label": -1},
        }
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        ("lr: 1\nepoch: 3", [], "run.yaml, line 2: Unknown key 'epoch'. Did you mean 'epochs'?"),
        (
            "SOLVER:\n  BASE_RL: 1",
            [],
            "line 2: Unknown key 'SOLVER.BASE_RL'. Did you mean 'SOLVER.BASE_LR'",
        ),
        ("\n\nepochs: many", [], "line 3: The key 'epochs' must be 'auto' or an integer"),
        ("_BASE_: gone.yaml", [], "line 1: There is no config file gone.yaml"),
        ("_BASE_: ./run.yaml", [], "line 1: _BASE_ makes a cycle: run.yaml -> run.yaml"),
        ("lr: 1\n\tepochs: [", [], "run.yaml, line 2: not YAML"),
        ("- lr", [], "line 1: write lines of"),
        ("data: nowhere", [], "line 1: data names nowhere, which does not exist"),
        ("data: photos\nconf: 0.5", [], "line 2: conf is for the tasks detect, segment, pose"),
        ("data: photos\nweights: gone", [], "line 2: weights names gone"),
        ("data: photos\nSOLVER: {MOMENTUM: 0.5}", [], "line 2: A momentum needs its optimizer"),
        ("data: photos\nmodel: gone.yaml", [], "line 2: There is no model file gone.yaml"),
        ("", ["schedule.warmup=0.1"], "Did you mean 'schedule.warm_up'"),
        ("criterion: os.system", [], "line 1: criterion is code"),
        ("task: detect\ndata: photos", [], "line 1: The task detect needs boxes"),
        ("", ["lr"], "'lr' has no value"),
        ("", ["task=clasify"], "Did you mean 'classify'"),
        ("", [], "train needs data"),
        ("", ["--resume"], "--resume needs output_dir"),
        ("data: photos", ["--num-gpus", "64"], "add `device cpu`"),
        ("data: photos", ["--num-machines", "2"], "--dist-url tcp://HOST:PORT"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(text, words, message, run):
    Path("run.yaml").write_text(text)
    said = run("train", "--config-file", "run.yaml", *words, status=1)
    assert message in said and said.count("\n") == 1 and not Path("runs").exists()


def test_a_setting_written_as_a_flag_is_explained(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--data", "photos"])
    assert "--data. Write settings without dashes" in capsys.readouterr().err


def test_debug_shows_the_traceback():
    with pytest.raises(ValueError, match="needs data"):
        main(["--debug", "train"])


@pytest.mark.parametrize("name", sorted(file.name for file in CONFIGS.glob("*.yaml")))
def test_each_config_is_valid_for_its_task(name):
    config = Config.resolve(settings.from_file(CONFIGS / name))
    assert name.startswith(config.get("task")) and "task" not in config.parameters(
        config.get("task")
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "task", "sizes"),
    [
        ("trashnet", "classify", (2019, 508)),
        ("bccd", "detect", (205, 87)),
        ("facades", "segment", (200, 84)),
        ("glue-tubes", "pose", (111, 23)),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_the_real_sets_are_recognised(name, task, sizes, shared):
    from fitvision._cli import data

    found = data.recognise(shared / name, Config({}, {}))
    train = found.train()
    assert (train.suggested_task(), len(train.y), len(found.held().y)) == (task, *sizes)


@pytest.mark.slow
def test_eval_only_scores_all_of_new_data_and_keeps_another_runs_figures(run):
    run("train", "data=photos", *QUICK, "random_state=5")
    score, X, y = metrics()["score"], *load_image_folder("photos")
    run("train", "--eval-only", "weights=run/last", "output_dir=scored")
    assert metrics("scored")["score"] == score
    other_photos("new")
    next(Path("new/-1").iterdir()).rename("new/=1+1/wrong.png")
    run("train", "--eval-only", "weights=run", "data=new", "output_dir=scored")
    assert metrics("scored")["score"] == load("run").score(*load_image_folder("new"))
    quick().fit(X, y).save("other")
    assert "would replace" in run(
        "train", "--eval-only", "weights=other", "data=new", *QUICK, status=1
    )
    assert metrics()["score"] == score


def test_a_class_of_trains_a_broken_picture_and_the_users_own_config(run):
    Path("photos/-1").rename("photos/train")
    other_photos("tested")
    Path("tested/train/broken.png").write_text("no picture")
    Path("run").mkdir()
    Path("run/config.yaml").write_text(
        own := "# mine\ndata: photos\ntest_data: tested\non_error: skip\n"
    )
    run("train", "--config-file", "run/config.yaml", *QUICK, "validation_fraction=none")
    assert "train" in load("run").classes_ and list(metrics()["sets"]) == ["tested"]
    assert "broken.png" in Path("run/log.txt").read_text()
    assert Path("run/config.given.yaml").read_text() == own


def test_a_table_without_a_header_and_a_schedule_in_steps_that_is_extended(run):
    X, y = blobs()
    np.savetxt("rows.csv", np.c_[X[:, :4], y], delimiter=",", fmt="%g")
    keys = ["data=rows.csv", "label=-1", "image_shape=4", "batch_size=8", "warm_up_steps=3", *QUICK]
    run("train", *keys)
    run("train", *keys, "epochs=4", "--resume")
    assert (load("run").input_shape_, load("run").n_iter_) == ((4,), 4)


@pytest.mark.slow
def test_eval_only_keeps_the_runs_split_and_test_data_is_the_test_split(run):
    Path("photos/-1/1.png").rename("photos/=1+1/wrong.png")
    run("train", "data=photos", *QUICK, "random_state=5")
    score = metrics()["score"]
    run("train", "--eval-only", "output_dir=run", "random_state=6", "validation_fraction=0.9")
    assert metrics()["score"] == score
    for split in ("Train", "val", "test"):
        other_photos(f"splits/{split}")
    for name in ("-1", "=1+1"):
        shutil.rmtree(f"splits/test/{name}")
    Path("splits/test/a;@b").rename("splits/test/-1")
    run("train", "--eval-only", "output_dir=run", "test_data=splits")
    expected = load("run").score(*load_image_folder("splits/test"))
    assert metrics()["sets"]["splits"]["accuracy"] == expected


def test_drawings_name_every_label_and_value(run, classes, monkeypatch):
    captions = []
    monkeypatch.setattr(results, "caption", lambda image, text, style: captions.append(text))
    quick(epochs=8).fit(classes, np.tile([1, 0, 1], (30, 1))).save("labels")
    (values := quick(kind=Regressor).fit(classes, np.arange(60.0).reshape(30, 2))).save("values")
    for model in ("labels", "values"):
        run("predict", model, classes[0], "--output", f"{model}-drawn")
    assert captions == ["0, 2", "{:.4g}, {:.4g}".format(*values.predict(classes[:1])[0])]


def test_a_run_prints_its_interval_and_runs_are_compared_on_what_none_trained_on(run):
    said = run("train", "data=photos", *QUICK, "output_dir=a")
    metrics = json.loads(Path("a/metrics.json").read_text())
    low, high = metrics["interval"]
    shown = f"{metrics['score']:.2f} ({low:.2f} to {high:.2f})"
    assert f"accuracy on validation: {shown}, a 95% interval from 6 samples" in said
    run("train", "data=photos", *QUICK, "output_dir=b", "lr=1e-9")
    first, second = (line.split("|") for line in run("compare", "a", "b").splitlines()[4:6])
    assert first[2].strip() == shown and second[5].strip() == "lr=1e-09" and float(first[4]) > 0
    gain = json.loads(Path("b/metrics.json").read_text())["score"] - metrics["score"]
    assert float(second[3].split()[0]) == pytest.approx(gain, abs=0.005)
    assert "Left out 24 samples that a trained on" in run("compare", "a", "b", "--data", "photos")

    load("a").save("plain")
    assert "Add --data PATH" in run("compare", "plain", "a", status=1)
    said = run("compare", "a", "plain")
    assert "What plain trained on is not known" in said and "data=None" not in said
    load("a").export("a.onnx", end_to_end=True)
    assert "a.onnx is an exported file" in run("compare", "a", "a.onnx", status=1)
    run("train", "data=photos", *QUICK, "output_dir=c", "validation_fraction=null")
    assert "c trained on all of validation" in run("compare", "a", "c", status=1)


def test_a_run_keeps_its_frozen_weights_once(run):
    quick("test_resnet", epochs=1).fit(*load_image_folder("photos")).save("start")
    run("train", "data=photos", *QUICK, "weights=start", "freeze=true", "epochs=3")
    large = Path("run/net.pth").stat().st_size / 2
    files = [file for file in Path("run").rglob("*.pth") if file.stat().st_size > large]
    assert len(files) == 4 and len({file.stat().st_ino for file in files}) == 1
    assert [load(f"run/{name}").n_iter_ for name in (".", "last")] == [3, 3]
    assert load("run/previous").n_iter_ <= 3
    assert load("run/best").n_iter_ == load("run").best_epoch_
    run("train", "--resume", "output_dir=run", "epochs=4")
    assert load("run").n_iter_ == 4


def test_a_run_is_never_scored_on_its_training_images_after_the_set_grows_or_moves(run):
    def scored():
        return {Path(row["path"]).name for row in rows("run/held_out.csv")}

    run("train", "data=photos", *QUICK)
    held = scored()
    X, y = striped(9, seed=1)
    new = saved(X, [f"photos/{['=1+1', '-1', 'a;@b'][k]}/0_{i}.png" for i, k in enumerate(y)])
    run("train", "--eval-only", "output_dir=run")
    assert scored() == held | {Path(name).name for name in new}
    assert "On 15 samples" in run("compare", "run")
    Path("photos").rename("moved")
    assert "On 15 samples" in run("compare", "run", "--data", "moved")
