"""The extreme eigenpairs of the true matrix, of its centred form, or of the inner products behind distances."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from distmmf.answers.ladder import Ladder
from distmmf.answers.matrix import Matrix, driver_memory, require_count, require_tolerance
from distmmf.errors import InputError, NotAccurateEnoughError
from distmmf.jobs.job import Job
from distmmf.linalg.corrections import by_model, by_polynomial, by_rough_solves
from distmmf.linalg.eigensolver import RESOLUTION, Correction, Eigensolver, End, Subspace
from distmmf.linalg.low_rank import LowRank
from distmmf.linalg.streaming import as_one_step, run_on_matrix
from distmmf.linalg.whitening import Diagonal
from distmmf.mmf.engine.options import Options
from distmmf.runtime import require_memory
from distmmf.sources import Source, describe_entry, open_matrix
from distmmf.sources.protocol import shared_indices
from distmmf.sources.symmetry import Symmetrize
from distmmf.sources.views import View
from distmmf.store.folder import Location

if TYPE_CHECKING:
    from distributed import Client

logger = logging.getLogger("distmmf")

DEFAULT_COUNT = 10
MOST_PASSES = 1000
_SKETCH_COLUMNS = 512
_STEPS_WITHOUT_A_FACTOR = 1000


@dataclass(frozen=True, eq=False)
class Eigenpairs:
    """Eigenvalues and eigenvectors. It unpacks as `values, vectors`.

    Attributes
    ----------
    values : (k,) array
        The most extreme first.
    vectors : (m, k) array
        Orthonormal columns, as a DataFrame if the matrix has labels. In each, the largest entry is positive.
    residuals : (k,) array
        `‖Cv − λv‖`. Each value lies within its residual of a true eigenvalue.
    passes : int
        The passes over the matrix.
    """

    values: np.ndarray
    vectors: Any
    residuals: np.ndarray
    passes: int

    @property
    def coordinates(self) -> Any:
        """The vectors times the roots of their values: the rows' places in kernel PCA, or principal coordinates."""
        return self.vectors * np.sqrt(np.maximum(self.values, 0))

    def __iter__(self) -> Iterator[Any]:
        return iter((self.values, self.vectors))

    def __getitem__(self, index: int) -> Any:
        return (self.values, self.vectors)[index]


