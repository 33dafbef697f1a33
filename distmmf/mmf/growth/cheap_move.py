"""The cheap move: each new row opens a finest level among its neighbours, and the levels above are refitted."""

from __future__ import annotations

import numpy as np

from distmmf.jobs.job import Job
from distmmf.kernels.apply.rotate import rotation_scratch
from distmmf.kernels.apply.schedule import Schedule, depth_first
from distmmf.kernels.replay import ReplayScratch, SketchRows, load_row, replay_levels
from distmmf.kernels.search.greedy import Levels, search_branch
from distmmf.mmf.engine.estimates import fit_block, unrotated_branch_blocks
from distmmf.mmf.engine.random_matrix import SEARCH_COLUMNS, SEARCHED, WIDTH, random_rows
from distmmf.mmf.engine.sketch import Sketch
from distmmf.mmf.refinement import with_trunk
from distmmf.mmf.result.factorization import Factorization
from distmmf.runtime import workspace
from distmmf.sources.protocol import spans

ROWS_AT_ONCE = 6
"""So many new rows and their neighbours make a branch. A small one is quick, and its block has little noise."""


def open_levels(f: Factorization, sketch: Sketch, job: Job, refit_steps: int) -> Factorization:
    """`f` with the new rows of a grown matrix, whose sketch the driver holds. All its tuples stand."""
    y = sketch.to_array()
    with job.runner.timed("Opening levels for the new rows"):
        fine = slice(f.fine_levels)
        old = Levels(f.tuples[fine], f.rotations[fine], f.wavelet_diagonal[fine], f.level_errors[fine])
        levels = Levels.joined([*_first_levels(sketch, y, f.shape[0], f.order), old])
        schedule = depth_first(levels.tuples, len(y))
        levels = levels.select(schedule.levels)
        trunk_y, trunk_w = np.hsplit(_replay(levels, schedule, sketch.seed, y, f), 2)
        levels = levels.select(np.argsort(schedule.levels))
        matrix = fit_block(trunk_y[:, SEARCHED], trunk_w[:, SEARCHED])
        return with_trunk(f, levels, matrix, sketch.survey.squares.sum(), sketch.exponent, refit_steps)


def _first_levels(sketch: Sketch, y: np.ndarray, old_size: int, order: int) -> list[Levels]:
    """A level for each new row. Its partners are old rows, or new ones that retire after it."""
    found = []
    for run in spans(len(y) - old_size, ROWS_AT_ONCE):
        new = np.arange(old_size + run.start, old_size + run.stop)
        near = np.unique(sketch.survey.neighbours[new][sketch.survey.strengths[new] > 0])
        rows = np.r_[near[(near < old_size) | (near > new[-1])], new]
        if len(rows) == len(new):  # A branch needs one row that does not retire.
            rows = np.r_[0, new]
        block, gram = unrotated_branch_blocks(y[rows, SEARCHED], sketch.seed, rows)
        no_tuples, staying = np.empty((0, order), np.int64), len(rows) - len(new)
        levels, _ = search_branch(
            block, gram, len(new), order, no_tuples, 0, protected=staying, sketched=True
        )
        found.append(levels.renumbered(rows))
    return found


def _replay(levels: Levels, schedule: Schedule, seed: int, y: np.ndarray, f: Factorization) -> np.ndarray:
    """Refit the levels in place, and return the trunk's rows of `QY` and `QW` side by side."""
    size, order, random = len(y), f.order, random_rows(seed, slice(0, len(y)))
    rows = SketchRows(y, random.indices.reshape(size, -1), random.data.reshape(size, -1))
    slot_of, is_loaded = np.full(size, -1), np.zeros(size, bool)
    slot_of[schedule.arrivals[:, 1]] = schedule.arrivals[:, 2]
    pool = workspace((schedule.slot_count, 2 * WIDTH), y.dtype)
    work = ReplayScratch(
        workspace((order, SEARCH_COLUMNS), np.float64),
        np.zeros((4, order + 1, order)),
        np.empty((1, order, order), y.dtype),
        rotation_scratch(pool, levels.tuples),
    )
    slots, is_changed = schedule.slots, np.arange(size) >= f.shape[0]
    replay_levels(
        rows,
        levels.tuples,
        slots,
        levels.rotations,
        pool,
        is_loaded,
        is_changed,
        levels.diagonal,
        levels.errors,
        work,
    )

    trunk_rows = f.active_rows(f.fine_levels)
    trunk = pool[slot_of[trunk_rows]]
    for place in np.flatnonzero(~is_loaded[trunk_rows]):
        load_row(rows, trunk_rows[place], trunk[place])
    return trunk
