"""The trunk's levels: searched in one piece, then refitted, as they carry most of the error."""

from __future__ import annotations

from math import ldexp, sqrt

import numpy as np

from distmmf.jobs.job import Job
from distmmf.kernels.apply.rotate import rotate_both_sides
from distmmf.kernels.search.greedy import Levels
from distmmf.mmf.engine.search import MIDDLE, SPARSE, WIDE, SearchRule
from distmmf.mmf.refine.descent import refit_rotations
from distmmf.mmf.result.factorization import Factorization, Trunk

REFIT_STEPS = 10


def factorize_trunk(
    matrix: np.ndarray, rule: SearchRule, count: int, budget: float, refit_steps: int, job: Job
) -> tuple[Levels, np.ndarray]:
    """Up to `count` levels whose squared errors sum to at most `budget`, and their core.

    No later stage pays for wide wavelets here, so they are simply tried beside narrow ones.
    """
    if not count:
        return Levels.allocate(0, rule.order), matrix
    tried = (SPARSE if rule.siblings == SPARSE else MIDDLE, WIDE) if rule.may_widen else (rule.siblings,)
    widths = {rule.with_siblings(siblings).siblings for siblings in tried}
    rules = [rule.with_siblings(siblings) for siblings in sorted(widths)]
    trials = job.runner.map("Searching the trunk", SearchRule.in_one_piece, rules, matrix, count)
    best = min(trials, key=lambda levels: (-_affordable(levels, budget), levels.errors.sum()))
    return _refit_within(matrix, best, budget, refit_steps)


def assemble(
    levels: Levels, rows: np.ndarray, matrix: np.ndarray, core: np.ndarray, squared_norm: float, exponent: int
) -> Factorization:
    """The result, from all levels, the trunk's rows and matrix, and the core; all divided by 2 to the `exponent`."""
    first_level = len(levels.tuples) - (len(matrix) - len(core))
    return Factorization(
        tuples=levels.tuples,
        rotations=levels.rotations,
        wavelet_diagonal=np.ldexp(levels.diagonal, exponent),
        core_indices=np.setdiff1d(rows, levels.tuples[first_level:, 0]),
        core=np.ldexp(core, exponent),
        level_errors=levels.errors / (squared_norm or 1),
        norm=ldexp(sqrt(squared_norm), exponent),
        trunk=Trunk(first_level, rows, np.ldexp(matrix, exponent)) if len(core) < len(matrix) else None,
    )


def _affordable(levels: Levels, budget: float) -> int:
    return int(np.searchsorted(np.cumsum(levels.errors), budget, "right"))


def _refit_within(matrix: np.ndarray, levels: Levels, budget: float, steps: int) -> tuple[Levels, np.ndarray]:
    """Refit the levels that the budget allows. That frees some of it, so more levels are then tried."""
    count = _affordable(levels, budget)
    refitted, core = refit(matrix, levels.select(slice(count)), steps)
    gain = levels.errors[:count].sum() / (refitted.errors.sum() or 1)
    for share in (1, 0.5):
        if count < len(levels.errors) and (more := _affordable(levels, gain**share * budget)) > count:
            longer = refit(matrix, levels.select(slice(more)), steps)
            if longer[0].errors.sum() <= budget:
                refitted, core = longer
                break
    return refitted, core


def refit(matrix: np.ndarray, levels: Levels, steps: int) -> tuple[Levels, np.ndarray]:
    """The levels after so many steps of refinement, and their core."""
    relative_error = float(np.sqrt(levels.errors.sum()) / (np.linalg.norm(matrix) or 1))
    rotations = refit_rotations(matrix, levels.tuples, levels.rotations, steps, relative_error)
    return measure_levels(matrix, levels.tuples, rotations)


def measure_levels(
    matrix: np.ndarray, tuples: np.ndarray, rotations: np.ndarray
) -> tuple[Levels, np.ndarray]:
    """Levels with their exact diagonal and errors on a matrix in memory, and the core that they leave."""
    count = len(tuples)
    order = np.concatenate([tuples[:, 0], np.delete(np.arange(len(matrix)), tuples[:, 0])])
    rotated = rotate_both_sides(matrix, tuples, rotations)[np.ix_(order, order)]
    errors = 2 * np.square(np.triu(rotated[:count], 1)).sum(axis=1)
    core = rotated[count:, count:]
    return Levels(tuples, rotations, rotated.diagonal()[:count].copy(), errors), (core + core.T) / 2
