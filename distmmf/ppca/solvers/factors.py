"""Maximum-likelihood factor analysis from a root of the centred rows, with no further pass over the data.

Given the noise variances ψ, the best loadings are those of PPCA with unit noise on the whitened root. What is
left is a search over `log ψ`, whose gradient comes with the same eigenvectors.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import eigh
from scipy.optimize import Bounds, minimize

from distmmf.ppca.gaussian import LOG_TWO_PI, Gaussian
from distmmf.ppca.solvers.spectrum import EXACT_NOISE_FLOOR
from distmmf.ppca.summary import Summary

NOISE_FLOOR = 1e-16
"""As a share of a feature's variance."""
_GRAM_RESOLUTION = 1e-7
_FIXED_POINT_STEPS = 20


class Factors(NamedTuple):
    model: Gaussian
    log_likelihood: float
    """Per sample."""
    floored: int
    """How many features have next to no noise of their own."""
    converged: bool
    iterations: int


def fit_factors(summary: Summary, isotropic: Gaussian, tolerance: float, max_iterations: int) -> Factors:
    """The best of several searches: the likelihood has local maxima. One starts from the PPCA model."""
    count = isotropic.loadings.shape[1]
    variances = summary.squares / summary.samples
    varying = variances > 0
    deviations = np.sqrt(variances[varying])
    root = summary.root[:, varying] / np.sqrt(summary.squares[varying])
    starts = _starts(root, deviations, count, isotropic.noise[0])
    searches = [_search(root, count, start, tolerance, max_iterations) for start in starts]
    best = min(searches, key=lambda search: search.fun)

    noise = np.full(len(variances), EXACT_NOISE_FLOOR * variances.max())
    noise[varying] = np.exp(best.x) * deviations**2
    loadings = np.zeros((len(variances), count))
    values, axes = _leading(root * np.exp(-best.x / 2), best.x, count)
    loadings[varying, : len(values)] = axes.T * np.sqrt(values - 1) * np.sqrt(noise[varying])[:, None]
    constant = len(noise) * LOG_TWO_PI + np.log(np.where(varying, variances, noise)).sum()
    floored = int((~varying).sum() + (best.x < np.log(_GRAM_RESOLUTION)).sum())
    model = Gaussian(summary.mean, loadings, noise)
    return Factors(model, -(constant + best.fun) / 2, floored, best.nit < max_iterations, best.nit)


def _starts(
    root: np.ndarray, deviations: np.ndarray, count: int, common_noise: float
) -> Iterator[np.ndarray]:
    """Guesses at `log ψ` of standardized features."""
    width = root.shape[1]
    yield np.full(width, np.log(0.5))
    # Equal noise in the table's own units: of variance 1, as is usual, and PPCA's.
    yield -2 * np.log(deviations)
    yield np.log(common_noise) - 2 * np.log(deviations)
    if len(root) >= width:
        # Jöreskog's: a little under what a regression on the other features leaves.
        precision = np.linalg.inv(root.T @ root + _GRAM_RESOLUTION * np.eye(width))
        yield np.log(max(1 - count / (2 * width), 0.5) / precision.diagonal())


def _search(root: np.ndarray, count: int, start: np.ndarray, tolerance: float, max_iterations: int) -> Any:
    least = np.log(NOISE_FLOOR)
    log_noise = np.maximum(start, least)
    # Short fixed-point steps come first, because a long first step of the search may land near a poor maximum.
    last = np.inf
    for _ in range(min(_FIXED_POINT_STEPS, max_iterations)):
        cost, gradient = _cost(log_noise, root, count)
        if last - cost < tolerance:
            break
        log_noise, last = np.maximum(log_noise + np.log(np.maximum(1 - gradient, NOISE_FLOOR)), least), cost
    options = {"maxiter": max_iterations, "maxfun": 20 * max_iterations, "ftol": 1e-15, "gtol": tolerance}
    bounds = Bounds(least, 0.0)
    return minimize(_cost, log_noise, (root, count), "L-BFGS-B", jac=True, bounds=bounds, options=options)


def _cost(log_noise: np.ndarray, root: np.ndarray, count: int) -> tuple[float, np.ndarray]:
    """`log det Σ + tr(Σ⁻¹S)` at the best loadings, and its gradient."""
    white = root * np.exp(-log_noise / 2)
    values, axes = _leading(white, log_noise, count)
    # Measured on the residual itself: the trace less the eigenvalues would cancel where some ψ is tiny.
    white -= (white @ axes.T) @ axes
    left = np.einsum("ij,ij->j", white, white)
    cost = log_noise.sum() + (np.log(values) + 1).sum() + left.sum()
    return cost, 1 - np.einsum("ij,ij->j", axes, axes) - left


def _leading(white: np.ndarray, log_noise: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Up to `count` leading eigenvalues of `whiteᵀ white` that exceed 1, and their vectors as rows."""
    count = min(count, *white.shape)
    if log_noise.min() < np.log(_GRAM_RESOLUTION) or not count:
        _, singular_values, axes = np.linalg.svd(white, full_matrices=False)
        values, axes = singular_values[:count] ** 2, axes[:count]
        return values[values > 1], axes[values > 1]
    values, left = eigh(white @ white.T, subset_by_index=(len(white) - count, len(white) - 1))
    values, left = values[values > 1], left[:, values > 1]
    return values, (left / np.sqrt(values)).T @ white
