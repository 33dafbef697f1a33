"""The work of an insert: check what is given, bring the sketch up to date, and take in the new rows."""

from __future__ import annotations

import logging
from dataclasses import asdict, dataclass, fields, replace
from typing import Literal

import numpy as np

from distmmf.errors import DamagedStoreError, InputError
from distmmf.jobs.job import Job
from distmmf.jobs.scratch import DamagedScratchError
from distmmf.mmf.engine.held import HELD_SIZE
from distmmf.mmf.engine.intake import take_in
from distmmf.mmf.engine.options import Options
from distmmf.mmf.engine.plan import nonzeros_if_sparse
from distmmf.mmf.engine.scaling import safe_exponent
from distmmf.mmf.engine.sketch import Sketch, extended, sketch_matrix
from distmmf.mmf.engine.sketched import sketched
from distmmf.mmf.factorize import factorize_source
from distmmf.mmf.growth.blocks import bordered, window, with_corner
from distmmf.mmf.growth.checks import first_changed_row, mirrors_new_rows
from distmmf.mmf.growth.moves import Grown, take_new_rows
from distmmf.mmf.growth.novelty import novelty
from distmmf.mmf.growth.reopening import require_made_alike
from distmmf.mmf.record import Kept, array_of, keeping, kept_by, with_probes, with_record
from distmmf.mmf.result.factorization import Factorization
from distmmf.runtime.memory import machine_memory
from distmmf.sources import Source, check_absent_chunks, ensure_symmetric
from distmmf.sources.absent import check_absent_table_chunks
from distmmf.sources.arrays import ArraySource
from distmmf.sources.protocol import Marks
from distmmf.sources.symmetry import Mending, Symmetrize, Symmetrized, mending_of

logger = logging.getLogger("distmmf")

SKETCH_COPIES = 2
"""The driver holds a sketch if it has room for so many."""
HEADROOM = 16
"""New entries may exceed the range that the old ones were scaled for by this factor."""


class _OutOfRangeError(InputError):
    """The sketch's scale and dtype cannot take the new rows."""


@dataclass(frozen=True)
class Report:
    """What an insert did. It is kept in `info["append"]`."""

    route: Literal["unchanged", "appended", "searched again"]
    rows_added: int
    knock_outs: int = 0
    """Tuples of the old graph that the new one lacks."""
    reason: str | None = None
    """Why it searched again."""

    def __str__(self) -> str:
        if self.route == "unchanged":
            return "Nothing is new; the factorization is unchanged."
        how = f"by searching again, because {self.reason}" if self.reason else "under the standing levels"
        return f"Added {self.rows_added:,} rows {how}; {self.knock_outs:,} tuples were knocked out."


def reported(f: Factorization, report: Report) -> Factorization:
    return f.replace(info={**f.info, "append": asdict(report)})


def update_from_strip(f: Factorization, strip: Source, job: Job) -> Factorization:
    """`f` with new rows that `open_strip` has opened."""
    check_absent_table_chunks(strip)
    mending = f.info.get("mending")
    symmetrize = mending if mending in ("lower", "upper") else options_of(f).symmetrize
    result = _grow(f, kept_by(f), _with_symmetric_corner(strip.prepare(job), symmetrize, job), None, job)
    record = {name: f.info.get(name) for name in ("source", "recipe", "mending", "absent_chunks")}
    return result.replace(labels=strip.column_labels, info={**result.info, **record})


