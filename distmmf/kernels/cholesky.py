"""The Cholesky factor `L` of a sparse matrix, a row at a time, and solves with it.

The matrix comes as the arrays of its lower triangle in CSR form. `L` is in CSC form, with the diagonal entry first
in each column. In the elimination tree, a column's parent is the first row below the diagonal in which it has an
entry. Row k of `L` has entries in the columns on the tree's paths from the matrix's own entries up to k.
"""

import numpy as np

from distmmf.kernels.jit import kernel
from distmmf.kernels.lanes import lane_count, load, multiply_add, store


@kernel
def count_entries(
    pointers: np.ndarray, indices: np.ndarray, most: int, parents: np.ndarray, counts: np.ndarray
) -> bool:
    """Find the tree, given `parents` of −1, and add each column's entries to `counts`, unless they exceed `most`."""
    visited, total = parents.copy(), 0
    for row in range(len(parents)):
        visited[row] = row
        counts[row] += 1
        for column in indices[pointers[row] : pointers[row + 1]]:
            while visited[column] != row:
                if parents[column] < 0:
                    parents[column] = row
                counts[column] += 1
                visited[column], column, total = row, parents[column], total + 1
        if total > most:
            return False
    return True


@kernel
def factorize_rows(
    pointers: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    diagonal: np.ndarray,
    parents: np.ndarray,
    starts: np.ndarray,
    rows: np.ndarray,
    factor: np.ndarray,
) -> bool:
    """Fill in the `rows` and the values of `L`, whose columns begin at `starts`. Stop if a pivot is not positive."""
    size = len(parents)
    ends, visited, stack, work = starts[:-1] + 1, parents.copy(), parents.copy(), np.zeros(size)
    for row in range(size):
        top, visited[row] = size, row
        for entry in range(pointers[row + 1] - 1, pointers[row] - 1, -1):
            column, length = indices[entry], 0
            work[column] = values[entry]
            while visited[column] != row:
                stack[length] = column
                visited[column], column, length = row, parents[column], length + 1
            # Each path goes in front of the earlier ones, so every column comes before those that it updates.
            for place in range(length - 1, -1, -1):
                top -= 1
                stack[top] = stack[place]
        pivot = diagonal[row]
        for column in stack[top:]:
            first, end = starts[column], ends[column]
            weight = work[column] / factor[first]
            for entry in range(np.uintp(first + 1), np.uintp(end)):
                work[np.uintp(rows[entry])] -= weight * factor[entry]
            pivot -= weight * weight
            work[column], rows[end], factor[end], ends[column] = 0.0, row, weight, end + 1
        if not pivot > 0:
            return False
        rows[starts[row]], factor[starts[row]] = row, np.sqrt(pivot)
    return True


@kernel
def solve_lower(starts: np.ndarray, rows: np.ndarray, factor: np.ndarray, x: np.ndarray) -> None:
    """Replace the columns of `x` (m, n) by `L⁻¹ x`."""
    count, lanes = x.shape[1], lane_count(x)
    for column in range(len(x)):
        for vector in range(count):
            x[column, vector] /= factor[starts[column]]
        for left in range(0, count, lanes):
            room = count - left
            solved = load(x, column * count + left, room)
            for entry in range(np.uintp(starts[column] + 1), np.uintp(starts[column + 1])):
                if room == 1:
                    x[np.uintp(rows[entry]), left] -= factor[entry] * x[column, left]
                else:
                    place = rows[entry] * count + left
                    store(x, place, room, multiply_add(-factor[entry], solved, load(x, place, room)))


@kernel
def solve_upper(starts: np.ndarray, rows: np.ndarray, factor: np.ndarray, x: np.ndarray) -> None:
    """Replace the columns of `x` (m, n) by `L⁻ᵀ x`."""
    count, lanes = x.shape[1], lane_count(x)
    for column in range(len(x) - 1, -1, -1):
        for left in range(0, count, lanes):
            room = count - left
            total = load(x, column * count + left, room)
            for entry in range(np.uintp(starts[column] + 1), np.uintp(starts[column + 1])):
                total = multiply_add(-factor[entry], load(x, rows[entry] * count + left, room), total)
            store(x, column * count + left, room, total)
        for vector in range(count):
            x[column, vector] /= factor[starts[column]]
