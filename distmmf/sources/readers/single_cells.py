"""Tables of cells × genes, as AnnData and Cell Ranger lay them out.

The library anndata would load every member, and fail at any that it cannot. Cell Ranger's files have no library.
"""

from __future__ import annotations

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.labels import as_labels
from distmmf.sources.protocol import Source
from distmmf.sources.readers import cf
from distmmf.sources.readers.compressed_rows import open_compressed
from distmmf.sources.readers.nodes import Node, choose_variable, member, members

ANNDATA_FRAMES = {
    "X": ("obs", "var"),
    "layers": ("obs", "var"),
    "obsp": ("obs", "obs"),
    "varp": ("var", "var"),
    "obsm": ("obs", None),
    "varm": ("var", None),
}
"""The frames whose indexes label the rows and the columns of `X`, and of the members of AnnData's groups."""


def with_anndata_labels(source: Source, root: Node, key: str) -> Source:
    """A member such as `obsp/links` or `raw/X` with its labels. `raw` has its own `var`, and shares `obs`."""
    # Before version 0.7, `raw` was no group, but a prefix.
    separator = "." if key.startswith("raw.") else "/"
    *home, last = key.replace("raw.", "raw/", separator == ".").split("/")
    slot = home.pop() if home and home[-1] in ANNDATA_FRAMES else last
    labels = []
    for frame, size in zip(ANNDATA_FRAMES.get(slot, (None, None)), source.shape, strict=True):
        owner = home[:-1] if frame == "obs" and home[-1:] == ["raw"] else home
        index = _frame_index(root.find(separator.join([*owner, frame]))) if frame else None
        labels.append(as_labels(index) if index is not None and len(index) == size else None)
    return source.replace(row_labels=labels[0], column_labels=labels[1])


def _frame_index(frame: Node | None) -> np.ndarray | None:
    """It is the first field of a table, or a member that holds names, categories, or names beside a mask."""
    if frame and frame.dtype and frame.dtype.names:
        return frame.load()[frame.dtype.names[0]]
    index = frame.find(cf.text(frame.attrs["_index"])) if frame and "_index" in frame.attrs else None
    if index is None or index.dtype:
        return index.load() if index else None
    if codes := index.find("codes"):
        return member(index, "categories", "an index").load()[codes.load()]
    return member(index, "values", "an index").load()


def read_cell_ranger(root: Node, name: str, wanted: str | None) -> Source | None:
    """The counts, if the file is Cell Ranger's: one group called `matrix` or, before version 3, one for each genome."""
    found = members(root, [wanted.strip("/")] if wanted and root.find(wanted.strip("/")) else root.names())
    groups = {
        key: each for key, each in found.items() if each and each.find("barcodes") and each.find("indptr")
    }
    if not groups:
        return None
    # The file holds genes × cells by columns, which is the same as cells × genes by rows.
    shapes = {key: tuple(member(group, "shape", name).load().tolist()[::-1]) for key, group in groups.items()}
    group, shape = groups[key := choose_variable(shapes, wanted, name)], shapes[key]
    cells, genes = (
        member(group, "barcodes", name),
        group.find("features/name") or member(group, "gene_names", name),
    )
    if (*cells.shape, *genes.shape) != shape:
        raise InputError(f"{name} is damaged: its barcodes and features do not fit its shape {shape}")
    counts = open_compressed(group, shape, name)
    return counts.replace(row_labels=as_labels(cells.load()), column_labels=as_labels(genes.load()))
