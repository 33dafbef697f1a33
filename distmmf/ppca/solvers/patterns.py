"""The shapes of a table's gaps, and how alike the residuals are within such shapes.

Under a cloud, neighbouring residuals are nearly equal, so a thousand pixels may tell as much as ten independent
ones. A fit that counts them all as independent reads weak components into a patch, and carries them across the
gaps. Scattered gaps do no such harm, and give a redundancy of 1.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.constants import golden_ratio

PATTERNS = 16
# Independent residuals give a contrast of 1, and the few of a narrow table can reach this by chance.
_CHANCE_CONTRAST = 3
# The fit has already taken the broadest patterns out of the residuals, so they understate the redundancy.
_UNDERSTATEMENT = 2


class Patterns(NamedTuple):
    """A few of the rows that have gaps, the same however the table is cut into blocks."""

    draws: np.ndarray
    seen: np.ndarray
    """(rows, d) whether each entry was observed."""


def draw_for_rows(first: int, count: int) -> np.ndarray:
    """A number in [0, 1) for each row, by its place alone. They are evenly spread, and follow no season."""
    return np.arange(first + 1, first + count + 1) * golden_ratio % 1


def find_patterns(rows: np.ndarray, first: int) -> Patterns:
    seen = ~np.isnan(rows)
    partial = seen.any(axis=1) & ~seen.all(axis=1)
    return _first_few(draw_for_rows(first, len(rows))[partial], seen[partial])


def merge_patterns(first: Patterns, second: Patterns) -> Patterns:
    return _first_few(np.r_[first.draws, second.draws], np.vstack([first.seen, second.seen]))


def contrast_sums(residuals: np.ndarray, seen: np.ndarray, patterns: np.ndarray) -> np.ndarray:
    """Each pattern cuts each row in two. These are the squared differences between the parts' mean residuals,
    and what independent residuals would give. `residuals` are zero in the gaps."""
    counts, totals = np.maximum(seen.sum(axis=1, keepdims=True), 1), residuals.sum(axis=1, keepdims=True)
    shares = seen @ patterns.T / counts
    scatter = np.einsum("ij,ij->i", residuals, residuals)[:, None] - totals**2 / counts
    contrasts = residuals @ patterns.T - shares * totals
    return np.array([(contrasts**2).sum(), (shares * (1 - shares) * scatter).sum()])


def measured_redundancy(sums: np.ndarray) -> float:
    """How many entries near a gap are worth one independent entry."""
    found, by_chance = sums
    return 1 + _UNDERSTATEMENT * max(found / by_chance - _CHANCE_CONTRAST, 0) if by_chance > 0 else 1.0


def _first_few(draws: np.ndarray, seen: np.ndarray) -> Patterns:
    kept = draws.argsort()[:PATTERNS]
    return Patterns(draws[kept], seen[kept])
