"""Row and column labels: their form, their alignment, and how a run reports them."""

from __future__ import annotations

import logging
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.arrays import ArraySource
from distmmf.sources.protocol import Source, show_label
from distmmf.sources.sparse import in_memory
from distmmf.sources.views import ColumnsTaken

logger = logging.getLogger("distmmf")


class UnknownColumnError(InputError):
    """An option names a column that the input does not have."""


def as_labels(values: Any) -> np.ndarray:
    """Labels as a plain array of numbers, times or text."""
    labels = np.asarray(values)
    if labels.dtype.kind in "biufmMU":
        return labels
    items = labels.tolist()
    return np.array(items if set(map(type, items)) == {str} else list(map(_label_text, items)), str)


def _label_text(label: object) -> str:
    if isinstance(label, tuple):
        return " ".join(map(_label_text, label))
    return label.decode(errors="replace") if isinstance(label, bytes) else str(label)


def find_column(wanted: str | int, names: Sequence[str] | None, count: int, name: str) -> int:
    """The position of a column that is given by its name, or else by its position."""
    if isinstance(wanted, str) and names is not None and wanted in names:
        return names.index(wanted)
    if str(wanted).isdecimal() and int(wanted) < count:
        return int(wanted)
    raise UnknownColumnError(
        f"{name} has no column {wanted!r}; give a name, or a position from 0 to {count - 1}"
    )


def find_sample_axis(dims: Sequence[str] | None, sample_dim: str | None, name: str) -> int:
    if sample_dim is None:
        return 0
    if dims is None or sample_dim not in dims:
        raise InputError(
            f"{name} has no dimension {sample_dim!r}; it names {', '.join(map(str, dims or ['none']))}"
        )
    return dims.index(sample_dim)


def align_labels(source: Source) -> Source:
    """A square source with its columns in the order of its rows, and the same labels on both sides."""
    rows, columns = source.row_labels, source.column_labels
    if rows is not None and columns is not None and rows is not columns and not np.array_equal(rows, columns):
        if (order := _column_order(source.name, rows, columns)) is not None:
            logger.info("The columns of %s were put in the order of its rows", source.name)
            source = take_columns(source, order)
        elif counts_up(rows) and not counts_up(columns):
            rows = columns
    labels = columns if rows is None else rows
    if source.row_labels is labels and source.column_labels is labels and source.layout is None:
        return source
    return source.replace(row_labels=labels, column_labels=labels, layout=None)


def take_columns(source: Source, columns: np.ndarray) -> Source:
    """Some of a source's columns; a sparse source stays sparse."""
    view = ColumnsTaken(source, columns)
    described = {"shape": view.shape, "column_labels": view.column_labels, "layout": None}
    if isinstance(source, ArraySource):
        return source.replace(array=source.array.take(columns, axis=1), **described)
    if source.is_sparse:
        sparse = in_memory(source)
        return sparse.with_matrix(sparse.matrix[:, columns]).replace(**described)
    return view


def _column_order(name: str, row_labels: np.ndarray, column_labels: np.ndarray) -> np.ndarray | None:
    """The column that belongs to each row, or None if they already pair up by position."""
    for spelling in (str, _as_r_spells_it, _in_any_case):
        rows, columns = ([spelling(label) for label in side.tolist()] for side in (row_labels, column_labels))
        if rows == columns:
            return None
        places = {label: place for place, label in enumerate(columns)}
        if len(places) == len(columns) and places.keys() == set(rows):
            return np.array([places[label] for label in rows])
    displaced = (label for place, label in enumerate(rows) if label in places and columns[place] != label)
    if (counts_up(row_labels) and counts_up(column_labels)) or next(displaced, None) is None:
        return None
    stray = next((label for label, key in zip(row_labels, rows, strict=True) if key not in places), None)
    cause = "some labels repeat" if stray is None else f"row {str(stray)!r} has no column"
    raise InputError(
        f"the rows and columns of {name} are labelled differently and cannot be aligned: {cause}"
    )


def _as_r_spells_it(label: object) -> str:
    """R turns the column "2 a-b" into "X2.a.b", and leaves the row's name alone."""
    return re.sub(r"^X(?=[\d._])", "", re.sub(r"[^\w.]", ".", str(label)))


def _in_any_case(label: object) -> str:
    return caseless_spelling(_as_r_spells_it(plain_spelling(str(label))))


def plain_spelling(name: str) -> str:
    """One form for names that look the same: without outer spaces, and with accents joined to their letters."""
    return unicodedata.normalize("NFC", name).strip().strip("\u200b\ufeff")


def caseless_spelling(name: str) -> str:
    """One form for names that differ only in case, or in the width of their letters."""
    return unicodedata.normalize("NFKC", plain_spelling(name)).casefold()


def alike_but_for_case(labels: list[str]) -> tuple[str, str] | None:
    """Two labels that may be one name, typed in two ways."""
    seen: dict[str, str] = {}
    for label in labels:
        if (first := seen.setdefault(caseless_spelling(label), label)) != label:
            return first, label
    return None


def counts_up(labels: np.ndarray) -> bool:
    """Whether the labels are only the numbers of their places, from 0 or from 1."""
    if labels.dtype.kind in "iu":
        return bool(labels[0] in (0, 1) and (np.diff(labels) == 1).all())
    text = labels.astype(str)
    return any(np.array_equal(text, np.arange(start, start + len(text)).astype(str)) for start in (0, 1))


def describe_labels(labels: np.ndarray | None) -> str:
    if labels is None:
        return "unlabelled"
    shown = [show_label(label) for label in (labels if len(labels) <= 3 else labels[[0, 1, -1]])]
    return "labelled " + ", ".join(shown if len(labels) <= 3 else [*shown[:2], "…", shown[2]])
