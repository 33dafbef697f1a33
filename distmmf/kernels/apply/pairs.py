"""Work on a `pair`: two blocks `[X Y]` of equal width, side by side, so that one call rotates both."""

import numpy as np

from distmmf.kernels.apply.rotate import (
    apply_any_order,
    apply_quadruples,
    read_only,
    rotation_scratch,
    tuple_size,
)
from distmmf.kernels.jit import inner_kernel, strict_kernel
from distmmf.kernels.lanes import lane_count, load, multiply_add, store, sum_lanes, zeros


@strict_kernel
def fill_pair(pair: np.ndarray, panel: np.ndarray, first: int, diagonal_row: int, scale: float) -> None:
    """`X` = the panel's columns from `first` on, scaled; `Y` = the identity's, from column `diagonal_row` on."""
    width = pair.shape[1] // 2
    for row in range(len(pair)):
        given, x, y = panel[row, first:], pair[row], pair[row, width:]
        for j in range(width):
            x[j] = given[j] * scale
        for j in range(width):
            y[j] = 0
    for j in range(width):
        pair[diagonal_row + j, width + j] = 1


@strict_kernel
def add_row_products(pair: np.ndarray, left: int, right: int, rows: np.ndarray, sums: np.ndarray) -> None:
    """Add the inner product of each row's halves `left` and `right` (0 or 1) to `sums[rows]`."""
    width = pair.shape[1] // 2
    for row in range(len(pair)):
        total, x, y = zeros(pair), (2 * row + left) * width, (2 * row + right) * width
        for j in range(0, width, lane_count(pair)):
            total = multiply_add(load(pair, x + j, width - j), load(pair, y + j, width - j), total)
        sums[rows[row]] += sum_lanes(total)


@strict_kernel
def subtract_scaled(pair: np.ndarray, rows: np.ndarray, diagonal: np.ndarray) -> None:
    """`Y ← X − diag(diagonal[rows]) Y`."""
    width = pair.shape[1] // 2
    for row in range(len(pair)):
        factor, x, y = -diagonal[rows[row]], 2 * row * width, (2 * row + 1) * width
        for j in range(0, width, lane_count(pair)):
            room = width - j
            store(pair, y + j, room, multiply_add(factor, load(pair, y + j, room), load(pair, x + j, room)))


def add_level_products(
    pair: np.ndarray, tuples: np.ndarray, rotations: np.ndarray, products: np.ndarray
) -> None:
    """Undo the levels on `pair = [X Y]`; just before each is undone, add `X[t] Y[t]ᵀ` to `products[level]`."""
    scratch = rotation_scratch(pair, tuples) if tuples.shape[1] > 4 else None
    _undo_levels(pair, read_only(tuples), read_only(rotations), products, scratch)


@strict_kernel
def _undo_levels(
    pair: np.ndarray,
    tuples: np.ndarray,
    rotations: np.ndarray,
    products: np.ndarray,
    scratch: np.ndarray | None,
) -> None:
    for level in range(len(tuples) - 1, -1, -1):
        _add_products(pair, tuples, level, products)
        # Numba compiles only the side of this test that applies.
        if scratch is None:
            apply_quadruples(pair, tuples[level : level + 1], rotations[level : level + 1], True)
        else:
            apply_any_order(pair, tuples[level : level + 1], rotations[level : level + 1], True, scratch)


@inner_kernel
def _add_products(pair: np.ndarray, tuples: np.ndarray, level: int, products: np.ndarray) -> None:
    size, width = tuple_size(tuples, level), pair.shape[1] // 2
    for a in range(0, size, 2):
        x0, x1 = tuples[level, a] * 2 * width, tuples[level, min(a + 1, size - 1)] * 2 * width
        for b in range(0, size, 2):
            y0, y1 = (2 * tuples[level, b] + 1) * width, (2 * tuples[level, min(b + 1, size - 1)] + 1) * width
            s00 = s01 = s10 = s11 = zeros(pair)
            for j in range(0, width, lane_count(pair)):
                room = width - j
                p0, p1, q0, q1 = (
                    load(pair, x0 + j, room),
                    load(pair, x1 + j, room),
                    load(pair, y0 + j, room),
                    load(pair, y1 + j, room),
                )
                s00, s01 = multiply_add(p0, q0, s00), multiply_add(p0, q1, s01)
                s10, s11 = multiply_add(p1, q0, s10), multiply_add(p1, q1, s11)
            products[level, a, b] += sum_lanes(s00)
            if b + 1 < size:
                products[level, a, b + 1] += sum_lanes(s01)
            if a + 1 < size:
                products[level, a + 1, b] += sum_lanes(s10)
                if b + 1 < size:
                    products[level, a + 1, b + 1] += sum_lanes(s11)
