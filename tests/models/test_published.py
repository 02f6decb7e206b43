"""Published detectors, with transformers itself as the oracle."""

import csv
import functools
import json
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

from detr_helpers import TINY, edit_json, save_tiny
from fitvision import YOLO, Detector, Instances, PoseEstimator, Segmenter, load
from fitvision._cli.main import main
from fitvision._models.detection.assignment import corners_of
from fitvision._models.detection.denoising import noisy_queries
from fitvision._models.detection.query_coder import QueryCoder
from fitvision.checkpoint import CheckpointError
from fitvision.datasets import make_shapes, write_coco
from fitvision.inspection import report
from fitvision.nets import weight_files
from fitvision.plotting import AugmentationDisplay, HistoryDisplay
from fitvision.structures import Batch
from fitvision.structures.objects import Objects
from helpers import HEADS, AtStep, Crash, finder, same_objects, same_weights

transformers = pytest.importorskip("transformers")
X, y = make_shapes(4, random_state=0)
DETR = "facebook/detr-resnet-50"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Give a kind's folder, and transformers' own model and preprocessor from it."""
    root = tmp_path_factory.mktemp("published")
    return functools.cache(lambda kind: (root / kind, *save_tiny(kind, root / kind)))


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy of the tiny DETR, to change."""
    return shutil.copytree(tiny("detr")[0], tmp_path / "detr")


def tuner(source, **parameters):
    return finder(Detector, source, **{"image_size": 64, "batch_size": 2, **parameters})


@torch.no_grad()
def their_objects(model, processor, image, size, conf=0.0):
    outputs = model(**processor(image, return_tensors="pt"))
    (found,) = processor.post_process_object_detection(outputs, conf, [size])
    order = found["scores"].argsort(descending=True, stable=True)
    boxes = found["boxes"][order].numpy().clip(0, size[::-1] * 2)
    real = (boxes[:, 2:] > boxes[:, :2]).all(1)
    return boxes[real], found["labels"][order].numpy()[real], found["scores"][order].numpy()[real]


@pytest.mark.slow
@pytest.mark.parametrize("kind", TINY)
def test_it_predicts_as_transformers_does_also_when_saved_or_pickled(kind, tiny, tmp_path, offline):
    source, model, processor = tiny(kind)
    image = Image.fromarray(X[0]).resize((45, 32))
    seen = image.resize((90, 64) if kind == "detr" else (64, 64), Image.Resampling.BILINEAR)
    boxes, labels, scores = their_objects(model, processor, seen, (32, 45))
    before = torch.get_rng_state()
    detector = Detector.from_pretrained(shutil.copytree(source, tmp_path / "own"), conf=0.0)
    assert torch.equal(before, torch.get_rng_state())
    assert detector.classes_.tolist() == ["N/A", "square", "cat", "N/A (3)", "ring"]
    (found,) = detector.predict([image])
    assert len(boxes) > 6 and boxes.std(0).max() > 0.05
    assert found.labels.tolist() == detector.classes_[labels].tolist()
    np.testing.assert_allclose(found.boxes, boxes, atol=0.01)
    np.testing.assert_allclose(found.scores, scores, atol=1e-4)
    detector.save(tmp_path / "saved")
    shutil.rmtree(tmp_path / "own")
    for twin in (load(tmp_path / "saved"), pickle.loads(pickle.dumps(detector))):
        assert same_objects(twin.predict([image]), [found])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "most", "shape"),
    [("rt_detr_v2", 64, (20, 64)), ("d_fine", 48, (48, 30)), ("rf_detr", 64, (64, 24))],
)
def test_images_are_padded_as_the_preprocessor_pads_them(kind, most, shape, tmp_path):
    model, processor = save_tiny(kind, tmp_path)
    size, pad_size = {"max_height": most, "max_width": most}, {"height": 64, "width": 64}
    edit_json(tmp_path / "preprocessor_config.json", size=size, pad_size=pad_size, do_pad=True)
    image = Image.fromarray(X[0][: shape[0], : shape[1]])
    processor = type(processor).from_pretrained(tmp_path)
    model.forward = lambda pixel_values, forward=model.forward, **mask: forward(pixel_values)
    boxes, _, scores = their_objects(model, processor, image, (64, 64))
    boxes = boxes.clip(0, shape[::-1] * 2)
    inside = (boxes[:, 2:] > boxes[:, :2]).all(1)
    Detector.from_pretrained(tmp_path, conf=0.0).save(tmp_path / "saved")
    (found,) = load(tmp_path / "saved").predict([image])
    assert inside.any()
    np.testing.assert_allclose(found.boxes, boxes[inside], atol=0.01)
    np.testing.assert_allclose(found.scores, scores[inside], atol=1e-4)


