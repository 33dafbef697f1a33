"""The sketch `Y = CW` of a symmetric matrix: made in one pass, updated by new rows, and deflated.

`W` is sparse and random, with `E[WWᵀ] = I`. So the rows of `Y` have about the lengths and angles of the rows of `C`,
and so has any combination of them: enough to find the levels without a second look at the matrix.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from distmmf.errors import InputError
from distmmf.jobs.job import Arrays, Job
from distmmf.mmf.engine import products
from distmmf.mmf.engine.random_matrix import HELD_OUT, SEARCHED, WIDTH, random_rows
from distmmf.mmf.engine.rows import HeldRows, Rows, new_rows
from distmmf.mmf.engine.scaling import scaled
from distmmf.mmf.engine.survey import NEIGHBOURS, Survey, coordinates_of, require_finite
from distmmf.mmf.engine.tiles import NO_ROWS, sum_sparse_rows, sum_strip, symmetric_strips
from distmmf.mmf.result.probes import probe_vectors
from distmmf.sources import Source
from distmmf.sources.arrays import ArraySource
from distmmf.sources.passes import Strip, StripPasses
from distmmf.sources.protocol import spans


@dataclass(frozen=True)
class Sketch:
    """What one pass keeps of a matrix, divided by 2 to the power `exponent`."""

    values: Source
    """`Y`: a row for each of the matrix's, and `WIDTH` columns."""
    survey: Survey
    seed: int
    exponent: int

    def to_array(self) -> np.ndarray:
        """The values. They are not copied if they are in memory already."""
        if isinstance(self.values, ArraySource):
            return self.values.array
        return self.values.read(slice(None), slice(None))

    def in_memory(self) -> Sketch:
        return replace(self, values=ArraySource(self.to_array(), "the sketch"))


def sketch_matrix(source: Source, job: Job, seed: int, exponent: int = 0) -> Sketch:
    """Sketch a prepared symmetric source in one pass. An entry that is not finite is refused."""
    return sketching_pass(source, job, seed, exponent, NO_ROWS)[0]


def sketching_pass(
    source: Source, job: Job, seed: int, exponent: int, sample: np.ndarray
) -> tuple[Sketch, list[Arrays]]:
    """`sketch_matrix`, and what `sum_strip` found in each strip, with its part of the block of the rows `sample`."""
    folder, factor = job.new_folder("sketch"), products.thin_factor(source)
    if factor is not None and not exponent and source.shape[0] >= products.LEAST_SIZE:
        values, parts = products.sketch_product(factor, source.dtype, job, seed, sample, folder)
    else:
        passes = symmetric_strips(scaled(source, exponent), job)
        values = new_rows(job, folder, passes.spans, WIDTH, source.dtype)
        parts = passes.step("sketch", "Sketching", _sketch_strip, seed, sample, values)
    require_finite(source, parts)
    return Sketch(values, Survey.joined(parts), seed, exponent), parts


def _sketch_strip(strip: Strip, seed: int, sample: np.ndarray, out: Rows) -> Arrays:
    if strip.source.is_sparse:
        rows = strip.source.read_sparse(strip.span)
        part = sum_sparse_rows(rows, strip.span, sample, seed)
        columns = np.unique(rows.indices)
        part["sketch"] = (rows[:, columns] @ random_rows(seed, columns)).toarray()
    else:
        part = sum_strip(strip, seed, sample)
    if "fault" not in part:
        out.write(strip.span, part.pop("sketch"))
    return part


