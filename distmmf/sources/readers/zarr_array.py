"""A Zarr array as a source."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.arrays import Box, GridSource
from distmmf.sources.protocol import Marks, Source, digest, spans
from distmmf.sources.readers.byte_ranges import Files
from distmmf.sources.readers.zarr_chunks import ChunkReader, chunk_format, key_pattern
from distmmf.sources.staging import copy_to_scratch

if TYPE_CHECKING:
    from distmmf.jobs.job import Job

_MOST_CHUNK_BYTES = 2**34
_METADATA = ("zarr.json", ".zarray", ".zattrs")


class ZarrSource(GridSource):
    """Version 2 or 3, with any chunks, shards and codecs. Workers are sent its address, never its store."""

    def __init__(self, array: Any, name: str, sample_axis: int = 0) -> None:
        super().__init__(name, array.shape, array.chunks, array.dtype, sample_axis)
        if np.prod(array.chunks, dtype=float) * array.dtype.itemsize > _MOST_CHUNK_BYTES:
            raise InputError(f"{name} claims chunks of shape {array.chunks}, too large to decode; rechunk it")
        self.fill_value, self.chunk_shape = float(array.fill_value or 0), tuple(array.chunks)
        self._file_shape, self._key_pattern = tuple(array.shards or array.chunks), key_pattern(array)
        self._files, self._is_portable = array_files(array)
        self._array, self._reader, self.origin = array, None, self._files.url if self._files else None
        if self._files and (form := chunk_format(array)):
            self._reader = ChunkReader(self._files, form, name)
            self.reads_part_of_a_chunk = self._reader.reads_part_of_a_chunk

    def _fill(self, box: Box, out: np.ndarray) -> None:
        if self._reader:
            self._reader.fill(box, out)
            return
        if self._array is None:
            self._array = self._reopen()
        out[...] = self._array[box]

    def prepare(self, job: Job) -> Source:
        return (
            self if job.runner.in_process or self._is_portable else copy_to_scratch(self, job, on_driver=True)
        )

    def fingerprint(self) -> str:
        if self._files is None:
            return digest(
                [digest(self.read(rows, slice(None))) for rows in spans(self.shape[0], self.chunks[0])]
            )
        listing = self._listing(self._files)
        metadata = [listing.get(key) for key in _METADATA]
        return digest(self._files.url, self._sample_axis, metadata, *self._marks(listing).values())

    def marks(self) -> Marks | None:
        return self._marks(self._listing(self._files)) if self._files else None

    def present_chunks(self) -> np.ndarray:
        """The cells of the chunks that are stored, one in each row."""
        if self._files:
            cells = self._marks(self._listing(self._files))["cells"]
        else:
            cells, _ = self._parse_keys(_keys_in_store(self._array))
        counts = np.floor_divide(self._file_shape, self.chunk_shape)
        if (counts == 1).all() or not len(cells):
            return cells
        if self._reader:
            cells = np.concatenate([self._reader.chunks_in_shard(tuple(shard)) for shard in cells.tolist()])
        else:
            cells = (cells[:, None] * counts + np.argwhere(np.ones(counts))).reshape(-1, len(counts))
        return cells[(cells * self.chunk_shape < self.grid_shape).all(axis=1)]

    def _listing(self, files: Files) -> dict[str, tuple[int, int]]:
        return files.listing(chain(_METADATA, self._possible_keys()))

    def _possible_keys(self) -> Iterator[str]:
        prefix, separator = self._key_pattern
        for cell in np.ndindex(*-(np.negative(self.grid_shape) // self._file_shape)):
            yield prefix + separator.join(map(str, cell))

    def _marks(self, listing: dict[str, tuple[int, int]]) -> Marks:
        cells, keys = self._parse_keys(list(listing))
        sizes, stamps = np.array([listing[key] for key in keys], np.int64).reshape(-1, 2).T.copy()
        shapes = {"shape": np.array(self.grid_shape), "chunks": np.array(self._file_shape)}
        return {**shapes, "cells": cells, "sizes": sizes, "stamps": stamps}

    def _parse_keys(self, keys: list[str]) -> tuple[np.ndarray, list[str]]:
        """The keys that name a chunk within the array, in order, after their cells."""
        prefix, separator = map(re.escape, self._key_pattern)
        pattern = re.compile(prefix + separator.join([r"(\d{1,18})"] * len(self.grid_shape)))
        matches = [match for key in keys if (match := pattern.fullmatch(key))]
        cells = np.array([[*map(int, match.groups())] for match in matches], np.int64)
        cells = cells.reshape(-1, len(self.grid_shape))
        order = np.lexsort(cells.T[::-1])
        order = order[(cells[order] * self._file_shape < self.grid_shape).all(axis=1)]
        return cells[order], [matches[index].string for index in order]

    def _reopen(self) -> Any:
        import zarr

        assert self._files is not None
        return zarr.open_array(self._files.url, mode="r")

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_array": None if self._files else self._array}


def array_files(array: Any) -> tuple[Files | None, bool]:
    """Where a Zarr array's files are, if it has any, and whether their address is all that a worker needs."""
    from zarr.storage import FsspecStore, LocalStore

    store = array.store
    if isinstance(store, LocalStore):
        return Files(str((store.root / array.path).resolve())), True
    if not isinstance(store, FsspecStore):
        return None, False
    filesystem = getattr(store.fs, "sync_fs", store.fs)
    url = filesystem.unstrip_protocol(f"{store.path}/{array.path}".rstrip("/"))
    if url.startswith("file://"):
        return Files(url.removeprefix("file://")), True
    options = {key: value for key, value in filesystem.storage_options.items() if key != "asynchronous"}
    from_configuration = type(filesystem)().storage_options if options and url.startswith("s3") else {}
    if options == from_configuration:
        return Files(url), not url.startswith("memory")
    return Files(url, type(filesystem)(*filesystem.storage_args, **options)), False


def _keys_in_store(array: Any) -> list[str]:
    from zarr.core.sync import collect_aiterator

    prefix = f"{array.path}/" if array.path else ""
    return [key.removeprefix(prefix) for key in collect_aiterator(array.store.list_prefix(prefix))]
