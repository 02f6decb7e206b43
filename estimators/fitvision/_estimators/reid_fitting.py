"""The set-up, the recipe and the run of a fit on identities."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fitvision._estimators import blueprints, gallery, recipes
from fitvision._estimators.fit_data import FitData, Labelled
from fitvision._estimators.fitting import Fit
from fitvision._estimators.training import Training
from fitvision._utils.messages import first_few, warn
from fitvision._utils.seeds import derive
from fitvision.checkpoint.matching import copy_matching
from fitvision.datasets import augment
from fitvision.datasets.batches import IdentityBatches
from fitvision.datasets.pictures import Survey
from fitvision.metrics.distances import Descriptors, Distance
from fitvision.metrics.retrieval import Retrieval, summary
from fitvision.nets import backbones, reid, weight_files
from fitvision.nets.built_in import GRAPH, OWN_BACKBONE
from fitvision.structures import Batch
from fitvision.tasks.reid import ReIdentification

if TYPE_CHECKING:
    from fitvision._estimators.reidentifier import ReIdentifier

_LEAST_SIDE, _MOST_SIDE = 64, 96  # of a square with the input's area
_BATCH = 32


@dataclass(frozen=True)
class IdentityBlueprint(blueprints.BackboneBlueprint):
    """A network that describes individuals."""

    def build(self, n_outputs: int) -> nn.Module:
        net = self.on_backbone(n_outputs)
        if self.weights is not None and self.whole:
            given = self.weights
            if not any(name.startswith("body.network.") for name in given):  # a Classifier's
                given = {k.replace("body.", "body.network.", 1): v for k, v in given.items()}
            names = {*given, *net.state_dict()}
            anew = ".classifier." if "head.branches.0.neck.weight" in given else "head."
            copy_matching(given, net, self.source, {name for name in names if anew in name})
        return net


def _size(model: Any, image_size: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    if image_size is None or (isinstance(image_size, str) and not isinstance(model, str)):
        return shape[1:]
    if not isinstance(image_size, str):
        return tuple(image_size) if isinstance(image_size, tuple | list) else (image_size,) * 2
    if model != "cnn" and "dinov2" not in model:
        described = backbones.configuration(model)
        if described.fixed_input_size:
            return tuple(described.input_size[1:])
    side = min(
        max(math.sqrt(shape[1] * shape[2]), 0 if model == "cnn" else _LEAST_SIDE), _MOST_SIDE
    )
    return blueprints.scaled_size(shape, side, backbones.DINOV2_PATCH if "dinov2" in model else 16)


def _rates(optimizer: str) -> tuple[float, float]:
    rates = {"muon": (5e-3, 0.05), "adamw": (2e-3, 0.05), "adam": (2e-3, 5e-4), "sgd": (0.02, 5e-4)}
    return rates[optimizer]


class IdentityFit(Fit):
    """A fit of a ReIdentifier."""

    estimator: ReIdentifier

    def _draw_up(self, given: Labelled, seen: Survey) -> IdentityBlueprint:
        est = self.estimator
        model, image_size, pretrained = est.model, est.image_size, est.pretrained
        if len(seen.shape) == 1:
            raise ValueError("ReIdentifier takes images, and X has feature rows. Reshape X.")
        est._details["proportions"] = seen.shape[1] / seen.shape[2]
        source = Path(str(pretrained)).expanduser() if blueprints.is_file(pretrained) else None
        start = weight_files.read(source) if source else None
        earlier = start and start.architecture
        stride = est.last_stride if isinstance(est.last_stride, str) else int(est.last_stride)
        if isinstance(model, str) and model == "auto":
            if stride == "auto":
                stride = earlier.options.get("last_stride", stride) if earlier else 0
            if start and (not earlier or earlier.name in (OWN_BACKBONE, GRAPH, "mlp")):
                raise ValueError(f"{source} names no backbone. Set model as well.")
            model = earlier.name if earlier else backbones.RESNET18
        if not callable(model) and not (isinstance(model, str) and backbones.is_name(model, "cnn")):
            raise ValueError(backbones.not_a_name(model, "auto", "cnn"))
        from_timm = isinstance(model, str) and model != "cnn"
        colour = seen.opaque or (from_timm and seen.shape[0] == 1)
        shape = (3 if colour else seen.shape[0], *_size(model, image_size, seen.shape))
        if earlier and len(earlier.input_shape) == 3:
            shape = earlier.input_shape if isinstance(image_size, str) else shape
            shape = (earlier.input_shape[0], *shape[1:])
        options = {
            "task": reid.TASK,
            "last_stride": stride,
            "ibn": bool(est.ibn),
            "pooling": str(est.pooling),
            "dsr": bool(est.dsr_head),
        }
        blueprint = IdentityBlueprint(model, tuple(map(int, shape)), options=options)
        if start is not None:
            whole = "scale.mean" in start.weights
            if model == "cnn" and earlier and "variant" in earlier.options:
                options["variant"] = earlier.options["variant"]
            return replace(blueprint, weights=start.weights, source=source, whole=whole)
        if not isinstance(model, str) or (not from_timm and pretrained == "auto"):
            return blueprint
        return blueprint.published(pretrained)

    def _adapt_to(self, given: Labelled) -> None:
        est = self.estimator
        if not isinstance(est.batch_size, str) and est.batch_size < 2 * est.images_per_identity:
            raise ValueError(
                f"batch_size={est.batch_size} has no room for two identities of "
                f"{est.images_per_identity} pictures. Raise it, or lower images_per_identity."
            )

    def _check_data(self, data: FitData) -> None:
        targets, n_known = data.train.targets, len(self.estimator.classes_)
        if len(np.unique(targets[data.train.rows])) < 2:
            raise ValueError(
                "There is one identity to train on (1 class), and telling individuals apart takes "
                "two. To enrol pictures without training, use set_gallery."
            )
        if len(new := data.train.rows[targets[data.train.rows] >= n_known]):
            strangers = first_few(np.unique(self.given.y[new]).tolist())
            raise ValueError(
                f"y has identities that are not in classes_: {strangers}. Enrol them with "
                "set_gallery, or fit anew with pretrained='<saved model>'."
            )
        if data.validation is not None:
            Retrieval.among(data.validation.targets[data.validation.rows], "The validation set")

    def _automatic_freeze(self, n_stages: int) -> int:
        return 0

    def _recipe(self, given: Labelled) -> recipes.Recipe:
        est, train = self.estimator, self.data.train
        parameters, each = est.get_params(deep=False), int(est.images_per_identity)
        usual = (8 if est.pretrained_ else 24) * math.sqrt(3000 / len(train))
        wanted = (
            int(
                recipes.given(
                    parameters, "batch_size", max(_BATCH, 4 * each, 2 * each * self.team.size)
                )
            )
            // each
        )
        count = min(wanted, len(np.unique(train.targets[train.rows])))
        if count < 2 * self.team.size:
            warn(
                f"A batch has {count} identities for {self.team.size} processes, and one with a "
                "single identity has no triplets. Raise batch_size, or use fewer devices."
            )
        colour = not est._details["grey"]
        automatic = ("shift", "flip", "erase") if colour else ("shift",)
        names = augment.parse(recipes.given(parameters, "augment", automatic), images=True)
        if "mixup" in names:
            raise ValueError(
                "augment='mixup' blends identities, which triplets cannot use. Drop it."
            )
        return recipes.Recipe(
            epochs=recipes.length(parameters, round(min(max(usual, 5), 30))),
            batch_size=each * count,
            augment=names,
            **recipes.descent(parameters, "muon", _rates),
        )

    def _training(self, *, fresh: bool) -> IdentityTraining:
        return IdentityTraining(self, fresh=fresh)


class IdentityTraining(Training):
    """Trains on batches of a few identities, and then enrols the training set."""

    estimator: ReIdentifier
    fit: IdentityFit
    model: reid.IdentityNet

    def _prepare(self) -> None:
        est = self.estimator
        self.task = ReIdentification(float(est.label_smoothing), float(est.margin), est.mining)
        est._drop_gallery()
        self.enrolled = self.fit.data.readable
        if est.max_time is not None:
            self._hold_back_for_gallery()

    def _hold_back_for_gallery(self) -> None:
        """Give enrolling up to a third of the time left. What does not fit is left out."""
        fit, rows, started = self.fit, self.enrolled, monotonic()
        some = fit.given.samples[rows[:: -(-len(rows) // 16)]]
        self.estimator._read_once(some)
        seconds = 1.2 * fit.forward_seconds + (monotonic() - started) / len(some)
        count = fit.team.agree(int(min(max(fit.clock.remaining(), 0) / 3 / seconds, len(rows))))
        if count < len(rows):
            rows = np.random.default_rng(derive(self.estimator.seed_, "gallery")).permutation(rows)
            firsts = np.unique(fit.given.y[rows], return_index=True)[1]
            self.enrolled = np.sort(
                np.r_[rows[firsts], np.delete(rows, firsts)][: max(count, len(firsts))]
            )
        if len(self.enrolled) < len(rows):
            warn(
                f"max_time leaves time to enrol only {len(self.enrolled)} of the {len(rows)} "
                "pictures, of every identity. Call set_gallery(X, y) to enrol them all."
            )
        fit.clock.reserve += seconds * len(self.enrolled)

    def _source(self) -> IdentityBatches:
        est = self.estimator
        return IdentityBatches(
            self.train_set,
            est.batch_size_,
            est.seed_,
            augment.Augmentation(est.augment_),
            self.fit.team.place,
            int(est.images_per_identity),
        )

    def _rate_scales(self) -> dict[nn.Parameter, float]:
        return {}

    def _hidden_weights(self) -> list[nn.Parameter]:
        return [p for p in self.model.body.parameters() if p.ndim > 1][1:]

    def _partial(self, images: Tensor) -> Tensor:
        """Cut a band out of each picture, all of one size, as a partial query will be."""
        axis = 2 if torch.rand(()) < 0.8 else 3
        side = images.shape[axis]
        length = gallery.part_of(side, 0.35 + 0.4 * float(torch.rand(())))
        # Most partial views reach an edge, so places beyond the edges are drawn too.
        starts = ((2 * torch.rand(len(images)) - 0.5).clamp(0, 1) * (side - length)).int().tolist()
        pairs = zip(images, starts, strict=True)
        bands = torch.stack([image.narrow(axis - 1, start, length) for image, start in pairs])
        if self.estimator.keep_ratio and self.model.takes_any_size:
            return bands
        return F.interpolate(bands, images.shape[2:], mode="bilinear")

    def _losses(self, batch: Batch) -> dict[str, Tensor]:
        est, head = self.estimator, self.model.head
        each = int(est.images_per_identity)
        n_cut = max(round(each * est.partial_crops), est.partial_crops > 0)
        images, targets = (t.unflatten(0, (-1, each)) for t in (batch.inputs, batch.targets))
        views = [images[:, n_cut:].flatten(0, 1)] if n_cut < each else []
        views += [self._partial(images[:, :n_cut].flatten(0, 1))] if n_cut else []
        if len({view.shape[2:] for view in views}) == 1:
            views = [torch.cat(views)]
        embed = self._quick(self.model.embed)
        pooled = [head.pooled(self.runtime.forward(embed, view)) for view in views]
        features = [torch.cat(parts) for parts in zip(*pooled, strict=True)]
        identities = torch.cat([targets[:, n_cut:].flatten(), targets[:, :n_cut].flatten()])
        return self.task.losses(head.branches, features, identities)

    def _evaluate(self) -> dict[str, float]:
        assert self.validation_set is not None
        examples = self.validation_set
        own = [self._outputs(batch.inputs).float().cpu() for batch in self._own_validation()]
        found = Descriptors(self.fit.team.joined(own).numpy())
        retrieval = Retrieval.among(examples.targets[examples.rows])
        return {"val_score": summary(retrieval.outcomes(Distance().chunks(found, found)))["mAP"]}

    def _finish(self) -> None:
        super()._finish()
        given, whole = self.fit.given, len(self.enrolled) == len(self.fit.given.y)
        self.model.eval()
        samples = given.samples if whole else given.samples[self.enrolled]
        self.estimator._enrol(samples, given.y[self.enrolled])
