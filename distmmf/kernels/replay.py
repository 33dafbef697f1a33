"""Run a sketch through standing levels, and refit those whose rows have changed.

The pool of a `Schedule` holds rows of `Y` and `W` side by side.
"""

from typing import NamedTuple

import numpy as np

from distmmf.kernels.apply.rotate import apply_levels, tuple_size
from distmmf.kernels.jit import inner_kernel, strict_kernel
from distmmf.kernels.lanes import lane_count, load, multiply_add, sum_lanes, zeros
from distmmf.kernels.search.level import polish_wavelet
from distmmf.kernels.search.small_rotations import smallest_rotation

LEAST_GAIN = 0.98
"""A refit that lowers a level's error by less than this is fitting the sketch's noise."""
FITS = 2
"""A wavelet and its diagonal entry are fitted in turn, so many times."""


class SketchRows(NamedTuple):
    """All rows of `Y`, and the columns and values of the same rows of `W`."""

    y: np.ndarray
    columns: np.ndarray
    values: np.ndarray


class ReplayScratch(NamedTuple):
    """Scratch for a tuple of k rows."""

    residuals: np.ndarray
    """(k, searched columns), float64."""
    squares: np.ndarray
    """(4, k + 1, k), float64."""
    turn: np.ndarray
    """(1, k, k), in the pool's dtype."""
    lanes: np.ndarray
    """The scratch of `apply_levels`."""


@strict_kernel
def load_row(sketch: SketchRows, row: int, target: np.ndarray) -> None:
    """Fill a slot with a row of `Y`, then the same row of `W`."""
    width, y = sketch.y.shape[1], sketch.y[row]
    for j in range(width):
        target[j] = y[j]
    w = target[width:]
    for j in range(width):
        w[j] = 0
    for a in range(sketch.columns.shape[1]):
        w[sketch.columns[row, a]] = sketch.values[row, a]


@strict_kernel
def replay_levels(
    sketch: SketchRows,
    tuples: np.ndarray,
    slots: np.ndarray,
    rotations: np.ndarray,
    pool: np.ndarray,
    is_loaded: np.ndarray,
    is_changed: np.ndarray,
    diagonal: np.ndarray,
    errors: np.ndarray,
    work: ReplayScratch,
) -> None:
    """Apply the levels, whose `slots` are their tuples' in the pool, and fit each one's `diagonal` and error.

    A level with a member that `is_changed` has its rotation refitted, which changes its other members.
    """
    for level in range(len(tuples)):
        size, disturbed, own = tuple_size(tuples, level), False, slots[level : level + 1]
        for a in range(size):
            row = tuples[level, a]
            disturbed |= is_changed[row]
            if not is_loaded[row]:
                load_row(sketch, row, pool[own[0, a]])
                is_loaded[row] = True
        _turn(pool, own, rotations[level], work)
        diagonal[level], errors[level] = _fit_diagonal(pool, own[0, 0], work.residuals)
        if disturbed:
            for a in range(size):
                is_changed[tuples[level, a]] = True
            for _ in range(FITS):
                if not _refit(pool, own, size, diagonal[level], rotations[level], work):
                    break
                diagonal[level], errors[level] = _fit_diagonal(pool, own[0, 0], work.residuals)


@inner_kernel
def _turn(pool: np.ndarray, slots: np.ndarray, rotation: np.ndarray, work: ReplayScratch) -> None:
    for a in range(rotation.shape[1]):
        for b in range(rotation.shape[1]):
            work.turn[0, a, b] = rotation[a, b]
    apply_levels(pool, slots, work.turn, np.bool_(False), work.lanes)


@inner_kernel
def _inner(array: np.ndarray, first: int, second: int, length: int) -> float:
    """The inner product of the runs at two positions, whose length is a multiple of 32."""
    even, odd, lanes = zeros(array), zeros(array), lane_count(array)
    for j in range(0, length, 2 * lanes):
        even = multiply_add(load(array, first + j, lanes), load(array, second + j, lanes), even)
        odd = multiply_add(load(array, first + j + lanes, lanes), load(array, second + j + lanes, lanes), odd)
    return float(sum_lanes(even)) + float(sum_lanes(odd))


@inner_kernel
def _subtract(both: np.ndarray, diagonal: float, residual: np.ndarray) -> None:
    w = both[len(both) // 2 :]
    for j in range(len(residual)):
        residual[j] = both[j] - diagonal * w[j]


@inner_kernel
def _fit_diagonal(pool: np.ndarray, slot: int, residuals: np.ndarray) -> tuple[float, float]:
    """The `λ` of least `‖y − λw‖²` in a slot, and that error."""
    y, length = slot * pool.shape[1], residuals.shape[1]
    w = y + pool.shape[1] // 2
    diagonal = _inner(pool, y, w, length) / max(_inner(pool, w, w, length), 1e-30)
    _subtract(pool[slot], diagonal, residuals[0])
    return diagonal, _inner(residuals, 0, 0, length)


@inner_kernel
def _refit(
    pool: np.ndarray, slots: np.ndarray, size: int, diagonal: float, rotation: np.ndarray, work: ReplayScratch
) -> bool:
    """Turn a level's rotated rows by the least angle to a better wavelet, if there is one."""
    residuals, length = work.residuals, work.residuals.shape[1]
    gram, nothing, turn, spare = work.squares[0], work.squares[1], work.squares[2], work.squares[3]
    wavelet = turn[rotation.shape[1]]
    for a in range(size):
        if a:
            _subtract(pool[slots[0, a]], diagonal, residuals[a])
        wavelet[a] = a == 0
        for b in range(a + 1):
            gram[a, b] = gram[b, a] = _inner(residuals, a * length, b * length, length)
    if not polish_wavelet(nothing, gram, wavelet, size, spare) < LEAST_GAIN * 2 * gram[0, 0]:
        return False
    smallest_rotation(wavelet, size, turn)
    _turn(pool, slots, turn, work)
    for b in range(size):
        for a in range(size):
            wavelet[a] = rotation[a, b]
        for a in range(size):
            total = 0.0
            for c in range(size):
                total += turn[a, c] * wavelet[c]
            rotation[a, b] = total
    return True
