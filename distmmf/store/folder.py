"""The file operations that inputs, scratch and outputs need, on a file system or at a URL."""

from __future__ import annotations

import copy
import glob
import os
import re
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from distmmf.errors import InputError, TryAgainError, is_disk_full
from distmmf.store.files import CONCURRENT_FILES, Bytes, File, LocalFile, Mark, RemoteFile, concurrently
from distmmf.store.remote import UPLOAD_PART_BYTES, fetch_range, remote_mark, upload
from distmmf.store.retries import retrying
from distmmf.store.secrets import redact

T = TypeVar("T")
Location = str | os.PathLike[str]

_STATS_IN_A_BATCH = 512
_PARTIAL = re.compile(r"\.[0-9a-f]{32}\.partial")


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
    """A place for files, or one file. It pickles as its URL, so each process uses its own credentials.

    Where a method takes a name, the empty one means the place itself.
    """

    is_local: bool
    piece_bytes: int
    """How much to read at a time. A small piece stays in the processor's cache; over a network, requests cost more."""

    def __init__(self, url: str) -> None:
        self.url = url

    def __truediv__(self, name: str) -> Folder:
        inner = copy.copy(self)
        inner.url = f"{self.url.removesuffix('/')}/{name}" if name else self.url
        return inner

    def split(self) -> tuple[Folder, str]:
        """The folder that this lies in, and its name there."""
        parent, _, name = self.url.replace(os.sep, "/").rpartition("/")
        return type(self)(parent or "/"), name

    def contains(self, other: Folder) -> bool:
        """Whether the other is this folder, or lies somewhere in it."""
        return other.url == self.url or other.url.startswith((f"{self.url}/", self.url + os.sep))

    def read(self, name: str = "", offset: int = 0, length: int | None = None) -> bytes:
        """As `File.read`."""
        with self.open(name) as file:
            return file.read(offset, length)

    def remove_partial_files(self) -> None:
        """Delete what killed writers left."""
        for name in self.names():
            if _PARTIAL.fullmatch(name):
                self.remove(name)

    def _marks(self, batches: list[list[str]]) -> dict[str, Mark]:
        """The marks of those files that exist. A writer's temporary file may have been renamed meanwhile."""
        marks = {}

        def take(paths: list[str]) -> None:
            for path in paths:
                with suppress(FileNotFoundError):
                    marks[path] = self.mark(path)

        concurrently(take, batches)
        return dict(sorted(marks.items()))

    @abstractmethod
    def open(self, name: str = "") -> File: ...

    @abstractmethod
    def mark(self, name: str = "") -> Mark:
        """A file's mark, taken afresh; `FileNotFoundError` if there is none."""

    @abstractmethod
    def listing(self, possible: Iterable[str] = (), prefixes: Sequence[str] = ("",)) -> dict[str, Mark]:
        """The mark of every file below, by its path.

        A web server cannot list, and is asked for each `possible` path. An object store lists one page after
        another, so `prefixes` may split the wanted paths into disjoint parts, which it lists at the same time.
        """

    @abstractmethod
    def zarr_store(self) -> Any:
        """This place as a read-only store. Zarr would take a local path with `::` in it for a chain of URLs."""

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
        """Put this file, or this tree, at another place on the same storage. A tree needs a vacant place.

        An object store copies the files, the shallowest last, and leaves them here as well.
        """

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def create(self) -> None: ...

    @abstractmethod
    def remove_if_empty(self) -> None: ...


class LocalFolder(Folder):
    is_local, piece_bytes = True, 1 << 20

    def open(self, name: str = "") -> File:
        return LocalFile((self / name).url)

    def mark(self, name: str = "") -> Mark:
        status = os.stat(f"{self.url}/{name}" if name else self.url)  # noqa: PTH116 (pathlib would double the time of a listing)
        return Mark(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def listing(self, possible: Iterable[str] = (), prefixes: Sequence[str] = ("",)) -> dict[str, Mark]:
        paths = []
        for top, _, files in os.walk(self.url, onerror=_unless_gone, followlinks=True):
            inside = top[len(self.url) + 1 :].replace(os.sep, "/")
            paths += [f"{inside}/{file}" if inside else file for file in files]
        batches = [
            paths[start : start + _STATS_IN_A_BATCH] for start in range(0, len(paths), _STATS_IN_A_BATCH)
        ]
        return self._marks(batches)

    def zarr_store(self) -> Any:
        from zarr.storage import LocalStore

        return LocalStore(Path(self.url), read_only=True)

    def write(self, name: str, parts: Iterable[Bytes], durable: bool = False) -> None:
        # The folder itself is not made here, so a straggling task cannot bring back what its job removed.
        folders = [self.url / parent for parent in reversed(Path(name).parents)]
        for folder in folders[1:]:
            folder.mkdir(exist_ok=True)
        unfinished = folders[-1] / f".{uuid.uuid4().hex}.partial"
        try:
            with unfinished.open("wb") as file:
                file.writelines(parts)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            unfinished.replace(Path(self.url, name))
        except BaseException as error:
            unfinished.unlink(missing_ok=True)
            if isinstance(error, OSError) and is_disk_full(error):
                error.filename = self.url
            raise
        for folder in folders if durable else []:
            _sync(folder)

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
            # Deleting gigabytes is faster on several threads. rmtree then removes the folders, and whatever is left.
            with ThreadPoolExecutor(CONCURRENT_FILES) as pool:
                pool.map(Path.unlink, [Path(top, file) for top, _, files in os.walk(path) for file in files])
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)

    def move(self, target: Folder) -> None:
        _sync(Path(self.url))
        Path(self.url).replace(target.url)
        _sync(Path(target.url).parent)

    def exists(self) -> bool:
        return Path(self.url).exists()

    def is_file(self) -> bool:
        return Path(self.url).is_file()

    def create(self) -> None:
        Path(self.url).mkdir(parents=True, exist_ok=True)

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            Path(self.url).rmdir()


