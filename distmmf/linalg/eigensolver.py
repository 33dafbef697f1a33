"""The extreme eigenpairs of a symmetric matrix that is known only by its products.

The method is block Lanczos with thick restarts, or block Davidson where the caller can improve a residual.
A product is a pass over the data and all else is cheap, so every product so far is kept and used. The caller
makes the products, which lets it save the state between them. Vectors are rows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

End = Literal["largest", "smallest", "magnitude"]

RESOLUTION = 1e-13
"""The share of the matrix's norm below which a residual is only the rounding of a product."""


class Estimates(NamedTuple):
    """The best eigenpairs so far."""

    vectors: np.ndarray
    """(block, m)."""
    residuals: np.ndarray
    """(block, m), divided by the matrix's norm."""
    values: np.ndarray
    """Their eigenvalues, followed by the others within the basis."""


Correction = Callable[[Estimates], np.ndarray]
"""Gives (block, m) directions in which to search."""


class Subspace(NamedTuple):
    """All that the solver carries from one pass to the next."""

    trial: np.ndarray
    """(block, m) orthonormal rows that the next pass multiplies; none once the solver is done."""
    basis: np.ndarray
    """(k, m) orthonormal rows that have been multiplied."""
    images: np.ndarray
    """(k, m) their products."""
    projection: np.ndarray
    """(k, k) the matrix within the basis."""
    mixes: np.ndarray
    """(block, k) the best eigenvectors so far, as combinations of the basis."""
    values: np.ndarray
    """(block,) their eigenvalues, the most wanted first."""
    norm: np.ndarray
    """The largest magnitude of an eigenvalue seen."""
    residual: np.ndarray
    """The largest relative residual among the wanted pairs."""
    passes: np.ndarray

    def vectors(self, count: int) -> np.ndarray:
        """The first `count` eigenvectors."""
        return self.mixes[:count] @ self.basis

    def products(self, count: int) -> np.ndarray:
        """Their products with the matrix."""
        return self.mixes[:count] @ self.images


@dataclass(frozen=True)
class Eigensolver:
    """Finds `count` eigenpairs at one `end` of the spectrum of a matrix of `size` rows.

    It is done when each `‖Cv − λv‖` is within `rtol` times `|λ|`, or times the last wanted eigenvalue's magnitude
    if that is greater. An eigenvalue within `precision` times the matrix's norm counts as zero.
    A pass multiplies at least `spare` more vectors than are wanted, which saves passes.
    """

    size: int
    count: int
    end: End = "largest"
    precision: float = RESOLUTION
    rtol: float = 0.0
    correct: Correction | None = None
    spare: int = 12
    most_blocks: int = 12
    """The basis restarts at this size. A smaller one saves memory, and may take more passes."""

    @property
    def block(self) -> int:
        """How many vectors a pass multiplies."""
        return min(self.size, 4 * -(-(self.count + max(self.spare, self.count // 8)) // 4))

    @property
    def nbytes(self) -> int:
        """The memory that it takes: the basis and its images, and a copy of each when it restarts."""
        return 8 * self.size * (4 * min(self.size, self.most_blocks * self.block) + 8 * self.block)

    def start(self, seed: int = 0, guess: np.ndarray | None = None) -> Subspace:
        """Begin with the rows of `guess`, and fill the block with random ones."""
        nothing, empty = np.empty((0, self.size)), np.empty((0, 0))
        trial = nothing if guess is None else _orthonormal(guess[: self.block].astype(np.float64), nothing)
        random = np.random.default_rng(seed).standard_normal((self.block - len(trial), self.size))
        trial = np.vstack([trial, _orthonormal(random, trial)])
        zero, unknown = np.asarray(0), np.asarray(np.inf)
        return Subspace(trial, nothing, nothing, empty, empty, np.empty(0), zero, unknown, zero)

    def advance(self, space: Subspace, image: np.ndarray) -> Subspace:
        """Take in the matrix's product with `space.trial`. A state may be advanced only once."""
        basis, images = self._appended(space.basis, space.trial), self._appended(space.images, image)
        projection, old = np.pad(space.projection, (0, len(image))), len(space.basis)
        projection[old:] = image @ basis.T
        values, mixes = np.linalg.eigh(projection, UPLO="L")
        ranking = np.argsort({"largest": -values, "smallest": values, "magnitude": -abs(values)}[self.end])
        values, mixes = values[ranking], mixes.T[ranking]
        norm = max(float(space.norm), np.abs(values).max())
        best, wanted = mixes[: self.block], values[: self.block]
        vectors = best @ basis
        residuals = (best @ images - wanted[:, None] * vectors) / (norm or 1)
        # What lies within the basis is the matrix's own asymmetry, which no further pass would remove.
        residuals -= (residuals @ basis.T) @ basis
        worst = self._worst(np.linalg.norm(residuals, axis=1), np.abs(wanted) / (norm or 1))
        if len(basis) >= self.most_blocks * self.block:
            kept = mixes[: self.most_blocks // 2 * self.block]
            basis, images, projection = kept @ basis, kept @ images, np.diag(values[: len(kept)])
            best = np.eye(len(best), len(kept))
        trial = basis[:0]
        if worst > self.rtol and self.correct is not None:
            trial = _orthonormal(self.correct(Estimates(vectors, residuals, values)), basis)
        if worst > self.rtol and not len(trial):
            trial = _orthonormal(residuals, basis)
        scalars = map(np.asarray, (norm, worst, space.passes + 1))
        return Subspace(trial, basis, images, projection, best, wanted, *scalars)

    def _appended(self, rows: np.ndarray, more: np.ndarray) -> np.ndarray:
        """The rows grow in place, as a copy in every pass would cost more than the arithmetic."""
        room, shape = rows.base, (min(self.size, (self.most_blocks + 1) * self.block), self.size)
        if not isinstance(room, np.ndarray) or room.shape != shape:
            room = np.empty(shape)
            room[: len(rows)] = rows
        room[len(rows) : len(rows) + len(more)] = more
        return room[: len(rows) + len(more)]

    def _worst(self, errors: np.ndarray, sizes: np.ndarray) -> float:
        """The largest relative residual, given residuals and eigenvalues as shares of the matrix's norm."""
        errors, sizes = errors[: self.count], sizes[: self.count]
        sizes = np.maximum(sizes, sizes[-1:])
        is_settled = errors <= np.where(sizes <= self.precision, self.precision, RESOLUTION)
        relative = np.where(
            is_settled, np.minimum(errors, RESOLUTION), errors / np.maximum(sizes, RESOLUTION)
        )
        return float(relative.max(initial=0))


def _orthonormal(rows: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """An orthonormal basis of what the rows add to `basis`. Rounding in one round is cleared by the next."""
    for least_square in (1e-15, 1e-4):
        largest = np.abs(rows).max(axis=1, initial=0)
        rows = rows[largest > 0] / largest[largest > 0, None]
        rows /= np.linalg.norm(rows, axis=1)[:, None]
        rows -= (rows @ basis.T) @ basis
        squares, turn = np.linalg.eigh(rows @ rows.T)
        kept = squares > least_square * squares.max(initial=0) + least_square**2
        rows = (turn[:, kept] / np.sqrt(squares[kept])).T @ rows
    return rows[len(rows) - min(len(rows), rows.shape[1] - len(basis)) :]
