"""The graph reduced to a forest, in which each wavelet hangs from the partner that weighs most in it."""

from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

from distmmf.errors import InputError
from distmmf.mmf.graph.clustering import complete_forest, cut
from distmmf.mmf.result.factorization import Factorization

# Ordering the leaves of a clustering optimally takes cubic time.
OPTIMAL_ORDER_ROWS = 512


@dataclass(frozen=True, eq=False)
class Hierarchy:
    """A forest over the rows, whose roots are the core and any wavelet retired alone.

    Attributes
    ----------
    order : (m,) int64
        The rows, so arranged that each is followed by all those below it.
    parents : (m,) int64
        -1 for a root.
    sizes : (m,) int64
        The rows that each stands for: itself, and all those below it.
    """

    order: np.ndarray
    parents: np.ndarray
    sizes: np.ndarray
    _factorization: Factorization = field(repr=False)

    @property
    def positions(self) -> np.ndarray:
        """Each row's place in `order`."""
        return np.argsort(self.order)

    def linkage(self, method: str = "balanced") -> np.ndarray:
        """The rows as one binary tree, in the (m − 1, 4) form of `scipy.cluster.hierarchy.linkage`.

        The forest joins the rows into 1,024 groups, at heights that only give the order of those joins. The groups
        are then linked by the angle between their summed rows of the approximation.

        Parameters
        ----------
        method : {"balanced", "average", "ward"}
            How the groups are linked. The default joins those that are most alike, for their likeness to all
            others. The other two are SciPy's: the average gives each small, detached group a cluster of its own,
            and Ward's method prefers clusters of similar sizes.
        """
        return complete_forest(self._factorization, self.parents, method)

    def clusters(self, count: int, method: str = "balanced") -> Any:
        """Each row's cluster, when `linkage` is cut into `count`. They are numbered from 0, the largest first.

        To cluster a graph, factorize its `distmmf.diffusion`. The result is a Series if the rows have labels.
        """
        if not isinstance(count, Integral) or not 1 <= count <= len(self.order):
            raise InputError(f"The rows make from 1 to {len(self.order):,} clusters, not {count!r}.")
        numbers, labels = cut(self.linkage(method), count), self._factorization.labels
        if labels is None:
            return numbers
        import pandas as pd

        return pd.Series(numbers, labels, name="cluster")


def hierarchy(f: Factorization) -> Hierarchy:
    """Group the rows as the graph does. `matrix[np.ix_(h.order, h.order)]` shows the blocks that it found."""
    size, wavelets = f.shape[0], f.tuples[:, 0]
    weights = np.where(f.tuples >= 0, np.abs(f.rotations[:, 0]), -2)
    weights[:, 0] = -1
    heaviest = weights.argmax(axis=1)
    parents = np.full(size, -1)
    parents[wavelets] = np.where(heaviest > 0, f.tuples[np.arange(f.levels), heaviest], -1)

    children = wavelets[heaviest > 0]
    merges = list(zip(children.tolist(), parents[children].tolist(), strict=True))
    sizes, places = [1] * size, [0] * size
    for child, parent in merges:
        places[child] = sizes[parent]
        sizes[parent] += sizes[child]
    start = 0
    for root in [*f.core_indices[_similar_together(f.core)].tolist(), *wavelets[heaviest == 0].tolist()]:
        places[root], start = start, start + sizes[root]
    # A child's place was counted from its parent's, which retires later.
    for child, parent in reversed(merges):
        places[child] += places[parent]
    return Hierarchy(np.argsort(places), parents, np.array(sizes), f)


def _similar_together(core: np.ndarray) -> np.ndarray:
    """The graph says nothing of the core's rows, so they are clustered by their normalized entries."""
    from scipy.cluster.hierarchy import leaves_list, linkage
    from scipy.spatial.distance import squareform

    if len(core) < 3 or not core.any():
        return np.arange(len(core))
    strength = np.abs(core) / np.abs(core).max()
    scale = np.sqrt(np.maximum(strength.max(axis=1), np.finfo(float).tiny))
    distances = squareform(np.maximum(1 - strength / scale / scale[:, None], 0), checks=False)
    return leaves_list(linkage(distances, "average", optimal_ordering=len(core) <= OPTIMAL_ORDER_ROWS))
