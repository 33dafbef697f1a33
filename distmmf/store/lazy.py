"""Large arrays of a result, which are written in strips by tasks, and read only when they are needed."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from distmmf.errors import DamagedStoreError, InputError
from distmmf.runtime import workspace
from distmmf.store.files import as_bytes, concurrently
from distmmf.store.folder import Folder

LAZY = "distmmf_lazy"
"""The attribute that marks such an array in a store."""
CHUNK_BYTES = 8 << 20


class LazyArray:
    """A two-dimensional array of numbers, given as an array, or as a prepared source that workers can read."""

    shape: tuple[int, int]
    dtype: np.dtype

    def __init__(self, values: Any) -> None:
        self._values, self.shape, self.dtype = values, values.shape, np.dtype(values.dtype)

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self.shape[1] * self.dtype.itemsize

    @property
    def is_in_memory(self) -> bool:
        return isinstance(self._values, np.ndarray)

    @property
    def chunk_rows(self) -> int:
        """A power of two, so that strips of 1,024 rows meet few chunks; but a small array is one chunk."""
        rows = max(1, CHUNK_BYTES // max(1, self.shape[1] * self.dtype.itemsize))
        return max(1, min(self.shape[0], 1 << (rows.bit_length() - 1)))

    def read(self, rows: slice = slice(None), out: np.ndarray | None = None) -> np.ndarray:
        """Whole rows, in `out` if given. Without it they may be the given array's own memory."""
        if not self.is_in_memory:
            return self._values.read(slice(*rows.indices(self.shape[0])[:2]), slice(0, self.shape[1]), out)
        if out is None:
            return self._values[rows]
        out[...] = self._values[rows]
        return out

    def metadata(self, dimensions: tuple[str, ...]) -> dict[str, Any]:
        """As a Zarr array whose chunks are strips of plain bytes."""
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.shape,
            "data_type": self.dtype.name,
            "chunk_grid": {
                "name": "regular",
                "configuration": {"chunk_shape": [self.chunk_rows, max(1, self.shape[1])]},
            },
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": "NaN" if self.dtype.kind == "f" else self.dtype.type(0).item(),
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
            "dimension_names": dimensions,
            "attributes": {LAZY: 1},
        }

    def write_chunk(self, index: int, store: Folder, path: str) -> str:
        """Write one chunk under `path`, and return its checksum."""
        height = self.chunk_rows
        rows = slice(index * height, min((index + 1) * height, self.shape[0]))
        count = rows.stop - rows.start
        if self.is_in_memory and count == height:
            chunk = self.read(rows)
        else:
            chunk = workspace((height, self.shape[1]), self.dtype)
            self.read(rows, chunk[:count])
            chunk[count:] = 0
        data = as_bytes(np.ascontiguousarray(chunk, self.dtype.newbyteorder("<")))
        store.write(f"{path}/{chunk_key(index)}", [data], durable=True)
        return xxh3_128_hexdigest(data)


def chunk_key(index: int) -> str:
    return f"c.{index}.0"


class StoredArray(LazyArray):
    """A lazy array in a store. Each chunk is checked as it is read. It pickles as its address and checksums."""

    def __init__(
        self, store: Folder, path: str, metadata: dict[str, Any], checksums: Mapping[str, str]
    ) -> None:
        rows, columns = metadata["shape"]
        self.shape, self.dtype = (int(rows), int(columns)), np.dtype(metadata["data_type"])
        self._height = int(metadata["chunk_grid"]["configuration"]["chunk_shape"][0])
        if self.dtype.kind not in "biuf" or min(self.shape) < 0 or self._height < 1:
            raise ValueError(f"the array {path} has an impossible type or shape")
        self._store, self._path = store, path
        self._checksums = [checksums[chunk_key(index)] for index in range(-(-rows // self._height))]

    @property
    def is_in_memory(self) -> bool:
        return False

    @property
    def chunk_rows(self) -> int:
        return self._height

    def fingerprint(self) -> str:
        return xxh3_128_hexdigest(repr((self.shape, self.dtype.name, self._checksums)).encode())

    def read(self, rows: slice = slice(None), out: np.ndarray | None = None) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        values = np.empty((max(0, stop - start), self.shape[1]), self.dtype) if out is None else out

        def read_part(index: int) -> None:
            top = index * self._height
            part = values[max(top - start, 0) : top + self._height - start]
            if len(part) == self._height:
                self._read_chunk(index, part)
            else:
                part[...] = self._read_chunk(index)[max(start - top, 0) :][: len(part)]

        concurrently(read_part, range(start // self._height, -(-stop // self._height)) if len(values) else ())
        return values

    def verify(self) -> None:
        """Check every chunk, holding only a few at a time."""
        concurrently(lambda index: len(self._read_chunk(index)), range(len(self._checksums)))

    def _read_chunk(self, index: int, chunk: np.ndarray | None = None) -> np.ndarray:
        chunk = np.empty((self._height, self.shape[1]), self.dtype) if chunk is None else chunk
        name, fault = f"{self._path}/{chunk_key(index)}", "fails its checksum"
        try:
            with self._store.open(name) as file:
                file.read_into(0, chunk)
            if xxh3_128_hexdigest(as_bytes(chunk)) == self._checksums[index]:
                return chunk
        except FileNotFoundError:
            self._require_current()
            fault = "is missing"
        except EOFError:
            fault = "is cut short"
        raise DamagedStoreError(f"{self._store.url} is damaged: {name} {fault}; run its job again")

    def _require_current(self) -> None:
        try:
            current = json.loads(self._store.read("zarr.json"))["attributes"]["current"]
        except FileNotFoundError:
            raise InputError(
                f"the store at {self._store.url} is gone, or this process cannot see it"
            ) from None
        if current != self._path.partition("/")[0]:
            raise InputError(f"{self._store.url} has been replaced since it was loaded; load it again")
