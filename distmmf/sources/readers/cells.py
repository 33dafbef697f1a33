"""What the text in a cell means, and what the name of a column says of it."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from math import nan
from typing import Any

from distmmf.errors import InputError

GAPS = frozenset(["", "NA", "na", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "NULL", "null", "None"])

_TRUTHS = {"TRUE": 1.0, "True": 1.0, "true": 1.0, "FALSE": 0.0, "False": 0.0, "false": 0.0}
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}
_FORTRAN = re.compile(r"[-+]?(\d*\.\d*[dD][-+]?|\d+[dD][-+])\d+")
_SPACED = re.compile(r"[-+]?[1-9]\d{0,2}([\u00a0\u202f]\d{3})+([.,]\d*)?")
_DECORATED_NUMBER = re.compile(r"(?!\d\d?\.\d\d?\.\d+$)[-(<>~$€£ ]*\d[\d.,'’\s]*[-)%$€£]*")
_MEASUREMENT = re.compile(r"\W+|[-+<>~]?\d+([.,]\d+)? ?[^\W\d]{0,3}\W?|#[A-Z/0]+[!?]")
_SHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
_INDEX_NAME = re.compile(
    r"(?i:#|row[ ._]?(names?|labels?|no|num(ber)?)?|index|idx|id|.+[ ._-]id|unnamed: ?\d+|\.\.\.1|name|sample|no\.)"
    r"|[Nn]o|.+[a-z]I[dD]|__\w*index\w*__"
)
_END_NAME = re.compile(r"(source|target|from|to|src|dst|dest|head|tail|node|vertex)([ ._]?(node|id|[\dab]))*")
_TIME_NAME = re.compile(r"(date|time|datetime|timestamp|year|frame|step)( ?[\[(].*)?", re.IGNORECASE)


def to_number(cell: str, decimal: str | None) -> float | None:
    """A cell's value, NaN for a gap, None for text. Thousands may be marked once the decimal mark is known."""
    if decimal != "," and "_" not in cell:
        try:
            return float(cell)
        except ValueError:
            pass
    cell = cell.strip()
    if cell in GAPS:
        return nan
    if cell in _TRUTHS:
        return _TRUTHS[cell]
    if not cell.isascii():
        cell = cell.replace("−", "-")
        cell = "".join(cell.split()) if _SPACED.fullmatch(cell) else cell
    if decimal and _GROUPED[decimal].fullmatch(cell):
        cell = cell.replace("." if decimal == "," else ",", "")
    if _FORTRAN.fullmatch(cell):
        cell = cell.lower().replace("d", "e")
    if "_" in cell or (decimal == "," and "." in cell):
        return None
    try:
        return float(cell.replace(",", ".") if decimal == "," else cell)
    except ValueError:
        return None


def may_be_number(cell: str) -> bool:
    return to_number(cell, ".") is not None or to_number(cell, ",") is not None


def is_label(cell: str) -> bool:
    """Whether a cell holds text that is not merely a number with a unit or sign, such as 5% or (3)."""
    return not may_be_number(cell) and not _DECORATED_NUMBER.fullmatch(cell)


def may_be_measured(cell: str) -> bool:
    """Whether a cell could stand in a column of measurements, as 7.5, 5 kg, <0.1 and ? could."""
    return bool(_MEASUREMENT.fullmatch(cell))


def names_an_index(name: str) -> bool:
    return bool(_INDEX_NAME.fullmatch(name))


def names_a_counter(name: str) -> bool:
    """Whether a column of this name is an index if it counts the rows. R calls an unnamed one X."""
    return name == "X" or name.lower() in ("case", "field", "obs", "observation", "record", "subject")


def names_a_time(name: str) -> bool:
    return bool(_TIME_NAME.fullmatch(name))


def undecided_index(column: str | int, cells: Sequence[Any], name: str) -> InputError:
    shown = ", ".join(str(cell)[:20] for cell in cells[:3])
    return InputError(
        f"column {column!r} of {name} ({shown}, …) may be an index or a feature; pass --index-column {column!r}, "
        f"--drop {column!r} or --index-column none (index_column=, drop=)"
    )


def require_labels(cells: list[str], column: str | int, is_first: bool, name: str) -> None:
    """Refuse to take for labels what may be a feature: integers that repeat, or numbers with units or gap marks."""
    is_distinct = len(set(cells)) == len(cells)
    is_index = is_distinct and (is_first or names_an_index(str(column)))
    if not is_index and any(map(may_be_measured, cells)):
        raise undecided_index(column, cells, name)


def without_blank_end(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1]:
        end -= 1
    return cells[:end]


def end_columns(names: list[str], among: Iterable[int]) -> list[int]:
    """The two columns whose names are those of an edge's ends, if there are two."""
    ends = [column for column in among if column < len(names) and _END_NAME.fullmatch(names[column].lower())]
    return ends if len(ends) == 2 else []


def find_decimal(cells: Iterable[str], delimiter: str, name: str) -> str | None:
    """The decimal mark that the cells show; None if they show none."""
    votes: Counter[str] = Counter()
    doubtful = None
    for cell in cells:
        if "," in cell or "." in cell:
            marks = [mark for mark in ".," if to_number(cell, mark) is not None]
            if len(marks) == 1:
                if votes.update(marks) or votes.total() >= 200:
                    break
            elif marks and ("," in cell or delimiter == ";"):
                doubtful = doubtful or cell
    if votes:
        return votes.most_common(1)[0][0]
    if doubtful:
        raise InputError(
            f"in {name}, {doubtful!r} may have a decimal mark or a thousands mark; "
            "pass --decimal . or --decimal , (decimal=)"
        )
    return None


def is_comment(cells: list[str], width: int) -> bool:
    """Whether a line is a comment or a code fence, and not a row of `width` cells that begins with # or %."""
    first = cells[0]
    if not first.startswith(("#", "%", "```")) or _SHEET_ERROR.fullmatch(first):
        return False
    if len(cells) != width or not any(cells[1:]) or may_be_number(first.lstrip("#%")):
        return True
    return first[1] in " #%" and not all(map(may_be_number, cells[1:]))
