"""Covariance and correlation matrices of a table's features."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.derived.gram import Gram
from distmmf.sources.derived.measured import Measured, measure_columns
from distmmf.sources.derived.pairwise import Pairwise
from distmmf.sources.opening import open_table
from distmmf.sources.protocol import Source, describe_index
from distmmf.sources.recipe import remembered
from distmmf.sources.staging import read_reused

if TYPE_CHECKING:
    from distmmf.jobs.job import Job

Gaps = Literal["refuse", "pairwise", "mean"]
Void = Literal["refuse", "zero"]

_GAP_REMEDY = (
    "pass --gaps pairwise (gaps='pairwise') to use the samples in which both columns are known, or --gaps mean "
    "(gaps='mean') to count gaps as their column's mean"
)

logger = logging.getLogger("distmmf")


@remembered
def covariance(
    table: Any, *, ddof: int = 1, gaps: Gaps = "refuse", undefined: Void = "refuse", **options: Any
) -> Source:
    """The covariance matrix of a table's features, computed in blocks when it is read.

    Parameters
    ----------
    table : path, URL or object, shape (samples, features)
        Anything that `open_table` accepts. It is centred in float64, so a large mean does no harm.
    ddof : int
        Sums are divided by the number of samples less this.
    gaps : {"refuse", "pairwise", "mean"}
        With "pairwise", each entry comes from the samples in which both features are known, as in pandas; the
        matrix may then be indefinite. With "mean", a gap counts as its column's mean, and each column keeps the
        variance of its known values. That matrix is semidefinite, but its other entries shrink towards zero.
    undefined : {"refuse", "zero"}
        What becomes of a pairwise entry for which pandas gives NaN, as for features that are never known together.
    **options
        For `open_table`.

    Returns
    -------
    Source, shape (features, features)
        In float32 if the table is, else in float64.
    """
    table = open_table(table, **options)
    if not 0 <= ddof < table.shape[0]:
        raise InputError(
            f"{table.name} has {table.shape[0]} samples, so ddof must be from 0 to {table.shape[0] - 1}"
        )
    return _products(table, ddof, gaps, "zero", undefined)


@remembered
def correlation(
    table: Any,
    *,
    gaps: Gaps = "refuse",
    constant: Void = "refuse",
    undefined: Void = "refuse",
    **options: Any,
) -> Source:
    """The Pearson correlation matrix of a table's features, computed in blocks when it is read.

    Parameters
    ----------
    table, gaps, undefined, **options
        As for `covariance`.
    constant : {"refuse", "zero"}
        A constant column has no correlation. With "zero", its row and column are zero, the diagonal included.

    Returns
    -------
    Source, shape (features, features)
    """
    table = open_table(table, **options)
    return _products(table, None, gaps, constant, undefined)


def _products(table: Source, ddof: int | None, gaps: Gaps, constant: Void, undefined: Void) -> Source:
    for option, value, kind in (
        ("gaps", gaps, Gaps),
        ("constant", constant, Void),
        ("undefined", undefined, Void),
    ):
        if value not in get_args(kind):
            raise InputError(f"{option} is {' or '.join(map(repr, get_args(kind)))}, not {value!r}")
    name = f"the {'correlation' if ddof is None else 'covariance'} of {table.name}"
    if gaps == "pairwise":
        return Pairwise(
            Standardized(table, ddof, gaps, constant), ddof, undefined == "zero", table.dtype, name
        )
    return Gram(Standardized(table, ddof, gaps, constant), table.dtype, name)


class Standardized(Measured):
    """Features × samples, centred and scaled in float64; `ddof=None` scales each feature to unit length.

    Pairwise gaps stay NaN, and a pairwise covariance's features are only centred.
    `read` also takes a float32 `out`, and rounds last.
    """

    def __init__(self, table: Source, ddof: int | None, gaps: str, constant: str) -> None:
        super().__init__(table, ddof, gaps, constant)
        self.shape, self.chunks, self.dtype = table.shape[::-1], table.chunks[::-1], np.dtype(np.float64)
        self.row_labels, self.column_labels, self.layout = table.column_labels, table.row_labels, None
        self._ddof, self._gaps, self._refuses_constant = ddof, gaps, constant == "refuse"

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        mean, scale = self.measured
        block = read_reused(self.base, columns, rows)
        if out.size < 2**18:
            out[...] = ((block - mean[rows]) * scale[rows]).T
        else:
            from distmmf.kernels.blocks import standardize_block

            standardize_block(block, mean[rows], scale[rows], out)
        if self._gaps == "mean":
            out[np.isnan(out)] = 0
        return out

    def _measure(self, job: Job | None) -> tuple[np.ndarray, np.ndarray]:
        moments = measure_columns(self.base, job, _GAP_REMEDY if self._gaps == "refuse" else None)
        if not (finite := np.isfinite(moments.squares)).all():
            column = describe_index(self.row_labels, int(finite.argmin()))
            raise InputError(f"the variance of column {column} of {self.name} overflows; rescale it")
        divisor = moments.squares if self._ddof is None else moments.count - self._ddof
        is_void = divisor <= 0
        if len(constant := np.flatnonzero(is_void & (moments.count > 0))) and self._refuses_constant:
            others = f", and so are {len(constant) - 1:,} more" if len(constant) > 1 else ""
            raise InputError(
                f"column {describe_index(self.row_labels, constant[0])} of {self.name} is constant{others}, which "
                "leaves the correlation undefined; pass --drop, or --constant zero (drop=, constant='zero')"
            )
        if is_void.any():
            first = describe_index(self.row_labels, int(is_void.argmax()))
            logger.info("%d empty or constant columns give rows of zeros, first %s", is_void.sum(), first)
        if self._gaps == "pairwise" and self._ddof is not None:
            return moments.mean, np.ones(len(divisor))
        return moments.mean, np.where(is_void, 0, 1 / np.sqrt(np.where(is_void, 1, divisor)))

    def _chunks_over(self, base: Source) -> tuple[int, int]:
        return base.chunks[::-1]
