"""Tables whose rows must be decoded in order, as those of text and Parquet must.

Opening one finds only its shape and labels. The workers of a job then decode it once, into scratch.
"""

from __future__ import annotations

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise, product
from math import ceil
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from distmmf.runtime import workspace
from distmmf.runtime.memory import core_count
from distmmf.sources.protocol import Source, spans
from distmmf.sources.staging import BLOCK_BYTES, Block, ScratchCopy, block_shape

if TYPE_CHECKING:
    from distmmf.jobs.job import Job

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS, _LEAST_COLUMNS = 4, 8


class Streamed(Source):
    """Rows that can be decoded only onwards from one of the rows `starts`."""

    starts: np.ndarray
    most_columns: int | None = None
    """How many columns to decode at once, where each is stored by itself and needs buffers of its own."""

    @abstractmethod
    def is_in_reach(self) -> bool:
        """Whether this process finds the file that was opened. It may raise an error if it finds none."""

    @abstractmethod
    def strips(self, rows: slice, columns: np.ndarray) -> Iterator[np.ndarray]:
        """These rows and columns, a few rows at a time."""

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)

        def fill(task: Block) -> None:
            (run, band), top = task, task[0].start - rows.start
            for strip in self.strips(run, np.arange(band.start, band.stop)):
                out[top : top + len(strip), band.start - columns.start : band.stop - columns.start] = strip
                top += len(strip)

        # A block of a job is read by a task, which has only one thread.
        is_large = out.nbytes > 2 * BLOCK_BYTES
        runs = self._runs(rows, 1) if is_large else [rows]
        width = self._width(columns.stop - columns.start, _thread_count() / len(runs) if is_large else 1)
        bands = [
            slice(left, min(left + width, columns.stop)) for left in range(columns.start, columns.stop, width)
        ]
        if out.size:
            deque((read_ahead if is_large else map)(fill, product(runs, bands)), maxlen=0)
        return out

    def prepare(self, job: Job) -> Source:
        height = block_shape(self.shape, self.chunks, self.dtype.itemsize)[0]
        runs = self._runs(slice(0, self.shape[0]), height)
        width = self._width(self.shape[1], _MOST_THREADS / len(runs))
        copy = ScratchCopy(self, job, self.fingerprint(), (height, width))
        tasks, label = list(product(runs, spans(self.shape[1], width))), f"Reading {self.name}"
        job.require_scratch(self.nbytes)
        if all(answer is True for answer in job.runner.everywhere(self.is_in_reach).values()):
            job.step(f"parse-{copy.fingerprint()}", label, _copy_rows, tasks, self, copy)
            return copy
        # The workers do not see the files that this process sees.
        with job.runner.timed(label, len(tasks)) as advance:
            for _ in read_ahead(lambda task: _copy_rows(task, self, copy), tasks):
                advance()
        return copy

    def _width(self, columns: int, shares: float) -> int:
        """How many of these columns one task takes, if the format lets several share them."""
        if self.most_columns is None:
            return max(columns, 1)
        return min(self.most_columns, max(_LEAST_COLUMNS, ceil(columns / ceil(shares))))

    def _runs(self, rows: slice, height: int) -> list[slice]:
        """Runs of whole blocks of this height, each of which begins soon after a start."""
        cuts = np.unique(-(-self.starts // height) * height)
        inside = cuts[(rows.start < cuts) & (cuts < rows.stop)].tolist()
        return [slice(*ends) for ends in pairwise([rows.start, *inside, rows.stop])]


def read_ahead(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map` on a few threads, which holds only a few results at a time."""
    threads = _thread_count()
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        yield from (result.result() for result in pending)


def _thread_count() -> int:
    return min(core_count(), _MOST_THREADS)


def _copy_rows(task: Block, source: Streamed, copy: ScratchCopy) -> dict[str, np.ndarray]:
    rows, columns = task
    width = columns.stop - columns.start
    strips, rest = source.strips(rows, np.arange(columns.start, columns.stop)), np.empty((0, width))
    for band in spans(rows.stop - rows.start, copy.chunks[0]):
        block, filled = workspace((band.stop - band.start, width), source.dtype), 0
        while filled < len(block):
            rest = rest if len(rest) else next(strips)
            taken, rest = rest[: len(block) - filled], rest[len(block) - filled :]
            block[filled : filled + len(taken)] = taken
            filled += len(taken)
        copy.write((slice(rows.start + band.start, rows.start + band.stop), columns), block)
    return {}
