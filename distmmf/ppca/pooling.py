"""Variances that lean on the other features', as far as a feature has too few values of its own."""

from __future__ import annotations

import numpy as np
from scipy.optimize import minimize
from scipy.special import digamma, gammaln, polygamma

# From 1 on, every noise variance has a finite mean. At the upper end, all features have the same.
_SHAPES = (1.0, 1e4)


def pooled_deviations(counts: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """Each feature's standard deviation, from its count and its summed squared deviations.

    The logarithms are drawn to their mean by as much as sampling explains their scatter. A feature without
    a spread of its own, because it is constant or seen once, gets that mean.
    """
    known = (counts > 1) & (squares > 0)
    halves = (counts[known] - 1) / 2
    logs, errors = np.log(squares[known] / 2) - digamma(halves), polygamma(1, halves)
    centre = np.average(logs, weights=1 / errors)
    scatter = max(np.average((logs - centre) ** 2 - errors, weights=1 / errors), 0)
    pooled = np.full(len(counts), centre)
    pooled[known] += (logs - centre) * scatter / (scatter + errors)
    return np.exp(pooled / 2)


def fit_noise_prior(counts: np.ndarray, squares: np.ndarray, start: np.ndarray) -> np.ndarray:
    """The likeliest shape and rate of a gamma prior on the precisions, given sums of squared residuals."""
    halves, repeats = np.unique(counts / 2, return_counts=True)

    def cost(logs: np.ndarray) -> tuple[float, np.ndarray]:
        shape, rate = np.exp(logs[0]), np.exp(logs.sum())
        shapes, ratios = shape + counts / 2, squares / (2 * rate)
        growth = np.log1p(ratios)
        value = repeats @ (gammaln(shape + halves) - gammaln(shape) - halves * np.log(rate)) - shapes @ growth
        by_shape = shape * (repeats @ (digamma(shape + halves) - digamma(shape)) - growth.sum())
        by_rate = shapes @ (ratios / (1 + ratios)) - counts.sum() / 2
        return -value / len(counts), -np.array([by_shape + by_rate, by_rate]) / len(counts)

    # The search is over the shape and the typical variance, which hardly depend on each other.
    logs, bounds = np.log([start[0], start[1] / start[0]]), [np.log(_SHAPES), (-100, 100)]
    return np.exp(minimize(cost, logs, jac=True, method="L-BFGS-B", bounds=bounds).x.cumsum())


def noise_penalty(counts: np.ndarray, variances: np.ndarray, prior: np.ndarray) -> float:
    """What the bound loses because the noise variances are uncertain. `variances` are `1 / E[precision]`."""
    shape, rate = prior
    shapes = shape + counts / 2
    ratios = rate / variances
    terms = gammaln(shapes) - gammaln(shape) + shape * np.log(ratios) - ratios + shapes * (1 - np.log(shapes))
    return -float(terms.sum())
