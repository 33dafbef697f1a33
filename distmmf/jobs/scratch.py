"""Named bundles of arrays that a job's tasks hand to each other, and to a resumed job.

A file holds the arrays' bytes, then a JSON index, then the index's length and checksum.
"""

import json
import shutil
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from distmmf.errors import DamagedStoreError
from distmmf.store.files import File, as_bytes
from distmmf.store.folder import Bytes, Folder, Location, open_folder

_FOOTER = struct.Struct("<QQ")
_USUAL_INDEX_BYTES = 16 << 10
_written: ContextVar[list[str]] = ContextVar("written")


class DamagedScratchError(DamagedStoreError):
    """A scratch file is lost or corrupt. Its job can make it again."""

    def __init__(self, message: str = "", name: str | None = None) -> None:
        super().__init__(message)
        self.name = name


@contextmanager
def noting_writes() -> Iterator[list[str]]:
    """The names of the scratch files that this thread writes meanwhile."""
    names: list[str] = []
    token = _written.set(names)
    try:
        yield names
    finally:
        _written.reset(token)


class Scratch:
    """Atomic, checksummed files in a folder or at a URL; with no location, a dictionary in this process."""

    def __init__(self, location: Location | None = None) -> None:
        self._memory: dict[str, dict[str, np.ndarray]] = {}
        self._folder: Folder | None = None if location is None else open_folder(location)
        self.is_remote = self._folder is not None and not self._folder.is_local
        if self._folder:
            self._folder.create()

    @property
    def in_memory(self) -> bool:
        return self._folder is None

    def url(self, name: str) -> str:
        """Where a file or a folder of this name would lie."""
        if self._folder is None:
            raise ValueError("scratch in memory has no URL")
        return (self._folder / name).url

    def room(self) -> int | None:
        """The bytes that it holds and could still take; None in memory and on an object store."""
        if self._folder is None or self.is_remote:
            return None
        held = sum(file.stat().st_size for file in Path(self._folder.url).rglob("[!.]*"))
        return held + shutil.disk_usage(self._folder.url).free

    def write(self, name: str, arrays: Mapping[str, np.ndarray] | Iterable[tuple[str, np.ndarray]]) -> None:
        """Store arrays under a name, all or nothing. Pairs are taken in turn, so may share a buffer."""
        arrays = arrays.items() if isinstance(arrays, Mapping) else arrays
        _written.get([]).append(name)
        if self._folder is None:
            self._memory[name] = {key: np.array(array, order="C") for key, array in arrays}
            return
        try:
            self._folder.write(name, self._encode(name, arrays))
        except FileNotFoundError:
            raise DamagedScratchError(f"the scratch folder {self._folder.url} is missing") from None

    def read(self, name: str, key: str, out: np.ndarray | None = None) -> np.ndarray:
        """One array, in `out` if given. Only its own bytes are read."""
        if self._folder is None:
            return _copy(self._memory[name][key], out)
        with self._open(self._folder, name) as (file, index):
            return self._read_array(file, index[key], out)

    def read_all(self, name: str) -> dict[str, np.ndarray]:
        """Every array stored under a name."""
        if self._folder is None:
            return {key: array.copy() for key, array in self._memory[name].items()}
        with self._open(self._folder, name, is_all_wanted=True) as (file, index):
            return {key: self._read_array(file, entry, None) for key, entry in index.items()}

    def exists(self, name: str) -> bool:
        return name in self._memory if self._folder is None else self._folder.modified(name) is not None

    def names(self, folder: str) -> list[str]:
        """What lies directly in a folder."""
        if self._folder is not None:
            return (self._folder / folder).names()
        inside = (
            name.removeprefix(f"{folder}/") for name in list(self._memory) if name.startswith(f"{folder}/")
        )
        return sorted({name.partition("/")[0] for name in inside})

    def discard(self, name: str) -> None:
        """Delete one file or folder, if it is there."""
        if self._folder is None:
            self._memory.pop(name, None)
            self.remove(f"{name}/")
        else:
            self._folder.remove(name)

    def remove(self, prefix: str) -> None:
        """Delete everything whose name begins with `prefix`."""
        if self._folder is None:
            for name in [name for name in list(self._memory) if name.startswith(prefix)]:
                del self._memory[name]
            return
        parent, _, start = prefix.rpartition("/")
        folder = self._folder / parent if parent else self._folder
        if parent and not start:
            folder.remove()
        for name in folder.names():
            if name.startswith(start):
                folder.remove(name)

    def _encode(self, name: str, arrays: Iterable[tuple[str, np.ndarray]]) -> Iterator[Bytes]:
        index, offset = {}, 0
        for key, value in arrays:
            array = np.asarray(value, order="C")
            digest = xxh3_64()
            for piece in self._pieces(array):
                digest.update(piece)
                yield piece
            index[key] = (offset, array.dtype.str, array.shape, digest.intdigest())
            offset += array.nbytes
        text = json.dumps(index).encode()
        yield text + _FOOTER.pack(len(text), xxh3_64_intdigest(name.encode() + text))

    @contextmanager
    def _open(
        self, folder: Folder, name: str, is_all_wanted: bool = False
    ) -> Iterator[tuple[File, dict[str, Any]]]:
        try:
            with folder.open(name) as file:
                # A remote file keeps all that it fetched whole, so this one request then serves every read.
                tail = (
                    file.read() if is_all_wanted and not folder.is_local else file.read(-_USUAL_INDEX_BYTES)
                )
                _check(len(tail) > _FOOTER.size)
                length, checksum = _FOOTER.unpack(tail[-_FOOTER.size :])
                length += _FOOTER.size
                _check(length <= len(tail) or length <= file.size())
                text = (tail if length <= len(tail) else file.read(-length))[-length : -_FOOTER.size]
                _check(xxh3_64_intdigest(name.encode() + text) == checksum)
                yield file, json.loads(text)
        except FileNotFoundError:
            raise DamagedScratchError(f"the scratch file {self.url(name)} is missing", name) from None
        except (DamagedScratchError, EOFError):
            raise DamagedScratchError(f"the scratch file {self.url(name)} fails its checksum", name) from None

    def _read_array(self, file: File, entry: list[Any], out: np.ndarray | None) -> np.ndarray:
        offset, dtype, shape, checksum = entry
        fits = out is not None and out.flags.c_contiguous and out.dtype == dtype and out.shape == tuple(shape)
        array = out if out is not None and fits else np.empty(shape, dtype)
        digest = xxh3_64()
        for piece in self._pieces(array):
            file.read_into(offset, piece)
            offset += len(piece)
            digest.update(piece)
        _check(digest.intdigest() == checksum)
        return array if out is None or fits else _copy(array, out)

    def _pieces(self, array: np.ndarray) -> Iterator[memoryview]:
        assert self._folder is not None
        raw, size = as_bytes(array), self._folder.piece_bytes
        return (raw[start : start + size] for start in range(0, len(raw), size))


def _check(intact: bool) -> None:
    if not intact:
        raise DamagedScratchError


def _copy(array: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    if out is None:
        return array.copy()
    if out.shape != array.shape:
        raise ValueError(f"an array of shape {array.shape} does not fill one of shape {out.shape}")
    np.copyto(out, array)
    return out
