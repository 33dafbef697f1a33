"""Pick out the large entries of `Q C`, and lay some of its rows out again to be rotated from the other side."""

import numpy as np

from distmmf.kernels.compression.bits import trailing_zeros
from distmmf.kernels.jit import strict_kernel


@strict_kernel
def _mask_above(entries: np.ndarray, start: int, count: int, floor: float) -> np.uint64:
    mask = np.uint64(0)
    for j in range(np.uint64(count)):
        mask |= np.uint64(abs(entries[np.uint64(start) + j]) > floor) << j
    return mask


@strict_kernel
def sift_rows(
    block: np.ndarray,
    rows: np.ndarray,
    floor: float,
    ends: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
) -> None:
    """Put the entries above `floor` (in the block's dtype) of some rows in CSR form. `ends` lacks the leading 0."""
    width, count = block.shape[1], np.uint64(0)
    for index, row in enumerate(rows):
        entries = block[row]
        for start in range(0, width, 64):
            # With a constant count, the test compiles to a few vector instructions.
            is_whole = start + 64 <= width
            mask = (
                _mask_above(entries, start, 64, floor)
                if is_whole
                else _mask_above(entries, start, width - start, floor)
            )
            while mask:
                column = np.uint64(start) + trailing_zeros(mask)
                columns[count], values[count] = column, entries[column]
                mask, count = mask & (mask - np.uint64(1)), count + np.uint64(1)
        ends[index] = count


@strict_kernel
def mark_columns(starts: np.ndarray, origins: np.ndarray, columns: np.ndarray, is_used: np.ndarray) -> None:
    """Mark the columns that some rows use. Each panel has a row of CSR `starts`, and its first column in `origins`."""
    for panel, origin in enumerate(origins):
        own = is_used[origin:]
        for index in range(np.uint64(starts[panel, 0]), np.uint64(starts[panel, -1])):
            own[columns[index]] = True


@strict_kernel
def spread_marks(tuples: np.ndarray, is_touched: np.ndarray, is_reached: np.ndarray) -> None:
    """Find the levels that rotate a marked row, and mark their other rows. `is_touched[-1]` is for the padding."""
    for level in range(len(tuples)):
        reached = False
        for a in range(tuples.shape[1]):
            reached |= is_touched[tuples[level, a]]
        is_reached[level] = reached
        if reached:
            for a in range(tuples.shape[1]):
                is_touched[tuples[level, a]] = tuples[level, a] >= 0


@strict_kernel
def scatter_across(
    starts: np.ndarray,
    origins: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    slots: np.ndarray,
    tile: np.ndarray,
) -> None:
    """Write those rows as the columns of a tile, with their column `j` in its row `slots[j]`."""
    for panel, origin in enumerate(origins):
        own = slots[origin:]
        for lane in range(starts.shape[1] - 1):
            for index in range(np.uint64(starts[panel, lane]), np.uint64(starts[panel, lane + 1])):
                tile[np.uint64(own[columns[index]]), np.uint64(lane)] = values[index]
