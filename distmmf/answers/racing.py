"""Iterations that are saved as they go, give up when they would take too long, and race their preconditioners."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from distmmf.answers.matrix import Matrix
from distmmf.jobs.identity import digest_of
from distmmf.jobs.job import Job
from distmmf.linalg.linear_solver import Iteration, Product

_SECONDS_BETWEEN_CHECKPOINTS = 2
# A better preconditioner still leaves some of the steps.
_SAVED_SHARE = 0.7


class Inverse(Protocol):
    """What a solve needs of a preconditioner."""

    method: str

    @property
    def mark(self) -> str: ...

    def solve(self, x: np.ndarray) -> np.ndarray: ...


def run_steps(
    job: Job,
    basis: object,
    iteration: Iteration,
    step: Callable[[Iteration], None],
    is_final: Callable[[Iteration], bool],
) -> Iteration:
    """Take steps until the iteration is final, with a checkpoint every few seconds.

    A job that resumes with other memory may build other preconditioners, so checkpoints are named after their `basis`.
    """

    def advance(state: Iteration) -> Iteration:
        deadline = time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS
        step(state)
        while time.monotonic() < deadline and not is_final(state):
            step(state)
        return state

    return job.iterate(f"steps-{digest_of(basis)}", lambda: iteration, advance, is_final, Iteration)


def is_too_slow(taken: int, patience: float, steps_left: Callable[[], float]) -> bool:
    """Whether to build a better preconditioner, which costs `patience` steps. Early forecasts are not trusted."""
    if taken < max(2, patience / 4) or taken % (1 + taken // 16):
        return False
    return _SAVED_SHARE * steps_left() > patience * (1 if taken < 2 * patience else 0.5)


class Race:
    """Solves `(C + shift I) x = b` with the first preconditioner, while its rivals try the first row of `b`.

    They share each pass over the matrix. A rival that finishes first takes over, so no rival would have needed
    fewer steps.
    """

    def __init__(
        self,
        matrix: Matrix,
        shift: float,
        b: np.ndarray,
        goals: np.ndarray,
        most_steps: int,
        inverses: Sequence[Inverse],
    ) -> None:
        self._matrix, self._shift, self._b, self._goals, self._most_steps = (
            matrix,
            shift,
            b,
            goals,
            most_steps,
        )
        self._begin(inverses)

    def _begin(self, inverses: Sequence[Inverse]) -> None:
        self._inverses, count = inverses, len(self._b)
        rows = np.r_[np.arange(count), np.zeros(len(inverses) - 1, int)]
        b = self._b[rows]
        self._state = Iteration.begin(b, self._preconditioner(np.arange(len(b)))(b), self._goals[rows])

    @property
    def winner(self) -> Inverse:
        return self._inverses[self._leader]

    @property
    def solutions(self) -> np.ndarray:
        return self._state.solutions[self._rows]

    @property
    def steps(self) -> int:
        return int(self._state.steps[self._rows].max())

    def finish(self, patience: float) -> bool:
        def is_final(state: Iteration) -> bool:
            taken = state.taken
            return (
                not len(state.active)
                or taken >= self._most_steps
                or is_too_slow(taken, patience, lambda: self._steps_left(state))
            )

        basis = self._b, [inverse.mark for inverse in self._inverses]
        self._state = run_steps(self._matrix.job, basis, self._state, self._step, is_final)
        if len(self._state.active):
            return False
        if len(self._b) > 1 and (rival := self._finished_rival(self._state)) and not self._has_met_goals():
            self._begin([self._inverses[rival]])
            return self.finish(patience)
        return self._has_met_goals()

    def _has_met_goals(self) -> bool:
        return bool((self._state.norms[self._rows] <= self._goals).all())

    @property
    def _leader(self) -> int:
        is_settled = len(self._b) > 1 or self._state.norms[0] <= self._goals[0]
        return 0 if is_settled else self._finished_rival(self._state)

    @property
    def _rows(self) -> slice:
        return slice(self._leader, self._leader + len(self._b))

    def _finished_rival(self, state: Iteration) -> int:
        """Its place among the preconditioners, or zero if there is none."""
        finished = np.flatnonzero(state.norms[len(self._b) :] <= self._goals[0])
        return int(finished[0]) + 1 if len(finished) else 0

    def _step(self, state: Iteration) -> None:
        state.step(self._matrix.multiply, self._preconditioner(state.active), self._shift)
        if len(self._inverses) == 1:
            return
        count = len(self._b)
        if state.norms[0] <= state.goals[0]:
            state.active = state.active[state.active < count]
        elif self._finished_rival(state):
            state.active = state.active[state.active < count]
            # The other right-hand sides would have to start again, which pays only if they are far from done.
            if count == 1 or state.steps_left().max(initial=0) > state.taken:
                state.active = state.active[:0]

    def _steps_left(self, state: Iteration) -> float:
        left, is_own = state.steps_left(), state.active < len(self._b)
        return min(left[is_own].max() if is_own.any() else np.inf, left[~is_own].min(initial=np.inf))

    def _preconditioner(self, active: np.ndarray) -> Product:
        if active[-1] < len(self._b):
            return self._inverses[0].solve
        own = int(np.searchsorted(active, len(self._b)))
        rivals = [self._inverses[system - len(self._b) + 1] for system in active[own:]]

        def precondition(rows: np.ndarray) -> np.ndarray:
            others = (rival.solve(row[None]) for rival, row in zip(rivals, rows[own:], strict=True))
            return np.vstack([self._inverses[0].solve(rows[:own]) if own else rows[:0], *others])

        return precondition
