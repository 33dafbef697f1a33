"""Triangles in text, whose rows grow or shrink by a cell: PHYLIP's distances, PLINK's .rel, and the like."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from distmmf.errors import InputError
from distmmf.sources.options import ReadOptions
from distmmf.sources.protocol import Source
from distmmf.sources.readers.arrow_columns import as_vector, text_column, text_labels
from distmmf.sources.readers.cells import is_label, may_be_number, without_blank_end
from distmmf.sources.readers.input_file import InputFile
from distmmf.sources.readers.plink import sample_ids
from distmmf.sources.readers.text.delimited import DelimitedText, Row
from distmmf.sources.readers.text.parsing import NotANumberError, to_numbers
from distmmf.sources.spill import collect_rows
from distmmf.sources.triangles import from_triangle

_PLINK_ENDINGS = (".rel", ".king", ".mibs", ".mdist", ".dist")
"""PLINK writes the labels of these into a file beside them, whose name has .id added."""


@dataclass(frozen=True)
class _Shape:
    """What the first rows show: they begin on `line`, and row i has `first + i * step` values."""

    line: int
    first: int
    step: int
    has_names: bool
    size: int | None = None
    """The number of rows, where the first line states it as PHYLIP's does. A row may then take several lines."""
    header: tuple[str, ...] = ()


def read_triangle(text: DelimitedText, file: InputFile, options: ReadOptions) -> Source | None:
    """The matrix in a triangle or in a PHYLIP file; None if the text is neither."""
    if not (shape := _phylip_shape(text.head) or _ragged_shape(text.head)):
        return None
    options.require_use("triangle", f"{text.name}, which is a triangle")
    rows = _Rows(text, shape)
    values = collect_rows(rows.strips(), text.name)
    longest = max(shape.first, shape.first + (rows.count - 1) * shape.step)
    size, labels = _size_and_labels(shape, rows, longest, file, options)
    # Without its diagonal, a triangle has one empty row, which may be left out.
    if size - longest not in (0, 1) or not longest <= rows.count <= size:
        raise InputError(
            f"{text.name} has {rows.count:,} rows of up to {longest:,} values, for {size:,} samples"
        )
    if labels is not None and len(labels) != size:
        raise InputError(f"{text.name} is a triangle of {size:,} samples, but has {len(labels):,} labels")
    if options.diagonal not in (None, size == longest):
        raise InputError(f"{text.name} shows that it has {'a' if size == longest else 'no'} diagonal")
    matrix = from_triangle(values, size, shape.step > 0, size == longest) if shape.step else values
    return matrix.replace(row_labels=labels, column_labels=labels)


def _size_and_labels(
    shape: _Shape, rows: _Rows, longest: int, file: InputFile, options: ReadOptions
) -> tuple[int, np.ndarray | None]:
    names, header = rows.names, list(shape.header)
    if not names:
        labels = text_labels(header) if header else ids_beside(file)
        if labels is not None:
            return shape.size or len(labels), labels
    elif shape.size or len(names) > longest or header == names:
        return shape.size or len(names), text_labels(names)
    elif header and header[1:] == names[:-1]:
        # R prints distances without the first row and the last column, which would be empty.
        return len(names) + 1, text_labels(header[:1] + names)
    size = shape.size or longest + (not _has_diagonal(rows.edge, file, options))
    # The header's spare word names either the column of names, or the sample whose empty row is left out.
    if size == len(header) and names in (header[1:], header[:-1]):
        names = header
    return size, text_labels(names) if names else None


def ids_beside(file: InputFile) -> np.ndarray | None:
    """The labels that PLINK wrote for a matrix, if it did."""
    if file.suffix in _PLINK_ENDINGS:
        url, name = (each.rpartition(".")[0] if file.decompressor else each for each in (file.url, file.name))
        with suppress(FileNotFoundError), (ids := InputFile(f"{url}.id", f"{name}.id")).open():
            return sample_ids(ids)
    return None


def _has_diagonal(edge: set[float], file: InputFile, options: ReadOptions) -> bool:
    """Whether the values on the triangle's long edge are the diagonal, where nothing else tells."""
    if options.diagonal is not None:
        return options.diagonal
    if file.suffix == ".rel" or edge in ({0}, {1}):
        return True
    raise InputError(
        f"{file.name} is a triangle, which may hold the diagonal or leave out one of zeros; "
        "pass --diagonal or --no-diagonal (diagonal=)"
    )


