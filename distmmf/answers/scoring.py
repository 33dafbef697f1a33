"""Scores that rank a matrix's rows as features: what an MMF cannot explain of each, and statistical leverage."""

from __future__ import annotations

import logging
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from distmmf.answers.eigenvectors import MOST_PASSES, checked_for, find_eigenpairs, solver_for
from distmmf.answers.matrix import require_count
from distmmf.errors import InputError
from distmmf.jobs.job import Job
from distmmf.jobs.records import Arrays
from distmmf.linalg.streaming import ColumnPasses, run_on_matrix
from distmmf.mmf.graph.hierarchy import hierarchy
from distmmf.mmf.refine.residual import ScaledLevels, missed_by_column, tile_bytes, unit_scale
from distmmf.mmf.result.factorization import Factorization
from distmmf.mmf.result.opening import as_mmf
from distmmf.sources import Source, ensure_symmetric, open_matrix
from distmmf.sources.symmetry import Symmetrize

if TYPE_CHECKING:
    from distributed import Client

logger = logging.getLogger("distmmf")

_LEVERAGE_RESIDUAL = 1e-9


def scores(
    factorization: Factorization | str | PathLike[str],
    source: Any,
    *,
    symmetrize: Symmetrize = False,
    memory_limit: str | int | None = None,
    scratch: str | PathLike[str] | None = None,
    client: Client | None = None,
    **file_options: Any,
) -> pd.Series:
    """Each row's MMF score `‖(C − QᵀHQ)[i, :]‖`, exactly, in one pass over the matrix on the workers.

    Parameters
    ----------
    factorization : Factorization, or the path or URL of its store
    source : matrix
        The matrix `C` that was factorized, in any form that `factorize` takes.
    symmetrize, memory_limit, scratch, client, **file_options
        As for `factorize`.

    Returns
    -------
    pandas.Series of shape (m,)
        Indexed by the rows' labels, or by their numbers. A high score marks a row that the others do not explain.
    """
    f = as_mmf(factorization)
    opened = open_matrix(source, **file_options)
    require_same_rows(f, opened)

    def body(prepared: Source, job: Job) -> np.ndarray:
        if symmetrize:
            prepared = ensure_symmetric(prepared, job, symmetrize)
        scale = unit_scale(f.norm)
        levels = ScaledLevels(np.array(f.tuples), np.array(f.rotations), f.shape[0], scale)
        diagonal = np.zeros(f.shape[0])
        diagonal[f.tuples[:, 0]] = f.wavelet_diagonal * scale
        # Sparse columns that are close in the hierarchy meet the same few levels.
        passes = ColumnPasses(
            prepared, job, tile_bytes(f.shape[0], f.order, f.core_size), lambda: hierarchy(f).order
        )
        squares = np.empty(f.shape[0])
        for part in passes.map("Scoring", _own_squares, levels, diagonal, f.core * scale):
            squares[part["numbers"]] = part["squares"]
        error = np.sqrt(squares.sum()) / (f.norm * scale or 1)
        if not is_as_stated(error, f, prepared):
            # Only now is a second pass worth its cost: it names a NaN or a missing triangle.
            ensure_symmetric(prepared, job, False)
            logger.warning(
                "%s is not the matrix that was factorized: the relative error on it is %.4g, not %.4g.",
                *(opened.name, error, f.relative_error),
            )
        return np.sqrt(squares) / scale

    values = run_on_matrix(body, opened, client=client, memory_limit=memory_limit, scratch=scratch)
    return pd.Series(values, opened.row_labels if f.labels is None else f.labels, name="mmf_score")


def is_as_stated(error: float, f: Factorization, source: Source) -> bool:
    """Whether a relative error on a source is the factorization's own, which after an insert may be an estimate."""
    rounding = 1e-3 if source.dtype == np.float32 else 1e-6
    return abs(error - f.relative_error) <= 0.01 * f.relative_error + rounding + 5 * f.standard_error


def _own_squares(numbers: np.ndarray, columns: Any, *approximation: Any) -> Arrays:
    return {"numbers": numbers, "squares": missed_by_column(numbers, columns, *approximation)[0][numbers]}


