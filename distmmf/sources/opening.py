"""From whatever the user has to a source."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.absent import check_absent_table_chunks
from distmmf.sources.arrays import ArraySource, dense_values
from distmmf.sources.labels import align_labels, as_labels, describe_labels, find_column, take_columns
from distmmf.sources.many_files import open_parts
from distmmf.sources.markers import watch_matrix, watch_table
from distmmf.sources.objects import open_object
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Source
from distmmf.sources.readers.file_lists import find_parts
from distmmf.sources.readers.files import open_file, read_lines
from distmmf.sources.readers.streams import Streamed
from distmmf.sources.recipe import remembered
from distmmf.sources.sparse import transposed
from distmmf.sources.spill import load_if_small
from distmmf.sources.triangles import from_condensed
from distmmf.sources.views import Decoded, Decoding, Transposed

_AS_TABLE = "for a table, pass --as covariance, correlation or kernel"

logger = logging.getLogger("distmmf")


@remembered
def open_matrix(source: Any, **options: Any) -> Source:
    """Open a square matrix, with its columns in the order of its rows.

    Parameters
    ----------
    source : path, URL, list of paths or object
        A file or store; a folder, list or pattern of files, which are joined along their rows; or a NumPy, Zarr,
        Dask, xarray, pandas, SciPy sparse or NetworkX object.
    format : str, optional
        The kind of file, such as "csv", "edges" or "mtx", where the file does not tell. "condensed" is for the
        distances of `scipy.spatial.distance.pdist`.
    variable : str, optional
        The array to read from a Zarr group, NetCDF, HDF5 or .npz file, or xarray Dataset; or the column of an
        edge list that holds its weights.
    sheet : str or int, optional
        The sheet of a workbook.
    header : bool, optional
        Whether the first row of a text or sheet names the columns.
    index_column : str, int or False, optional
        The column that labels the rows, or False for none.
    skip_rows : int
        Lines to pass over at the top.
    skip_lines : sequence of int, optional
        Lines to leave out, counted from 1. With none, `()`, rows whose labels are unlike the others are kept.
    rows : int, optional
        How many rows the table has, where something else follows it in a text or sheet.
    delimiter, decimal, encoding : str, optional
        How a text is written.
    totals : bool, optional
        Whether the last row of a text or sheet holds totals, and is to be left out.
    missing : sequence of float or str, optional
        Numbers that mark gaps or, in a text or sheet, words such as "?". With `()`, or with "none" among them, no
        other number is suspected. With "invalid", all values outside a variable's valid range are gaps.
    drop : sequence of str or int
        Columns to leave out.
    nodes : pair of str or int, optional
        The two columns of an edge list that hold its nodes.
    bipartite : bool, optional
        Whether those two columns number their nodes separately, as for users and items.
    ignore_case : bool, optional
        Whether names in an edge list that differ only in case are one node.
    diagonal : bool, optional
        Whether a triangle in a text includes the diagonal.
    overlap : {"first", "last", "keep"}, optional
        Where several files have a row with the same label: take the first file's, the last file's, or all.
    transpose : bool
        Exchange rows and columns.
    labels : path or sequence, optional
        Labels for the rows; in a file, one to a line.
    allow_absent : bool
        Read chunks that are not stored as the fill value, even where they may never have been written.

    Returns
    -------
    Source
        What every function that takes a matrix accepts.
    """
    return open_square(source, "matrix", ReadOptions(**options))


@remembered
def open_table(source: Any, sample_dim: str | None = None, **options: Any) -> Source:
    """Open a table of samples × features. Gaps read as NaN.

    Parameters
    ----------
    source : path, URL or object
        As for `open_matrix`.
    sample_dim : str, optional
        The named dimension that holds the samples; by default the first. The others are flattened.
    **options
        As for `open_matrix`.

    Returns
    -------
    Source
        What every function that takes a table accepts.
    """
    reading = ReadOptions(sample_dim=sample_dim, **options)
    table = open_source(source, "table", reading)
    if not table.allow_absent and check_absent_table_chunks(table):
        table = table.replace(allow_absent=True)
    return _finished(table, source, reading, watch_table, "samples", "features")


def open_any(source: Any, **options: Any) -> Source:
    """Open a matrix, table or edge list as it stands."""
    opened = open_source(source, "any", reading := ReadOptions(**options))
    watch = watch_matrix if opened.shape[0] == opened.shape[1] else watch_table
    return _finished(opened, source, reading, watch, "rows", "columns")


def open_square(source: Any, role: Role, options: ReadOptions) -> Source:
    matrix = open_source(source, role, options)
    rows, columns = matrix.shape
    if len(matrix.grid_shape) > 2:
        raise InputError(
            f"{matrix.name} is not a square matrix: its shape is {matrix.grid_shape}; {_AS_TABLE}"
        )
    if rows != columns:
        hint = _AS_TABLE if role == "matrix" else "a graph is a square matrix of weights"
        if 1 < columns <= 16 and rows > (columns if columns <= 3 else 2 * columns):
            hint += "; for a list of pairs, pass --format edges, or --nodes A B"
        elif 1 in matrix.shape:
            hint += "; for SciPy's condensed distances, pass --format condensed"
        elif matrix.column_labels is not None and 0 < columns - rows <= 3:
            extra = " ".join(f"--drop {str(label)!r}" for label in matrix.column_labels[rows:])
            hint = f"if its last columns are no part of the matrix, pass {extra}; {hint}"
        raise InputError(f"{matrix.name} is not square: it is {rows:,} × {columns:,}; {hint}")
    matrix = _without_blank_triangle(align_labels(matrix))
    return _finished(matrix, source, options, watch_matrix, "rows", "columns")


def _finished(
    opened: Source, given: Any, options: ReadOptions, watch: Callable[[Source], Source], *nouns: str
) -> Source:
    """New input is announced, and searched for gap markers unless the user says not to. A result has none."""
    if isinstance(given, Source):
        return opened
    is_settled = options.keeps_suspects or hasattr(given, "as_source")
    return announce(opened if is_settled else watch(opened), *nouns)


def open_source(data: Any, role: Role, options: ReadOptions) -> Source:
    """Any input as it stands, with the options that apply to every format."""
    source = data if isinstance(data, Source) else _open_input(data, role, options)
    if source is not data and isinstance(source, Streamed):
        source = load_if_small(source)
    if options.drop and (source is data or not source.has_dropped):
        source = _drop_columns(source, options)
    if options.gap_numbers:
        source = Decoded(source, Decoding(options.gap_numbers))
    if options.transpose:
        source = transposed(source) if source.is_sparse else Transposed(source)
    if options.labels is not None:
        source = _relabel(source, options, is_square=role in ("matrix", "graph"))
    return source.replace(allow_absent=True) if options.allow_absent else source


def _open_input(data: Any, role: Role, options: ReadOptions) -> Source:
    if parts := find_parts(data):
        return open_parts(parts, role, options)
    if isinstance(data, str | os.PathLike):
        return open_file(data, role, options)
    if options.format == "condensed":
        options.require_use("array", "an array")
        values = dense_values(data)
        return from_condensed(ArraySource(values[:, None] if values.ndim == 1 else values, "the array"))
    return open_object(data, role, options)


def announce(source: Source, rows: str, columns: str) -> Source:
    """Say what was read, so that a misreading shows."""
    if logger.isEnabledFor(logging.INFO):
        sides = zip(source.shape, (rows, columns), (source.row_labels, source.column_labels), strict=True)
        shape = " × ".join(f"{size:,} {noun} ({describe_labels(labels)})" for size, noun, labels in sides)
        logger.info("Read %s: %s, %s", source.name, shape, "sparse" if source.is_sparse else source.dtype)
    return source


def _drop_columns(source: Source, options: ReadOptions) -> Source:
    names = None if source.column_labels is None else list(map(str, source.column_labels))
    dropped = [find_column(each, names, source.shape[1], source.name) for each in options.drop]
    if not len(kept := np.delete(np.arange(source.shape[1]), dropped)):
        raise InputError(f"{source.name} is empty once those columns are dropped")
    return take_columns(source, kept)


def _relabel(source: Source, options: ReadOptions, is_square: bool) -> Source:
    labels = options.labels
    if isinstance(labels, str | os.PathLike):
        labels = read_lines(labels, options.encoding)
    given = as_labels(labels)
    if given.shape != source.shape[:1]:
        raise InputError(
            f"{len(given):,} labels were given for the {source.shape[0]:,} rows of {source.name}"
        )
    if is_square and source.shape[0] == source.shape[1]:
        return align_labels(source).replace(row_labels=given, column_labels=given)
    return source.replace(row_labels=given)


def _without_blank_triangle(source: Source) -> Source:
    """People leave the other triangle blank. As zeros, it is recognized like any empty triangle."""
    if not isinstance(source, ArraySource) or not np.isnan(source.array[[0, -1], [-1, 0]]).any():
        return source
    blank, below = np.isnan(source.array), np.tri(source.shape[0], k=-1, dtype=bool)
    if np.array_equal(blank, below) or np.array_equal(blank, below.T):
        return source.replace(array=np.where(blank, 0, source.array))
    return source