@pytest.mark.parametrize(
    "name",
    ["runs/waste", "my_models/a", "detectors/a", "bins/best", "bins/exp2", "herron/a", "colony/b"],
)
def test_a_mistyped_folder_is_not_sent_to_the_hub(name, offline, tmp_path, monkeypatch):
    (tmp_path / "heron" / "colony").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    for use in (Detector.from_pretrained, load, YOLO, lambda name: tuner(name).fit(X, y)):
        with pytest.raises((OSError, ValueError)):
            use(name)
    assert not offline
    for certain in (f"hf://{name}", "someone/detector"):
        with pytest.raises(OSError, match="could not be downloaded"):
            Detector.from_pretrained(certain)
    assert offline == [name, "someone/detector"]


def test_model_takes_another_owners_name_only_once_it_has_been_downloaded(
    folder, offline, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    with pytest.raises(ValueError, match="'birds/herons' is no folder.*hf://owner/name"):
        tuner("birds/herons").fit(X, y)
    for path in (Path("birds/herons"), "./birds/herons"):
        with pytest.raises(FileNotFoundError):
            Detector.from_pretrained(path)
    assert not offline
    cached = tmp_path / "hub" / "models--birds--herons"
    shutil.copytree(folder, cached / "snapshots" / "0")
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("0")
    with pytest.raises(OSError, match="could not be downloaded"):  # by the mock, which is offline
        tuner("birds/herons").fit(X, y)
    assert offline == ["birds/herons"]


@pytest.mark.slow
def test_the_published_detr_gives_transformers_boxes(shared):
    try:
        detector = Detector.from_pretrained(DETR, conf=0.5, image_size=320)
    except OSError as error:
        pytest.skip(str(error))
    model = transformers.DetrForObjectDetection.from_pretrained(DETR)
    photo = Image.open(shared / "raccoon" / "images" / "raccoon-1.jpg").resize((320, 205))
    processor = transformers.DetrImageProcessor(do_resize=False)
    boxes, labels, scores = their_objects(model, processor, photo, (205, 320), 0.5)
    (found,) = detector.predict([photo])
    assert found.labels.tolist() == [model.config.id2label[k] for k in labels] != []
    np.testing.assert_allclose(found.boxes, boxes, atol=0.05)
    np.testing.assert_allclose(found.scores, scores, atol=1e-3)


def random_batch(seed):
    """Three images, of which one is empty, in our form and in that of transformers."""
    rng, images = np.random.default_rng(seed), np.array([0, 0, 0, 2, 2])
    middles, sides = rng.uniform(0.3, 0.7, (5, 2)), rng.uniform(0.1, 0.5, (5, 2))
    labels, boxes = rng.integers(5, size=5), np.hstack([middles - sides / 2, middles + sides / 2])
    objects = Objects(images, 64 * boxes, labels, np.tile([0, 0, 64, 64], (3, 1)))
    centred = torch.tensor(np.hstack([middles, sides]), dtype=torch.float32)
    theirs = [
        {"boxes": centred[images == i], "class_labels": torch.tensor(labels[images == i])}
        for i in range(3)
    ]
    return Batch(torch.rand(3, 3, 64, 64), objects), theirs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("detr", {"cls": "loss_ce", "box": "loss_bbox", "giou": "loss_giou"}),
        ("rt_detr_v2", {"cls": "loss_vfl", "box": "loss_bbox", "giou": "loss_giou"}),
        ("rf_detr", {"box": "loss_bbox", "giou": "loss_giou"}),
    ],
)
def test_the_losses_are_the_mean_of_transformers_over_the_layers(kind, names, tiny):
    net = Detector.from_pretrained(tiny(kind)[0]).model_.train(kind != "detr")  # which has dropout
    model = type(tiny(kind)[1]).from_pretrained(tiny(kind)[0]).train(net.training)
    model.config.num_denoising = 0
    gains = QueryCoder.GAINS if kind == "rt_detr_v2" else dict.fromkeys(QueryCoder.GAINS, 1)
    for seed in range(3):
        batch, labels = random_batch(seed)
        found = QueryCoder((), gains).losses(net(batch.inputs), batch)
        theirs = model(net.scale(batch.inputs), labels=labels).loss_dict
        for ours, name in names.items():
            layers = [loss.item() for key, loss in theirs.items() if key.startswith(name)]
            assert found[f"{ours}_loss"].item() == pytest.approx(np.mean(layers), rel=1e-4)


