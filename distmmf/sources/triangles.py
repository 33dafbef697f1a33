"""Symmetric matrices that come as the entries of one triangle, row after row."""

from __future__ import annotations

from math import isqrt

import numpy as np

from distmmf.errors import InputError
from distmmf.jobs.job import Job
from distmmf.sources.arrays import ArraySource
from distmmf.sources.protocol import Source
from distmmf.sources.spill import SpilledSource, collect_rows, load_if_small
from distmmf.sources.staging import copy_to_scratch
from distmmf.sources.streams import Streamed
from distmmf.sources.views import Mirrored, Transposed, View


def from_triangle(entries: Source, size: int, is_lower: bool, has_diagonal: bool) -> Source:
    """The matrix whose triangle is the one column of `entries`. A diagonal that is left out is zero."""
    triangle = _Unpacked(entries, size, is_lower, has_diagonal)
    return load_if_small(Mirrored(triangle if is_lower else Transposed(triangle)))


def from_condensed(entries: Source) -> Source:
    """The distances that `scipy.spatial.distance.pdist` gives: the upper triangle, without its diagonal."""
    if isinstance(entries, Streamed):
        entries = collect_rows(entries.strips(*(slice(0, size) for size in entries.shape)), entries.name)
    if entries.shape[0] == 1:
        entries = ArraySource(entries.read(slice(None), slice(None)).T, entries.name)
    (count, width), size = entries.shape, (1 + isqrt(1 + 8 * entries.shape[0])) // 2
    if width != 1 or size * (size - 1) // 2 != count:
        raise InputError(
            f"{entries.name} has {count:,} × {width:,} numbers, but condensed distances are one run of n(n − 1)/2"
        )
    return from_triangle(entries, size, is_lower=False, has_diagonal=False)


class _Unpacked(View):
    """The triangle, with zeros beside it."""

    def __init__(self, entries: Source, size: int, is_lower: bool, has_diagonal: bool) -> None:
        super().__init__(entries, is_lower, has_diagonal)
        self.shape, self.chunks = (size, size), (1, size)
        self.row_labels = self.column_labels = None
        self._is_lower, self._has_diagonal = is_lower, has_diagonal

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        out[...] = 0
        for row, target in enumerate(out, rows.start):
            first, stop, offset = self._extent(row)
            if (left := max(first, columns.start)) < (right := min(stop, columns.stop)):
                run = target[left - columns.start : right - columns.start, None]
                self.base.read(slice(offset + left - first, offset + right - first), slice(0, 1), run)
        return out

    def _extent(self, row: int) -> tuple[int, int, int]:
        """The first column of a row, the end of its columns, and the number of entries above it."""
        size, lacking = self.shape[0], not self._has_diagonal
        if self._is_lower:
            return 0, row + 1 - lacking, row * (row + 1) // 2 - row * lacking
        return row + lacking, size, row * (size - lacking) - row * (row - 1) // 2

    def prepare(self, job: Job) -> Source:
        if isinstance(self.base, ArraySource | SpilledSource):
            return self if job.runner.in_process else copy_to_scratch(self, job, on_driver=True)
        # A block across the rows would take a request for each of them.
        return copy_to_scratch(self, job) if "://" in str(self.base.origin) else self
