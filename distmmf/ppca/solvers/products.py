"""Products with a table's covariance, which is never formed."""

from typing import NamedTuple

import numpy as np

from distmmf.sources.moments import tiles


class Product(NamedTuple):
    values: np.ndarray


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
