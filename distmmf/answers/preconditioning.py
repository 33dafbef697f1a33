"""A preconditioner for the true system, chosen by trial."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from distmmf.answers.ladder import Ladder
from distmmf.answers.matrix import Matrix
from distmmf.answers.racing import Race
from distmmf.jobs.job import Job
from distmmf.linalg.operands import SymmetricOperator, as_rows, require_finite_shift
from distmmf.linalg.streaming import as_one_step, run_on_matrix
from distmmf.linalg.whitening import Whitening
from distmmf.mmf.engine.options import Options
from distmmf.sources import Source, open_matrix
from distmmf.sources.symmetry import Symmetrize
from distmmf.store.folder import Location

if TYPE_CHECKING:
    from distributed import Client

MMF_ORDER = 8
MMF_CORE_SIZE = 256
_EXPECTED_SOLVES = 100
_TRIAL_RESIDUAL = 1e-8
_LONGEST_TRIAL, _LONGEST_SPARSE_TRIAL = 200, 2000


class Preconditioner(SymmetricOperator):
    """A positive definite operator that is near the inverse of `C + shift I`, if that is positive definite.

    Attributes
    ----------
    method : str
        What it is made of, such as "low rank and MMF".
    rank : int
        Of its low-rank part.
    """

    def __init__(self, whitening: Whitening, size: int, labels: np.ndarray | None) -> None:
        super().__init__(np.float64, (size, size))
        self.whitening, self.labels = whitening, labels
        self.method, self.rank = whitening.method, whitening.rank

    def _matmat(self, x: Any) -> Any:
        array, relabel = as_rows(x, self.shape[0], self.labels)
        if array.dtype.kind == "c":
            return relabel(self._matmat(array.real) + 1j * self._matmat(array.imag))
        rows = array.reshape(len(array), -1).T.astype(np.float64, copy=False)
        return relabel(self.whitening.solve(rows).T.reshape(array.shape))

    def __repr__(self) -> str:
        return f"<Preconditioner of {self.shape[0]:,} rows: {self.method}>"


def preconditioner(
    source: Any,
    order: int = MMF_ORDER,
    *,
    shift: float = 0.0,
    core_size: int = MMF_CORE_SIZE,
    refine: int = 0,
    seed: int = 0,
    symmetrize: Symmetrize = False,
    memory_limit: str | int | None = None,
    scratch: Location | None = None,
    client: Client | None = None,
    **file_options: Any,
) -> Preconditioner:
    """An approximate inverse of `C + shift I`, for `distmmf.solve`, or for the `M=` of SciPy's `cg` or `minres`.

    For a dense matrix it is a low-rank part, plus a sparse factor or an MMF with couplings of the remainder. For a
    sparse one it is a complete or incomplete Cholesky factor, or an MMF. Those that are worth building race on a
    random right-hand side against the low-rank part alone, the diagonal and no preconditioner. The winner is returned.

    Parameters
    ----------
    source : matrix
        In any form that `factorize` takes. A sparse one stays sparse.
    shift : float
        Added to the diagonal.
    order, core_size, refine
        Of a sparse matrix's MMF, as for `factorize`. A higher order or a larger core saves steps.
    seed, symmetrize, memory_limit, scratch, client, **file_options
        As for `factorize`. With a `scratch` folder, an interrupted call resumes.

    Returns
    -------
    Preconditioner
        A symmetric positive definite `LinearOperator` of shape (m, m), even for an indefinite matrix.
    """
    require_finite_shift(shift)
    options = Options(order, core_size, refine=refine, seed=seed)
    opened = open_matrix(source, **file_options)

    def body(prepared: Source, job: Job) -> Any:
        matrix = Matrix.checked(prepared, job, symmetrize, seed)
        b = np.random.default_rng(seed).standard_normal((1, matrix.size))
        most_steps = _LONGEST_SPARSE_TRIAL if prepared.is_sparse else _LONGEST_TRIAL
        race = partial(Race, matrix, shift, b, _TRIAL_RESIDUAL * np.linalg.norm(b, axis=1), most_steps)
        with as_one_step("Preconditioning"):
            return Ladder(matrix, shift, options, is_kept=True).climb(race, 1, _EXPECTED_SOLVES).winner

    winner = run_on_matrix(body, opened, client=client, memory_limit=memory_limit, scratch=scratch)
    return Preconditioner(winner, opened.shape[0], opened.row_labels)
