"""Parts of the matrix, and the error, as the sketch alone has them. `y` and `w` are the same rows of `QY` and `QW`."""

from __future__ import annotations

import numpy as np
from scipy.linalg.lapack import dtrtri

from distmmf.jobs.job import Job
from distmmf.kernels.apply.rotate import rotate_rows
from distmmf.mmf.engine.random_matrix import (
    HELD_OUT,
    HELD_OUT_COLUMNS,
    SEARCH_COLUMNS,
    held_out_entries,
    random_entries,
)
from distmmf.mmf.engine.sketch import Sketch
from distmmf.mmf.result.factorization import Factorization
from distmmf.runtime import workspace
from distmmf.sources.passes import Strip, StripPasses

RIDGE = 1e-13
"""This keeps `w wᵀ` invertible if two rows of `W` are the same, as they are once in a million branches."""


def branch_blocks(y: np.ndarray, w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A branch's block `A` and the Gram matrix `G` of its rows, from their searched columns."""
    size = len(y)
    both = np.concatenate([y, w], out=workspace((2 * size, SEARCH_COLUMNS), np.float64))
    products = both @ both.T
    return _regress(products[:size, :size], products[size:, :size], products[size:, size:])


def unrotated_branch_blocks(y: np.ndarray, seed: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same for rows that no level has rotated. Their `w` is still sparse, which saves most of the work."""
    by_column = workspace((SEARCH_COLUMNS, len(y)), np.float64)
    by_column[:] = y.T
    cross, overlaps = np.zeros((2, len(y), len(y)))
    places, weights = (entries.T[:-1, :, None] for entries in random_entries(seed, rows))
    for place, weight in zip(places, weights, strict=True):
        cross += weight * by_column[place[:, 0]]
        first, second = np.nonzero(place == place.T)
        overlaps[first, second] += weight[first, 0] * weight[second, 0]
    return _regress(by_column.T @ by_column, cross, overlaps)


def _regress(squares: np.ndarray, cross: np.ndarray, overlaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`A` and `G` from `y yᵀ`, `w yᵀ` and `w wᵀ`.

    `Â = y wᵀ(w wᵀ)⁻¹` is the regression of `y` on `w`. What it leaves of `y` stands for the columns outside the
    branch. Some of those have leaked into `Â`, and the remainder's weight makes up for that.
    """
    size, columns = len(squares), SEARCH_COLUMNS
    overlaps.flat[:: size + 1] += RIDGE
    whitener = dtrtri(np.linalg.cholesky(overlaps).T)[0]
    explained = whitener.T @ cross
    fitted = whitener @ explained
    weight = columns * (columns - 2 * size) / (columns - size) ** 2
    gram = fitted.T @ fitted + weight * (squares - explained.T @ explained)
    return (fitted + fitted.T) / 2, gram


def fit_block(y: np.ndarray, w: np.ndarray) -> np.ndarray:
    """The symmetric `T` of least `‖y − T w‖`. It is good for up to half as many rows as there are columns."""
    y, w = y.astype(np.float64, copy=False), w.astype(np.float64, copy=False)
    values, vectors = np.linalg.eigh(w @ w.T)
    cross = vectors.T @ (y @ w.T) @ vectors
    block = vectors @ ((cross + cross.T) / np.maximum(values + values[:, None], 1e-6)) @ vectors.T
    return (block + block.T) / 2


def _held_out_error(
    sketch: Sketch,
    tuples: np.ndarray,
    rotations: np.ndarray,
    diagonal: np.ndarray,
    core_indices: np.ndarray,
    core: np.ndarray,
    job: Job,
) -> tuple[np.ndarray, float]:
    """The squares of each row of `QC − HQ` on the held-out columns, and the standard error of their sum."""
    y, w = workspace((2, sketch.values.shape[0], HELD_OUT_COLUMNS), sketch.values.dtype)
    passes = StripPasses(job, sketch.values, length=4096)
    for run, part in zip(passes.spans, passes.stream("Estimating the error", _held_out_columns), strict=True):
        y[run] = part
    places, signs = held_out_entries(sketch.seed, len(w))
    w.fill(0)
    w[np.arange(len(w)), places] = signs
    for side in (y, w):
        rotate_rows(side, np.array(tuples), rotations.astype(y.dtype))
    y[core_indices] -= core @ w[core_indices]
    by_row = np.zeros((len(y), 1), y.dtype)
    by_row[tuples[:, 0], 0] = diagonal
    y -= np.multiply(w, by_row, out=w)
    np.square(y, out=y)
    deviation = y.sum(axis=0, dtype=float).std(ddof=1) * np.sqrt(HELD_OUT_COLUMNS)
    return y.sum(axis=1).astype(np.float64), float(deviation)


def with_held_out_error(f: Factorization, sketch: Sketch, job: Job) -> Factorization:
    """The factorization with levels' errors that sum to the held-out estimate, and that estimate's standard error."""
    diagonal, core = (np.ldexp(part, -sketch.exponent) for part in (f.wavelet_diagonal, f.core))
    squares, deviation = _held_out_error(sketch, f.tuples, f.rotations, diagonal, f.core_indices, core, job)
    squared_norm = float(sketch.survey.squares.sum()) or 1
    total, errors = squares.sum() / squared_norm, np.array(f.level_errors)
    # The trunk's errors stay those of its stored matrix, so that truncating it keeps them true.
    first = f.levels if f.trunk is None else f.trunk.first_level
    if not (first and errors[first:].sum() < total):
        first = f.levels
    errors[:first] = shared_out(total - errors[first:].sum(), errors[:first])
    standard_error = deviation / squared_norm / (2 * np.sqrt(total) or 1)
    return f.replace(level_errors=errors, info={**f.info, "standard_error": float(standard_error)})


def shared_out(total: float, weights: np.ndarray) -> np.ndarray:
    """Share an error among levels in proportion to their estimates, or equally if those are all zero."""
    return total * (
        weights / weights.sum() if weights.any() else np.full(len(weights), 1 / max(len(weights), 1))
    )


def _held_out_columns(strip: Strip) -> np.ndarray:
    return strip.read(HELD_OUT).copy()
