"""Columns that have names and types: the rules for them, which Parquet files share, and DataFrames."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import pyarrow as pa

from distmmf.errors import InputError
from distmmf.sources.arrays import ArraySource
from distmmf.sources.labels import as_labels, find_column
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source, working_dtype
from distmmf.sources.readers.cells import end_columns, names_an_index, require_labels, undecided_index
from distmmf.sources.readers.edges import EdgeList
from distmmf.sources.readers.joined import RowsLeftOut
from distmmf.sources.readers.odd_rows import refuse_odd_labels
from distmmf.sources.spill import load_if_small

_FIRST_CELLS = 200


class TypedColumns(ABC):
    """A DataFrame or Parquet file, which holds a table or edges."""

    name: str
    names: list[str]
    kinds: list[str]
    """NumPy's letter for the kind of each column."""
    height: int
    has_index: bool

    @abstractmethod
    def column(self, place: int) -> pa.ChunkedArray: ...

    @abstractmethod
    def labels(self, place: int | None) -> np.ndarray | None:
        """A column as labels, or else the index."""

    @abstractmethod
    def values(self, places: list[int]) -> Source: ...

    def read(self, role: Role, options: ReadOptions) -> Source:
        return (
            self.read_edges(options) if self.lists_edges(role, options) else self._read_table(role, options)
        )

    def lists_edges(self, role: Role, options: ReadOptions) -> bool:
        """Whether the columns are said to be edges or, where a matrix is wanted, are named or shaped like them."""
        if options.wants_edges or role not in ("matrix", "graph"):
            return options.wants_edges
        is_named, width = bool(end_columns(self.names, range(3))), len(self.names)
        if self.height != width or not is_named:
            return is_named or (role == "graph" and width in (2, 3) and self.height > width)
        # A square of real numbers, or one with the same labels on both sides, is a matrix whatever they are.
        return {*self.kinds} != {"f"} and np.asarray(self.labels(None)).tolist() != self.names

    def read_edges(self, options: ReadOptions) -> Source:
        options.require_use("parquet", self.name)
        if options.skip_lines:
            raise InputError(f"--skip-line (skip_lines=) does not apply to the edges in {self.name}")
        edges = EdgeList(self.names, list(range(len(self.names))), options, self.name)
        ends = list(map(self.column, edges.ends))
        are_integers = all(pa.types.is_integer(end.type) and end.type != pa.uint64() for end in ends)
        kind, weights = pa.int64() if are_integers else pa.string(), None
        if edges.weight is not None:
            try:
                weights = self.column(edges.weight).cast(pa.float64(), safe=False).to_numpy()
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
                title = repr(self.names[edges.weight])
                raise InputError(
                    f"column {title} of {self.name} holds no weights; pass --drop {title} (drop=)"
                ) from None
        chunks = [chunk for end in ends for chunk in end.cast(kind).chunks]
        return edges.graph(pa.chunked_array(chunks, kind), weights)

    def _read_table(self, role: Role, options: ReadOptions) -> Source:
        options.require_use("DataFrame", f"{self.name}, which is no edge list")
        if not self.height and role != "part":
            raise InputError(f"{self.name} is empty: it has no rows")
        labels, values = self._choose_columns(options)
        table = self.values(values).replace(row_labels=self.labels(labels), has_dropped=True)
        # The lines to skip are rows, counted from 1.
        if options.skip_lines is None and role not in ("matrix", "graph"):
            refuse_odd_labels(table, range(1, self.height + 1))
        if not (left_out := sorted({line - 1 for line in options.skip_lines or () if line <= self.height})):
            return table
        if len(left_out) == self.height:
            raise InputError(f"{self.name} is empty once those rows are left out")
        return load_if_small(RowsLeftOut(table, np.array(left_out)))

    def _choose_columns(self, options: ReadOptions) -> tuple[int | None, list[int]]:
        """The column of labels, and those of values."""
        names, kinds, name = self.names, self.kinds, self.name
        labels = next((find_column(each, names, len(names), name) for each in options.given_index), None)
        left_out = {labels, *(find_column(each, names, len(names), name) for each in options.drop)}
        kept = [column for column in range(len(names)) if column not in left_out]
        others = [column for column in kept if kinds[column] not in "biuf"]
        if options.index_column is None and len(kept) > 1:
            named = [column for column in kept if kinds[column] not in "bf" and names_an_index(names[column])]
            if not self.has_index and (guesses := named or (others if len(others) == 1 else [])):
                labels = guesses[0]
                require_labels(self._first_cells(labels), names[labels], labels == 0, name)
            if spare := [column for column in named if column != labels and column not in others]:
                raise undecided_index(names[spare[0]], self._first_cells(spare[0]), name)
        if listed := ", ".join([repr(names[column]) for column in others if column != labels][:5]):
            raise InputError(
                f"{name} has columns that are not numbers ({listed}); leave them out with --drop (drop=)"
            )
        if not (values := [column for column in kept if column != labels]):
            raise InputError(f"{name} is empty: it has no column of numbers")
        return labels, values

    def _first_cells(self, place: int) -> list[str]:
        return list(map(str, self.column(place)[:_FIRST_CELLS].to_pylist()))


def from_frame(frame: Any, role: Role, options: ReadOptions) -> Source:
    has_objects = any(dtype.kind == "O" for dtype in frame.dtypes)
    return _Frame(frame.infer_objects() if has_objects else frame).read(role, options)


class _Frame(TypedColumns):
    def __init__(self, frame: Any) -> None:
        self._frame, self.name, self.height = frame, "the DataFrame", len(frame)
        self.names, self.kinds = list(map(str, frame.columns)), [dtype.kind for dtype in frame.dtypes]
        self.has_index = not _only_counts(frame.index)
        if "c" in self.kinds:
            working_dtype(np.dtype(complex), self.name)

    def column(self, place: int) -> pa.ChunkedArray:
        cells = self._frame.iloc[:, place]
        return pa.table(
            [pa.array(cells.map(str, na_action="ignore") if cells.dtype == object else cells)], [""]
        )[0]

    def labels(self, place: int | None) -> np.ndarray | None:
        if place is None:
            return as_labels(self._frame.index) if self.has_index else None
        return as_labels(self._frame.iloc[:, place])

    def values(self, places: list[int]) -> Source:
        numbers = self._frame if len(places) == len(self.names) else self._frame.iloc[:, places]
        is_narrow = all(dtype in (np.float32, np.float16) for dtype in set(numbers.dtypes))
        table = ArraySource(
            numbers.to_numpy(np.float32 if is_narrow else np.float64, na_value=np.nan), self.name
        )
        if self.has_index or numbers is not self._frame or not _only_counts(numbers.columns):
            table.column_labels = as_labels(numbers.columns)
        return table

    def _first_cells(self, place: int) -> list[str]:
        # Arrow does not know all of pandas' types.
        return list(map(str, self._frame.iloc[:_FIRST_CELLS, place]))


def _only_counts(index: Any) -> bool:
    from pandas import RangeIndex

    return index.equals(RangeIndex(len(index)))
