"""What the user asks of a compression, and the search for the step that meets it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import exp, log
from numbers import Integral, Real

import numpy as np

from distmmf.errors import InputError
from distmmf.runtime import parse_bytes
from distmmf.sources import Source

DEFAULT_TOLERANCE = 0.01
LEAST_ERRORS = {"float16": 1e-3, "float32": 1e-6, "float64": 1e-12}
"""Below these, a result would spend its bytes on the rounding of the input and of the arithmetic."""
_MISSED = 1e30
_MOST_TRIES = 40
_LONGEST_STRIDE = log(64)


@dataclass(frozen=True)
class Goal:
    """The fewest bytes for a relative error, or the least error for some bytes."""

    tolerance: float | None
    max_bytes: float | None
    least_error: float
    """The input's precision."""

    @classmethod
    def of(cls, matrix: Source, tolerance: float | None, max_bytes: str | int | None) -> Goal:
        """Check the user's arguments."""
        precision = min(
            str(matrix.stored_dtype), matrix.dtype.name, key=lambda name: -LEAST_ERRORS.get(name, 0)
        )
        if max_bytes is not None:
            if tolerance is not None:
                raise InputError("Give a tolerance or max_bytes, not both.")
            return cls(None, _checked_bytes(max_bytes), LEAST_ERRORS[precision])
        tolerance = DEFAULT_TOLERANCE if tolerance is None else tolerance
        if not isinstance(tolerance, Real) or not 0 <= float(tolerance) < 1:
            raise InputError(f"tolerance is a relative error between 0 and 1, not {tolerance!r}.")
        goal = cls(float(tolerance), None, 0.0)
        return goal.limited_to(
            LEAST_ERRORS[precision], f"the precision of {matrix.name}, which is {precision}"
        )

    def limited_to(self, least_error: float, cause: str) -> Goal:
        """The goal for an input that cannot be matched more closely than this; or a refusal."""
        if self.tolerance is not None and self.tolerance < least_error:
            raise InputError(
                f"The tolerance {self.tolerance:g} is below {cause}. "
                f"A tolerance of {rounded_up(least_error):g} can be reached."
            )
        return Goal(self.tolerance, self.max_bytes, max(self.least_error, least_error))

    def is_met(self, error: float, nbytes: float) -> bool:
        return nbytes <= self.max_bytes if self.max_bytes is not None else error <= (self.tolerance or 0)

    def cost(self, error: float, nbytes: float) -> float:
        """Of two results, the one that costs less is better. Whatever meets the goal beats whatever does not."""
        if self.max_bytes is None:
            return nbytes if self.is_met(error, nbytes) else _MISSED * error
        if not self.is_met(error, nbytes):
            return _MISSED * nbytes
        return error if error > self.least_error else self.least_error * nbytes / self.max_bytes

    def shortfall(self, error: float, nbytes: float) -> float:
        """About how many times finer a step should be, to reach the tolerance or to use the bytes."""
        if self.max_bytes is None:
            return (error / (self.tolerance or 1)) ** 1.5
        return (0.95 * self.max_bytes / nbytes) ** 3 if error > self.least_error else 1.0

    def find_step(
        self,
        error_at: Callable[[float], float],
        bytes_at: Callable[[float], float],
        steps: StepRange,
        slack: float,
    ) -> float:
        """The best step that meets the goal, to within the share `slack`; or else the one that comes nearest."""
        if self.max_bytes is not None:
            return steps.finest_within(bytes_at, self.max_bytes, slack)
        return steps.coarsest_within(error_at, self.tolerance or 0, slack)


@dataclass(frozen=True)
class StepRange:
    """A range of steps, and a guess at which a search begins."""

    finest: float
    guess: float
    coarsest: float

    def coarsest_within(self, rising: Callable[[float], float], limit: float, slack: float) -> float:
        return self._search(rising, limit, slack, 1)

    def finest_within(self, falling: Callable[[float], float], limit: float, slack: float) -> float:
        return self._search(falling, limit, slack, -1)

    def _search(self, function: Callable[[float], float], limit: float, slack: float, sign: int) -> float:
        """Secants in logarithms, where errors and bytes are nearly straight lines. Both may also jump."""
        steps = {sign * log(step): step for step in (self.finest, self.coarsest)}
        low, high = min(steps), max(steps)
        x, slope = float(np.clip(sign * log(self.guess), low, high)), 0.6
        good = bad = last = None
        for _ in range(_MOST_TRIES):
            value = function(steps.setdefault(x, exp(sign * x)))
            excess = log(max(value / limit, 1e-2)) + slack / 2
            good, bad = ((x, excess), bad) if value <= limit else (good, (x, excess))
            if (x == high or excess >= -slack / 2) if value <= limit else x == low:
                break
            if good and bad:
                if bad[0] - good[0] < slack / 4:
                    break
                x = good[0] + (bad[0] - good[0]) * min(max(good[1] / (good[1] - bad[1]), 0.1), 0.9)
                continue
            if last:
                slope = min(max((excess - last[1]) / (x - last[0]), slope / 4), 2)
            last, stride = (x, excess), min(max(-excess / slope, -_LONGEST_STRIDE), _LONGEST_STRIDE)
            x = min(max(x + stride, low), high)
        return steps[good[0] if good else low]


def step_range(norm: float, entries: float, least_error: float, guess: float) -> StepRange:
    """From the step that would round all `entries` to within the least error, to one that leaves nothing."""
    finest = max(least_error * np.sqrt(6 / entries), 2.0**-53)
    return StepRange(finest * norm, guess, 2 * norm)


def rounded_up(error: float) -> float:
    """To two digits, for a message that names a tolerance to try."""
    unit = 10.0 ** (np.floor(np.log10(error)) - 1)
    return float(f"{np.ceil(error / unit - 1e-9) * unit:.2g}")


def _checked_bytes(max_bytes: str | int) -> int:
    is_number = isinstance(max_bytes, Integral | float) and not isinstance(max_bytes, bool)
    if not isinstance(max_bytes, str) and not (is_number and 1 <= max_bytes < np.inf):
        raise InputError(f"max_bytes is a size such as 50_000_000 or '50MB', not {max_bytes!r}.")
    return parse_bytes(max_bytes)
