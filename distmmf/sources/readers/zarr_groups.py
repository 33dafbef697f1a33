"""Zarr arrays and groups: in a folder, at a URL, in a zip file, or as objects."""

from __future__ import annotations

import zipfile
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from distmmf.errors import CompressedStoreError, DamagedStoreError, InputError
from distmmf.sources.boxes import BoxReader
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source
from distmmf.sources.readers.datasets import read_dataset
from distmmf.sources.readers.input_file import InputFile
from distmmf.sources.readers.nodes import Node
from distmmf.sources.readers.zarr_array import ZarrArray
from distmmf.sources.readers.zarr_files import StoreFiles, open_archive
from distmmf.store.retries import retrying

T = TypeVar("T")

ROOT_FILES = ("zarr.json", ".zarray", ".zgroup")


def read_zarr(file: InputFile, role: Role, options: ReadOptions) -> Source:
    import zarr

    if (path := root_in_archive(file)) is None:
        store = file.place.zarr_store()
    elif file.is_local:
        store = open_archive(file)
    else:
        store = zarr.storage.FsspecStore.from_url(f"zip://::{file.url}", read_only=True)
    # Consolidated metadata may be stale, but a web server offers nothing else.
    consolidated = None if file.url.startswith("http") else False
    node: Any = retrying(
        partial(zarr.open, store, mode="r", path=path, use_consolidated=consolidated), file.name
    )
    kind = node[node.attrs["current"]].attrs.get("kind") if "distmmf_format" in node.attrs else None
    if kind == "compressed":
        raise CompressedStoreError(f"{file.name} holds a compressed matrix; open it with distmmf.load")
    if kind and options.variable is None:
        raise InputError(
            f"{file.name} holds {'a factorization' if kind == 'mmf' else 'a model'}, which is no input; give the "
            "matrix or table that it was made from"
        )
    return read_dataset(ZarrNode(node), file.name, role, options)


def root_in_archive(file: InputFile) -> str | None:
    """Where a store begins in a zip file, which may hold its folder or only what is in that. None for other files."""
    if file.suffix != ".zip":
        return None
    with file.open() as stream, zipfile.ZipFile(stream) as archive:
        keys = [key.rpartition("/") for key in archive.namelist()]
    return min((folder for folder, _, name in keys if name in ROOT_FILES), key=len, default=None)


class ZarrNode(Node):
    def __init__(self, node: Any, is_published: bool = False) -> None:
        from zarr.storage import FsspecStore

        self.native, self.attrs = node, (attrs := dict(node.attrs))
        self.is_slow = isinstance(node.store, FsspecStore)
        self._is_published = is_published or any(
            map(attrs.get, ("distmmf_all_chunks_written", "distmmf_converted"))
        )
        if not hasattr(node, "dtype"):
            return
        self.shape, self.dtype = node.shape, node.dtype
        dims = getattr(node.metadata, "dimension_names", None) or attrs.get("_ARRAY_DIMENSIONS")
        self.dims = tuple(dims) if dims and all(dims) else None
        # In version 2, xarray keeps the marker of gaps as the fill value. Zero is also Zarr's own default, so it
        # marks gaps only among packed values.
        if "_ARRAY_DIMENSIONS" in attrs and node.dtype.kind in "iuf" and node.fill_value is not None:
            is_packed = (attrs.get("scale_factor", 1), attrs.get("add_offset", 0)) != (1, 0)
            if node.fill_value or is_packed:
                attrs.setdefault("_FillValue", node.fill_value)

    def names(self) -> list[str]:
        if consolidated := self.native.metadata.consolidated_metadata:
            return list(consolidated.metadata)
        names = self._request(StoreFiles(self.native.store_path).names)
        return [name for name in names if name and not name.startswith(".") and name != "zarr.json"]

    def find(self, path: str) -> Node | None:
        node = None if self.dtype else self._request(partial(self.native.get, path))
        return None if node is None else ZarrNode(node, self._is_published)

    def load(self) -> np.ndarray:
        if (
            self._is_published
            and self.shape
            and self._request(lambda: self.native.nchunks_initialized < self.native.nchunks)
        ):
            raise DamagedStoreError(f"{self.native.store_path} has lost a chunk; write it again")
        return np.asarray(self._request(lambda: self.native[...]))

    def open(self, name: str) -> BoxReader:
        return ZarrArray(self.native, name, self._is_published)

    def _request(self, request: Callable[[], T]) -> T:
        return retrying(request, str(self.native.store_path)) if self.is_slow else request()