def extended(sketch: Sketch, strip: Source, job: Job, in_memory: bool = False) -> Sketch:
    """The sketch of the matrix that has grown by a `strip` of b rows, against the n old columns and their own b.

    With `B` their old columns, the old rows gain `BᵀW_new`. No old entry is read, and nothing is approximated.
    The values go to scratch, unless they are wanted `in_memory` and the tasks run in this process.
    """
    old, source, size = sketch.values, scaled(strip, sketch.exponent), sketch.values.shape[0]
    old_runs, strip_runs = (
        spans(size, StripPasses(job, source, axis=1).length),
        StripPasses(job, source).spans,
    )
    runs = old_runs + [slice(size + run.start, size + run.stop) for run in strip_runs]
    if in_memory:
        values: Rows = HeldRows(runs, WIDTH, old.dtype)
    else:
        values = new_rows(job, job.new_folder("sketch"), runs, WIDTH, old.dtype)
    # What is only in memory does not outlive an interruption, so it gets no checkpoints.
    run_tasks = job.runner.map if in_memory else partial(job.step, "extend")

    new = run_tasks("Sketching the new rows", _sketch_new_rows, strip_runs, source, sketch.seed, values)
    require_finite(strip, new)
    if not all(np.isfinite(part["squares"]).all() for part in new):
        raise InputError(f"The entries of {strip.name} dwarf the old ones; factorize the whole matrix again.")
    gains = run_tasks("Updating the sketch", _update_old_rows, old_runs, source, sketch.seed, old, values)
    survey = Survey.joined([_summed(sketch.survey, Survey.joined(gains)), *new])
    return replace(sketch, values=values, survey=survey)


def _sketch_new_rows(run: slice, strip: Source, seed: int, out: Rows) -> Arrays:
    size = strip.shape[1] - strip.shape[0]
    part = sum_strip(Strip(strip, 0, run), seed, corner=(size, 0))
    if "fault" not in part:
        out.write(slice(size + run.start, size + run.stop), part.pop("sketch"))
    return part


def _update_old_rows(run: slice, strip: Source, seed: int, old: Source, out: Rows) -> Arrays:
    part = sum_strip(Strip(strip, 1, run), seed, corner=(old.shape[0], 0))
    values = old.read(run, slice(None), out.room(run))
    values += part.pop("sketch")
    out.write(run, values)
    return part


def _summed(old: Survey, gain: Survey) -> Arrays:
    """The survey of rows that have gained columns."""
    neighbours, strengths = np.c_[old.neighbours, gain.neighbours], np.c_[old.strengths, gain.strengths]
    strongest = np.argsort(-strengths, axis=1, kind="stable")[:, :NEIGHBOURS]
    sums = {
        name: vars(old)[name] + vars(gain)[name]
        for name in ("squares", "products", "diagonal", "coordinates")
    }
    return sums | {
        "neighbours": np.take_along_axis(neighbours, strongest, 1),
        "strengths": np.take_along_axis(strengths, strongest, 1),
    }


def deflated(sketch: Sketch, vectors: np.ndarray, values: np.ndarray, job: Job) -> Sketch:
    """The sketch of `C − UΛUᵀ`, with `Λ` in the sketch's scale. Its squares are estimates, and its links are `C`'s."""
    size, survey, weighted = len(vectors), sketch.survey, vectors * values
    projected = (random_rows(sketch.seed, slice(0, size)).T @ vectors).T
    runs = StripPasses(job, sketch.values).spans
    rest = new_rows(job, job.new_folder("sketch"), runs, WIDTH, sketch.values.dtype)
    tasks = [(run, weighted[run]) for run in runs]
    parts = job.step("deflate", "Deflating the sketch", _deflate_rows, tasks, sketch.values, projected, rest)
    survey = replace(
        survey,
        squares=np.concatenate([part["squares"] for part in parts]),
        products=survey.products - weighted @ (vectors.T @ probe_vectors(size)),
        diagonal=survey.diagonal - np.einsum("ij,ij->i", weighted, vectors),
        coordinates=survey.coordinates - weighted @ coordinates_of(projected[:, HELD_OUT]),
    )
    return replace(sketch, values=rest, survey=survey)


def _deflate_rows(task: tuple[slice, np.ndarray], values: Source, projected: np.ndarray, out: Rows) -> Arrays:
    run, weighted = task
    rest = values.read(run, slice(None)) - weighted @ projected
    out.write(run, rest)
    return {"squares": np.square(rest[:, SEARCHED]).sum(axis=1)}
