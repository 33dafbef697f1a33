"""Arrays that lie in a file as they would in memory."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from distmmf.runtime import workspace
from distmmf.sources.boxes import Box, BoxReader, BoxSource
from distmmf.sources.protocol import digest, spans
from distmmf.sources.readers.claims import check_claim
from distmmf.sources.readers.failures import reading
from distmmf.sources.readers.input_file import InputFile
from distmmf.store.files import File, LocalFile

_RUN_ENTRIES = 2**14
"""A local file gives a part of a row of this length as cheaply as whole rows, so a pass need not hold those."""


class RawArray(BoxReader):
    """A C-ordered array that begins at `offset`. Its rows lie `row_bytes` apart, if other data comes between them."""

    def __init__(
        self,
        file: InputFile,
        name: str,
        offset: int,
        shape: tuple[int, ...],
        dtype: np.dtype,
        row_bytes: int | None = None,
    ) -> None:
        is_matrix = len(shape) == 2 and file.is_local
        super().__init__(name, shape, dtype, (1, min(shape[1], _RUN_ENTRIES)) if is_matrix else None)
        self._file, self.origin, self._offset, self._row_bytes = file, file.url, offset, row_bytes
        own_bytes = prod(self.shape[1:]) * dtype.itemsize
        end = offset + (self.shape[0] - 1) * (row_bytes or own_bytes) + own_bytes
        check_claim(f"the shape {self.shape}", end, file.place.mark().size, name)

    def fill(self, box: Box, out: np.ndarray) -> None:
        with reading(self.name), self._file.place.open() as file:
            read_box(file, self._offset, self.shape, self.dtype, box, out, self._row_bytes)

    def fingerprint(self) -> str:
        return digest(file_fingerprint(self._file), self._offset, self.shape)


class RawColumn(BoxSource):
    """A flat array in a file, as one column, of which many runs are read at once."""

    def __init__(self, file: InputFile, offset: int, count: int, dtype: np.dtype) -> None:
        super().__init__(RawArray(file, file.name, offset, (count, 1), dtype))
        self._file, self._offset = file, offset

    def read_runs(self, starts: np.ndarray, out: np.ndarray) -> None:
        with reading(self.name), self._file.place.open() as file:
            read_runs(file, self._offset + starts * self.reader.dtype.itemsize, self.reader.dtype, out)


def file_fingerprint(file: InputFile) -> str:
    """A file's mark and, as a write through a memory map may leave that alone, a spot check of a local one."""
    with reading(file.name), file.place.open() as opened:
        return digest(file.url, tuple(file.place.mark()), file.is_local and opened.sample())


def read_box(
    file: File,
    offset: int,
    shape: tuple[int, ...],
    dtype: np.dtype,
    box: Box,
    out: np.ndarray,
    row_bytes: int | None = None,
) -> None:
    """Read a box of a C-ordered array. `out` is contiguous, or a box within a larger array."""
    strides = [prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
    is_unbroken = out.shape[1:] == shape[1:] and row_bytes in (None, strides[0])
    strides[0] = row_bytes or strides[0]
    first = offset + sum(span.start * stride for span, stride in zip(box, strides, strict=True))
    if is_unbroken and out.dtype == dtype and out.flags.c_contiguous:
        file.read_into(first, out)
        return
    # Each run covers the last axis that the box cuts, and all later ones.
    run_axis = max((axis for axis in range(1, len(shape)) if out.shape[axis] < shape[axis]), default=1)
    indices: Any = np.indices(out.shape[:run_axis], sparse=True)
    starts = np.ravel(first + sum(index * stride for index, stride in zip(indices, strides, strict=False)))
    runs = out if out.ndim == 2 or out.flags.c_contiguous else workspace(out.shape, out.dtype)
    read_runs(file, starts, dtype, runs.reshape(len(starts), -1))
    if runs is not out:
        out[...] = runs


def read_runs(file: File, starts: np.ndarray, dtype: np.dtype, out: np.ndarray) -> None:
    """Fill each row of `out` with the numbers of type `dtype` that begin at its byte in `starts`, which ascend."""
    length = out.shape[1] * dtype.itemsize
    # Up to `widest_gap` bytes between two runs cost less to read than another request does.
    widest_gap, band_bytes = (2**13, 2**19) if isinstance(file, LocalFile) else (2**20, 2**25)
    steps = np.diff(starts)
    step = int(steps.max(initial=length))
    if step - length <= widest_gap:
        is_regular, height = (steps == step).all(), min(len(out), max(1, band_bytes // step))
        band = workspace((height - 1) * step + length, np.uint8)
        windows = sliding_window_view(band, length)
        for rows in spans(len(out), height):
            offsets = starts[rows] - starts[rows.start]
            file.read_into(int(starts[rows.start]), band[: offsets[-1] + length])
            out[rows] = (windows[: offsets[-1] + 1 : step] if is_regular else windows[offsets]).view(dtype)
        return
    is_direct = out.dtype == dtype and out[0].flags.c_contiguous
    for rows in spans(len(out), max(1, band_bytes // length)):
        runs = out[rows] if is_direct else workspace(out[rows].shape, dtype)
        file.read_rows(starts[rows].tolist(), runs)
        if not is_direct:
            out[rows] = runs
