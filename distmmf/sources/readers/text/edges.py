"""Edge lists, as the adjacency matrices of undirected graphs."""

from __future__ import annotations

import io
import logging
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.labels import find_column
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source
from distmmf.sources.readers.text.cells import is_label, names_a_time, names_an_index, to_number
from distmmf.sources.readers.text.delimited import Columns, DelimitedText, Row, join_labels
from distmmf.sources.sparse import SparseSource, canonical, undirected

SUFFIXES = (".cites", ".edgelist", ".edges", ".el")

_END_NAME = re.compile(r"(source|target|from|to|src|dst|dest|head|tail|node|vertex)([ ._]?(node|id|[\dab]))*")
_FRACTION = re.compile(r"-?\d*\.\d+(e[-+]?\d+)?")
_GRAPH_WORD = re.compile(r"\b(graph|edges?|nodes)\b|fromnode", re.IGNORECASE)

logger = logging.getLogger("distmmf")


def is_edge_list(text: DelimitedText, role: Role) -> bool:
    """Whether a text says that it lists edges or, where a graph is wanted, is too narrow to be its matrix."""
    if role == "table":
        return False
    rows = text.head
    # A matrix may have rows called "source" and "target", but a list of edges is not square.
    if any(_names_ends(row) and not _labels_rows(row, rows) for row in rows[:4]):
        return True
    if (width := _width(rows)) not in (2, 3):
        return False
    if any(_GRAPH_WORD.search(" ".join(row.cells)) for row in text.comments):
        return len(rows) != width or not _is_symmetric(rows, width)
    if role == "matrix":
        return _links_nodes(rows, width)
    return role == "graph" and not (len(rows) <= width + 1 and _is_symmetric(rows, width))


def read_edges(text: DelimitedText, options: ReadOptions) -> Source:
    """An edge may be listed in one direction or both. Repeats count once, or add up if they have weights."""
    from scipy.sparse import coo_array

    columns = _find_columns(text, options)
    batches = list(text.batches(columns))
    nodes, ends = _number_nodes(join_labels([batch.labels[side] for side in (0, 1) for batch in batches]))
    heads, tails = ends.reshape(2, -1)
    weights = (
        np.concatenate([batch.values[:, 0] for batch in batches]) if columns.values else np.ones(len(heads))
    )
    if nodes.dtype.kind == "U" and nodes[0] == "":
        raise InputError(f"edge {np.argmax((heads == 0) | (tails == 0)) + 1} of {text.name} lacks a node")
    if not (finite := np.isfinite(weights)).all():
        pair = " to ".join(str(nodes[end[finite.argmin()]]) for end in (heads, tails))
        raise InputError(f"the edge from {pair} in {text.name} has no finite weight")
    if options.format is None and all(_FRACTION.fullmatch(str(node)) for node in nodes[:8]):
        raise InputError(
            f"{text.name} is not square, and {str(nodes[0])!r} is unlike a node; if it is one, pass --format edges"
        )
    first = text.head[0]
    # Many formats begin with the numbers of nodes and edges.
    if (
        options.header is None
        and nodes.dtype.kind == "i"
        and first.line == columns.first_line
        and heads[0] == len(nodes) - 1
        and first.cells[-1] == str(len(heads) - 1)
    ):
        raise text.undecided_header(first)
    matrix = canonical(coo_array((weights, (heads, tails)), shape=(len(nodes), len(nodes))), text.name)
    if not columns.values:
        matrix.data[:] = 1
    kind = "weighted" if columns.values else "unweighted"
    logger.info("%s lists %s %s edges, which are taken as undirected", text.name, f"{len(heads):,}", kind)
    graph = SparseSource(undirected(matrix), text.name)
    return graph.replace(row_labels=nodes, column_labels=nodes, has_dropped=True)


def frame_lists_edges(frame: Any, role: Role, options: ReadOptions) -> bool:
    names_ends = bool(_end_columns(list(map(str, frame.columns[:3])), range(3)))
    return options.format == "edges" or (
        role == "graph" and names_ends and not frame.index.equals(frame.columns)
    )


def read_frame_edges(frame: Any, name: str, options: ReadOptions) -> Source:
    """A DataFrame is read as the text it would be saved as, so the same rules find its nodes and weights."""
    saved = frame.to_csv(index=False)
    options = replace(options, header=True, delimiter=",", decimal=".")
    return read_edges(DelimitedText(lambda: io.StringIO(saved), name, options), options)


def _find_columns(text: DelimitedText, options: ReadOptions) -> Columns:
    width = _width(text.head)
    if width < 2:
        raise InputError(f"{text.name} is no edge list: each line needs two nodes")
    rows = text.head
    while len(rows) > 1 and _is_title(rows[0], rows[1], width):
        logger.info("Line %d of %s is taken as a title", rows[0].line, text.name)
        rows = rows[1:]
    has_header = _has_header(rows, text) if options.header is None else options.header
    names, body = (rows[0].cells, rows[1:]) if has_header else (None, rows)
    if not body:
        raise InputError(f"{text.name} is empty: it has a header but no edges")
    total = max(width, Counter(len(row.cells) for row in body).most_common(1)[0][0])
    if names is not None:
        names = [""] * (width - len(names)) + names + [""] * (total - len(names))
    dropped = {find_column(each, names, total, text.name) for each in options.drop}
    if names and not names[0]:
        dropped.add(0)
    kept = [column for column in range(width) if column not in dropped]
    if all(row.cells[-1] == "{}" for row in body) and kept[-1] == total - 1:
        kept.pop()  # NetworkX writes each edge's attributes, even where it has none.
    ends = _end_columns(names or [], kept) or kept[:2]
    if len(ends) < 2:
        raise InputError(f"{text.name} is no edge list: each line needs two nodes")
    weights = _weight_column(
        [column for column in kept if column not in ends], names, total, options, text.name
    )
    return Columns(
        body[0].line, total, ends, weights, list(range(width, total)), np.array(names) if names else None
    )


