"""The job that fits a model to a table."""

from __future__ import annotations

from typing import Any

import numpy as np

from distmmf.jobs.job import Job, run_job
from distmmf.ppca.features import Features
from distmmf.ppca.held.ledger import MOST_ROWS_UNASKED, Ledger
from distmmf.ppca.held.tails import take_tail
from distmmf.ppca.model import Model
from distmmf.ppca.plan import plan_table
from distmmf.ppca.request import FitRequest
from distmmf.ppca.solvers.counts import find_solution
from distmmf.ppca.solvers.methods import Solver, require_enough
from distmmf.ppca.stored import from_contents, to_contents
from distmmf.ppca.summary import Summary
from distmmf.ppca.weights import feature_weights
from distmmf.sources import Source
from distmmf.store import Contents


def fit(source: Source, request: FitRequest, **job_options: Any) -> Model:
    """Fit a model. `job_options` go to `run_job`: `out`, `overwrite`, and where the tasks run."""
    require_enough(request, *source.shape)
    request = request.for_features(Features.of(source))

    def body(job: Job) -> Contents:
        return to_contents(fit_in_job(job, source, source.prepare(job), request))

    def plan(memory: int) -> None:
        plan_table(source, request.n_components, memory, request.solver)

    return from_contents(run_job(body, input_bytes=source.nbytes, plan=plan, **job_options))


def fit_in_job(
    job: Job, source: Source, prepared: Source, request: FitRequest, will_grow: bool = False
) -> Model:
    """With `will_grow`, the model keeps what adding rows takes, wherever that fits in memory."""
    features, is_recorded = Features.of(source), will_grow or source.shape[0] <= MOST_ROWS_UNASKED
    weights = feature_weights(request.weights, features)
    solver = Solver.survey(job, prepared, request, weights, will_grow, is_recorded)
    solution, seen, ledger = find_solution(solver), solver.seen, Ledger()
    if is_recorded:
        ledger = record(job, source, prepared, ledger, seen, seen.digests)
    root = np.empty((0, 0)) if seen.has_gaps else seen.root
    return Model(request, solution, features, Summary.of(int(seen.samples), seen.moments, root), ledger)


def record(
    job: Job,
    source: Source,
    prepared: Source,
    ledger: Ledger,
    seen: Summary,
    digests: np.ndarray,
    new: np.ndarray | None = None,
) -> Ledger:
    """The ledger with a table's `new` rows, by default all."""
    tail = take_tail(job, prepared, seen)
    return ledger.extended(source, digests, np.ones(len(digests), bool) if new is None else new, tail)
