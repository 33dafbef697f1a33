"""Sources that keep only their nonzeros."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np

from distmmf.errors import InputError
from distmmf.jobs.job import Job
from distmmf.jobs.scratch import Scratch
from distmmf.jobs.shuffle import receive_parts, send_parts
from distmmf.sources.arrays import table_shape
from distmmf.sources.protocol import Source, clip, digest, spans, working_dtype
from distmmf.sources.staging import SENT_BYTES
from distmmf.sources.views import BlockCheck, Watched

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_PIECE_ENTRIES = 2**17
_PIECES_IN_A_STRIP = 16
_MOST_ROWS_UNQUESTIONED = 2**24


def canonical(matrix: Any, name: str) -> csr_array:
    """A checked copy in float64 CSR, with sorted indices, duplicates summed and stored zeros dropped."""
    from scipy.sparse import coo_array, csr_array

    if matrix.shape[0] > max(_MOST_ROWS_UNQUESTIONED, 100 * matrix.nnz):
        raise InputError(
            f"{name} claims {matrix.shape[0]:,} rows for only {matrix.nnz:,} entries; check its size"
        )
    # Widening comes first, or duplicates of a narrow integer type would overflow as they are summed.
    if matrix.format == "coo":
        result = coo_array((matrix.data.astype(np.float64), matrix.coords), shape=matrix.shape).tocsr()
    elif matrix.format in ("csr", "csc", "bsr"):
        try:
            arrays = matrix.data.astype(np.float64), matrix.indices.copy(), matrix.indptr.copy()
            result = type(matrix)(arrays, shape=matrix.shape)
            result.check_format(full_check=True)
        except ValueError as error:
            raise InputError(f"{name} is damaged: {error}") from None
        result = csr_array(result)
    else:
        result = csr_array(matrix, dtype=np.float64)
    result.sum_duplicates()
    result.eliminate_zeros()
    if max(result.nnz, *result.shape) < 2**31:
        result.indices = result.indices.astype(np.int32, copy=False)
        result.indptr = result.indptr.astype(np.int32, copy=False)
    return result


def undirected(adjacency: csr_array) -> csr_array:
    """Add the way back to each edge that has none."""
    back = adjacency.T.tocsr()
    if np.array_equal(back.indptr, adjacency.indptr) and np.array_equal(back.indices, adjacency.indices):
        return adjacency
    return adjacency + (back - back.multiply(adjacency.astype(bool)))


def transposed(source: Source) -> SparseSource:
    sparse = in_memory(source)
    labels = {"row_labels": sparse.column_labels, "column_labels": sparse.row_labels}
    return sparse.with_matrix(sparse.matrix.T).replace(layout=None, **labels)


class SparseRows(Source):
    """A source whose natural read is a range of sparse rows."""

    is_sparse = True
    nnz: int
    """The number of stored entries."""

    @property
    def nbytes(self) -> int:
        return 12 * self.nnz + 4 * self.shape[0]

    @abstractmethod
    def read_sparse(self, rows: slice) -> csr_array: ...

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        self.read_sparse(rows)[:, columns].astype(self.dtype, copy=False).toarray(out=out)
        return out


class SparseSource(SparseRows):
    """A SciPy sparse matrix in memory."""

    def __init__(self, matrix: Any, name: str) -> None:
        self.name, self.shape, self.chunks = name, table_shape(matrix.shape, 0, name), (1, 1)
        self.dtype = working_dtype(matrix.dtype, name)
        self.matrix = canonical(matrix, name)
        self.nnz = self.matrix.nnz

    def with_matrix(self, matrix: Any) -> SparseSource:
        """Other entries under the same name, type and labels."""
        matrix = canonical(matrix, self.name)
        return self.replace(matrix=matrix, shape=matrix.shape, nnz=matrix.nnz, is_symmetric=False)

    def read_sparse(self, rows: slice) -> csr_array:
        rows, matrix = clip(rows, self.shape[0]), self.matrix
        pointers = matrix.indptr[rows.start : rows.stop + 1]
        entries = slice(pointers[0], pointers[-1])
        arrays = matrix.data[entries].copy(), matrix.indices[entries].copy(), pointers - pointers[0]
        return _canonical_rows(*arrays, self.shape[1])

    def fingerprint(self) -> str:
        return digest(self.shape, self.dtype, self.matrix.data, self.matrix.indices, self.matrix.indptr)

    def prepare(self, job: Job) -> Source:
        if job.runner.in_process or self.nbytes <= SENT_BYTES:
            return self
        cuts = np.searchsorted(self.matrix.indptr, np.arange(0, self.nnz, _PIECE_ENTRIES))
        copy = SparseCopy(self, job, np.union1d(cuts, [0, self.shape[0]]))
        copy.write(0, self.matrix)
        return copy


class WatchedRows(Watched, SparseRows):
    """A sparse source whose rows are searched as they are read."""

    base: SparseRows

    def __init__(self, base: SparseRows, check: BlockCheck) -> None:
        super().__init__(base, check)
        self.nnz = base.nnz

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        return SparseRows.read(self, rows, columns, out)

    def read_sparse(self, rows: slice) -> csr_array:
        self._check(self.base, block := self.base.read_sparse(rows), clip(rows, self.shape[0]).start, 0)
        return block


class MirroredRows(SparseRows):
    """The symmetric matrix of a sparse upper triangle."""

    is_symmetric = True

    def __init__(self, upper: SparseRows) -> None:
        self._describe_like(upper)
        self.nnz, self._upper = 2 * upper.nnz, upper
        self._piece_rows = max(1, _PIECE_ENTRIES * self.shape[0] // max(self.nnz, 1))
        self._strips = spans(self.shape[0], _PIECES_IN_A_STRIP * self._piece_rows)

    def read_sparse(self, rows: slice) -> csr_array:
        """This reads all rows above the wanted ones too, so a job prepares a copy."""
        rows = clip(rows, self.shape[0])
        return self._joined(rows, [self._above_diagonal(strip)[:, rows] for strip in self._strips_to(rows)])

    def fingerprint(self) -> str:
        return digest("mirrored", self._upper.fingerprint())

    def prepare(self, job: Job) -> Source:
        job.require_scratch(1.5 * self.nbytes)
        copy = SparseCopy(self, job, np.r_[0 : self.shape[0] : self._piece_rows, self.shape[0]])
        folder = job.new_folder("upper")
        job.step("cut-triangle", "Cutting the triangle", self._cut, self._strips, job.scratch, folder)
        job.step("mirror", "Mirroring the triangle", self._mirror, self._strips, job.scratch, folder, copy)
        return copy

    def _strips_to(self, rows: slice) -> list[slice]:
        return [strip for strip in self._strips if strip.start < rows.stop]

    def _above_diagonal(self, rows: slice) -> csr_array:
        from scipy.sparse import tril, triu

        if tril(block := self._upper.read_sparse(rows), rows.start - 1).nnz:
            raise InputError(f"{self.name} is damaged: it should hold one triangle, but has entries in both")
        return triu(block, rows.start + 1, "csr")

    def _joined(self, rows: slice, blocks: list[csr_array]) -> csr_array:
        """Whole rows, from what each strip down to them holds in their columns."""
        from scipy.sparse import vstack

        upper = self._upper.read_sparse(rows)
        if not blocks:
            return upper
        lower = vstack(blocks, format="csr").T.tocsr()
        lower.resize(upper.shape)
        return canonical(upper + lower, self.name)

    def _cut(self, rows: slice, scratch: Scratch, folder: str) -> dict[str, np.ndarray]:
        block = self._above_diagonal(rows).tocsc()
        parts = (
            (strip.start, block[:, strip].tocoo()) for strip in self._strips if strip.start >= rows.start
        )
        send_parts(
            scratch,
            f"{folder}/{rows.start}",
            ((left, np.c_[*part.coords, part.data]) for left, part in parts),
        )
        return {}

    def _mirror(self, rows: slice, scratch: Scratch, folder: str, copy: SparseCopy) -> dict[str, np.ndarray]:
        from scipy.sparse import csr_array

        blocks, strips = [], self._strips_to(rows)
        parts = receive_parts(scratch, [f"{folder}/{strip.start}" for strip in strips], rows.start)
        for strip, part in zip(strips, parts, strict=True):
            shape = (strip.stop - strip.start, rows.stop - rows.start)
            blocks.append(csr_array((part[:, 2], part[:, :2].T.astype(np.int64)), shape))
        copy.write(rows.start, self._joined(rows, blocks))
        return {}


class SparseCopy(SparseRows):
    """A sparse matrix in scratch, with a file for the rows between each two `edges`."""

    def __init__(self, like: SparseRows, job: Job, edges: np.ndarray) -> None:
        self._describe_like(like)
        self.nnz, self.chunks, self.is_symmetric = like.nnz, (1, self.shape[1]), like.is_symmetric
        self._scratch, self._key, self._edges = job.scratch, like.fingerprint(), edges

    def write(self, top: int, rows: csr_array) -> None:
        """Store the rows from one edge to a later one."""
        for piece in range(*np.searchsorted(self._edges, [top, top + rows.shape[0]])):
            part = rows[slice(*self._edges[piece : piece + 2] - top)]
            self._scratch.write(
                self._file(piece), {key: getattr(part, key) for key in ("data", "indices", "indptr")}
            )

    def read_sparse(self, rows: slice) -> csr_array:
        from scipy.sparse import vstack

        rows = clip(rows, self.shape[0])
        first = min(int(np.searchsorted(self._edges, rows.start, "right")), len(self._edges) - 1) - 1
        stop = max(int(np.searchsorted(self._edges, rows.stop)), first + 1)
        pieces = [self._scratch.read_all(self._file(piece)) for piece in range(first, stop)]
        stacked = vstack([_canonical_rows(**piece, columns=self.shape[1]) for piece in pieces], format="csr")
        return stacked[rows.start - self._edges[first] : rows.stop - self._edges[first]]

    def fingerprint(self) -> str:
        return self._key

    def _file(self, piece: int) -> str:
        return f"input/{self._key}/{piece}"


def in_memory(source: Source) -> SparseSource:
    """Any source as a sparse matrix in this process."""
    from scipy.sparse import vstack

    if isinstance(source, SparseSource):
        return source
    height = source.shape[0] if source.is_sparse else max(source.chunks[0], 2**22 // source.shape[1])
    strips = [source.read_sparse(rows) for rows in spans(source.shape[0], height)]
    result = SparseSource(vstack(strips, format="csr"), source.name)
    result._describe_like(source)
    return result.replace(chunks=(1, 1), is_symmetric=source.is_symmetric)


def _canonical_rows(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, columns: int) -> csr_array:
    from scipy.sparse import csr_array

    rows = csr_array((data, indices, indptr), shape=(len(indptr) - 1, columns))
    rows.has_canonical_format = True
    return rows
