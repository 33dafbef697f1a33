"""A delimited text: its first rows, which show how it is written, and the passages in which the rest is read."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import islice, pairwise
from typing import IO, Any, NamedTuple

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.options import ReadOptions
from distmmf.sources.readers.cells import find_decimal, is_comment, may_be_number
from distmmf.sources.readers.failures import NoRowsError
from distmmf.sources.readers.input_file import InputFile

WHITESPACE = " "
PASSAGE_CHARACTERS = 2**22

_DELIMITERS = ("\t", ";", "|", ",", WHITESPACE)
_HEAD_ROWS, _LEAST_HEAD_ROWS, _HEAD_CHARACTERS = 200, 24, 2**16
_MOST_LINE_CHARACTERS = 2**27
_TEXT_IN_A_CELL = re.compile(r'[,;]"?[^\W\d]|[^\W\d]"?[,;]|\t[^\t\n]*[^\W\d] \S')
"""A word beside another delimiter, whose cells may then hold spaces."""
_NETWORKX_WEIGHT = re.compile(rb"\{'weight': ([^,}]+)\}")


class Row(NamedTuple):
    line: int
    cells: list[str]


class Place(NamedTuple):
    """Where a passage lies, so that it can be read again."""

    position: int
    characters: int
    line: int


class Passage(NamedTuple):
    """Whole rows in UTF-8, with the lines to skip left empty."""

    data: bytes
    place: Place


class DelimitedText:
    """A text of rows. Its first ones, `head`, show its delimiter and decimal mark."""

    def __init__(
        self, open_text: Callable[[], AbstractContextManager[IO[str]]], name: str, options: ReadOptions
    ) -> None:
        self.name, self.gaps, self.most_rows = name, options.gap_texts, options.rows
        self._open_text, self.skipped = open_text, frozenset(options.skip_lines or ())
        lines = self._first_lines(options.skip_rows)
        self.delimiter = _given_delimiter(options.delimiter) or _find_delimiter(lines)
        rows = [
            Row(line, ["NA" if cell in self.gaps else cell for cell in cells])
            for line, cells in _split("".join(lines), self.delimiter, options.skip_rows + 1, name)
        ]
        if options.rows is not None:
            rows = _first_table(rows, options.rows)
        unmarked = [row for row in rows if not is_comment(row.cells, 0)] or rows
        # Matrix Market has no labels, so there a line that begins with % can only be a comment.
        self._width = len(unmarked[-1].cells) if rows and options.format != "mtx" else 0
        self.comments = [row for row in rows if is_comment(row.cells, self._width)]
        self.head = [row for row in rows if not is_comment(row.cells, self._width)]
        if not self.head:
            raise NoRowsError(f"{name} is empty: it has no rows of numbers")
        cells = (cell for row in reversed(self.head) for cell in row.cells)
        self.decimal = options.decimal or find_decimal(cells, self.delimiter, name)

    @classmethod
    def in_file(cls, file: InputFile, options: ReadOptions) -> DelimitedText:
        return cls(partial(file.open_text, options.encoding), file.name, options)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "head": [], "comments": []}

    def passages(self, line: int, width: int = 0) -> Iterator[Passage]:
        """The table from this line on. Each column of a passage has a cost, so a wide one comes in longer passages."""
        size, remaining = PASSAGE_CHARACTERS * min(1 + width // 2000, 4), self.most_rows
        with self._open_text() as file:
            for _ in range(line - 1):
                file.readline()
            while remaining != 0:
                position, text = file.tell(), file.read(size) + self._read_line(file)
                if not text:
                    return
                if '"' in text and has_odd_quotes(text.encode()):
                    text += _rest_of_cell(file)
                passage = self._passage(text, position, line)
                if remaining is not None:
                    if len(lines := self._row_lines(passage)) > remaining:
                        kept = text.split("\n")[: lines[remaining] - line]
                        passage = self._passage("\n".join(kept), position, line)
                    remaining = max(remaining - len(lines), 0)
                yield passage
                line += _count(passage.data, "\n")

    def passages_at(self, places: Iterable[Place]) -> Iterator[Passage]:
        with self._open_text() as file:
            for position, characters, line in places:
                # Seeking in a compressed file may start again from its beginning.
                if file.tell() != position:
                    file.seek(position)
                yield self._passage(file.read(characters), position, line)

    def rows(self, passage: Passage) -> list[Row]:
        """The cells of each row, which may differ in number. This is several times as slow as Arrow."""
        rows = _split(passage.data.decode(), self.delimiter, passage.place.line, self.name)
        return [row for row in rows if not is_comment(row.cells, self._width)]

    def lines(self, passage: Passage) -> dict[int, str]:
        """The lines that are neither blank nor comments, by their numbers."""
        return {
            number: line
            for number, line in enumerate(passage.data.decode().split("\n"), passage.place.line)
            if (start := line.lstrip(f' \t"{self.delimiter}')[:1])
            and (start not in "#%`" or self.rows(passage._replace(data=line.encode())))
        }

    def lines_of_rows(self, first_line: int) -> Iterator[int]:
        """The line on which each row begins, from this one on."""
        return (line for passage in self.passages(first_line) for line in self._row_lines(passage))

    def count_rows(self, first_line: int) -> int:
        return sum(1 for _ in self.lines_of_rows(first_line))

    def undecided_header(self, row: Row) -> InputError:
        return InputError(
            f"line {row.line} of {self.name} ({', '.join(row.cells[:3])[:60]}, …) may be a header or data; "
            "pass --header or --no-header (header=)"
        )

    def _first_lines(self, skipped: int) -> list[str]:
        lines, rows, characters = [], 0, 0
        with self._open_text() as file:
            for number, line in islice(enumerate(iter(lambda: self._read_line(file), ""), 1), skipped, None):
                lines.append("\n" if number in self.skipped else line)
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

    def _passage(self, text: str, position: int, line: int) -> Passage:
        place = Place(position, len(text), line)
        if any(each >= line for each in self.skipped):
            text = "\n".join(
                "" if n in self.skipped else each for n, each in enumerate(text.split("\n"), line)
            )
        return Passage(text.encode(), place)

    def _row_lines(self, passage: Passage) -> list[int]:
        lines = self.lines(passage)
        has_tall_cells = any(line.count('"') % 2 for line in lines.values())
        return [row.line for row in self.rows(passage)] if has_tall_cells else list(lines)


def single_spaced(data: bytes) -> bytes:
    """Aligned columns with one space between them, and none at either end of a line."""
    data = _NETWORKX_WEIGHT.sub(rb"\1", data) if b"{" in data else data
    data = data if data.isascii() else data.replace("\u00a0".encode(), b" ")
    codes = np.frombuffer(b"\n%b\n" % data.replace(b"\t", b" "), np.uint8)
    codes = codes[:-1][(codes[:-1] != ord(" ")) | (codes[1:] > ord(" "))]
    return codes[1:][(codes[1:] != ord(" ")) | (codes[:-1] != ord("\n"))].tobytes()


def has_odd_quotes(data: bytes) -> bool:
    return b'"' in data and _count(data, '"') % 2 == 1


def _count(data: bytes, mark: str) -> int:
    """Several times as fast as `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(mark)))


def _rest_of_cell(file: IO[str]) -> str:
    """The next few lines, up to the one that closes a quote."""
    text = ""
    for line in islice(iter(file.readline, ""), _HEAD_ROWS):
        text += line
        if line.count('"') % 2:
            break
    return text


def _split(text: str, delimiter: str, first_line: int = 1, name: str = "the text") -> Iterator[Row]:
    """The rows that are not blank. Unlike Arrow, this takes rows of any length, and tells their lines."""
    lines = io.StringIO(single_spaced(text.encode()).decode() if delimiter == WHITESPACE else text)
    # A quote in a comment must not open a cell.
    unquoted = (line.replace('"', "") if line[0] in "#%" and line.count('"') % 2 else line for line in lines)
    reader, line = csv.reader(unquoted, delimiter=delimiter, skipinitialspace=True), first_line
    try:
        for cells in reader:
            if any(cells := list(map(str.strip, cells))):
                yield Row(line, cells)
            line = first_line + reader.line_num
    except csv.Error:
        raise InputError(
            f"line {line} of {name} has an overlong cell, or a quote that is never closed"
        ) from None


def _first_table(rows: list[Row], length: int) -> list[Row]:
    """Leave out what follows a table of this many rows, which begins with the first row of mostly numbers."""
    unmarked = [row for row in rows if not is_comment(row.cells, 0)]
    for start, (row, following) in enumerate(pairwise(unmarked)):
        numbers = [may_be_number(cell) for cell in row.cells if cell]
        if 2 * sum(numbers) >= len(numbers) and len(row.cells) == len(following.cells):
            last = unmarked[: start + max(length, 2)][-1]
            return [row for row in rows if row.line <= last.line]
    return rows


def _given_delimiter(delimiter: str | None) -> str | None:
    delimiter = {"tab": "\t", "\\t": "\t", "space": WHITESPACE}.get(delimiter or "", delimiter)
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise InputError(f"the delimiter is one character, tab or space, and not {delimiter!r}")
    return delimiter


def _find_delimiter(lines: list[str]) -> str:
    """The one that cuts the last lines into equally many cells, the most of them numbers; else one that cuts most."""
    filled = [line for line in lines if line.strip()[:1] not in "#%`"] or lines
    sample = "\n".join(line[:4096] for line in filled[-12:])

    def score(delimiter: str) -> tuple[float, bool]:
        rows = [row.cells[:20] for row in _split(sample, delimiter)]
        width = Counter(map(len, reversed(rows))).most_common(1)[0][0] if rows else 0
        is_triangle = len(rows) > 2 and all(abs(len(a) - len(b)) == 1 for a, b in pairwise(rows[-3:]))
        regular = [cells[1:] for cells in rows if len(cells) > 1 and (len(cells) == width or is_triangle)]
        # "a;b;1,5" is no pair of a label and a number, and nor is "a,64,Soprano 1".
        weight = 3.0 if delimiter == ";" else 1.0
        if delimiter == WHITESPACE and _TEXT_IN_A_CELL.search(sample):
            weight = 0.02
        merit = sum(0.01 + weight * sum(map(may_be_number, cells)) / len(cells) for cells in regular)
        return merit, 2 * sum(len(cells) > 1 for cells in rows) > len(rows)

    return max(_DELIMITERS, key=score)
