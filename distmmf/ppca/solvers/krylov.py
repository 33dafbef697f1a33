"""The leading eigenpairs of a covariance that is known only by its products: restarted block Lanczos.

A product is a pass over the table, and all else is cheap, so every product so far is kept and used.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from distmmf.ppca.solvers.spectrum import Spectrum
from distmmf.ppca.solvers.summary import tiles

KEPT_BLOCKS = 12
# The remainder is a difference of sums, and so resolves less than an SVD does.
_RESOLUTION = 1e-13


class Product(NamedTuple):
    values: np.ndarray


class Subspace(NamedTuple):
    """All that the solver carries from one pass to the next."""

    trial: np.ndarray
    """(block, d) orthonormal rows that the next pass multiplies."""
    basis: np.ndarray
    """Ritz vectors as rows, the leading one first."""
    images: np.ndarray
    """Their products with the covariance."""
    values: np.ndarray
    residual: np.ndarray
    """The largest `‖Cv − λv‖ / λ` among the wanted pairs."""
    passes: np.ndarray


def block_size(count: int, width: int) -> int:
    return min(width, 16 * -(-(count + 12) // 16))


def start(count: int, width: int) -> Subspace:
    directions = np.random.default_rng(0).standard_normal((width, block_size(count, width)))
    nothing = np.empty((0, width))
    return Subspace(
        np.linalg.qr(directions)[0].T, nothing, nothing, np.empty(0), np.asarray(np.inf), np.asarray(0)
    )


def multiply(rows: np.ndarray, mean: np.ndarray, vectors: np.ndarray, has_gaps: bool) -> Product:
    """`V YᵀY` for the centred rows `Y`, with zeros in their gaps. Sparse rows are never centred."""
    if not isinstance(rows, np.ndarray):
        along = rows @ vectors.T - vectors @ mean
        return Product((rows.T @ along).T - np.outer(along.sum(axis=0), mean))
    product = np.zeros_like(vectors)
    parts = tiles(rows.shape, least=128)
    work = np.empty((parts[0].stop, rows.shape[1]))
    for part in parts:
        centred = np.subtract(rows[part], mean, out=work[: part.stop - part.start])
        if has_gaps:
            np.copyto(centred, 0, where=np.isnan(centred))
        product += (vectors @ centred.T) @ centred
    return Product(product)


def advance(space: Subspace, image: np.ndarray, count: int) -> Subspace:
    """Take in the covariance's product with `space.trial`."""
    basis, images = np.vstack([space.basis, space.trial]), np.vstack([space.images, image])
    width = basis.shape[1]
    block = block_size(count, width)
    values, turn = np.linalg.eigh(basis @ images.T)
    kept = len(basis) if len(basis) < KEPT_BLOCKS * block else KEPT_BLOCKS * block // 2
    values, turn = np.maximum(values[::-1][:kept], 0), turn.T[::-1][:kept].copy()
    basis, images = turn @ basis, turn @ images
    residuals = (images[:block] - values[:block, None] * basis[:block]) / values[0]
    errors = np.linalg.norm(residuals[:count], axis=1)
    # A residual at the level of rounding is as small as it will get, however small its eigenvalue.
    relative = np.where(
        errors > _RESOLUTION, errors / np.maximum(values[:count] / values[0], _RESOLUTION), errors
    )
    trial = residuals[: width - len(basis)]
    for _ in range(2):
        trial = np.linalg.qr((trial - (trial @ basis.T) @ basis).T)[0].T
    return Subspace(
        trial, basis, images, values, np.asarray(relative.max(initial=0)), np.asarray(space.passes + 1)
    )


def spectrum(space: Subspace, count: int, total_variance: float) -> Spectrum:
    values = space.values[:count]
    remainder = max(total_variance - values.sum(), 0)
    return Spectrum(values, lambda first: space.basis[:first], remainder, _RESOLUTION)
