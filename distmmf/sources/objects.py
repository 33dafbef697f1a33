"""Objects of NumPy, SciPy, pandas, Dask, xarray, Zarr, h5py, netCDF4, AnnData and NetworkX as sources."""

from __future__ import annotations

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
from distmmf.sources.protocol import Coordinate, Source
from distmmf.sources.readers import cf
from distmmf.sources.readers.coordinates import with_layout
from distmmf.sources.readers.datasets import open_variable, read_dataset
from distmmf.sources.readers.frames import from_frame
from distmmf.sources.readers.hdf5 import Hdf5Node, read_hdf5_group
from distmmf.sources.readers.netcdf_objects import NetcdfNode
from distmmf.sources.readers.nodes import choose_variable
from distmmf.sources.readers.single_cells import ANNDATA_FRAMES
from distmmf.sources.readers.zarr_files import files_of
from distmmf.sources.readers.zarr_groups import ZarrNode
from distmmf.sources.sparse import SparseSource
from distmmf.sources.views import Decoded, Decoding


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
    folders = [str(files.url) for files, _ in map(files_of, stored) if files.is_local]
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
    for slot in ANNDATA_FRAMES.keys() - {"X"}:
        members |= {f"{slot}/{key}": value for key, value in getattr(data, slot).items() if key is not None}
    shapes = {key: value.shape for key, value in members.items() if value is not None}
    key = choose_variable(
        shapes, options.variable or ("X" if role == "table" else None), "the AnnData object"
    )
    # A sparse matrix that stays in its file is a group there.
    values = getattr(members[key], "group", members[key])
    source = open_object(values, "any", ReadOptions(allow_absent=options.allow_absent))
    names = {"obs": data.obs_names, "var": (data.raw if key == "raw/X" else data).var_names}
    rows, columns = ANNDATA_FRAMES[key.removeprefix("raw/").partition("/")[0]]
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
    variable = _with_true_range(data, name, options)
    if data.chunks is None and data.nbytes > IN_MEMORY_BYTES and "source" in data.encoding:
        variable = variable.chunk("auto")
    coords = {str(key): Coordinate.of(each) for key, each in data.coords.items()}
    # Only NetCDF has default fill values. The coordinates still show it once a variable has lost its encoding.
    encodings = [variable.encoding] if variable.encoding else [each.encoding for each in data.coords.values()]
    is_netcdf = any("dtype" in each and "filters" not in each for each in encodings)
    source = _decoded_variable(variable, name, axis, options, is_netcdf)
    return with_layout(source, data, None if data.name is None else str(data.name), axis, coords)


def _with_true_range(data: Any, name: str, options: ReadOptions) -> Any:
    """A DataArray's variable, whose valid range, if it keeps one, holds for its values.

    xarray keeps the range through arithmetic, which makes it wrong. `where` and `astype` leave it right, but drop the
    packing in whose units it is. The file that the object came from shows which has happened.
    """
    # Indexing makes a new variable, so that the user's own stays lazy.
    variable = data.variable[...].copy(deep=False)
    ends = [cf.numbers(data.attrs[key]) for key in cf.RANGE_ATTRS if key in data.attrs]
    if not ends or (options.keeps_suspects and "invalid" not in options.gap_texts):
        return variable
    files = (each.encoding.get("source") for each in (data, *data.coords.values()))
    encoding, is_unpacked = variable.encoding, data.attrs.keys().isdisjoint(cf.CODING_ATTRS)
    with (
        suppress(KeyError, OSError, StopIteration, TypeError, ValueError),
        sys.modules["xarray"].open_dataset(next(filter(None, files)), mask_and_scale=is_unpacked) as file,
    ):
        variable.encoding = encoding or file[data.name].encoding
        if "invalid" not in options.gap_texts and _has_other_values(data, file[data.name]):
            variable.attrs = {key: value for key, value in data.attrs.items() if key not in cf.RANGE_ATTRS}
            variable.encoding = encoding
            return variable
    # A range of bytes or shorts is in packed units, unless the values are still whole numbers.
    may_be_packed = not variable.encoding and is_unpacked and ends[0].itemsize <= 2
    if may_be_packed and (variable[:1] % 1 > 0).any():
        raise InputError(
            f"the valid range of {name} seems to be in packed units, and xarray has dropped the packing; copy the "
            "encoding from the variable as it was read, or open it with open_table(..., missing=()) to keep all values"
        )
    return variable


def _has_other_values(data: Any, stored: Any) -> bool:
    """Whether most of an object's first sample differs from its file's. Zeros, which scaling keeps, do not count."""
    if data.dims[0] not in stored.indexes or data.dims[0] not in data.coords:
        return False
    first = data[:1]
    theirs = stored.sel({dim: first[dim].variable for dim in stored.indexes}).variable
    own, theirs = first.values, theirs.set_dims(dict(first.sizes)).values
    is_telling = (own != 0) & (theirs != 0) & ~np.isnan(own + theirs)
    return bool(2 * (is_telling & ~np.isclose(own, theirs, rtol=1e-6, atol=0)).sum() > is_telling.sum())


def _decoded_variable(
    variable: Any, name: str, sample_axis: int, options: ReadOptions, is_netcdf: bool
) -> Source:
    """xarray moves what it has decoded from the attributes to the encoding, and drops that in arithmetic."""
    encoding = variable.encoding
    if (flag := cf.text(encoding.get("_Unsigned", ""))) != flag.lower():
        # xarray takes "True" for no flag at all.
        variable = sys.modules["xarray"].conventions.encode_cf_variable(variable)
        variable.attrs["_Unsigned"], encoding = flag, {}
    source = _from_array(variable.data, name, sample_axis)
    if "dtype" in encoding and encoding.keys() & cf.CODING_ATTRS:
        return cf.decoded(source, variable.attrs | encoding, options, is_netcdf, np.dtype(encoding["dtype"]))
    return cf.decoded(source, variable.attrs, options, is_netcdf)
