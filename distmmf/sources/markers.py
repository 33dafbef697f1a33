"""Numbers that stand for gaps without being declared, such as -99.99. Read as values, they would swamp the rest.

A number is suspect if it looks like a code, is an extreme, repeats, and lies far from all other values. The more it
looks like a code, the less is asked of the rest. A large input is searched block by block as it is read. A value can
stand out in a small block by chance, so a suspect gets a second look in a window that does not depend on the blocks.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from distmmf.errors import InputError
from distmmf.runtime.memory import machine_memory
from distmmf.runtime.threads import read_ahead
from distmmf.sources.arrays import ArraySource, DaskSource
from distmmf.sources.protocol import Source, describe_entry, describe_index, spans
from distmmf.sources.sparse import SparseRows, SparseSource, WatchedRows
from distmmf.sources.staging import block_shape
from distmmf.sources.views import BlockCheck, Watched

_ENTRIES_AT_ONCE = 2**22
_MOST_ENTRIES_UP_FRONT = 2**25
_SAMPLED_ROWS = 64
_WINDOW = 2048
"""The side of the square in which a suspect gets its second look."""
_HUGE = 1e19
"""From here on lie the fill values of floats, such as 1e20 and 9.97e36."""
_UNLIKE, _ROUND, _POSSIBLE, _LIKELY, _SURE = range(5)
_BYTE_LIMITS = (-128, -127, 127, 255)
_PRICES = np.array([99.99, 999.99, 9999.99], np.float32)
_HEAP = 10
"""So many repeats of the least value, with nothing near it, come neither from a tail nor from clipping."""


def _runs(digits: str, shortest: int) -> list[float]:
    """Numbers such as 99, 99.9 and 999.99. In single precision, longer fractions would round to plain numbers."""
    lengths = [
        (whole, part) for whole in range(shortest, 11) for part in range(5) if not part or whole + part <= 7
    ]
    return [float(f"{digit * whole}.{digit * part}") for digit in digits for whole, part in lengths]


_CODES = {
    # These are codes in some tables, and in others a floor, such as -100 dB or the -1000 of air in a scan.
    _ROUND: [-digit * 10**power for power in range(2, 10) for digit in range(1, 10)],
    # These are codes in some tables and values in others.
    _POSSIBLE: [
        *(9, *_runs("9", 2), *_runs("678", 3), 127, 255, 32767, 65535, 2**31 - 1, 2**32 - 1),
        *np.negative([9, 9.9, 9.99, 9.999, 77, 88, 998, 9998, *_runs("678", 3)]),
    ],
    # These are seldom measured: runs of nines, the well logs' null, and the ends of the integer types.
    _LIKELY: np.negative([*_runs("9", 2), 999.25, 127, 128, 32767, 32768, 2**31 - 1, 2**31]).tolist(),
}
_KNOWN, _LIKENESS = np.array(sorted((code, kind) for kind in _CODES for code in _CODES[kind]), np.float32).T


def _likeness(edges: np.ndarray, sign: int) -> np.ndarray:
    """How much each of the least (sign -1) or greatest (sign 1) values looks like a code."""
    place = np.searchsorted(_KNOWN[:-1], narrow := edges.astype(np.float32))
    known = np.where((_KNOWN[place] == narrow) & (sign * edges > 0), _LIKENESS[place], _UNLIKE)
    return np.where((sign * edges >= _HUGE) & np.isfinite(edges), _SURE, known).astype(int)


def _shown(marker: float) -> str:
    return np.format_float_positional(marker, trim="-") if abs(float(marker)) < _HUGE else str(marker)


def _watched(source: Source, search: BlockCheck) -> Source:
    return WatchedRows(source, search) if isinstance(source, SparseRows) else Watched(source, search)


def _in_bands(search: Callable[[slice], None], block: np.ndarray) -> None:
    bands = spans(len(block), max(_SAMPLED_ROWS, _ENTRIES_AT_ONCE // max(block.shape[1], 1)))
    deque((read_ahead if len(bands) > 3 else map)(search, bands), maxlen=0)


def watch_matrix(matrix: Source) -> Source:
    """Refuse a matrix with a suspect entry: now if it is in memory, and else when that block is read.

    It may also be only the last rows of a matrix.
    """
    search = _MatrixSearch()
    if isinstance(matrix, SparseSource):
        search(matrix, matrix.matrix, 0, 0)
    # An array that is larger than memory is a view or a map of a file, and a job may yet refuse it unread.
    elif isinstance(matrix, ArraySource) and matrix.nbytes <= machine_memory():
        array, dtype = matrix.array, matrix.dtype
        _in_bands(lambda rows: search(matrix, np.asarray(array[rows], dtype), rows.start, 0), array)
    else:
        return _watched(matrix, search)
    return matrix


class _Look(NamedTuple):
    """What a square on the diagonal shows of a number."""

    is_ordinary: bool
    repeats: int
    """How often the square has it off the diagonal."""
    is_empty: bool


class _MatrixSearch:
    """An entry is suspect if it is a code, has eight times the size of the rest, and is too large for its diagonal."""

    def __init__(self) -> None:
        self._looks: dict[tuple[float, int], _Look] = {}

    @np.errstate(all="ignore")
    def __call__(self, matrix: Source, block: Any, top: int, left: int) -> None:
        values = block if isinstance(block, np.ndarray) else block.data
        offset = matrix.shape[1] - matrix.shape[0]
        for edge in _outermost(values):
            if -9 < edge < 99 or (kind := _likeness(edge[None], 1 if edge > 0 else -1)[0]) < _POSSIBLE:
                continue
            if _has_company(values, edge, share := 1e-3 if kind == _SURE else 1 / 8):
                continue
            if (look := self._second_look(matrix, edge, share, top - top % _WINDOW)).is_ordinary:
                continue
            rows, columns, entries = _off_diagonal(block, top + offset - left)
            places = np.flatnonzero(entries == edge)
            if not len(places) or (kind == _POSSIBLE and max(len(places), look.repeats) < 3):
                continue
            # A bipartite graph of one weight has nothing near its diagonal.
            if look.is_empty and len(places) == len(entries):
                continue
            row, column = top + int(rows[places[0]]), left + int(columns[places[0]])
            if not _fits_diagonal(matrix, edge, row, column - offset if column >= offset else row):
                raise InputError(
                    f"{_shown(matrix.dtype.type(edge))} lies far {'below' if edge < 0 else 'above'} the other entries "
                    f"of {matrix.name}, as at {describe_entry(matrix, row, column)}, and may mark gaps, which a matrix "
                    "cannot have; fill them, or pass --missing none if it is a value (missing=(), which open_matrix "
                    "takes too)"
                )

    def _second_look(self, matrix: Source, edge: float, share: float, top: int) -> _Look:
        if (edge, top) not in self._looks:
            left = top + matrix.shape[1] - matrix.shape[0]
            square = matrix.read(slice(top, top + _WINDOW), slice(left, left + _WINDOW))
            has_company = _has_company(square, edge, share)
            np.fill_diagonal(square, 0)
            repeats, entries = int((square == edge).sum()), int(np.count_nonzero(square))
            # A graph or a stencil may have one weight, or one large weight that comes with either sign.
            is_mirrored = bool((square == -edge).any()) and not _has_company(square, -edge, share)
            is_weight = repeats > 0 and (repeats == entries or is_mirrored)
            self._looks[edge, top] = _Look(has_company or is_weight, repeats, not entries)
        return self._looks[edge, top]


def _has_company(values: np.ndarray, edge: float, share: float) -> bool:
    """Whether another value has its sign and more than this share of its size."""
    return bool(((values / edge > share) & (values != edge)).any())


def _off_diagonal(block: Any, diagonal: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows, columns and values of the nonzero entries, but for the diagonal that begins in this column."""
    rows, columns = block.nonzero()
    is_off = rows + diagonal != columns
    return rows[is_off], columns[is_off], block[rows, columns][is_off]


