"""Tables, matrices and edge lists in delimited text, and the sheets of a workbook."""

from __future__ import annotations

import csv
import io
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source
from distmmf.sources.readers.input_file import InputFile, require
from distmmf.sources.readers.text.delimited import DelimitedText, join_labels, text_labels
from distmmf.sources.readers.text.edges import is_edge_list, read_edges
from distmmf.sources.readers.text.layout import find_columns
from distmmf.sources.spill import collect_rows

_GAP_MARKERS = (-999.0, -999.9, -999.99, -9999.0, -9999.9, -9999.99, -99999.0)
_TOTALS = ("total", "totals", "grand total", "sum")
_SUMMARIES = (*_TOTALS, "mean", "average")

logger = logging.getLogger("distmmf")


def read_text(file: InputFile, role: Role, options: ReadOptions) -> Source:
    return _read(DelimitedText(lambda: file.open_text(options.encoding), file.name, options), role, options)


def read_excel(file: InputFile, role: Role, options: ReadOptions) -> Source:
    """A sheet is read as the text it would be saved as, so the same rules find its header and labels."""
    openpyxl = require("openpyxl", "excel", file.name)
    with file.open() as stream:
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        sheet = _choose_sheet(book.worksheets, options.sheet, file.name)
        rows = [[_cell_text(value) for value in row] for row in _sheet_rows(sheet)]
    width, saved = max(map(len, rows), default=0), io.StringIO()
    csv.writer(saved, delimiter="\t", lineterminator="\n").writerows(
        row + [""] * (width - len(row)) for row in rows
    )
    name = f"sheet {sheet.title!r} of {file.name}"
    text = DelimitedText(lambda: io.StringIO(saved.getvalue()), name, replace(options, delimiter="\t"))
    return _read(text, role, options)


def _read(text: DelimitedText, role: Role, options: ReadOptions) -> Source:
    if options.format == "edges" or (options.format is None and is_edge_list(text, role)):
        return read_edges(text, options)
    if options.variable is not None:
        raise InputError(f"--variable (variable=) does not apply to {text.name}, which is no edge list")
    columns = find_columns(text, role, options)
    rows = _Rows(text.name, role in ("matrix", "graph"), options.totals)
    source = collect_rows(rows.without_totals(text.batches(columns)), text.name)
    source.has_dropped = True
    source.row_labels = join_labels(rows.labels) if rows.labels else None
    if columns.names is not None:
        source.column_labels = text_labels(columns.names[columns.values].tolist())
    if role in ("table", "any") and options.missing is None and (marker := rows.gap_marker()):
        raise InputError(
            f"{marker:g} in {text.name} lies far below all other values, and may mark gaps; "
            f"pass --missing {marker:g} or --missing none (missing={marker:g} or missing=())"
        )
    return source


class _Rows:
    """What is gathered while the rows go by: their labels, and signs of what is not data."""

    def __init__(self, name: str, is_matrix: bool, has_totals: bool | None) -> None:
        self.labels: list[np.ndarray] = []
        self._name, self._is_matrix, self._has_totals = name, is_matrix, has_totals
        self._lowest: set[float] = set()

    def without_totals(self, batches: Iterator[Any]) -> Iterator[np.ndarray]:
        """The values of all batches, less a last row that sums the others."""
        held, count, sums = None, 0, np.zeros(1)
        for labels, values in (batch for batch in batches if len(batch.values)):
            if held is not None:
                yield held
            held, count = values, count + len(values)
            self.labels += labels
            with np.errstate(all="ignore"):
                sums = sums + np.nansum(values, axis=0)
            lowest = float(np.fmin.reduce(values, axis=None))
            self._lowest.add(lowest)
            if lowest in _GAP_MARKERS:
                self._lowest.add(float(values.min(where=values > lowest, initial=np.inf)))
        if held is not None and self._is_totals(held[-1], sums, count):
            logger.warning("The last row of %s holds totals, and is left out", self._name)
            held, self.labels[-1:] = held[:-1], [labels[:-1] for labels in self.labels[-1:]]
        if held is not None:
            yield held

    def gap_marker(self) -> float | None:
        """A number such as -9999 that lies far below all others."""
        lowest, *rest = sorted(value for value in self._lowest if value == value) or [0]
        return lowest if lowest in _GAP_MARKERS and rest and rest[0] > lowest / 2 else None

    def _is_totals(self, last: np.ndarray, sums: np.ndarray, count: int) -> bool:
        """Only a row that is both called a total and is one goes unasked."""
        if self._has_totals is not None:
            return self._has_totals
        if count < 3 or (self._is_matrix and count != len(last) + 1):
            return False
        label = str(self.labels[-1][-1]).lower().rstrip(":") if self.labels else None
        filled = np.isfinite(last) & (last != 0)
        adds_up = filled.any() and np.allclose(sums[filled], 2 * last[filled], rtol=1e-4, atol=0)
        if adds_up and label in ("", *_TOTALS):
            return True
        if label in _SUMMARIES or (adds_up and count > 5 and filled.sum() > 1):
            raise InputError(
                f"the last row of {self._name} may be a sample or a summary of the others; "
                "pass --totals to leave it out, or --no-totals (totals=)"
            )
        return False


def _sheet_rows(sheet: Any, **limits: int) -> Iterator[tuple]:
    sheet.reset_dimensions()  # The size that a sheet claims may be anything.
    return sheet.iter_rows(values_only=True, **limits)


def _cell_text(value: object) -> str:
    return "" if value is None else " ".join(str(value).removesuffix(" 00:00:00").split())


def _choose_sheet(sheets: list[Any], wanted: str | int | None, name: str) -> Any:
    """The sheet with that name or position, or else the only one with numbers."""
    titles = [sheet.title for sheet in sheets]
    if wanted is None:
        filled = [sheet for sheet in sheets if len(sheets) == 1 or _has_numbers(sheet)]
        if len(filled) == 1:
            return filled[0]
        raise InputError(
            f"{name} has the sheets {', '.join(map(repr, titles))}; choose with --sheet (sheet=)"
        )
    if wanted in titles:
        return sheets[titles.index(wanted)]
    if str(wanted).isdecimal() and int(wanted) < len(sheets):
        return sheets[int(wanted)]
    raise InputError(f"{name} has no sheet {wanted!r}, only {', '.join(map(repr, titles))} (numbered from 0)")


def _has_numbers(sheet: Any) -> bool:
    rows = _sheet_rows(sheet, max_row=50)
    return sum(any(isinstance(value, int | float) for value in row) for row in rows) > 1
