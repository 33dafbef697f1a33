"""What given levels keep of a matrix and what they miss, summed over its columns.

For columns `J`, rotating `[C[:, J], I[:, J]]` gives `[X, Z]`. Then `QCQᵀ` is the sum of `X Zᵀ`, and
`X − HZ` is `Q (C − QᵀHQ)[:, J]`. So only rows are ever rotated, and nothing passes through scratch storage.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import frexp, ldexp
from typing import Any

import numpy as np
from scipy.sparse import issparse

from distmmf.jobs.job import Job
from distmmf.kernels.apply.basis import level_links, reach_levels
from distmmf.kernels.apply.pairs import add_level_products, add_row_products, fill_pair, subtract_scaled
from distmmf.kernels.apply.rotate import rotate_rows
from distmmf.linalg.operands import TILE_WIDTH
from distmmf.linalg.streaming import ColumnPasses, Pass, Sums
from distmmf.mmf.graph.hierarchy import hierarchy
from distmmf.mmf.result.factorization import Factorization
from distmmf.runtime import workspace
from distmmf.sources import Source
from distmmf.sources.protocol import spans

SPARSE_TILE_WIDTH = 32


def unit_scale(norm: float) -> float:
    """A power of two that brings this norm near 1, so that squares neither overflow nor vanish."""
    return ldexp(1.0, min(-frexp(norm)[1], 1000))


def tile_bytes(size: int, order: int, block_size: int) -> int:
    """The memory that a task needs beside its columns: a tile, the rotations and sums, and a core or trunk."""
    return 8 * (size * (2 * TILE_WIDTH + 6 * order**2) + 4 * block_size**2)


def pass_under(f: Factorization, source: Source, job: Job, block_size: int) -> Pass:
    """Passes for this factorization. Sparse columns that are close in its hierarchy meet the same few levels."""
    return ColumnPasses(
        source, job, tile_bytes(f.shape[0], f.order, block_size), lambda: hierarchy(f).order
    ).total


@dataclass(frozen=True)
class ScaledLevels:
    """Tuples and their rotations, in whose dtype the work is done, on `scale` times a matrix of `size` rows."""

    tuples: np.ndarray
    rotations: np.ndarray
    size: int
    scale: float

    @cached_property
    def core_indices(self) -> np.ndarray:
        active = np.ones(self.size, bool)
        active[self.tuples[:, 0]] = False
        return np.flatnonzero(active)


@dataclass
class _Tile:
    """A few columns as `pair = [X Z]`, on those `rows` and `levels` that can hold a nonzero."""

    pair: np.ndarray
    rows: np.ndarray
    levels: np.ndarray | slice
    tuples: np.ndarray
    rotations: np.ndarray
    core_rows: np.ndarray

    def halves(self, rows: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        block, width = self.pair[rows], self.pair.shape[1] // 2
        return block[:, :width], block[:, width:]

    def subtract(self, diagonal: np.ndarray, core: np.ndarray) -> None:
        """Turn `Z` into `X − HZ`."""
        x, z = self.halves(self.core_rows)
        subtract_scaled(self.pair, self.rows, diagonal)
        self.halves(slice(None))[1][self.core_rows] = x - core @ z


def _rotated_tiles(numbers: np.ndarray, columns: Any, levels: ScaledLevels) -> Iterator[_Tile]:
    for tile in (_sparse_tiles if issparse(columns) else _dense_tiles)(numbers, columns, levels):
        rotate_rows(tile.pair, tile.tuples, tile.rotations)
        yield tile


def _dense_tiles(numbers: np.ndarray, columns: np.ndarray, levels: ScaledLevels) -> Iterator[_Tile]:
    rows = np.arange(levels.size)
    room = workspace(levels.size * 2 * TILE_WIDTH, levels.rotations.dtype)
    for span in spans(columns.shape[1], TILE_WIDTH):
        pair = room[: levels.size * 2 * (span.stop - span.start)].reshape(levels.size, -1)
        fill_pair(pair, columns, span.start, numbers[span.start], levels.scale)
        yield _Tile(pair, rows, slice(None), levels.tuples, levels.rotations, levels.core_indices)


def _sparse_tiles(numbers: np.ndarray, columns: Any, levels: ScaledLevels) -> Iterator[_Tile]:
    """Sparse columns meet few of the levels, so each tile is a small problem with its own row numbers."""
    links, first_levels = level_links(levels.tuples, levels.size, False)
    seen, reached = np.zeros(len(links), bool), np.empty(len(links), np.int64)
    positions = np.full(levels.size + 1, -1)  # the last entry keeps padding at -1
    for span in spans(columns.shape[1], SPARSE_TILE_WIDTH):
        width, pointers = span.stop - span.start, columns.indptr[span.start : span.stop + 1]
        entries, own = slice(pointers[0], pointers[-1]), numbers[span]
        starts = first_levels[np.concatenate([columns.indices[entries], own])]
        met = np.sort(reached[: reach_levels(links, starts, seen, reached)])
        # Every member of a level that is met is either in the core or retired by another such level.
        tuples = levels.tuples[met]
        rows = np.concatenate([levels.core_indices, tuples[:, 0]])
        positions[rows] = np.arange(len(rows))
        pair = workspace((len(rows), 2 * width), levels.rotations.dtype)
        pair.fill(0)
        entry_columns = np.repeat(np.arange(width), np.diff(pointers))
        pair[positions[columns.indices[entries]], entry_columns] = columns.data[entries] * levels.scale
        pair[positions[own], width + np.arange(width)] = 1
        core_rows = np.arange(len(levels.core_indices))
        yield _Tile(pair, rows, met, positions[tuples], levels.rotations[met], core_rows)


def kept_part(numbers: np.ndarray, columns: Any, levels: ScaledLevels) -> Sums:
    """These columns' share of the diagonal of `QCQᵀ`, and of its core block."""
    diagonal, core = np.zeros(levels.size), np.zeros((len(levels.core_indices),) * 2)
    for tile in _rotated_tiles(numbers, columns, levels):
        add_row_products(tile.pair, 0, 1, tile.rows, diagonal)
        x, z = tile.halves(tile.core_rows)
        core += x @ z.T
    return diagonal, core


