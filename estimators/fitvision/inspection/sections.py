"""The parts of a report, as HTML. Every part has a bound on its size."""

from __future__ import annotations

import base64
import io
import os
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from PIL import Image

from fitvision._data.images.sequences import ImageSequence
from fitvision._tasks.outcomes import (
    Assessment,
    Chart,
    Confusion,
    Metrics,
    Mistake,
    Mistakes,
    name_of,
    names_of,
)
from fitvision._utils.private_paths import short_names
from fitvision.inspection import svg, tables
from fitvision.inspection.summary import Summary
from fitvision.inspection.svg import text
from fitvision.metrics.pairs import in_order
from fitvision.plotting.results import COLOURS, illustrated

_SIDE, _MOST_IMAGES, _IMAGE_BYTES = 448, 24, 150_000
_MOST_CLASSES, _MOST_CONFUSED = 500, 25
_LIST_BYTES, _LONGEST_PATH, _LONGEST_SENTENCE = 1 << 20, 400, 400
_MEANINGS = {
    "balanced_accuracy": "mean recall of the classes",
    "accuracy": "share of samples that are right",
    "log_loss": "lower is better",
    "calibration_error": "gap between confidence and accuracy",
    "MAE": "mean absolute error",
    "RMSE": "root mean squared error",
    "AP": "over overlaps of 0.5 to 0.95",
    "AP50": "at an overlap of 0.5",
    "AP75": "at an overlap of 0.75",
    "recall_at_conf": "share of objects found",
    "count_error": "mean error of an image's count",
    "n_true": "labelled objects",
    "n_predicted": "objects above conf",
    "conf": "the threshold in use",
    "best_conf": "the threshold with the best F1",
    "image_auroc": "chance that a good image outscores a defective one",
    "pixel_auroc": "the same for pixels",
    "false_alarm_rate": "share of good images flagged",
    "mAP": "mean precision at the matches",
    "mINP": "precision at the last match",
}
_BESIDE_AP = {"recall": "COCO's, at any confidence", "precision": "share of predictions right"}


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    head = "".join(f"<th>{text(name)}</th>" for name in header)
    body = ("".join(f"<td>{text(cell)}</td>" for cell in row) for row in rows)
    lines = "</tr><tr>".join(body)
    return f'<div class="wide"><table><tr>{head}</tr><tr>{lines}</tr></table></div>'


def charts(shown: Iterable[Chart]) -> str:
    return f'<div class="cards">{"".join(map(svg.figure, shown))}</div>'


def _summary(summary: Summary) -> Iterator[str]:
    yield f'<p class="score">{text(summary.name)} <strong>{summary.worded()}</strong></p>'
    if summary.interval is not None:
        yield "<small>With its 95% interval: the score on new samples like these likely lies in it."
        yield "</small>"
    if summary.weakest:
        yield f"<p>{text(summary.weakest, _LONGEST_SENTENCE)}</p>"
    if summary.advice:
        items = "".join(f"<li>{text(each, _LONGEST_SENTENCE)}</li>" for each in summary.advice)
        yield f"<h3>What to try next</h3><ul>{items}</ul>"


def _metrics(metrics: Metrics, share: float, decimals: int) -> Iterator[str]:
    meanings = _MEANINGS | (_BESIDE_AP if "AP" in metrics else {})
    yield '<h3>All figures</h3><dl class="figures">'
    for name, value in metrics.items():
        if isinstance(value, int | float) and value == value:
            number, meaning = tables.formatted(value, decimals), text(meanings.get(name, ""))
            yield f"<div><dt>{text(name)}</dt><dd>{number}</dd><small>{meaning}</small></div>"
    yield "</dl>"
    if each := tables.breakdown(metrics, max(1, int(_MOST_CLASSES * share)), decimals):
        yield f"<h3>By {each.header[0]}</h3>{table(each.header, each.rows)}"
        if each.left_out:
            yield f"<p>These are the weakest; {each.left_out:,} are left out.</p>"


def _confusion(counts: Confusion, background: bool) -> Iterator[str]:
    totals, errors = Counter[Hashable](), Counter[Hashable]()
    for (true, predicted), count in counts.items():
        totals[true] += count
        errors.update(dict.fromkeys((true, predicted), 0 if true == predicted else count))
    classes = [label for label, _ in errors.most_common() if label is not None]
    shown = in_order(classes[:_MOST_CONFUSED]) + ([None] if background else [])
    names = ["<em>background</em>" if label is None else text(label, 30) for label in shown]
    yield "<h3>Confusion matrix</h3><p>Rows are true classes, and columns predicted ones."
    if background:
        yield " False alarms are in the background's row, and misses in its column."
    if len(classes) > _MOST_CONFUSED:
        yield f" These are the {_MOST_CONFUSED} most confused of {len(classes):,} classes."
    yield '</p><div class="wide"><table class="matrix"><tr><td></td>'
    yield "".join(f'<th scope="col"><span>{name}</span></th>' for name in names) + "</tr>"
    for true, name in zip(shown, names, strict=True):
        yield f'<tr><th scope="row">{name}</th>'
        for predicted in shown:
            count = counts.get((true, predicted), 0)
            hue = "0,158,115" if true == predicted else "213,94,0"
            shade = f"background:rgba({hue},{0.1 + 0.6 * count / max(totals[true], 1):.2f})"
            yield f'<td style="{shade}">{count}</td>' if count else '<td class="zero">0</td>'
        yield "</tr>"
    yield "</table></div>"


