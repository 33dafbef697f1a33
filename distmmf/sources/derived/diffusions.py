"""Diffusion on a graph, whose entries say how near two nodes are by all short paths."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.derived.laplacians import laplacian
from distmmf.sources.protocol import Source, spans
from distmmf.sources.recipe import remembered
from distmmf.sources.staging import BLOCK_BYTES
from distmmf.sources.symmetry import Symmetrize
from distmmf.sources.views import View

_NODES_AT_ONCE = 32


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
        super().__init__(normalized_laplacian, steps)
        self.name = self.name.replace("normalized Laplacian of", f"{steps}-step diffusion on", 1)
        self._steps, self.chunks = steps, self._chunks_over(normalized_laplacian)

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        # The matrix is symmetric, so the diffusion starts from the block's shorter side.
        starts, ends, target = (rows, columns, out) if len(out) <= out.shape[1] else (columns, rows, out.T)
        size, step = self.shape[0], self._step()
        width = _NODES_AT_ONCE if self.base.is_sparse else max(1, BLOCK_BYTES // (8 * size))
        for nodes in spans(len(target), width):
            spread = np.eye(size, nodes.stop - nodes.start, -starts.start - nodes.start)
            for _ in range(self._steps):
                spread = step(spread)
            target[nodes] = spread[ends].T
        return out

    def _step(self) -> Callable[[np.ndarray], np.ndarray]:
        size, everything = self.shape[0], slice(None)
        if self.base.is_sparse:
            from scipy.sparse import eye_array

            return (eye_array(size, format="csr") - self.base.read_sparse(everything) / 2).dot
        bands = spans(size, max(self.base.chunks[0], BLOCK_BYTES // (8 * size)))
        return lambda x: x - np.concatenate([self.base.read(band, everything) @ x for band in bands]) / 2

    def _chunks_over(self, base: Source) -> tuple[int, int]:
        return 1, self.shape[1]
