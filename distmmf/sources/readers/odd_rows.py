"""Rows of numbers that are no samples: totals below a table, and codes or summaries among its rows."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable
from itertools import islice

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.joined import Joined, Segment, runs_of
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source, show_label, spans

_TOTALS = ("total", "totals", "grand total", "sum")
_MEANS = ("mean", "average")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE_OR_NUMBER = rf"^([-+]?\d[\d\W_tzqmw]*([ap]m|utc)?|(\d+\W*)?{_MONTH}\W*\d[\d\W]*|q[1-4]\W+\d+)$"
_AMONG_NUMBERS = r"(\S*\d\S*|x|y|xy|mt?)$"
"""What belongs among plain numbers: ids such as a17, classes such as <1, and the last chromosomes."""
_MOST_ODD_ROWS, _ROWS_COMPARED = 8, 1000

logger = logging.getLogger("distmmf")


def ends_with_totals(table: Source, label: str | None, is_matrix: bool, has_totals: bool | None) -> bool:
    """Whether to leave out the last row. Only one that is both called a total and is one goes unasked."""
    if has_totals is None:
        has_totals = _is_totals(table, label and label.lower().rstrip(":"), is_matrix)
    if has_totals:
        logger.warning("The last row of %s holds totals, and is left out", table.name)
    return has_totals


def _is_totals(table: Source, label: str | None, is_matrix: bool) -> bool:
    count, width = table.shape
    if count < 3 or (is_matrix and count != width + 1):
        return False
    tail = table.read(slice(-max(3, min(_ROWS_COMPARED, 2**20 // width)), None), slice(None))
    last, is_named = tail[-1], label in ("", *_TOTALS)
    filled = np.isfinite(last) & (last != 0)
    # Adding up a long table takes a pass, which is spent only on a row that is named or larger than its neighbours.
    is_larger = (abs(last) > np.fmax.reduce(abs(tail[:-1])))[filled]
    is_suspect = is_named or len(tail) == count or 2 * is_larger.sum() > len(is_larger)
    adds_up = (
        is_suspect and filled.any() and np.allclose(_sums(table)[filled], 2 * last[filled], rtol=1e-4, atol=0)
    )
    if adds_up and is_named:
        return True
    if label in _TOTALS + _MEANS or (adds_up and count > 5 and filled.sum() > 1):
        raise InputError(
            f"the last row of {table.name} may be a sample or a summary of the others; "
            "pass --totals to leave it out, or --no-totals (totals=)"
        )
    return False


def _sums(table: Source) -> np.ndarray:
    bands = spans(table.shape[0], max(table.chunks[0], 2**23 // table.shape[1]))
    with np.errstate(all="ignore"):
        return np.sum([np.nansum(table.read(band, slice(None)), axis=0) for band in bands], axis=0)


def without_odd_rows(table: Source, role: Role, options: ReadOptions) -> Source:
    """A DataFrame's or Parquet file's table without the lines to skip, which are its rows, counted from 1."""
    labels, count = table.row_labels, table.shape[0]
    if options.skip_lines is None and labels is not None and role not in ("matrix", "graph"):
        refuse_odd_labels(labels, range(1, count + 1), table.name)
    if not options.skip_lines:
        return table
    kept = ~np.isin(np.arange(1, count + 1), options.skip_lines)
    if not kept.any():
        raise InputError(f"{table.name} is empty once those rows are left out")
    rest = Joined([Segment(table, rows) for rows in runs_of(kept)], table.name)
    labels = None if labels is None else labels[kept]
    return rest.replace(row_labels=labels, column_labels=table.column_labels, has_dropped=True)


def refuse_odd_labels(labels: np.ndarray, lines_of_rows: Iterable[int], name: str) -> None:
    """Refuse a few rows whose labels are of another kind than the rest, as "Codes:" is among dates."""
    if labels.dtype.kind != "U" or not len(labels) or not len(odd := _odd_rows(labels)):
        return
    lines = np.fromiter(islice(lines_of_rows, odd[-1] + 1), int)[odd].tolist()
    usual = labels[next(row for row in range(len(labels)) if row not in odd)]
    raise InputError(
        f"the label {show_label(labels[odd[0]])} on line {lines[0]} of {name} is unlike the others, "
        f"such as {show_label(usual)}, so its row may be no sample; pass {' '.join(f'--skip-line {n}' for n in lines)} "
        f"to leave it out, or --skip-line none to keep it (skip_lines={lines} or skip_lines=())"
    )


def _odd_rows(labels: np.ndarray) -> np.ndarray:
    def match(cells: np.ndarray, pattern: str) -> np.ndarray:
        return np.fromiter(map(bool, map(re.compile(pattern, re.IGNORECASE).match, cells.tolist())), bool)

    count = len(labels)
    if match(labels[:100], _DATE_OR_NUMBER).mean() > 0.5:
        odd = ~np.char.isdecimal(labels.astype("U1"))
        odd[odd] = ~match(labels[odd], _DATE_OR_NUMBER)
        # A bare number is as odd among dates as a word is: it is the year of a yearly sum, or a code.
        if match(labels[:100], r"^\d+[-/]\d").mean() > 0.5:
            odd |= np.char.isdecimal(labels)
        else:
            odd[odd] = ~match(labels[odd], _AMONG_NUMBERS)
        return np.flatnonzero(odd) if odd.sum() <= min(_MOST_ODD_ROWS, count / 4) else np.empty(0, int)
    # Among names, only the block of statistics that begins with a mean can be told apart.
    top = max(count - _MOST_ODD_ROWS, count // 2, 1)
    means = np.flatnonzero(match(labels[top:-1], rf"^({'|'.join(_MEANS)}):?$"))
    return np.arange(top + means[0], count) if len(means) else np.empty(0, int)
