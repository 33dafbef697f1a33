"""`distmmf factorize`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

import distmmf
from distmmf.cli.mmf_options import mmf_options
from distmmf.cli.options import ClusterOptions, cluster_options, json_option, max_error_option, output_options
from distmmf.cli.session import cluster, report
from distmmf.cli.source_options import source_options

if TYPE_CHECKING:
    from distmmf.sources import Source


@click.command()
@mmf_options
@click.option("--appendable", is_flag=True, help="Keep the sketch, so that inserts need no old entry.")
@max_error_option
@output_options
@json_option
@cluster_options
@source_options
@click.argument("out")
def factorize(source: Source, out: str, options: ClusterOptions, as_json: bool, **arguments: Any) -> None:
    """Factorize the symmetric matrix in SOURCE, and store the result in OUT.

    If it is interrupted, the same command resumes.
    """
    with cluster(options, source.nbytes) as running:
        result = distmmf.factorize(source, out, **arguments, **running)
    report({**result.info, **result.summary(), "store": out}, str(result), as_json)
