"""Solve the true system `(C + shift I) x = b`, streaming the matrix once a step."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike
from scipy.sparse.linalg import LinearOperator

from distmmf.answers.preconditioning import DEFAULT_CORE_SIZE, DEFAULT_ORDER, build_preconditioner
from distmmf.errors import InputError, NotAccurateEnoughError
from distmmf.jobs.job import Job
from distmmf.linalg.iterative import Product, minimal_residual
from distmmf.linalg.operands import as_rows, require_finite_shift
from distmmf.linalg.streaming import as_one_step, multiplier, run_on_matrix
from distmmf.mmf.engine.options import Options
from distmmf.sources import Source, ensure_symmetric, open_matrix

if TYPE_CHECKING:
    from distributed import Client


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
        The iterations taken, each one product with the matrix.
    """

    x: Any
    residual: float
    steps: int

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
    order: int = DEFAULT_ORDER,
    core_size: int = DEFAULT_CORE_SIZE,
    refine: int = 0,
    seed: int = 0,
    symmetrize: bool = False,
    memory_limit: str | int | None = None,
    scratch: str | PathLike[str] | None = None,
    client: Client | None = None,
    **file_options: Any,
) -> Solution:
    """Solve the *true* system `(C + shift I) x = b` by MINRES, preconditioned with an MMF.

    The matrix may be indefinite. `Factorization.solve`, by contrast, solves only the approximation.

    Parameters
    ----------
    source : matrix
        In any form that `factorize` takes. A sparse one stays sparse.
    b : (m,) or (m, n) array
        All columns share each pass over the matrix. A pandas object is matched to the matrix's labels.
    shift : float
        Added to the diagonal.
    rtol : float
        The relative residual to reach.
    max_steps : int
        The most iterations to take.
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
    """
    opened = open_matrix(source, **file_options)
    given, relabel = as_rows(b, opened.shape[0], opened.row_labels)
    require_finite_shift(shift)
    options = Options(order, core_size, refine=refine, seed=seed)
    if given.dtype.kind == "c":
        raise InputError("The right-hand side is complex; give its two parts as two columns.")
    if not np.isfinite(given).all():
        raise InputError(
            f"The right-hand side has NaN or infinity in row {np.argwhere(~np.isfinite(given))[0, 0]}."
        )
    if not 0 < rtol < 1:
        raise InputError(f"rtol must lie between 0 and 1, not {rtol}.")
    if not isinstance(max_steps, Integral) or max_steps < 1:
        raise InputError(f"max_steps must be a whole number from 1 up, not {max_steps}.")
    if preconditioner is not None and preconditioner.shape != opened.shape:
        raise InputError(
            f"The preconditioner's shape is {preconditioner.shape}, but the matrix's is {opened.shape}."
        )

    def body(prepared: Source, job: Job) -> Solution:
        symmetric, inverse = ensure_symmetric(prepared, job, symmetrize), preconditioner
        if inverse is None:
            inverse = build_preconditioner(symmetric, job, shift, options)
        multiply = multiplier(symmetric, job, "Solving")
        columns = given.reshape(len(given), -1).astype(np.float64)
        with as_one_step("Solving"):
            x, residual, steps = _iterate(
                lambda x: multiply(x) + shift * x, inverse.dot, columns, rtol, max_steps
            )
        return Solution(relabel(x.reshape(given.shape)), residual, steps)

    return run_on_matrix(body, opened, client=client, memory_limit=memory_limit, scratch=scratch)


def _iterate(
    multiply: Product, precondition: Product, b: np.ndarray, rtol: float, max_steps: int
) -> tuple[np.ndarray, float, int]:
    """The residual that MINRES carries along drifts from the true one, so it starts again from that."""
    largest = np.abs(b).max(axis=0)
    largest[largest == 0] = 1
    b = b / largest
    norms = np.maximum(np.linalg.norm(b, axis=0), 1)
    x, remainder, steps = np.zeros_like(b), b, 0
    best = np.inf
    while not (residual := float((np.linalg.norm(remainder, axis=0) / norms).max(initial=0))) <= rtol:
        if steps >= max_steps or not residual < best / 2:
            cause = "the system may be singular, or too ill-conditioned for that rtol; give a shift or a larger rtol"
            if steps >= max_steps:
                cause = "unless the system is singular, allow more steps or raise the order or the core size"
            reached = f"{min(best, residual):.3g} in {steps} steps"
            raise NotAccurateEnoughError(
                f"The relative residual came down to {reached}, not to {rtol:g}: {cause}."
            )
        best = residual
        with np.errstate(all="ignore"):
            correction, taken = minimal_residual(
                multiply, precondition, remainder, rtol * norms / 2, max_steps - steps
            )
            x, steps = x + correction, steps + taken
            remainder = b - multiply(x)
    return x * largest, residual, steps
