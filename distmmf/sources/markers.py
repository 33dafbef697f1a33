"""Numbers that stand for gaps without being declared, such as -99.99. Read as values, they would swamp the rest.

A number is suspect if it looks like a code, is the least or greatest of a column or of the whole table, repeats, and
lies far from all other values there. The more it looks like a code, the less is asked of the rest.
"""

from __future__ import annotations

from collections import deque
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.arrays import ArraySource, DaskSource, dense_values
from distmmf.sources.protocol import Marks, Source, describe_index, spans
from distmmf.sources.sparse import SparseSource
from distmmf.sources.streams import Streamed, read_ahead
from distmmf.sources.views import View

_ENTRIES_AT_ONCE = 2**22
_MOST_ENTRIES_UP_FRONT = 2**25
_SAMPLED_ROWS = 64
_CORNER = slice(0, 1024)
_HUGE = 1e19
"""From here on lie the fill values of floats, such as 1e20 and 9.97e36."""
_UNLIKE, _ROUND, _POSSIBLE, _LIKELY, _SURE = range(5)
_BYTE_LIMITS = (-128, -127, 127, 255)
_HEAP = 10
"""So many repeats of the least value, with nothing near it, come neither from a tail nor from clipping."""


def watch_for_markers(table: Source) -> Source:
    """Refuse a table with a suspect number: now if it is small, and else when that block is read."""
    if isinstance(table, SparseSource):
        _refuse_markers(table.matrix.data[:, None], table.name, is_all=True)
    elif isinstance(table, ArraySource):
        if table.array.size > _MOST_ENTRIES_UP_FRONT:
            return _WatchedArray.like(table)
        _search_bands(table.array, table, left=0, is_all=True)
    elif isinstance(table, DaskSource):
        return table.replace(array=table.array.map_blocks(_searched, table.name, meta=table.array._meta))
    elif table.is_sparse:
        return table
    elif table.shape[0] * table.shape[1] <= _ENTRIES_AT_ONCE // 4 and not table.is_lazy:
        _search_bands(table.read(slice(None), slice(None)), table, left=0, is_all=True)
    else:
        return Watched(table)
    return table


