"""Which array of a Zarr, HDF5 or NetCDF tree to read, and what it means."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf, isnan
from posixpath import basename, dirname, join

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.boxes import as_source
from distmmf.sources.labels import find_sample_axis
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Coordinate, Source
from distmmf.sources.readers import cf
from distmmf.sources.readers.compressed_rows import open_compressed
from distmmf.sources.readers.coordinates import decode_coordinate, with_layout
from distmmf.sources.readers.nodes import Node, choose_variable, member, members
from distmmf.sources.readers.single_cells import with_anndata_labels
from distmmf.sources.views import Decoded


def read_dataset(root: Node, name: str, role: Role, options: ReadOptions) -> Source:
    """One variable, decoded and labelled."""
    key, node = _chosen(root, name, role, options.variable)
    name = f"{key!r} in {name}" if key else name
    if sparse := _sparse_shape(node):
        node.shape, node.dims = (
            sparse,
            tuple(node.attrs["dimensions"]) if "dimensions" in node.attrs else None,
        )
    axis = find_sample_axis(node.dims, options.sample_dim, name)
    if sparse:
        by_columns = "csc" in cf.text(node.attrs.get("encoding-type", node.attrs.get("h5sparse_format")))
        source = open_compressed(node, sparse, name, by_columns, axis)
    else:
        source = open_variable(node, name, axis, options)
    if node.dims is None:
        return with_anndata_labels(source, root, key)
    coords = dict(_coordinates(root, key, dict(zip(node.dims, node.shape, strict=True)), node.attrs))
    return with_layout(source, node, basename(key) or None, axis, coords)


def open_variable(node: Node, name: str, sample_axis: int, options: ReadOptions) -> Source:
    """An array, decoded. Parts that were never written are refused, unless they read as gaps."""
    reader = node.open(name)
    source = cf.decoded(as_source(reader, sample_axis), node.attrs, options, node.is_netcdf)
    decode = source.decode if isinstance(source, Decoded) else float
    if not (options.allow_absent or all(isnan(decode(value)) for value in reader.unwritten_values)):
        raise InputError(
            f"{name} has the shape {node.shape}, but parts of it were never written; "
            "pass --allow-absent (allow_absent=True) if that is meant"
        )
    return source


def _chosen(root: Node, name: str, role: Role, wanted: str | None) -> tuple[str, Node]:
    if wanted is None and role in ("table", "part") and len(members(root, ["X", "obs", "var"])) == 3:
        # AnnData's table is called so.
        wanted = "X"
    if wanted and (node := root.find(wanted.strip("/"))) and (node.dtype or _sparse_shape(node)):
        return wanted.strip("/"), node
    nodes = dict(_walk(root, ""))
    auxiliary = {
        join(dirname(key), other)
        for key, node in nodes.items()
        for kind in ("bounds", "climatology", "coordinates")
        for other in cf.text(node.attrs.get(kind, "") if node else "").split()
    }
    shapes = {key: (_sparse_shape(node) or node.shape) if node else None for key, node in nodes.items()}
    key = choose_variable({key: shapes[key] for key in shapes.keys() - auxiliary}, wanted, name)
    return key, nodes[key] or member(root, key, name)


def _walk(node: Node | None, key: str) -> Iterator[tuple[str, Node | None]]:
    """The arrays of numbers and the sparse matrices in a tree, and None for each member that cannot be opened."""
    if node is None or _sparse_shape(node) or (node.dtype and node.dtype.kind in "biufc"):
        yield key, node
        return
    if node.dtype or "_index" in node.attrs:
        return
    names = node.names()
    # AnnData keeps notes of any kind in `uns`.
    names = [name for name in names if name != "uns" or not {"X", "obs"} & set(names)]
    for name, child in members(node, names).items():
        yield from _walk(child, join(key, name))


def _sparse_shape(node: Node) -> tuple[int, ...]:
    """The shape of the sparse matrix that a group holds in AnnData's layout; () if it holds none."""
    shape = None if node.dtype else node.attrs.get("shape", node.attrs.get("h5sparse_shape"))
    return () if shape is None or not node.find("indptr") else tuple(map(int, shape))


def _coordinates(
    root: Node, key: str, sizes: dict[str, int], attrs: cf.Attrs
) -> Iterator[tuple[str, Coordinate]]:
    """The variables that label a variable's dimensions, or that its attributes name."""
    named = [
        *cf.text(attrs.get("coordinates", "")).split(),
        *cf.text(attrs.get("grid_mapping", "")).split()[:1],
    ]
    for name in dict.fromkeys([*sizes, *(name.rstrip(":") for name in named)]):
        node = _nearest(root, dirname(key), name) if name != basename(key) else None
        if node is None or node.dtype is None:
            continue
        dims = (node.dims or (name, "characters"))[: len(node.shape)]
        dims = dims[:-1] if node.dtype == "S1" and len(dims) > 1 else dims
        if all(size >= sizes.get(dim, inf) for dim, size in zip(dims, node.shape, strict=False)):
            # Along an unlimited dimension, a variable may end before its coordinate does.
            values = np.asarray(node.load()[tuple(slice(sizes[dim]) for dim in dims)])
            yield basename(name), decode_coordinate(dims, values, node.attrs)


def _nearest(root: Node, group: str, name: str) -> Node | None:
    """The member of this name in a group, or else in the nearest group above it."""
    return root.find(join(group, name).strip("/")) or (
        _nearest(root, dirname(group), name) if group else None
    )
