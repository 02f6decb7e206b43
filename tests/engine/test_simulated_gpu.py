"""Every estimator on a simulated CUDA and MPS device, beside the same fit on the CPU."""

import pickle
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch import nn
from torch.nn import functional as F

from detr_helpers import save_tiny
from fitvision import (
    BasicModel,
    Callback,
    Detector,
    Embedder,
    Instances,
    OrientedDetector,
    PoseEstimator,
    Regressor,
    Segmenter,
    load,
    plotting,
    precise_bn,
)
from fitvision.datasets import make_shapes
from fitvision.model_selection import StackedSearchCV
from fitvision.nets.hybrid import HybridBody
from helpers import (
    AtStep,
    Crash,
    blobs,
    finder,
    flawed,
    hybrid_finder,
    individuals,
    inspector,
    labeller,
    matcher,
    narrow_dinov2,
    quick,
    regions,
    same_weights,
    seeded,
    small_cnn,
    striped,
    tiny_backbone,
)
from simulated_gpu import acting_as, end_process, simulated, state

SHAPES, AUGMENT = make_shapes(3, 32, random_state=0), ["crop", "shift", "flip", "colour", "erase"]
OBJECTS = {"conf": 0, "max_detections": 3, "optimizer": "sgd", "lr": 1e-4}
MOVES = {"augment": ["mosaic", "affine", "colour", "flip"], **OBJECTS}
CASES = {
    "Classifier": (
        quick(augment=[*AUGMENT, "mixup"], class_weight="balanced", ema=True, grad_clip=1),
        striped(12, (16, 16, 3)),
    ),
    "Regressor": (quick("mlp", Regressor, early_stopping=True), blobs(20)),
    "Detector": (finder(Detector, tiny_backbone, freeze=True, **OBJECTS), SHAPES),
    "fast": (finder(Detector, "fast", pretrained=False, freeze=3, **OBJECTS), SHAPES),
    "Segmenter": (finder(Segmenter, **MOVES), SHAPES),
    "PoseEstimator": (finder(PoseEstimator, "yunet-s", flip_idx=[0, 2, 1], **MOVES), SHAPES),
    "ReIdentifier": (
        matcher(augment=AUGMENT, pooling="gem", metric="dsr", optimizer="sgd"),
        individuals(4, size=(64, 32)),
    ),
    "SemanticSegmenter": (labeller(freeze=True, class_weight="balanced"), regions(4)),
    "Embedder": (Embedder("cnn", pretrained=False, random_state=0, device="cpu"), striped(32)),
    "AnomalyDetector": (inspector(bank_size=60), flawed(8, 2)[:2]),
}


def teardown_module():
    end_process()


def outputs(estimator, X):
    methods = ("predict_proba", "transform", "decision_function", "predict")
    found = next(getattr(estimator, m) for m in methods if hasattr(estimator, m))(X)
    return (
        np.concatenate([f.scores for f in found])
        if isinstance(found[0], Instances)
        else np.stack(found)
    )


def on_device(estimator, **parameters):
    return clone(estimator).set_params(device="auto", **parameters)


def place_of(estimator):
    return next(estimator.model_.parameters()).device.type


def assert_close(found, expected, tolerance=1e-3):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance / 100)


@pytest.mark.slow
@simulated()
def test_the_device_refuses_what_a_real_one_would(personality):
    x, norm = torch.rand(2, 3, 4, 4, device="sim"), nn.BatchNorm2d(3).to("sim")
    last = x.contiguous(memory_format=torch.channels_last)
    on_both = [
        lambda: x + torch.ones(4),
        lambda: torch.ones(3)[torch.zeros(1, dtype=torch.long, device="sim")],
        lambda: torch.rand(2, device="sim", generator=torch.Generator()),
        x.numpy,
    ]
    on_mps = [
        x.double,
        lambda: x.to("cpu", torch.float64),
        lambda: torch.ones(2).to("sim", non_blocking=True),
        lambda: norm(last).sum().backward(),
        lambda: F.grid_sample(x, x[:, :, :, :2], padding_mode="border", align_corners=False),
        lambda: F.adaptive_avg_pool2d(x, 3),
        lambda: x.kthvalue(2),
    ]
    for action in on_both + on_mps * (personality == "mps"):
        with pytest.raises((RuntimeError, TypeError), match="MPS|device|generator|numpy"):
            action()
    for action in on_mps * (personality == "cuda"):
        action()
    assert torch.equal((x @ x.mT).cpu(), x.cpu() @ x.cpu().mT)


