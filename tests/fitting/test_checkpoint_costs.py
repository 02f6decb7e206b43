"""Checkpoints of frozen networks and of short epochs."""

import copy
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from test_resume import assert_same_run
from test_saving import damage, sabotage
from torch import nn

from fitvision import Callback, load
from fitvision.checkpoint import CheckpointError, journal
from helpers import AtStep, Crash, blobs, quick, same_weights

X, y = blobs()
FIXTURE = Path(__file__).parents[1] / "fixtures" / "format3"


def wide(width=20_000):
    return nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 4), nn.Linear(4, 3))


def narrow():
    return wide(8)


def frozen(path, model=narrow, **parameters):
    settings = {"checkpoint_dir": path, "resume": True, "batch_size": 60, "epochs": 6}
    return quick(model, freeze=True, **{**settings, **parameters})


def crashed(estimator, step, *others):
    with pytest.raises(Crash):
        estimator.set_params(callbacks=[*others, AtStep(step)]).fit(X, y)
    return estimator.set_params(callbacks=None)


@pytest.fixture
def disk(monkeypatch):
    """A clock on which a step takes a second and a file a tenth, and the bytes written."""

    class Disk(Callback):
        now, writing, n_bytes = 0.0, 0.0, 0

        def on_step_end(self, run):
            self.now += 1

    disk, write = Disk(), journal._write

    def timed(path, content):
        disk.now, disk.writing = disk.now + 0.1, disk.writing + 0.1
        disk.n_bytes += len(content) if isinstance(content, bytes) else 0
        write(path, content)

    monkeypatch.setattr(journal, "_write", timed)
    monkeypatch.setattr("fitvision._fitting.checkpointing.monotonic", lambda: disk.now)
    return disk


def test_frozen_weights_are_written_once_until_the_run_ends_whole(disk, tmp_path):
    clf = crashed(frozen(tmp_path, wide, checkpoint_every=0), 6)
    files = [tmp_path / name / "frozen.pth" for name in ("last", "previous", "best")]
    assert disk.n_bytes < 1.3 * files[0].stat().st_size
    assert all(os.path.samefile(file, files[0]) for file in files)
    assert_same_run(clf.fit(X, y), frozen(None, wide, resume=False).fit(X, y))
    for name in ("last", "best"):
        assert sorted(os.listdir(tmp_path / name)) == [
            "estimator.json",
            "net.pth",
            "opt.pth",
            "run.pth",
        ]
        (net := wide()).load_state_dict(torch.load(tmp_path / name / "net.pth"))
        assert same_weights(net, load(tmp_path / name, model=wide))


def test_short_epochs_spend_under_a_twentieth_of_the_time_on_saving(disk, tmp_path):
    saved = set()

    def look(run):
        saved.add(run.epoch > 1 and load(tmp_path, model=narrow).n_iter_)

    frozen(tmp_path, epochs=300, callbacks=[disk, *[AtStep(s, look) for s in (100, 200, 300)]]).fit(
        X, y
    )
    assert disk.writing < 0.05 * disk.now
    assert np.all(np.array([100, 200, 300]) - sorted(saved) < 50)  # what a kill would have lost


@pytest.mark.slow
@pytest.mark.parametrize("ema", [False, True])
@pytest.mark.parametrize("ending", ["finishes", "fails", "resumes"])
def test_the_best_epoch_is_kept_though_it_had_no_write_of_its_own(ending, ema, disk, tmp_path):
    spoil = AtStep(4, lambda run: run.model[-1].weight.data.neg_())
    clf = frozen(tmp_path / "a", lr=0.05, ema=ema, schedule="constant", validation_fraction=0.3)
    each = copy.deepcopy(clf).set_params(checkpoint_dir=tmp_path / "b", checkpoint_every=0)
    each.set_params(callbacks=[spoil]).fit(X, y)
    if ending == "finishes":
        clf.set_params(callbacks=[spoil]).fit(X, y)
    else:
        assert load(crashed(clf, 6, spoil).checkpoint_dir, model=narrow).n_iter_ == 5
    if ending == "resumes":
        assert_same_run(clf.fit(X, y), each)
    found, expected = (load(tmp_path / name / "best", model=narrow) for name in "ab")
    assert 1 < found.n_iter_ < 5
    if ending != "fails":
        assert os.path.samefile(tmp_path / "a/best/frozen.pth", tmp_path / "a/last/net.pth")
    assert_same_run(found, expected)
    torch.testing.assert_close(found._optimizer_state["state"], expected._optimizer_state["state"])


