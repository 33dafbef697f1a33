"""Matrix Market files. SciPy's reader cuts short the numbers that it does not know, so Arrow's reads them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from distmmf.errors import InputError
from distmmf.runtime.threads import read_ahead
from distmmf.sources.arrays import ArraySource, table_shape
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source, working_dtype
from distmmf.sources.readers.claims import check_claim, require_room
from distmmf.sources.readers.input_file import InputFile
from distmmf.sources.readers.text.delimited import WHITESPACE, DelimitedText, Passage
from distmmf.sources.readers.text.parsing import Parser, read_columns
from distmmf.sources.sparse import SparseSource
from distmmf.sources.spill import collect_rows, load_if_small
from distmmf.sources.triangles import from_triangle
from distmmf.sources.views import Transposed

_BANNER = re.compile(
    r"%+ ?matrixmarket matrix (coordinate|array) (real|double|(?:unsigned-)?integer|pattern|complex) "
    r"(general|symmetric|hermitian|skew-symmetric)\b"
)
_MIRROR_SIGNS = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}


def read_matrix_market(file: InputFile, role: Role, options: ReadOptions) -> Source:
    options = replace(options, format="mtx", delimiter=WHITESPACE, decimal=options.decimal or ".")
    text = DelimitedText.in_file(file, options)
    layout, field, symmetry = _read_banner(text)
    (line, sizes), sign, is_array = text.head[0], _MIRROR_SIGNS[symmetry], layout == "array"
    if len(sizes) != (2 if is_array else 3) or not all(map(str.isdecimal, sizes)):
        raise InputError(
            f"{file.name} lacks its size line: line {line} should give the numbers of rows and columns"
            f"{'' if is_array else ' and of entries'}, with no % before them"
        )
    rows, columns = table_shape((int(sizes[0]), int(sizes[1])), 0, file.name)
    if sign and rows != columns:
        raise InputError(f"{file.name} is declared {symmetry}, but its size line says {rows:,} × {columns:,}")
    count = (rows * (rows + sign) // 2 if sign else rows * columns) if is_array else int(sizes[2])
    check_claim(f"{count:,} entries", count, file.most_bytes(), file.name)
    width = 1 if is_array else 2 if field == "pattern" else 3
    if not is_array and len(text.head) > 1 and (found := len(text.head[1].cells)) == 5 - width:
        raise InputError(
            f"the banner of {file.name} says {field}, but its entries have {found} fields; "
            f"change that word to {'real' if found == 3 else 'pattern'}"
        )
    parser = Parser(text, line + 1, width, [], list(range(width)), [], gives_advice=False)
    return (_read_array if is_array else _read_coordinates)(parser, (rows, columns), count, sign)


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


def _counted(
    parts: Iterable[list[np.ndarray]], count: int, text: DelimitedText
) -> Iterator[list[np.ndarray]]:
    found = 0
    for columns in parts:
        if (found := found + len(columns[0])) <= count:
            yield columns
    if found != count:
        raise InputError(
            f"{text.name} has {found:,} entries, but line {text.head[0].line}, taken as its size line, "
            f"calls for {count:,}; it is cut short, or that line is wrong or missing"
        )


def _columns(parser: Parser, passage: Passage) -> list[np.ndarray]:
    """Plain entries are read fastest with their indices as integers."""
    types = [pa.int32(), pa.int32(), pa.float64()] if parser.width > 1 else [pa.float64()]
    try:
        table = read_columns(parser.text, passage.data, parser.width, dict(enumerate(types[: parser.width])))
    except pa.ArrowInvalid:
        return list(parser.parse(passage).values.T)
    return list(map(np.from_dlpack, table.columns))


def _read_array(parser: Parser, shape: tuple[int, int], count: int, sign: int) -> Source:
    """The entries run down the columns, so those of the lower triangle are the rows of the upper one."""
    name, parts = parser.text.name, read_ahead(partial(_columns, parser), parser.passages())
    strips = (part[0] for part in _counted(parts, count, parser.text))
    entries = collect_rows(strips, name, 1 if sign else shape[0])
    if not sign:
        return load_if_small(Transposed(entries))
    matrix = from_triangle(entries, shape[0], is_lower=False, has_diagonal=sign > 0)
    if sign > 0:
        return matrix
    require_room(3 * matrix.nbytes, name)
    lower = np.tril(matrix.read(slice(None), slice(None)))
    return ArraySource(lower - lower.T, name)


def _read_coordinates(parser: Parser, shape: tuple[int, int], count: int, sign: int) -> Source:
    from scipy.sparse import coo_array

    text = parser.text
    require_room((80 if sign else 48) * count, text.name)

    def entries(passage: Passage) -> list[np.ndarray]:
        """The rows, columns and values, and then the same for their mirror images."""
        found = _columns(parser, passage)
        rows, columns = (_indices(found[side], shape[side], text) for side in (0, 1))
        values = found[2] if len(found) == 3 else np.ones(len(rows))
        off = rows != columns if sign else slice(0)
        return [rows, columns, values, columns[off], rows[off], sign * values[off]]

    parts = list(_counted(read_ahead(entries, parser.passages()), count, text)) or [[np.empty(0, int)] * 6]
    rows, columns, values = (
        np.concatenate([part[n] for n in (k, k + 3) for part in parts]) for k in range(3)
    )
    del parts
    if sign:
        _refuse_mirrored_entries(rows[:count], columns[:count], text.name)
    return SparseSource(coo_array((values, (rows, columns)), shape=shape), text.name)


def _indices(numbers: np.ndarray, size: int, text: DelimitedText) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        whole: np.ndarray = numbers.astype(np.int32 if size < 2**31 else np.int64, copy=False)
    if (is_wrong := (whole != numbers) | (whole < 1) | (whole > size)).any():
        raise InputError(
            f"an entry of {text.name} has the index {numbers[is_wrong.argmax()]:.15g}, but by its size line "
            f"(line {text.head[0].line}) indices run from 1 to {size:,}"
        )
    return whole - 1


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