@pytest.mark.parametrize("kind", ["detr", "d_fine", "rt_detr_v2", "rf_detr"])
def test_boxes_keep_the_digits_of_float32_under_autocast(kind, tiny):
    net = Detector.from_pretrained(tiny(kind)[0]).model_.train()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        boxes = net(torch.rand(2, 3, 64, 64)).boxes  # whose scaling by 64 is exact
    assert ((boxes.bfloat16() == boxes).float().mean((1, 2, 3)) < 0.5).all()


@pytest.mark.parametrize("kind", ["detr", "rf_detr"])
def test_class_weights_count_and_a_batch_may_be_empty_or_crowded(kind, tiny):
    net, (batch, _) = Detector.from_pretrained(tiny(kind)[0]).model_, random_batch(0)
    outputs = net(batch.inputs)
    none, plain, double = (
        QueryCoder((), QueryCoder.GAINS, (), [weight] * 5).losses(outputs, batch)["cls_loss"].item()
        for weight in (0.0, 1.0, 2.0)
    )
    assert double - plain == pytest.approx(plain - none, rel=1e-3) and double > plain
    for rows in (np.zeros(0, int), np.zeros(20, int)):
        losses = QueryCoder((), QueryCoder.GAINS).losses(
            outputs, Batch(batch.inputs, batch.targets[rows])
        )
        assert sum(losses.values()).isfinite() and (losses["box_loss"] > 0) == bool(len(rows))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "epochs"), [("detr", 50), ("d_fine", 50), ("rt_detr_v2", 50), ("rf_detr", 120)]
)
def test_it_overfits_two_images(kind, epochs, tmp_path):
    save_tiny(kind, tmp_path, num_queries=3)
    images = np.full((2, 64, 64, 3), 40, np.uint8)
    images[0, 8:40, 4:36, 0] = images[1, 24:60, 28:56, 2] = 250
    truth = [Instances([[4, 8, 36, 40]], ["red"]), Instances([[28, 24, 56, 60]], ["blue"])]
    detector = tuner(tmp_path, epochs=epochs, lr=1e-2, batch_size=4, augment=None, ema=False)
    detector.fit(np.tile(images, (2, 1, 1, 1)), truth * 2)
    assert detector.evaluate(images, truth)["AP50"] > 0.7


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["detr", "d_fine", "rf_detr"])
def test_known_classes_keep_their_rows_and_the_backbone_stays(kind, tiny):
    start = Detector.from_pretrained(tiny(kind)[0])
    tuned = clone(start).set_params(lr=1e-12, epochs=1, image_size=64, verbose=0).fit(X, y)
    assert tuned.classes_.tolist() == ["ring", "square", "triangle"]
    assert (tuned.freeze_, tuned.optimizer_, tuned.pretrained_) == (1, "adamw", True)
    for old, new in zip(start.model_.class_layers(), tuned.model_.class_layers(), strict=True):
        torch.testing.assert_close(new.weight[:2], old.weight[[4, 1]])
    old, new = (dict(each.model_.named_parameters()) for each in (start, tuned))
    kept = [name for name in old if old[name].shape == new[name].shape]
    assert len(old) - len(kept) == 2 * len(start.model_.class_layers())
    torch.testing.assert_close([new[name] for name in kept], [old[name] for name in kept])


