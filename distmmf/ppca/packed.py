"""Many small symmetric matrices side by side: each is a column that lists its lower triangle, row by row."""

from functools import cache
from math import isqrt

import numpy as np

from distmmf.sources.protocol import spans

_TILE_ENTRIES = 2**15


def pack(matrix: np.ndarray) -> np.ndarray:
    """The packed form of whatever the first two axes hold."""
    return matrix[_triangle(len(matrix))]


def unpack(packed: np.ndarray) -> np.ndarray:
    """(n, k, k) matrices from n columns."""
    return packed.T[:, _places(len(packed))]


def diagonal(packed: np.ndarray) -> np.ndarray:
    return packed[_places(len(packed)).diagonal()]


def outer_products(vectors: np.ndarray) -> np.ndarray:
    """`vvᵀ` for each column."""
    rows, columns = _triangle(len(vectors))
    return vectors[rows] * vectors[columns]


def traces(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """`tr(AB)` for each `A` of the first (down) and each `B` of the second (across)."""
    return (first.T * np.bincount(_places(len(first)).ravel())) @ second


def congruent(matrix: np.ndarray, packed: np.ndarray) -> np.ndarray:
    """`M A Mᵀ` for each column's `A`."""
    size, result = len(matrix), np.empty(packed.shape)
    for part in spans(packed.shape[1], max(32, _TILE_ENTRIES // max(size, 1) ** 2)):
        result[:, part] = pack(matrix @ np.tensordot(matrix, packed[:, part][_places(len(packed))], 1))
    return result


@cache
def _triangle(size: int) -> tuple[np.ndarray, np.ndarray]:
    return np.tril_indices(size)


@cache
def _places(length: int) -> np.ndarray:
    """Where each entry of a matrix lies in its column."""
    size = isqrt(2 * length)
    places = np.zeros((size, size), np.intp)
    places[_triangle(size)] = np.arange(length)
    return np.maximum(places, places.T)
