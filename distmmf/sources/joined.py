"""The rows of several sources, one below the other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from distmmf.sources.arrays import ArraySource
from distmmf.sources.protocol import Source, digest, spans
from distmmf.sources.staging import BLOCK_BYTES, SENT_BYTES, copy_to_scratch
from distmmf.sources.streams import Streamed

if TYPE_CHECKING:
    from distmmf.jobs.job import Job


class Segment(NamedTuple):
    """Some rows of a source and, if they are not in order, the positions of its columns."""

    source: Source
    rows: slice
    columns: np.ndarray | None = None


class Joined(Streamed):
    """The segments have equally many columns. The whole has no labels until it is given some."""

    def __init__(self, segments: Sequence[Segment], name: str) -> None:
        self._segments = [each._replace(source=_unlabelled(each.source)) for each in segments]
        self._tops = np.cumsum([0, *(rows.stop - rows.start for _, rows, _ in segments)])
        parts = [each.source for each in segments]
        self.name, self.shape = name, (int(self._tops[-1]), parts[0].shape[1])
        self.dtype = np.result_type(*{part.dtype for part in parts})
        self.stored_dtype = min(
            (part.stored_dtype or part.dtype for part in parts), key=lambda kind: kind.itemsize
        )
        self.chunks = self._largest_chunks()
        widths = [getattr(part, "most_columns", None) or 0 for part in parts]
        self.most_columns = min(widths) or None
        self.starts = np.concatenate([self._tops[-1:], *map(_starts, self._segments, self._tops)])

    def is_in_reach(self) -> bool:
        ends = (self._segments[0].source, self._segments[-1].source)
        return all(part.is_in_reach() for part in ends if isinstance(part, Streamed))

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        segments, top = list(self._within(rows)), 0
        if any(
            isinstance(part, Streamed) or order is not None or part.dtype != self.dtype
            for part, _, order in segments
        ):
            return super().read(rows, columns, out)
        for part, own, _ in segments:
            part.read(own, columns, out[top : (top := top + own.stop - own.start)])
        return out

    def strips(self, rows: slice, columns: np.ndarray) -> Iterator[np.ndarray]:
        for part, own, order in self._within(rows):
            wanted = columns if order is None else order[columns]
            if isinstance(part, Streamed):
                yield from part.strips(own, wanted)
                continue
            reach = slice(int(wanted.min()), int(wanted.max()) + 1)
            height = part.chunks[0] * max(1, BLOCK_BYTES // (8 * part.chunks[0] * (reach.stop - reach.start)))
            for band in spans(own.stop - own.start, height):
                strip = part.read(slice(own.start + band.start, own.start + band.stop), reach)
                yield strip if order is None else strip[:, wanted - reach.start]

    def fingerprint(self) -> str:
        orders = (order for _, _, order in self._segments)
        return digest([(part.fingerprint(), rows) for part, rows, _ in self._segments], *orders)

    def prepare(self, job: Job) -> Source:
        parts = [each.source for each in self._segments]
        if all(isinstance(part, Streamed) for part in parts):
            return super().prepare(job)
        in_memory = sum(part.nbytes for part in parts if isinstance(part, ArraySource) or part.is_sparse)
        if in_memory > SENT_BYTES and not job.runner.in_process:
            return copy_to_scratch(self, job, on_driver=True)
        prepared = self.replace(
            _segments=[each._replace(source=each.source.prepare(job)) for each in self._segments]
        )
        return prepared.replace(chunks=prepared._largest_chunks())

    def _within(self, rows: slice) -> Iterator[Segment]:
        first = int(np.searchsorted(self._tops, rows.start, "right")) - 1
        for place in range(first, int(np.searchsorted(self._tops, rows.stop))):
            segment, top = self._segments[place], int(self._tops[place])
            start, shift = max(rows.start, top), segment.rows.start - top
            yield segment._replace(rows=slice(start + shift, min(rows.stop + shift, segment.rows.stop)))

    def _largest_chunks(self) -> tuple[int, int]:
        height, width = np.max([each.source.chunks for each in self._segments], axis=0).tolist()
        is_reordered = any(each.columns is not None for each in self._segments)
        return min(height, self.shape[0]), self.shape[1] if is_reordered else width


def runs_of(kept: np.ndarray) -> list[slice]:
    """The stretches of rows that are kept."""
    edges = np.flatnonzero(np.diff(kept, prepend=False, append=False)).tolist()
    return list(map(slice, edges[::2], edges[1::2]))


def _starts(segment: Segment, top: int) -> np.ndarray:
    part, rows, _ = segment
    own = part.starts if isinstance(part, Streamed) else np.zeros(1, int)
    return top + own.clip(rows.start, rows.stop) - rows.start


def _unlabelled(source: Source) -> Source:
    """The labels of the parts would only be sent to the workers beside those of the whole."""
    return source.replace(row_labels=None, column_labels=None, layout=None)
