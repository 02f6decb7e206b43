"""The suite's table, and its chart of score against time."""

from __future__ import annotations

import math
from pathlib import Path
from statistics import median
from typing import Any

Runs = list[dict[str, Any]]
Results = dict[str, dict[str, Runs]]  # by workload and side
_PEER_COLOURS = {"Lightning": "#cc79a7", "scikit-learn": "#e69f00"}


def _spread(runs: Runs, key: str, form: str) -> str:
    values = sorted(run[key] for run in runs if key in run)
    if not values:
        return ""
    span = f" ({values[0]:{form}} to {values[-1]:{form}})" if len(values) > 1 else ""
    return f"{median(values):{form}}{span}"


def _middle(runs: Runs, key: str) -> float:
    return median(run[key] for run in runs)


def _table(results: Results) -> list[str]:
    header = ["Workload", "Side", "Runs", "Score", "Seconds", "Speed-up", "Outside", "Of peak"]
    rows = [header, ["---"] * len(header)]
    for title, sides in results.items():
        peer = next(iter(sides.values()))
        for side, runs in sides.items():
            seconds = _middle(runs, "seconds")
            rows.append(
                [
                    title if runs is peer else "",
                    side,
                    str(len(runs)),
                    _spread(runs, "score", ".3f"),
                    _spread(runs, "seconds", ",.0f" if seconds >= 30 else ".1f"),
                    "" if runs is peer else f"{_middle(peer, 'seconds') / seconds:.1f}×",
                    *(
                        f"{_middle(runs, k):.0%}" if k in runs[0] else ""
                        for k in ("outside", "of_peak")
                    ),
                ]
            )
    return [f"| {' | '.join(row)} |" for row in rows]


def _chart(results: Results, file: Path) -> None:
    from matplotlib.figure import Figure

    n_rows = math.ceil(len(results) / 3)
    figure = Figure((10, 2.5 * n_rows + 0.3), layout="constrained")
    cells, marks = list(figure.subplots(n_rows, 3, squeeze=False).flat), {}
    for axes, (title, sides) in zip(cells, results.items(), strict=False):
        for side, runs in sides.items():
            ours = side.startswith("fitvision")
            name = "fitvision" if ours else side if side in _PEER_COLOURS else "the main peer"
            style = {"color": "#0072b2" if ours else _PEER_COLOURS.get(side, "#555555")}
            style["marker"] = "o" if ours else "s"
            axes.scatter(
                *([run[k] for run in runs] for k in ("seconds", "score")), s=12, alpha=0.4, **style
            )
            marks[name] = axes.scatter(
                _middle(runs, "seconds"), _middle(runs, "score"), s=55, **style
            )
        low, high = axes.get_ylim()
        room = max(0.15 * (high - low), 0.01)
        axes.set(
            xlabel="seconds", xlim=(0, 1.1 * axes.get_xlim()[1]), ylim=(low - room, high + room)
        )
        axes.set_title(f"{title}\nbeside {next(iter(sides))}", fontsize=9)
    for axes in cells[len(results) :]:
        axes.set_axis_off()
    figure.legend(marks.values(), marks, loc="outside upper center", ncols=len(marks))
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=80)


def write(folder: Path, results: Results, machine: dict[str, Any]) -> None:
    """Write ``results.md`` and ``images/results.png``."""
    if not results:
        return
    _chart(results, folder / "images" / "results.png")
    lines = [
        "# Benchmark results",
        "",
        "`benchmarks/suite.py` writes this page. [Benchmarks](benchmarks.md) gives the method.",
        "",
        "![Score against time for each workload; up and to the left is better](images/results.png)",
        "",
        "Figures are medians, with the range of the runs. A side's name says how much of the",
        "peer's time it was given. *Outside* is the share of the time that is not the network's",
        "passes and losses; *of peak* is its arithmetic over the whole fit, as a share of the",
        "matrix-multiply rate in the same number format.",
        "",
        *_table(results),
        "",
        "; ".join(f"{name}: {value}" for name, value in machine.items()) + ".",
    ]
    (folder / "results.md").write_text("\n".join(lines) + "\n", "utf-8")
