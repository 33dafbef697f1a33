"""Triangular solves with a band, for many vectors at once. LAPACK's would read the band again for each vector.

`band` is (m, width), with `band[j, d] = L[j + d, j]`. The vectors `x` are the columns of an (m, n) array.
"""

import numpy as np

from distmmf.kernels.jit import kernel


@kernel
def solve_lower(band: np.ndarray, x: np.ndarray) -> None:
    """Replace `x` by `L⁻¹ x`."""
    for j in range(len(x)):
        solved = x[j]
        solved /= band[j, 0]
        for depth in range(1, min(band.shape[1], len(x) - j)):
            entry, later = band[j, depth], x[j + depth]
            for column in range(len(solved) if entry else 0):
                later[column] -= entry * solved[column]


@kernel
def solve_upper(band: np.ndarray, x: np.ndarray) -> None:
    """Replace `x` by `L⁻ᵀ x`."""
    for j in range(len(x) - 1, -1, -1):
        row = x[j]
        for depth in range(1, min(band.shape[1], len(x) - j)):
            entry, solved = band[j, depth], x[j + depth]
            for column in range(len(row) if entry else 0):
                row[column] -= entry * solved[column]
        row /= band[j, 0]
