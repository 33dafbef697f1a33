"""MATLAB's .mat files. SciPy loads those up to version 7. Version 7.3 is HDF5, with each array's axes reversed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import prod
from typing import IO, Any

import numpy as np

from distmmf.sources.arrays import ArraySource
from distmmf.sources.boxes import column_major
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source
from distmmf.sources.readers import cf
from distmmf.sources.readers.claims import require_room
from distmmf.sources.readers.compressed_rows import open_compressed
from distmmf.sources.readers.hdf5 import Hdf5Node, open_hdf5
from distmmf.sources.readers.input_file import InputFile
from distmmf.sources.readers.nodes import Node, choose_variable, member
from distmmf.sources.sparse import SparseSource

_NUMERIC = ("double", "single", "logical", "int", "uint", "sparse")


def read_matlab(file: InputFile, role: Role, options: ReadOptions) -> Source:
    from scipy.io.matlab import matfile_version
    from scipy.sparse import csr_array

    with file.open() as stream:
        if matfile_version(stream)[0] < 2:
            return _read_loaded(stream, file.name, options.variable)
    with open_hdf5(file) as opened:
        nodes = dict(_stored_arrays(Hdf5Node(opened, file), ""))
        shapes = {key: _stored_shape(node) for key, node in nodes.items()}
        key = _choose(shapes, options.variable, file.name)
        node, name = nodes[key], f"{key!r} in {file.name}"
        if node.dtype:
            return column_major(node.open(name))
        if not node.find("data"):
            return SparseSource(csr_array(shapes[key]), name)
        return open_compressed(node, shapes[key], name, by_columns=True, keys=("data", "ir", "jc"))


def _choose(shapes: Mapping[str, tuple[int, ...]], wanted: str | None, name: str) -> str:
    """MATLAB gives scalars and vectors two dimensions too, so those are read only on request."""
    wanted = wanted and wanted.replace("/", ".")
    matrices = {key: shape for key, shape in shapes.items() if prod(shape) > max(shape) or key == wanted}
    return choose_variable(matrices, wanted, name)


def _read_loaded(stream: IO[bytes], name: str, wanted: str | None) -> Source:
    from scipy.io import loadmat, whosmat

    def load(key: str) -> Any:
        return loadmat(stream, variable_names=[key])[key]

    listed = whosmat(stream)
    structs = [key for key, _, kind in listed if kind == "struct" and (wanted or key).startswith(key)]
    fields = {path: values for key in structs for path, values in _fields(load(key), key)}
    shapes = {key: shape for key, shape, kind in listed if kind.startswith(_NUMERIC)}
    key = _choose(shapes | {path: values.shape for path, values in fields.items()}, wanted, name)
    if any(each[0] == key and each[2] not in ("sparse", "logical") for each in listed):
        require_room(8 * prod(shapes[key]), name)
    values, name = fields[key] if key in fields else load(key), f"{key!r} in {name}"
    return ArraySource(values, name) if isinstance(values, np.ndarray) else SparseSource(values, name)


def _fields(values: Any, key: str) -> Iterator[tuple[str, Any]]:
    """The arrays of numbers within a struct, by such names as `Problem.A`."""
    if values.dtype.names and values.size == 1:
        for field in values.dtype.names:
            yield from _fields(values[field].item(), f"{key}.{field}")
    elif values.dtype.kind in "biufc":
        yield key, values


def _stored_arrays(group: Node, prefix: str) -> Iterator[tuple[str, Node]]:
    for name in group.names():
        node = member(group, name, name)
        kind = cf.text(node.attrs.get("MATLAB_class"))
        if kind == "struct":
            yield from _stored_arrays(node, f"{prefix}{name}.")
        elif kind.startswith(_NUMERIC) and not node.attrs.get("MATLAB_empty"):
            yield prefix + name, node


def _stored_shape(node: Node) -> tuple[int, ...]:
    if node.dtype:
        return node.shape[::-1]
    return int(node.attrs["MATLAB_sparse"]), member(node, "jc", "a sparse matrix").shape[0] - 1
