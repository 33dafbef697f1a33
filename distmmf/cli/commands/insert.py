"""`distmmf insert`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import click

from distmmf.cli.options import ClusterOptions, cluster_options, json_option, max_error_option
from distmmf.cli.session import cluster, report
from distmmf.cli.source_options import unopened_source_options

SHOWN_ROWS = 5


@click.command()
@click.argument("store")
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
    source: str,
    derivation: str | None,
    given: dict[str, Any],
    verify: Any,
    max_error: float | None,
    options: ClusterOptions,
    as_json: bool,
) -> None:
    """Bring the factorization in STORE up to date with SOURCE, its matrix grown by new rows."""
    from distmmf.mmf.append.insert import current, insert_rows
    from distmmf.mmf.growth.reopening import open_grown

    matrix = open_grown(current(store), source, given, derivation)
    with cluster(options, matrix.nbytes) as running:
        result, done = insert_rows(store, matrix, verify, max_error, **running)
    novelty = result.novelty.tolist() if done.rows_added and result.novelty is not None else []
    lines = [str(done), str(result)]
    if novelty:
        names = range(matrix.shape[0]) if result.labels is None else result.labels.tolist()
        ranked = sorted(zip(novelty, names[-len(novelty) :], strict=True), reverse=True)[:SHOWN_ROWS]
        lines.append("  most novel      " + ", ".join(f"{name!r} ({value:.2f})" for value, name in ranked))
    summary = {**result.summary(), **asdict(done), "novelty": novelty, "store": store}
    report(summary, "\n".join(lines), as_json)
