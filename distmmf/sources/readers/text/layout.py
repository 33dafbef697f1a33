"""Which row of a text is its header, and which column its index.

A wrong guess would lose a sample or add a feature without a trace, so a file that could be read either way is
refused, with the option that settles it.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.labels import find_column
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import describe_index
from distmmf.sources.readers.cells import (
    is_label,
    names_a_counter,
    names_a_time,
    names_an_index,
    require_labels,
    to_number,
    undecided_index,
    without_blank_end,
)
from distmmf.sources.readers.failures import NoRowsError
from distmmf.sources.readers.text.delimited import WHITESPACE, DelimitedText, Row
from distmmf.sources.readers.text.parsing import Parser

_LEAST_COUNTER, _LEAST_RISING = 6, 16

logger = logging.getLogger("distmmf")


def find_layout(text: DelimitedText, role: Role, options: ReadOptions) -> Parser:
    """Tell a text's titles, header, labels and values apart."""
    head = _Head(text, is_square=role in ("matrix", "graph"))
    header, body = head.split(options.header)
    if not body:
        raise NoRowsError(f"{text.name} is empty: it has a header but no rows")
    names = None if header is None else head.names(header, body, options.index_column is not None)
    used = [column for column in range(head.width) if any(_cells(body, column)) or (names and names[column])]
    dropped = {find_column(each, names, head.width, text.name) for each in options.drop}
    kept = [column for column in used if column not in dropped]
    if options.index_column is None:
        index = head.index_columns(names, body, kept, first=used[0])
    else:
        index = [find_column(each, names, head.width, text.name) for each in options.given_index]
    values = [column for column in kept if column not in index]
    if not values:
        raise InputError(f"{text.name} has no column of numbers")
    labelled = None if names is None else np.array(names)
    for column in index[1:]:
        logger.info(
            "Column %s of %s is a second index, and is left out", describe_index(labelled, column), text.name
        )
    blank = sorted(set(range(head.width)) - {*used, *dropped, *index})
    return Parser(text, body[0].line, head.width, index[:1], values, blank, labelled)


