"""Rows with gaps. Each has a q×q posterior of its own, too small for LAPACK, so many are solved side by side.

Symmetric matrices are packed by rows of the lower triangle, one matrix to a column, and every inner loop runs
across the columns.
"""

import numpy as np

from distmmf.kernels.jit import kernel, strict_kernel

_LANES_IN_CACHE = 256


@kernel
def whiten(
    rows: np.ndarray, mean: np.ndarray, weight: np.ndarray, white: np.ndarray, seen: np.ndarray
) -> None:
    """Set `white` to `(rows − mean) · weight` and `seen` to 1, and both to 0 in the gaps."""
    for row in range(rows.shape[0]):
        for column in range(rows.shape[1]):
            value = (rows[row, column] - mean[column]) * weight[column]
            white[row, column] = value if value == value else 0.0
            seen[row, column] = 1.0 if value == value else 0.0


@strict_kernel
def solve_posteriors(packed: np.ndarray, vectors: np.ndarray, log_determinants: np.ndarray) -> None:
    """For each column, with `M = I + P` and `P` semidefinite: `P ← M⁻¹`, `b ← M⁻¹b`, and `log det M`."""
    _factor(packed, len(vectors), 1.0, log_determinants)
    _substitute(packed, vectors)
    _invert(packed, len(vectors))


@strict_kernel
def add_outer_products(packed: np.ndarray, vectors: np.ndarray) -> None:
    """Add `bbᵀ` to each column's matrix."""
    for i in range(len(vectors)):
        for j in range(i + 1):
            _add_product(packed[_at(i, j)], 1.0, vectors[i], vectors[j])


def log_determinants(packed: np.ndarray, size: int) -> np.ndarray:
    """Of each column's matrix. One that is not positive definite gives −∞ or NaN."""
    results = np.empty(packed.shape[1])
    for left in range(0, len(results), _LANES_IN_CACHE):
        part = slice(left, left + _LANES_IN_CACHE)
        _factor(packed[:, part].copy(), size, 0.0, results[part])
    return results


def multiply_packed(packed: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """`Pb` for each column."""
    products = np.zeros_like(vectors)
    _add_products(packed, vectors, products)
    return products


@strict_kernel
def _add_products(packed: np.ndarray, vectors: np.ndarray, products: np.ndarray) -> None:
    for i in range(len(vectors)):
        for j in range(len(vectors)):
            _add_product(products[i], 1.0, packed[_at(max(i, j), min(i, j))], vectors[j])


@strict_kernel
def _at(i: int, j: int) -> int:
    return i * (i + 1) // 2 + j


@strict_kernel
def _add_product(target: np.ndarray, sign: float, first: np.ndarray, second: np.ndarray) -> None:
    for lane in range(len(target)):
        target[lane] += sign * first[lane] * second[lane]


@strict_kernel
def _scale(target: np.ndarray, sign: float, factor: np.ndarray) -> None:
    for lane in range(len(target)):
        target[lane] *= sign * factor[lane]


@strict_kernel
def _factor(packed: np.ndarray, size: int, shift: float, log_determinants: np.ndarray) -> None:
    """`P ← L`, the Cholesky factor of `shift·I + P`, with the reciprocals on its diagonal."""
    for lane in range(len(log_determinants)):
        log_determinants[lane] = 0.0
    for i in range(size):
        for j in range(i + 1):
            entry = packed[_at(i, j)]
            for k in range(j):
                _add_product(entry, -1.0, packed[_at(i, k)], packed[_at(j, k)])
            if j < i:
                _scale(entry, 1.0, packed[_at(j, j)])
        pivot = packed[_at(i, i)]
        for lane in range(len(pivot)):
            # No pivot is under the shift, whatever rounding says.
            value = shift + max(pivot[lane], 0.0)
            log_determinants[lane] += np.log(value)
            pivot[lane] = 1.0 / np.sqrt(value)


@strict_kernel
def _substitute(factor: np.ndarray, vectors: np.ndarray) -> None:
    """`b ← L⁻ᵀL⁻¹b`. A product with the inverse would lose the likelihood's digits at small noise."""
    size = len(vectors)
    for i in range(size):
        for k in range(i):
            _add_product(vectors[i], -1.0, factor[_at(i, k)], vectors[k])
        _scale(vectors[i], 1.0, factor[_at(i, i)])
    for i in range(size - 1, -1, -1):
        for k in range(i + 1, size):
            _add_product(vectors[i], -1.0, factor[_at(k, i)], vectors[k])
        _scale(vectors[i], 1.0, factor[_at(i, i)])


@strict_kernel
def _invert(packed: np.ndarray, size: int) -> None:
    """`L ← L⁻¹ ← L⁻ᵀL⁻¹`, in an order that reads each entry before it is overwritten."""
    for i in range(size):
        for j in range(i):
            entry = packed[_at(i, j)]
            _scale(entry, 1.0, packed[_at(j, j)])
            for k in range(j + 1, i):
                _add_product(entry, 1.0, packed[_at(i, k)], packed[_at(k, j)])
            _scale(entry, -1.0, packed[_at(i, i)])
    for i in range(size):
        for j in range(i + 1):
            entry = packed[_at(i, j)]
            _scale(entry, 1.0, packed[_at(i, i)])
            for k in range(i + 1, size):
                _add_product(entry, 1.0, packed[_at(k, i)], packed[_at(k, j)])
