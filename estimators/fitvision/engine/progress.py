"""Showing progress in a terminal, a notebook or a log file."""

from __future__ import annotations

import os
import sys
from time import monotonic
from typing import Any

from fitvision.engine.callbacks import Callback
from fitvision.engine.loop import Run


def _can_redraw() -> bool:
    """Tell a terminal or a notebook, where a line can be drawn again, from a log file."""
    stream = sys.stderr
    return stream is not None and (
        stream.isatty() or type(stream).__module__.startswith(("ipykernel", "google.colab"))
    )


def _bar(*items: Any, **options: Any) -> Any:
    """Make a text bar, which needs no widgets and survives in a saved notebook."""
    from tqdm import tqdm

    try:
        sized = all(os.get_terminal_size(sys.stderr.fileno()))
    except (OSError, ValueError):
        sized = False
    # tqdm draws nothing on a terminal that reports no rows, as a container's may.
    size = {"dynamic_ncols": True} if sized else {"ncols": 100, "nrows": 20}
    return tqdm(*items, file=sys.stderr, **size, **options)


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return (
        f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes > 59 else f"{minutes}:{rest:02}"
    )


class Progress(Callback):
    """Reports the loss, the speed and the time left, on standard error.

    A terminal or a notebook gets one bar. A log file gets a plain line every ten seconds and
    one at the end. With ``each_epoch``, every epoch leaves a line as well.
    """

    def __init__(self, unit: str, each_epoch: bool) -> None:
        self.unit, self.each_epoch = unit, each_epoch
        self._bar: Any = None

    def on_fit_start(self, run: Run) -> None:
        self._started = self._shown = monotonic()
        self._first_progress: float | None = None
        if _can_redraw():
            self._bar = _bar(total=1.0, bar_format="{percentage:3.0f}%|{bar}| {desc}")

    def on_step_end(self, run: Run) -> None:
        if self._first_progress is None:
            self._first_progress = run.progress
        if monotonic() - self._shown >= (10.0 if self._bar is None else 0.25):
            run.meter.read()
            self._show(run, keep=self._bar is None)

    def on_epoch_end(self, run: Run) -> None:
        if self.each_epoch or run.finished:
            self._show(run, keep=self.each_epoch or self._bar is None)

    def on_fit_end(self, run: Run) -> None:
        if self._bar is not None:
            self._bar.close()

    def _show(self, run: Run, *, keep: bool) -> None:
        self._shown = monotonic()
        text = self._describe(run)
        if self._bar is None:
            print(text, file=sys.stderr, flush=True)
            return
        self._bar.n = 1.0 if run.finished else run.progress
        self._bar.set_description_str(text)
        if keep:
            self._bar.write(text, file=sys.stderr)

    def _describe(self, run: Run) -> str:
        seconds = max(self._shown - self._started, 1e-9)
        row = {**(run.history[-1] if run.history else {}), **run.meter.means()}
        epoch = f"epoch {run.epoch + bool(run.batch)}"
        timed = run.clock.share_used() * run.total_steps > run.step
        parts = [epoch if timed else f"{epoch}/{run.first_epoch + run.epochs}"]
        parts += [f"{name} {row[name]:.4f}" for name in ("loss", "val_score") if name in row]
        parts.append(f"{run.n_seen / seconds:,.0f} {self.unit}/s")
        gained = run.progress - (self._first_progress or 0.0)
        if run.finished:
            parts.append(f"done in {_duration(seconds)}")
        elif gained > 0:
            parts.append(f"{_duration(seconds * (1 - run.progress) / gained)} left")
        return ", ".join(parts)


def with_bar(items: Any, total: int, label: str, shown: bool) -> Any:
    """Wrap a slow stage of the set-up in a bar, where a bar can be drawn."""
    if not (shown and _can_redraw()):
        return items
    return _bar(items, desc=label, total=total, delay=1.0, leave=False)
