import warnings

import numpy as np
import pytest
import timm
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from torch import nn

from fitvision import Classifier, Embedder, ReIdentifier, load
from fitvision._fitting.plan import training
from fitvision.datasets import load_image_folder
from fitvision.nets import Architecture, backbones, build, stages
from helpers import AtStep, Crash, quick, same_weights, seeded, small_cnn, striped

X, y = striped(24, (32, 32, 3))
PHOTOS = striped(6, (80, 96, 3))


@pytest.fixture(params=["test_resnet", "test_vit"])
def local(request, tmp_path):
    """A tiny timm network, and its weights in a file."""
    net = seeded(timm.create_model, request.param).eval()
    torch.save(net.state_dict(), tmp_path / "weights.pth")
    return request.param, tmp_path / "weights.pth", net


def test_a_local_file_gives_timms_features_with_its_normalisation(local, offline):
    name, file, net = local
    images = striped(3, (160, 160, 3))[0]
    described = timm.get_pretrained_cfg(name)
    x = torch.tensor((images / 255 - described.mean) / described.std).float().permute(0, 3, 1, 2)
    expected = net.forward_head(net.forward_features(x), pre_logits=True).detach()
    found = Embedder(name, pretrained=file).fit_transform(images)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("freeze", [True, 2])
def test_frozen_stages_stay_and_run_once_for_each_view(
    freeze, local, offline, tmp_path, monkeypatch
):
    name, file, net = local
    counts, forward = [], nn.Conv2d.forward

    def counting(layer, x):
        counts.append(len(x) * (layer.in_channels == 3))
        return forward(layer, x)

    monkeypatch.setattr(nn.Conv2d, "forward", counting)
    settings = {"pretrained": file, "freeze": freeze, "image_size": 32, "epochs": 12}
    clf = quick(name, augment="flip", **settings).fit(X, y)
    assert 4 * 24 <= sum(counts) < 6 * 24
    before, after = net.state_dict(), clf.model_.body.state_dict()
    moved = [
        k for k in after if after[k].shape == before[k].shape and not after[k].equal(before[k])
    ]
    frozen = ("conv1", "bn1", "layer1", "patch_embed", "cls_token", "blocks.0")
    assert bool(moved) == (freeze == 2) and not any(key.startswith(frozen) for key in moved)
    assert all(p.requires_grad for p in clf.model_.parameters())
    clf.save(tmp_path / "run")
    file.unlink()
    np.testing.assert_array_equal(load(tmp_path / "run").predict_proba(X), clf.predict_proba(X))


@pytest.mark.parametrize("freeze", [1, 2, True])
def test_cached_features_train_the_same_model_as_whole_passes(freeze, images):
    settings = {"freeze": freeze, "precision": "float64", "validation_fraction": 0.25}
    net = seeded(small_cnn)
    net[5].p = 0
    cached, whole = (quick(net, memory_limit=mib, **settings).fit(*images) for mib in (99, 0))
    torch.testing.assert_close(cached.model_.state_dict(), whole.model_.state_dict())
    assert torch.equal(cached.model_[0].weight, net[0].weight.double())


def test_features_are_not_cached_across_a_skip_connection():
    class Skipping(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x)) + x

    net = Skipping(nn.Linear(3, 3), nn.Linear(3, 3))
    assert stages.Remainder.verified(net, net[1], torch.eye(3)) is None


@pytest.mark.parametrize(
    "name", ["test_convnext", "test_efficientnet", "test_byobnet", "test_nfnet"]
)
def test_other_families_split_into_stages(name):
    net = build(Architecture(name, (3, 64, 64), 2)).eval()
    starts, x = stages.stage_starts(net), seeded(torch.rand, 2, 3, 64, 64)
    assert len(starts) > 2 and stages.Remainder.verified(net, starts[-2], x) is not None


@pytest.mark.parametrize(
    "estimator", [quick(), quick("resnet18"), quick(pretrained=True), Embedder(), ReIdentifier()]
)
def test_a_failed_download_is_an_error_and_no_other_network_is_tried(estimator, offline):
    with pytest.raises(OSError, match="could not be downloaded.*pretrained=False"):
        estimator.fit(*PHOTOS)
    assert len(offline) == 1 and not hasattr(estimator, "model_")


def test_a_network_without_published_weights_starts_at_random_only_when_told_to():
    name = next(n for n in timm.list_models("resnet*") if not backbones.configuration(n).hf_hub_id)
    with pytest.raises(OSError, match="has no weights.*pretrained=False"):
        quick(name).fit(*PHOTOS)


def test_a_run_resumes_with_the_stages_that_it_froze(tmp_path, monkeypatch):
    """A release trained from scratch when a download failed, and then ignored ``freeze``."""
    settings = {"pretrained": False, "epochs": 3, "checkpoint_every": 0}
    broken = quick(**settings, freeze=10, checkpoint_dir=tmp_path, callbacks=[AtStep(2)])
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(training, "_frozen", lambda *args, **kwargs: 0)
        broken.fit(X, y)
    broken.set_params(callbacks=None, resume=True).fit(X, y)
    assert same_weights(broken, quick(**settings).fit(X, y))


@pytest.mark.parametrize("model", ["auto", small_cnn])
def test_transfer_to_new_classes(model, tmp_path, images):
    source = quick(model, epochs=5).fit(*images)
    source.save(tmp_path)
    labels = np.array(["low", "high"])[(images[1] > 0).astype(int)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        clf = quick(model, pretrained=tmp_path, freeze=True, epochs=30, lr=0.03).fit(
            images[0], labels
        )
    np.testing.assert_array_equal(clf.embed(images[0]), source.embed(images[0]))
    assert clf.score(images[0], labels) > 0.95


def test_wrong_weights_are_refused(local):
    with pytest.raises(ValueError, match="weights.pth do not fit resnet10t"):
        quick("resnet10t", pretrained=local[1]).fit(X, y)
    with pytest.raises(FileNotFoundError, match="absent.pth"):
        quick("resnet10t", pretrained="absent.pth").fit(X, y)


def test_embedder_in_a_pipeline_with_names_and_saving(tmp_path):
    embedder = Embedder("test_resnet", pretrained=False, random_state=0).set_output(
        transform="pandas"
    )
    assert make_pipeline(embedder, LogisticRegression(C=1e4)).fit(X, y).score(X, y) > 0.9
    frame = embedder.transform(list(X))
    assert list(frame.columns[:2]) == ["embedder0", "embedder1"]
    embedder.save(tmp_path)
    assert load(tmp_path).transform(list(X)).equals(frame)
    assert same_weights(embedder, Embedder("test_resnet", pretrained=False, random_state=0).fit(X))


@pytest.mark.slow
def test_defaults_learn_real_photos_from_few_examples(shared, weights):
    weights(backbones.DINOV2)
    paths, labels = load_image_folder(shared / "trashnet" / "train")
    parts = train_test_split(
        paths, labels, train_size=90, test_size=60, stratify=labels, random_state=0
    )
    clf = Classifier(image_size=112, random_state=0, verbose=0).fit(parts[0], parts[2])
    assert clf.pretrained_ and clf.score(parts[1], parts[3]) > 0.65
