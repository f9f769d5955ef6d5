"""Showing how `fit` is doing: a bar on a terminal, and plain lines elsewhere."""

import sys
from collections.abc import Mapping
from datetime import timedelta
from time import monotonic
from typing import Any

_BAR_SECONDS, _LINE_SECONDS = 0.1, 30.0  # a bar should look live, and a log stay short


class ProgressDisplay:
    """Writes to standard error. `batch` is cheap to call, since it seldom draws anything."""

    def __init__(self, epochs: int, batches: int | None, shown: bool) -> None:
        self._epochs, self._batches, self._shown = epochs, batches, shown
        self._bar: Any = None
        self._interval = _LINE_SECONDS
        if shown and sys.stderr.isatty():
            self._bar, self._interval = _start_bar(), _BAR_SECONDS
        self.begin(0)

    def begin(self, epoch: int) -> None:
        self._epoch, self._rows, self._done = epoch, 0, 0
        self._start = self._last = monotonic()
        self._due = self._start + self._interval if self._shown else float("inf")

    def batch(self, batch: int, rows: int, mean_loss: float) -> None:
        self._rows += rows
        self._done += 1
        self._last = monotonic()
        if self._last < self._due:
            return
        self._due = self._last + self._interval
        text = f"batch {batch}/{self._batches or '?'}  loss {mean_loss:.4g}  {self._rate()}"
        text += self._time_left(batch)
        if self._bar is None:
            print(f"{self._title()}  {text}", file=sys.stderr, flush=True)
        else:
            fields = {"description": self._title(), "completed": batch, "total": self._batches}
            self._bar.update(self._bar.task_ids[0], text=text, refresh=True, **fields)

    def end(self, batches: int, record: Mapping[str, float]) -> None:
        self._batches = batches
        if not self._shown:
            return
        values = "  ".join(f"{name} {value:.4g}" for name, value in record.items())
        line = f"{self._title()}  {values}  {self._rate()}{self._time_left(batches)}"
        if self._bar is None:
            print(line, file=sys.stderr, flush=True)
        else:
            self._bar.console.print(line, markup=False, highlight=False, soft_wrap=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()

    def _title(self) -> str:
        return f"epoch {self._epoch}/{self._epochs}"

    def _rate(self) -> str:
        return f"{self._rows / max(self._last - self._start, 1e-9):,.0f} rows/s"

    def _time_left(self, batch: int) -> str:
        if not self._batches or not self._done:
            return ""
        left = max((self._epochs - self._epoch + 1) * self._batches - batch, 0)
        seconds = min(left * (self._last - self._start) / self._done, 1e9)
        return f"  {timedelta(seconds=round(seconds))} left"


def _start_bar() -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    bar = Progress(
        TextColumn("{task.description}"),
        BarColumn(bar_width=None),
        TextColumn("{task.fields[text]}"),
        console=Console(stderr=True),
        auto_refresh=False,  # its thread would take a core from the step
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    )
    bar.add_task("compiling", total=None, text="")
    bar.start()
    return bar
