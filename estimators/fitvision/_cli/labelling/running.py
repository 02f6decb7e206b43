"""One round: training, choosing the next images, and drafting their labels."""

from __future__ import annotations

import argparse
import math
import shlex
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from fitvision import annotation
from fitvision._cli.config import ESTIMATORS
from fitvision._cli.drafts import as_draft
from fitvision._cli.labelling.learning import current_model
from fitvision._cli.labelling.project import Project, opened, task_for
from fitvision._cli.labelling.rounds import MODEL, Round, next_round
from fitvision._cli.models import results_of
from fitvision._cli.terminal import counted, say
from fitvision._data.errors import UnreadableImageError
from fitvision._data.listing import ROUNDS
from fitvision._estimators.base import Estimator
from fitvision._estimators.embedder import Embedder
from fitvision._registry import OBJECT_LABELS
from fitvision.datasets.formats.draft_lists import checksum
from fitvision.datasets.formats.drafts import BLANK, TAGS
from fitvision.structures import Instances

_DRAFTS_PER_HELD_OUT = 4


def _from_text(project: Project) -> Estimator:
    kind = ESTIMATORS[task_for("boxes" if project.labels == "boxes" else "masks")]
    return kind.from_text(project.settings.text, **project.to_run)


def _blank(project: Project) -> Instances:
    """Give a sheet without a draft. Having masks, it asks for a tool that draws polygons."""
    sheet = Instances(scores=[], masks=[] if project.labels in ("masks", "label maps") else None)
    sheet[BLANK] = True
    return sheet


def _one_class_each(draft: Instances) -> Instances:
    """Keep the likeliest of a box's classes. A person would not see the others beneath it."""
    assert draft.scores is not None
    by_score = np.argsort(-draft.scores, kind="stable")
    firsts = np.unique(np.rint(draft.boxes[by_score]), axis=0, return_index=True)[1]
    return draft[np.sort(by_score[firsts])]


def _sheets(project: Project, drafter: Estimator | None, images: list[str]) -> list[Instances]:
    """Give each image's draft, or else a blank sheet. All offer every class."""
    sheets = [_blank(project) for _ in images]
    if drafter is not None and images:
        results = results_of(drafter, np.array(images, object))
        sheets = [as_draft(drafter, one) for one in results]
        if project.labels in OBJECT_LABELS:
            sheets = list(map(_one_class_each, sheets))
    offered = dict.fromkeys(project.classes, False)
    for sheet in sheets if project.labels == "classes" else ():
        sheet[TAGS] = offered | ({} if BLANK in sheet else sheet[TAGS])
    return sheets


def _refresh(project: Project, drafter: Estimator | None) -> None:
    if drafter is None:
        say("There is no model to refresh the drafts with. Review some images, or add --text.")
        return
    count = 0
    for one in project.rounds:
        waiting = (image for image in project.waiting(one) if image not in one.held_out)
        images = list(filter(one.is_replaceable, waiting))
        sheets = dict(zip(images, _sheets(project, drafter, images), strict=True))
        count += one.write(sheets, project.classes)
    say(f"Refreshed {counted(count, 'draft')}. Files that a person has saved are as they were.")


def _complete(project: Project, model: Estimator | None) -> None:
    """Write the label files that are missing, as after an interruption."""
    for one in project.rounds:
        missing = [image for image in project.waiting(one) if not one.label_file(image).exists()]
        if missing and len(missing) == len(one.originals):
            drafted = [image for image in missing if image not in one.held_out]
            sheets = dict(zip(missing, _sheets(project, None, missing), strict=True))
            drafter = model or (_from_text(project) if project.settings.text else None)
            sheets.update(zip(drafted, _sheets(project, drafter, drafted), strict=True))
            one.write(sheets, project.classes)
            say(f"Wrote the label files that {one.path} lacked.")


def _suggested(
    project: Project, model: Estimator | None, pool: list[str], n: int, held_out: list[str]
) -> list[str]:
    if not 0 < n < len(pool):
        return pool[:n]
    taken = [*project.handed_out(), *held_out]  # whose near copies are not offered
    X, y = [*pool, *taken], [None] * len(pool) + [0] * len(taken)
    seed, embedder = project.parameters["random_state"], None
    if project.parameters.get("pretrained") is False:  # so nothing is downloaded
        embedder = Embedder("cnn", pretrained=False, random_state=seed, **project.to_run)
    options = {"random_state": seed, "memory": project.parameters["memory"], "embedder": embedder}
    return [X[row] for row in annotation.suggest_images(X, n, y=y, estimator=model, **options)]


