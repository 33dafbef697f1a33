"""Preconditioned MINRES for a symmetric matrix that is known only by its products.

It takes about as many steps as conjugate gradients, and needs only the preconditioner to be definite. Many
systems share each product. Vectors are rows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from distmmf.kernels import minres

Product = Callable[[np.ndarray], np.ndarray]
"""Takes (n, m) rows, and returns new ones."""

BYTES_PER_ENTRY = 8 * 12
"""The memory that each entry of a right-hand side takes during an iteration."""


@dataclass
class Iteration:
    """The state of n systems, which `step` changes in place. All its fields are arrays, so it can be saved."""

    vectors: np.ndarray
    scalars: np.ndarray
    """These two are laid out as `kernels.minres` describes."""
    history: np.ndarray
    """(room, n, 3): each step's Lanczos coefficients α and β, and its residual's preconditioned norm."""
    norms: np.ndarray
    """(n,) the residuals' norms, as the recurrence carries them along. They drift from the true ones."""
    goals: np.ndarray
    """(n,) a system stops once its norm is within this."""
    steps: np.ndarray
    """(n,) how many steps each has taken."""
    active: np.ndarray
    """The systems that go on, ascending."""

    @classmethod
    def begin(cls, b: np.ndarray, preconditioned: np.ndarray, goals: np.ndarray) -> Self:
        """Start from zero, given the right-hand sides (n, m) before and after preconditioning."""
        beta = np.sqrt(np.maximum(np.einsum("ij,ij->i", b, preconditioned), 0))
        scale = np.divide(1, beta, out=np.zeros_like(beta), where=beta > 0)[:, None]
        vectors, scalars = np.zeros((7, *b.shape)), np.zeros((len(b), 6))
        np.multiply(preconditioned, scale, out=vectors[minres.SEARCH])
        np.multiply(b, scale, out=vectors[minres.LANCZOS])
        vectors[minres.RESIDUAL] = b
        scalars[:, minres.BETA], scalars[:, minres.REMAINING], scalars[:, minres.COSINE] = beta, beta, -1
        history, norms = np.zeros((64, len(b), 3)), np.linalg.norm(b, axis=1)
        history[0, :, 2] = beta
        return cls(
            vectors, scalars, history, norms, goals, np.zeros(len(b), int), np.flatnonzero(norms > goals)
        )

    @property
    def solutions(self) -> np.ndarray:
        return self.vectors[minres.SOLUTION]

    @property
    def taken(self) -> int:
        """The steps of the systems that have gone furthest."""
        return int(self.steps[self.active[0]] if len(self.active) else self.steps.max(initial=0))

    def step(self, multiply: Product, precondition: Product, shift: float = 0.0) -> None:
        """One more step on `C + shift I`. Both products get the rows of the active systems."""
        active, search, record = self.active, self.vectors[minres.SEARCH], self._next_records(1)[0]
        image = np.ascontiguousarray(multiply(search if len(active) == len(search) else search[active]))
        minres.extend_lanczos(image, float(shift), active, self.vectors, self.scalars, record)
        preconditioned = np.ascontiguousarray(precondition(image))
        minres.improve_solution(image, preconditioned, active, self.vectors, self.scalars, record, self.norms)
        self._count(1)

    def take_sparse_steps(
        self, matrix: csr_array, inverse_diagonals: np.ndarray, shift: float, most: int
    ) -> int:
        """Up to `most` steps in one call, for a matrix so small that Python would take most of a step's time.

        There are one or two systems, all active. It stops when one has met its goal, and returns the steps taken.
        """
        system = matrix.indptr, matrix.indices, matrix.data, float(shift), inverse_diagonals
        state = self.active, self.vectors, self.scalars, self._next_records(most), self.norms, self.goals
        self._count(taken := minres.take_sparse_steps(*system, *state))
        return taken

    def _next_records(self, count: int) -> np.ndarray:
        first = self.taken + 1
        while first + count > len(self.history):
            self.history = np.concatenate([self.history, np.zeros_like(self.history)])
        return self.history[first : first + count]

    def _count(self, steps: int) -> None:
        self.steps[self.active] += steps
        self.active = self.active[(self.norms > self.goals)[self.active]]

    def steps_left(self) -> np.ndarray:
        """For each active system, a forecast from its rate of progress over the later half of its steps."""
        now, then = self.taken, self.taken // 2
        rates = np.log(self.history[then, self.active, 2] / self.history[now, self.active, 2]) / (now - then)
        return np.log(self.norms[self.active] / self.goals[self.active]) / np.maximum(rates, 1e-12)

    def tridiagonal(self, system: int) -> tuple[np.ndarray, np.ndarray]:
        """The diagonal of a system's Lanczos matrix, and the entries beside it."""
        alphas, betas = self.history[1 : self.steps[system] + 1, system, :2].T
        return alphas, betas[:-1]

    def galerkin_norms(self) -> np.ndarray:
        """The preconditioned norms that the residuals of conjugate gradients would have."""
        return self.scalars[:, minres.REMAINING] / np.maximum(np.abs(self.scalars[:, minres.COSINE]), 1e-300)
