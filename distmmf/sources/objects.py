"""Objects of NumPy, Zarr, Dask, xarray, pandas, SciPy and NetworkX as sources."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.arrays import ArraySource, DaskSource, dense_values
from distmmf.sources.labels import (
    as_labels,
    find_sample_axis,
    with_coordinates,
)
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source
from distmmf.sources.readers.frames import from_frame
from distmmf.sources.readers.zarr_array import ZarrSource
from distmmf.sources.sparse import SparseSource
from distmmf.sources.spill import IN_MEMORY_BYTES


def open_object(data: Any, role: Role, options: ReadOptions) -> Source:
    if is_instance(data, "xarray", "DataArray", "Dataset"):
        options.require_use("xarray", "an xarray object")
        return _from_xarray(data, options)
    if is_instance(data, "zarr", "Array", "Group"):
        from distmmf.sources.readers.containers import read_zarr_node

        options.require_use("zarr", "a Zarr object")
        return read_zarr_node(data, "the Zarr array" if hasattr(data, "dtype") else "the Zarr group", options)
    find_sample_axis(None, options.sample_dim, "the input")
    if is_instance(data, "pandas", "DataFrame"):
        return from_frame(data, role, options)
    options.require_use("array", f"an object of type {type(data).__name__}")
    if is_instance(data, "scipy.sparse", "sparray", "spmatrix"):
        return SparseSource(data, "the sparse matrix")
    if is_instance(data, "networkx", "Graph"):
        nodes = as_labels(
            np.fromiter(data, object) if any(isinstance(n, tuple) for n in data) else list(data)
        )
        source = SparseSource(sys.modules["networkx"].to_scipy_sparse_array(data), "the graph")
        return source.replace(row_labels=nodes, column_labels=nodes)
    if is_instance(data, "dask.dataframe", "DataFrame"):
        table = DaskSource(data.to_dask_array(lengths=True), "the DataFrame")
        return table.replace(column_labels=as_labels(data.columns))
    if is_instance(data, "h5py", "Dataset") and data.nbytes > IN_MEMORY_BYTES:
        from distmmf.sources.readers.files import open_file

        return open_file(
            data.file.filename, "any", ReadOptions(variable=data.name, allow_absent=options.allow_absent)
        )
    return _from_array(data, "the array", 0)


def is_instance(value: object, module: str, *names: str) -> bool:
    """isinstance, without importing a library that the caller has not."""
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in names)


def _from_array(data: Any, name: str, sample_axis: int) -> Source:
    if not is_instance(data, "dask.array", "Array"):
        try:
            values = dense_values(data)
        except ValueError as error:
            raise InputError(f"the input is not a rectangular array: {error}") from None
        if values.dtype == object and values.ndim:
            with suppress(TypeError, ValueError):
                values = values.astype(float)
        if not values.ndim and values.dtype == object:
            raise InputError(f"the input is a {type(data).__name__}; give an array, a table or a path")
        return ArraySource(values, name, sample_axis)
    # A graph that only reads a Zarr array is better read directly, where absent and changing chunks show.
    if data.name.startswith("from-zarr-") and len(data.dask.layers) == 2:
        stored = data.dask.get(f"original-{data.name}")
        if is_instance(stored, "zarr", "Array") and stored.shape == data.shape:
            return ZarrSource(stored, name, sample_axis)
    return DaskSource(data, name, sample_axis)


def _from_xarray(data: Any, options: ReadOptions) -> Source:
    from distmmf.sources.readers.datasets import choose_variable, decoded

    if hasattr(data, "data_vars"):
        shapes = {key: variable.shape for key, variable in data.data_vars.items()}
        data = data[choose_variable(shapes, options.variable, "the Dataset")]
    name = "the DataArray" if data.name is None else repr(data.name)
    axis = find_sample_axis(data.dims, options.sample_dim, name)
    if data.chunks is None and data.nbytes > IN_MEMORY_BYTES and "source" in data.encoding:
        data = data.chunk("auto")
    coords = {str(key): (coord.dims, coord.values) for key, coord in data.coords.items()}
    # xarray moves the packing out of the attributes once it has decoded it.
    return with_coordinates(
        decoded(_from_array(data.data, name, axis), data.attrs), data.dims, data.shape, axis, coords
    )
