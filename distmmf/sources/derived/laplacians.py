"""Graph Laplacians."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.absent import check_absent_chunks
from distmmf.sources.derived.gram import Gram
from distmmf.sources.derived.measured import Measured, column_blocks, row_blocks, sum_over
from distmmf.sources.derived.point_kernels import RadialKernel
from distmmf.sources.opening import open_square
from distmmf.sources.options import ReadOptions
from distmmf.sources.protocol import Source, describe_entry, shared_indices
from distmmf.sources.recipe import remembered
from distmmf.sources.sparse import SparseSource, in_memory, undirected
from distmmf.sources.staging import read_reused
from distmmf.sources.symmetry import Symmetrize, Undirected, ensure_symmetric, symmetric_sparse

if TYPE_CHECKING:
    from distmmf.jobs.job import Job

logger = logging.getLogger("distmmf")


@remembered
def laplacian(
    graph: Any, normalized: bool = False, *, symmetrize: Symmetrize = False, **options: Any
) -> Source:
    """The Laplacian D − W of a graph with weights W and degrees D. It is sparse if the graph is.

    Self-loops are ignored, and an isolated node has a row of zeros, as in `scipy.sparse.csgraph.laplacian`.

    Parameters
    ----------
    graph : path, URL or object, shape (nodes, nodes)
        An edge list, or any matrix of nonnegative weights that `open_matrix` accepts. An edge that is
        given in one direction only holds in both.
    normalized : bool
        Give D^(−1/2) (D − W) D^(−1/2).
    symmetrize : bool or {"average", "lower", "upper"}
        Where an edge's two directions differ in weight, average them or take the named triangle's, instead of
        refusing the graph.
    **options
        For `open_matrix`.

    Returns
    -------
    Source, shape (nodes, nodes)
    """
    weights = open_square(graph, "graph", ReadOptions(**options))
    check_absent_chunks(weights)
    name = f"the {'normalized ' if normalized else ''}Laplacian of {weights.name}"
    if weights.is_sparse:
        return _sparse_laplacian(in_memory(weights), normalized, symmetrize).replace(
            name=name, is_laplacian=True
        )
    return DenseLaplacian(weights, normalized, symmetrize).replace(name=name, is_laplacian=True)


def _sparse_laplacian(graph: SparseSource, normalized: bool, symmetrize: Symmetrize) -> SparseSource:
    from scipy.sparse import diags_array

    weights = graph.matrix
    heads = np.repeat(np.arange(graph.shape[0]), np.diff(weights.indptr))
    is_loop = heads == weights.indices
    if (is_bad := ~(_is_weight(weights.data) | is_loop)).any():
        first = is_bad.argmax()
        raise _bad_weight(graph, heads[first], weights.indices[first], weights.data[first])
    weights = weights.copy()
    weights.data[is_loop] = 0
    weights.eliminate_zeros()
    both_ways = undirected(weights)
    if added := both_ways.nnz - weights.nnz:
        logger.info("%s edges of %s go one way only, and are taken as undirected", f"{added:,}", graph.name)
    weights = symmetric_sparse(graph.replace(matrix=both_ways), symmetrize).matrix
    diagonal, scale = _diagonal_and_scale(weights.sum(axis=1), normalized)
    weights.data *= np.repeat(scale, np.diff(weights.indptr)) * scale[weights.indices]
    return graph.with_matrix(diags_array(diagonal, format="csr") - weights)


class DenseLaplacian(Measured):
    """One pass finds the degrees; blocks then come from those of the weights."""

    def __init__(self, weights: Source, normalized: bool, symmetrize: Symmetrize) -> None:
        if not isinstance(weights, Gram | RadialKernel):
            weights = Undirected(weights)
        super().__init__(weights, normalized, symmetrize)
        self._normalized, self._symmetrize = normalized, symmetrize

    def prepare(self, job: Job) -> Source:
        if self._is_prepared:
            return self
        if isinstance(self.base, Undirected):
            weights = ensure_symmetric(self.base.base.prepare(job), job, self._symmetrize, is_graph=True)
        else:
            weights = self.base.prepare(job)
        prepared = self.replace(base=weights, chunks=weights.chunks, is_symmetric=True, _is_prepared=True)
        prepared._measured = prepared._measure(job)
        return prepared

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        diagonal, scale = self.measured
        self.base.read(rows, columns, out)
        out *= -scale[rows, None].astype(self.dtype)
        if self._normalized:
            out *= scale[columns].astype(self.dtype)
        nodes = shared_indices(rows, columns)
        out[nodes - rows.start, nodes - columns.start] = diagonal[nodes]
        return out

    def _measure(self, job: Job | None) -> tuple[np.ndarray, np.ndarray]:
        degrees = sum_over(job, "Summing degrees", _degrees, row_blocks(self.base), self.base)
        return _diagonal_and_scale(np.concatenate(degrees), self._normalized)


def _degrees(rows: slice, graph: Source) -> list[np.ndarray]:
    degrees = np.zeros(rows.stop - rows.start)
    for columns in column_blocks(graph):
        block, nodes = read_reused(graph, rows, columns), shared_indices(rows, columns)
        block[nodes - rows.start, nodes - columns.start] = 0
        if not (is_weight := _is_weight(block)).all():
            row, column = divmod(int(is_weight.argmin()), block.shape[1])
            raise _bad_weight(graph, rows.start + row, columns.start + column, block[row, column])
        degrees += block.sum(axis=1, dtype=np.float64)
    return [degrees]


def _diagonal_and_scale(degrees: np.ndarray, normalized: bool) -> tuple[np.ndarray, np.ndarray]:
    if not normalized:
        return degrees, np.ones(len(degrees))
    return np.sign(degrees), 1 / np.sqrt(np.where(degrees > 0, degrees, 1))


def _is_weight(values: np.ndarray) -> np.ndarray:
    return (values >= 0) & (values < np.inf)


def _bad_weight(graph: Source, row: int, column: int, value: float) -> InputError:
    place = describe_entry(graph, row, column)
    return InputError(
        f"{graph.name} has the weight {value:g} at {place}; a graph's are finite and not negative"
    )
