"""Refinement: refit every rotation of a finished factorization, with its tuples fixed."""

from __future__ import annotations

import logging
from functools import partial

import numpy as np

from distmmf.jobs.job import Arrays, Job
from distmmf.linalg.streaming import Pass, as_one_step
from distmmf.mmf.engine.options import STEPS_PER_SWEEP, Options
from distmmf.mmf.engine.trunk import measure_levels
from distmmf.mmf.refine.descent import Descent, refit_rotations, working_dtype
from distmmf.mmf.refine.residual import Basis, kept_part, missed_by_row, pass_under, tile_bytes, unit_scale
from distmmf.mmf.result.factorization import Factorization, Trunk
from distmmf.runtime import require_memory
from distmmf.runtime.memory import machine_memory, panel_budget
from distmmf.sources import Source

logger = logging.getLogger("distmmf")

# Taken before the sweeps, and again after them.
TRUNK_STEPS_PER_SWEEP = 32
# The curvature and the history of steps take this many times what a task does.
DRIVER_COPIES = 4
# An error this small is rounding, which no rotation can lower.
NEGLIGIBLE_ERROR = 1e-12


def require_room_to_refine(size: int, options: Options, memory: int) -> None:
    """Refuse, before the search, a refinement that the tasks or the driver could not hold."""
    what = f"Refining {size:,} rows at order {options.order}"
    remedy = "lower the order, do without refinement, or provide more memory"
    require_memory(
        tile_bytes(size, options.order, options.trunk_size(size)), panel_budget(memory), what, remedy
    )
    require_memory(DRIVER_COPIES * tile_bytes(size, options.order, 0), machine_memory(), what, remedy)


def refine(factorization: Factorization, source: Source, job: Job, sweeps: int) -> Factorization:
    """The factorization of a prepared symmetric source after `sweeps` sweeps. Its error is never higher."""
    f = factorization
    if not sweeps or not f.levels or f.relative_error < NEGLIGIBLE_ERROR:
        return f
    block_size = f.core_size if f.trunk is None else len(f.trunk.indices)
    over_matrix = pass_under(f, source, job, block_size)
    rotations = np.array(f.rotations)
    if f.trunk is not None:
        rotations = _refit_trunk(f, f.trunk, rotations, job, sweeps)
    rotations = _descend(f, rotations, over_matrix, job, sweeps)

    first, scale = f.levels if f.trunk is None else f.trunk.first_level, unit_scale(f.norm)
    fine = Basis(np.array(f.tuples[:first]), rotations[:first], f.shape[0], scale)
    diagonal, block = over_matrix("Measuring", kept_part, fine)
    trunk = Trunk(first, fine.core_indices, (block + block.T) / 2 / scale)
    refined = _measured(f, _refit_trunk(f, trunk, rotations, job, sweeps), trunk, diagonal, over_matrix)
    return refined if refined.relative_error < f.relative_error else f


def _descend(f: Factorization, rotations: np.ndarray, over_matrix: Pass, job: Job, sweeps: int) -> np.ndarray:
    """Turn all levels together, with a checkpoint after each sweep."""
    scale = unit_scale(f.norm)
    levels = Basis(np.array(f.tuples), rotations.astype(working_dtype(f.relative_error)), f.shape[0], scale)
    descent = Descent(levels, over_matrix)
    state = job.checkpoint("refine-start", partial(descent.start, rotations))
    for sweep in range(1, sweeps + 1):
        before = state
        with as_one_step("Refining"):
            state = job.checkpoint(f"refine-{sweep}", partial(descent.advance, before, STEPS_PER_SWEEP))
        error = np.sqrt(state["error"][0]) / (f.norm * scale)
        logger.info("Sweep %d of %d: relative error %.4g", sweep, sweeps, error)
        if np.array_equal(state["rotations"], before["rotations"]):
            break
    return state["rotations"]


def _refit_trunk(f: Factorization, trunk: Trunk, rotations: np.ndarray, job: Job, sweeps: int) -> np.ndarray:
    """The trunk's levels change only their own errors, so their steps need no pass over the matrix."""
    first = trunk.first_level
    problem = trunk.matrix, trunk.renumber(f.tuples[first:]), rotations[first:]
    settings = sweeps * TRUNK_STEPS_PER_SWEEP, f.relative_error
    (refitted,) = job.step("refine-trunk", "Refining the trunk", _refit_task, [problem], *settings)
    return np.concatenate([rotations[:first], refitted["rotations"]])


def _refit_task(
    problem: tuple[np.ndarray, np.ndarray, np.ndarray], steps: int, relative_error: float
) -> Arrays:
    return {"rotations": refit_rotations(*problem, steps, relative_error)}


def _measured(
    f: Factorization, rotations: np.ndarray, trunk: Trunk, diagonal: np.ndarray, over_matrix: Pass
) -> Factorization:
    """The factorization with these rotations, given their trunk and the scaled diagonal at the levels before it."""
    tuples, first, scale = np.array(f.tuples), trunk.first_level, unit_scale(f.norm)
    last, core = measure_levels(trunk.matrix * scale, trunk.renumber(tuples[first:]), rotations[first:])
    diagonal[tuples[first:, 0]] = last.diagonal
    errors = np.concatenate([np.zeros(first), last.errors])
    if first:
        levels = Basis(tuples, rotations, f.shape[0], scale)
        squares = over_matrix("Measuring", missed_by_row, levels, diagonal, core, False)[0]
        shares = squares[tuples[:first, 0]]
        errors[:first] = max(squares.sum() - errors.sum(), 0) * shares / (shares.sum() or 1)
    return f.replace(
        rotations=rotations,
        wavelet_diagonal=diagonal[tuples[:, 0]] / scale,
        core=core / scale,
        level_errors=errors / (f.norm * scale) ** 2,
        trunk=None if f.trunk is None else trunk,
    )
