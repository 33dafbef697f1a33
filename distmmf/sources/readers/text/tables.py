"""Tables and matrices in delimited text."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from distmmf.errors import InputError
from distmmf.sources.arrays import IN_MEMORY_BYTES
from distmmf.sources.joined import Joined, Segment
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source
from distmmf.sources.readers.arrow_columns import column_labels, integers_or_text, text_labels
from distmmf.sources.readers.input_file import InputFile
from distmmf.sources.readers.odd_rows import ends_with_totals, refuse_odd_labels
from distmmf.sources.readers.streamed_file import StreamedFile
from distmmf.sources.readers.text.delimited import DelimitedText, Place
from distmmf.sources.readers.text.edge_lists import is_edge_list, read_edges
from distmmf.sources.readers.text.layout import find_columns
from distmmf.sources.readers.text.parsing import Parser
from distmmf.sources.readers.text.triangles import ids_beside, read_triangle
from distmmf.sources.spill import collect_rows


def read_text(file: InputFile, role: Role, options: ReadOptions) -> Source:
    text = DelimitedText(partial(file.open_text, options.encoding), file.name, options)
    return read_rows(text, file, role, options, is_left_to_workers=_is_for_workers(file, role))


def read_rows(
    text: DelimitedText, file: InputFile, role: Role, options: ReadOptions, is_left_to_workers: bool
) -> Source:
    """Whatever the rows of a text or sheet hold: edges, a triangle or a table."""
    if not options.wants_edges and (triangle := read_triangle(text, file, options)):
        return triangle
    if options.wants_edges or (options.format is None and is_edge_list(text, role)):
        return read_edges(text, options)
    options.require_use("table", f"{text.name}, which is no edge list or triangle")
    parser = Parser(text, find_columns(text, role, options))
    labels: list[pa.Array] = []
    table = (
        _scan(parser, file, labels) if is_left_to_workers else collect_rows(_parse(parser, labels), text.name)
    )
    cells = pa.chunked_array(labels, pa.string()) if labels else None
    is_matrix = role in ("matrix", "graph")
    if ends_with_totals(table, None if cells is None else cells[-1].as_py(), is_matrix, options.totals):
        table = Joined([Segment(table, slice(0, table.shape[0] - 1))], text.name)
        cells = None if cells is None else cells[:-1]
    if cells is not None:
        table.row_labels = column_labels(integers_or_text(cells))
        if not is_matrix and options.skip_lines is None:
            refuse_odd_labels(table.row_labels, text.lines_of_rows(parser.columns.first_line), text.name)
    if parser.columns.names is not None:
        table.column_labels = text_labels(parser.columns.names[parser.columns.values].tolist())
    elif cells is None and (ids := ids_beside(file)) is not None and len(ids) == table.shape[0]:
        table.row_labels = ids
    table.has_dropped = True
    return table


def _is_for_workers(file: InputFile, role: Role) -> bool:
    """A single compressed file cannot be shared out, and a web server may give only whole files."""
    if file.url.startswith("http"):
        return False
    return role == "part" or (not file.decompressor and file.place.mark().size > IN_MEMORY_BYTES)


def _parse(parser: Parser, labels: list[pa.Array]) -> Iterator[np.ndarray]:
    for batch in parser.batches():
        labels += batch.labels
        yield batch.values


def _scan(parser: Parser, file: InputFile, labels: list[pa.Array]) -> TextRows:
    """Count the rows and collect their labels, without converting a value."""
    places, heights = [], []
    for batch in parser.batches(values=[]):
        labels += batch.labels
        places.append(batch.place)
        heights.append(len(batch.values))
    if not sum(heights):
        raise InputError(f"{file.name} is empty: it has no rows of numbers")
    return TextRows(file, parser, places, heights)


class TextRows(StreamedFile):
    """A text whose pieces are parsed when they are read."""

    def __init__(self, file: InputFile, parser: Parser, places: list[Place], heights: list[int]) -> None:
        text, values = parser.text, parser.columns.values
        super().__init__(file, text.choices, np.array(values), places)
        self._parser, self._places, self._tops = parser, places, np.cumsum([0, *heights])
        self.shape, self.dtype = (int(self._tops[-1]), len(values)), np.dtype(np.float64)
        self.chunks, self.starts = (max(heights), len(values)), self._tops[: 1 if file.decompressor else -1]

    def _decode(self, rows: slice, columns: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        first = int(np.searchsorted(self._tops, rows.start, "right")) - 1
        values = np.take(self._parser.columns.values, columns).tolist()
        pieces = self._parser.text.pieces_at(self._places[first:])
        for top, piece in zip(self._tops[first:].tolist(), pieces, strict=False):
            yield top, self._parser.parse(piece, values).values
