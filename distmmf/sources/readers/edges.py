"""Edge lists from any kind of file, as the adjacency matrices of undirected graphs."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distmmf.errors import InputError
from distmmf.sources.labels import alike_but_for_case, caseless_spelling, find_column, plain_spelling
from distmmf.sources.options import ReadOptions
from distmmf.sources.protocol import Source
from distmmf.sources.readers.arrow_columns import as_vector, integers_or_text
from distmmf.sources.readers.cells import GAPS, end_columns, names_a_time, names_an_index
from distmmf.sources.sparse import SparseSource, canonical, undirected

_FRACTION = re.compile(r"-?\d*\.\d+(e[-+]?\d+)?")
_SIDE_MARK = re.compile(r"[ ._-]?[\dab]$")
_ITEM_NAME = re.compile(
    r"(item|movie|film|product|book|song|track|artist|tag|group|event|paper|article|doc|word|term|venue)",
    re.IGNORECASE,
)
_TIME_RANGES = [(3e8 * unit, 2.2e9 * unit) for unit in (1, 1e3, 1e6, 1e9)] + [(19e6, 21e6), (1900, 2100)]
"""Unix times from 1979 to 2039, in seconds down to nanoseconds; dates such as 20010131; and years."""

logger = logging.getLogger("distmmf")


class EdgeColumns(NamedTuple):
    """The positions of the nodes and weights, and what messages call each column."""

    ends: list[int]
    weight: int | None
    titles: list[str]


def choose_edge_columns(
    names: list[str] | None, count: int, present: list[int], options: ReadOptions, name: str
) -> EdgeColumns:
    """Find the nodes and the weights among the `present` ones of `count` columns."""
    options.require_use("edges", f"{name}, which is an edge list")
    titles = [(names[column] if names else "") or str(column) for column in range(count)]
    dropped = {find_column(each, names, count, name) for each in options.drop}
    if options.index_column is not None and options.index_column is not False:
        dropped.add(find_column(options.index_column, names, count, name))
    kept = [column for column in present if column not in dropped]
    weight = next((column for column in kept if titles[column].lower() == "weight"), None)
    if options.variable is not None:
        weight = find_column(options.variable, names, count, name)
    if options.nodes is None:
        ends = _find_ends(titles, [column for column in kept if column != weight], weight, name)
    else:
        ends = [find_column(each, names, count, name) for each in options.nodes]
    if len({*ends, weight}) < 3:
        raise InputError(f"the two nodes and the weights of {name} must be different columns")
    others = [column for column in kept if column not in ends]
    if weight is None and others:
        if len(others) > 1 or names_a_time(titles[others[0]]) or names_an_index(titles[others[0]]):
            raise InputError(
                f"{name} has columns beside its two nodes ({', '.join(repr(titles[each]) for each in others[:8])}); "
                "name the weights with --variable, or leave the columns out with --drop (variable=, drop=)"
            )
        weight = others[0]
    return EdgeColumns(ends, weight, titles)


def _find_ends(titles: list[str], candidates: list[int], weight: int | None, name: str) -> list[int]:
    if len(candidates) < 2:
        raise InputError(f"{name} is no edge list: each line needs two nodes")
    if named := end_columns(titles, candidates):
        return named
    stems = {column: _SIDE_MARK.sub("", titles[column].lower()) for column in candidates}
    twins = [pair for pair in combinations(candidates, 2) if stems[pair[0]] == stems[pair[1]] != ""]
    if len(twins) == 1:
        return list(twins[0])
    # Further columns of unknown meaning are harmless only where they follow the weights.
    has_room = len(candidates) == 2 or (len(candidates) == 3 if weight is None else weight < candidates[2])
    if has_room and not any(names_a_time(titles[column]) for column in candidates[:2]):
        return candidates[:2]
    raise _undecided_nodes([titles[column] for column in candidates], name)


def _undecided_nodes(titles: list[str], name: str) -> InputError:
    return InputError(
        f"the nodes of {name} may be any two of the columns {', '.join(map(repr, titles[:8]))}; "
        "name them with --nodes A B (nodes=), and any weights with --variable (variable=)"
    )


def read_typed_edges(
    names: list[str], column: Callable[[int], pa.ChunkedArray], options: ReadOptions, name: str
) -> Source:
    """The edges in a DataFrame or Parquet file, whose columns are fetched by position."""
    if options.skip_lines:
        raise InputError(f"--skip-line (skip_lines=) does not apply to the edges in {name}")
    chosen = choose_edge_columns(names, len(names), list(range(len(names))), options, name)
    heads, tails = map(column, chosen.ends)
    if not (pa.types.is_integer(heads.type) and heads.type == tails.type != pa.uint64()):
        heads, tails = heads.cast(pa.string()), tails.cast(pa.string())
    try:
        weights = (
            None if chosen.weight is None else column(chosen.weight).cast(pa.float64(), safe=False).to_numpy()
        )
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        title = repr(names[chosen.weight or 0])
        raise InputError(f"column {title} of {name} holds no weights; pass --drop {title} (drop=)") from None
    return graph_of(heads, tails, weights, chosen, options, name)


def graph_of(
    heads: pa.ChunkedArray,
    tails: pa.ChunkedArray,
    weights: np.ndarray | None,
    columns: EdgeColumns,
    options: ReadOptions,
    name: str,
    comments: str = "",
) -> Source:
    """An edge may be listed in one direction or both. Repeats count once, or add up if they have weights."""
    from scipy.sparse import coo_array

    if not len(heads):
        raise InputError(f"{name} is empty: it has no edges")
    nodes, ends = _number_nodes(pa.chunked_array(heads.chunks + tails.chunks), options.ignore_case, name)
    if not options.wants_edges and all(_FRACTION.fullmatch(str(node)) for node in nodes[:8]):
        raise InputError(
            f"{name} is not square, and {str(nodes[0])!r} is unlike a node; if it is one, pass --format edges"
        )
    if weights is not None:
        _check_weights(weights, nodes, ends, columns, options, name)
    if _has_two_kinds_of_nodes(ends, columns, comments, options, name):
        nodes, ends = _two_sides(nodes, ends)
    entries = np.ones(len(heads)) if weights is None else weights
    matrix = canonical(coo_array((entries, tuple(ends)), shape=(len(nodes), len(nodes))), name)
    if weights is None:
        matrix.data[:] = 1
    kind = "unweighted" if weights is None else "weighted"
    logger.info("%s lists %s %s edges, which are taken as undirected", name, f"{len(heads):,}", kind)
    graph = SparseSource(undirected(matrix), name)
    return graph.replace(row_labels=nodes, column_labels=nodes, has_dropped=True)


def _number_nodes(
    ends: pa.ChunkedArray, ignore_case: bool | None, name: str
) -> tuple[np.ndarray, np.ndarray]:
    """The sorted ids, and the places among them of all heads and of all tails."""
    if ends.null_count:
        raise _lacks_a_node(as_vector(pc.is_null(ends), bool), name)
    if ends.type == pa.string():
        ends = integers_or_text(ends)
    if ends.type == pa.string():
        encoded = ends.dictionary_encode().combine_chunks()
        names = np.array(_spelled_alike(encoded.dictionary.to_pylist(), ignore_case, name), str)
        nodes, places = np.unique(_as_integers(names), return_inverse=True)
        places = places[as_vector(encoded.indices, np.int32)]
        if nodes.dtype.kind == "U" and (is_gap := _gaps_among(nodes)).any():
            raise _lacks_a_node(is_gap[places], name)
    elif 0 <= (ids := as_vector(ends, np.int64)).min() <= ids.max() < 8 * len(ids):
        present = np.zeros(ids.max() + 1, bool)
        present[ids] = True
        nodes, places = np.flatnonzero(present), (np.cumsum(present) - 1)[ids]
    else:
        nodes, places = np.unique(ids, return_inverse=True)
    return nodes, places.reshape(2, -1)


def _spelled_alike(names: list[str], ignore_case: bool | None, name: str) -> list[str]:
    """One spelling for each node. Where case is ignored, the first one stands."""
    names = list(map(plain_spelling, names))
    if ignore_case is None and (twins := alike_but_for_case(names)):
        raise InputError(
            f"the nodes {twins[0]!r} and {twins[1]!r} of {name} differ only in case; pass --ignore-case if such "
            "names are one node, or --no-ignore-case (ignore_case=)"
        )
    first: dict[str, str] = {}
    return [first.setdefault(caseless_spelling(each), each) for each in names] if ignore_case else names


def _gaps_among(nodes: np.ndarray) -> np.ndarray:
    """NA may be a name among names, but among numbers it is a gap."""
    is_gap = np.isin(nodes, list(GAPS))
    return is_gap if is_gap.any() and _as_integers(nodes[~is_gap]).dtype.kind == "i" else nodes == ""


def _lacks_a_node(is_lacking: np.ndarray, name: str) -> InputError:
    return InputError(f"edge {is_lacking.reshape(2, -1).any(axis=0).argmax() + 1} of {name} lacks a node")


def _as_integers(names: np.ndarray) -> np.ndarray:
    """2 and 2.0 are one node, but 007 and 7 are two."""
    with suppress(ValueError):
        numbers = names.astype(float)
        is_whole = (np.abs(numbers) < 2**53).all() and (numbers == numbers.round()).all()
        if is_whole and not any(re.match(r"0\d+$|.*_", name) for name in names.tolist()):
            return numbers.astype(np.int64)
    return names


def _check_weights(
    weights: np.ndarray,
    nodes: np.ndarray,
    ends: np.ndarray,
    columns: EdgeColumns,
    options: ReadOptions,
    name: str,
) -> None:
    """Refuse weights that are not finite, and a column that was only guessed to hold weights and may not."""
    if not (finite := np.isfinite(weights)).all():
        pair = " to ".join(str(node) for node in nodes[ends[:, finite.argmin()]])
        raise InputError(f"the edge from {pair} in {name} has no finite weight")
    title = columns.titles[columns.weight or 0]
    if options.variable is not None or title.lower() == "weight":
        return
    # A few times may be unknown and written as zero, or lie before the others.
    lowest, highest = np.quantile(weights[:: len(weights) // 10_000 + 1], [0.25, 0.75])
    if any(start <= lowest and highest <= stop for start, stop in _TIME_RANGES):
        raise InputError(
            f"column {title!r} of {name} ({weights[0]:.15g}, …) may hold times or weights; pass --drop {title!r} "
            f"if they are times, or --variable {title!r} if they are weights (drop=, variable=)"
        )
    # In a list of contacts such as "time i j", the last two columns share their values, and the first has others.
    is_guess = options.nodes is None and not end_columns(columns.titles, columns.ends)
    if is_guess and nodes.dtype.kind == "i" and (weights % 1 == 0).all():
        heads, tails = (nodes[side] for side in _sides(ends))
        third = np.unique(weights)
        shared = np.isin(third, tails).sum()
        if 2 * shared >= max(len(third), len(tails), 6) and 4 * np.isin(heads, tails).sum() < len(heads):
            raise _undecided_nodes([columns.titles[each] for each in columns.ends] + [title], name)


def _sides(ends: np.ndarray) -> np.ndarray:
    """Which nodes are heads, and which are tails."""
    return np.array([np.bincount(side, minlength=ends.max() + 1) > 0 for side in ends])


def _has_two_kinds_of_nodes(
    ends: np.ndarray, columns: EdgeColumns, comments: str, options: ReadOptions, name: str
) -> bool:
    """Whether an id that stands in both columns means two nodes, as it may for users and items."""
    if options.bipartite is not None:
        return options.bipartite
    if re.match(r"%\W*bip\b", comments):
        return True
    kinds = {
        match and match[1].lower()
        for match in (_ITEM_NAME.match(columns.titles[end]) for end in columns.ends)
    }
    if (len(kinds) == 2 or "bipartite" in comments.lower()) and _sides(ends).all(axis=0).any():
        raise InputError(
            f"the two columns of nodes in {name} share ids, but may number two kinds of node; pass --bipartite "
            "if they do, or --no-bipartite (bipartite=)"
        )
    return False


def _two_sides(nodes: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number the heads and then the tails. Where they share ids, the labels say which side is meant."""
    sides = _sides(ends)
    if not sides.all(axis=0).any():
        return nodes, ends
    places = np.cumsum(sides).reshape(2, -1) - 1
    labels = np.char.add([["left "], ["right "]], nodes.astype(str))[sides]
    return labels, np.take_along_axis(places, ends, axis=1)
