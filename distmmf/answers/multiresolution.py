"""An MMF of the scaled matrix, or of what its low-rank part leaves, as a whitening."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.sparse import diags_array, eye_array

from distmmf.answers.matrix import Matrix
from distmmf.compression.result import Compressed
from distmmf.linalg.low_rank import Spikes
from distmmf.linalg.whitening import Whitening
from distmmf.mmf.engine.options import Options
from distmmf.mmf.factorize import factorize_source
from distmmf.mmf.result.factorization import Factorization
from distmmf.sources import Source
from distmmf.sources.protocol import shared_indices
from distmmf.sources.sparse import in_memory
from distmmf.sources.views import View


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
    def of(
        cls, matrix: Matrix, shift: float, sizes: np.ndarray, removed: Spikes | None, options: Options
    ) -> Multiresolution:
        """Factorize `C + shift I`, less what is `removed`. `sizes` are the magnitudes of that matrix's diagonal."""
        scale, source, job = sizes**-0.5, matrix.source, matrix.job
        scaled: Source
        if source.is_sparse:
            sparse, scaling = in_memory(source), diags_array(scale)
            scaled = sparse.with_matrix(scaling @ (sparse.matrix + shift * eye_array(len(scale))) @ scaling)
        else:
            scaled = _Remainder(matrix.multiply.readable, scale, shift, removed)
        # Scaling can magnify an asymmetry that was only rounding.
        factorization = factorize_source(scaled, job, replace(options, symmetrize="average"))
        return cls(scale, factorization, float(np.finfo(source.dtype).eps))

    def forward(self, x: np.ndarray) -> np.ndarray:
        return (self._root @ (x * self._scale).T).T

    def backward(self, x: np.ndarray) -> np.ndarray:
        return (self._root @ x.T).T * self._scale

    def solve(self, x: np.ndarray) -> np.ndarray:
        return (self._inverse @ (x * self._scale).T).T * self._scale


class InBasis(Whitening):
    """`P = Qᵀ diag(sizes) Q`, for the `Q` of a compressed matrix."""

    method = "MMF"

    def __init__(self, compressed: Compressed, sizes: np.ndarray) -> None:
        self._compressed, self._scale, self.logdet = compressed, sizes**-0.5, float(np.log(sizes).sum())

    def forward(self, x: np.ndarray) -> np.ndarray:
        return self._compressed.transform(x.T).T * self._scale

    def backward(self, x: np.ndarray) -> np.ndarray:
        return self._compressed.inverse_transform((x * self._scale).T).T


class _Remainder(View):
    """`S (C + shift I − removed) S` for a dense source."""

    def __init__(self, base: Source, scale: np.ndarray, shift: float, removed: Spikes | None) -> None:
        super().__init__(base, scale, shift, *(removed or ()))
        self._scale, self._shift, self.is_symmetric = scale, shift, True
        self._removed = removed and Spikes(*(part.astype(base.dtype, copy=False) for part in removed))

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        self.base.read(rows, columns, out)
        if self._removed:
            factor, signs = self._removed
            out -= factor[rows] @ (factor[columns] * signs).T
        diagonal = shared_indices(rows, columns)
        out[diagonal - rows.start, diagonal - columns.start] += self._shift
        out *= self._scale[rows, None].astype(self.dtype)
        out *= self._scale[columns].astype(self.dtype)
        return out
