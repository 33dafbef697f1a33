"""`distmmf insert`."""

from __future__ import annotations

from typing import Any

import click

from distmmf.cli.options import ClusterOptions, cluster_options, json_option, max_error_option
from distmmf.cli.session import cluster, report
from distmmf.cli.source_options import unopened_source_options

SHOWN_ROWS = 5


@click.command()
@click.argument("store")
@click.option(
    "--rows",
    "new_rows",
    metavar="NEW_ROWS",
    help="In place of SOURCE: only the new rows, against the old columns and their own.",
)
@click.option(
    "--verify",
    type=click.Choice(["spot", "full"]),
    default="spot",
    show_default=True,
    help="Reread the old rows whose chunks were rewritten and a sample, or all of them.",
)
@max_error_option
@json_option
@cluster_options
@unopened_source_options
def insert(
    store: str,
    source: str | None,
    new_rows: str | None,
    derivation: str | None,
    given: dict[str, Any],
    verify: Any,
    max_error: float | None,
    options: ClusterOptions,
    as_json: bool,
) -> None:
    """Add rows to the factorization in STORE. SOURCE is its whole matrix, grown by them.

    SOURCE is read, and a matrix derived from it, as in the first run. That run's --max-error holds too.
    """
    from distmmf.mmf.growth.report import Report
    from distmmf.mmf.insert import InsertRequest

    request = InsertRequest.open(store, source, new_rows, given, derivation)
    with cluster(options, request.input_bytes) as running:
        result = request.run(verify, max_error, **running)
    done = result.info["append"]
    novelty = result.novelty.tolist() if done["rows_added"] and result.novelty is not None else []
    lines = [str(Report(**done)), str(result)]
    if novelty:
        names = range(result.shape[0]) if result.labels is None else result.labels.tolist()
        ranked = sorted(zip(novelty, names[-len(novelty) :], strict=True), reverse=True)[:SHOWN_ROWS]
        lines.append("  most novel      " + ", ".join(f"{name!r} ({value:.2f})" for value, name in ranked))
    summary = {
        **result.summary(),
        "standard_error": result.standard_error,
        **done,
        "novelty": novelty,
        "store": store,
    }
    report(summary, "\n".join(lines), as_json)
