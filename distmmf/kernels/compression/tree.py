"""The tree in which each wavelet hangs from its heaviest partner."""

import numpy as np

from distmmf.kernels.apply.rotate import tuple_size
from distmmf.kernels.jit import kernel


@kernel
def walk_tree(tuples: np.ndarray, rotations: np.ndarray, size: int) -> np.ndarray:
    """The rows in depth-first order, which keeps partners close."""
    following, last = np.full(size, -1), np.arange(size)
    is_root = np.ones(size, np.bool_)
    for level in range(len(tuples)):
        members, wavelet, heaviest = tuple_size(tuples, level), tuples[level, 0], 1
        for a in range(1, members):
            if abs(rotations[level, 0, a]) > abs(rotations[level, 0, heaviest]):
                heaviest = a
        if members > 1:
            parent = tuples[level, heaviest]
            following[last[parent]], last[parent], is_root[wavelet] = wavelet, last[wavelet], False
    rows, placed = np.empty(size, np.int64), 0
    for row in np.flatnonzero(is_root):
        while row >= 0:
            rows[placed], placed, row = row, placed + 1, following[row]
    return rows