class _Head:
    """The first rows of a text, and the columns in which they hold numbers."""

    def __init__(self, text: DelimitedText, is_square: bool) -> None:
        self.text, self.rows, self.is_square = text, text.head, is_square
        later = self.rows[len(self.rows) // 2 :]
        self.width = Counter(len(row.cells) for row in reversed(later)).most_common(1)[0][0]
        if len(later[-1].cells) < len(later[0].cells) and len(later) == 2:
            self.width = len(later[0].cells)
        later = later[-12:]
        self.numeric = [column for column in range(self.width) if not _is_text(_cells(later, column))]
        if not any(self._tally(row)[0] for row in self.rows):
            if len(self.rows) == 1:
                raise NoRowsError(f"{text.name} is empty: it has no rows of numbers")
            raise InputError(
                f"{text.name} has no numbers in its first rows; an edge list needs --format edges (format=)"
            )

    def split(self, has_header: bool | None) -> tuple[Row | None, list[Row]]:
        """The header, if there is one, and the rows of data. Titles above them are left out."""
        rows = self.rows
        start = next(filter(self._has_data, range(len(rows) - 1)), len(rows) - 1)
        above = [row for row in rows[:start] if self._could_be_header(row)]
        if has_header is None and start and self._may_be_one_column(rows[start - 1], rows[start:]):
            raise InputError(
                f"{self.text.name} may be one column with decimal commas; pass --delimiter ';' if so, "
                "or else --header or --no-header (delimiter=, header=)"
            )
        if has_header is not False and above:
            # A title stands apart from the table, or fills fewer cells than the header.
            adjoining = [row for row in above if rows[start].line - row.line == start - rows.index(row)]
            first = rows.index(max(adjoining or above, key=lambda row: sum(map(bool, row.cells[1:]))))
            if has_header is None and self._may_be_sample(rows[first]):
                raise self.text.undecided_header(rows[first])
            has_header = True
        else:
            first = next((i for i in range(start) if not self._is_title(i)), start)
        if first:
            logger.info("Line %d of %s is taken as the table's first", rows[first].line, self.text.name)
        if has_header is not False and not above and (commented := self._commented_header(rows[first])):
            return commented, rows[first:]
        if has_header or (has_header is None and self._numbers_are_header(rows[first], rows[first + 1 :])):
            return rows[first], rows[first + 1 :]
        return None, rows[first:]

    def names(self, header: Row, body: list[Row], index_is_given: bool) -> list[str]:
        """A name for each column. R leaves out the one over the row names."""
        names = without_blank_end(header.cells)
        filled = min(self.width, max(len(without_blank_end(row.cells)) for row in body))
        if len(names) == filled - 1:
            first = _cells(body, 0)
            if _is_text(first) or self._is_counter(first, least=2):
                names = ["", *names]
            elif len(header.cells) < self.width:
                if not (index_is_given or _are_distinct_integers(self._numbers(first))):
                    raise InputError(
                        f"the header of {self.text.name} (line {header.line}) is one field short, but the first "
                        "column does not look like labels; pass --index-column 0 or --skip-rows if it is a title"
                    )
                names = ["", *names]
        if len(names) > self.width:
            raise InputError(
                f"line {header.line} of {self.text.name} names {len(names)} columns, but the rows below have "
                f"{self.width} fields; pass --skip-rows (skip_rows=) if it is a title"
            )
        return names + [""] * (self.width - len(names))

    def index_columns(
        self, names: list[str] | None, body: list[Row], kept: list[int], first: int
    ) -> list[int]:
        """The column of labels, then any that only number or date the rows again."""
        if len(kept) < 2:
            return []
        titles: list[str | int] = [name or column for column, name in enumerate(names or [""] * self.width)]
        found = [first] if first in kept and self._is_index(names, body, kept, titles[first]) else []
        for column in kept[len(found) :] if names and len(kept) > 2 else []:
            name, follows_index = (names or [])[column], bool(found) and column == kept[len(found)]
            if not (follows_index or names_an_index(name)):
                continue
            numbers = self._numbers(cells := _cells(body, column))
            if names_an_index(name) and _are_integers(numbers):
                require_labels(cells, name, False, self.text.name)
                found.append(column)
            elif _rises(numbers) if names_a_time(name) else not name and _are_integers(numbers):
                found.append(column)
        texts = [column for column in kept if column not in found and _is_text(_cells(body[:24], column))]
        if not found and len(texts) == 1:
            require_labels(_cells(body, texts[0]), titles[texts[0]], False, self.text.name)
            return texts
        if texts:
            shown = " ".join(f"--drop {titles[column]!r}" for column in texts[:5])
            pairs = "; if each row is a pair, pass --nodes A B (nodes=)" if self.is_square else ""
            raise InputError(
                f"{self.text.name} has columns of text beside its labels; pass {shown}, or --index-column{pairs}"
            )
        return found

    def _is_index(self, names: list[str] | None, body: list[Row], kept: list[int], title: str | int) -> bool:
        cells = _cells(body, kept[0])
        name, numbers = None if names is None else names[kept[0]], self._numbers(cells)
        if name == "":
            return True
        if self.is_square:
            orderly = _are_distinct_integers(numbers) or _rises(numbers) or names_an_index(name or "")
            return _is_text(cells) or (orderly and self.text.count_rows(body[0].line) == len(kept) - 1)
        if _is_text(cells) or (name and names_an_index(name) and _are_integers(numbers)):
            require_labels(cells, title, True, self.text.name)
            return True
        if name and names_a_time(name):
            if _is_ordered(numbers):
                return True
            raise undecided_index(title, cells, self.text.name)
        if _is_even(self._numbers(_cells(body, kept[1]))) and not (names and names_a_time(names[kept[1]])):
            return False
        counts = cells[0] in ("0", "1") and self._is_counter(cells, least=2)
        if counts and name and names_a_counter(name) and "Y" not in (names or []):
            return True
        regular = (len(cells) >= _LEAST_COUNTER and _is_even(numbers)) or (
            counts and not name and len(cells) > 2
        )
        if regular or (len(cells) >= _LEAST_RISING and _rises(numbers) and _are_integers(numbers)):
            raise undecided_index(title, cells, self.text.name)
        return False

    def _numbers_are_header(self, row: Row, below: list[Row]) -> bool:
        """Whether a first row that is mostly numbers names the columns."""
        if not below:
            return False
        start = next(column for column in range(self.width) if any(_cells([row, *below], column)))
        corner, first_column = row.cells[start], _cells(below, start)
        has_labels, corner_is_number = _is_text(first_column), not np.isnan(self._numbers([corner])[0])
        cells = without_blank_end(row.cells)[start + (not corner_is_number) :]
        numbers = self._numbers(cells)
        others = np.array([self._numbers(_padded(each.cells, self.width)) for each in below[:12]])
        others = others[:, start + (not corner_is_number) :][:, : len(numbers)]
        orderly = _are_distinct_integers(numbers) or _rises(numbers)
        if len(row.cells) == self.width - 1:
            return orderly and (has_labels or _are_distinct_integers(self._numbers(first_column)))
        if orderly and (names_an_index(corner) or names_a_time(corner)):
            return True
        if corner == "" and len(set(cells)) == len(cells) and not np.isnan(numbers).any():
            index = self._numbers(first_column)
            if has_labels or (orderly and (_are_distinct_integers(index) or _rises(index))):
                return True
        has_text, is_numbering = self._tally(row)[1] > 0, cells == [str(n) for n in range(len(cells))]
        is_doubtful = has_text or is_numbering or _looks_like_an_axis(cells, numbers, others)
        if self.is_square and self.text.most_rows is None and (orderly or is_doubtful):
            extra_rows = self.text.count_rows(row.line) - len(cells)
            if (extra_rows == 1 and orderly) or (extra_rows == 0 and not has_text):
                return bool(extra_rows)
        if is_numbering and len(cells) > 2 and not _are_integers(others[np.isfinite(others)]):
            return True
        if not is_doubtful:
            return False
        raise self.text.undecided_header(row)

    def _has_data(self, index: int) -> bool:
        """Whether a row is mostly numbers, and no title such as "Returns, 2001" above the header."""
        row, following = self.rows[index : index + 2]
        is_short = len(row.cells) < self.width - 1
        return np.greater(*self._tally(row)) and not (is_short and self._could_be_header(following))

    def _may_be_one_column(self, above: Row, body: list[Row]) -> bool:
        """Whether one name stands over rows like 12,5."""
        digits = all(row.cells[0].lstrip("-").isdecimal() and row.cells[-1].isdecimal() for row in body)
        return self.text.delimiter == "," and (len(above.cells), self.width) == (1, 2) and digits

    def _may_be_sample(self, row: Row) -> bool:
        """Whether a row of text and numbers may be a sample with marked gaps, such as ?,1.5."""
        numbers = self._numbers(_cells([row], column)[0] for column in self.numeric)
        if not np.isfinite(numbers).any():
            return False
        return not _are_integers(numbers[np.isfinite(numbers)]) or not any(
            map(str.isalpha, "".join(row.cells))
        )

    def _commented_header(self, first: Row) -> Row | None:
        """numpy.savetxt writes the header as a comment."""
        for line, cells in self.text.comments:
            fits = line == first.line - 1 and len(cells) == self.width and self.text.delimiter != WHITESPACE
            if fits and self.width > 1 and all(map(is_label, cells[1:])):
                return Row(line, [cells[0].lstrip("#% "), *cells[1:]])
        return None

    def _could_be_header(self, row: Row) -> bool:
        if len(row.cells) == 1 < self.width:
            return self.width == 2 and self._is_counter(_cells(self.rows[-2:], 0), least=2)
        fits = len(row.cells) <= self.width or self.text.delimiter != WHITESPACE
        is_full = 2 * sum(map(bool, row.cells)) >= len(self.numeric) or _cells([row], self.width - 1) != [""]
        return fits and len(row.cells) >= self.width - 1 and self._tally(row)[1] > 0 and is_full

    def _is_title(self, index: int) -> bool:
        """Whether a row without numbers is a title, and not a sample that is all gaps."""
        row, following = self.rows[index], self.rows[index + 1]
        if self._could_be_header(row) or not any(map(is_label, row.cells)):
            return False
        return len(row.cells) != self.width or 0 in self.numeric or following.line > row.line + 1

    def _tally(self, row: Row) -> tuple[int, int]:
        """How many numbers and how much text a row has where numbers are expected."""
        values = [
            to_number(row.cells[each], self.text.decimal) for each in self.numeric if each < len(row.cells)
        ]
        return sum(value is not None and value == value for value in values), values.count(None)

    def _numbers(self, cells: Iterable[str]) -> np.ndarray:
        return np.array([to_number(cell, self.text.decimal) for cell in cells], float)

    def _is_counter(self, cells: list[str], least: int) -> bool:
        numbers = self._numbers(cells)
        return (
            len(numbers) >= least and _are_distinct_integers(numbers) and bool((np.diff(numbers) == 1).all())
        )


def _looks_like_an_axis(cells: list[str], numbers: np.ndarray, others: np.ndarray) -> bool:
    """Whether a row stands apart from the others, as ids, years or wavelengths do."""
    finite = np.where(np.isfinite(others), others, 0)
    if len(numbers) > 1 and all(map(str.isdecimal, cells)) and _are_distinct_integers(numbers):
        counts = np.array_equal(numbers, np.arange(len(numbers)) + 1) and not any(map(_is_even, others))
        years = _are_years(numbers) and not any(map(_are_years, others))
        if counts or years or (finite % 1 > 0).mean() > 0.5:
            return True
    if len(numbers) < 3 or not _is_ordered(numbers):
        return False
    evenly = _is_even(numbers) and (len(numbers) > 3 or numbers[0] == 0) and not any(map(_is_even, others))
    far_above = numbers.min() > 10 * np.abs(finite).max() > 0
    return bool(evenly or far_above or (len(numbers) >= 12 and not any(map(_is_ordered, others))))


def _cells(rows: list[Row], column: int) -> list[str]:
    return [row.cells[column] if column < len(row.cells) else "" for row in rows]


def _padded(cells: list[str], width: int) -> list[str]:
    return (cells + [""] * width)[:width]


def _is_text(cells: list[str]) -> bool:
    with suppress(ValueError):
        if "_" not in "".join(cells) and list(map(float, cells)):
            return False
    return 2 * sum(map(is_label, cells)) > sum(map(bool, cells))


def _rises(numbers: np.ndarray) -> bool:
    return len(numbers) > 1 and bool(np.isfinite(numbers).all() and (np.diff(numbers) > 0).all())


def _is_ordered(numbers: np.ndarray) -> bool:
    return _rises(numbers) or _rises(-numbers)


def _is_even(numbers: np.ndarray) -> bool:
    ordered = len(numbers) > 2 and _is_ordered(numbers)
    return ordered and bool(np.allclose(np.diff(numbers), numbers[1] - numbers[0], rtol=0.02, atol=0))


def _are_years(numbers: np.ndarray) -> bool:
    return bool(((numbers >= 1800) & (numbers <= 2100)).all())


def _are_integers(numbers: np.ndarray) -> bool:
    return bool(np.isfinite(numbers).all() and (numbers == np.round(numbers)).all())


def _are_distinct_integers(numbers: np.ndarray) -> bool:
    return _are_integers(numbers) and len(set(numbers.tolist())) == len(numbers) > 0
