"""``fitvision train``."""

from __future__ import annotations

import argparse
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.frozen import FrozenEstimator

from fitvision._cli import data, evaluation, runs, teacher
from fitvision._cli.config import ESTIMATORS, TO_PREDICT, Config
from fitvision._cli.outputs import HISTORY, SCORES, Outputs
from fitvision._data.images.samples import as_samples
from fitvision._engine.distributed import launching
from fitvision._engine.distributed.rendezvous import Machines
from fitvision._estimators.base import Estimator, new_task
from fitvision._estimators.trainable import Trainable
from fitvision._loading import load
from fitvision._models.resolver import is_file
from fitvision._parameters.settings import DETACHED
from fitvision._registry import IMAGE_LABELS, OBJECT_LABELS, TASKS, task_of
from fitvision._runs import trained_on
from fitvision._utils.csv_writing import write_history
from fitvision._utils.files import expanded
from fitvision._utils.messages import optional_import
from fitvision._utils.ownership import in_the_way
from fitvision._utils.seeds import draw_seed
from fitvision.callbacks.loggers import mlflow_library
from fitvision.checkpoint import folder, rotation
from fitvision.datasets.formats import tags
from fitvision.datasets.formats.parts import Part
from fitvision.nets import descriptions
from fitvision.plotting.contact_sheet import draw_samples


def _devices(args: argparse.Namespace, device: object) -> object:
    count = args.num_gpus
    if count <= 1:
        return device if count else "cpu"
    if isinstance(device, list):
        if len(device) != count:
            raise ValueError(f"--num-gpus is {count}, and device lists {len(device)}. Drop one.")
        return device
    if device == "cpu":
        return ["cpu"] * count
    if device not in ("auto", "cuda") or torch.cuda.device_count() < count:
        raise ValueError(
            f"--num-gpus is {count}, with device {device} and {torch.cuda.device_count()} GPUs "
            f"here. Lower it, or add `device cpu` for {count} processes on the CPU."
        )
    return list(range(count))


def _machines(args: argparse.Namespace) -> Machines:
    if not args.machine_rank < args.num_machines:
        raise ValueError(
            f"--machine-rank {args.machine_rank} must be below --num-machines {args.num_machines}."
        )
    machines = Machines(args.num_machines, args.machine_rank, args.dist_url)
    if machines.count > 1:
        machines.address  # noqa: B018 - checks it
    return machines


def _check_task(config: Config, task: str, part: Part) -> None:
    """Refuse a task whose labels the set does not have."""
    labels = TASKS[task].labels
    if labels in OBJECT_LABELS and not (part.holds_objects and any(labels in y for y in part.y)):
        needed = str(labels)
    elif labels in IMAGE_LABELS and part.holds_objects:
        needed = "labels of whole images"
    else:
        return
    raise config.problem(
        "task",
        f"The task {task} needs {needed}, and {config.get('data')} has none. Its labels are "
        f"for task={part.suggested_task()}.",
    )


def _model_to_score(args: argparse.Namespace, config: Config, outputs: Outputs) -> Path:
    """Find the model's folder, and refuse to put its scores over other files."""
    source = runs.model_folder(next(iter(config.paths("weights")), outputs.root))
    if source.is_file():
        raise config.problem("weights", f"--eval-only needs a saved model's folder, not {source}.")
    foreign = runs.run_folder(source).resolve() != runs.run_folder(outputs.root).resolve()
    if foreign and outputs.has_model() and not args.overwrite:
        raise FileExistsError(
            f"The scores of {source} would replace those of the model in {outputs.root}. Give "
            "another output_dir, or to score that model, `weights=` with no value."
        )
    if not args.overwrite and (in_danger := outputs.foreign(SCORES)):
        raise in_the_way(in_danger)
    return source


def _evaluate(args: argparse.Namespace, config: Config, outputs: Outputs) -> None:
    source = _model_to_score(args, config, outputs)
    estimator = load(source, device="cpu")
    task = task_of(type(estimator).__name__)
    if task not in ESTIMATORS or config.get("task", task) != task:
        raise config.problem(
            "task", f"{source} holds a {type(estimator).__name__}, which is not for this task."
        )
    config.values["task"] = task
    parameters = {**config.parameters(task), "device": _devices(args, config.get("device", "auto"))}
    estimator.set_params(**{k: v for k, v in parameters.items() if k in (*TO_PREDICT, "on_error")})
    named = evaluation.named_sets(config, outputs.say)
    sets = data.to_evaluate(config, source, estimator, named, outputs.say)
    if not sets:
        raise ValueError("There is nothing to evaluate on. Set data, val_data or test_data.")
    sets = evaluation.with_tags_of(estimator, sets)
    evaluation.check(type(estimator)(), sets)
    outputs.open()
    outputs.say(f"Scoring {source}")
    evaluation.report(estimator, sets, config, outputs)


