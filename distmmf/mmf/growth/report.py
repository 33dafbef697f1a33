"""What an insert did."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Literal

import numpy as np

from distmmf.mmf.result.factorization import Factorization


@dataclass(frozen=True)
class Report:
    """A result keeps it in `info["append"]`."""

    route: Literal["unchanged", "appended", "searched again"]
    rows_added: int
    knock_outs: int = 0
    """Tuples of the old graph that the new one lacks."""
    reason: str | None = None
    """Why the levels were searched again."""

    def __str__(self) -> str:
        if self.route == "unchanged":
            return "Nothing is new; the factorization is unchanged."
        how = f"by searching again, because {self.reason}" if self.reason else "under the standing levels"
        return f"Added {self.rows_added:,} rows {how}; {self.knock_outs:,} tuples were knocked out."


def as_unchanged(f: Factorization) -> Factorization:
    return f.annotated(info={"append": asdict(Report("unchanged", 0))})


def with_report(new: Factorization, old: Factorization, reason: str | None) -> Factorization:
    """The successor of `old`, with its report. A `reason` means that its levels were searched again."""
    added = new.shape[0] - old.shape[0]
    report = Report("searched again" if reason else "appended", added, _knock_outs(old, new), reason)
    return new.annotated(info={"append": asdict(report)})


def _knock_outs(old: Factorization, new: Factorization) -> int:
    def members(f: Factorization) -> np.ndarray:
        return np.sort(f.tuples, axis=1).view(f"V{8 * f.order}").ravel()

    if np.array_equal(old.tuples, new.tuples[new.shape[0] - old.shape[0] :]):
        return 0
    return int(np.count_nonzero(~np.isin(members(old), members(new))))
