"""The default network for objects, and training on its frozen feature maps."""

import functools
import hashlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch.nn import functional as F

from fitvision import Detector, PoseEstimator, Segmenter, load
from fitvision._data.augment.objects import ObjectAugmentation
from fitvision._data.augment.warping import warped, warped_features
from fitvision._tasks.objects.batches import _WarpedMaps
from fitvision.datasets import make_shapes
from fitvision.nets import Architecture, backbones, build, hybrid
from fitvision.structures import Batch
from fitvision.structures.objects import Objects
from helpers import HEADS, AtStep, Crash, hybrid_finder, narrow_dinov2, same_objects, same_weights

X, Y = make_shapes(8, random_state=0)


@pytest.fixture
def narrow():
    with narrow_dinov2():
        yield


@pytest.fixture
def passes(narrow, monkeypatch):
    """The sizes of the batches that go through the backbone."""
    sizes, forward = [], hybrid.HybridBody.forward
    monkeypatch.setattr(
        hybrid.HybridBody, "forward", lambda body, x: sizes.append(len(x)) or forward(body, x)
    )
    return sizes


@pytest.mark.parametrize("has_mirrors", [True, False])
def test_warped_maps_move_as_the_pixels_and_the_boxes_do(has_mirrors):
    boxes = np.array([[16.0, 16, 40, 32], [56, 24, 72, 48]] * 3)
    x, asked = torch.zeros(6, 1, 64, 96), []
    for image, (left, top, right, bottom) in zip(x, boxes.astype(int), strict=True):
        image[:, top:bottom, left:right] = 1

    def features(rows, images, views):
        asked.extend(views)
        seen = (image.flip(2) if view else image for image, view in zip(images, views, strict=True))
        return [[F.avg_pool2d(image, step) for step in (1, 4)] for image in seen]

    objects = Objects(np.arange(6), boxes, np.zeros(6, int), np.tile([0, 0, 96, 64], (6, 1)))
    augment = ObjectAugmentation({"scale": 0.25, "translate": 0.05, "flip": 0.5})
    batch = Batch(x, objects, rows=np.arange(6))
    moved = _WarpedMaps(augment, features, 16, has_mirrors)(batch, np.random.default_rng(0))
    moves = augment.moves(objects, (96, 64), 16, np.random.default_rng(0))[0]
    assert 0 < (np.linalg.det(moves) < 0).sum() < 6 and any(asked) == has_mirrors
    pixels = warped(x, moves, *[(96, 64)] * 3)
    torch.testing.assert_close(moved.features[0], pixels, atol=1e-4, rtol=0)
    for coarse, box in zip(moved.features[1][:, 0].numpy(), moved.targets.boxes, strict=True):
        middle = [np.average(4 * at + 2, weights=coarse) for at in np.indices(coarse.shape)[::-1]]
        np.testing.assert_allclose(middle, (box[:2] + box[2:]) / 2, atol=0.3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_features_are_warped_as_grid_sample_does_it(dtype):
    augment = ObjectAugmentation({"scale": 0.6, "degrees": 40, "flip": 0.5})
    rng, values = np.random.default_rng(0), torch.rand(9, 5, 4, 6, dtype=dtype)
    moves = augment.distortions(rng, 9)
    moves[:, :2, 2] = rng.uniform(-20, 90, (9, 2))
    expected = warped(values, moves, (96, 64), (96, 64), (6, 4))
    assert 0.2 < (expected == 0).double().mean() < 0.9
    torch.testing.assert_close(warped_features(values, moves, (96, 64)), expected)


@pytest.mark.parametrize(("done", "share"), [(0.5, 0.25), (0.8, 1)])
def test_some_maps_move_without_blur_and_late_in_a_run_all_do(done, share):
    n, size = 200, (96, 64)
    boxes, windows = np.tile([30.0, 20, 50, 40], (n, 1)), np.tile([0, 0, 90, 50], (n, 1))
    objects = Objects(np.arange(n), boxes, np.zeros(n, int), windows)
    augment = ObjectAugmentation({"scale": 0.25, "translate": 0.2, "flip": 0.5}, lambda: done)
    moves = augment.moves(objects, size, 16, np.random.default_rng(0))[0]
    cells = torch.arange(1.0, 25).square().view(1, 1, 4, 6).expand(n, -1, -1, -1)
    roots = warped(cells, moves, size, size, (6, 4)).round(decimals=2).sqrt()
    sharp = (roots == roots.round()).flatten(1).all(1).numpy()
    assert sharp.mean() == pytest.approx(share, abs=0.06)
    assert set(np.linalg.det(moves[sharp]).round(6)) == {-1, 1}
    assert len(np.unique(moves[sharp, :2, 2], axis=0)) > 6


@pytest.mark.slow
@pytest.mark.parametrize(("augment", "each"), [("auto", 2), (None, 1), (["colour"], 3 + 1)])
def test_the_backbone_runs_as_seldom_as_the_augmentation_allows(augment, each, passes):
    """With no maps kept of the plain images, choosing the threshold takes one more pass."""
    hybrid_finder(epochs=7, augment=augment).fit(X[:6], Y[:6])
    assert 6 * each <= sum(passes) <= 6 * each + 2


def test_validation_images_pass_the_backbone_once(passes):
    hybrid_finder(epochs=3, augment=None).fit(X[:4], Y[:4], X_val=X[4:], y_val=Y[4:])
    assert sum(passes) == 8


@pytest.mark.slow
@pytest.mark.parametrize("kind", HEADS)
def test_a_run_resumes_exactly_wherever_the_maps_are_kept(kind, narrow, tmp_path):
    data = {"X": X[:6], "y": Y[:6], "X_val": X[6:], "y_val": Y[6:]}
    whole = hybrid_finder(kind, epochs=2, batch_size=2).fit(**data)
    run = clone(whole).set_params(checkpoint_dir=tmp_path, resume=True, memory_limit=0)
    with pytest.raises(Crash):
        run.set_params(callbacks=[AtStep(4)], checkpoint_every=0).fit(**data)
    with pytest.warns(UserWarning, match="room for the features of only 0 of the 6"):
        run.set_params(callbacks=None, disk_limit=0).fit(**data)
    assert same_weights(run, whole) and run.history_ == whole.history_
    assert same_objects(load(tmp_path).predict(X[:2]), whole.predict(X[:2]))


@pytest.mark.slow
def test_under_a_time_limit_mirror_images_go_first_and_then_images(passes, monkeypatch):
    """Each image takes the backbone a second, and nothing else takes any time."""
    for module in ("_engine.clock", "_models.probing"):
        monkeypatch.setattr(f"fitvision.{module}.monotonic", lambda: sum(passes))
    counts = {}
    for limit in (100, 30):
        passes.clear()
        hybrid_finder(epochs=1, max_time=limit).fit(X, Y)
        counts[limit] = sum(passes)
    assert counts[100] - counts[30] == len(X)
    with pytest.warns(UserWarning, match="features of only [1-7] of the 8 images"):
        hybrid_finder(epochs=1, max_time=12).fit(X, Y)


@pytest.mark.slow
def test_tiles_and_other_bands_train_on_maps(passes):
    deep = np.concatenate([X[:2], X[:2, ..., :2]], 3).astype(np.uint16) * 200
    fitted = hybrid_finder(Segmenter, tile_size=32, epochs=2).fit(
        deep, Y[:2], X_val=deep, y_val=Y[:2]
    )
    once = sum(passes)
    clone(fitted).set_params(epochs=3).fit(deep, Y[:2], X_val=deep, y_val=Y[:2])
    assert sum(passes) == 2 * once and fitted.input_shape_ == (5, 32, 32)
    assert fitted.predict(deep)[0].masks.shape[1:] == (64, 64)


def test_a_model_starts_another_task_at_another_size_and_can_be_fine_tuned(narrow, tmp_path):
    first = hybrid_finder(Segmenter, epochs=1).fit(X[:4], Y[:4])
    first.save(tmp_path)
    options = {"pretrained": tmp_path, "image_size": (64, 96), "freeze": 2, "epochs": 1}
    second = hybrid_finder(PoseEstimator, model="auto", **options).fit(X[:4], Y[:4])
    before, after = first.model_.body.state_dict(), second.model_.body.state_dict()
    moved = {".".join(k.split(".")[:3]) for k in before if not before[k].equal(after[k])}
    assert moved == {"vit.blocks.1", "vit.blocks.2"}
    assert second.set_params(image_size=128).predict(X[:1])[0].keypoints.shape[1:] == (3, 3)


@pytest.mark.slow
def test_onnx_gives_what_predict_does(narrow, tmp_path):
    fitted = hybrid_finder(PoseEstimator, epochs=2, image_size=64).fit(X, Y)
    session = pytest.importorskip("onnxruntime").InferenceSession(
        fitted.export(tmp_path / "m.onnx")
    )
    (cells,) = session.run(None, {"input": X[:3].transpose(0, 3, 1, 2).astype(np.float32)})
    for values, found in zip(cells, fitted.predict(X[:3]), strict=True):
        x, y, w, h, *rest = values[:, values[4:7].max(0).argmax()]
        box = np.clip([x - w / 2, y - h / 2, x + w / 2, y + h / 2], 0, 64)
        np.testing.assert_allclose(box, found.boxes[0], atol=1e-2)
        np.testing.assert_allclose(rest[3:], found.keypoints[0].ravel(), atol=1e-2)


def test_the_layers_are_those_that_saved_models_have():
    architecture = Architecture("dinov2", (3, 64, 64), 2, {"task": "segment"})
    with torch.device("meta"):
        nets = [
            build(architecture),
            build(replace(architecture, options={"task": "pose", "kpt_shape": [2, 3]})),
        ]
    shapes = [sorted((k, tuple(v.shape)) for k, v in net.state_dict().items()) for net in nets]
    assert hashlib.sha256(repr(shapes).encode()).hexdigest()[:16] == "85a9cad5d20657ee"


def test_the_semantic_layers_are_those_that_saved_models_have():
    with torch.device("meta"):
        net = build(Architecture("dinov2", (3, 64, 64), 2, {"task": "semantic"}))
    shapes = sorted((k, tuple(v.shape)) for k, v in net.state_dict().items())
    assert hashlib.sha256(repr(shapes).encode()).hexdigest()[:16] == "3d4684ff52b5e519"


@pytest.mark.slow
def test_the_tokens_are_those_of_transformers(weights):
    transformers = pytest.importorskip("transformers")
    parts = {part: weights(name) for part, name in hybrid.PARTS.items()}
    body = hybrid.HybridBody(3, {f"{p}.{k}": v for p in parts for k, v in parts[p].items()}).eval()
    peer = transformers.Dinov2Model.from_pretrained("facebook/dinov2-small")
    x = torch.tensor(X[:1, :, :48] / 255).float().permute(0, 3, 1, 2)
    with torch.no_grad():
        states = peer(F.interpolate(x, (56, 42), mode="bilinear"), output_hidden_states=True)
        found = body._tokens(x).flatten(2).mT
    wanted = [F.layer_norm(states.hidden_states[i][:, 1:], [384]) for i in (6, 9, 12)]
    torch.testing.assert_close(found, torch.cat(wanted, 2), atol=2e-3, rtol=1e-3)


@pytest.mark.slow
def test_the_default_learns_and_validation_scores_as_score_does(weights):
    for name in hybrid.PARTS.values():
        weights(name)
    fitted = Detector(epochs=8, random_state=0, verbose=0)
    fitted.fit(*make_shapes(24, random_state=1), X_val=X, y_val=Y)
    assert fitted.pretrained_ and fitted.model_.architecture.name == "dinov2"
    assert 0.5 < fitted.score(X, Y) == pytest.approx(fitted.history_[-1]["val_score"], abs=0.02)


@pytest.mark.slow
def test_resnet18_is_never_used_in_place_of_dinov2(monkeypatch):
    @functools.cache
    def cached_only(name):
        if name != backbones.RESNET18:
            raise backbones.WeightsUnavailableError("No connection.")
        return backbones.created(name, (3, 64, 64), None).state_dict()

    monkeypatch.setattr(backbones, "published_weights", cached_only)
    for freeze in ("auto", 2, False):
        with pytest.raises(OSError, match="No connection"):
            Detector(freeze=freeze, epochs=1, verbose=0).fit(X[:2], Y[:2])
