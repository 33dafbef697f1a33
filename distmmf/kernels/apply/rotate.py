"""Apply `Q = Q_L ⋯ Q_1` or its transpose to the rows of an array, in place.

`tuples` is (levels, order), padded at the end with -1; `rotations` is (levels, order, order), in the array's
dtype. Rows that are a multiple of 64 bytes long, and aligned so, are the fastest. Nothing is checked here.
"""

from typing import Any

import numpy as np

from distmmf.kernels.jit import inner_kernel, kernel, strict_kernel
from distmmf.kernels.lanes import lane_count, load, multiply_add, store, zeros


def rotate_rows(x: np.ndarray, tuples: np.ndarray, rotations: np.ndarray) -> None:
    """`x ← Q x` for a C-contiguous (m, n) array."""
    _apply(x, tuples, rotations, False)


def unrotate_rows(x: np.ndarray, tuples: np.ndarray, rotations: np.ndarray) -> None:
    """`x ← Qᵀ x` for a C-contiguous (m, n) array."""
    _apply(x, tuples, rotations, True)


def _apply(x: np.ndarray, tuples: np.ndarray, rotations: np.ndarray, inverse: bool) -> None:
    """`apply_levels` from Python. It compiles only this order's kernel."""
    order, tuples, rotations = tuples.shape[1], read_only(tuples), read_only(rotations)
    if order == 2:
        _apply_pairs(x, tuples, rotations, inverse)
    elif order <= 4:
        apply_quadruples(x, tuples, rotations, inverse)
    else:
        apply_any_order(x, tuples, rotations, inverse, rotation_scratch(x, tuples))


def read_only(array: np.ndarray) -> np.ndarray:
    """A view that cannot be written. A result's arrays are such, and Numba would compile anew for others."""
    view = array.view()
    view.flags.writeable = False
    return view


def rotate_both_sides(matrix: np.ndarray, tuples: np.ndarray, rotations: np.ndarray) -> np.ndarray:
    """`Q C Qᵀ` for a symmetric `C`, as a new array."""
    rotated = np.array(matrix, order="C")
    rotate_rows(rotated, tuples, rotations)
    rotated = np.ascontiguousarray(rotated.T)
    rotate_rows(rotated, tuples, rotations)
    return rotated


@inner_kernel
def tuple_size(tuples: np.ndarray, level: int) -> int:
    """The members of a level's tuple, less its padding."""
    size = tuples.shape[1]
    while tuples[level, size - 1] < 0:
        size -= 1
    return size


@kernel
def rotation_scratch(x: np.ndarray, tuples: np.ndarray) -> np.ndarray:
    """Room for two sets of lanes from each row of a tuple."""
    return np.empty(2 * tuples.shape[1] * lane_count(x), x.dtype)


@inner_kernel
def apply_levels(
    x: np.ndarray, tuples: np.ndarray, rotations: np.ndarray, inverse: Any, scratch: np.ndarray
) -> None:
    """`rotate_rows` or its inverse, for kernels that call it too often to allocate."""
    order = tuples.shape[1]
    if order == 2:
        _apply_pairs(x, tuples, rotations, inverse)
    elif order <= 4:
        apply_quadruples(x, tuples, rotations, inverse)
    else:
        apply_any_order(x, tuples, rotations, inverse, scratch)


@strict_kernel
def _apply_pairs(x: np.ndarray, tuples: np.ndarray, rotations: np.ndarray, inverse: Any) -> None:
    width, zero = x.shape[1], zeros(x)
    for step in range(len(tuples)):
        level = len(tuples) - 1 - step if inverse else step
        t0, t1 = tuples[level, 0], tuples[level, 1]
        o00, o01 = rotations[level, 0, 0], rotations[level, 0, 1]
        o10, o11 = rotations[level, 1, 0], rotations[level, 1, 1]
        if inverse:
            o01, o10 = o10, o01
        if t1 < 0:
            t1, o01 = t0, x.dtype.type(0)
        if width == 1:
            x[t1, 0], x[t0, 0] = o10 * x[t0, 0] + o11 * x[t1, 0], o00 * x[t0, 0] + o01 * x[t1, 0]
            continue
        for j in range(0, width, lane_count(x)):
            x0, x1 = load(x, t0 * width + j, width - j), load(x, t1 * width + j, width - j)
            store(x, t1 * width + j, width - j, multiply_add(o11, x1, multiply_add(o10, x0, zero)))
            store(x, t0 * width + j, width - j, multiply_add(o00, x0, multiply_add(o01, x1, zero)))


@inner_kernel
def combine_lanes(o: Any, rows: Any, zero: Any) -> Any:
    """The sum of four rows' lanes, each times its coefficient."""
    total = multiply_add(o[1], rows[1], multiply_add(o[0], rows[0], zero))
    return multiply_add(o[3], rows[3], multiply_add(o[2], rows[2], total))


@inner_kernel
def _combine_numbers(o: Any, rows: Any) -> float:
    return o[0] * rows[0] + o[1] * rows[1] + o[2] * rows[2] + o[3] * rows[3]