def refuse_matrix_markers(matrix: Source) -> None:
    """Refuse a matrix whose least entry is a likely code, far below the rest. Only what is cheap to reach is seen."""
    if isinstance(matrix, ArraySource):
        square = matrix.array
    elif (
        matrix.origin
        and Path(matrix.origin).is_file()
        and not (matrix.is_sparse or isinstance(matrix, Streamed))
    ):
        square = matrix.read(_CORNER, _CORNER)
    else:
        return
    rows = square[:: square.size // _MOST_ENTRIES_UP_FRONT + 1]
    least = np.fmin.reduce(rows, axis=None)
    if _likeness(np.array([least], float), -1)[0] < _LIKELY:
        return
    # No entry of a covariance or a Laplacian is larger than its diagonal, and a marker lies off the diagonal too.
    diagonal, count = square.diagonal(), np.count_nonzero(rows == least)
    is_unlike_an_entry = np.fmax.reduce(diagonal) < -float(least) and count > (diagonal == least).sum()
    if is_unlike_an_entry and np.count_nonzero(rows < least / 8) == count:
        raise InputError(
            f"{_shown(least)} lies far below the other entries of {matrix.name}, and may mark gaps, which a matrix "
            "cannot have; fill them, or pass --missing none if it is a value (missing=(), which open_matrix takes too)"
        )


class Watched(View):
    """A table whose blocks are searched as they are read, which spares a pass."""

    def __init__(self, base: Source) -> None:
        super().__init__(base)
        self.grid_shape, self.reads_part_of_a_chunk = base.grid_shape, base.reads_part_of_a_chunk

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        _search_bands(self.base.read(rows, columns, out), self, columns.start, is_all=False)
        return out

    def fingerprint(self) -> str:
        return self.base.fingerprint()

    def marks(self) -> Marks | None:
        return self.base.marks()


class _WatchedArray(ArraySource):
    """The same for an array, which must stay one: results for arrays are not lazy."""

    @classmethod
    def like(cls, table: ArraySource) -> _WatchedArray:
        watched = object.__new__(cls)
        vars(watched).update(vars(table))
        return watched

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        _search_bands(super().read(rows, columns, out), self, columns.start, is_all=False)
        return out


def _search_bands(block: np.ndarray, table: Source, left: int, is_all: bool) -> None:
    bands = spans(len(block), max(_SAMPLED_ROWS, _ENTRIES_AT_ONCE // max(block.shape[1], 1)))

    def search(rows: slice) -> None:
        _refuse_markers(block[rows], table.name, is_all and len(bands) == 1, table.column_labels, left)

    deque((read_ahead if len(bands) > 3 else map)(search, bands), maxlen=0)


def _searched(block: Any, name: str) -> Any:
    _refuse_markers(dense_values(block), name, is_all=False)
    return block


def _refuse_markers(
    block: np.ndarray, name: str, is_all: bool, labels: np.ndarray | None = None, left: int | None = None
) -> None:
    """`left` is the place of the block's first column in the table, where that is known."""
    if not block.size or block.dtype == bool:
        return
    found: dict[float, int] = {}
    # One marker may hide another, as -999 does -99.99.
    while more := _find_markers(block, is_all):
        found |= more
        block = np.where(np.isin(block, list(more)), np.nan, block)
    if not found:
        return
    marker, column = next(iter(found.items()))
    where = "" if left is None else f"column {describe_index(labels, left + column)} of "
    shown = list(map(_shown, found))
    raise InputError(
        f"{shown[0]} lies far {'below' if marker < 0 else 'from'} the other values in {where}{name}, and may "
        f"mark gaps; pass {' '.join(f'--missing {each}' for each in shown)} or --missing none "
        f"(missing=[{', '.join(shown)}] or missing=(), which open_table takes too)"
    )


def _shown(marker: float) -> str:
    return np.format_float_positional(marker, trim="-") if abs(float(marker)) < _HUGE else str(marker)


def _find_markers(block: np.ndarray, is_all: bool) -> dict[float, int]:
    found: dict[float, int] = {}
    with np.errstate(all="ignore"):
        least, greatest = _extremes(block)
        for edges, sign in ((least, -1), (greatest, 1)):
            found |= _in_columns(block, edges, greatest - least, sign) | _in_whole(block, edges, sign, is_all)
    return found


def _extremes(block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and greatest of each column, leaving gaps aside."""
    width = block.shape[1]
    # NumPy reduces long rows much faster than short ones.
    fold = min(len(block), max(1, 2048 // width)) if block.flags.c_contiguous else 1
    whole = len(block) - len(block) % fold
    folded = block[:whole].reshape(-1, fold * width)
    least, greatest = (
        pick.reduce(np.vstack([pick.reduce(folded).reshape(fold, width), block[whole:]]))
        for pick in (np.fmin, np.fmax)
    )
    kind = np.promote_types(block.dtype, np.float32) if block.dtype.kind == "f" else np.float64
    return least.astype(kind), greatest.astype(kind)


def _in_columns(block: np.ndarray, edges: np.ndarray, reach: np.ndarray, sign: int) -> dict[float, int]:
    """The suspect numbers among the columns' extremes, each with a column that shows it."""
    # By any of the rules, no value lies this near a suspect one. A few rows thus clear most columns of a wide block.
    distances = np.abs(block[:: len(block) // 4 + 1] - edges)
    is_near = (distances > 0) & (distances < np.minimum(np.abs(edges) / 8, 0.6 * reach))
    is_candidate = ~is_near.any(axis=0) & (np.abs(edges) >= 9) & np.isfinite(edges)
    # A pixel at an image's rim may well be either black or bright, and a rare count 9, so only the whole table can
    # show these. Amounts, doses and percentages end at round numbers.
    is_amount = (edges > 0) & (edges <= 10_000) & (edges % 10 == 0)
    columns = np.flatnonzero(is_candidate & ~np.isin(edges, (9, *_BYTE_LIMITS)) & ~is_amount)
    likeness = np.zeros(len(edges), int)
    likeness[columns] = _likeness(edges[columns], sign)
    columns = columns[(likeness[columns] > _UNLIKE) | (np.abs(edges[columns]) >= 10)]
    columns = _suspects(block, columns, edges, likeness, lone_void=np.inf)
    markers, first, counts = np.unique(edges[columns], return_index=True, return_counts=True)
    return {
        marker: column
        for marker, column, count in zip(markers, columns[first].tolist(), counts, strict=True)
        if _is_beyond_chance(block, marker, likeness[column], count)
    }


def _is_beyond_chance(block: np.ndarray, marker: float, likeness: int, count: int) -> bool:
    """Whether the rest of the table bears out a number that is suspect in `count` columns."""
    if likeness >= _LIKELY:
        return True
    if likeness == _POSSIBLE:
        # Among hundreds of columns that have it as an ordinary value, it stands out in a few.
        return bool(100 * count > (block == marker).any(axis=0).sum())
    has_neighbours = ((np.abs(block - marker) < abs(marker) / 8) & (block != marker)).any()
    return (likeness == _ROUND or count > 1) and not has_neighbours


def _in_whole(block: np.ndarray, edges: np.ndarray, sign: int, is_all: bool) -> dict[float, int]:
    """The same for the extreme of all columns, which may occur just once in each, or just once."""
    edge = (np.fmin if sign < 0 else np.fmax).reduce(edges, keepdims=True)
    likeness = _likeness(edge, sign)
    # Among the many blocks of a large table, one may have a lone -999 by chance.
    lone_void = 0.5 if is_all else 0.9
    if likeness[0] < _POSSIBLE:
        return {}
    is_suspect = len(_suspects(block.reshape(-1, 1), np.arange(1), edge, likeness, lone_void))
    return {edge[0]: int(np.argmax(edges == edge))} if is_suspect else {}


def _suspects(
    block: np.ndarray, columns: np.ndarray, edges: np.ndarray, likeness: np.ndarray, lone_void: float
) -> np.ndarray:
    """Those of the columns whose extreme is suspect. One that does not repeat needs this void, relative to its size."""
    # More values can only narrow a void, so a sample clears most columns.
    for step in (len(block) // _SAMPLED_ROWS + 1, 0):
        if not len(columns):
            return columns
        edge, kind = edges[columns], likeness[columns]
        distances = np.abs(block[:: step or 1].take(columns, axis=1) - edge)
        repeats = (is_edge := distances == 0).sum(axis=0)
        distances[is_edge] = np.nan
        void, reach, size = np.fmin.reduce(distances), np.fmax.reduce(distances), np.abs(edge)
        spread = reach - void
        # Bright marks on a dark ground are an image, unless the rest are a few small codes.
        if_possible = np.where(np.isin(edge, _BYTE_LIMITS), 10, 1.5) * spread
        if_likely = np.where((repeats >= _HEAP) | bool(step), 0, spread / 2).clip(size / 8, size / 2)
        needed = np.choose(kind, [20 * spread, 8 * spread, if_possible, if_likely, 0.999 * size])
        is_apart = void > needed
        if step:
            columns = columns[is_apart | np.isnan(void)]
    is_repeated = repeats >= np.where((kind >= _LIKELY) & (size != 99), 2, 3)
    is_lone = (kind >= _LIKELY) & (size >= 999) & (void > lone_void * size)
    # Two levels, even steps, or levels that mirror each other such as -127, 0 and 127, are a scale and no gap.
    second = np.fmin.reduce(np.where(distances > void, distances, np.nan))
    is_even = (np.abs(second - 2 * void) <= 1) | (np.abs(reach - 2 * size) <= 1)
    is_scale = np.where(kind >= _LIKELY, is_even, spread == 0)
    return columns[is_apart & (is_repeated | is_lone) & ~is_scale]


def _likeness(edges: np.ndarray, sign: int) -> np.ndarray:
    """How much each of the least (sign -1) or greatest (sign 1) values looks like a code."""
    is_huge = (sign * edges >= _HUGE) & np.isfinite(edges)
    is_likely = _is_among(edges, _likely_codes()) & (sign < 0)
    is_possible = _is_among(edges, _possible_codes()) & (sign * edges > 0)
    is_round = _is_among(-edges, _round_numbers()) & (sign < 0)
    return np.select(
        [is_huge, is_likely, is_possible, is_round], [_SURE, _LIKELY, _POSSIBLE, _ROUND], _UNLIKE
    )


def _is_among(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32)
    return codes[np.searchsorted(codes[:-1], narrow)] == narrow


def _repeated(digit: str, least_digits: int) -> list[float]:
    """Numbers such as 99, 99.9 and 999.99."""
    return [
        float(f"{digit * whole}.{digit * fraction}")
        for whole in range(least_digits, 11)
        for fraction in range(5)
        # In single precision, longer fractions round to plain numbers such as 10000.
        if not fraction or whole + fraction <= 7
    ]


@cache
def _likely_codes() -> np.ndarray:
    """Negative numbers that are seldom measured: runs of nines, the well logs' null, and the ends of integer types."""
    limits = [2**bits - short for bits in (7, 15, 31) for short in (0, 1)]
    return np.sort(-np.array([*_repeated("9", 2), 999.25, *limits], np.float32))


@cache
def _possible_codes() -> np.ndarray:
    """Numbers that are codes in some tables and values in others."""
    runs = [number for digit in "678" for number in _repeated(digit, 3)]
    positive = [9, *_repeated("9", 2), *runs, 127, 255, 32767, 65535, 2**31 - 1, 2**32 - 1]
    negative = [9, 9.9, 9.99, 9.999, 77, 88, 998, 9998, *runs]
    return np.sort(np.array(positive + [-each for each in negative], np.float32))


@cache
def _round_numbers() -> np.ndarray:
    """Negated, these are codes in some tables, and in others a floor, such as -100 dB or the -1000 of air in a scan."""
    return np.array([digit * 10**power for power in range(2, 10) for digit in range(1, 10)], np.float32)
