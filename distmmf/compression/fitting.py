"""Find the step at which measured parts just meet the goal."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from distmmf.compression.approximation import Approximation
from distmmf.compression.basis import Basis
from distmmf.compression.error import Estimate
from distmmf.compression.goal import Goal, Steps
from distmmf.compression.rounding import Unrounded

SLACK = 0.008
"""The share of the tolerance, or of the bytes, that may go unused."""
CONFIDENCE = 3.5
"""Standard errors by which an estimate must stay below the tolerance."""
MOST_UNCERTAINTY = 0.005
"""Of an error. A looser estimate is replaced by a pass over the matrix."""


@dataclass(frozen=True)
class Fit:
    """A finished compression."""

    approximation: Approximation
    coded: dict[str, np.ndarray]
    error: float

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.coded.values()))


def fit(
    basis: Basis,
    parts: Unrounded,
    goal: Goal,
    steps: Steps,
    estimate: Callable[[Approximation], Estimate],
    measure: Callable[[Approximation], float],
) -> Fit:
    """The best rounding of the parts that meets the goal, or else the one that comes nearest."""

    def coded_at(step: float) -> dict[str, np.ndarray]:
        return {"basis": basis.coded} | parts.round(step).encode()

    @cache
    def estimate_at(step: float) -> Estimate:
        return estimate(Approximation(basis, parts.round(step)))

    def likely_worst(step: float) -> float:
        error, uncertainty = estimate_at(step)
        return correction * (error + CONFIDENCE * uncertainty)

    correction = 1.0
    while True:
        step = goal.find_step(likely_worst, lambda at: sum(map(len, coded_at(at).values())), steps, SLACK)
        rounded, (error, uncertainty) = parts.round(step), estimate_at(step)
        approximation = Approximation(basis, rounded)
        if uncertainty > MOST_UNCERTAINTY * error:
            error = measure(approximation)
        if goal.tolerance is None or error <= goal.tolerance or likely_worst(step) > goal.tolerance:
            return Fit(approximation, {"basis": basis.coded} | rounded.encode(), error)
        correction *= (1 + SLACK) * error / likely_worst(step)
