"""Choose how new rows are taken in: by the cheap move while that keeps the quality, and else by a search."""

from __future__ import annotations

import logging
from dataclasses import replace
from math import ceil

import numpy as np

from distmmf.errors import InputError
from distmmf.jobs.job import Job
from distmmf.mmf.engine.estimates import with_held_out_error
from distmmf.mmf.engine.insertion import insert_rows
from distmmf.mmf.engine.options import Options
from distmmf.mmf.engine.random_matrix import SEARCH_COLUMNS
from distmmf.mmf.engine.search import NARROW, SearchRule
from distmmf.mmf.engine.sketch import Sketch
from distmmf.mmf.engine.sketched import sketched
from distmmf.mmf.growth.cheap_move import open_levels
from distmmf.mmf.growth.grown import Grown
from distmmf.mmf.record import search_figures
from distmmf.mmf.refinement import measured, refine, refine_from_sketch
from distmmf.mmf.result.factorization import Factorization

logger = logging.getLogger("distmmf")

ALLOWED_DRIFT = 0.03
"""The cheap move may leave an error this far above what a search is expected to reach."""
MOST_GROWTH = 1.125
"""Once the matrix has grown by this factor, its last search no longer tells what a search would reach."""
ALLOWED_CORE_GROWTH = 1.05
MOST_UNCERTAINTY = 0.01
"""An error whose standard error is a larger share of it is measured, if the matrix is at hand."""
FITTED_TRUNK = SEARCH_COLUMNS // 2
"""The sketch can give the entries of a block of so many rows."""
REFIT_STEPS = 24
"""More than a first search takes, to make up for the noise in a trunk that comes from the sketch."""
ROUNDING = 1e-6


def take_new_rows(
    f: Factorization, grown: Grown, options: Options, job: Job
) -> tuple[Factorization, str | None]:
    """The grown matrix's factorization, and why its levels were searched again, if they were."""
    searched = f.info["last_search"] if f.info.get("found_core_size") == f.core_size else search_figures(f)
    reason = _obstacle(f, grown, options, searched)
    if reason is None and grown.held_sketch is not None:
        result = _cheap_move(f, grown.held_sketch, grown, options, job)
        if (reason := _loss_of_quality(result, searched, options)) is None:
            return result.annotated(info={"last_search": searched}), None
    logger.info("Searching again, because %s", reason)
    result = _thorough_move(f, grown, options, job)
    return result.annotated(info={"last_search": search_figures(result)}), reason


def _obstacle(f: Factorization, grown: Grown, options: Options, searched: dict[str, float]) -> str | None:
    """Why the cheap move is not worth trying."""
    if grown.sketch is None:
        return "a sparse matrix is searched from its entries"
    if grown.size > MOST_GROWTH * searched["size"]:
        return f"the matrix has grown by {grown.size / searched['size'] - 1:.0%} since the last search"
    if options.tolerance is None and options.least_core(grown.size) != f.core_size:
        return "the core grows with so small a matrix"
    if grown.held_sketch is None:
        return "the sketch is too large for the driver's memory"
    if f.shape[0] - f.fine_levels > FITTED_TRUNK and not _needs_entries(f.core_size, grown):
        return "the trunk is too large to be refitted from the sketch"
    return None


def _cheap_move(f: Factorization, sketch: Sketch, grown: Grown, options: Options, job: Job) -> Factorization:
    """`sketch` is the grown matrix's, with its values on the driver."""
    source = grown.source if _needs_entries(f.core_size, grown) else None
    result = open_levels(f, sketch, job, 0 if source else REFIT_STEPS)
    result = refine_from_sketch(result, sketch, job, min(options.refine, 1))
    if source is None:
        return _estimated(result, replace(grown, sketch=sketch), options, job)
    # What the sketch made of the trunk is set aside, and its refit starts from the standing rotations.
    rotations = np.concatenate([result.rotations[: result.fine_levels], f.rotations[f.fine_levels :]])
    result = measured(result.replace(rotations=rotations), source, job, grown.exponent, REFIT_STEPS)
    return _within_tolerance(result, options)


