"""An active matrix that is known by its sketch. A rotation acts on the rows of `Y` and `W` as on the matrix's."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.sparse import csr_array

from distmmf.jobs.job import Arrays
from distmmf.kernels.apply.rotate import rotate_rows
from distmmf.mmf.engine.active import BranchBlocks, Retirement, Stage, heirs
from distmmf.mmf.engine.estimates import branch_blocks, fit_block, unrotated_branch_blocks
from distmmf.mmf.engine.options import BRANCH_SIZE
from distmmf.mmf.engine.random_matrix import HELD_OUT, SEARCHED, WIDTH, random_entries
from distmmf.mmf.engine.route import Routing
from distmmf.mmf.engine.rows import Dealt, Rows, Undealt, deal, dealt_at, new_rows
from distmmf.mmf.engine.sketch import Sketch
from distmmf.mmf.engine.survey import Survey, strongest_links
from distmmf.runtime import workspace
from distmmf.sources import Source

LARGE_SIZE = 4096
"""Fine levels carry little of the error, so less is spent on them. Above this size, a stage keeps a quarter of the
rows instead of half. Above twice this size, its branches are half as large too."""
MOST_GROUPS = 64
"""Every group reads from every dealer's file, so their number is bounded however large the matrix is."""
USUAL_FILL = 0.75
"""An average branch has about this share of the rows that it may have."""
LEAST_GROUPS = 8
USUAL_GROUP_SIZE = 12


@dataclass(frozen=True)
class SketchedMatrix:
    sketch: Sketch
    """The sketch of the matrix before any level."""
    source: Source | None
    """That matrix, if it can be measured."""
    rows: Source
    """The active rows of `QY`; after the first stage, with those of `QW` beside them."""
    survey: Survey
    is_exact = False

    @property
    def branch_size(self) -> int:
        return branch_size(self.rows.shape[0])

    @property
    def surviving_share(self) -> float:
        return surviving_share(self.rows.shape[0])

    def group_size(self, branches: int, slots: int) -> int:
        return group_size(branches)

    def gather(self, stage: Stage) -> BranchBlocks:
        return partial(_branch_blocks, deal(stage, self.rows), self.sketch.seed)

    def retire(self, stage: Stage, retirement: Retirement, spent: float) -> tuple[SketchedMatrix, float]:
        """The error is an upper bound, up to twice the truth: an entry between two wavelets counts for each."""
        folder, runs = stage.output("matrix"), [slice(*bounds) for bounds in retirement.bounds]
        rows = new_rows(stage.job, folder, runs, 2 * WIDTH, self.rows.dtype)
        shared = dealt_at(stage, self.rows), retirement, self.sketch.seed, rows
        parts = stage.job.step(folder, stage.label("rotate"), _rotate_group, stage.routing.groups, *shared)
        squares = np.concatenate([part["squares"] for part in parts])
        survey = _surviving_survey(self.survey, retirement, squares)
        return replace(self, rows=rows, survey=survey), 2 * sum(float(part["missed"]) for part in parts)

    def to_array(self) -> np.ndarray:
        rows = self.rows.read(slice(None), slice(None))
        y, w = np.hsplit(_with_random_rows(rows, self.sketch.seed, np.arange(len(rows))), 2)
        return fit_block(y[:, SEARCHED], w[:, SEARCHED])


def sketched(sketch: Sketch, source: Source | None = None) -> SketchedMatrix:
    """The active matrix before any level. Given the prepared symmetric `source`, the search will measure it."""
    return SketchedMatrix(sketch, source, sketch.values, sketch.survey)


def surviving_share(size: int) -> float:
    return 0.25 if size > LARGE_SIZE else 0.5


def branch_size(size: int) -> int:
    return BRANCH_SIZE // 2 if size > 2 * LARGE_SIZE else BRANCH_SIZE


def group_size(branches: int) -> int:
    return max(min(USUAL_GROUP_SIZE, -(-branches // LEAST_GROUPS)), -(-branches // MOST_GROUPS))


def _with_random_rows(rows: np.ndarray, seed: int, numbers: np.ndarray) -> np.ndarray:
    """Rows of `Y` and of `W` side by side. Until they are rotated, those of `W` are not stored."""
    if rows.shape[1] > WIDTH:
        return rows
    both = workspace((len(rows), 2 * WIDTH), rows.dtype)
    both[:, :WIDTH], both[:, WIDTH:] = rows, 0
    np.put_along_axis(both[:, WIDTH:], *random_entries(seed, numbers), axis=1)
    return both


def _branch_blocks(
    dealt: Dealt | Undealt, seed: int, group: int, routing: Routing
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for branch, rows in dealt.branches(group, routing):
        if rows.shape[1] == WIDTH:
            yield unrotated_branch_blocks(rows[:, SEARCHED], seed, routing.members(branch))
        else:
            yield branch_blocks(*(side[:, SEARCHED] for side in np.hsplit(rows, 2)))


def _rotate_group(group: int, dealt: Dealt | Undealt, retirement: Retirement, seed: int, out: Rows) -> Arrays:
    """Write a group's survivors. Return their squares, and what its wavelets miss on the held-out columns."""
    routing, survivors = retirement.routing, retirement.survivors
    run = slice(*retirement.bounds[group])
    kept, missed = out.room(run), 0.0
    for branch, rows in dealt.branches(group, routing):
        levels = retirement.levels(range(branch, branch + 1))
        tuples = routing.within(branch, retirement.tuples[levels])
        both = _with_random_rows(rows, seed, routing.members(branch))
        rotate_rows(both, tuples, retirement.rotations[levels].astype(out.dtype))
        y, w = (side[tuples[:, 0], HELD_OUT].astype(np.float64) for side in np.hsplit(both, 2))
        missed += np.square(y - retirement.diagonal[levels, None] * w).sum()
        first, last = survivors.branch_edges[branch : branch + 2] - run.start
        kept[first:last] = both[routing.within(branch, survivors.members(branch))]
    out.write(run, kept)
    squares = np.einsum("ij,ij->i", kept[:, SEARCHED], kept[:, SEARCHED]).astype(np.float64)
    return {"squares": squares, "missed": np.array(missed)}


def _surviving_survey(survey: Survey, retirement: Retirement, squares: np.ndarray) -> Survey:
    """The survivors' entries are unknown, so a wavelet's links go to its heir."""
    survivors, heir = retirement.survivors.rows, heirs(retirement)
    heads, places = np.nonzero(survey.strengths)
    ends = heir[heads], heir[survey.neighbours[heads, places]]
    links = csr_array((survey.strengths[heads, places].astype(np.float64), ends), shape=(len(survivors),) * 2)
    projections = np.c_[survey.products, survey.coordinates]
    rotate_rows(projections, retirement.tuples, retirement.rotations)
    products, coordinates = np.hsplit(projections[survivors], [survey.products.shape[1]])
    found = strongest_links(links.sqrt(), 0)
    return Survey(squares, products, survey.diagonal[survivors], coordinates=coordinates, **found)
