"""Round couplings, and multiply by them. They are a strict upper triangle in CSR form: starts, columns, values."""

import numpy as np

from distmmf.kernels.compression.bits import leading_zeros
from distmmf.kernels.jit import kernel, strict_kernel
from distmmf.kernels.lanes import lane_count, load, multiply_add, store

ROUND_UP = 0.42
"""Magnitudes round up only past 0.58, as smaller numbers are more common, and so have shorter codes."""
PRICE_OF_A_BIT = 0.1155
"""In squared steps: 2 ln 2 / 12, which is what rounding more finely would save for one more bit."""
BITS_OF_A_COUPLING = 2.0
"""Beside those of its distance from the one before."""


@strict_kernel
def round_couplings(
    starts: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    step: float,
    kept_starts: np.ndarray,
    kept_columns: np.ndarray,
    multiples: np.ndarray,
) -> float:
    """Keep the couplings that are worth their bits, as multiples of `step`. Return the squares lost, in steps."""
    kept, lost, per_step = 0, 0.0, 1 / step
    kept_starts[0] = 0
    for row in range(len(starts) - 1):
        previous = row
        for index in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            column, value = np.int64(columns[index]), values[index] * per_step
            size = abs(value)
            bits = BITS_OF_A_COUPLING + (64 - leading_zeros(column - previous))
            # One step in place of none saves size² − (size − 1)².
            is_kept = 2 * size - 1 > PRICE_OF_A_BIT * bits
            multiple = np.floor(size + ROUND_UP) * is_kept
            lost += (size - multiple) ** 2
            # Every coupling is written, and the next overwrites it unless it is kept: a branch would be slower.
            kept_columns[np.uint64(kept)], multiples[np.uint64(kept)] = column, np.copysign(multiple, value)
            previous += (column - previous) * is_kept
            kept += is_kept
        kept_starts[row + 1] = kept
    return lost


@strict_kernel
def add_vector_product(
    starts: np.ndarray, columns: np.ndarray, values: np.ndarray, x: np.ndarray, y: np.ndarray
) -> None:
    """`y += (T + Tᵀ) x` for the triangle `T`. With unsigned indices, the loop has no test for negative ones."""
    one, two = np.uint64(1), np.uint64(2)
    for row in range(len(x)):
        index, stop = np.uint64(starts[row]), np.uint64(starts[row + 1])
        own, even, odd = x[row], 0.0, 0.0
        while index + one < stop:
            first, second = np.uint32(columns[index]), np.uint32(columns[index + one])
            first_value, second_value = np.float64(values[index]), np.float64(values[index + one])
            even += first_value * x[first]
            odd += second_value * x[second]
            y[first] += first_value * own
            y[second] += second_value * own
            index += two
        if index < stop:
            even += values[index] * x[columns[index]]
            y[columns[index]] += values[index] * own
        y[row] += even + odd


@strict_kernel
def add_block_product(
    starts: np.ndarray, columns: np.ndarray, values: np.ndarray, x: np.ndarray, y: np.ndarray
) -> None:
    """The same for C-contiguous (m, n) blocks, two sets of lanes at a time."""
    width, lanes = x.shape[1], lane_count(x)
    for row in range(len(x)):
        for j in range(0, width, 2 * lanes):
            own, left, right = row * width + j, width - j, width - j - lanes
            x0, x1 = load(x, own, left), load(x, own + lanes, right)
            y0, y1 = load(y, own, left), load(y, own + lanes, right)
            for index in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
                at, value = columns[index] * width + j, values[index]
                y0 = multiply_add(value, load(x, at, left), y0)
                y1 = multiply_add(value, load(x, at + lanes, right), y1)
                store(y, at, left, multiply_add(value, x0, load(y, at, left)))
                store(y, at + lanes, right, multiply_add(value, x1, load(y, at + lanes, right)))
            store(y, own, left, y0)
            store(y, own + lanes, right, y1)


@strict_kernel
def add_sparse_rows_product(
    starts: np.ndarray, columns: np.ndarray, values: np.ndarray, x: np.ndarray, y: np.ndarray
) -> None:
    """`y += xᵀ T` for an (m, n) block that is nearly all zeros. `y` is (n, m)."""
    for lane in range(len(y)):
        own = y[lane]
        for row in range(len(x)):
            weight = x[row, lane]
            if weight != 0:
                for index in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
                    column = np.uint32(columns[index])
                    own[column] += weight * values[index]


@kernel
def add_low_rank_entries(
    starts: np.ndarray, columns: np.ndarray, values: np.ndarray, left: np.ndarray, right: np.ndarray
) -> None:
    """Add to each entry `(i, j)` of the triangle the product of `left[i]` and `right[j]`."""
    for row in range(len(left)):
        for index in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            column, total = np.uint32(columns[index]), 0.0
            for j in range(left.shape[1]):
                total += left[row, j] * right[column, j]
            values[index] += total
