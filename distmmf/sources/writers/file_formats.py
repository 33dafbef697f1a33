"""Single files, written a block of rows at a time. Tasks encode the blocks, and the driver appends them."""

from __future__ import annotations

import errno
import io
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distmmf.errors import InputError
from distmmf.sources.csv_output import csv_header, csv_numbers, write_labelled_lines
from distmmf.sources.writers.template import Template
from distmmf.store.contents import to_json

Blocks = Iterable[tuple[slice, Any]]
_NEARLY_FULL_BYTES = 1 << 20


class FileFormat(NamedTuple):
    encode: Callable[[list[np.ndarray]], Any]
    """What a task makes of its rows of each variable."""
    write: Callable[[Path, Template, Blocks], None]
    """Takes the rows and the encoding of each block, in order."""


def _flat(variables: list[np.ndarray]) -> np.ndarray:
    # A copy, as the block may lie in a workspace.
    return np.array(variables[0], order="C").reshape(len(variables[0]), -1)


def _copies(variables: list[np.ndarray]) -> list[np.ndarray]:
    return [np.array(values) for values in variables]


def _lines(variables: list[np.ndarray]) -> pa.Array:
    return csv_numbers(variables[0].reshape(len(variables[0]), -1))


def _write_npy(path: Path, template: Template, blocks: Blocks) -> None:
    variable = template.variables[0]
    header = {"descr": variable.dtype.str, "fortran_order": False, "shape": variable.shape}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for _, values in blocks:
            file.write(values.astype(variable.dtype, copy=False).data)


def _write_csv(path: Path, template: Template, blocks: Blocks) -> None:
    labels, index = template.row_labels(), template.variables[0].dims[0]
    if labels is not None and labels.dtype.kind == "M":
        import pandas as pd

        labels = pd.Index(labels).astype(str).to_numpy()
    with path.open("wb") as file:
        file.write(csv_header([*([] if labels is None else [index]), *template.column_names()]))
        for rows, lines in blocks:
            write_labelled_lines(file, None if labels is None else labels[rows], lines)


def _write_parquet(path: Path, template: Template, blocks: Blocks) -> None:
    import pandas as pd

    variable, names, labels = template.variables[0], template.column_names(), template.row_labels()
    if len(set(names)) < len(names):
        raise InputError("Parquet needs a name of its own for each column; choose another format")
    index = None if labels is None else pd.Index(labels, name=variable.dims[0])
    # pandas describes the index and the attributes as it will look for them.
    first = pd.DataFrame(
        np.zeros((1, len(names)), variable.dtype), None if index is None else index[:1], names
    )
    first.attrs = variable.attrs
    first.to_parquet(sample := io.BytesIO(), index=index is not None)
    schema = pq.read_schema(sample)
    with (
        path.open("wb") as file,
        pq.ParquetWriter(file, schema, use_dictionary=False, write_page_checksum=True) as writer,
    ):
        for rows, values in blocks:
            columns = [
                *np.ascontiguousarray(values.T, variable.dtype),
                *([] if index is None else [index[rows]]),
            ]
            writer.write_table(pa.Table.from_arrays(columns, schema=schema))


def _write_netcdf(path: Path, template: Template, blocks: Blocks) -> None:
    import netCDF4

    coordinates = template.coordinate_dataset()
    for coordinate in coordinates.variables.values():
        coordinate.attrs = _netcdf_attributes(coordinate.attrs)
    try:
        coordinates.to_netcdf(path, engine="netcdf4")
        with netCDF4.Dataset(path, "a") as file:
            file.set_fill_off()
            targets = [_create_variable(file, template, index) for index in range(len(template.variables))]
            for rows, variables in blocks:
                for target, values in zip(targets, variables, strict=True):
                    target[rows] = values
    except (RuntimeError, PermissionError) as error:
        # The library reports a full disk as one of its own errors.
        if shutil.disk_usage(path.parent).free < _NEARLY_FULL_BYTES:
            raise OSError(errno.ENOSPC, "No space left on device", str(path.parent)) from error
        raise


def _create_variable(file: Any, template: Template, index: int) -> Any:
    variable = template.variables[index]
    for dim, size in zip(variable.dims, variable.shape, strict=True):
        if dim not in file.dimensions:
            file.createDimension(dim, size)
    target = file.createVariable(variable.name, variable.dtype, variable.dims, fill_value=False)
    target.setncatts(_netcdf_attributes(template.attributes(variable)))
    target.set_auto_maskandscale(False)
    return target


def _netcdf_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """NetCDF holds text, numbers and lists of either; anything else goes as JSON."""

    def is_plain(value: Any) -> bool:
        items = value if isinstance(value, list | tuple | np.ndarray) else [value]
        kinds = {np.asarray(item).dtype.kind if np.isscalar(item) else "O" for item in items}
        return kinds == {"U"} or kinds <= set("iuf")

    return {key: value if is_plain(value) else to_json(value) for key, value in attributes.items()}


FILE_FORMATS = {
    ".csv": FileFormat(_lines, _write_csv),
    ".nc": FileFormat(_copies, _write_netcdf),
    ".npy": FileFormat(_flat, _write_npy),
    ".parquet": FileFormat(_flat, _write_parquet),
}
