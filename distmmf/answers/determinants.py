"""The true log-determinant, by preconditioned stochastic Lanczos quadrature.

With a whitening `F` of `A = C + shift I`, `log det A = log det P + tr log B` for `B = F A Fᵀ`. The first term is
known. For a probe z of random signs, `zᵀ log(B) z` has the mean `tr log B`, and Lanczos' method evaluates it. The
better the preconditioner, the fewer the steps and the less the probes scatter.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from math import ceil, hypot, sqrt
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.linalg import eigh_tridiagonal, eigvalsh_tridiagonal

from distmmf.answers.ladder import Ladder, not_definite
from distmmf.answers.matrix import Matrix, require_count
from distmmf.answers.preconditioning import MMF_CORE_SIZE, MMF_ORDER, Preconditioner
from distmmf.answers.racing import is_too_slow, run_steps
from distmmf.errors import InputError, NotAccurateEnoughError
from distmmf.jobs.job import Job
from distmmf.linalg.linear_solver import BYTES_PER_ENTRY, Iteration
from distmmf.linalg.operands import require_finite_shift
from distmmf.linalg.streaming import as_one_step, run_on_matrix
from distmmf.linalg.whitening import Whitening
from distmmf.mmf.engine.options import Options
from distmmf.sources import Source, open_matrix
from distmmf.sources.protocol import describe_index
from distmmf.sources.symmetry import Symmetrize
from distmmf.store.folder import Location

if TYPE_CHECKING:
    from distributed import Client

DEFAULT_ERROR_PER_ROW = 1e-3
# With fewer, the standard error is itself too uncertain for two of it to cover 95%.
_LEAST_PROBES = 32
_MOST_PROBES_AT_ONCE, _MOST_PROBES = 512, 100_000
# While all Ritz values are positive, no step shrinks a probe's part along an eigenvalue that is not. That part has
# a mean square of 1, so residuals this small in all probes show that there is no such eigenvalue.
_RESIDUAL_THAT_PROVES_DEFINITE = 0.1
_LEAST_EIGENVALUE = 1e-10
_ROUNDING_PER_ROW = 1e-12


@dataclass(frozen=True)
class LogDeterminant:
    """An estimate of `log det(C + shift I)`. `float()` gives its value.

    Attributes
    ----------
    value : float
    standard_error : float
        The truth lies within two of these about 95% of the time. It is zero where an exact factor gave the value.
    probes : int
        The random vectors used.
    passes : int
        The products with the matrix.
    method : str
        The preconditioner that was used.
    """

    value: float
    standard_error: float
    probes: int
    passes: int
    method: str

    def __float__(self) -> float:
        return self.value


def logdet(
    source: Any,
    shift: float = 0.0,
    *,
    standard_error: float | None = None,
    max_steps: int = 5000,
    preconditioner: Preconditioner | None = None,
    seed: int = 0,
    symmetrize: Symmetrize = False,
    memory_limit: str | int | None = None,
    scratch: Location | None = None,
    client: Client | None = None,
    **file_options: Any,
) -> LogDeterminant:
    """The logarithm of the determinant of the *true*, positive definite `C + shift I`, with its standard error.

    Parameters
    ----------
    source : matrix
        In any form that `factorize` takes. A sparse one stays sparse.
    shift : float
        Added to the diagonal.
    standard_error : float, optional
        The most that the result may have; by default 0.001 for each row. Halving it takes four times the probes.
    max_steps : int
        The most Lanczos steps for a probe.
    preconditioner : Preconditioner, optional
        What `distmmf.preconditioner` gave earlier, to use instead of building one.
    seed, symmetrize, memory_limit, scratch, client, **file_options
        As for `distmmf.preconditioner`.

    Returns
    -------
    LogDeterminant

    Raises
    ------
    InputError
        If the matrix is not positive definite.
    NotAccurateEnoughError
        If the standard error is out of reach. The message gives the estimate that was reached.

    Examples
    --------
    >>> import distmmf
    >>> round(distmmf.logdet([[2, 1], [1, 2]]).value, 6)
    1.098612
    """
    opened = open_matrix(source, **file_options)
    require_finite_shift(shift)
    require_count("max_steps", max_steps)
    goal = DEFAULT_ERROR_PER_ROW * opened.shape[0] if standard_error is None else standard_error
    if not isinstance(goal, Real) or not 0 < goal < np.inf:
        raise InputError(f"The standard error must be a positive number, not {goal}.")
    if preconditioner is not None and (
        not isinstance(preconditioner, Preconditioner) or preconditioner.shape != opened.shape
    ):
        raise InputError(
            "The preconditioner must be what distmmf.preconditioner gave for a matrix of this size."
        )
    if opened.is_laplacian and shift <= 0:
        raise not_definite(opened.name, shift, "a Laplacian has an eigenvalue of zero")
    options = Options(MMF_ORDER, MMF_CORE_SIZE, seed=seed)

    def body(prepared: Source, job: Job) -> LogDeterminant:
        matrix = Matrix.checked(prepared, job, symmetrize, seed)
        _refuse_plainly_indefinite(matrix, shift)
        begin = partial(_Quadrature, matrix, shift, float(goal), max_steps)
        with as_one_step("Estimating the determinant"):
            if preconditioner is None:
                found = Ladder(matrix, shift, options, needs_definite=True).climb(begin, _LEAST_PROBES)
            else:
                (found := begin([preconditioner.whitening], is_own=False)).finish(np.inf)
        return found.result()

    return run_on_matrix(body, opened, client=client, memory_limit=memory_limit, scratch=scratch)


def _refuse_plainly_indefinite(matrix: Matrix, shift: float) -> None:
    source = matrix.source
    if source.operator is not None:
        return
    row = int(matrix.diagonal.argmin())
    if (least := matrix.diagonal[row] + shift) <= 0:
        place = describe_index(source.row_labels, row)
        raise not_definite(source.name, shift, f"its diagonal entry in row {place} is {least:.3g}")
    factor = source.factor()
    if shift <= 0 and factor is not None and factor.shape[1] < matrix.size:
        raise not_definite(source.name, shift, f"its rank without the shift is at most {factor.shape[1]:,}")


class _Quadrature:
    """Batches of probes, until their mean is certain enough. Unless it `is_own`, the whitening may be another's."""

    def __init__(
        self,
        matrix: Matrix,
        shift: float,
        goal: float,
        most_steps: int,
        whitenings: list[Whitening],
        is_own: bool = True,
    ) -> None:
        self._matrix, self._shift, self._goal, self._most_steps = matrix, shift, goal, most_steps
        self._whitening, self._is_exact = whitenings[0], is_own and whitenings[0].is_exact
        self._state: Iteration | None = None
        self._samples, self._biases, self._steps = np.empty(0), np.empty(0), 0
        self._seems_singular = False

    def finish(self, patience: float) -> bool:
        cost = self._matrix.multiply.cost
        while wanted := self._probes_wanted():
            if self._state is None and len(self._samples):
                extra_steps = self._steps * cost(wanted) / cost(_LEAST_PROBES)
                if extra_steps > patience or len(self._samples) + wanted > _MOST_PROBES:
                    return False
            self._state = self._state or self._begin(wanted)
            basis = self._whitening.mark, len(self._samples), len(self._state.norms)
            self._state = run_steps(
                self._matrix.job, basis, self._state, self._step, partial(self._is_final, patience)
            )
            if self._is_singular(self._state, range(len(self._state.norms))) or len(self._state.active):
                return False
            self._collect(self._state)
            self._state = None
        return True

    def result(self) -> LogDeterminant:
        if self._seems_singular:
            raise not_definite(
                self._matrix.source.name, self._shift, "an eigenvalue cannot be told from zero"
            )
        if self._state is not None:
            self._collect(self._state)
            raise NotAccurateEnoughError(
                f"The log-determinant had come down to {self._value:.6g} after {self._steps} steps, but had not "
                "settled; allow more steps or give a larger shift."
            )
        if self._error > self._goal:
            raise NotAccurateEnoughError(
                f"The log-determinant is {self._value:.8g} with a standard error of {self._error:.3g}. One of "
                f"{self._goal:.3g} would take more than {_MOST_PROBES:,} probes; ask for a larger one."
            )
        passes = self._matrix.multiply.passes
        return LogDeterminant(self._value, self._error, len(self._samples), passes, self._whitening.method)

    @property
    def _value(self) -> float:
        return self._whitening.logdet + (0.0 if self._is_exact else float(self._samples.mean()))

    @property
    def _error(self) -> float:
        if self._is_exact:
            return 0.0
        scatter = self._samples.std(ddof=1) / sqrt(len(self._samples))
        return hypot(scatter, self._biases.mean(), _ROUNDING_PER_ROW * self._matrix.size)

    def _probes_wanted(self) -> int:
        done = len(self._samples)
        if self._is_exact or (done >= _LEAST_PROBES and self._error <= self._goal):
            return 0
        # The spare ones make it unlikely that a further batch is needed.
        return (
            _LEAST_PROBES - done
            if done < _LEAST_PROBES
            else ceil(done * (1.2 * (self._error / self._goal) ** 2 - 1))
        )

    def _begin(self, wanted: int) -> Iteration:
        matrix = self._matrix
        count = min(wanted, _MOST_PROBES_AT_ONCE, max(1, matrix.memory // (BYTES_PER_ENTRY * matrix.size)))
        random = np.random.default_rng([matrix.seed, len(self._samples), 1])
        probes = 2.0 * random.integers(0, 2, (count, matrix.size), np.int8) - 1
        residual = _RESIDUAL_THAT_PROVES_DEFINITE * min(1, sqrt(self._goal) / 2)
        return Iteration.begin(probes, probes, np.full(count, residual))

    def _step(self, state: Iteration) -> None:
        def multiply(rows: np.ndarray) -> np.ndarray:
            spread = self._whitening.backward(rows)
            return self._whitening.forward(self._matrix.multiply(spread) + self._shift * spread)

        state.step(multiply, np.asarray)

    def _is_final(self, patience: float, state: Iteration) -> bool:
        taken = state.taken
        return (
            not len(state.active)
            or taken >= self._most_steps
            or (taken.bit_count() == 1 and self._is_singular(state, state.active[:1]))
            or is_too_slow(taken, patience, lambda: state.steps_left().max())
        )

    def _is_singular(self, state: Iteration, probes: Any) -> bool:
        """A negative Ritz value proves a negative eigenvalue. A tiny one may be only the whitening's fault."""
        for probe in probes:
            values = eigvalsh_tridiagonal(*state.tridiagonal(probe))
            if values[0] < -_LEAST_EIGENVALUE * abs(values[-1]):
                raise not_definite(self._matrix.source.name, self._shift, "it has a negative eigenvalue")
            self._seems_singular |= bool(values[0] <= _LEAST_EIGENVALUE * values[-1])
        return self._seems_singular

    def _collect(self, state: Iteration) -> None:
        """Gauss quadrature overestimates the logarithm, by less than about the square of CG's residual."""
        rules = (eigh_tridiagonal(*state.tridiagonal(probe)) for probe in range(len(state.norms)))
        samples = [self._matrix.size * vectors[0] ** 2 @ np.log(nodes) for nodes, vectors in rules]
        self._samples = np.r_[self._samples, samples]
        self._biases, self._steps = np.r_[self._biases, state.galerkin_norms() ** 2], state.taken