def test_a_new_class_starts_from_the_known_one_that_fires_on_it(folder):
    weights = load_file(folder / "model.safetensors")
    weights["class_labels_classifier.bias"][2] = 9
    save_file(weights, folder / "model.safetensors")
    boxes = Detector.from_pretrained(folder).predict(X[:1])[0].boxes[:1]
    tuned = tuner(folder, lr=1e-12, epochs=1).fit(X[:1], [Instances(boxes, ["lynx"])])
    cat = weights["class_labels_classifier.weight"][2:3]
    torch.testing.assert_close(tuned.model_.head.classes.weight, cat, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_run_resumes_exactly_without_its_source_and_can_be_tuned_again(folder, tmp_path):
    whole = tuner(folder, freeze=False, augment=["mosaic", "flip"]).fit(X, y, X_val=X, y_val=y)
    broken = clone(whole).set_params(checkpoint_dir=tmp_path / "run", checkpoint_every=0)
    with pytest.raises(Crash):
        broken.set_params(callbacks=[AtStep(3)]).fit(X, y, X_val=X, y_val=y)
    shutil.rmtree(folder)
    broken.set_params(callbacks=None, resume=True, model=str(folder))
    assert same_weights(broken.fit(X, y, X_val=X, y_val=y), whole)
    again = tuner("auto", pretrained=tmp_path / "run", lr=1e-12, epochs=1).fit(X, y)
    assert same_objects(again.predict(X), whole.predict(X), 1e-3)


@pytest.mark.slow
def test_it_is_searched_tiled_and_warm_started(tiny):
    source = tiny("rf_detr")[0]
    search = GridSearchCV(tuner(source, epochs=1), {"lr": [1e-4, 1e-3]}, cv=[([0, 1], [2, 3])])
    assert np.isfinite(search.fit(X, y).cv_results_["mean_test_score"]).all()
    tiled = Detector.from_pretrained(source, tile_size=64, conf=0.0)
    assert len(tiled.predict([np.hstack(X)])[0]) > len(tiled.predict(X[:1])[0])
    rings = [found[found.labels == "ring"] for found in y]
    warm = Detector.from_pretrained(source, warm_start=True, epochs=1, verbose=0).fit(X, rings)
    assert len(warm.classes_) == 5 and warm.lr_ == 1e-4


def test_one_that_has_not_trained_has_a_report_but_no_plots_of_training(tiny, tmp_path):
    opened = Detector.from_pretrained(tiny("rf_detr")[0])
    report(opened, X[:1], [Instances([[1, 1, 9, 9]], ["ring"])], tmp_path / "a.html")
    assert ">ring<" in (tmp_path / "a.html").read_text("utf-8")
    for display, data in ((HistoryDisplay, ()), (AugmentationDisplay, (X,))):
        with pytest.raises(TypeError, match="has not trained"):
            display.from_estimator(opened, *data)


def test_a_feature_memory_changes_nothing(folder, tmp_path):
    plain, kept = (Detector.from_pretrained(folder, conf=0, memory=m) for m in (None, tmp_path))
    assert same_objects(plain.predict(X), kept.predict(X))


@pytest.mark.slow
def test_an_exported_file_gives_the_same_candidates(tiny, tmp_path):
    detector = Detector.from_pretrained(tiny("detr")[0], image_size=64, conf=0.0)
    program = torch.export.load(detector.export(tmp_path / "detr.pt2")).module()
    found = program(torch.tensor(np.stack(X[:3])).permute(0, 3, 1, 2).float())
    scores = found[:, 4:].amax(1).sort(descending=True).values
    np.testing.assert_allclose(scores, [one.scores for one in detector.predict(X[:3])], atol=1e-5)


@pytest.mark.slow
def test_the_command_line_trains_and_predicts(folder, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    paths = [str(tmp_path / "data" / f"{i}.png") for i in range(4)]
    for path, image in zip(paths, X, strict=True):
        Image.fromarray(image).save(path)
    write_coco(paths, y, tmp_path / "data" / "train.json")
    (tmp_path / "config.yaml").write_text("task: detect\nmodel: detr\ndata: data/train.json\n")
    monkeypatch.chdir(tmp_path / "data")  # a folder in a config is relative to that file
    words = ["epochs=1", "verbose=0", "image_size=64", "output_dir=run"]
    assert main(["train", "--config-file", str(tmp_path / "config.yaml"), *words]) == 0
    assert load("run").model_.architecture.name == "detr"
    assert main(["predict", str(folder), paths[0], "--output", "a.csv", "--set", "conf=0"]) == 0
    labels = [row["label"] for row in csv.DictReader(Path("a.csv").read_text().splitlines())]
    assert labels == Detector.from_pretrained(folder, conf=0).predict(paths[:1])[0].labels.tolist()


def test_nothing_that_a_configuration_names_is_run_or_fetched(folder, offline, tmp_path):
    expected = Detector.from_pretrained(folder, conf=0).predict(X[:1])
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    names = {
        "auto_map": dict.fromkeys(("AutoConfig", "AutoBackbone", "AutoModel"), "own.Net"),
        "attn_implementation": "someone/kernel",
        "transformers_weights": "own.py",
        "quantization_config": {"quant_method": "bitsandbytes"},
        "architectures": ["Net"],
    }
    backbone = json.loads((folder / "config.json").read_text())["backbone_config"]
    edit_json(folder / "config.json", **names, backbone="a/b", backbone_config=backbone | names)
    detector = Detector.from_pretrained(folder, conf=0)
    assert same_objects(detector.predict(X[:1]), expected) and not (tmp_path / "ran").exists()
    for config in (detector.model_.body.config, detector.model_.body.config.backbone_config):
        assert not any(getattr(config, name, None) for name in (*names, "backbone"))


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config", {"model_type": "vit"}, "Unknown model_type 'vit'"),
        ("config", {"backbone_config": {"model_type": "own"}}, "Unknown backbone type"),
        ("config", {"backbone_config": None, "backbone": "hf-hub:a/b"}, "not a name from timm"),
        ("config", {"backbone_config": None, "use_timm_backbone": False}, "no backbone_config"),
        ("config", {"id2label": {"0": "a", "2": "b"}}, "no gaps"),
        ("config", {"d_model": "wide"}, "d_model"),
        ("config", {"activation_function": "rleu"}, "activation_function 'rleu'. Did you mean"),
        ("config", {"id2label": {"0": "a"}}, "lacks .* class_labels_classifier"),
        ("config", {"decoder_layers": 3}, "lacks .*decoder.layers.2"),
        ("preprocessor_config", {"size": {"height": 64}}, "whole pixels"),
        ("preprocessor_config", {"image_std": [1, 0, 1]}, "image_std positive"),
        ("preprocessor_config", {"image_mean": ["0.5", 0, 0]}, "3 numbers each"),
    ],
)
def test_a_faulty_folder_is_refused_by_name(file, changes, message, folder, offline):
    edit_json(folder / f"{file}.json", **changes)
    with pytest.raises(CheckpointError, match=f"(?s)detr.*cannot be used.*{message}"):
        Detector.from_pretrained(folder)


