"""`distmmf ppca`."""

from __future__ import annotations

import logging
from contextlib import suppress
from itertools import permutations
from typing import TYPE_CHECKING, Any

import click

from distmmf.cli.options import ClusterOptions, cluster_options, json_option, output_options
from distmmf.cli.session import cluster, report
from distmmf.cli.source_options import table_options
from distmmf.errors import InputError

if TYPE_CHECKING:
    from distmmf.sources import Source


def _number_or_word(text: str) -> int | float | str:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return text


def _read_weights(path: str) -> Any:
    """The numbers in a file, with whatever labels or coordinates it gives them."""
    import numpy as np
    import pandas
    import xarray

    from distmmf.sources import open_any

    # Weights often have one dimension only, which makes no table.
    if path.endswith((".npy", ".nc")):
        try:
            return np.load(path) if path.endswith(".npy") else xarray.load_dataarray(path)
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"{path} is no file of one array of weights: {error}") from None
    source = open_any(path)
    values = source.read(slice(None), slice(None))
    if 1 not in values.shape:
        return values
    labels = source.row_labels if len(values) > 1 else source.column_labels
    return values.ravel() if labels is None else pandas.Series(values.ravel(), labels)


@click.command()
@table_options
@click.argument("out")
@click.option(
    "--components",
    "-q",
    metavar="Q",
    help='A count, a share of the variance such as 0.9, "evidence" or "held-out".  [default: evidence]',
)
@click.option("--factor-analysis", is_flag=True, help="Give each feature a noise variance of its own.")
@click.option(
    "--standardize/--no-standardize", default=None, help="Divide each feature by its standard deviation."
)
@click.option(
    "--weights",
    metavar="coslat|FILE",
    help="Multiply each feature by the square root of the cosine of its latitude, or by its number in FILE.",
)
@click.option("--rotation", type=click.Choice(["varimax", "promax"]), help="Rotate the components.")
@click.option("--promax-power", type=float, metavar="P", help="[default: 4]")
@click.option("--append", is_flag=True, help="Add the samples that the model in OUT does not hold yet.")
@click.option(
    "--new-rows",
    metavar="all|N|unmatched",
    help="Where --append cannot tell which rows are new: all of them, the last N, or those that match no held row.",
)
@click.option("--solver", type=click.Choice(["auto", "exact", "iterative"]), help="[default: auto]")
@click.option("--tol", type=float, metavar="T", help="The tolerance of whichever method iterates.")
@click.option("--max-iter", type=int, metavar="N", help="Its most iterations.  [default: 1000]")
@click.option(
    "--latent",
    metavar="PATH",
    help="Also write each sample's posterior mean, as .zarr, .nc, .csv, .parquet or .npy. The first two also "
    "take its log-likelihood.",
)
@click.option("--scores", metavar="PATH", help="Also write the plain principal component scores, likewise.")
@click.option(
    "--imputed",
    metavar="PATH",
    help="Also write the table with its gaps filled, likewise. Zarr and NetCDF also take the fills' variances.",
)
@click.option("--variance", metavar="PATH", help="Also write those variances by themselves.")
@cluster_options
@output_options
@json_option
def ppca(
    source: Source,
    out: str,
    components: str | None,
    factor_analysis: bool,
    weights: str | None,
    append: bool,
    new_rows: str | None,
    latent: str | None,
    scores: str | None,
    imputed: str | None,
    variance: str | None,
    options: ClusterOptions,
    overwrite: bool,
    as_json: bool,
    **solving: Any,
) -> None:
    """Fit probabilistic PCA, or factor analysis, to a table.

    SOURCE has a row for each sample, and may have gaps. The model is stored in OUT.
    """
    from distmmf.ppca.append import append as append_table
    from distmmf.ppca.fit import fit
    from distmmf.ppca.request import FitRequest
    from distmmf.store.folder import open_folder

    if append and overwrite:
        raise click.UsageError("--append keeps the stored samples and --overwrite drops them; choose one")
    if new_rows is not None and not append:
        raise click.UsageError("--new-rows says which rows --append is to add; give both")
    given: dict[str, Any] = solving | {
        "kind": "factor_analysis" if factor_analysis else None,
        "n_components": None if components is None else _number_or_word(components),
        "weights": weights if weights is None or weights == "coslat" else _read_weights(weights),
    }
    given = {name: value for name, value in given.items() if value is not None}
    request = FitRequest(**given)
    streams = [
        (latent, ("latent", "log_likelihood")),
        (scores, ("scores",)),
        (imputed, ("imputed", "variance")),
        (variance, ("variance",)),
    ]
    wanted: list[tuple[str, tuple[str, ...]]] = [
        (place, names) for place, names in streams if place is not None
    ]
    if wanted:
        from distmmf.ppca.outputs.streaming import check_outputs, stream_outputs

        folders = [open_folder(place) for place, _ in wanted]
        if any(outer.contains(inner) for outer, inner in permutations([open_folder(out), *folders], 2)):
            raise click.UsageError("OUT and each other output need a place each, none inside another")
        wanted = [(place, check_outputs(place, names, source, overwrite)) for place, names in wanted]

    # A pass is so light that threads are through several gigabytes before worker processes have started.
    with cluster(options, source.nbytes // 16) as job_options:
        if append:
            model = append_table(source, out, given, new_rows and _number_or_word(new_rows), **job_options)
        else:
            model = fit(source, request, out=out, overwrite=overwrite, **job_options)
        for caution in model.cautions().values():
            logging.getLogger("distmmf").warning("%s", caution)
        for place, names in wanted:
            stream_outputs(model, source, names, place, overwrite=overwrite, update=append, **job_options)
    report({"store": out} | model.summary(), str(model), as_json)
