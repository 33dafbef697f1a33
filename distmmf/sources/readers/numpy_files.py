"""NumPy's .npy and .npz, and SciPy's sparse .npz."""

from __future__ import annotations

import zipfile
from math import prod
from typing import IO

import numpy as np

from distmmf.sources.arrays import ArraySource, Box, GridSource, table_shape
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source, digest, spans, working_dtype
from distmmf.sources.readers.byte_ranges import Extent, Files, LocalFile, file_mark
from distmmf.sources.readers.claims import check_claim, require_room
from distmmf.sources.readers.datasets import choose_variable
from distmmf.sources.readers.input_file import InputFile
from distmmf.sources.sparse import SparseSource
from distmmf.sources.spill import collect_rows
from distmmf.sources.staging import BLOCK_BYTES
from distmmf.sources.views import Transposed


class RawSource(GridSource):
    """A C-ordered array that lies in a file as it would in memory."""

    def __init__(
        self,
        file: InputFile,
        name: str,
        offset: int,
        shape: tuple[int, ...],
        dtype: np.dtype,
        sample_axis: int = 0,
    ) -> None:
        super().__init__(name, shape, (1, *shape[1:]), dtype, sample_axis)
        self._file, self._offset, self._stored = file, offset, dtype

    def _fill(self, box: Box, out: np.ndarray) -> None:
        if self._file.is_local:
            with LocalFile(self._file.url) as file:
                file.read_box(self._offset, self.grid_shape, self._stored, box, out)
            return
        folder, _, key = self._file.url.rpartition("/")
        row_bytes = prod(self.grid_shape[1:]) * self._stored.itemsize
        bands = spans(len(out), max(1, BLOCK_BYTES // row_bytes))
        start = self._offset + box[0].start * row_bytes
        extents = [Extent(key, start + band.start * row_bytes, len(out[band]) * row_bytes) for band in bands]
        for band, data in zip(bands, Files(folder).fetch(extents, BLOCK_BYTES), strict=True):
            out[band] = np.frombuffer(data, self._stored).reshape(-1, *self.grid_shape[1:])[
                (slice(None), *box[1:])
            ]

    def fingerprint(self) -> str:
        return digest(self._file.url, self._offset, self._sample_axis, file_mark(self._file.url))


def read_npy(file: InputFile, role: Role, options: ReadOptions) -> Source:
    with file.open() as stream:
        shape, is_fortran, dtype = _npy_header(stream, file.most_bytes(), file.name)
        if file.decompressor or (is_fortran and len(shape) != 2):
            return _stream_npy(stream, shape, is_fortran, dtype, file.name)
        if is_fortran:
            return Transposed(RawSource(file, file.name, stream.tell(), shape[::-1], dtype))
        return RawSource(file, file.name, stream.tell(), shape, dtype)


def read_npz(file: InputFile, role: Role, options: ReadOptions) -> Source:
    with file.open() as stream, zipfile.ZipFile(stream) as archive:
        headers = {}
        for member in archive.infolist():
            with archive.open(member) as array:
                headers[member.filename.removesuffix(".npy")] = _npy_header(
                    array, member.file_size, file.name
                )
        if {"format", "shape", "data"} <= headers.keys():
            from scipy.sparse import load_npz

            require_room(3 * sum(member.file_size for member in archive.infolist()), file.name)
            stream.seek(0)
            return SparseSource(load_npz(stream), file.name)
        key = choose_variable(
            {key: header[0] for key, header in headers.items()}, options.variable, file.name
        )
        with archive.open(f"{key}.npy") as array:
            name = f"{key!r} in {file.name}"
            return _stream_npy(
                array, *_npy_header(array, archive.getinfo(f"{key}.npy").file_size, name), name
            )


def _npy_header(stream: IO[bytes], most_bytes: int, name: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    version = np.lib.format.read_magic(stream)
    read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read(stream)
    if not dtype.hasobject:
        check_claim(f"the shape {shape}", stream.tell() + prod(shape) * dtype.itemsize, most_bytes, name)
    return shape, is_fortran, dtype


def _stream_npy(
    stream: IO[bytes], shape: tuple[int, ...], is_fortran: bool, dtype: np.dtype, name: str
) -> Source:
    table_shape(shape, 0, name)
    working_dtype(dtype, name)
    if is_fortran and len(shape) > 2:
        return ArraySource(np.frombuffer(stream.read(), dtype).reshape(shape, order="F"), name)
    rows, width = (shape[1], shape[0]) if is_fortran else (shape[0], prod(shape[1:]))
    heights = (span.stop - span.start for span in spans(rows, max(1, 2**23 // (width * dtype.itemsize))))
    strips = (
        np.frombuffer(stream.read(n * width * dtype.itemsize), dtype).reshape(n, width) for n in heights
    )
    source = collect_rows(strips, name)
    return Transposed(source) if is_fortran else source
