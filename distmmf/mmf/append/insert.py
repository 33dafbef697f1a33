"""`insert`: append rows to a factorization, or search again where that is what keeps its quality."""

from __future__ import annotations

import logging
from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from distmmf.errors import InputError
from distmmf.jobs.job import Job, run_job
from distmmf.mmf.append.border import Reading, read_border
from distmmf.mmf.append.extension import extensions, loss_of_quality, novelty, trunk_of
from distmmf.mmf.engine.options import LARGEST_ORDER, Options
from distmmf.mmf.engine.plan import most_scratch
from distmmf.mmf.factorize import factorize_source, planned_memory
from distmmf.mmf.growth.reopening import open_grown, require_made_alike
from distmmf.mmf.record import search_figures, stored_marks, with_record
from distmmf.mmf.result.factorization import Factorization
from distmmf.runtime.native import single_threaded_blas
from distmmf.sources import Source, check_absent_chunks, ensure_symmetric, require_unchanged
from distmmf.store import Contents, read_store
from distmmf.store.folder import Location, open_folder
from distmmf.store.generations import read_pointer

if TYPE_CHECKING:
    from distributed import Client

logger = logging.getLogger("distmmf")

Verify = Literal["spot", "full"]


@dataclass(frozen=True)
class Report:
    """What an append did. It is kept in `info["append"]`."""

    route: Literal["unchanged", "appended", "searched again"]
    rows_added: int
    knock_outs: int = 0
    """Tuples of the old graph that the new one lacks."""
    reason: str | None = None
    """Why it searched again."""

    def __str__(self) -> str:
        if self.route == "unchanged":
            return "Nothing is new; the factorization is unchanged."
        how = f"by searching again, because {self.reason}" if self.reason else "through the trunk"
        return f"Added {self.rows_added:,} rows {how}; {self.knock_outs:,} tuples were knocked out."


def insert(
    factorization: Factorization | Location,
    source: Any,
    *,
    verify: Verify = "spot",
    max_error: float | None = None,
    memory_limit: str | int | None = None,
    scratch: Location | None = None,
    client: Client | None = None,
    **file_options: Any,
) -> Factorization:
    """Bring a factorization up to date with its matrix, which has grown by rows and columns at the end.

    The new rows are inserted into the trunk. If that would lose accuracy, or if old entries have changed, the
    whole matrix is searched again with the original options. `info["append"]` of the result says which was done,
    and `novelty` how badly the standing hierarchy explained each new row.

    Parameters
    ----------
    factorization : Factorization, path or URL
        A store is updated in place, atomically.
    source
        The whole grown matrix, in any form that `factorize` takes.
    verify : {"spot", "full"}
        Reread only those old rows whose Zarr chunks were rewritten, and a sample; or all. Other sources are
        always reread.
    max_error, memory_limit, scratch, client, **file_options
        As for `factorize`.
    """
    running: dict[str, Any] = {"memory_limit": memory_limit, "scratch": scratch, "client": client}
    matrix = open_grown(current(factorization), source, file_options)
    return insert_rows(factorization, matrix, verify, max_error, **running)[0]


def current(base: Factorization | Location) -> Factorization:
    if isinstance(base, Factorization):
        return base
    if (contents := read_store(base)).attrs.get("kind") != "mmf":
        raise InputError(f"{open_folder(base).url} holds no MMF; `distmmf ppca` adds samples to a model.")
    return Factorization.from_contents(contents)


def insert_rows(
    base: Factorization | Location, matrix: Source, verify: Verify, max_error: float | None, **running: Any
) -> tuple[Factorization, Report]:
    """`insert` for an opened matrix, with its report. `running` goes to `run_job`."""
    if verify not in ("spot", "full"):
        raise InputError(f"verify is 'spot' or 'full', not {verify!r}.")
    store = None if isinstance(base, Factorization) else base

    def body(
        job: Job, _version: object = store and read_pointer(open_folder(store))
    ) -> Contents | Factorization:
        old = current(base)
        new = _update(old, matrix, verify, job)
        return old if new is old else new.to_contents()

    outcome = run_job(
        body,
        out=store,
        update=store is not None,
        max_error=current(base).info.get("max_error") if max_error is None else max_error,
        input_bytes=most_scratch(matrix, LARGEST_ORDER),
        **running,
    )
    if isinstance(outcome, Factorization):
        report = Report("unchanged", 0)
        return outcome.replace(info={**outcome.info, "append": asdict(report)}), report
    result = Factorization.from_contents(outcome)
    return result, Report(**result.info["append"])


