"""Many files as one table: each is opened by itself, checked against the first, and put below the last."""

from __future__ import annotations

import logging
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.absent import check_absent_table_chunks
from distmmf.sources.labels import UnknownColumnError, counts_up
from distmmf.sources.options import ReadOptions, Role
from distmmf.sources.protocol import Layout, Source, show_label
from distmmf.sources.readers.failures import NoRowsError, reading
from distmmf.sources.readers.file_lists import Part, Parts, is_share
from distmmf.sources.readers.files import FORMATS, open_file
from distmmf.sources.readers.input_file import InputFile
from distmmf.sources.readers.joined import RowsLeftOut, join_rows
from distmmf.sources.readers.parquet import ParquetColumns
from distmmf.sources.readers.text.delimited import DelimitedText
from distmmf.sources.readers.text.edge_lists import is_edge_list, read_edges
from distmmf.sources.spill import load_if_small

_SAME_CALENDARS = {
    "gregorian": "standard",
    "proleptic_gregorian": "standard",
    "365_day": "noleap",
    "366_day": "all_leap",
}

logger = logging.getLogger("distmmf")


def open_parts(found: Parts, role: Role, options: ReadOptions) -> Source:
    """The table of all the files' samples, or the graph of all their edges."""
    files = [InputFile.at(part.location) for part in found.parts]
    origins = (found.folder,) if found.folder else tuple(file.url for file in files)
    if twice := [url for url, count in Counter(file.url for file in files).items() if count > 1]:
        raise InputError(f"{twice[0]} is named twice")
    with reading(found.name):
        graph = _edges(files, found.name, role, options)
    return (graph or _table(found, options)).replace(origin=origins[0], other_origins=origins[1:])


def _edges(files: list[InputFile], name: str, role: Role, options: ReadOptions) -> Source | None:
    if (role == "table" and not options.wants_edges) or not files[0].place.is_file():
        return None
    with files[0].open() as stream:
        is_parquet = stream.read(4) == b"PAR1"
    if is_parquet:
        columns = ParquetColumns(files, name)
        return columns.read_edges(options) if columns.lists_edges(role, options) else None
    is_said = options.wants_edges or files[0].suffix in FORMATS["edges"].suffixes
    may_be = files[0].suffix in (".csv", ".tsv", ".txt") and options.format is None and role != "any"
    if is_said or (may_be and is_edge_list(DelimitedText.in_file(files[0], options), role)):
        return read_edges((DelimitedText.in_file(file, options) for file in files), name, options)
    return None


def _table(found: Parts, options: ReadOptions) -> Source:
    opened: list[tuple[Source, Part, np.ndarray | None]] = []
    for part in found.parts:
        try:
            table = _open_part(part, options)
        except NoRowsError:
            if is_share(part.location):
                continue
            raise
        if table.shape[0]:
            if not options.allow_absent:
                check_absent_table_chunks(table)
            first = opened[0][0] if opened else table
            opened.append((_with_columns_of(first, table), part, _column_order(table, first)))
    if not opened:
        raise InputError(f"{found.name} is empty: it has no rows")
    if all(np.asarray(table.row_labels).dtype.kind == "M" for table, *_ in opened):
        opened.sort(key=lambda each: np.asarray(each[0].row_labels).min())
    tables, parts, orders = map(list, zip(*opened, strict=True))
    whole = join_rows(tables, orders, found.name).replace(
        row_labels=_row_labels(tables, parts, options),
        column_labels=tables[0].column_labels,
        has_dropped=all(table.has_dropped for table in tables),
    )
    repeated = _repeated_rows(whole.row_labels, tables, options)
    whole = RowsLeftOut(whole, repeated) if len(repeated) else whole
    return load_if_small(whole.replace(layout=_layout([table.layout for table in tables], repeated)))


