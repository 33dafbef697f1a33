"""Rows of numbers that are no samples: totals below a table, and codes or summaries among its rows."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable
from itertools import islice

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.protocol import Source, show_label, spans

_TOTALS = ("total", "totals", "grand total", "sum")
_MEANS = ("mean", "average")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE_OR_NUMBER = rf"^([-+]?\d[\d\W_tzqmw]*([ap]m|utc)?|(\d+\W*)?{_MONTH}\W*\d[\d\W]*|q[1-4]\W+\d+)$"
_AMONG_NUMBERS = r"(\S*\d\S*|x|y|xy|mt?)$"
"""What belongs among plain numbers: ids such as a17, classes such as <1, and the last chromosomes."""
_NOTE = re.compile(r"^[*†©]|\w: |(\S+ ){5}")
_MOST_ODD_ROWS, _ROWS_COMPARED = 8, 1000


def ends_with_totals(table: Source, label: str | None, is_matrix: bool, has_totals: bool | None) -> bool:
    """Whether to leave out the last row. Only one that is called a total, and is one, goes unasked."""
    (count, width), label = table.shape, label and label.lower().rstrip(":")
    if has_totals is None and count > 2 and not (is_matrix and count != width + 1):
        tail = table.read(slice(-max(3, min(_ROWS_COMPARED, 2**18 // width)), None), slice(None))
        last, is_named, adds_up = tail[-1], label in ("", *_TOTALS), False
        filled = np.isfinite(last) & (last != 0)
        # Adding up a long table takes a pass, which is spent only on a row that is named or larger than those above.
        is_larger = (abs(last) > np.fmax.reduce(abs(tail[:-1])))[filled]
        if filled.any() and (is_named or len(tail) == count or is_larger.mean() > 0.5):
            bands = spans(count, 2**23 // width + 1)
            with np.errstate(all="ignore"):
                sums = np.sum([np.nansum(table.read(band, slice(None)), 0) for band in bands], 0)
            adds_up = np.allclose(sums[filled], 2 * last[filled], rtol=1e-4, atol=0)
        has_totals = adds_up and is_named
        if not has_totals and (label in _TOTALS + _MEANS or (adds_up and count > 5 and filled.sum() > 1)):
            raise InputError(
                f"the last row of {table.name} may be a sample or a summary of the others; "
                "pass --totals to leave it out, or --no-totals (totals=)"
            )
    if has_totals:
        logging.getLogger("distmmf").warning("The last row of %s holds totals, and is left out", table.name)
    return bool(has_totals)


def refuse_odd_labels(table: Source, lines_of_rows: Iterable[int]) -> None:
    """Refuse a few rows whose labels are of another kind than the rest, as "Codes:" is among dates."""
    labels, name = table.row_labels, table.name
    if labels is None or labels.dtype.kind != "U" or not len(labels):
        return
    if not len(odd := _odd_rows(labels)) and not len(odd := _notes(table, labels)):
        return
    lines = np.fromiter(islice(lines_of_rows, odd[-1] + 1), int)[odd].tolist()
    usual = labels[next(row for row in range(len(labels)) if row not in odd)]
    raise InputError(
        f"the label {show_label(labels[odd[0]])} on line {lines[0]} of {name} is unlike the others, "
        f"such as {show_label(usual)}, so its row may be no sample; pass {' '.join(f'--skip-line {n}' for n in lines)} "
        f"to leave it out, or --skip-line none to keep it (skip_lines={lines} or skip_lines=())"
    )


def _notes(table: Source, labels: np.ndarray) -> np.ndarray:
    """The last rows, if they have no values and a label that reads like a note, such as "Source: World Bank"."""
    top = max(len(labels) - _MOST_ODD_ROWS, 1)
    if not any(map(_NOTE.search, labels[top:].tolist())) or _NOTE.search(labels[0]):
        return np.empty(0, int)
    filled = np.flatnonzero(~np.isnan(table.read(slice(top, None), slice(None))).all(axis=1))
    empty = np.arange(top + filled.max(initial=-1) + 1, len(labels))
    return empty if any(map(_NOTE.search, labels[empty].tolist())) else empty[:0]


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