@pytest.mark.slow
@simulated()
@pytest.mark.parametrize(
    "estimator",
    [
        hybrid_finder(PoseEstimator, flip_idx=[0, 2, 1], **OBJECTS),
        hybrid_finder(OrientedDetector, **OBJECTS),
    ],
    ids=["pose", "oriented"],
)
def test_training_on_feature_maps_follows_the_cpu(estimator, personality):
    X, y = SHAPES
    with narrow_dinov2():
        reference = clone(estimator).fit(X, y, X_val=X, y_val=y)
        fitted = on_device(estimator).fit(X, y, X_val=X, y_val=y)
        assert_close(outputs(fitted, X), outputs(reference, X))
    assert place_of(fitted) == "sim"
    assert_close(fitted.history_[-1]["val_loss"], reference.history_[-1]["val_loss"])


@pytest.mark.slow
@simulated()
def test_fine_tuning_after_the_head_follows_the_cpu(personality, tmp_path):
    with narrow_dinov2():
        hybrid_finder(epochs=1).fit(*SHAPES).save(tmp_path)
        estimator = hybrid_finder(pretrained=tmp_path, freeze=2, **OBJECTS)
        fitted, reference = on_device(estimator).fit(*SHAPES), estimator.fit(*SHAPES)
    assert (fitted.head_epochs_, fitted.n_iter_, place_of(fitted)) == (1, 2, "sim")
    assert_close(*([row["loss"] for row in e.history_] for e in (fitted, reference)))


@pytest.mark.slow
@simulated()
@pytest.mark.parametrize("name", CASES)
def test_an_estimator_keeps_the_contract_and_follows_the_cpu(name, personality, tmp_path):
    estimator, (X, y) = CASES[name]
    reference, fitted = clone(estimator).fit(X, y), on_device(estimator)
    if hasattr(estimator, "epochs"):
        held = (
            {"X_val": X, "y_val": y}
            if name in ("Detector", "ReIdentifier", "SemanticSegmenter")
            else {}
        )
        fitted.set_params(checkpoint_dir=tmp_path / "run", resume=True, callbacks=[AtStep(2)])
        with pytest.raises(Crash):
            fitted.fit(X, y, **held)
        fitted.set_params(callbacks=None).fit(X, y, **held)
        losses = ([row["loss"] for row in e.history_] for e in (fitted, reference))
        assert_close(*losses)
        assert_close(fitted.score(X, y), reference.score(X, y))
    else:
        fitted.fit(X, y)
    assert (place_of(fitted), fitted.device_) == ("sim", "sim:0")
    before, found = state.operations, outputs(fitted, X)
    assert state.operations > before
    assert_close(found, outputs(reference, X), 5e-2 if name == "fast" else 1e-2)
    fitted.save(tmp_path / "saved")
    packed = pickle.dumps(fitted.set_params(model="auto"))
    assert place_of(load(tmp_path / "saved", model=estimator.model)) == "sim"
    with acting_as(None):
        for twin in (load(tmp_path / "saved", model=estimator.model), pickle.loads(packed)):
            assert place_of(twin) == "cpu"
            assert_close(outputs(twin, X), found)


class Waits(Callback):
    """Lists the operations that wait for the device in the second step, from its batch on."""

    def on_step_end(self, run):
        if run.step == 2:
            self.found = list(state.waits)
            raise Crash
        state.waits.clear()


