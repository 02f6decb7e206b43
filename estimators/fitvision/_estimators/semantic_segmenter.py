"""The estimator of a class for every pixel."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np
from sklearn.utils import Tags

from fitvision._estimators.base import parts_of
from fitvision._estimators.student import Student
from fitvision._fitting.records import FitData
from fitvision._tasks.semantic.evaluation import SemanticEvaluator
from fitvision._tasks.semantic.targets import SemanticParameters
from fitvision._tasks.semantic.task import SemanticSegmentation
from fitvision.metrics.pairs import Metrics
from fitvision.structures.arguments import Inputs, Targets


@dataclass(eq=False, repr=False, kw_only=True)
class SemanticSegmenter(SemanticParameters, Student[SemanticSegmentation]):
    """Give every pixel a class. It learns from whole masks, or from a few scribbles.

    ``score`` is the mean intersection over union (mean IoU) of the classes.

    Parameters
    ----------
    model : str, torch.nn.Module or callable, default="auto"
        "auto" is a light decoder on frozen DINOv2 and ResNet-18, and a timm name replaces those.
        "fast" is a small pretrained network for real-time use, which is fine-tuned. Your own
        module, or a function that builds it, is the whole network: it maps (N, bands, H, W) to (N,
        classes, h, w) logits, or for two classes to a single map.
    ignore_label : int, "auto" or None, default="auto"
        Pixels with this value are neither trained on nor scored. "auto" is 255, unless the masks
        show that to be a class, as in 0, 128 and 255. ``ignore_label_`` is the value in use.
    class_weight : dict or "balanced", optional
        Weights on the loss of each class's pixels. "balanced" gives all classes the same total.
    tile_size : int, (height, width), "auto" or None, default="auto"
        See large images in tiles of this many of their own pixels. "auto" does so if shrinking
        would make a class too thin, and for an image that shows a larger scene than in ``fit``.
    tile_overlap : int, "auto" or None, default="auto"
        The pixels that neighbouring tiles share in prediction. "auto" is an eighth of a tile.
    image_size : int, (height, width), "auto" or None, default="auto"
        Each image or tile is letterboxed: scaled to fit this size, rounded up to a multiple of 32,
        and padded. ``None`` is the median size of the images.
    pretrained : bool, path or "auto", default="auto"
        "auto" uses published weights where there are any, and ``True`` demands them. Both raise if
        the download fails. A path is a saved model or a backbone's weights.
    freeze : bool, int or "auto", default="auto"
        "auto" freezes all of a pretrained backbone, whose features are then computed once, but only
        the first three stages of "fast". With time to spare or a GPU, it then fine-tunes the
        default's last blocks. A number freezes that many stages.
    augment : "auto", None or list of str, default="auto"
        Any of "crop", "flip", "flip_vertical" and "dropout", which hides channels of the
        backbone's features. "auto" flips if the data show that the classes survive mirroring. It
        crops while the backbone is frozen, and drops out then and with DINOv2.
    ema : bool or float, default=False
        Predict with an exponential moving average of the weights. A float is its decay, and
        ``True`` means 0.9999.
    precise_bn : bool, int or "auto", default="auto"
        Recompute BatchNorm's statistics after training, over this many batches; ``True`` is 300.
        "auto" does not.
    {teacher}
    {training}

    Attributes
    ----------
    classes_ : ndarray of int
        The values that predicted maps have.
    class_names_ : list or None
        If ``y`` held objects that needed numbering: "background", and then their labels.
    colors_ : dict or None
        If ``y`` held colour or palette masks: the label of each colour, such as "#3c1098".
    tile_size_, tile_overlap_ : (height, width) and int, or None
        The tiles that were trained on.
    {attributes}

    Examples
    --------
    >>> import numpy as np
    >>> from torch import nn
    >>> from fitvision import SemanticSegmenter
    >>> X = np.random.default_rng(0).integers(0, 256, (4, 32, 32), np.uint8)
    >>> y = (X > 127).astype(int)
    >>> segmenter = SemanticSegmenter(nn.Conv2d(1, 2, 1), lr=0.5, epochs=60, verbose=0).fit(X, y)
    >>> segmenter.predict(X)[0].shape, segmenter.score(X, y) > 0.9
    ((32, 32), True)
    """

    _saved_as, _task_class = "SemanticSegmenter", SemanticSegmentation
    _evaluator_class = SemanticEvaluator

    @property
    def ignore_label_(self) -> int | None:
        """The value of unlabelled pixels: ``ignore_label``, or what "auto" chose."""
        return parts_of(self)[0].ignored

    def fit(
        self,
        X: Inputs,
        y: Targets | None = None,
        *,
        X_val: Inputs | None = None,
        y_val: Targets | None = None,
    ) -> Self:
        """Train a network. If that fails or is interrupted, the estimator stays as it was.

        Parameters
        ----------
        X : array-like
            Images of any sizes and number of bands, as paths, PIL images or arrays; or a Dataset.
        y : sequence, optional
            For each image an (H, W) map of integers, a colour mask, the path of a mask, or
            ``Instances`` with masks; or ``None`` if it is unlabelled. A Dataset brings its own.
        X_val, y_val : array-like, optional
            Data to score after each epoch, instead of a ``validation_fraction``.

        Returns
        -------
        self

        Examples
        --------
        >>> from torch import nn
        >>> from fitvision import SemanticSegmenter
        >>> from fitvision.datasets import make_shapes
        >>> X, y = make_shapes(4, random_state=0)
        >>> SemanticSegmenter(nn.Conv2d(3, 4, 1), epochs=1, verbose=0).fit(X, y).class_names_
        ['background', 'ring', 'square', 'triangle']
        """
        return self._fit(FitData(X, y, X_val=X_val, y_val=y_val))

    def predict(self, X: Inputs) -> np.ndarray:
        """Give every pixel its most probable class.

        Parameters
        ----------
        X : array-like
            Images, in any form that ``fit`` takes.

        Returns
        -------
        ndarray of shape (n_samples,)
            For each image an (H, W) map of values in ``classes_``, at its own size.

        Examples
        --------
        >>> maps = segmenter.predict(["new.jpg"])  # doctest: +SKIP
        """
        task, predictor = parts_of(self)
        return np.fromiter(task.maps(predictor, predictor.samples(X)), object)

    def predict_proba(self, X: Inputs) -> np.ndarray:
        """Give every pixel's probability of each class.

        ``cross_val_predict`` takes its ``y`` for class labels under this method, so give it the
        masks as ``params={"y": masks}``.

        Parameters
        ----------
        X : array-like
            Images, in any form that ``fit`` takes.

        Returns
        -------
        ndarray of shape (n_samples,)
            For each image an (H, W, n_classes) float32 array, in the order of ``classes_``.

        Examples
        --------
        >>> unsure = segmenter.predict_proba(["new.jpg"])[0].max(2) < 0.6  # doctest: +SKIP
        """
        task, predictor = parts_of(self)
        return np.fromiter(task.maps(predictor, predictor.samples(X), probabilities=True), object)

    def score(self, X: Inputs, y: Targets | None = None) -> float:
        """Give the mean over the classes of the intersection over union (IoU).

        Parameters
        ----------
        X, y : array-like
            As for ``fit``.

        Returns
        -------
        float
            NaN if no pixel is labelled.

        Examples
        --------
        >>> segmenter.score(*load_masks("images", "masks"))  # doctest: +SKIP
        """
        return self.evaluate(X, y)["mean_iou"]

    def evaluate(self, X: Inputs, y: Targets | None = None) -> Metrics:
        """Score the labelled pixels of all the images together.

        Parameters
        ----------
        X, y : array-like
            As for ``fit``.

        Returns
        -------
        dict
            ``mean_iou``, ``mean_dice`` and ``pixel_accuracy``; and the dicts ``iou_by_class``,
            ``dice_by_class`` and ``pixels_by_class``. They equal scikit-learn's ``jaccard_score``,
            ``f1_score`` and ``accuracy_score`` on the flattened pixels.

        Examples
        --------
        >>> segmenter.evaluate(*load_masks("images", "masks"))["iou_by_class"]  # doctest: +SKIP
        """
        task, predictor = parts_of(self)
        return task.evaluate(predictor, X, y)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.target_tags.required = False, True
        return tags
