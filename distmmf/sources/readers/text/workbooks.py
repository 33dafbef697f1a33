"""The sheets of an Excel workbook."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any

from distmmf.errors import InputError
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source
from distmmf.sources.readers.input_file import InputFile, import_extra
from distmmf.sources.readers.text.delimited import DelimitedText
from distmmf.sources.readers.text.tables import read_rows

_WIDEST_VOID = 100
"""A table has no more empty rows or columns than this in one run."""


def read_excel(file: InputFile, role: Role, options: ReadOptions) -> Source:
    """A sheet is read as the text it would be saved as, so the same rules find its header and labels."""
    openpyxl = import_extra("openpyxl", "excel", file.name)
    with file.open() as stream:
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        sheet = _choose_sheet(book.worksheets, options.sheet, file.name)
        name = f"sheet {sheet.title!r} of {file.name}"
        rows, blanks = _filled_rows(sheet, name, options)
        if blanks:
            _refuse_formulas(openpyxl.load_workbook(stream, read_only=True)[sheet.title], blanks, name)
    width, saved = max((max(cells) + 1 for cells in rows.values()), default=0), io.StringIO()
    csv.writer(saved, delimiter="\t", lineterminator="\n").writerows(
        [rows[line].get(column, "") for column in range(width)] if line in rows else []
        for line in range(1, max(rows, default=0) + 1)
    )
    text = DelimitedText(lambda: io.StringIO(saved.getvalue()), name, replace(options, delimiter="\t"))
    return read_rows(text, file, role, options, is_for_workers=False)


def _filled_rows(sheet: Any, name: str, options: ReadOptions) -> tuple[dict[int, dict[int, str]], set[str]]:
    """The filled cells, by row and column, and the names of those that are stored without a value.

    A stray cell far from the rest is refused before the void is filled in.
    """
    rows: dict[int, dict[int, str]] = {}
    bottom, blanks = 0, set[str]()
    for line, stored in enumerate(_sheet_rows(sheet), 1):
        if line <= options.skip_rows or line in (options.skip_lines or ()):
            continue
        cells = {
            column: _cell_text(cell.value) for column, cell in enumerate(stored) if cell.value is not None
        }
        # A formula that gives empty text has another type.
        blanks |= {
            cell.coordinate
            for cell in stored
            if cell.value is None and cell.data_type == "n" and hasattr(cell, "row")
        }
        if not any(cells.values()):
            continue
        if rows and line > bottom + _WIDEST_VOID:
            if options.rows is not None:
                break
            raise _far_cell(name, line, min(cells), "or pass --rows (rows=) with the table's length")
        rows[bottom := line] = {column: cell for column, cell in cells.items() if cell}
    columns = sorted({column for cells in rows.values() for column in cells})
    for left, right in pairwise(columns):
        if right > left + _WIDEST_VOID:
            line = next(line for line, cells in rows.items() if right in cells)
            raise _far_cell(name, line, right, "or move the table to a sheet of its own")
    return rows, blanks


def _refuse_formulas(sheet: Any, blanks: set[str], name: str) -> None:
    """A program that writes formulas does not compute them, and they would read as gaps."""
    for cell in chain.from_iterable(_sheet_rows(sheet)):
        if cell.data_type == "f" and cell.coordinate in blanks:
            raise InputError(
                f"cell {cell.coordinate} of {name} holds a formula that was never computed; open the workbook in "
                "a spreadsheet program and save it"
            )


def _far_cell(name: str, line: int, column: int, other_remedy: str) -> InputError:
    from openpyxl.utils import get_column_letter

    return InputError(
        f"cell {get_column_letter(column + 1)}{line} of {name} lies far from the other cells; "
        f"delete it, {other_remedy}"
    )


def _sheet_rows(sheet: Any, **limits: int) -> Iterator[tuple]:
    sheet.reset_dimensions()  # The size that a sheet claims may be anything.
    return sheet.iter_rows(**limits)


def _cell_text(value: object) -> str:
    return " ".join(str(value).removesuffix(" 00:00:00").split())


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
    return sum(any(isinstance(cell.value, int | float) for cell in row) for row in rows) > 1
