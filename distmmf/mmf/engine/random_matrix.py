"""The random matrix `W` of a sketch. It is part of the store's format, as results may keep `CW`."""

import numpy as np
from scipy.sparse import csr_array

SEARCH_COLUMNS = 1024
HELD_OUT_COLUMNS = 128
WIDTH = SEARCH_COLUMNS + HELD_OUT_COLUMNS
SEARCHED = slice(0, SEARCH_COLUMNS)
"""Four entries of ±½ in each row, one in each quarter. With fewer, a branch's rows would not be independent."""
HELD_OUT = slice(SEARCH_COLUMNS, WIDTH)
"""One entry of ±1 in each row. No level is fitted to these columns, so they judge the levels fairly."""

_SECTION_WIDTHS = np.array([SEARCH_COLUMNS // 4] * 4 + [HELD_OUT_COLUMNS])
_SECTION_STARTS = np.cumsum(_SECTION_WIDTHS) - _SECTION_WIDTHS
_MAGNITUDES = np.array([0.5] * 4 + [1.0])
_BITS = 12 * np.arange(5)


def random_entries(seed: int, rows: slice | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns and the values of the five entries in some rows, each drawn from the seed and the row's number."""
    numbers = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
    draws = _mixed(_mixed(np.array([seed % 2**64], np.uint64)) + numbers.astype(np.uint64))
    bits = draws.view(np.int64)[:, None] >> _BITS
    return _SECTION_STARTS + (bits >> 1 & _SECTION_WIDTHS - 1), (2 * (bits & 1) - 1) * _MAGNITUDES


def random_rows(seed: int, rows: slice | np.ndarray) -> csr_array:
    """Rows of `W`. Either part alone has `E[WWᵀ] = I`."""
    columns, values = random_entries(seed, rows)
    pointers = np.arange(0, columns.size + 1, columns.shape[1])
    return csr_array((values.ravel(), columns.ravel(), pointers), shape=(len(columns), WIDTH))


def held_out_entries(seed: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """For each of the first `size` rows, the place of its entry among the held-out columns, and its sign."""
    columns, values = random_entries(seed, slice(0, size))
    return columns[:, -1] - SEARCH_COLUMNS, values[:, -1]


def _mixed(counters: np.ndarray) -> np.ndarray:
    """The SplitMix64 generator's output at these counters."""
    bits = (counters + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
