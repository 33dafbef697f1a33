"""Zarr's own pipeline, on chunks that we fetch. Left to itself, it reads whatever it cannot find as the fill value."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NoReturn

import zarr
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store, SuffixByteRequest
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import collect_aiterator, sync
from zarr.storage import StorePath

from distmmf.store.files import CONCURRENT_FILES
from distmmf.store.retries import retrying

Fetch = Callable[[str, int, int | None], Any]
"""Takes a key, an offset (from the end if negative) and a length. Gives the bytes, or None for an absent chunk."""


def array_over(fetch: Fetch, metadata: Any) -> zarr.Array:
    """An array with this metadata, whose chunks come from `fetch`."""
    return zarr.Array(zarr.AsyncArray(metadata, StorePath(_FetchingStore(fetch))))


def stored_names(path: StorePath, recursive: bool) -> list[str]:
    """What a store holds at a path: all keys below it, or the names directly in it."""
    prefix = f"{path.path}/" if path.path else ""
    if not recursive:
        return sorted(collect_aiterator(path.store.list_dir(prefix)))
    return [key.removeprefix(prefix) for key in collect_aiterator(path.store.list_prefix(prefix))]


def stored_bytes(path: StorePath, offset: int, length: int | None) -> bytes:
    """As `Folder.read`, from a store that has no files of its own."""
    request: Any = SuffixByteRequest(-offset) if offset < 0 else None
    if offset >= 0 and length is not None:
        request = RangeByteRequest(offset, offset + length)
    try:
        data = retrying(lambda: sync(path.get(default_buffer_prototype(), request)), str(path))
    except RuntimeError as error:
        # A reference whose file is gone raises an error of its own.
        if not isinstance(error.__cause__, FileNotFoundError):
            raise
        data = None
    if data is None:
        raise FileNotFoundError(path.path)
    return data.to_bytes()


@cache
def _requests(process: int) -> ThreadPoolExecutor:
    """Threads that wait for chunks. A forked process needs its own."""
    return ThreadPoolExecutor(CONCURRENT_FILES, "distmmf-chunks")


class _FetchingStore(Store):
    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, fetch: Fetch) -> None:
        super().__init__(read_only=True)
        self._fetch = fetch

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        offset, length = 0, None
        if isinstance(byte_range, RangeByteRequest):
            offset, length = byte_range.start, byte_range.end - byte_range.start
        elif isinstance(byte_range, SuffixByteRequest):
            offset, length = -byte_range.suffix, byte_range.suffix
        elif isinstance(byte_range, OffsetByteRequest):
            self._unused()
        data = await asyncio.get_running_loop().run_in_executor(
            _requests(os.getpid()), self._fetch, key, offset, length
        )
        return None if data is None else prototype.buffer.from_bytes(data)

    def __eq__(self, other: object) -> bool:
        return self is other

    def _unused(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError("this store only gets chunks")

    set = delete = exists = get_partial_values = list = list_dir = list_prefix = _unused
