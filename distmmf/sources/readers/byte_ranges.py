"""Byte ranges and modification marks of files, local or remote."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distmmf.runtime import workspace
from distmmf.sources.arrays import Box
from distmmf.sources.protocol import digest, spans

_BAND_BYTES = 2**19
_FETCH_BYTES = 2**25
_MOST_REQUESTS = 64


class Extent(NamedTuple):
    """A part of a file. A negative offset counts from its end, and no length means the whole file."""

    key: str
    offset: int = 0
    length: int | None = None


class LocalFile:
    """An open file that is read by position, without Python's buffering."""

    def __init__(self, file: str | int) -> None:
        self._descriptor = os.open(file, os.O_RDONLY) if isinstance(file, str) else file

    def __enter__(self) -> LocalFile:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def read_into(self, offset: int, target: np.ndarray) -> None:
        remaining = target.reshape(-1).view(np.uint8).data
        while remaining:
            if not (count := os.preadv(self._descriptor, [remaining], offset)):
                raise EOFError("the file ends early")
            remaining, offset = remaining[count:], offset + count

    def read_box(
        self, offset: int, shape: tuple[int, ...], dtype: np.dtype, box: Box, target: np.ndarray
    ) -> None:
        """Read a box of the C-ordered array that starts at `offset`."""
        row_bytes = prod(shape[1:]) * dtype.itemsize
        offset += box[0].start * row_bytes
        if target.shape[1:] == shape[1:] and target.dtype == dtype and target.flags.c_contiguous:
            self.read_into(offset, target)
        elif len(shape) > 1 and row_bytes - target[0].size * dtype.itemsize > 2**15:
            # A read for each row is cheaper than reading so much that is not wanted.
            for index, row in enumerate(target):
                self.read_box(offset + index * row_bytes, shape[1:], dtype, box[1:], row)
        else:
            for rows in spans(len(target), max(1, _BAND_BYTES // row_bytes)):
                band = workspace((rows.stop - rows.start, *shape[1:]), dtype)
                self.read_into(offset + rows.start * row_bytes, band)
                target[rows] = band[(slice(None), *box[1:])]


class Files:
    """The files under a folder or URL. Only that address is pickled: each process brings its own credentials."""

    def __init__(self, url: str, filesystem: Any = None) -> None:
        self.url, self.is_local, self._given_filesystem = url, "://" not in url, filesystem

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Files, (self.url,)

    def open(self, key: str) -> LocalFile:
        return LocalFile(f"{self.url}/{key}")

    def fetch(self, extents: Sequence[Extent], typical_bytes: int) -> Iterator[Any]:
        """The bytes of each extent, None for an absent file. Each is valid until the next is asked for."""
        if self.is_local:
            yield from map(self._fetch_local, extents)
            return
        filesystem, root = self._remote()
        for batch in spans(len(extents), min(_MOST_REQUESTS, max(1, _FETCH_BYTES // typical_bytes))):
            paths = [f"{root}/{extent.key}" for extent in extents[batch]]
            starts = [offset if length else None for _, offset, length in extents[batch]]
            stops = [offset + length or None if length else None for _, offset, length in extents[batch]]
            for data in filesystem.cat_ranges(paths, starts, stops, on_error="return"):
                if isinstance(data, Exception) and not isinstance(data, FileNotFoundError):
                    raise data
                yield None if isinstance(data, Exception) else data

    def listing(self, possible: Iterable[str] = ()) -> dict[str, tuple[int, int]]:
        """Each file's size and modification mark. A web server cannot list, and is asked for each possible key."""
        if self.is_local:
            return dict(_walk(self.url, ""))
        filesystem, root = self._remote()
        if self.url.startswith("http"):
            with ThreadPoolExecutor(16) as pool:
                keys = list(possible)
                marks = pool.map(self._mark_if_present, keys)
                return {key: mark for key, mark in zip(keys, marks, strict=True) if mark}
        filesystem.invalidate_cache()
        found = filesystem.find(root, detail=True)
        return {path.removeprefix(f"{root}/"): _remote_mark(info) for path, info in found.items()}

    def _mark_if_present(self, key: str) -> tuple[int, int] | None:
        with suppress(FileNotFoundError):
            return file_mark(f"{self.url}/{key}")
        return None

    def _fetch_local(self, extent: Extent) -> np.ndarray | None:
        try:
            file = self.open(extent.key)
        except FileNotFoundError:
            return None
        with file:
            size = file.size()
            offset = max(0, size + extent.offset) if extent.offset < 0 else min(extent.offset, size)
            data = workspace((min(extent.length or size, size - offset),), np.uint8)
            file.read_into(offset, data)
        return data

    def _remote(self) -> tuple[Any, str]:
        from fsspec.core import url_to_fs

        if self._given_filesystem is None:
            return url_to_fs(self.url)
        return self._given_filesystem, self._given_filesystem._strip_protocol(self.url)


def file_mark(url: str) -> tuple[int, int]:
    """One file's size and modification mark."""
    if "://" not in url:
        status = Path(url).stat()
        return status.st_size, status.st_mtime_ns
    filesystem, path = Files(url)._remote()
    filesystem.invalidate_cache()
    return _remote_mark(filesystem.info(path))


def _walk(folder: str, prefix: str) -> Iterator[tuple[str, tuple[int, int]]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            try:
                if entry.is_dir():
                    yield from _walk(entry.path, f"{prefix}{entry.name}/")
                else:
                    status = entry.stat()
                    yield prefix + entry.name, (status.st_size, status.st_mtime_ns)
            except FileNotFoundError:
                continue  # A writer's temporary file, renamed meanwhile.


def _remote_mark(info: dict[str, Any]) -> tuple[int, int]:
    versions = (
        info[key]
        for key in ("ETag", "etag", "mtime", "LastModified", "Last-Modified", "created")
        if info.get(key)
    )
    return info["size"] or 0, int(digest(str(next(versions, "")))[:15], 16)