def _open_part(part: Part, options: ReadOptions) -> Source:
    """A partition's keys are no features. Most writers leave them out of its files, but some do not."""
    index = None if options.index_column in part.keys else options.index_column
    drop = [each for each in options.drop if each not in part.keys]
    options = replace(options, overlap=None, index_column=index)
    with suppress(UnknownColumnError):
        return open_file(part.location, "part", replace(options, drop=[*drop, *part.keys]))
    return open_file(part.location, "part", replace(options, drop=drop))


def _with_columns_of(first: Source, table: Source) -> Source:
    """Once checked, the parts share one description of their columns, which may be large."""
    layout = table.layout
    if layout and first.layout:
        layout = replace(layout, coords=layout.coords | _grid(first.layout))
    return table.replace(column_labels=first.column_labels, layout=layout)


def _column_order(table: Source, first: Source) -> np.ndarray | None:
    """Where a part has each of the first one's columns; None if they are in the same places."""
    if table.layout and first.layout:
        is_grid = len(first.layout.feature_dims) > 1 or _is_same(table.column_labels, first.column_labels)
        own, wanted = _facts(table.layout, is_grid), _facts(first.layout, is_grid)
        for what in wanted | own:
            if not _is_same(own.get(what), wanted.get(what)):
                values = "differ" if "coordinate" in what else f"are {own[what]!r} and {wanted[what]!r}"
                raise _mismatch(table, first, f"their {what} {values}")
        if is_grid:
            return None
    if table.column_labels is None or first.column_labels is None:
        if table.column_labels is not first.column_labels:
            raise _mismatch(
                table, first, "only one of them names its columns; pass --header or --no-header (header=)"
            )
        if table.shape[1] != first.shape[1]:
            raise _mismatch(table, first, f"they have {table.shape[1]:,} and {first.shape[1]:,} columns")
        return None
    names, wanted = table.column_labels.astype(str).tolist(), first.column_labels.astype(str).tolist()
    if names == wanted:
        return None
    if strays := sorted(set(names) ^ set(wanted)):
        raise _mismatch(table, first, f"only one of them has the columns {', '.join(map(repr, strays[:5]))}")
    places = {name: place for place, name in enumerate(names)}
    if not len(places) == len(names) == len(wanted):
        raise _mismatch(table, first, "their columns differ in order, and some names repeat")
    return np.array([places[name] for name in wanted])


def _facts(layout: Layout, is_grid: bool) -> dict[str, Any]:
    """What the parts must agree in. The columns of a table that is no grid are matched by name instead."""
    time, samples = layout.coord_attrs.get(layout.sample_dim, {}), layout.coords.get(layout.sample_dim)
    calendar = str(time.get("calendar", "standard")).lower()
    facts = {
        "variables": layout.name,
        "dimensions": (layout.sample_dim, *layout.feature_dims),
        "shapes": layout.feature_shape if is_grid else None,
        "units": layout.attrs.get("units"),
        "calendars": _SAME_CALENDARS.get(calendar, calendar),
        # Times that were decoded into dates no longer depend on their units.
        "units along the samples": None if samples and samples[1].dtype.kind in "MmU" else time.get("units"),
    }
    grid = _grid(layout) if is_grid else {}
    return facts | {f"values of the coordinate {name!r}": values for name, (_, values) in grid.items()}


def _grid(layout: Layout) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
    """The coordinates that place the features."""
    return {
        name: each for name, each in layout.coords.items() if each[0] and layout.sample_dim not in each[0]
    }


def _is_same(values: Any, others: Any) -> bool:
    """Whether two facts agree, though one coordinate may have been stored in single precision."""
    values, others = np.asarray(values), np.asarray(others)
    if values.dtype.kind == others.dtype.kind == "f" and values.shape == others.shape:
        return np.allclose(values, others, rtol=2e-7, atol=1e-9 * np.nanmax(np.abs(values)), equal_nan=True)
    return values is others or np.array_equal(values, others)


def _mismatch(table: Source, first: Source, reason: str) -> InputError:
    return InputError(f"{table.name} cannot be joined to {first.name}: {reason}")


