"""`distmmf compress`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

import distmmf
from distmmf.cli.options import (
    ClusterOptions,
    cluster_options,
    json_option,
    max_error_option,
    output_options,
    symmetrize_options,
)
from distmmf.cli.session import cluster, report
from distmmf.cli.source_options import source_options

if TYPE_CHECKING:
    from distmmf.sources import Source


@click.command()
@click.option(
    "--tolerance", type=float, metavar="E", help="The relative error to stay within.  [default: 0.01]"
)
@click.option("--max-bytes", metavar="SIZE", help="Instead, the size to stay within, such as 50MB.")
@click.option("--seed", type=int, default=0, metavar="S", help="Chooses the random block and the sketch.")
@symmetrize_options
@max_error_option
@output_options
@json_option
@cluster_options
@source_options
@click.argument("out")
def compress(source: Source, out: str, options: ClusterOptions, as_json: bool, **arguments: Any) -> None:
    """Compress the symmetric matrix in SOURCE to an error or a size, and store the result in OUT.

    Other commands take OUT as their SOURCE. If it is interrupted, the same command resumes.
    """
    with cluster(options, source.nbytes) as running:
        result = distmmf.compress(source, out, **arguments, **running)
    report({**result.info, **result.summary(), "store": out}, str(result), as_json)
