"""The rows of several sources as one table, and a table without some of its rows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from distmmf.jobs.job import Job
from distmmf.sources.arrays import ArraySource
from distmmf.sources.labels import take_columns
from distmmf.sources.protocol import Source, digest
from distmmf.sources.readers.streams import Streamed, overlapping
from distmmf.sources.staging import SENT_BYTES, copy_to_scratch
from distmmf.sources.views import View


def join_rows(parts: Sequence[Source], orders: Sequence[np.ndarray | None], name: str) -> Source:
    """The parts, one below the other and without labels. Each has its columns put in its order, if it has one."""
    dtype, pairs = np.result_type(*{part.dtype for part in parts}), list(zip(parts, orders, strict=True))
    streams = [
        stream if order is None else stream._replace(columns=stream.columns[order])
        for part, order in pairs
        if isinstance(part, Streamed)
        for stream in part.streams
    ]
    if len(streams) == len(parts):
        whole: Source = Streamed(streams, dtype, name)
    else:
        whole = _Joined(
            [part if order is None else take_columns(part, order) for part, order in pairs], dtype, name
        )
    coarsest = min((part.stored_dtype or part.dtype for part in parts), key=lambda kind: kind.itemsize)
    return whole.replace(stored_dtype=coarsest)


class _Joined(Source):
    """Parts that can be read at any place, and so need no copy in scratch."""

    def __init__(self, parts: Sequence[Source], dtype: np.dtype, name: str) -> None:
        # The parts' own labels would only burden the workers.
        self._parts = [part.replace(row_labels=None, column_labels=None, layout=None) for part in parts]
        self._tops = np.cumsum([0, *(part.shape[0] for part in parts)])
        self.name, self.shape, self.dtype = name, (int(self._tops[-1]), parts[0].shape[1]), dtype
        self.chunks = max(part.chunks[0] for part in parts), max(part.chunks[1] for part in parts)

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        for place in overlapping(self._tops, rows.start, rows.stop):
            part, (top, bottom) = self._parts[place], self._tops[place : place + 2].tolist()
            own = slice(max(rows.start - top, 0), rows.stop - top)
            target = out[max(top - rows.start, 0) : bottom - rows.start]
            if part.dtype == self.dtype:
                part.read(own, columns, target)
            else:
                target[...] = part.read(own, columns)
        return out

    def fingerprint(self) -> str:
        return digest([part.fingerprint() for part in self._parts])

    def prepare(self, job: Job) -> Source:
        in_memory = sum(
            part.nbytes for part in self._parts if isinstance(part, ArraySource) or part.is_sparse
        )
        if in_memory > SENT_BYTES and not job.runner.in_process:
            return copy_to_scratch(self, job, on_driver=True)
        ready = _Joined([part.prepare(job) for part in self._parts], self.dtype, self.name)
        return self.replace(_parts=ready._parts, chunks=ready.chunks)


class RowsLeftOut(View):
    """A table without the rows at some places, which are given in rising order."""

    def __init__(self, base: Source, left_out: np.ndarray) -> None:
        super().__init__(base, left_out)
        self.shape, self.has_dropped = (base.shape[0] - len(left_out), base.shape[1]), base.has_dropped
        self.row_labels = None if base.row_labels is None else np.delete(base.row_labels, left_out)
        self._kept_above = left_out - np.arange(len(left_out))

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        if out.size:
            wanted = np.arange(rows.start, rows.stop)
            wanted += np.searchsorted(self._kept_above, wanted, "right")
            out[...] = self.base.read(slice(wanted[0], wanted[-1] + 1), columns)[wanted - wanted[0]]
        return out
