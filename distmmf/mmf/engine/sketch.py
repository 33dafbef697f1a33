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
from distmmf.jobs.scratch import Scratch
from distmmf.mmf.engine import products
from distmmf.mmf.engine.random_matrix import HELD_OUT, SEARCHED, WIDTH, random_rows
from distmmf.mmf.engine.rows import ScratchRows, write_rows
from distmmf.mmf.engine.scaling import scaled
from distmmf.mmf.engine.survey import NEIGHBOURS, Survey, coordinates_of, require_finite
from distmmf.mmf.engine.tiles import NO_ROWS, sum_sparse_rows, sum_strip, symmetric_strips
from distmmf.mmf.result.probes import probe_vectors
from distmmf.runtime import workspace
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
        runs, parts = products.sketch_product(factor, source.dtype, job, seed, sample, folder)
    else:
        passes = symmetric_strips(scaled(source, exponent), job)
        runs, parts = (
            passes.spans,
            passes.step("sketch", "Sketching", _sketch_strip, seed, sample, job.scratch, folder),
        )
    require_finite(source, parts)
    values = ScratchRows(job.scratch, folder, runs, WIDTH, source.dtype)
    return Sketch(values, Survey.joined(parts), seed, exponent), parts


def _sketch_strip(strip: Strip, seed: int, sample: np.ndarray, scratch: Scratch, folder: str) -> Arrays:
    if strip.source.is_sparse:
        rows = strip.source.read_sparse(strip.span)
        part = sum_sparse_rows(rows, strip.span, sample, seed)
        columns = np.unique(rows.indices)
        part["sketch"] = (rows[:, columns] @ random_rows(seed, columns)).toarray().astype(strip.source.dtype)
    else:
        part = sum_strip(strip, seed, sample)
    if "fault" not in part:
        write_rows(scratch, folder, strip.span, part.pop("sketch"))
    return part


def extended(sketch: Sketch, new_rows: Source, job: Job, out: np.ndarray | None = None) -> Sketch:
    """The sketch of the matrix that has grown by `new_rows`: b rows against the n old columns and their own b.

    With `B` their old columns, the old rows gain `BᵀW_new`. No old entry is read, and nothing is approximated.
    The values go to scratch, or else into `out` if the tasks run in this process.
    """
    old, folder = sketch.values, job.new_folder("sketch")
    size, source = old.shape[0], scaled(new_rows, sketch.exponent)
    update = _Update(old, source, sketch.seed, job.scratch, folder, out)
    # What is only in memory does not outlive an interruption, so it gets no checkpoints.
    run_tasks = job.runner.map if out is not None else partial(job.step, "extend")
    strips = StripPasses(job, source, axis=0).spans
    new = run_tasks("Sketching the new rows", update.new_rows, strips)
    require_finite(new_rows, new)
    if not all(np.isfinite(part["squares"]).all() for part in new):
        raise InputError(
            f"The entries of {new_rows.name} dwarf the old ones; factorize the whole matrix again."
        )
    runs = spans(size, StripPasses(job, source, axis=1).length)
    gains = run_tasks("Updating the sketch", update.old_rows, runs)

    runs += [slice(size + strip.start, size + strip.stop) for strip in strips]
    values = (
        ScratchRows(job.scratch, folder, runs, WIDTH, old.dtype)
        if out is None
        else ArraySource(out, "the sketch")
    )
    return replace(
        sketch, values=values, survey=Survey.joined([_summed(sketch.survey, Survey.joined(gains)), *new])
    )


@dataclass(frozen=True)
class _Update:
    """The tasks of `extended`."""

    old: Source
    strip: Source
    seed: int
    scratch: Scratch
    folder: str
    out: np.ndarray | None

    def new_rows(self, rows: slice) -> Arrays:
        size = self.old.shape[0]
        part = sum_strip(Strip(self.strip, 0, rows), self.seed, corner=(size, 0))
        if "fault" not in part:
            run = slice(size + rows.start, size + rows.stop)
            values = self._room(run)
            values[:] = part.pop("sketch")
            self._keep(run, values)
        return part

    def old_rows(self, run: slice) -> Arrays:
        part = sum_strip(Strip(self.strip, 1, run), self.seed, corner=(self.old.shape[0], 0))
        values = self.old.read(run, slice(None), self._room(run))
        values += part.pop("sketch")
        self._keep(run, values)
        return part

    def _room(self, run: slice) -> np.ndarray:
        return workspace((run.stop - run.start, WIDTH), self.old.dtype) if self.out is None else self.out[run]

    def _keep(self, run: slice, values: np.ndarray) -> None:
        if self.out is None:
            write_rows(self.scratch, self.folder, run, values)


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
    passes, folder = StripPasses(job, sketch.values), job.new_folder("sketch")
    tasks = [(span, weighted[span]) for span in passes.spans]
    parts = job.step(
        "deflate", "Deflating the sketch", _deflate_rows, tasks, sketch.values, projected, job.scratch, folder
    )
    survey = replace(
        survey,
        squares=np.concatenate([part["squares"] for part in parts]),
        products=survey.products - weighted @ (vectors.T @ probe_vectors(size)),
        diagonal=survey.diagonal - np.einsum("ij,ij->i", weighted, vectors),
        coordinates=survey.coordinates - weighted @ coordinates_of(projected[:, HELD_OUT]),
    )
    return replace(
        sketch,
        values=ScratchRows(job.scratch, folder, passes.spans, WIDTH, sketch.values.dtype),
        survey=survey,
    )


def _deflate_rows(
    task: tuple[slice, np.ndarray], values: Source, projected: np.ndarray, scratch: Scratch, folder: str
) -> Arrays:
    run, weighted = task
    rest = values.read(run, slice(None)) - weighted @ projected
    write_rows(scratch, folder, run, rest.astype(values.dtype))
    return {"squares": np.square(rest[:, SEARCHED]).sum(axis=1)}
