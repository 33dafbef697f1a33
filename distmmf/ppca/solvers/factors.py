"""Maximum-likelihood factor analysis from a root of the centred rows, with no further pass over the data.

Given the noise variances ψ, the best loadings are those of PPCA with unit noise on the whitened root. What is
left is a search over `log ψ`, whose gradient comes with the same eigenvectors.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh
from scipy.optimize import Bounds, OptimizeResult, minimize

from distmmf.linalg.eigensolver import Eigensolver
from distmmf.ppca.gaussian import LOG_TWO_PI, Gaussian
from distmmf.ppca.solvers.spectrum import EXACT_NOISE_FLOOR
from distmmf.ppca.summary import Summary

NOISE_FLOOR = 1e-16
"""As a share of a feature's variance."""
_GRAM_RESOLUTION = 1e-7
_FIXED_POINT_STEPS = 20
_SAME_MAXIMUM = 1e-3
"""Two searches whose `log ψ` agree this closely would end alike."""
_MOST_PASSES, _RESIDUAL, _LEAST_ITERATED_NOISE = 16, 1e-9, 1e-5
"""The eigensolver serves a large root, unless it needs more passes, or a smaller noise would cost it its digits."""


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
    cost, searches = _Cost(root, count), list[OptimizeResult]()
    for start in _starts(root, deviations, count, isotropic.noise[0]):
        if (search := _search(cost, start, tolerance, max_iterations, searches)) is not None:
            searches.append(search)
    best = min(searches, key=lambda search: search.fun)

    noise = np.full(len(variances), EXACT_NOISE_FLOOR * variances.max())
    noise[varying] = np.exp(best.x) * deviations**2
    loadings = np.zeros((len(variances), count))
    values, axes, _ = cost.decompose(best.x)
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


def _search(
    cost: _Cost, start: np.ndarray, tolerance: float, max_iterations: int, earlier: list[OptimizeResult]
) -> OptimizeResult | None:
    """None if it comes to where an earlier search has ended."""

    def is_known(log_noise: np.ndarray) -> bool:
        return any(np.abs(log_noise - search.x).max() < _SAME_MAXIMUM for search in earlier)

    def stop_if_known(log_noise: np.ndarray) -> None:
        if is_known(log_noise):
            raise StopIteration

    least = np.log(NOISE_FLOOR)
    log_noise = np.maximum(start, least)
    # Short fixed-point steps come first, because a long first step of the search may land near a poor maximum.
    last = np.inf
    for _ in range(min(_FIXED_POINT_STEPS, max_iterations)):
        value, gradient = cost(log_noise)
        if last - value < tolerance:
            break
        log_noise, last = np.maximum(log_noise + np.log(np.maximum(1 - gradient, NOISE_FLOOR)), least), value
        if is_known(log_noise):
            return None
    options = {"maxiter": max_iterations, "maxfun": 20 * max_iterations, "ftol": 1e-15, "gtol": tolerance}
    search = minimize(
        cost,
        log_noise,
        method="L-BFGS-B",
        jac=True,
        bounds=Bounds(least, 0.0),
        callback=stop_if_known,
        options=options,
    )
    return None if is_known(search.x) else search


class _Cost:
    """`log det Σ + tr(Σ⁻¹S)` at the best loadings, and its gradient, for a root whose columns have unit length."""

    def __init__(self, root: np.ndarray, count: int) -> None:
        self._root, self._count = root, count
        self._solver = Eigensolver(len(root), count, rtol=_RESIDUAL)
        self._latest: np.ndarray | None = None
        self._may_iterate = count > 0 and len(root) >= _MOST_PASSES * self._solver.block

    def __call__(self, log_noise: np.ndarray) -> tuple[float, np.ndarray]:
        values, axes, left = self.decompose(log_noise)
        cost = log_noise.sum() + (np.log(values) + 1).sum() + left.sum()
        return cost, 1 - np.einsum("ij,ij->j", axes, axes) - left

    def decompose(self, log_noise: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The whitened root's `_leading` eigenpairs, and the squared length that they leave of each column."""
        if self._may_iterate and log_noise.min() > np.log(_LEAST_ITERATED_NOISE):
            precisions = np.exp(-log_noise)
            if (found := self._iterate(precisions)) is not None:
                values, axes = found
                return values, axes, precisions - values @ axes**2
        white = self._root * np.exp(-log_noise / 2)
        values, axes = _leading(white, log_noise, self._count)
        # Measured on the residual itself: the trace less the eigenvalues would cancel where some ψ is tiny.
        white -= (white @ axes.T) @ axes
        return values, axes, np.einsum("ij,ij->j", white, white)

    def _iterate(self, precisions: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """The eigenvectors move little from one step to the next, so a few products find them again."""
        space = self._solver.start(guess=self._latest)
        while len(space.trial):
            if space.passes == _MOST_PASSES:
                self._may_iterate = False
                return None
            space = self._solver.advance(space, (space.trial @ self._root * precisions) @ self._root.T)
        self._latest = space.vectors(self._solver.block)
        values = space.values[: self._count]
        values = values[values > 1]
        left = self._latest[: len(values)] / np.sqrt(values)[:, None]
        return values, left @ self._root * np.sqrt(precisions)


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
