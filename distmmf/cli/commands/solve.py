"""`distmmf solve`."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from distmmf.cli.options import (
    ClusterOptions,
    cluster_options,
    json_option,
    output_options,
    symmetrize_options,
)
from distmmf.cli.result_files import TABLE_ENDINGS, check_result_file, write_result_table
from distmmf.cli.session import cluster, report
from distmmf.cli.source_options import source_options
from distmmf.errors import InputError

if TYPE_CHECKING:
    from distmmf.sources import Source


@click.command()
@source_options
@click.argument("rhs")
@click.argument("out")
@click.option("--shift", type=float, metavar="S", help="Add this to the diagonal.")
@click.option("--rtol", type=float, metavar="R", help="The relative residual to reach.  [default: 1e-8]")
@click.option("--max-steps", type=int, metavar="N", help="The most iterations.  [default: 5000]")
@click.option("--order", type=int, metavar="K", help="The preconditioner's order.  [default: 8]")
@click.option("--core-size", type=int, metavar="N", help="Its core.  [default: 256]")
@click.option("--refine", type=int, metavar="N", help="Its refinement sweeps.  [default: 0]")
@click.option("--seed", type=int, metavar="S", help="Its random seed.  [default: 0]")
@symmetrize_options
@cluster_options
@output_options
@json_option
def solve(
    source: Source,
    rhs: str,
    out: str,
    options: ClusterOptions,
    overwrite: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Solve the true system C x = b, preconditioned by an MMF.

    SOURCE is C. RHS holds b, one or more columns with a row for each of C's. OUT ends in .csv, .parquet,
    .nc, .npy or .zarr.
    """
    import numpy as np
    import pandas as pd

    from distmmf.answers import solving

    check_result_file(out, TABLE_ENDINGS, overwrite)
    b = _read_right_hand_side(rhs, source.shape[0])
    given = {name: value for name, value in settings.items() if value is not None}
    with cluster(options, source.nbytes) as job_options:
        solution = solving.solve(source, b, **given, **job_options)

    table = pd.DataFrame(solution.x)
    if source.row_labels is not None:
        table.index = source.row_labels
    if isinstance(table.columns, pd.RangeIndex):
        table = table.add_prefix("x")
    write_result_table(out, table.iloc[:, 0] if np.ndim(solution.x) == 1 else table, "x")
    report(
        {
            "out": out,
            "shape": list(np.shape(solution.x)),
            "residual": solution.residual,
            "steps": solution.steps,
        },
        f"Solved in {solution.steps} steps, to a relative residual of {solution.residual:.3g}. Wrote {out}",
        as_json,
    )


def _read_right_hand_side(path: str, size: int) -> Any:
    """A vector or table from a file, as a DataFrame if its rows have labels."""
    import numpy as np
    import pandas as pd

    if path.endswith(".npy") and "://" not in path:
        try:
            return np.load(path)
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"cannot read {path} as an array of numbers: {error}") from None
    table = _table_of(path, size)
    values = table.read(slice(None), slice(None))
    return values if table.row_labels is None else pd.DataFrame(values, table.row_labels, table.column_labels)


def _table_of(path: str, size: int) -> Source:
    """The file options are the matrix's. Here the number of rows settles whether the first is a header."""
    from distmmf.sources import open_table

    try:
        return open_table(path, missing=(), totals=False)
    except InputError as error:
        for header in (False, True):
            with suppress(InputError):
                if (table := open_table(path, missing=(), totals=False, header=header)).shape[0] == size:
                    return table
        if "--" not in str(error):
            raise
        raise InputError(
            f"{error}; but file options apply only to SOURCE, so mend RHS or save it as .npy"
        ) from None
