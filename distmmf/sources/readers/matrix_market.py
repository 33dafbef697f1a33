"""Matrix Market files. SciPy's reader cuts short the numbers that it does not know, so Arrow's reads them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.arrays import ArraySource, table_shape
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source, working_dtype
from distmmf.sources.readers.claims import check_claim, require_room
from distmmf.sources.readers.input_file import InputFile
from distmmf.sources.readers.text.delimited import WHITESPACE, DelimitedText
from distmmf.sources.readers.text.parsing import Columns, Parser
from distmmf.sources.sparse import SparseSource
from distmmf.sources.spill import collect_rows, in_rows_of, load_if_small
from distmmf.sources.triangles import from_triangle
from distmmf.sources.views import Transposed

_BANNER = re.compile(
    r"%+ ?matrixmarket matrix (coordinate|array) (real|double|(?:unsigned-)?integer|pattern|complex) "
    r"(general|symmetric|hermitian|skew-symmetric)\b"
)


def read_matrix_market(file: InputFile, role: Role, options: ReadOptions) -> Source:
    opening = partial(file.open_text, options.encoding)
    text = DelimitedText(
        opening,
        file.name,
        replace(options, delimiter=WHITESPACE, decimal=options.decimal or "."),
        has_labels=False,
    )
    layout, field, symmetry = _read_banner(text)
    sizes = text.head[0].cells
    if len(sizes) != (3 if layout == "coordinate" else 2) or not all(map(str.isdecimal, sizes)):
        raise InputError(
            f"{file.name} lacks its size line: line {text.head[0].line} should give the numbers of rows "
            f"{'and columns' if layout == 'array' else 'and columns and of entries'}, with no % before them"
        )
    shape = table_shape((int(sizes[0]), int(sizes[1])), 0, file.name)
    if symmetry != "general" and shape[0] != shape[1]:
        raise InputError(
            f"{file.name} is declared {symmetry}, but its size line says {shape[0]:,} × {shape[1]:,}"
        )
    if layout == "array":
        return _read_array(text, file, shape, symmetry)
    return _read_coordinates(text, file, shape, int(sizes[2]), field, symmetry)


def _read_banner(text: DelimitedText) -> tuple[str, ...]:
    comments = (" ".join(row.cells) for row in text.comments)
    banner = next((line for line in comments if "matrixmarket" in line.lower()), None)
    if not (found := _BANNER.match((banner or "").lower())):
        fault = "lacks its" if banner is None else f"has {banner[:80]!r} for a"
        raise InputError(
            f"{text.name} {fault} Matrix Market banner, which says whether one triangle is stored or both; "
            "the first line should be like '%%MatrixMarket matrix coordinate real symmetric'"
        )
    if found[2] == "complex":
        working_dtype(np.dtype(complex), text.name)
    return found.groups()


def _entries(text: DelimitedText, file: InputFile, count: int, width: int) -> Iterator[np.ndarray]:
    """The lines below the size line, as strips of a table."""
    columns, found = Columns(text.head[0].line + 1, width, [], list(range(width)), [], None), 0
    for batch in Parser(text, columns, gives_advice=False).batches():
        if (found := found + len(batch.values)) <= count:
            yield batch.values
    if found != count:
        raise InputError(
            f"{file.name} has {found:,} entries, but line {text.head[0].line}, taken as its size line, "
            f"calls for {count:,}; it is cut short, or that line is wrong or missing"
        )


def _read_array(text: DelimitedText, file: InputFile, shape: tuple[int, int], symmetry: str) -> Source:
    """The entries run down the columns, so those of the lower triangle are the rows of the upper one."""
    size, is_skew = shape[0], symmetry == "skew-symmetric"
    count = size * shape[1] if symmetry == "general" else size * (size + 1) // 2 - size * is_skew
    check_claim(f"{count:,} entries", count, file.most_bytes(), file.name)
    entries = collect_rows(_entries(text, file, count, 1), file.name)
    if symmetry == "general":
        return load_if_small(Transposed(in_rows_of(size, entries)))
    matrix = from_triangle(entries, size, is_lower=False, has_diagonal=not is_skew)
    if not is_skew:
        return matrix
    require_room(3 * matrix.nbytes, file.name)
    lower = np.tril(matrix.read(slice(None), slice(None)))
    return ArraySource(lower - lower.T, file.name)


def _read_coordinates(
    text: DelimitedText, file: InputFile, shape: tuple[int, int], count: int, field: str, symmetry: str
) -> Source:
    from scipy.sparse import coo_array

    width = 2 if field == "pattern" else 3
    if len(text.head) > 1 and (found := len(text.head[1].cells)) == 5 - width:
        raise InputError(
            f"the banner of {file.name} says {field}, but its entries have {found} fields; "
            f"change that word to {'real' if found == 3 else 'pattern'}"
        )
    check_claim(f"{count:,} entries", count, file.most_bytes(), file.name)
    require_room(48 * count, file.name)
    indices, values, top = (
        np.empty((2, count), np.int32 if max(shape) < 2**31 else np.int64),
        np.ones(count),
        0,
    )
    for strip in _entries(text, file, count, width):
        span = slice(top, top := top + len(strip))
        for side in (0, 1):
            _take_indices(strip[:, side], shape[side], indices[side, span], text)
        if width == 3:
            values[span] = strip[:, 2]
    rows, columns = indices
    if symmetry != "general":
        _refuse_mirrored_entries(rows, columns, file.name)
        off, sign = rows != columns, -1 if symmetry == "skew-symmetric" else 1
        rows, columns = np.r_[rows, columns[off]], np.r_[columns, rows[off]]
        values = np.r_[values, sign * values[off]]
    return SparseSource(coo_array((values, (rows, columns)), shape=shape), file.name)


def _take_indices(numbers: np.ndarray, size: int, out: np.ndarray, text: DelimitedText) -> None:
    with np.errstate(invalid="ignore"):
        out[:] = numbers
    if (is_wrong := (out != numbers) | (out < 1) | (out > size)).any():
        raise InputError(
            f"an entry of {text.name} has the index {numbers[is_wrong.argmax()]:g}, but by its size line "
            f"(line {text.head[0].line}) indices run from 1 to {size:,}"
        )
    out -= 1


def _refuse_mirrored_entries(rows: np.ndarray, columns: np.ndarray, name: str) -> None:
    """A file that is declared symmetric and lists both triangles would have its entries doubled."""
    below, above = rows > columns, rows < columns
    if below.any() and above.any():
        size = np.int64(max(rows.max(), columns.max())) + 1
        both = np.intersect1d(rows[below] * size + columns[below], columns[above] * size + rows[above])
        if len(both):
            row, column = (int(index) + 1 for index in divmod(both[0], size))
            raise InputError(
                f"{name} is declared symmetric but lists both ({row}, {column}) and ({column}, {row}); "
                "change its banner to 'general'"
            )
