"""Choose the number of components, and fit that many."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np

from distmmf.ppca.model import ModelSolution, Outcome
from distmmf.ppca.plan import most_components_with_gaps
from distmmf.ppca.solvers.held_out import HeldOut
from distmmf.ppca.solvers.methods import Solver
from distmmf.runtime.native import single_threaded_blas

log = logging.getLogger("distmmf")

FitWith = Callable[[int], ModelSolution]

_FIRST_COUNT = 4
_ALWAYS_SEARCHED = 16
_AFFORDABLE_STEP = 3e8
# More components must lower the held-out error by this share, or the gain is put down to chance.
_LEAST_IMPROVEMENT = 0.002
_MISSES_TO_STOP = 3


# Between passes the matrices are small, and the thread pools of NumPy and SciPy only hinder each other.
@single_threaded_blas()
def find_solution(solver: Solver) -> ModelSolution:
    """The solution that the request asks for."""
    wanted, exact = solver.request.n_components, solver.exact

    # A search ends on one of its last few fits, and each may be large.
    @lru_cache(maxsize=3)
    def fit(count: int) -> ModelSolution:
        log.info("Trying %d components", count)
        return solver.fit(count)

    if isinstance(wanted, int):
        solution = solver.fit(wanted)
    elif wanted == "held-out":
        solution = solver.fit(_by_held_out_entries(solver))
    elif exact and solver.request.isotropic and not solver.is_variational:
        if isinstance(wanted, float):
            solution = solver.fit(min(exact.count_for_fraction(wanted), solver.most))
        else:
            solution = solver.fit(exact.count_by_evidence(solver.samples, solver.width))
    elif isinstance(wanted, float):
        solution = fit(_by_share(solver, fit, wanted))
    else:
        solution = fit((_by_bound if solver.is_variational else _by_schwarz)(solver, fit))
    if (supported := solution.supported) < len(solution.axes):
        log.warning(
            "The data support %d of the %d components; the rest have next to no loadings",
            supported,
            len(solution.axes),
        )
    return solver.scored(solution)


def _by_share(solver: Solver, fit: FitWith, wanted: float) -> int:
    def is_enough(count: int) -> bool:
        solution = fit(count)
        lacking = (wanted - solution.explained_share) * solution.total_variance
        # Once a component has vanished, each further one holds only as much noise as that one does.
        to_come = (solver.most - count) * solution.explained_variance[-1]
        return lacking <= 0 or (solution.supported < count and lacking > to_come)

    count = _first_that(is_enough, solver.most)
    return count if fit(count).explained_share >= wanted else max(fit(count).supported, 1)


def _by_schwarz(solver: Solver, fit: FitWith) -> int:
    outcome: Callable[[int], Outcome] = cache(lambda count: fit(count).outcome)

    def is_enough(count: int) -> bool:
        if outcome(count).floored_features == solver.width:
            return True
        gain = solver.samples * (outcome(count + 1).log_likelihood - outcome(count).log_likelihood)
        return gain < (solver.width - count) / 2 * np.log(max(solver.samples, solver.width))

    return _first_that(is_enough, solver.most)


def _by_bound(solver: Solver, fit: FitWith) -> int:
    """Offer more components until some vanish. Then drop those that do not pay for their share of the prior."""
    most = _most_searched(solver)
    count = min(_FIRST_COUNT, most)
    while fit(count).supported == count < most and fit(count).outcome.floored_features < solver.width:
        count = min(2 * count, most)
    count = max(fit(count).supported, 1)
    while count > 1:
        gain = fit(count).outcome.log_likelihood - fit(count - 1).outcome.log_likelihood
        if solver.samples * gain > (count + 2) / 2 * np.log(solver.width):
            break
        count -= 1
    _say_if_cut_short(solver, count, most)
    return count


def _by_held_out_entries(solver: Solver) -> int:
    """Climb a ladder of counts until the error stops falling, then look between the rungs beside the best."""
    trial, errors = HeldOut(solver), dict[int, float]()

    def best_after(count: int) -> int:
        log.info("Trying %d components", count)
        errors[count] = trial.error(count)
        log.info("With %d components, the held-out entries are missed by %.6g", count, errors[count])
        least = min(errors.values())
        return min(each for each, error in errors.items() if error <= least * (1 + _LEAST_IMPROVEMENT))

    most = min(trial.solver.most, _most_searched(solver))
    count = best = best_after(1)
    while count < most and errors[count] < np.inf and sum(each > best for each in errors) < _MISSES_TO_STOP:
        best = best_after(count := min(most, count + max(1, count // 2)))
    while True:
        below = max((each for each in errors if each < best), default=best)
        above = min((each for each in errors if each > best), default=best)
        if not (between := sorted({(below + best + 1) // 2, (best + above) // 2} - errors.keys())):
            _say_if_cut_short(solver, best, most)
            return best
        best = best_after(between[0])


def _most_searched(solver: Solver) -> int:
    """A step of variational Bayes costs q³ for each feature, which outgrows the pass as q nears n."""
    if not solver.is_variational:
        return solver.most
    rows = solver.rows()
    fitting = most_components_with_gaps(rows.source, rows.job.runner.memory)
    affordable = int(np.cbrt(_AFFORDABLE_STEP / solver.width))
    return min(solver.most, fitting, max(_ALWAYS_SEARCHED, affordable, solver.samples // 8))


def _say_if_cut_short(solver: Solver, count: int, most: int) -> None:
    if count == most < solver.most:
        log.warning("The search ended at %d components, and more may help; give a count to try them", count)


def _first_that(holds: Callable[[int], bool], most: int) -> int:
    """The least count from 1 at which a costly condition begins to hold, or `most`; small ones first."""
    failed, count = 0, 1
    while count < most and not holds(count):
        failed, count = count, min(2 * count, most)
    while count - failed > 1:
        middle = (failed + count) // 2
        failed, count = (failed, middle) if holds(middle) else (middle, count)
    return count
