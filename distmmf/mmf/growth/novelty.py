"""How badly a standing hierarchy explains new rows."""

from __future__ import annotations

import numpy as np

from distmmf.jobs.job import Job
from distmmf.kernels.apply.rotate import rotate_rows, unrotate_rows
from distmmf.linalg.operands import TILE_WIDTH
from distmmf.mmf.engine.scaling import safe_exponent, scaled
from distmmf.mmf.result.factorization import Factorization
from distmmf.runtime import workspace
from distmmf.sources import Source
from distmmf.sources.passes import Passes
from distmmf.sources.protocol import spans
from distmmf.sources.views import transpose_into


def with_novelty(new: Factorization, old: Factorization, strip: Source, job: Job) -> Factorization:
    """`new`, with the novelty that its new rows had for `old`."""
    return new.annotated(extras={"novelty": _novelty(old, strip, job)})


def _novelty(f: Factorization, strip: Source, job: Job) -> np.ndarray:
    """For each new row, the share of its norm, over the old columns and its own, that the core does not span."""
    strip = scaled(strip, safe_exponent(f.norm, strip.dtype))
    if strip.is_sparse:
        missed, spanned = _sparse_squares(f, strip)
    else:
        shared = np.array(f.tuples), f.rotations.astype(strip.dtype), f.core_indices
        passes = Passes(job, strip)
        # Blocks of few rows spread a small strip over all workers.
        chunk = passes.source.chunks[0]
        passes.length = min(passes.length, chunk * -(-TILE_WIDTH // chunk))
        missed, spanned = np.hstack(passes.map("Measuring novelty", _dense_squares, *shared))
    return np.sqrt(missed / np.maximum(missed + spanned, 1e-300))


def _dense_squares(
    rows: np.ndarray, origin: tuple[int, int], tuples: np.ndarray, rotations: np.ndarray, core: np.ndarray
) -> np.ndarray:
    """The squares of each row that the core misses, and those that it spans."""
    size, squares = len(tuples) + len(core), np.empty((2, len(rows)))
    for run in spans(len(rows), TILE_WIDTH):
        tile = workspace((rows.shape[1], run.stop - run.start), rows.dtype)
        transpose_into(rows[run], tile)
        old, own = tile[:size], tile[size + origin[0] + run.start :].diagonal()
        rotate_rows(old, tuples, rotations)
        squares[1, run] = np.square(old[core], dtype=np.float64).sum(axis=0)
        old[core] = 0
        squares[0, run] = np.einsum("ij,ij->j", old, old) + np.square(own)
    return squares


def _sparse_squares(f: Factorization, strip: Source) -> tuple[np.ndarray, np.ndarray]:
    """Sparse rows are many and short, so the core's scaling functions are spelled out instead."""
    rows, size = strip.read_sparse(slice(0, strip.shape[0])), f.shape[0]
    old, spanned = rows[:, :size], np.zeros(strip.shape[0])
    for run in spans(f.core_size, TILE_WIDTH):
        functions = np.zeros((size, run.stop - run.start))
        functions[f.core_indices[run], np.arange(run.stop - run.start)] = 1
        unrotate_rows(functions, f.tuples, f.rotations)
        spanned += np.square(old @ functions).sum(axis=1)
    return np.maximum(old.power(2).sum(axis=1) - spanned, 0) + np.square(rows.diagonal(size)), spanned
