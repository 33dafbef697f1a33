"""Measure how far a matrix is from symmetric, and refuse or mend it."""

from __future__ import annotations

import logging
from abc import abstractmethod
from dataclasses import dataclass
from functools import reduce
from math import hypot, sqrt
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.labels import alike_but_for_case, caseless_spelling
from distmmf.sources.protocol import Source, describe_entry, spans
from distmmf.sources.sparse import SparseSource, in_memory
from distmmf.sources.staging import PANEL_WIDTH, copy_to_scratch
from distmmf.sources.views import View

if TYPE_CHECKING:
    from distmmf.jobs.job import Job

Triangle = Literal["lower", "upper"]
Mending = Literal["lower", "upper", "average"]
Symmetrize = bool | Mending
"""Whether to mend an unsymmetric matrix, or how: by mirroring the named triangle, or by averaging."""

_LARGEST_TILE = 2 * PANEL_WIDTH
_LEAST_NORM_SHARE = 0.1
_LEAST_COUNT_SHARE = 0.65

logger = logging.getLogger("distmmf")


def rounding_tolerance(source: Source) -> float:
    """The largest ‖C − Cᵀ‖_F / ‖C‖_F that is put down to rounding."""
    if source.stored_dtype is not None and source.stored_dtype.name == "float16":
        return 1e-3
    return 1e-5 if source.dtype == np.float32 else 1e-6


@dataclass(frozen=True)
class _Asymmetry:
    """Frobenius norms of a matrix's parts, its triangles' nonzeros, and its most unequal pair of entries."""

    diagonal: float
    lower: float
    upper: float
    difference: float
    lower_count: int
    upper_count: int
    worst: tuple[float, int, int]

    def __add__(self, other: _Asymmetry) -> _Asymmetry:
        parts = ("diagonal", "lower", "upper", "difference")
        return _Asymmetry(
            **{part: hypot(getattr(self, part), getattr(other, part)) for part in parts},
            lower_count=self.lower_count + other.lower_count,
            upper_count=self.upper_count + other.upper_count,
            worst=max(self.worst, other.worst),
        )

    @property
    def relative(self) -> float:
        return sqrt(2) * self.difference / (hypot(self.diagonal, self.lower, self.upper) or 1)

    @property
    def only_triangle(self) -> Triangle | None:
        return "lower" if not self.upper else "upper" if not self.lower else None

    @property
    def fuller_triangle(self) -> Triangle | None:
        """The triangle that holds much more than the other, so that averaging would halve its entries."""
        if min(self.lower, self.upper) < _LEAST_NORM_SHARE * max(self.lower, self.upper):
            return "lower" if self.lower > self.upper else "upper"
        fewer, more = sorted((self.lower_count, self.upper_count))
        if fewer < _LEAST_COUNT_SHARE * more:
            return "lower" if more == self.lower_count else "upper"
        return None


def ensure_symmetric(prepared: Source, job: Job, symmetrize: Symmetrize, is_graph: bool = False) -> Source:
    """The source itself if it is symmetric within rounding. Else it is mended, if asked, or refused.

    With `is_graph`, a dense source's one-way edges are first taken as undirected.
    """
    if prepared.is_sparse:
        sparse = in_memory(prepared)
        mended = symmetric_sparse(sparse, symmetrize)
        return prepared if mended is sparse else mended.prepare(job).replace(mending=mending_of(mended))
    source = prepared if max(prepared.chunks) <= _LARGEST_TILE else copy_to_scratch(prepared, job)
    asymmetry = _measure_dense(source, job)
    if is_graph and asymmetry.difference:
        prepared = source = Undirected(source)
        asymmetry = _measure_dense(source, job)
    mending = _choose_mending(source, asymmetry, symmetrize)
    return prepared if mending is None else Symmetrized(source, mending)


def symmetric_sparse(source: SparseSource, symmetrize: Symmetrize) -> SparseSource:
    """`ensure_symmetric` for a sparse matrix in memory."""
    from scipy.sparse import tril

    matrix = source.matrix
    mirror = matrix.T.tocsr()
    if all(
        np.array_equal(getattr(matrix, part), getattr(mirror, part)) for part in ("indptr", "indices", "data")
    ):
        return source
    mending = _choose_mending(source, _measure_sparse(source), symmetrize)
    if mending is None:
        return source
    if mending == "average":
        mended = matrix / 2 + mirror / 2
    else:
        kept = matrix if mending == "lower" else mirror
        mended = tril(kept) + tril(kept, -1).T
    return source.with_matrix(mended).replace(mending=mending)


def mending_of(symmetric: Source) -> Mending | None:
    """How `ensure_symmetric` mended its result, in the word that makes it do the same again."""
    return getattr(symmetric, "mending", None)


def _choose_mending(source: Source, asymmetry: _Asymmetry, symmetrize: Symmetrize) -> Mending | None:
    if symmetrize not in (False, True, *get_args(Mending)):
        raise InputError(f"symmetrize is True, False, 'lower', 'upper' or 'average', not {symmetrize!r}")
    if asymmetry.relative <= rounding_tolerance(source):
        return None
    only = asymmetry.only_triangle
    if not symmetrize or (symmetrize is True and asymmetry.fuller_triangle and not only):
        raise InputError(_complaint(source, asymmetry))
    mending = symmetrize if isinstance(symmetrize, str) else only or "average"
    if mending == "average":
        logger.info("Averaging %s with its transpose, %.2g apart", source.name, asymmetry.relative)
    elif only not in (None, mending):
        raise InputError(
            f"the {mending} triangle of {source.name} is empty; its entries are in the {only} one"
        )
    else:
        logger.info("Mirroring the %s triangle of %s", mending, source.name)
    return mending