def _fits_diagonal(matrix: Source, edge: float, *rows: int) -> bool:
    """No entry of a covariance, a kernel or a Laplacian exceeds the geometric mean of its two diagonal entries."""
    offset = matrix.shape[1] - matrix.shape[0]
    own = np.ravel([matrix.read(slice(row, row + 1), slice(row + offset, row + offset + 1)) for row in rows])
    # A row that is missing as a whole has the marker on its diagonal too.
    sizes = np.where((own == edge) & (edge < 0), 0, np.abs(own))
    return bool(abs(edge) <= 1.01 * np.sqrt(sizes).prod())


def _outermost(values: np.ndarray) -> list[Any]:
    """The least float if it is negative, and the greatest.

    Their bits are compared as integers, which is several times faster, so that a pass hardly notices the search.
    """
    if not values.size:
        return []
    first = values.view(f"u{values.itemsize}").max().view(values.dtype)
    return [first, values.view(f"i{values.itemsize}").max().view(values.dtype)] if first <= 0 else [first]


def watch_table(table: Source) -> Source:
    """Refuse a table with a suspect number: now if it is small, and else when that block is read."""
    if isinstance(table, SparseSource):
        _search_table(table, table.matrix, 0, 0)
    elif isinstance(table, DaskSource):
        # A chunk cannot take a second look, so small ones are joined first, as a job would join them.
        joined = table.array.rechunk(block_shape(table.shape, table.chunks, table.dtype.itemsize))
        search = partial(_search_chunk, table.name, joined.npartitions == 1)
        return table.replace(array=joined).mapped(search)
    elif isinstance(table, ArraySource) and table.array.size <= _MOST_ENTRIES_UP_FRONT:
        _search_table(table, table.array, 0, 0)
    elif table.shape[0] * table.shape[1] <= _ENTRIES_AT_ONCE // 4 and not (table.is_lazy or table.is_sparse):
        _search_table(table, table.read(slice(None), slice(None)), 0, 0)
    else:
        return _watched(table, _search_table)
    return table