def test_a_class_without_a_name_gets_its_number(folder, offline):
    names = json.loads((folder / "config.json").read_text())["id2label"]
    edit_json(folder / "config.json", id2label={**names, "0": None, "1": ""})
    assert Detector.from_pretrained(folder).classes_[:2].tolist() == ["LABEL_0", "LABEL_1"]


def test_mistakes_are_explained(folder, tiny, offline, monkeypatch):
    with pytest.raises(OSError, match="huggingface.co/someone/detr .*connect once"):
        tuner("hf://someone/detr").fit(X, y)
    with pytest.raises(FileNotFoundError, match="There is no .*best.pt"):
        Detector.from_pretrained("weights/best.pt")
    with pytest.raises(ValueError, match="finds only boxes"):
        finder(Segmenter, folder).fit(X, y)
    with pytest.raises(ValueError, match="Use Detector.from_pretrained"):
        PoseEstimator.from_pretrained(folder)
    with pytest.raises(TypeError, match="sets model itself"):
        Detector.from_pretrained(folder, model="auto")
    with pytest.raises(ValueError, match="square input"):
        tuner(tiny("rf_detr")[0], image_size=(64, 96)).fit(X, y)
    with pytest.raises(ValueError, match="12 queries.*Raise image_size"):
        Detector.from_pretrained(tiny("rf_detr")[0], image_size=16)
    edit_json(folder / "config.json", decoder_layers=1)
    with pytest.warns(UserWarning, match="no place for .*decoder.layers.1"):
        Detector.from_pretrained(folder)
    (folder / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="save_pretrained"):
        tuner(folder).fit(X, y)
    assert not tuner(folder, pretrained=False, epochs=1).fit(X, y).pretrained_
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="pip install transformers"):
        Detector.from_pretrained(DETR)