def waits_of(estimator, X, y, batch_size=1):
    with pytest.raises(Crash):
        on_device(estimator, batch_size=batch_size, callbacks=(waits := Waits())).fit(X, y)
    return waits.found


@simulated("cuda")
def test_each_kind_of_wait_is_counted(personality):
    x, rows = torch.ones(3, device="sim"), torch.tensor([0, 1])
    waiting = [x.cpu, x[0].item, x.nonzero, lambda: x.new_tensor([1]), lambda: x[x > 0]]
    for action in (*waiting, lambda: x[rows]):
        state.waits.clear()
        action()
        assert state.waits
    state.waits.clear()
    assert x[rows.to("sim", non_blocking=True)].shape == (2,) and not state.waits


@pytest.mark.slow
@simulated("cuda")
def test_a_step_never_waits_for_the_device(personality):
    weighted = {"class_weight": "balanced"}
    cases = {
        **{name: CASES[name] for name in ("Classifier", "Segmenter", "SemanticSegmenter")},
        "frozen": (quick(small_cnn, freeze=True), striped(8)),
        "yunet": (finder(PoseEstimator, "yunet-s", **weighted), SHAPES),
        "maps": (hybrid_finder(PoseEstimator, flip_idx=[0, 2, 1], **weighted), SHAPES),
        "turned maps": (hybrid_finder(OrientedDetector), SHAPES),
    }
    with narrow_dinov2():
        waits = {name: waits_of(estimator, *data) for name, (estimator, data) in cases.items()}
    waits["reid"] = waits_of(CASES["ReIdentifier"][0], *CASES["ReIdentifier"][1], batch_size=8)
    assert not any(waits.values()), waits


@pytest.mark.slow
@simulated("cuda")
def test_maps_are_computed_in_batches_and_leave_the_device_only_if_it_is_full(personality):
    forward, estimator, losses = HybridBody.forward, hybrid_finder(epochs=1, augment=None), []
    for free, copies in ((1 << 30, 0), (150_000, 1)):  # the second has room for one image's maps
        sizes, seen = [], []
        note = AtStep(1, lambda run, seen=seen: seen.append(state.most_pinned))
        with (
            narrow_dinov2(),
            mock.patch.multiple(state, free=free, most_pinned=0),
            mock.patch.object(
                HybridBody, "forward", lambda body, x, n=sizes: n.append(len(x)) or forward(body, x)
            ),
        ):
            losses.append(on_device(estimator, callbacks=[note]).fit(*SHAPES).history_[0]["loss"])
        assert sizes == [3] and (seen[0] == 2 * 64 * 16 * 16) == copies  # the finest map's bytes
    assert losses[0] == losses[1]


@pytest.mark.slow
@simulated()
@pytest.mark.parametrize("kind", ["detr", "rt_detr_v2", "rf_detr"])
def test_a_published_detector_follows_the_cpu(kind, personality, tmp_path):
    pytest.importorskip("transformers")
    save_tiny(kind, tmp_path, dropout=0.0, num_denoising=6)
    X, y = (part[:2] for part in SHAPES)
    estimator = finder(Detector, tmp_path, image_size=64, epochs=1, **OBJECTS)
    fitted, reference = on_device(estimator).fit(X, y), estimator.fit(X, y)
    assert place_of(fitted) == "sim"
    assert_close(fitted.history_[0]["loss"], reference.history_[0]["loss"])
    assert_close(outputs(fitted, X), outputs(reference, X), 1e-2)