def _chosen(
    project: Project, model: Estimator | None, pool: list[str], n: int, n_held_out: int
) -> tuple[list[str], list[str]]:
    """Choose the images to draft; and first, so that they are a fair sample, those to hold out."""
    number = int(next_round(project.folder).name)
    rng = np.random.default_rng([project.parameters["random_state"] or 0, number])
    n_held_out = min(n_held_out, math.ceil(len(pool) * n_held_out / (n + n_held_out)))
    shuffled = [pool[row] for row in rng.permutation(len(pool))]
    held_out = {checksum(image): image for image in shuffled[:n_held_out]}
    suggested = _suggested(project, model, sorted(shuffled[n_held_out:]), n, [*held_out.values()])
    distinct = {checksum(image): image for image in suggested}
    return [distinct[key] for key in distinct if key not in held_out], list(held_out.values())


def _instructions(project: Project, new: Round) -> str:
    file = new.label_file(next(iter(new.originals)))
    return {
        "labelme": f'Open {new.path} in LabelMe. If a file needs no change, tick "draft reviewed".',
        "labelstudio": (
            f"Import {file} into Label Studio, and submit each task.\n"
            f"  The labelling configuration: {file.with_suffix('.xml')}\n"
            f"  The document root of local files: {project.folder}\n"
            f"Export the project as JSON to {project.folder / ROUNDS / 'export.json'}."
        ),
        "coco": (
            f"Import {file} and the images beside it, and export over that file. If an image "
            "needs no change, name it with --accept."
        ),
    }[project.settings.format]


def _hand_out(
    project: Project, model: Estimator | None, drafter: Estimator | None, n: int, n_held_out: int
) -> None:
    def batch(pool: list[str]) -> tuple[list[str], list[str], list[Instances]]:
        chosen, held_out = _chosen(project, model, pool, n, n_held_out)
        return (
            chosen,
            held_out,
            _sheets(project, drafter, chosen) + _sheets(project, None, held_out),
        )

    try:
        chosen, held_out, sheets = batch(project.unlabelled())
    except UnreadableImageError:  # which is too rare to decode every image for in each round
        chosen, held_out, sheets = batch(project.unlabelled(decodes=True))
    if not sheets:
        say("Every image is in a round.")
        return
    path = next_round(project.folder)
    new = Round.create(path, project.settings.format, chosen + held_out, len(held_out))
    new.write(dict(zip(new.originals, sheets, strict=True)), project.classes)
    what = f"{counted(len(chosen), 'image')} {'to label' if drafter is None else 'with drafts'}"
    say(f"Round {path.name}: {what}, and {len(held_out)} at random to label for the score")
    say(f"{_instructions(project, new)}\nThen run this command again.")


def _run(project: Project, args: argparse.Namespace) -> None:
    # First, so that words are not remembered if their model is not to be had.
    by_words = _from_text(project) if args.text and project.settings.text else None
    project.begin()
    waiting = [len(project.waiting(one)) for one in project.rounds]
    if (n_reviewed := len(project.reviewed.part.y)) or waiting:
        say(f"{counted(n_reviewed, 'image')} reviewed, and {sum(waiting):,} waiting")
    model, n_held_out = current_model(project), args.held_out
    _complete(project, model)
    if n_held_out is None:
        n_held_out = math.ceil(args.images / _DRAFTS_PER_HELD_OUT)
    goes_on = args.images + n_held_out > 0
    if goes_on and waiting and waiting[-1] == len(project.rounds[-1].originals) and not args.more:
        say(f"Nothing in {project.rounds[-1].path} has been reviewed. --more adds a round anyway.")
        goes_on = False
    drafter = model if by_words is None else by_words
    if drafter is None and project.settings.text and (goes_on or args.refresh):
        drafter = _from_text(project)
    if args.refresh:
        _refresh(project, drafter)
    if goes_on:
        _hand_out(project, model, drafter, args.images, n_held_out)
    if model is not None:
        keys = [
            f"data={project.folder}",
            f"format={project.settings.format}",
            f"task={project.task}",
        ]
        say(f"The model is in {project.folder / ROUNDS / MODEL}. For a fast one:")
        say(f"  fitvision train {shlex.join(keys)} model=fast teacher=auto output_dir=runs/fast")
        say("  fitvision export runs/fast --output fast.onnx --end-to-end")


def run_round(folder: Path, args: argparse.Namespace) -> None:
    """Run a folder's next round."""
    project = opened(folder, args)
    try:
        lock = FileLock(folder / ROUNDS / ".lock").acquire(timeout=0)
    except Timeout:
        raise RuntimeError(f"Another fitvision label is running on {folder}. Wait.") from None
    with lock:
        _run(project, args)
