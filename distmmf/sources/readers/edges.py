"""Edge lists from any kind of file, as the adjacency matrices of undirected graphs."""

from __future__ import annotations

import logging
import re
from contextlib import suppress
from itertools import combinations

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
    "item|movie|film|product|book|song|track|artist|tag|group|event|paper|article|doc|word|term"
)
_TIME_RANGES = [(3e8 * unit, 2.2e9 * unit) for unit in (1, 1e3, 1e6, 1e9)] + [(19e6, 21e6), (1900, 2100)]
"""Unix times from 1979 to 2039, in seconds down to nanoseconds; dates such as 20010131; and years."""

logger = logging.getLogger("distmmf")


class EdgeList:
    """Which columns hold the nodes (`ends`) and the weights (`weight`), and the graph that their cells make."""

    def __init__(self, names: list[str], present: list[int], options: ReadOptions, name: str) -> None:
        """A column without a name has an empty one. Only those that are `present` are candidates."""
        options.require_use("edges", f"{name}, which is an edge list")
        self._options, self._name = options, name
        self._titles = titles = [each or str(column) for column, each in enumerate(names)]
        dropped = {
            find_column(each, names, len(names), name) for each in (*options.drop, *options.given_index)
        }
        kept = [column for column in present if column not in dropped]
        self.weight = next((column for column in kept if titles[column].lower() == "weight"), None)
        if options.variable is not None:
            self.weight = find_column(options.variable, names, len(names), name)
        self._weight_is_guess = self.weight is None
        given = [find_column(each, names, len(names), name) for each in options.nodes or ()]
        self.ends = given or self._find_ends([column for column in kept if column != self.weight])
        if len({*self.ends, self.weight}) < 3:
            raise InputError(f"the two nodes and the weights of {name} must be different columns")
        if self.weight is None and (others := [column for column in kept if column not in self.ends]):
            if len(others) > 1 or names_a_time(titles[others[0]]) or names_an_index(titles[others[0]]):
                raise InputError(
                    f"{name} has columns beside its two nodes ({self._listed(others)}); name the weights with "
                    "--variable, or leave the columns out with --drop (variable=, drop=)"
                )
            self.weight = others[0]

    def graph(self, ids: pa.ChunkedArray, weights: np.ndarray | None, comments: str = "") -> Source:
        """`ids` are all heads and then all tails. Repeated edges count once, or add up if they have weights."""
        from scipy.sparse import coo_array

        if not (count := len(ids) // 2):
            raise InputError(f"{self._name} is empty: it has no edges")
        nodes, ends = self._number_nodes(ids)
        if not self._options.wants_edges and all(_FRACTION.fullmatch(str(node)) for node in nodes[:8]):
            raise InputError(
                f"{self._name} is not square, and {str(nodes[0])!r} is unlike a node; if it is one, pass --format edges"
            )
        sides = np.zeros((2, len(nodes)), bool)
        sides[0, ends[0]] = sides[1, ends[1]] = True
        if weights is not None and not (finite := np.isfinite(weights)).all():
            pair = " to ".join(map(str, nodes[ends[:, finite.argmin()]]))
            raise InputError(f"the edge from {pair} in {self._name} has no finite weight")
        if weights is not None and self._weight_is_guess:
            self._refuse_other_than_weights(weights, nodes[sides[0]], nodes[sides[1]])
        if sides.all(axis=0).any() and self._has_two_kinds_of_nodes(comments):
            nodes = np.char.add([["left "], ["right "]], nodes.astype(str))[sides]
            ends = np.take_along_axis(np.cumsum(sides).reshape(2, -1) - 1, ends, axis=1)
        entries = np.ones(count) if weights is None else weights
        matrix = canonical(coo_array((entries, tuple(ends)), shape=(len(nodes), len(nodes))), self._name)
        if weights is None:
            matrix.data[:] = 1
        kind = "unweighted" if weights is None else "weighted"
        logger.info("%s lists %s %s edges, which are taken as undirected", self._name, f"{count:,}", kind)
        graph = SparseSource(undirected(matrix), self._name)
        return graph.replace(row_labels=nodes, column_labels=nodes, has_dropped=True)

    def _find_ends(self, candidates: list[int]) -> list[int]:
        if len(candidates) < 2:
            raise InputError(f"{self._name} is no edge list: each line needs two nodes")
        if named := end_columns(self._titles, candidates):
            return named
        stems = {column: _SIDE_MARK.sub("", self._titles[column].lower()) for column in candidates[:64]}
        twins = [(a, b) for a, b in combinations(stems, 2) if stems[a] == stems[b] and stems[a][:1].isalpha()]
        if len(twins) == 1:
            return list(twins[0])
        # Further columns of unknown meaning are harmless only where they follow the weights.
        has_room = len(candidates) == 2 or (
            len(candidates) == 3 if self.weight is None else self.weight < candidates[2]
        )
        if has_room and not any(names_a_time(self._titles[column]) for column in candidates[:2]):
            return candidates[:2]
        raise self.undecided_nodes(candidates)

    def _number_nodes(self, ids: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
        """The sorted nodes, and the places among them of all heads and of all tails."""
        if ids.null_count:
            raise self._lacks_a_node(as_vector(pc.is_null(ids), bool))
        if ids.type == pa.string() and (ids := integers_or_text(ids)).type == pa.string():
            encoded = ids.dictionary_encode().combine_chunks()
            names = np.array(self._spelled_alike(encoded.dictionary.to_pylist()), str)
            nodes, places = np.unique(_as_integers(names), return_inverse=True)
            places = places[as_vector(encoded.indices, np.int32)]
            if nodes.dtype.kind == "U" and (is_gap := np.isin(nodes, list(GAPS))).any():
                # NA may be a name among names, but among numbers it is a gap.
                is_gap &= (nodes == "") | (_as_integers(nodes[~is_gap]).dtype.kind == "i")
                if is_gap.any():
                    raise self._lacks_a_node(is_gap[places])
        elif 0 <= (numbers := as_vector(ids, np.int64)).min() <= numbers.max() < 8 * len(numbers):
            present = np.zeros(numbers.max() + 1, bool)
            present[numbers] = True
            nodes, places = np.flatnonzero(present), (np.cumsum(present, dtype=np.int32) - 1)[numbers]
        else:
            nodes, places = np.unique(numbers, return_inverse=True)
        return nodes, places.reshape(2, -1)

    def _spelled_alike(self, names: list[str]) -> list[str]:
        """One spelling for each node. Where case is ignored, the first one stands."""
        names, ignore_case = list(map(plain_spelling, names)), self._options.ignore_case
        if ignore_case is None and (twins := alike_but_for_case(names)):
            raise InputError(
                f"the nodes {twins[0]!r} and {twins[1]!r} of {self._name} differ only in case; pass --ignore-case if "
                "such names are one node, or --no-ignore-case (ignore_case=)"
            )
        first: dict[str, str] = {}
        return [first.setdefault(caseless_spelling(each), each) for each in names] if ignore_case else names

    def _refuse_other_than_weights(self, weights: np.ndarray, heads: np.ndarray, tails: np.ndarray) -> None:
        """A column that was only guessed to hold weights may hold times, or nodes."""
        title = repr(self._titles[self.weight or 0])
        # A few times may be unknown and written as zero, or lie before the others.
        lowest, highest = np.quantile(weights[:: len(weights) // 10_000 + 1], [0.25, 0.75])
        if any(start <= lowest and highest <= stop for start, stop in _TIME_RANGES):
            raise InputError(
                f"column {title} of {self._name} ({weights[0]:.15g}, …) may hold times or weights; pass --drop {title} "
                f"if they are times, or --variable {title} if they are weights (drop=, variable=)"
            )
        # In a list of contacts such as "time i j", the last two columns share their values, and the first has others.
        ends_are_guess = self._options.nodes is None and not end_columns(self._titles, self.ends)
        if ends_are_guess and heads.dtype.kind == "i" and 4 * np.isin(heads, tails).sum() < len(heads):
            third = np.unique(weights)
            if 2 * np.isin(third, tails).sum() >= max(len(third), len(tails), 6):
                raise self.undecided_nodes([*self.ends, self.weight or 0])

    def _has_two_kinds_of_nodes(self, comments: str) -> bool:
        """Whether an id that stands in both columns means two nodes, as it may for users and items."""
        if self._options.bipartite is not None or re.match(r"%\W*bip\b", comments):
            return self._options.bipartite is not False
        kinds = {(found := _ITEM_NAME.match(self._titles[end].lower())) and found[0] for end in self.ends}
        if len(kinds) == 2 or "bipartite" in comments.lower():
            raise InputError(
                f"the two columns of nodes in {self._name} share ids, but may number two kinds of node; "
                "pass --bipartite if they do, or --no-bipartite (bipartite=)"
            )
        return False

    def undecided_nodes(self, columns: list[int]) -> InputError:
        return InputError(
            f"the nodes of {self._name} may be any two of the columns {self._listed(columns)}; "
            "name them with --nodes A B (nodes=), and any weights with --variable (variable=)"
        )

    def _lacks_a_node(self, is_lacking: np.ndarray) -> InputError:
        return InputError(
            f"edge {is_lacking.reshape(2, -1).any(axis=0).argmax() + 1} of {self._name} lacks a node"
        )

    def _listed(self, columns: list[int]) -> str:
        return ", ".join(repr(self._titles[column]) for column in columns[:8])


def _as_integers(names: np.ndarray) -> np.ndarray:
    """2 and 2.0 are one node, but 007 and 7 are two."""
    with suppress(ValueError):
        numbers = names.astype(float)
        is_whole = (np.abs(numbers) < 2**53).all() and (numbers == numbers.round()).all()
        if is_whole and not any(re.match(r"0\d+$|.*_", name) for name in names.tolist()):
            return numbers.astype(np.int64)
    return names
