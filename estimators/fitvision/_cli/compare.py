"""``fitvision compare``."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fitvision._cli import data, evaluation, runs, settings
from fitvision._cli.config import Config
from fitvision._cli.terminal import counted, laid_out, say
from fitvision._cli.timing import milliseconds
from fitvision._estimators.base import Estimator
from fitvision._estimators.evaluating import assess
from fitvision._fitting.saving import shareable
from fitvision._loading import load
from fitvision._utils.files import expanded
from fitvision.datasets.formats.parts import Part
from fitvision.inspection.summary import related
from fitvision.metrics import resampling

_NO_SETTINGS = ("verbose", "resume", "hold_out", "tensorboard", "mlflow", "task")


@dataclass(frozen=True)
class _Run:
    """A saved model. Unless the command line trained it, its ``config`` is empty."""

    name: str
    place: Path
    estimator: Estimator
    config: Config

    @classmethod
    def opened(cls, name: str) -> _Run:
        place = runs.model_folder(expanded(name))
        if not isinstance(model := load(place), Estimator):
            raise ValueError(f"{name} is an exported file. Give the model that it came from.")
        return cls(name, place, model, runs.recorded(place))

    @property
    def settings(self) -> dict[str, str]:
        every = shareable(self.estimator.get_params(deep=False)) | self.config.values
        paths = {str(path): path.name for path in self.config.inputs()}
        return {k: paths.get(str(v), str(v)) for k, v in every.items() if k not in _NO_SETTINGS}


def _common_set(every: Sequence[_Run], given: str | None) -> tuple[str, Part]:
    """Give the set that was named, or else the first run's, without what any run trained on."""
    first = every[0]
    if given is None:
        sets = evaluation.named_sets(first.config, str)
        sets = data.to_evaluate(first.config, first.place, first.estimator, sets, str)
    else:
        named = Config.resolve(settings.from_words([f"test_data={given}"]))
        sets = evaluation.named_sets(named, str)
    if not sets:
        raise ValueError(f"{first.name} names no held-out data that is here. Add --data PATH.")
    name, part = next(iter(sets.items()))
    for run in every:
        if (seen_in := data.seen_by(run.place, run.estimator)) is None:
            say(f"warning: What {run.name} trained on is not known. Keep it out of this set.")
        elif (seen := seen_in(part)).all():
            raise ValueError(f"{run.name} trained on all of {name}. Give other data with --data.")
        elif seen.any():
            say(f"Left out {counted(int(seen.sum()), 'sample')} that {run.name} trained on.")
            part = part[~seen]
    return name, part


def _changes(run: _Run, first: _Run) -> str:
    ours, theirs = run.settings, first.settings
    have_configs = "data" in ours and "data" in theirs  # or else a missing key is only unknown
    keys = {**theirs, **ours} if have_configs else [key for key in ours if key in theirs]
    changed = (key for key in keys if ours.get(key) != theirs.get(key))
    return " ".join(f"{key}={ours.get(key)}" for key in changed)


def compare(args: argparse.Namespace) -> None:
    """Score the runs on the same samples, and print each beside the first."""
    every = [_Run.opened(name) for name in args.runs]
    if len(kinds := {type(run.estimator).__name__ for run in every}) > 1:
        raise ValueError(f"The runs are of {' and '.join(sorted(kinds))}. Compare one task's.")
    (name, part), assessed = _common_set(every, args.data), []
    for run in every:
        (own,) = evaluation.with_tags_of(run.estimator, {name: part}).values()
        assessed.append(assess(run.estimator, own.X, own.y, evaluation.search_of(own)))
    groups, first, rows = related(assessed[0]), assessed[0].outcome.score, []
    for run, each in zip(every, assessed, strict=True):
        if (score := each.outcome.score) is None or first is None:
            raise ValueError(f"The score of {run.name} has no interval. Use train --eval-only.")
        figures = [resampling.interval(score, groups).worded(), ""]
        if score is not first:
            figures[1] = resampling.difference(score, first, groups).worded(signed=True)
        time = f"{milliseconds(run.estimator, part):.3g}"
        rows.append([run.name, *figures, time, _changes(run, every[0])])
    header = ["Run", assessed[0].score_name, "Against the first", "ms an image", "Changed settings"]
    say(f"On {counted(len(part.y), 'sample')} of {name}, with 95% intervals:\n")
    say(laid_out(header, rows))
    if len(every) > 1:
        say("\nWhere the interval of a difference holds 0, these samples cannot tell.")
