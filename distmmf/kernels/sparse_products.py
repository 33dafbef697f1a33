"""A CSR matrix's products with float64 vectors, and its symmetry. With several vectors they outrun SciPy's.

The matrix comes as its three arrays. Indices are made unsigned, which spares the test for negative ones.
"""

import numpy as np

from distmmf.kernels.jit import kernel, strict_kernel
from distmmf.kernels.lanes import lane_count, load, multiply_add, store, zeros


@kernel
def multiply_columns(
    pointers: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    x: np.ndarray,
    out: np.ndarray,
    top: int,
    bottom: int,
) -> None:
    """The rows from `top` to `bottom` of `out = C x`, for vectors that are the columns of `x` (m, n)."""
    count, lanes = x.shape[1], lane_count(x)
    for row in range(top, bottom):
        entries = range(np.uintp(pointers[row]), np.uintp(pointers[row + 1]))
        for left in range(0, count, 2 * lanes):
            room, first, second = count - left, zeros(x), zeros(x)
            for entry in entries:
                place = indices[entry] * count + left
                first = multiply_add(values[entry], load(x, place, room), first)
                if room > lanes:
                    second = multiply_add(values[entry], load(x, place + lanes, room - lanes), second)
            store(out, row * count + left, room, first)
            if room > lanes:
                store(out, row * count + left + lanes, room - lanes, second)


@strict_kernel
def multiply_rows(
    pointers: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    x: np.ndarray,
    out: np.ndarray,
    top: int,
    bottom: int,
) -> None:
    """The same for one or two vectors that are the rows of `x`. The second costs next to nothing."""
    u, v = x[0], x[-1]
    for row in range(top, bottom):
        first = second = 0.0
        for entry in range(np.uintp(pointers[row]), np.uintp(pointers[row + 1])):
            column = np.uint32(indices[entry])
            first += values[entry] * u[column]
            second += values[entry] * v[column]
        out[0, row], out[-1, row] = first, second


@kernel
def is_exactly_symmetric(
    pointers: np.ndarray, indices: np.ndarray, values: np.ndarray, diagonal: np.ndarray
) -> bool:
    """If it is, this also fills in the `diagonal`, which starts as zeros. Each row's indices must ascend."""
    # The rows come in order, so the mirror image of an entry is the next one right of the diagonal in its own row.
    mirrors = np.empty_like(pointers)
    for row in range(len(diagonal)):
        entry, end = pointers[row], pointers[row + 1]
        while entry < end and indices[entry] < row:
            column = np.uint32(indices[entry])
            mirror = mirrors[column]
            if mirror == pointers[column + 1] or indices[mirror] != row or values[mirror] != values[entry]:
                return False
            mirrors[column], entry = mirror + 1, entry + 1
        if entry < end and indices[entry] == row:
            diagonal[row], entry = values[entry], entry + 1
        mirrors[row] = entry
    for row in range(len(diagonal)):  # noqa: SIM110 (Numba has no generator expressions)
        if mirrors[row] != pointers[row + 1]:
            return False
    return True
