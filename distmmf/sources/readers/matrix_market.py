"""Matrix Market files. SciPy's reader cuts short the numbers that it does not know, so Arrow's reads them."""

from __future__ import annotations

import re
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


def _read_entries(text: DelimitedText, file: InputFile, count: int, width: int) -> Source:
    """The lines below the size line, as a table."""
    check_claim(f"{count:,} entries", count, file.most_bytes(), file.name)
    columns = Columns(text.head[0].line + 1, width, [], list(range(width)), [], None)
    entries = collect_rows(
        (batch.values for batch in Parser(text, columns, gives_advice=False).batches()), file.name
    )
    if entries.shape[0] != count:
        raise InputError(
            f"{file.name} has {entries.shape[0]:,} entries, but line {text.head[0].line}, taken as its size line, "
            f"calls for {count:,}; it is cut short, or that line is wrong or missing"
        )
    return entries


def _read_array(text: DelimitedText, file: InputFile, shape: tuple[int, int], symmetry: str) -> Source:
    """The entries run down the columns, so those of the lower triangle are the rows of the upper one."""
    rows, columns = shape
    if symmetry == "general":
        return load_if_small(Transposed(in_rows_of(rows, _read_entries(text, file, rows * columns, 1))))
    if symmetry != "skew-symmetric":
        entries = _read_entries(text, file, rows * (rows + 1) // 2, 1)
        return from_triangle(entries, rows, is_lower=False, has_diagonal=True)
    require_room(24 * rows**2, file.name)
    entries = _read_entries(text, file, rows * (rows - 1) // 2, 1)
    lower = np.tril(
        from_triangle(entries, rows, is_lower=False, has_diagonal=False).read(slice(None), slice(None))
    )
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
    if not count and len(text.head) == 1:
        return SparseSource(coo_array(shape), file.name)
    entries = _read_entries(text, file, count, width)
    require_room(48 * count, file.name)
    table = entries.array if isinstance(entries, ArraySource) else entries.read(slice(None), slice(None))
    rows, columns = (_indices(table[:, side], shape[side], text) for side in (0, 1))
    values = np.ones(count) if field == "pattern" else table[:, 2]
    if symmetry != "general":
        _refuse_mirrored_entries(rows, columns, file.name)
        off, sign = rows != columns, -1 if symmetry == "skew-symmetric" else 1
        rows, columns = np.r_[rows, columns[off]], np.r_[columns, rows[off]]
        values = np.r_[values, sign * values[off]]
    return SparseSource(coo_array((values, (rows, columns)), shape=shape), file.name)


def _indices(numbers: np.ndarray, size: int, text: DelimitedText) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        indices: np.ndarray = numbers.astype(np.int32 if size < 2**31 else np.int64)
    if (is_wrong := (indices != numbers) | (indices < 1) | (indices > size)).any():
        raise InputError(
            f"entry {is_wrong.argmax() + 1:,} of {text.name} has the index {numbers[is_wrong.argmax()]:g}, but by its "
            f"size line (line {text.head[0].line}) indices run from 1 to {size:,}"
        )
    return indices - 1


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
