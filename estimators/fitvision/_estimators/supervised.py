"""What Classifier and Regressor share: their parameters, ``fit`` and ``embed``."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn
from typing_extensions import TypeVar

from fitvision._data.images.samples import listed
from fitvision._estimators.base import Estimator, parts_of, record_of
from fitvision._estimators.student import Student
from fitvision._fitting.records import FitData
from fitvision._inference.runner import Runner
from fitvision._tasks.base import Transform
from fitvision._tasks.frozen_views import outputs_from_kept_features
from fitvision._tasks.samples import SampleParameters, SampleTask
from fitvision._tasks.targets import as_targets, as_weights, true_targets
from fitvision._tasks.unlabelled import only_labelled
from fitvision.nets.stages import head_of, input_of
from fitvision.structures.arguments import Inputs, Targets
from fitvision.structures.tags import named, names_in

_Task = TypeVar("_Task", bound=SampleTask, default=SampleTask, covariant=True)
_PARAMETERS = """model : str, torch.nn.Module or callable, default="auto"
        "auto" picks "mlp" for rows, "cnn" for images of up to 64 × 64 pixels, and a pretrained
        DINOv2 for photos. "fast" is a small pretrained network for real-time use. Any timm name
        works, as do "yolov8n-cls", "yolo11n-cls" and a model YAML. So does your own module, of
        which a copy is trained, or a function that builds one; it is passed whichever it names of
        ``n_outputs`` (or ``n_classes``, ``num_classes``), ``input_shape``, ``in_channels`` and
        ``n_features``.
    pretrained : bool, path or "auto", default="auto"
        "auto" uses published weights where there are any, and ``True`` demands them. Both raise if
        the download fails. A path is a weights file, or a saved model to transfer from.
    freeze : bool, int or "auto", default="auto"
        ``True`` trains only the head, and ``False`` fine-tunes the whole network. A number freezes
        that many stages from the input. "auto" freezes all of DINOv2, and all but about the last
        quarter of other pretrained backbones. With time to spare or a GPU, and 1,000 images,
        DINOv2's last blocks are fine-tuned after its head.
    criterion : callable, optional
        Your own loss, ``criterion(outputs, targets)``. For weights or mixup it needs a
        ``reduction`` attribute, or must give one loss for each sample.
    ema : bool or float, default=False
        Predict with an exponential moving average of the weights. A float is its decay, and
        ``True`` means 0.9999.
    precise_bn : bool, int or "auto", default="auto"
        Recompute BatchNorm's statistics after training, over this many batches; ``True`` is 300.
        "auto" does so for the built-in CNN after a run of under 100 steps.
    augment : "auto", None, str or list of str, default="auto"
        Data augmentation: any of "crop", "shift", "flip", "colour", "erase" and "mixup". "auto"
        flips only colour images above 64 × 64 pixels, and only if the data show that the classes
        survive mirroring; ``augment_`` records the choice. It never augments for your own module,
        a frozen backbone or regression, whose targets may be positions, sizes or angles.
    transform : callable, optional
        Applied to each image as it is read. It gets a PIL image (an HWC array unless that is
        8-bit grey or RGB), and gives an image, an array or a tensor.
    predict_transform : "same", None or callable, default="same"
        Replaces ``transform`` in validation and prediction. "same" is ``transform`` without its
        random steps.
    tta : bool, default=False
        Test-time augmentation: average each image's outputs with those of its mirror image.
    image_size : int, (height, width), "auto" or None, default="auto"
        Every image is stretched to this size. ``None`` is the median size of the training images.
    {teacher}
    {training}"""


class _HiddenUnlessSet:
    """A parameter that is no attribute while it is ``None``.

    scikit-learn takes any estimator with a ``transform`` attribute for a transformer.
    """

    def __get__(self, estimator: object, owner: type | None = None) -> Transform:
        if estimator is not None and vars(estimator).get("transform") is None:
            raise AttributeError(f"{type(estimator).__name__} has no transform; see embed().")
        return None if estimator is None else vars(estimator)["transform"]

    def __set__(self, estimator: object, value: Transform) -> None:
        vars(estimator)["transform"] = value


@dataclass(eq=False, repr=False, kw_only=True)
class Supervised(SampleParameters, Student[_Task]):
    """An estimator that learns one target for each whole sample."""

    _parameter_docs = _PARAMETERS

    transform = _HiddenUnlessSet()

    def get_params(self, deep: bool = True) -> dict[str, object]:
        """Give the parameters by name, as scikit-learn's ``BaseEstimator.get_params`` does."""
        visible = object.__new__(type(self))
        visible.__dict__.update(vars(self), transform=False)
        return {**Estimator.get_params(visible, deep), "transform": vars(self)["transform"]}

    def fit(
        self,
        X: Inputs,
        y: Targets | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        X_val: Inputs | None = None,
        y_val: Targets | None = None,
    ) -> Self:
        """Train a network. If that fails or is interrupted, the estimator stays as it was.

        Parameters
        ----------
        X : array-like
            Feature rows; images as an NHW, NHWC or NCHW array or tensor; a sequence of paths,
            PIL images or arrays of any sizes; or a torch Dataset.
        y : array-like, optional
            One target for each sample, or ``None`` for an unlabelled one. A Dataset brings its own.
        sample_weight : array-like of shape (n_samples,), optional
            Weights of the samples' losses.
        X_val, y_val : array-like, optional
            Data to score after each epoch, instead of a ``validation_fraction``.

        Returns
        -------
        self

        Examples
        --------
        >>> from fitvision import Classifier
        >>> clf = Classifier(verbose=0).fit([[0.0], [1.0]], [0, 1], X_val=[[0.9]], y_val=[1])
        >>> clf.history_[-1]["val_score"]
        1.0
        """
        return self._fit(FitData(X, y, sample_weight, X_val, y_val))

    def embed(self, X: Inputs) -> np.ndarray:
        """Give the features that the trained network's last layer reads.

        Parameters
        ----------
        X : array-like
            Samples, in any form that ``fit`` takes.

        Returns
        -------
        ndarray of shape (n_samples, n_features)

        Examples
        --------
        >>> from fitvision import Classifier
        >>> Classifier(verbose=0).fit([[0.0], [1.0]], [0, 1]).embed([[0.5]]).shape
        (1, 256)
        """

        def step(net: Runner[nn.Module], x: Tensor) -> Tensor:
            features = net.run(functools.partial(input_of, net.model, head_of(net.model)), x)
            return features.mean((2, 3)) if features.ndim == 4 else features.flatten(1)

        _, predictor = parts_of(self)
        return predictor.run(step, predictor.samples(X)).numpy()

    def _outputs(self, X: Inputs) -> tuple[_Task, Tensor]:
        """Give the task, and the network's raw outputs in float64."""
        task, predictor = parts_of(self)
        samples = predictor.samples(X)
        kept = None if self.tta else outputs_from_kept_features(predictor, samples)
        return task, (predictor.run(task.outputs, samples) if kept is None else kept).double()

    def _checked(
        self, X: Inputs, y: Targets | None, weights: ArrayLike | None
    ) -> tuple[Inputs, np.ndarray, np.ndarray | None]:
        """Check the arguments of ``evaluate`` before any image is read."""
        X, (task, predictor) = listed(X), parts_of(self)
        X, y, weights = only_labelled(X, true_targets(X, y), weights)
        y = task.check_targets(y, predictor.samples(X), ("X", "y"))
        return X, np.asarray(task.in_own_order(y, "y")), as_weights(weights, len(y))

    def _score(
        self, metric: Callable[..., float], X: Inputs, y: Targets | None, weights: ArrayLike | None
    ) -> float:
        check_is_fitted(self)
        X, y, weights = only_labelled(X, true_targets(X, y), weights)
        predicted = self.predict(X)
        truth = named(as_targets(y, len(predicted)), names_in(y))
        truth = record_of(self, warns=False).task.in_own_order(truth, "y")
        return float(metric(truth, predicted, sample_weight=as_weights(weights, len(predicted))))
