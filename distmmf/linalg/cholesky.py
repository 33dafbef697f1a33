"""Whitenings `F = L⁻¹` from the Cholesky factor `L` of a dense matrix, or a complete or incomplete sparse one."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
from scipy.linalg.lapack import dpotrf
from scipy.sparse import csc_array, csr_array, eye_array, tril
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import spilu

from distmmf.kernels.cholesky import count_entries, factorize_rows, solve_lower, solve_upper
from distmmf.linalg.whitening import Whitening

# These costs are in the units of `Multiplier.cost`.
LEAST_ORDERING_COST = 150
"""For each entry of the matrix."""
_TANGLE_COST = 30
"""For each square of the band's width: ordering is slow where no few rows split the graph."""
_ENTRY_COST, _UPDATE_COST = 10, 0.25
BYTES_PER_FACTOR_ENTRY = 12


def _has_sound_pivots(roots: np.ndarray, diagonal: np.ndarray) -> bool:
    """Rounding can leave a singular matrix with pivots that are barely positive."""
    return bool((roots**2 > 8 * len(roots) * np.finfo(float).eps * diagonal).all())


class DenseCholesky(Whitening):
    method, is_exact = "Cholesky", True

    def __init__(self, root: np.ndarray) -> None:
        self._root, self.logdet = root, float(2 * np.log(root.diagonal()).sum())

    @classmethod
    def of(cls, matrix: np.ndarray, shift: float) -> DenseCholesky | None:
        """The factor of `matrix + shift I`, in the matrix's own memory; None unless that is positive definite."""
        np.fill_diagonal(matrix, diagonal := matrix.diagonal() + shift)
        root, failed = dpotrf(matrix.T, lower=True, clean=False, overwrite_a=True)
        return cls(root) if not failed and _has_sound_pivots(root.diagonal(), diagonal) else None

    def forward(self, x: np.ndarray) -> np.ndarray:
        return solve_triangular(self._root, x.T, lower=True, check_finite=False).T

    def backward(self, x: np.ndarray) -> np.ndarray:
        return solve_triangular(self._root, x.T, "T", lower=True, check_finite=False).T


class SparseCholesky(Whitening):
    """The factor of a matrix whose rows and columns are taken in an `order`."""

    def __init__(
        self, order: np.ndarray, starts: np.ndarray, rows: np.ndarray, values: np.ndarray, is_exact: bool
    ) -> None:
        self.method, self.is_exact = "Cholesky" if is_exact else "incomplete Cholesky", is_exact
        self._order, self._root = order, (starts, rows, values)
        self.logdet = float(2 * np.log(values[starts[:-1]]).sum())

    def forward(self, x: np.ndarray) -> np.ndarray:
        solve_lower(*self._root, columns := np.ascontiguousarray(x.T[self._order], np.float64))
        return columns.T

    def backward(self, x: np.ndarray) -> np.ndarray:
        solve_upper(*self._root, columns := np.array(x.T, np.float64, order="C"))
        result = np.empty_like(columns)
        result[self._order] = columns
        return result.T


class Elimination(NamedTuple):
    """Where the entries of a sparse matrix's factor will lie, so that its size and cost are known beforehand."""

    order: np.ndarray
    lower: csr_array
    diagonal: np.ndarray
    parents: np.ndarray
    counts: np.ndarray
    is_complete: bool = True

    @classmethod
    def of(cls, matrix: csr_array, order: np.ndarray, most_bytes: int) -> Elimination | None:
        """None if the factor would take more than `most_bytes`."""
        lower = tril(matrix[order][:, order], -1, "csr")
        parents, counts = np.full(len(order), -1, lower.indices.dtype), np.zeros(len(order), np.int64)
        if not count_entries(
            lower.indptr, lower.indices, most_bytes // BYTES_PER_FACTOR_ENTRY, parents, counts
        ):
            return None
        return cls(order, lower, matrix.diagonal()[order], parents, counts)

    @classmethod
    def without_fill(cls, matrix: csr_array, order: np.ndarray) -> Elimination:
        """For an incomplete factor, which has entries only where the matrix has."""
        lower = tril(matrix[order][:, order], -1, "csr")
        lower.sort_indices()
        # If each column is its own parent, no path leads beyond the matrix's own entries.
        parents = np.arange(len(order), dtype=lower.indices.dtype)
        counts = 1 + np.bincount(lower.indices, minlength=len(order))
        return cls(order, lower, matrix.diagonal()[order], parents, counts, is_complete=False)

    @property
    def cost(self) -> float:
        return float(self.counts @ (_ENTRY_COST + _UPDATE_COST * self.counts))

    def cholesky(self, *shifts: float | np.ndarray) -> SparseCholesky | None:
        """The factor of the matrix, with the first of these added to its diagonal that leaves all pivots positive."""
        lower, starts = self.lower, np.r_[0, self.counts.cumsum()]
        root = starts, np.empty(starts[-1], self.parents.dtype), (values := np.empty(starts[-1]))
        for shift in shifts:
            diagonal = self.diagonal + shift
            is_whole = factorize_rows(lower.indptr, lower.indices, lower.data, diagonal, self.parents, *root)
            if is_whole and _has_sound_pivots(values[starts[:-1]], diagonal):
                return SparseCholesky(self.order, *root, self.is_complete)
        return None


class Band:
    """A sparse symmetric matrix, with its rows in an order that keeps the entries near the diagonal.

    That order takes only a few products' time. The band's width says how hard it would be to find a better one.
    """

    def __init__(self, matrix: csr_array) -> None:
        self.order = reverse_cuthill_mckee(matrix, symmetric_mode=True)
        self._matrix = matrix[self.order][:, self.order]
        rows, columns = self._matrix.tocoo().coords
        width = float((rows - columns).max(initial=0))
        self.ordering_cost = LEAST_ORDERING_COST * matrix.nnz + _TANGLE_COST * width**2

    def least_fill_order(self) -> np.ndarray:
        """The order of minimum degree. SciPy gives it only with a factor, so this asks for one that keeps nothing."""
        matrix, size = self._matrix, len(self.order)
        pattern = csc_array((np.ones(matrix.nnz), matrix.indices, matrix.indptr), matrix.shape)
        dominant = pattern + size * eye_array(size, format="csc")
        options = {"SymmetricMode": True}
        places = spilu(
            dominant, 1e9, 1, None, "MMD_AT_PLUS_A", 0, relax=1, panel_size=1, options=options
        ).perm_c
        return self.order[np.argsort(places)]
