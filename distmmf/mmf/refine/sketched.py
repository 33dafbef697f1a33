"""The wavelets' error `Σ ‖(QY)_w − λ_w (QW)_w‖²` on a sketch `Y = CW`, and its gradient. No entry is read.

It counts an entry between a wavelet and the core once, where the true error counts it twice. In return it needs
no core, which the sketch could not give exactly, and a step takes one pass over the sketch.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from distmmf.kernels.apply.misses import add_gradient, fill_from_sketch
from distmmf.kernels.apply.pairs import add_row_products
from distmmf.kernels.apply.rotate import rotate_rows, rotation_scratch
from distmmf.kernels.memory import aligned_empty
from distmmf.mmf.refine.descent import State
from distmmf.runtime import Runner, workspace
from distmmf.sources import Source
from distmmf.sources.passes import add
from distmmf.sources.protocol import spans

TILE_WIDTH = 64
TASKS = 8
"""It is fixed, so that the order of the sums does not depend on the machine."""
ROWS_AT_ONCE = 4096


class _Sums(NamedTuple):
    squares: np.ndarray
    gradient: np.ndarray


class SketchObjective:
    """An `Objective` that holds the sketch in tiles of columns. Its tasks must run on the driver."""

    def __init__(
        self,
        y: Source,
        w: csr_array,
        tuples: np.ndarray,
        diagonal: np.ndarray,
        core: np.ndarray,
        dtype: type,
        runner: Runner,
    ) -> None:
        """`w` has as many columns as are used of `y`. `diagonal`, by row, and `core` are the present `H`."""
        self._tuples, self._diagonal, self._core, self._runner = tuples, diagonal, core, runner
        self._y = aligned_empty((w.shape[1] // TILE_WIDTH, w.shape[0], TILE_WIDTH), dtype)
        for run in spans(w.shape[0], ROWS_AT_ONCE):
            rows = y.read(run, slice(None))[:, : w.shape[1]]
            self._y[:, run] = rows.reshape(len(rows), -1, TILE_WIDTH).swapaxes(0, 1)
        by_column = w.tocsc()
        self._w = [by_column[:, run].tocoo() for run in spans(w.shape[1], TILE_WIDTH)]
        self._core_rows = np.delete(np.arange(w.shape[0]), tuples[:, 0])

    def __call__(self, rotations: np.ndarray, before: State | None) -> State:
        # A turn barely moves a wavelet's λ, so the last step's serves, and is corrected afterwards.
        diagonal, wavelets = (
            (self._diagonal if before is None else before["diagonal"]).copy(),
            self._tuples[:, 0],
        )
        shared = rotations.astype(self._y.dtype), diagonal[wavelets].astype(self._y.dtype)
        tasks = np.array_split(np.arange(len(self._y)), TASKS)
        sums = self._runner.reduce("Refining", self._add_tiles, tasks, add, *shared)
        rr, rz, zz = sums.squares.T
        corrections = rz / np.maximum(zz, 1e-30)
        diagonal[wavelets] = shared[1] + corrections
        # Twice the wavelets' error is about the true one, for which the curvature is estimated.
        error = 2 * (rr - corrections * rz).sum(keepdims=True)
        return {"diagonal": diagonal, "core": self._core, "error": error, "gradient": 4 * sums.gradient}

    def after_levels(
        self, tuples: np.ndarray, rotations: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """The `λ` of each of these levels' wavelets, and some rows of `QY` and of `QW`."""
        numbers, (xz, zz), kept = np.arange(len(self._diagonal)), np.zeros((2, len(self._diagonal))), []
        for tile in range(len(self._y)):
            pair = self._rotated(tile, tuples, rotations.astype(self._y.dtype))
            add_row_products(pair, 0, 1, numbers, xz)
            add_row_products(pair, 1, 1, numbers, zz)
            kept.append(np.hsplit(pair[rows], 2))
        return (xz / np.maximum(zz, 1e-30))[tuples[:, 0]], *map(np.hstack, zip(*kept, strict=True))

    def _rotated(self, tile: int, tuples: np.ndarray, rotations: np.ndarray) -> np.ndarray:
        pair, w = workspace((self._y.shape[1], 2 * TILE_WIDTH), self._y.dtype), self._w[tile]
        fill_from_sketch(pair, self._y[tile], w.row, w.col, w.data)
        rotate_rows(pair, tuples, rotations)
        return pair

    def _add_tiles(self, tiles: np.ndarray, rotations: np.ndarray, diagonal: np.ndarray) -> _Sums:
        levels, order = self._tuples.shape
        sums = _Sums(np.zeros((levels, 3)), np.zeros((levels, order * (order - 1) // 2)))
        missed = workspace((self._y.shape[1], 2 * TILE_WIDTH), self._y.dtype)
        for tile in tiles:
            pair = self._rotated(tile, self._tuples, rotations)
            missed[self._core_rows] = 0
            add_gradient(
                pair, missed, self._tuples, rotations, diagonal, *sums, rotation_scratch(pair, self._tuples)
            )
            del pair
        return sums
