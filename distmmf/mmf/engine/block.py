"""Batch MMF of the random block, into whose graph the other rows are inserted."""

from __future__ import annotations

from dataclasses import replace
from math import ceil, sqrt

import numpy as np

from distmmf.jobs.job import Job
from distmmf.kernels.search.greedy import renumbered
from distmmf.mmf.engine.search import MIDDLE, NARROW, SPARSE, WIDE, SearchRule, search_in_one_piece

CORE_SHARE = 1 / 8
LEAST_TRIAL_SIZE = 200
"""A smaller block has too few levels to show what wide wavelets cost."""
WIDE_MARGIN, MIDDLE_MARGIN = 0.82, 0.9
"""Wide wavelets must bring the block's error down to the first share, as the matrix has more levels that pay for them.
Down to the second, they earn one sibling."""


def factorize_block(block: np.ndarray, rows: np.ndarray, job: Job, order: int) -> SearchRule:
    """The rule for the rest of the search: the block's tuples stand, and a trial on it settles the wavelets' width.

    A graph's block is nearly empty, so that no trial could tell anything.
    """
    plain = SearchRule(order, 0, np.empty((0, order), np.int64))
    if np.count_nonzero(block) < block.size / 2:
        widths = [SPARSE]
    else:
        widths = [NARROW, WIDE] if len(block) >= LEAST_TRIAL_SIZE else [NARROW]
    rules = [plain.with_siblings(siblings) for siblings in widths]
    count = len(block) - ceil(CORE_SHARE * len(block))
    with job.runner.on_driver():
        trials = job.step("block", "Factorizing the random block", search_in_one_piece, rules, block, count)
    first, last = (sqrt(trial["errors"].sum()) for trial in (trials[0], trials[-1]))
    chosen = -1 if last < WIDE_MARGIN * first else 0
    rule = replace(rules[chosen], standing=renumbered(trials[chosen]["tuples"], rows))
    return rule.with_siblings(MIDDLE) if chosen == 0 and last < MIDDLE_MARGIN * first else rule
