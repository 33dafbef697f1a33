"""Jobs that only read a matrix: how they start, pass over its columns, and show their progress."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np

from distmmf.jobs.job import Job, run_job
from distmmf.jobs.records import Arrays
from distmmf.runtime import progress, require_memory, workspace
from distmmf.runtime.memory import panel_budget
from distmmf.sources import Source, check_absent_chunks
from distmmf.sources.passes import Passes, Strip, StripPasses
from distmmf.sources.sparse import in_memory
from distmmf.sources.views import transpose_into

T = TypeVar("T")
Sums = tuple[np.ndarray, ...]
Pass = Callable[..., Sums]
"""`(label, function, *shared)`: the sum of `function(column_numbers, columns, *shared)` over the whole matrix."""

SPARSE_TASKS = 128
_SECONDS_BETWEEN_LINES = 30


class ColumnPasses:
    """A prepared symmetric source in blocks of columns: dense ones as C-contiguous arrays, sparse ones in CSC form.

    Both methods call `function(column_numbers, columns, *shared)`, which may use `working_bytes` beside its block.
    Dense columns come in their own order; sparse ones in the order that `sparse_order` gives, if there is one.
    """

    def __init__(
        self,
        source: Source,
        job: Job,
        working_bytes: int = 0,
        sparse_order: Callable[[], np.ndarray] | None = None,
    ) -> None:
        size = source.shape[0]
        remedy = "raise the memory limit (--memory-limit), or use fewer workers or threads"
        require_memory(working_bytes, panel_budget(job.runner.memory), f"A pass over {size:,} rows", remedy)
        self._passes: Passes
        self._visit: Callable[..., Any]
        if source.is_sparse:
            order = None
            if sparse_order is not None:
                order, whole = sparse_order(), in_memory(source)
                source = whole.with_matrix(whole.matrix[order]).prepare(job)
            self._passes = StripPasses(job, source, length=max(1024, -(-size // SPARSE_TASKS)))
            self._visit = partial(_visit_sparse, order)
        else:
            # By symmetry rows serve as columns, and a few rows are the cheaper to read, unless the chunks are tall.
            axis = int(source.chunks[0] > source.chunks[1])
            self._passes = Passes(job, source, axis, added_bytes=size * source.dtype.itemsize)
            self._visit = partial(_visit_dense, axis)

    def map(self, label: str, function: Callable[..., Arrays], *shared: Any) -> list[Arrays]:
        """Each block's own result, with a checkpoint for each."""
        return self._passes.step(label, label, self._visit, function, *shared)

    def total(self, label: str, function: Callable[..., Sums], *shared: Any) -> Sums:
        """A `Pass` on the job's workers."""
        named = partial(_named, function)
        return tuple(self._passes.reduce(label, label, dict, self._visit, _add, named, *shared).values())


def pass_in_memory(matrix: np.ndarray) -> Pass:
    """A `Pass` over an array, on this thread."""
    matrix = np.ascontiguousarray(matrix)
    return lambda _, function, *shared: function(np.arange(len(matrix)), matrix, *shared)


def _visit_sparse(order: np.ndarray | None, strip: Strip, function: Callable[..., T], *shared: Any) -> T:
    numbers = np.arange(strip.span.start, strip.span.stop) if order is None else order[strip.span]
    return function(numbers, strip.source.read_sparse(strip.span).T, *shared)


def _visit_dense(
    axis: int, block: np.ndarray, origin: tuple[int, int], function: Callable[..., T], *shared: Any
) -> T:
    columns = block
    if axis == 0:
        transpose_into(block, columns := workspace(block.shape[::-1], block.dtype))
    return function(origin[axis] + np.arange(columns.shape[1]), columns, *shared)


def _named(function: Callable[..., Sums], *arguments: Any) -> Arrays:
    return {str(place): part for place, part in enumerate(function(*arguments))}


def _add(earlier: Arrays, later: Arrays) -> Arrays:
    return {key: earlier[key] + later[key] for key in earlier}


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


def run_on_matrix(body: Callable[[Source, Job], T], source: Source, **cluster: Any) -> T:
    """Run a job that stores nothing on an opened matrix, which must be whole and must not change meanwhile."""
    check_absent_chunks(source)

    return run_job(lambda job: body(source.prepare(job), job), input_bytes=source.nbytes, **cluster)
