"""The ``YOLO`` class."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from fitvision._data.images import streams
from fitvision._data.images.kinds import is_path
from fitvision._engine.runtime import Runtime
from fitvision._estimators.base import parts_of
from fitvision._estimators.trainable import Trainable
from fitvision._inference.runner import Traced
from fitvision._parameters import PathLike
from fitvision._parameters.settings import DETACHED
from fitvision._registry import TASKS, YOLO_TASKS
from fitvision._runs.hold_out import BY_CLASS
from fitvision._tasks.objects.scoring import SCORING_CONF
from fitvision._utils.files import expanded
from fitvision._utils.messages import unknown, warn
from fitvision.checkpoint import digests
from fitvision.nets import descriptions
from fitvision.nets.weight_files import WeightFile
from fitvision.tracking.frames import in_order
from fitvision.tracking.tracker import Tracker
from fitvision.yolo import arguments, runs, splits, training, validation
from fitvision.yolo.arguments import Arguments
from fitvision.yolo.holder import Holder, layers_of, read_weights
from fitvision.yolo.prediction import Prediction
from fitvision.yolo.validation import Scores

_FORMATS = {"onnx": ".onnx", "pt2": ".pt2"}


class YOLO(Holder):
    """Build, load, train and run YOLOv8 and YOLO11 networks, as Ultralytics' scripts do.

    An argument that is not supported is accepted at its default, and refused at any other value.

    Parameters
    ----------
    model : path, optional
        A YAML file or built-in name, for :meth:`new`; or a ``.pt`` file, for :meth:`load`.
    type : {"v8"}, default="v8"
        The family of networks, which includes YOLO11. A task's name here is taken for ``task``.
    task : str, optional
        If given, it must be the task of the model's head.
    bgr : bool, default=True
        Whether arrays are in OpenCV's BGR order, or else RGB: those given to :meth:`predict`, and
        a result's ``orig_img`` and ``plot()``.
    verbose : bool, default=False
        Whether to print the line of :meth:`info`.

    Attributes
    ----------
    model : torch.nn.Module or None
        The network.
    task : {"classify", "detect", "segment", "pose", "obb"} or None
        What its head is for.
    trainer : estimator or None
        The scikit-learn estimator that :meth:`train` fitted.
    ckpt : dict or None
        What the loaded file holds, with ``model`` as a state dict.
    ModelClass, TrainerClass : type or None
        The classes of the network and of the estimator.
    names : dict
        The classes, by index.
    save_dir : pathlib.Path or None
        The folder that was written to last.
    files : list
        The inputs of the last :meth:`predict` without ``stream``, one for each result.
    metrics : Scores or None
        What the last :meth:`val` gave, or the same for the last :meth:`train`.

    Examples
    --------
    >>> import torch
    >>> from fitvision import YOLO
    >>> yolo = YOLO("yolov8n.yaml")
    >>> yolo.model.eval() and yolo(torch.zeros(1, 3, 64, 64)).shape
    torch.Size([1, 84, 84])
    """

    _called = "YOLO"
    _instead: ClassVar[Mapping[str, str]] = {
        "tune": "Give a Detector to a scikit-learn search, or to fitvision.model_selection's.",
        "embed": "Use fitvision.Embedder.",
        "benchmark": "Time predict, or the file that export writes.",
        "save": "train writes weights/best.pt in its save_dir, and export writes ONNX.",
        "overrides": "Give arguments to each call. Those of training are in ckpt['train_args'].",
        "predictor": "Call predict. The folder that it wrote to is save_dir.",
        "reset_weights": "Use reset.",
        **dict.fromkeys(("half", "float"), "An estimator's precision sets the number format."),
        **dict.fromkeys(("parameters", "state_dict", "modules"), "Ask the network, model.model."),
        **dict.fromkeys(
            ("add_callback", "clear_callback", "reset_callbacks", "callbacks"),
            "The estimators, such as Detector, take callbacks.",
        ),
    }
    bgr = False  # as a pickle from before the attribute has it
    metrics: Scores | None = None
    _tracker: Tracker | None = None  # of the last call of track

    def __init__(
        self,
        model: PathLike | None = None,
        type: str = "v8",
        *,
        task: str | None = None,
        bgr: bool = True,
        verbose: bool = False,
    ) -> None:
        if type in YOLO_TASKS and task is None:
            type, task = "v8", type
        if type != "v8":
            raise ValueError(unknown("type", type, ["v8"]))
        self.type = type
        self.bgr = arguments.resolve({"bgr": bgr}, ["bgr"], "YOLO")["bgr"] is not False
        self.save_dir: Path | None = None
        self.files: list[object] = []
        super().__init__(None if model == "v8" else model)
        if task not in (None, self.task):
            raise ValueError(
                f"task={task!r}, but the model's head is for {self.task}. Leave it out."
            )
        if verbose and self.task:
            self.info()

    def __call__(self, imgs: object = None, **kwargs: Any) -> Any:
        """Run the network on an (N, 3, H, W) tensor. Anything else goes to :meth:`predict`.

        In evaluation mode a classifier gives probabilities. The others give (N, 4 + classes +
        extras, cells), and a segmenter its prototypes as well.
        """
        if not isinstance(imgs, Tensor):
            return self.predict(**kwargs) if imgs is None else self.predict(imgs, **kwargs)
        self._task("Calling")
        remedy = "It gives the network's output. For results, use predict(tensor)."
        arguments.resolve(kwargs, (), "The raw call", remedy)
        if self.model.training:
            return self.model(imgs)
        task, predictor = parts_of(self._estimator({}))
        return task.predict(Traced(predictor.model, Runtime(imgs.device, "float32")), imgs)

    def train(self, **kwargs: object) -> Scores:
        """Train the current network, and then hold the best epoch's.

        Parameters
        ----------
        **kwargs
            ``data``, ``epochs``, ``time``, ``imgsz``, ``batch``, ``nbs``, ``device``, ``workers``,
            ``amp``, ``cache``, ``seed``, ``optimizer``, ``lr0``, ``lrf``, ``momentum``,
            ``weight_decay``, ``warmup_epochs``, ``cos_lr``, ``patience``, ``freeze``,
            ``pretrained``, ``single_cls``, ``classes``, ``fraction``, ``rect``, ``project``,
            ``name``, ``exist_ok``, ``resume``, ``save_period``, ``val``, ``iou``, ``max_det``,
            ``plots`` and ``verbose``.

            The augmentations ``hsv_h``, ``hsv_s``, ``hsv_v``, ``degrees``, ``translate``,
            ``scale``, ``shear``, ``fliplr``, ``flipud``, ``mosaic``, ``mixup``, ``close_mosaic``
            and ``erasing``; the gains ``box``, ``cls``, ``dfl``, ``pose`` and ``kobj``; and the
            options of ``load_dataset``. ``cfg``, a YAML of any of these, replaces all the others.

        Returns
        -------
        Scores
            The best epoch's, as :meth:`val` gives them, with the run's ``save_dir``, ``best`` and
            ``last``. The fitted estimator is ``trainer``.

        Examples
        --------
        >>> from fitvision import YOLO
        >>> YOLO("yolov8n.yaml").train(data="cones/data.yaml", epochs=10)  # doctest: +SKIP
        """
        task = self._task("train")
        if cfg := kwargs.get("cfg"):
            if others := sorted(kwargs.keys() - {"cfg"}):
                warn(f"cfg replaces all other arguments, so {', '.join(others)} have no effect.")
            kwargs = arguments.read_arguments(expanded(str(cfg)))
        self._unfuse()
        usual = {"imgsz": self._imgsz(), "device": self._device}
        args = arguments.resolve({**usual, **kwargs}, arguments.TRAINING, "train")
        if resume := args["resume"]:
            loaded = self._source if self.ckpt else None
            return self._resume(task, loaded if resume is True else resume, kwargs)
        job, start, weights = training.Job(task, args), None, self.model.state_dict()
        if isinstance(args["pretrained"], str):
            start = read_weights(job.args["pretrained"])
        elif args["pretrained"] and self._untrained != digests.of_weights(weights):
            start = WeightFile(weights, self.model.architecture, list(self.names.values()))
        run = job.start(self.model.architecture.options["description"], start)
        return self._finish(run, job.estimator, job)

    def _finish(self, run: Path, trainer: Trainable, job: training.Job | None = None) -> Scores:
        self._untrained = None
        self.load(run / runs.BEST)
        self.trainer, self.save_dir, self.metrics = trainer, run, None
        if job is not None and job.held is not None:
            used = ("data", "device", "single_cls", "classes", "iou", "max_det")
            held = replace(job.held, names=job.train.names)
            self._score({name: job.args[name] for name in used}, held)
        scores = self.metrics or Scores(task=self.task)
        vars(scores).update(save_dir=run, best=run / runs.BEST, last=run / runs.LAST)
        return scores

    def resume(self, task: str, model: PathLike | None = None) -> Scores:
        """Go on with an interrupted run, exactly. A finished one is loaded, with a warning.

        Parameters
        ----------
        task : {"classify", "detect", "segment", "pose", "obb"}
            The run's task.
        model : path, optional
            The run's ``weights/last.pt``, or its folder. By default the task's latest run.

        Returns
        -------
        Scores
            As :meth:`train` gives them.

        Examples
        --------
        >>> from fitvision import YOLO
        >>> YOLO().resume("detect")  # doctest: +SKIP
        """
        return self._resume(task, model, {})

    def _resume(self, task: str, model: PathLike | None, given: Arguments) -> Scores:
        if task not in YOLO_TASKS:
            raise ValueError(unknown("task", task, YOLO_TASKS))
        named = model or runs.latest(task, given.get("project"), given.get("name"))
        path = expanded(named).absolute()
        root = path if path.is_dir() else path.parent.parent
        record = (run := runs.Folder(root)).settings()
        args = arguments.resolve(record, arguments.TRAINING, "resume")
        if record.get("task") != task:
            raise ValueError(f"{root} is a {record.get('task')} run, not a {task} run.")
        layers = descriptions.plan(descriptions.resolve(root / runs.DESCRIPTION))
        if given and layers != layers_of(self.model.architecture):
            raise ValueError(f"{root} trains another network. Resume it with resume({task!r}).")
        changed = arguments.with_changes(args, given)
        if run.is_finished():
            warn(f"The run in {root} has finished, so nothing was trained. Its best is loaded.")
            kind = TASKS[task].estimator_class()
            return self._finish(root, kind().load(run.checkpoints.root, **DETACHED))
        job = training.Job(task, changed, record.get("hold_out", BY_CLASS))
        job.resume(run, record["model"])
        return self._finish(root, job.estimator, job)

    def _resolved(self, given: Arguments, method: str, *used: str) -> Arguments:
        """Resolve a method's own arguments, and those that running the network takes."""
        used += (
            ("imgsz", "verbose") if method == "export" else ("imgsz", "verbose", "batch", "device")
        )
        if self._task(method) != "classify":
            used += ("iou", "max_det", "conf", *(() if method == "export" else ["agnostic_nms"]))
        return arguments.resolve({"imgsz": self._imgsz(), **given}, used, method)

    def val(self, data: PathLike | None = None, **kwargs: object) -> Scores:
        """Score the network on a split.

        Parameters
        ----------
        data : path, optional
            By default, what it was trained on.
        **kwargs
            ``split``, ``imgsz``, ``batch``, ``device``, ``conf``, ``iou``, ``max_det``,
            ``agnostic_nms``, ``classes``, ``single_cls``, and the options of ``load_dataset``.

        Returns
        -------
        Scores
            ``box``, ``seg`` and ``pose``, each with ``map``, ``map50``, ``map75``, ``maps``,
            ``mp``, ``mr``, ``p``, ``r``, ``f1``, ``ap`` and ``ap50``; or ``top1`` and ``top5``.
            Precision and recall are at an IoU of 0.5, and the confidence with the best mean F1.
            There are also ``results_dict``, ``fitness``, ``summary()`` and ``evaluation``.

        Examples
        --------
        >>> from fitvision import YOLO
        >>> YOLO("best.pt").val("cones/data.yaml").box.map50  # doctest: +SKIP
        """
        if kwargs.get("conf") == SCORING_CONF:  # which a classifier's saved arguments may hold
            del kwargs["conf"]
        run, of_data = self._run_arguments(), ("classes", "single_cls", *arguments.READING)
        recorded = self.ckpt["train_args"] if self.ckpt else {}
        kept = recorded.keys() & (of_data if run and not data else ["single_cls"])
        given = {**{name: recorded[name] for name in kept}, **kwargs}
        args = self._resolved(given, "val", "split", *of_data)
        if not is_path(data := data or recorded.get("data")):
            raise ValueError("val needs data: a data YAML, or for a classifier a folder.")
        args = arguments.revealed({**args, "data": str(data)})
        keys = self.ckpt.get("held_out", []) if self.ckpt and run else []
        split = splits.Data(args, self._task("val")).for_scoring(args["split"], run, keys)
        return self._score(args, split)

    def _score(self, args: Arguments, split: splits.Split) -> Scores:
        names, listed, single = [*self.names.values()], split.names.tolist(), args["single_cls"]
        names = listed * len(names) if single else splits.as_listed(names, listed, args["data"])
        estimator, only = self._estimator(args, names), None
        if args["classes"] is not None and not single:  # which are indices of the data's classes
            wanted = {listed[index] for index in args["classes"]}
            only = [index for index, name in enumerate(names) if name in wanted]
        if self.task == "classify":
            scores = validation.of_classes(estimator, split.X, split.y)
        else:
            scores = validation.of_objects(estimator, split.X, split.y, {**args, "classes": only})
        scores.task, self.metrics = self.task, scores
        return scores

    def predict(self, source: object, stream: bool = False, **kwargs: object) -> Any:
        """Find the objects, or the class, of each image and each frame of a video.

        Parameters
        ----------
        source : path, array or iterable
            An image file, a folder, a glob, a video, a PIL image, an array, or several of those.
            With ``stream``, also a camera's number or a stream's address.
        stream : bool, default=False
            Give a generator, which needs constant memory.
        **kwargs
            ``conf``, ``iou``, ``max_det``, ``classes``, ``agnostic_nms``, ``imgsz``, ``batch``,
            ``device``, ``vid_stride`` and ``bgr``. ``save``, ``save_txt``, ``save_conf`` and
            ``save_crop`` write to a new folder, which ``project``, ``name`` and ``exist_ok``
            choose. There, only ``overwrite=True`` replaces a file that is not an earlier output.
            ``show_labels``, ``show_conf``, ``show_boxes`` and ``line_width`` change the drawings,
            and ``show`` opens those of still images.

        Returns
        -------
        list or generator
            The ``Results`` of each image. Each has ``names``, ``path``, ``orig_img``,
            ``orig_shape``, ``save_dir``, ``speed`` and ``instances``; for a frame, ``frame`` and
            ``time``; and the methods ``plot``, ``show``, ``save``, ``save_txt``, ``save_crop``,
            ``summary``, ``to_json``, ``to_df``, ``verbose`` and ``update``. By task, it has:

            - ``boxes``, with ``xyxy``, ``xywh``, ``xyxyn``, ``xywhn``, ``conf`` and ``cls``;
            - ``masks``, with ``xy`` and ``xyn``; or ``keypoints``, which also have ``conf``;
            - ``obb``, with ``xywhr``, ``xyxyxyxy``, ``xyxyxyxyn``, ``xyxy``, ``conf`` and ``cls``;
            - ``probs``, with ``top1``, ``top5``, ``top1conf`` and ``top5conf``.

            All of those have ``data``, ``cpu()`` and ``numpy()``.

        Examples
        --------
        >>> import numpy as np
        >>> from fitvision import YOLO
        >>> frame = np.zeros((48, 64, 3), np.uint8)
        >>> (result,) = YOLO("yolo11n.yaml").predict(frame, imgsz=64, conf=0, max_det=2)
        >>> result.boxes.xywh.shape, result.plot().shape
        (torch.Size([2, 4]), (48, 64, 3))
        """
        return self._predict(source, {"stream": stream, **kwargs})

    def track(
        self,
        source: object,
        stream: bool = False,
        persist: bool = False,
        *,
        tracker: Tracker | str | None = None,
        **kwargs: object,
    ) -> Any:
        """Do as :meth:`predict` does, and give each object an id that lasts from frame to frame.

        Parameters
        ----------
        source, stream, **kwargs
            As for :meth:`predict`. A ``conf`` is also the lowest score that continues a track.
        persist : bool, default=False
            Go on with the tracks of the last call, as a loop over single frames needs.
        tracker : fitvision.tracking.Tracker, optional
            "botsort.yaml" and "bytetrack.yaml" both stand for the default one.

        Returns
        -------
        list or generator
            Each frame's ``Results``. ``boxes.id`` has the ids, or is None if nothing is tracked.

        Examples
        --------
        >>> import numpy as np
        >>> from fitvision import YOLO
        >>> yolo, frame = YOLO("yolo11n.yaml"), np.zeros((48, 64, 3), np.uint8)
        >>> yolo.track(frame, persist=True, imgsz=64, conf=0, max_det=1)[0].boxes.id
        tensor([1.])
        """
        if self._task("track") == "classify":
            raise ValueError("A classifier finds no objects to track. Use predict.")
        if isinstance(tracker, Tracker):
            self._tracker = tracker
        elif tracker not in (None, *arguments.TRACKERS):
            raise ValueError(
                f"track does not support tracker={tracker!r}. For other settings, give a "
                "fitvision.tracking.Tracker."
            )
        elif not (persist and self._tracker):
            self._tracker = Tracker()
        return self._predict(in_order(source), {"stream": stream, **kwargs}, self._tracker)

    def _predict(self, source: object, given: Arguments, tracker: Tracker | None = None) -> Any:
        task = self._task(method := "track" if tracker else "predict")
        used = {
            *arguments.OF_PREDICT,
            "classes",
            "save",
            "project",
            "name",
            "exist_ok",
            "overwrite",
        }
        if task == "classify":
            used -= {"agnostic_nms", "save_crop", "classes"}
        args = self._resolved({"save": False, **given}, method, *used)
        args["bgr"] = self.bgr if args["bgr"] is None else args["bgr"]
        inputs = streams.inputs_in(source, videos_among_images=args["stream"])
        if streams.is_live(inputs) and not args["stream"]:
            raise ValueError("A camera or an address may never end. Pass stream=True, and loop.")
        estimator = self._estimator(args, list(range(len(self.names))))
        prediction = Prediction(task, self.names, args, inputs)
        self.save_dir = prediction.folder or self.save_dir
        pairs = prediction.run(estimator, tracker)
        if args["stream"]:
            return (result for _, result in pairs)
        if not (finished := list(pairs)):
            raise ValueError("source holds no images, or vid_stride skips all of its frames.")
        self.files = [entry.path or entry.image for entry, _ in finished]
        return [result for _, result in finished]

    def export(self, path: PathLike | None = None, **kwargs: object) -> Path:
        """Write the network for another runtime, as the estimators' ``export`` does.

        Parameters
        ----------
        path : path, optional
            By default beside the loaded file and under its name, with "_int8" added for 8 bits.
        **kwargs
            ``format`` ("onnx" or "pt2") and ``imgsz``. ``nms=True`` is the estimators'
            ``end_to_end=True``, and fixes ``conf``, ``iou`` and ``max_det`` in the file.
            ``int8=True`` or ``quantize=8`` is their ``precision="int8"``. That needs no
            calibration, so ``data`` and ``fraction`` are accepted and not used. Only
            ``overwrite=True`` replaces a file that is not an earlier export.

        Returns
        -------
        pathlib.Path

        Examples
        --------
        >>> from fitvision import YOLO
        >>> YOLO("best.pt").export(format="onnx")  # doctest: +SKIP
        """
        used = ("format", "nms", "int8", "quantize", "data", "fraction", "overwrite")
        args = self._resolved(kwargs, "export", *used)
        if args["format"] not in _FORMATS:
            raise ValueError(unknown("format", args["format"], _FORMATS))
        if path and "format" in kwargs and Path(path).suffix != _FORMATS[args["format"]]:
            raise ValueError(f"{path} does not end in .{args['format']}. Leave format out.")
        in_int8 = args["int8"] or args["quantize"]
        name = self._source.stem + ("_int8" if in_int8 else "") + _FORMATS[args["format"]]
        return self._estimator(args).export(
            path or self._source.with_name(name),
            end_to_end=bool(args["nms"]),
            precision="int8" if in_int8 else "float32",
            overwrite=args["overwrite"],
        )
