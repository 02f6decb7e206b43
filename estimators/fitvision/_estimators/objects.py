"""What Detector, Segmenter and PoseEstimator share."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from sklearn.utils import Tags

from fitvision._data.images import streams
from fitvision._data.images.geotiff import located
from fitvision._data.images.names import Name
from fitvision._estimators.base import parts_of, stream
from fitvision._estimators.pretrained import opened
from fitvision._estimators.streaming import checked_source
from fitvision._estimators.student import Student
from fitvision._fitting.records import FitData
from fitvision._parameters import PathLike
from fitvision._tasks.objects.evaluation import ObjectEvaluator
from fitvision._tasks.objects.finding import ObjectParameters
from fitvision._tasks.objects.task import Detection
from fitvision.metrics.pairs import Metrics
from fitvision.structures import Instances
from fitvision.structures.arguments import Inputs, Targets
from fitvision.tracking.frames import Pairs, tracked
from fitvision.tracking.tracker import Tracker

_PARAMETERS = """model : str, path, dict, torch.nn.Module or callable, default="auto"
        "auto" is "dinov2": a light head on a frozen DINOv2 and the first stages of ResNet-18.
        "fast" is a small pretrained network for real-time use, which is fine-tuned. A timm name
        gives the v8 head on that backbone. "yolov8n" to "yolo11x" (with "-seg" or "-pose" for those
        tasks), a model YAML, "yunet-n" and "yunet-s" train from scratch. Your own module, or a
        function that builds it, is used as the backbone, and must return feature maps. A
        ``Detector`` also fine-tunes a published DETR, D-FINE, RT-DETR or RF-DETR, such as
        "facebook/detr-resnet-50" or a folder.
    pretrained : bool, path or "auto", default="auto"
        "auto" uses published weights where there are any, and ``True`` demands them. Both raise if
        the download fails. A path is a saved model, a YOLO ``.pt`` file, or a backbone's
        weights. Classes of the same name keep what was learnt about them.
    freeze : bool, int or "auto", default="auto"
        ``True`` trains the head alone; a number freezes that many stages, or rows of a YAML. "auto"
        freezes a pretrained backbone. From 1,000 images, a timm backbone has only its first two
        fifths frozen. "fast" has its first three stages frozen. With time to spare or a GPU, the
        default's last blocks are fine-tuned after its head.
    image_size : int, (height, width), "auto" or None, default="auto"
        Each image is letterboxed: scaled to fit this size, rounded up to a multiple of 32, and
        padded. "auto" depends on how small the objects are. ``None`` is the images' median size.
    tile_size : int, (height, width), "auto" or None, default="auto"
        Train on crops of this many original pixels, and predict on overlapping tiles. Unless
        ``image_size`` is given, they keep their full resolution. "auto" tiles if shrinking would
        make the objects too small, and ``None`` never does. ``tile_size_`` is what fit used.
    tile_overlap : int, "auto" or None, default="auto"
        The least overlap of tiles, in original pixels. "auto" holds most objects whole, within an
        eighth to a quarter of a tile. ``tile_overlap_`` is what fit used.
    conf : float or "auto", default="auto"
        The confidence threshold of ``predict``, and of ``evaluate``'s precision, F1 and counts. AP
        uses 0.001. "auto" is chosen in ``fit``, so that as many objects are found as there are: in
        the validation data, or else in the training data. ``conf_`` is the number in use.
    iou : float, default=0.7
        The IoU threshold of non-maximum suppression: if two boxes of one class overlap by more,
        the one with the lower score is dropped.
    max_detections : int or "auto", default="auto"
        The most objects in an image, or in each of its tiles. "auto" cuts off none above the
        threshold that ``fit`` chose. At a lower ``conf`` it allows 300, or three times the most in
        a training image. A warning says when it cuts some off.
    augment : "auto", None, list of str or dict, default="auto"
        Any of "mosaic", "affine", "colour" and "flip", or strengths such as ``{"flip": 0.5,
        "degrees": 10}``. "auto" uses all four if the backbone trains for 30 epochs, and else less;
        "fast" gets no mosaics. It flips only if the data show that the classes survive mirroring,
        and keypoints only if their flip list gives layouts that occur; see ``augment_``.
        "dinov2" trains several times faster with only "scale", "translate" and "flip".
    loss_gains : dict, optional
        Weights that replace the usual ones of the losses, which ``history_`` records: "box" (7.5),
        "cls" (0.5), "dfl" (1.5), "mask" (7.5), "keypoint" (12), "visibility" (1) and "distance"
        (6). "dinov2" and "fast" add "edge" (1) and "heatmap" (1). Oriented boxes have "box" (5)
        and add "angle" (1.5). YuNet has "cls" (1), "box" (5), "objectness" (1), "keypoint" (10),
        "visibility" (1) and "distance" (5).
    class_weight : dict or "balanced", optional
        Weights by label, on the classification loss of each object. A heavier class gets higher
        scores, and so more recall. "balanced" gives all classes the same total weight.
    ema : bool or float, default=True
        Predict with an exponential moving average of the weights. A float is its decay, and
        ``True`` means 0.9999.
    precise_bn : bool, int or "auto", default="auto"
        Recompute BatchNorm's statistics after training, over this many batches; ``True`` is 300.
        "auto" does not.
    {teacher}
    {training}"""


@dataclass(eq=False, repr=False, kw_only=True)
class ObjectEstimator(ObjectParameters, Student[Detection]):
    """An estimator that finds the objects in images."""

    ema: bool | float | None = True

    _parameter_docs, _evaluator_class = _PARAMETERS, ObjectEvaluator

    @property
    def conf_(self) -> float:
        """The confidence threshold in use: ``conf``, or what "auto" chose."""
        try:
            return parts_of(self)[0].threshold
        except ValueError as error:  # which hasattr would not catch
            raise AttributeError(str(error)) from None

    @classmethod
    def from_pretrained(cls, name_or_path: PathLike, **params: object) -> Self:
        """Give a fitted estimator with a checkpoint's own classes. No code from it is run.

        Parameters
        ----------
        name_or_path : str or path
            A YOLOv8 or YOLO11 ``.pt`` file, or a folder that ``save`` wrote. A ``Detector`` also
            opens DETR, D-FINE, RT-DETR and RF-DETR, by their names on huggingface.co or from a
            folder; these need transformers.
        **params
            Other parameters, such as ``conf`` or ``image_size``.

        Returns
        -------
        estimator
            Ready to predict. Its ``fit`` fine-tunes the checkpoint on your own classes.

        Examples
        --------
        >>> from fitvision import Detector
        >>> detector = Detector.from_pretrained("facebook/detr-resnet-50")  # doctest: +SKIP
        >>> detector.classes_[1:4].tolist()  # doctest: +SKIP
        ['person', 'bicycle', 'car']
        """
        return opened(cls, name_or_path, params)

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
            Images of any sizes, as paths, PIL images or arrays; or a torch Dataset.
        y : sequence of Instances or dict, optional
            Each image's objects, in its own pixels: ``{}`` if it has none, and ``None`` if it is
            unlabelled. A Dataset brings its own.
        X_val, y_val : array-like, optional
            Data to score after each epoch, instead of a ``validation_fraction``.

        Returns
        -------
        self

        Examples
        --------
        >>> from fitvision import Detector
        >>> from fitvision.datasets import make_shapes
        >>> X, y = make_shapes(4, random_state=0)
        >>> Detector("yunet-s", epochs=1, verbose=0).fit(X, y).classes_.tolist()
        ['ring', 'square', 'triangle']
        """
        return self._fit(FitData(X, y, X_val=X_val, y_val=y_val))

    def predict(self, X: Inputs) -> np.ndarray:
        """Find the objects whose score is above ``conf``.

        Parameters
        ----------
        X : array-like
            Images, in any form that ``fit`` takes.

        Returns
        -------
        ndarray of Instances, of shape (n_samples,)
            In each image's own pixels, the highest score first.

        Examples
        --------
        >>> from fitvision import Detector
        >>> from fitvision.datasets import make_shapes
        >>> X, y = make_shapes(4, random_state=0)
        >>> Detector("yunet-s", epochs=1, verbose=0).fit(X, y).predict(X)[0].boxes.shape[1]
        4
        """
        task, predictor = parts_of(self)
        samples = predictor.samples(X)
        predicted = task.find(predictor, samples, task.selection(self.conf))
        return np.fromiter(located(predicted, samples), object)

    def track(
        self, source: object, *, tracker: Tracker | None = None, frame_stride: int = 1
    ) -> Iterator[tuple[Name, Instances]]:
        """Yield each frame's objects, with ids that they keep from frame to frame.

        Parameters
        ----------
        source : path, int or iterable
            As for ``predict_iter``: a video, a camera's number, a stream's address, or frames in a
            folder or an iterable. Tracking starts afresh with each video.
        tracker : fitvision.tracking.Tracker, optional
            For other settings than the defaults, or to go on from the frames of an earlier call.
        frame_stride : int, default=1
            Use every this many frames of each video or folder, from its first.

        Yields
        ------
        name : str or int
            As in ``predict_iter``, with the attributes ``frame``, ``time`` and ``image``.
        objects : Instances
            With ``track_ids``. A known object may have a score as low as 0.4 of ``conf_``.

        Examples
        --------
        >>> from fitvision import Detector
        >>> from fitvision.datasets import make_shapes
        >>> X, y = make_shapes(4, random_state=0)
        >>> detector = Detector("yunet-s", epochs=1, conf=0, max_detections=2, verbose=0).fit(X, y)
        >>> [objects.track_ids.tolist() for name, objects in detector.track([X[0], X[0]])]
        [[1, 2], [1, 2]]
        """

        def predict_iter(source: object, lowest: float) -> Pairs:
            def find(twin: Self, X: np.ndarray) -> list[Instances]:
                task, predictor = parts_of(twin)
                samples, selection = predictor.samples(X), task.selection(lowest)
                predicted = task.find(predictor, samples, selection, warn_above=task.threshold)
                return list(located(predicted, samples))

            source = checked_source(source, frame_stride, parts_of(self)[1])
            return streams.named(stream(self, find, streams.inputs_in(source), frame_stride))

        return tracked(predict_iter, source, tracker, parts_of(self)[0].threshold, frame_stride)

    def score(self, X: Inputs, y: Targets | None = None) -> float:
        """Give COCO's average precision (AP, or mAP50-95), over IoU thresholds from 0.5 to 0.95.

        Parameters
        ----------
        X, y : array-like
            As for ``fit``.

        Returns
        -------
        float
            NaN if there are no true objects.

        Examples
        --------
        >>> from fitvision import Detector
        >>> from fitvision.datasets import make_shapes
        >>> X, y = make_shapes(4, random_state=0)
        >>> 0 <= Detector("yunet-s", epochs=1, verbose=0).fit(X, y).score(X, y) <= 1
        True
        """
        return self.evaluate(X, y)["AP"]

    def evaluate(
        self,
        X: Inputs,
        y: Targets | None = None,
        *,
        kind: str | None = None,
        max_detections: int | None = None,
    ) -> Metrics:
        """Give COCO's metrics, and precision, recall, F1 and the count error at ``conf``.

        Parameters
        ----------
        X, y : array-like
            As for ``fit``.
        kind : {"boxes", "masks", "keypoints", "corners"}, optional
            What is scored; by default, what ``score`` does.
        max_detections : int, optional
            The most predictions of a class in an image that AP counts. By default COCO's 100, or 20
            for keypoints, and all in a dense image. It lifts a lower ``max_detections`` parameter.

        Returns
        -------
        dict
            As :func:`fitvision.metrics.evaluate_objects` lists.

        Examples
        --------
        >>> from fitvision import Detector
        >>> from fitvision.datasets import make_shapes
        >>> X, y = make_shapes(4, random_state=0)
        >>> list(Detector("yunet-s", epochs=1, verbose=0).fit(X, y).evaluate(X, y))[:4]
        ['AP', 'AP50', 'AP75', 'recall']
        """
        task, predictor = parts_of(self)
        return task.evaluate(predictor, X, y, kind, max_detections).summary(task.threshold)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.target_tags.required = False, True
        return tags
