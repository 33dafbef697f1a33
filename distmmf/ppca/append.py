"""Jobs that add a table's rows to a model, with the result of one fit on all rows."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from distmmf.errors import InputError
from distmmf.jobs.job import Job, run_job
from distmmf.ppca.features import Features
from distmmf.ppca.fit import fit_in_job, record
from distmmf.ppca.held.digests import digest_rows, is_worth_a_kernel
from distmmf.ppca.held.ledger import MOST_ROWS_UNASKED, Ledger
from distmmf.ppca.held.matching import Match, labels_decide, match_rows, unclear_rows
from distmmf.ppca.held.tails import has_tail
from distmmf.ppca.model import Model
from distmmf.ppca.plan import require_root_memory
from distmmf.ppca.request import NAMES, FitRequest
from distmmf.ppca.solvers.counts import find_solution
from distmmf.ppca.solvers.methods import Solver
from distmmf.ppca.solvers.survey import survey_rows
from distmmf.ppca.stored import from_contents, to_contents
from distmmf.ppca.summary import Summary, merge
from distmmf.ppca.weights import feature_weights
from distmmf.sources import Source
from distmmf.sources.passes import Passes
from distmmf.sources.recipe import Recipe, input_kind
from distmmf.store import Contents, read_store
from distmmf.store.folder import Location, open_folder
from distmmf.store.generations import read_attributes, read_pointer

log = logging.getLogger("distmmf")

NewRows = int | float | str | None
"""Which rows of a table the user says are new: "all", the last so many, or "unmatched"."""


class CannotAddError(InputError):
    """Adding these rows would not equal one fit on all of them."""


def append(
    source: Source, out: Location, options: dict[str, Any], new_rows: NewRows = None, **job_options: Any
) -> Model:
    """Add to the model at `out` those rows of a table that it lacks. A first call makes the store.

    `options` are fields of `FitRequest` that replace the stored ones.
    """
    if new_rows not in (None, "all", "unmatched") and not (
        isinstance(new_rows, int) and 0 <= new_rows <= source.shape[0]
    ):
        raise InputError(
            f'--new-rows takes "all", "unmatched" or a count of up to the table\'s {source.shape[0]:,} rows, '
            f"not {new_rows!r}"
        )

    def body(job: Job) -> Contents | None:
        prepared, features = source.prepare(job), Features.of(source)
        if read_pointer(open_folder(out)) is None:
            return to_contents(
                fit_in_job(job, source, prepared, FitRequest(**options).for_features(features), True)
            )
        old = from_contents(read_store(out))
        old.features.require_in(source, NAMES[old.request.kind])
        request = replace(old.request, **options).for_features(features)
        new = _append(job, source, prepared, old, request, new_rows)
        return None if new is old else to_contents(new)

    contents = run_job(body, input_bytes=source.nbytes, out=out, update=True, **job_options)
    return from_contents(contents or read_store(out))


def lasting_options(out: Location, data: Any) -> dict[str, Any]:
    """The reading options of the model's last table that hold for `data` too. Without them it could be misread."""
    tables = read_attributes(out).get("tables")
    if not (tables and tables[-1].get("recipe")):
        return {}
    recipe = Recipe.from_json(tables[-1]["recipe"])
    names = ("missing", "variable") if input_kind(data) == recipe.input_kind else ("missing",)
    return {name: recipe.reading[name] for name in names if recipe.reading.get(name)}


def add_rows(
    source: Source, seen: Summary | None, ledger: Ledger, **job_options: Any
) -> tuple[Summary, Ledger]:
    """The summary and the ledger with all of a table's rows added."""
    is_recorded = len(ledger.digests) + source.shape[0] <= MOST_ROWS_UNASKED

    def body(job: Job) -> tuple[Summary, Ledger]:
        prepared = source.prepare(job)
        added, total = _add(job, prepared, seen, None, is_recorded)
        return total, record(job, source, prepared, ledger, total, added.digests) if is_recorded else ledger

    return run_job(body, input_bytes=source.nbytes, **job_options)


def solve_summary(request: FitRequest, seen: Summary, features: Features, ledger: Ledger) -> Model:
    """The model of complete rows, from their summary alone."""
    if request.n_components == "held-out":
        raise CannotAddError(
            'choosing the components by "held-out" entries needs the old rows, which a count does not'
        )
    request = request.for_features(features)
    solver = Solver(request, feature_weights(request.weights, features), seen, _no_table)
    return Model(request, find_solution(solver), features, seen, ledger)


