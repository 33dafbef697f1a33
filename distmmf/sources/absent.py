"""Zarr leaves out chunks that hold only the fill value, and so does a writer that died. Which was it?"""

from __future__ import annotations

import logging
from functools import reduce
from itertools import product
from math import isnan

import numpy as np

from distmmf.errors import DamagedStoreError, InputError
from distmmf.sources.boxes import BoxSource
from distmmf.sources.protocol import Source
from distmmf.sources.readers.zarr_array import ZarrArray
from distmmf.sources.views import ColumnsTaken, Decoded, Entrywise, Transposed

_REMEDY = "finish writing it, or pass --allow-absent (allow_absent=True) if that is meant"

logger = logging.getLogger("distmmf")


def check_absent_chunks(source: Source) -> int:
    """Count a matrix's absent chunks, and refuse those that may mean it is half written.

    Off the diagonal they are accepted when the fill value is zero and the mirror image is zero too, or when
    they leave exactly one triangle, which `ensure_symmetric` then deals with.
    """
    return _check(source, is_matrix=True)


def check_absent_table_chunks(source: Source, counts_gaps: bool = True) -> int:
    """The same for a table, which has no mirror image: absent chunks pass only where they read as gaps.

    Without `counts_gaps`, a store whose absent chunks would all pass is not listed.
    """
    return _check(source, is_matrix=False, counts_gaps=counts_gaps)


def _check(source: Source, is_matrix: bool, counts_gaps: bool = True) -> int:
    stored, decoders = source, []
    while isinstance(stored, ColumnsTaken | Entrywise | Transposed):
        is_matrix &= not isinstance(stored, ColumnsTaken)
        decoders += [stored.decode] if isinstance(stored, Decoded) else []
        stored = stored.base
    if not (isinstance(stored, BoxSource) and isinstance(array := stored.reader, ZarrArray)):
        return 0
    fill = reduce(lambda value, decode: decode(value), reversed(decoders), float(array.fill_value))
    if isnan(fill) and not (counts_gaps or array.is_published):
        return 0
    present = array.present_chunks()
    if not (count := present.size - int(present.sum())):
        return 0
    summary = f"{count:,} of the {present.size:,} chunks of {source.name} are absent"
    if not source.allow_absent:
        first = tuple(map(int, np.unravel_index(present.argmin(), present.shape)))
        objection: str | None = f"first {first}, and would read as {fill:g}"
        if array.is_published:
            objection = f"first {first}, though distmmf wrote them all"
        elif is_matrix and fill == array.fill_value == 0:
            objection = _matrix_objection(stored, present)
        elif isnan(fill) and not is_matrix:
            objection = None
        if objection:
            # The next attempt must see whether the store has been completed.
            array.forget_listing()
            raise (DamagedStoreError if array.is_published else InputError)(
                f"{summary}, {objection}: {_REMEDY}"
            )
    logger.info("%s; they read as %g", summary, fill)
    return count


def _matrix_objection(array: BoxSource, present: np.ndarray) -> str | None:
    size, (height, width) = array.shape[0], array.reader.chunks
    corners = np.union1d(np.arange(0, size, height), np.arange(0, size, width))
    on_diagonal = present[corners // height, corners // width]
    if not on_diagonal.all():
        corner = int(corners[on_diagonal.argmin()])
        return f"and {(corner // height, corner // width)} lies on the diagonal, at row {corner}"
    if _is_one_triangle(array, present):
        return None
    for row, column in np.argwhere(present).tolist():
        rows = slice(row * height, min((row + 1) * height, size))
        columns = slice(column * width, min((column + 1) * width, size))
        mirror_rows = range(columns.start // height, -(-columns.stop // height))
        mirror_columns = range(rows.start // width, -(-rows.stop // width))
        absent = [cell for cell in product(mirror_rows, mirror_columns) if not present[cell]]
        mirror = array.read(rows, columns).T if absent else np.empty(0)
        for cell in absent:
            top, left = cell[0] * height - columns.start, cell[1] * width - rows.start
            if mirror[max(top, 0) : top + height, max(left, 0) : left + width].any():
                return f"and the mirror image of {cell} is not zero"
    return None


def _is_one_triangle(array: BoxSource, present: np.ndarray) -> bool:
    """Whether all chunks on one side of the diagonal are absent, and the first is zero on that side too."""
    height, width = array.reader.chunks
    tops, lefts = (np.argwhere(present) * (height, width)).T
    corner = slice(0, min(max(height, width), 1024))
    block = array.read(corner, corner)
    no_upper = (lefts < tops + height).all() and not np.triu(block, 1).any()
    no_lower = (tops < lefts + width).all() and not np.tril(block, -1).any()
    return bool(no_upper or no_lower)
