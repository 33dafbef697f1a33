"""NumPy's .npy and .npz, and SciPy's sparse .npz."""

from __future__ import annotations

import zipfile
from math import prod
from typing import IO

import numpy as np

from distmmf.sources.arrays import ArraySource, table_shape
from distmmf.sources.boxes import BoxSource, column_major
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source, working_dtype
from distmmf.sources.readers.claims import check_claim, read_exactly, require_room
from distmmf.sources.readers.input_file import InputFile
from distmmf.sources.readers.nodes import choose_variable
from distmmf.sources.readers.raw import RawArray, RawColumn
from distmmf.sources.sparse import SparseSource
from distmmf.sources.spill import collect_rows
from distmmf.sources.views import Transposed


def read_npy(file: InputFile, role: Role, options: ReadOptions) -> Source:
    with file.open() as stream:
        shape, is_fortran, dtype = _npy_header(stream, file.most_bytes(), file.name)
        if options.format == "condensed" and len(shape) == 1:
            shape = (*shape, 1)
        _require_table(shape, dtype, file.name)
        if file.decompressor:
            return _stream_npy(stream, shape, is_fortran, dtype, file.name)
        if shape[1:] == (1,):
            return RawColumn(file, stream.tell(), shape[0], dtype)
        reader = RawArray(file, file.name, stream.tell(), shape[::-1] if is_fortran else shape, dtype)
        return column_major(reader) if is_fortran else BoxSource(reader)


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


def _require_table(shape: tuple[int, ...], dtype: np.dtype, name: str) -> None:
    table_shape(shape, 0, name)
    working_dtype(dtype, name)


def _stream_npy(
    stream: IO[bytes], shape: tuple[int, ...], is_fortran: bool, dtype: np.dtype, name: str
) -> Source:
    def read(count: int) -> np.ndarray:
        require_room(2 * count * dtype.itemsize, name)
        return np.frombuffer(read_exactly(stream, count * dtype.itemsize, name), dtype)

    _require_table(shape, dtype, name)
    if is_fortran and len(shape) > 2:
        return ArraySource(read(prod(shape)).reshape(shape, order="F"), name)
    rows, width = (shape[1], shape[0]) if is_fortran else (shape[0], prod(shape[1:]))
    height = max(1, 2**23 // (width * dtype.itemsize))
    strips = (read(min(height, rows - top) * width).reshape(-1, width) for top in range(0, rows, height))
    source = collect_rows(strips, name)
    return Transposed(source) if is_fortran else source
