"""What Classifier and Regressor share: the training parameters, ``fit`` and ``embed``."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from fitvision._estimators.base import Estimator, PathLike
from fitvision._estimators.constraints import require
from fitvision._estimators.fitting import Fit
from fitvision.datasets.samples import Samples, labels_within, with_transform
from fitvision.engine.runtime import Runtime
from fitvision.nets.stages import head_of, input_of
from fitvision.tasks.classification import Classification
from fitvision.tasks.outputs import as_matrix
from fitvision.tasks.regression import Regression

PARAMETERS = """model : str, torch.nn.Module or callable, default="auto"
        "auto" picks "mlp" for rows, "cnn" for images of up to 64 × 64 pixels, and a pretrained
        DINOv2 for photos. Any timm name works. So does your own module, of which a copy is
        trained, or a function that builds one; it is passed whichever it names of ``n_outputs``
        (or ``n_classes``, ``num_classes``), ``input_shape``, ``in_channels`` and ``n_features``.
    pretrained : bool, path or "auto", default="auto"
        "auto" uses published weights where there are any, and warns if they cannot be fetched;
        ``True`` fails instead. A path is a weights file, or a saved model to transfer from.
    freeze : bool, int or "auto", default="auto"
        ``True`` trains the head alone; a number freezes that many stages from the input. "auto"
        freezes all of DINOv2, and the first three quarters of other pretrained backbones.
    epochs : int or "auto", default="auto"
        Passes over the data.
    max_time : float, optional
        Seconds for all of ``fit``. The schedule is shortened to end within them, and with
        ``epochs="auto"`` may grow tenfold to fill them. A timed run is not reproducible.
    batch_size : int or "auto", default="auto"
        Samples in a batch.
    lr, weight_decay : float or "auto", default="auto"
        The peak learning rate, and the decay of weights other than biases and norms.
    optimizer : {"auto", "adamw", "adam", "sgd", "muon"} or callable, default="auto"
        A callable gets the parameters, and ``lr`` and ``weight_decay`` if you set them.
    schedule : {"auto", "linear", "cosine", "constant"} or callable, default="auto"
        "linear" and "cosine" warm up for a tenth of the run. A callable gets the optimizer and
        gives a torch scheduler, stepped each epoch, or each step if it names ``total_steps``.
    criterion : callable, optional
        Your own loss, ``criterion(outputs, targets)``. For weights or mixup it needs a
        ``reduction`` attribute, or must give one loss a sample.
    grad_clip : float, optional
        The largest norm of the gradient.
    accumulate : int, default=1
        Batches whose gradients make one step.
    ema : bool or float, default=False
        Predict with a moving average of the weights. A float is its decay; ``True`` is 0.9999.
    precise_bn : bool, int or "auto", default="auto"
        Recompute BatchNorm's statistics after training, over this many batches; ``True`` is 300.
        "auto" does so for the built-in CNN after a run of under 100 steps.
    augment : "auto", None, str or list of str, default="auto"
        Any of "crop", "shift", "flip", "colour", "erase" and "mixup". "auto" flips only colour
        images above 64 × 64 pixels. It never augments for your own module, a frozen backbone or
        regression, whose targets may be places, sizes or angles.
    transform : callable, optional
        Applied to each picture as it is read. It gets a PIL image (an HWC array unless that is
        8-bit grey or RGB), and gives an image, an array or a tensor.
    predict_transform : "same", None or callable, default="same"
        Replaces ``transform`` in validation and prediction.
    tta : bool, default=False
        Average each image's outputs with those of its mirror image when predicting.
    image_size : int, (height, width), "auto" or None, default="auto"
        Every image is stretched to this size. ``None`` is the median size of the training images.
    layout : {"auto", "NHW", "NHWC", "NCHW"}, default="auto"
        The axes of image arrays. "auto" takes the smaller of axes 1 and 3 as the channels.
    on_error : {"raise", "skip"}, default="raise"
        What ``fit`` does about unreadable pictures. Prediction always raises.
    memory_limit : float, default=2048
        MiB for decoded pictures and frozen features. A larger set streams from its files.
    workers : int or "auto", default="auto"
        Processes that read a streamed set.
    validation_fraction : float, optional
        The share of the samples to hold out and score after each epoch.
    early_stopping : bool, default=False
        Stop after ``patience`` epochs without a better validation score, and restore the best
        weights. Holds out a tenth, unless told otherwise.
    patience : int, default=5
        See ``early_stopping``.
    callbacks : list, optional
        :class:`Callback` objects, or functions called with the run after each epoch.
    checkpoint_dir : path, optional
        Save there after each epoch, in the folders ``last``, ``previous`` and ``best``.
    checkpoint_every : float or None, default=300
        Seconds between checkpoints within an epoch.
    resume : bool, default=False
        Continue the run in ``checkpoint_dir``, or start if there is none.
    warm_start : bool, default=False
        Have ``fit`` go on from the fitted weights and optimizer state.
    device : str or torch.device, default="auto"
        "auto" picks CUDA, MPS or the CPU.
    precision : {"auto", "float32", "float64", "bfloat16", "float16"}, default="auto"
        "auto" trains in bfloat16 where the hardware has it and it pays, and predicts in float32.
    random_state : int or RandomState, optional
        Decides all randomness. The global generators are left as found.
    verbose : int, default=1
        0 prints nothing, 1 shows progress, and 2 also keeps a line for each epoch."""

ATTRIBUTES = """model_ : torch.nn.Module
        The trained network, in evaluation mode.
    history_ : list of dict
        A row an epoch: ``epoch``, ``loss``, ``lr``; with validation, ``val_loss`` and
        ``val_score``.
    n_iter_ : int
        Epochs trained.
    best_epoch_, best_score_ : int, and float or None
        The best epoch of the last run, counted from 1, and its validation score.
    input_shape_ : tuple of int
        What the network takes: (features,) or (channels, height, width).
    n_features_in_, feature_names_in_ : int, ndarray
        As in scikit-learn, when X has feature rows.
    epochs_, batch_size_, lr_, weight_decay_, optimizer_, schedule_, augment_ : various
        What each of these parameters was resolved to.
    image_size_, freeze_, pretrained_, device_, precision_, seed_ : various
        Likewise; ``seed_`` as ``random_state`` repeats the run."""


class _HiddenUnlessSet:
    """A parameter that is no attribute while it is ``None``.

    scikit-learn takes any estimator with a ``transform`` attribute for a transformer.
    """

    def __get__(self, estimator: Any, owner: type | None = None) -> Any:
        if estimator is not None and vars(estimator).get("transform") is None:
            raise AttributeError(f"{type(estimator).__name__} has no transform; see embed().")
        return None if estimator is None else vars(estimator)["transform"]

    def __set__(self, estimator: Any, value: Any) -> None:
        vars(estimator)["transform"] = value


@dataclass(eq=False, repr=False, kw_only=True)
class Supervised(Estimator):
    """An estimator that learns one target for each whole sample."""

    freeze: bool | int | str | None = "auto"
    epochs: int | str = "auto"
    max_time: float | None = None
    lr: float | str = "auto"
    weight_decay: float | str = "auto"
    optimizer: str | Callable[..., Any] = "auto"
    schedule: str | Callable[..., Any] | None = "auto"
    criterion: Callable[..., Any] | None = None
    grad_clip: float | None = None
    accumulate: int = 1
    ema: bool | float | None = False
    precise_bn: bool | int | str = "auto"
    augment: str | list[str] | tuple[str, ...] | None = "auto"
    transform: Any = _HiddenUnlessSet()
    predict_transform: Callable[..., Any] | str | None = "same"
    tta: bool = False
    on_error: str = "raise"
    memory_limit: float = 2048
    workers: int | str = "auto"
    validation_fraction: float | None = None
    early_stopping: bool = False
    patience: int = 5
    callbacks: Any = None
    checkpoint_dir: PathLike | None = None
    checkpoint_every: float | None = 300
    resume: bool = False
    warm_start: bool = False
    verbose: int = 1

    _augments_unasked: ClassVar[bool] = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__doc__:
            filled = cls.__doc__.replace("{parameters}", PARAMETERS)
            cls.__doc__ = filled.replace("{attributes}", ATTRIBUTES)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Give the parameters by name, as scikit-learn's ``BaseEstimator.get_params`` does."""
        visible = object.__new__(type(self))
        visible.__dict__.update(vars(self), transform=False)
        return {**Estimator.get_params(visible, deep), "transform": vars(self)["transform"]}

    def _forget(self) -> None:
        super()._forget()
        self.history_: list[dict[str, Any]]
        self.n_iter_: int
        self.best_epoch_: int | None
        self.best_score_: float | None
        self.seed_: int
        self.epochs_: int
        self.batch_size_: int
        self.lr_: float | None
        self.weight_decay_: float | None
        self.optimizer_: str
        self.schedule_: str
        self.augment_: tuple[str, ...]
        self.freeze_: int
        self.pretrained_: bool
        self.device_: str
        self.precision_: str

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
    ) -> Self:
        """Train a network. If that fails or is interrupted, the estimator stays as it was.

        Parameters
        ----------
        X : array-like
            Feature rows; images as an NHW, NHWC or NCHW array or tensor; a sequence of paths,
            PIL images or arrays of any sizes; or a torch Dataset.
        y : array-like, optional
            One target a sample. A Dataset brings its own.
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
        return self._fit(X, y, sample_weight, X_val, y_val)

    def _fit(
        self,
        X: Any,
        y: Any,
        weights: Any,
        X_val: Any = None,
        y_val: Any = None,
        *,
        partial: bool = False,
        classes: Any = None,
    ) -> Self:
        self._check_parameters()
        with self._all_or_nothing():
            Fit(self, partial=partial).run(X, y, weights, X_val, y_val, classes)
        return self

    def embed(self, X: Any) -> np.ndarray:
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

        def step(model: nn.Module, runtime: Runtime, x: Tensor) -> Tensor:
            found = runtime.forward(functools.partial(input_of, model, head_of(model)), x)
            return found.mean((2, 3)) if found.ndim == 4 else found.flatten(1)

        return self._run(X, step).numpy()

    def _transform_to_predict(self) -> Any:
        if isinstance(self.predict_transform, str):
            return require("transform", vars(self)["transform"])
        return require("predict_transform", self.predict_transform)

    def _samples_to_predict(self, X: Any) -> Samples:
        self._check_parameters("predict_transform", "tta")
        return with_transform(self._samples(X), self._transform_to_predict())

    def _averaged(self, forward: Callable[[Tensor], Any], x: Tensor) -> Tensor:
        def outputs(inputs: Tensor) -> Tensor:
            return as_matrix(forward(inputs)).reshape(x.shape[0], -1)

        if not self.tta:
            return outputs(x)
        if x.ndim != 4:
            raise ValueError("tta=True mirrors images, and X has feature rows. Set tta=False.")
        return (outputs(x) + outputs(x.flip(3))) / 2

    def _outputs(self, X: Any) -> Tensor:
        """Give the network's raw outputs, in float64."""

        def step(model: nn.Module, runtime: Runtime, x: Tensor) -> Tensor:
            return self._averaged(functools.partial(runtime.forward, model), x)

        return self._run(X, step).double()

    def _decoder(self) -> Callable[[nn.Module, Tensor], Tensor]:
        task = self._task()
        return lambda model, x: task.decode(self._averaged(model, x))

    def _truth(self, X: Any, y: Any) -> Any:
        """Give y, or else the labels of a Dataset."""
        check_is_fitted(self)
        y = labels_within(X) if y is None else y
        if y is None:
            raise ValueError("score needs y, unless X is a Dataset with labels.")
        return y

    # What a subclass says about its targets. `y` is as `_check_targets` gave it.

    def _check_targets(self, y: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _learn_targets(self, y: np.ndarray, rows: np.ndarray, weights: np.ndarray | None) -> None:
        """Set the fitted attributes of the encoding. Only ``rows`` will be trained on."""
        raise NotImplementedError

    def _encode(self, y: np.ndarray, name: str = "y") -> np.ndarray:
        raise NotImplementedError

    def _n_outputs(self) -> int:
        raise NotImplementedError

    def _task(self, criterion: Any = None) -> Classification | Regression:
        raise NotImplementedError

    def _declare_classes(self, classes: Any) -> None:
        raise NotImplementedError

    def _weigh(self, y: np.ndarray, weights: np.ndarray | None) -> np.ndarray | None:
        return weights

    def _strata(self, y: np.ndarray) -> np.ndarray | None:
        return None

    def _describe_targets(self, y: np.ndarray) -> dict[str, Any]:
        """Give facts by which a checkpoint from other targets is refused in plain words."""
        return {}
