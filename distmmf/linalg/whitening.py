"""Positive definite approximations `P` of a matrix, each known by a whitening `F` with `FᵀF = P⁻¹`.

`FᵀF` preconditions a solve. `F C Fᵀ` is near the identity, so its log-determinant is easy to estimate, and that
of `P` is known. Vectors are rows.
"""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np
from scipy.linalg import LinAlgError, cholesky_banded, solve_triangular
from scipy.linalg.lapack import dtbtrs
from scipy.sparse import csr_array
from scipy.sparse.csgraph import reverse_cuthill_mckee

from distmmf.kernels.bands import solve_lower, solve_upper
from distmmf.linalg.products import FLOP_COST

_MOST_VECTORS_FOR_LAPACK = 8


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

    def __init__(self, sizes: np.ndarray, method: str) -> None:
        self.method, self.logdet = method, float(np.log(sizes).sum())
        self.scale, self._inverse = sizes**-0.5, 1 / sizes

    def forward(self, x: np.ndarray) -> np.ndarray:
        return x * self.scale

    backward = forward

    def solve(self, x: np.ndarray) -> np.ndarray:
        return x * self._inverse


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
    """`P = base + B Bᵀ` for a `factor` B of shape (m, r), by Woodbury's identity.

    With `G` the base's whitening and `V = G B`, `F = (I + V Vᵀ)^(−1/2) G`.
    """

    def __init__(self, base: Whitening, factor: np.ndarray, method: str, is_exact: bool = False) -> None:
        self._base, self._factor = base, factor
        whitened = base.forward(factor.T)
        squares, self._turn = np.linalg.eigh(whitened @ whitened.T)
        self._growth = 1 + np.maximum(squares, 0)
        self.logdet = base.logdet + float(np.log(self._growth).sum())
        self.method, self.rank, self.is_exact = method, factor.shape[1], is_exact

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


def _has_sound_pivots(roots: np.ndarray, diagonal: np.ndarray) -> bool:
    """Rounding can leave a singular matrix with pivots that are barely positive."""
    return bool((roots**2 > 8 * len(roots) * np.finfo(float).eps * diagonal).all())


class DenseCholesky(Whitening):
    """`F = L⁻¹`, with `L Lᵀ` the matrix."""

    method, is_exact = "Cholesky", True

    def __init__(self, root: np.ndarray) -> None:
        self._root, self.logdet = root, float(2 * np.log(root.diagonal()).sum())

    @classmethod
    def of(cls, matrix: np.ndarray) -> DenseCholesky | None:
        """None unless the matrix is positive definite."""
        try:
            root = np.linalg.cholesky(matrix)
        except LinAlgError:
            return None
        return cls(root) if _has_sound_pivots(root.diagonal(), matrix.diagonal()) else None

    def forward(self, x: np.ndarray) -> np.ndarray:
        return solve_triangular(self._root, x.T, lower=True, check_finite=False).T

    def backward(self, x: np.ndarray) -> np.ndarray:
        return solve_triangular(self._root, x.T, "T", lower=True, check_finite=False).T


class Band:
    """A sparse symmetric matrix, with its rows in an order that keeps the entries near the diagonal.

    Unlike that of a general sparse factorization, the cost of its Cholesky factor is known beforehand.
    """

    def __init__(self, matrix: csr_array) -> None:
        self._matrix, self._order = matrix, reverse_cuthill_mckee(matrix, symmetric_mode=True)
        size, places = len(self._order), np.empty_like(self._order)
        places[self._order] = np.arange(size)
        self._columns = places[matrix.indices]
        self._depths = np.repeat(places, np.diff(matrix.indptr)) - self._columns
        self._width = int(self._depths.max(initial=0)) + 1
        self.nbytes = 8 * size * self._width
        self.cost = size * self._width * (2 * FLOP_COST * self._width + 5)

    def cholesky(self, shift: float) -> BandCholesky | None:
        """The factor of the matrix plus `shift I`; None unless that is positive definite."""
        band, is_lower = np.zeros((self._width, len(self._order)), order="F"), self._depths >= 0
        band[self._depths[is_lower], self._columns[is_lower]] = self._matrix.data[is_lower]
        band[0] = diagonal = band[0] + shift
        try:
            root = cholesky_banded(band, overwrite_ab=True, lower=True, check_finite=False)
        except LinAlgError:
            return None
        return BandCholesky(root, self._order) if _has_sound_pivots(root[0], diagonal) else None


class BandCholesky(Whitening):
    """`F = L⁻¹`, with `L Lᵀ` the reordered matrix."""

    method, is_exact = "Cholesky", True

    def __init__(self, root: np.ndarray, order: np.ndarray) -> None:
        self._root, self._order, self.logdet = root, order, float(2 * np.log(root[0]).sum())

    def forward(self, x: np.ndarray) -> np.ndarray:
        return self._substitute(x[:, self._order], is_transposed=False)

    def backward(self, x: np.ndarray) -> np.ndarray:
        result = np.empty(x.shape)
        result[:, self._order] = self._substitute(x, is_transposed=True)
        return result

    def _substitute(self, x: np.ndarray, is_transposed: bool) -> np.ndarray:
        if len(x) <= _MOST_VECTORS_FOR_LAPACK:
            return dtbtrs(self._root, x.T, uplo="L", trans="T" if is_transposed else "N")[0].T
        (solve_upper if is_transposed else solve_lower)(self._root.T, columns := np.array(x.T, order="C"))
        return columns.T