def update_from_matrix(f: Factorization, matrix: Source, verify_all: bool, job: Job) -> Factorization:
    """The factorization of the grown matrix; `f` itself if there is nothing to do."""
    size, added = f.shape[0], matrix.shape[0] - f.shape[0]
    if added < 0:
        raise InputError(
            f"{matrix.name} has {matrix.shape[0]:,} rows, fewer than the {size:,} already factorized; "
            "give the whole grown matrix."
        )
    if added and f.labels is not None and matrix.row_labels is None:
        raise InputError(
            f"The factorization has labels, but {matrix.name} has none; give them with --labels (labels=)."
        )
    absent, marks, raw = check_absent_chunks(matrix), matrix.marks(), matrix.prepare(job)
    mending = _first_mending(f, raw, job)
    symmetric = _mended(raw, mending, job)
    if _has_other_labels(f, matrix):
        require_made_alike(f, matrix)
        return _afresh(f, matrix, raw, mending, "the old rows' labels have changed or moved", job)

    is_mirrored = not added or mirrors_new_rows(f, raw, mending, job)
    strip = (
        window(symmetric, slice(size, size + added), slice(0, size + added))
        if added and is_mirrored
        else None
    )

    def afresh(reason: str) -> Factorization:
        result = _afresh(f, matrix, raw, mending, reason, job)
        return result if strip is None else _with_novelty(result, novelty(f, strip, job))

    if reason := _change(f, matrix, symmetric, None if verify_all else marks, job):
        return afresh(reason)
    if not is_mirrored:
        return afresh("the new rows are unsymmetric, or far out of the old ones' range")
    if added and not f.norm:
        return afresh("the old matrix was zero")
    if strip is None and f.is_appendable:
        return f

    def with_kept(kept: Kept) -> Factorization:
        if strip is None:
            return reported(keeping(f, kept), Report("unchanged", 0))
        try:
            result = _grow(f, kept, strip, symmetric, job)
        except _OutOfRangeError:
            return afresh("the new entries dwarf the old ones")
        return with_record(
            result, matrix, marks, {**result.info, "absent_chunks": absent, "mending": mending}
        )

    if kept := _readable(f):
        try:
            return with_kept(kept)
        except DamagedScratchError:
            raise
        except DamagedStoreError as error:
            logger.warning("Sketching the matrix again, because %s", error)
    return with_kept(_keep(window(symmetric, slice(0, size), slice(0, size)), f, job))


def _grow(f: Factorization, kept: Kept, strip: Source, matrix: Source | None, job: Job) -> Factorization:
    """`f` with a prepared strip of new rows. `matrix` is the whole, if it is at hand."""
    options = options_of(f)
    if isinstance(kept, Source) and not kept.is_sparse and strip.shape[1] > HELD_SIZE:
        kept = _sketch(kept.prepare(job), f, job)
    if isinstance(kept, Sketch):
        kept, grown = _grown_sketch(kept, strip, matrix, job)
    else:
        kept, grown = _grown_entries(kept, strip, options, job)

    result, reason = take_new_rows(f, grown, options, job)
    info = {name: value for name, value in f.info.items() if name == "siblings"} | dict(result.info)
    result = result.replace(info=info | {"options": asdict(options), "found_core_size": result.core_size})
    result = keeping(with_probes(result, grown.survey, options.seed, grown.exponent, grown.source), kept)
    report = Report(
        "searched again" if reason else "appended", strip.shape[0], _knock_outs(f, result), reason
    )
    return _with_novelty(reported(result, report), novelty(f, strip, job))


def _grown_entries(old: Source, strip: Source, options: Options, job: Job) -> tuple[Kept, Grown]:
    """What to keep, and what is known, of a matrix that is its own sketch."""
    entries, is_small = bordered(old, strip), strip.shape[1] <= HELD_SIZE
    intake = take_in(entries.prepare(job), job, options, with_sketch=is_small)
    held = _held(intake.sketch) if intake.sketch and is_small else None
    grown = Grown(
        intake.active.survey, intake.exponent, held, held, intake.source, intake.active, keeps_entries=True
    )
    # A large matrix has a sketch only if it is no longer sparse.
    return entries if is_small else intake.sketch or entries, grown


def _grown_sketch(old: Sketch, strip: Source, matrix: Source | None, job: Job) -> tuple[Kept, Grown]:
    """The same for a matrix that has a random sketch."""
    sketch, held = _extended(old, strip, job)
    active = None if matrix is None else sketched(sketch, matrix)
    return held or sketch, Grown(
        sketch.survey, sketch.exponent, sketch, held, matrix, active, keeps_entries=False
    )


def _extended(old: Sketch, strip: Source, job: Job) -> tuple[Sketch, Sketch | None]:
    """The grown matrix's sketch for the workers, and for the driver if it can hold the values."""
    runner, row_bytes = job.runner, old.values.nbytes // old.values.shape[0]
    memory = runner.memory * runner.slots if runner.in_process else machine_memory()
    fits = SKETCH_COPIES * strip.shape[1] * row_bytes <= memory
    if fits and runner.in_process:
        # This is quicker done again than written to disk.
        sketch = extended(old, strip, job, np.empty((strip.shape[1], old.values.shape[1]), old.values.dtype))
    else:
        sketch = extended(replace(old, values=old.values.prepare(job)), strip, job)
    if (
        safe_exponent(np.sqrt(sketch.survey.squares.max() / strip.shape[1]) / HEADROOM, sketch.values.dtype)
        > 0
    ):
        raise _OutOfRangeError(
            f"The entries of {strip.name} dwarf the old ones; pass the whole grown matrix."
        )
    return sketch, _held(sketch) if fits else None


