"""The fast route through regular text: Arrow's CSV reader, told exactly what to expect."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from distmmf.sources.readers.text.cells import GAPS
from distmmf.sources.readers.text.delimited import WHITESPACE, Batch, Columns


def parse_regular(
    text: str, delimiter: str, decimal: str | None, gaps: frozenset[str], columns: Columns
) -> Batch | None:
    """The rows of a text, or None if any of them needs a closer look."""
    first_line = text[: text.find("\n")]
    if delimiter == WHITESPACE and (
        "\t" in text or first_line.split() != first_line.split(" ") or "  " in text
    ):
        text = "\n".join(" ".join(line.split()) for line in text.split("\n"))
    if any(mark in text and f"\n{mark}" in f"\n{text}" for mark in "#%"):
        return None
    names = [str(column) for column in range(columns.width)]
    types = {names[column]: pa.string() for column in columns.labels + columns.blank}
    types |= dict.fromkeys((names[column] for column in columns.values), pa.float64())
    try:
        table = csv.read_csv(
            pa.py_buffer(data := text.encode()),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            csv.ParseOptions(delimiter=delimiter),
            csv.ConvertOptions(
                column_types=types,
                include_columns=list(types),
                null_values=GAPS | gaps,
                decimal_point=decimal or ".",
            ),
        )
    except pa.ArrowInvalid:
        return None
    if not table.num_rows:
        return None
    (batch,), first_value = table.combine_chunks().to_batches(), len(types) - len(columns.values)
    texts = [pc.utf8_trim_whitespace(batch.column(place)) for place in range(first_value)]
    if any(pc.any(pc.not_equal(cells, "")).as_py() for cells in texts[len(columns.labels) :]):
        return None
    if '"' in text and any(pc.any(pc.match_substring(cells, '"')).as_py() for cells in texts):
        return None
    values = dense_rows(batch.select(range(first_value, len(types))), np.dtype(np.float64))
    is_void = np.isnan(values).all(axis=1) if columns.values else np.ones(len(values), bool)
    if is_void.any() and (not columns.labels or pc.any(pc.equal(texts[0].filter(is_void), "")).as_py()):
        return None  # A row of bare delimiters is no sample, but one of NA is.
    return Batch([_labels(cells) for cells in texts[: len(columns.labels)]], values)


def dense_rows(batch: pa.RecordBatch, dtype: np.dtype) -> np.ndarray:
    """Columns of numbers as a C-ordered array, with NaN for nulls."""
    if not batch.num_columns:
        return np.empty((batch.num_rows, 0), dtype)
    kind = pa.from_numpy_dtype(dtype)
    if any(each != kind for each in batch.schema.types):
        batch = pa.record_batch(
            [column.cast(kind, safe=False) for column in batch.columns], batch.schema.names
        )
    return batch.to_tensor(null_to_nan=True, row_major=True).to_numpy()


def _labels(cells: pa.Array) -> np.ndarray:
    if cells[0].as_py().lstrip("-").isdigit():
        with suppress(pa.ArrowInvalid):
            numbers = pc.cast(cells, pa.int64())
            if pc.cast(numbers, pa.string()).equals(cells):
                return numbers.to_numpy()
    return np.array(cells.to_pylist(), str)
