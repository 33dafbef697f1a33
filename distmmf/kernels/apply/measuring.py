"""Rotate a panel of columns `J`, `R = Q C[:, J]`, and sum what its wavelets' rows say of `QCQᵀ`.

The diagonal entry of a wavelet `a` is `Σ_j R[a, j] Q[a, j]`, so the same columns of `Q` are formed beside `R`. They
are sparse, and a mask for each row tells which blocks of eight columns can hold an entry.
"""

from typing import NamedTuple

import numpy as np

from distmmf.kernels.apply.rotate import apply_any_order, apply_quadruples, tuple_size
from distmmf.kernels.jit import inlined, strict_kernel
from distmmf.kernels.lanes import (
    lane_count,
    load,
    lowest_bit,
    multiply_add,
    prefetch,
    store,
    sum_lanes,
    widen,
    zeros,
)

BLOCK = 8
ROWS_AHEAD = 10
"""The levels need the panel's rows in no regular order, so each row is asked for in advance."""


class Slab(NamedTuple):
    """The columns of a panel that are rotated together."""

    left: int
    width: int
    top: int
    """The rows above this one count as zero, and are not read."""
    diagonal_row: int
    """The row in which the first column meets the matrix's diagonal."""
    keeps_wavelets: bool
    """Whether the wavelets' rows go back into the panel. The rows that never retire always do."""


class Pool(NamedTuple):
    """A slab's rows while they are active. Its width is a multiple of 32, up to 512."""

    rotated: np.ndarray
    """(slots, width) of `R`, in the panel's dtype."""
    basis: np.ndarray
    """(slots + order, width) of `Q`, in float64 and zero between slabs. Its columns are in the order of `columns`."""
    columns: np.ndarray
    """(width,): the slab's columns as their own rows enter the pool, so that related ones share a block."""
    rows: np.ndarray
    """(slots, 2): the row in each slot, or -1; and its mask."""


@strict_kernel
def measure_slab(
    panel: np.ndarray,
    slab: Slab,
    pool: Pool,
    arrivals: np.ndarray,
    slots: np.ndarray,
    rotations: np.ndarray,
    exact_rotations: np.ndarray,
    diagonal: np.ndarray,
    scratch: np.ndarray | None,
) -> float:
    """Rotate a slab, add its share to each level's `diagonal` entry, and return the squares of its wavelets' rows.

    `slots` and `arrivals` are a `Schedule`'s. `rotations` are in the panel's dtype, and `exact_rotations` in
    float64. `scratch` is that of `apply_any_order`, or None up to order 4.
    """
    rotated, basis, columns, rows = pool
    squares, arrived, column_count = 0.0, 0, 0
    for level in range(len(slots)):
        while arrived < len(arrivals) and arrivals[arrived, 0] == level:
            row, slot = arrivals[arrived, 1], arrivals[arrived, 2]
            _take(panel, slab, row, arrivals[min(arrived + ROWS_AHEAD, len(arrivals) - 1), 1], rotated, slot)
            rows[slot, 0], rows[slot, 1] = row, 0
            if 0 <= row - slab.diagonal_row < slab.width:
                basis[slot, column_count], rows[slot, 1] = 1.0, 1 << (column_count // BLOCK)
                columns[column_count] = row - slab.diagonal_row
                column_count += 1
            arrived += 1
        # Numba compiles only the side of this test that applies.
        if scratch is None:
            apply_quadruples(rotated, slots[level : level + 1], rotations[level : level + 1], False)
        else:
            apply_any_order(rotated, slots[level : level + 1], rotations[level : level + 1], False, scratch)
        wavelet = slots[level, 0]
        diagonal[level] += _rotate_basis(pool, slots, exact_rotations, level)
        squares += _squares(pool, wavelet)
        if slab.keeps_wavelets:
            _put_back(panel, slab, rows[wavelet, 0], rotated, wavelet)
        rows[wavelet, 0] = -1
    for slot in range(len(rows)):
        if rows[slot, 0] >= 0:
            _put_back(panel, slab, rows[slot, 0], rotated, slot)
            for j in range(0, basis.shape[1], BLOCK):
                store(basis, slot * basis.shape[1] + j, BLOCK, zeros(basis))
    return squares


@inlined
def _take(panel: np.ndarray, slab: Slab, row: int, later_row: int, rotated: np.ndarray, slot: int) -> None:
    stride, lanes = rotated.shape[1], lane_count(panel)
    for j in range(0, slab.width if later_row >= slab.top else 0, lanes):
        prefetch(panel, later_row * panel.shape[1] + slab.left + j)
    start, width = row * panel.shape[1] + slab.left, slab.width if row >= slab.top else 0
    for j in range(0, stride, lanes):
        entries = load(panel, start + j, width - j) if j < width else zeros(panel)
        store(rotated, slot * stride + j, lanes, entries)


@inlined
def _put_back(panel: np.ndarray, slab: Slab, row: int, rotated: np.ndarray, slot: int) -> None:
    start, lanes = row * panel.shape[1] + slab.left, lane_count(panel)
    for j in range(0, slab.width, lanes):
        store(panel, start + j, slab.width - j, load(rotated, slot * rotated.shape[1] + j, lanes))


@inlined
def _rotate_basis(pool: Pool, slots: np.ndarray, rotations: np.ndarray, level: int) -> float:
    """Apply a level to `Q`. Return the product of the wavelet's rows of `Q` and `R`, and clear that of `Q`."""
    rotated, basis, columns, rows = pool
    size, stride, spare, mask = tuple_size(slots, level), basis.shape[1], len(rows), 0
    for a in range(size):
        mask |= rows[slots[level, a], 1]
    for a in range(size):
        rows[slots[level, a], 1] = mask
    wavelet, product = slots[level, 0], 0.0
    while mask:
        j = BLOCK * lowest_bit(mask)
        mask &= mask - 1
        for b in range(size):
            store(basis, spare * stride + b * BLOCK, BLOCK, load(basis, slots[level, b] * stride + j, BLOCK))
        for a in range(size):
            total = zeros(basis)
            for b in range(size):
                before = load(basis, spare * stride + b * BLOCK, BLOCK)
                total = multiply_add(rotations[level, a, b], before, total)
            store(basis, slots[level, a] * stride + j, BLOCK, total)
        for column in range(j, j + BLOCK):
            product += basis[wavelet, column] * rotated[wavelet, columns[column]]
        store(basis, wavelet * stride + j, BLOCK, zeros(basis))
    return product


@inlined
def _squares(pool: Pool, slot: int) -> float:
    """The squares of a row of `R`. They are summed in float64, as a dominant diagonal may be subtracted."""
    rotated, start = pool.rotated, slot * pool.rotated.shape[1]
    a = b = c = d = zeros(pool.basis)
    for j in range(start, start + rotated.shape[1], 4 * BLOCK):
        w, x = widen(rotated, j), widen(rotated, j + BLOCK)
        y, z = widen(rotated, j + 2 * BLOCK), widen(rotated, j + 3 * BLOCK)
        a, b, c, d = (
            multiply_add(w, w, a),
            multiply_add(x, x, b),
            multiply_add(y, y, c),
            multiply_add(z, z, d),
        )
    return sum_lanes(multiply_add(1.0, multiply_add(1.0, a, b), multiply_add(1.0, c, d)))
