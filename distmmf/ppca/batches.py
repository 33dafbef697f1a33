"""Recognize a table whose rows a model already holds, so that no sample is counted twice."""

from __future__ import annotations

from typing import Any

import numpy as np

from distmmf.jobs.job import Job
from distmmf.ppca.overlap import choose_landmarks, hash_rows
from distmmf.sources import Source
from distmmf.sources.protocol import digest

_END_ROWS = 16
_CHECKED_ENTRIES = 2**20
_DECODED_ENTRIES = 2**26


def describe_batch(job: Job, source: Source, prepared: Source, rows: int) -> dict[str, Any]:
    """Digests of the first `rows` rows.

    `ends` tell which table it is, `checks` whether it was revised, and `landmarks` find its rows in another.
    """
    width = source.shape[1]
    # Where chunks run down the columns, whole rows would cost a pass over the table.
    probed = min(width, max(1, _DECODED_ENTRIES // source.chunks[0]))
    columns = slice((width - probed) // 2, (width + probed) // 2)
    checked = max(_END_ROWS, _CHECKED_ENTRIES // width)
    probes = [slice(0, min(rows, _END_ROWS)), slice(max(0, rows - checked), rows)]
    (head, _, top), (tail, content, bottom) = job.runner.map(
        "Spot check", _digests, probes, columns, prepared
    )
    places, once = np.unique(np.r_[tuple(probes)], return_index=True)
    return {
        "name": source.name,
        "rows": rows,
        "ends": [head, tail],
        "checks": [content, _digest_marks(source, rows)],
        "columns": [columns.start, columns.stop],
        "landmarks": choose_landmarks(places, np.r_[top, bottom][once]),
    }


def find_batch(
    job: Job, source: Source, prepared: Source, batches: list[dict[str, Any]]
) -> tuple[int, bool] | None:
    """Which batch this table began as, and whether those rows are intact; None if it is another table."""
    described: dict[int, dict[str, Any]] = {}
    for index, batch in enumerate(batches):
        rows = min(batch["rows"], source.shape[0])
        if rows not in described:
            described[rows] = describe_batch(job, source, prepared, rows)
        now = described[rows]
        intact = all(now[key] == batch[key] for key in ("rows", "ends", "checks"))
        if intact or any(
            end is not None and end == then for end, then in zip(now["ends"], batch["ends"], strict=True)
        ):
            return index, intact
    return None


def _digests(rows: slice, columns: slice, source: Source) -> tuple[str | None, str, np.ndarray]:
    """Of the last few rows, unless they are all alike and so could be any table's; of all rows; and of each."""
    values = source.read(rows, columns)
    # One bit pattern for every NaN.
    values[np.isnan(values)] = np.nan
    end = values[-_END_ROWS:].astype(np.float64)
    distinctive = (end.view(np.int64) != end[0].view(np.int64)).any()
    return digest(end) if distinctive else None, digest(values), hash_rows(values)


def _digest_marks(source: Source, rows: int) -> str | None:
    """Of the sizes and modification marks of the chunks that lie wholly within the first `rows` rows."""
    marks = source.marks()
    if not marks:
        return None
    axis = (marks["shape"] == source.shape[0]).argmax()
    within = (marks["cells"][:, axis] + 1) * marks["chunks"][axis] <= rows
    return digest(marks["chunks"], *(marks[key][within] for key in ("cells", "sizes", "stamps")))
