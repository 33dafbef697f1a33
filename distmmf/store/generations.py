"""A store is a series of immutable Zarr groups, and a pointer to the current one that is written last."""

from __future__ import annotations

import json
import re
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from xxhash import xxh3_128_hexdigest

from distmmf.errors import DamagedStoreError, InputError, TryAgainError
from distmmf.runtime import Runner
from distmmf.store.contents import METADATA, Contents, decode, encode, group_metadata, to_json
from distmmf.store.files import concurrently
from distmmf.store.folder import Folder, Location, open_folder
from distmmf.store.lazy import LazyArray, StoredArray, chunk_key
from distmmf.store.outputs import WORK, Output
from distmmf.store.publishing import is_publication

FORMAT_VERSION = 2
_GENERATION = re.compile(r"generation-(\d+)-[0-9a-f]{8}")
_FILE = re.compile(r"(\w[^/]*/)?\w[^/]*")


@dataclass(frozen=True)
class Pointer:
    """The attributes of the store's root group."""

    distmmf_format: int
    current: str
    previous: str | None
    job: str | None
    """The digest of the input and options that made the current generation."""
    files: dict[str, str]
    """The checksum of each of its files."""


def json_checksum(value: Any) -> str:
    """A checksum of JSON that does not depend on its layout."""
    return xxh3_128_hexdigest(to_json(value, sort_keys=True).encode())


def _generations(folder: Folder) -> dict[str, int]:
    return {name: int(match[1]) for name in folder.names() if (match := _GENERATION.fullmatch(name))}


def read_pointer(folder: Folder) -> Pointer | None:
    """The verified pointer, or None where no result has been committed."""
    try:
        text = folder.read(METADATA)
    except (FileNotFoundError, NotADirectoryError):
        return None
    fields = _verified_attributes(text)
    if fields and fields.get("distmmf_format") not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{folder.url} has store format {fields.get('distmmf_format')}; upgrade distmmf to open it"
        )
    with suppress(TypeError):
        pointer = Pointer(**fields)
        if _GENERATION.fullmatch(pointer.current) and all(map(_FILE.fullmatch, pointer.files)):
            return pointer
    if _generations(folder):
        raise DamagedStoreError(f"{folder.url} is damaged: {METADATA} fails its checksum; run its job again")
    return None


def _verified_attributes(text: bytes) -> dict[str, Any]:
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        root = json.loads(text)
        fields = root["attributes"]
        if fields.pop("checksum") == json_checksum(fields) and group_metadata(fields).items() <= root.items():
            return fields
    return {}


def read_generation(location: Location) -> tuple[Pointer, Contents]:
    """The current generation, with the pointer that names it."""
    folder = open_folder(location)
    while True:
        pointer = read_pointer(folder)
        if pointer is None:
            raise _no_result(folder)
        try:
            return pointer, decode(
                folder, pointer.current, pointer.files, partial(_read_verified, folder, pointer)
            )
        except DamagedStoreError:
            # If two commits came during a slow read, its generation was deleted, and the read starts again.
            if read_pointer(folder) == pointer:
                raise
        except (ValueError, LookupError, TypeError) as error:
            if isinstance(error, InputError):
                raise
            raise DamagedStoreError(f"{folder.url} is damaged: {error}") from None


def read_store(location: Location) -> Contents:
    """The current result at a path or URL. Every file is checked before it is parsed."""
    return read_generation(location)[1]


def read_attributes(location: Location) -> dict[str, Any]:
    """Only the attributes of the current result; none if there is no result yet."""
    folder = open_folder(location)
    pointer = read_pointer(folder)
    return json.loads(_read_verified(folder, pointer, METADATA))["attributes"] if pointer else {}


def _no_result(folder: Folder) -> InputError:
    names = folder.names()
    if WORK in names:
        return InputError(f"{folder.url} holds no finished result; check the path, or run its job to the end")
    if _generations(folder):
        return DamagedStoreError(f"{folder.url} is damaged: {METADATA} is missing; run its job again")
    if METADATA in names and is_publication(folder):
        return InputError(f"{folder.url} is a table that distmmf wrote, not a result; give it as a source")
    if folder.exists():
        return InputError(f"{folder.url} is not a distmmf store; name the output of a distmmf job")
    return InputError(f"there is no store at {folder.url}; check the path")


