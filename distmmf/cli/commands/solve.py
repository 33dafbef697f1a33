"""`distmmf solve`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from distmmf.cli.answering import answering
from distmmf.cli.options import (
    ClusterOptions,
    cluster_options,
    json_option,
    output_options,
    symmetrize_options,
)
from distmmf.cli.result_files import TABLE_ENDINGS, check_result_file
from distmmf.cli.session import report
from distmmf.cli.source_options import source_options
from distmmf.cli.vector_files import ids_option, read_vectors, write_vectors

if TYPE_CHECKING:
    from distmmf.sources import Source


@click.command()
@source_options
@click.argument("rhs")
@click.argument("out")
@ids_option
@click.option("--shift", type=float, metavar="S", help="Add this to the diagonal.")
@click.option("--rtol", type=float, metavar="R", help="The relative residual to reach.  [default: 1e-8]")
@click.option("--max-steps", type=int, metavar="N", help="The most iterations.  [default: 5000]")
@click.option("--order", type=int, metavar="K", help="The order of a sparse matrix's MMF.  [default: 8]")
@click.option("--core-size", type=int, metavar="N", help="Its core.  [default: 256]")
@click.option("--refine", type=int, metavar="N", help="Its refinement sweeps.  [default: 0]")
@click.option("--seed", type=int, metavar="S", help="The random seed.  [default: 0]")
@symmetrize_options
@cluster_options
@output_options
@json_option
def solve(
    source: Source,
    rhs: str,
    out: str,
    ids: bool | None,
    options: ClusterOptions,
    overwrite: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Solve the true system C x = b.

    SOURCE is C. RHS holds b, one or more columns with a row for each of C's. OUT ends in .csv, .parquet,
    .nc, .npy or .zarr.
    """
    from distmmf.answers import solving

    check_result_file(out, TABLE_ENDINGS, overwrite)
    b = read_vectors(rhs, source.shape[0], source.row_labels, ids)
    with answering(options, source, out, settings) as arguments:
        found = solving.solve(source, b, **arguments)
    write_vectors(out, found.x, source.row_labels, "x")
    figures = {name: value for name, value in vars(found).items() if name != "x"}
    report(
        {"out": out, "shape": list(found.x.shape), **figures},
        f"Solved in {found.steps} steps, to a relative residual of {found.residual:.3g}. Wrote {out}",
        as_json,
    )
