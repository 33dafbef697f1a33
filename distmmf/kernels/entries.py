"""Sparse rows as lists of entries. A branch's come sorted by column, with its rows numbered from 0."""

import numpy as np

from distmmf.kernels.apply.rotate import apply_levels, rotation_scratch
from distmmf.kernels.jit import kernel, strict_kernel
from distmmf.kernels.links import keep_strongest

ENTRY = np.dtype([("row", np.int32), ("column", np.int32), ("value", np.float64)])
BIN_SHIFT = 50
BINS = 1 << (63 - BIN_SHIFT)
"""A value's bin is its exponent and the first two bits of its mantissa."""


@kernel
def sort_entries(entries: np.ndarray, keys: np.ndarray, buckets: int) -> tuple[np.ndarray, np.ndarray]:
    """A stable counting sort. Returns the entries, and where each key's begin and the last one's end."""
    edges, result = np.zeros(buckets + 2, np.int64), np.empty_like(entries)
    for key in keys:
        edges[key + 2] += 1
    for bucket in range(buckets):
        edges[bucket + 2] += edges[bucket + 1]
    for i in range(len(keys)):
        result[edges[keys[i] + 1]] = entries[i]
        edges[keys[i] + 1] += 1
    return result, edges[:-1]


@strict_kernel
def find_strongest(
    pointers: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    first_row: int,
    neighbours: np.ndarray,
    strengths: np.ndarray,
) -> None:
    """Fill in the strongest entries beside the diagonal of some CSR rows, and their squares."""
    for row in range(len(neighbours)):
        weakest = 0.0
        for i in range(pointers[row], pointers[row + 1]):
            if values[i] * values[i] > weakest and columns[i] != first_row + row:
                weakest = keep_strongest(neighbours[row], strengths[row], columns[i], values[i] * values[i])


@strict_kernel
def add_gram_outside(
    entries: np.ndarray, place_of: np.ndarray, first_place: int, block: np.ndarray, gram: np.ndarray
) -> None:
    """Put the entries in the branch's own columns into `block`, and add the others' Gram matrix to `gram`."""
    run = 0
    for i in range(len(entries)):
        entry = entries[i]
        place = place_of[entry.column] - first_place
        if 0 <= place < len(block):
            block[entry.row, place] = entry.value
            continue
        if entries[run].column != entry.column:
            run = i
        row = gram[entry.row]
        for other in range(run, i):
            row[entries[other].row] += 2 * entry.value * entries[other].value
        row[entry.row] += entry.value * entry.value


@kernel
def rotate_entries(
    entries: np.ndarray,
    tuples: np.ndarray,
    rotations: np.ndarray,
    new_row: np.ndarray,
    column_branch: np.ndarray,
    branch: int,
    tile: np.ndarray,
    out: np.ndarray,
) -> tuple[int, int, float]:
    """Rotate a branch's rows, a tile of its nonzero columns at a time, until `out` could overflow.

    The survivors' entries go to `out` transposed, with row `i` called `new_row[i]` (negative for a wavelet).
    Returns the entries read, those written, and the wavelets' squares in other branches' columns.
    """
    width, scratch = tile.shape[1], rotation_scratch(tile, tuples)
    columns, outside = np.zeros(width, np.int32), np.zeros(width)
    read, written, squares = 0, 0, 0.0
    while read < len(entries) and written + tile.size < len(out):
        tile.fill(0)
        filled = 0
        while read < len(entries) and filled < width:
            column = columns[filled] = entries[read].column
            outside[filled] = column_branch[column] != branch
            while read < len(entries) and entries[read].column == column:
                tile[entries[read].row, filled] = entries[read].value
                read += 1
            filled += 1
        apply_levels(tile, tuples, rotations, np.bool_(False), scratch)
        for i in range(len(tile)):
            values = tile[i]
            if new_row[i] < 0:
                for j in range(filled):
                    squares += outside[j] * values[j] * values[j]
                continue
            for j in range(filled):
                out[written].row, out[written].column, out[written].value = columns[j], new_row[i], values[j]
                written += values[j] != 0
    return read, written, squares


@strict_kernel
def drop_small_entries(
    entries: np.ndarray, bits: np.ndarray, least_bin: int, counts: np.ndarray, squares: np.ndarray
) -> int:
    """Move the entries from `least_bin` up to the front, and return how many they are.

    `bits` are the values seen as integers. All entries are added to the histograms `counts` and `squares`.
    """
    kept = 0
    for i in range(len(entries)):
        own_bin, value = (bits[i] >> BIN_SHIFT) & (BINS - 1), entries[i].value
        counts[own_bin] += 1
        squares[own_bin] += value * value
        entries[kept] = entries[i]
        kept += own_bin >= least_bin
    return kept