def _update(f: Factorization, matrix: Source, verify: Verify, job: Job) -> Factorization:
    added = matrix.shape[0] - f.shape[0]
    if added < 0:
        raise InputError(
            f"{matrix.name} has {matrix.shape[0]:,} rows, fewer than the {f.shape[0]:,} already factorized; "
            "give the whole grown matrix."
        )
    if added and f.labels is not None and matrix.row_labels is None:
        raise InputError(
            f"The factorization has labels, but {matrix.name} has none; give them with --labels (labels=)."
        )
    options, record = _options_and_record(f)
    record["absent_chunks"], marks = check_absent_chunks(matrix), matrix.marks()
    prepared = matrix.prepare(job)
    if options.symmetrize:
        options = replace(options, symmetrize=f.info.get("mending") or options.symmetrize)
        prepared = ensure_symmetric(prepared, job, options.symmetrize)
        record["mending"] = f.info.get("mending")

    outcome: Factorization | str | None = _obstacle(f, matrix)
    novelties = {}
    if outcome is None:
        fingerprint, memory = prepared.fingerprint(), planned_memory(job)
        compared = None if verify == "full" else (stored_marks(f), marks)
        with single_threaded_blas():
            reading = read_border(f, trunk_of(f), prepared, compared, job, memory)
            if not added and reading.changed_row is None:
                return f
            if reading.is_symmetric:
                novelties = {"novelty": novelty(f, reading.border)}
            outcome = _through_trunk(f, reading, options, record["last_search"], job, memory)
        require_unchanged(prepared, fingerprint)
        if isinstance(outcome, Factorization):
            outcome = with_record(
                outcome, matrix, marks, np.ldexp(reading.border.probes, reading.border.exponent), record
            )

    if isinstance(outcome, str):
        if "changed" in outcome:
            require_made_alike(f, matrix)
        logger.info("Searching the whole matrix again, because %s", outcome)
        result = factorize_source(matrix, job, options, prepared)
        report = Report("searched again", added, _knock_outs(f, result), outcome)
    else:
        result, report = outcome, Report("appended", added, _knock_outs(f, outcome))
    return result.replace(
        info={**result.info, "append": asdict(report)}, extras={**result.extras, **novelties}
    )


def _through_trunk(
    f: Factorization, reading: Reading, options: Options, last_search: dict[str, float], job: Job, memory: int
) -> Factorization | str:
    """The cheap route's result, or why there is none."""
    if reading.changed_row is not None:
        return f"old entries have changed, first in row {reading.changed_row:,}"
    if not reading.is_symmetric:
        return "the new rows are unsymmetric, or far out of the old ones' range"
    loss: str | None = "the trunk cannot take the new rows"
    for extended in extensions(f, reading.border, options, job, memory):
        if (loss := loss_of_quality(extended, last_search, options)) is None:
            return extended
    return str(loss)


def _options_and_record(f: Factorization) -> tuple[Options, dict[str, Any]]:
    """Those of the last search; for a result that was truncated or made otherwise, its own order and core."""
    info, known = f.info, {field.name for field in fields(Options)}
    options = Options(**{name: value for name, value in info.get("options", {}).items() if name in known})
    if info.get("found_core_size") == f.core_size:
        return options, {"options": asdict(options), "last_search": info["last_search"]}
    options = replace(options, order=f.order, core_size=f.core_size, tolerance=None)
    return options, {"options": asdict(options), "last_search": search_figures(f)}


def _obstacle(f: Factorization, matrix: Source) -> str | None:
    if "probes" not in f.extras:
        return "the factorization keeps no record of its matrix"
    if not f.norm and matrix.shape != f.shape:
        return "the old matrix was zero"
    old, new = f.labels, matrix.row_labels
    if old is not None and new is not None and (old.astype(str) != new[: len(old)].astype(str)).any():
        return "the old rows' labels have changed or moved"
    return None


def _knock_outs(old: Factorization, new: Factorization) -> int:
    def members(f: Factorization) -> np.ndarray:
        return np.sort(f.tuples, axis=1).view(f"V{8 * f.order}").ravel()

    shared = min(trunk_of(old).first_level, new.levels)
    shared *= np.array_equal(old.tuples[:shared], new.tuples[:shared])
    return int(np.count_nonzero(~np.isin(members(old)[shared:], members(new)[shared:])))
