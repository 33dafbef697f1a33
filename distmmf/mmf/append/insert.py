"""`insert`: append rows to a factorization, or search again where that is what keeps its quality."""

from __future__ import annotations

import logging
from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from distmmf.errors import InputError
from distmmf.jobs.job import Job, run_job
from distmmf.mmf.engine.options import LARGEST_ORDER, Options
from distmmf.mmf.engine.plan import most_scratch
from distmmf.mmf.factorize import factorize_source
from distmmf.mmf.growth.reopening import open_grown, require_made_alike
from distmmf.mmf.result.factorization import Factorization
from distmmf.sources import Source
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
    require_made_alike(f, matrix)
    result = factorize_source(matrix, job, _options(f))
    if not added and np.array_equal(result.extras["probes"], f.extras.get("probes", ())):
        return f
    report = Report("searched again", added, _knock_outs(f, result), "the result keeps no sketch")
    return result.replace(info={**result.info, "append": asdict(report)})


def _options(f: Factorization) -> Options:
    """Those of the last search; for a result that was truncated or made otherwise, its own order and core."""
    info, known = f.info, {field.name for field in fields(Options)}
    options = Options(**{name: value for name, value in info.get("options", {}).items() if name in known})
    options = replace(options, symmetrize=info.get("mending") or options.symmetrize)
    if info.get("found_core_size") == f.core_size:
        return options
    return replace(options, order=f.order, core_size=f.core_size, tolerance=None)


def _knock_outs(old: Factorization, new: Factorization) -> int:
    def members(f: Factorization) -> np.ndarray:
        return np.sort(f.tuples, axis=1).view(f"V{8 * f.order}").ravel()

    return int(np.count_nonzero(~np.isin(members(old), members(new))))
