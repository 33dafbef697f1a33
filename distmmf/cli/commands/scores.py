"""`distmmf scores`."""

from __future__ import annotations

from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from distmmf.sources import Source
    from distmmf.sources.symmetry import Symmetrize

SHOWN_ROWS = 10


@click.command()
@click.argument("store")
@source_options
@click.argument("out", required=False)
@click.option(
    "--leverage", type=int, metavar="RANK", help="Add leverage scores, from this many eigenvectors."
)
@click.option("--pick", type=int, metavar="N", help=f"How many features to pick.  [default: {SHOWN_ROWS}]")
@click.option(
    "--by",
    type=click.Choice(["mmf", "leverage"]),
    default="mmf",
    show_default=True,
    help="The score to pick by.",
)
@click.option(
    "--sample", is_flag=True, help="Draw them in proportion to the score, instead of taking the highest."
)
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True, help="For the draws.")
@symmetrize_options
@cluster_options
@output_options
@json_option
def scores(
    store: str,
    source: Source,
    out: str | None,
    leverage: int | None,
    pick: int | None,
    by: str,
    sample: bool,
    seed: int,
    symmetrize: Symmetrize,
    options: ClusterOptions,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Score each row by what an MMF cannot explain of it.

    STORE holds the factorization of SOURCE. The picked rows are printed; OUT, such as a CSV file, gets all scores.
    """
    import pandas as pd

    from distmmf.answers import scoring
    from distmmf.answers.matrix import require_count

    size = source.shape[0]
    count = min(SHOWN_ROWS, size) if pick is None else pick
    require_count("number to pick", count, size)
    if leverage is not None:
        require_count("rank", leverage, size)
    elif by == "leverage":
        raise click.UsageError("--by leverage needs --leverage RANK")
    if out is not None:
        check_result_file(out, TABLE_ENDINGS, overwrite)

    with answering(options, source, out, {"symmetrize": symmetrize}, reads_entries=True) as arguments:
        table = pd.DataFrame(scoring.scores(store, source, **arguments))
        if leverage is not None:
            found = scoring.leverage_scores(source, leverage, **arguments)
            table["leverage"] = found.to_numpy()
    if out is not None:
        write_result_table(out, table)

    ranked_by = table["mmf_score" if by == "mmf" else "leverage"].to_numpy()
    picked = table.iloc[scoring.pick_features(ranked_by, count, sample=sample, seed=seed)]
    summary = {"out": out, "rows": size, "by": by, "picked": picked.index.tolist()}
    if out is None:
        summary |= {"labels": table.index.tolist(), **table.to_dict("list")}
    printable = picked.rename(lambda label: label if str(label).isprintable() else repr(label))
    report(summary, printable.to_string(float_format="{:.6g}".format), as_json)
