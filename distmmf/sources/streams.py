"""Tables whose rows must be decoded in order, as those of text and Parquet must.

Opening one finds only its shape and labels. The workers of a job then decode it once, into scratch.
"""

from __future__ import annotations

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from distmmf.runtime import workspace
from distmmf.runtime.memory import core_count
from distmmf.sources.protocol import Source, spans
from distmmf.sources.staging import BLOCK_BYTES, ScratchCopy, block_shape

if TYPE_CHECKING:
    from distmmf.jobs.job import Job

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 4


class Streamed(Source):
    """Rows that can be decoded only onwards from one of the rows `starts`."""

    starts: np.ndarray

    @abstractmethod
    def is_in_reach(self) -> bool:
        """Whether this process finds the file that was opened. It may raise an error if it finds none."""

    @abstractmethod
    def strips(self, rows: slice, columns: np.ndarray) -> Iterator[np.ndarray]:
        """These rows and columns, a few rows at a time."""

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        wanted = np.arange(columns.start, columns.stop)

        def fill(run: slice) -> None:
            top = run.start - rows.start
            for strip in self.strips(run, wanted):
                out[top : top + len(strip)] = strip
                top += len(strip)

        if out.nbytes > 2 * BLOCK_BYTES:
            deque(read_ahead(fill, self._runs(rows, self.chunks[0])), maxlen=0)
        elif out.size:
            fill(rows)
        return out

    def prepare(self, job: Job) -> Source:
        block = block_shape(self.shape, self.chunks, self.dtype.itemsize)
        copy, label = ScratchCopy(self, job, self.fingerprint(), block), f"Reading {self.name}"
        runs = self._runs(slice(0, self.shape[0]), block[0])
        job.require_scratch(self.nbytes)
        if all(answer is True for answer in job.runner.everywhere(self.is_in_reach).values()):
            job.step(f"parse-{copy.fingerprint()}", label, _copy_rows, runs, self, copy)
            return copy
        # The workers do not see the files that this process sees.
        with job.runner.timed(label, len(runs)) as advance:
            for _ in read_ahead(lambda run: _copy_rows(run, self, copy), runs):
                advance()
        return copy

    def _runs(self, rows: slice, height: int) -> list[slice]:
        """Runs of whole blocks of this height, each of which begins soon after a start."""
        cuts = np.unique(-(-self.starts // height) * height)
        inside = cuts[(rows.start < cuts) & (cuts < rows.stop)].tolist()
        return [slice(*ends) for ends in pairwise([rows.start, *inside, rows.stop])]


def read_ahead(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map` on a few threads, which holds only a few results at a time."""
    threads = min(core_count(), _MOST_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        yield from (result.result() for result in pending)


def _copy_rows(rows: slice, source: Streamed, copy: ScratchCopy) -> dict[str, np.ndarray]:
    width = source.shape[1]
    strips, rest = source.strips(rows, np.arange(width)), np.empty((0, width))
    for band in spans(rows.stop - rows.start, copy.chunks[0]):
        block, filled = workspace((band.stop - band.start, width), source.dtype), 0
        while filled < len(block):
            rest = rest if len(rest) else next(strips)
            taken, rest = rest[: len(block) - filled], rest[len(block) - filled :]
            block[filled : filled + len(taken)] = taken
            filled += len(taken)
        copy.write((slice(rows.start + band.start, rows.start + band.stop), slice(0, width)), block)
    return {}