@pytest.mark.slow
@simulated()
def test_plots_export_and_new_statistics_work_from_the_device(personality, tmp_path):
    import matplotlib

    matplotlib.use("agg")
    X, y = striped(12, (16, 16, 3))
    fitted = on_device(quick(augment="crop")).fit(X, y)
    fitted.save(tmp_path)
    twin = load(tmp_path, device="cpu")
    maps = (plotting.ActivationMapDisplay.from_estimator(e, X[:2]).maps_ for e in (fitted, twin))
    assert_close(*maps)
    assert plotting.AugmentationDisplay.from_estimator(fitted, X[:2]).figure_.axes
    assert plotting.MistakesDisplay.from_estimator(fitted, X[:4], y[1:5]).figure_.axes
    exported = torch.export.load(fitted.export(tmp_path / "model.pt2")).module()
    assert_close(exported(torch.tensor(X).permute(0, 3, 1, 2).float()), fitted.predict_proba(X))
    assert_close(fitted.embed(X[:1]), twin.embed(X[:1]))
    assert_close(*(precise_bn(e, X // 2).predict_proba(X) for e in (fitted, twin)))


@pytest.mark.slow
@simulated()
def test_frozen_features_and_streamed_files_reach_the_device(personality, photos, tmp_path):
    quick("cnn", epochs=1).fit(*photos).save(tmp_path / "start")
    frozen = quick(
        pretrained=tmp_path / "start", freeze=True, augment="flip", validation_fraction=0.3
    )
    streamed = quick("cnn", epochs=1, memory_limit=0, workers=0, optimizer="sgd")
    for estimator in (frozen, streamed):
        found, expected = (e.fit(*photos).history_ for e in (on_device(estimator), estimator))
        assert found == [pytest.approx(row, rel=1e-3) for row in expected]
    assert on_device(frozen, max_time=60).fit(*photos).n_iter_ == 2


@pytest.mark.slow
@simulated()
def test_a_stacked_search_scores_as_on_the_cpu(personality):
    # Before BatchNorm a bias's gradient is only rounding, which Adam would magnify.
    net = nn.Sequential(
        nn.Conv2d(1, 3, 7, bias=False), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(12, 3)
    )
    estimator, grid = quick(net, optimizer="adamw"), {"lr": [1e-5, 1e-1]}
    ours, reference = (
        StackedSearchCV(e, grid, cv=2).fit(*striped(40)) for e in (on_device(estimator), estimator)
    )
    assert ours.stacked_.all() and place_of(ours.best_estimator_) == "sim"
    assert_close(*(search.cv_results_["mean_test_score"] for search in (ours, reference)))


@simulated()
def test_dropout_on_the_device_resumes_exactly_and_leaves_its_generator(personality, tmp_path):
    (X, y), before = striped(32), torch.sim.get_rng_state()
    unbroken = on_device(quick(small_cnn)).fit(X, y)
    assert torch.equal(torch.sim.get_rng_state(), before)
    torch.sim.manual_seed(7)
    saving = on_device(unbroken, checkpoint_dir=tmp_path, checkpoint_every=0, resume=True)
    with pytest.raises(Crash):
        saving.set_params(callbacks=[AtStep(4)]).fit(X, y)
    assert same_weights(saving.set_params(callbacks=None).fit(X, y), unbroken)


@simulated()
def test_a_basic_model_takes_float64_images_with_their_channels_last(personality, tmp_path):
    def made(device):
        net = nn.Sequential(tiny_backbone(), nn.Flatten(), nn.Linear(8, 3))
        settings = SimpleNamespace(batchSize=6, workers=0, n_epoch=2)
        parts = net, nn.CrossEntropyLoss(), torch.optim.SGD(net.parameters(), 0.1, 0.9)
        return BasicModel(*parts, "cpu", settings, [0, 1, 2], random_state=0).set_params(
            device=device
        )

    X, y = striped(12, (8, 8, 3))
    fitted, reference = (seeded(made, device).fit(X / 255, y) for device in ("sim", "cpu"))
    assert next(fitted.model.parameters()).device.type == "sim"
    assert_close(fitted.predict_proba(X / 255), reference.predict_proba(X / 255))
    assert fitted.score(X / 255, y) == reference.score(X / 255, y)
    soft = torch.tensor(X / 255).permute(0, 3, 1, 2), torch.eye(3).double()[y]
    assert_close(fitted.train_batch(*soft).cpu(), reference.train_batch(*soft))
    fitted.save(tmp_path)
    (opened := made("cpu")).load(tmp_path)
    assert_close(opened.predict_proba(X), fitted.predict_proba(X))


class Sliced(nn.Module):
    def forward(self, x):
        return x[:, :4].mT


@simulated("mps")
def test_batch_norm_gets_a_contiguous_input_from_any_network(personality):
    net = nn.Sequential(nn.Conv2d(1, 8, 8), Sliced(), nn.BatchNorm2d(4), nn.Flatten())
    fitted, reference = on_device(quick(net)).fit(*striped()), quick(net).fit(*striped())
    assert fitted.history_ == [pytest.approx(row, rel=1e-3) for row in reference.history_]
    assert not fitted.model_[2]._forward_pre_hooks


@simulated()
def test_a_model_of_timestamps_keeps_float64_and_so_its_accuracy(personality, tmp_path):
    X = 1.7e9 + np.arange(60.0)[:, None]
    y, home = X[:, 0] > X.mean(), "sim" if personality == "cuda" else "cpu"
    trained = quick(precision="auto", epochs=5).fit(X, y)
    trained.save(tmp_path)
    for clf in (on_device(trained).fit(X, y), load(tmp_path, device="auto")):
        assert (clf.precision_, place_of(clf)) == ("float64", home) and clf.score(X, y) > 0.95
        assert_close(clf.predict_proba(X[:1]), trained.predict_proba(X[:1]))
    assert trained.set_params(device="sim").score(X, y) > 0.95
    if personality == "mps":
        with pytest.warns(UserWarning, match="needs float64, which sim:0 lacks"):
            assert place_of(clone(trained).fit(X, y)) == "cpu"
        warm = on_device(quick()).fit(*blobs()).set_params(precision="float64", warm_start=True)
        assert warm.score(*blobs()) > 0.9 and place_of(warm.fit(*blobs())) == "cpu"


@simulated()
@pytest.mark.parametrize("precision", ["auto", "float16"])
def test_mixed_precision_trains_as_float32_does(precision, personality):
    if (precision, personality) == ("float16", "mps"):
        precision = "bfloat16"  # torch's scaler avoids float64 only on a device named "mps"
    estimator, (X, y) = quick(optimizer="sgd", epochs=1), striped(32)
    fitted = on_device(estimator, precision=precision).fit(X, y)
    automatic = "bfloat16" if personality == "cuda" else "float32"
    assert fitted.precision_ == (automatic if precision == "auto" else precision)
    assert_close(fitted.history_[0]["loss"], estimator.fit(X, y).history_[0]["loss"], 0.05)


@simulated("cuda")
@pytest.mark.parametrize(("dtype", "size"), [("u1", 1), ("u2", 2), (">u2", 4), ("f8", 4)])
def test_a_data_set_is_uploaded_at_the_size_that_was_checked_and_not_pinned(
    dtype, size, personality
):
    X, y = striped(64, (16, 16))
    X = X if dtype == "u1" else (X * 257.0).astype(dtype)
    estimator, stores = quick("mlp", epochs=1), []
    expected = clone(estimator).fit(X, y).history_[0]["loss"]
    note = AtStep(1, lambda run: stores.append(run.source.examples.store.on_device))
    for free in (3 * size * X.size, 3 * size * X.size + 3):
        with mock.patch.multiple(state, free=free, most_pinned=0):
            fitted, pinned = on_device(estimator, callbacks=[note]).fit(X, y), state.most_pinned
        assert_close(fitted.history_[0]["loss"], expected)
    assert stores[0] is None and stores[1].nbytes == size * X.size
    assert pinned == 8 * len(X)  # row numbers and labels


@pytest.mark.slow
@simulated()
@pytest.mark.parametrize("accumulate", [1, 2])
def test_cuda_graphs_are_used_only_where_they_keep_the_gradients(accumulate, personality):
    modes = []
    with mock.patch("torch.compile", lambda forward, mode: modes.append(mode) or forward):
        on_device(quick(compile=True, accumulate=accumulate, epochs=1)).fit(*blobs(32))
    assert modes == ["reduce-overhead" if (personality, accumulate) == ("cuda", 1) else None]
