"""Passes over a table on a job's workers, which pick up where an interrupted job left off."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from distmmf.jobs.job import Job
from distmmf.ppca.plan import plan_reading
from distmmf.sources import Source
from distmmf.sources.protocol import spans
from distmmf.sources.staging import copy_to_scratch, read_reused
from distmmf.sources.views import Transposed

Arrays = TypeVar("Arrays", bound=Any)
"""A NamedTuple of arrays."""

_BLOCKS_IN_A_TASK = 8
_TASKS_IN_A_ROUND = 32


@dataclass(frozen=True)
class _Work:
    """What a task does to each of its blocks."""

    source: Source
    axis: int
    function: Callable[..., Any]
    shared: tuple[Any, ...]
    takes_sparse: bool = False

    def __call__(self, span: slice) -> Any:
        whole = slice(0, self.source.shape[1 - self.axis])
        rows, columns = (span, whole) if self.axis == 0 else (whole, span)
        block = read_reused(self.source, rows, columns)
        return self.function(block, (rows.start, columns.start), *self.shared)


class Passes:
    """Blocks of whole rows (axis 0) or whole columns (axis 1) of a prepared source, from `first` on."""

    def __init__(self, job: Job, source: Source, axis: int = 0, first: int = 0, added_bytes: int = 0) -> None:
        reading = plan_reading(source, axis, job.runner.memory, added_bytes)
        if reading.rechunk:
            job.require_scratch(source.nbytes)
            # A staged copy is tiled along its columns.
            flip = Transposed if axis == 0 else lambda same: same
            source = flip(copy_to_scratch(flip(source), job, tile_width=reading.length))
        self.job, self.source, self.axis = job, source, axis
        self.length, self._first = reading.length, first

    def map(self, label: str, function: Callable[..., Any], *shared: Any) -> list[Any]:
        """`function(block, origin, *shared)` of each block, where `origin` is its first row and column."""
        work = _Work(self.source, self.axis, function, shared)
        results = self.job.runner.map(label, _map_blocks, self._tasks(self._first), work)
        return [result for task in results for result in task]

    def reduce(
        self,
        name: str,
        label: str,
        kind: type[Arrays],
        function: Callable[..., Arrays],
        combine: Callable[[Arrays, Arrays], Arrays],
        *shared: Any,
        takes_sparse: bool = False,
    ) -> Arrays:
        """Combine what `map` would return. A long pass goes in rounds, and saves its total after each.

        With `takes_sparse`, rows of a sparse source that have no gaps come as a CSR array.
        """
        work = _Work(self.source, self.axis, function, shared, takes_sparse)
        scratch, name = self.job.scratch, f"partial/{name}."
        total, done = None, self._first
        if scratch.exists(name):
            saved = self._resume(name)
            done, total = int(saved.pop("done")), kind(**saved)
        tasks = self._tasks(done)
        rounds = spans(len(tasks), max(_TASKS_IN_A_ROUND, 4 * self.job.runner.slots))
        for each in rounds:
            part = self.job.runner.reduce(label, _reduce_blocks, tasks[each], combine, work, combine)
            total = part if total is None else combine(total, part)
            if each.stop < len(tasks):
                scratch.write(name, total._asdict() | {"done": np.asarray(tasks[each.stop][0].start)})
        assert total is not None
        if len(rounds) > 1:
            scratch.remove(name)
        return total

    def once(self, name: str, kind: type[Arrays], compute: Callable[[], Arrays]) -> Arrays:
        """What `compute` returns, or returned before the job was interrupted."""
        return kind(**self.job.checkpoint(name, lambda: compute()._asdict()))

    def iterate(
        self,
        name: str,
        kind: type[Arrays],
        start: Callable[[], Arrays],
        advance: Callable[[Arrays], Arrays],
        is_final: Callable[[Arrays], bool],
    ) -> Arrays:
        """Advance a state until it is final. Only the latest is kept, so scratch does not grow."""
        name = f"states/{name}"
        state = kind(**self._resume(name)) if self.job.scratch.exists(name) else start()
        while not is_final(state):
            state = advance(state)
            self.job.scratch.write(name, state._asdict())
        return state

    def _resume(self, name: str) -> dict[str, np.ndarray]:
        self.job.resumed_tasks += 1
        return self.job.scratch.read_all(name)

    def _tasks(self, first: int) -> list[list[slice]]:
        blocks = spans(self.source.shape[self.axis], self.length)
        size = min(_BLOCKS_IN_A_TASK, max(1, len(blocks) // _TASKS_IN_A_ROUND))
        blocks = [slice(max(block.start, first), block.stop) for block in blocks if block.stop > first]
        return [blocks[task] for task in spans(len(blocks), size)]


def _map_blocks(task: list[slice], work: _Work) -> list[Any]:
    return list(map(work, task))


def _reduce_blocks(task: list[slice], work: _Work, combine: Callable[..., Any]) -> Any:
    if work.takes_sparse and work.source.is_sparse:
        rows = work.source.read_sparse(slice(task[0].start, task[-1].stop))
        if np.isfinite(rows.data).all():
            return work.function(rows, (task[0].start, 0), *work.shared)
    return functools.reduce(combine, map(work, task))


def add(first: Arrays, second: Arrays) -> Arrays:
    """Combine sums, field by field."""
    return type(first)(*(np.asarray(a + b) for a, b in zip(first, second, strict=True)))
