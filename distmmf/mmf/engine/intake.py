"""The first pass over the input. It checks the entries, sketches or surveys them, and picks out the random block."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from math import log2

import numpy as np
from scipy.sparse import csr_array

from distmmf.errors import InputError
from distmmf.jobs.job import Arrays, Job
from distmmf.jobs.scratch import DamagedScratchError
from distmmf.mmf.engine.active import Active
from distmmf.mmf.engine.dense import read_dense
from distmmf.mmf.engine.options import Options
from distmmf.mmf.engine.plan import nonzeros_if_sparse, plan_matrix, sparse_panel_bytes
from distmmf.mmf.engine.scaling import safe_exponent, scaled
from distmmf.mmf.engine.sketch import Sketch, sketch_matrix
from distmmf.mmf.engine.sketched import SketchedMatrix
from distmmf.mmf.engine.sparse import SparseMatrix, task_count
from distmmf.mmf.engine.survey import Survey, require_finite
from distmmf.mmf.engine.tiles import sum_sparse_rows
from distmmf.sources import Source, ensure_symmetric, rounding_tolerance
from distmmf.sources.protocol import spans

SUSPICION = 0.05
"""Probes can underrate an asymmetry, so at this share of what is allowed an exact pass decides."""


@dataclass(frozen=True)
class Intake:
    """What a search begins with. All but `source` is divided by 2 to the power `exponent`."""

    source: Source
    """The input, symmetric."""
    exponent: int
    active: Active
    sketch: Sketch | None
    """A small or a sparse matrix needs none."""
    block_rows: np.ndarray
    """The rows of the random block, ascending."""
    block: np.ndarray


def take_in(source: Source, job: Job, options: Options, with_sketch: bool = False) -> Intake:
    """Read a prepared source: once, and again if it must be scaled or made symmetric."""
    size, exponent = source.shape[0], 0
    rows = np.sort(np.random.default_rng(options.seed).choice(size, options.block_size(size), replace=False))

    def read() -> tuple[Active, list[Arrays]]:
        if nonzeros_if_sparse(source) is None:
            return read_dense(source, job, options.seed, exponent, rows)
        return _read_sparse(source, job, options, exponent, rows)

    active, parts = read()
    if exponent := safe_exponent(max(float(part["magnitude"]) for part in parts), source.dtype):
        active, parts = read()
    if exponent + log2(active.survey.squares.sum() or 1) / 2 >= sys.float_info.max_exp - 1:
        raise InputError(f"The norm of {source.name} is beyond float64; divide it by a constant.")
    if active.survey.asymmetry() > SUSPICION * rounding_tolerance(source):
        given, source = source, ensure_symmetric(source, job, options.symmetrize)
        if source is not given:
            active, parts = read()

    sketch = active.sketch if isinstance(active, SketchedMatrix) else None
    if with_sketch and sketch is None:
        sketch = sketch_matrix(source, job, options.seed, exponent)
    block = np.hstack([part["block"] for part in parts], dtype=np.float64)
    return Intake(source, exponent, active, sketch, rows, (block + block.T) / 2)


@dataclass
class _SourceStrips:
    source: Source
    size: int
    bounds: list[tuple[int, int]]

    def read(self, index: int) -> csr_array:
        return self.source.read_sparse(slice(*self.bounds[index]))


def _read_sparse(
    source: Source, job: Job, options: Options, exponent: int, sample: np.ndarray
) -> tuple[Active, list[Arrays]]:
    size, nonzeros = source.shape[0], nonzeros_if_sparse(source) or 0
    panel_bytes = sparse_panel_bytes(size, options, _first_memory(source, job, options))
    runs = spans(size, -(-size // task_count(size, nonzeros, options.order, panel_bytes)))
    readable = scaled(source, exponent)
    parts = job.step("survey", "Surveying", _survey_run, runs, readable, sample, options.seed)
    require_finite(source, parts)
    strips = _SourceStrips(readable, size, [(run.start, run.stop) for run in runs])
    return SparseMatrix(strips, Survey.joined(parts), nonzeros, panel_bytes, options.order, size), parts


def _survey_run(run: slice, source: Source, sample: np.ndarray, seed: int) -> Arrays:
    return sum_sparse_rows(source.read_sparse(run), run, sample, seed)


def _first_memory(source: Source, job: Job, options: Options) -> int:
    """The memory that the job began with, as the sparse route's checkpoints are cut to it, unless it no longer fits."""
    memory = int(job.checkpoint("memory", lambda: {"bytes": np.array(job.runner.memory)})["bytes"])
    if plan_matrix(source, options, memory).task_bytes > 1.1 * job.runner.memory:
        raise DamagedScratchError("the checkpoints were made for workers with more memory")
    return memory
