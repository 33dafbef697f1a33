"""Jobs that fit a model to a table, or add a table's rows to one."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from distmmf.errors import InputError
from distmmf.jobs.job import Job, run_job
from distmmf.ppca.batches import describe_batch, find_batch
from distmmf.ppca.features import Features
from distmmf.ppca.model import Model
from distmmf.ppca.overlap import first_new_row
from distmmf.ppca.plan import require_root_memory
from distmmf.ppca.request import NAMES, Request
from distmmf.ppca.solvers.counts import solve
from distmmf.ppca.solvers.methods import Solver, require_enough, survey_rows
from distmmf.ppca.stored import from_contents, to_contents
from distmmf.ppca.summary import Summary, merge
from distmmf.ppca.weights import feature_weights
from distmmf.sources import Source
from distmmf.sources.passes import Passes
from distmmf.store import Contents, read_store
from distmmf.store.folder import Location, open_folder
from distmmf.store.generations import read_pointer

log = logging.getLogger("distmmf")


def fit(source: Source, request: Request, **job_options: Any) -> Model:
    """Fit a model. `job_options` go to `run_job`: `out`, `overwrite`, and where the tasks run."""
    require_enough(request, *source.shape)
    request = request.for_features(Features.of(source))

    def body(job: Job) -> Contents:
        return to_contents(_fit(job, source, source.prepare(job), request))

    return from_contents(_run(body, source, **job_options))


def append(source: Source, out: Location, options: dict[str, Any], **job_options: Any) -> Model:
    """Add to the model at `out` a table of new samples, or the new rows of a table that has grown.

    `options` are fields of `Request` that replace the stored ones. A first call makes the store.
    """

    def body(job: Job) -> Contents | None:
        prepared = source.prepare(job)
        if read_pointer(open_folder(out)) is None:
            return to_contents(
                _fit(
                    job,
                    source,
                    prepared,
                    Request(**options).for_features(Features.of(source)),
                    keep_root=True,
                )
            )
        old = from_contents(read_store(out))
        new = _append(job, source, prepared, old, replace(old.request, **options).for_features(old.features))
        return None if new is old else to_contents(new)

    contents = _run(body, source, out=out, update=True, **job_options)
    return from_contents(contents or read_store(out))


def add_rows(source: Source, seen: Summary | None, **job_options: Any) -> tuple[Summary, dict[str, Any]]:
    """The summary of the rows `seen` and this table's, and what recognizes the table."""

    def body(job: Job) -> tuple[Summary, dict[str, Any]]:
        prepared = source.prepare(job)
        return _add_rows(job, prepared, seen), describe_batch(job, source, prepared, source.shape[0])

    return _run(body, source, **job_options)


def solve_summary(
    request: Request, seen: Summary, features: Features, batches: list[dict[str, Any]]
) -> Model:
    """The model of complete rows, from their summary alone."""
    if request.n_components == "held-out":
        raise CannotAddError('the choice "held-out" needs all the rows; give a count of components')
    request = request.for_features(features)
    solver = Solver(request, feature_weights(request.weights, features), seen, _no_table)
    return Model(request, solve(solver), features, seen, batches)


def _run(body: Callable[[Job], Any], source: Source, **job_options: Any) -> Any:
    return run_job(body, input_bytes=source.nbytes, **job_options)


def _fit(job: Job, source: Source, prepared: Source, request: Request, keep_root: bool = False) -> Model:
    features = Features.of(source)
    solver = Solver.survey(job, prepared, request, feature_weights(request.weights, features), keep_root)
    solution, seen = solve(solver), solver.seen
    batch = describe_batch(job, source, prepared, source.shape[0])
    if seen.has_gaps:
        seen = seen._replace(root=np.empty((0, 0)))
    return Model(request, solution, features, seen, [batch])


class CannotAddError(InputError):
    """Adding these rows would not equal one fit on all of them."""


def _add_rows(job: Job, prepared: Source, seen: Summary | None, first: int = 0) -> Summary:
    remedy = "so new samples cannot be added exactly; fit all the rows together instead"
    if seen is not None and not seen.has_root:
        cause = (
            "was fitted to a table with gaps"
            if seen.has_gaps
            else "was fitted without keeping its rows' root"
        )
        raise CannotAddError(f"the model {cause}, {remedy}")
    samples = prepared.shape[0] - first + (0 if seen is None else int(seen.samples))
    require_root_memory(prepared, samples, job.runner.memory)
    total = survey_rows(Passes(job, prepared, first=first), with_root=True)
    total = total if seen is None else merge(seen, total)
    if total.has_gaps:
        raise CannotAddError(f"with {prepared.name} the samples have gaps, {remedy}")
    return total


def _append(job: Job, source: Source, prepared: Source, old: Model, request: Request) -> Model:
    old.features.require_in(source, NAMES[old.request.kind])
    index, intact = find_batch(job, source, prepared, old.batches) or (len(old.batches), True)
    is_known = index < len(old.batches)
    first, rows = old.batches[index]["rows"] if is_known else 0, source.shape[0]
    try:
        if not intact:
            raise CannotAddError(
                f"the model holds rows of {source.name} that have since been changed or removed; fit all the "
                "rows together instead"
            )
        others = [
            batch for place, batch in enumerate(old.batches) if place != index and batch.get("landmarks")
        ]
        if others and first < rows and old.seen.has_root:
            first = first_new_row(Passes(job, prepared, first=first), first, others)
        if first == rows and request.equals(old.request):
            log.info("%s has no samples that the model lacks", source.name)
            return old
        seen = old.seen if first == rows and old.seen.has_root else _add_rows(job, prepared, old.seen, first)
    except CannotAddError as error:
        # Only if this table holds all that the model ever saw can a fresh fit lose nothing.
        is_only_table = (
            is_known and len(old.batches) == 1 and (intact or old.batches[0]["name"] == source.name)
        )
        if not is_only_table or rows < first:
            raise
        log.warning("Fitting afresh: %s", error)
        return _fit(job, source, prepared, request, keep_root=True)
    log.info(
        "Added %s of the table's %s samples to %s", f"{rows - first:,}", f"{rows:,}", f"{old.seen.samples:,}"
    )
    batches = [*old.batches[:index], describe_batch(job, source, prepared, rows), *old.batches[index + 1 :]]
    return solve_summary(request, seen, old.features, batches)


def _no_table() -> NoReturn:
    raise AssertionError("complete rows are solved from their root")
