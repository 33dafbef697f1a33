"""How far an approximation is from the matrix: estimated from a few of its products, or measured in a pass."""

from __future__ import annotations

from dataclasses import dataclass
from math import sqrt
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, triu

from distmmf.compression.approximation import Approximation
from distmmf.compression.basis import Basis
from distmmf.compression.deflation import no_low_rank
from distmmf.compression.rounding import Unrounded, triangle
from distmmf.jobs.job import Arrays, Job
from distmmf.linalg.operands import TILE_WIDTH
from distmmf.mmf.engine.random_matrix import HELD_OUT, random_rows
from distmmf.mmf.engine.sketch import Sketch
from distmmf.runtime import workspace
from distmmf.sources import Source
from distmmf.sources.passes import Passes
from distmmf.sources.protocol import spans
from distmmf.sources.sparse import in_memory

_FLOAT32_NOISE = 1e-6
"""The most that rounding adds to the relative error of a float32 sketch."""


class Estimate(NamedTuple):
    """A relative error."""

    value: float
    uncertainty: float
    """Its standard error."""


@dataclass(frozen=True)
class Probes:
    """`images = C @ vectors`, for random vectors that had no part in any choice but that of the step."""

    vectors: np.ndarray
    images: np.ndarray
    norm: float

    @classmethod
    def held_out(cls, sketch: Sketch, norm: float) -> Probes:
        vectors = random_rows(sketch.seed, slice(0, sketch.values.shape[0]))[:, HELD_OUT]
        return cls(vectors.astype(np.int8).toarray(), sketch.values.read(slice(None), HELD_OUT), norm)

    def estimate(self, approximation: Approximation) -> Estimate:
        """It is exact if the vectors are the identity's."""
        size, count = self.vectors.shape
        squares = np.empty(count)
        for span in spans(count, TILE_WIDTH):
            tile = workspace((size, span.stop - span.start), np.float64)
            tile[...] = self.vectors[:, span]
            approximation.apply(tile)
            tile -= self.images[:, span]
            squares[span] = np.einsum("ij,ij->j", tile, tile)
        error = sqrt(squares.sum()) / self.norm
        if count == size or not error:
            return Estimate(error, 0.0)
        noise = (self.images.dtype == np.float32) * min(_FLOAT32_NOISE / error, 0.15) ** 2
        return Estimate(
            error, error * (float(squares.std() / squares.mean()) / (2 * sqrt(count)) + noise / 2)
        )


def measure_error(source: Source, approximation: Approximation, norm: float, job: Job) -> float:
    """The exact relative error on a prepared symmetric source."""
    if source.is_sparse and not approximation.basis.order and not len(approximation.factor):
        return sparse_error(sparse_parts(in_memory(source).matrix, approximation.basis), approximation, norm)
    axis = int(source.chunks[1] <= source.chunks[0])
    parts = Passes(job, source, axis).step(
        "error", "Measuring the error", _missed_squares, axis, approximation, norm
    )
    return sqrt(sum(float(part["squares"]) for part in parts))


def _missed_squares(
    block: np.ndarray, origin: tuple[int, int], axis: int, approximation: Approximation, norm: float
) -> Arrays:
    columns, squares = block if axis else block.T, 0.0
    for span in spans(columns.shape[1], TILE_WIDTH):
        missed = approximation.columns(origin[axis] + np.arange(span.start, span.stop))
        missed -= columns[:, span]
        missed /= norm
        squares += np.vdot(missed, missed)
    return {"squares": np.array(squares)}


def sparse_parts(matrix: csr_array, basis: Basis) -> Unrounded:
    """A sparse matrix as the `H` of a basis without rotations."""
    ordered = matrix[basis.rows][:, basis.rows]
    upper = csr_array(triu(ordered, 1)).sorted_indices()
    couplings = triangle(upper.indptr, upper.indices, upper.data)
    return Unrounded(no_low_rank(matrix.shape[0]), ordered.diagonal(), couplings)


def sparse_error(exact: Unrounded, approximation: Approximation, norm: float) -> float:
    step = np.float64(approximation.step)
    beside = (exact.couplings - step * approximation.couplings).data / norm
    along = (exact.diagonal - step * approximation.diagonal) / norm
    return sqrt(2 * beside @ beside + along @ along)
