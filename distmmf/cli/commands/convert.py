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
    """Write SOURCE, with its labels, as a well-chunked Zarr store OUT."""
    from distmmf import sources

    with cluster(options, source.nbytes) as resources:
        summary = sources.convert(source, out, compress=compress, overwrite=overwrite, **resources)
    form = (
        "as sparse rows" if summary["sparse"] else f"in chunks of {' × '.join(map(str, summary['chunks']))}"
    )
    text = f"Wrote {out}: {source.shape[0]:,} × {source.shape[1]:,} {summary['dtype']}, {form}"
    report({"store": out, **summary}, text, as_json)
