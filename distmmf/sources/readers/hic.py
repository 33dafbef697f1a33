"""Hi-C contacts in Cooler's format: HDF5 tables of the genome's bins, and of the pairs of bins that met."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.arrays import IN_MEMORY_BYTES
from distmmf.sources.boxes import BoxReader, OpenArray
from distmmf.sources.labels import as_labels
from distmmf.sources.protocol import Source, clip, digest
from distmmf.sources.readers import cf
from distmmf.sources.readers.compressed_rows import StoredRows
from distmmf.sources.readers.datasets import Node, member, members, sparse_parts
from distmmf.sources.sparse import MirroredRows, SparseRows, in_memory

if TYPE_CHECKING:
    from scipy.sparse import csr_array

logger = logging.getLogger("distmmf")


def matrices(root: Node) -> dict[str, Node]:
    """The one matrix of a .cool file, or those of an .mcool or .scool file by resolution or cell; else nothing."""
    if root.find("pixels/bin2_id"):
        return {"": root}
    holder = root.find("resolutions") or root.find("cells")
    # The first .mcool files kept their resolutions at the top.
    keys = holder.names() if holder else list(filter(str.isdecimal, root.names()))
    groups = members(holder or root, sorted(keys, key=lambda key: (len(key), key)))
    return {key: group for key, group in groups.items() if group and group.find("pixels/bin2_id")}


def read_contacts(groups: dict[str, Node], name: str, variable: str | None) -> Source:
    """`variable` is a path of up to three choices: a resolution, a chromosome, and "count" or "balanced"."""
    words = [word for word in (variable or "").split("/") if word not in ("", "resolutions", "cells")]
    if words and words[0] in groups:
        group = groups[words.pop(0)]
    elif len(groups) == 1:
        (group,) = groups.values()
    else:
        listed = ", ".join(list(groups)[:30])
        raise InputError(f"{name} has several matrices; choose with --variable (variable=) among {listed}")
    is_balanced = bool(words) and words[-1] in ("count", "balanced") and words.pop() == "balanced"
    if not is_balanced and group.find("bins/weight"):
        logger.info("Reading the raw counts of %s; end --variable with 'balanced' for balanced ones", name)
    starts = group.find("bins/start")
    size = starts.shape[0] if starts else int(group.attrs["nbins"])
    bins = _chromosome_bins(group, "/".join(words), name) if words else slice(0, size)
    parts = [*sparse_parts(group, ("pixels/count", "pixels/bin2_id"), name), _pointers(group, size, name)]
    source: SparseRows = Contacts(
        StoredRows(parts, (size, size), name), bins, _weights(group, name) if is_balanced else None
    )
    if cf.text(group.attrs.get("storage-mode", "symmetric-upper")) == "symmetric-upper":
        source = MirroredRows(source)
    if source.nbytes <= IN_MEMORY_BYTES or not all(part.is_portable for part in parts):
        source = in_memory(source)
    labels = _labels(group, name)[bins] if starts else None
    return source.replace(row_labels=labels, column_labels=labels)


def _chromosomes(group: Node, name: str) -> np.ndarray:
    """The chromosome of each bin."""
    return as_labels(member(group, "chroms/name", name).load())[member(group, "bins/chrom", name).load()]


def _chromosome_bins(group: Node, wanted: str, name: str) -> slice:
    chromosomes = _chromosomes(group, name)
    if not len(found := np.flatnonzero(chromosomes == wanted)):
        listed = ", ".join(list(dict.fromkeys(chromosomes))[:30])
        raise InputError(f"{name} has no resolution or chromosome {wanted!r}; its chromosomes are {listed}")
    return slice(int(found[0]), int(found[-1]) + 1)


def _labels(group: Node, name: str) -> np.ndarray:
    ends = (member(group, f"bins/{end}", name).load().tolist() for end in ("start", "end"))
    return np.array(list(map("{}:{}-{}".format, _chromosomes(group, name).tolist(), *ends)))


def _weights(group: Node, name: str) -> np.ndarray:
    """Each bin's balancing factor. A bin that was left out of the balancing has none, and gets a row of zeros."""
    if (column := group.find("bins/weight")) is None:
        raise InputError(f"{name} has no balancing weights; run cooler balance on it first")
    with np.errstate(divide="ignore"):
        weights = column.load() ** (-1.0 if column.attrs.get("divisive_weights") else 1.0)
    return np.where(np.isfinite(weights), weights, 0)


def _pointers(group: Node, size: int, name: str) -> BoxReader:
    """Where each bin's pairs begin."""
    if index := group.find("indexes/bin1_offset"):
        return index.open(f"the index of {name}")
    first_bins = member(group, "pixels/bin1_id", name).load()
    if (first_bins[1:] < first_bins[:-1]).any():
        raise InputError(f"{name} is damaged: its pixels are not sorted")
    return OpenArray(np.searchsorted(first_bins, np.arange(size + 1)), name)


class Contacts(SparseRows):
    """The stored pairs within a range of bins, each multiplied by the weights of its bins if there are any."""

    def __init__(self, pixels: StoredRows, bins: slice, weights: np.ndarray | None) -> None:
        self._describe_like(pixels)
        size = bins.stop - bins.start
        self.shape, self.chunks, self.nnz = (size, size), (1, size), pixels.count_entries(bins)
        self._pixels, self._bins, self._weights = pixels, bins, None if weights is None else weights[bins]
        self.dtype = self.dtype if weights is None else np.dtype(np.float64)

    def read_sparse(self, rows: slice) -> csr_array:
        rows, first = clip(rows, self.shape[0]), self._bins.start
        block = self._pixels.read_sparse(slice(first + rows.start, first + rows.stop))[:, self._bins]
        if self._weights is not None:
            block.data *= np.repeat(self._weights[rows], np.diff(block.indptr)) * self._weights[block.indices]
            block.eliminate_zeros()
        return block

    def fingerprint(self) -> str:
        return digest(self._pixels.fingerprint(), self._bins, self._weights)
