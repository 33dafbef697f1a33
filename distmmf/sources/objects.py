"""Objects of NumPy, SciPy, pandas, Dask, xarray, Zarr, h5py, netCDF4, AnnData and NetworkX as sources."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from posixpath import join
from typing import Any

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.absent import check_absent_chunks, check_absent_table_chunks
from distmmf.sources.arrays import IN_MEMORY_BYTES, ArraySource, DaskSource, dense_values
from distmmf.sources.boxes import BoxSource
from distmmf.sources.labels import as_labels, find_sample_axis
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source
from distmmf.sources.readers import cf
from distmmf.sources.readers.datasets import ANNDATA_FRAMES, choose_variable, open_variable, read_dataset
from distmmf.sources.readers.frames import from_frame
from distmmf.sources.readers.hdf5 import Hdf5Node
from distmmf.sources.readers.hdf5_files import read_hdf5_group
from distmmf.sources.readers.netcdf_objects import NetcdfNode
from distmmf.sources.readers.zarr_array import location
from distmmf.sources.readers.zarr_groups import ZarrNode
from distmmf.sources.sparse import SparseSource
from distmmf.sources.views import Decoded, Decoding

_CODING = {"scale_factor", "add_offset", "_Unsigned", "_FillValue", "missing_value"}
_KEEPS_VALUES = re.compile(
    r"(original|open_dataset|xarray|getitem|concatenate|stack|rechunk|transpose|reshape)-"
)
"""The layers of a Dask graph that only read or rearrange."""


def open_object(data: Any, role: Role, options: ReadOptions) -> Source:
    if is_instance(data, "xarray", "DataArray", "Dataset"):
        options.require_use("xarray", "an xarray object")
        return _from_xarray(data, role, options)
    if is_instance(data, "zarr", "Array", "Group"):
        options.require_use("zarr", "a Zarr object")
        name = "the Zarr array" if hasattr(data, "dtype") else "the Zarr group"
        return read_dataset(ZarrNode(data), name, role, options)
    if is_instance(data, "h5py", "Dataset", "Group"):
        options.require_use("hdf5", "an h5py object")
        return _from_h5py(data, role, options)
    if is_instance(data, "netCDF4", "Dataset", "Variable"):
        options.require_use("hdf5", "a netCDF4 object")
        return _from_netcdf4(data, role, options)
    find_sample_axis(None, options.sample_dim, "the input")
    if is_instance(data, "anndata", "AnnData"):
        options.require_use("hdf5", "an AnnData object")
        return _from_anndata(data, role, options)
    if is_instance(data, "pandas", "DataFrame"):
        return from_frame(data, role, options)
    options.require_use("array", f"an object of type {type(data).__name__}")
    if hasattr(data, "as_source"):
        return data.as_source()
    if is_instance(data, "scipy.sparse", "sparray", "spmatrix"):
        return SparseSource(data, "the sparse matrix")
    if is_instance(data, "networkx", "Graph"):
        nodes = as_labels(
            np.fromiter(data, object) if any(isinstance(n, tuple) for n in data) else list(data)
        )
        graph = SparseSource(sys.modules["networkx"].to_scipy_sparse_array(data), "the graph")
        return graph.replace(row_labels=nodes, column_labels=nodes)
    if is_instance(data, "dask.dataframe", "DataFrame"):
        table = _from_dask(data.to_dask_array(lengths=True), "the DataFrame", 0)
        return table.replace(column_labels=as_labels(data.columns))
    source = _from_array(data, "the array", 0)
    if isinstance(source, DaskSource):
        _check_stores(_graph_inputs(data.dask), data.ndim, source.name, role, options)
    return source


def is_instance(value: object, module: str, *names: str) -> bool:
    """isinstance, without importing a library that the caller has not."""
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in names)


def _from_array(data: Any, name: str, sample_axis: int) -> Source:
    if is_instance(data, "dask.array", "Array"):
        return _from_dask(data, name, sample_axis)
    # NumPy would take any other object with a length apart item by item, which can take minutes.
    converters = ("__array__", "__array_interface__", "toarray")
    if not (isinstance(data, Sequence) or any(hasattr(data, each) for each in converters)):
        raise InputError(f"the input is a {type(data).__name__}; give an array, a table or a path")
    try:
        values = dense_values(data)
    except ValueError as error:
        raise InputError(f"the input is not a rectangular array: {error}") from None
    if values.dtype == object:
        with suppress(TypeError, ValueError):
            values = values.astype(float)
    return ArraySource(values, name, sample_axis)


def _from_dask(data: Any, name: str, sample_axis: int) -> Source:
    stored = list(_zarr_arrays(_graph_inputs(data.dask)))
    # A graph that only reads a Zarr array is better read directly, where absent and changing chunks show.
    is_plain = data.name.startswith("from-zarr-") and len(data.dask.layers) == 2
    if is_plain and stored and stored[0].shape == data.shape:
        return BoxSource(ZarrNode(stored[0]).open(name), sample_axis)
    folders = [folder.url for folder, _, _ in map(location, stored) if folder and folder.is_local]
    return DaskSource(data, name, sample_axis, folders)


def _graph_inputs(graph: Any) -> list[Any]:
    """The stored arrays that a Dask graph reads."""
    return [layer.get(key) for key, layer in graph.layers.items() if str(key).startswith("original-")]


def _zarr_arrays(inputs: Iterable[Any]) -> Iterator[Any]:
    """Those among the inputs, or behind xarray's wrappers."""
    for value in inputs:
        while value is not None and not is_instance(value, "zarr", "Array"):
            is_xarray = type(value).__module__.startswith("xarray.")
            value = getattr(value, "array", getattr(value, "_array", None)) if is_xarray else None
        if value is not None:
            yield value


