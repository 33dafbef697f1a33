"""The few file operations that stores need, on a file system or an object store."""

from __future__ import annotations

import glob
import os
import re
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from distmmf.errors import InputError, TryAgainError, is_disk_full

T = TypeVar("T")
Location = str | os.PathLike[str]
Bytes = bytes | memoryview

CONCURRENT_FILES = 16
_UPLOAD_PART_BYTES = 16 << 20
_PARTIAL = re.compile(r"\.[0-9a-f]{32}\.partial")


def concurrently(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """`map` for file operations. Each waits for the disk or the network, so they wait together."""
    with ThreadPoolExecutor(CONCURRENT_FILES) as pool:
        return list(pool.map(function, items))


def redact(text: str) -> str:
    """Take the passwords and the query strings out of the URLs in a text."""
    text = re.sub(r"(?<=://)[^\s@/:]*(:[^\s@]*)?@", "", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", text)


def open_folder(location: Location) -> Folder:
    """The folder at a path or URL. Nothing is read or created."""
    url = os.fspath(location).removeprefix("file://")
    if not url:
        raise InputError("the path is empty; name a folder")
    if "://" not in url:
        return LocalFolder(str(Path(url).expanduser().resolve()))
    if redact(url) != url:
        raise InputError(f"the URL of {redact(url)} holds credentials; give them in the environment instead")
    return RemoteFolder(url.rstrip("/"))


class Folder(ABC):
    """A place for files. It pickles as its URL, so each process uses its own credentials."""

    def __init__(self, url: str) -> None:
        self.url = url

    def __truediv__(self, name: str) -> Folder:
        return type(self)(f"{self.url}/{name}".rstrip("/"))

    def contains(self, other: Folder) -> bool:
        """Whether the other is this folder, or lies somewhere in it."""
        return f"{other.url}/".startswith(f"{self.url}/")

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    def remove_partial_files(self) -> None:
        """Delete what killed writers left."""
        for name in self.names():
            if _PARTIAL.fullmatch(name):
                self.remove(name)

    @abstractmethod
    def open(self, name: str) -> AbstractContextManager[BinaryIO]:
        """A file for unbuffered, ranged reads."""

    @abstractmethod
    def write(self, name: str, parts: Iterable[Bytes], durable: bool = False) -> None:
        """Write a file that appears whole or not at all, and if `durable`, outlasts a power cut."""

    @abstractmethod
    def names(self) -> list[str]:
        """What is directly inside; nothing if the folder does not exist."""

    @abstractmethod
    def modified(self, name: str) -> float | None:
        """When a file was written, by the storage's clock; None if there is none."""

    @abstractmethod
    def remove(self, name: str = "") -> None:
        """Delete a file or a tree, if it is there."""

    @abstractmethod
    def move(self, target: Folder) -> None:
        """Move this tree to a vacant place on the same storage. An object store does it file by file."""

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def create(self) -> None: ...

    @abstractmethod
    def remove_if_empty(self) -> None: ...


class LocalFolder(Folder):
    def open(self, name: str) -> BinaryIO:
        return Path(self.url, name).open("rb", buffering=0)

    def write(self, name: str, parts: Iterable[Bytes], durable: bool = False) -> None:
        # The folder itself is not made here, so a straggling task cannot bring back what its job removed.
        folders = [self.url / parent for parent in reversed(Path(name).parents)]
        for folder in folders[1:]:
            folder.mkdir(exist_ok=True)
        partial = folders[-1] / f".{uuid.uuid4().hex}.partial"
        try:
            with partial.open("wb") as file:
                file.writelines(parts)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(Path(self.url, name))
        except BaseException as error:
            partial.unlink(missing_ok=True)
            if isinstance(error, OSError) and is_disk_full(error):
                error.filename = self.url
            raise
        for folder in folders if durable else []:
            _sync_folder(folder)

    def names(self) -> list[str]:
        try:
            return sorted(entry.name for entry in Path(self.url).iterdir())
        except (FileNotFoundError, NotADirectoryError):
            return []

    def modified(self, name: str) -> float | None:
        try:
            return Path(self.url, name).stat().st_mtime
        except FileNotFoundError:
            return None

    def remove(self, name: str = "") -> None:
        path = Path(self.url, name)
        if path.is_dir() and not path.is_symlink():
            # Freeing gigabytes of cached pages is work for all cores. rmtree gets whatever this misses.
            with ThreadPoolExecutor(CONCURRENT_FILES) as pool:
                pool.map(Path.unlink, [Path(top, file) for top, _, files in os.walk(path) for file in files])
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)

    def move(self, target: Folder) -> None:
        Path(self.url).rename(target.url)

    def exists(self) -> bool:
        return Path(self.url).exists()

    def is_file(self) -> bool:
        return Path(self.url).is_file()

    def create(self) -> None:
        Path(self.url).mkdir(parents=True, exist_ok=True)

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            Path(self.url).rmdir()


def _sync_folder(path: Path) -> None:
    # Windows and some network file systems cannot sync a folder.
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class RemoteFolder(Folder):
    @contextmanager
    def _connect(self, name: str = "") -> Iterator[tuple[Any, str]]:
        from fsspec import url_to_fs

        try:
            # A cached listing would hide what other processes write.
            found = url_to_fs((self / name).url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise InputError(f"cannot open {self.url}: {error}") from None
        try:
            yield found
        except FileNotFoundError:
            raise
        except Exception as error:
            # Each storage library has exceptions of its own. Others come from the code that feeds a write.
            if not isinstance(error, OSError) and type(error).__module__.startswith(("builtins", "distmmf")):
                raise
            if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
                raise InputError(f"no access to {self.url}: {error}; check the credentials") from None
            raise TryAgainError(f"the storage at {self.url} failed: {error}") from error

    @contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        with self._connect(name) as (system, path), system.open(path, "rb", cache_type="none") as file:
            yield file

    def read(self, name: str) -> bytes:
        with self._connect(name) as (system, path):
            return system.cat_file(path)

    def write(self, name: str, parts: Iterable[Bytes], durable: bool = False) -> None:
        with self._connect(name) as (system, path):
            if durable:
                system.pipe_file(path, b"".join(parts))
                return
            file = system.open(path, "wb", block_size=_UPLOAD_PART_BYTES)
            try:
                for part in parts:
                    file.write(part)
            except BaseException:
                # Closing, even by the garbage collector, would publish what has been written so far.
                file.discard()
                file.closed = True
                raise
            file.close()

    def names(self) -> list[str]:
        with suppress(FileNotFoundError), self._connect() as (system, path):
            entries = (entry.rstrip("/") for entry in system.ls(path, detail=False))
            return sorted(entry.rpartition("/")[2] for entry in entries if entry != path)
        return []

    def modified(self, name: str) -> float | None:
        with suppress(FileNotFoundError), self._connect(name) as (system, path):
            return system.modified(path).timestamp()
        return None

    def remove(self, name: str = "") -> None:
        with suppress(FileNotFoundError), self._connect(name) as (system, path):
            # Some servers keep emptied folders. `rm` takes its paths for patterns.
            if found := {path, *system.find(path, withdirs=True)} - {path.partition("/")[0]}:
                system.rm([glob.escape(entry) for entry in sorted(found, reverse=True)])

    def move(self, target: Folder) -> None:
        with self._connect() as (system, path):
            files = system.find(path)
            system.copy(files, [target.url + file.removeprefix(path) for file in files])
        self.remove()

    def exists(self) -> bool:
        with self._connect() as (system, path):
            return system.exists(path)

    def is_file(self) -> bool:
        with self._connect() as (system, path):
            return system.isfile(path)

    def create(self) -> None:
        """Object stores have no folders to make."""

    def remove_if_empty(self) -> None:
        """Nor any to remove."""