def _read_verified(folder: Folder, pointer: Pointer, path: str) -> bytes:
    name = f"{pointer.current}/{path}"
    try:
        data = folder.read(name)
    except FileNotFoundError:
        fault = "is missing"
    else:
        if xxh3_128_hexdigest(data) == pointer.files[path]:
            return data
        fault = "fails its checksum"
    raise DamagedStoreError(f"{folder.url} is damaged: {name} {fault}; run its job again")


class ResultStore(Output):
    """An output whose versions are generations."""

    def _inspect(self) -> None:
        names = self.folder.names()
        try:
            pointer = read_pointer(self.folder)
        except DamagedStoreError:
            self.job, self.version, self.is_taken = None, None, True
            return
        self.job, self.version = (pointer.job, pointer.current) if pointer else (None, None)
        self.is_taken = pointer is not None
        if pointer or _generations(self.folder):
            return
        is_unfinished = WORK in names and METADATA not in names
        if self.folder.is_file() or (names and not is_unfinished):
            raise InputError(
                f"{self.folder.url} exists and is not a distmmf store, so it is never overwritten; choose another path"
            )
        self._require_store_name()

    def read(self) -> Contents:
        contents = read_store(self.folder.url)
        contents.verify()
        return contents

    def commit(self, result: Contents, job: str | None = None, runner: Runner | None = None) -> Contents:
        """Add a generation and point to it. Whatever stops this midway leaves the old one current.

        The runner's tasks write the lazy arrays, and the contents returned read them from the store.
        """
        self.lock.check()
        older = _generations(self.folder)
        name = f"generation-{max(older.values(), default=0) + 1:06}-{uuid.uuid4().hex[:8]}"
        try:
            checksums = dict(concurrently(partial(self._write, name), encode(result)))
            lazy: dict[str, tuple[tuple[str, ...], LazyArray]] = {}
            for key, (dimensions, array) in result.lazy.items():
                chunks = self._write_chunks(f"{name}/{key}", array, runner)
                checksums |= {f"{key}/{chunk}": checksum for chunk, checksum in chunks.items()}
                lazy[key] = (
                    dimensions,
                    StoredArray(self.folder, f"{name}/{key}", array.metadata(dimensions), chunks),
                )
            self.lock.check()
        except BaseException:
            with suppress(OSError, TryAgainError):
                self.folder.remove(name)
            raise
        fields = asdict(Pointer(FORMAT_VERSION, name, self.version, job, checksums))
        root = group_metadata(fields | {"checksum": json_checksum(fields)})
        self.folder.write(METADATA, [to_json(root, indent=1).encode()], durable=True)
        # The previous generation stays for its readers. If this job took the lock from another, nothing is deleted:
        # that job may only be frozen, and may yet point to a generation of its own.
        if not self.lock.has_displaced:
            for stale in older.keys() - {self.version}:
                self.folder.remove(stale)
            self.folder.remove_partial_files()
        return replace(result, lazy=lazy)

    def _write(self, generation: str, file: tuple[str, memoryview]) -> tuple[str, str]:
        path, data = file
        self.folder.write(f"{generation}/{path}", [data], durable=True)
        return path, xxh3_128_hexdigest(data)

    def _write_chunks(self, path: str, array: LazyArray, runner: Runner | None) -> dict[str, str]:
        indices = range(-(-array.shape[0] // array.chunk_rows))
        if runner is None or array.is_in_memory:
            checksums = concurrently(partial(array.write_chunk, store=self.folder, path=path), indices)
        else:
            checksums = runner.map("Storing", array.write_chunk, indices, self.folder, path)
        chunks = dict(zip(map(chunk_key, indices), checksums, strict=True))
        if chunks.keys() - set((self.folder / path).names()):
            raise TryAgainError(
                f"a worker wrote its part of {self.folder.url} where the driver cannot see it"
            )
        return chunks


def write_store(location: Location, contents: Contents, overwrite: bool = False) -> None:
    """Commit a result to a path or URL. An existing one is replaced only if `overwrite`, atomically."""
    with ResultStore(location).locked() as store:
        if not overwrite:
            store.require_vacant()
        store.commit(contents)
