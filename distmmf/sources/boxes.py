"""Arrays of any number of dimensions that stay in their file or store, and the sources that show them as tables."""

from __future__ import annotations

from abc import ABC, abstractmethod
from math import prod
from typing import Any

import numpy as np

from distmmf.jobs.job import Job
from distmmf.runtime import workspace
from distmmf.sources.arrays import IN_MEMORY_BYTES, ArraySource, table_shape
from distmmf.sources.protocol import Marks, Source, digest, spans, working_dtype
from distmmf.sources.staging import BLOCK_BYTES, copy_to_scratch
from distmmf.sources.views import ColumnsTaken, Transposed

Box = tuple[slice, ...]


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


class BoxSource(Source):
    """A stored array as a table: one dimension gives the rows, and the others, flattened, the columns.

    The workers read it where it lies if they can, and else a copy in scratch.
    """

    def __init__(self, reader: BoxReader, sample_axis: int = 0) -> None:
        self.name, self.shape = reader.name, table_shape(reader.shape, sample_axis, reader.name)
        self.dtype, self.stored_dtype = working_dtype(reader.dtype, reader.name), reader.dtype
        self.reader, self.origin, self.grid_shape = reader, reader.origin, reader.shape
        self.reads_part_of_a_chunk = reader.reads_part_of_a_chunk
        self._sample_axis, self._outer_axis = sample_axis, 1 if sample_axis == 0 else 0
        self._inner_size = self.shape[1] // reader.shape[self._outer_axis]
        width = reader.chunks[self._outer_axis] * self._inner_size
        self.chunks = min(reader.chunks[sample_axis], self.shape[0]), min(width, self.shape[1])

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        if not out.size:
            return out
        inner = self._inner_size
        box = [slice(0, size) for size in self.grid_shape]
        box[self._sample_axis] = rows
        box[self._outer_axis] = slice(columns.start // inner, -(-columns.stop // inner))
        shape = tuple(span.stop - span.start for span in box)
        if self._sample_axis == 0 and prod(shape) == out.size:
            self.reader.fill(tuple(box), out.reshape(shape))
        else:
            values = workspace(shape, self.dtype)
            self.reader.fill(tuple(box), values)
            flat = np.moveaxis(values, self._sample_axis, 0).reshape(len(out), -1)
            out[...] = flat[:, columns.start % inner :][:, : out.shape[1]]
        return out

    def fingerprint(self) -> str:
        return digest(self._sample_axis, self.reader.fingerprint())

    def marks(self) -> Marks | None:
        return self.reader.marks()

    def prepare(self, job: Job) -> Source:
        if job.runner.in_process or self.reader.is_portable:
            return self
        return copy_to_scratch(self, job, on_driver=True)


def chunk_grid(shape: tuple[int, ...], chunk: tuple[int, ...]) -> tuple[int, ...]:
    """How many chunks lie along each axis."""
    return tuple(-(-size // step) for size, step in zip(shape, chunk, strict=True))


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
