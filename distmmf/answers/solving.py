"""Solve the true system `(C + shift I) x = b`, streaming the matrix once a step."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike
from scipy.sparse.linalg import LinearOperator

from distmmf.answers.ladder import Ladder
from distmmf.answers.matrix import Matrix, require_count, require_tolerance
from distmmf.answers.preconditioning import MMF_CORE_SIZE, MMF_ORDER
from distmmf.answers.racing import Inverse, Race
from distmmf.errors import InputError, NotAccurateEnoughError
from distmmf.jobs.job import Job
from distmmf.linalg.linear_solver import BYTES_PER_ENTRY
from distmmf.linalg.operands import as_real_rows, require_finite_shift
from distmmf.linalg.streaming import as_one_step, run_on_matrix
from distmmf.mmf.engine.options import Options
from distmmf.sources import Source, open_matrix
from distmmf.sources.symmetry import Symmetrize
from distmmf.store.folder import Location

if TYPE_CHECKING:
    from distributed import Client

_MOST_COLUMNS_AT_ONCE = 512
# The residual that the iteration carries along differs from the true one by rounding.
_MARGIN = 0.98


@dataclass(frozen=True, eq=False)
class Solution:
    """A solution of the true system. NumPy takes it for `x`.

    Attributes
    ----------
    x : (m,) or (m, n) array
        Of `b`'s shape, and labelled if `b` was.
    residual : float
        `‖b − (C + shift I) x‖ / ‖b‖`, from a last product with the matrix itself; the largest over the columns.
    steps : int
        The iterations that gave `x`, each one product with the matrix.
    passes : int
        All products with the matrix: also those that checked it and `x`, and tried weaker preconditioners.
    method : str
        The preconditioner that was used.
    """

    x: Any
    residual: float
    steps: int
    passes: int
    method: str

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.x, dtype, copy=copy)


def solve(
    source: Any,
    b: Any,
    shift: float = 0.0,
    *,
    rtol: float = 1e-8,
    max_steps: int = 5000,
    preconditioner: LinearOperator | None = None,
    order: int = MMF_ORDER,
    core_size: int = MMF_CORE_SIZE,
    refine: int = 0,
    seed: int = 0,
    symmetrize: Symmetrize = False,
    memory_limit: str | int | None = None,
    scratch: Location | None = None,
    client: Client | None = None,
    **file_options: Any,
) -> Solution:
    """Solve the *true* system `(C + shift I) x = b` by MINRES, with as good a preconditioner as pays.

    The matrix may be indefinite. `Factorization.solve`, by contrast, solves only the approximation.

    Parameters
    ----------
    source : matrix
        In any form that `factorize` takes. A sparse one stays sparse.
    b : (m,) or (m, n) array
        The columns share each pass over the matrix. A pandas object is matched to the matrix's rows by its index.
    shift : float
        Added to the diagonal.
    rtol : float
        The relative residual to reach.
    max_steps : int
        The most iterations to take with one preconditioner.
    preconditioner : LinearOperator, optional
        A positive definite one to use, such as `distmmf.preconditioner` gave earlier, instead of building it.
    order, core_size, refine, seed, symmetrize, memory_limit, scratch, client, **file_options
        As for `distmmf.preconditioner`.

    Returns
    -------
    Solution

    Raises
    ------
    NotAccurateEnoughError
        If `rtol` is not reached. The message gives the residual that was.

    Examples
    --------
    >>> import distmmf
    >>> distmmf.solve([[2, 1], [1, 2]], [4, 5]).x.round(6)
    array([1., 2.])
    """
    opened = open_matrix(source, **file_options)
    rows, as_given = as_real_rows(b, opened.shape[0], opened.row_labels, "right-hand side")
    require_finite_shift(shift)
    require_tolerance(rtol)
    require_count("max_steps", max_steps)
    options = Options(order, core_size, refine=refine, seed=seed)
    if preconditioner is not None and preconditioner.shape != opened.shape:
        raise InputError(
            f"The preconditioner's shape is {preconditioner.shape}, but the matrix's is {opened.shape}."
        )

    given = None if preconditioner is None else _Given(preconditioner)

    def body(prepared: Source, job: Job) -> Solution:
        matrix = Matrix.checked(prepared, job, symmetrize, seed)
        solver = _Solver(matrix, shift, rtol, max_steps, options, given)
        with as_one_step("Solving"):
            x = solver.solve(rows)
        method = solver.inverse.method if solver.inverse else "none"
        return Solution(x, solver.residual, solver.steps, matrix.multiply.passes, method)

    found = run_on_matrix(body, opened, client=client, memory_limit=memory_limit, scratch=scratch)
    return replace(found, x=as_given(found.x))


class _Given:
    """A user's preconditioner. It is part of the job's identity, so it needs no mark of its own."""

    mark = "given"

    def __init__(self, operator: LinearOperator) -> None:
        self._operator, self.method = operator, getattr(operator, "method", "given")

    def solve(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(self._operator @ x.T, np.float64).T


@dataclass
class _Solver:
    """Solves for batches of right-hand sides. The first batch chooses the preconditioner."""

    matrix: Matrix
    shift: float
    rtol: float
    max_steps: int
    options: Options
    inverse: Inverse | None
    residual: float = 0.0
    steps: int = 0

    def solve(self, b: np.ndarray) -> np.ndarray:
        x, largest = np.zeros_like(b), np.abs(b).max(axis=1)
        nonzero = np.flatnonzero(largest)
        most = min(_MOST_COLUMNS_AT_ONCE, max(1, self.matrix.memory // (BYTES_PER_ENTRY * self.matrix.size)))
        batches = -(-len(nonzero) // most)
        for batch in np.array_split(nonzero, batches) if batches else ():
            scale = largest[batch, None]
            x[batch] = scale * self._solve_batch(b[batch] / scale, batches)
        return x

    def _solve_batch(self, b: np.ndarray, batches: int) -> np.ndarray:
        """The residual that MINRES carries along drifts from the true one, so it starts again from that."""
        norms = np.linalg.norm(b, axis=1)
        x, remainder, steps, best = np.zeros_like(b), b, 0, 1.0
        while True:
            race = self._race(remainder, _MARGIN * self.rtol * norms, self.max_steps - steps, batches)
            with np.errstate(all="ignore"):
                x, steps = x + race.solutions, steps + race.steps
                remainder = b - self.matrix.multiply(x) - self.shift * x
                residual = float((np.linalg.norm(remainder, axis=1) / norms).max())
            if residual <= self.rtol:
                self.residual, self.steps = max(self.residual, residual), max(self.steps, steps)
                return x
            if steps >= self.max_steps or not residual < best / 2:
                raise self._failure(min(best, residual), steps)
            best = residual

    def _race(self, b: np.ndarray, goals: np.ndarray, most_steps: int, batches: int) -> Race:
        begin = partial(Race, self.matrix, self.shift, b, goals, most_steps)
        with np.errstate(all="ignore"):
            if self.inverse is None:
                race = Ladder(self.matrix, self.shift, self.options).climb(begin, len(b), batches)
            else:
                (race := begin([self.inverse])).finish(np.inf)
        self.inverse = race.winner
        return race

    def _failure(self, residual: float, steps: int) -> NotAccurateEnoughError:
        cause = (
            "the system may be singular, or too ill-conditioned for that rtol; give a shift or a larger rtol"
        )
        if steps >= self.max_steps:
            cause = "unless the system is singular, allow more steps or give a larger shift"
        return NotAccurateEnoughError(
            f"The relative residual came down to {residual:.3g} in {steps} steps, not to {self.rtol:g}: {cause}."
        )