def _check_stores(inputs: Iterable[Any], ndim: int, name: str, role: Role, options: ReadOptions) -> None:
    """Judge the absent chunks behind a lazy object, which Dask and xarray would read as the fill value."""
    for array in () if options.allow_absent else _zarr_arrays(inputs):
        if array.ndim == ndim and array.dtype.kind in "biuf":
            stored = open_variable(ZarrNode(array), f"the store behind {name}", 0, ReadOptions(missing=()))
            stored = Decoded(stored, Decoding(options.gap_numbers))
            if role != "table" and array.shape == (array.shape[0],) * 2:
                check_absent_chunks(stored)
            else:
                check_absent_table_chunks(stored, counts_gaps=False)


def _from_h5py(data: Any, role: Role, options: ReadOptions) -> Source:
    if not hasattr(data, "dtype"):
        return read_hdf5_group(Hdf5Node(data, None), "the HDF5 group", role, options)
    if data.name is None or data.file.get(data.name) != data:
        return read_dataset(Hdf5Node(data, None), "the HDF5 dataset", role, options)
    return read_dataset(
        Hdf5Node(data.file, None), "the HDF5 file", role, replace(options, variable=data.name)
    )


def _from_netcdf4(data: Any, role: Role, options: ReadOptions) -> Source:
    if is_instance(data, "netCDF4", "Variable"):
        data, options = data.group(), replace(options, variable=join(data.group().path, data.name))
        while data.parent is not None:
            data = data.parent
    return read_dataset(NetcdfNode(data), "the NetCDF file", role, options)


def _from_anndata(data: Any, role: Role, options: ReadOptions) -> Source:
    """`variable` is spelled as in a file: "X", "raw/X", "layers/counts" or "obsp/connectivities"."""
    members = {"X": data.X, "raw/X": None if data.raw is None else data.raw.X}
    for slot in ("layers", *ANNDATA_FRAMES):
        members |= {f"{slot}/{key}": value for key, value in getattr(data, slot).items() if key is not None}
    shapes = {key: value.shape for key, value in members.items() if value is not None}
    key = choose_variable(
        shapes, options.variable or ("X" if role == "table" else None), "the AnnData object"
    )
    # A sparse matrix that stays in its file is a group there.
    values = getattr(members[key], "group", members[key])
    source = open_object(values, "any", ReadOptions(allow_absent=options.allow_absent))
    names = {"obs": data.obs_names, "var": (data.raw if key == "raw/X" else data).var_names}
    rows, columns = ANNDATA_FRAMES.get(key.partition("/")[0], ("obs", "var"))
    return source.replace(
        name=f"{key!r} in the AnnData object",
        row_labels=as_labels(names[rows]),
        column_labels=as_labels(names[columns]) if columns else source.column_labels,
        has_dropped=False,
    )