def eigenpairs(
    source: Any,
    count: int | None = None,
    *,
    smallest: bool | None = None,
    center: bool = False,
    distances: bool = False,
    rtol: float = 1e-6,
    max_passes: int = MOST_PASSES,
    seed: int = 0,
    symmetrize: Symmetrize = False,
    memory_limit: str | int | None = None,
    scratch: Location | None = None,
    client: Client | None = None,
    **file_options: Any,
) -> Eigenpairs:
    """The largest eigenvalues of the *true* matrix, or the smallest, with their eigenvectors.

    Parameters
    ----------
    source : matrix
        In any form that `factorize` takes. A sparse one stays sparse.
    count : int, optional
        How many; by default 10, or all of a smaller matrix's.
    smallest : bool, optional
        Give the smallest. By default, only for what `distmmf.laplacian` gives.
    center : bool
        First subtract the means of the rows and of the columns. For a kernel, this is kernel PCA.
    distances : bool
        The entries are distances d. Centre −d²/2, which gives principal coordinates (classical scaling).
    rtol : float
        Each residual `‖Cv − λv‖` is within this times `|λ|`, or the last eigenvalue's if that is greater.
    max_passes : int
        The most rounds of the solver. Each is one pass over a dense matrix, and several over a sparse one.
    seed, symmetrize, memory_limit, scratch, client, **file_options
        As for `factorize`. With a `scratch` folder, an interrupted call resumes.

    Returns
    -------
    Eigenpairs

    Raises
    ------
    NotAccurateEnoughError
        If `rtol` is not reached. The message gives the residual that was.

    Examples
    --------
    >>> import distmmf
    >>> values, vectors = distmmf.eigenpairs([[2, 1], [1, 2]], 1)
    >>> values.round(6), vectors.round(3).tolist()
    (array([3.]), [[0.707], [0.707]])
    """
    opened = open_matrix(source, **file_options)
    count = min(DEFAULT_COUNT, opened.shape[0]) if count is None else count
    require_count("count", count, opened.shape[0])
    require_count("max_passes", max_passes)
    require_tolerance(rtol)
    seed = Options(seed=seed).seed
    if distances and opened.is_sparse:
        raise InputError(
            f"{opened.name} is sparse, but principal coordinates need the distance of every pair."
        )
    is_smallest = opened.is_laplacian if smallest is None else smallest
    solver = solver_for(opened, count, "smallest" if is_smallest else "largest", rtol)

    def body(prepared: Source, job: Job) -> Eigenpairs:
        matrix = checked_for(solver, prepared, job, symmetrize, seed, distances)
        space = find_eigenpairs(matrix, solver, max_passes, center or distances, opened.is_laplacian)
        values, vectors = space.values[:count], space.vectors(count)
        scale = float(space.norm) or 1.0
        residuals = scale * np.linalg.norm(
            (space.products(count) - values[:, None] * vectors) / scale, axis=1
        )
        return Eigenpairs(values, _with_fixed_signs(vectors).T, residuals, matrix.multiply.passes)

    found = run_on_matrix(body, opened, client=client, memory_limit=memory_limit, scratch=scratch)
    labels = opened.row_labels
    return found if labels is None else replace(found, vectors=pd.DataFrame(found.vectors, labels))


def solver_for(source: Source, count: int, end: End, rtol: float) -> Eigensolver:
    """An eigenvalue below the entries' precision may be only their rounding. Spare vectors pay if products are dear."""
    precision = max(float(np.finfo(source.dtype).eps), RESOLUTION)
    solver = Eigensolver(source.shape[0], count, end, precision, rtol)
    return replace(solver, spare=4) if source.is_sparse else solver


def checked_for(
    solver: Eigensolver,
    prepared: Source,
    job: Job,
    symmetrize: Symmetrize,
    seed: int,
    distances: bool = False,
) -> Matrix:
    """The matrix to give to `find_eigenpairs`. Where that starts from the sketch, the same pass checks the entries."""
    require_memory(solver.nbytes, driver_memory(job), f"Finding {solver.count} eigenvectors", "ask for fewer")
    by_sketch = _starts_from_sketch(prepared, job, solver) and not distances
    matrix = Matrix.checked(prepared, job, symmetrize, seed, by_sketch)
    return Matrix(_HalfSquares(matrix.source), job, seed) if distances else matrix


def _starts_from_sketch(source: Source, job: Job, solver: Eigensolver) -> bool:
    """The sketch shows the eigenvalues of greatest magnitude. It pays where a product reads every entry."""
    has_shortcut = source.is_sparse or source.factor() is not None or source.operator is not None
    fits = solver.nbytes + 3 * source.dtype.itemsize * solver.size * _SKETCH_COLUMNS <= driver_memory(job)
    return fits and not has_shortcut and solver.end != "smallest" and solver.size > 4 * _SKETCH_COLUMNS


