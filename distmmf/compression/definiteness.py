"""Whether an approximation is positive semidefinite. Rounding can cost a matrix that property."""

from __future__ import annotations

import numpy as np
from scipy.linalg import eigvalsh_tridiagonal

from distmmf.compression.approximation import Approximation
from distmmf.kernels.apply.rotate import rotate_rows
from distmmf.linalg.linear_solver import Iteration

SUSPECTS = 256
"""Beside one for each eigenvector: the rows whose block is searched for a negative eigenvalue."""
WHOLE_SIZE = 1024
ROUNDING = 1e-13
MOST_STEPS = 300
OVERLOOKED = 1e-4
"""About the chance that a random vector has so little of a negative direction that the test misses it."""


def is_semidefinite(approximation: Approximation) -> bool | None:
    """None if neither a negative direction is found, nor a reason why there is none."""
    size, diagonal, weights = approximation.size, approximation.diagonal, approximation.weights
    magnitudes = abs(approximation.couplings).astype(np.float64)
    margins = diagonal - magnitudes.sum(axis=0) - magnitudes.sum(axis=1)
    adds_nothing_negative = bool((weights > 0).all())
    if adds_nothing_negative and (margins >= 0).all():
        return True
    if size <= WHOLE_SIZE:
        return not _has_negative_eigenvalue(approximation, np.arange(size))
    suspects = np.argsort(diagonal / (diagonal - margins + 1), kind="stable")[: SUSPECTS + len(weights)]
    if _has_negative_eigenvalue(approximation, np.sort(suspects)):
        return False
    if adds_nothing_negative and len(weights) and _lanczos_verdict(approximation, with_low_rank=False):
        return True
    return _lanczos_verdict(approximation, with_low_rank=True)


def _rotated_factor(approximation: Approximation) -> np.ndarray:
    basis = approximation.basis
    rotated = np.ascontiguousarray(approximation.factor.T[basis.rows])
    if rotated.size:
        rotate_rows(rotated, basis.tuples, basis.rotations)
    return rotated


def _has_negative_eigenvalue(approximation: Approximation, functions: np.ndarray) -> bool:
    """Of the approximation's block on some of the basis's functions."""
    upper, factor = (
        approximation.couplings[functions][:, functions].toarray(),
        _rotated_factor(approximation)[functions],
    )
    block = (
        upper
        + upper.T
        + np.diag(approximation.diagonal[functions])
        + (factor * approximation.weights) @ factor.T
    )
    values = np.linalg.eigvalsh(block)
    return bool(values[0] < -ROUNDING * np.abs(values).max())


def _lanczos_verdict(approximation: Approximation, with_low_rank: bool) -> bool | None:
    """While all Ritz values are positive, conjugate gradients cannot shrink a negative direction of the residual.

    So if a random right-hand side is solved, there is none. Scaling to a unit diagonal keeps the eigenvalues'
    signs, and takes only a few dozen steps in a basis of wavelets.
    """
    size, weights = approximation.size, approximation.weights[: None if with_low_rank else 0]
    factor = _rotated_factor(approximation) if with_low_rank else np.empty((size, 0))
    scales = np.maximum(approximation.diagonal + np.square(factor) @ weights, 1) ** -0.5

    def multiply(rows: np.ndarray) -> np.ndarray:
        x = scales * rows
        return scales * (approximation.multiply_rotated(x.T).T + (x @ factor * weights) @ factor.T)

    b = np.random.default_rng(0).normal(size=(1, size))
    iteration = Iteration.begin(b, b, np.zeros(1))
    while iteration.taken < MOST_STEPS and len(iteration.active):
        iteration.step(multiply, np.copy)
        least = eigvalsh_tridiagonal(*iteration.tridiagonal(0), select="i", select_range=(0, 0))[0]
        if least < -ROUNDING * size:
            return False
        if least > 0 and iteration.galerkin_norms()[0] < OVERLOOKED:
            return True
    return None