def _append(
    job: Job, source: Source, prepared: Source, old: Model, request: FitRequest, new_rows: NewRows
) -> Model:
    def fit_afresh(reason: object, level: int = logging.WARNING) -> Model:
        log.log(level, "Fitting afresh, as %s has all the model's samples: %s", source.name, reason)
        return fit_in_job(job, source, prepared, request, will_grow=True)

    samples = int(old.seen.samples)
    if (unrecorded := samples - len(old.ledger.digests)) and new_rows is None:
        if _begins_with(job, prepared, old.seen):
            return fit_afresh("the model has no record of its rows", logging.INFO)
        raise unclear_rows(
            f"the model keeps no record of {unrecorded:,} of its rows, so it cannot tell whether {source.name} "
            "repeats them",
            "to add those that match no recorded row",
        )
    digests = _digests(job, source, prepared, old.ledger)
    new, is_revised = _match(job, source, prepared, old.ledger, digests, new_rows)
    if is_revised:
        return fit_afresh("some of their values have changed")
    if not new.any() and request.equals(old.request):
        log.info("%s has no samples that the model lacks", source.name)
        return old
    try:
        seen, ledger = old.seen, old.ledger
        _require_root(seen)
        if new.any():
            seen = _add(job, prepared, seen, new, False)[1]
            ledger = record(job, source, prepared, ledger, seen, digests, new)
        model = solve_summary(request, seen, old.features, ledger)
    except CannotAddError as error:
        # A fresh fit loses nothing only if this table has every row that the model ever saw.
        held = digests[~new]
        if len(held) != samples or not (isinstance(new_rows, int) or np.isin(old.ledger.digests, held).all()):
            raise CannotAddError(f"{error}; fit a table of all the rows with --overwrite") from None
        return fit_afresh(error)
    log.info("Added %s of the table's %s samples to %s", f"{new.sum():,}", f"{len(new):,}", f"{samples:,}")
    return model


def _match(
    job: Job, source: Source, prepared: Source, ledger: Ledger, digests: np.ndarray, new_rows: NewRows
) -> Match:
    if new_rows == "all" or isinstance(new_rows, int):
        return Match(
            np.arange(len(digests), 0, -1) <= (new_rows if isinstance(new_rows, int) else len(digests))
        )
    match = match_rows(ledger, source, digests, take_unmatched=new_rows == "unmatched")
    if new_rows is None and match.new.all() and not labels_decide(ledger, source):
        namesake, last = ledger.latest(source.name), ledger.tables[-1]
        for table in [last] if namesake is last else [last, namesake]:
            if table.get("tail") and has_tail(job, prepared, table["tail"]):
                raise unclear_rows(
                    f"{source.name} seems to have rows of {table['name']} that the model holds, with other values"
                )
    return match


def _digests(job: Job, source: Source, prepared: Source, ledger: Ledger) -> np.ndarray:
    known = ledger.unchanged_digests(source)[: source.shape[0]]
    rows = Passes(job, prepared, first=len(known))
    return np.concatenate([known, *rows.map("Comparing rows", digest_rows, is_worth_a_kernel(prepared))])


def _begins_with(job: Job, prepared: Source, seen: Summary) -> bool:
    """Whether the table's first rows have, in every column, the count, mean and scatter of the model's."""
    if prepared.shape[0] < seen.samples:
        return False
    leading = survey_rows(
        Passes(job, prepared), with_root=False, chosen=np.arange(prepared.shape[0]) < seen.samples
    )
    deviations = np.sqrt(seen.squares / np.maximum(seen.observed, 1))
    # Gaps were once filled in the table's own precision before its columns were summed.
    near = 1e-6 if seen.has_gaps else 1e-10
    return bool(
        np.array_equal(leading.observed, seen.observed)
        and (np.abs(leading.mean - seen.mean) <= near * (deviations + np.abs(seen.mean))).all()
        and np.allclose(leading.squares, seen.squares, rtol=100 * near, atol=0)
    )


def _add(
    job: Job, prepared: Source, seen: Summary | None, chosen: np.ndarray | None, digested: bool
) -> tuple[Summary, Summary]:
    """The summary of the chosen rows, and that of all rows so far."""
    if seen is not None:
        _require_root(seen)
    samples = (prepared.shape[0] if chosen is None else int(chosen.sum())) + (
        0 if seen is None else int(seen.samples)
    )
    require_root_memory(prepared, samples, job.runner.memory)
    rows = Passes(job, prepared, first=0 if chosen is None else int(chosen.argmax()))
    added = survey_rows(rows, with_root=True, digested=digested, chosen=chosen)
    total = added if seen is None else merge(seen, added)
    if total.has_gaps:
        raise CannotAddError(f"with {prepared.name} the samples have gaps, so they cannot be added exactly")
    return added, Summary.of(samples, total.moments, total.root)


def _require_root(seen: Summary) -> None:
    if not seen.has_root:
        cause = "to a table with gaps" if seen.has_gaps else "without keeping its rows' root"
        raise CannotAddError(f"the model was fitted {cause}, so new samples cannot be added exactly")


def _no_table() -> NoReturn:
    raise AssertionError("complete rows are solved from their root")
