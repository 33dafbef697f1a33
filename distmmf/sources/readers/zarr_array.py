"""A Zarr array, of version 2 or 3, with any chunks, shards and codecs."""

from __future__ import annotations

import errno
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from math import prod
from typing import Any

import numpy as np

from distmmf.errors import ChangedInputError, InputError
from distmmf.sources.boxes import Box, BoxReader, chunk_grid
from distmmf.sources.protocol import Marks, digest, spans
from distmmf.sources.readers.failures import OWN_ERRORS, reading, reason, this_process
from distmmf.sources.readers.raw import file_fingerprint
from distmmf.sources.readers.zarr_chunks import ABSENT, Cell, Request, decoders, pieces
from distmmf.sources.readers.zarr_files import StoreFiles, files_of
from distmmf.sources.staging import BLOCK_BYTES
from distmmf.store.files import concurrently
from distmmf.store.folder import Folder, Mark

_METADATA_FILES = ("zarr.json", ".zarray", ".zattrs")
_MOST_CHUNK_BYTES = 2**34
_MOST_CHUNKS = 2**28
_SPOT_CHECKED_FILES = 8
_FILES_IN_A_PAGE = 1000


class ZarrArray(BoxReader):
    """Only `fingerprint` lists the store afresh.

    A file that cannot be found reads as the fill value only if it was absent from the listing that `present_chunks`
    last reported, so that nothing is taken for zeros unless the check of absent chunks has seen it.
    """

    def __init__(self, array: Any, name: str, is_published: bool = False) -> None:
        """`is_published` says that we wrote the array, and with it every chunk."""
        super().__init__(name, array.shape, array.dtype, array.chunks)
        self.is_published, self.fill_value = is_published, array.fill_value or 0
        if prod(self.chunks) * self.dtype.itemsize > _MOST_CHUNK_BYTES:
            raise InputError(f"{name} claims chunks of shape {self.chunks}, too large to decode; rechunk it")
        if (count := prod(chunk_grid(self.shape, self.chunks))) > _MOST_CHUNKS:
            raise InputError(f"{name} claims {count:,} chunks; its header may be damaged")
        self._file_shape = tuple(array.shards or array.chunks)
        key = array.metadata.encode_chunk_key((0, 0))
        self._key_prefix, self._separator = key[:-3], key[-2]
        self._files, self.is_portable = files_of(array)
        self._path, self.origin = array.path, self._files.url
        self._decoder, self._index = decoders(array)
        self.reads_part_of_a_chunk = self._files.is_local and self._decoder.is_plain
        self._listed: Marks | None = None
        self._expected: np.ndarray | None = None
        """One bit for each file, set if it must exist."""

    def fill(self, box: Box, out: np.ndarray) -> None:
        with self._reading():
            requests = list(self._requests(box, out))
            for batch in spans(len(requests), max(1, BLOCK_BYTES // self._decoder.nbytes)):
                self._each(self._read, requests[batch])

    def fingerprint(self) -> str:
        (marks, metadata), files = self._list(), self._files
        if isinstance(files, StoreFiles):
            return (
                digest(file_fingerprint(files.archive), self._path)
                if files.archive
                else super().fingerprint()
            )
        cells, samples = marks["cells"] if files.is_local else (), []
        for place in np.linspace(0, len(cells) - 1, min(len(cells), _SPOT_CHECKED_FILES), dtype=int):
            with suppress(FileNotFoundError), files.open(self._key(cells[place])) as file:
                samples.append(file.sample())
        return digest(files.url, metadata, *marks.values(), samples)

    def marks(self) -> Marks | None:
        return self._latest() if isinstance(self._files, Folder) else None

    def present_chunks(self) -> np.ndarray:
        """Whether each chunk is stored, in an array with the shape of the chunk grid."""
        present = self._present_files()
        self._expected = np.packbits(present)
        with self._reading():
            if self._index:
                cells, counts = np.argwhere(present), np.floor_divide(self._file_shape, self.chunks)
                present = np.zeros(present.shape * counts, bool)
                shards = concurrently(lambda cell: self._shard_index(cell)[..., 0] != ABSENT, cells)
                for corner, chunks in zip(cells * counts, shards, strict=True):
                    present[tuple(map(slice, corner, corner + counts))] = chunks
                present = present[tuple(map(slice, chunk_grid(self.shape, self.chunks)))]
            if self._decoder.holds_shards:
                for cell, _, box in pieces(tuple(slice(0, size) for size in self.shape), self.chunks):
                    present[cell] = present[cell] and self._is_full(box)
        return present

    def forget_listing(self) -> None:
        self._listed = self._expected = None

    def _key(self, cell: Cell) -> str:
        return self._key_prefix + self._separator.join(map(str, cell))

    def _list(self) -> tuple[Marks, list[Mark | None]]:
        """The marks of the chunks' files, and of the metadata."""
        grid = chunk_grid(self.shape, self._file_shape)
        digits = [f"{self._key_prefix}{digit}" for digit in range(10)]
        prefixes = [*digits, "zarr.json", ".z"] if prod(grid) > _FILES_IN_A_PAGE else [""]
        with reading(self.name):
            listing = self._files.listing(chain(_METADATA_FILES, map(self._key, np.ndindex(*grid))), prefixes)
            if isinstance(self._files, Folder) and listing.keys().isdisjoint(_METADATA_FILES):
                raise FileNotFoundError(errno.ENOENT, "it is gone")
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
        return self._listed, [listing.get(key) for key in _METADATA_FILES]

    def _latest(self) -> Marks:
        return self._listed or self._list()[0]

    def _present_files(self) -> np.ndarray:
        present = np.zeros(chunk_grid(self.shape, self._file_shape), bool)
        present[tuple(self._latest()["cells"].T)] = True
        return present

    def _expected_files(self) -> np.ndarray:
        if self._expected is None:
            self._expected = np.packbits(self._present_files())
        return self._expected

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """A chunk that is missing from a store that can be seen has been removed since it was listed."""
        with reading(self.name):
            try:
                yield
            except FileNotFoundError as error:
                files = self._files
                if not (
                    isinstance(files, Folder) and any((files / name).is_file() for name in _METADATA_FILES)
                ):
                    raise
                raise ChangedInputError(
                    f"{this_process()} finds {self.name} changed ({reason(error)}); open it again once it is complete"
                ) from error

    @contextmanager
    def _unless_absent(self, key: str) -> Iterator[None]:
        """Decode from a file. If it was never there, go on after the block. Zarr would not name a damaged one."""
        try:
            yield
        except FileNotFoundError:
            cell = tuple(map(int, key.removeprefix(self._key_prefix).split(self._separator)))
            byte, bit = divmod(int(np.ravel_multi_index(cell, chunk_grid(self.shape, self._file_shape))), 8)
            if self._expected_files()[byte] << bit & 0x80:
                raise FileNotFoundError(
                    errno.ENOENT, f"chunk {key} was listed, but cannot be found"
                ) from None
        except Exception as error:
            if isinstance(error, OWN_ERRORS) or getattr(error, "errno", None):
                raise
            raise InputError(
                f"chunk {key} of {self.name} is damaged ({reason(error)}); write it again"
            ) from error

    def _each(self, function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
        """Requests over a network wait together."""
        return list(map(function, items)) if self._files.is_local else concurrently(function, items)

    def _requests(self, box: Box, out: np.ndarray) -> Iterator[Request]:
        """The chunks that a box needs. What the shards' indexes show to be absent is filled at once."""
        files = list(pieces(box, self._file_shape))
        if not self._index:
            yield from (
                Request(self._key(cell), 0, None, inside, out[place]) for cell, inside, place in files
            )
            return
        indexes = self._each(self._shard_index, [cell for cell, _, _ in files])
        for (shard, part, place), index in zip(files, indexes, strict=True):
            for cell, inside, inner_place in pieces(part, self.chunks):
                (offset, length), target = index[cell].tolist(), out[place][inner_place]
                if offset == ABSENT:
                    target[...] = self.fill_value
                else:
                    yield Request(self._key(shard), offset, length, inside, target)

    def _read(self, request: Request) -> None:
        with self._unless_absent(request.key):
            if isinstance(self._files, Folder) and self._files.is_local:
                with self._files.open(request.key) as file:
                    self._decoder.read(file, request)
            else:
                request.target[...] = self._decoder.decode(self._fetch(*request[:3]))[request.inside]
            return
        request.target[...] = self.fill_value

    def _fetch(self, key: str, offset: int, length: int | None) -> bytes:
        if len(data := self._files.read(key, offset, length)) < (length or 0):
            raise ValueError("it ends early")
        return data

    def _shard_index(self, cell: Cell) -> np.ndarray:
        assert self._index
        with self._unless_absent(key := self._key(cell)):
            return self._index.decoder.decode(self._fetch(key, *self._index.extent))
        return np.full(self._index.decoder.shape, ABSENT, np.uint64)

    def _is_full(self, chunk: Box) -> bool:
        for request in self._requests(
            chunk, np.empty([span.stop - span.start for span in chunk], self.dtype)
        ):
            with self._unless_absent(request.key):
                return self._decoder.is_full(self._fetch(*request[:3]), request.inside)
        return False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_expected": self._expected_files(), "_listed": None}