def _thorough_move(f: Factorization, grown: Grown, options: Options, job: Job) -> Factorization:
    """Let challengers knock out the standing tuples, branch by branch on the workers."""
    rule = SearchRule(options.order, 0, np.array(f.tuples)).with_siblings(f.info.get("siblings", NARROW))
    core_size = options.least_core(grown.size) if options.tolerance is None else f.core_size
    if grown.sketch is not None and core_size <= FITTED_TRUNK and not _needs_entries(core_size, grown):
        # Under a tolerance, the search goes further than it may need to, and is truncated afterwards.
        depth = core_size if options.tolerance is None else ceil(core_size / 2)
        unmeasured = _SketchOptions(options.order, depth, seed=options.seed)
        result = insert_rows(sketched(grown.sketch), rule, job, unmeasured, grown.exponent, REFIT_STEPS)
        result = _estimated(
            refine_from_sketch(result, grown.sketch, job, options.refine), grown, options, job
        )
        if options.tolerance is None or result.relative_error <= options.tolerance:
            return result
    if grown.source is None or grown.active is None:
        raise InputError(
            f"This factorization needs a core of more than {FITTED_TRUNK} rows, which its sketch alone cannot give. "
            "Pass the whole grown matrix in place of its new rows."
        )
    result = insert_rows(grown.active, rule, job, options, grown.exponent, REFIT_STEPS)
    return refine(result, grown.source, None if grown.from_entries else grown.sketch, job, options.refine)


class _SketchOptions(Options):
    def trunk_size(self, size: int) -> int:
        return min(super().trunk_size(size), FITTED_TRUNK)


def _needs_entries(core_size: int, grown: Grown) -> bool:
    """Whether `H` is to come from the matrix: the result keeps it, or the sketch would leave the core noisy."""
    return grown.from_entries or (grown.source is not None and 2 * core_size > FITTED_TRUNK)


def _estimated(f: Factorization, grown: Grown, options: Options, job: Job) -> Factorization:
    """With its error from the held-out columns, or measured if they leave it uncertain."""
    assert grown.sketch is not None
    with job.runner.on_driver():
        f = with_held_out_error(f, grown.sketch, job)
        while (shorter := _within_tolerance(f, options)) is not f:
            f = with_held_out_error(shorter, grown.sketch, job)
    if grown.source is not None and f.standard_error > MOST_UNCERTAINTY * max(f.relative_error, ROUNDING):
        f = _within_tolerance(measured(f, grown.source, job, grown.exponent, REFIT_STEPS), options)
    return f


def _within_tolerance(f: Factorization, options: Options) -> Factorization:
    """Give up as many of the trunk's levels as the tolerance demands, with room for the error's uncertainty."""
    if options.tolerance is None:
        return f
    allowed = max(options.tolerance - 2 * f.standard_error, 0)
    levels = int(np.searchsorted(np.cumsum(f.level_errors), allowed**2, "right"))
    return f.truncate(f.shape[0] - max(levels, f.fine_levels))


def _loss_of_quality(f: Factorization, searched: dict[str, float], options: Options) -> str | None:
    """Why a search would do clearly better than the cheap move has. `searched` holds the last one's figures."""
    if options.tolerance is not None:
        if f.relative_error > options.tolerance:
            return "the standing levels would exceed the tolerance"
        if f.core_size > ceil(ALLOWED_CORE_GROWTH * searched["core_size"]):
            return f"the core would grow from {searched['core_size']:,} to {f.core_size:,} rows"
        return None
    # Errors grow with the norm, but no faster than the rows: a few heavy new rows would go to the core.
    growth = f.shape[0] / searched["size"]
    expected = searched["relative_error"] * min(1, growth * searched["norm"] / (f.norm or 1))
    if f.relative_error <= max(expected * (1 + ALLOWED_DRIFT), ROUNDING):
        return None
    return f"the standing levels would leave an error of {f.relative_error:.3g}, which a search may well beat"
