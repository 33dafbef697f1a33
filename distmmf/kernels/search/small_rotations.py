"""Rotations of the few rows of a tuple, where a LAPACK call would cost more than the arithmetic."""

import numpy as np

from distmmf.kernels.jit import inner_kernel


@inner_kernel
def smallest_rotation(wavelet: np.ndarray, size: int, rotation: np.ndarray) -> None:
    """Fill `rotation[:size, :size]` with the rotation nearest to I whose first row is ±`wavelet` (a unit vector)."""
    sign = 1.0 if wavelet[0] >= 0 else -1.0
    cosine = sign * wavelet[0]
    rotation[0, 0] = cosine
    for a in range(1, size):
        rotation[0, a] = sign * wavelet[a]
        rotation[a, 0] = -sign * wavelet[a]
        for b in range(1, size):
            rotation[a, b] = (a == b) - wavelet[a] * wavelet[b] / (1 + cosine)


@inner_kernel
def turn_rows(matrix: np.ndarray, first: int, second: int, size: int, tangent: float) -> None:
    """Rotate the leading `size` entries of two rows, the first towards the second."""
    cosine = 1 / np.hypot(1.0, tangent)
    sine = tangent * cosine
    for c in range(size):
        upper, lower = matrix[first, c], matrix[second, c]
        matrix[first, c], matrix[second, c] = cosine * upper + sine * lower, cosine * lower - sine * upper
