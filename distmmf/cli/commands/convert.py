"""`distmmf convert`."""

from typing import Any

import click

from distmmf.cli.options import ClusterOptions, cluster_options, json_option, output_options
from distmmf.cli.session import cluster, report
from distmmf.cli.source_options import any_source_options


@click.command()
@any_source_options
@click.argument("out")
@click.option("--compress", is_flag=True, help="Compress the chunks, which makes reading them slower.")
@output_options
@cluster_options
@json_option
def convert(
    source: Any, out: str, compress: bool, overwrite: bool, options: ClusterOptions, as_json: bool
) -> None:
    """Write SOURCE, with its labels, as a well-chunked Zarr store OUT.

    If OUT ends in .nc, .csv, .parquet or .npy, it is a file of that format instead.
    """
    from distmmf import sources

    with cluster(options, source.nbytes) as resources:
        summary = sources.convert(source, out, compress=compress, overwrite=overwrite, **resources)
    text = f"Wrote {out}: {source.shape[0]:,} × {source.shape[1]:,} {summary['dtype']}"
    if summary["sparse"]:
        text += ", as sparse rows"
    elif summary["chunks"]:
        text += f", in chunks of {' × '.join(map(str, summary['chunks']))}"
    report({"store": out, **summary}, text, as_json)
