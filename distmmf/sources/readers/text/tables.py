"""Tables and matrices in delimited text."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from distmmf.errors import InputError
from distmmf.sources.arrays import IN_MEMORY_BYTES, ArraySource
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source, digest
from distmmf.sources.readers.arrow_columns import column_labels, integers_or_text, text_labels
from distmmf.sources.readers.input_file import InputFile
from distmmf.sources.readers.odd_rows import ends_with_totals, refuse_odd_labels
from distmmf.sources.readers.text.delimited import DelimitedText, Passage, Place
from distmmf.sources.readers.text.edge_lists import is_edge_list, read_edges
from distmmf.sources.readers.text.layout import find_layout
from distmmf.sources.readers.text.parsing import Batch, Parser
from distmmf.sources.readers.text.triangles import ids_beside, read_triangle
from distmmf.sources.streams import Stream, Streamed, read_ahead


def read_text(file: InputFile, role: Role, options: ReadOptions) -> Source:
    text = DelimitedText.in_file(file, options)
    is_for_workers = role == "part" or file.place.mark().size > IN_MEMORY_BYTES
    return read_rows(text, file, role, options, room=0 if is_for_workers else IN_MEMORY_BYTES)


def read_rows(text: DelimitedText, file: InputFile, role: Role, options: ReadOptions, room: float) -> Source:
    """Whatever a text or sheet holds: edges, a triangle, or a table, which is loaded if it fits in `room` bytes."""
    if not options.wants_edges and (triangle := read_triangle(text, file, options)):
        return triangle
    if options.wants_edges or (options.format is None and is_edge_list(text, role)):
        return read_edges([text], text.name, options)
    options.require_use("table", f"{text.name}, which is no edge list or triangle")
    parser, is_matrix = find_layout(text, role, options), role in ("matrix", "graph")
    places, batches, last_rows = _scan(parser, room)
    tops = np.cumsum([0, *(len(batch.values) for batch in batches)])
    cells = pa.chunked_array([batch.labels[0] for batch in batches]) if parser.labels else None
    label, columns = None if cells is None else cells[-1].as_py(), np.array(parser.values)
    strips = _decode(parser, places, range(len(places)), columns)
    tops[-1] -= ends_with_totals(
        last_rows, label, int(tops[-1]), strips, is_matrix, options.totals, text.name
    )
    if sum(batch.values.nbytes for batch in batches) < room:
        table: Source = ArraySource(
            np.concatenate([batch.values for batch in batches])[: tops[-1]], text.name
        )
    else:
        choices = digest(text.delimiter, text.decimal, sorted(text.gaps), sorted(text.skipped), places)
        stream = Stream(file, file.place.mark(), tops, columns, partial(_decode, parser, places), choices)
        table = Streamed([stream], np.dtype(float), text.name)
    if cells is not None:
        table.row_labels = column_labels(integers_or_text(cells[: tops[-1]]))
        if not is_matrix and options.skip_lines is None:
            refuse_odd_labels(table.row_labels, text.lines_of_rows(parser.first_line), text.name)
    if parser.names is not None:
        table.column_labels = text_labels(parser.names[columns].tolist())
    elif cells is None and (ids := ids_beside(file)) is not None and len(ids) == table.shape[0]:
        table.row_labels = ids
    table.has_dropped = True
    return table


def _scan(parser: Parser, room: float) -> tuple[list[Place], list[Batch], np.ndarray]:
    """The passages that have rows, and the last rows' values. Once `room` is used up, batches hold only labels."""
    places, batches, last = [], [], deque[tuple[Passage, Batch]](maxlen=2)

    def parse(passage: Passage) -> tuple[Passage, Batch]:
        return passage, parser.parse(passage, None if room > 0 else [])

    for passage, batch in read_ahead(parse, parser.passages()):
        if len(batch.values):
            room -= batch.values.nbytes
            places.append(passage.place)
            batches.append(batch)
            last.append((passage, batch))
    if not batches:
        raise InputError(f"{parser.text.name} is empty: it has no rows of numbers")
    strips = [batch.values if batch.values.size else parser.parse(passage).values for passage, batch in last]
    return places, batches, np.concatenate(strips)


def _decode(parser: Parser, places: list[Place], pieces: range, columns: np.ndarray) -> Iterator[np.ndarray]:
    # One task reads the whole of a compressed file, so it parses on other threads while it decompresses.
    each = read_ahead if len(pieces) == len(places) > 1 else map
    passages = parser.text.passages_at(places[pieces.start : pieces.stop])
    return each(lambda passage: parser.parse(passage, columns.tolist()).values, passages)
