"""Standard error: progress bars on a terminal, plain timestamped lines anywhere else."""

import logging
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from distmmf.runtime import progress
from distmmf.store import redact

timings: defaultdict[str, float] = defaultdict(float)
"""Seconds by step, over all the jobs of this command."""


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # While a bar is showing, rich stands in for sys.stderr and prints above the bar.
        print(redact(self.format(record)), file=sys.stderr, flush=True)


@contextmanager
def _bar(label: str, total: int) -> Iterator[progress.Advance]:
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        bars.TimeRemainingColumn(),
    )
    with (
        progress.log_lines(label, total),
        bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar,
    ):
        task = bar.add_task(label, total=total)
        yield lambda: bar.advance(task)


@contextmanager
def showing(level: str) -> Iterator[None]:
    """Send the log and the progress of jobs to standard error."""
    on_terminal = sys.stderr.isatty()
    handler = _Handler()
    layout = "%(message)s" if on_terminal else "%(asctime)s %(levelname)s %(message)s"
    handler.setFormatter(logging.Formatter(layout, "%Y-%m-%dT%H:%M:%S%z"))
    depth = 0

    @contextmanager
    def show_step(label: str, total: int) -> Iterator[progress.Advance]:
        nonlocal depth
        has_bar = on_terminal and depth == 0 and progress.log.isEnabledFor(logging.INFO)
        step_started = time.perf_counter()
        depth += 1
        try:
            with (_bar if has_bar else progress.log_lines)(label, total) as advance:
                yield advance
        finally:
            depth -= 1
        timings[label] += time.perf_counter() - step_started

    timings.clear()
    progress.log.addHandler(handler)
    progress.log.setLevel(level)
    token = progress.display.set(show_step)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: progress.log.warning("%s", message)
            yield
    finally:
        progress.display.reset(token)
        progress.log.setLevel(logging.NOTSET)
        progress.log.removeHandler(handler)
