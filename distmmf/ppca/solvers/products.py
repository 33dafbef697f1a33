"""Products with a table's covariance, which is never formed."""

from typing import NamedTuple

import numpy as np

from distmmf.sources.protocol import spans

_TILE = (128, 512)


class CovarianceProduct(NamedTuple):
    values: np.ndarray


def multiply_covariance(
    rows: np.ndarray, mean: np.ndarray, vectors: np.ndarray, has_gaps: bool
) -> CovarianceProduct:
    """`V YᵀY` for the centred rows `Y`, with zeros in their gaps. Sparse rows are never centred."""
    if not isinstance(rows, np.ndarray):
        along = rows @ vectors.T - vectors @ mean
        return CovarianceProduct((rows.T @ along).T - np.outer(along.sum(axis=0), mean))
    product, work = np.zeros_like(vectors), np.empty(_TILE)

    def centred(band: slice, columns: slice) -> np.ndarray:
        tile = work[: band.stop - band.start, : columns.stop - columns.start]
        tile[:] = rows[band, columns]
        tile -= mean[columns]
        if has_gaps:
            np.copyto(tile, 0, where=np.isnan(tile))
        return tile

    # Centring a tile twice in the cache is quicker than writing whole rows out and reading them back.
    parts = spans(rows.shape[1], _TILE[1])
    for band in spans(len(rows), _TILE[0]):
        along = sum(vectors[:, columns] @ centred(band, columns).T for columns in parts)
        for columns in parts:
            product[:, columns] += along @ centred(band, columns)
    return CovarianceProduct(product)
