"""What wavelets miss of a tile of a sketch, and how that changes as each level turns.

A `pair` is `[Y W]`, side by side. Rotated, it is `[X Z]`, and a wavelet's row misses `r = x − λz`.
"""

from typing import Any

import numpy as np

from distmmf.kernels.apply.rotate import apply_levels, combine_lanes, four_coefficients, tuple_size
from distmmf.kernels.jit import inner_kernel, strict_kernel
from distmmf.kernels.lanes import lane_count, load, multiply_add, store, sum_lanes, zeros


@strict_kernel
def add_gradient(
    pair: np.ndarray,
    missed: np.ndarray,
    tuples: np.ndarray,
    rotations: np.ndarray,
    diagonal: np.ndarray,
    sums: np.ndarray,
    gradient: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Undo the levels on a rotated pair. Add each wavelet's `r·r`, `r·z` and `z·z` to `sums`.

    `missed` is room for `[r, −λr]`, and zero in the core's rows. Half the derivative of `Σ r·r` by the angle between
    each two members of a level is added to `gradient`, in the order of `numpy.triu_indices`.
    """
    for level in range(len(tuples) - 1, -1, -1):
        _fill_missed(pair, missed, tuples[level, 0], diagonal[level], sums, level)
        if tuples.shape[1] == 4 and tuples[level, 3] >= 0:
            _undo_quadruple(pair, missed, tuples, rotations, level, gradient)
            continue
        _add_angles(pair, missed, tuples, level, gradient)
        apply_levels(pair, tuples[level : level + 1], rotations[level : level + 1], np.bool_(True), scratch)
        apply_levels(missed, tuples[level : level + 1], rotations[level : level + 1], np.bool_(True), scratch)


@inner_kernel
def _fill_missed(
    pair: np.ndarray, missed: np.ndarray, row: int, diagonal: float, sums: np.ndarray, level: int
) -> None:
    width, lanes = pair.shape[1] // 2, lane_count(pair)
    zero = rr = rz = zz = zeros(pair)
    for x in range(2 * row * width, (2 * row + 1) * width, lanes):
        z = load(pair, x + width, lanes)
        r = multiply_add(-diagonal, z, load(pair, x, lanes))
        store(missed, x, lanes, r)
        store(missed, x + width, lanes, multiply_add(-diagonal, r, zero))
        rr, rz, zz = multiply_add(r, r, rr), multiply_add(r, z, rz), multiply_add(z, z, zz)
    sums[level, 0] += sum_lanes(rr)
    sums[level, 1] += sum_lanes(rz)
    sums[level, 2] += sum_lanes(zz)


@inner_kernel
def _add_angles(
    pair: np.ndarray, missed: np.ndarray, tuples: np.ndarray, level: int, gradient: np.ndarray
) -> None:
    size, order, width, lanes = tuple_size(tuples, level), tuples.shape[1], pair.shape[1], lane_count(pair)
    for a in range(size):
        first, angle = tuples[level, a] * width, a * (2 * order - a - 1) // 2 - a - 1
        for b in range(a + 1, size):
            second, towards, away = tuples[level, b] * width, zeros(pair), zeros(pair)
            for j in range(0, width, lanes):
                towards = multiply_add(load(missed, first + j, lanes), load(pair, second + j, lanes), towards)
                away = multiply_add(load(missed, second + j, lanes), load(pair, first + j, lanes), away)
            gradient[level, angle + b] += sum_lanes(multiply_add(pair.dtype.type(-1), away, towards))


@inner_kernel
def _load_four(array: np.ndarray, starts: Any, j: int) -> Any:
    lanes = lane_count(array)
    return (
        load(array, starts[0] + j, lanes),
        load(array, starts[1] + j, lanes),
        load(array, starts[2] + j, lanes),
        load(array, starts[3] + j, lanes),
    )


@inner_kernel
def _store_four(array: np.ndarray, starts: Any, j: int, rotation: Any, rows: Any) -> None:
    lanes, zero = lane_count(array), zeros(array)
    store(array, starts[0] + j, lanes, combine_lanes(rotation[0], rows, zero))
    store(array, starts[1] + j, lanes, combine_lanes(rotation[1], rows, zero))
    store(array, starts[2] + j, lanes, combine_lanes(rotation[2], rows, zero))
    store(array, starts[3] + j, lanes, combine_lanes(rotation[3], rows, zero))


@inner_kernel
def _undo_quadruple(
    pair: np.ndarray,
    missed: np.ndarray,
    tuples: np.ndarray,
    rotations: np.ndarray,
    level: int,
    gradient: np.ndarray,
) -> None:
    """The default order's level in one go, so that each row is loaded once."""
    width, first, minus = pair.shape[1], 16 * level, pair.dtype.type(-1)
    starts = (
        tuples[level, 0] * width,
        tuples[level, 1] * width,
        tuples[level, 2] * width,
        tuples[level, 3] * width,
    )
    inverse = (
        four_coefficients(rotations, first, 4, 4),
        four_coefficients(rotations, first + 1, 4, 4),
        four_coefficients(rotations, first + 2, 4, 4),
        four_coefficients(rotations, first + 3, 4, 4),
    )
    zero = g01 = g02 = g03 = g12 = g13 = g23 = zeros(pair)
    for j in range(0, width, lane_count(pair)):
        x, r = _load_four(pair, starts, j), _load_four(missed, starts, j)
        n0, n1, n2 = (
            multiply_add(minus, x[0], zero),
            multiply_add(minus, x[1], zero),
            multiply_add(minus, x[2], zero),
        )
        g01 = multiply_add(r[1], n0, multiply_add(r[0], x[1], g01))
        g02 = multiply_add(r[2], n0, multiply_add(r[0], x[2], g02))
        g03 = multiply_add(r[3], n0, multiply_add(r[0], x[3], g03))
        g12 = multiply_add(r[2], n1, multiply_add(r[1], x[2], g12))
        g13 = multiply_add(r[3], n1, multiply_add(r[1], x[3], g13))
        g23 = multiply_add(r[3], n2, multiply_add(r[2], x[3], g23))
        _store_four(pair, starts, j, inverse, x)
        _store_four(missed, starts, j, inverse, r)
    gradient[level, 0] += sum_lanes(g01)
    gradient[level, 1] += sum_lanes(g02)
    gradient[level, 2] += sum_lanes(g03)
    gradient[level, 3] += sum_lanes(g12)
    gradient[level, 4] += sum_lanes(g13)
    gradient[level, 5] += sum_lanes(g23)