def _held(sketch: Sketch) -> Sketch:
    return replace(sketch, values=ArraySource(array_of(sketch), "the sketch"))


def _keep(old: Source, f: Factorization, job: Job) -> Kept:
    """What a result that was not appendable lacks."""
    if old.shape[0] <= HELD_SIZE or nonzeros_if_sparse(old) is not None:
        return old
    return _sketch(old.prepare(job), f, job)


def _sketch(old: Source, f: Factorization, job: Job) -> Sketch:
    return sketch_matrix(old, job, options_of(f).seed, safe_exponent(f.norm / np.sqrt(f.shape[0]), old.dtype))


def _readable(f: Factorization) -> Kept | None:
    """None if the result keeps no sketch, or if its store has since been replaced."""
    try:
        return kept_by(f) if f.is_appendable else None
    except InputError as error:
        logger.warning("Sketching the matrix again, because %s", error)
        return None


def _afresh(
    f: Factorization, matrix: Source, prepared: Source, mending: Mending | None, reason: str, job: Job
) -> Factorization:
    logger.info("Factorizing the whole matrix again, because %s", reason)
    options = options_of(f)
    mirroring = options if mending in (None, "average") else replace(options, symmetrize=mending)
    result = factorize_source(matrix, job, mirroring, prepared, appendable=True)
    if mending == "average" and result.info["mending"] not in (None, mending):
        raise InputError(
            f"The factorized matrix was averaged with its transpose, but {matrix.name} has one triangle only."
        )
    result = result.replace(info={**result.info, "options": asdict(options)})
    return reported(
        result, Report("searched again", matrix.shape[0] - f.shape[0], _knock_outs(f, result), reason)
    )


def options_of(f: Factorization) -> Options:
    """Those of the last search; for a result that was truncated or made otherwise, its own order and core."""
    info, known = f.info, {field.name for field in fields(Options)}
    options = Options(**{name: value for name, value in info.get("options", {}).items() if name in known})
    if info.get("found_core_size") == f.core_size:
        return options
    return replace(options, order=f.order, core_size=f.core_size, tolerance=None)


def _first_mending(f: Factorization, prepared: Source, job: Job) -> Mending | None:
    """How the first run made its matrix symmetric. Format 1 does not say, but the old entries show it."""
    info, old = f.info, slice(0, f.shape[0])
    if "mending" in info or not options_of(f).symmetrize:
        return info.get("mending")
    return mending_of(ensure_symmetric(window(prepared, old, old), job, True))


def _mended(prepared: Source, mending: Mending | None, job: Job) -> Source:
    """Without a pass over the old entries."""
    if mending is None:
        return prepared
    return ensure_symmetric(prepared, job, mending) if prepared.is_sparse else Symmetrized(prepared, mending)


def _with_symmetric_corner(strip: Source, symmetrize: Symmetrize, job: Job) -> Source:
    """Refuse, or mend, new rows that are unsymmetric among themselves."""
    added, size = strip.shape
    corner = window(strip, slice(0, added), slice(size - added, size))
    corner = corner.replace(name=f"the last {added:,} rows and columns of {strip.name}")
    symmetric = ensure_symmetric(corner, job, symmetrize)
    return strip if symmetric is corner else with_corner(strip, symmetric).prepare(job)


def _has_other_labels(f: Factorization, matrix: Source) -> bool:
    old, new = f.labels, matrix.row_labels
    return (
        old is not None and new is not None and bool((old.astype(str) != new[: len(old)].astype(str)).any())
    )


def _change(f: Factorization, matrix: Source, symmetric: Source, marks: Marks | None, job: Job) -> str | None:
    """Why the old entries cannot be taken for those that were factorized."""
    if "probes" not in f.extras:
        return "the factorization keeps no record of its matrix"
    if (row := first_changed_row(f, symmetric, marks, job)) is None:
        return None
    require_made_alike(f, matrix)
    return f"old entries have changed, first in row {row:,}"


def _with_novelty(f: Factorization, values: np.ndarray) -> Factorization:
    return f.replace(extras={**f.extras, "novelty": values})


def _knock_outs(old: Factorization, new: Factorization) -> int:
    def members(f: Factorization) -> np.ndarray:
        return np.sort(f.tuples, axis=1).view(f"V{8 * f.order}").ravel()

    if np.array_equal(old.tuples, new.tuples[new.shape[0] - old.shape[0] :]):
        return 0
    return int(np.count_nonzero(~np.isin(members(old), members(new))))
