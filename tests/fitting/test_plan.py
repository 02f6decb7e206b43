"""The plan that follows from the data, the device and the time, and training the head first."""

import functools
import re

import numpy as np
import pytest
import timm
import torch
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

from fitvision import Classifier, Detector, OrientedDetector, SemanticSegmenter, load
from fitvision._fitting.plan import budget, statement, training, trials
from fitvision._models import probing
from fitvision._tasks.base import Task
from fitvision._tasks.samples import SampleTask
from fitvision._tasks.semantic.sampling import in_order_of_need
from fitvision.datasets import make_shapes
from fitvision.model_selection import StackedSearchCV
from fitvision.nets import backbones
from fitvision.structures.label_maps import LabelMap
from helpers import (
    AtStep,
    Crash,
    labeller,
    narrow_dinov2,
    quick,
    regions,
    same_weights,
    seeded,
    striped,
)

PHOTOS = striped(12, (70, 70, 3))
SHAPES = make_shapes(6, random_state=0)
CASES = {
    Classifier: (PHOTOS, {"image_size": 28}),
    Detector: (SHAPES, {"image_size": 64, "max_detections": 3}),
    OrientedDetector: (SHAPES, {"image_size": 64, "max_detections": 3}),
    SemanticSegmenter: (regions(), {"image_size": 32}),
}
each_task = pytest.mark.parametrize("kind", CASES)


@functools.cache
def random_weights(name):
    if "dinov2" in name:
        return seeded(backbones.created, name, (3, 518, 518), None).state_dict()
    return seeded(timm.create_model, name).state_dict()


@pytest.fixture(autouse=True)
def published(monkeypatch):
    """A narrow DINOv2 and random weights stand in. The last of its three blocks can be tuned."""
    monkeypatch.setattr(backbones, "published_weights", random_weights)
    monkeypatch.setattr(training, "_TUNED_STAGES", 1)
    for task in (Task, SampleTask):
        monkeypatch.setattr(task, "fewest_to_tune", 4)
    with narrow_dinov2():
        yield


def case(kind, **parameters):
    data, own = CASES[kind]
    return quick("auto", kind, **{"batch_size": 2, **own, **parameters}), data


def backbone_of(model):
    return {k: v.clone() for k, v in model.state_dict().items() if k.startswith("body.")}


def moved_blocks(before, after):
    moved = [key for key in before if not before[key].equal(after[key])]
    return {re.search(r"blocks\.\d|$", key)[0] for key in moved if ".norm." not in key}


@pytest.mark.parametrize("kind", [Classifier, Detector, SemanticSegmenter])
@pytest.mark.parametrize("memory_limit", [99, 0])
def test_the_head_trains_first_and_then_the_stages_that_are_not_frozen(kind, memory_limit):
    seen = []
    estimator, data = case(kind, freeze=2, epochs=3, memory_limit=memory_limit)
    estimator.set_params(callbacks=[lambda run: seen.append(backbone_of(run.model))]).fit(*data)
    assert "dinov2" in estimator.model_.architecture.name
    assert (estimator.freeze_, estimator.head_epochs_, estimator.n_iter_) == (2, 2, 3)
    assert not moved_blocks(seen[0], seen[1])
    assert moved_blocks(seen[1], seen[2]) == {"blocks.1", "blocks.2"}


