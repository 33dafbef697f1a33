"""`distmmf graph`, `distmmf clusters` and `distmmf compare`."""

from __future__ import annotations

import io
from importlib.util import find_spec

import click

from distmmf.cli.options import json_option, output_options
from distmmf.cli.result_files import check_result_file, write_result_file, write_result_table
from distmmf.cli.session import report
from distmmf.errors import InputError


def require_plot_extra(module: str) -> None:
    if find_spec(module) is None:
        raise InputError(f'this needs {module}; run pip install ".[plot]" in the distmmf folder')


@click.command()
@click.argument("store")
@click.argument("out")
@output_options
@json_option
def graph(store: str, out: str, overwrite: bool, as_json: bool) -> None:
    """Export an MMF's graph: OUT is a .csv table of levels, or a .dot or .graphml file."""
    from distmmf.mmf.graph.export import graph_table, to_dot, to_networkx
    from distmmf.mmf.result.opening import as_mmf

    check_result_file(out, (".csv", ".dot", ".graphml"), overwrite)
    f = as_mmf(store)
    if out.lower().endswith(".csv"):
        write_result_table(out, graph_table(f))
    elif out.lower().endswith(".dot"):
        write_result_file(out, to_dot(f).encode())
    else:
        require_plot_extra("networkx")
        from networkx import write_graphml

        write_graphml(to_networkx(f), file := io.BytesIO())
        write_result_file(out, file.getvalue())
    report({"out": out, "levels": f.levels}, f"Wrote {f.levels:,} levels to {out}", as_json)


@click.command()
@click.argument("store")
@click.argument("out")
@click.option("--count", type=int, required=True, metavar="K", help="How many clusters to make.")
@click.option(
    "--method",
    type=click.Choice(["balanced", "average", "ward"]),
    default="balanced",
    show_default=True,
    help="How groups are linked.",
)
@output_options
@json_option
def clusters(store: str, out: str, count: int, method: str, overwrite: bool, as_json: bool) -> None:
    """Cluster an MMF's rows, and write each row's cluster to OUT, a .csv file."""
    import pandas as pd

    from distmmf.mmf.graph.hierarchy import hierarchy
    from distmmf.mmf.result.opening import as_mmf

    check_result_file(out, (".csv",), overwrite)
    numbers = pd.Series(hierarchy(as_mmf(store)).clusters(count, method), name="cluster")
    write_result_table(out, numbers.to_frame())
    sizes = numbers.value_counts().tolist()
    report(
        {"out": out, "sizes": sizes},
        f"Wrote {count:,} clusters of {sizes[-1]:,} to {sizes[0]:,} rows to {out}",
        as_json,
    )


@click.command()
@click.argument("first")
@click.argument("second")
@click.option("--levels", metavar="CSV", help="Write what SECOND shares of each level of FIRST.")
@click.option("--moved", metavar="CSV", help="Write the rows that moved.")
@output_options
@json_option
def compare(
    first: str, second: str, levels: str | None, moved: str | None, overwrite: bool, as_json: bool
) -> None:
    """Compare the graphs in two stores: shared tuples, and the rows that moved."""
    from distmmf.mmf.graph.compare import compare_graphs

    if levels and levels == moved:
        raise click.UsageError("--levels and --moved need different files")
    for out in filter(None, (levels, moved)):
        check_result_file(out, (".csv",), overwrite)
    comparison = compare_graphs(first, second)
    if levels:
        write_result_table(levels, comparison.levels)
    if moved:
        write_result_table(moved, comparison.moved)
    report(comparison.summary(), str(comparison), as_json)
