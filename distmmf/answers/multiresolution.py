"""MMFs as whitenings: a plain one of a sparse matrix, and one with couplings of a dense matrix's remainder."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.sparse import diags_array, eye_array

from distmmf.answers.matrix import Matrix
from distmmf.compression.compress import compress_within
from distmmf.compression.result import Compressed
from distmmf.linalg.cholesky import Elimination
from distmmf.linalg.low_rank import Spikes
from distmmf.linalg.whitening import Diagonal, Whitening, WithLowRank
from distmmf.mmf.engine.options import Options
from distmmf.mmf.factorize import factorize_source
from distmmf.mmf.result.factorization import Factorization
from distmmf.sources import Source
from distmmf.sources.protocol import shared_indices
from distmmf.sources.sparse import in_memory
from distmmf.sources.staging import read_reused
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
    """The whitenings that a compression of `S (C − removed) S` gives for `C + shift I`.

    A shift is for a compression of `C` itself, with no `scale` S and nothing `removed`.
    """

    def __init__(
        self,
        compressed: Compressed,
        shift: float = 0.0,
        scale: np.ndarray | None = None,
        removed: Spikes | None = None,
    ) -> None:
        self._compressed, self._shift = compressed, shift
        self._scale = np.ones(compressed.shape[0]) if scale is None else scale
        self.couplings = compressed.couplings
        own = compressed.vectors * np.sqrt(np.abs(compressed.values)) / self._scale[:, None]
        self._factor = own if removed is None else np.hstack([own, removed.factor])

    @classmethod
    def of(cls, matrix: Matrix, shift: float, sizes: np.ndarray, removed: Spikes | None) -> CompressedParts:
        """Compress a dense `C + shift I`, less what is `removed`. `sizes` are the magnitudes of that diagonal."""
        scale = sizes**-0.5
        remainder = _Remainder(matrix.multiply.readable, scale, shift, removed)
        affordable = max(matrix.memory // _MEMORY_PER_BYTE, _BYTES_PER_ROW // 10 * matrix.size)
        compressed = compress_within(
            matrix.job, remainder, min(_BYTES_PER_ROW * matrix.size, affordable), matrix.seed
        )
        return cls(compressed, 0.0, scale, removed)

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


class _Remainder(View):
    """`S (C + shift I − removed) S` for a dense source."""

    def __init__(self, base: Source, scale: np.ndarray, shift: float, removed: Spikes | None) -> None:
        super().__init__(base, scale, shift, *(removed or ()))
        self._scale, self._shift, self.is_symmetric = scale, shift, True
        self.row_labels = self.column_labels = self.stored_dtype = None
        # The remainder is a small difference, so in float32 its rounding would look like an asymmetry.
        self._removed, self.dtype = removed, base.dtype if removed is None else np.dtype(np.float64)

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        out[...] = read_reused(self.base, rows, columns)
        if self._removed:
            factor, signs = self._removed
            out -= factor[rows] @ (factor[columns] * signs).T
        diagonal = shared_indices(rows, columns)
        out[diagonal - rows.start, diagonal - columns.start] += self._shift
        out *= self._scale[rows, None].astype(self.dtype)
        out *= self._scale[columns].astype(self.dtype)
        return out
