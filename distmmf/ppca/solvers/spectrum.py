"""From the covariance's eigenvalues to the most likely PPCA model, and to a number of components."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import lgamma

import numpy as np
from scipy.linalg import eigh

from distmmf.ppca.gaussian import LOG_TWO_PI, Gaussian, leading_signs
from distmmf.ppca.summary import root_of

# As a share of the total variance: singular values under 1e-12 of the table's norm are mostly rounding.
EXACT_NOISE_FLOOR = 1e-24
# A wide root's Gram matrix is decomposed in a third of an SVD's time. Up to this condition, it keeps nine digits.
_LEAST_GRAM_WIDTH, _TRUSTED_CONDITION = 256, 1e7


@dataclass(frozen=True)
class Spectrum:
    """Of a covariance with divisor n."""

    values: np.ndarray
    """The leading eigenvalues, descending."""
    axes: Callable[[int], np.ndarray]
    """The first so many eigenvectors, as orthonormal rows."""
    remainder: float = 0.0
    """The sum of the eigenvalues that are not listed."""
    resolution: float = EXACT_NOISE_FLOOR

    @classmethod
    def of_root(cls, root: np.ndarray, samples: int) -> Spectrum:
        """The whole spectrum, from a root of the centred rows."""
        if len(root) < root.shape[1]:
            return cls.of_columns(root_of(root.T), samples, lambda left: left @ root)
        squares, axes = _decompose(root)
        return cls(squares / samples, axes)

    @classmethod
    def of_columns(
        cls, root: np.ndarray, samples: int, project: Callable[[np.ndarray], np.ndarray]
    ) -> Spectrum:
        """The same for wide centred rows `Y`, from a root of `Yᵀ` and the product `U ↦ UY`."""
        squares, left = _decompose(root)
        return cls(squares / samples, lambda count: np.linalg.qr(project(left(count)).T)[0].T)

    @property
    def floor(self) -> float:
        return self.resolution * float(self.values.sum() + self.remainder)

    def noise(self, count: int, features: int) -> float:
        """The mean of the eigenvalues that `count` components leave."""
        return max((self.values[count:].sum() + self.remainder) / (features - count), self.floor)

    def solve(self, mean: np.ndarray, count: int) -> tuple[Gaussian, np.ndarray]:
        """The most likely model with `count` components, and its axes, which zero loadings would hide."""
        noise = self.noise(count, len(mean))
        axes = self.axes(count) if count else np.empty((0, len(mean)))
        axes = axes * leading_signs(axes)[:, None]
        strengths = np.sqrt(np.maximum(self.values[:count] - noise, 0))
        return Gaussian(mean, axes.T * strengths, np.full(len(mean), noise)), axes

    def log_likelihood(self, model: Gaussian) -> float:
        """Per sample, of a model that `solve` gave."""
        (width, count), noise = model.loadings.shape, model.noise[0]
        kept = np.maximum(self.values[:count], noise)
        distance = (self.values[:count] / kept).sum() + (self.values[count:].sum() + self.remainder) / noise
        return -0.5 * (width * LOG_TWO_PI + np.log(kept).sum() + (width - count) * np.log(noise) + distance)

    def count_for_fraction(self, fraction: float) -> int:
        """The fewest components that hold this share of the variance."""
        return int(np.searchsorted(np.cumsum(self.values), fraction * self.values.sum())) + 1

    def count_by_evidence(self, samples: int, features: int) -> int:
        """The number of components, from 1, of highest evidence in Minka's Laplace approximation.

        The approximation needs more samples than features. Isotropic noise looks the same from either
        side, so a wide table is judged as its transpose.
        """
        resolved = int((self.values > self.floor).sum())
        if resolved < len(self.values) or resolved == 1:
            return resolved
        samples = samples if samples > features else features
        return int(np.argmax(log_evidence(self.values / self.values[0], samples))) + 1


def _decompose(root: np.ndarray) -> tuple[np.ndarray, Callable[[int], np.ndarray]]:
    """The squared singular values, and a function that gives the first so many right singular vectors as rows."""
    width = root.shape[1]
    if len(root) == width >= _LEAST_GRAM_WIDTH:
        gram = root.T @ root
        squares = np.linalg.eigvalsh(gram)[::-1]
        if squares[0] < _TRUSTED_CONDITION * squares[-1]:
            return squares, lambda count: eigh(gram, subset_by_index=(width - count, width - 1))[1].T[::-1]
    _, singular_values, axes = np.linalg.svd(root, full_matrices=False)
    return singular_values**2, lambda count: axes[:count]


def log_evidence(values: np.ndarray, samples: int) -> np.ndarray:
    """Up to a constant, for 1 to d − 1 components of d positive eigenvalues."""
    width, logs = len(values), np.log(values)
    evidence = np.empty(width - 1)
    prior = curvature = 0.0
    for last in range(width - 1):
        count, free = last + 1, (width - last) / 2
        noise = values[count:].mean()
        prior += lgamma(free) - free * np.log(np.pi) - np.log(2)
        curvature += _log_gaps(values[last], values[count:]).sum()
        curvature += (_log_gaps(values[:last], values[last]) - logs[:last] - logs[last]).sum()
        against_noise = (width - count) * (
            _log_gaps(values[:count], noise) - logs[:count] - np.log(noise)
        ).sum()
        parameters = width * count - count * (count - 1) / 2
        fit = -samples * (logs[:count].sum() + (width - count) * np.log(noise))
        evidence[last] = (
            prior + (fit + parameters * (LOG_TWO_PI - np.log(samples)) - curvature - against_noise) / 2
        )
    return evidence


def _log_gaps(larger: np.ndarray | float, smaller: np.ndarray | float) -> np.ndarray:
    return np.log(np.maximum(np.subtract(larger, smaller), np.finfo(float).eps * np.asarray(larger)))
