"""Trees of named arrays, as Zarr, HDF5 and NetCDF hold them: which array to read, and what it means."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import inf, isnan
from posixpath import basename, dirname, join
from typing import Any

import numpy as np

from distmmf.errors import InputError, TryAgainError
from distmmf.sources.boxes import BoxReader, as_source
from distmmf.sources.labels import as_labels, find_sample_axis
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source
from distmmf.sources.readers import cf
from distmmf.sources.readers.compressed_rows import open_compressed
from distmmf.sources.readers.coordinates import Coordinate, decode_coordinate, labelled
from distmmf.sources.views import Decoded
from distmmf.store.files import concurrently

SPARSE_PARTS = ("data", "indices", "indptr")
ANNDATA_FRAMES = {
    "obsp": ("obs", "obs"),
    "varp": ("var", "var"),
    "obsm": ("obs", None),
    "varm": ("var", None),
}
"""The frames that label the rows and the columns of what AnnData keeps in these groups."""


class Node:
    """A group or an array. Nothing below it is looked at until it is asked for."""

    attrs: Mapping[str, Any] = {}
    shape: tuple[int, ...] = ()
    dtype: np.dtype | None = None
    """None for a group."""
    dims: tuple[str, ...] | None = None
    is_netcdf = False
    is_slow = False
    """Whether finding a member takes a request, so that it pays to find several at once."""

    def names(self) -> list[str]:
        """A group's members."""
        return []

    def find(self, path: str) -> Node | None:
        """What lies at a path below a group."""
        return None

    def load(self) -> np.ndarray:
        raise InputError("a group was found where an array belongs")

    def open(self, name: str) -> BoxReader:
        raise InputError(f"{name} is a group, not an array")


def choose_variable(shapes: Mapping[str, tuple[int, ...] | None], wanted: str | None, name: str) -> str:
    """The variable asked for, or else the only one with two dimensions or more. Unreadable ones have no shape."""
    candidates = [key for key, shape in shapes.items() if shape is None or len(shape) >= 2]
    if wanted is not None and wanted.strip("/") in shapes:
        return wanted.strip("/")
    if wanted is None and len(candidates) == 1:
        return candidates[0]
    if not candidates:
        raise InputError(f"{name} holds no array with rows and columns")
    listed = ", ".join(f"{key!r} {shapes[key] or '(unreadable)'}" for key in sorted(candidates)[:12])
    fault = "several arrays" if wanted is None else f"no variable {wanted!r}"
    raise InputError(f"{name} has {fault}; choose with --variable (variable=) among {listed}")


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
        source = open_compressed(sparse_parts(node, SPARSE_PARTS, name), sparse, by_columns, name, axis)
    else:
        source = open_variable(node, name, axis, options)
    if node.dims is None:
        return _with_anndata_labels(source, root, key)
    coords = dict(_coordinates(root, key, dict(zip(node.dims, node.shape, strict=True)), node.attrs))
    return labelled(source, node, basename(key) or None, axis, coords)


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


def sparse_parts(group: Node, parts: tuple[str, ...], name: str) -> list[BoxReader]:
    """The values, indices and pointers of a compressed sparse matrix, which a group holds under these names."""
    return [member(group, part, name).open(f"{part} of {name}") for part in parts]


def member(group: Node, path: str, name: str) -> Node:
    if (node := group.find(path)) is None:
        raise InputError(f"{name} is half written or damaged: it has no {path!r}")
    return node


def members(group: Node, names: list[str]) -> dict[str, Node | None]:
    """The members of these names, with None for each that is there but cannot be opened."""

    def opened(name: str) -> dict[str, Node | None]:
        try:
            return {name: node} if (node := group.find(name)) else {}
        except TryAgainError:
            raise
        except Exception:
            return {name: None}

    found = concurrently(opened, names) if group.is_slow else map(opened, names)
    return {name: node for each in found for name, node in each.items()}


def _chosen(root: Node, name: str, role: Role, wanted: str | None) -> tuple[str, Node]:
    if wanted is None and role in ("table", "part") and _is_anndata(root):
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


def _is_anndata(root: Node) -> bool:
    return len(members(root, ["X", "obs", "var"])) == 3


def _with_anndata_labels(source: Source, root: Node, key: str) -> Source:
    """AnnData names its observations and variables by the indexes of `obs` and `var`. `raw` has its own `var`."""
    # Before version 0.7, `raw` was no group, but a prefix.
    separator = "." if key.startswith("raw.") else "/"
    *home, last = key.replace("raw.", "raw/", separator == ".").split("/")
    slot = home.pop() if home and home[-1] in ("layers", *ANNDATA_FRAMES) else None
    if slot is None and last != "X":
        return source
    labels = []
    for frame, size in zip(ANNDATA_FRAMES.get(slot or "", ("obs", "var")), source.shape, strict=True):
        owner = home[:-1] if frame == "obs" and home[-1:] == ["raw"] else home
        index = _frame_index(root.find(separator.join([*owner, frame]))) if frame else None
        labels.append(as_labels(index) if index is not None and len(index) == size else None)
    return source.replace(row_labels=labels[0], column_labels=labels[1])


def _frame_index(frame: Node | None) -> np.ndarray | None:
    if frame and frame.dtype and frame.dtype.names:
        return frame.load()[frame.dtype.names[0]]
    index = frame.find(cf.text(frame.attrs["_index"])) if frame and "_index" in frame.attrs else None
    if index is None or index.dtype:
        return index.load() if index else None
    if codes := index.find("codes"):
        return member(index, "categories", "an index").load()[codes.load()]
    return member(index, "values", "an index").load()
