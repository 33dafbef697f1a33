"""Steps of variational Bayes with momentum, until the bound stops rising.

Each pass scores a belief that lies ahead of the latest one, and the momentum grows with every success. A belief
with a lower bound is dropped, and the momentum with it, so the bound never falls.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from distmmf.ppca.solvers.patterns import measured_redundancy
from distmmf.ppca.solvers.variational import Belief, Expectations, Problem

_STEPS_TO_SETTLE = 4
# While the noise is still falling fast, expansion would discard components that have yet to emerge from it.
_GAIN_TO_EXPAND = 1e-2
# After so many passes the redundancy may only fall.
_PASSES_TO_RAISE = 25
# The redundancy follows its measure only in steps of this ratio, so that the fit can settle.
_LEAST_CHANGE = 1.25


class Ascent(NamedTuple):
    """All that is carried from one pass to the next."""

    latest: np.ndarray
    """A flattened belief, whose bound is at least the last of `bounds`."""
    step: np.ndarray
    """From the belief before it."""
    streak: np.ndarray
    """How many steps in a row were kept."""
    redundancy: np.ndarray
    """See `Gaussian`."""
    bounds: np.ndarray
    """Of every belief that was kept, per observed entry."""
    passes: np.ndarray
    gain: np.ndarray
    """What the last few steps together added to the bound."""
    own_means: np.ndarray = np.empty(0)
    """See `Problem.own_means`."""

    @classmethod
    def start(cls, belief: Belief) -> Ascent:
        zero, nothing = np.asarray(0), np.empty(0)
        return cls(belief.flatten(), nothing, zero, np.asarray(1.0), nothing, zero, np.asarray(np.inf))

    @property
    def measures_redundancy(self) -> bool:
        return bool(self.redundancy > 1 or not self.passes)

    def trial(self, problem: Problem) -> Belief:
        """What the next pass scores."""
        latest = problem.belief(self.latest)
        if not self.streak:
            return latest
        ahead = problem.belief(self.latest + self.streak / (self.streak + 3) * self.step)
        is_valid = np.isfinite(ahead.divergences).all()
        return ahead if is_valid else replace(ahead, covariances=latest.covariances)

    def advance(self, problem: Problem, trial: Belief, bound: float, sums: Expectations) -> Ascent:
        """Take in the pass that scored `trial`."""
        bound, passes = bound / problem.counts.sum(), np.asarray(self.passes + 1)
        if len(self.bounds) and not bound >= self.bounds[-1]:
            # A step without momentum cannot lose, so if one does, only rounding is left to gain.
            gain = self.gain if self.streak else np.asarray(0.0)
            return self._replace(streak=np.asarray(0), passes=passes, gain=gain)
        image = problem.update(trial, sums, expand=bool(self.gain < _GAIN_TO_EXPAND))
        measured = np.asarray(measured_redundancy(sums.contrasts))
        if not self.passes or (passes <= _PASSES_TO_RAISE and measured > _LEAST_CHANGE * self.redundancy):
            # A higher redundancy makes another bound, whose ascent starts here. A lower one only raises it.
            return self.start(image)._replace(redundancy=measured, passes=passes)
        is_lower = measured == 1 or measured * _LEAST_CHANGE < self.redundancy
        latest, redundancy = image.flatten(), measured if is_lower else self.redundancy
        bounds = np.append(self.bounds, bound)
        gain = np.asarray(bound - bounds[-1 - _STEPS_TO_SETTLE] if len(bounds) > _STEPS_TO_SETTLE else np.inf)
        streak, own_means = np.asarray(self.streak + 1), problem.own_means(trial, sums)
        return Ascent(latest, latest - self.latest, streak, redundancy, bounds, passes, gain, own_means)
