"""The matrix Z Zᵀ of a factor Z."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from distmmf.runtime import workspace
from distmmf.sources.arrays import ArraySource
from distmmf.sources.derived.measured import sum_over
from distmmf.sources.protocol import Source, spans
from distmmf.sources.staging import BLOCK_BYTES, read_reused
from distmmf.sources.views import View

if TYPE_CHECKING:
    from distmmf.jobs.job import Job

_BAND_ROWS = 2048
MOST_ROWS_SUMMED_AT_ONCE = 2048


class Gram(View):
    """Inner products of the rows of a float64 factor."""

    is_symmetric = True

    def __init__(self, factor: Source, dtype: np.dtype, name: str) -> None:
        super().__init__(factor, dtype)
        self.name, self.shape, self.dtype = name, (factor.shape[0], factor.shape[0]), dtype
        self.chunks, self.column_labels = (1, 1), factor.row_labels
        self.layout = self.stored_dtype = None

    def factor(self) -> Source:
        return self.base

    def prepare(self, job: Job) -> Source:
        """A small matrix of many samples is summed in one pass, instead of reading them all for each panel."""
        factor = self.base.prepare(job)
        size, depth = factor.shape
        if size > MOST_ROWS_SUMMED_AT_ONCE or depth < 4 * size:
            return self.replace(base=factor)
        step = samples_at_once(factor, size)
        groups = spans(depth, step * max(1, size // 256))
        return in_place_of(
            self, sum_over(job, "Summing products", _summed_products, groups, factor, step), job
        )

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        return self.against(self.base, *self._block(rows, columns, out))

    def against(self, others: Source, rows: slice, columns: slice, out: np.ndarray) -> np.ndarray:
        """The inner products of some rows of `others` with some of the factor's."""
        factor = self.base
        height = others.chunks[0] * max(1, _BAND_ROWS // others.chunks[0])
        for samples in spans(factor.shape[1], samples_at_once(factor, max(height, out.shape[1]))):
            right = factor.read(columns, samples, self._room(columns, samples))
            for band in spans(len(out), height):
                band_rows = slice(rows.start + band.start, rows.start + band.stop)
                left = others.read(band_rows, samples, self._room(band_rows, samples))
                if samples.start:
                    out[band] += np.matmul(left, right.T, out=workspace(out[band].shape, self.dtype))
                else:
                    np.matmul(left, right.T, out=out[band])
        return out

    def _room(self, rows: slice, samples: slice) -> np.ndarray:
        return workspace((rows.stop - rows.start, samples.stop - samples.start), self.dtype)


def in_place_of(derived: Source, entries: np.ndarray, job: Job) -> Source:
    """A symmetric derived matrix whose entries have all been computed, prepared."""
    held = ArraySource(entries.astype(derived.dtype, copy=False), derived.name)
    return held.replace(row_labels=derived.row_labels, column_labels=derived.row_labels).prepare(job)


def samples_at_once(factor: Source, height: int) -> int:
    """How many of the factor's columns to take at once, in whole chunks."""
    return factor.chunks[1] * max(1, BLOCK_BYTES // (8 * min(height, factor.shape[0]) * factor.chunks[1]))


def _summed_products(group: slice, factor: Source, step: int) -> np.ndarray:
    total = np.zeros((factor.shape[0], factor.shape[0]))
    for start in range(group.start, group.stop, step):
        block = read_reused(factor, slice(0, len(total)), slice(start, min(start + step, group.stop)))
        total += block @ block.T
    return total
