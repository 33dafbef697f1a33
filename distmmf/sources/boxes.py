"""Arrays of any number of dimensions that stay in their file or store, and the sources that show them as tables."""

from __future__ import annotations

from abc import ABC, abstractmethod
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from distmmf.runtime import workspace
from distmmf.sources.arrays import IN_MEMORY_BYTES, ArraySource, Box, GridSource
from distmmf.sources.protocol import Marks, Source, digest, spans
from distmmf.sources.staging import BLOCK_BYTES, copy_to_scratch
from distmmf.sources.views import ColumnsTaken, Transposed

if TYPE_CHECKING:
    from distmmf.jobs.job import Job


class BoxReader(ABC):
    """What a format supplies: one array, read box by box. It pickles small, and without secrets."""

    origin: str | None = None
    is_portable = True
    """Whether another process can read from a pickled copy."""
    reads_part_of_a_chunk = False
    unwritten_values: tuple[float, ...] = ()
    """What the entries that are known never to have been written read as."""

    def __init__(
        self, name: str, shape: tuple[int, ...], dtype: np.dtype, chunks: tuple[int, ...] | None = None
    ) -> None:
        self.name, self.shape, self.dtype = name, tuple(map(int, shape)), dtype
        self.chunks = tuple(map(int, chunks or (1, *shape[1:])))

    @abstractmethod
    def fill(self, box: Box, out: np.ndarray) -> None:
        """Read a box, which is not empty, into a C-contiguous array of its shape."""

    def fingerprint(self) -> str:
        """By content, at the cost of a pass. An array in files has the files' marks instead."""
        row_bytes = prod(self.shape[1:]) * self.dtype.itemsize
        height = self.chunks[0] * max(1, BLOCK_BYTES // (self.chunks[0] * row_bytes))
        return digest([digest(self.rows(rows)) for rows in spans(self.shape[0], height)])

    def marks(self) -> Marks | None:
        return None

    def rows(self, rows: slice) -> np.ndarray:
        """Whole rows in a workspace, in their stored type."""
        values = workspace((rows.stop - rows.start, *self.shape[1:]), self.dtype.newbyteorder("="))
        if values.size:
            self.fill((rows, *(slice(0, size) for size in self.shape[1:])), values)
        return values


class OpenArray(BoxReader):
    """An array that only this process has open. A small one is loaded at once, as its file may soon be closed."""

    is_portable = False

    def __init__(self, array: Any, name: str) -> None:
        super().__init__(name, array.shape, array.dtype, getattr(array, "chunks", None))
        self.array = array if prod(self.shape) * self.dtype.itemsize > IN_MEMORY_BYTES else array[...]

    def fill(self, box: Box, out: np.ndarray) -> None:
        out[...] = self.array[box]


class BoxSource(GridSource):
    """A stored array as a table. The workers read it where it lies if they can, and else a copy in scratch."""

    def __init__(self, reader: BoxReader, sample_axis: int = 0) -> None:
        super().__init__(reader.name, reader.shape, reader.chunks, reader.dtype, sample_axis)
        self.reader, self.origin = reader, reader.origin
        self.reads_part_of_a_chunk = reader.reads_part_of_a_chunk

    def _fill(self, box: Box, out: np.ndarray) -> None:
        self.reader.fill(box, out)

    def fingerprint(self) -> str:
        return digest(self._sample_axis, self.reader.fingerprint())

    def marks(self) -> Marks | None:
        return self.reader.marks()

    def prepare(self, job: Job) -> Source:
        if job.runner.in_process or self.reader.is_portable:
            return self
        return copy_to_scratch(self, job, on_driver=True)


def as_source(reader: BoxReader, sample_axis: int = 0) -> Source:
    if isinstance(reader, OpenArray) and isinstance(reader.array, np.ndarray):
        return ArraySource(reader.array, reader.name, sample_axis)
    return BoxSource(reader, sample_axis)


def column_major(reader: BoxReader) -> Source:
    """The table of an array in Fortran's order, which its reader sees with the axes reversed."""
    if len(reader.shape) <= 2:
        return Transposed(BoxSource(reader))
    table = BoxSource(reader, len(reader.shape) - 1)
    columns = np.arange(table.shape[1]).reshape(reader.shape[:-1]).T.ravel()
    return ColumnsTaken(table, columns).replace(grid_shape=reader.shape[::-1])
