"""Symmetric matrices that come as the entries of one triangle, row after row."""

from __future__ import annotations

from math import isqrt

import numpy as np

from distmmf.errors import InputError
from distmmf.jobs.job import Job
from distmmf.sources.arrays import ArraySource
from distmmf.sources.protocol import Source, shared_indices
from distmmf.sources.spill import SpilledSource, load_if_small
from distmmf.sources.staging import copy_to_scratch
from distmmf.sources.views import Mirrored, View


def from_triangle(entries: Source, size: int, is_lower: bool, has_diagonal: bool) -> Source:
    """The matrix whose triangle is the one column of `entries`. A diagonal that is left out is zero."""
    return load_if_small(Mirrored(_Unpacked(entries, size, is_lower, has_diagonal), is_lower))


def from_condensed(entries: Source) -> Source:
    """The distances that `scipy.spatial.distance.pdist` gives: the upper triangle, without its diagonal."""
    if entries.shape[0] == 1:
        entries = ArraySource(entries.read(slice(None), slice(None)).T, entries.name)
    (count, width), size = entries.shape, (1 + isqrt(1 + 8 * entries.shape[0])) // 2
    if width != 1 or size * (size - 1) // 2 != count:
        raise InputError(
            f"{entries.name} has {count:,} × {width:,} numbers, but condensed distances are one run of n(n − 1)/2"
        )
    return from_triangle(entries, size, is_lower=False, has_diagonal=False)


class _Unpacked(View):
    """The triangle in its place. What a block holds on the other side of the diagonal means nothing."""

    def __init__(self, entries: Source, size: int, is_lower: bool, has_diagonal: bool) -> None:
        super().__init__(entries, is_lower, has_diagonal)
        self.shape, self.chunks = (size, size), (1, size)
        self.row_labels = self.column_labels = None
        self._is_lower, self._has_diagonal = is_lower, has_diagonal

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        lacking, size = int(not self._has_diagonal), self.shape[0]
        # Only the box around the triangle's part of the block is read, as one run of entries for each row.
        if self._is_lower:
            wanted = np.arange(max(rows.start, columns.start + lacking), rows.stop)
            left, right = columns.start, min(columns.stop, rows.stop - lacking)
            origins = wanted * (wanted + 1) // 2 - wanted * lacking
        else:
            wanted = np.arange(rows.start, min(rows.stop, columns.stop - lacking))
            left, right = max(columns.start, rows.start + lacking), columns.stop
            origins = wanted * size - wanted * (wanted + 1) // 2 - (wanted + 1) * lacking
        if len(wanted) and left < right:
            box = out[wanted[0] - rows.start :, left - columns.start :][: len(wanted), : right - left]
            self.base.read_runs(origins + left, box)
        if lacking:
            diagonal = shared_indices(rows, columns)
            out[diagonal - rows.start, diagonal - columns.start] = 0
        return out

    def prepare(self, job: Job) -> Source:
        if isinstance(self.base, ArraySource | SpilledSource):
            return self if job.runner.in_process else copy_to_scratch(self, job, on_driver=True)
        # A block across the rows would take a request for each of them.
        return copy_to_scratch(self, job) if "://" in str(self.base.origin) else self