def _sets(
    config: Config, estimator: Estimator, read: tuple[data.DataSet, Part] | None, say: data.Say
) -> tuple[Part | None, Part | None, dict[str, Part]]:
    """Give the labelled samples to train on, any to validate on, and the sets to score."""
    if read is None:
        named = [data.named_validation(config, path, say) for path in config.paths("val_data")]
        held = next(iter(named), None)
        return None, held, data.with_validation(evaluation.named_sets(config, say), held)
    dataset, whole = read
    train, held = data.split(config, estimator, dataset, whole)
    assert train is not None
    sets = dataset.lone_test(config) | evaluation.named_sets(config, dataset.say)
    if TASKS[config.get("task")].labels == "classes" and train.y.ndim == 2 and train.classes:
        names = list(map(str, train.classes))
        held = held and tags.aligned(held, names, "validation")
        sets = {name: tags.aligned(part, names, name) for name, part in sets.items()}
    return (
        train,
        held,
        data.unseen(data.with_validation(sets, held), data.copies_of(train), dataset.say),
    )


def _check_model(config: Config, model: object) -> None:
    if missing := runs.missing_folder(model):
        raise config.problem("model", missing)
    if descriptions.is_description(model):
        try:
            descriptions.resolve(model)
        except (ValueError, OSError) as error:
            raise config.problem("model", str(error)) from None


def _prepare(config: Config, estimator: Estimator, train: Part | None, *, resumes: bool) -> None:
    """Refuse what would fail later, and set the parameters that depend on files or labels."""
    config.paths("test_precise_bn_data")
    if config.get("tensorboard"):
        optional_import("tensorboard", "tensorboard")
    if config.get("mlflow"):
        mlflow_library()
    if not resumes:
        _check_model(config, estimator.model)
    for key in ("pretrained", "weights"):
        if is_file(config.get(key)):  # which a resumed run no longer needs
            start = Path(config.get(key)) if resumes else config.paths(key)[0]
            estimator.set_params(pretrained=str(runs.model_folder(start)))
    if train and isinstance(weights := config.get("class_weight"), dict):  # its keys are text
        labels = {str(label): label for label in np.unique(train.labels()).tolist()}
        estimator.set_params(class_weight={labels.get(k, k): v for k, v in weights.items()})


def _to_show(train: Part | None, sets: dict[str, Part]) -> dict[str, Part]:
    galleries = {f"{name} gallery": part.gallery for name, part in sets.items() if part.gallery}
    return {**({"training": train} if train else {}), **sets, **galleries}


def _announcement(estimator: Estimator, count: int, config: Config, *, resumes: bool) -> str:
    name = type(estimator).__name__
    verb, article = "Resuming" if resumes else "Training", "an" if name[0] in "AEIOU" else "a"
    source = config.get("data", "unlabelled_data")
    return f"{verb} {article} {name} on {count} samples of {source}"


def _usual_task(config: Config, part: Part) -> str:
    """Give what the labels suggest. Among the tasks of objects, a model's own head goes first."""
    model = config.get("model")
    if part.holds_objects and descriptions.is_description(model):
        _check_model(config, model)
        head = descriptions.task_of(descriptions.resolve(model))
        if TASKS[head].labels in part.y[0]:
            return head
    return part.suggested_task()


def _read(config: Config, say: data.Say) -> tuple[data.DataSet, Part] | None:
    """Read any training split, and settle the task and the seed."""
    config.values["random_state"] = draw_seed(config.values.get("random_state", 0))
    if config.get("data") is None:
        return None
    (path,) = config.paths("data")
    dataset = data.recognise(path, config, say)
    if (whole := dataset.train()) is None:
        splits = " and ".join(dataset.layout.splits)
        raise config.problem("data", f"{path} has only {splits} images. Give it as test_data.")
    config.values["task"] = config.get("task") or _usual_task(config, whole)
    _check_task(config, config.get("task"), whole)
    return dataset, whole


