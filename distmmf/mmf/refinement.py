"""Refinement: refit every rotation of a finished factorization, with its tuples fixed."""

from __future__ import annotations

from functools import partial

import numpy as np

from distmmf.jobs.job import Job
from distmmf.kernels.search.greedy import Levels
from distmmf.linalg.streaming import as_one_step
from distmmf.mmf.engine.estimates import fit_block, shared_out
from distmmf.mmf.engine.held import HELD_SIZE
from distmmf.mmf.engine.measure import measure
from distmmf.mmf.engine.options import STEPS_PER_SWEEP, Options
from distmmf.mmf.engine.random_matrix import SEARCH_COLUMNS, SEARCHED, random_rows
from distmmf.mmf.engine.scaling import safe_exponent
from distmmf.mmf.engine.sketch import Sketch
from distmmf.mmf.engine.trunk import assemble, refit
from distmmf.mmf.refine.descent import STEPS_PER_CURVATURE, Descent, descent_dtype, exact_objective
from distmmf.mmf.refine.residual import (
    ScaledLevels,
    kept_part,
    missed_by_row,
    pass_under,
    tile_bytes,
    unit_scale,
)
from distmmf.mmf.refine.sketched import SketchTiles
from distmmf.mmf.result.factorization import Factorization
from distmmf.runtime import require_memory
from distmmf.runtime.memory import machine_memory, panel_budget
from distmmf.sources import Source
from distmmf.sources.protocol import spans

TRUNK_STEPS_PER_SWEEP = 32
"""The trunk's matrix is at hand, so its steps are cheap. They are taken before the sweeps, and again after them."""
LEAST_COARSE_SIZE = 4096
"""Most steps turn only the coarse levels: those of the last quarter of the rows, but of at least so many."""
MOST_EFFORT = 4
"""At a high order, a sweep counts up to this many times."""
DRIVER_COPIES = 5
"""The curvature and the history of steps take this many times what a tile does."""
NEGLIGIBLE_ERROR = 1e-12
"""An error this small is rounding, which no rotation can lower."""


def require_room_to_refine(matrix: Source, options: Options, memory: int) -> None:
    """Refuse, before the search, a refinement that the tasks or the driver could not hold."""
    size, remedy = matrix.shape[0], "lower the order, do without refinement, or provide more memory"
    what, on_driver = (
        f"Refining {size:,} rows at order {options.order}",
        DRIVER_COPIES * tile_bytes(size, options.order, 0),
    )
    if matrix.is_sparse or size <= HELD_SIZE:
        require_memory(
            tile_bytes(size, options.order, options.trunk_size(size)), panel_budget(memory), what, remedy
        )
    else:
        on_driver += 2 * size * SEARCH_COLUMNS * matrix.dtype.itemsize
    require_memory(on_driver, machine_memory(), what, remedy)


def refine(f: Factorization, source: Source, sketch: Sketch | None, job: Job, sweeps: int) -> Factorization:
    """The factorization of a prepared symmetric source after so many sweeps. Its error is exact, and never higher.

    With a `sketch` the steps read no entry, and one pass measures the outcome.
    """
    if not _can_gain(f, sweeps):
        return f
    sweeps = _effort(f, sweeps)
    steps = sweeps * TRUNK_STEPS_PER_SWEEP
    start = _with_refitted_trunk(f, steps, job)
    if not f.fine_levels:
        refined = _with_refitted_trunk(start, steps, job)
    elif sketch is None:
        refined = _refine_exactly(start, source, job, sweeps)
    else:
        with job.runner.on_driver():
            rotations = _descend_on_sketch(start, _tiles(start, sketch, job), sketch.exponent, job, sweeps)
        refined = measured(start.replace(rotations=rotations), source, job, sketch.exponent, steps)
    return min((f, start, refined), key=lambda result: result.relative_error)


def refine_from_sketch(f: Factorization, sketch: Sketch, job: Job, sweeps: int) -> Factorization:
    """`refine` where the matrix is not at hand. The levels' errors are left to be estimated."""
    if not _can_gain(f, sweeps):
        return f
    with job.runner.on_driver():
        tiles = _tiles(f, sketch, job)
        rotations = _descend_on_sketch(f, tiles, sketch.exponent, job, _effort(f, sweeps))
        fine = _fine_levels(f)._replace(rotations=rotations[: f.fine_levels])
        trunk, diagonal = tiles.after(fine.tuples, fine.rotations)
    squared_norm, matrix = sketch.survey.squares.sum(), fit_block(*trunk.halves())
    fine = fine._replace(diagonal=diagonal, errors=fine.errors * squared_norm)
    return with_trunk(f.replace(rotations=rotations), fine, matrix, squared_norm, sketch.exponent, 0)


def measured(f: Factorization, source: Source, job: Job, exponent: int, refit_steps: int) -> Factorization:
    """With an exact `H` and error, from one pass over a prepared symmetric source, and with its trunk refitted."""
    fine = _fine_levels(f)
    exact = measure(source, fine.tuples, fine.rotations, job, exponent, expected_error=fine.errors.sum())
    fine = fine._replace(diagonal=exact.diagonal, errors=shared_out(exact.squared_error, fine.errors))
    return with_trunk(f, fine, exact.block, np.ldexp(f.norm, -exponent) ** 2, exponent, refit_steps)