def _from_xarray(data: Any, role: Role, options: ReadOptions) -> Source:
    if is_instance(data, "xarray", "Dataset"):
        shapes = {key: variable.shape for key, variable in data.data_vars.items()}
        bounds = {each.attrs.get("bounds") for each in data.variables.values()} - {options.variable}
        data = data[
            choose_variable({k: shapes[k] for k in shapes.keys() - bounds}, options.variable, "the Dataset")
        ]
    name = "the DataArray" if data.name is None else repr(data.name)
    axis = find_sample_axis(data.dims, options.sample_dim, name)
    if data.ndim > 1:
        # Any public way to the values of a lazy variable would load them.
        inputs = _graph_inputs(data.data.dask) if data.chunks else [getattr(data.variable, "_data", None)]
        _check_stores(inputs, data.ndim, name, role, options)
    trust = _trust_in_range(data, options)
    if data.chunks is None and data.nbytes > IN_MEMORY_BYTES and "source" in data.encoding:
        data = data.chunk("auto")
    # Indexing makes a new variable, so that the user's own stays lazy.
    source = _decoded_variable(data.variable[...], name, axis, trust)
    if isinstance(source, Decoded) and isinstance(source.base, DaskSource):
        source = source.base.mapped(source.decoding)
    coords = {}
    for key, each in data.coords.items():
        dates = {kind: each.encoding[kind] for kind in each.encoding.keys() & {"units", "calendar"}}
        coords[str(key)] = cf.Coordinate(each.dims, each.values, each.attrs | dates)
    variable = None if data.name is None else str(data.name)
    return cf.labelled(source, variable, data.dims, data.attrs, axis, coords, data.shape)


def _trust_in_range(data: Any, options: ReadOptions) -> cf.Trust:
    """Arithmetic keeps a valid range and drops the encoding, but a change in place keeps both."""
    has_range = "dtype" in data.encoding and data.attrs.keys() & {"valid_range", "valid_min", "valid_max"}
    trust = cf.trust_in_range(options, "usual" if has_range else "none")
    return "doubted" if trust == "usual" and not _is_as_in_file(data) else trust


def _is_as_in_file(data: Any) -> bool:
    if data.chunks:
        graph = data.data.dask
        return bool(_graph_inputs(graph)) and all(_KEEPS_VALUES.match(str(key)) for key in graph.layers)
    if not getattr(data.variable, "_in_memory", True):
        return True
    xarray, is_decoded = sys.modules["xarray"], not data.attrs.keys() & _CODING
    with (
        suppress(KeyError, OSError, TypeError, ValueError),
        xarray.open_dataset(data.encoding["source"], chunks="auto", mask_and_scale=is_decoded) as file,
    ):
        stored = file[data.name]
        places = {dim: data[dim].variable for dim in stored.indexes if dim in data.coords}
        return stored.sel(places).variable.broadcast_equals(data.variable)
    return False


def _decoded_variable(variable: Any, name: str, sample_axis: int, trust: cf.Trust) -> Source:
    """xarray moves what it has decoded from the attributes to the encoding, and drops that in arithmetic."""
    encoding = variable.encoding
    is_as_read = "dtype" in encoding
    is_netcdf = is_as_read and "filters" not in encoding
    if (flag := cf.text(encoding.get("_Unsigned", ""))) != flag.lower():
        # xarray takes "True" for no flag at all.
        variable = sys.modules["xarray"].conventions.encode_cf_variable(variable)
        variable.attrs["_Unsigned"], encoding = flag, {}
    source = _from_array(variable.data, name, sample_axis)
    if is_as_read and encoding.keys() & _CODING:
        return cf.masked(source, variable.attrs | encoding, np.dtype(encoding["dtype"]), is_netcdf, trust)
    return cf.decoded(source, variable.attrs, is_netcdf, trust)