class Reflected(View):
    """A view that reads each block together with its mirror image."""

    def __init__(self, base: Source, *parameters: object) -> None:
        super().__init__(base, *parameters)
        self.chunks = self._chunks_over(base)

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        self.base.read(rows, columns, out)
        for band in spans(len(out), _tile_side(self.base)):
            band_rows = slice(rows.start + band.start, rows.start + band.stop)
            self._combine(out[band], self.base.read(columns, band_rows).T, band_rows.start - columns.start)
        return out

    @abstractmethod
    def _combine(self, block: np.ndarray, mirror: np.ndarray, diagonal: int) -> None:
        """Change a block in place. The matrix's diagonal meets its first row in the column `diagonal`."""

    def _chunks_over(self, base: Source) -> tuple[int, int]:
        side = min(max(base.chunks), _LARGEST_TILE)
        return side, side


class Symmetrized(Reflected):
    """One triangle of a matrix mirrored, or the mean of the matrix and its transpose."""

    def __init__(self, base: Source, mending: Mending) -> None:
        super().__init__(base, mending)
        self.mending = mending

    def _combine(self, block: np.ndarray, mirror: np.ndarray, diagonal: int) -> None:
        if self.mending == "average":
            block += mirror
            block /= 2
        else:
            is_lower = np.tri(len(block), block.shape[1], diagonal, dtype=bool)
            np.copyto(block, mirror, where=is_lower if self.mending == "upper" else ~is_lower)


class Undirected(Reflected):
    """Dense weights in which an edge that has no way back holds in both directions."""

    def _combine(self, block: np.ndarray, mirror: np.ndarray, diagonal: int) -> None:
        np.copyto(block, mirror, where=block == 0)


def _tile_side(source: Source) -> int:
    return min(max(source.chunks) * max(1, PANEL_WIDTH // max(source.chunks)), _LARGEST_TILE)


def _complaint(source: Source, asymmetry: _Asymmetry) -> str:
    option = "--symmetrize (symmetrize=True)"
    if triangle := asymmetry.only_triangle:
        return f"{source.name} is not symmetric: only its {triangle} triangle is filled; {option} mirrors it"
    if twins := _twins_of(source.row_labels, asymmetry.worst[1:]):
        return (
            f"{source.name} is not symmetric where the labels {twins[0]!r} and {twins[1]!r} differ only in case, so "
            "one name's entries may be split between two rows; spell it in one way"
        )
    if fuller := asymmetry.fuller_triangle:
        return (
            f"{source.name} is not symmetric, and its {fuller} triangle holds much more than the other "
            f"({asymmetry.lower_count:,} entries of norm {asymmetry.lower:.2g} below the diagonal, "
            f"{asymmetry.upper_count:,} of norm {asymmetry.upper:.2g} above); pass --symmetrize-by {fuller} "
            f"(symmetrize={fuller!r}) to mirror it, or --symmetrize-by average (symmetrize='average')"
        )
    gap, row, column = asymmetry.worst
    return (
        f"{source.name} is not symmetric: ‖C − Cᵀ‖ is {asymmetry.relative:.2g} of ‖C‖, and "
        f"{describe_entry(source, row, column)} differs from its mirror image by {gap:.3g}; "
        f"{option} averages the matrix with its transpose"
    )


def _twins_of(labels: np.ndarray | None, rows: tuple[int, int]) -> tuple[str, str] | None:
    """The label of one of these rows, and another that differs from it only in case."""
    if labels is None or labels.dtype.kind != "U":
        return None
    wanted = {caseless_spelling(labels[row]) for row in rows}
    return alike_but_for_case([label for label in labels.tolist() if caseless_spelling(label) in wanted])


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


def _measure_dense(source: Source, job: Job) -> _Asymmetry:
    bands = spans(source.shape[0], _tile_side(source))
    return job.runner.reduce("Checking symmetry", _measure_band, bands, _Asymmetry.__add__, source)


def _measure_band(rows: slice, source: Source) -> _Asymmetry:
    """A band of rows from the diagonal on, against its mirror image."""
    tiles = [columns for columns in spans(source.shape[0], _tile_side(source)) if columns.start >= rows.start]
    return reduce(_Asymmetry.__add__, (_measure_pair(rows, columns, source) for columns in tiles))


def _measure_pair(rows: slice, columns: slice, source: Source) -> _Asymmetry:
    upper, diagonal = _read_finite(source, rows, columns), 0.0
    if rows == columns:
        upper, lower, diagonal = np.triu(upper, 1), np.triu(upper.T, 1), _norm(upper.diagonal())
    else:
        lower = np.ascontiguousarray(_read_finite(source, columns, rows).T)
    gaps = np.abs(upper - lower)
    row, column = divmod(int(gaps.argmax()), gaps.shape[1])
    worst = (float(gaps[row, column]), rows.start + row, columns.start + column)
    counts = int(np.count_nonzero(lower)), int(np.count_nonzero(upper))
    return _Asymmetry(diagonal, _norm(lower), _norm(upper), _norm(gaps), *counts, worst)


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
        _norm(entries.diagonal()),
        _norm(lower.data),
        _norm(upper.data),
        _norm(gaps.data),
        lower.nnz,
        upper.nnz,
        worst,
    )
