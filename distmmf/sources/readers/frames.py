"""DataFrames, and the rules for typed columns that Parquet files share with them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.arrays import ArraySource
from distmmf.sources.labels import as_labels, find_column
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source, working_dtype
from distmmf.sources.readers.cells import end_columns, names_an_index, require_labels, undecided_index
from distmmf.sources.readers.odd_rows import without_odd_rows

FIRST_CELLS = 200


def from_frame(frame: Any, role: Role, options: ReadOptions) -> Source:
    from pandas import RangeIndex

    is_square = frame.index.equals(frame.columns) or is_real_square(
        [dtype.kind for dtype in frame.dtypes], len(frame)
    )
    if lists_edges(list(map(str, frame.columns)), role, options, is_square):
        return _frame_edges(frame, options)
    options.require_use("DataFrame", "a DataFrame")
    name, kinds = "the DataFrame", [dtype.kind for dtype in frame.dtypes]
    if "O" in kinds:
        frame = frame.infer_objects()
        kinds = [dtype.kind for dtype in frame.dtypes]
    if "c" in kinds:
        working_dtype(np.dtype(complex), name)
    has_index = not frame.index.equals(RangeIndex(len(frame)))
    labels, values = frame_columns(
        frame.columns, kinds, lambda column: frame.iloc[:FIRST_CELLS, column], has_index, options, name
    )
    numbers = frame if len(values) == len(kinds) else frame.iloc[:, values]
    narrow = all(dtype in (np.float32, np.float16) for dtype in set(numbers.dtypes))
    source = ArraySource(numbers.to_numpy(np.float32 if narrow else np.float64, na_value=np.nan), name)
    source.has_dropped = True
    if labels is not None or has_index:
        source.row_labels = as_labels(frame.index if labels is None else frame.iloc[:, labels])
    if not numbers.columns.equals(RangeIndex(len(values))) or source.row_labels is not None:
        source.column_labels = as_labels(numbers.columns)
    return without_odd_rows(source, role, options)


def lists_edges(names: list[str], role: Role, options: ReadOptions, is_square: bool) -> bool:
    """Whether typed columns are said to be edges, or are named like edges where a matrix is wanted."""
    names_ends = bool(end_columns(names, range(3)))
    return options.wants_edges or (role in ("matrix", "graph") and names_ends and not is_square)


def is_real_square(kinds: list[str], rows: int) -> bool:
    """Nodes are no real numbers, whatever their columns are called."""
    return kinds == ["f"] * rows


def _frame_edges(frame: Any, options: ReadOptions) -> Source:
    import pyarrow as pa

    from distmmf.sources.readers.edges import read_typed_edges

    def column(place: int) -> pa.ChunkedArray:
        cells = frame.iloc[:, place]
        if cells.dtype == object:
            cells = cells.map(str, na_action="ignore")
        return pa.table({"cells": pa.array(cells)})[0]

    return read_typed_edges(list(map(str, frame.columns)), column, options, "the DataFrame")


def frame_columns(
    names: Sequence[Any],
    kinds: list[str],
    first_cells: Callable[[int], Any],
    has_index: bool,
    options: ReadOptions,
    name: str,
) -> tuple[int | None, list[int]]:
    """The column of labels and those of values, by their names, NumPy kinds and first cells."""
    texts, labels = list(map(str, names)), None
    left_out = {find_column(each, texts, len(names), name) for each in options.drop}
    if options.index_column is not None and options.index_column is not False:
        labels = find_column(options.index_column, texts, len(names), name)
    kept = [column for column in range(len(names)) if column not in left_out and column != labels]
    others = [column for column in kept if kinds[column] not in "biuf"]
    if options.index_column is None and len(kept) > 1:
        named = [column for column in kept if kinds[column] not in "bf" and names_an_index(texts[column])]
        if not has_index and (guesses := named or (others if len(others) == 1 else [])):
            labels = guesses[0]
            require_labels(list(map(str, first_cells(labels))), texts[labels], labels == 0, name)
        if spare := [column for column in named if column != labels and column not in others]:
            raise undecided_index(texts[spare[0]], list(first_cells(spare[0])), name)
    if others := [column for column in others if column != labels]:
        listed = ", ".join(repr(texts[column]) for column in others[:5])
        raise InputError(
            f"{name} has columns that are not numbers ({listed}); leave them out with --drop (drop=)"
        )
    if not (values := [column for column in kept if column != labels]):
        raise InputError(f"{name} is empty: it has no column of numbers")
    return labels, values