def require_same_rows(f: Factorization, source: Source) -> None:
    """Refuse a matrix of another size, or with other labels."""
    if source.shape != f.shape:
        raise InputError(
            f"{source.name} has {source.shape[0]:,} rows, but the factorization has {f.shape[0]:,}; "
            "give the matrix that was factorized."
        )
    if f.labels is None or source.row_labels is None:
        return
    given, expected = source.row_labels.astype(str), f.labels.astype(str)
    if len(different := np.flatnonzero(given != expected)):
        row = different[0]
        raise InputError(
            f"Row {row} of {source.name} is {str(given[row])!r}, but the factorization's is "
            f"{str(expected[row])!r}; give the same rows in the same order."
        )


def leverage_scores(
    source: Any,
    rank: int = 10,
    *,
    seed: int = 0,
    symmetrize: Symmetrize = False,
    memory_limit: str | int | None = None,
    scratch: str | PathLike[str] | None = None,
    client: Client | None = None,
    **file_options: Any,
) -> pd.Series:
    """Each row's statistical leverage: its squared norm in the matrix's `rank` leading eigenvectors.

    The eigenvectors are the true matrix's, found in repeated passes over it on the workers.

    Parameters
    ----------
    source : matrix
        In any form that `factorize` takes.
    rank : int
        How many eigenvectors, by the magnitude of their eigenvalues. Those of eigenvalue zero are left out.
    seed, symmetrize, memory_limit, scratch, client, **file_options
        As for `factorize`.

    Returns
    -------
    pandas.Series of shape (m,)
        Between 0 and 1, and summing to the rank. Indexed by the rows' labels, or by their numbers.
    """
    opened = open_matrix(source, **file_options)
    size = opened.shape[0]
    require_count("rank", rank, size)
    solver = solver_for(opened, rank, "magnitude", _LEVERAGE_RESIDUAL)

    def body(prepared: Source, job: Job) -> np.ndarray:
        matrix = checked_for(solver, prepared, job, symmetrize, seed)
        space = find_eigenpairs(matrix, solver, MOST_PASSES)
        values, vectors = space.values, space.vectors(rank).T
        sizes, rounding = np.abs(values), 8 * np.finfo(prepared.dtype).eps * abs(values[0])
        nonzero = sizes[:rank] > rounding
        if (
            nonzero.all()
            and rank < size
            and sizes[rank - 1] - sizes[rank] <= max(rounding, 1e-9 * sizes[rank])
        ):
            logger.warning(
                "Eigenvalues %d and %d of %s are equal in magnitude, so its leverage scores at rank %d depend on "
                "the seed; choose another rank.",
                *(rank, rank + 1, opened.name, rank),
            )
        if not nonzero.all():
            logger.info("%s has rank %d, so its leverage scores sum to that.", opened.name, nonzero.sum())
        return (vectors[:, nonzero] ** 2).sum(axis=1)

    values = run_on_matrix(body, opened, client=client, memory_limit=memory_limit, scratch=scratch)
    return pd.Series(values, opened.row_labels, name="leverage")


def pick_features(scores: Any, count: int, *, sample: bool = False, seed: int = 0) -> np.ndarray:
    """Choose features by either kind of score.

    Parameters
    ----------
    scores : pandas.Series or array of shape (m,)
    count : int
        How many to choose.
    sample : bool
        Draw without replacement, with chances in proportion to the scores, instead of taking the highest.
    seed : int
        For the draws.

    Returns
    -------
    ndarray of shape (count,)
        Their labels (for an array, their numbers), in the order chosen.
    """
    series = pd.Series(scores, dtype=float)
    require_count("count", count, len(series))
    values = series.to_numpy()
    if not (valid := np.isfinite(values) & (values >= 0)).all():
        raise InputError(f"Scores must be finite and not negative, but number {valid.argmin()} is not.")
    if not sample:
        return series.index.to_numpy()[np.argsort(-values, kind="stable")[:count]]
    # A race of exponential clocks gives the same order as successive draws. Zero scores come last, at random.
    clocks = np.random.default_rng(seed).exponential(size=len(values))
    return series.index.to_numpy()[np.lexsort((clocks, -values / clocks))[:count]]
