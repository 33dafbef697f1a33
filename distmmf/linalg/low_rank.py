"""Low-rank approximations `U Λ Uᵀ` of a symmetric matrix, from its product with a random matrix."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from distmmf.sources.protocol import spans

_BAND_ROWS = 2048


class LowRank(NamedTuple):
    """`vectors @ diag(values) @ vectors.T`."""

    vectors: np.ndarray
    """(m, r), with orthonormal columns."""
    values: np.ndarray
    """(r,), by falling magnitude."""

    def leading(self, rank: int) -> LowRank:
        return LowRank(self.vectors[:, :rank], self.values[:rank])


class Spikes(NamedTuple):
    """`factor @ diag(signs) @ factor.T`: the part of a spectrum that stands out from the rest."""

    factor: np.ndarray
    signs: np.ndarray

    @classmethod
    def above(cls, level: float, approximation: LowRank) -> Spikes:
        """Taking the eigenvalues down to a level, not to zero, leaves a remainder that is far from singular."""
        heights = np.sqrt(np.maximum(np.abs(approximation.values) - level, 0))
        return cls(approximation.vectors * heights, np.sign(approximation.values))

    def diagonal(self) -> np.ndarray:
        return np.einsum("ij,ij,j->i", self.factor, self.factor, self.signs)


def nystrom(images: np.ndarray, random: Any, rank: int) -> LowRank:
    """The leading eigenpairs of `Y (WᵀY)⁺ Yᵀ`, which approximates the symmetric `C` of which `Y = CW`.

    For a semidefinite `C` the remainder is semidefinite too, so the values are never too large. An indefinite
    one should have a rank of at most a quarter of the columns.

    Parameters
    ----------
    images : (m, s) array
        `Y`. The vectors come in its dtype.
    random : (m, s) array, dense or sparse
        `W`.
    rank : int
        The most pairs to give. There are fewer if the rest are only rounding.
    """
    core = sum(random[band].T @ images[band].astype(np.float64) for band in spans(len(images), _BAND_ROWS))
    values, turn = np.linalg.eigh((core + np.transpose(core)) / 2)
    sizes = np.abs(values)
    rounding = (np.finfo(images.dtype).eps + 16 * np.finfo(np.float64).eps) * sizes.max()
    # Near zero, the two signs of an indefinite matrix cancel by chance, and the inverse would magnify that.
    trusted = max(int((values > -2 * values[0]).sum()), min(rank, len(values) // 2))
    kept = np.argsort(-sizes, kind="stable")[: min(trusted, (sizes > rounding).sum())]
    factor = images @ (turn[:, kept] / np.sqrt(sizes[kept])).astype(images.dtype)
    return _diagonalized(factor, np.sign(values[kept]), rank)


def _diagonalized(factor: np.ndarray, signs: np.ndarray, rank: int) -> LowRank:
    """The leading eigenpairs of `B diag(signs) Bᵀ`, for a `B` with independent columns."""
    gram = np.zeros((len(signs), len(signs)))
    for band in spans(len(factor), _BAND_ROWS):
        rows = factor[band].astype(np.float64, copy=False)
        gram += rows.T @ rows
    root = np.linalg.cholesky(gram + np.diag(1e-14 * gram.diagonal())).T
    values, turn = np.linalg.eigh((root * signs) @ root.T)
    kept = np.argsort(-np.abs(values), kind="stable")[:rank]
    return LowRank(factor @ solve_triangular(root, turn[:, kept]).astype(factor.dtype), values[kept])