class _Rows:
    """Reads the values, and meanwhile notes the rows' number, their names, and the values on the long edge."""

    def __init__(self, text: DelimitedText, shape: _Shape) -> None:
        self._text, self._shape = text, shape
        self.count = 0
        self.names: list[str] = []
        self.edge: set[float] = set()

    def strips(self) -> Iterator[np.ndarray]:
        """The values of a triangle as one column, and those of a square as its rows."""
        delimiter, row, start = self._text.delimiter, "", 0
        for piece in self._text.pieces(self._shape.line):
            rows = {}
            for line, more in enumerate(piece.text.split("\n"), piece.place.line):
                if more := more.strip().rstrip(delimiter):
                    row, start = (row + delimiter + more, start) if row else (more, line)
                    if (values := self._values(row, start)) is not None:
                        rows[start], row = values, ""
            yield self._numbers({line: values for line, values in rows.items() if values})
        if row:
            raise self._wrong_length(start)

    @property
    def _length(self) -> int:
        return self._shape.first + self.count * self._shape.step

    def _values(self, row: str, line: int) -> str | None:
        """The text of the next row's values, or None if it goes on in the next line. A name may be several words."""
        delimiter, shape = self._text.delimiter, self._shape
        spare = row.count(delimiter) + 1 - self._length
        *name, values = (row + delimiter).split(delimiter, max(spare, 0))
        values = values.removesuffix(delimiter)
        is_short = spare < shape.has_names or is_label(values.partition(delimiter)[0])
        if is_short and shape.size:
            return None
        if self._length < 0 or spare < shape.has_names or not self._is_name(name, values):
            raise self._wrong_length(line)
        self.count += 1
        if name:
            self.names.append(delimiter.join(name).strip(' "'))
        return values

    def _is_name(self, words: list[str], values: str) -> bool:
        """Spare numbers are values too many, unless they end a name of PHYLIP's, such as "Sample 1"."""
        if not self._shape.has_names:
            return not words
        numbers = "".join(filter(may_be_number, words[1:]))
        is_phylips = bool(self._shape.size) and len(" ".join(words)) <= 10 and is_label(words[0])
        return not numbers or (is_phylips and numbers.isdecimal() and ("." in values or not values))

    def _numbers(self, rows: dict[int, str]) -> np.ndarray:
        shape = self._shape
        if not rows:
            return np.empty((0, 1 if shape.step else shape.first))
        cells = pc.split_pattern(text_column(list(rows.values())).chunk(0), self._text.delimiter)
        ends = as_vector(cells.offsets, np.int32)
        try:
            values = to_numbers(cells.flatten(), self._text)
        except NotANumberError as error:
            line = list(rows)[np.searchsorted(ends, error.place, "right") - 1]
            raise InputError(f"line {line} of {self._text.name}: {error}") from None
        self.edge.update(values[ends[1:] - 1 if shape.step > 0 else ends[:-1]].tolist())
        return values.reshape(-1, 1 if shape.step else shape.first)

    def _wrong_length(self, line: int) -> InputError:
        return InputError(
            f"the row on line {line} of {self._text.name} does not have the {max(self._length, 0):,} values "
            "that follow from the rows above it"
        )


def _ragged_shape(head: list[Row]) -> _Shape | None:
    """Rows that each have one cell more, or one fewer, than the one above. A title or header may come first."""
    for start, row in enumerate(head[:-2][:4]):
        rows = head[start:]
        has_names = all(is_label(each.cells[0]) for each in rows)
        counts = [len(without_blank_end(each.cells)) - has_names for each in rows]
        step = counts[1] - counts[0]
        is_regular = abs(step) == 1 and counts == list(range(counts[0], counts[-1] + step, step))
        has_a_tip = counts[0] <= 1 if step > 0 else counts[-1] <= 1 or len(rows) >= 20
        is_padded = all(len(each.cells) == len(row.cells) for each in rows)
        if is_regular and has_a_tip and not is_padded and all(map(may_be_number, row.cells[has_names:])):
            above = tuple(filter(None, head[start - 1].cells)) if start else ()
            return _Shape(row.line, counts[0], step, has_names, header=above * (len(above) >= len(rows)))
        if not any(map(is_label, row.cells)):
            break
    return None


def _phylip_shape(head: list[Row]) -> _Shape | None:
    """A line with the number of rows, then the rows of a triangle or a square, each after its name."""
    top, *lines = (list(filter(None, row.cells)) for row in head)
    if len(top) != 1 or not top[0].isdecimal() or len(lines) < 2 or (size := int(top[0])) < 2:
        return None
    lines = _with_numbered_names_joined(lines)
    first, second = lines[:2]
    # The rows of a lower triangle with its diagonal all end alike.
    ends_alike = all(words[-1] == first[-1] for words in lines[:6]) and may_be_number(first[-1])
    is_numbered = first[0].isdecimal() and first[0] != second[0] and not (len(first) == 1 and ends_alike)
    has_names = is_label(first[0]) or is_numbered
    values, next_values = ([word for word in words[has_names:] if may_be_number(word)] for words in lines[:2])
    if len(values) <= 1 and len(next_values) == len(values) + 1:
        return _Shape(head[1].line, int(bool(values) and (ends_alike or not has_names)), 1, has_names, size)
    if not has_names or len(values) < min(size - 1, 5):
        return None
    begins_with_zero = not values[0].strip("0.,")
    if is_numbered and not (begins_with_zero and len(values) <= size and len(values) != size - 1):
        return None
    if len(values) >= size or (begins_with_zero and len(values) < size - 1):
        is_upper = len(values) == size == len(next_values) + 1
        return _Shape(head[1].line, size, -1 if is_upper else 0, True, size)
    return _Shape(head[1].line, size - 1, -1, True, size)


def _with_numbered_names_joined(lines: list[list[str]]) -> list[list[str]]:
    """Names such as "Sample 1" show by whole numbers that never repeat, before values with fractions."""
    numbers = ["".join(words[1:2]) for words in lines if is_label(words[0])]
    are_names = (
        len(set(numbers)) == len(numbers) > 2 and all(map(str.isdecimal, numbers)) and numbers[0] != "0"
    )
    if are_names and any("." in words[-1] for words in lines):
        return [words[:1] + words[2:] if is_label(words[0]) else words for words in lines]
    return lines
