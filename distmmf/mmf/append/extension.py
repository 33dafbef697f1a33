"""Insert new rows into a factorization's trunk, and judge whether that keeps its quality."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import ldexp, sqrt

import numpy as np

from distmmf.jobs.job import Job
from distmmf.jobs.scratch import Scratch
from distmmf.kernels.apply.rotate import rotate_rows
from distmmf.kernels.search.greedy import Levels, renumbered, search_branch
from distmmf.mmf.append.border import Border
from distmmf.mmf.engine.insertion import Insertion
from distmmf.mmf.engine.options import Options
from distmmf.mmf.engine.plan import largest_core
from distmmf.mmf.engine.start import start
from distmmf.mmf.engine.trunk import REFIT_STEPS, assemble, measure_levels, refit
from distmmf.mmf.refine.sweeps import TRUNK_STEPS_PER_SWEEP
from distmmf.mmf.result.factorization import Factorization, Trunk
from distmmf.runtime.memory import panel_budget
from distmmf.sources.arrays import ArraySource

ALLOWED_EXCESS = 0.035
"""Over the error of a fresh search."""
SCATTER = 0.5
"""Fresh searches differ by up to about this, over the root of the number of levels that carry the error."""
ALLOWED_CORE_GROWTH = 1.05
EXTRA_REFIT = 2
"""A trunk that is searched again is refitted longer, to make up for the levels that do not know the new rows."""
ROUNDING = 1e-6


def trunk_of(f: Factorization) -> Trunk:
    """Where no level follows the trunk, it is the core."""
    return f.trunk or Trunk(f.levels, f.core_indices, f.core)


def novelty(f: Factorization, border: Border) -> np.ndarray:
    """For each new row, the share of its norm, over the old columns and its own, that the core does not span."""
    trunk, rotated = trunk_of(f), border.against_trunk.copy()
    tuples = trunk.renumber(f.tuples[trunk.first_level :])
    rotate_rows(rotated, tuples, np.array(f.rotations[trunk.first_level :]))
    own = np.square(border.diagonal)
    missed = border.lost + np.square(rotated[tuples[:, 0]]).sum(axis=0) + own
    return np.sqrt(np.minimum(missed / np.maximum(border.squares + own, 1e-300), 1))


def extensions(
    f: Factorization, border: Border, options: Options, job: Job, memory: int
) -> Iterator[Factorization]:
    """Ways to take the new rows into the trunk, the least disturbing first."""
    if border.among_themselves is None:
        return
    trunk, fine, exponent = trunk_of(f), slice(trunk_of(f).first_level), border.exponent
    size = f.shape[0] + len(border.squares)
    old_squares = ldexp(f.norm, -exponent) ** 2
    squares = (old_squares + 2 * border.squares.sum() + np.square(border.among_themselves).sum()) or 1
    fine_errors = _grown(f.level_errors[fine] * old_squares, 2 * border.lost.sum()) / squares
    if options.tolerance is not None and fine_errors.sum() > options.tolerance**2:
        return

    among = (border.among_themselves + border.among_themselves.T) / 2
    bordered = np.block(
        [[np.ldexp(trunk.matrix, -exponent), border.against_trunk], [border.against_trunk.T, among]]
    )
    rows, share = (
        np.concatenate([trunk.indices, np.arange(f.shape[0], size)]),
        np.square(bordered).sum() / squares,
    )

    def beneath(top: Factorization) -> Factorization:
        """The old levels before the trunk, then a factorization of the bordered trunk."""
        new = trunk_of(top)
        new = Trunk(trunk.first_level + new.first_level, rows[new.indices], np.ldexp(new.matrix, exponent))
        return Factorization(
            tuples=np.concatenate([f.tuples[fine], renumbered(top.tuples, rows)]),
            rotations=np.concatenate([f.rotations[fine], top.rotations]),
            wavelet_diagonal=np.concatenate(
                [f.wavelet_diagonal[fine], np.ldexp(top.wavelet_diagonal, exponent)]
            ),
            core_indices=rows[top.core_indices],
            core=np.ldexp(top.core, exponent),
            level_errors=np.concatenate([fine_errors, top.level_errors * share]),
            norm=ldexp(sqrt(squares), exponent),
            trunk=top.trunk and new,
        )

    last = slice(trunk.first_level, None)
    standing = Levels(
        trunk.renumber(f.tuples[last]),
        np.array(f.rotations[last]),
        f.wavelet_diagonal[last],
        f.level_errors[last] * old_squares,
    )
    trunk_size, steps = options.trunk_size(size), max(REFIT_STEPS, TRUNK_STEPS_PER_SWEEP * options.refine)
    if (
        len(trunk.indices) == trunk_size
        and len(rows) <= 2 * trunk_size
        and f.core_size == options.least_core(size)
    ):
        yield beneath(_under_standing_levels(bordered, standing, trunk_size, steps))

    # Scratch of its own: a resumed job comes by here on its way to the checkpoints of a search.
    job = Job(job.runner, Scratch(None if job.scratch.in_memory else job.scratch.url("extension")))
    source = ArraySource(bordered, "the trunk").prepare(job)
    begun = start(source, job, replace(options, initial_size=None, symmetrize=True), panel_budget(memory))
    begun = replace(begun, search=replace(begun.search, standing=standing.tuples))
    tolerance = (
        None if options.tolerance is None else sqrt((options.tolerance**2 - fine_errors.sum()) / (share or 1))
    )
    insertion = Insertion(begun, job, options, largest_core(memory))
    yield beneath(
        insertion.run(options.least_core(size), min(trunk_size, len(rows)), tolerance, EXTRA_REFIT * steps)
    )


def _under_standing_levels(
    bordered: np.ndarray, standing: Levels, trunk_size: int, steps: int
) -> Factorization:
    """Retire the new rows first, so that all the trunk's levels stand, and need only refitting."""
    gram, count, order = bordered @ bordered.T, len(bordered) - trunk_size, standing.tuples.shape[1]
    # Siblings would be old rows turned into each other, beyond what the standing levels can follow.
    first, _ = search_branch(
        bordered, gram, count, order, standing.tuples[:0], siblings=0, protected=trunk_size
    )
    first, matrix = measure_levels(bordered, first.tuples, first.rotations)
    last, core = refit(matrix, standing, steps)
    return assemble(
        Levels.joined([first, last]), np.arange(trunk_size), matrix, core, np.square(bordered).sum(), 0
    )


def _grown(errors: np.ndarray, added: float) -> np.ndarray:
    """Share out what the new rows add, in proportion."""
    return errors + added * (errors / errors.sum() if errors.any() else 1 / max(len(errors), 1))


def loss_of_quality(extended: Factorization, searched: dict[str, float], options: Options) -> str | None:
    """Why a fresh search would do clearly better than the last one, `searched`, extended; None if it would not."""
    growth = extended.shape[0] / searched["size"]
    if options.tolerance is not None:
        if extended.core_size <= ALLOWED_CORE_GROWTH * searched["core_size"]:
            return None
        return f"the core would grow from {searched['core_size']:,} to {extended.core_size:,} rows"
    # Errors grow with the norm, but no faster than the rows: a few heavy new rows would go to the core.
    expected = searched["relative_error"] * min(1, growth * searched["norm"] / (extended.norm or 1))
    scatter = SCATTER * np.linalg.norm(extended.level_errors) / (extended.level_errors.sum() or 1)
    if extended.relative_error <= max(
        expected * (1 + max(ALLOWED_EXCESS - scatter, -ALLOWED_EXCESS)), ROUNDING
    ):
        return None
    return (
        f"the trunk alone would leave an error of {extended.relative_error:.3g}, which a search may well beat"
    )
