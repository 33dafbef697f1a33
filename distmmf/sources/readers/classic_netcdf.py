"""Classic NetCDF, in its versions 1, 2 and 5: a short header, and then plain big-endian arrays.

The header is parsed here because netCDF4 tells no offsets. It reads the lost end of a truncated file as zeros, and it
would need a remote file whole.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import IO, Any, TypeVar

import numpy as np

from distmmf.sources.boxes import BoxReader, OpenArray
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source
from distmmf.sources.readers.claims import check_claim, read_exactly, require_room
from distmmf.sources.readers.datasets import read_dataset
from distmmf.sources.readers.input_file import InputFile
from distmmf.sources.readers.nodes import Node
from distmmf.sources.readers.raw import RawArray

T = TypeVar("T")

_TYPES = dict(enumerate(("i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8"), 1))


def read_classic_netcdf(file: InputFile, role: Role, options: ReadOptions) -> Source:
    with file.open() as stream:
        variables = _Header(stream, file).variables()
    return read_dataset(_Root(variables), file.name, role, options)


@dataclass
class _Root(Node):
    variables: dict[str, _Variable]

    def names(self) -> list[str]:
        return list(self.variables)

    def find(self, path: str) -> Node | None:
        return self.variables.get(path)


class _Variable(Node):
    dtype: np.dtype
    is_netcdf = True

    def __init__(
        self, file: InputFile, dims: list[tuple[str, int]], attrs: Any, dtype: np.dtype, offset: int
    ) -> None:
        self.dims, self.shape = tuple(name for name, _ in dims), tuple(size for _, size in dims)
        self.attrs, self.dtype, self.offset, self._file = attrs, dtype, offset, file
        self.row_bytes = self.stride = prod(self.shape[1:]) * dtype.itemsize

    def load(self) -> np.ndarray:
        shape = self.shape or (1,)
        if not self._file.decompressor:
            return self._raw(self._file.name, shape).rows(slice(0, shape[0])).reshape(self.shape).copy()
        require_room(2 * shape[0] * self.row_bytes, self._file.name)
        rows = []
        with self._file.open() as stream:
            for row in range(shape[0]):
                stream.seek(self.offset + row * self.stride)
                rows.append(read_exactly(stream, self.row_bytes, self._file.name))
        return np.frombuffer(b"".join(rows), self.dtype).reshape(self.shape)

    def open(self, name: str) -> BoxReader:
        return (
            OpenArray(self.load(), name) if self._file.decompressor else self._raw(name, self.shape or (1,))
        )

    def _raw(self, name: str, shape: tuple[int, ...]) -> RawArray:
        return RawArray(self._file, name, self.offset, shape, self.dtype, self.stride)


class _Header:
    """Reads the items of a header in their order. Each is padded to four bytes."""

    def __init__(self, stream: IO[bytes], file: InputFile) -> None:
        self._stream, self._file, self._most_bytes = stream, file, file.most_bytes()
        magic = stream.read(4)
        if magic not in (b"CDF\x01", b"CDF\x02", b"CDF\x05"):
            raise ValueError("it does not begin as a classic NetCDF file does")
        self._count_bytes, self._offset_bytes = 8 if magic[3] == 5 else 4, 4 if magic[3] == 1 else 8

    def variables(self) -> dict[str, _Variable]:
        records = self._count()
        dims = list(self._list(self._count).items())
        self._list(self._attribute)
        variables = self._list(lambda: self._variable(dims))
        # The variables along the dimension of length zero take turns, with one row each in every record.
        in_records = [variable for variable in variables.values() if variable.shape[:1] == (0,)]
        record_bytes = sum(
            each.row_bytes + -each.row_bytes % 4 * (len(in_records) > 1) for each in in_records
        )
        if in_records and records == 256**self._count_bytes - 1:
            # A file that was written as a stream leaves the count to its size.
            records = (self._stream.seek(0, 2) - in_records[0].offset) // record_bytes
        for variable in in_records:
            variable.shape, variable.stride = (records, *variable.shape[1:]), record_bytes
        return variables

    def _variable(self, dims: list[tuple[str, int]]) -> _Variable:
        own = [dims[self._count()] for _ in range(self._count())]
        attrs, dtype, _ = self._list(self._attribute), self._type(), self._count()
        return _Variable(self._file, own, attrs, dtype, int.from_bytes(self._bytes(self._offset_bytes)))

    def _list(self, item: Callable[[], T]) -> dict[str, T]:
        """A tag, a count, and that many items, each after its name."""
        self._bytes(4)
        return {self._bytes(self._count()).decode(errors="replace"): item() for _ in range(self._count())}

    def _attribute(self) -> Any:
        dtype = self._type()
        data = self._bytes(self._count() * dtype.itemsize)
        return data.rstrip(b"\0") if dtype.kind == "S" else np.frombuffer(data, dtype)

    def _type(self) -> np.dtype:
        if (code := int.from_bytes(self._bytes(4))) not in _TYPES:
            raise ValueError(f"its header has the unknown type {code}")
        return np.dtype(_TYPES[code])

    def _count(self) -> int:
        return int.from_bytes(self._bytes(self._count_bytes))

    def _bytes(self, count: int) -> bytes:
        check_claim("a header", count, self._most_bytes, self._file.name)
        return read_exactly(self._stream, count + -count % 4, self._file.name)[:count]
