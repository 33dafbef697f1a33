"""A Zarr array, of version 2 or 3, with any chunks, shards and codecs."""

from __future__ import annotations

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from math import prod
from typing import Any

import numpy as np

from distmmf.errors import ChangedInputError, InputError
from distmmf.sources.arrays import Box
from distmmf.sources.boxes import BoxReader
from distmmf.sources.protocol import Marks, digest, spans
from distmmf.sources.readers import zarr_chunks
from distmmf.sources.readers.failures import OWN_ERRORS, reading, reason, this_process
from distmmf.sources.readers.input_file import InputFile
from distmmf.sources.readers.raw import file_fingerprint
from distmmf.sources.readers.zarr_chunks import ABSENT, Cell, Decoder, Request, ShardIndex, pieces
from distmmf.sources.staging import BLOCK_BYTES
from distmmf.store.files import concurrently
from distmmf.store.folder import Folder, Mark, RemoteFolder, open_folder

METADATA = ("zarr.json", ".zarray", ".zattrs")
_MOST_CHUNK_BYTES = 2**34
_MOST_CHUNKS = 2**28
_SPOT_CHECKED_FILES = 8
_FILES_IN_A_PAGE = 1000


class ZarrArray(BoxReader):
    """Reads common codecs itself, and others through Zarr. Only `fingerprint` lists the store afresh.

    A file that cannot be found reads as the fill value only if it was absent from the listing that `present_chunks`
    last reported, so that nothing is taken for zeros unless the check of absent chunks has seen it.
    """

    def __init__(self, array: Any, name: str, is_published: bool = False) -> None:
        """`is_published` says that we wrote the array, and with it every chunk."""
        super().__init__(name, array.shape, array.dtype, array.chunks)
        self.is_published, self.fill_value = is_published, array.fill_value or 0
        if prod(self.chunks) * self.dtype.itemsize > _MOST_CHUNK_BYTES:
            raise InputError(f"{name} claims chunks of shape {self.chunks}, too large to decode; rechunk it")
        if (count := prod(_grid(self.shape, self.chunks))) > _MOST_CHUNKS:
            raise InputError(f"{name} claims {count:,} chunks; its header may be damaged")
        self._file_shape = tuple(array.shards or array.chunks)
        key = array.metadata.encode_chunk_key((0, 0))
        self._key_prefix, self._separator = key[:-3], key[-2]
        self._folder, self._archive, self.is_portable = location(array)
        self.origin = getattr(self._folder or self._archive, "url", None)
        self._store_path, self._path = None if self._folder else array.store_path, array.path

        steps, self._index = zarr_chunks.codec_steps(array.metadata), ShardIndex.of(array)
        self._has_opaque_shards = not self._index and "sharding_indexed" in dict(steps)
        self._ends_in_blosc = steps[-1][0] == "blosc"
        self._is_local = bool(self._folder and self._folder.is_local)
        self._decoder = Decoder.of(self._index.chunk_steps if self._index else steps, self.chunks, self.dtype)
        self._metadata: Any = None if self._decoder else array.metadata
        self.reads_part_of_a_chunk = bool(self._is_local and self._decoder and not self._decoder.codecs)
        self._listed: Marks | None = None
        self._expected: np.ndarray | None = None
        """One bit for each file, set if it must exist."""

    def fill(self, box: Box, out: np.ndarray) -> None:
        with self._reading():
            if self._decoder is None:
                out[...] = self._read_through_zarr(self._metadata, box)
            elif self._is_local:
                for request in self._requests(box, out):
                    self._read_local(self._decoder, request)
            else:
                self._read_remote(self._decoder, list(self._requests(box, out)))

    def fingerprint(self) -> str:
        if self._archive:
            # The file may have been replaced since it was opened.
            self._store_path = None
        marks, metadata = self._list()
        if self._archive:
            return digest(file_fingerprint(self._archive), self._path)
        if not self._folder:
            return super().fingerprint()
        cells = marks["cells"] if self._is_local else marks["cells"][:0]
        spread = np.linspace(0, len(cells) - 1, min(len(cells), _SPOT_CHECKED_FILES), dtype=int)
        return digest(
            self._folder.url, metadata, *marks.values(), [self._sample(cell) for cell in cells[spread]]
        )

    def marks(self) -> Marks | None:
        return self._latest() if self._folder else None

    def present_chunks(self) -> np.ndarray:
        """Whether each chunk is stored, in an array with the shape of the chunk grid."""
        files = self._present_files()
        self._expected = np.packbits(files)
        if not (self._index or self._has_opaque_shards):
            return files
        cells = list(map(tuple, np.argwhere(files).tolist()))
        counts = np.floor_divide(self._file_shape, self.chunks)
        present = np.zeros(files.shape * counts, bool)
        with self._reading():
            shards = concurrently(self._chunks_in_shard, cells) if self._index else map(self._is_full, cells)
            for cell, chunks in zip(cells, shards, strict=True):
                present[tuple(map(slice, cell * counts, cell * counts + counts))] = chunks
        return present[tuple(map(slice, _grid(self.shape, self.chunks)))]

    def forget_listing(self) -> None:
        self._listed = self._expected = None

    def _key(self, cell: Cell) -> str:
        return self._key_prefix + self._separator.join(map(str, cell))

    def _file_box(self, cell: Cell) -> Box:
        return tuple(slice(i * size, (i + 1) * size) for i, size in zip(cell, self._file_shape, strict=True))

    def _list(self) -> tuple[Marks, list[Mark | None]]:
        """The marks of the chunks' files, and of the metadata."""
        grid = _grid(self.shape, self._file_shape)
        if self._folder:
            digits = [f"{self._key_prefix}{digit}" for digit in range(10)]
            prefixes = [*digits, "zarr.json", ".z"] if prod(grid) > _FILES_IN_A_PAGE else [""]
            listing = self._folder.listing(chain(METADATA, map(self._key, np.ndindex(*grid))), prefixes)
            with reading(self.name):
                if listing.keys().isdisjoint(METADATA):
                    raise FileNotFoundError(errno.ENOENT, "it is gone")
        else:
            from distmmf.sources.readers.zarr_pipeline import stored_names

            listing = dict.fromkeys(stored_names(self._store(), recursive=True), Mark(0, 0))
        index = re.escape(self._separator).join([r"(\d{1,18})"] * len(grid))
        matches = filter(None, map(re.compile(re.escape(self._key_prefix) + index).fullmatch, listing))
        records = [(*map(int, match.groups()), *listing[match.string]) for match in matches]
        table = np.array(sorted(records), np.int64).reshape(-1, len(grid) + len(Mark._fields))
        table = table[(table[:, : len(grid)] < grid).all(axis=1)]
        self._listed = {
            "shape": np.array(self.shape),
            "chunks": np.array(self._file_shape),
            "cells": table[:, : len(grid)].copy(),
            **dict(zip(("sizes", "stamps", "change_times"), table[:, len(grid) :].T.copy(), strict=True)),
        }
        return self._listed, [listing.get(key) for key in METADATA]

    def _latest(self) -> Marks:
        return self._listed or self._list()[0]

    def _present_files(self) -> np.ndarray:
        present = np.zeros(_grid(self.shape, self._file_shape), bool)
        present[tuple(self._latest()["cells"].T)] = True
        return present

    def _expected_files(self) -> np.ndarray:
        if self._expected is None:
            self._expected = np.packbits(self._present_files())
        return self._expected

    def _sample(self, cell: Cell) -> int | None:
        assert self._folder
        try:
            with self._folder.open(self._key(cell)) as file:
                return file.sample()
        except FileNotFoundError:
            return None

    def _require_absent(self, key: str) -> None:
        """Fail unless a file that cannot be found was never there."""
        cell = tuple(map(int, key.removeprefix(self._key_prefix).split(self._separator)))
        byte, bit = divmod(int(np.ravel_multi_index(cell, _grid(self.shape, self._file_shape))), 8)
        if self._expected_files()[byte] << bit & 0x80:
            raise FileNotFoundError(errno.ENOENT, f"chunk {key} was listed, but cannot be found")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """A chunk that is missing from a store that can be seen has been removed since it was listed."""
        with reading(self.name):
            try:
                yield
            except FileNotFoundError as error:
                if not (self._folder and any((self._folder / name).is_file() for name in METADATA)):
                    raise
                raise ChangedInputError(
                    f"{this_process()} finds {self.name} changed ({reason(error)}); open it again once it is complete"
                ) from error

    @contextmanager
    def _decoding(self, key: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, OWN_ERRORS) or getattr(error, "errno", None):
                raise
            raise InputError(
                f"chunk {key} of {self.name} is damaged ({reason(error)}); write it again"
            ) from error

    def _requests(self, box: Box, out: np.ndarray) -> Iterator[Request]:
        """The chunks that a box needs. What the shards' indexes show to be absent is filled at once."""
        files = list(pieces(box, self._file_shape))
        if not self._index:
            yield from (
                Request(self._key(cell), 0, None, inside, out[place]) for cell, inside, place in files
            )
            return
        indexes = (map if self._is_local else concurrently)(self._shard_index, [cell for cell, _, _ in files])
        for (shard, part, place), index in zip(files, indexes, strict=True):
            for cell, inside, inner_place in pieces(part, self.chunks):
                (offset, length), target = index[cell].tolist(), out[place][inner_place]
                if offset == ABSENT:
                    target[...] = self.fill_value
                else:
                    yield Request(self._key(shard), offset, length, inside, target)

    def _read_local(self, decoder: Decoder, request: Request) -> None:
        assert self._folder
        try:
            with self._decoding(request.key), self._folder.open(request.key) as file:
                decoder.read(file, request)
        except FileNotFoundError:
            self._require_absent(request.key)
            request.target[...] = self.fill_value

    def _read_remote(self, decoder: Decoder, requests: list[Request]) -> None:
        for batch in spans(len(requests), max(1, BLOCK_BYTES // decoder.nbytes)):
            contents = concurrently(lambda request: self._fetch(*request[:3]), requests[batch])
            for (key, _, _, inside, target), data in zip(requests[batch], contents, strict=True):
                with self._decoding(key):
                    target[...] = self.fill_value if data is None else decoder.decode(data)[inside]

    def _read_through_zarr(self, metadata: Any, box: Box) -> Any:
        from distmmf.sources.readers.zarr_pipeline import array_over

        array = array_over(self._fetch, metadata)
        try:
            return array[box]
        except (*OWN_ERRORS, FileNotFoundError):
            raise
        except Exception:
            # Zarr does not say which chunk it could not decode.
            for cell, _, _ in pieces(box, self._file_shape):
                with self._decoding(self._key(cell)):
                    array[self._file_box(cell)]
            raise

    def _fetch(self, key: str, offset: int, length: int | None) -> bytes | None:
        """A file or a part of it, checked for the damage that the codecs would not notice."""
        try:
            data = self._read_bytes(key, offset, length)
        except FileNotFoundError:
            self._require_absent(key)
            return None
        with self._decoding(key):
            if length is not None and len(data) < length:
                raise ValueError("it ends early")
            if length is None and self._index:
                self._index.require_whole(data)
            elif length is None and self._ends_in_blosc:
                zarr_chunks.require_whole_blosc(data)
        return data

    def _read_bytes(self, key: str, offset: int, length: int | None) -> bytes:
        if self._folder:
            return self._folder.read(key, offset, length)
        from distmmf.sources.readers.zarr_pipeline import stored_bytes

        return stored_bytes(self._store() / key, offset, length)

    def _store(self) -> Any:
        if self._store_path is None:
            from zarr.storage import StorePath

            assert self._archive
            self._store_path = StorePath(open_archive(self._archive), self._path)
        return self._store_path

    def _shard_index(self, cell: Cell) -> np.ndarray:
        assert self._index
        if (data := self._fetch(key := self._key(cell), *self._index.extent)) is None:
            return np.full(self._index.decoder.shape, ABSENT, np.uint64)
        with self._decoding(key):
            return self._index.decoder.decode(data)

    def _chunks_in_shard(self, cell: Cell) -> np.ndarray:
        return self._shard_index(cell)[..., 0] != ABSENT

    def _is_full(self, cell: Cell) -> bool:
        """Whether a shard reads the same under two fill values, for those whose index is behind other codecs."""
        box = self._file_box(cell)
        reads = [self._read_through_zarr(replace(self._metadata, fill_value=fill), box) for fill in (0, 1)]
        return np.array_equal(reads[0], reads[1], equal_nan=True)

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_expected": self._expected_files(), "_listed": None}
        return state | {"_store_path": None} if self._archive else state


def open_archive(file: InputFile) -> Any:
    """A local zip file as a store."""
    from zarr.core.sync import sync
    from zarr.storage import ZipStore

    return sync(ZipStore.open(file.url, mode="r"))


def _grid(shape: tuple[int, ...], chunk: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-size // step) for size, step in zip(shape, chunk, strict=True))


def location(array: Any) -> tuple[Folder | None, InputFile | None, bool]:
    """The folder or else the zip file that holds an array, if any, and whether a worker needs only its address."""
    from zarr.storage import FsspecStore, LocalStore, ZipStore

    store = array.store
    if isinstance(store, LocalStore):
        return open_folder(store.root / array.path), None, True
    if isinstance(store, ZipStore) and store.read_only:
        return None, InputFile.at(store.path), True
    filesystem = getattr(store.fs, "sync_fs", store.fs) if isinstance(store, FsspecStore) else None
    # The marks of references, archives and caches say nothing of the files behind them.
    if filesystem is None or any(hasattr(filesystem, name) for name in ("references", "fo", "fs")):
        return None, None, False
    url = filesystem.unstrip_protocol(f"{store.path}/{array.path}".rstrip("/"))
    given = _own_options(filesystem)
    configured = _own_options(type(filesystem)()) if given and url.startswith("s3") else {}
    if url.startswith("file://") or given == configured:
        return open_folder(url), None, not url.startswith("memory")
    return RemoteFolder(url, type(filesystem)(*filesystem.storage_args, **given)), None, False


def _own_options(filesystem: Any) -> dict[str, Any]:
    ours = ("asynchronous", "use_listings_cache")
    return {key: value for key, value in filesystem.storage_options.items() if key not in ours}
