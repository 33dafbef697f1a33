"""An open file, local or remote, that is read by position."""

from __future__ import annotations

import io
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple, Self, TypeVar

import numpy as np
from xxhash import xxh3_64

T = TypeVar("T")
Bytes = bytes | memoryview

CONCURRENT_FILES = 16
_STREAM_BUFFER_BYTES = 4 << 20
_SAMPLES, _SAMPLE_BYTES = 16, 4096


class Mark(NamedTuple):
    """What changes when a file is written."""

    size: int
    stamp: int
    """The modification time in nanoseconds, or a digest of a remote file's version."""
    change_time: int = 0
    """A local file's, which no program can set back."""


def concurrently(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """`map` for file operations. Each waits for the disk or the network, so they wait together."""
    items = list(items)
    if len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(CONCURRENT_FILES) as pool:
        return list(pool.map(function, items))


class File(ABC):
    """Threads may share it. Reading past the end gives fewer bytes, except that `read_into` raises `EOFError`."""

    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def read(self, offset: int = 0, length: int | None = None) -> bytes:
        """`length` bytes, or all the rest. A negative offset counts from the end."""

    def read_into(self, offset: int, target: np.ndarray | memoryview) -> None:
        """Fill a contiguous buffer."""
        memory = as_bytes(target)
        if len(data := self.read(offset, len(memory))) < len(memory):
            raise EOFError("the file ends early")
        memory[:] = data

    def read_rows(self, offsets: list[int], rows: np.ndarray) -> None:
        """Fill each row, which is contiguous, from its own offset."""
        concurrently(lambda request: self.read_into(*request), zip(offsets, rows, strict=True))

    def sample(self) -> int:
        """A digest of a few pieces, spread over the file. It notices a rewrite that left the times as they were."""
        size, state = self.size(), xxh3_64()
        offsets = np.linspace(
            0, max(0, size - _SAMPLE_BYTES), min(_SAMPLES, 1 + size // _SAMPLE_BYTES), dtype=int
        )
        for offset in offsets.tolist():
            state.update(self.read(offset, _SAMPLE_BYTES))
        return state.intdigest() >> 1

    def stream(self, buffer_bytes: int = _STREAM_BUFFER_BYTES) -> IO[bytes]:
        """A buffered, seekable file object for other libraries."""
        return io.BufferedReader(_Cursor(self), buffer_bytes)

    def close(self) -> None:  # noqa: B027
        """Only a local file holds anything."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def as_bytes(buffer: np.ndarray | memoryview) -> memoryview:
    """The memory of a contiguous array."""
    if isinstance(buffer, memoryview):
        return buffer
    if not buffer.flags.c_contiguous:
        raise ValueError("the array is not contiguous")
    return buffer.reshape(-1).view(np.uint8).data


class LocalFile(File):
    """A path, or a descriptor that this then owns."""

    def __init__(self, file: str | Path | int) -> None:
        self._file, self._guard = io.FileIO(file), threading.Lock()

    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def read(self, offset: int = 0, length: int | None = None) -> bytes:
        size = self.size()
        start = max(0, size + offset) if offset < 0 else min(offset, size)
        remaining, parts = size - start if length is None else min(length, size - start), []
        with self._guard:
            self._file.seek(start)
            while remaining and (part := self._file.read(remaining)):
                parts.append(part)
                remaining -= len(part)
        return b"".join(parts)

    def read_into(self, offset: int, target: np.ndarray | memoryview) -> None:
        remaining = as_bytes(target)
        with self._guard:
            self._file.seek(offset)
            while remaining:
                if not (count := self._file.readinto(remaining)):
                    raise EOFError("the file ends early")
                remaining = remaining[count:]

    def read_rows(self, offsets: list[int], rows: np.ndarray) -> None:
        # Rows may be short and many, and this loop takes half the time of calling `read_into` for each.
        seek, read_into, length, short = self._file.seek, self._file.readinto, rows[0].nbytes, []
        with self._guard:
            for offset, row in zip(offsets, rows, strict=True):
                seek(offset)
                if read_into(row) != length:
                    short.append((offset, row))
        for offset, row in short:
            self.read_into(offset, row)

    def stream(self, buffer_bytes: int = io.DEFAULT_BUFFER_SIZE) -> IO[bytes]:
        return io.BufferedReader(self._file, buffer_bytes)

    def close(self) -> None:
        self._file.close()


class RemoteFile(File):
    """Opening it costs no request, so a missing file shows only when it is read."""

    def __init__(self, fetch: Callable[[int | None, int | None], bytes], size: Callable[[], int]) -> None:
        self._fetch, self._ask_size = fetch, size
        self._size = 0
        self._whole: bytes | None = None

    def size(self) -> int:
        # A web server need not tell the size.
        self._size = self._size or self._ask_size() or len(self.read())
        return self._size

    def read(self, offset: int = 0, length: int | None = None) -> bytes:
        stop = None if length is None or offset < 0 else offset + length
        if self._whole is None and length != 0:
            is_all = not offset and stop is None
            data = self._fetch(None if is_all else offset, stop)
            # A web server that ignores ranges sends everything.
            if not (is_all or len(data) > (-offset if offset < 0 else length or self.size() - offset)):
                return data[:length]
            self._whole = data
        return (self._whole or b"")[offset:stop][:length]


class _Cursor(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (self._file.size() if whence == io.SEEK_END else whence * self._position)
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._file.size() - self._position))
        self._file.read_into(self._position, memoryview(buffer)[:count])
        self._position += count
        return count

    def readall(self) -> bytes:
        data = self._file.read(self._position, max(0, self._file.size() - self._position))
        self._position += len(data)
        return data
