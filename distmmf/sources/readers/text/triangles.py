"""Triangles in text, whose rows grow or shrink by a cell: PHYLIP's distances, PLINK's .rel, and the like."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice, product, takewhile
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from distmmf.errors import InputError
from distmmf.sources.options import ReadOptions
from distmmf.sources.protocol import Source
from distmmf.sources.readers.arrow_columns import text_column, text_labels
from distmmf.sources.readers.cells import is_label, to_number, without_blank_end
from distmmf.sources.readers.input_file import InputFile
from distmmf.sources.readers.plink import sample_ids
from distmmf.sources.readers.text.delimited import WHITESPACE, DelimitedText, Row
from distmmf.sources.readers.text.parsing import NotANumberError, to_numbers
from distmmf.sources.spill import collect_rows
from distmmf.sources.triangles import from_triangle

_PLINK_ENDINGS = (".rel", ".king", ".mibs", ".mdist", ".dist")
"""PLINK writes the labels of these into a file beside them, whose name has .id added."""
_STRICT_NAME = re.compile(r"(?!.{0,8}\s-?\d{0,1}\.\d)[^\t]{10}(?=\s|$|-?\d+\.\d)|[^\t]{1,9}$")
"""Ten characters that hold no value. The first value may follow them without a space."""
_WRAPPED = re.compile(r"(\s+-?\d+|\s*-?\d*\.\d+)([eE][-+]?\d+)?(\s|$)")
"""A line of PHYLIP's that begins with a fraction, or with an indented integer, goes on with the row above."""

Cut = Callable[[str, str], tuple[str, str]]
"""Cuts a row with this delimiter into its name and its values."""


class _Shape(NamedTuple):
    """What the first rows show: they begin on `line`, and row i has `first + i * step` values."""

    line: int
    first: int
    step: int
    cuts: tuple[Cut, ...]
    """The first of these that leaves a row the right number of values is used."""
    size: int
    """The number of rows, where the first line states it as PHYLIP's does, and else 0."""
    header: tuple[str, ...] = ()


def read_triangle(text: DelimitedText, file: InputFile, options: ReadOptions) -> Source | None:
    """The matrix in a triangle or in a PHYLIP file; None if the text is neither."""
    if not (shape := _phylip_shape(text) or _ragged_shape(text.head)):
        return None
    options.require_use("triangle", f"{text.name}, which is a triangle")
    names: list[str] = []
    long_edge: set[float] = set()

    def strips() -> Iterator[np.ndarray]:
        for name, values in _named_values(text, shape):
            names.append(name)
            long_edge.update(values[-1:] if shape.step > 0 else values[:1])
            yield values

    entries = collect_rows(strips(), text.name, 1 if shape.step else shape.first)
    count, header = len(names), list(shape.header)
    longest = max(shape.first, shape.first + (count - 1) * shape.step)
    if not any(names):
        labels = text_labels(header) if header else ids_beside(file)
    elif len(names) == longest and header and header[1:] == names[:-1]:
        # R prints distances without the first row and the last column, which would be empty.
        labels = text_labels(header[:1] + names)
    else:
        labels = text_labels(names) if shape.size or count > longest or header == names else None
    size = shape.size or (0 if labels is None else len(labels))
    size = size or longest + _lacks_diagonal(long_edge, file, options)
    if labels is None and any(names):
        # The header's spare word names either the column of names, or the sample whose empty row is left out.
        labels = text_labels(header if size == len(header) and names in (header[1:], header[:-1]) else names)
    # Without its diagonal, a triangle has one empty row, which may be left out.
    if size - longest not in (0, 1) or not longest <= count <= size:
        raise InputError(f"{text.name} has {count:,} rows of up to {longest:,} values, for {size:,} samples")
    if labels is not None and len(labels) != size:
        raise InputError(f"{text.name} is a triangle of {size:,} samples, but has {len(labels):,} labels")
    if options.diagonal not in (None, size == longest):
        raise InputError(f"{text.name} shows that it has {'a' if size == longest else 'no'} diagonal")
    matrix = from_triangle(entries, size, shape.step > 0, size == longest) if shape.step else entries
    return matrix.replace(row_labels=labels, column_labels=labels)


def ids_beside(file: InputFile) -> np.ndarray | None:
    """The labels that PLINK wrote for a matrix, if it did."""
    if file.suffix in _PLINK_ENDINGS:
        url, name = (each.rpartition(".")[0] if file.decompressor else each for each in (file.url, file.name))
        with suppress(FileNotFoundError), (ids := InputFile(f"{url}.id", f"{name}.id")).open():
            return sample_ids(ids)
    return None


def _lacks_diagonal(long_edge: set[float], file: InputFile, options: ReadOptions) -> bool:
    """Whether the values on the triangle's long edge lie beside the diagonal, where no labels tell."""
    if options.diagonal is None and file.suffix != ".rel" and long_edge not in ({0}, {1}):
        raise InputError(
            f"{file.name} is a triangle, which may hold the diagonal or leave out one of zeros; "
            "pass --diagonal or --no-diagonal (diagonal=)"
        )
    return options.diagonal is False


