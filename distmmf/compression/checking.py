"""Recompute the error of a compressed matrix on its source."""

from __future__ import annotations

from typing import Any

from distmmf.compression.error import measure_error
from distmmf.compression.result import Compressed
from distmmf.errors import InputError
from distmmf.jobs.job import Job
from distmmf.linalg.streaming import run_on_matrix
from distmmf.sources import Source, ensure_symmetric, open_matrix
from distmmf.sources.symmetry import Symmetrize


def recompute_error(result: Compressed, source: Any, symmetrize: Symmetrize = False, **cluster: Any) -> float:
    """The exact error, relative to the norm that the result has stored. It takes a product for each column."""
    matrix = open_matrix(source)
    if matrix.shape != result.shape:
        raise InputError(
            f"{matrix.name} has {matrix.shape[0]:,} rows, but the result has {result.shape[0]:,}."
        )
    own, given = result.labels, matrix.row_labels
    if own is not None and given is not None and (own.astype(str) != given.astype(str)).any():
        raise InputError(
            f"The rows of {matrix.name} have other labels than the result's, or come in another order."
        )
    approximation, norm = result._approximation, result.norm or 1

    def body(prepared: Source, job: Job) -> float:
        symmetric = ensure_symmetric(prepared, job, symmetrize) if symmetrize else prepared
        return measure_error(symmetric, approximation, norm, job)

    return run_on_matrix(body, matrix, **cluster)
