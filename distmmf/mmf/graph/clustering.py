"""A forest over the rows, completed to one binary tree that can be cut into clusters."""

import numpy as np
from scipy.sparse import csr_array

from distmmf.errors import InputError
from distmmf.mmf.result.factorization import Factorization

METHODS = ("complete", "average", "ward")
_GROUPS = 1024
_COLUMNS_AT_ONCE = 32


def complete_forest(f: Factorization, parents: np.ndarray, method: str) -> np.ndarray:
    """SciPy's linkage matrix: the forest's fine joins, then a clustering of the groups that those leave.

    The coarsest levels cancel unlike rows as readily as alike ones, so their joins are not used.
    """
    if method not in METHODS:
        raise InputError(f"The method is {' or '.join(map(repr, METHODS))}, not {method!r}.")
    size = f.shape[0]
    children = f.tuples[: max(0, size - _GROUPS), 0]
    children = children[parents[children] >= 0]
    tree = _Tree(size)
    for child, parent in zip(children.tolist(), parents[children].tolist(), strict=True):
        tree.join(parent, child)
    roots, group_of = np.unique(tree.roots(), return_inverse=True)
    by_size = np.argsort(-np.bincount(group_of), kind="stable")
    # Rows that retired alone, as isolated nodes do, can be too many to compare. The smallest groups then join last.
    compared, others = np.split(by_size, [max(_GROUPS, f.core_size) + _GROUPS])
    coarse = _cluster_groups(f, csr_array((np.ones(size), (group_of, np.arange(size))))[compared], method)
    leaders = roots[compared].tolist()
    for first, second in coarse[:, :2].astype(int).tolist():
        tree.join(leaders[first], leaders[second])
        leaders.append(leaders[first])
    for root in roots[others].tolist():
        tree.join(leaders[-1], root)
    lowest, highest = coarse[[0, -1], 2] if len(coarse) else (1.0, 1.0)
    heights = np.r_[
        np.linspace(0, lowest, len(children), endpoint=False), coarse[:, 2], [highest] * len(others)
    ]
    return np.insert(np.array(tree.joins, float).reshape(-1, 3), 2, heights, axis=1)


def cut(linkage: np.ndarray, count: int) -> np.ndarray:
    """Each row's cluster before the last `count − 1` joins, numbered from 0 by falling size."""
    size = len(linkage) + 1
    tops = list(range(2 * size - count))
    for number, (first, second) in reversed(
        list(enumerate(linkage[: size - count, :2].astype(int).tolist()))
    ):
        tops[first] = tops[second] = tops[size + number]
    _, clusters, sizes = np.unique(tops[:size], return_inverse=True, return_counts=True)
    return np.argsort(np.argsort(-sizes, kind="stable"))[clusters]


class _Tree:
    """Joins of groups in SciPy's numbering. A group goes by the row that leads it."""

    def __init__(self, size: int) -> None:
        self.joins: list[tuple[int, int, int]] = []
        self._pairs: list[tuple[int, int]] = []
        self._numbers, self._sizes = list(range(size)), [1] * size

    def join(self, leader: int, other: int) -> None:
        self._sizes[leader] += self._sizes[other]
        self.joins.append((self._numbers[leader], self._numbers[other], self._sizes[leader]))
        self._numbers[leader] = len(self._numbers) + len(self._pairs)
        self._pairs.append((leader, other))

    def roots(self) -> list[int]:
        """The leader of each row's group."""
        roots = list(range(len(self._numbers)))
        for leader, other in reversed(self._pairs):
            roots[other] = roots[leader]
        return roots


def _cluster_groups(f: Factorization, members: csr_array, method: str) -> np.ndarray:
    """Link groups by the angle between their summed rows of the approximation."""
    from scipy.cluster.hierarchy import linkage
    from scipy.spatial.distance import squareform

    if members.shape[0] < 2:
        return np.empty((0, 4))
    scale, starts = 1 / (f.norm or 1), range(0, members.shape[0], _COLUMNS_AT_ONCE)
    strips = (members[start : start + _COLUMNS_AT_ONCE].T.toarray(order="C") for start in starts)
    products = np.hstack([members @ (f @ (f @ strip * scale)) * scale for strip in strips])
    lengths = np.sqrt(np.maximum(products.diagonal(), np.finfo(float).tiny))
    cosines = np.clip(products / lengths / lengths[:, None], -1, 1)
    return linkage(squareform(np.sqrt(2 - 2 * cosines), checks=False), method)
