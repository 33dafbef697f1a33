"""Send each row to a branch of related rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array

from distmmf.kernels.merge import merge_capped
from distmmf.mmf.engine.survey import Survey

GROWTH = 4
"""Clusters grow by this factor in a round. Evenly growing clusters stay compact."""


@dataclass(frozen=True)
class Routing:
    """Rows in branches, and branches in groups: one task's share."""

    rows: np.ndarray
    """All active rows, branch after branch."""
    branch_edges: np.ndarray
    """Where in `rows` each branch begins, and the last one ends."""
    group_size: int
    """The number of branches in a group."""

    @property
    def groups(self) -> range:
        return range(-(-(len(self.branch_edges) - 1) // self.group_size))

    def branches(self, group: int) -> range:
        return range(group * self.group_size, min((group + 1) * self.group_size, len(self.branch_edges) - 1))

    def members(self, branch: int) -> np.ndarray:
        return self.rows[self.branch_edges[branch] : self.branch_edges[branch + 1]]

    def span(self, group: int) -> slice:
        """Where in `rows` a group lies."""
        branches = self.branches(group)
        return slice(self.branch_edges[branches.start], self.branch_edges[branches.stop])

    @cached_property
    def branch_of(self) -> np.ndarray:
        """Each row's branch."""
        sizes, branches = np.diff(self.branch_edges), np.empty(len(self.rows), np.int32)
        branches[self.rows] = np.repeat(np.arange(len(sizes)), sizes)
        return branches

    @cached_property
    def place_of(self) -> np.ndarray:
        """Each row's place in `rows`."""
        places = np.empty_like(self.rows)
        places[self.rows] = np.arange(len(self.rows))
        return places

    def within(self, branch: int, tuples: np.ndarray) -> np.ndarray:
        """Tuples of a branch, with its rows numbered from 0."""
        return np.where(tuples < 0, -1, self.place_of[tuples] - self.branch_edges[branch])

    def without(self, rows: np.ndarray) -> Routing:
        """The other rows, in the same branches. They keep their numbers."""
        kept = np.ones(len(self.rows), bool)
        kept[self.place_of[rows]] = False
        return Routing(self.rows[kept], np.r_[0, np.cumsum(kept)][self.branch_edges], self.group_size)


def route(survey: Survey, branch_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows, branch after branch, and the branches' edges.

    The strongest entries join rows into clusters. A cluster that fills half a branch is one; the others are packed
    by their coordinates.
    """
    cluster_of = _agglomerate(survey, branch_size)
    sizes = np.bincount(cluster_of)
    branch_of = np.cumsum(sizes > branch_size // 2) - 1
    count = branch_of[-1] + 1

    # Small clusters are sorted by their strongest neighbour, so that the leaves of a graph's hub stay together.
    anchor = np.zeros(len(sizes), np.int64)
    anchor[cluster_of] = survey.neighbours[:, 0]
    loose = np.flatnonzero(sizes <= branch_size // 2)
    loose = loose[np.lexsort((anchor[loose], cluster_of[anchor[loose]]))]
    membership = csr_array((1 / sizes[cluster_of], (cluster_of, np.arange(len(cluster_of)))))[loose]
    for branch, part in enumerate(
        _bisect(membership @ _directions(survey.coordinates), sizes[loose], loose, branch_size), count
    ):
        branch_of[part] = branch
    branches = branch_of[cluster_of]
    return np.argsort(branches, kind="stable"), np.r_[0, np.cumsum(np.bincount(branches))]


def _agglomerate(survey: Survey, branch_size: int) -> np.ndarray:
    """Each row's cluster, by average linkage over the strongest entries, with no cluster above a branch's size."""
    size, norms = len(survey.squares), np.sqrt(survey.squares)
    heads, places = np.nonzero(survey.strengths)
    tails = survey.neighbours[heads, places]
    weights = survey.strengths[heads, places] / np.maximum(norms[heads] * norms[tails], 1e-300)
    cluster_of, sizes = np.arange(size), np.ones(size, np.int64)
    roots, cap = merge_capped(*survey.twins(), sizes, branch_size), 1
    while True:
        is_root = roots == np.arange(len(roots))
        if cap == branch_size and is_root.all():
            return cluster_of
        merged = (np.cumsum(is_root) - 1)[roots]
        cluster_of, heads, tails = merged[cluster_of], merged[heads], merged[tails]
        sizes, apart = np.bincount(cluster_of), heads != tails
        ends = np.minimum(heads, tails)[apart], np.maximum(heads, tails)[apart]
        links = csr_array((weights[apart], ends), shape=(len(sizes),) * 2).tocoo()
        heads, tails, weights = links.row.astype(np.int64), links.col.astype(np.int64), links.data
        order, cap = _descending(weights / (sizes[heads] * sizes[tails])), min(GROWTH * cap, branch_size)
        roots = merge_capped(heads[order], tails[order], sizes, cap)


def _descending(values: np.ndarray) -> np.ndarray:
    """A stable argsort of positive values at single precision, several times as fast as NumPy's."""
    keys = (-values.astype(np.float32).view(np.int32).astype(np.int64) << 32) | np.arange(len(values))
    return np.sort(keys) & 0xFFFFFFFF


def _directions(coordinates: np.ndarray) -> np.ndarray:
    """Unit rows, all turned to one side of their main axis, because a row and its negative make a good tuple."""
    units = coordinates / np.maximum(np.linalg.norm(coordinates, axis=1, keepdims=True), 1e-300)
    return np.where((units @ _main_axis(units) < 0)[:, None], -units, units)


def _main_axis(points: np.ndarray) -> np.ndarray:
    return np.linalg.eigh(points.T @ points)[1][:, -1]


def _bisect(
    points: np.ndarray, sizes: np.ndarray, clusters: np.ndarray, branch_size: int
) -> Iterator[np.ndarray]:
    """Cut clusters across their main axis, again and again, into sets of at most a branch's size."""
    total = sizes.sum()
    if total <= branch_size:
        yield clusters
        return
    order = np.argsort(points @ _main_axis(points - points.mean(axis=0)), kind="stable")
    parts = -(-total // branch_size)
    cut = max(1, np.searchsorted(np.cumsum(sizes[order]), total * (parts // 2) / parts, "right"))
    for first, last in pairwise((0, cut, len(order))):
        side = order[first:last]
        yield from _bisect(points[side], sizes[side], clusters[side], branch_size)
