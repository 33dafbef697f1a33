"""Hi-C contacts in Cooler's format. cooler reads the genome's bins, and the pairs of bins are plain sparse rows.

cooler's own queries would read all earlier rows again for each strip of the matrix.
"""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.arrays import IN_MEMORY_BYTES
from distmmf.sources.protocol import Source, clip, digest
from distmmf.sources.readers.compressed_rows import StoredRows
from distmmf.sources.readers.input_file import import_extra
from distmmf.sources.readers.nodes import Node, member, members
from distmmf.sources.sparse import MirroredRows, SparseRows, SparseSource, in_memory

if TYPE_CHECKING:
    from scipy.sparse import csr_array

logger = logging.getLogger("distmmf")


def read_contacts(root: Node, name: str, variable: str | None) -> Source | None:
    """The contacts, if the file is Cooler's. `variable` is a path of a resolution, a region, and "balanced"."""
    if not (groups := _matrices(root)):
        return None
    words = [
        word for word in (variable or "").split("/") if word not in ("", "resolutions", "cells", "count")
    ]
    if not (len(groups) == 1 or (words and words[0] in groups)):
        listed = ", ".join(list(groups)[:30])
        raise InputError(f"{name} has several matrices; choose with --variable (variable=) among {listed}")
    group = groups[words.pop(0) if words and words[0] in groups else next(iter(groups))]
    if not (group.find("bins") or words):
        return _bare_pixels(group, name)
    genome = import_extra("cooler", "hic", name).Cooler(group.native)
    is_balanced = words[-1:] == ["balanced"]
    try:
        region = "/".join(words[: len(words) - is_balanced])
        bins = slice(*map(int, genome.extent(region) if region else (0, genome.shape[0])))
    except ValueError as error:
        listed = ", ".join(genome.chromnames[:30])
        raise InputError(
            f"{name} has no resolution or region {region!r} ({error}); its chromosomes are {listed}"
        ) from None
    table, weights = genome.bins()[bins], None
    if is_balanced:
        weights = _weights(group, name)[bins]
    elif "weight" in table:
        logger.info("Reading the raw counts of %s; end --variable with 'balanced' for balanced ones", name)
    pixels = StoredRows(group, ("pixels/count", "pixels/bin2_id", "indexes/bin1_offset"), genome.shape, name)
    stored = Contacts(pixels, bins, weights)
    matrix: Source = MirroredRows(stored) if genome.storage_mode == "symmetric-upper" else stored
    if matrix.nbytes <= IN_MEMORY_BYTES or not pixels.is_portable:
        matrix = in_memory(matrix)
    labels = np.array(
        list(map("{}:{}-{}".format, *(table[key].tolist() for key in ("chrom", "start", "end"))))
    )
    return matrix.replace(row_labels=labels, column_labels=labels)


def _matrices(root: Node) -> dict[str, Node]:
    """The one matrix of a .cool file, or those of an .mcool or .scool file by resolution or cell."""
    if root.find("pixels/bin2_id"):
        return {"": root}
    holder = root.find("resolutions") or root.find("cells")
    # The first .mcool files kept their resolutions at the top.
    keys = holder.names() if holder else list(filter(str.isdecimal, root.names()))
    groups = members(holder or root, sorted(keys, key=lambda key: (len(key), key)))
    return {key: group for key, group in groups.items() if group and group.find("pixels/bin2_id")}


def _bare_pixels(group: Node, name: str) -> Source:
    """A file that has only the table of pairs, which cooler does not open."""
    from scipy.sparse import coo_array

    counts, *places = (member(group, f"pixels/{key}", name).load() for key in ("count", "bin1_id", "bin2_id"))
    return in_memory(
        MirroredRows(SparseSource(coo_array((counts, places), (group.attrs["nbins"],) * 2), name))
    )


def _weights(group: Node, name: str) -> np.ndarray:
    """Each bin's balancing factor. A bin that was left out of the balancing has none, and gets a row of zeros."""
    if (column := group.find("bins/weight")) is None:
        raise InputError(f"{name} has no balancing weights; run cooler balance on it first")
    with np.errstate(divide="ignore"):
        weights = column.load() ** (-1.0 if column.attrs.get("divisive_weights") else 1.0)
    return np.where(np.isfinite(weights), weights, 0)


class Contacts(SparseRows):
    """The stored pairs within a range of bins, each multiplied by the weights of its bins if there are any."""

    def __init__(self, pixels: StoredRows, bins: slice, weights: np.ndarray | None) -> None:
        self._describe_like(pixels)
        size = bins.stop - bins.start
        self.shape, self.chunks, self.nnz = (size, size), (1, size), pixels.count_entries(bins)
        self._pixels, self._bins, self._weights = pixels, bins, weights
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