def _row_labels(tables: list[Source], parts: list[Part], options: ReadOptions) -> np.ndarray | None:
    """The labels of all rows. A partition's keys are added where the labels alone do not tell the rows apart."""
    labels = _own_labels(tables)
    keys = [" ".join(value for key, value in part.keys.items() if key not in options.drop) for part in parts]
    if not any(keys):
        return labels
    logger.info("The partitions' keys (%s) are no features", ", ".join(parts[0].keys))
    heights = [table.shape[0] for table in tables]
    if options.index_column in parts[0].keys:
        return np.repeat([part.keys.get(str(options.index_column), "") for part in parts], heights)
    if labels is not None and len(np.unique(labels)) == len(labels):
        return labels
    if labels is None:
        labels = np.concatenate([np.arange(len(list(run))) for _, run in groupby(np.repeat(keys, heights))])
    text = np.datetime_as_string(labels, "auto") if labels.dtype.kind == "M" else labels.astype(str)
    return np.char.add(np.repeat([f"{key} " for key in keys], heights), text)


def _own_labels(tables: list[Source]) -> np.ndarray | None:
    """The parts' labels, unless they only count each part's rows."""
    labelled = [table for table in tables if table.row_labels is not None]
    kinds = {
        "f" if (kind := np.asarray(table.row_labels).dtype.kind) in "iuf" else kind: table
        for table in labelled
    }
    if not labelled:
        return None
    parts = [np.arange(table.shape[0]) if table.row_labels is None else table.row_labels for table in tables]
    if len(labelled) < len(tables) and any(part.dtype.kind != "i" for part in parts):
        bare = next(table for table in tables if table.row_labels is None)
        raise _mismatch(
            bare, labelled[0], "only one of them labels its rows; pass --index-column (index_column=)"
        )
    if "M" in kinds and len(kinds) > 1:
        dated = kinds.pop("M")
        raise _mismatch(next(iter(kinds.values())), dated, "only one of them labels its rows with dates")
    labels = np.concatenate([part.astype(str) for part in parts] if "U" in kinds else parts)
    if labels.dtype.kind != "i" or len(tables) == 1:
        return labels
    # pandas stores no index for rows that count from 0, and their old numbers for rows that were filtered.
    are_numbers = len(labelled) < len(tables) and (counts_up(labels) or len(np.unique(labels)) < len(labels))
    return None if are_numbers or all(map(counts_up, parts)) else labels


def _repeated_rows(labels: np.ndarray | None, tables: list[Source], options: ReadOptions) -> np.ndarray:
    """The rows to leave out because another file has their labels."""
    if labels is None or options.overlap == "keep" or (labels[1:] > labels[:-1]).all():
        return np.empty(0, int)
    files = np.repeat(np.arange(len(tables)), [table.shape[0] for table in tables])
    way = slice(None, None, -1 if options.overlap == "last" else 1)
    _, first, places = np.unique(labels[way], return_index=True, return_inverse=True)
    owners = files[way][first][places][way]
    if len(repeated := np.flatnonzero(files != owners)) and options.overlap is None:
        row = repeated[0]
        raise InputError(
            f"{tables[owners[row]].name} and {tables[files[row]].name} both have a row {show_label(labels[row])}, "
            f"and {len(repeated):,} rows overlap in all; pass --overlap first or --overlap last to take such a row "
            "from one file, or --overlap keep if they are different samples (overlap=)"
        )
    return repeated


def _layout(layouts: list[Layout | None], left_out: np.ndarray) -> Layout | None:
    """The first part's layout, with the coordinates along the samples joined."""
    known = [layout for layout in layouts if layout]
    if len(known) < len(layouts):
        return None
    first, coords = known[0], {}
    for name, (dims, values) in first.coords.items():
        parts = [layout.coords[name][1] for layout in known if name in layout.coords]
        if first.sample_dim not in dims:
            if dims or all(_is_same(values, part) for part in parts):
                coords[name] = dims, values
        elif len(parts) == len(known):
            axis = dims.index(first.sample_dim)
            coords[name] = dims, np.delete(np.concatenate(parts, axis), left_out, axis)
    return replace(first, coords=coords)