def with_trunk(
    f: Factorization, fine: Levels, matrix: np.ndarray, squared_norm: float, exponent: int, steps: int
) -> Factorization:
    """Other fine levels, which leave the trunk `matrix`, and then `f`'s last levels after so many steps on that.

    The levels, the matrix and its norm are divided by 2 to the power `exponent`.
    """
    rows, last = f.active_rows(f.fine_levels), slice(f.fine_levels, None)
    tuples = _tuples_from(f, f.fine_levels)
    standing = Levels(
        tuples, np.array(f.rotations[last]), f.wavelet_diagonal[last], f.level_errors[last] * squared_norm
    )
    levels, core = refit(matrix, standing, steps)
    return assemble(
        Levels.joined([fine, levels.renumbered(rows)]), rows, matrix, core, squared_norm, exponent
    )


def _can_gain(f: Factorization, sweeps: int) -> bool:
    return bool(sweeps and f.levels and f.relative_error >= NEGLIGIBLE_ERROR)


def _effort(f: Factorization, sweeps: int) -> int:
    """Levels of a high order have more angles and settle more slowly, so their sweeps count several times.

    That tapers off for a large matrix, whose refinement is to cost only a few searches.
    """
    wanted = f.order * (f.order - 1) / 12 * min(1, LEAST_COARSE_SIZE / f.shape[0])
    return sweeps * min(max(round(wanted), 1), MOST_EFFORT)


def _fine_levels(f: Factorization) -> Levels:
    parts = f.tuples, f.rotations, f.wavelet_diagonal, f.level_errors
    return Levels(*(np.array(part[: f.fine_levels]) for part in parts))


def _with_refitted_trunk(f: Factorization, steps: int, job: Job) -> Factorization:
    """The trunk's levels change only their own errors, so their steps need no pass over the matrix."""
    if f.trunk is None:
        return f
    exponent, fine = safe_exponent(f.norm, np.dtype(np.float32)), _fine_levels(f)
    squared_norm = np.ldexp(f.norm, -exponent) ** 2
    fine = fine._replace(diagonal=np.ldexp(fine.diagonal, -exponent), errors=fine.errors * squared_norm)
    with job.runner.timed("Refining the trunk"):
        return with_trunk(f, fine, np.ldexp(f.trunk.matrix, -exponent), squared_norm, exponent, steps)


def _tiles(f: Factorization, sketch: Sketch, job: Job) -> SketchTiles:
    random = random_rows(sketch.seed, slice(0, f.shape[0]))[:, SEARCHED]
    return SketchTiles.read(sketch.values, random, descent_dtype(f.relative_error), job.runner)


def _descend_on_sketch(
    f: Factorization, tiles: SketchTiles, exponent: int, job: Job, sweeps: int
) -> np.ndarray:
    """The finest levels are most of the work and little of the error, so a large matrix's get one step a sweep."""
    size, rotations, steps = f.shape[0], np.array(f.rotations), sweeps * STEPS_PER_SWEEP
    diagonal, core = (np.ldexp(part, -exponent) for part in (f.wavelet_diagonal, f.core))
    coarse = min(max(size - max(LEAST_COARSE_SIZE, size // 4), 0), f.fine_levels)
    for first, count in [(coarse, steps - sweeps), (0, sweeps)] if coarse else [(0, steps)]:
        part = tiles.after(np.array(f.tuples[:first]), rotations[:first])[0] if first else tiles
        tuples = _tuples_from(f, first)
        descent = Descent(tuples, size - first, part.objective(tuples, diagonal[first:], core))
        rotations[first:] = _descend(descent, rotations[first:].copy(), job, count)
    return rotations


def _tuples_from(f: Factorization, level: int) -> np.ndarray:
    """The tuples from a level on, with the rows that are then active numbered from 0."""
    tuples = f.tuples[level:]
    return np.where(tuples < 0, -1, np.searchsorted(f.active_rows(level), tuples))


def _descend(descent: Descent, rotations: np.ndarray, job: Job, steps: int) -> np.ndarray:
    """Turn levels together, with a checkpoint wherever the curvature is estimated again."""
    with as_one_step("Refining"):
        state = job.checkpoint("refine", partial(descent.start, rotations))
        for run in spans(steps, STEPS_PER_CURVATURE):
            before, state = (
                state,
                job.checkpoint("refine", partial(descent.advance, state, run.stop - run.start)),
            )
            if np.array_equal(state["rotations"], before["rotations"]):
                break
    return state["rotations"]


def _refine_exactly(f: Factorization, source: Source, job: Job, sweeps: int) -> Factorization:
    """A small or sparse matrix is its own sketch. Its columns go through only the levels that they reach."""
    size, scale, fine = f.shape[0], unit_scale(f.norm), _fine_levels(f)
    over_matrix = pass_under(f, source, job, size - f.fine_levels)
    basis = ScaledLevels(np.array(f.tuples), f.rotations.astype(descent_dtype(f.relative_error)), size, scale)
    descent = Descent(basis.tuples, size, exact_objective(basis, over_matrix))
    rotations = _descend(descent, np.array(f.rotations), job, sweeps * STEPS_PER_SWEEP)

    basis = ScaledLevels(fine.tuples, rotations[: f.fine_levels], size, scale)
    diagonal, block = over_matrix("Measuring", kept_part, basis)
    squares = over_matrix("Measuring", missed_by_row, basis, diagonal, block, False)[0]
    wavelets = fine.tuples[:, 0]
    fine = Levels(
        fine.tuples, basis.rotations, diagonal[wavelets], shared_out(squares.sum(), squares[wavelets])
    )
    exponent, steps = -int(np.log2(scale)), sweeps * TRUNK_STEPS_PER_SWEEP
    return with_trunk(
        f.replace(rotations=rotations), fine, (block + block.T) / 2, (f.norm * scale) ** 2, exponent, steps
    )
