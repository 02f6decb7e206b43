"""Write the tables and the charts of docs/benchmarks.md from figures.jsonl.

The benchmarks record their rows there. A row has a workload, a side, a machine, and figures by
name. A figure is a number, or a list with one for each run. The page asks for a table with
``<!-- results: workload; workload / figure; figure -->``, which a blank line ends.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import mean, mode
from string import ascii_uppercase
from typing import Any

FIGURES = Path(__file__).with_name("figures.jsonl")
PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
_TABLE = re.compile(r"(<!-- results: (.+) / (.+) -->\n\n)(?:\|.*\n)*")
_MACHINES = re.compile(r"(<!-- machines -->\n\n)(?:- .*\n)*")
_CHARTED = "Raccoons", "predict ms", "box AP"
_TIMED = {"Raccoons, by time": "box AP", "TrashNet, by time": "accuracy"}
_TIME = re.compile(r"\b(seconds|ms|s)\b")  # in a figure's name
Row = dict[str, Any]


def read() -> list[Row]:
    return list(map(json.loads, FIGURES.read_text("utf-8").splitlines()))


def put(workload: str, side: str, machine: str, figures: dict[str, Any]) -> None:
    """Add a row, or replace the one of this workload and side."""
    rows = {(row["workload"], row["side"]): row for row in read()}
    rounded = {
        name: [round(float(run), 4) for run in _runs(value)] for name, value in figures.items()
    }
    rows[workload, side] = dict(workload=workload, side=side, machine=machine, **rounded)
    lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows.values())
    (new := FIGURES.with_suffix(".new")).write_text("".join(lines), "utf-8")
    new.replace(FIGURES)


def _runs(figure: Any) -> list[float]:
    return figure if isinstance(figure, list) else [figure]


def _cell(figure: Any) -> str:
    """Give the mean to three digits, and of several runs half their range."""
    runs = _runs(figure)
    middle, spread = mean(runs), (max(runs) - min(runs)) / 2
    form = ",.0f" if middle >= 100 else ".1f" if middle > 1 else ".3f"
    return f"{middle:{form}}" + f"±{spread:{form}}" * (spread > 0)


def _letters(rows: list[Row]) -> dict[str, str]:
    return dict(zip(sorted({row["machine"] for row in rows}), ascii_uppercase, strict=False))


def _comparable(rows: list[Row]) -> list[Row]:
    """Drop the times of a workload that are not by its usual machine and clock."""
    usual = mode(row["machine"] for row in rows)
    return [
        {k: v for k, v in row.items() if row["machine"] == usual or not _TIME.search(k)}
        for row in rows
    ]


def table(rows: list[Row], workloads: Sequence[str], figures: Sequence[str]) -> str:
    letters = _letters(rows)
    header = ["Workload", "Side", *figures, "Machine"]
    lines = [header, ["---"] * len(header)]
    for workload in workloads:
        if not (own := [row for row in rows if row["workload"] == workload]):
            raise ValueError(f"{FIGURES} has no row of {workload!r}.")
        for place, row in enumerate(_comparable(own)):
            cells = (_cell(row[name]) if name in row else "" for name in figures)
            lines.append([workload * (place == 0), row["side"], *cells, letters[row["machine"]]])
    return "".join(f"|{'|'.join(line)}|\n" for line in lines)


def page() -> str:
    """Give the page's text with the present tables."""
    rows, text = read(), PAGE.read_text("utf-8")
    text = _TABLE.sub(lambda m: m[1] + table(rows, m[2].split("; "), m[3].split("; ")), text)
    machines = "".join(f"- {letter}: {machine}.\n" for machine, letter in _letters(rows).items())
    return _MACHINES.sub(lambda m: m[1] + machines, text)


def draw_chart(file: Path) -> None:
    from matplotlib import pyplot as plt

    workload, x, y = _CHARTED
    figure, ax = plt.subplots(figsize=(6.4, 3.4), layout="constrained")
    for row in _comparable([row for row in read() if row["workload"] == workload]):
        if x in row:
            point = mean(_runs(row[x])), mean(_runs(row[y]))
            is_ours = row["side"].startswith("fitvision")
            colour, offset = ("#0072b2", -14) if is_ours else ("#d55e00", 7)
            ax.plot(*point, "o", color=colour)
            ax.annotate(row["side"], point, (0, offset), textcoords="offset points", ha="center")
    ax.set(xscale="log", xlim=(8, 1500), ylim=(0.4, 0.8), title=workload, ylabel=y)
    ax.set_xlabel("milliseconds an image, on one core")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.grid(alpha=0.3)
    figure.savefig(file, dpi=110)


def draw_time_chart(file: Path) -> None:
    from matplotlib import pyplot as plt

    figure, axes = plt.subplots(1, len(_TIMED), figsize=(8, 3), layout="constrained")
    for ax, (workload, score) in zip(axes, _TIMED.items(), strict=True):
        rows = [row for row in read() if row["workload"] == workload]
        points = {row["side"]: (mean(row["seconds"]), mean(row[score])) for row in rows}
        ax.plot(*zip(*sorted(points.values()), strict=True), "o-", color="#0072b2")
        ax.annotate(
            "no limit", points["no limit"], (0, -14), textcoords="offset points", ha="center"
        )
        ax.set(xscale="log", title=workload.removesuffix(", by time"), ylabel=score)
        ax.set_xlabel("seconds to fit, on one core")
        ax.set_xticks([30, 100, 300, 1000], ["30", "100", "300", "1,000"])
        ax.minorticks_off()
        ax.set(xlim=(20, 1200), ylim=(0.6, 0.9))
        ax.grid(alpha=0.3)
    figure.savefig(file, dpi=110)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
    draw_chart(PAGE.with_name("images") / "accuracy_and_time.png")
    draw_time_chart(PAGE.with_name("images") / "score_and_time.png")
