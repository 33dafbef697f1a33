"""An MMF of the diagonally scaled matrix, as a preconditioner for the true system."""

from __future__ import annotations

from dataclasses import replace
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.sparse import csr_array, diags_array, eye_array, issparse

from distmmf.jobs.job import Job
from distmmf.linalg.operands import SymmetricOperator, as_rows, require_finite_shift
from distmmf.linalg.streaming import Stream, Sums, run_on_matrix
from distmmf.mmf.engine.options import Options
from distmmf.mmf.factorize import factorize_source
from distmmf.mmf.result.factorization import Factorization
from distmmf.sources import Source, ensure_symmetric, open_matrix
from distmmf.sources.protocol import shared_indices
from distmmf.sources.sparse import in_memory
from distmmf.sources.views import View

if TYPE_CHECKING:
    from distributed import Client

DEFAULT_ORDER = 8
DEFAULT_CORE_SIZE = 256
# A diagonal entry this far below the largest of its row says nothing of the row's scale.
_NEGLIGIBLE_DIAGONAL = 1e-12


class Preconditioner(SymmetricOperator):
    """`S |QᵀHQ|⁻¹ S`, with `S (C + shift I) S ≈ QᵀHQ`: positive definite, and near the inverse if `C + shift I` is.

    Attributes
    ----------
    scale : (m,) array
        The diagonal of `S`, which gives the scaled matrix a unit diagonal.
    factorization : Factorization
        The MMF of the scaled matrix.
    """

    def __init__(self, scale: np.ndarray, factorization: Factorization, precision: float) -> None:
        super().__init__(np.float64, factorization.shape)
        self.scale, self.factorization = scale, factorization
        magnitudes = np.abs(factorization.eigenvalues)
        largest = magnitudes.max() or 1.0
        # Inverting an eigenvalue that is only rounding would drown all the others.
        magnitudes[magnitudes <= 16 * precision * largest] = largest
        self._inverse = factorization.with_eigenvalues(1 / magnitudes)

    def _matmat(self, x: Any) -> Any:
        array, relabel = as_rows(x, len(self.scale), self.factorization.labels)
        scale = self.scale if array.ndim == 1 else self.scale[:, None]
        return relabel(scale * (self._inverse @ (scale * array)))


class _Scaled(View):
    """`S (C + shift I) S` for a dense source."""

    def __init__(self, base: Source, scale: np.ndarray, shift: float) -> None:
        super().__init__(base, scale, shift)
        self._scale, self._shift = scale, shift

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        self.base.read(rows, columns, out)
        diagonal = shared_indices(rows, columns)
        out[diagonal - rows.start, diagonal - columns.start] += self._shift
        out *= self._scale[rows, None].astype(self.dtype)
        out *= self._scale[columns].astype(self.dtype)
        return out


def _scaled(source: Source, scale: np.ndarray, shift: float, job: Job) -> Source:
    if not source.is_sparse:
        return _Scaled(source, scale, shift)
    sparse, scaling = in_memory(source), diags_array(scale)
    return sparse.with_matrix(scaling @ (sparse.matrix + shift * eye_array(len(scale))) @ scaling).prepare(
        job
    )


def _row_sizes(numbers: np.ndarray, columns: Any, shift: float) -> Sums:
    """The magnitude of each shifted diagonal entry or, where that is no guide, of its row's largest entry."""
    sizes = np.zeros(columns.shape[0])
    if issparse(columns):
        largest = abs(csr_array(columns.T)).max(axis=1).toarray().ravel()
    else:
        largest = np.maximum(columns.max(axis=0), -columns.min(axis=0))
    diagonal = np.abs(columns.diagonal(-numbers[0]).astype(np.float64) + shift)
    sizes[numbers] = np.where(diagonal > _NEGLIGIBLE_DIAGONAL * largest, diagonal, largest)
    return (sizes,)


def build_preconditioner(source: Source, job: Job, shift: float, options: Options) -> Preconditioner:
    """The preconditioner of a prepared symmetric source."""
    (sizes,) = Stream(source, job).total("Scaling", _row_sizes, shift)
    scale = np.where(sizes > 0, sizes, sizes.max() or 1.0) ** -0.5
    # Scaling can magnify an asymmetry that was only rounding.
    factorization = factorize_source(
        _scaled(source, scale, shift, job), job, replace(options, symmetrize=True)
    )
    return Preconditioner(scale, factorization, float(np.finfo(source.dtype).eps))


def preconditioner(
    source: Any,
    order: int = DEFAULT_ORDER,
    *,
    shift: float = 0.0,
    core_size: int = DEFAULT_CORE_SIZE,
    refine: int = 0,
    seed: int = 0,
    symmetrize: bool = False,
    memory_limit: str | int | None = None,
    scratch: str | PathLike[str] | None = None,
    client: Client | None = None,
    **file_options: Any,
) -> Preconditioner:
    """Scale `C + shift I` to a unit diagonal and factorize it, for the `M=` of SciPy's `cg` or `minres`.

    Parameters
    ----------
    source : matrix
        In any form that `factorize` takes. A sparse one stays sparse.
    shift : float
        Added to the diagonal.
    order, core_size, refine, seed, symmetrize, memory_limit, scratch, client, **file_options
        As for `factorize`. A higher order or a larger core takes longer to build and saves steps.

    Returns
    -------
    Preconditioner
        A symmetric positive definite `LinearOperator` of shape (m, m), even for an indefinite matrix.
    """
    require_finite_shift(shift)
    options = Options(order, core_size, refine=refine, seed=seed)

    def body(prepared: Source, job: Job) -> Preconditioner:
        return build_preconditioner(ensure_symmetric(prepared, job, symmetrize), job, shift, options)

    return run_on_matrix(
        body, open_matrix(source, **file_options), client=client, memory_limit=memory_limit, scratch=scratch
    )
