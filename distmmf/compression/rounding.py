"""The numbers of `UΛUᵀ` and `H` as multiples of one **step**, which trades error against bytes.

An error in an entry of `UΛ` costs as much as one in a coupling. So the same step is the best one for both.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from distmmf.compression.coding import decode, encode, require, unzigzag, zigzag
from distmmf.kernels.compression.couplings import ROUND_UP, round_couplings
from distmmf.linalg.low_rank import LowRank

WEAKEST_VECTOR = 0.7
"""A column of `UΛ` whose entries are smaller than this many steps, in root mean square, is not worth its bits."""


@dataclass(frozen=True)
class Rounded:
    """Whole numbers, which stand for `H = step (diag(diagonal) + T + Tᵀ)` and `step Fᵀ diag(1 / divisors) F`."""

    step: float
    diagonal: np.ndarray
    couplings: csr_array
    """`T`, a strict upper triangle."""
    factor: np.ndarray
    """`F`, (rank, m)."""
    divisors: np.ndarray

    def encode(self) -> dict[str, np.ndarray]:
        """The stored arrays."""
        return {
            "low_rank": encode(zigzag(np.diff(self.divisors, prepend=0)), zigzag(self.factor)),
            "diagonal": encode(zigzag(self.diagonal)),
            "couplings": encode_couplings(self.couplings),
        }

    @classmethod
    def decode(cls, arrays: Mapping[str, np.ndarray], step: float) -> Rounded:
        (diagonal,), (changes, factor) = decode(arrays["diagonal"]), decode(arrays["low_rank"])
        divisors, size = np.cumsum(unzigzag(changes)), len(diagonal)
        require(divisors.all() and 0 < step < np.inf, "a divisor or its step is out of range")
        couplings = _decode_couplings(arrays["couplings"], size)
        return cls(
            step, unzigzag(diagonal), couplings, unzigzag(factor).reshape(len(divisors), size), divisors
        )


def encode_couplings(couplings: csr_array) -> np.ndarray:
    """Each row's count, each coupling's gap from the one before or from the diagonal, and its multiple."""
    counts, columns, multiples = np.diff(couplings.indptr), couplings.indices, couplings.data
    gaps, rows = np.diff(columns, prepend=np.int64(0)), np.flatnonzero(counts)
    firsts = couplings.indptr[rows]
    gaps[firsts] = columns[firsts] - rows
    return encode(counts, gaps - 1, zigzag(multiples) - 1)


def _decode_couplings(coded: np.ndarray, size: int) -> csr_array:
    counts, gaps, multiples = decode(coded)
    require(
        len(counts) == size and max(counts.max(), gaps.max(initial=0)) < size, "its couplings are misplaced"
    )
    require(counts.sum() == len(gaps) == len(multiples), "it lacks couplings")
    starts, reach = np.r_[0, np.cumsum(counts)], np.r_[0, np.cumsum(gaps + 1)]
    columns = reach[1:] + np.repeat(np.arange(size) - reach[starts[:-1]], counts)
    require(columns.max(initial=0) < size, "a coupling lies outside the matrix")
    return triangle(starts, columns, unzigzag(multiples + 1))


def triangle(starts: np.ndarray, columns: np.ndarray, values: np.ndarray) -> csr_array:
    """A square CSR array, with indices of four bytes while they suffice."""
    index = np.int32 if starts[-1] < 2**31 else np.int64
    parts = values, columns.astype(index, copy=False), starts.astype(index)
    return csr_array(parts, shape=(len(starts) - 1,) * 2)


@dataclass(frozen=True)
class Unrounded:
    """`UΛUᵀ`, the diagonal of `H`, and those of its couplings that might be kept."""

    low_rank: LowRank
    diagonal: np.ndarray
    couplings: csr_array

    def round(self, step: float) -> Rounded:
        diagonal = np.rint(self.diagonal / step).astype(np.int64)
        return Rounded(
            step, diagonal, rounded_couplings(self.couplings, step)[0], *_factor(self.low_rank, step)
        )


def rounded_couplings(couplings: csr_array, step: float) -> tuple[csr_array, float]:
    """The multiples of the step that are worth keeping, and the squared error that this leaves in both triangles."""
    starts, columns = np.empty(couplings.shape[0] + 1, np.int64), np.empty_like(couplings.indices)
    multiples = np.empty(len(columns), np.int64)
    lost = round_couplings(
        couplings.indptr, couplings.indices, couplings.data, step, starts, columns, multiples
    )
    return triangle(starts, columns[: starts[-1]], multiples[: starts[-1]]), 2 * lost * step**2


def _factor(low_rank: LowRank, step: float) -> tuple[np.ndarray, np.ndarray]:
    """Round each column of `UΛ`, and fit its weight to what that made of it."""
    vectors, values = low_rank
    kept = np.flatnonzero(np.abs(values) > WEAKEST_VECTOR * step * np.sqrt(len(vectors)))
    factor, divisors = np.empty((len(kept), len(vectors)), np.int64), np.empty(len(kept), np.int64)
    for index, (vector, value) in enumerate(zip(vectors.T[kept], values[kept] / step, strict=True)):
        exact = np.float64(abs(value)) * vector
        multiples = np.trunc(exact + np.copysign(ROUND_UP, exact))
        weight = ((multiples @ exact) / (multiples @ multiples)) ** 2
        factor[index], divisors[index] = multiples, round(value / weight)
    return factor, divisors