def _unless_gone(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def _sync(path: Path) -> None:
    # Windows and some network file systems cannot sync a folder.
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class RemoteFolder(Folder):
    """A place that fsspec reaches, through the given file system if any. Passing faults are retried."""

    is_local, piece_bytes = False, 16 << 20

    def __init__(self, url: str, filesystem: Any = None) -> None:
        super().__init__(url)
        self._filesystem = filesystem

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return RemoteFolder, (self.url,)

    def __copy__(self) -> RemoteFolder:
        return RemoteFolder(self.url, self._filesystem)

    def _request(self, request: Callable[[Any, str], T], name: str = "", is_repeatable: bool = True) -> T:
        """`request(file_system, path)`."""
        from fsspec import url_to_fs

        url = (self / name).url
        try:
            # A cached listing would hide what other processes write.
            system = self._filesystem or url_to_fs(url, use_listings_cache=False)[0]
        except (ImportError, ValueError) as error:
            raise InputError(f"cannot open {self.url}: {error}") from None
        if self._filesystem:
            system.invalidate_cache()
        try:
            return retrying(partial(request, system, system._strip_protocol(url)), self.url, is_repeatable)
        except FileNotFoundError:
            raise
        except Exception as error:
            # Each storage library has exceptions of its own. Others come from the code that feeds a write.
            if not isinstance(error, OSError) and type(error).__module__.startswith(("builtins", "distmmf")):
                raise
            raise TryAgainError(f"the storage at {self.url} failed: {error}") from error

    def open(self, name: str = "") -> File:
        def fetch(start: int | None, stop: int | None) -> bytes:
            return self._request(lambda system, path: fetch_range(system, path, start, stop), name)

        return RemoteFile(fetch, lambda: self.mark(name).size)

    def mark(self, name: str = "") -> Mark:
        return remote_mark(self._request(lambda system, path: system.info(path), name))

    def listing(self, possible: Iterable[str] = (), prefixes: Sequence[str] = ("",)) -> dict[str, Mark]:
        if self.url.startswith("http"):
            return self._marks([[path] for path in possible])

        def find(prefix: str, system: Any, path: str) -> dict[str, Mark]:
            found = system.find(path, detail=True, **({"prefix": prefix} if prefix else {}))
            return {file.removeprefix(f"{path}/"): remote_mark(info) for file, info in found.items()}

        if not self.url.startswith(("s3", "gs", "gcs")):
            prefixes = ("",)
        parts = concurrently(lambda prefix: self._request(partial(find, prefix)), prefixes)
        return dict(sorted(item for part in parts for item in part.items()))

    def zarr_store(self) -> Any:
        from zarr.storage import FsspecStore

        return FsspecStore.from_url(self.url, {"use_listings_cache": False}, read_only=True)

    def write(self, name: str, parts: Iterable[Bytes], durable: bool = False) -> None:
        parts, head = iter(parts), bytearray()
        while len(head) <= UPLOAD_PART_BYTES:
            if (part := next(parts, None)) is None:
                self._request(lambda system, path: system.pipe_file(path, bytes(head)), name)
                return
            head.extend(part)
        # Parts can be taken only once, so a long upload has only the storage library's own retries.
        self._request(partial(upload, chain([memoryview(head)], parts)), name, is_repeatable=False)

    def names(self) -> list[str]:
        def names(system: Any, path: str) -> list[str]:
            entries = (entry.rstrip("/") for entry in system.ls(path, detail=False))
            return sorted(entry.rpartition("/")[2] for entry in entries if entry != path)

        with suppress(FileNotFoundError):
            return self._request(names)
        return []

    def modified(self, name: str) -> float | None:
        with suppress(FileNotFoundError):
            return self._request(lambda system, path: system.modified(path).timestamp(), name)
        return None

    def remove(self, name: str = "") -> None:
        def remove(system: Any, path: str) -> None:
            # Some servers keep emptied folders, so those go too. `rm` would read an unescaped path as a pattern.
            if found := {path, *system.find(path, withdirs=True)} - {path.partition("/")[0]}:
                system.rm([glob.escape(entry) for entry in sorted(found, reverse=True)])

        with suppress(FileNotFoundError):
            self._request(remove, name)

    def move(self, target: Folder) -> None:
        def copy_file(name: str) -> None:
            self._request(lambda system, path: system.cp_file(path, (target / name).url), name)

        names = [""] if self.is_file() else list(self.listing())
        for depth in sorted({name.count("/") for name in names}, reverse=True):
            concurrently(copy_file, [name for name in names if name.count("/") == depth])

    def exists(self) -> bool:
        return self._type() is not None

    def is_file(self) -> bool:
        return self._type() == "file"

    def _type(self) -> str | None:
        """fsspec's own `exists` answers no to any fault."""
        with suppress(FileNotFoundError):
            return self._request(lambda system, path: system.info(path))["type"]
        return None

    def create(self) -> None:
        """Object stores have no folders to make."""

    def remove_if_empty(self) -> None:
        """Object stores have no folders to remove."""
