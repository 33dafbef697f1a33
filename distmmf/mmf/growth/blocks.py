"""Parts of a grown matrix as sources, and a matrix put together from its parts."""

from __future__ import annotations

import numpy as np
from scipy.sparse import block_array

from distmmf.jobs.job import Job
from distmmf.sources import Source
from distmmf.sources.arrays import ArraySource
from distmmf.sources.passes import Strip, StripPasses
from distmmf.sources.sparse import SparseSource, in_memory
from distmmf.sources.views import View

HELD_SHARE = 1 / 4
"""New rows stay in memory if they take up to this share of a task's."""


def read_once(strip: Source, job: Job) -> Source:
    """New rows in memory, if they fit and the tasks run in this process. An insert goes over them three times."""
    is_too_large = strip.nbytes > HELD_SHARE * job.runner.memory
    if strip.is_sparse or isinstance(strip, ArraySource) or is_too_large or not job.runner.in_process:
        return strip
    values = np.empty(strip.shape, strip.dtype)

    def fill(columns: Strip) -> None:
        values[:, columns.span] = columns.read()

    StripPasses(job, strip, axis=1).map("Reading the new rows", fill)
    described = {name: getattr(strip, name) for name in ("row_labels", "column_labels", "stored_dtype")}
    return ArraySource(values, strip.name).replace(**described)


def window(source: Source, rows: slice, columns: slice) -> Source:
    """A block of a prepared source. A sparse one stays sparse."""
    if source.is_sparse:
        return SparseSource(source.read_sparse(rows)[:, columns], source.name)
    return _Window(source, rows, columns)


def with_corner(strip: Source, corner: Source) -> Source:
    """New rows with `corner` in place of their last columns."""
    if strip.is_sparse:
        old = in_memory(strip).matrix[:, : strip.shape[1] - corner.shape[1]]
        return SparseSource(block_array([[old, in_memory(corner).matrix]]), strip.name)
    return _WithCorner(strip, corner)


def bordered(old: Source, strip: Source) -> Source:
    """A matrix in memory with new rows below it, and their mirror image beside it.

    Its parts were checked, each by the rounding of its own dtype, so it is made exactly symmetric.
    """
    size = old.shape[0]
    if old.is_sparse:
        new = in_memory(strip).matrix
        half = block_array([[in_memory(old).matrix, new[:, :size].T], [new[:, :size], new[:, size:]]]) / 2
        return SparseSource(half + half.T, strip.name)
    entries, rows = (part.read(slice(None), slice(None)) for part in (old, strip))
    half = np.block([[entries, rows[:, :size].T], [rows]]) / 2
    return ArraySource(half + half.T, strip.name)


class _Window(View):
    def __init__(self, base: Source, rows: slice, columns: slice) -> None:
        super().__init__(base, rows, columns)
        self.shape, self._corner = (
            (rows.stop - rows.start, columns.stop - columns.start),
            (rows.start, columns.start),
        )
        self.row_labels = None if base.row_labels is None else base.row_labels[rows]
        self.column_labels = None if base.column_labels is None else base.column_labels[columns]

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        top, left = self._corner
        return self.base.read(
            slice(top + rows.start, top + rows.stop), slice(left + columns.start, left + columns.stop), out
        )


class _WithCorner(View):
    def __init__(self, base: Source, corner: Source) -> None:
        super().__init__(base, "corner")
        self._corner = corner

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        self.base.read(rows, columns, out)
        first = self.shape[1] - self._corner.shape[1]
        if columns.stop > first:
            inside = slice(max(columns.start - first, 0), columns.stop - first)
            out[:, max(first - columns.start, 0) :] = self._corner.read(rows, inside)
        return out
