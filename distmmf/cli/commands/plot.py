"""`distmmf plot`."""

from __future__ import annotations

import io
from pathlib import PurePath
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import click

import distmmf
from distmmf.cli.commands.graph import require_plot_extra
from distmmf.cli.options import (
    ClusterOptions,
    cluster_options,
    json_option,
    output_options,
    symmetrize_options,
)
from distmmf.cli.result_files import check_result_file, write_result_file
from distmmf.cli.session import cluster, report
from distmmf.cli.source_options import optional_source_options
from distmmf.errors import InputError

if TYPE_CHECKING:
    from distmmf.sources import Source
    from distmmf.sources.symmetry import Symmetrize

MMF_KINDS = ("graph", "errors", "matrix", "scores", "flow")
PPCA_KINDS = ("spectrum", "latent", "components")


@click.command()
@click.argument("store")
@click.argument("out")
@click.option(
    "--kind",
    type=click.Choice(MMF_KINDS + PPCA_KINDS),
    help="What to draw.  [default: graph; flow with --then; spectrum for a PPCA]",
)
@click.option("--then", metavar="STORE", multiple=True, help="The next graph of a flow. May be repeated.")
@click.option("--last-level", type=int, metavar="N", help="End the graph's picture at this level.")
@click.option("--color", metavar="FILE", help="A category for each row or sample, one to a line.")
@click.option("--clusters", type=int, metavar="K", help="Order and outline the matrix by this many clusters.")
@optional_source_options
@symmetrize_options
@cluster_options
@output_options
@json_option
def plot(
    store: str,
    out: str,
    kind: str | None,
    then: tuple[str, ...],
    last_level: int | None,
    color: str | None,
    clusters: int | None,
    source: Source | None,
    symmetrize: Symmetrize,
    options: ClusterOptions,
    overwrite: bool,
    as_json: bool,
) -> None:
    """Draw the result in STORE to OUT, a .png, .svg or .pdf file.

    The scores and latent kinds read --source. The matrix kind does if it is given, and else draws the
    approximation.
    """
    check_result_file(out, (".png", ".svg", ".pdf"), overwrite)
    require_plot_extra("matplotlib")
    import matplotlib

    matplotlib.use("agg")
    from distmmf import plot as figures
    from distmmf.compression.result import Compressed
    from distmmf.loading import load
    from distmmf.mmf.result.factorization import Factorization
    from distmmf.mmf.result.opening import as_mmf
    from distmmf.sources.readers.files import read_lines

    result = load(store)
    if isinstance(result, Compressed):
        raise InputError(
            f"{store} holds a compressed matrix, which has no picture; factorize it and plot that."
        )
    kinds = MMF_KINDS if isinstance(result, Factorization) else PPCA_KINDS
    kind = kind or ("flow" if then else kinds[0])
    if kind not in kinds:
        raise InputError(f"{store} holds a {type(result).__name__}; give --kind {' or '.join(kinds)}.")
    for name, given, used, needed in [
        ("--source", source is not None, ("matrix", "scores", "latent"), ("scores", "latent")),
        ("--then", bool(then), ("flow",), ("flow",)),
        ("--last-level", last_level is not None, ("graph",), ()),
        ("--color", color is not None, ("graph", "matrix", "latent"), ()),
        ("--clusters", clusters is not None, ("matrix",), ()),
    ]:
        if given and kind not in used:
            raise click.UsageError(f"{name} needs --kind {' or '.join(used)}")
        if not given and kind in needed:
            raise click.UsageError(f"--kind {kind} needs {name}")

    given_style = {
        "last_level": last_level,
        "color": color and read_lines(color, "utf-8-sig"),
        "clusters": clusters,
    }
    style = {name: value for name, value in given_style.items() if value is not None}
    if source is not None:
        with cluster(options, source.nbytes) as job_options:
            drawn = _draw_with_source(kind, result, source, symmetrize, style, job_options)
    elif kind == "flow":
        drawn = figures.flow(dict(zip(_titles(store, *then), [result, *map(as_mmf, then)], strict=True)))
    else:
        drawn = getattr(figures, kind)(result, **style)
    drawn.get_figure(root=True).savefig(file := io.BytesIO(), format=out.rpartition(".")[2], dpi=130)
    write_result_file(out, file.getvalue())
    report({"out": out, "kind": kind}, f"Wrote {out}", as_json)


def _titles(*stores: str) -> list[str]:
    """Only the last part of each name: a URL may hold credentials."""
    return [f"{number}. {PurePath(urlsplit(store).path).name}" for number, store in enumerate(stores, 1)]


def _draw_with_source(
    kind: str,
    result: Any,
    source: Source,
    symmetrize: Symmetrize,
    style: dict[str, Any],
    job_options: dict[str, Any],
) -> Any:
    import dask
    import numpy as np
    import pandas as pd

    from distmmf import plot as figures

    if kind == "matrix":
        return figures.matrix(result, source, symmetrize=symmetrize, **style, **job_options)
    if kind == "scores":
        return figures.scores(distmmf.scores(result, source, symmetrize=symmetrize, **job_options))
    latent = result.set_params(**job_options).transform(source)[:, :2]
    (coordinates,) = dask.compute(latent, scheduler=job_options["client"])
    labels = source.row_labels
    named = coordinates if labels is None else pd.DataFrame(np.asarray(coordinates), labels)
    return figures.latent(named, model=result, **style)
