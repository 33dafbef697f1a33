"""One level of an MMF, on a block `A` of the active matrix and the Gram matrix `G` of its rows.

With `v` the wavelet's row of the rotation, the level adds `2(vᵀGv − (vᵀAv)²)` to the squared error.
"""

import numpy as np

from distmmf.kernels.jit import inner_kernel

POLISH_STEPS = 12
POLISH_GAIN = 0.995


@inner_kernel
def _quadratic_form(matrix: np.ndarray, vector: np.ndarray, size: int) -> float:
    total = 0.0
    for a in range(size):
        for b in range(size):
            total += vector[a] * matrix[a, b] * vector[b]
    return total


@inner_kernel
def level_error(block: np.ndarray, gram: np.ndarray, wavelet: np.ndarray, size: int) -> float:
    """The squared error of retiring `wavelet[:size]`, given the tuple's `A` and `G` in the leading corners."""
    diagonal = _quadratic_form(block, wavelet, size)
    return 2 * max(_quadratic_form(gram, wavelet, size) - diagonal * diagonal, 0.0)


@inner_kernel
def polish_wavelet(
    block: np.ndarray, gram: np.ndarray, wavelet: np.ndarray, size: int, work: np.ndarray
) -> float:
    """Improve a unit `wavelet` in place by inverse iteration on `G − 2λA + λ²I`, and return its error.

    `work` is scratch of at least (size + 1, size).
    """
    error = level_error(block, gram, wavelet, size)
    trial = work[size]
    for _ in range(POLISH_STEPS):
        if error == 0:
            break
        _factor_shifted(block, gram, _quadratic_form(block, wavelet, size), size, work)
        for a in range(size):
            trial[a] = wavelet[a]
        _solve_and_normalize(work, size, trial)
        _solve_and_normalize(work, size, trial)
        improved = level_error(block, gram, trial, size)
        if not improved < error:
            break
        for a in range(size):
            wavelet[a] = trial[a]
        error, previous = improved, error
        if error > POLISH_GAIN * previous:
            break
    return error


@inner_kernel
def _factor_shifted(block: np.ndarray, gram: np.ndarray, shift: float, size: int, factor: np.ndarray) -> None:
    """Cholesky factor of `G − 2λA + λ²I`, with inverted pivots. Duplicate rows make it singular: hence the floor."""
    floor = 1e-300
    for a in range(size):
        floor = max(floor, 1e-15 * gram[a, a])
    for a in range(size):
        for b in range(a + 1):
            value = gram[a, b] - 2 * shift * block[a, b]
            for c in range(b):
                value -= factor[a, c] * factor[b, c]
            if b < a:
                factor[a, b] = value * factor[b, b]
            else:
                factor[a, a] = 1 / np.sqrt(max(value + shift * shift, floor))


@inner_kernel
def _solve_and_normalize(factor: np.ndarray, size: int, vector: np.ndarray) -> None:
    for a in range(size):
        value = vector[a]
        for b in range(a):
            value -= factor[a, b] * vector[b]
        vector[a] = value * factor[a, a]
    squares = 0.0
    for a in range(size - 1, -1, -1):
        value = vector[a]
        for b in range(a + 1, size):
            value -= factor[b, a] * vector[b]
        vector[a] = value * factor[a, a]
        squares += vector[a] * vector[a]
    scale = 1 / np.sqrt(squares)
    for a in range(size):
        vector[a] *= scale