def test_each_phase_has_a_schedule_and_the_rates_fall_by_block():
    rates, groups = [], []

    class Note(AtStep):
        def on_step_end(self, run):
            rates.append(run.rate)
            groups[:] = run.optimizer.param_groups

    estimator, data = case(Classifier, freeze=False, epochs=9, lr=0.01, callbacks=[Note(0)])
    estimator.fit(*data)
    head, tuning = np.array(rates[:36]), np.array(rates[36:])
    assert head.max() == pytest.approx(0.01, rel=0.05) and head[-1] < 5e-4
    assert tuning.max() == pytest.approx(0.004, rel=0.1) and tuning[[0, -1]].max() < 0.002
    peaks = {p: group["initial_lr"] for group in groups for p in group["params"]}
    by_block = [peaks[block.mlp.fc1.weight] for block in estimator.model_.body.network.blocks]
    assert by_block[0] < by_block[1] < by_block[2] <= 0.01 / 30


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:y has only plain boxes")
@each_task
@pytest.mark.parametrize("epoch", [1.5, 2, 2.5])
def test_a_run_resumes_exactly_in_either_phase(kind, epoch, tmp_path):
    whole, (X, y) = case(kind, freeze=3, epochs=3, ema=True, batch_size=len(CASES[kind][0][0]) // 2)
    data = {"X": X, "y": y, "X_val": X[:3], "y_val": y[:3]}
    run = clone(whole.fit(**data)).set_params(checkpoint_dir=tmp_path, resume=True)
    with pytest.raises(Crash):
        run.set_params(callbacks=[AtStep(int(2 * epoch) + 1)], checkpoint_every=0).fit(**data)
    run.set_params(callbacks=None).fit(**data)
    assert same_weights(run, whole) and run.history_ == whole.history_
    assert load(tmp_path).head_epochs_ == 2


def test_early_stopping_waits_for_the_second_phase():
    estimator, (X, y) = case(Classifier, freeze=3, epochs=9, early_stopping=True, patience=1)
    assert estimator.set_params(lr=1e-30).fit(X, y, X_val=X, y_val=y).n_iter_ == 7


@pytest.fixture
def tasks():
    """Those of the fits that were planned."""
    return []


@pytest.fixture
def plan(tasks, monkeypatch):
    """Gives the set-up and the recipe of a fit, on a machine of a known speed."""

    class Planned(Exception):
        pass

    def stop(setup, start, **options):
        tasks.append(start.task)
        raise Planned(*resolved(setup, start, **options))

    def plan(estimator, data):
        with pytest.raises(Planned) as planned:
            estimator.fit(*data)
        return planned.value.args

    resolved = training.resolved
    monkeypatch.setattr(training, "resolved", stop)
    monkeypatch.setattr(budget, "_network_speed", lambda device: 1e8)
    monkeypatch.setattr(probing, "seconds_a_sample", lambda *arguments: 10.0)
    return plan


@pytest.mark.parametrize("kind", [Classifier, Detector, SemanticSegmenter])
def test_more_time_never_plans_less(kind, plan):
    estimator, data = case(kind, epochs="auto")
    plans = [plan(estimator.set_params(max_time=limit), data) for limit in (None, 30, 300, 1e5)]
    assert [setup.freeze for setup, _ in plans] == [4, 4, 4, 3]
    (_, usual), (_, longest) = plans[0], plans[-1]
    assert longest.head_epochs == usual.epochs < longest.epochs and not usual.head_epochs


@pytest.mark.parametrize(
    "fixed",
    [{"freeze": True}, {"augment": None}, {"optimizer": torch.optim.Adam}, {"epochs": 4}],
    ids=str,
)
def test_what_may_suit_only_a_head_keeps_the_backbone_frozen(fixed, plan):
    estimator, data = case(Detector, **{"epochs": "auto", "max_time": 1e5, **fixed})
    assert plan(estimator, data)[0].regime == "head"


def test_time_to_spare_takes_the_larger_network_if_it_can_be_had(plan, monkeypatch, tmp_path):
    def name(**parameters):
        return plan(*case(Classifier, **parameters))[0].net.model.architecture.name

    assert name(max_time=400) == backbones.DINOV2_BASE
    assert name() == name(max_time=100) == backbones.DINOV2
    assert name(max_time=400, image_size=112) == backbones.DINOV2
    assert name(max_time=400, memory=tmp_path) == backbones.DINOV2

    def only_small(name):
        if name == backbones.DINOV2_BASE:
            raise backbones.WeightsUnavailableError("No connection.")
        return random_weights(name)

    monkeypatch.setattr(backbones, "published_weights", only_small)
    with pytest.warns(UserWarning, match="No connection. The default network is trained instead"):
        assert name(max_time=400) == backbones.DINOV2


def test_a_gpu_gets_the_full_recipe_without_a_time_limit(plan, monkeypatch):
    usual = plan(*case(Detector, epochs="auto"))[1]
    monkeypatch.setattr(budget.Budget, "on_gpu", True)
    monkeypatch.setattr(training, "_on_gpu", lambda setup: True)
    setup, recipe = plan(*case(Detector, epochs="auto"))
    assert (setup.freeze, recipe.head_epochs, recipe.epochs) == (3, usual.epochs, 4 * usual.epochs)
    assert "mosaic" in recipe.augment and recipe == plan(*case(Detector, epochs="auto"))[1]
    assert plan(*case(Classifier))[0].net.model.architecture.name == backbones.DINOV2_BASE


def test_the_stated_time_follows_the_work(plan, tasks):
    def seconds(**parameters):
        estimator, data = case(Detector, verbose=1, augment=None, **parameters)
        setup, recipe = plan(estimator, data)
        line = statement.in_words(tasks[-1], setup, recipe)
        return statement.expected_seconds(tasks[-1], setup, recipe), line

    found, line = seconds(epochs=10)
    assert found == pytest.approx(6 * 10 * (1 + 10 * 0.22), abs=20)
    assert "the head of pretrained dinov2 on 6 inputs" in line and "in about 3 minutes" in line
    found, line = seconds(epochs=9, freeze=2)
    assert found == pytest.approx(6 * 10 * (1 + 6 * 0.22 + 3 * 2.22), abs=20)
    assert "the head and then the last 2 stages of" in line
    assert seconds(epochs=10, max_time=70)[0] == 70


@pytest.fixture
def small_trials(monkeypatch):
    for name, count in (("FEWEST", 12), ("_LEAST_TRAINED", 6), ("_LEAST_SCORED", 3)):
        monkeypatch.setattr(trials, name, count)


@pytest.mark.slow
@pytest.mark.parametrize(("lead", "winner"), [(0.01, "fast"), (-0.01, "dinov2")])
def test_auto_takes_the_network_that_does_better_in_a_trial(
    lead, winner, small_trials, monkeypatch, tmp_path
):
    def rigged(task, setup, held, size):
        held = validate(task, setup, held, size)[1]
        tried.append((setup.net.model.architecture.name, len(setup.train), len(held)))
        return {"val_score": 0.5 + lead * (tried[-1][0] == "fast")}, held

    tried, steps, validate = [], [], Task.safe_validate
    monkeypatch.setattr(Task, "safe_validate", rigged)
    estimator, _ = case(Detector, epochs=1, max_time=1000, checkpoint_dir=tmp_path, resume=True)
    data = make_shapes(12, random_state=0)
    estimator.set_params(callbacks=[lambda run: steps.append(run.step)]).fit(*data)
    assert tried == [("fast", 6, 6), ("dinov2", 6, 6)] and steps == [6]
    assert estimator.model_.architecture.name == winner and estimator.model == "auto"
    again = clone(estimator).set_params(epochs=2).fit(*data)
    assert len(tried) == 2 and again.model_.architecture.name == winner and again.n_iter_ == 2


@pytest.mark.slow
def test_a_trial_finds_that_a_fine_tuned_network_learns_what_the_frozen_one_cannot(
    small_trials, monkeypatch
):
    def blind(name):
        weights = random_weights(name)
        return {k: 0 * v if k.startswith("patch_embed") else v for k, v in weights.items()}

    monkeypatch.setattr(backbones, "published_weights", blind)
    monkeypatch.setattr(trials, "sizes", lambda n: (24, 12))
    X, y = striped(36, (70, 70, 3))
    clf = quick(image_size=32, epochs=6, batch_size=8, max_time=200).fit(X, y, sample_weight=2.0)
    assert clf.model_.architecture.name == "fast"


def test_a_large_set_of_label_maps_is_sampled_unless_its_size_is_given(plan, monkeypatch):
    X, y = regions(12, (224, 224))
    y[7, :4, :4] = 3
    each = 224 * 224 * backbones.DINOV2_FLOPS_A_PIXEL
    monkeypatch.setattr(budget.Budget, "usual_flops", 11.5 * each)
    with pytest.warns(UserWarning, match="trains on 11 of its 12 images"):
        setup, _ = plan(labeller("dinov2", image_size="auto"), (X, y))
    assert 7 in setup.train.rows and setup.inputs.spec.size == (224, 224)
    assert len(plan(labeller("dinov2", image_size=224), (X, y))[0].train) == 12


def test_a_warm_start_samples_tiles_by_its_own_budget(monkeypatch):
    monkeypatch.setattr("fitvision._tasks.semantic.scale._MOST_WHOLE", 64)
    monkeypatch.setattr("fitvision._tasks.semantic.scale._TILE", 128)
    seen, data = [], regions(2, (256, 256))
    note = [lambda run: seen.append(len(run.source.examples))]
    segmenter = labeller("dinov2", image_size="auto", epochs=1, freeze=True, callbacks=note)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="on 1 of its 8"):
        patch.setattr(budget.Budget, "usual_flops", 1)
        segmenter.fit(*data)
    segmenter.set_params(warm_start=True).fit(*data)
    assert seen == [1, 8]


