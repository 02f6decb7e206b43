"""Starting a run in a folder, and going on with one."""

from __future__ import annotations

import functools
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from fitvision._engine.loop import Run
from fitvision._estimators.base import adopt, new_task
from fitvision._estimators.trainable import Trainable, job_of
from fitvision._fitting import fitting
from fitvision._fitting.records import FitData
from fitvision._parameters.settings import DETACHED
from fitvision._registry import TASKS
from fitvision._runs.hold_out import BY_CONTENT, IN_GROUPS
from fitvision._utils.documents import write_yaml
from fitvision._utils.files import replace_file
from fitvision.nets import weight_files
from fitvision.nets.weight_files import WeightFile
from fitvision.yolo import arguments, runs, splits, translation
from fitvision.yolo.arguments import Arguments


class Job:
    """The data and the estimator of a run. Making it checks them, and writes nothing."""

    def __init__(self, task: str, args: Arguments, hold_out: str = BY_CONTENT) -> None:
        if args["data"] is None:
            raise ValueError("train needs data: a data YAML, or for a classifier a folder.")
        self.task, self.hold_out, args = task, hold_out, arguments.revealed(args)
        self.args = {name: args[name] for name in args if name not in arguments.READING}
        self.args |= arguments.reading_options(args)
        self.train, self.held, self.keys = splits.Data(args, task).for_training(hold_out)
        args["val"] = self.held is not None
        if args["rect"] and task != "classify":
            args["imgsz"] = splits.rectangle(self.train.X, args["imgsz"])
        parameters = translation.parameters(args, task, len(self.train.X), len(self.train.names))
        self.estimator: Trainable = TASKS[task].estimator_class()(**parameters)
        new_task(self.estimator)  # which raises what fit would for a bad parameter

    def _recorded(self) -> Arguments:
        """Give the arguments as the run's files have them, which may be shared."""
        args = {name: value for name, value in self.args.items() if name != "overwrite"}
        return {**arguments.concealed(args), "hold_out": self.hold_out}

    def start(self, description: Mapping[str, object], weights: WeightFile | None) -> Path:
        """Train in a new folder. Nothing is left there, or replaced, unless the set-up succeeds."""
        run = runs.Folder(runs.new_folder(self.args, self.task, "train"))
        run.refuse_foreign(overwrite=self.args["overwrite"])
        model = runs.START if weights else runs.DESCRIPTION
        with tempfile.TemporaryDirectory() as staging:
            write_yaml(Path(staging, runs.DESCRIPTION), description)
            if weights:
                weight_files.write(Path(staging, runs.START), weights)

            def begin(_: Run) -> None:
                run.write_yaml(runs.DESCRIPTION, description)
                if weights:  # a copy, since the run knows its starting weights by their bytes
                    copy = functools.partial(shutil.copyfile, Path(staging, runs.START))
                    replace_file(run.root / runs.START, copy)
                record = {"task": self.task, "mode": "train", "model": model}
                run.write_yaml(run.SETTINGS, {**record, **self._recorded()})
                self._start_from(run.root, model)

            self._start_from(Path(staging), model)
            try:
                self._train(run, begin)
            finally:
                for unused in (run.checkpoints.root, run.root):
                    with suppress(OSError):  # it has files, which may be another launch's
                        unused.rmdir()
        return run.root

    def resume(self, run: runs.Folder, model: str) -> None:
        """Train from the run's checkpoint, or if it has none from its ``model``."""
        if self.hold_out in IN_GROUPS:  # the files of an earlier release bear no mark
            run.refuse_foreign(overwrite=self.args["overwrite"], resumes=True)
        self._start_from(run.root, model)
        self._train(run, None)

    def _start_from(self, place: Path, model: str) -> None:
        pretrained = place / runs.START if model == runs.START else False
        self.estimator.set_params(model=place / runs.DESCRIPTION, pretrained=pretrained)

    def _train(self, run: runs.Folder, begin: Callable[[Run], None] | None) -> None:
        """Fit, and without a ``begin`` resume. Objects keep the set's classes, in its order."""
        train, held, estimator = self.train, self.held, self.estimator
        recorder = runs.Recorder(
            run,
            begin,
            args={"task": self.task, **self._recorded()},
            names=train.names.tolist(),
            validates=held is not None,
            held_out=self.keys,
        )
        saving = {"checkpoint_dir": run.checkpoints.root, "resume": begin is None}
        estimator.set_params(callbacks=[recorder], **saving)
        X_val, y_val = (held.X, held.y) if held else (None, None)
        classes = None if self.task == "classify" else train.names
        data = FitData(train.X, train.y, None, X_val, y_val, classes)
        adopt(estimator, fitting.fit(job_of(estimator, data)))
        estimator.set_params(**DETACHED)
        if self.args["plots"]:
            run.draw_curves(estimator.history_)
