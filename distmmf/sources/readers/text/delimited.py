"""Lines of delimited text as cells, and cells as arrays."""

from __future__ import annotations

import csv
import logging
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import IO, NamedTuple

import numpy as np

from distmmf.errors import InputError
from distmmf.runtime.memory import core_count
from distmmf.sources.options import ReadOptions
from distmmf.sources.protocol import describe_index
from distmmf.sources.readers.text.cells import GAPS, find_decimal, is_comment, may_be_number, to_number

WHITESPACE = " "
BATCH_CHARACTERS = 2**21
ARROW_CHARACTERS = 2**18
"""Shorter text is parsed before Arrow would have been imported."""

_DELIMITERS = ("\t", ";", "|", ",", WHITESPACE)
_HEAD_ROWS, _LEAST_HEAD_ROWS, _HEAD_CHARACTERS = 200, 24, 2**16
_MOST_LINE_CHARACTERS = 2**27
_MOST_THREADS = 4
_NETWORKX_WEIGHT = re.compile(r"\{'weight': ([^,}]+)\}")

logger = logging.getLogger("distmmf")


class Row(NamedTuple):
    line: int
    cells: list[str]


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
    """Consecutive rows: an array for each column of labels, and the values."""

    labels: list[np.ndarray]
    values: np.ndarray


