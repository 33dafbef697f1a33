"""Diffusion on a graph, whose entries say how near two nodes are by all short paths."""

from __future__ import annotations

from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.derived.laplacians import laplacian
from distmmf.sources.protocol import Source, spans
from distmmf.sources.recipe import remembered
from distmmf.sources.staging import BLOCK_BYTES
from distmmf.sources.symmetry import Symmetrize
from distmmf.sources.views import View

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_NODES_AT_ONCE = 16


@remembered
def diffusion(graph: Any, steps: int = 16, *, symmetrize: Symmetrize = False, **options: Any) -> Source:
    """The lazy diffusion `(I − L/2)ᵗ` on a graph with the normalized Laplacian `L`, computed when it is read.

    The hierarchy of its factorization follows the graph's clusters, which that of the graph itself does not.

    Parameters
    ----------
    graph, symmetrize, **options
        As for `laplacian`.
    steps : int
        t. More steps join nodes that are further apart.

    Returns
    -------
    Source, shape (nodes, nodes)
        It is dense. One pass over it costs `steps` × nodes × edges operations.
    """
    if isinstance(steps, bool) or not isinstance(steps, Integral) or steps < 1:
        raise InputError(f"a diffusion takes a whole number of steps from 1 on, not {steps!r}")
    return Diffusion(laplacian(graph, normalized=True, symmetrize=symmetrize, **options), int(steps))


class Diffusion(View):
    """A row is what becomes of a unit at its node, so whole rows cost no more than parts of them."""

    is_symmetric = True

    def __init__(self, normalized_laplacian: Source, steps: int) -> None:
        from scipy.sparse.linalg import LinearOperator

        super().__init__(normalized_laplacian, steps)
        self.name = self.name.replace("normalized Laplacian of", f"{steps}-step diffusion on", 1)
        self._steps, self.chunks = steps, self._chunks_over(normalized_laplacian)
        if normalized_laplacian.is_sparse:
            # A product then costs only as much as one row.
            self.operator = LinearOperator(self.shape, self._spread, matmat=self._spread, dtype=np.float64)

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        # The matrix is symmetric, so the diffusion starts from the block's shorter side.
        starts, ends, target = (rows, columns, out) if len(out) <= out.shape[1] else (columns, rows, out.T)
        size = self.shape[0]
        width = _NODES_AT_ONCE if self.base.is_sparse else max(1, BLOCK_BYTES // (8 * size))
        for nodes in spans(len(target), width):
            units = np.eye(size, nodes.stop - nodes.start, -starts.start - nodes.start)
            target[nodes] = self._spread(units)[ends].T
        return out

    def __getstate__(self) -> dict[str, Any]:
        # Only the driver takes products, and a worker can make the walk from the base.
        return {
            name: value for name, value in super().__getstate__().items() if name not in ("operator", "_walk")
        }

    @cached_property
    def _walk(self) -> tuple[csr_array, np.ndarray, np.ndarray]:
        """`I − L/2` in an order that keeps neighbours together in cache, that order, and each node's place in it."""
        from scipy.sparse import eye_array
        from scipy.sparse.csgraph import reverse_cuthill_mckee

        walk = eye_array(self.shape[0], format="csr") - self.base.read_sparse(slice(None)) / 2
        order = reverse_cuthill_mckee(walk, symmetric_mode=True)
        return walk[order][:, order], order, np.argsort(order)

    def _spread(self, x: np.ndarray) -> np.ndarray:
        """The product with a vector, or with the columns of `x`."""
        size = len(x)
        if not self.base.is_sparse:
            bands = spans(size, max(self.base.chunks[0], BLOCK_BYTES // (8 * size)))
            for _ in range(self._steps):
                x = x - np.concatenate([self.base.read(band, slice(None)) @ x for band in bands]) / 2
            return x
        from distmmf.kernels.sparse_products import multiply_columns

        walk, order, places = self._walk
        x = np.ascontiguousarray(x.reshape(size, -1).take(order, axis=0), np.float64)
        spare = np.empty_like(x)
        for _ in range(self._steps):
            multiply_columns(walk.indptr, walk.indices, walk.data, x, spare, 0, size)
            x, spare = spare, x
        return x.take(places, axis=0)

    def _chunks_over(self, base: Source) -> tuple[int, int]:
        return 1, self.shape[1]