def _encoded(image: Image.Image) -> str:
    """Give a JPEG in base64. Only noise needs the lower qualities."""
    for quality in (80, 50, 20):
        image.save(file := io.BytesIO(), "JPEG", quality=quality, subsampling=0)
        if file.tell() <= _IMAGE_BYTES:
            break
    return base64.b64encode(file.getvalue()).decode()


def _names(images: ImageSequence | None) -> list[str] | None:
    """Name the files, without the folders of this machine."""
    paths = names_of(images)
    return None if paths is None else short_names(paths.tolist())


def _card(
    images: ImageSequence | None,
    row: int,
    mistake: Mistake,
    gallery: ImageSequence | None,
    names: Sequence[list[str] | None],
) -> str:
    """Give a sample's image, if it is one, with its words. ``names`` are those of the two sets."""

    def named(row: int, among: ImageSequence | None, paths: list[str] | None) -> str:
        return text(paths[row] if paths else os.path.basename(name_of(among, row)), _LONGEST_PATH)

    name, image = named(row, images, names[0]), ""
    if images is not None:
        encoded = _encoded(illustrated(images, row, mistake, _SIDE, gallery))
        image = f'<img alt="{name}" src="data:image/jpeg;base64,{encoded}">'
    if mistake.match is not None:
        name += f"<br>beside {named(mistake.match, gallery, names[1])}"
    words = "<br>".join(text(line, 200) for line in mistake.caption)
    return f"<figure>{image}<figcaption>{words}<small>{name}</small></figcaption></figure>"


def cards(
    images: ImageSequence | None,
    mistakes: Mapping[int, Mistake],
    gallery: ImageSequence | None = None,
) -> str:
    """Give a card for each row, under a key to the colours of any objects."""
    used = {verdict for mistake in mistakes.values() for verdict in mistake.verdicts}
    keys = "".join(
        f'<span><i style="background:rgb{colour}"></i>{verdict}</span>'
        for verdict, colour in COLOURS.items()
        if verdict in used
    )
    wide = used or any(mistake.match is not None for mistake in mistakes.values())
    names = [_names(images), _names(gallery)] if mistakes else []
    shown = "".join(_card(images, *pair, gallery, names) for pair in mistakes.items())
    return f'<p class="keys">{keys}</p><div class="cards{"" if wide else " small"}">{shown}</div>'


def _mistakes(assessment: Assessment, mistakes: Mistakes, share: float) -> Iterator[str]:
    unit = "samples" if assessment.images is None else "images"
    rows = mistakes.rows[: int(_MOST_IMAGES * share)].tolist()
    count = f"The first {len(rows)} of {len(mistakes.rows):,} with an error."
    yield f"<h3>The worst {unit}</h3><p>{count if len(mistakes.rows) else 'None has an error.'}</p>"
    described = {row: mistakes.describe(row) for row in rows}
    yield cards(assessment.images, described, assessment.gallery)


def _files(assessment: Assessment, share: float) -> Iterator[str]:
    if (names := _names(assessment.images)) is None:
        return
    yield f"<details><summary>The {len(names):,} files that were scored</summary><pre>"
    room = _LIST_BYTES * share
    for done, name in enumerate(names):
        line = text(name, _LONGEST_PATH) + "\n"
        if (room := room - len(line.encode())) < 0:
            yield f"and {len(names) - done:,} more"
            break
        yield line
    yield "</pre></details>"


def of_set(name: str, assessment: Assessment, summary: Summary, share: float) -> Iterator[str]:
    """Give all about one labelled set, within this ``share`` of the page's room."""
    outcome, unit = assessment.outcome, "samples" if assessment.images is None else "images"
    yield f"<section><h2>{text(name)}: {assessment.n_samples:,} {unit}</h2>"
    yield from _summary(summary)
    yield from _metrics(outcome.metrics, share, summary.decimals)
    if outcome.confusion is not None:
        yield from _confusion(outcome.confusion, outcome.background)
    yield charts(outcome.charts)
    if outcome.mistakes is not None:
        yield from _mistakes(assessment, outcome.mistakes, share)
    yield from _files(assessment, share)
    yield "</section>"
