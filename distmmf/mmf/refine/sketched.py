"""The wavelets' error `Σ ‖(QY)_w − λ_w (QW)_w‖²` on a sketch `Y = CW`, and its gradient. No entry is read.

It counts an entry between a wavelet and the core once, where the true error counts it twice. In return it needs
no core, which the sketch could not give exactly, and a step takes one pass over the sketch.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from distmmf.kernels.apply.misses import add_gradient
from distmmf.kernels.apply.pairs import add_row_products
from distmmf.kernels.apply.rotate import rotate_rows, rotation_scratch
from distmmf.kernels.memory import aligned_empty
from distmmf.linalg.operands import TILE_WIDTH
from distmmf.mmf.refine.descent import Objective, State
from distmmf.runtime import Runner, workspace
from distmmf.sources import Source
from distmmf.sources.passes import add
from distmmf.sources.protocol import spans

TASKS = 8
"""The number of tasks is fixed, so that the order of the sums does not depend on the machine."""
ROWS_AT_ONCE = 1024


class _Sums(NamedTuple):
    squares: np.ndarray
    gradient: np.ndarray


@dataclass(frozen=True)
class SketchTiles:
    """Rows of `Y` and `W`, held by the driver. Its methods' tasks must run there."""

    pairs: np.ndarray
    """(tiles, rows, 2 × 64): some columns of `Y`, and the same ones of `W` beside them."""
    runner: Runner

    @classmethod
    def read(cls, y: Source, w: csr_array, dtype: type, runner: Runner) -> SketchTiles:
        """`w` has as many columns as are used of `y`."""
        size, width = w.shape
        pairs = aligned_empty((width // TILE_WIDTH, size, 2 * TILE_WIDTH), dtype)

        def fill(run: slice) -> None:
            rows, entries = y.read(run, slice(0, width)), w[run].tocoo()
            pairs[:, run, :TILE_WIDTH] = rows.reshape(len(rows), -1, TILE_WIDTH).swapaxes(0, 1)
            pairs[:, run, TILE_WIDTH:] = 0
            tile, column = np.divmod(entries.col, TILE_WIDTH)
            pairs[tile, run.start + entries.row, TILE_WIDTH + column] = entries.data

        runner.map("Reading the sketch", fill, spans(size, max(ROWS_AT_ONCE, y.chunks[0])))
        return cls(pairs, runner)

    def after(self, tuples: np.ndarray, rotations: np.ndarray) -> tuple[SketchTiles, np.ndarray]:
        """The rows that these levels leave, ascending, and the `λ` of each level's wavelet."""
        numbers, rotations = np.arange(self.pairs.shape[1]), rotations.astype(self.pairs.dtype)
        rows = np.delete(numbers, tuples[:, 0])
        pairs = aligned_empty((len(self.pairs), len(rows), 2 * TILE_WIDTH), self.pairs.dtype)

        def rotate(tile: int) -> np.ndarray:
            pair, sums = self._rotated(tile, tuples, rotations), np.zeros((2, len(numbers)))
            add_row_products(pair, 0, 1, numbers, sums[0])
            add_row_products(pair, 1, 1, numbers, sums[1])
            pairs[tile] = pair[rows]
            return sums

        xz, zz = self.runner.reduce("Rotating the sketch", rotate, range(len(pairs)), operator.add)
        return SketchTiles(pairs, self.runner), (xz / np.maximum(zz, 1e-30))[tuples[:, 0]]

    def halves(self) -> tuple[np.ndarray, np.ndarray]:
        """`Y` and `W`, untiled."""
        return np.hstack(list(self.pairs[..., :TILE_WIDTH])), np.hstack(list(self.pairs[..., TILE_WIDTH:]))

    def objective(self, tuples: np.ndarray, diagonal: np.ndarray, core: np.ndarray) -> Objective:
        """For these levels, whose wavelets now have this `diagonal`. The `core` only shapes the steps."""
        wavelets, first = tuples[:, 0], np.zeros(self.pairs.shape[1])
        first[wavelets] = diagonal
        tasks, core_rows = (
            np.array_split(np.arange(len(self.pairs)), TASKS),
            np.delete(np.arange(len(first)), wavelets),
        )

        def evaluate(rotations: np.ndarray, before: State | None) -> State:
            # A turn barely moves a wavelet's λ, so the last step's serves, and is corrected afterwards.
            by_row = (first if before is None else before["diagonal"]).copy()
            turned, used = rotations.astype(self.pairs.dtype), by_row[wavelets].astype(self.pairs.dtype)
            sums = self.runner.reduce(
                "Refining", self._add_tiles, tasks, add, tuples, turned, used, core_rows
            )
            rr, rz, zz = sums.squares.T
            corrections = rz / np.maximum(zz, 1e-30)
            by_row[wavelets] = used + corrections
            # Twice the wavelets' error is about the true one, for which the curvature is estimated.
            error = 2 * (rr - corrections * rz).sum(keepdims=True)
            return {"diagonal": by_row, "core": core, "error": error, "gradient": 4 * sums.gradient}

        return evaluate

    def _rotated(self, tile: int, tuples: np.ndarray, rotations: np.ndarray) -> np.ndarray:
        pair = workspace(self.pairs.shape[1:], self.pairs.dtype)
        pair[:] = self.pairs[tile]
        rotate_rows(pair, tuples, rotations)
        return pair

    def _add_tiles(
        self,
        tiles: np.ndarray,
        tuples: np.ndarray,
        rotations: np.ndarray,
        diagonal: np.ndarray,
        core_rows: np.ndarray,
    ) -> _Sums:
        levels, order = tuples.shape
        sums = _Sums(np.zeros((levels, 3)), np.zeros((levels, order * (order - 1) // 2)))
        missed = workspace(self.pairs.shape[1:], self.pairs.dtype)
        scratch = rotation_scratch(missed, tuples)
        for tile in tiles:
            missed[core_rows] = 0
            add_gradient(
                self._rotated(tile, tuples, rotations), missed, tuples, rotations, diagonal, *sums, scratch
            )
        return sums
