"""Measure how far a matrix is from symmetric, and refuse or mend it."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from itertools import combinations_with_replacement
from math import hypot, sqrt
from typing import TYPE_CHECKING, Literal

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.protocol import Source, describe_entry, shared_indices, spans
from distmmf.sources.sparse import SparseSource, in_memory
from distmmf.sources.staging import PANEL_WIDTH, Block, copy_to_scratch
from distmmf.sources.views import View

if TYPE_CHECKING:
    from distmmf.jobs.job import Job

Triangle = Literal["lower", "upper"]

_LARGEST_TILE = 2 * PANEL_WIDTH

logger = logging.getLogger("distmmf")


def rounding_tolerance(source: Source) -> float:
    """The largest ‖C − Cᵀ‖_F / ‖C‖_F that is put down to rounding."""
    if source.stored_dtype is not None and source.stored_dtype.name == "float16":
        return 1e-3
    return 1e-5 if source.dtype == np.float32 else 1e-6


@dataclass(frozen=True)
class _Asymmetry:
    """Frobenius norms of a matrix's parts, and its most unequal pair of entries."""

    diagonal: float
    lower: float
    upper: float
    difference: float
    worst: tuple[float, int, int]

    def __add__(self, other: _Asymmetry) -> _Asymmetry:
        parts = ("diagonal", "lower", "upper", "difference")
        norms = {part: hypot(getattr(self, part), getattr(other, part)) for part in parts}
        return _Asymmetry(**norms, worst=max(self.worst, other.worst))

    @property
    def relative(self) -> float:
        return sqrt(2) * self.difference / (hypot(self.diagonal, self.lower, self.upper) or 1)

    @property
    def only_triangle(self) -> Triangle | None:
        return "lower" if not self.upper else "upper" if not self.lower else None


def ensure_symmetric(prepared: Source, job: Job, symmetrize: bool) -> Source:
    """The source itself if it is symmetric within rounding. Else it is mended, if asked, or refused."""
    if prepared.is_sparse:
        sparse = in_memory(prepared)
        mended = symmetric_sparse(sparse, symmetrize)
        return prepared if mended is sparse else mended.prepare(job)
    source = prepared if max(prepared.chunks) <= _LARGEST_TILE else copy_to_scratch(prepared, job)
    pairs = list(combinations_with_replacement(spans(source.shape[0], _tile_side(source)), 2))
    asymmetry = job.runner.reduce("Checking symmetry", _measure_pair, pairs, _Asymmetry.__add__, source)
    if not _needs_mending(source, asymmetry, symmetrize):
        return prepared
    return Symmetrized(source, mirror=asymmetry.only_triangle is not None)


def symmetric_sparse(source: SparseSource, symmetrize: bool) -> SparseSource:
    """`ensure_symmetric` for a sparse matrix in memory."""
    from scipy.sparse import diags_array

    matrix = source.matrix
    mirror = matrix.T.tocsr()
    if all(
        np.array_equal(getattr(matrix, part), getattr(mirror, part)) for part in ("indptr", "indices", "data")
    ):
        return source
    if not _needs_mending(source, asymmetry := _measure_sparse(source), symmetrize):
        return source
    if asymmetry.only_triangle:
        return source.with_matrix(matrix - diags_array(matrix.diagonal()) + matrix.T)
    return source.with_matrix(matrix / 2 + matrix.T / 2)


def _needs_mending(source: Source, asymmetry: _Asymmetry, symmetrize: bool) -> bool:
    if asymmetry.relative <= rounding_tolerance(source):
        return False
    if not symmetrize:
        raise InputError(_complaint(source, asymmetry))
    if asymmetry.only_triangle:
        logger.info("Mirroring the %s triangle of %s", asymmetry.only_triangle, source.name)
    else:
        logger.info("Averaging %s with its transpose, %.2g apart", source.name, asymmetry.relative)
    return True


