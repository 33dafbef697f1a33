"""Separate the low-rank part from a strong sparse one, as in a factor model or a relationship matrix.

The matrix's eigenvectors feel the sparse part, and leave a faint dense remainder that takes thousands of couplings a
row. So the diagonal and the largest other entries are treated as unknown, and the low-rank part is fitted to the rest.
"""

from __future__ import annotations

from math import hypot, sqrt
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from distmmf.compression.forecast import Sample
from distmmf.kernels.compression.couplings import add_block_product, add_low_rank_entries
from distmmf.linalg.low_rank import LowRank

HIDDEN_IN_A_ROW, HIDDEN_SHARE, BYTES_PER_HIDDEN = 128, 1 / 64, 200
"""Of one triangle: the most entries that are treated as unknown, and the driver's memory that each may claim."""
ROUNDS, SETTLED = 30, 0.05
"""The rounds end once one changes the sparse part by less than this share of the error that is aimed at."""


def hidden_count(size: int, memory: int) -> int:
    return int(min(HIDDEN_IN_A_ROW * size, HIDDEN_SHARE * size**2, memory / BYTES_PER_HIDDEN))


class Remainder(NamedTuple):
    """What a low-rank part leaves of the whole matrix, as the random block has it."""

    floor: float
    """Entries above this, and the diagonal, make up its sparse part."""
    sparse_norm: float
    dense_norm: float

    @classmethod
    def of(cls, sample: Sample, rank: int, hidden: float) -> Remainder:
        """Its sparse part is to have about `hidden` entries in each triangle."""
        rest, ratio = sample.without(rank), sample.ratio
        sizes = np.abs(rest[np.triu_indices(len(rest), 1)])
        floor = float(np.quantile(sizes, 1 - 2 * hidden / sample.size**2))
        above, below = (
            2 * ratio**2 * np.square(sizes[which]).sum() for which in (sizes > floor, sizes <= floor)
        )
        return cls(floor, np.sqrt(above + ratio * np.square(rest.diagonal()).sum()), np.sqrt(below))


def separated(
    start: np.ndarray,
    random: csr_array,
    images: np.ndarray,
    hidden: csr_array,
    diagonal: np.ndarray,
    error: float,
) -> LowRank:
    """Subspace iteration on `C − S`, where `S` is `C − UΛUᵀ` on the diagonal and at the hidden entries.

    Parameters
    ----------
    start : (m, r) array
        Vectors to begin with.
    random, images : (m, s) arrays
        `W` and `CW`, with s several times r.
    hidden : (m, m) csr_array
        The entries of `C` that are not to be fitted, in one triangle.
    diagonal : (m,) array
        That of `C`.
    error : float
        The absolute error that the compression aims at.
    """
    low_rank = LowRank(start.astype(np.float64), np.zeros(start.shape[1]))
    beside, along = np.zeros_like(hidden.data), np.zeros(len(diagonal))

    def times_sparse(x: np.ndarray) -> np.ndarray:
        x = np.ascontiguousarray(x)
        product = along[:, None] * x
        add_block_product(hidden.indptr, hidden.indices, beside, x, product)
        return product

    inverse = np.linalg.pinv(low_rank.vectors.T @ random)
    for _ in range(ROUNDS):
        vectors = np.linalg.qr(_product(images, inverse) - times_sparse(random @ inverse))[0]
        inverse = np.linalg.pinv(vectors.T @ random)
        core = (_product(images.T, vectors).T - times_sparse(vectors).T @ random) @ inverse
        values, turn = np.linalg.eigh((core + core.T) / 2)
        order = np.argsort(-np.abs(values), kind="stable")
        low_rank, inverse = LowRank(vectors @ turn[:, order], values[order]), inverse @ turn[:, order]

        earlier_beside, earlier_along = beside, along
        beside = plus_low_rank(hidden, low_rank._replace(values=-low_rank.values)).data
        along = diagonal - diagonal_of(low_rank)
        change = hypot(
            sqrt(2) * np.linalg.norm(beside - earlier_beside), np.linalg.norm(along - earlier_along)
        )
        if change < SETTLED * error:
            break
    return low_rank


def _product(large: np.ndarray, thin: np.ndarray) -> np.ndarray:
    """In the large matrix's precision, so that it is not copied."""
    return large @ thin.astype(large.dtype)


def diagonal_of(low_rank: LowRank) -> np.ndarray:
    return np.einsum("ij,ij,j->i", low_rank.vectors, low_rank.vectors, low_rank.values)


def plus_low_rank(sparse: csr_array, low_rank: LowRank) -> csr_array:
    """The sum, at the sparse matrix's entries only."""
    data, vectors = sparse.data.copy(), np.ascontiguousarray(low_rank.vectors, np.float64)
    add_low_rank_entries(sparse.indptr, sparse.indices, data, vectors * low_rank.values, vectors)
    return csr_array((data, sparse.indices, sparse.indptr), sparse.shape)
