"""The float64 Gram matrix of many narrow rows, converted and centred on the way.

With a few hundred columns, BLAS spends much of its time copying its operands. This reads a tile where it was
written, and keeps a 4 × 32 patch of the result in registers, which takes those of AVX-512.
"""

from functools import cache
from typing import Any

import numpy as np
from llvmlite.binding import get_host_cpu_features

from distmmf.kernels.jit import strict_kernel
from distmmf.kernels.lanes import load, multiply_add, store, zeros
from distmmf.kernels.memory import aligned_zeros

_TILE_ROWS = 96
_LANES = 8
_PATCH_COLUMNS = 4 * _LANES


@cache
def beats_blas(width: int) -> bool:
    return width <= 1024 and bool(get_host_cpu_features().get("avx512f"))


def shifted_products(block: np.ndarray, shift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`YᵀY` and the column sums of `Y = block − shift`."""
    width = block.shape[1]
    # The extra lanes keep a power of two from mapping every row to the same cache sets.
    stride = -(-width // _PATCH_COLUMNS) * _PATCH_COLUMNS + _LANES
    tile, gram = aligned_zeros((_TILE_ROWS, stride), float), aligned_zeros((stride, stride), float)
    total = np.zeros(width)
    _accumulate(block, shift, tile, gram, total)
    lower = np.tril(gram[:width, :width])
    return lower + np.tril(lower, -1).T, total


@strict_kernel
def _accumulate(
    block: np.ndarray, shift: np.ndarray, tile: np.ndarray, gram: np.ndarray, total: np.ndarray
) -> None:
    count, width = block.shape
    for top in range(0, count, len(tile)):
        height = min(len(tile), count - top)
        for row in range(height):
            for column in range(width):
                value = block[top + row, column] - shift[column]
                tile[row, column] = value
                total[column] += value
        for left in range(0, width, _PATCH_COLUMNS):
            for first in range(left, width, 4):
                _add_patch(tile, height, first, left, gram)


@strict_kernel
def _add_patch(tile: np.ndarray, height: int, first: int, left: int, gram: np.ndarray) -> None:
    """Add the products of the 4 columns from `first` with the 32 from `left`."""
    stride = tile.shape[1]
    at = first * stride + left
    a = b = c = d = (zeros(gram), zeros(gram), zeros(gram), zeros(gram))
    for row in range(height):
        values, factors = _load(tile, row * stride + left), tile[row, first:]
        a = _add_multiple(factors[0], values, a)
        b = _add_multiple(factors[1], values, b)
        c = _add_multiple(factors[2], values, c)
        d = _add_multiple(factors[3], values, d)
    _add_to(gram, at, a)
    _add_to(gram, at + stride, b)
    _add_to(gram, at + 2 * stride, c)
    _add_to(gram, at + 3 * stride, d)


@strict_kernel
def _load(array: np.ndarray, at: int) -> Any:
    return (
        load(array, at, _LANES),
        load(array, at + _LANES, _LANES),
        load(array, at + 2 * _LANES, _LANES),
        load(array, at + 3 * _LANES, _LANES),
    )


@strict_kernel
def _add_to(array: np.ndarray, at: int, values: Any) -> None:
    for index in range(4):
        place = at + index * _LANES
        store(array, place, _LANES, multiply_add(1.0, values[index], load(array, place, _LANES)))


@strict_kernel
def _add_multiple(factor: float, values: Any, totals: Any) -> Any:
    return (
        multiply_add(factor, values[0], totals[0]),
        multiply_add(factor, values[1], totals[1]),
        multiply_add(factor, values[2], totals[2]),
        multiply_add(factor, values[3], totals[3]),
    )
