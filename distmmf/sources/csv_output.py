"""CSV output in which users' text stays text."""

from __future__ import annotations

import csv
from collections.abc import Iterable
from os import PathLike
from types import SimpleNamespace
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

if TYPE_CHECKING:
    from pandas import DataFrame

# With both characters in the line ending, a cell that holds either is quoted.
_LINE_END = "\r\n"


def write_csv(frame: DataFrame, target: str | PathLike[str] | IO[str], *, index: bool = False) -> None:
    """Write a table as UTF-8. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    safe = frame.reset_index(allow_duplicates=True) if index else frame.copy(deep=False)
    for position, dtype in enumerate(safe.dtypes):
        if dtype.kind not in "biufmM":
            safe.isetitem(position, safe.iloc[:, position].map(_as_text))
    safe.rename(columns=_as_text).to_csv(target, index=False, lineterminator=_LINE_END)


def csv_header(names: Iterable[str]) -> bytes:
    return _quoted([names])[0].encode()


def csv_numbers(values: np.ndarray) -> pa.Array:
    """Each row as a line, with exact numbers and empty gaps. Arrow formats them many times faster than pandas."""
    # A line that is empty would be skipped by readers.
    gap = "" if values.shape[1] > 1 else '""'
    cells = pa.array(values.ravel(), from_pandas=True).cast(pa.large_string()).fill_null(gap)
    rows = pa.LargeListArray.from_arrays(np.arange(0, values.size + 1, values.shape[1]), cells)
    return pc.binary_join(rows, pa.scalar(",", pa.large_string()))


def write_labelled_lines(file: IO[bytes], labels: np.ndarray | None, lines: pa.Array) -> None:
    """Write what `csv_numbers` made, each line after its label."""
    text = pa.large_string()
    starts = (
        []
        if labels is None
        else [line[: -len(_LINE_END)] for line in _quoted((label, "") for label in labels.tolist())]
    )
    start = pa.array(starts, text) if starts else pa.scalar("", text)
    whole = pc.binary_join_element_wise(start, lines, pa.scalar(_LINE_END, text), pa.scalar("", text))
    file.write(whole.buffers()[2][: pc.sum(pc.binary_length(whole)).as_py()])


def _quoted(rows: Iterable[Iterable[Any]]) -> list[str]:
    lines: list[str] = []
    writer = csv.writer(SimpleNamespace(write=lines.append), lineterminator=_LINE_END)
    writer.writerows(map(_as_text, row) for row in rows)
    return lines


def _as_text(cell: object) -> object:
    if isinstance(cell, str) and (cell.startswith(("\t", "\r")) or cell.lstrip().startswith(tuple("=+-@"))):
        return f"'{cell}"
    return cell