def _search_table(table: Source, block: Any, top: int, left: int) -> None:
    def search(rows: slice) -> None:
        band = block[rows]
        for marker, column in (found := _all_markers(band, band.shape == table.shape)).items():
            if not _is_ordinary_nearby(table, marker, band, top + rows.start, left, column):
                place = f"column {describe_index(table.column_labels, left + column)} of {table.name}"
                raise _refusal([marker, *(other for other in found if other != marker)], place)

    if isinstance(block, np.ndarray):
        _in_bands(search, block)
    else:
        _search_chunk(table.name, block.shape == table.shape, block.data[:, None])


def _search_chunk(name: str, is_all: bool, block: np.ndarray) -> None:
    if found := _all_markers(block, is_all):
        raise _refusal(list(found), name)


def _is_ordinary_nearby(
    table: Source, marker: float, band: np.ndarray, top: int, left: int, column: int
) -> bool:
    """Whether more rows of the table clear a number that is suspect in a short band of it."""
    width = min(table.shape[1], _WINDOW)
    height = min(table.shape[0], _WINDOW**2 // width)
    if len(band) >= height:
        return False
    first = np.clip(top - (height - len(band)) // 2, 0, table.shape[0] - height)
    start = np.clip(left + column - width // 2, 0, table.shape[1] - width)
    window = table.read(slice(first, first + height), slice(start, start + width))
    # The window must show the number as often as the rules ask, or it could not have found it suspect.
    is_shown = int((window == marker).sum()) >= min(3, int((band == marker).sum()))
    return is_shown and marker not in _all_markers(window, window.shape == table.shape)


@np.errstate(all="ignore")
def _all_markers(block: np.ndarray, is_all: bool) -> dict[float, int]:
    """The suspect numbers, each with a column that shows it. `is_all` says that the block is the whole table."""
    found: dict[float, int] = {}
    # One marker may hide another, as -999 does -99.99.
    while block.size and block.dtype != bool and (more := _find_markers(block, is_all)):
        found |= more
        block = np.where(np.isin(block, list(more)), np.nan, block)
    return found


def _refusal(markers: list[float], place: str) -> InputError:
    shown = list(map(_shown, markers))
    return InputError(
        f"{shown[0]} lies far {'below' if markers[0] < 0 else 'from'} the other values in {place}, and may "
        f"mark gaps; pass {' '.join(f'--missing {each}' for each in shown)} or --missing none, beside any others "
        f"(missing=[{', '.join(shown)}] or missing=['none'], which open_table takes too)"
    )


def _find_markers(block: np.ndarray, is_all: bool) -> dict[float, int]:
    """Those among the extremes."""
    found: dict[float, int] = {}
    least, greatest = _extremes(block)
    for edges, sign in ((least, -1), (greatest, 1)):
        found |= _in_columns(block, edges, greatest - least, sign)
        found |= _in_whole(block, edges, greatest - least, sign, is_all)
    return found


def _extremes(block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and greatest of each column, leaving gaps aside."""
    width = block.shape[1]
    # NumPy reduces long rows much faster than short ones.
    fold = min(len(block), max(1, 2048 // width)) if block.flags.c_contiguous else 1
    whole = len(block) - len(block) % fold
    folded = block[:whole].reshape(-1, fold * width)
    # The second reduction of a piece finds it in the cache.
    pieces = [
        [pick.reduce(folded[rows]).reshape(fold, width) for pick in (np.fmin, np.fmax)]
        for rows in spans(len(folded), max(32, 2**19 // folded[0].nbytes))
    ]
    least, greatest = (
        pick.reduce(np.vstack([*parts, block[whole:]]))
        for pick, parts in zip((np.fmin, np.fmax), zip(*pieces, strict=True), strict=True)
    )
    kind = np.promote_types(block.dtype, np.float32) if block.dtype.kind == "f" else np.float64
    return least.astype(kind), greatest.astype(kind)


def _in_columns(block: np.ndarray, edges: np.ndarray, reach: np.ndarray, sign: int) -> dict[float, int]:
    """Those among the columns' extremes."""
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


def _in_whole(
    block: np.ndarray, edges: np.ndarray, reach: np.ndarray, sign: int, is_all: bool
) -> dict[float, int]:
    """The same for the extreme of all columns, which may occur just once in each, or just once."""
    edge = (np.fmin if sign < 0 else np.fmax).reduce(edges, keepdims=True)
    likeness = _likeness(edge, sign)
    # A column that never changes, such as one station's longitude, may well be -99.
    is_constant = not reach[edges == edge].any() and (likeness[0] < _LIKELY or edge[0] == -99)
    if likeness[0] < _POSSIBLE or is_constant:
        return {}
    # Among the many blocks of a large table, one may have a lone -999 by chance.
    is_suspect = len(_suspects(block.reshape(-1, 1), np.arange(1), edge, likeness, 0.5 if is_all else 0.9))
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
        # Bright marks on a dark ground are an image, and 99.99 is a price, unless the rest are far smaller.
        if_possible = np.where(np.isin(edge.astype(np.float32), [*_BYTE_LIMITS, *_PRICES]), 10, 1.5) * spread
        # A whole -99 is also a longitude, 25 degrees west of New York's.
        least_void = size / np.where(size == 99, 3, 8)
        if_likely = np.where((repeats >= _HEAP) | bool(step), 0, spread / 2).clip(least_void, size / 2)
        needed = np.choose(kind, [20 * spread, 8 * spread, if_possible, if_likely, 0.999 * size])
        is_apart = void > needed
        if step:
            columns = columns[is_apart | np.isnan(void)]
    is_repeated = repeats >= np.where((kind >= _LIKELY) & (size != 99), 2, 3)
    is_lone = (kind >= _LIKELY) & (size >= 999) & (void > lone_void * size)
    # Two levels, even steps, or levels that mirror each other such as -127, 0 and 127, are a scale and no gap.
    second = np.fmin.reduce(np.where(distances > void, distances, np.nan))
    is_even = (np.abs(second - 2 * void) <= 1) | ((np.abs(reach - 2 * size) <= 1) & (second > 1.25 * void))
    is_scale = np.where(kind >= _LIKELY, is_even, spread == 0)
    return columns[is_apart & (is_repeated | is_lone) & ~is_scale]
