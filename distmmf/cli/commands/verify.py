"""`distmmf verify`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import click

import distmmf
from distmmf.cli.options import ClusterOptions, cluster_options, json_option, symmetrize_options
from distmmf.cli.session import cluster, report
from distmmf.cli.source_options import source_or_shape_options
from distmmf.errors import NotAccurateEnoughError

if TYPE_CHECKING:
    from distmmf.sources import Source
    from distmmf.sources.symmetry import Symmetrize


@click.command()
@click.argument("store")
@source_or_shape_options
@symmetrize_options
@cluster_options
@json_option
def verify(
    store: str, source: Source | None, symmetrize: Symmetrize, options: ClusterOptions, as_json: bool
) -> None:
    """Check every file of STORE: a result, a converted table, or the outputs of a model.

    Given the SOURCE of an MMF or a compressed matrix, also recompute the relative error, in one pass over the matrix.
    """
    from distmmf.loading import from_contents
    from distmmf.store import read_store, redact
    from distmmf.store.folder import open_folder
    from distmmf.store.publishing import is_publication, verify_publication

    summary: dict[str, Any] = {"store": redact(store), "intact": True}
    text = f"{redact(store)} is intact."
    if is_publication(place := open_folder(store)):
        if source is not None:
            raise click.UsageError(f"{store} holds no factorization to compare with SOURCE")
        verify_publication(place)
        return report(summary, text, as_json)
    contents = read_store(store)
    contents.verify()
    result = from_contents(contents)
    if isinstance(result, distmmf.Factorization | distmmf.Compressed):
        summary["relative_error"] = result.relative_error
        symmetrize = symmetrize or result.info.get("options", {}).get("symmetrize", False)
    if source is not None:
        with cluster(options, source.nbytes) as running:
            error, agrees = _recomputed(result, source, symmetrize, running)
        summary["recomputed_error"] = error
        finding = (
            f"relative error on {source.name} is {error:.6g}; the store says {result.relative_error:.6g}"
        )
        if not agrees:
            raise NotAccurateEnoughError(f"the {finding}, so it was made from another matrix")
        text += f" The {finding}."
    report(summary, text, as_json)


def _recomputed(
    result: Any, source: Source, symmetrize: Symmetrize, running: dict[str, Any]
) -> tuple[float, bool]:
    """The relative error on the source, and whether the stored one is close enough to it."""
    from distmmf.answers.scoring import is_as_stated, scores
    from distmmf.compression.checking import recompute_error

    if isinstance(result, distmmf.Compressed):
        error = recompute_error(result, source, symmetrize, **running)
        return error, math.isclose(error, result.relative_error, rel_tol=0.025, abs_tol=1e-14)
    error = math.hypot(*scores(result, source, symmetrize=symmetrize, **running)) / (result.norm or 1)
    return error, is_as_stated(error, result, source)
