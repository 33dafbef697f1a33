"""What the text in a cell means."""

import re
from collections import Counter
from collections.abc import Iterable
from math import nan

from distmmf.errors import InputError

GAPS = frozenset(["", "NA", "na", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "NULL", "null", "None"])

_TRUTHS = {"TRUE": 1.0, "True": 1.0, "FALSE": 0.0, "False": 0.0}
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}
_SPACED = re.compile(r"[-+]?[1-9]\d{0,2}([\u00a0\u202f]\d{3})+([.,]\d*)?")
_DECORATED_NUMBER = re.compile(r"(?!\d\d?\.\d\d?\.\d+$)[-(<>~$€£ ]*\d[\d.,'’\s]*[-)%$€£]*")
_MEASUREMENT = re.compile(r"\W+|[-+<>~]?\d+([.,]\d+)? ?[^\W\d]{0,3}\W?|#[A-Z/0]+[!?]")
_SHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
_INDEX_NAME = re.compile(
    r"(?i:#|row[ ._]?(names?|labels?|no|num(ber)?)?|index|idx|id|.+[ ._-]id|unnamed: ?\d+|\.\.\.1|name|sample|no\.)"
    r"|[Nn]o|.+[a-z]I[dD]"
)
_TIME_NAME = re.compile(r"(date|time|datetime|timestamp|year|frame|step)( ?[\[(].*)?", re.IGNORECASE)


def to_number(cell: str, decimal: str | None) -> float | None:
    """A cell's value, NaN for a gap, None for text. Thousands may be marked once the decimal mark is known."""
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


def find_decimal(cells: Iterable[str], delimiter: str, name: str) -> str | None:
    """The decimal mark that the cells show; None if they show none."""
    votes: Counter[str] = Counter()
    doubtful = None
    for cell in cells:
        if "," in cell or "." in cell:
            marks = [mark for mark in ".," if to_number(cell, mark) is not None]
            if len(marks) == 1:
                if votes.update(marks) or votes.total() >= 500:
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
