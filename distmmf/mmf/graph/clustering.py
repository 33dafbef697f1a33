"""A forest over the rows, completed to one binary tree that can be cut into clusters."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array

from distmmf.errors import InputError
from distmmf.mmf.result.factorization import Factorization

Joins = list[tuple[int, int]]
"""Pairs of rows that lead two groups. The first goes on to lead their union."""

METHODS = ("balanced", "average", "ward")
_GROUPS = 1024
_COLUMNS_AT_ONCE = 32
# With this in place of zero, the smallest of unrelated clusters are joined first.
_LEAST_LIKENESS = 1e-9


def complete_forest(f: Factorization, parents: np.ndarray, method: str) -> np.ndarray:
    """SciPy's linkage matrix: the forest's fine joins, then a clustering of the groups that those leave.

    The coarsest levels cancel unlike rows as readily as alike ones, so their joins are not used.
    """
    if method not in METHODS:
        raise InputError(f"The method is {' or '.join(map(repr, METHODS))}, not {method!r}.")
    groups, fine, leaders = _fine_joins(f, parents)
    compared, others = _largest(f, groups)
    pairs, heights = _link_groups(f, _members(groups, compared), method)
    tops = [leaders[group] for group in compared.tolist()]
    coarse = [(tops[first], tops[second]) for first, second in pairs]
    root = coarse[-1][0] if coarse else tops[0]
    lowest, highest = heights[[0, -1]] if coarse else (1.0, 1.0)
    return _as_linkage(
        [*fine, *coarse, *((root, leaders[group]) for group in others.tolist())],
        np.r_[np.linspace(0, lowest, len(fine), endpoint=False), heights, [highest] * len(others)],
    )


def _fine_joins(f: Factorization, parents: np.ndarray) -> tuple[np.ndarray, Joins, dict[int, int]]:
    """Each row's group, the joins that make those groups, and the row that leads each."""
    size = f.shape[0]
    children = f.tuples[: max(0, size - _GROUPS), 0]
    children = children[parents[children] >= 0]
    forest = list(zip(parents[children].tolist(), children.tolist(), strict=True))
    groups = _roots(size, forest)
    if forest:
        groups = _nearest_groups(f, groups)
    joins = [(parent, child) for parent, child in forest if groups[parent] == groups[child]]
    # Rows that have moved cut a group into pieces, which are joined last.
    leaders: dict[int, int] = {}
    for piece in np.unique(_roots(size, joins)).tolist():
        if (leader := leaders.setdefault(groups[piece], piece)) != piece:
            joins.append((leader, piece))
    return groups, joins, leaders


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


def _link_groups(f: Factorization, members: csr_array, method: str) -> tuple[Joins, np.ndarray]:
    """Joins of groups, by the angle between their summed rows of the approximation, and the joins' rising heights."""
    if members.shape[0] < 2:
        return [], np.empty(0)
    products = np.hstack([members @ overlaps for _, overlaps in _overlaps(f, members)])
    lengths = _lengths(products.diagonal())
    cosines = np.clip((products + products.T) / np.outer(lengths, 2 * lengths), -1, 1)
    np.fill_diagonal(cosines, 1)
    if method == "balanced":
        return _balanced_joins(np.maximum(np.arcsin(cosines), _LEAST_LIKENESS), members.sum(axis=1))
    # These take a tenth of a second to import, and every job that orders rows by the hierarchy imports this file.
    from scipy.cluster.hierarchy import linkage
    from scipy.spatial.distance import squareform

    lines = linkage(squareform(np.sqrt(2 - 2 * cosines)), method)
    joins, leaders = [], list(range(len(cosines)))
    for first, second in lines[:, :2].astype(int).tolist():
        joins.append((leaders[first], leaders[second]))
        leaders.append(leaders[first])
    return joins, lines[:, 2]


def _balanced_joins(likeness: np.ndarray, sizes: np.ndarray) -> tuple[Joins, np.ndarray]:
    """Always join the two clusters whose likeness most exceeds what their total likenesses would give by chance.

    A small cluster at the edge has a small total, so it joins its neighbours early instead of being left over.
    A union is never nearer to a third than both its parts were, so any two that are each other's nearest can join.
    """
    each = likeness @ sizes
    totals = each * sizes
    excess = likeness * totals.sum() / np.outer(each, each)
    np.fill_diagonal(excess, -np.inf)
    joins: Joins = []
    heights, formed_at = [], np.zeros(len(sizes))
    # Each cluster in the chain is the nearest to the one before it.
    chain: list[int] = []
    while len(joins) < len(sizes) - 1:
        chain = chain or [0]
        last, nearest = chain[-1], int(excess[chain[-1]].argmax())
        if len(chain) < 2 or excess[last, nearest] > excess[last, chain[-2]]:
            chain.append(nearest)
            continue
        first, second = pair = sorted([chain.pop(), chain.pop()])
        formed_at[first] = max(1 / (1 + excess[first, second]), *formed_at[pair])
        joins.append((first, second))
        heights.append(formed_at[first])
        excess[first] = excess[:, first] = np.average(excess[pair], axis=0, weights=totals[pair])
        excess[second] = excess[:, second] = -np.inf
        totals[first] += totals[second]
    order = np.argsort(heights, kind="stable")
    return [joins[place] for place in order], np.array(heights)[order]
