"""A run's folder, and the files in it."""

from __future__ import annotations

import csv
import importlib.util
import io
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fitvision.checkpoint.journal import replace_file
from fitvision.engine.callbacks import Callback
from fitvision.engine.loop import Run
from fitvision.engine.weights import Ema, Validation
from fitvision.nets import Architecture, weight_files
from fitvision.plotting import HistoryDisplay

ARGS, CHECKPOINTS = "args.yaml", "checkpoints"
LAST, BEST, START, DESCRIPTION = (
    "weights/last.pt",
    "weights/best.pt",
    "weights/start.pt",
    "model.yaml",
)


def new_folder(args: Mapping[str, Any], task: str, mode: str) -> Path:
    """Create ``runs/<task>/<mode>``, or the first free one with a number."""
    parent, name = Path(args["project"] or f"runs/{task}").expanduser(), args["name"] or mode
    for number in itertools.count(1):
        folder = parent / f"{name}{number if number > 1 else ''}"
        try:
            folder.mkdir(parents=True, exist_ok=args["exist_ok"])
        except FileExistsError:
            continue
        break
    return folder.absolute()


def latest(task: str) -> Path:
    """Give the task's training run that was written to last."""
    folders = [file.parent for file in Path("runs", task).glob(f"*/{ARGS}")]
    if not folders:
        raise FileNotFoundError(
            f"There is no run in {Path('runs', task).absolute()}. For one in another project, "
            "pass model='<run>/weights/last.pt'."
        )
    return max(folders, key=lambda f: max(p.stat().st_mtime_ns for p in f.iterdir())).absolute()


def write_yaml(path: Path, content: Mapping[str, Any]) -> None:
    import yaml

    text = yaml.safe_dump(
        dict(content), sort_keys=False, allow_unicode=True, default_flow_style=None
    )
    replace_file(path, lambda file: file.write_text(text, "utf-8"))


@dataclass
class Recorder(Callback):
    """Writes the weights and the results after each epoch, ahead of its checkpoint."""

    folder: Path
    args: Mapping[str, Any]
    names: Sequence[Any]

    def on_epoch_end(self, run: Run) -> None:
        ema, validation = (
            next(c for c in run.callbacks if isinstance(c, kind)) for kind in (Ema, Validation)
        )
        assert isinstance(ema, Ema) and isinstance(validation, Validation)
        weights, model = {**run.model.state_dict(), **ema.average}, run.model
        assert isinstance(model.architecture, Architecture)
        best = not self.args["val"] or validation.best_epoch == run.epoch
        for name in (BEST, LAST) if best else (LAST,):
            more = {"train_args": dict(self.args), "epoch": run.epoch}
            weight_files.write(self.folder / name, model.architecture, weights, self.names, **more)
        table = io.StringIO()
        writer = csv.DictWriter(table, list(run.history[-1]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(run.history)
        replace_file(self.folder / "results.csv", lambda file: file.write_text(table.getvalue()))


def draw_curves(folder: Path, history: list[dict[str, Any]]) -> None:
    """Write ``results.png``, if matplotlib is installed. It opens no window."""
    if importlib.util.find_spec("matplotlib"):
        from matplotlib.figure import Figure

        figure = Figure(layout="constrained")
        HistoryDisplay(history).plot(figure.subplots())
        replace_file(folder / "results.png", figure.savefig)