def _named_values(text: DelimitedText, shape: _Shape) -> Iterator[tuple[str, np.ndarray]]:
    for place, (line, row) in enumerate(
        _rows(text, shape.line, may_wrap=_after_ten_characters in shape.cuts)
    ):
        length = shape.first + place * shape.step
        for name, values in (cut(row, text.delimiter) for cut in shape.cuts):
            if values.count(text.delimiter) + bool(values) == length:
                cells = pc.split_pattern(text_column([values]), text.delimiter).flatten()[:length]
                try:
                    yield name.strip(' "'), to_numbers(cells, text)
                except NotANumberError as error:
                    raise InputError(f"line {line} of {text.name}: {error}") from None
                break
        else:
            raise InputError(
                f"the row on line {line} of {text.name} does not have the {max(length, 0):,} values that follow "
                "from the rows above it"
            )


def _rows(text: DelimitedText, first_line: int, may_wrap: bool) -> Iterator[tuple[int, str]]:
    """Each row, with the line on which it begins."""
    start, row = 0, list[str]()
    for passage in text.passages(first_line):
        for number, line in text.lines(passage).items():
            # Where the names are indented too, that tells nothing.
            if row and not (may_wrap and _WRAPPED.match(line.lstrip() if row[0][0].isspace() else line)):
                yield start, text.delimiter.join(row)
                row = []
            start = start if row else number
            row.append(line)
    yield start, text.delimiter.join(row)


def _without_name(row: str, delimiter: str) -> tuple[str, str]:
    values = " ".join(row.split()) if delimiter == WHITESPACE else row.strip().rstrip(delimiter)
    return "", values.replace('"', "")


def _after_words(row: str, delimiter: str) -> tuple[str, str]:
    """The name is the first word, and any that follow it and are no numbers."""
    name, _, values = _without_name(row, delimiter)[1].partition(delimiter)
    while is_label(word := values.partition(delimiter)[0]):
        name, values = name + delimiter + word, values[len(word) + 1 :]
    return name, values


def _after_ten_characters(row: str, delimiter: str) -> tuple[str, str]:
    """The rule of strict PHYLIP, where it can apply."""
    if strict := _STRICT_NAME.match(row) if delimiter.isspace() else None:
        return strict[0], _without_name(row[10:], delimiter)[1]
    return _after_words(row, delimiter)


def _ragged_shape(head: list[Row]) -> _Shape | None:
    """Rows that each have one cell more, or one fewer, than the one above. A title, count or header may come first."""
    for start, row in enumerate(head[:-2][:4]):
        rows = head[start : start + 24]
        has_names = all(is_label(each.cells[0]) for each in rows)
        words = [has_names * len(list(takewhile(is_label, each.cells))) for each in rows]
        counts = [len(without_blank_end(each.cells)) - name for each, name in zip(rows, words, strict=True)]
        step = counts[1] - counts[0]
        is_regular = abs(step) == 1 and counts == list(range(counts[0], counts[-1] + step, step))
        has_a_tip = counts[0] <= 1 if step > 0 else counts[-1] <= 1 or len(rows) >= 20
        is_padded = all(len(each.cells) == len(row.cells) for each in rows)
        is_header = (words[0] > 1 and not counts[0]) or any(map(is_label, row.cells[words[0] :]))
        if is_regular and has_a_tip and not (is_padded or is_header):
            above = tuple(filter(None, head[start - 1].cells)) if start else ()
            cuts, size = (
                (_after_words if has_names else _without_name,),
                _stated_size(head) if start == 1 else 0,
            )
            return _Shape(row.line, counts[0], step, cuts, size, above * (len(above) >= len(rows)))
        if not any(map(is_label, row.cells)) and (start or not _stated_size(head)):
            break
    return None


def _stated_size(head: list[Row]) -> int:
    top = without_blank_end(head[0].cells)
    return int(top[0]) if len(top) == 1 and top[0].isdecimal() else 0


def _phylip_shape(text: DelimitedText) -> _Shape | None:
    """A line with the number of rows, then the rows of a triangle or a square, each after its name."""
    size, head, delimiter = _stated_size(text.head), text.head, text.delimiter
    if size < 2 or all(len(row.cells) == 1 for row in head) or _WRAPPED.match(head[1].cells[0]):
        return None
    rows = [row for _, row in islice(_rows(text, head[1].line, may_wrap=True), 6)]
    # What look like numbered names are the first values of a bare triangle, if its rows all end alike.
    if len(head[1].cells) == 1 == len({row.cells[-1] for row in head[1:7]}):
        return None
    forms = ((0, 1), (1, 1), (size - 1, -1), (size, -1), (size, 0))
    # Each form is tried with each rule for names. A diagonal of zeros tells most, and then distinct and short names.
    cuts, fits = (_after_ten_characters, _after_words), dict[tuple, _Shape]()
    for order, (first, step) in product((cuts, cuts[::-1]), forms):
        names, values = zip(*(order[0](row, delimiter) for row in rows), strict=True)
        cells: list[list[str]] = [each.split(delimiter) if each else [] for each in values]
        if any(len(each) != first + row * step for row, each in enumerate(cells[:3])) or len(rows) < 2:
            continue
        with_diagonal = cells if first == (1 if step > 0 else size) else []
        on_diagonal = (each[row * (step >= 0) :][:1] for row, each in enumerate(with_diagonal))
        diagonal = {to_number("".join(each), text.decimal) for each in on_diagonal}
        is_usual, are_distinct = diagonal in ({0}, {1}), len(set(names)) == len(names)
        # A name that ends in a number, as "Sample 1" does, would pass for a shorter one and an odd diagonal.
        if is_usual or not diagonal or (are_distinct and is_label(names[0])):
            merit = is_usual, not diagonal, are_distinct, -sum(len(name.strip()) for name in names)
            fits.setdefault(merit, _Shape(head[1].line, first, step, order, size))
    return fits[max(fits)] if fits else None
