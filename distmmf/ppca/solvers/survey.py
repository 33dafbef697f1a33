"""The first pass over a table's rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from distmmf.ppca.held.digests import digest_rows, is_worth_a_kernel
from distmmf.ppca.summary import Summary, merge, refuse_infinities, summarize
from distmmf.sources.moments import Moments
from distmmf.sources.passes import Passes


def survey_rows(
    rows: Passes, with_root: bool, digested: bool = False, chosen: np.ndarray | None = None
) -> Summary:
    """The summary of all rows, or of those that a mask picks. With `digested` it has each one's digest."""
    shared = with_root, digested, chosen, is_worth_a_kernel(rows.source)

    def reduce() -> Summary:
        return rows.reduce(
            "rows", "Reducing", Summary, _summarize, merge, *shared, takes_sparse=not with_root
        )

    return rows.job.checkpoint("rows", reduce, Summary)


def _summarize(
    block: Any,
    origin: tuple[int, int],
    with_root: bool,
    digested: bool,
    chosen: np.ndarray | None,
    compiled: bool,
) -> Summary:
    if chosen is not None and not (chosen := chosen[origin[0] : origin[0] + block.shape[0]]).all():
        if not chosen.any():
            return Summary.of(0, Moments(*np.zeros((3, block.shape[1]))), np.empty((0, 0)))
        if isinstance(block, np.ndarray):
            # Once rows are left out, a message could no longer say where an entry lies.
            refuse_infinities(block, origin)
        block = block[chosen]
    # Summarizing fills the gaps, so the digests come first.
    digests = digest_rows(block, origin, compiled) if digested else np.empty(0, np.uint64)
    return summarize(block, origin, with_root, compiled)._replace(digests=digests)
