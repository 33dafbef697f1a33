"""Passes over a finished symmetric matrix, a block of columns to a task."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
from scipy.sparse import issparse

from distmmf.jobs.job import Job, run_job
from distmmf.runtime import progress, require_memory, workspace
from distmmf.runtime.memory import panel_budget
from distmmf.sources import Panels, Source, check_absent_chunks, open_panels
from distmmf.sources.arrays import ArraySource
from distmmf.sources.protocol import spans
from distmmf.sources.sparse import SparseSource, in_memory

T = TypeVar("T")
Sums = tuple[np.ndarray, ...]
Pass = Callable[..., Sums]
"""`(label, function, *shared)`: the sum of `function(column_numbers, columns, *shared)` over the whole matrix."""

SPARSE_TASKS = 128
_HELD_BYTES = 2**30
_CONVERTED_ENTRIES = 2**16
_SECONDS_BETWEEN_LINES = 30


class Stream:
    """A prepared source in blocks of columns: dense ones as C-contiguous arrays, sparse ones in CSC form.

    The blocks, and the order of every sum, follow from the source alone, unless memory forces narrower panels.
    `working_bytes` is what a task needs beside its block. Dense columns come in their own order; sparse ones in
    the order that `sparse_order` gives, if there is one.
    """

    def __init__(
        self,
        source: Source,
        job: Job,
        working_bytes: int = 0,
        sparse_order: Callable[[], np.ndarray] | None = None,
    ) -> None:
        self._job = job
        size, memory = source.shape[0], job.runner.memory
        remedy = "raise the memory limit (--memory-limit), or use fewer workers or threads"
        require_memory(working_bytes, panel_budget(memory), f"A pass over {size:,} rows", remedy)
        self._reader: Source | Panels
        self._numbers = np.arange(size)
        if source.is_sparse:
            if sparse_order is not None:
                self._numbers, whole = sparse_order(), in_memory(source)
                source = whole.with_matrix(whole.matrix[self._numbers]).prepare(job)
            self._reader, self.by_rows = source, True
            self._blocks = spans(size, max(1024, -(-size // SPARSE_TASKS)))
        else:
            self._reader = open_panels(
                source, job, min(panel_budget(memory), int(0.8 * memory) - working_bytes)
            )
            self.by_rows = self._reader.transposed
            self._blocks = [slice(*bounds) for bounds in self._reader.bounds]

    def total(self, label: str, function: Callable[..., Sums], *shared: Any) -> Sums:
        """A `Pass` on the job's workers."""
        blocks = [(index, span, self._numbers[span]) for index, span in enumerate(self._blocks)]
        return self._job.runner.reduce(label, _visit, blocks, _add, self._reader, function, *shared)


def pass_in_memory(matrix: np.ndarray) -> Pass:
    """A `Pass` over an array, on this thread."""
    matrix = np.ascontiguousarray(matrix)
    return lambda _, function, *shared: function(np.arange(len(matrix)), matrix, *shared)


def _visit(
    block: tuple[int, slice, np.ndarray], reader: Any, function: Callable[..., Sums], *shared: Any
) -> Sums:
    index, span, numbers = block
    if isinstance(reader, Source):
        return function(numbers, reader.read_sparse(span).T, *shared)
    panel = reader.read(index, workspace((reader.size, reader.width), reader.dtype))
    return function(numbers, panel, *shared)


def _add(earlier: Sums, later: Sums) -> Sums:
    return tuple(a + b for a, b in zip(earlier, later, strict=True))


@contextmanager
def as_one_step(label: str) -> Iterator[None]:
    """Show the many passes of an iteration as one step, with a line now and then."""
    passes, logged = 0, time.monotonic()

    @contextmanager
    def count_pass(_label: str, _tasks: int) -> Iterator[progress.Advance]:
        nonlocal passes, logged
        yield lambda: None
        passes += 1
        if time.monotonic() - logged > _SECONDS_BETWEEN_LINES:
            logged = time.monotonic()
            progress.log.info("%s: %d passes so far", label, passes)

    with progress.display.get()(label, 1):
        token = progress.display.set(count_pass)
        try:
            yield
        finally:
            progress.display.reset(token)


def multiplier(source: Source, job: Job, label: str) -> Callable[[np.ndarray], np.ndarray]:
    """`x ↦ C x` for (m, n) blocks, in float64. On threads, a matrix that fits with ease is read only once."""
    if job.runner.in_process:
        everything = slice(0, source.shape[0])
        if isinstance(source, SparseSource):
            return source.matrix.dot
        if isinstance(source, ArraySource) and source.array.dtype == np.float64 and source.array.flags.forc:
            return source.array.dot
        if not source.is_sparse and 8 * source.shape[0] ** 2 <= min(_HELD_BYTES, job.runner.memory // 4):
            return source.read(everything, everything).astype(np.float64, copy=False).dot
    stream = Stream(source, job)
    return lambda x: stream.total(label, _multiply, x, stream.by_rows)[0]


def _multiply(numbers: np.ndarray, columns: Any, x: np.ndarray, by_rows: bool) -> Sums:
    """Rows stay rows: a matrix that is symmetric only within rounding must not be taken for its transpose."""
    product, own = np.zeros(x.shape), slice(numbers[0], numbers[-1] + 1)
    if issparse(columns):
        product[own] = columns.T @ x
        return (product,)
    for band in spans(len(x), max(1, _CONVERTED_ENTRIES // columns.shape[1])):
        entries = columns[band].astype(np.float64, copy=False)
        if by_rows:
            product[own] += entries.T @ x[band]
        else:
            product[band] = entries @ x[own]
    return (product,)


def run_on_matrix(body: Callable[[Source, Job], T], source: Source, **cluster: Any) -> T:
    """Run a job that stores nothing on an opened matrix, which must be whole and must not change meanwhile."""
    check_absent_chunks(source, source.allow_absent)

    return run_job(lambda job: body(source.prepare(job), job), input_bytes=source.nbytes, **cluster)
