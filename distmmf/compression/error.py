"""How far an approximation is from the matrix: estimated from a few of its products, or measured in a pass."""

from __future__ import annotations

from functools import cached_property
from math import ceil, sqrt
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, eye_array, triu

from distmmf.compression.approximation import Approximation
from distmmf.compression.basis import Basis
from distmmf.compression.deflation import no_low_rank
from distmmf.compression.rounding import Unrounded, triangle
from distmmf.jobs.job import Job
from distmmf.linalg.operands import TILE_WIDTH
from distmmf.mmf.engine.random_matrix import HELD_OUT, HELD_OUT_COLUMNS, SEARCH_COLUMNS, random_rows
from distmmf.mmf.engine.sketch import Sketch, sketch_matrix
from distmmf.runtime import workspace
from distmmf.sources import Source
from distmmf.sources.passes import Passes
from distmmf.sources.protocol import spans
from distmmf.sources.sparse import in_memory

MOST_UNCERTAINTY = 0.005
"""The standard error that a reported error may have, as a share of it. Four of them make the promised 2%."""
FLOAT32_NOISE = 5e-7
"""What the rounding of a float32 sketch adds to a relative error, in quadrature."""


class Estimate(NamedTuple):
    """A relative error."""

    value: float
    standard_error: float = 0.0
    bias: float = 0.0
    """How much too high it may be, however many columns it rests on."""


def products(matrix: Source, sketch: Sketch | None, columns: slice) -> tuple[csr_array, np.ndarray]:
    """Some columns of `W` and of `CW`. A matrix too small for a sketch gives the identity and itself."""
    size = matrix.shape[0]
    if sketch is None:
        return eye_array(size, format="csr"), matrix.read(slice(None), slice(None))
    return random_rows(sketch.seed, slice(0, size))[:, columns], sketch.values.read(slice(None), columns)


class DenseGauge:
    """Errors on a prepared symmetric matrix, which is small if it has no sketch."""

    def __init__(self, matrix: Source, sketch: Sketch | None, norm: float, job: Job) -> None:
        self.matrix, self.sketch, self.norm, self.job = matrix, sketch, norm, job

    @cached_property
    def _products(self) -> tuple[csr_array, np.ndarray]:
        """The held-out columns have had no part in finding the approximation."""
        return products(self.matrix, self.sketch, HELD_OUT)

    def estimate(self, approximation: Approximation) -> Estimate:
        squares = self._missed_squares(approximation, *self._products)
        error = sqrt(squares.sum()) / self.norm
        if self.sketch is None or not error:
            return Estimate(error)
        spread = float(squares.std() / squares.mean()) / (2 * sqrt(len(squares)))
        noise = FLOAT32_NOISE if self.matrix.dtype == np.float32 else 0
        return Estimate(error, error * spread, error - sqrt(max(error**2 - noise**2, 0)))

    def confirm(self, approximation: Approximation, estimate: Estimate) -> float:
        """The error to report: the estimate if it is close enough, else that of new sketches or of an exact pass."""
        room, size = MOST_UNCERTAINTY * estimate.value - estimate.bias / 4, approximation.size
        if estimate.standard_error <= room:
            return estimate.value
        sketches = (
            ceil((estimate.standard_error / room) ** 2 * HELD_OUT_COLUMNS / SEARCH_COLUMNS)
            if room > 0
            else size
        )
        # The exact pass takes a product for each column, so it is the cheaper only for a small matrix.
        if self.sketch is None or size < 4 * SEARCH_COLUMNS * sketches:
            return measure_error(self.matrix, approximation, self.norm, self.job)
        squares = 0.0
        for turn in range(1, sketches + 1):
            fresh = sketch_matrix(self.matrix, self.job, self.sketch.seed + turn)
            for span in spans(SEARCH_COLUMNS, 2 * HELD_OUT_COLUMNS):
                squares += self._missed_squares(approximation, *products(self.matrix, fresh, span)).sum()
        return sqrt(squares / sketches) / self.norm

    def _missed_squares(
        self, approximation: Approximation, vectors: csr_array, images: np.ndarray
    ) -> np.ndarray:
        def of_columns(span: slice) -> np.ndarray:
            tile = (
                vectors[:, span].astype(np.float64).toarray(out=workspace(images[:, span].shape, np.float64))
            )
            approximation.apply(tile)
            tile -= images[:, span]
            return np.einsum("ij,ij->j", tile, tile)

        return np.concatenate([of_columns(span) for span in spans(images.shape[1], TILE_WIDTH)])


class SparseGauge:
    """Exact errors on a sparse matrix, of approximations that have neither rotations nor a low-rank part."""

    def __init__(self, matrix: csr_array, basis: Basis, norm: float) -> None:
        ordered = matrix[basis.rows][:, basis.rows]
        upper = csr_array(triu(ordered, 1)).sorted_indices()
        couplings = triangle(upper.indptr, upper.indices, upper.data)
        self.parts, self.norm = Unrounded(no_low_rank(matrix.shape[0]), ordered.diagonal(), couplings), norm

    def estimate(self, approximation: Approximation) -> Estimate:
        step = approximation.step
        beside = (self.parts.couplings - step * approximation.couplings.astype(np.float64)).data / self.norm
        along = (self.parts.diagonal - step * approximation.diagonal) / self.norm
        return Estimate(sqrt(2 * beside @ beside + along @ along))

    def confirm(self, approximation: Approximation, estimate: Estimate) -> float:
        return estimate.value


def measure_error(source: Source, approximation: Approximation, norm: float, job: Job) -> float:
    """The exact relative error on a prepared symmetric source."""
    if source.is_sparse and not approximation.basis.order and not len(approximation.factor):
        return SparseGauge(in_memory(source).matrix, approximation.basis, norm).estimate(approximation).value
    axis = int(source.chunks[1] <= source.chunks[0])
    # A resumed job may come here with another step, so this pass keeps no checkpoints.
    return sqrt(
        sum(Passes(job, source, axis).map("Measuring the error", _block_squares, axis, approximation, norm))
    )


def _block_squares(
    block: np.ndarray, origin: tuple[int, int], axis: int, approximation: Approximation, norm: float
) -> float:
    columns, squares = block if axis else block.T, 0.0
    for span in spans(columns.shape[1], TILE_WIDTH):
        missed = approximation.columns(origin[axis] + np.arange(span.start, span.stop))
        missed -= columns[:, span]
        missed /= norm
        squares += float(np.vdot(missed, missed))
    return squares
