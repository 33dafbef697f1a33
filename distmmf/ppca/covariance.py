"""A model's covariance `WWᵀ + Ψ` and its inverse. Both are a diagonal plus a low rank, so they need not be formed."""

from __future__ import annotations

import numpy as np
from scipy.sparse.linalg import LinearOperator

from distmmf.ppca.model import Model

_LARGEST_DENSE = 4096


class DiagonalPlusLowRank(LinearOperator):
    """`diag(diagonal) + left @ right`, which is symmetric. Features that are NaN in it take no part in products."""

    def __init__(self, diagonal: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
        super().__init__(float, (len(diagonal), len(diagonal)))
        self._diagonal, self._left, self._right = diagonal, left, right

    def to_dense(self) -> np.ndarray:
        matrix = self._left @ self._right
        matrix[np.diag_indices_from(matrix)] += self._diagonal
        return matrix

    def _matmat(self, vectors: np.ndarray) -> np.ndarray:
        active = ~np.isnan(self._diagonal)
        return self._diagonal[:, None] * vectors + self._left @ (self._right[:, active] @ vectors[active])

    def _adjoint(self) -> DiagonalPlusLowRank:
        return self


def covariance(model: Model, inverse: bool, as_operator: bool | None) -> np.ndarray | LinearOperator:
    gaussian = model.solution.gaussian.predictive
    diagonal, factor, signs = gaussian.noise, gaussian.loadings.T, np.ones(gaussian.loadings.shape[1])
    if inverse:
        _, strengths, axes = np.linalg.svd(factor / np.sqrt(diagonal), full_matrices=False)
        diagonal, factor, signs = 1 / diagonal, axes / np.sqrt(diagonal), -(strengths**2) / (1 + strengths**2)
    factor = model.restore(factor)
    matrix = DiagonalPlusLowRank(model.restore(diagonal), factor.T * signs, factor)
    is_large = model.features.count > _LARGEST_DENSE
    return matrix if (is_large if as_operator is None else as_operator) else matrix.to_dense()
