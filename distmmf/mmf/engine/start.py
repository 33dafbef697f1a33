"""The start: survey the input, and factorize a random block of it."""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from math import frexp, log2

import numpy as np

from distmmf.errors import InputError
from distmmf.jobs.job import Arrays, Job
from distmmf.kernels.apply.rotate import rotate_rows
from distmmf.kernels.search.greedy import Levels
from distmmf.mmf.engine.active import Active
from distmmf.mmf.engine.intake import first_pass
from distmmf.mmf.engine.options import Options
from distmmf.mmf.engine.search import NARROW, SPARSE, Search
from distmmf.sources import Source, ensure_symmetric, rounding_tolerance

COORDINATES = 16
"""The block is factorized down to so many scaling functions."""
SAFE_EXPONENTS = {"float32": 20, "float64": 100}
"""Entries within 2 to ± this can be raised to the powers that the search takes."""
SUSPICION = 0.05
"""Probes can underrate an asymmetry, so at this share of what is allowed an exact pass decides."""


@dataclass(frozen=True)
class Start:
    """What an insertion begins with."""

    source: Source
    """The input, symmetric."""
    active: Active
    exponent: int
    """`active` is the input divided by 2 to this power."""
    search: Search
    coordinates: np.ndarray
    """(m, 16): each row against the block's scaling functions."""


def start(source: Source, job: Job, options: Options, panel_bytes: int) -> Start:
    """Survey a prepared source, again if it must be scaled or symmetrized, and factorize its block."""
    size = source.shape[0]
    rows = np.sort(np.random.default_rng(options.seed).choice(size, options.block_size(size), replace=False))
    first = first_pass(source, job, panel_bytes, options.order, rows, 0)
    if exponent := safe_exponent(first.magnitude, source.dtype):
        first = first_pass(source, job, panel_bytes, options.order, rows, exponent)
    if exponent + log2(first.active.survey.squares.sum() or 1) / 2 >= sys.float_info.max_exp - 1:
        raise InputError(f"The norm of {source.name} is beyond float64; divide it by a constant.")
    if first.active.survey.asymmetry() > SUSPICION * rounding_tolerance(source):
        symmetric = ensure_symmetric(source, job, options.symmetrize)
        if symmetric is not source:
            source, first = symmetric, first_pass(symmetric, job, panel_bytes, options.order, rows, exponent)

    search, levels = _factorize_block((first.block + first.block.T) / 2, job, options.order)
    basis = np.eye(len(rows))
    rotate_rows(basis, levels.tuples, levels.rotations)
    coordinates = first.project(np.delete(basis, levels.tuples[:, 0], axis=0).T)
    return Start(
        source, first.active, exponent, replace(search, standing=levels.renumbered(rows).tuples), coordinates
    )


def safe_exponent(magnitude: float, dtype: np.dtype) -> int:
    """The power of 2 by which entries of this magnitude must be divided, or 0."""
    exponent = frexp(magnitude)[1]
    return exponent if abs(exponent) > SAFE_EXPONENTS[dtype.name] else 0


def _factorize_block(block: np.ndarray, job: Job, order: int) -> tuple[Search, Levels]:
    """Batch MMF of the block, which also shows whether the matrix is a graph's or dense."""
    is_sparse = np.count_nonzero(block) < block.size / 2
    search = Search(order, 0, np.empty((0, order), np.int64)).with_siblings(SPARSE if is_sparse else NARROW)
    count = len(block) - min(COORDINATES, -(-len(block) // 4))
    levels = Levels(
        **job.step("block", "Factorizing the initial block", _search_block, [block], search, count)[0]
    )
    return search, levels


def _search_block(block: np.ndarray, search: Search, count: int) -> Arrays:
    return search.in_one_piece(block, count)._asdict()