def _estimator(config: Config, saved_teacher: Estimator | None) -> Estimator:
    parameters = config.parameters(task := config.get("task"))
    if saved_teacher is not None:
        parameters["teacher"] = FrozenEstimator(saved_teacher)
    return ESTIMATORS[task](**parameters)


def _train(args: argparse.Namespace, config: Config, outputs: Outputs, leads: bool) -> None:
    saved_teacher, say = teacher.saved_teacher(config), outputs.say if leads else str
    if config.get("data") is None and not (saved_teacher and config.get("unlabelled_data")):
        raise ValueError("train needs data. Add data=PATH, or --config-file FILE.")
    if leads and config.get("output_dir"):
        runs.refuse_to_overwrite(args, outputs)
    read, task = _read(config, say), config.get("task")
    outputs.root = runs.output_dir(config, f"{task}/train")
    estimator = _estimator(config, saved_teacher)
    train, held, sets = _sets(config, estimator, read, say)
    X, y = teacher.with_unlabelled(config, train, sets, say)
    evaluation.check(estimator, sets)
    resumes = args.resume and rotation.Checkpoints(outputs.root).exist()
    _prepare(config, estimator, train, resumes=resumes)
    device, schedule = estimator.device, config.schedule(len(X))
    resolved = {"task": task, **config.recorded_in(outputs.root), **schedule}
    estimator.set_params(device=_devices(args, device))
    if leads:
        shown = _to_show(train, sets)
        samples = draw_samples(shown, TASKS[task].labels) if shown else None
        say(f"{_announcement(estimator, len(X), config, resumes=resumes)}, in {outputs.root}")
        if config.get("teacher") and not outputs.has_model():  # so that its work can be resumed
            outputs.begin(resolved)
        outputs.samples = samples
    if isinstance(estimator, Trainable):
        estimator.set_params(**schedule, checkpoint_dir=outputs.root, resume=args.resume)
        estimator.set_params(callbacks=outputs.callbacks(resolved))
        each_epoch = {"X_val": held.X, "y_val": held.y} if held and held.gallery is None else {}
        estimator.fit(X, y, **each_epoch).set_params(**DETACHED)
    elif leads:
        given = as_samples(X, estimator.layout)
        estimator.fit(X, new_task(estimator).check_targets(y, given, ("X", "y")))
        outputs.begin(resolved)
    if not leads:
        return
    outputs.open()
    estimator.set_params(device=device).save(outputs.root, overwrite=args.overwrite)
    folder.link_alike(outputs.root, outputs.root / rotation.LAST)
    trained_on.record(outputs.root, X)
    if isinstance(estimator, Trainable):
        write_history(outputs.root / HISTORY, estimator.history_)
    taught_by = config.get("teacher") and (saved_teacher or teacher.fitted_in(outputs.root))
    evaluation.report(estimator, sets, config, outputs, taught_by)
    outputs.say(f"Saved in {outputs.root}")


@contextmanager
def _logged(outputs: Outputs, leads: bool) -> Iterator[None]:
    """Copy warnings and the error that ends a run into its log."""
    show = warnings.showwarning

    def note(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if leads:
            outputs.log(f"warning: {message}")
            show(message, *args, **kwargs)

    with warnings.catch_warnings():
        warnings.showwarning = note
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            outputs.log(f"stopped by {error!r}")
            raise


def train(args: argparse.Namespace) -> None:
    """Train, resume or evaluate, as the parsed arguments say."""
    machines, config = _machines(args), runs.configuration(args)
    leads = os.environ["RANK"] == "0" if launching.under_torchrun() else machines.rank == 0
    several = machines.count > 1 or launching.under_torchrun()
    if several and config.values.get("random_state", 0) is None:
        raise config.problem(
            "random_state", "Each launcher would draw its own seed. Give a number."
        )
    home = config.get("output_dir") or (config.get("weights") if args.eval_only else ".")
    outputs = Outputs(runs.model_folder(expanded(home)), config.inputs())
    with _logged(outputs, leads), launching.across(machines):
        if not args.eval_only:
            _train(args, config, outputs, leads)
        elif leads:
            _evaluate(args, config, outputs)
