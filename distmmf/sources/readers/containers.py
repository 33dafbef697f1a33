"""The variables of Zarr groups, HDF5 and NetCDF files."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from math import prod
from posixpath import basename
from typing import Any

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.arrays import Box, GridSource
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source, digest
from distmmf.sources.readers.byte_ranges import file_mark
from distmmf.sources.readers.compressed_rows import open_compressed, sparse_shape
from distmmf.sources.readers.datasets import Variable, read_dataset
from distmmf.sources.readers.input_file import InputFile, require
from distmmf.sources.readers.numpy_files import RawSource
from distmmf.sources.readers.zarr_array import ZarrSource

Opener = Callable[[InputFile], AbstractContextManager[Any]]

_NETCDF_DEFAULT_FILL = 9.969209968386869e36


def read_zarr(file: InputFile, role: Role, options: ReadOptions) -> Source:
    import zarr

    # Consolidated metadata may be stale, but a web server offers nothing else.
    node = zarr.open(file.url, mode="r", use_consolidated=None if file.url.startswith("http") else False)
    return read_zarr_node(node, file.name, options)


def read_zarr_node(node: Any, name: str, options: ReadOptions) -> Source:
    """A Zarr array, or one variable of a group."""
    members = node.members(max_depth=None) if hasattr(node, "members") else ()
    return read_dataset({key: _zarr_variable(each) for key, each in [("", node), *members]}, name, options)


def _zarr_variable(node: Any) -> Variable:
    attrs = dict(node.attrs)
    if not hasattr(node, "dtype"):
        return _group_variable(node, attrs)
    dims = getattr(node.metadata, "dimension_names", None) or attrs.get("_ARRAY_DIMENSIONS")
    # In version 2, xarray keeps the marker of gaps as the fill value. A zero there is only Zarr's default.
    if "_ARRAY_DIMENSIONS" in attrs and node.dtype.kind in "iuf" and node.fill_value:
        attrs.setdefault("_FillValue", node.fill_value)
    dims = tuple(dims) if dims and all(dims) else None
    return Variable(node.shape, dims, attrs, lambda: node[...], partial(ZarrSource, node))


def _group_variable(group: Any, attrs: dict[str, Any]) -> Variable:
    dims = attrs.get("dimensions") if sparse_shape(group) else None
    opener = partial(open_compressed, group)
    return Variable(sparse_shape(group), None if dims is None else tuple(dims), attrs, tuple, opener)


class LibrarySource(GridSource):
    """A variable that its format's library decodes. The file is open only during a read."""

    def __init__(
        self, file: InputFile, opener: Opener, key: str, array: Any, name: str, sample_axis: int
    ) -> None:
        chunks = getattr(array, "chunks", None) or (1, *array.shape[1:])
        super().__init__(name, array.shape, chunks, array.dtype, sample_axis)
        self._file, self._opener, self._key = file, opener, key

    def _fill(self, box: Box, out: np.ndarray) -> None:
        try:
            with self._opener(self._file) as variables:
                out[...] = variables[self._key][box]
        except OSError as error:
            raise InputError(f"cannot read {self.name}: {error}") from error

    def fingerprint(self) -> str:
        return digest(self._file.url, self._key, self._sample_axis, file_mark(self._file.url))


@contextmanager
def _open_hdf5(file: InputFile) -> Iterator[Any]:
    h5py = require("h5py", "netcdf", file.name)
    with ExitStack() as stack:
        target = file.url if file.is_local and not file.decompressor else stack.enter_context(file.open())
        yield stack.enter_context(h5py.File(target, "r"))


def read_hdf5(file: InputFile, role: Role, options: ReadOptions) -> Source:
    """HDF5, and NetCDF-4, which is HDF5 with dimension scales."""
    with _open_hdf5(file) as root:
        nodes = {"": root}
        root.visititems(nodes.__setitem__)
        variables = {
            key: _hdf5_variable(file, key, node, options)
            for key, node in nodes.items()
            if "not a netCDF variable" not in str(node.attrs.get("NAME"))
        }
        return read_dataset(variables, file.name, options)


def _hdf5_variable(file: InputFile, key: str, node: Any, options: ReadOptions) -> Variable:
    if not hasattr(node, "dims"):
        return _group_variable(node, node.attrs)
    scales = [basename(dim[0].name) if len(dim) else None for dim in node.dims] if node.shape else []
    dims = tuple(scale or f"dim_{axis}" for axis, scale in enumerate(scales)) if any(scales) else None
    attrs = {name: node.attrs[name] for name in node.attrs if not name.endswith("_LIST")}
    if node.dtype.kind == "f" and node.fillvalue == node.dtype.type(
        min(_NETCDF_DEFAULT_FILL, np.finfo(node.dtype).max)
    ):
        attrs.setdefault("_FillValue", node.fillvalue)

    def open_source(name: str, sample_axis: int) -> Source:
        source = LibrarySource(file, _open_hdf5, key, node, name, sample_axis)
        if not (options.allow_absent or "_FillValue" in attrs or node.is_virtual):
            _require_written(node, name)
        offset = node.id.get_offset()
        if offset is None or file.decompressor or node.id.get_storage_size() != node.nbytes:
            return source
        return RawSource(file, name, offset, node.shape, node.dtype, sample_axis)

    return Variable(node.shape or (), dims, attrs, lambda: node[...], open_source)


def _require_written(dataset: Any, name: str) -> None:
    """HDF5 reads what was never written as zeros."""
    if dataset.chunks:
        expected = prod(-(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True))
        is_whole = dataset.id.get_num_chunks() >= expected
    else:
        is_whole = dataset.id.get_storage_size() > 0
    if not is_whole:
        raise InputError(
            f"{name} has the shape {dataset.shape}, but parts of it were never written; "
            "pass --allow-absent (allow_absent=True) if that is meant"
        )


@contextmanager
def _open_classic(file: InputFile) -> Iterator[Any]:
    from scipy.io import netcdf_file

    with file.open() as stream, netcdf_file(stream, mmap=file.is_local and not file.decompressor) as dataset:
        try:
            yield dataset.variables
        finally:
            dataset.variables.clear()  # The memory map closes only once nothing refers to it.


def read_classic_netcdf(file: InputFile, role: Role, options: ReadOptions) -> Source:
    def describe(key: str, variable: Any) -> Variable:
        # Nothing here may keep the file's memory map alive.
        outline = np.broadcast_to(np.zeros((), variable.data.dtype), variable.shape)
        attrs = dict(variable._attributes)
        if outline.dtype.kind == "f":
            attrs.setdefault("_FillValue", _NETCDF_DEFAULT_FILL)
        opener = partial(LibrarySource, file, _open_classic, key, outline)
        return Variable(variable.shape, variable.dimensions, attrs, partial(load, key), opener)

    def load(key: str) -> np.ndarray:
        with _open_classic(file) as variables:
            return variables[key].data.copy()

    with _open_classic(file) as variables:
        described = {key: describe(key, variables[key]) for key in variables}
    return read_dataset(described, file.name, options)
