"""`distmmf logdet`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from distmmf.cli.answering import answering
from distmmf.cli.options import (
    ClusterOptions,
    cluster_options,
    json_option,
    symmetrize_options,
)
from distmmf.cli.session import report
from distmmf.cli.source_options import source_options

if TYPE_CHECKING:
    from distmmf.sources import Source


@click.command()
@source_options
@click.option("--shift", type=float, metavar="S", help="Add this to the diagonal.")
@click.option(
    "--standard-error", type=float, metavar="E", help="The most to allow.  [default: 0.001 for each row]"
)
@click.option("--max-steps", type=int, metavar="N", help="The most iterations.  [default: 5000]")
@click.option("--seed", type=int, metavar="S", help="The random seed.  [default: 0]")
@symmetrize_options
@cluster_options
@json_option
def logdet(source: Source, options: ClusterOptions, as_json: bool, **settings: Any) -> None:
    """Give the log-determinant of a positive definite matrix, with its standard error."""
    from distmmf.answers import determinants

    with answering(options, source, None, settings) as arguments:
        found = determinants.logdet(source, **arguments)
    accuracy = f"with a standard error of {found.standard_error:.2g}" if found.standard_error else "exactly"
    report(
        {"rows": source.shape[0], **vars(found)},
        f"The log-determinant is {found.value:.10g}, {accuracy}.",
        as_json,
    )
