"""`distmmf eigenpairs`."""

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
from distmmf.cli.result_files import TABLE_ENDINGS, check_result_file, write_result_table
from distmmf.cli.session import report
from distmmf.cli.source_options import source_options
from distmmf.cli.vector_files import write_vectors

if TYPE_CHECKING:
    from distmmf.sources import Source


@click.command()
@source_options
@click.argument("out")
@click.option("--count", "-k", type=int, metavar="K", help="How many pairs.  [default: 10]")
@click.option(
    "--smallest/--largest", default=None, help="Which ones.  [default: the smallest only of a Laplacian]"
)
@click.option("--center", is_flag=True, help="Centre the rows and columns first: kernel PCA.")
@click.option("--distances", is_flag=True, help="The entries are distances: principal coordinates.")
@click.option("--coordinates", is_flag=True, help="Write each vector times the root of its value.")
@click.option(
    "--values", metavar="FILE", help="Also write the eigenvalues and their residuals to this table."
)
@click.option("--rtol", type=float, metavar="R", help="The relative residual to reach.  [default: 1e-6]")
@click.option("--max-passes", type=int, metavar="N", help="The most iterations.  [default: 1000]")
@click.option("--seed", type=int, metavar="S", help="The random seed.  [default: 0]")
@symmetrize_options
@cluster_options
@output_options
@json_option
def eigenpairs(
    source: Source,
    out: str,
    coordinates: bool,
    values: str | None,
    options: ClusterOptions,
    overwrite: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Find a matrix's largest or smallest eigenvalues, and their eigenvectors.

    The values are printed. OUT gets the vectors as columns, and ends in .csv, .parquet, .nc, .npy or .zarr.
    """
    import pandas as pd

    from distmmf.answers import eigenvectors

    if values == out:
        raise click.UsageError("--values needs a file other than OUT")
    for name in filter(None, (out, values)):
        check_result_file(name, TABLE_ENDINGS, overwrite)
    with answering(options, source, out, settings) as arguments:
        found = eigenvectors.eigenpairs(source, **arguments)

    kind = "coordinate" if coordinates else "vector"
    names = pd.Index([f"{kind}{number}" for number in range(len(found.values))], name=kind)
    table = pd.DataFrame({"value": found.values, "residual": found.residuals}, names)
    write_vectors(out, found.coordinates if coordinates else found.vectors, source.row_labels, kind)
    if values:
        write_result_table(values, table)
    shown = table.rename_axis(None).to_string(formatters=["{:.10g}".format, "{:.1e}".format])
    report(
        {
            "out": out,
            "rows": source.shape[0],
            "values": found.values.tolist(),
            "residuals": found.residuals.tolist(),
            "passes": found.passes,
        },
        f"{shown}\nWrote {out}",
        as_json,
    )
