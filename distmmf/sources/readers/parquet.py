"""Parquet files and folders."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from itertools import islice
from typing import Any

import numpy as np

from distmmf.sources.labels import as_labels
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source
from distmmf.sources.readers.frames import FIRST_CELLS, frame_columns
from distmmf.sources.readers.input_file import InputFile
from distmmf.sources.spill import collect_rows


def read_parquet(file: InputFile, role: Role, options: ReadOptions) -> Source:
    import pyarrow as pa
    import pyarrow.dataset
    from pyarrow.parquet import ParquetFile

    from distmmf.sources.readers.text.arrow_text import dense_rows

    parts = [file]
    if file.is_local and (dataset := pyarrow.dataset.dataset(file.url, format="parquet")).files != [file.url]:
        parts = [
            InputFile(path, file.name) for path in sorted(dataset.files, key=lambda path: (len(path), path))
        ]
    with parts[0].open() as stream:
        schema = ParquetFile(stream).schema_arrow
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    stored_index = [each for each in index if isinstance(each, str)]
    fields = [field for field in schema if field.name not in stored_index]
    names = [field.name for field in fields]

    def first_cells(column: int) -> list[Any]:
        return [
            cell
            for batch in islice(_parquet_batches(parts, FIRST_CELLS), 1)
            for cell in batch[names[column]].to_pylist()
        ]

    kinds = [_numpy_kind(field.type) for field in fields]
    labels, values = frame_columns(names, kinds, first_cells, bool(stored_index), options, file.name)
    label_names, value_names = (
        stored_index if labels is None else [names[labels]],
        [names[column] for column in values],
    )
    narrow = all(fields[column].type in (pa.float32(), pa.float16()) for column in values)
    dtype, label_parts = np.dtype(np.float32 if narrow else np.float64), []

    def strips() -> Iterator[np.ndarray]:
        # By name: the files of a folder may hold their columns in different orders.
        for batch in _parquet_batches(parts, max(64, 2**23 // (len(schema) * dtype.itemsize))):
            if label_names:
                levels = [as_labels(batch[each].to_numpy(zero_copy_only=False)) for each in label_names]
                label_parts.append(
                    reduce(lambda a, b: np.char.add(np.char.add(a.astype(str), " "), b.astype(str)), levels)
                )
            yield dense_rows(batch.select(value_names), dtype)

    source = collect_rows(strips(), file.name)
    source.has_dropped, source.column_labels = True, as_labels(value_names)
    if label_parts:
        source.row_labels = np.concatenate(label_parts)
    elif index and (index[0]["start"], index[0]["step"]) != (0, 1):
        source.row_labels = index[0]["start"] + index[0]["step"] * np.arange(source.shape[0])
    return source


def _numpy_kind(kind: Any) -> str:
    from pyarrow import types

    if types.is_floating(kind) or types.is_decimal(kind):
        return "f"
    return "i" if types.is_integer(kind) else "b" if types.is_boolean(kind) else "O"


def _parquet_batches(parts: list[InputFile], rows: int) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    for part in parts:
        with part.open() as stream:
            yield from ParquetFile(part.url if part.is_local else stream, buffer_size=2**16).iter_batches(
                rows
            )