def test_the_first_views_have_every_class_and_then_every_image():
    arrays = np.zeros((50, 1, 40), int)
    arrays[:, 0, 0], arrays[30, 0, 25] = 1, 2
    maps, windows = [*map(LabelMap.of, arrays)], [np.array([[x, 0, x + 1, 1] for x in range(40)])]
    for seed in range(3):
        order = in_order_of_need(maps, windows * 50, None, seed)
        assert sorted(order) == [*range(2000)] and 30 * 40 + 25 in order[:17]
        assert len({*(order[: 17 + 50] // 40)}) == 50
        order = in_order_of_need(maps, windows * 50, np.arange(50) >= 2, seed)
        assert {*order[: 17 + 80]} >= {*range(80)}  # true labels come before a teacher's


def test_a_search_scores_a_fine_tuned_network_by_its_own_features():
    estimator, (X, y) = case(Classifier, epochs=3, lr=0.05)
    grid, options = {"freeze": [False, True]}, {"cv": 2, "scoring": "neg_log_loss", "refit": False}
    plain, shared = (
        search(estimator, grid, **options).fit(X, y).cv_results_["mean_test_score"]
        for search in (GridSearchCV, StackedSearchCV)
    )
    np.testing.assert_allclose(shared, plain, rtol=0.05, atol=1e-6)


def test_without_time_for_an_epoch_of_fine_tuning_the_head_is_kept(monkeypatch):
    monkeypatch.setattr(probing, "seconds_a_sample", lambda *arguments: 10.0)
    estimator, data = case(Classifier, freeze=2, epochs=3, max_time=100)
    with pytest.warns(UserWarning, match="time to train only the head"):
        assert estimator.fit(*data).n_iter_ == 2


def test_a_constant_rate_is_lower_in_the_second_phase():
    estimator, data = case(Classifier, freeze=2, epochs=3, lr=0.01, schedule=None)
    assert [row["lr"] for row in estimator.fit(*data).history_] == [0.01, 0.01, 0.004]


def test_a_limit_that_is_used_up_plans_no_first_phase(plan):
    recipe = plan(*case(Classifier, freeze=2, epochs=9, max_time=1e-6))[1]
    assert (recipe.head_epochs, recipe.epochs) == (0, 9)
