"""The rows of a text as labels and numbers. Arrow's CSV reader splits and converts them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from distmmf.errors import InputError
from distmmf.sources.protocol import describe_index
from distmmf.sources.readers.arrow_columns import as_vector, dense_rows
from distmmf.sources.readers.cells import GAPS, may_be_number, to_number
from distmmf.sources.readers.text.delimited import DelimitedText, Piece, Place, has_odd_quotes
from distmmf.sources.streams import read_ahead

_PLAIN_NUMBER = r"^-?(\d+\{mark}?\d*|\{mark}\d+)([eE][-+]?\d+)?$"


@dataclass(frozen=True)
class Columns:
    """Where a file's data begins, and what each of its columns holds."""

    first_line: int
    width: int
    labels: list[int]
    values: list[int]
    blank: list[int]
    """Columns that must stay empty."""
    names: np.ndarray | None


class Batch(NamedTuple):
    """The rows of a piece: the text of each column of labels, and the values."""

    labels: list[pa.Array]
    values: np.ndarray
    place: Place


class NotANumberError(ValueError):
    """The cell at `place` holds text."""

    def __init__(self, place: int, cell: str) -> None:
        super().__init__(f"{cell[:40]!r} is not a number")
        self.place, self.cell = place, cell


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
    """Reads some of a text's columns."""

    text: DelimitedText
    columns: Columns
    gives_advice: bool = True
    """Whether the reading options could mend a bad row, as they cannot in a format with rules of its own."""

    def batches(self, values: list[int] | None = None) -> Iterator[Batch]:
        pieces = self.text.pieces(self.columns.first_line, self.columns.width)
        return read_ahead(lambda piece: self.parse(piece, values), pieces)

    def parse(self, piece: Piece, values: list[int] | None = None) -> Batch:
        """The labels, and these columns of values or else all."""
        values = self.columns.values if values is None else values
        texts = self.columns.labels + self.columns.blank
        try:
            table = self._read(piece, texts, values)
            numbers = dense_rows(table.select(range(len(texts), len(texts) + len(values))), np.dtype(float))
        except pa.ArrowInvalid:
            piece = self._evened(piece)
            table = self._read(piece, texts + values, [])
            numbers = self._numbers(piece, table.columns[len(texts) :][: len(values)], values, len(table))
        cells = list(map(pc.utf8_trim_whitespace, table.columns[: len(texts)]))
        labels = len(self.columns.labels)
        for column, found in zip(self.columns.blank, cells[labels:], strict=True):
            self._require_empty(piece, column, found)
        self._require_closed_quotes(piece, len(table))
        return Batch(cells[:labels], numbers, piece.place)

    def _read(
        self,
        piece: Piece,
        texts: list[int],
        numbers: list[int],
        on_uneven: Callable[[Any], str] | None = None,
    ) -> pa.RecordBatch:
        types = dict.fromkeys(map(str, texts), pa.string()) | dict.fromkeys(map(str, numbers), pa.float64())
        # Arrow takes an empty choice for all columns, and refuses an empty text.
        types, data = types or {"0": pa.string()}, (piece.text or "\n").encode()
        names = list(map(str, range(self.columns.width)))
        table = csv.read_csv(
            pa.py_buffer(data),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            csv.ParseOptions(
                delimiter=self.text.delimiter, newlines_in_values=True, invalid_row_handler=on_uneven
            ),
            csv.ConvertOptions(
                column_types=types,
                include_columns=list(types),
                null_values=GAPS | self.text.gaps,
                decimal_point=self.text.decimal or ".",
            ),
        )
        batches = table.combine_chunks().to_batches()
        return batches[0] if batches else pa.record_batch([[]] * len(types), table.schema)

    def _evened(self, piece: Piece) -> Piece:
        """Add or remove the empty cells that some rows have at their ends. Other uneven rows are refused."""
        uneven: dict[str, int] = {}

        def note(row: Any) -> str:
            uneven[row.text] = row.actual_columns
            return "skip"

        self._read(piece, [], [], note)
        width, delimiter = self.columns.width, self.text.delimiter
        needed, rows = max(self.columns.labels + self.columns.values) + 1, iter(range(len(piece.text)))

        def evened(row: str) -> str:
            place, found = next(rows), uneven.get(row, width)
            if needed <= found <= width:
                return row + delimiter * (width - found)
            kept, *spare = row.rsplit(delimiter, max(found - width, 0))
            if found < needed or "".join(spare).strip(' "'):
                line = self.text.row_lines(piece)[place]
                fault = f"line {line} of {self.text.name} has {found} fields where {width} are expected"
                raise self._refusal(fault, self._row_advice(line))
            return kept

        return self.text.replace_rows(piece, evened) if uneven else piece

    def _numbers(self, piece: Piece, cells: list[pa.Array], values: list[int], rows: int) -> np.ndarray:
        if not cells:
            return np.empty((rows, 0))
        try:
            return to_numbers(pa.concat_arrays(cells), self.text).reshape(len(cells), rows).T.copy()
        except NotANumberError as error:
            column, row = divmod(error.place, rows)
            line, found = self.text.row_lines(piece)[row], [each[row].as_py() for each in cells]
            if may_be_number(error.cell):
                advice = "pass --decimal (decimal=) or mend it"
            elif len(found) > 1 and not any(map(may_be_number, filter(None, found))):
                advice = self._row_advice(line)
            else:
                advice = (
                    "pass --missing (missing=) if it marks a gap, --drop or --index-column for that column, "
                    f"or --skip-line {line} (skip_lines=) for that row"
                )
            where = f"line {line}, column {describe_index(self.columns.names, values[column])}"
            raise self._refusal(f"{where} of {self.text.name}: {error}", advice) from None

    def _row_advice(self, line: int) -> str:
        """What to do about a line that is no row of the table. A title just above it is no row either."""
        lines = list(takewhile(lambda each: each <= line, self.text.lines_of_rows(self.columns.first_line)))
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

    def _require_empty(self, piece: Piece, column: int, cells: pa.Array) -> None:
        if len(filled := np.flatnonzero(as_vector(pc.utf8_length(cells), np.int32))):
            raise InputError(
                f"line {self.text.row_lines(piece)[filled[0]]} of {self.text.name} has "
                f"{cells[int(filled[0])].as_py()[:40]!r} in column {column}, which is unnamed and empty in the "
                "first rows; name that column in a header"
            )

    def _require_closed_quotes(self, piece: Piece, rows: int) -> None:
        """A quote that is never closed swallows the rows below it."""
        if has_odd_quotes(piece.text) and len(lines := self.text.row_lines(piece)) > rows:
            raise InputError(f"line {lines[rows - 1]} of {self.text.name} opens a quote that is never closed")
