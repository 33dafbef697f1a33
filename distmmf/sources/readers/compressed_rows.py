"""Sparse matrices that are stored as three arrays: the values, their indices, and where each row or column begins."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from distmmf.errors import InputError
from distmmf.runtime import require_memory
from distmmf.runtime.memory import machine_memory
from distmmf.sources.arrays import IN_MEMORY_BYTES, table_shape
from distmmf.sources.boxes import BoxReader
from distmmf.sources.protocol import Source, clip, digest, working_dtype
from distmmf.sources.readers.nodes import Node, member
from distmmf.sources.readers.zarr_array import ZarrArray
from distmmf.sources.sparse import SparseRows, SparseSource, canonical, transposed

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def open_compressed(
    group: Node,
    shape: tuple[int, ...],
    name: str,
    by_columns: bool = False,
    sample_axis: int = 0,
    keys: Sequence[str] = ("data", "indices", "indptr"),
) -> Source:
    """The workers read a large matrix that is stored by samples, in ranges of rows. Any other is loaded."""
    rows, columns = table_shape(shape, 0, name)
    stored = StoredRows(group, keys, (columns, rows) if by_columns else (rows, columns), name)
    needs_transposing = by_columns != bool(sample_axis)
    if not needs_transposing and stored.nbytes > IN_MEMORY_BYTES and stored.is_portable:
        return stored
    require_memory(40 * stored.nnz, machine_memory(), f"reading {name}", "store it as CSR in Zarr or HDF5")
    source = SparseSource(stored.read_sparse(slice(None)), name).replace(dtype=stored.dtype)
    return transposed(source) if needs_transposing else source


class StoredRows(SparseRows):
    """A CSR matrix whose arrays stay in their file or store."""

    def __init__(self, group: Node, keys: Sequence[str], shape: tuple[int, int], name: str) -> None:
        """`keys` name the values, the indices and the pointers within the group."""
        parts = [member(group, key, name).open(f"{key} of {name}") for key in keys]
        self._data, self._indices, self._pointers = data, indices, pointers = parts
        self.is_portable = all(part.is_portable for part in parts)
        self.name, self.shape, self.nnz, self.chunks = name, shape, data.shape[0], (1, shape[1])
        self.dtype, self.origin = working_dtype(data.dtype, name), data.origin
        for part in (data, indices):
            _require_written(part, is_indices=part is indices)
        fits = data.shape == indices.shape and pointers.shape == (shape[0] + 1,)
        if not fits or self.count_entries(slice(0, shape[0])) != self.nnz:
            raise InputError(
                f"{name} is half written or damaged: its values and indices do not fit its shape"
            )

    def count_entries(self, rows: slice) -> int:
        first, last = (int(self._pointers.rows(slice(row, row + 1))[0]) for row in (rows.start, rows.stop))
        return last - first

    def read_sparse(self, rows: slice) -> csr_array:
        from scipy.sparse import csr_array

        rows = clip(rows, self.shape[0])
        pointers = self._pointers.rows(slice(rows.start, rows.stop + 1)).astype(np.int64)
        if (np.diff(pointers, prepend=0, append=self.nnz) < 0).any():
            raise InputError(
                f"{self.name} is half written or damaged: its pointers fall after row {rows.start}"
            )
        entries = slice(int(pointers[0]), int(pointers[-1]))
        arrays = (
            self._data.rows(entries).astype(np.float64),
            self._indices.rows(entries),
            pointers - pointers[0],
        )
        return canonical(csr_array(arrays, shape=(len(pointers) - 1, self.shape[1])), self.name)

    def fingerprint(self) -> str:
        return digest([part.fingerprint() for part in (self._data, self._indices, self._pointers)])


def _require_written(part: BoxReader, is_indices: bool) -> None:
    """Stored values are not zero, and few entries share a column, so no whole chunk is rightly left out."""
    is_whole = not part.unwritten_values
    if isinstance(part, ZarrArray) and part.chunks[0] > 1:
        present = part.present_chunks()
        # A last chunk may hold just one index, which is zero.
        is_whole = all(present[: -1 if is_indices and part.shape[0] % part.chunks[0] == 1 else None])
    if not is_whole:
        raise InputError(f"{part.name} is half written: some of its chunks are absent")
