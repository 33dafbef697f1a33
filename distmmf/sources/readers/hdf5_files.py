"""What an HDF5 file holds: Hi-C contacts, 10x's counts, or named arrays."""

from __future__ import annotations

from distmmf.errors import InputError
from distmmf.sources.labels import as_labels, find_sample_axis
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source
from distmmf.sources.readers import hic
from distmmf.sources.readers.compressed_rows import open_compressed
from distmmf.sources.readers.datasets import (
    SPARSE_PARTS,
    Node,
    choose_variable,
    member,
    members,
    read_dataset,
    sparse_parts,
)
from distmmf.sources.readers.hdf5 import Hdf5Node, open_hdf5
from distmmf.sources.readers.input_file import InputFile


def read_hdf5(file: InputFile, role: Role, options: ReadOptions) -> Source:
    with open_hdf5(file) as opened:
        return read_hdf5_group(Hdf5Node(opened, file), file.name, role, options)


def read_hdf5_group(root: Node, name: str, role: Role, options: ReadOptions) -> Source:
    if contacts := hic.matrices(root):
        find_sample_axis(None, options.sample_dim, name)
        return hic.read_contacts(contacts, name, options.variable)
    if counts := _cell_ranger_groups(root, options.variable):
        find_sample_axis(None, options.sample_dim, name)
        shapes = {
            key: tuple(member(group, "shape", name).load().tolist()[::-1]) for key, group in counts.items()
        }
        key = choose_variable(shapes, options.variable, name)
        return _read_counts(counts[key], shapes[key], name)
    return read_dataset(root, name, role, options)


def _cell_ranger_groups(root: Node, wanted: str | None) -> dict[str, Node]:
    """Cell Ranger writes one group called `matrix` or, before version 3, one for each genome."""
    groups = members(root, [wanted.strip("/")] if wanted and root.find(wanted.strip("/")) else root.names())
    return {
        key: group
        for key, group in groups.items()
        if group and len(members(group, ["barcodes", "indptr"])) == 2
    }


def _read_counts(group: Node, shape: tuple[int, ...], name: str) -> Source:
    """Cells × genes. The file holds genes × cells by columns, which is the same."""
    source = open_compressed(sparse_parts(group, SPARSE_PARTS, name), shape, False, name)
    genes = group.find("features/name") or member(group, "gene_names", name)
    cells = member(group, "barcodes", name)
    if (*cells.shape, *genes.shape) != shape:
        raise InputError(f"{name} is damaged: its barcodes and features do not fit its shape {shape}")
    return source.replace(row_labels=as_labels(cells.load()), column_labels=as_labels(genes.load()))