def _end_columns(names: list[str], kept: Iterable[int]) -> list[int]:
    """The two columns whose names are those of an edge's ends, if there are two."""
    ends = [column for column in kept if column < len(names) and _END_NAME.fullmatch(names[column].lower())]
    return ends if len(ends) == 2 else []


def _weight_column(
    others: list[int], names: list[str] | None, total: int, options: ReadOptions, name: str
) -> list[int]:
    if options.variable is not None:
        return [find_column(options.variable, names, total, name)]
    titles = [names[column] if names else str(column) for column in others]
    if "weight" in (lowered := [title.lower() for title in titles]):
        return [others[lowered.index("weight")]]
    if len(others) > 1 or any(names_a_time(title) or names_an_index(title) for title in titles):
        raise InputError(
            f"{name} has columns beside its two nodes ({', '.join(map(repr, titles[:5]))}); "
            "name the weights with --variable, or leave the columns out with --drop (variable=, drop=)"
        )
    return others


def _width(rows: list[Row]) -> int:
    """The usual number of cells, without empty ones at the end."""
    widths = (max(place for place, cell in enumerate(row.cells) if cell) + 1 for row in reversed(rows[-12:]))
    return Counter(widths).most_common(1)[0][0]


def _names_ends(row: Row) -> bool:
    ends = _end_columns(row.cells, range(3))
    # A matrix whose columns are node1 and node2 has an empty corner.
    return bool(ends) and (
        bool(row.cells[0]) or not row.cells[ends[0]].lower().startswith(("node", "vertex"))
    )


def _labels_rows(header: Row, rows: list[Row]) -> bool:
    return {row.cells[0] for row in rows if row.line > header.line} >= set(header.cells[1:])


def _links_nodes(rows: list[Row], width: int) -> bool:
    """Whether rows that cannot be a square matrix have ids that recur on both sides, and no third id."""
    if len(rows) <= width + 2 or any(len(row.cells) < width for row in rows[1:]):
        return False
    heads, tails, *weights = zip(*(row.cells[:width] for row in rows[1:]), strict=True)
    are_names = all(map(is_label, heads + tails))
    are_numbers = all(map(str.isdecimal, heads + tails)) and not any(
        all(map(str.isdecimal, w)) for w in weights
    )
    return (are_names or are_numbers) and not set(heads).isdisjoint(tails)


def _is_title(row: Row, following: Row, width: int) -> bool:
    filled = sum(map(bool, row.cells))
    stands_apart = following.line > row.line + 1 and filled != width
    return is_label(row.cells[0]) and not _names_ends(row) and (filled == 1 or stands_apart)


def _has_header(rows: list[Row], text: DelimitedText) -> bool:
    first, *body = (row.cells for row in rows)
    if first in (["", "0", "1"], ["", "0", "1", "2"]):
        return True
    if _names_ends(rows[0]) and not any(set(first[:2]) & set(cells[:2]) for cells in body):
        return True
    for place, cell in enumerate(first):
        if is_label(cell) and body and not any(is_label("".join(cells[place : place + 1])) for cells in body):
            if place < 2 and not all(map(is_label, filter(None, first))):
                raise InputError(
                    f"line {rows[0].line} of {text.name}: {cell[:40]!r} is not a node number like the others"
                )
            return True
    counts = Counter(cell for cells in (first, *body) for cell in cells[:2])
    lone = [all(counts[cell] == 1 for cell in cells[:2]) for cells in (first, *body)]
    stands_apart = lone[0] and len(body) > 2 and sum(lone) < len(lone) / 2
    # pandas numbers unnamed columns.
    is_numbering = first in (["0", "1"], ["0", "1", "2"])
    if (is_numbering and (text.delimiter == "," or stands_apart)) or (
        stands_apart and len(first) == 2 and is_label(first[0])
    ):
        raise text.undecided_header(rows[0])
    return False


def _is_symmetric(rows: list[Row], width: int) -> bool:
    """Whether a few rows are a small symmetric matrix, with or without labels."""
    size = width - (not rows[0].cells[0])
    block = [[to_number(cell, ".") for cell in row.cells[width - size : width]] for row in rows[-size:]]
    if len(block) != size or any(len(row) != size or None in row for row in block):
        return False
    has_header = len(rows) > size and any(is_label(cell) or not cell for cell in rows[0].cells)
    return len(rows) == size + has_header and block == [list(column) for column in zip(*block, strict=True)]


def _number_nodes(ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted ids, and each end's place among them."""
    if ends.dtype.kind == "i" and 0 <= ends.min() <= ends.max() < 8 * len(ends):
        present = np.zeros(ends.max() + 1, bool)
        present[ends] = True
        return np.flatnonzero(present), (np.cumsum(present) - 1)[ends]
    nodes, places = np.unique(ends, return_inverse=True)
    # 2 and 2.0 are one node, but 007 and 7 are two.
    if nodes.dtype.kind == "U" and not all(node.isascii() and node.isdigit() for node in nodes.tolist()):
        with suppress(ValueError):
            numbers = nodes.astype(float)
            if (
                "_" not in "".join(nodes)
                and (np.abs(numbers) < 2**53).all()
                and (numbers == numbers.round()).all()
            ):
                return _number_nodes(numbers.astype(np.int64)[places])
    return nodes, places
