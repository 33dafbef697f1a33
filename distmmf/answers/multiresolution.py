"""MMFs as whitenings: a plain one of a sparse matrix, and the compression of a dense one."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.sparse import diags_array, eye_array

from distmmf.answers.matrix import Matrix
from distmmf.compression.compress import compress_within
from distmmf.compression.result import Compressed
from distmmf.linalg.cholesky import Elimination
from distmmf.linalg.whitening import Diagonal, Whitening, WithLowRank
from distmmf.mmf.engine.options import Options
from distmmf.mmf.factorize import factorize_source
from distmmf.mmf.result.factorization import Factorization
from distmmf.sources import Source
from distmmf.sources.protocol import shared_indices
from distmmf.sources.sparse import in_memory
from distmmf.sources.views import View

# This buys a few hundred couplings a row. With a third of it, the steps were hardly fewer than with neighbours.
_BYTES_PER_ROW = 300
# A stored byte holds about one coupling, which takes this much while the factor is made.
_MEMORY_PER_BYTE = 60
# Dropped couplings can leave H indefinite. These multiples of a row's typical error are then added to its diagonal.
_LIFTS = (0, 1, 4, 16)


class Multiresolution(Whitening):
    """`F = |QᵀHQ|^(−1/2) S`, where `QᵀHQ` approximates the matrix after a `scale` S on both sides."""

    method = "MMF"

    def __init__(self, scale: np.ndarray, factorization: Factorization, precision: float) -> None:
        magnitudes = np.abs(factorization.eigenvalues)
        largest = magnitudes.max() or 1.0
        # Inverting an eigenvalue that is only rounding would drown all the others.
        magnitudes[magnitudes <= 16 * precision * largest] = largest
        self._scale, self.logdet = scale, float(np.log(magnitudes).sum() - 2 * np.log(scale).sum())
        self._inverse = factorization.with_eigenvalues(1 / magnitudes)
        self._root = factorization.with_eigenvalues(magnitudes**-0.5)

    @classmethod
    def of(cls, matrix: Matrix, shift: float, sizes: np.ndarray, options: Options) -> Multiresolution:
        """Factorize a sparse `C + shift I`. `sizes` are the magnitudes of its diagonal."""
        scale, source, job = sizes**-0.5, matrix.source, matrix.job
        scaling, shifted = diags_array(scale), matrix.sparse + shift * eye_array(matrix.size)
        scaled = in_memory(source).with_matrix(scaling @ shifted @ scaling)
        # Scaling can magnify an asymmetry that was only rounding.
        factorization = factorize_source(scaled, job, replace(options, symmetrize="average"))
        return cls(scale, factorization, float(np.finfo(source.dtype).eps))

    def forward(self, x: np.ndarray) -> np.ndarray:
        return (self._root @ (x * self._scale).T).T

    def backward(self, x: np.ndarray) -> np.ndarray:
        return (self._root @ x.T).T * self._scale

    def solve(self, x: np.ndarray) -> np.ndarray:
        return (self._inverse @ (x * self._scale).T).T * self._scale


class _InBasis(Whitening):
    """`F = G Q S`, for the `Q` of a compressed matrix, a whitening `G` of its `H`, and a `scale` S."""

    def __init__(self, compressed: Compressed, inner: Whitening, scale: np.ndarray, method: str) -> None:
        self._compressed, self._inner, self._scale = compressed, inner, scale
        self.method, self.logdet = method, inner.logdet - 2 * float(np.log(scale).sum())

    def forward(self, x: np.ndarray) -> np.ndarray:
        return self._inner.forward(self._compressed.transform((x * self._scale).T).T)

    def backward(self, x: np.ndarray) -> np.ndarray:
        return self._compressed.inverse_transform(self._inner.backward(x).T).T * self._scale


class CompressedParts:
    """The whitenings that a compression gives: a low-rank part, plus an MMF of the remainder.

    The matrix to be whitened is `S⁻¹ (compressed + shift I) S⁻¹`, for a `scale` S.
    """

    def __init__(self, compressed: Compressed, shift: float, scale: np.ndarray) -> None:
        self._compressed, self._shift, self._scale = compressed, shift, scale
        self._factor = compressed.vectors * np.sqrt(np.abs(compressed.values)) / scale[:, None]
        self.couplings = compressed.couplings

    @classmethod
    def of(cls, matrix: Matrix, shift: float, sizes: np.ndarray) -> CompressedParts:
        """Compress a dense `C + shift I`. `sizes` are the magnitudes of its diagonal."""
        scale = sizes**-0.5
        per_row = np.clip(
            matrix.memory // (_MEMORY_PER_BYTE * matrix.size), _BYTES_PER_ROW // 10, _BYTES_PER_ROW
        )
        scaled = _Scaled(matrix.multiply.readable, scale, shift)
        return cls(compress_within(matrix.job, scaled, int(per_row) * matrix.size, matrix.seed), 0.0, scale)

    def plain(self) -> list[Whitening]:
        """Of `H`, only the magnitudes of the diagonal are used, so this exists whatever the matrix is."""
        sizes = np.abs(self.couplings.diagonal() + self._shift)
        return [self._around(Diagonal(np.maximum(sizes, 1e-9 * sizes.mean() or 1.0)), "MMF")]

    def coupled(self, elimination: Elimination) -> list[Whitening]:
        """With a Cholesky factor of `H`. There is none if that is far from definite."""
        compressed = self._compressed
        error = compressed.relative_error * compressed.norm / compressed.shape[0] ** 0.5
        factor = elimination.cholesky(*(self._shift + lift * error for lift in _LIFTS))
        return [] if factor is None else [self._around(factor, "coupled MMF")]

    def _around(self, inner: Whitening, method: str) -> Whitening:
        found = _InBasis(self._compressed, inner, self._scale, method)
        return WithLowRank(found, self._factor, f"low rank and {method}") if self._factor.size else found


class _Scaled(View):
    """`S (C + shift I) S` for a dense source."""

    def __init__(self, base: Source, scale: np.ndarray, shift: float) -> None:
        super().__init__(base, scale, shift)
        self._scale, self._shift, self.is_symmetric = scale.astype(self.dtype), shift, True
        self.row_labels = self.column_labels = None

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        self.base.read(rows, columns, out)
        diagonal = shared_indices(rows, columns)
        out[diagonal - rows.start, diagonal - columns.start] += self._shift
        out *= self._scale[rows, None]
        out *= self._scale[columns]
        return out
