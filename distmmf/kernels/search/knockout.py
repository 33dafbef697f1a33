"""The paper's levels on a whole matrix in memory, where a retired row and its column are zero."""

import numpy as np

from distmmf.kernels.apply.rotate import apply_levels, rotation_scratch, tuple_size
from distmmf.kernels.jit import kernel
from distmmf.kernels.search.candidates import best_candidate, settle


@kernel
def apply_level(
    matrix: np.ndarray, tuples: np.ndarray, rotations: np.ndarray, level: int
) -> tuple[float, float]:
    """Rotate both sides and retire the wavelet; return its diagonal entry and the level's squared error."""
    size, members = tuple_size(tuples, level), tuples[level]
    scratch = rotation_scratch(matrix, tuples)
    apply_levels(matrix, tuples[level : level + 1], rotations[level : level + 1], False, scratch)
    before = np.empty(size)
    for a in range(size):
        for b in range(size):
            before[b] = matrix[members[a], members[b]]
        for b in range(size):
            entry = 0.0
            for c in range(size):
                entry += before[c] * rotations[level, b, c]
            matrix[members[a], members[b]] = entry
    for a in range(1, size):
        for column in range(len(matrix)):
            matrix[column, members[a]] = matrix[members[a], column]
    wavelet, squares = members[0], 0.0
    diagonal, matrix[wavelet, wavelet] = matrix[wavelet, wavelet], 0.0
    for column in range(len(matrix)):
        squares += matrix[wavelet, column] ** 2
        matrix[wavelet, column] = matrix[column, wavelet] = 0.0
    return diagonal, 2 * squares


@kernel
def float_row(
    matrix: np.ndarray,
    floating: int,
    tuples: np.ndarray,
    rotations: np.ndarray,
    diagonal: np.ndarray,
    errors: np.ndarray,
    rule: int,
    dictionary: np.ndarray,
) -> None:
    """InsertRow's loop over the standing `tuples`, which are updated, refitted and applied to `matrix`."""
    for level in range(len(tuples)):
        floating = _check_insert(
            matrix, floating, tuples[level], tuple_size(tuples, level), rotations[level], rule, dictionary
        )
        diagonal[level], errors[level] = apply_level(matrix, tuples, rotations, level)


@kernel
def _check_insert(
    matrix: np.ndarray,
    floating: int,
    members: np.ndarray,
    size: int,
    rotation: np.ndarray,
    rule: int,
    dictionary: np.ndarray,
) -> int:
    """Let the floating row challenge each member of a tuple in turn; return the row that floats on."""
    block, gram = np.empty((size + 1, size + 1)), np.empty((size + 1, size + 1))
    candidates = np.empty((size + 1, size), np.int64)
    for a in range(size + 1):
        row = members[a] if a < size else floating
        for b in range(a + 1):
            other = members[b] if b < size else floating
            product = 0.0
            for column in range(len(matrix)):
                product += matrix[row, column] * matrix[other, column]
            block[a, b] = block[b, a] = matrix[row, other]
            gram[a, b] = gram[b, a] = product
        # The standing tuple comes first, and so wins ties.
        for slot in range(size):
            candidates[a, slot] = size if slot == a - 1 else slot
    winner, _ = best_candidate(block, gram, candidates, rule, dictionary, rotation)
    if winner == 1:
        members[0], floating = floating, members[0]
    elif winner > 1:
        members[winner - 1] = floating
    settle(members, rotation, size, rule, np.bool_(False))
    return floating