@pytest.mark.slow
@pytest.mark.parametrize("kind", HEADS)
def test_a_yolo_file_and_a_saved_folder_open_as_fitted_estimators(kind, tmp_path):
    trained = finder(kind, epochs=1, conf=0.0, max_detections=999).fit(X, y)
    net, names, file = trained.model_, trained.classes_.tolist(), tmp_path / "a.pt"
    weight_files.write(file, weight_files.WeightFile(net.state_dict(), net.architecture, names))
    trained.save(tmp_path / "saved")
    assert YOLO(file).names == dict(enumerate(names))
    for source in (file, tmp_path / "saved"):
        opened = kind.from_pretrained(source, conf=0.0, max_detections=999)
        assert same_objects(opened.predict(X), trained.predict(X), 1e-4)
        assert clone(opened).set_params(epochs=1, verbose=0).fit(X, y).pretrained_
    with pytest.raises(ValueError, match=f"Use {kind.__name__}.from_pretrained"):
        (Segmenter if kind is Detector else Detector).from_pretrained(file)


def test_noisy_queries_start_near_their_objects_or_farther_off():
    batch, _ = random_batch(0)
    noisy = noisy_queries(batch, 5, 100)
    images, queries, objects = noisy.matches.numpy()
    assert noisy.boxes.shape == (3, 198, 4) and noisy.real.sum(1).tolist() == [198, 0, 132]
    assert np.bincount(objects).tolist() == [33] * 5
    np.testing.assert_array_equal(images, batch.targets.images[objects])
    truth = batch.targets.boxes[objects]
    halves = np.tile(truth[:, 2:] - truth[:, :2], 2) / 2
    near, far = (64 * corners_of(noisy.boxes[images, queries + k]).numpy() for k in (0, 3))
    assert (np.abs(near - truth) <= halves + 1e-4).all()
    assert np.median(np.abs(far - truth) / halves) > 1
    right = noisy.labels[images, queries].numpy() == batch.targets.labels[objects]
    assert right.mean() == pytest.approx(0.8, abs=0.1)
    assert noisy_queries(batch, 5, 2).matches[2].tolist() == [0, 1, 3, 4]


@pytest.mark.parametrize("kind", ["d_fine", "rt_detr", "rt_detr_v2"])
def test_denoising_trains_the_decoder_and_shows_the_other_queries_nothing(kind, tiny):
    net, (batch, _) = Detector.from_pretrained(tiny(kind)[0]).model_.train(), random_batch(0)
    coder = QueryCoder((), QueryCoder.GAINS)
    noisy = coder.hints(net, batch)
    plain, hinted = net(batch.inputs), net(batch.inputs, noisy)
    torch.testing.assert_close(hinted[:2], plain[:2], atol=1e-3, rtol=1e-4)
    first = noisy.groups == 0
    moved = net(batch.inputs, noisy._replace(boxes=torch.where(first[:, None], 0.3, noisy.boxes)))
    changes = (moved.denoised[1].logits - hinted.denoised[1].logits).abs().amax((0, 1, 3))
    assert changes[first].min() > 1e-3 > changes[~first].max()
    coder.losses(hinted, batch)["denoising_loss"].backward()
    assert all(layer.weight.grad.any() for layer in net.body.decoder.class_embed)
    empty = Batch(batch.inputs, batch.targets[np.zeros(0, int)])
    assert coder.losses(net(empty.inputs, coder.hints(net, empty)), empty)["denoising_loss"] == 0
    assert coder.hints(net.eval(), batch) is None


@pytest.mark.parametrize(("kind", "stretches"), [("d_fine", True), ("detr", False)])
def test_fine_tuning_frames_images_as_the_preprocessor_does(kind, stretches, tiny, tmp_path):
    wide = np.random.default_rng(0).integers(0, 255, (2, 40, 120, 3), np.uint8)
    truth = [Instances([[30, 10, 90, 30]], ["square"])] * 2
    seen = AtStep(1, lambda run: boxes.append(next(run.source.batches(0, 0)).targets.boxes[0]))
    boxes, settings = [], {"image_size": "auto", "epochs": 1, "augment": None, "callbacks": [seen]}
    fitted = tuner(tiny(kind)[0], **settings).fit(wide, truth)
    width, height = boxes[0][2:] - boxes[0][:2]
    assert width / height == pytest.approx(1 if stretches else 3, rel=0.05)
    assert (fitted.image_size_ == (64, 64)) == stretches == ("denoising_loss" in fitted.history_[0])
    fitted.set_params(callbacks=None, conf=0).save(tmp_path)
    assert same_objects(load(tmp_path).predict(wide), fitted.predict(wide))
