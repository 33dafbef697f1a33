"""A file that a user has named, local or remote, perhaps compressed."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import IO, Any

from distmmf.errors import InputError
from distmmf.store.folder import Folder, open_folder

_DECOMPRESSORS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}
_GREATEST_RATIOS = {None: 1, "gzip": 1100, "lzma": 10**4, "bz2": 10**8}
"""How far each kind of compression can shrink a run of equal bytes."""


@dataclass(frozen=True)
class InputFile:
    """An absolute path or a URL without credentials, and what messages call it."""

    url: str
    name: str

    @classmethod
    def at(cls, location: str | os.PathLike[str]) -> InputFile:
        given = os.fspath(location)
        url = open_folder(given).url
        # A link keeps its own name, whose ending tells the format.
        path = Path(given.removeprefix("file://")).expanduser()
        return cls(
            url if "://" in url or not path.is_file() else str(path.parent.resolve() / path.name), given
        )

    @property
    def place(self) -> Folder:
        """The file for ranged reads and marks, or the folder that it turns out to be."""
        return open_folder(self.url)

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def decompressor(self) -> str | None:
        return _DECOMPRESSORS.get(PurePosixPath(self.url).suffix.lower())

    @property
    def is_seekable(self) -> bool:
        """Whether a read may begin anywhere at little cost. A web server may give only whole files."""
        return not self.decompressor and not self.url.startswith("http")

    @property
    def suffix(self) -> str:
        """The ending that tells the format, in lower case."""
        path = PurePosixPath(self.url.lower())
        return (path.with_suffix("") if self.decompressor else path).suffix

    def most_bytes(self) -> int:
        """The most that the file can hold, against which to check what its header claims."""
        return self.place.mark().size * _GREATEST_RATIOS[self.decompressor]

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with ExitStack() as stack:
            stream: Any = stack.enter_context(self.place.open().stream())
            if self.decompressor:
                stream = stack.enter_context(import_module(self.decompressor).open(stream))
            yield stream

    @contextmanager
    def open_text(self, encoding: str) -> Iterator[IO[str]]:
        with self.open() as stream, io.TextIOWrapper(stream, encoding) as text:  # type: ignore[type-var]
            yield text


def import_extra(module: str, extra: str, name: str) -> ModuleType:
    """The library for a rarer format."""
    try:
        return import_module(module)
    except ImportError:
        raise InputError(
            f'reading {name} needs {module}; run pip install {module}, or pip install ".[{extra}]" in the '
            "distmmf folder"
        ) from None
