"""Which files a list, a pattern or a folder stands for."""

from __future__ import annotations

import glob
import os
import re
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from distmmf.errors import InputError
from distmmf.sources.readers.input_file import InputFile
from distmmf.store.folder import open_folder

_ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")
_KINDS = {
    "Parquet": (".parquet", ".parq", ".pq"),
    "NetCDF": (".nc", ".nc4", ".cdf", ".h5", ".hdf5"),
    "CSV": (".csv", ".tsv", ".txt", ".dat"),
    "Dask's CSV": (".part",),
    "NumPy": (".npy",),
    "Excel": (".xlsx",),
}
_KIND_BY_ENDING = {ending: kind for kind, endings in _KINDS.items() for ending in endings}
_NO_DATA = re.compile(
    r"(^|/)([._]|(readme|licen[cs]e|md5sums?|sha\d*sums?)\b)|\.(md|rst|pdf|html|json|ya?ml|xml|md5|sha\d*|crc|log)$",
    re.IGNORECASE,
)
_MISLEADING = {
    "_delta_log": "is a Delta table, whose files also hold old rows; export it as plain Parquet",
    "_temporary": "has a folder _temporary, so it is still being written or its writer failed",
}
_PARTITION = re.compile(r"([^/=]+)=([^/]*)/")


class Part(NamedTuple):
    """A file, and the keys of the Hive partition that it lies in, such as {"year": "2001"}."""

    location: str
    keys: dict[str, str]


class Parts(NamedTuple):
    parts: list[Part]
    name: str
    folder: str | None = None
    """The folder that was named, all of which is the input."""


def find_parts(data: Any) -> Parts | None:
    """The files that make up an input; None if it is one file, one store or an object."""
    if isinstance(data, list | tuple) and data and all(isinstance(each, str | os.PathLike) for each in data):
        found = [find_parts(each) or Parts([Part(os.fspath(each), {})], "") for each in data]
        parts = [part for each in found for part in each.parts]
        name = parts[0].location + (f" and {len(parts) - 1:,} more" if len(parts) > 1 else "")
        return Parts(parts, name)
    if not isinstance(data, str | os.PathLike) or (given := os.fspath(data)).startswith(("http:", "https:")):
        return None
    if _has_wildcards(given):
        top = re.split(r"[*?[]", given)[0].rpartition("/")[0]
        if not (paths := _matching(given, top)):
            raise InputError(f"no file matches {given}")
        return Parts([Part(path, _keys(path[len(top) :])) for path in sorted(paths, key=_natural)], given)
    if not (paths := _in_folder(given)):
        return None
    parts = [Part(f"{given.rstrip('/')}/{path}", _keys(path)) for path in sorted(paths, key=_natural)]
    return Parts(parts, given, open_folder(given).url)


def _has_wildcards(given: str) -> bool:
    """A file's own name may have brackets, and a URL's question mark begins its query."""
    return "*" in given if "://" in given else glob.has_magic(given) and not Path(given).expanduser().exists()


def _matching(pattern: str, top: str) -> list[str]:
    if "://" not in pattern:
        return glob.glob(str(Path(pattern).expanduser()), recursive=True)  # noqa: PTH207
    from fsspec.utils import glob_translate

    matches = re.compile(glob_translate(pattern[len(top) + 1 :])).match
    return [f"{top}/{path}" for path in open_folder(top).listing() if matches(path)]


def _in_folder(given: str) -> list[str]:
    """The data files in a folder, at any depth; none if it is no folder, or a Zarr store."""
    folder = open_folder(given)
    if ".zarr" in folder.split()[1] or folder.is_file() or not folder.exists():
        return []
    if any((folder / name).is_file() for name in _ZARR_METADATA):
        return []
    if found := _MISLEADING.keys() & folder.names():
        raise InputError(f"{given} {_MISLEADING[min(found)]}")
    paths = [path for path in folder.listing() if not _NO_DATA.search(path)]
    endings = {InputFile(path, path).suffix for path in paths}
    if not endings & _KIND_BY_ENDING.keys() and not any(_keys(path) or is_share(path) for path in paths):
        return []
    # Hive gives its Parquet files no ending.
    if len({_KIND_BY_ENDING.get(ending or ".parquet", ending) for ending in endings}) > 1:
        usual = min(endings & _KIND_BY_ENDING.keys(), default="")
        raise InputError(
            f"{given} holds files of several kinds ({', '.join(sorted(endings - {''})[:6])}); "
            f"choose them with a pattern, such as '{given.rstrip('/')}/*{usual}'"
        )
    return paths


def is_share(path: str) -> bool:
    """Whether a file is named as one task's share of a table, which Spark and Dask write even if it is empty."""
    return bool(re.search(r"(^|/)(part-[\dmr][^/]*|\d+\.part)$", path))


def _keys(path: str) -> dict[str, str]:
    return {key: unquote(value) for key, value in _PARTITION.findall(path)}


def _natural(path: str) -> list[tuple[str, int]]:
    """Sorts part-2 before part-10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", path)]
