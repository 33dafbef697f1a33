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

    from distmmf.sources import Source

logger = logging.getLogger("distmmf")

_NAME_OF_IDS = re.compile(r"(.*[ _.-])?(id|index|label|node|row|vertex)", re.IGNORECASE)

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
    table = _open(path, size, has_ids)
    if has_ids is None and table.row_labels is None and _begins_with_ids(table, labels):
        logger.info("The first column of %s names its rows; --no-ids would read it as a vector", path)
        table = _open(path, size, True)
    values = table.read(slice(None), slice(None))
    if table.row_labels is None:
        return values
    frame = pd.DataFrame(values, table.row_labels, table.column_labels)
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


def _begins_with_ids(table: Source, labels: np.ndarray | None) -> bool:
    """A reader cannot tell a column of whole numbers from values, but the matrix's labels can."""
    import numpy as np

    first = table.read(slice(None), slice(0, 1))[:, 0]
    if table.shape[1] < 2 or not (np.isfinite(first) & (first == np.round(first))).all():
        return False
    ids = {str(int(value)) for value in first}
    if labels is not None:
        # Most is enough, so that a wrong or a missing id is named, not solved for.
        return 2 * len(ids & {str(label).lstrip("0") or "0" for label in labels}) > max(len(labels), 2)
    is_named = table.column_labels is not None and bool(_NAME_OF_IDS.fullmatch(str(table.column_labels[0])))
    if len(ids) < max(len(first), 2) or first.min() not in (0, 1) or np.ptp(first) != len(first) - 1:
        return False
    if not is_named:
        raise InputError(
            f"the first column of {table.name} may be row numbers or a vector; pass --ids or --no-ids"
        )
    return True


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
