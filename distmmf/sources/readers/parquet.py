"""Parquet files, as tables or edge lists."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial

import numpy as np
import pyarrow as pa
from pyarrow.parquet import ParquetFile

from distmmf.sources.labels import as_labels
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source, digest
from distmmf.sources.readers.arrow_columns import column_labels, dense_rows
from distmmf.sources.readers.frames import TypedColumns
from distmmf.sources.readers.input_file import InputFile
from distmmf.sources.readers.streams import Stream, Streamed
from distmmf.sources.staging import BLOCK_BYTES

_STRIP_ROWS = 2**14 + 8
"""Enough to outweigh the cost of each column. At a power of two, the columns would compete for the same cache lines."""
_BUFFER_BYTES, _COLUMN_BUFFER_BYTES = 2**27, 2**21
"""While a column is decoded, it holds a page and a dictionary of up to a megabyte each."""


def read_parquet(file: InputFile, role: Role, options: ReadOptions) -> Source:
    return ParquetColumns([file], file.name).read(role, options)


class ParquetColumns(TypedColumns):
    """The columns of a file, apart from pandas' index. Those of an edge list may go on in further files."""

    def __init__(self, files: Sequence[InputFile], name: str) -> None:
        with _opened(files[0]) as parquet:
            schema, metadata = parquet.schema_arrow, parquet.metadata
        self._tops = np.cumsum([0, *(metadata.row_group(n).num_rows for n in range(metadata.num_row_groups))])
        self._file, self.name, self.height = files[0], name, metadata.num_rows
        self._read = cache(partial(_read_column, files))
        described = schema.pandas_metadata or {"index_columns": [], "columns": []}
        self._index = [each for each in described["index_columns"] if each in schema.names]
        self._ranges = [each for each in described["index_columns"] if isinstance(each, dict)]
        self._has_periods = any(str(each["numpy_type"]).startswith("period") for each in described["columns"])
        self._fields = [field for field in schema if field.name not in self._index]
        self.names, self.has_index = [field.name for field in self._fields], bool(self._index)
        self.kinds = [_numpy_kind(field.type) for field in self._fields]

    def column(self, place: int) -> pa.ChunkedArray:
        return self._read(self.names[place])

    def labels(self, place: int | None) -> np.ndarray | None:
        if place is not None:
            return column_labels(self.column(place))
        if len(self._index) == 1 and not self._has_periods:
            return column_labels(self._read(self._index[0]))
        if self._index:
            from pandas import read_parquet

            with self._file.open() as stream:
                return as_labels(read_parquet(stream, columns=[]).index)
        # A range is stale if rows have been filtered or shared out since pandas described it.
        ranges = (range(each["start"], each["stop"], each["step"]) for each in self._ranges)
        counted = next(
            (each for each in ranges if len(each) == self.height and each != range(self.height)), None
        )
        return None if counted is None else np.arange(counted.start, counted.stop, counted.step)

    def values(self, places: list[int]) -> Source:
        is_narrow = all(
            self._fields[place].type in (pa.float32(), pa.float16(), pa.null()) for place in places
        )
        file, dtype = self._file, np.dtype(np.float32 if is_narrow else float)
        most_columns = _BUFFER_BYTES // min(
            _COLUMN_BUFFER_BYTES, 24 * int(np.diff(self._tops).max(initial=0)) + 2**13
        )
        decode = partial(_decode, file, self.names, dtype)
        stream = Stream(
            file, file.place.mark(), self._tops, np.array(places), decode, digest(dtype), most_columns
        )
        return Streamed([stream], dtype, self.name).replace(column_labels=as_labels(self.names)[places])


def _decode(
    file: InputFile, names: list[str], dtype: np.dtype, groups: range, columns: np.ndarray
) -> Iterator[np.ndarray]:
    """A row group is decoded a few rows at a time, so it need not fit in memory."""
    wanted, row_bytes = [names[column] for column in columns], len(columns) * dtype.itemsize
    height = max(1, min(_STRIP_ROWS, BLOCK_BYTES // row_bytes))
    with _opened(file) as parquet:
        for batch in parquet.iter_batches(height, groups, wanted, use_threads=False):
            yield dense_rows(batch.select(wanted), dtype)


def _read_column(files: Sequence[InputFile], name: str) -> pa.ChunkedArray:
    parts = []
    for file in files:
        with _opened(file) as parquet:
            parts.append(parquet.read([name], use_threads=False).select([name]))
    return pa.concat_tables(parts, promote_options="permissive")[0]


@contextmanager
def _opened(file: InputFile) -> Iterator[ParquetFile]:
    with file.open() as stream:
        is_plain = file.is_local and not file.decompressor
        with ParquetFile(file.url if is_plain else stream, buffer_size=2**16, pre_buffer=False) as parquet:
            yield parquet


def _numpy_kind(kind: pa.DataType) -> str:
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind) or pa.types.is_null(kind):
        return "f"
    return "i" if pa.types.is_integer(kind) else "b" if pa.types.is_boolean(kind) else "O"
