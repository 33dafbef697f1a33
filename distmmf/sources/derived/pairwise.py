"""Covariances and correlations in which each pair of features uses the samples that know both."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.derived.gram import MOST_ROWS_SUMMED_AT_ONCE, in_place_of, samples_at_once
from distmmf.sources.derived.measured import Measured, sum_over
from distmmf.sources.protocol import Source, describe_index, spans
from distmmf.sources.views import View

if TYPE_CHECKING:
    from distmmf.jobs.job import Job

_TILE_SIDE = 512
_ROUNDING = 1e-13


class Pairwise(View):
    """The matrix of centred `features` × samples, whose gaps are NaN. `ddof=None` gives correlations."""

    base: Measured
    """What it has measured is each feature's mean and scale."""
    is_symmetric = True

    def __init__(
        self, features: Measured, ddof: int | None, allows_undefined: bool, dtype: np.dtype, name: str
    ) -> None:
        super().__init__(features, ddof, allows_undefined, dtype)
        self.name, self.shape, self.dtype = name, (features.shape[0], features.shape[0]), dtype
        self.chunks, self.column_labels, self.stored_dtype = (1, 1), features.row_labels, None
        self._ddof, self._allows_undefined = ddof, allows_undefined

    def prepare(self, job: Job) -> Source:
        """A small matrix of many samples is summed in one pass, instead of reading them all for each panel."""
        features = self.base.prepare(job)
        size, depth = features.shape
        if size > MOST_ROWS_SUMMED_AT_ONCE // 2 or depth < 4 * size:
            return self.replace(base=features)
        everything, groups = slice(0, size), spans(depth, samples_at_once(features, size))
        sums = sum_over(job, "Summing products", _sums, groups, features, everything, everything)
        return in_place_of(self, self.replace(base=features)._entries(sums, 0, 0), job)

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        groups = spans(self.base.shape[1], samples_at_once(self.base, _TILE_SIDE))
        for down in spans(out.shape[0], _TILE_SIDE):
            for across in spans(out.shape[1], _TILE_SIDE):
                left = slice(rows.start + down.start, rows.start + down.stop)
                right = slice(columns.start + across.start, columns.start + across.stop)
                sums = sum_over(None, "", _sums, groups, self.base, left, right)
                out[down, across] = self._entries(sums, left.start, right.start)
        return out

    def _entries(self, sums: np.ndarray, top: int, left: int) -> np.ndarray:
        (count, y, yy), (x, xy, xx) = sums
        divisor = np.maximum(count, 1)
        if self._ddof is None:
            spread_x, spread_y = xx - x * x / divisor, yy - y * y / divisor
            is_undefined = (spread_x <= _ROUNDING * xx) | (spread_y <= _ROUNDING * yy)
            scale = np.sqrt(np.abs(spread_x * spread_y))
            # A column that is constant throughout has been refused or allowed already.
            is_refused = is_undefined & ((count < 2) | ~self._is_constant(top, left, count.shape))
        else:
            scale = count - self._ddof
            is_refused = is_undefined = scale <= 0
        if is_refused.any() and not self._allows_undefined:
            row, column = np.argwhere(is_refused)[0]
            first, second = (describe_index(self.row_labels, index) for index in (top + row, left + column))
            raise InputError(
                f"{self.name} is undefined for columns {first} and {second}: they are known together in "
                f"{count[row, column]:,.0f} samples, which is too few or shows no variation; pass --drop, or "
                "--undefined zero (drop=, undefined='zero')"
            )
        return np.divide(xy - x * y / divisor, scale, out=np.zeros_like(xy), where=~is_undefined)

    def _is_constant(self, top: int, left: int, shape: tuple[int, ...]) -> np.ndarray:
        _, scales = self.base.measured
        is_flat = scales == 0
        return is_flat[top : top + shape[0], None] | is_flat[left : left + shape[1]]


def _sums(samples: slice, features: Source, rows: slice, columns: slice) -> np.ndarray:
    """Sums over the samples that know both x (a row) and y (a column): of 1, y, y²; and of x, xy, x²."""
    (x_known, x, xx), (y_known, y, yy) = (_powers(features.read(side, samples)) for side in (rows, columns))
    sums = np.empty((2, 3, len(x), len(y)))
    pairs = [(x_known, y_known), (x_known, y), (x_known, yy), (x, y_known), (x, y), (xx, y_known)]
    for total, (first, second) in zip(sums.reshape(6, len(x), len(y)), pairs, strict=True):
        np.matmul(first, second.T, out=total)
    return sums


def _powers(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    is_gap = np.isnan(values)
    values[is_gap] = 0
    return 1.0 - is_gap, values, values * values
