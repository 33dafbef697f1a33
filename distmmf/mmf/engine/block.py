"""Batch MMF of the random block, which settles how the other rows are inserted."""

from __future__ import annotations

from dataclasses import replace
from math import ceil, sqrt

import numpy as np

from distmmf.jobs.job import Job
from distmmf.kernels.search.greedy import renumbered
from distmmf.mmf.engine.search import MIDDLE, NARROW, SPARSE, WIDE, SearchRule

CORE_SHARE = 1 / 8
LEAST_TRIAL_SIZE = 200
"""A smaller block has too few levels to show what wide wavelets cost."""
WIDE_MARGIN, MIDDLE_MARGIN = 0.82, 0.9
"""Wide wavelets must bring the block's error down to the first share, as the matrix has more levels that pay for them.
Down to the second, they earn one sibling."""
LEAST_STANDING_SHARE = 1 / 4
"""The tuples of a block with a smaller share of the rows do not stand. They join rows that lie so far apart that nearly
all would be knocked out, and the rest would not lower the error."""


def factorize_block(block: np.ndarray, rows: np.ndarray, size: int, job: Job, order: int) -> SearchRule:
    """The rule for searching a matrix of `size` rows, from its `block` on some `rows`.

    A trial on the block settles the wavelets' width, and the tuples of a large block stand.
    """
    # A graph's block is nearly empty, so that a trial could tell nothing.
    is_graph = np.count_nonzero(block) < block.size / 2
    plain = SearchRule(order, 0, np.empty((0, order), np.int64))
    rule = plain.with_siblings(SPARSE if is_graph else NARROW)
    has_trial = not is_graph and len(block) >= LEAST_TRIAL_SIZE and order > 2
    tuples_stand = len(block) >= LEAST_STANDING_SHARE * size
    if not (has_trial or tuples_stand):
        return rule

    rules = [rule, plain.with_siblings(WIDE)] if has_trial else [rule]
    count = len(block) - ceil(CORE_SHARE * len(block))
    with job.runner.on_driver():
        trials = job.runner.map("Factorizing the random block", SearchRule.in_one_piece, rules, block, count)
    levels, wide_levels = trials[0], trials[-1]
    error, wide_error = sqrt(levels.errors.sum()), sqrt(wide_levels.errors.sum())
    if wide_error < WIDE_MARGIN * error:
        rule, levels = rules[-1], wide_levels
    elif wide_error < MIDDLE_MARGIN * error:
        rule = plain.with_siblings(MIDDLE)
    return replace(rule, standing=renumbered(levels.tuples, rows)) if tuples_stand else rule