@pytest.mark.parametrize("changes_frozen", [False, True])
def test_an_extended_run_shares_frozen_weights_with_its_earlier_best(changes_frozen, tmp_path):
    def spoil(run):
        run.model[-1].weight.data.neg_()
        run.model[0].bias.data += changes_frozen

    clf = frozen(tmp_path, lr=0.05, epochs=4, schedule="constant", validation_fraction=0.3)
    clf.fit(X, y)
    best = load(tmp_path / "best", model=narrow)
    for epochs in (5, 6):
        clf.set_params(epochs=epochs, callbacks=[AtStep(5, spoil)]).fit(X, y)
        assert_same_run(load(tmp_path / "best", model=narrow), best)
        shared = [f for f in tmp_path.glob("best/*") if f.samefile(tmp_path / "last/net.pth")]
        assert len(shared) == (not changes_frozen)


def test_a_callbacks_change_to_frozen_weights_is_saved(tmp_path):
    change = AtStep(3, lambda run: run.model[0].bias.data.fill_(7))
    crashed(frozen(tmp_path, checkpoint_every=0), 5, change)
    assert (load(tmp_path, model=narrow).model_[0].bias == 7).all()


def test_a_waiting_checkpoint_keeps_the_weights_that_are_unfrozen_later(disk, tmp_path):
    def unfreeze(run):
        run.model[-1].weight.data.neg_()
        run.optimizer.add_param_group({"params": run.model[0].bias.requires_grad_()})

    net = narrow()
    net[0].requires_grad_(False)
    clf = frozen(tmp_path, net, lr=0.05, schedule="constant", validation_fraction=0.3)
    clf.set_params(freeze=False, callbacks=[AtStep(4, unfreeze)]).fit(X, y)
    best = load(tmp_path / "best", model=net)
    assert 1 < best.n_iter_ < 4 and not torch.equal(clf.model_[0].bias, net[0].bias)
    assert torch.equal(best.model_[0].bias, net[0].bias)


def test_without_hard_links_each_checkpoint_has_a_copy(monkeypatch, tmp_path):
    def refuse(*args):
        raise OSError(1, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    clf = crashed(frozen(tmp_path, checkpoint_every=0), 4)
    damage(tmp_path / "last" / "frozen.pth", "flip")
    with pytest.warns(UserWarning, match="frozen.pth is damaged.*earlier checkpoint"):
        assert_same_run(clf.fit(X, y), frozen(None, resume=False).fit(X, y))


@pytest.mark.slow
def test_failing_a_file_operation_of_a_frozen_run_loses_nothing(monkeypatch, tmp_path):
    def full():
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # which only takes time
    expected, failures = frozen(None, resume=False, epochs=3).fit(X, y), 0
    for at in itertools.count(0, 7):
        counters = []
        with monkeypatch.context() as patch:
            start = AtStep(2, lambda run, at=at, c=counters: c.append(sabotage(patch, at, full)))
            clf = frozen(tmp_path / str(at), epochs=3, callbacks=[start], checkpoint_every=1e-9)
            try:
                clf.fit(X, y)
            except OSError:
                failures += 1
        assert_same_run(clf.set_params(callbacks=None).fit(X, y), expected)
        assert same_weights(load(tmp_path / str(at) / "best", model=narrow), expected)
        if next(counters[0]) <= at:
            break
    assert failures > 20


def test_a_run_is_refused_if_the_checkpoint_that_it_started_from_has_changed(tmp_path):
    crashed(frozen(tmp_path / "source"), 3)
    clf = crashed(frozen(tmp_path / "run", pretrained=tmp_path / "source" / "last"), 3)
    crashed(frozen(tmp_path / "source"), 5)
    with pytest.raises(CheckpointError, match="pretrained differs"):
        clf.fit(X, y)


def test_format_3s_checkpoint_in_two_files_opens_and_resumes(tmp_path):
    """Written by ``crashed(frozen(folder), 3)``."""
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    epochs, expected = [], np.load(FIXTURE / "expected.npy")
    assert (tmp_path / "last" / "frozen.pth").exists()
    interrupted = load(tmp_path, model=narrow, checkpoint_dir=tmp_path, callbacks=[epochs.append])
    np.testing.assert_allclose(interrupted.predict_proba(X[:4]), expected[0], atol=1e-5)
    np.testing.assert_allclose(interrupted.fit(X, y).predict_proba(X[:4]), expected[1], atol=1e-4)
    assert len(epochs) == 4
