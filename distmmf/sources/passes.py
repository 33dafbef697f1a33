"""The one pass over a source's blocks, on a job's workers. It picks up where an interrupted job left off."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from distmmf.jobs.job import Job
from distmmf.jobs.records import Arrays
from distmmf.sources.protocol import Source, spans
from distmmf.sources.staging import BLOCK_BYTES, copy_to_scratch, preferred_width, read_reused
from distmmf.sources.views import Transposed

T = TypeVar("T")

_LEAST_BLOCK_BYTES = 2 << 20
_TALLEST_STRIP_BYTES = 256 << 20
_TILE_BYTES = 8 << 20
_WIDEST_SQUARED = 2048
"""Up to this width, a block's result may be a width × width matrix, which a tall block makes worth merging."""
_BLOCKS_IN_A_TASK = 8
_LEAST_TASKS = 32


@dataclass(frozen=True)
class Reading:
    """How one axis of a table is cut into blocks of whole rows, or whole columns."""

    length: int
    """Rows, or columns, in a block."""
    rechunk: bool
    """Whether one pass first copies the table to scratch, because its chunks are too long for a block."""
    task_bytes: int


def plan_reading(source: Source, axis: int, memory: int, added_bytes: int = 0) -> Reading:
    """Blocks of whole chunks along `axis`. The caller allocates `added_bytes` for each row or column."""
    size, across = source.shape[axis], source.shape[1 - axis]
    chunks = (1, 1) if getattr(source, "reads_part_of_a_chunk", False) else source.chunks
    step, chunk_across = min(chunks[axis], size), min(chunks[1 - axis], across)
    line_bytes = across * source.dtype.itemsize + added_bytes
    # Enough blocks to share out, each long enough to outweigh the merging of its result.
    wanted = min(BLOCK_BYTES, max(_LEAST_BLOCK_BYTES, size * line_bytes // 8)) // line_bytes
    least = 16 * across if across <= _WIDEST_SQUARED else 256
    wanted = max(wanted, min(least, _TALLEST_STRIP_BYTES // line_bytes))
    wanted = min(size, max(1, min(wanted, memory // 8 // line_bytes)))
    rechunk = chunk_across < across and step * line_bytes > min(memory // 4, _TALLEST_STRIP_BYTES)
    length = wanted if rechunk else min(size, step * max(1, wanted // step))
    decoding = 2 * step * chunk_across * source.dtype.itemsize
    if rechunk:
        decoding = 3 * max(decoding // 2, BLOCK_BYTES)
    return Reading(length, rechunk, length * line_bytes + decoding + _TILE_BYTES)


@dataclass(frozen=True)
class Strip:
    """Whole rows (axis 0) or whole columns (axis 1) of a source, which are read only on request."""

    source: Source
    axis: int
    span: slice

    def read(self, across: slice | None = None) -> np.ndarray:
        """The strip or a part of it, in a workspace, and as it lies in the source (never transposed)."""
        across = across or slice(0, self.source.shape[1 - self.axis])
        return read_reused(self.source, *((self.span, across) if self.axis == 0 else (across, self.span)))

    def tiles(
        self, start: int = 0, stop: int | None = None, nbytes: int = _TILE_BYTES
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Each part from `start` to `stop` with its entries, in whole chunks of about `nbytes` in all."""
        chunk = self.source.chunks[1 - self.axis]
        line_bytes = (self.span.stop - self.span.start) * self.source.dtype.itemsize
        width = chunk * max(1, nbytes // (chunk * line_bytes))
        for part in _cut(slice(start, self.source.shape[1 - self.axis] if stop is None else stop), width):
            yield part, self.read(part)


class Passes:
    """Blocks of whole rows (axis 0) or whole columns (axis 1) of a prepared source, from `first` on.

    Each method calls `function(block, origin, *shared)`, where `origin` is the block's first row and column.
    The function may allocate `added_bytes` for each of the block's rows or columns.
    """

    def __init__(self, job: Job, source: Source, axis: int = 0, first: int = 0, added_bytes: int = 0) -> None:
        reading = plan_reading(source, axis, job.runner.memory, added_bytes)
        if reading.rechunk:
            job.require_scratch(source.nbytes)
            # A copy is tiled along its columns.
            flip = Transposed if axis == 0 else lambda same: same
            source = flip(copy_to_scratch(flip(source), job, tile_width=reading.length))
        self.job, self.source, self.axis = job, source, axis
        self.length, self._first = reading.length, first

    @property
    def spans(self) -> list[slice]:
        """The rows, or columns, of each block."""
        return _cut(slice(self._first, self.source.shape[self.axis]), self.length)

    def map(self, label: str, function: Callable[..., T], *shared: Any) -> list[T]:
        """The result of each block."""
        return self.job.runner.map(label, self._work(function, shared), self.spans)

    def stream(self, label: str, function: Callable[..., T], *shared: Any) -> Generator[T]:
        """The result of each block in turn, of which only a few are held at a time."""
        return self.job.runner.stream(label, self._work(function, shared), self.spans)

    def step(self, name: str, label: str, function: Callable[..., Arrays], *shared: Any) -> list[Arrays]:
        """The result of each block, with a checkpoint for each; see `Job.step`."""
        return self.job.step(name, label, self._work(function, shared), self.spans)

    def reduce(
        self,
        name: str,
        label: str,
        kind: Callable[..., T],
        function: Callable[..., T],
        combine: Callable[[T, T], T],
        *shared: Any,
        takes_sparse: bool = False,
    ) -> T:
        """The blocks' results, combined in order; see `Job.fold`.

        With `takes_sparse`, rows of a sparse source that have no gaps come as a CSR array.
        """
        size = self.source.shape[self.axis]
        blocks = min(_BLOCKS_IN_A_TASK, max(1, len(spans(size, self.length)) // _LEAST_TASKS))
        tasks = _cut(slice(self._first, size), blocks * self.length)
        work = self._work(function, shared)
        return self.job.fold(
            name, label, _reduce, tasks, combine, work, self.length, combine, takes_sparse, kind=kind
        )

    def _work(self, function: Callable[..., Any], shared: tuple[Any, ...]) -> _OnStrip:
        return _OnBlock(self.source, self.axis, function, shared)


class StripPasses(Passes):
    """Passes for a matrix whose rows may be too long to hold: each method calls `function(strip, *shared)`.

    A strip is whole chunks, about `length` rows or columns. Neither the strips nor their tiles depend on the
    memory limit, so sums come out the same and checkpoints stay good, and nothing is ever copied to scratch.
    """

    def __init__(
        self, job: Job, source: Source, axis: int = 0, first: int = 0, length: int | None = None
    ) -> None:
        chunk = 1 if getattr(source, "reads_part_of_a_chunk", False) else source.chunks[axis]
        self.job, self.source, self.axis, self._first = job, source, axis, first
        self.length = chunk * max(1, round((length or preferred_width(source.shape[axis])) / chunk))

    def _work(self, function: Callable[..., Any], shared: tuple[Any, ...]) -> _OnStrip:
        return _OnStrip(self.source, self.axis, function, shared)


@dataclass(frozen=True)
class _OnStrip:
    source: Source
    axis: int
    function: Callable[..., Any]
    shared: tuple[Any, ...]

    def __call__(self, span: slice) -> Any:
        return self.function(Strip(self.source, self.axis, span), *self.shared)


class _OnBlock(_OnStrip):
    def __call__(self, span: slice) -> Any:
        origin = (span.start, 0) if self.axis == 0 else (0, span.start)
        return self.function(Strip(self.source, self.axis, span).read(), origin, *self.shared)


def _reduce(task: slice, work: _OnStrip, length: int, combine: Callable[..., Any], takes_sparse: bool) -> Any:
    if takes_sparse and work.source.is_sparse:
        rows = work.source.read_sparse(task)
        if np.isfinite(rows.data).all():
            return work.function(rows, (task.start, 0), *work.shared)
    return functools.reduce(combine, map(work, _cut(task, length)))


def _cut(span: slice, length: int) -> list[slice]:
    """A span, cut at the multiples of `length`."""
    starts = range(span.start - span.start % length, span.stop, length) if span.start < span.stop else ()
    return [slice(max(start, span.start), min(start + length, span.stop)) for start in starts]


def add(first: Any, second: Any) -> Any:
    """Combine two NamedTuples of sums, field by field."""
    return type(first)(*(np.asarray(a + b) for a, b in zip(first, second, strict=True)))
