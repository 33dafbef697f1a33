"""Positive definite approximations `P` of a matrix, each known by a whitening `F` with `FᵀF = P⁻¹`.

`FᵀF` preconditions a solve. `F C Fᵀ` is near the identity, so its log-determinant is easy to estimate, and that
of `P` is known. Vectors are rows.
"""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np
from scipy.sparse import csr_array


class Whitening(ABC):
    method: str
    """What users are told that it is."""
    logdet: float
    """`log det P`."""
    rank: int = 0
    """Of the low-rank part of `P`."""
    is_exact: bool = False
    """Whether `P` is the matrix itself, but for rounding."""

    @property
    def mark(self) -> str:
        """What tells it from other approximations of the same matrix."""
        return f"{self.method} {self.rank} {self.logdet:.9g}"

    @abstractmethod
    def forward(self, x: np.ndarray) -> np.ndarray:
        """`F` times each row."""

    @abstractmethod
    def backward(self, x: np.ndarray) -> np.ndarray:
        """`Fᵀ` times each row."""

    def solve(self, x: np.ndarray) -> np.ndarray:
        """`P⁻¹` times each row."""
        return self.backward(self.forward(x))


class Diagonal(Whitening):
    """`P = diag(sizes)`."""

    def __init__(self, sizes: np.ndarray, method: str = "diagonal") -> None:
        self.method, self.logdet = method, float(np.log(sizes).sum())
        self.inverse = 1 / sizes

    @classmethod
    def level(cls, value: float, size: int) -> Diagonal:
        """A multiple of the identity, which as a preconditioner does nothing."""
        return cls(np.full(size, value, float), "none")

    def forward(self, x: np.ndarray) -> np.ndarray:
        return x * np.sqrt(self.inverse)

    backward = forward

    def solve(self, x: np.ndarray) -> np.ndarray:
        return x * self.inverse


class SparseInverse(Whitening):
    """`F` is a sparse matrix that some order of the rows makes triangular."""

    method = "neighbours"

    def __init__(self, factor: csr_array) -> None:
        self._factor, self.logdet = factor, float(-2 * np.log(factor.diagonal()).sum())

    def forward(self, x: np.ndarray) -> np.ndarray:
        return (self._factor @ x.T).T

    def backward(self, x: np.ndarray) -> np.ndarray:
        return (self._factor.T @ x.T).T


class WithLowRank(Whitening):
    """`P = base + B Bᵀ` by Woodbury's identity. B is the `factor` (m, r), with its columns times `scales`.

    With `G` the base's whitening and `V = G B`, `F = (I + V Vᵀ)^(−1/2) G`.
    """

    def __init__(
        self, base: Whitening, factor: np.ndarray, method: str, scales: np.ndarray | None = None
    ) -> None:
        self._base, self._factor, self.method, self.rank = base, factor, method, factor.shape[1]
        whitened, scales = base.forward(factor.T), np.ones(self.rank) if scales is None else scales
        squares, turn = np.linalg.eigh(whitened @ whitened.T * scales * scales[:, None])
        self._turn, self._growth = scales[:, None] * turn, 1 + np.maximum(squares, 0)
        self.logdet = base.logdet + float(np.log(self._growth).sum())

    def _within(self, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return (x @ self._factor @ self._turn * weights) @ self._turn.T @ self._factor.T

    def _inverse_root(self, x: np.ndarray) -> np.ndarray:
        weights = 1 / (self._growth + np.sqrt(self._growth))
        return x - self._base.forward(self._within(self._base.backward(x), weights))

    def forward(self, x: np.ndarray) -> np.ndarray:
        return self._inverse_root(self._base.forward(x))

    def backward(self, x: np.ndarray) -> np.ndarray:
        return self._base.backward(self._inverse_root(x))

    def solve(self, x: np.ndarray) -> np.ndarray:
        return self._base.solve(x - self._within(self._base.solve(x), 1 / self._growth))
