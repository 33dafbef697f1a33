"""Products with `UΛUᵀ + QᵀHQ`, on plain float64 arrays."""

from __future__ import annotations

import numpy as np

from distmmf.compression.basis import Basis
from distmmf.compression.rounding import Rounded, triangle
from distmmf.kernels.apply.rotate import rotate_rows, unrotate_rows
from distmmf.kernels.compression.couplings import add_block_product, add_vector_product
from distmmf.runtime import workspace

_EXACT_IN_FLOAT32 = 2**24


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
        self._apply(tile, self.factor @ tile)

    def columns(self, indices: np.ndarray) -> np.ndarray:
        """Some columns, as an (m, n) array. A few dozen at a time are the fastest."""
        tile = workspace((self.size, len(indices)), np.float64)
        tile.fill(0)
        tile[indices, np.arange(len(indices))] = 1
        self._apply(tile, self.factor[:, indices])
        return tile

    def _apply(self, tile: np.ndarray, projected: np.ndarray) -> None:
        self.untransform(self.multiply_rotated(self.transform(tile)), tile)
        if len(projected):
            tile += self.factor.T @ (self.weights[:, None] * projected)
        tile *= self.step
