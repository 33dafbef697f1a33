"""The rows of a text as labels and numbers, which Arrow's CSV reader splits and converts.

Arrow takes only rows of equal length. A passage with comments, blank rows or uneven ones is split as the head is.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from distmmf.errors import InputError
from distmmf.sources.protocol import describe_index
from distmmf.sources.readers.arrow_columns import as_vector, dense_rows, text_column
from distmmf.sources.readers.cells import GAPS, may_be_number, to_number
from distmmf.sources.readers.text.delimited import (
    WHITESPACE,
    DelimitedText,
    Passage,
    Row,
    has_odd_quotes,
    single_spaced,
)

_PLAIN_NUMBER = r"^-?(\d+\{mark}?\d*|\{mark}\d+)([eE][-+]?\d+)?$"


class Batch(NamedTuple):
    """The rows of a passage: the text of each column of labels, and the values."""

    labels: list[pa.Array]
    values: np.ndarray


class NotANumberError(ValueError):
    """The cell at `place` holds text."""

    def __init__(self, place: int, cell: str) -> None:
        super().__init__(f"{cell[:40]!r} is not a number")
        self.place, self.cell = place, cell


def read_columns(
    text: DelimitedText, data: bytes, width: int, types: dict[int, pa.DataType], gaps: Collection[str] = ()
) -> pa.RecordBatch:
    """Some columns, named by their positions. Uneven rows and cells of other types raise `ArrowInvalid`."""
    named = {str(column): kind for column, kind in types.items()}
    quote = b'"' in data and '"'
    table = csv.read_csv(
        pa.py_buffer(data or b"\n"),
        csv.ReadOptions(
            column_names=list(map(str, range(width))), use_threads=False, block_size=len(data) + 2
        ),
        csv.ParseOptions(delimiter=text.delimiter, quote_char=quote, newlines_in_values=bool(quote)),
        csv.ConvertOptions(
            column_types=named,
            include_columns=list(named),
            null_values=gaps,
            decimal_point=text.decimal or ".",
        ),
    )
    return (
        table.combine_chunks().to_batches()[0] if len(table) else pa.RecordBatch.from_pylist([], table.schema)
    )


def to_numbers(cells: pa.Array, text: DelimitedText) -> np.ndarray:
    """Cells as numbers. Each distinct cell that is no plain number, such as TRUE or 1,250.5, is judged once."""
    if text.decimal != "," and not text.gaps:
        with suppress(pa.ArrowInvalid):
            return as_vector(cells, np.float64)
    cells, values, mark = pc.utf8_trim_whitespace(cells), np.empty(len(cells)), text.decimal or "."
    is_plain = pc.match_substring_regex(cells, _PLAIN_NUMBER.format(mark=mark))
    plain = as_vector(is_plain, bool)
    values[plain] = as_vector(pc.replace_substring(cells.filter(is_plain), mark, "."), np.float64)
    odd = cells.filter(pc.invert(is_plain)).dictionary_encode()
    distinct, places = odd.dictionary.to_pylist(), as_vector(odd.indices, np.int64)
    meanings = [np.nan if cell in text.gaps else to_number(cell, text.decimal) for cell in distinct]
    if None in meanings:
        first = meanings.index(None)
        raise NotANumberError(int(np.flatnonzero(~plain)[np.argmax(places == first)]), distinct[first])
    values[~plain] = np.array(meanings)[places]
    return values


@dataclass(frozen=True)
class Parser:
    """Reads the rows of a text from `first_line` on, which have `width` columns."""

    text: DelimitedText
    first_line: int
    width: int
    labels: list[int]
    values: list[int]
    blank: list[int]
    """The columns that must stay empty."""
    names: np.ndarray | None = None
    gives_advice: bool = True
    """Whether the reading options could mend a bad row, as they cannot in a format with rules of its own."""

    def passages(self) -> Iterator[Passage]:
        return self.text.passages(self.first_line, self.width)

    def parse(self, passage: Passage, values: list[int] | None = None) -> Batch:
        """The labels, and these columns of values or else all."""
        values = self.values if values is None else values
        with suppress(pa.ArrowInvalid, NotANumberError):
            if not has_odd_quotes(passage.data) and (batch := self._parse_regular(passage.data, values)):
                return batch
        rows = self.text.rows(passage)
        if has_odd_quotes(passage.data) and rows and "\n" in rows[-1].cells[-1]:
            line = rows[-1].line
            fault = f"line {line} of {self.text.name} opens a quote that is never closed"
            raise self._refusal(fault, f"mend it, or pass --skip-line {line} (skip_lines=) to leave it out")
        cells = list(map(self._evened, rows))
        labels = [text_column([each[column] for each in cells]) for column in self.labels]
        numbers = text_column([each[column] for each in cells for column in values])
        try:
            return Batch(labels, to_numbers(numbers, self.text).reshape(len(rows), len(values)))
        except NotANumberError as error:
            row, column = divmod(error.place, len(values))
            raise self._bad_cell(rows[row], values[column], error) from None

    def _parse_regular(self, data: bytes, values: list[int]) -> Batch | None:
        """None if there is more to the text than rows of one length."""
        text, names = self.text, list(map(str, values))
        data = single_spaced(data) if text.delimiter == WHITESPACE else data
        read, texts = partial(read_columns, text, data, self.width), [0, *self.labels, *self.blank]
        try:
            types = dict.fromkeys(texts, pa.string()) | dict.fromkeys(values, pa.float64())
            table = read(types, GAPS | text.gaps)
            numbers = dense_rows(table.select(names), np.dtype(float))
        except pa.ArrowInvalid:
            table = read(dict.fromkeys(texts + values, pa.string()))
            numbers = to_numbers(pa.concat_arrays(table.select(names).columns), text)
            numbers = numbers.reshape(len(names), -1).T
        cells = [pc.utf8_trim_whitespace(table[str(column)]) for column in self.labels + self.blank]
        if any(pc.max(column).as_py() for column in cells[len(self.labels) :]):
            return None
        if any(_may_hide_odd_lines(table[str(column)]) for column in {0, *self.labels}):
            odd_line = rf'\n(?:[ "]*[#%]|[ \t"{re.escape(text.delimiter)}]+\n)'.encode()
            if re.search(odd_line, b"\n%b\n" % data) or (text.delimiter != WHITESPACE and b' "' in data):
                return None
        return Batch(cells[: len(self.labels)], numbers)

    def _evened(self, row: Row) -> list[str]:
        """A row's cells. It may have too many at its end, or too few, if they are empty or not needed."""
        line, cells = row
        if len(cells) != self.width and (
            any(cells[self.width :]) or len(cells) <= max(self.labels + self.values)
        ):
            fault = f"line {line} of {self.text.name} has {len(cells)} fields where {self.width} are expected"
            raise self._refusal(fault, self._row_advice(line))
        if filled := [column for column in self.blank if any(cells[column : column + 1])]:
            raise InputError(
                f"line {line} of {self.text.name} has {cells[filled[0]][:40]!r} in column {filled[0]}, which is "
                "unnamed and empty in the first rows; name that column in a header"
            )
        return cells

    def _bad_cell(self, row: Row, column: int, error: NotANumberError) -> InputError:
        if may_be_number(error.cell):
            advice = "pass --decimal (decimal=) or mend it"
        elif len(self.values) > 1 and not any(
            row.cells[each] and may_be_number(row.cells[each]) for each in self.values
        ):
            advice = self._row_advice(row.line)
        else:
            advice = (
                "pass --missing (missing=) if it marks a gap, --drop or --index-column for that column, "
                f"or --skip-line {row.line} (skip_lines=) for that row"
            )
        where = f"line {row.line}, column {describe_index(self.names, column)}"
        return self._refusal(f"{where} of {self.text.name}: {error}", advice)

    def _row_advice(self, line: int) -> str:
        """What to do about a line that is no row of the table. A title just above it is no row either."""
        lines = list(takewhile(lambda each: each <= line, self.text.lines_of_rows(self.first_line)))
        before = len(lines) - 1
        breaks = [row for row in range(max(1, before - 3), before + 1) if lines[row] > lines[row - 1] + 1]
        rows = breaks[0] if 0 < len(breaks) < min(3, before) else before
        ends = f"--rows {rows} (rows=) if the table ends above it, " if rows else ""
        return (
            f"mend it, or pass --skip-line {line} (skip_lines=) to leave it out, {ends}"
            "or --skip-rows (skip_rows=) if the table begins below it"
        )

    def _refusal(self, fault: str, advice: str) -> InputError:
        return InputError(f"{fault}; {advice}" if self.gives_advice else fault)


def _may_hide_odd_lines(column: pa.Array) -> bool:
    """A comment, a blank row or a quote after a space leaves a gap, or a text that sorts before "&"."""
    return (pc.min(column).as_py() or "") < "&" if column.type == pa.string() else column.null_count > 0
