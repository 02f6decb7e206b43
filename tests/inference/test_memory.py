"""memory=: frozen features are computed once, and are never stale."""

import multiprocessing
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import joblib
import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_predict
from torch import nn

from fitvision import Embedder, Regressor, load
from fitvision._data.feature_cache.cache import Budget, FeatureCache, InMemory, InTemporaryFile
from fitvision._data.feature_cache.database import FILE, InDatabase
from fitvision._models.blueprints import Blueprint
from fitvision.datasets import make_shapes
from fitvision.inspection import audit
from fitvision.nets.backbones import DINOV2
from helpers import (
    hybrid_finder,
    individuals,
    inspector,
    labeller,
    matcher,
    narrow_dinov2,
    posix_only,
    quick,
    regions,
    seeded,
    striped,
)

NET = {"model": "test_resnet", "pretrained": False, "image_size": 32, "random_state": 0}


@pytest.fixture
def computed(monkeypatch):
    """The keys of the images that a backbone was run on, to be kept."""
    keys, write = [], InDatabase.write
    monkeypatch.setattr(InDatabase, "write", lambda s, new: keys.extend(new) or write(s, new))
    return keys


@pytest.fixture
def seen():
    """The size of each batch that any network's first convolution gets."""
    sizes = []

    def count(module, inputs):
        if isinstance(module, nn.Conv2d) and module.in_channels == 3:
            sizes.append(len(inputs[0]))

    with nn.modules.module.register_module_forward_pre_hook(count):
        yield sizes


