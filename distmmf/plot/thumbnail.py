"""A matrix of any size, reordered and shrunk to the means of its blocks."""

from typing import Any

import numpy as np
from scipy.sparse import csc_array, issparse

from distmmf.jobs.job import Job
from distmmf.linalg.streaming import ColumnPasses, run_on_matrix
from distmmf.mmf.result.factorization import Factorization
from distmmf.sources import Source, ensure_symmetric
from distmmf.sources.protocol import spans
from distmmf.sources.symmetry import Symmetrize

COLUMNS_AT_ONCE = 32


def averaging(order: np.ndarray, bins: int) -> csc_array:
    """`P` such that `P C Pᵀ` holds the block means of `C[order][:, order]`."""
    bin_of_place = np.arange(len(order)) * bins // len(order)
    return csc_array((1 / np.bincount(bin_of_place)[bin_of_place], (bin_of_place, order)))


def approximation_means(f: Factorization, means: csc_array) -> np.ndarray:
    """`P QᵀHQ Pᵀ`, from one product for each bin."""
    strips = spans(means.shape[0], COLUMNS_AT_ONCE)
    return np.hstack([means @ (f @ means[strip].T.toarray(order="C")) for strip in strips])


def source_means(source: Source, means: csc_array, symmetrize: Symmetrize, **cluster: Any) -> np.ndarray:
    """`P C Pᵀ`, in one pass on the workers."""

    def body(prepared: Source, job: Job) -> np.ndarray:
        if symmetrize:
            prepared = ensure_symmetric(prepared, job, symmetrize)
        return ColumnPasses(prepared, job).total("Averaging blocks", _means_of_columns, means)[0]

    return run_on_matrix(body, source, **cluster)


def _means_of_columns(numbers: np.ndarray, columns: Any, means: csc_array) -> tuple[np.ndarray]:
    # In the columns' own precision, or SciPy would copy them.
    share = means.astype(columns.dtype) @ columns @ means[:, numbers].T
    return (share.toarray() if issparse(share) else share,)
