"""`distmmf multiply`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from distmmf.cli.answering import answering
from distmmf.cli.options import (
    ClusterOptions,
    cluster_options,
    json_option,
    output_options,
)
from distmmf.cli.result_files import TABLE_ENDINGS, check_result_file
from distmmf.cli.session import report
from distmmf.cli.source_options import any_source_options
from distmmf.cli.vector_files import ids_option, read_vectors, write_vectors

if TYPE_CHECKING:
    from distmmf.sources import Source


@click.command()
@any_source_options
@click.argument("vectors")
@click.argument("out")
@ids_option
@cluster_options
@output_options
@json_option
def multiply(
    source: Source,
    vectors: str,
    out: str,
    ids: bool | None,
    options: ClusterOptions,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Multiply a matrix of any shape by vectors, in one pass.

    VECTORS holds one or more columns, with a row for each column of SOURCE. OUT ends in .csv, .parquet, .nc, .npy
    or .zarr.
    """
    from distmmf.answers import multiplying

    check_result_file(out, TABLE_ENDINGS, overwrite)
    x = read_vectors(vectors, source.shape[1], source.column_labels, ids)
    with answering(options, source, out, {}) as arguments:
        product = multiplying.multiply(source, x, **arguments)
    write_vectors(out, product, source.row_labels, "y")
    report({"out": out, "shape": list(product.shape)}, f"Wrote {out}", as_json)