@pytest.mark.slow
def test_folds_and_other_estimators_share_one_pass(tmp_path, computed, seen, monkeypatch):
    published = seeded(timm.create_model, NET["model"]).state_dict()
    monkeypatch.setattr("fitvision.nets.backbones.published_weights", lambda name: published)
    net = {**NET, "pretrained": True}  # or the inputs would be scaled by each fold's statistics
    X, y = striped(96, (32, 32, 3))  # so that predictions are both fused and not
    clf = quick(**net, freeze=True)
    expected = cross_val_predict(clf, X, y, cv=4, method="predict_proba")
    seen.clear()
    found = cross_val_predict(clf.set_params(memory=tmp_path), X, y, cv=4, method="predict_proba")
    np.testing.assert_allclose(found, expected, atol=1e-3)
    assert len(computed) == len(X)
    assert sum(size for size in seen if size > 2) <= len(X)  # the others are a fit's trials
    embedder = Embedder(**net, memory=joblib.Memory(tmp_path))
    features = embedder.fit_transform(X)
    quick(kind=Regressor, **net, freeze=True, memory=str(tmp_path)).fit(X, y).predict(X)
    monkeypatch.setattr("fitvision.inspection.auditing.Embedder", lambda **k: Embedder(**k | net))
    monkeypatch.setattr("fitvision.inspection.auditing._SMALL", 0)
    seen.clear()
    audit(X, y, random_state=0, memory=tmp_path)
    assert max(seen) <= 2
    assert len(computed) == len(X)
    np.testing.assert_allclose(features, Embedder(**net).fit_transform(X), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "data"),
    [
        (quick(**NET, freeze=2, augment=("flip",)), striped(8)),
        (quick(**{**NET, "model": "test_vit"}, freeze=True, precision="int8"), striped(8)),
        (labeller(**NET, freeze=True), regions()),
        (matcher(**NET, freeze=True, batch_size=8), individuals(4)),
        (inspector(**NET), striped(8)[:1]),
    ],
    ids=["stages", "int8", "semantic", "identities", "anomalies"],
)
def test_a_second_fit_computes_nothing_and_gives_the_same(estimator, data, tmp_path, computed):
    def results(memory):
        fitted = clone(estimator).set_params(memory=memory).fit(*data)
        methods = ("predict_proba", "score_samples", "transform")
        return np.stack(next(getattr(fitted, m) for m in methods if hasattr(fitted, m))(data[0]))

    first, count = results(tmp_path), len(computed)
    assert count >= len(data[0])
    assert np.array_equal(results(tmp_path), first)
    assert len(computed) == count
    np.testing.assert_allclose(results(None), first, atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_search_runs_a_detectors_backbone_once(precision, tmp_path, computed, monkeypatch):
    X, y = make_shapes(6, 32, max_objects=1, random_state=0)
    monkeypatch.setattr(Blueprint, "fit_scaling", lambda *_: None)  # fixed, as a published one is
    detector = hybrid_finder(epochs=1, precision=precision, memory=tmp_path, conf=0.5)
    with narrow_dinov2():
        GridSearchCV(detector, {"lr": [1e-3, 1e-2]}, cv=2, error_score="raise").fit(X, y)
    assert len(computed) == 2 * len(X)  # each image, and its mirror image


def test_an_edited_file_is_not_served_stale(photos, tmp_path, computed):
    X = [os.path.splitext(path)[0] + ".bmp" for path in photos[0][:3]]
    for path, original in zip(X, photos[0], strict=False):
        Image.open(original).save(path)
    embedder = Embedder(**NET, memory=tmp_path).fit(X)
    before, facts = embedder.transform(X), os.stat(X[1])
    Image.open(X[1]).transpose(Image.Transpose.FLIP_TOP_BOTTOM).save(X[1])
    os.utime(X[1], ns=(facts.st_atime_ns, facts.st_mtime_ns))
    assert os.stat(X[1]).st_size == facts.st_size
    after = embedder.transform(X)
    assert (len(computed), (after != before).any(1).tolist()) == (4, [False, True, False])


@pytest.mark.parametrize(
    "change",
    [
        lambda e: e.model_.body.bn1.weight.data.mul_(2),
        lambda e: e.model_.body.bn1.running_var.mul_(2),
        lambda e: setattr(e.model_.body.bn1, "eps", 1.0),
        lambda e: setattr(e.model_.body, "act1", nn.Tanh()),
        lambda e: e.model_.body.act1.register_forward_hook(lambda m, x, out: out * 2),
        lambda e: e.model_.scale.mean.add_(0.1),
        lambda e: e.set_params(precision="bfloat16"),
    ],
    ids=["weight", "buffer", "setting", "layer", "hook", "scale", "precision"],
)
def test_a_changed_network_is_not_served_stale(change, tmp_path):
    X = striped(2, (32, 32, 3))[0]
    embedder = Embedder(**NET, memory=tmp_path).fit(X)
    before = embedder.transform(X)
    change(embedder)
    after = embedder.transform(X)
    assert not np.allclose(after, before, atol=1e-5)
    np.testing.assert_allclose(after, embedder.set_params(memory=None).transform(X), atol=1e-6)


def test_nothing_is_kept_of_own_code_trained_layers_or_streams(tmp_path, computed):
    X, y = striped(4, (32, 32, 3))
    Embedder(nn.Conv2d(3, 2, 32), memory=tmp_path).fit_transform(X)
    edited = Embedder(**NET, memory=tmp_path).fit(X)
    edited.model_.body.act1 = type("Own", (nn.ReLU,), {})()
    edited.transform(X)
    quick(**NET, freeze=0, memory=tmp_path).fit(X, y).predict(X)
    assert len([*Embedder(**NET, memory=tmp_path).fit(X).predict_iter(iter(X))]) == 4
    assert not computed


def test_a_loaded_model_has_the_same_keys_but_no_say_in_the_folder(tmp_path, computed):
    X, y = striped(4, (32, 32, 3))
    quick(**NET, freeze=True, memory=tmp_path / "kept").fit(X, y).save(tmp_path / "model")
    assert load(tmp_path / "model").memory is None
    load(tmp_path / "model", memory=tmp_path / "kept").predict(X)
    assert len(computed) == 4


@pytest.mark.slow
def test_the_next_process_finds_the_features(tmp_path, computed):
    code = (
        "import sys, numpy, fitvision\n"
        f"fitvision.Embedder(**{NET}, memory=sys.argv[1]).fit_transform(numpy.eye(32)[None])"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    Embedder(**NET, memory=tmp_path).fit_transform(np.eye(32)[None])
    assert not computed


@pytest.fixture
def size(monkeypatch):
    """Gives the input's size for n images of some shapes, and any masks that ``label`` makes."""

    class Chosen(Exception):
        pass

    def stop(blueprint):
        raise Chosen(blueprint.shape[1:])

    def size(estimator, n, shapes, label=None):
        X = [np.broadcast_to(np.uint8(0), (*shapes[i % len(shapes)], 3)) for i in range(n)]
        X[0] = X[0][n > 99 :]  # as images of one size would be copied into one array
        with pytest.raises(Chosen) as chosen:
            estimator.fit(X, [label(x.shape[:2]) for x in X] if label else np.arange(n) % 3)
        return chosen.value.args[0]

    monkeypatch.setattr(Blueprint, "check_size", stop)
    return size


def test_a_set_and_its_folds_get_one_automatic_size(size):
    wide, wider, net = (240, 320), (240, 360), {"model": DINOV2, "pretrained": False}
    for estimator in (quick(**net), Embedder(**net)):
        assert {size(estimator, n, [wide]) for n in (9000, 2019, 1346)} == {(196, 252)}
        for n, shapes in [(1000, [wide]), (800, [wide, wide, wider]), (9, [wide, wider, wider])]:
            assert size(estimator, n, shapes) == (196, 252)
    assert size(estimator, 2501, [(300, 310)]) == size(estimator, 4000, [(310, 300)]) == (224, 224)
    assert size(Embedder(**net, image_size=None), 2, [wider]) == wider
    for shape in (wide, wider, (250, 333), (1000, 1301), (301, 413)):
        assert size(inspector(**net), 3, [shape]) == (196, 252)


def test_the_folds_of_label_maps_get_one_automatic_size(size):
    def stripes(width):
        return lambda shape: np.broadcast_to(np.uint8(np.arange(shape[1]) // width % 2), shape)

    segmenter, mixed = labeller(image_size="auto"), [(300, 400), (310, 450), (330, 430), (290, 360)]
    assert {size(segmenter, 3, [*mixed, *mixed][k:], stripes(99)) for k in range(4)} == {(288, 384)}
    assert {size(segmenter, 1, [(800, 800)], stripes(w)) for w in (19, 21)} == {(448, 448)}
    assert size(segmenter, 2, [(250, 380)], stripes(99)) == (256, 384)


@pytest.mark.parametrize("max_time", [None, 100])
def test_many_label_maps_or_little_time_leave_the_input_as_it_is(max_time, size):
    segmenter = labeller(image_size="auto", max_time=max_time)
    sizes = {size(segmenter, n, [(400, 400)], lambda shape: np.tri(*shape)) for n in (4, 99)}
    assert sizes == {(416, 416)}


def test_whole_images_shrink_for_a_time_limit_only_until_enough_of_them_fit(size, monkeypatch):
    monkeypatch.setattr("fitvision._fitting.plan.budget._network_speed", lambda device: 1e11)
    net = {"model": DINOV2, "pretrained": False}
    sides = [size(quick(**net, max_time=limit), 2000, [(300, 300)])[0] for limit in (20, 200, 900)]
    assert sides[0] == 112 < sides[1] < sides[2] == 224
    assert size(quick(**net, max_time=900), 9000, [(300, 300)]) == (224, 224)


def value_of(key):
    return torch.tensor(list(key), dtype=torch.uint8).repeat(20_000 // len(key))


def fill(store, keys):
    values = FeatureCache(store).fetch(keys, lambda new: [value_of(keys[i]) for i in new])
    assert all(map(torch.equal, values, map(value_of, keys)))


def keep_filling(store, first, started):
    for number in range(first, sys.maxsize, 8):
        fill(store, [b"%08d" % (number + i) for i in range(16)])
        started.set()


@pytest.mark.slow
@posix_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_writers_that_are_killed_leave_a_sound_file_within_its_limit(tmp_path):
    store, context = InDatabase(tmp_path / FILE, 2**20), multiprocessing.get_context("fork")
    for round in range(4):
        events = [context.Event(), context.Event()]
        workers = [
            context.Process(target=keep_filling, args=(store, 10**6 * round, e)) for e in events
        ]
        for worker in workers:
            worker.start()
        assert all(event.wait(60) for event in events)
        for worker in workers:
            worker.kill()
            worker.join()
            assert worker.exitcode == -signal.SIGKILL
        with closing(sqlite3.connect(store.file)) as database:
            assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            keys = [key for (key,) in database.execute("SELECT key FROM features")]
        kept = store.read(keys)
        assert len(kept) == len(keys) >= 16
        assert all(value.equal(value_of(key)) for key, value in kept.items())
        assert store.file.stat().st_size <= store.limit


def test_the_oldest_entries_go_first_and_a_damaged_one_is_made_again(tmp_path, computed):
    keys = [b"%08d" % number for number in range(21)]
    fill(InDatabase(tmp_path / FILE, 2**20), keys[:20])
    fill(store := InDatabase(tmp_path / FILE, 150_000), keys[20:])
    assert store.file.stat().st_size <= store.limit
    store.file.write_bytes(store.file.read_bytes().replace(keys[18] * 50, keys[0] * 50, 1))
    computed.clear()
    fill(store, [keys[0], *keys[17:]])
    assert computed == [keys[0], keys[18]]
    fill(InDatabase(tmp_path / FILE, 0), keys)


def test_a_bad_folder_is_refused_early_and_one_that_goes_bad_only_warns(tmp_path):
    (tmp_path / FILE).write_text("not a database" * 100)
    for memory in (tmp_path, tmp_path / FILE):
        with pytest.raises(ValueError, match=f"{FILE}.*delete it"):
            quick(**NET, freeze=True, memory=memory).fit(*striped(4))
    with pytest.warns(UserWarning, match=f"cannot be kept in .*{FILE}"):
        fill(InDatabase(tmp_path / FILE, 2**20), [b"key"])


def test_features_spill_to_disk_and_then_are_dropped():
    cache = FeatureCache(InMemory(Budget(40)), InTemporaryFile(Budget(90)))
    given = [[torch.randn(2, 3), torch.randn(4, 2).half()] for _ in range(4)]  # 40 bytes each
    assert cache.fetch(range(4), lambda missing: given) == given
    kept = cache.read(range(4))
    assert list(kept) == [0, 1, 2] and kept[0] is given[0] and kept[2] is not given[2]
    torch.testing.assert_close([kept[2], kept[1]], [given[2], given[1]], atol=0, rtol=0)
