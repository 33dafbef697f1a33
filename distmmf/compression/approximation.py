"""Products with `UΛUᵀ + QᵀHQ`, on plain float64 arrays."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from distmmf.compression.basis import Basis
from distmmf.compression.rounding import Rounded, triangle
from distmmf.kernels.apply.rotate import rotate_rows, unrotate_rows
from distmmf.kernels.compression.couplings import (
    add_block_product,
    add_sparse_rows_product,
    add_vector_product,
)
from distmmf.runtime import workspace

_EXACT_IN_FLOAT32 = 2**24
_SPARSE_SHARE, _FIXED_COST = 0.2, 4
"""Columns that meet less than this share of the couplings are found faster from those alone, at a fixed cost
of so many more couplings a row."""


class Approximation:
    """The rounded parts in the form that products need. `diagonal`, `couplings` and `weights` count in steps."""

    def __init__(self, basis: Basis, rounded: Rounded) -> None:
        self.basis, self.step, self._places = basis, rounded.step, basis.places
        self.diagonal = rounded.diagonal.astype(np.float64)
        multiples = rounded.couplings.data
        is_short = max(multiples.max(initial=0), -multiples.min(initial=0)) <= _EXACT_IN_FLOAT32
        values = multiples.astype(np.float32 if is_short else np.float64)
        self.couplings = triangle(rounded.couplings.indptr, rounded.couplings.indices, values)
        self.factor, self.weights = rounded.factor.astype(np.float64), 1 / rounded.divisors

    @property
    def size(self) -> int:
        return len(self.diagonal)

    @property
    def nbytes(self) -> int:
        basis, couplings = self.basis, self.couplings
        sparse = couplings.indptr, couplings.indices, couplings.data
        dense = basis.rows, basis.tuples, basis.rotations, self._places, self.diagonal, self.factor
        return sum(array.nbytes for array in (*sparse, *dense))

    def transform(self, x: np.ndarray) -> np.ndarray:
        """`Q x` for an (m, n) array."""
        rotated = np.take(x, self.basis.rows, axis=0, out=workspace(x.shape, np.float64), mode="clip")
        rotate_rows(rotated, self.basis.tuples, self.basis.rotations)
        return rotated

    def untransform(self, rotated: np.ndarray, out: np.ndarray) -> None:
        """Put `Qᵀ rotated` in `out`, and spoil `rotated`."""
        unrotate_rows(rotated, self.basis.tuples, self.basis.rotations)
        np.take(rotated, self._places, axis=0, out=out, mode="clip")

    def multiply_rotated(self, x: np.ndarray) -> np.ndarray:
        """`H x`, in steps."""
        product = np.multiply(self.diagonal[:, None], x, out=workspace(x.shape, np.float64))
        couplings = self.couplings.indptr, self.couplings.indices, self.couplings.data
        if x.shape[1] == 1:
            add_vector_product(*couplings, x.reshape(-1), product.reshape(-1))
        else:
            add_block_product(*couplings, x, product)
        return product

    def apply(self, tile: np.ndarray) -> None:
        """Replace a C-contiguous (m, n) tile by its product."""
        self._finish(self.multiply_rotated(self.transform(tile)), self.factor @ tile, tile)

    def columns(self, indices: np.ndarray) -> np.ndarray:
        """Some columns, as an (m, n) array. A few dozen at a time are the fastest."""
        tile = workspace((self.size, len(indices)), np.float64)
        tile.fill(0)
        tile[indices, np.arange(len(indices))] = 1
        rotated = self.transform(tile)
        # The first column stands for all, as counting costs as much as a product with few couplings.
        met = self._couplings_by_row[rotated[:, 0] != 0].sum() + _FIXED_COST * self.size
        is_sparse = len(indices) > 1 and met < _SPARSE_SHARE * self.couplings.nnz
        multiply = self._multiply_sparse if is_sparse else self.multiply_rotated
        self._finish(multiply(rotated), self.factor[:, indices], tile)
        return tile

    @cached_property
    def _couplings_by_row(self) -> np.ndarray:
        return np.diff(self.couplings.indptr) + np.bincount(self.couplings.indices, minlength=self.size)

    @cached_property
    def _transposed_couplings(self) -> csr_array:
        return self.couplings.T.tocsr()

    def _multiply_sparse(self, x: np.ndarray) -> np.ndarray:
        """`H x` for columns of `Q`. A row has a part in few functions, so few rows of `H` count."""
        beside = workspace(x.shape[::-1], np.float64)
        beside.fill(0)
        for half in self.couplings, self._transposed_couplings:
            add_sparse_rows_product(half.indptr, half.indices, half.data, x, beside)
        product = np.multiply(self.diagonal[:, None], x, out=workspace(x.shape, np.float64))
        product += beside.T
        return product

    def _finish(self, rotated: np.ndarray, projected: np.ndarray, tile: np.ndarray) -> None:
        """Put into `tile` the product whose parts are `H Q x` and `F x`."""
        self.untransform(rotated, tile)
        if len(projected):
            tile += self.factor.T @ (self.weights[:, None] * projected)
        tile *= self.step