def find_eigenpairs(
    matrix: Matrix, solver: Eigensolver, most_passes: int, center: bool = False, is_laplacian: bool = False
) -> Subspace:
    """Run the solver on a matrix, from the best start and with the best corrections that the matrix allows."""
    job, guess = matrix.job, None
    if matrix.thin_width and solver.end != "smallest":
        factor = matrix.thin_factor()
        factor -= factor.mean(axis=0) if center else 0
        guess = (factor @ np.linalg.eigh(factor.T @ factor)[1][:, : -solver.block - 1 : -1]).T
    elif _starts_from_sketch(matrix.source, job, solver):
        model = job.checkpoint("low-rank", lambda: matrix.low_rank(_SKETCH_COLUMNS, center), LowRank)
        chosen = np.flatnonzero((model.values > 0) | (solver.end == "magnitude"))[: solver.block]
        guess, solver = (
            model.vectors[:, chosen].T,
            replace(solver, correct=by_model(model, chosen, solver.end)),
        )
    elif not center:
        solver = replace(solver, correct=_correction(matrix, solver, is_laplacian))

    def advance(space: Subspace) -> Subspace:
        trial = space.trial - space.trial.mean(axis=1, keepdims=True) if center else space.trial
        image = matrix.multiply(trial)
        space = solver.advance(space, image - image.mean(axis=1, keepdims=True) if center else image)
        logger.debug("Pass %d: the relative residual is %.2g", space.passes, space.residual)
        return space

    def is_final(space: Subspace) -> bool:
        return bool(space.passes >= most_passes or not len(space.trial))

    with as_one_step("Finding eigenvectors"):
        space = job.iterate(
            "eigenpairs", lambda: solver.start(matrix.seed, guess), advance, is_final, Subspace
        )
    if not space.residual <= solver.rtol:
        raise NotAccurateEnoughError(
            f"The eigenvectors' relative residual came down to {float(space.residual):.3g} in {space.passes} passes, "
            f"not to {solver.rtol:g}. Their eigenvalues may be close to the next ones; allow more passes or a "
            "larger rtol."
        )
    return space


def _correction(matrix: Matrix, solver: Eigensolver, is_laplacian: bool) -> Correction | None:
    """For the smallest of a semidefinite matrix, its inverse. Else a polynomial, if the products are cheap."""
    end = solver.end
    margin = 1e-9 * matrix.row_sizes(0).max() if end == "smallest" else 0
    if margin and (exact := Ladder(matrix, margin, Options()).exact(solver.block, _STEPS_WITHOUT_A_FACTOR)):
        return lambda found: exact.solve(found.residuals)
    if not matrix.source.is_sparse:
        return None
    # A matrix whose diagonal dominates is semidefinite.
    if margin and (is_laplacian or (2 * matrix.diagonal + margin > abs(matrix.sparse).sum(axis=1)).all()):
        return by_rough_solves(matrix.multiply, Diagonal(matrix.row_sizes(margin)).solve, margin)
    return by_polynomial(matrix.multiply, matrix.size, end)


def _with_fixed_signs(vectors: np.ndarray) -> np.ndarray:
    """Of entries that are the largest but for rounding, the first decides."""
    sizes = np.abs(vectors)
    deciding = (sizes >= 0.999 * sizes.max(axis=1, keepdims=True)).argmax(axis=1)
    return vectors * np.sign(vectors[np.arange(len(vectors)), deciding])[:, None]


class _HalfSquares(View):
    """`−d²/2` for distances d, in float64."""

    def __init__(self, base: Source) -> None:
        super().__init__(base)
        self.dtype, self.is_symmetric = np.dtype(np.float64), True

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        block, own = self.base.read(rows, columns), shared_indices(rows, columns)
        # Distances that come from inner products are off by the root of the rounding.
        slack = np.sqrt(np.finfo(block.dtype).eps) * 8 * block.max(initial=0)
        is_wrong = block < -slack
        is_wrong[own - rows.start, own - columns.start] |= (
            block[own - rows.start, own - columns.start] > slack
        )
        if is_wrong.any():
            row, column = np.argwhere(is_wrong)[0]
            place = describe_entry(self.base, rows.start + row, columns.start + column)
            raise InputError(
                f"{self.name} has {block[row, column]:g} at {place}, but distances are not negative, and are zero "
                "on the diagonal. For similarities, use --center (center=True)."
            )
        np.square(block, out=out, dtype=np.float64)
        out *= -0.5
        return out
