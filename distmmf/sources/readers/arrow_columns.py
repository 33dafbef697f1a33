"""Between Arrow's columns and NumPy's arrays. Arrow's own `array` and `to_numpy` import pandas, which is slow."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distmmf.sources.labels import as_labels


def dense_rows(batch: pa.RecordBatch, dtype: np.dtype) -> np.ndarray:
    """Columns of numbers as the columns of an array, with NaN for nulls.

    They stay in Fortran's order, so that whoever copies them into place turns them into rows in the same step.
    """
    if not (batch.num_columns and batch.num_rows):
        return np.empty(batch.shape, dtype)
    kind = pa.from_numpy_dtype(dtype)
    if any(each != kind for each in batch.schema.types):
        columns = [column.cast(kind, safe=False) for column in batch.columns]
        batch = pa.record_batch(columns, batch.schema.names)
    return batch.to_tensor(null_to_nan=True, row_major=False).to_numpy()


def as_vector(column: pa.Array | pa.ChunkedArray, dtype: type) -> np.ndarray:
    """A column of numbers or truth values without nulls, which may be read-only."""
    column = column.cast(pa.uint8() if dtype is bool else pa.from_numpy_dtype(dtype))
    whole = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return np.from_dlpack(whole).view(dtype) if len(whole) else np.empty(0, dtype)


def text_column(cells: list[str]) -> pa.Array:
    """Python's strings as a column."""
    encoded = [cell.encode() for cell in cells]
    ends = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.Array.from_buffers(
        pa.string(), len(cells), [None, pa.py_buffer(ends), pa.py_buffer(b"".join(encoded))]
    )


def integers_or_text(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Text as integers if all of it is written as plain integers, so that 007 stays apart from 7."""
    if len(cells) and cells[0].as_py().lstrip("-").isdecimal():
        with suppress(pa.ArrowInvalid):
            if (pc.max(pc.binary_length(cells.filter(pc.starts_with(cells, "0")))).as_py() or 1) == 1:
                return cells.cast(pa.int64())
    return cells


def text_labels(cells: list[str]) -> np.ndarray:
    return written_labels(pa.chunked_array([text_column(cells)]))


def written_labels(cells: pa.ChunkedArray) -> np.ndarray:
    """The labels in a text, without the apostrophe that keeps a spreadsheet from running one such as -x."""
    if pc.any(pc.starts_with(cells, "'")).as_py():
        cells = pc.replace_substring_regex(cells, r"^'(\s*[=+@-](.*[^'])?)$", r"\1")
    return column_labels(integers_or_text(cells))


def column_labels(column: pa.ChunkedArray) -> np.ndarray:
    """A column of any type as labels."""
    if (
        column.null_count
        or not len(column)
        or column.type not in (pa.int64(), pa.string(), pa.large_string())
    ):
        return as_labels(column.to_numpy())
    if column.type == pa.int64():
        return as_vector(column, np.int64)
    # NumPy keeps text as four bytes to a character, padded with zeros. This makes no Python object for each label.
    is_ascii = all(
        np.frombuffer(chunk.buffers()[2] or b"", "u1").max(initial=0) < 128 for chunk in column.chunks
    )
    length, pad = (pc.binary_length, pc.ascii_rpad) if is_ascii else (pc.utf8_length, pc.utf8_rpad)
    width = max(1, pc.max(length(column)).as_py())
    labels, top = np.empty(len(column), f"U{width}"), 0
    for chunk in filter(len, column.chunks):
        padded = pad(chunk.cast(pa.large_string()), width, "\0").buffers()[2]
        codes = np.frombuffer(
            *((padded, "u1") if is_ascii else (str(padded, "utf-8").encode("utf-32-le"), "<u4"))
        )
        labels[top : top + len(chunk)].view(np.uint32)[:] = codes[: width * len(chunk)]
        top += len(chunk)
    return labels
