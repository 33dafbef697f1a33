"""A delimited text: its first rows, which show how it is written, and the pieces in which the rest is read."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import count, islice, pairwise
from typing import IO, Any, NamedTuple

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.options import ReadOptions
from distmmf.sources.readers.cells import find_decimal, is_comment, may_be_number

WHITESPACE = " "
PIECE_CHARACTERS = 2**21

_DELIMITERS = ("\t", ";", "|", ",", WHITESPACE)
_HEAD_ROWS, _LEAST_HEAD_ROWS, _HEAD_CHARACTERS = 200, 24, 2**16
_MOST_LINE_CHARACTERS = 2**27
_BEGINS_A_ROW = np.array([code < 128 and (chr(code).isalnum() or chr(code) == "-") for code in range(256)])
_NETWORKX_WEIGHT = re.compile(r"\{'weight': ([^,}]+)\}")


class Row(NamedTuple):
    line: int
    cells: list[str]


class Place(NamedTuple):
    """Where a piece of whole rows lies, so that it can be read again."""

    position: int
    characters: int
    line: int
    most_rows: int | None


class Piece(NamedTuple):
    """Whole rows. The lines between them that are no rows, such as comments, are left empty."""

    text: str
    place: Place


class DelimitedText:
    """A text of rows. Its first ones, `head`, show its delimiter and decimal mark."""

    def __init__(
        self,
        open_text: Callable[[], AbstractContextManager[IO[str]]],
        name: str,
        options: ReadOptions,
        has_labels: bool = True,
    ):
        """Without labels, a line that begins with # or % can only be a comment."""
        self.name, self.gaps, self.most_rows = name, options.gap_texts, options.rows
        self._open_text, self._skipped = open_text, frozenset(options.skip_lines or ())
        lines = self._first_lines(options.skip_rows)
        self.delimiter = _given_delimiter(options.delimiter) or _find_delimiter(lines)
        rows = list(self._rows(lines, options.skip_rows + 1))
        if options.rows is not None:
            rows = _first_table(rows, options.rows)
        unmarked = [row for row in rows if not is_comment(row.cells, 0)] or rows
        self._width = len(unmarked[-1].cells) if rows and has_labels else 0
        self.comments = [row for row in rows if is_comment(row.cells, self._width)]
        self.head = [row for row in rows if not is_comment(row.cells, self._width)]
        if not self.head:
            raise InputError(f"{name} is empty: it has no rows of numbers")
        cells = (cell for row in reversed(self.head) for cell in row.cells)
        self.decimal = options.decimal or find_decimal(cells, self.delimiter, name)
        mark = re.escape(self.delimiter)
        # A quote opens a cell only at the cell's start, and may then hold line ends.
        self._row = re.compile(rf'(?:[^\n"]++|(?<![^\n{mark}])"(?:[^"]++|"")*+"|")++')
        self._odd_line = re.compile(rf'\n(?:[ "]*[#%`].*|(?:[^\S\n]|["{mark}])++$)', re.MULTILINE)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "head": [], "comments": []}

    @property
    def choices(self) -> tuple[object, ...]:
        """All that decides, beside the text, what its cells mean."""
        return self.delimiter, self.decimal, sorted(self.gaps), sorted(self._skipped)

    def pieces(self, first_line: int, width: int = 0) -> Iterator[Piece]:
        """The table from this line on. Each column of a piece has a cost, so a wide one comes in larger pieces."""
        line, remaining = first_line, self.most_rows
        size = PIECE_CHARACTERS * min(1 + width // 1000, 8)
        with self._open_text() as file:
            for _ in range(line - 1):
                file.readline()
            while remaining != 0:
                position = file.tell()
                if not (text := self._read_rows(file, size)):
                    return
                yield (piece := self._piece(text, Place(position, len(text), line, remaining)))
                line += _count(text, "\n")
                if remaining is not None:
                    remaining -= len(self.row_lines(piece))

    def pieces_at(self, places: Iterable[Place]) -> Iterator[Piece]:
        with self._open_text() as file:
            for place in places:
                # Seeking in a compressed file may start again from its beginning.
                if file.tell() != place.position:
                    file.seek(place.position)
                yield self._piece(file.read(place.characters), place)

    def row_lines(self, piece: Piece) -> list[int]:
        """The line on which each row of a piece begins."""
        lines, line, start = [], piece.place.line, 0
        for row in self._row.finditer(piece.text):
            line, start = line + piece.text.count("\n", start, row.start()), row.start()
            lines.append(line)
        return lines

    def lines_of_rows(self, first_line: int) -> Iterator[int]:
        """The line of each row from this one on."""
        return (line for piece in self.pieces(first_line) for line in self.row_lines(piece))

    def count_rows(self, first_line: int) -> int:
        return sum(1 for _ in self.lines_of_rows(first_line))

    def replace_rows(self, piece: Piece, replacement: Callable[[str], str]) -> Piece:
        return piece._replace(text=self._row.sub(lambda row: replacement(row[0]), piece.text))

    def undecided_header(self, row: Row) -> InputError:
        return InputError(
            f"line {row.line} of {self.name} ({', '.join(row.cells[:3])[:60]}, …) may be a header or data; "
            "pass --header or --no-header (header=)"
        )

    def _first_lines(self, skipped: int) -> list[str]:
        lines, rows, characters = [], 0, 0
        with self._open_text() as file:
            for number, line in islice(enumerate(iter(lambda: self._read_line(file), ""), 1), skipped, None):
                lines.append("\n" if number in self._skipped else line)
                if line.strip()[:1] not in "#%":
                    rows, characters = rows + 1, characters + len(line)
                if rows >= (_LEAST_HEAD_ROWS if characters > _HEAD_CHARACTERS else _HEAD_ROWS):
                    break
        if any("\0" in line for line in lines):
            raise InputError(f"{self.name} holds NUL bytes: it is binary, or needs --encoding (encoding=)")
        return lines

    def _rows(self, lines: Iterable[str], first_line: int) -> Iterator[Row]:
        reader, line = _split(lines, self.delimiter), first_line
        for cells in reader:
            if any(cells := list(map(str.strip, cells))):
                yield Row(line, ["NA" if cell in self.gaps else cell for cell in cells])
            line = first_line + reader.line_num  # type: ignore[attr-defined]

    def _read_line(self, file: IO[str]) -> str:
        if len(line := file.readline(_MOST_LINE_CHARACTERS)) == _MOST_LINE_CHARACTERS:
            raise InputError(f"{self.name} has a line of over {_MOST_LINE_CHARACTERS:,} characters")
        return line

    def _read_rows(self, file: IO[str], size: int) -> str:
        """About this many characters, up to a line's end that lies outside quotes."""
        text = file.read(size) + self._read_line(file)
        if has_odd_quotes(text):
            for more in islice(iter(file.readline, ""), _HEAD_ROWS):
                text += more
                if more.count('"') % 2:
                    break
        return text

    def _piece(self, text: str, place: Place) -> Piece:
        if any(line >= place.line for line in self._skipped):
            lines = zip(count(place.line), text.split("\n"), strict=False)
            text = "\n".join("" if number in self._skipped else line for number, line in lines)
        text = "\n" + text
        # Most pieces need no tidying, which NumPy sees several times as fast as a search of the text does.
        codes = np.frombuffer(text.encode(), np.uint8)
        if self.delimiter == WHITESPACE:
            is_space = codes <= ord(" ")
            if "\t" in text or "{" in text or (is_space[1:] & is_space[:-1]).any():
                text = "\n".join(map(_single_spaced, text.split("\n")))
        elif '"' in text and " " in text and ' "' in text:
            text = re.sub(rf'([\n{re.escape(self.delimiter)}]) +"', r'\1"', text)
        line_starts = np.flatnonzero(codes[:-1] == ord("\n")) + 1
        first_marks = codes.take(line_starts + (codes[line_starts] == ord('"')), mode="clip")
        text = (text if _BEGINS_A_ROW.take(first_marks).all() else self._only_rows(text))[1:]
        if place.most_rows is not None:
            beyond = next(islice(self._row.finditer(text), place.most_rows, None), None)
            text = text[: beyond.start()] if beyond else text
        return Piece(text, place)

    def _only_rows(self, text: str) -> str:
        """Empty the comments and the rows of bare delimiters, unless they lie within a quoted cell."""
        quotes = counted = 0

        def emptied(line: re.Match[str]) -> str:
            nonlocal quotes, counted
            quotes, counted = quotes + text.count('"', counted, line.start()), line.start()
            if quotes % 2 or any(
                not is_comment(row.cells, self._width) for row in self._rows([line[0][1:]], 0)
            ):
                return line[0]
            counted = line.end()
            return "\n"

        return self._odd_line.sub(emptied, text)


def has_odd_quotes(text: str) -> bool:
    return '"' in text and _count(text, '"') % 2 == 1


def _count(text: str, mark: str) -> int:
    """Several times as fast as `str.count`."""
    return int(np.count_nonzero(np.frombuffer(text.encode(), np.uint8) == ord(mark)))


def _first_table(rows: list[Row], length: int) -> list[Row]:
    """Leave out what follows a table of this many rows, which begins with the first row of mostly numbers."""
    unmarked = [row for row in rows if not is_comment(row.cells, 0)]
    for start, (row, following) in enumerate(pairwise(unmarked)):
        numbers = [may_be_number(cell) for cell in row.cells if cell]
        if 2 * sum(numbers) >= len(numbers) and len(row.cells) == len(following.cells):
            last = unmarked[: start + max(length, 2)][-1]
            return [row for row in rows if row.line <= last.line]
    return rows


def _single_spaced(line: str) -> str:
    return " ".join((_NETWORKX_WEIGHT.sub(r"\1", line) if "{" in line else line).split())


def _split(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    """The cells of a few lines, which may differ in length as titles do."""
    if delimiter == WHITESPACE:
        lines = map(_single_spaced, lines)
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
        is_triangle = len(rows) > 2 and all(abs(len(a) - len(b)) == 1 for a, b in pairwise(rows[-3:]))
        regular = [cells[1:] for cells in rows if len(cells) > 1 and (len(cells) == width or is_triangle)]
        # "a;b;1,5" is no pair of a label and a number.
        weight = 3 if delimiter == ";" else 1
        return sum(0.01 + weight * sum(map(may_be_number, cells)) / len(cells) for cells in regular)

    return max(_DELIMITERS, key=score)