def missed_by_row(
    numbers: np.ndarray,
    columns: Any,
    levels: ScaledLevels,
    diagonal: np.ndarray,
    core: np.ndarray,
    with_gradient: bool,
) -> Sums:
    """Their share of the squared row norms of `QCQᵀ − H`, and if asked of the gradient of the squared error.

    Turning level ℓ by a skew `W`, `O ← (I + W) O`, changes the error by `4 tr(W (MR)[t, t])`, where `M` and `R`
    are the matrix and the residual as they stand after that level.
    """
    squares, products = (
        np.zeros(levels.size),
        np.zeros(levels.rotations.shape if with_gradient else (0, 0, 0)),
    )
    for tile in _rotated_tiles(numbers, columns, levels):
        tile.subtract(diagonal, core)
        add_row_products(tile.pair, 1, 1, tile.rows, squares)
        if with_gradient:
            sums = products[tile.levels]
            add_level_products(tile.pair, tile.tuples, tile.rotations, sums)
            products[tile.levels] = sums
    return squares, 2 * (products.mT - products)


def missed_by_column(
    numbers: np.ndarray, columns: Any, levels: ScaledLevels, diagonal: np.ndarray, core: np.ndarray
) -> Sums:
    """The squared norms of these columns of `C − QᵀHQ`, with zero for all others."""
    squares, done = np.zeros(levels.size), 0
    for tile in _rotated_tiles(numbers, columns, levels):
        tile.subtract(diagonal, core)
        missed = tile.halves(slice(None))[1]
        squares[numbers[done : done + missed.shape[1]]] = np.einsum("ij,ij->j", missed, missed)
        done += missed.shape[1]
    return (squares,)