@inner_kernel
def four_coefficients(rotations: np.ndarray, start: int, stride: int, size: int) -> Any:
    """A row or a column of a rotation, padded with zeros."""
    entries, zero = rotations.flat, rotations.dtype.type(0)
    return (
        entries[start],
        entries[start + stride] if size > 1 else zero,
        entries[start + 2 * stride] if size > 2 else zero,
        entries[start + 3 * stride] if size > 3 else zero,
    )


@strict_kernel
def apply_quadruples(x: np.ndarray, tuples: np.ndarray, rotations: np.ndarray, inverse: Any) -> None:
    """All sixteen coefficients stay in registers. A shorter tuple has its last row computed again."""
    width, order, zero = x.shape[1], tuples.shape[1], zeros(x)
    down, across = (1, order) if inverse else (order, 1)
    for step in range(len(tuples)):
        level = len(tuples) - 1 - step if inverse else step
        size, start = tuple_size(tuples, level), level * order * order
        a1, a2, a3 = min(1, size - 1), min(2, size - 1), size - 1
        t0, t1, t2, t3 = tuples[level, 0], tuples[level, a1], tuples[level, a2], tuples[level, a3]
        o0 = four_coefficients(rotations, start, across, size)
        o1 = four_coefficients(rotations, start + a1 * down, across, size)
        o2 = four_coefficients(rotations, start + a2 * down, across, size)
        o3 = four_coefficients(rotations, start + a3 * down, across, size)
        if width == 1:
            old = x[t0, 0], x[t1, 0], x[t2, 0], x[t3, 0]
            x[t0, 0], x[t1, 0] = _combine_numbers(o0, old), _combine_numbers(o1, old)
            x[t2, 0], x[t3, 0] = _combine_numbers(o2, old), _combine_numbers(o3, old)
            continue
        for j in range(0, width, lane_count(x)):
            p0, p1, p2, p3, room = t0 * width + j, t1 * width + j, t2 * width + j, t3 * width + j, width - j
            rows = load(x, p0, room), load(x, p1, room), load(x, p2, room), load(x, p3, room)
            store(x, p0, room, combine_lanes(o0, rows, zero))
            store(x, p1, room, combine_lanes(o1, rows, zero))
            store(x, p2, room, combine_lanes(o2, rows, zero))
            store(x, p3, room, combine_lanes(o3, rows, zero))


@strict_kernel
def apply_any_order(
    x: np.ndarray, tuples: np.ndarray, rotations: np.ndarray, inverse: Any, before: np.ndarray
) -> None:
    """Four rows by two sets of lanes at a time: eight independent sums hide the latency of a multiply-add."""
    width, order, lanes = x.shape[1], tuples.shape[1], lane_count(x)
    down, across = (1, order) if inverse else (order, 1)
    entries = rotations.flat
    for step in range(len(tuples)):
        level = len(tuples) - 1 - step if inverse else step
        size, start = tuple_size(tuples, level), level * order * order
        if width == 1:
            for b in range(size):
                before[b] = x[tuples[level, b], 0]
            for a in range(size):
                total = x.dtype.type(0)
                for b in range(size):
                    total += entries[start + a * down + b * across] * before[b]
                x[tuples[level, a], 0] = total
            continue
        for j in range(0, width, 2 * lanes):
            left, right = width - j, width - j - lanes
            for b in range(size):
                position = tuples[level, b] * width + j
                store(before, 2 * b * lanes, lanes, load(x, position, left))
                store(before, (2 * b + 1) * lanes, lanes, load(x, position + lanes, right))
            for a0 in range(0, size, 4):
                a1, a2, a3 = min(a0 + 1, size - 1), min(a0 + 2, size - 1), min(a0 + 3, size - 1)
                p0 = p1 = p2 = p3 = q0 = q1 = q2 = q3 = zeros(x)
                for b in range(size):
                    p, q = load(before, 2 * b * lanes, lanes), load(before, (2 * b + 1) * lanes, lanes)
                    column = start + b * across
                    o0, o1 = entries[column + a0 * down], entries[column + a1 * down]
                    o2, o3 = entries[column + a2 * down], entries[column + a3 * down]
                    p0, q0 = multiply_add(o0, p, p0), multiply_add(o0, q, q0)
                    p1, q1 = multiply_add(o1, p, p1), multiply_add(o1, q, q1)
                    p2, q2 = multiply_add(o2, p, p2), multiply_add(o2, q, q2)
                    p3, q3 = multiply_add(o3, p, p3), multiply_add(o3, q, q3)
                _store_two(x, tuples[level, a0] * width + j, left, p0, q0)
                _store_two(x, tuples[level, a1] * width + j, left, p1, q1)
                _store_two(x, tuples[level, a2] * width + j, left, p2, q2)
                _store_two(x, tuples[level, a3] * width + j, left, p3, q3)


@inner_kernel
def _store_two(x: np.ndarray, position: int, room: int, first: Any, second: Any) -> None:
    lanes = lane_count(x)
    store(x, position, room, first)
    store(x, position + lanes, room - lanes, second)
