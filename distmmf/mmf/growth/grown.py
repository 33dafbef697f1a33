"""Bring what a result keeps of its matrix, a sketch or the entries, up to date with new rows."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from distmmf.errors import InputError
from distmmf.jobs.job import Job
from distmmf.mmf.engine.active import Active
from distmmf.mmf.engine.held import HELD_SIZE
from distmmf.mmf.engine.intake import take_in
from distmmf.mmf.engine.options import Options
from distmmf.mmf.engine.plan import nonzeros_if_sparse
from distmmf.mmf.engine.scaling import safe_exponent
from distmmf.mmf.engine.sketch import Sketch, extended, sketch_matrix
from distmmf.mmf.engine.sketched import sketched
from distmmf.mmf.engine.survey import Survey
from distmmf.mmf.growth.blocks import bordered
from distmmf.mmf.record import Kept, options_of
from distmmf.mmf.result.factorization import Factorization
from distmmf.runtime.memory import machine_memory
from distmmf.sources import Source

SKETCH_COPIES = 2
"""The driver holds a sketch if it has room for so many."""
HEADROOM = 16
"""New entries may exceed the range that the old ones were scaled for by this factor."""


class OutOfRangeError(InputError):
    """The sketch's scale and dtype cannot take the new rows."""


@dataclass(frozen=True)
class Grown:
    """What is known of the grown matrix."""

    kept: Kept
    """What the new result will keep."""
    survey: Survey
    exponent: int
    sketch: Sketch | None
    """A large sparse matrix has none."""
    held_sketch: Sketch | None
    """The same sketch with its values in the driver's memory, if they fit there."""
    source: Source | None
    """The matrix, prepared and symmetric, if it is at hand."""
    active: Active | None
    """That matrix, for a search that measures it."""
    from_entries: bool
    """Whether the old result kept the matrix's entries, and no sketch."""

    @property
    def size(self) -> int:
        return len(self.survey.squares)


def first_kept(old: Source, f: Factorization, job: Job) -> Kept:
    """What `f` would have kept of its matrix `old`, had it been appendable."""
    if old.shape[0] <= HELD_SIZE or nonzeros_if_sparse(old) is not None:
        return old
    return _sketch_of(old, f, job)


def grow(f: Factorization, kept: Kept, strip: Source, matrix: Source | None, job: Job) -> Grown:
    """Add a prepared strip of new rows to what `f` keeps. `matrix` is the whole, if it is at hand."""
    if isinstance(kept, Sketch):
        return _grow_sketch(kept, strip, matrix, job)
    if kept.is_sparse or strip.shape[1] <= HELD_SIZE:
        return _grow_entries(kept, strip, options_of(f), job)
    return _grow_sketch(_sketch_of(kept, f, job), strip, matrix, job)


def _sketch_of(old: Source, f: Factorization, job: Job) -> Sketch:
    exponent = safe_exponent(f.norm / np.sqrt(f.shape[0]), old.dtype)
    return sketch_matrix(old.prepare(job), job, options_of(f).seed, exponent)


def _grow_entries(old: Source, strip: Source, options: Options, job: Job) -> Grown:
    entries, is_small = bordered(old, strip), strip.shape[1] <= HELD_SIZE
    intake = take_in(entries.prepare(job), job, options, with_sketch=is_small)
    held = intake.sketch.in_memory() if intake.sketch and is_small else None
    # A large matrix has a sketch only if it is no longer sparse.
    kept = entries if is_small else intake.sketch or entries
    return Grown(
        kept,
        intake.active.survey,
        intake.exponent,
        held,
        held,
        intake.source,
        intake.active,
        from_entries=True,
    )


def _grow_sketch(old: Sketch, strip: Source, matrix: Source | None, job: Job) -> Grown:
    runner, (size, width), dtype = job.runner, (strip.shape[1], old.values.shape[1]), old.values.dtype
    memory = runner.memory * runner.slots if runner.in_process else machine_memory()
    fits = SKETCH_COPIES * size * width * dtype.itemsize <= memory
    if fits and runner.in_process:
        # After an interruption, this is sooner done again than it would be written to scratch.
        sketch = extended(old, strip, job, in_memory=True)
    else:
        sketch = extended(replace(old, values=old.values.prepare(job)), strip, job)
    if safe_exponent(np.sqrt(sketch.survey.squares.max() / size) / HEADROOM, dtype) > 0:
        raise OutOfRangeError(f"The entries of {strip.name} dwarf the old ones; pass the whole grown matrix.")
    held = sketch.in_memory() if fits else None
    active = None if matrix is None else sketched(sketch, matrix)
    return Grown(
        held or sketch, sketch.survey, sketch.exponent, sketch, held, matrix, active, from_entries=False
    )
