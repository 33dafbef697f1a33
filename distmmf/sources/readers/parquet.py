"""Parquet files, as tables or edge lists."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow.parquet import ParquetFile

from distmmf.errors import InputError
from distmmf.sources.labels import as_labels
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source
from distmmf.sources.readers.arrow_columns import column_labels, dense_rows
from distmmf.sources.readers.edges import read_typed_edges
from distmmf.sources.readers.frames import FIRST_CELLS, frame_columns, is_real_square, lists_edges
from distmmf.sources.readers.input_file import InputFile
from distmmf.sources.readers.odd_rows import without_odd_rows
from distmmf.sources.readers.streamed_file import StreamedFile
from distmmf.sources.staging import BLOCK_BYTES

_STRIP_BYTES, _USUAL_STRIP_ROWS = 2**21, 4096
_BUFFER_BYTES, _COLUMN_BUFFER_BYTES = 2**27, 2**21
"""While a column is decoded, it holds a page and a dictionary of up to a megabyte each."""


def read_parquet(file: InputFile, role: Role, options: ReadOptions) -> Source:
    if graph := read_parquet_edges([file], file.name, role, options):
        return graph
    options.require_use("DataFrame", f"{file.name}, which is no edge list")
    with _opened(file) as parquet:
        index, fields = _index_and_fields(parquet)
        if not parquet.metadata.num_rows and role != "part":
            raise InputError(f"{file.name} is empty: it has no rows")

        def first_cells(column: int) -> list[Any]:
            batch = next(parquet.iter_batches(FIRST_CELLS, columns=[fields[column].name]), None)
            return [] if batch is None else batch[0].to_pylist()

        names, kinds = [each.name for each in fields], [_numpy_kind(each.type) for each in fields]
        labels, values = frame_columns(names, kinds, first_cells, bool(index), options, file.name)
        table = ParquetRows(file, parquet, [fields[column] for column in values])
        table.row_labels = _row_labels(parquet, index if labels is None else [names[labels]])
    table.column_labels, table.has_dropped = as_labels([names[column] for column in values]), True
    return without_odd_rows(table, role, options)


def read_parquet_edges(
    files: Sequence[InputFile], name: str, role: Role, options: ReadOptions
) -> Source | None:
    """The graph of the edges in these files together; None if they hold a table."""
    options.require_use("parquet", name)
    if role in ("table", "part") and not options.wants_edges:
        return None
    with _opened(files[0]) as parquet:
        fields, rows = _index_and_fields(parquet)[1], parquet.metadata.num_rows
        names, kinds = [each.name for each in fields], [_numpy_kind(each.type) for each in fields]
        is_square = len(files) == 1 and (
            is_real_square(kinds, rows) or (rows == len(names) and _has_index(parquet, names))
        )
    if not lists_edges(names, role, options, is_square):
        return None

    def column(place: int) -> pa.ChunkedArray:
        parts = []
        for file in files:
            with _opened(file) as parquet:
                parts.append(parquet.read([names[place]]).select([names[place]]))
        return pa.concat_tables(parts, promote_options="permissive")[0]

    return read_typed_edges(names, column, options, name)


def is_parquet(file: InputFile) -> bool:
    with file.open() as stream:
        return stream.read(5) == b"PAR1\x15"


class ParquetRows(StreamedFile):
    """Some columns of a file. Each row group is decoded a few rows at a time, so it need not fit in memory."""

    def __init__(self, file: InputFile, parquet: ParquetFile, fields: list[pa.Field]) -> None:
        self._names = [field.name for field in fields]
        super().__init__(file, self._names)
        metadata = parquet.metadata
        self.starts = np.cumsum(
            [0, *(metadata.row_group(n).num_rows for n in range(metadata.num_row_groups))]
        )
        is_narrow = all(field.type in (pa.float32(), pa.float16(), pa.null()) for field in fields)
        self.shape, self.dtype = (
            (int(self.starts[-1]), len(fields)),
            np.dtype(np.float32 if is_narrow else float),
        )
        self.chunks = (min(self._height(len(fields)), self.shape[0]), len(fields))
        tallest = int(np.diff(self.starts, prepend=-1).max())
        self.most_columns = _BUFFER_BYTES // min(_COLUMN_BUFFER_BYTES, 24 * tallest + 2**13)

    def _height(self, width: int) -> int:
        """A strip should fit the processor's cache as it is turned into rows, but each of its columns has a cost."""
        row_bytes = width * self.dtype.itemsize
        return max(_STRIP_BYTES // row_bytes, min(_USUAL_STRIP_ROWS, BLOCK_BYTES // row_bytes), 1)

    def _decode(self, rows: slice, columns: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        names = [self._names[column] for column in columns]
        first = int(np.searchsorted(self.starts, rows.start, "right")) - 1
        groups, top = range(first, int(np.searchsorted(self.starts, rows.stop))), int(self.starts[first])
        with _opened(self._file) as parquet:
            for batch in parquet.iter_batches(self._height(len(names)), groups, names, use_threads=False):
                if top + len(batch) > rows.start:
                    yield top, dense_rows(batch.select(names), self.dtype)
                top += len(batch)


@contextmanager
def _opened(file: InputFile) -> Iterator[ParquetFile]:
    with file.open() as stream:
        is_plain = file.is_local and not file.decompressor
        with ParquetFile(file.url if is_plain else stream, buffer_size=2**16, pre_buffer=False) as parquet:
            yield parquet


def _pandas_index(schema: pa.Schema) -> list[Any]:
    return (schema.pandas_metadata or {}).get("index_columns", [])


def _index_and_fields(parquet: ParquetFile) -> tuple[list[str], list[pa.Field]]:
    """The columns that hold pandas' index, and the others."""
    schema = parquet.schema_arrow
    index = [each for each in _pandas_index(schema) if each in schema.names]
    return index, [field for field in schema if field.name not in index]


def _has_index(parquet: ParquetFile, labels: list[str]) -> bool:
    found = _row_labels(parquet, _index_and_fields(parquet)[0])
    return found is not None and found.tolist() == labels


def _row_labels(parquet: ParquetFile, names: list[str]) -> np.ndarray | None:
    if names:
        table = parquet.read(names)
        levels = [column_labels(table[name]) for name in names]
        return reduce(lambda a, b: np.char.add(np.char.add(a.astype(str), " "), b.astype(str)), levels)
    for index in _pandas_index(parquet.schema_arrow):
        # The range is stale if rows have been filtered or shared out since pandas described it.
        counted = range(index["start"], index["stop"], index["step"]) if isinstance(index, dict) else range(0)
        if len(counted) == parquet.metadata.num_rows and counted != range(len(counted)):
            return np.arange(counted.start, counted.stop, counted.step)
    return None


def _numpy_kind(kind: pa.DataType) -> str:
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind) or pa.types.is_null(kind):
        return "f"
    return "i" if pa.types.is_integer(kind) else "b" if pa.types.is_boolean(kind) else "O"
