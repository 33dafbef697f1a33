"""Better directions for the eigensolver than its plain residuals, so that it needs fewer rounds."""

from __future__ import annotations

from math import acosh

import numpy as np
from scipy.linalg import eigvalsh_tridiagonal

from distmmf.linalg.eigensolver import Correction, End, Estimates
from distmmf.linalg.linear_solver import Iteration, Product
from distmmf.linalg.low_rank import LowRank

_INNER_STEPS, _INNER_RESIDUAL = 60, 0.03
_STEPS_FOR_BOUNDS = 20
_HIGHEST_DEGREE = 40
# If a filter favoured the first eigenvector by much more, the others would drown in its rounding.
_GREATEST_GAIN = 1e6


def by_model(model: LowRank, started_from: np.ndarray, end: End) -> Correction:
    """`(λ − model)⁻¹` times each residual. A pass then leaves only the share of an error that the model misses."""
    others = model.values.copy()
    others[started_from] = 0

    def correct(found: Estimates) -> np.ndarray:
        values = found.values[: len(found.residuals)]
        is_extreme = values > 0 if end == "largest" else values != 0
        ratios = others / np.where(is_extreme, values, np.inf)[:, None]
        along = found.residuals.astype(model.vectors.dtype) @ model.vectors
        along *= ratios / np.maximum(1 - ratios, 0.05)
        return found.residuals + along @ model.vectors.T

    return correct


def by_rough_solves(multiply: Product, precondition: Product, shift: float) -> Correction:
    """About `(C + shift I)⁻¹` times each residual, for the smallest eigenvalues of a matrix with cheap products.

    That matrix must be definite, or the search could settle near zero and miss the eigenvalues below.
    """

    def correct(found: Estimates) -> np.ndarray:
        goals = _INNER_RESIDUAL * np.linalg.norm(found.residuals, axis=1)
        rough = Iteration.begin(found.residuals, precondition(found.residuals), goals)
        while len(rough.active) and rough.taken < _INNER_STEPS:
            rough.step(multiply, precondition, shift)
        return rough.solutions

    return correct


def by_polynomial(multiply: Product, size: int, end: End) -> Correction:
    """Each vector times a Chebyshev polynomial that is small on the unwanted eigenvalues. It takes many products."""
    least, greatest = _bounds(multiply, size)

    def correct(found: Estimates) -> np.ndarray:
        cut = found.values[: 2 * len(found.vectors)][-1]
        low, high = {
            "largest": (least, cut),
            "smallest": (cut, greatest),
            "magnitude": (-abs(cut), abs(cut)),
        }[end]
        middle, radius = (low + high) / 2, (high - low) / 2
        reach = max(abs(found.values[0] - middle), *(abs(edge - middle) for edge in (least, greatest)))
        if not radius > reach / _GREATEST_GAIN**0.5:
            return found.residuals
        degree = min(_HIGHEST_DEGREE, acosh(_GREATEST_GAIN) / acosh(max(reach / radius, 1.0001)))
        # A sparse product is fastest with the vectors side by side in memory.
        earlier = np.asfortranarray(found.vectors)
        later = (multiply(earlier) - middle * earlier) / radius
        for _ in range(int(degree) - 1):
            image = multiply(later)
            image -= middle * later
            image *= 2 / radius
            image -= earlier
            earlier, later = later, image
        return later

    return correct


def _bounds(multiply: Product, size: int) -> tuple[float, float]:
    """About the ends of the spectrum, from a short run of Lanczos' method. Slight errors only slow the search."""
    start = np.random.default_rng(0).standard_normal((1, size))
    # The run takes squares, which would overflow or vanish at an extreme scale.
    scale = np.abs(multiply(start)).max() or 1.0
    run = Iteration.begin(start, start, np.zeros(1))
    while len(run.active) and run.taken < min(size, _STEPS_FOR_BOUNDS):
        run.step(lambda rows: multiply(rows) / scale, np.asarray)
    values = scale * eigvalsh_tridiagonal(*run.tridiagonal(0))
    margin = 0.01 * (values[-1] - values[0])
    return values[0] - margin, values[-1] + margin
