"""Tables and matrices in delimited text."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from distmmf.runtime.threads import read_ahead
from distmmf.sources.arrays import IN_MEMORY_BYTES
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source, digest
from distmmf.sources.readers.arrow_columns import text_labels, written_labels
from distmmf.sources.readers.input_file import InputFile
from distmmf.sources.readers.joined import RowsLeftOut
from distmmf.sources.readers.odd_rows import ends_with_totals, refuse_odd_labels
from distmmf.sources.readers.streams import Stream, Streamed
from distmmf.sources.readers.text.delimited import DelimitedText, Place
from distmmf.sources.readers.text.edge_lists import is_edge_list, read_edges
from distmmf.sources.readers.text.layout import find_layout
from distmmf.sources.readers.text.parsing import Parser
from distmmf.sources.readers.text.triangles import ids_beside, read_triangle
from distmmf.sources.spill import collect_rows, load_if_small


def read_text(file: InputFile, role: Role, options: ReadOptions) -> Source:
    # A worker would have to decompress a single file a second time, which takes longer than parsing it here.
    is_for_workers = role == "part" or (file.is_seekable and file.place.mark().size > IN_MEMORY_BYTES)
    return read_rows(DelimitedText.in_file(file, options), file, role, options, is_for_workers)


def read_rows(
    text: DelimitedText, file: InputFile, role: Role, options: ReadOptions, is_for_workers: bool
) -> Source:
    """Whatever a text or sheet holds: edges, a triangle or a table."""
    if not options.wants_edges and (triangle := read_triangle(text, file, options)):
        return triangle
    if options.wants_edges or (options.format is None and is_edge_list(text, role)):
        return read_edges([text], text.name, options)
    options.require_use("table", f"{text.name}, which is no edge list or triangle")
    parser, is_matrix = find_layout(text, role, options), role in ("matrix", "graph")
    labels: list[pa.Array] = []
    places, tops = list[Place](), [0]

    def strips(values: list[int]) -> Iterator[np.ndarray]:
        """These columns of values. The labels and the passages are noted on the way."""
        batches = read_ahead(lambda each: (each.place, parser.parse(each, values)), parser.passages())
        for place, batch in batches:
            labels.extend(batch.labels)
            places.append(place)
            tops.append(tops[-1] + len(batch.values))
            yield batch.values

    if is_for_workers:
        # This counts the rows and collects their labels, without converting a value.
        deque(strips([]), maxlen=0)
    if tops[-1]:
        choices = digest(text.delimiter, text.decimal, sorted(text.gaps), sorted(text.skipped), places)
        decode, columns = partial(_decode, parser, places), np.array(parser.values)
        stream = Stream(file, file.place.mark(), np.array(tops), columns, decode, choices)
        table: Source = Streamed([stream], np.dtype(float), text.name)
    else:
        table = collect_rows(strips(parser.values), text.name)
    cells = pa.chunked_array(labels) if labels else None
    if ends_with_totals(table, None if cells is None else cells[-1].as_py(), is_matrix, options.totals):
        table = load_if_small(RowsLeftOut(table, np.array([table.shape[0] - 1])))
    if cells is not None:
        table.row_labels = written_labels(cells[: table.shape[0]])
        if not is_matrix and options.skip_lines is None:
            refuse_odd_labels(table, text.lines_of_rows(parser.first_line))
    if parser.names is not None:
        table.column_labels = text_labels(parser.names[parser.values].tolist())
    elif cells is None and (ids := ids_beside(file)) is not None and len(ids) == table.shape[0]:
        table.row_labels = ids
    table.has_dropped = True
    return table


def _decode(parser: Parser, places: list[Place], pieces: range, columns: np.ndarray) -> Iterator[np.ndarray]:
    for passage in parser.text.passages_at(places[pieces.start : pieces.stop]):
        yield parser.parse(passage, columns.tolist()).values
