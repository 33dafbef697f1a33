"""The low-rank part `UΛUᵀ`: where it comes from, and the matrix without it."""

from __future__ import annotations

import numpy as np

from distmmf.linalg.low_rank import LowRank, nystrom
from distmmf.mmf.engine.intake import Intake
from distmmf.mmf.engine.random_matrix import SEARCH_COLUMNS, random_rows
from distmmf.mmf.engine.sketch import Sketch
from distmmf.runtime import workspace
from distmmf.sources import Source
from distmmf.sources.protocol import spans
from distmmf.sources.views import View

DEEPEST_FACTOR = 4096
_COPIES = 3
_BAND_ENTRIES = 2**19


def no_low_rank(size: int) -> LowRank:
    return LowRank(np.empty((size, 0)), np.empty(0))


def eigenpairs_of_block(block: np.ndarray, size: int) -> LowRank:
    """A block's own eigenpairs, scaled as if they were those of a matrix with `size` rows."""
    values, vectors = np.linalg.eigh(block)
    order, ratio = np.argsort(-np.abs(values), kind="stable"), size / len(block)
    order = order[np.abs(values[order]) > 1e-14 * np.abs(values).max()]
    return LowRank(vectors[:, order] / np.sqrt(ratio), values[order] * ratio)


def leading_eigenpairs(intake: Intake, sketch: Sketch, memory: int) -> LowRank:
    """As many as the driver's memory allows, with no pass over the matrix: from its thin factor, or its sketch."""
    size, factor = intake.source.shape[0], intake.source.factor()
    if factor is not None and factor.shape[1] <= min(DEEPEST_FACTOR, size, memory // (_COPIES * 8 * size)):
        rows = factor.read(slice(None), slice(None))
        vectors, values = eigenpairs_of_block(rows.T @ rows, rows.shape[1])
        return LowRank(rows @ (vectors / np.sqrt(np.abs(values))), np.ldexp(values, -intake.exponent))
    # Each quarter of the sketch's columns covers every row, so whole quarters will do.
    quarter, affordable = SEARCH_COLUMNS // 4, memory // (_COPIES * size * sketch.values.dtype.itemsize)
    if not (width := min(SEARCH_COLUMNS, affordable // quarter * quarter)):
        return no_low_rank(size)
    images = sketch.values.read(slice(None), slice(0, width))
    return nystrom(images, random_rows(sketch.seed, slice(0, size))[:, :width], width)


def without(source: Source, low_rank: LowRank) -> Source:
    """`C − UΛUᵀ`."""
    return _Deflated(source, low_rank) if len(low_rank.values) else source


class _Deflated(View):
    def __init__(self, base: Source, low_rank: LowRank) -> None:
        super().__init__(base, *low_rank)
        self.reads_part_of_a_chunk = base.reads_part_of_a_chunk
        self._vectors = np.ascontiguousarray(low_rank.vectors, base.dtype)
        self._values = low_rank.values.astype(base.dtype)

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        out = self.base.read(rows, columns, out)
        left, right = self._vectors[rows], self._vectors[columns] * self._values
        for band in spans(len(out), max(256, _BAND_ENTRIES // max(len(right), 1))):
            out[band] -= np.matmul(left[band], right.T, out=workspace(out[band].shape, self.dtype))
        return out
