"""Begin on a dense matrix: hold it if it is small, and else sketch it."""

from __future__ import annotations

import numpy as np

from distmmf.jobs.job import Arrays, Job
from distmmf.mmf.engine.active import Active
from distmmf.mmf.engine.held import HELD_SIZE, HeldMatrix
from distmmf.mmf.engine.scaling import scaled
from distmmf.mmf.engine.sketch import sketching_pass
from distmmf.mmf.engine.sketched import sketched
from distmmf.mmf.engine.survey import Survey, require_finite
from distmmf.mmf.engine.tiles import NO_ROWS
from distmmf.sources import Source


def dense_active(source: Source, job: Job, seed: int) -> Active:
    """A prepared symmetric source as an active matrix. It must stay readable until the search has measured it."""
    return read_dense(source, job, seed, 0, NO_ROWS)[0]


def read_dense(
    source: Source, job: Job, seed: int, exponent: int, sample: np.ndarray
) -> tuple[Active, list[Arrays]]:
    """The active matrix of a source divided by 2 to the power `exponent`, and what `sum_strip` found in it."""
    if source.shape[0] > HELD_SIZE:
        sketch, parts = sketching_pass(source, job, seed, exponent, sample)
        return sketched(sketch, source), parts
    with job.runner.timed("Reading"):
        held = HeldMatrix(scaled(source, exponent).read(slice(None), slice(None)), seed)
        parts = [held.summed(sample)]
    require_finite(source, parts)
    vars(held)["survey"] = Survey.joined(parts)
    return held, parts
