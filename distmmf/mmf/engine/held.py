"""An active matrix that is small enough to be its own sketch. It is held by the driver, and its errors are exact."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from distmmf.jobs.job import Arrays
from distmmf.kernels.apply.rotate import rotate_rows
from distmmf.mmf.engine.active import BranchBlocks, Retirement, Stage
from distmmf.mmf.engine.options import BRANCH_SIZE
from distmmf.mmf.engine.route import Routing
from distmmf.mmf.engine.rows import take_rows, transposed_copy
from distmmf.mmf.engine.survey import Survey
from distmmf.mmf.engine.tiles import NO_ROWS, sum_strip
from distmmf.runtime import workspace
from distmmf.sources.arrays import ArraySource
from distmmf.sources.passes import Strip

HELD_SIZE = 2048
"""Up to this size, a matrix is no larger than its rows of `Y` and `W` would be."""


@dataclass(frozen=True)
class HeldMatrix:
    matrix: np.ndarray
    seed: int
    surviving_share = 0.5
    branch_size = BRANCH_SIZE
    is_exact = True

    @cached_property
    def survey(self) -> Survey:
        return Survey.joined([self.summed(NO_ROWS)])

    def summed(self, sample: np.ndarray) -> Arrays:
        """What `sum_strip` finds in all of it."""
        strip = Strip(ArraySource(self.matrix, "the active matrix"), 1, slice(0, len(self.matrix)))
        return sum_strip(strip, self.seed, sample)

    def group_size(self, branches: int, slots: int) -> int:
        return 1

    def gather(self, stage: Stage) -> BranchBlocks:
        return partial(_branch_blocks, self.matrix)

    def retire(self, stage: Stage, retirement: Retirement, spent: float) -> tuple[HeldMatrix, float]:
        branch_of, survivors = stage.routing.branch_of, retirement.survivors.rows
        copy = workspace(self.matrix.shape, self.matrix.dtype)
        copy[:] = self.matrix
        rows, first_error = _rotate(copy, retirement, branch_of)
        matrix, second_error = _rotate(transposed_copy(rows), retirement, branch_of[survivors])
        return HeldMatrix(matrix, self.seed), first_error + second_error

    def to_array(self) -> np.ndarray:
        return self.matrix.astype(np.float64)


def _branch_blocks(
    matrix: np.ndarray, group: int, routing: Routing
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for branch in routing.branches(group):
        rows = take_rows(matrix, routing.members(branch)).astype(np.float64, copy=False)
        block = rows[:, routing.members(branch)]
        yield (block + block.T) / 2, rows @ rows.T


def _rotate(panel: np.ndarray, retirement: Retirement, column_branch: np.ndarray) -> tuple[np.ndarray, float]:
    """Rotate a panel's rows. Return the survivors, and the wavelets' squares outside their own branches."""
    routing, error = retirement.routing, 0.0
    for branch in range(len(routing.branch_edges) - 1):
        levels = retirement.levels(range(branch, branch + 1))
        rotate_rows(panel, retirement.tuples[levels], retirement.rotations[levels].astype(panel.dtype))
        wavelets = take_rows(panel, retirement.tuples[levels, 0])
        error += float(np.einsum("ij,ij->j", wavelets, wavelets)[column_branch != branch].sum(dtype=float))
    return take_rows(panel, retirement.survivors.rows), error
