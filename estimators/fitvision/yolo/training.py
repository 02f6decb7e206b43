"""Starting a run in a folder, and going on with one."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fitvision._estimators.trainable import Trainable
from fitvision.checkpoint import folder, rotation
from fitvision.datasets.documents import read_yaml
from fitvision.nets import BuiltIn, weight_files
from fitvision.yolo import arguments, runs, sources, translation


def read_arguments(path: Path) -> dict[str, Any]:
    """Read a ``cfg`` or an ``args.yaml``."""
    content = read_yaml(path)
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold lines of `argument: value`.")
    return content


def with_changes(args: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Apply what is given on resuming: where the data is, and where and how visibly it runs."""
    wanted = arguments.resolve({**args, **given, "resume": False}, arguments.TRAINING, "train")
    free = ("data", "device", "workers", "cache", "verbose", "plots", "resume")
    if fixed := [name for name in args if name not in free and wanted[name] != args[name]]:
        raise ValueError(
            f"A resumed run keeps its arguments, so {', '.join(fixed)} cannot change. To train "
            "with others, load its weights and call train without resume."
        )
    return wanted


def is_finished(run: Path) -> bool:
    checkpoints = rotation.Checkpoints(run / runs.CHECKPOINTS)
    return checkpoints.exist() and checkpoints.latest().states[folder.RUN]["finished"]


class Job:
    """The data and the estimator of a run. Making it checks them, and writes nothing."""

    def __init__(self, kind: type[Trainable], task: str, args: Mapping[str, Any]) -> None:
        if args["data"] is None:
            raise ValueError("train needs data: a data YAML, or for a classifier a folder.")
        self.task = task
        self.args = {**args, "data": os.path.abspath(os.path.expanduser(args["data"]))}
        self.X, self.y, self.names = sources.labelled(args["data"], "train", task)
        self.held = sources.labelled(args["data"], "val", task)[:2] if args["val"] else (None, None)
        self.estimator = kind(**translation.parameters(args, task, len(self.X), len(self.names)))
        self.estimator._check_parameters()

    def start(self, net: BuiltIn, names: Sequence[Any] | None) -> Path:
        """Train in a new folder. ``names`` are those of trained weights; else it starts anew."""
        run = runs.new_folder(self.args, self.task, "train")
        if names is None:
            runs.write_yaml(run / runs.DESCRIPTION, net.architecture.options["description"])
        else:
            weight_files.write(run / runs.START, net.architecture, net.state_dict(), names)
        model = runs.DESCRIPTION if names is None else runs.START
        record = {"task": self.task, "mode": "train", "model": model}
        # So that a kill before the first epoch leaves nothing of an earlier run to resume.
        rotation.Checkpoints(run / runs.CHECKPOINTS).set_aside()
        runs.write_yaml(run / runs.ARGS, {**record, **self.args})
        self.train(run, model)
        return run

    def train(self, run: Path, model: str) -> None:
        """Train from the run's checkpoint, or if it has none from its ``model``."""
        start = {"model": run / runs.DESCRIPTION, "pretrained": False}
        recorder = runs.Recorder(run, {"task": self.task, **self.args}, self.names.tolist())
        self.estimator.set_params(
            **(start if model == runs.DESCRIPTION else {"pretrained": run / runs.START}),
            callbacks=[recorder],
            checkpoint_dir=run / runs.CHECKPOINTS,
            resume=True,
        )
        declared = None if self.task == "classify" else self.names
        self.estimator._fit(self.X, self.y, None, *self.held, classes=declared)
        # A clone of the estimator must not write into this run.
        self.estimator.set_params(callbacks=None, checkpoint_dir=None, resume=False)
        if self.args["plots"]:
            runs.draw_curves(run, self.estimator.history_)


def resumed_arguments(run: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Give what a run's ``args.yaml`` records, and the training arguments in it."""
    if not (run / runs.ARGS).is_file():
        raise FileNotFoundError(
            f"{run} has no {runs.ARGS}, so it is not a whole run. To train its weights further, "
            "load them and call train."
        )
    record = read_arguments(run / runs.ARGS)
    if record.get("model") not in (runs.DESCRIPTION, runs.START):
        raise ValueError(
            f"{run} was not written by fitvision, so it cannot be resumed. To train its weights "
            "further, load them and call train."
        )
    return record, arguments.resolve(record, arguments.TRAINING, "resume")
