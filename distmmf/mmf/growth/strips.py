"""Open new rows that are given without the old matrix, and check that they belong to the factorization."""

from __future__ import annotations

from typing import Any

import numpy as np

from distmmf.errors import InputError
from distmmf.mmf.growth.reopening import recipe_of
from distmmf.mmf.result.factorization import Factorization
from distmmf.sources import Source
from distmmf.sources.labels import take_columns
from distmmf.sources.markers import watch_matrix
from distmmf.sources.opening import announce, open_source
from distmmf.sources.options import ReadOptions
from distmmf.sources.protocol import show_label
from distmmf.sources.recipe import input_kind, split_options

_OF_GRAPHS = ("laplacian", "diffusion")
_OF_THE_WHOLE = ("labels", "transpose", "skip_lines")
"""These reading options describe the first input, and not the files of its kind."""


def open_strip(f: Factorization, rows: Any, options: dict[str, Any]) -> Source:
    """The b new rows, against the n old columns and then their own b. Its column labels are the grown matrix's."""
    if not f.is_appendable:
        raise InputError(
            "This factorization keeps no sketch, so new rows alone are not enough. Give it the whole matrix once "
            "(insert), or make it with --appendable (appendable=True)."
        )
    if others := split_options(options)[1]:
        raise InputError(
            f"The new rows are entries of the matrix, so {', '.join(others)} does not apply to them."
        )
    if recipe := recipe_of(f):
        if graphs := [name for name, _ in recipe.derivations if name in _OF_GRAPHS]:
            raise InputError(
                f"New nodes change the old entries of a {graphs[0]}; give the whole grown graph."
            )
        if not recipe.derivations and input_kind(rows) == recipe.input_kind:
            options = {
                name: value for name, value in recipe.reading.items() if name not in _OF_THE_WHOLE
            } | options
    rows = rows[None] if isinstance(rows, np.ndarray) and rows.ndim == 1 else rows
    strip = announce(open_source(rows, "any", ReadOptions(**options)), "new rows", "columns")
    _require_width(f, strip)
    if options.get("missing") is None and not isinstance(rows, Source):
        strip = watch_matrix(strip)
    return _labelled(f, strip)


def _require_width(f: Factorization, strip: Source) -> None:
    """Refuse rows that are not the next ones."""
    size, (height, width) = f.shape[0], strip.shape
    if width == size + height:
        return
    needed = f"{height:,} new rows need {size + height:,} columns: the {size:,} old ones, then their own"
    if height < width <= size:
        raise InputError(
            f"{strip.name} has {width:,} columns, so it holds rows {width - height:,} to {width - 1:,}, which "
            f"were already inserted. {needed}."
        )
    raise InputError(f"{strip.name} has {width:,} columns, but {needed}.")


def _labelled(f: Factorization, strip: Source) -> Source:
    """With its columns matched by label, where it has them."""
    size, new, columns = f.shape[0], strip.row_labels, strip.column_labels
    if new is not None and columns is not None and np.array_equal(new, np.arange(len(new))):
        new = None  # A DataFrame's default index names nothing.
    old = f.labels if f.labels is not None or columns is None or new is None else columns[:size]
    if old is None:
        return strip.replace(row_labels=None, column_labels=None)
    if new is None and columns is None:
        raise InputError(
            f"The factorization has labels, but {strip.name} has none; give them with --labels (labels=)."
        )
    if new is None:
        assert columns is not None
        new = columns[size:]
    names = np.r_[old.astype(str), new.astype(str)]
    if (is_known := np.isin(names[size:], names[:size])).any():
        raise InputError(
            f"The row {show_label(new[is_known.argmax()])} of {strip.name} was already inserted."
        )
    if columns is not None and not np.array_equal(given := columns.astype(str), names):
        if len(lacking := np.setdiff1d(names, given)):
            raise InputError(f"{strip.name} has no column labelled {show_label(lacking[0])}.")
        if len(np.unique(names)) < len(names):
            raise InputError(
                f"The columns of {strip.name} repeat labels, in another order than the factorization's."
            )
        order = np.argsort(given)
        strip = take_columns(strip, order[np.searchsorted(given, names, sorter=order)])
    labels = None if f.labels is None else np.r_[old, new] if old.dtype.kind == new.dtype.kind else names
    return strip.replace(row_labels=new, column_labels=labels)
