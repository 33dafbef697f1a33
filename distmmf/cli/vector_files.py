"""The vectors that `solve` and `multiply` read, and the ones that they write."""

from __future__ import annotations

import logging
import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from distmmf.cli.result_files import write_result_table
from distmmf.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    from pandas import DataFrame

    from distmmf.sources import Source

logger = logging.getLogger("distmmf")

_NAME_OF_IDS = re.compile(r"(.*[ _.-])?(id|index|label|node|row|vertex)", re.IGNORECASE)
_IDS_OR_VECTOR = "column {column} of {path} may name the rows or be a vector; pass --ids or --no-ids"

ids_option = click.option(
    "--ids/--no-ids",
    default=None,
    help="Whether the first column of the vectors' file names its rows.  [default: if it holds the matrix's labels]",
)


def read_vectors(path: str, size: int, labels: np.ndarray | None, has_ids: bool | None) -> Any:
    """A vector or table for a matrix of this size and these labels; a DataFrame if its own rows have labels."""
    import numpy as np
    import pandas as pd

    if path.endswith(".npy") and "://" not in path and not has_ids:
        try:
            return np.load(path)
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"cannot read {path} as an array of numbers: {error}") from None
    by_number, is_in_doubt = _labels_by_number(labels), False
    try:
        table = _open(path, size, has_ids)
    except InputError:
        if has_ids is not None or (reopened := _reopen(path, size, labels)) is None:
            raise
        table, is_in_doubt = reopened, True
    frame = pd.DataFrame(table.read(slice(None), slice(None)), table.row_labels, table.column_labels)
    if table.row_labels is None:
        column = _column_of_ids(frame, by_number, labels is not None, path) if has_ids is None else None
        if column is None:
            if is_in_doubt:
                raise InputError(_IDS_OR_VECTOR.format(column=0, path=path))
            return frame.to_numpy()
        logger.info("Column %d of %s names its rows; --no-ids would read it as a vector", column, path)
        ids = [by_number.get(number, int(number)) for number in frame.iloc[:, column]]
        frame = frame.iloc[:, np.arange(frame.shape[1]) != column].set_axis(ids)
        if table.column_labels is None:
            frame.columns = pd.RangeIndex(frame.shape[1])
    if labels is None and set(frame.index.map(str)) == set(map(str, range(1, size + 1))):
        # Matrix Market files and R count rows from 1.
        return frame.iloc[frame.index.astype(int).argsort()]
    return frame


def _open(path: str, size: int, has_ids: bool | None) -> Source:
    """The file options are the matrix's. Here the number of rows settles whether the first is a header."""
    from distmmf.sources import open_table

    options: dict[str, Any] = {"missing": (), "totals": False, "index_column": 0 if has_ids else has_ids}
    try:
        return open_table(path, **options)
    except InputError as error:
        for header in (False, True):
            with suppress(InputError):
                if (table := open_table(path, **options, header=header)).shape[0] == size:
                    return table
        if "--" not in str(error):
            raise
        raise InputError(
            f"{error}; but file options apply only to SOURCE, so mend {path} or save it as .npy"
        ) from None


def _reopen(path: str, size: int, labels: np.ndarray | None) -> Source | None:
    """A reader may refuse the first column. It is read as ids if it holds the matrix's labels, and else as numbers."""
    with suppress(InputError):
        ids = (table := _open(path, size, True)).row_labels
        if ids is not None and labels is not None and set(map(str, ids)) == set(map(str, labels)):
            return table
    with suppress(InputError):
        return _open(path, size, False)
    return None


def _labels_by_number(labels: np.ndarray | None) -> dict[float, Any]:
    """The labels that a reader would take for numbers."""
    from distmmf.sources.readers.cells import to_number

    numbers = {to_number(str(label), "."): label for label in (() if labels is None else labels)}
    return {number: label for number, label in numbers.items() if number is not None}


def _column_of_ids(frame: DataFrame, by_number: dict[float, Any], is_labelled: bool, path: str) -> int | None:
    """A reader cannot tell a column of ids from values, but the matrix's labels and the heading can."""
    for column, (heading, values) in enumerate(frame.items()):
        if len(frame) < 2 or not ((values % 1 == 0) | values.isin(by_number)).all():
            continue
        ids, is_named = set(values), bool(_NAME_OF_IDS.fullmatch(str(heading)))
        if is_labelled:
            # Most is enough, so that a wrong or a missing id is named, not solved for.
            holds_ids = 2 * len(ids & by_number.keys()) > max(len(by_number), 2)
        else:
            holds_ids = len(ids) == len(frame) and min(ids) in (0, 1) and max(ids) - min(ids) == len(ids) - 1
        if not holds_ids:
            continue
        if frame.shape[1] == 1:
            if is_named:
                raise InputError(f"{path} has ids but no values; if {heading!r} is the vector, pass --no-ids")
        elif is_named or (is_labelled and column == 0):
            return column
        elif column == 0 or is_labelled:
            raise InputError(
                _IDS_OR_VECTOR.format(column=column, path=path)
                + (", and for --ids put it first" if column else "")
            )
    return None


def write_vectors(out: str, vectors: Any, labels: np.ndarray | None, name: str) -> None:
    """Write a vector or a block with the matrix's labels. Columns without names are called `name` and a number."""
    import numpy as np
    import pandas as pd

    table = pd.DataFrame(vectors)
    if labels is not None:
        table.index = labels
    if isinstance(table.columns, pd.RangeIndex):
        table = table.add_prefix(name)
    write_result_table(out, table.iloc[:, 0] if np.ndim(vectors) == 1 else table, name)
