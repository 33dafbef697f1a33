"""Edge lists in text: how to know one, and which of its lines is the header."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from distmmf.errors import InputError
from distmmf.runtime.threads import read_ahead
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source
from distmmf.sources.readers.cells import end_columns, is_label, to_number
from distmmf.sources.readers.edges import EdgeList
from distmmf.sources.readers.text.delimited import DelimitedText, Row
from distmmf.sources.readers.text.parsing import Batch, Parser

_GRAPH_WORD = re.compile(r"\b(graph|edges?|nodes|bipartite)\b|fromnode|^%\W*(a?sym|bip)\b", re.IGNORECASE)

logger = logging.getLogger("distmmf")


def is_edge_list(text: DelimitedText, role: Role) -> bool:
    """Whether a text says that it lists edges or, where a graph is wanted, is too narrow to be its matrix."""
    if role in ("table", "part"):
        return False
    rows = text.head
    # A matrix may have rows called "source" and "target", but a list of edges is not square.
    if any(_names_ends(row) and not _labels_rows(row, rows) for row in rows[:4]):
        return True
    if (width := _width(rows)) < 2 or (width > 3 and (role == "any" or len(rows) <= width + 4)):
        return False
    if any(_GRAPH_WORD.search(" ".join(row.cells)) for row in text.comments):
        return len(rows) != width or not _is_symmetric(rows, width)
    if role == "matrix":
        return width <= 3 and _links_nodes(rows, width)
    return role == "graph" and width <= 3 and not (len(rows) <= width + 1 and _is_symmetric(rows, width))


def read_edges(texts: Iterable[DelimitedText], name: str, options: ReadOptions) -> Source:
    """The graph of the edges in all these texts together."""
    batches: list[Batch] = []
    for text in texts:
        parser, edges = _find_layout(text, name, options)
        batches += read_ahead(parser.parse, parser.passages())
    if len({batch.values.shape[1] for batch in batches}) != 1:
        raise InputError(f"{name} has no edges, or has weights in only some of its files")
    ids = pa.chunked_array([batch.labels[side] for side in (0, 1) for batch in batches])
    weights = np.concatenate([batch.values[:, 0] for batch in batches]) if parser.values else None
    graph = edges.graph(ids, weights, "\n".join(" ".join(row.cells) for row in text.comments))
    # Many formats begin with the numbers of nodes and edges. Read as an edge, that line has one of the highest nodes.
    line, cells = text.head[0]
    highest = map(str, np.asarray(graph.row_labels)[-2 if parser.width == 2 else -1 :])
    may_count = cells[-1] == str(len(ids) // 2 - 1) and cells[0].isdecimal() and cells[0] in highest
    if may_count and options.header is None and line == parser.first_line:
        raise text.undecided_header(text.head[0])
    return graph


def _find_layout(text: DelimitedText, name: str, options: ReadOptions) -> tuple[Parser, EdgeList]:
    rows, width = text.head, _width(text.head)
    while len(rows) > 1 and width > 1 and _is_title(rows[0], rows[1], width):
        logger.info("Line %d of %s is taken as a title", rows[0].line, text.name)
        rows = rows[1:]
    has_header = _has_header(rows, text) if options.header is None else options.header
    header, body = (rows[0].cells, rows[1:]) if has_header else (_commented_header(text, rows[0]), rows)
    if not body:
        raise InputError(f"{text.name} is empty: it has a header but no edges")
    total = max(width, Counter(len(row.cells) for row in body).most_common(1)[0][0])
    # R leaves out the name over its row numbers.
    names = ([""] * (width - len(header)) + header + [""] * total)[:total]
    # NetworkX writes each edge's attributes, even where it has none.
    is_bare = all(row.cells[-1] == "{}" for row in body) and width == total
    present = [column for column in range(width - is_bare) if column or names[0] or not header]
    edges = EdgeList(names, present, options, name)
    weights, blank = [] if edges.weight is None else [edges.weight], list(range(width, total))
    if weights == [2] and not (header or options.nodes) and all(is_label(row.cells[-1]) for row in body):
        raise edges.undecided_nodes(present)
    titles = np.array(names) if header else None
    return Parser(text, body[0].line, total, edges.ends, weights, blank, titles), edges


def _commented_header(text: DelimitedText, first: Row) -> list[str]:
    """The names in a comment such as "# source target time" just above the edges, if there is one."""
    above = [" ".join(cells).lstrip("#%").split() for line, cells in text.comments if line == first.line - 1]
    return above[0] if above and len(above[0]) == len(first.cells) and end_columns(above[0], range(3)) else []


def _width(rows: list[Row]) -> int:
    """The usual number of cells, without empty ones at the end."""
    widths = (max(place for place, cell in enumerate(row.cells) if cell) + 1 for row in reversed(rows[-12:]))
    return Counter(widths).most_common(1)[0][0]


def _names_ends(row: Row) -> bool:
    ends = end_columns(row.cells, range(3))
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
            if place > 1 and first[:2] != ["0", "1"] and all(map(str.isdecimal, first[:2])):
                raise text.undecided_header(rows[0])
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
