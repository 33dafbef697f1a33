"""Small matrices, one for each level, with the levels along the last axis so that NumPy works on all at once.

A level's turn is a skew matrix, given by its *angles*: the entries above the diagonal, row by row.
"""

from functools import cache

import numpy as np


@cache
def above_diagonal(order: int) -> tuple[np.ndarray, np.ndarray]:
    """The row and the column of each angle."""
    return np.triu_indices(order, 1)


def levels_last(matrices: np.ndarray, dtype: type) -> np.ndarray:
    return np.ascontiguousarray(matrices.transpose(1, 2, 0), dtype)


def skew(angles: np.ndarray, order: int, dtype: type) -> np.ndarray:
    """(order, order, levels), from (levels, angles)."""
    turns: np.ndarray = np.zeros((order, order, len(angles)), dtype)
    rows, columns = above_diagonal(order)
    turns[rows, columns] = angles.T
    return turns - turns.swapaxes(0, 1)


def times(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("abl,bcl->acl", left, right)


def turned(rotations: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Cayley's transform `(I − K/2)⁻¹(I + K/2) O` of (levels, order, order) rotations. Padding stays the identity."""
    order, before = rotations.shape[1], levels_last(rotations, np.float64)
    # This is 2 (I − K/2)⁻¹ O − O. The symmetric part of I − K/2 is I, so elimination needs no pivoting.
    system = np.concatenate([np.eye(order)[..., None] - skew(angles, order, np.float64) / 2, before], axis=1)
    for pivot in range(order):
        rest = system[:, pivot + 1 :]
        row = rest[pivot] / system[pivot, pivot]
        rest -= system[:, pivot, None] * row
        rest[pivot] = row
    return np.ascontiguousarray((2 * system[:, order:] - before).transpose(2, 0, 1))
