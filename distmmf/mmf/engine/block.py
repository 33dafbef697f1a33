"""Batch MMF of the random block, into whose graph the other rows are inserted."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from distmmf.jobs.job import Job
from distmmf.kernels.search.greedy import Levels
from distmmf.mmf.engine.search import NARROW, SPARSE, SearchRule

BLOCK_CORE = 16


def factorize_block(block: np.ndarray, rows: np.ndarray, job: Job, order: int) -> SearchRule:
    """The rule for the rest of the search: the block's tuples stand, and it shows how wide wavelets should be."""
    is_sparse = np.count_nonzero(block) < block.size / 2
    rule = SearchRule(order, 0, np.empty((0, order), np.int64)).with_siblings(SPARSE if is_sparse else NARROW)
    count = len(block) - min(BLOCK_CORE, -(-len(block) // 4))
    with job.runner.timed("Factorizing the random block"):
        levels = job.checkpoint("block", lambda: rule.in_one_piece(block, count), Levels)
    return replace(rule, standing=levels.renumbered(rows).tuples)
