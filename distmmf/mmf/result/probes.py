"""Random products of the matrix, which a result keeps, and what they say of its solves and determinants.

With `R = C − QᵀHQ` and a random vector `g`, the stored `C g` gives `R g`. As `R` is symmetric, the mean of
`((R g)ᵀ x)²` is `‖R x‖²`, and `R x` is the true residual of a solution `x` of the approximate system.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from distmmf.errors import NotAccurateEnoughError

PROBE_SEED = 0x9E3779B9
PROBE_COUNT = 4
"""The seed and the count are part of the store's format."""


@lru_cache(maxsize=1)
def probe_vectors(size: int) -> np.ndarray:
    """The same (size, 4) random vectors for every task; those of a larger size begin with them."""
    return np.random.default_rng(PROBE_SEED).standard_normal((size, PROBE_COUNT), np.float32)


@dataclass(frozen=True)
class MissedPart:
    """What is known of `R`. Without products, only the bounds that follow from its norm can be used."""

    norm: float
    products: np.ndarray | None
    """(m, any): `R g` for random vectors `g`."""

    def require_small_residual(self, b: np.ndarray, x: np.ndarray) -> None:
        """Refuse a solution `x` that leaves a larger residual than zero would, in any column."""
        b, x = b.reshape(len(b), -1), x.reshape(len(x), -1)
        with np.errstate(all="ignore"):  # A column of zeros or NaN gives NaN, which is never above 1.
            largest = np.abs(b).max(axis=0)
            scaled = x / largest * (self.norm / np.linalg.norm(b / largest, axis=0))
            residuals = np.linalg.norm(scaled, axis=0)
            if self.products is not None:
                estimates = np.linalg.norm((self.products / self.norm).T @ scaled, axis=0)
                residuals = np.minimum(residuals, estimates / np.sqrt(self.products.shape[1]))
        if (residuals > 1).any():
            raise self._refusal("solve", "its solution", np.nanmax(residuals), "solve")

    def require_close_spectrum(
        self, eigenvalues: np.ndarray, solve: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        """Refuse the determinant of the approximation `A` that has these eigenvalues and this solver.

        The true determinant is `det(A) det(I + A⁻¹R)`. The second factor can be anything once `A⁻¹R` is as large
        as `I`, which is also where a solve with a random `b` fails.
        """
        ratio = self.norm / np.abs(eigenvalues).min() / np.sqrt(len(eigenvalues))
        if self.products is not None and ratio > 1:
            ratio = min(ratio, np.sqrt(np.mean(np.square(solve(self.products)))))
        if ratio > 1:
            raise self._refusal("determinant", "its solution for a random b", ratio, "logdet")

    def _refusal(self, answer: str, solution: str, residual: float, function: str) -> NotAccurateEnoughError:
        size = f"{'up to' if self.products is None else 'about'} {residual:.3g} times ‖b‖"
        return NotAccurateEnoughError(
            f"The approximation is too coarse for this {answer}: in the true system, {solution} leaves a residual "
            f"of {size}. distmmf.{function} answers for the true matrix, and check=False for the approximation."
        )