class DelimitedText:
    """A text of rows. Its first ones, `head`, show its delimiter and decimal mark."""

    def __init__(
        self, open_text: Callable[[], AbstractContextManager[IO[str]]], name: str, options: ReadOptions
    ):
        self.name, self._open_text, self._gaps = name, open_text, options.gap_texts
        lines = self._first_lines(options.skip_rows)
        self.delimiter = _given_delimiter(options.delimiter) or _find_delimiter(lines)
        rows = list(self._rows(lines, options.skip_rows + 1))
        unmarked = [row for row in rows if not is_comment(row.cells, 0)] or rows
        self._width = len(unmarked[-1].cells) if rows else 0
        self.comments = [row for row in rows if is_comment(row.cells, self._width)]
        self.head = [row for row in rows if not is_comment(row.cells, self._width)]
        if not self.head:
            raise InputError(f"{name} is empty: it has no rows of numbers")
        if options.decimal not in (None, ".", ","):
            raise InputError(f"the decimal mark is . or , and not {options.decimal!r}")
        cells = (cell for row in reversed(self.head) for cell in row.cells)
        self.decimal = options.decimal or find_decimal(cells, self.delimiter, name)

    def count_rows(self, first_line: int) -> int:
        """How many lines from this one on hold anything."""
        with self._open_text() as file:
            return sum(map(self._is_row, islice(file, first_line - 1, None)))

    def undecided_header(self, row: Row) -> InputError:
        return InputError(
            f"line {row.line} of {self.name} ({', '.join(row.cells[:3])[:60]}, …) may be a header or data; "
            "pass --header or --no-header (header=)"
        )

    def batches(self, columns: Columns) -> Iterator[Batch]:
        """All the rows, parsed a few batches ahead."""
        threads = min(core_count(), _MOST_THREADS)
        with ThreadPoolExecutor(threads) as pool:
            pending: deque[Future[Batch]] = deque()
            for line, text in self._texts(columns):
                pending.append(pool.submit(self._parse, text, line, columns))
                if len(pending) > threads:
                    yield pending.popleft().result()
            yield from (batch.result() for batch in pending)

    def _is_row(self, line: str) -> bool:
        if line.lstrip(' "').startswith(("#", "%", "`")):
            return not any(is_comment(row.cells, self._width) for row in self._rows([line], 0))
        return bool(line.strip(self.delimiter + ' \t\n"'))

    def _first_lines(self, skipped: int) -> list[str]:
        lines, rows, characters = [], 0, 0
        with self._open_text() as file:
            for line in islice(iter(lambda: self._read_line(file), ""), skipped, None):
                lines.append(line)
                if line.strip()[:1] not in "#%":
                    rows, characters = rows + 1, characters + len(line)
                if rows >= (_LEAST_HEAD_ROWS if characters > _HEAD_CHARACTERS else _HEAD_ROWS):
                    break
        if any("\0" in line for line in lines):
            raise InputError(f"{self.name} holds NUL bytes: it is binary, or needs --encoding (encoding=)")
        return lines

    def _read_line(self, file: IO[str]) -> str:
        if len(line := file.readline(_MOST_LINE_CHARACTERS)) == _MOST_LINE_CHARACTERS:
            raise InputError(f"{self.name} has a line of over {_MOST_LINE_CHARACTERS:,} characters")
        return line

    def _texts(self, columns: Columns) -> Iterator[tuple[int, str]]:
        """Pieces of whole rows, each with the number of its first line."""
        # Each column of a piece has a cost of its own, so wide rows come in larger pieces.
        line, size = columns.first_line, BATCH_CHARACTERS * min(1 + columns.width // 1000, 8)
        with self._open_text() as file:
            deque(islice(file, line - 1), maxlen=0)
            while text := file.read(size) + self._read_line(file):
                if '"' in text and text.count('"') % 2:
                    for more in islice(file, _HEAD_ROWS):
                        text += more
                        if more.count('"') % 2:
                            break
                yield line, text
                line += int(np.count_nonzero(np.frombuffer(text.encode(), np.uint8) == ord("\n")))

    def _rows(self, lines: Iterable[str], first_line: int) -> Iterator[Row]:
        reader, line = _split(lines, self.delimiter), first_line
        for cells in reader:
            if any(cells := list(map(str.strip, cells))):
                yield Row(
                    line, ["NA" if cell in self._gaps else cell for cell in cells] if self._gaps else cells
                )
            line = first_line + reader.line_num  # type: ignore[attr-defined]

    def _parse(self, text: str, line: int, columns: Columns) -> Batch:
        if len(text) >= ARROW_CHARACTERS:
            from distmmf.sources.readers.text.arrow_text import parse_regular

            if parsed := parse_regular(text, self.delimiter, self.decimal, self._gaps, columns):
                return parsed
        rows = []
        for row in self._rows((each + "\n" for each in text.split("\n")), line):
            if is_comment(row.cells, self._width):
                logger.debug("Line %d of %s is a comment", row.line, self.name)
            else:
                rows.append(self._checked(row, columns))
        values = np.array([self._values(row, columns) for row in rows], float)
        labels = [text_labels([row.cells[column] for row in rows]) for column in columns.labels]
        return Batch(labels, values.reshape(len(rows), len(columns.values)))

    def _checked(self, row: Row, columns: Columns) -> Row:
        cells, needed = row.cells, max(columns.labels + columns.values[-1:]) + 1
        if len(cells) < needed or any(cells[columns.width :]):
            raise InputError(
                f"line {row.line} of {self.name} has {len(cells)} fields where {columns.width} are expected; "
                "mend it or, if it is above the table, pass --skip-rows (skip_rows=)"
            )
        for column in columns.blank:
            if column < len(cells) and cells[column]:
                raise InputError(
                    f"line {row.line} of {self.name} has {cells[column][:40]!r} in column {column}, which is "
                    "unnamed and empty in the first rows; name that column in a header"
                )
        return row

    def _values(self, row: Row, columns: Columns) -> list[float | None]:
        cells = [row.cells[column] for column in columns.values]
        if self.decimal != "," and "_" not in "".join(cells):
            with suppress(ValueError):
                return [np.nan if cell in GAPS else float(cell) for cell in cells]
        values = [to_number(cell, self.decimal) for cell in cells]
        if None not in values:
            return values
        place = values.index(None)
        remedy = (
            "pass --decimal (decimal=) or mend it"
            if may_be_number(cells[place])
            else "pass --missing (missing=) if it marks a gap, or --drop or --index-column for that column"
        )
        raise InputError(
            f"line {row.line}, column {describe_index(columns.names, columns.values[place])} of {self.name}: "
            f"{cells[place][:40]!r} is not a number; {remedy}"
        )


def text_labels(cells: list[str]) -> np.ndarray:
    """Labels as integers if they are all written as plain integers, else as text."""
    with suppress(ValueError, OverflowError):
        numbers = list(map(int, cells))
        if list(map(str, numbers)) == cells:
            return np.array(numbers, np.int64)
    return np.array(cells, str)


def join_labels(parts: list[np.ndarray]) -> np.ndarray:
    if any(part.dtype.kind == "U" for part in parts):
        parts = [part if part.dtype.kind == "U" else np.array(list(map(str, part)), str) for part in parts]
    return np.concatenate(parts)


def _split(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    if delimiter == WHITESPACE:
        lines = (" ".join(_NETWORKX_WEIGHT.sub(r"\1", line).split()) for line in lines)
    # A quote in a comment must not open a cell.
    lines = (line.replace('"', "") if line.startswith(("# ", "% ")) else line for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _given_delimiter(delimiter: str | None) -> str | None:
    delimiter = {"tab": "\t", "\\t": "\t", "space": WHITESPACE}.get(delimiter or "", delimiter)
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise InputError(f"the delimiter is one character, tab or space, and not {delimiter!r}")
    return delimiter


def _find_delimiter(lines: list[str]) -> str:
    """The one that cuts the last lines into equally many cells, the most of them numbers."""
    sample = [line[:4096] for line in lines if line.strip()[:1] not in "#%"][-12:] or lines[-12:]

    def score(delimiter: str) -> float:
        rows = [cells[:20] for cells in _split(sample, delimiter) if any(cells)]
        width = Counter(map(len, reversed(rows))).most_common(1)[0][0] if rows else 0
        regular = [cells[1:] for cells in rows if len(cells) == width > 1]
        # "a;b;1,5" is no pair of a label and a number.
        weight = 3 if delimiter == ";" else 1
        return sum(0.01 + weight * sum(map(may_be_number, cells)) / len(cells) for cells in regular)

    return max(_DELIMITERS, key=score)
