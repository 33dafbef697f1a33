"""Find the step at which measured parts just meet the goal."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from distmmf.compression.approximation import Approximation
from distmmf.compression.basis import Basis
from distmmf.compression.error import DenseGauge, Estimate, SparseGauge
from distmmf.compression.goal import Goal, StepRange
from distmmf.compression.rounding import Unrounded

SLACK = 0.008
"""The share of the tolerance, or of the bytes, that may go unused."""
CONFIDENCE = 3.5
"""Standard errors by which an estimate must stay below the tolerance."""


@dataclass(frozen=True)
class Fit:
    """A finished compression."""

    approximation: Approximation
    coded: dict[str, np.ndarray]
    error: float

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.coded.values()))


def fit(basis: Basis, parts: Unrounded, goal: Goal, steps: StepRange, gauge: DenseGauge | SparseGauge) -> Fit:
    """The best rounding of the parts that meets the goal, or else the one that comes nearest."""
    rounded_at = lru_cache(maxsize=1)(parts.round)

    @lru_cache(maxsize=1)
    def coded_at(step: float) -> dict[str, np.ndarray]:
        return {"basis": basis.coded} | rounded_at(step).encode()

    @cache
    def estimate_at(step: float) -> Estimate:
        return gauge.estimate(Approximation(basis, rounded_at(step)))

    def likely_worst(step: float) -> float:
        estimate = estimate_at(step)
        return correction * (estimate.value + CONFIDENCE * estimate.standard_error)

    correction = 1.0
    while True:
        step = goal.find_step(likely_worst, lambda at: sum(map(len, coded_at(at).values())), steps, SLACK)
        approximation = Approximation(basis, rounded_at(step))
        error = gauge.confirm(approximation, estimate_at(step))
        if goal.tolerance is None or error <= goal.tolerance or likely_worst(step) > goal.tolerance:
            return Fit(approximation, coded_at(step), error)
        correction *= (1 + SLACK) * error / likely_worst(step)
