"""Giving every pixel a class."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from fitvision._data.batching.batches import Examples
from fitvision._data.batching.loading import Loader
from fitvision._data.images.mask_files import TRANSPARENT
from fitvision._data.images.samples import Samples, sizes_of
from fitvision._data.images.spec import InputSpec
from fitvision._data.mask_coding import count_all
from fitvision._inference.export.pipeline import Exportable
from fitvision._inference.predictor import Predictor
from fitvision._inference.runner import Runner
from fitvision._models.blueprints import Request
from fitvision._models.outputs import as_map
from fitvision._tasks.base import Progress, Task, learned, shuffled
from fitvision._tasks.class_weights import class_weights
from fitvision._tasks.frozen_maps import with_frozen_maps
from fitvision._tasks.lessons import Answer, Teacher
from fitvision._tasks.mirroring import Regions, survive_mirroring
from fitvision._tasks.recipes import DENSE_HEAD, FINE_STAGES, Cost, Recipe
from fitvision._tasks.semantic import recipe as semantic_recipe
from fitvision._tasks.semantic.batches import MapTable, share_seen, view_of
from fitvision._tasks.semantic.export import LabelMapPipeline
from fitvision._tasks.semantic.head import SemanticHead
from fitvision._tasks.semantic.losses import pixel_losses
from fitvision._tasks.semantic.prediction import bands_of
from fitvision._tasks.semantic.sampling import in_order_of_need, warn_of_sample
from fitvision._tasks.semantic.scale import MapScale
from fitvision._tasks.semantic.targets import MaskLabels, as_answer, as_mask, checked_masks
from fitvision._tasks.setup import HeldOut, Labelled, Setup
from fitvision._tasks.targets import hold_out, true_targets
from fitvision._tasks.tiling import crops_of
from fitvision._tasks.unlabelled import only_labelled
from fitvision._utils.devices import send, sent_like
from fitvision._utils.hashing import derive
from fitvision.metrics.pairs import Metrics
from fitvision.metrics.pixels import confusion_of, named_confusion, pixel_metrics
from fitvision.nets.pyramid import resized
from fitvision.structures import Batch, BatchSource
from fitvision.structures.arguments import Inputs, Targets
from fitvision.structures.label_maps import IGNORED, LabelMap
from fitvision.structures.letterbox import Letterbox


@dataclass(eq=False, kw_only=True)
class SemanticSegmentation(MaskLabels, MapScale, Task[nn.Module]):
    """A batch's targets are (N, H, W) class numbers, which are negative where there is none."""

    class_weights: tuple[float, ...] = learned()
    dropout: float = 0.0  # the share of the backbone's channels that an image loses in a step

    output_names, score_name, quick_statistics = ("probabilities",), "mean IoU", True
    inherited = ("classes_", "class_names_", "colors_", "fully_labelled")

    @property
    def n_outputs(self) -> int:
        return len(self.classes_)

    @property
    def classes(self) -> list[object]:
        return self.names

    def check_targets(self, y: Targets, samples: Samples, names: tuple[str, str]) -> np.ndarray:
        return checked_masks(y, samples, names)

    def ask(self, teacher: Teacher, X: Inputs) -> list[Answer]:
        return [as_answer(labels) for labels in teacher.predict(X)]

    def as_targets(self, answers: list[Answer], truth: np.ndarray | None) -> Targets:
        return [as_mask(answer) for answer in answers]

    def plan(self, request: Request) -> None:
        if self.classes_ is None:  # else they are a teacher's
            self.learn_labels(request.y.tolist())
        maps = self.labels_of(request.y.tolist())
        self.learn_scale(maps, request)
        self.class_weights = (1.0,) * self.n_outputs
        if self.class_weight is not None:
            counts = count_all(maps)
            totals = np.array([counts[label] for label in self.classes_.tolist()], float)
            weights = class_weights(self.class_weight, self.names, totals, ())
            self.class_weights = tuple(weights.tolist())

    def split(
        self, y: np.ndarray, rows: np.ndarray, fraction: float, seed: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Hold out a share of the images that have labels."""
        labelled = [bool(m.runs.counts().keys() - {TRANSPARENT, self.ignored}) for m in y[rows]]
        held = hold_out(rows[labelled], fraction, None, seed)[1]
        return np.setdiff1d(rows, held), held

    def head(self) -> SemanticHead:
        return SemanticHead(self.input_size)

    def encode(self, y: np.ndarray, spec: InputSpec, name: str) -> MapTable:
        maps = self.numbered(y.tolist(), name)
        letterboxes = (Letterbox.fit(runs.size, spec.size, spec.multiple) for runs in maps)
        return MapTable.encode(maps, letterboxes, spec.size)

    def examples(
        self, whole: Examples, given: Labelled, loader: Loader, *, training: bool
    ) -> Examples:
        spec, rows, masks = loader.spec, whole.rows.tolist(), given.y[whole.rows].tolist()
        sizes = [mask.runs.size for mask in masks]
        if training and self.spectra is None:
            self.learn_scenes(given.samples, spec, dict(zip(rows, sizes, strict=True)))
        plans = self.plan_views(
            given.samples, spec, sizes, rows, name_of=lambda _: "An image", training=training
        )
        maps, seed = self.numbered(masks, None), derive(loader.seed, "sampled")
        windows = [views.windows for views in plans]
        order = in_order_of_need(maps, windows, whole.taught_among(whole.rows), seed)
        most = None if self.given_tile() else self.most_inputs
        most = most and (most if training else -(-most // 2))
        if not self.is_cut(plans):
            labelled = order[whole.targets[whole.rows].has_labels()[order]]
            if most and len(labelled) > most:
                warn_of_sample(most, len(labelled), training=training)
            return replace(whole, rows=whole.rows[np.sort(labelled[:most])])
        table = MapTable.of_views(maps, plans, spec, order.tolist(), most, training=training)
        if not len(table.rows):
            return replace(whole, rows=table.rows)
        if len(order) > len(table.rows) == most:
            warn_of_sample(most, len(order), training=training)
        crops = crops_of(given.samples, spec, rows, plans)[table.rows]
        loaded = loader.load(crops, "X" if training else "X_val", whole=not training)
        targets = MapTable(table.maps, np.arange(len(crops)))
        taught = whole.taught_among(crops.items["image"])
        return Examples(loaded.store, loaded.readable, targets, None, loader.to, taught)

    def check_examples(self, given: Labelled, train: Examples, held: Examples | None) -> None:
        for kind, examples in (("training", train), ("validation", held)):
            if examples is not None and not len(examples):
                raise ValueError(
                    f"The {kind} masks have no labelled pixel. Label some, or use others."
                )

    @torch.no_grad()
    def check_network(self, model: nn.Module, example: Tensor) -> None:
        as_map(model.eval()(example), self.n_outputs)

    def frozen_stages(self, setup: Setup[nn.Module]) -> int:
        if setup.family.real_time:
            return FINE_STAGES
        return len(setup.stages) if setup.family.has_backbone else 0

    def recipe(self, setup: Setup[nn.Module]) -> Recipe:
        return semantic_recipe.choose(setup)

    def cost(self, setup: Setup[nn.Module], recipe: Recipe) -> Cost:
        seen = share_seen(setup.inputs.spec.size, tuple(recipe.augment))
        if semantic_recipe.is_frozen(setup):
            return Cost(1, seen * DENSE_HEAD)
        return Cost(0, seen * (super().cost(setup, recipe).each_epoch + DENSE_HEAD))

    def survives_mirroring(self, setup: Setup[nn.Module]) -> bool:
        regions = Regions.of_maps(setup.train.rows, setup.train.targets.maps)
        return survive_mirroring(setup.train, regions, self.names)

    def prepare(self, setup: Setup[nn.Module], recipe: Recipe) -> Setup[nn.Module]:
        self.dropout = semantic_recipe.dropout_rate(setup) if "dropout" in recipe.augment else 0
        return with_frozen_maps(setup) if semantic_recipe.is_frozen(setup) else setup

    def batches(self, setup: Setup[nn.Module], recipe: Recipe, progress: Progress) -> BatchSource:
        view = functools.partial(view_of, tuple(recipe.augment))
        return shuffled(setup, recipe, view, functools.partial(progress, 1))

    def _logits(self, net: Runner, x: Tensor, features: list[Tensor] | None = None) -> Tensor:
        """Give (N, classes, H, W), at the input's size."""
        if features:
            decoder = functools.partial(net.compiled(net.model.from_features), maps=features)
            outputs = net.runtime.forward(decoder, x)
        else:
            outputs = net(x)
        return resized(as_map(outputs, self.n_outputs).to(x.dtype).contiguous(), x.shape[2:])

    def _losses(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return pixel_losses(logits, targets, sent_like(logits, self.class_weights))

    def losses(self, net: Runner, batch: Batch[Tensor]) -> dict[str, Tensor]:
        x, features = batch.inputs, batch.features
        if self.dropout:
            features = [self._dropped(m) for m in features or net.run(net.model.features, x)]
        return self._losses(self._logits(net, x, features), batch.targets)

    def _dropped(self, maps: Tensor) -> Tensor:
        """Hide some of each image's channels, by the host's generator on any device."""
        kept = torch.rand(*maps.shape[:2], 1, 1) >= self.dropout
        return maps * send((kept / (1 - self.dropout)).to(maps.dtype), maps.device)

    def validate(self, net: Runner[nn.Module], held: HeldOut) -> dict[str, float]:
        sums, confusion = [], Counter[tuple[int, int]]()
        for given, _ in held.batches():
            batch = view_of((), given, np.random.default_rng(0))
            logits = self._logits(net, batch.inputs, batch.features)
            known = batch.targets.masked_fill(batch.targets == self.n_outputs, IGNORED)
            sums += [loss * len(batch) for loss in self._losses(logits, known).values()]
            for true, best in zip(given.targets.maps, logits.max(1)[1].cpu().numpy(), strict=True):
                confusion += confusion_of(true, LabelMap.of(best), IGNORED)
        confusion = sum(map(Counter, held.process_group.all_gather(dict(confusion))), Counter())
        return {"val_loss": held.mean(sums), "val_score": pixel_metrics(confusion)["mean_iou"]}

    def predict(self, net: Runner[nn.Module], x: Tensor) -> Tensor:
        return self._logits(net, x).softmax(1)

    @torch.no_grad()
    def maps(
        self, predictor: Predictor[nn.Module], samples: Samples, *, probabilities: bool = False
    ) -> Iterator[np.ndarray]:
        """Yield each image's (H, W) labels, or its (H, W, classes) probabilities."""
        spec, sizes = predictor.spec, sizes_of(samples, "X")
        plans = self.plan_views(samples, spec, sizes, name_of=predictor.name_of)
        if self.is_cut(plans):
            samples = crops_of(samples, spec, range(len(plans)), plans)
        with closing(predictor.batches(samples)) as batches:
            logits = (view for net, x in batches for view in self._logits(net, x))
            for row, views in enumerate(plans):
                bands = bands_of(logits, views, spec, row)
                if probabilities:
                    result = np.empty((*views.image, self.n_outputs), np.float32)
                    for place, band in bands:
                        result[place] = band.softmax(0).permute(1, 2, 0).cpu().numpy()
                else:
                    result = np.empty(views.image, self.classes_.dtype)
                    for place, band in bands:
                        result[place] = self.classes_[band.max(0)[1].cpu().numpy()]
                yield result

    def compared(
        self, predictor: Predictor[nn.Module], X: Inputs, y: Targets | None
    ) -> Iterator[tuple[LabelMap, LabelMap]]:
        """Yield each image's true and predicted labels."""
        X, y, _ = only_labelled(X, true_targets(X, y))
        samples = predictor.samples(X)
        truth = self.labels_of(checked_masks(y, samples, ("X", "y")).tolist(), "y")
        return zip(truth, map(LabelMap.of, self.maps(predictor, samples)), strict=True)

    def evaluate(self, predictor: Predictor[nn.Module], X: Inputs, y: Targets | None) -> Metrics:
        pairs, names = self.compared(predictor, X, y), self.names_by_label
        each = (named_confusion(*pair, TRANSPARENT, names) for pair in pairs)
        return pixel_metrics(sum(each, Counter[tuple[object, object]]()))

    def export_metadata(self, model: nn.Module) -> dict[str, object]:
        tiles = {"tile_size": self.tile_size_, "tile_overlap": self.tile_overlap_}
        return {"classes": self.names, **tiles}

    def end_to_end(self, source: Exportable[nn.Module]) -> LabelMapPipeline:
        self.check_seen_whole(source.spec)
        pipeline = LabelMapPipeline(source, self._logits, self.classes_, self)
        pipeline.state |= {"class_names_": self.class_names_, "colors_": self.colors_}
        return pipeline