class Symmetrized(View):
    """The mean of a matrix and its transpose or, where one triangle is empty, the other mirrored."""

    def __init__(self, base: Source, mirror: bool) -> None:
        super().__init__(base, mirror)
        self._mirror, self.chunks = mirror, self._chunks_over(base)

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        self.base.read(rows, columns, out)
        for band in spans(len(out), _tile_side(self.base)):
            out[band] += self.base.read(columns, slice(rows.start + band.start, rows.start + band.stop)).T
        if self._mirror:
            diagonal = shared_indices(rows, columns)
            out[diagonal - rows.start, diagonal - columns.start] /= 2
        else:
            out /= 2
        return out

    def _chunks_over(self, base: Source) -> tuple[int, int]:
        side = min(max(base.chunks), _LARGEST_TILE)
        return side, side


def _tile_side(source: Source) -> int:
    return min(max(source.chunks) * max(1, PANEL_WIDTH // max(source.chunks)), _LARGEST_TILE)


def _complaint(source: Source, asymmetry: _Asymmetry) -> str:
    option = "--symmetrize (symmetrize=True)"
    if triangle := asymmetry.only_triangle:
        return f"{source.name} is not symmetric: only its {triangle} triangle is filled; {option} mirrors it"
    gap, row, column = asymmetry.worst
    return (
        f"{source.name} is not symmetric: ‖C − Cᵀ‖ is {asymmetry.relative:.2g} of ‖C‖, and "
        f"{describe_entry(source, row, column)} differs from its mirror image by {gap:.3g}; "
        f"{option} averages the matrix with its transpose"
    )


def _norm(values: np.ndarray) -> float:
    """The Frobenius norm, without overflow at any scale."""
    from scipy.linalg import norm

    return float(norm(values.ravel(), check_finite=False)) if values.size else 0.0


def _not_finite(source: Source, row: int, column: int, value: float) -> InputError:
    return InputError(
        f"{source.name} has {value} at {describe_entry(source, row, column)}; entries must be finite"
    )


def _read_finite(source: Source, rows: slice, columns: slice) -> np.ndarray:
    block = source.read(rows, columns).astype(np.float64, copy=False)
    if not np.isfinite(block).all():
        row, column = np.argwhere(~np.isfinite(block))[0]
        raise _not_finite(source, rows.start + row, columns.start + column, block[row, column])
    return block


def _measure_pair(block: Block, source: Source) -> _Asymmetry:
    rows, columns = block
    upper, diagonal = _read_finite(source, rows, columns), 0.0
    if rows == columns:
        upper, lower, diagonal = np.triu(upper, 1), np.triu(upper.T, 1), _norm(upper.diagonal())
    else:
        lower = np.ascontiguousarray(_read_finite(source, columns, rows).T)
    gaps = np.abs(upper - lower)
    row, column = divmod(int(gaps.argmax()), gaps.shape[1])
    worst = (float(gaps[row, column]), rows.start + row, columns.start + column)
    return _Asymmetry(diagonal, _norm(lower), _norm(upper), _norm(gaps), worst)


def _measure_sparse(source: SparseSource) -> _Asymmetry:
    from scipy.sparse import triu

    entries = source.matrix.tocoo()
    if not (finite := np.isfinite(entries.data)).all():
        bad = finite.argmin()
        raise _not_finite(source, entries.row[bad], entries.col[bad], entries.data[bad])
    upper, lower = triu(entries, 1, "csr"), triu(entries.T, 1, "csr")
    gaps, worst = abs(upper - lower).tocoo(), (0.0, 0, 0)
    if gaps.nnz:
        largest = gaps.data.argmax()
        worst = (float(gaps.data[largest]), int(gaps.row[largest]), int(gaps.col[largest]))
    return _Asymmetry(
        _norm(entries.diagonal()), _norm(lower.data), _norm(upper.data), _norm(gaps.data), worst
    )
