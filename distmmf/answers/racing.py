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
from distmmf.linalg.products import COST_WORTH_THREADS
from distmmf.linalg.whitening import Diagonal

_SECONDS_BETWEEN_CHECKPOINTS = 2
# A better preconditioner still leaves some of the steps.
_SAVED_SHARE = 0.7
_STEPS_IN_A_CALL = 16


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
    if taken < max(2, patience / 4):
        return False
    return _SAVED_SHARE * steps_left() > patience * (1 if taken < 2 * patience else 0.5)


class Race:
    """Solves `(C + shift I) x = b` with whichever preconditioner takes the fewest steps.

    Each preconditioner solves the same trial system, and they share each pass over the matrix. The trial is `b`
    itself or, if that has several rows, a random mix of them, which is about as hard as the hardest. The first
    preconditioner is the favourite: unless that is dear, it solves all of `b` in the same passes.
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
        self._matrix, self._shift, self._most_steps = matrix, shift, most_steps
        self._b, self._goals = b, goals
        self._begin(inverses)

    def _begin(self, inverses: Sequence[Inverse]) -> None:
        """The iteration's systems are the trials, one for each preconditioner, and then any rows of `b`."""
        b, goals, cost = self._b, self._goals, self._matrix.multiply.cost
        self._inverses, self._trials = inverses, len(inverses) if len(inverses) > 1 else 0
        if self._trials and len(b) == 1:
            b, goals = b.repeat(self._trials, axis=0), goals.repeat(self._trials)
        elif self._trials:
            weights = np.random.default_rng(self._matrix.seed).standard_normal(len(b))
            carried = len(b) if cost(len(b)) <= 2 * cost(1) else 0
            b = np.vstack([*[weights / goals @ b] * self._trials, b[:carried]])
            goals = np.r_[[np.linalg.norm(weights)] * self._trials, goals[:carried]]
        self._inverse_of_system = [*inverses[: self._trials], *[inverses[0]] * (len(b) - self._trials)]
        self._state = Iteration.begin(b, self._preconditioner(np.arange(len(b)))(b), goals)

    @property
    def winner(self) -> Inverse:
        return self._inverses[self._leader]

    @property
    def solutions(self) -> np.ndarray:
        return self._state.solutions[self._answers]

    @property
    def steps(self) -> int:
        return int(self._state.steps[self._answers].max())

    def finish(self, patience: float) -> bool:
        def is_final(state: Iteration) -> bool:
            return (
                not len(state.active)
                or state.taken >= self._most_steps
                or is_too_slow(state.taken, patience, lambda: self._steps_left(state))
            )

        basis = self._b, [inverse.mark for inverse in self._inverses]
        state = self._state = run_steps(self._matrix.job, basis, self._state, self._stepper(), is_final)
        is_met = state.norms <= state.goals
        if len(is_met[self._answers]):
            return bool(is_met[self._answers].all())
        if not is_met[self._leader] and patience < np.inf:
            return False
        self._begin([self.winner])
        return self.finish(np.inf)

    @property
    def _leader(self) -> int:
        """The preconditioner whose trial has come furthest. Of those that have finished, it is the first."""
        left = np.maximum(self._state.norms, self._state.goals)[: self._trials]
        return int(np.where(np.isnan(left), np.inf, left).argmin()) if self._trials else 0

    @property
    def _answers(self) -> slice:
        """The systems in which the leader solves `b`. There may be none."""
        if len(self._b) == 1:
            return slice(self._leader, self._leader + 1)
        return slice(self._trials, None if self._leader == 0 else 0)

    def _stepper(self) -> Callable[[Iteration], None]:
        """What takes the next step, or the next few where a small sparse matrix has only diagonals to race."""
        multiply, sparse = self._matrix.multiply, self._matrix.multiply.sparse_matrix
        diagonals = np.array(
            [each.inverse for each in self._inverse_of_system[:2] if isinstance(each, Diagonal)]
        )
        is_quick = len(diagonals) == len(self._inverse_of_system) and multiply.cost(2) <= COST_WORTH_THREADS

        def step(state: Iteration) -> None:
            if sparse is not None and is_quick and len(state.active) == len(diagonals):
                most = min(_STEPS_IN_A_CALL, self._most_steps - state.taken)
                multiply.passes += state.take_sparse_steps(sparse, diagonals, self._shift, most)
            else:
                state.step(multiply, self._preconditioner(state.active), self._shift)
            if (is_met := (state.norms <= state.goals)[: self._trials]).any():
                # The race is over. If the favourite has won, its rows of b go on.
                state.active = state.active[(state.active >= self._trials) & is_met[0]]

        return step

    def _steps_left(self, state: Iteration) -> float:
        left, is_trial = state.steps_left(), state.active < self._trials
        return left[is_trial].min() if is_trial.any() else left.max()

    def _preconditioner(self, active: np.ndarray) -> Product:
        favourite, trials = self._inverses[0], active[active < self._trials]

        def precondition(rows: np.ndarray) -> np.ndarray:
            parts = [self._inverses[trial].solve(rows[place, None]) for place, trial in enumerate(trials)]
            return np.vstack(
                [*parts, favourite.solve(rows[len(trials) :])] if len(rows) > len(trials) else parts
            )

        return precondition if len(trials) else favourite.solve
