"""Objects of NumPy, Zarr, Dask, xarray, pandas, SciPy and NetworkX as sources."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.arrays import ArraySource, DaskSource, dense_values
from distmmf.sources.labels import (
    as_labels,
    find_column,
    find_sample_axis,
    require_labels,
    undecided_index,
    with_coordinates,
)
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source, working_dtype
from distmmf.sources.readers.text.cells import names_an_index
from distmmf.sources.readers.zarr_array import ZarrSource
from distmmf.sources.sparse import SparseSource
from distmmf.sources.spill import IN_MEMORY_BYTES

FIRST_CELLS = 200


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
        from distmmf.sources.readers.text.edges import frame_lists_edges, read_frame_edges

        if frame_lists_edges(data, role, options):
            return read_frame_edges(data, "the DataFrame", options)
        options.require_use("DataFrame", "a DataFrame")
        return _from_frame(data, options)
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


def frame_columns(
    names: Sequence[Any],
    kinds: list[str],
    first_cells: Callable[[int], Any],
    has_index: bool,
    options: ReadOptions,
    name: str,
) -> tuple[int | None, list[int]]:
    """The column of labels and those of values, by their names, NumPy kinds and first cells."""
    texts, labels = list(map(str, names)), None
    left_out = {find_column(each, texts, len(names), name) for each in options.drop}
    if options.index_column is not None and options.index_column is not False:
        labels = find_column(options.index_column, texts, len(names), name)
    kept = [column for column in range(len(names)) if column not in left_out and column != labels]
    others = [column for column in kept if kinds[column] not in "biuf"]
    if options.index_column is None and len(kept) > 1:
        named = [column for column in kept if kinds[column] not in "bf" and names_an_index(texts[column])]
        if not has_index and (guesses := named or (others if len(others) == 1 else [])):
            labels = guesses[0]
            require_labels(list(map(str, first_cells(labels))), texts[labels], labels == 0, name)
        if spare := [column for column in named if column != labels and column not in others]:
            raise undecided_index(texts[spare[0]], list(first_cells(spare[0])), name)
    if others := [column for column in others if column != labels]:
        listed = ", ".join(repr(texts[column]) for column in others[:5])
        raise InputError(
            f"{name} has columns that are not numbers ({listed}); leave them out with --drop (drop=)"
        )
    if not (values := [column for column in kept if column != labels]):
        raise InputError(f"{name} is empty: it has no column of numbers")
    return labels, values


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


def _from_frame(frame: Any, options: ReadOptions) -> Source:
    from pandas import RangeIndex

    name, kinds = "the DataFrame", [dtype.kind for dtype in frame.dtypes]
    if "O" in kinds:
        frame = frame.infer_objects()
        kinds = [dtype.kind for dtype in frame.dtypes]
    if "c" in kinds:
        working_dtype(np.dtype(complex), name)
    has_index = not frame.index.equals(RangeIndex(len(frame)))
    labels, values = frame_columns(
        frame.columns, kinds, lambda column: frame.iloc[:FIRST_CELLS, column], has_index, options, name
    )
    numbers = frame if len(values) == len(kinds) else frame.iloc[:, values]
    narrow = all(dtype in (np.float32, np.float16) for dtype in set(numbers.dtypes))
    source = ArraySource(numbers.to_numpy(np.float32 if narrow else np.float64, na_value=np.nan), name)
    source.has_dropped = True
    if labels is not None or has_index:
        source.row_labels = as_labels(frame.index if labels is None else frame.iloc[:, labels])
    if not numbers.columns.equals(RangeIndex(len(values))) or source.row_labels is not None:
        source.column_labels = as_labels(numbers.columns)
    return source
