"""A forest over the rows, completed to one binary tree that can be cut into clusters."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array

from distmmf.errors import InputError
from distmmf.mmf.result.factorization import Factorization

Joins = list[tuple[int, int]]
"""Pairs of rows that lead two groups. The first goes on to lead their union."""

METHODS = ("average", "complete", "ward")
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
    forest = list(zip(parents[children].tolist(), children.tolist(), strict=True))
    groups = _roots(size, forest)
    if forest:
        groups = _nearest_groups(f, groups)
    fine = [(parent, child) for parent, child in forest if groups[parent] == groups[child]]
    leaders: dict[int, int] = {}
    for piece in np.unique(_roots(size, fine)).tolist():
        if (leader := leaders.setdefault(groups[piece], piece)) != piece:
            fine.append((leader, piece))
    compared, others = _largest(f, groups)
    coarse = _link_groups(f, _members(groups, compared), method)
    joins, tops = list(fine), [leaders[group] for group in compared.tolist()]
    for first, second in coarse[:, :2].astype(int).tolist():
        joins.append((tops[first], tops[second]))
        tops.append(tops[first])
    joins += [(tops[-1], leaders[group]) for group in others.tolist()]
    lowest, highest = coarse[[0, -1], 2] if len(coarse) else (1.0, 1.0)
    heights = np.r_[np.linspace(0, lowest, len(fine), endpoint=False), coarse[:, 2], [highest] * len(others)]
    return _as_linkage(joins, heights)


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


def _roots(size: int, joins: Joins) -> np.ndarray:
    """The row that leads each row's group."""
    roots = list(range(size))
    for leader, other in reversed(joins):
        roots[other] = roots[leader]
    return np.array(roots)


def _as_linkage(joins: Joins, heights: np.ndarray) -> np.ndarray:
    size, lines = len(joins) + 1, []
    numbers, sizes = list(range(size)), [1] * size
    for number, ((leader, other), height) in enumerate(zip(joins, heights.tolist(), strict=True), size):
        sizes[leader] += sizes[other]
        lines.append((numbers[leader], numbers[other], height, sizes[leader]))
        numbers[leader] = number
    return np.array(lines, float).reshape(-1, 4)


def _largest(f: Factorization, groups: np.ndarray) -> list[np.ndarray]:
    """The groups to compare, and the rest: rows that retired alone, as isolated nodes do, can be too many."""
    names, sizes = np.unique(groups, return_counts=True)
    return np.split(names[np.argsort(-sizes, kind="stable")], [max(_GROUPS, f.core_size) + _GROUPS])


def _members(groups: np.ndarray, chosen: np.ndarray) -> csr_array:
    size = len(groups)
    return csr_array((np.ones(size), (groups, np.arange(size))), shape=(size, size))[chosen]


def _overlaps(f: Factorization, members: csr_array) -> Iterator[tuple[csr_array, np.ndarray]]:
    """For a few groups at a time, the inner products of the approximation's rows with each group's summed rows."""
    scale = 1 / (f.norm or 1)
    for start in range(0, members.shape[0], _COLUMNS_AT_ONCE):
        some = members[start : start + _COLUMNS_AT_ONCE]
        yield some, f @ (f @ some.T.toarray(order="C") * scale) * scale


def _lengths(squares: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum(squares, np.finfo(float).tiny))


def _nearest_groups(f: Factorization, groups: np.ndarray) -> np.ndarray:
    """Move each row to the group that it is most like. A few hang from a partner that is unlike them."""
    compared = _largest(f, groups)[0]
    nearest, best, start = groups.copy(), np.where(np.isin(groups, compared), 0.0, np.inf), 0
    for some, overlaps in _overlaps(f, _members(groups, compared)):
        overlaps /= _lengths((some @ overlaps).diagonal())
        is_better = (highest := overlaps.max(axis=1)) > best
        nearest[is_better] = compared[start + overlaps[is_better].argmax(axis=1)]
        best, start = np.maximum(best, highest), start + some.shape[0]
    return nearest


def _link_groups(f: Factorization, members: csr_array, method: str) -> np.ndarray:
    """Link groups by the angle between their summed rows of the approximation."""
    from scipy.cluster.hierarchy import linkage
    from scipy.spatial.distance import squareform

    if members.shape[0] < 2:
        return np.empty((0, 4))
    products = np.hstack([members @ overlaps for _, overlaps in _overlaps(f, members)])
    lengths = _lengths(products.diagonal())
    cosines = np.clip(products / lengths / lengths[:, None], -1, 1)
    return linkage(squareform(np.sqrt(2 - 2 * cosines), checks=False), method)
