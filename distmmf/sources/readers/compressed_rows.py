"""Sparse matrices as anndata lays them out: a group with `data`, `indices`, `indptr` and a shape."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from distmmf.errors import InputError
from distmmf.runtime import require_memory
from distmmf.runtime.memory import machine_memory
from distmmf.sources.arrays import table_shape
from distmmf.sources.protocol import Source, clip, digest, working_dtype
from distmmf.sources.readers.byte_ranges import Files
from distmmf.sources.readers.zarr_array import array_files
from distmmf.sources.readers.zarr_chunks import ChunkReader, chunk_format
from distmmf.sources.sparse import SparseRows, SparseSource, canonical, transposed
from distmmf.sources.spill import IN_MEMORY_BYTES

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_PARTS = ("data", "indices", "indptr")


def sparse_shape(group: Any) -> tuple[int, ...]:
    """The shape of the matrix that a group holds; () if it holds none."""
    shape = group.attrs.get("shape")
    return () if shape is None or not all(part in group for part in _PARTS) else tuple(map(int, shape))


def open_compressed(group: Any, name: str, sample_axis: int) -> Source:
    """A large CSR matrix in Zarr is read by the workers, in row ranges. Any other is loaded."""
    from scipy.sparse import csc_array, csr_array

    shape = table_shape(sparse_shape(group), 0, name)
    arrays = data, indices, indptr = [group[part] for part in _PARTS]
    by_columns = "csc" in str(group.attrs.get("encoding-type"))
    if data.shape != indices.shape or indptr.shape != (shape[by_columns] + 1,) or indptr[-1] != data.shape[0]:
        raise InputError(
            f"{name} is half written or damaged: its data, indices and indptr do not fit its shape"
        )
    for array in (data, indices):
        # Stored entries are nonzero, and few share a column, so no whole chunk is rightly left out.
        absent = getattr(array, "nchunks", 0) - getattr(array, "nchunks_initialized", 0)
        if (
            absent > 0
            and array.chunks[0] > 1
            and (array is data or array.shape[0] % array.chunks[0] != 1 or absent > 1)
        ):
            raise InputError(f"{name} is half written: {absent} chunks of {array.basename} are absent")
    if not (by_columns or sample_axis) and 12 * data.shape[0] > IN_MEMORY_BYTES and hasattr(data, "store"):
        (files, is_portable), formats = array_files(group), [chunk_format(array) for array in arrays]
        if files and is_portable and all(formats) and not files.url.startswith("http"):
            return StoredRows(files, formats, shape, data, name)
    require_memory(40 * data.shape[0], machine_memory(), f"reading {name}", "store it as CSR in Zarr")
    matrix = (csc_array if by_columns else csr_array)(tuple(array[...] for array in arrays), shape=shape)
    return transposed(SparseSource(matrix, name)) if sample_axis else SparseSource(matrix, name)


class StoredRows(SparseRows):
    """CSR arrays in Zarr."""

    def __init__(
        self, files: Files, formats: list[Any], shape: tuple[int, int], data: Any, name: str
    ) -> None:
        self.name, self.shape, self.nnz, self.chunks = name, shape, data.shape[0], (1, shape[1])
        self.dtype, self._files = working_dtype(data.dtype, name), files
        self._readers = {
            part: ChunkReader(Files(f"{files.url}/{part}"), form, f"{part} of {name}")
            for part, form in zip(_PARTS, formats, strict=True)
        }

    def read_sparse(self, rows: slice) -> csr_array:
        from scipy.sparse import csr_array

        rows = clip(rows, self.shape[0])
        pointers = self._read("indptr", rows.start, rows.stop + 1, np.int64)
        if (np.diff(pointers, prepend=0, append=self.nnz) < 0).any():
            raise InputError(f"{self.name} is half written or damaged: indptr falls after row {rows.start}")
        first, last = int(pointers[0]), int(pointers[-1])
        arrays = self._read("data", first, last, np.float64), self._read("indices", first, last, np.int64)
        return canonical(
            csr_array((*arrays, pointers - first), shape=(len(pointers) - 1, self.shape[1])), self.name
        )

    def fingerprint(self) -> str:
        return digest(self._files.url, sorted(self._files.listing().items()))

    def _read(self, part: str, start: int, stop: int, dtype: type) -> np.ndarray:
        values: np.ndarray = np.empty(stop - start, dtype)
        if stop > start:
            self._readers[part].fill((slice(start, stop),), values)
        return values
