"""The work of an insert: check what is given, bring the sketch up to date, and take in the new rows."""

from __future__ import annotations

import logging
from dataclasses import asdict, replace

from distmmf.errors import DamagedStoreError, InputError
from distmmf.jobs.job import Job
from distmmf.jobs.scratch import DamagedScratchError
from distmmf.mmf.factorize import factorize_source
from distmmf.mmf.growth.blocks import read_once, window, with_corner
from distmmf.mmf.growth.checks import first_changed_row, mirrors_new_rows
from distmmf.mmf.growth.grown import OutOfRangeError, first_kept, grow
from distmmf.mmf.growth.moves import take_new_rows
from distmmf.mmf.growth.novelty import with_novelty
from distmmf.mmf.growth.reopening import require_made_alike
from distmmf.mmf.growth.report import as_unchanged, with_report
from distmmf.mmf.record import Kept, keeping, kept_by, options_of, with_probes, with_record
from distmmf.mmf.result.factorization import Factorization
from distmmf.sources import Source, check_absent_chunks, ensure_symmetric
from distmmf.sources.absent import check_absent_table_chunks
from distmmf.sources.symmetry import Mending, Symmetrize, Symmetrized, mending_of

logger = logging.getLogger("distmmf")


def update_from_strip(f: Factorization, strip: Source, job: Job) -> Factorization:
    """`f` with new rows that `open_strip` has opened."""
    check_absent_table_chunks(strip)
    mending = f.info.get("mending")
    symmetrize = mending if mending in ("lower", "upper") else options_of(f).symmetrize
    rows = _with_symmetric_corner(read_once(strip.prepare(job), job), symmetrize, job)
    result = _with_new_rows(f, kept_by(f), rows, None, job)
    record = {name: f.info.get(name) for name in ("source", "recipe", "mending", "absent_chunks")}
    return result.replace(labels=strip.column_labels, info={**result.info, **record})


def update_from_matrix(f: Factorization, matrix: Source, verify_all: bool, job: Job) -> Factorization:
    """The factorization of the grown matrix; `f` itself if there is nothing to do."""
    size, grown_size = f.shape[0], matrix.shape[0]
    if grown_size < size:
        raise InputError(
            f"{matrix.name} has {grown_size:,} rows, fewer than the {size:,} already factorized; "
            "give the whole grown matrix."
        )
    if grown_size > size and f.labels is not None and matrix.row_labels is None:
        raise InputError(
            f"The factorization has labels, but {matrix.name} has none; give them with --labels (labels=)."
        )
    return _MatrixUpdate(f, matrix, job).run(verify_all)


def _with_new_rows(
    f: Factorization, kept: Kept, strip: Source, matrix: Source | None, job: Job
) -> Factorization:
    """`f` with a prepared strip of new rows. `matrix` is the whole, if it is at hand."""
    options, grown = options_of(f), grow(f, kept, strip, matrix, job)
    result, reason = take_new_rows(f, grown, options, job)
    carried = {name: value for name, value in f.info.items() if name == "siblings"}
    result = result.annotated(
        info=carried | {"options": asdict(options), "found_core_size": result.core_size}
    )
    result = with_probes(result, grown.survey, options.seed, grown.exponent, grown.source)
    return with_novelty(with_report(keeping(result, grown.kept), f, reason), f, strip, job)


def _with_symmetric_corner(strip: Source, symmetrize: Symmetrize, job: Job) -> Source:
    """Refuse, or mend, new rows that are unsymmetric among themselves."""
    added, size = strip.shape
    corner = window(strip, slice(0, added), slice(size - added, size))
    corner = corner.replace(name=f"the last {added:,} rows and columns of {strip.name}")
    symmetric = ensure_symmetric(corner, job, symmetrize)
    return strip if symmetric is corner else with_corner(strip, symmetric).prepare(job)


class _MatrixUpdate:
    """An insert that is given the whole grown matrix. Whenever the old result cannot serve, it starts afresh."""

    def __init__(self, f: Factorization, matrix: Source, job: Job) -> None:
        self.f, self.matrix, self.job = f, matrix, job
        self.old, self.new = slice(0, f.shape[0]), slice(f.shape[0], matrix.shape[0])
        self.absent, self.marks = check_absent_chunks(matrix), matrix.marks()
        self.prepared = matrix.prepare(job)
        self.mending = self._first_mending()
        self.symmetric = self._mended()
        self.strip: Source | None = None
        """The new rows, once they are known to be finite and to mirror the new columns."""

    def run(self, verify_all: bool) -> Factorization:
        f, has_grown = self.f, self.new.stop > self.new.start
        if self._has_other_labels():
            require_made_alike(f, self.matrix)
            return self._afresh("the old rows' labels have changed or moved")
        if has_grown and mirrors_new_rows(f, self.prepared, self.mending, self.job):
            self.strip = read_once(window(self.symmetric, self.new, slice(0, self.new.stop)), self.job)
        if reason := self._change_of_old_entries(verify_all):
            return self._afresh(reason)
        if has_grown and self.strip is None:
            return self._afresh("the new rows are unsymmetric, or far out of the old ones' range")
        if has_grown and not f.norm:
            return self._afresh("the old matrix was zero")
        if not has_grown and f.is_appendable:
            return f
        if (result := self._from_own_sketch()) is not None:
            return result
        return self._from_kept(first_kept(window(self.symmetric, self.old, self.old), f, self.job))

    def _from_own_sketch(self) -> Factorization | None:
        """None if the result keeps no sketch, or if that is damaged or its store has since been replaced."""
        if not self.f.is_appendable:
            return None
        try:
            kept = kept_by(self.f)
        except InputError as error:
            logger.warning("Sketching the matrix again, because %s", error)
            return None
        try:
            return self._from_kept(kept)
        except DamagedScratchError:
            raise
        except DamagedStoreError as error:
            logger.warning("Sketching the matrix again, because %s", error)
            return None

    def _from_kept(self, kept: Kept) -> Factorization:
        if self.strip is None:
            return as_unchanged(keeping(self.f, kept))
        try:
            result = _with_new_rows(self.f, kept, self.strip, self.symmetric, self.job)
        except OutOfRangeError:
            return self._afresh("the new entries dwarf the old ones")
        return with_record(result, self.matrix, self.marks, self.absent, self.mending)

    def _afresh(self, reason: str) -> Factorization:
        logger.info("Factorizing the whole matrix again, because %s", reason)
        options, mending = options_of(self.f), self.mending
        mirroring = options if mending in (None, "average") else replace(options, symmetrize=mending)
        result = factorize_source(self.matrix, self.job, mirroring, self.prepared, appendable=True)
        if mending == "average" and result.info["mending"] not in (None, mending):
            raise InputError(
                f"The factorized matrix was averaged with its transpose, but {self.matrix.name} has one triangle only."
            )
        result = with_report(result.annotated(info={"options": asdict(options)}), self.f, reason)
        return result if self.strip is None else with_novelty(result, self.f, self.strip, self.job)

    def _first_mending(self) -> Mending | None:
        """How the first run made its matrix symmetric. Format 1 does not say, but the old entries show it."""
        if "mending" in self.f.info or not options_of(self.f).symmetrize:
            return self.f.info.get("mending")
        return mending_of(ensure_symmetric(window(self.prepared, self.old, self.old), self.job, True))

    def _mended(self) -> Source:
        """The matrix, made symmetric as in the first run. A dense one is not read for that."""
        if self.mending is None:
            return self.prepared
        if self.prepared.is_sparse:
            return ensure_symmetric(self.prepared, self.job, self.mending)
        return Symmetrized(self.prepared, self.mending)

    def _has_other_labels(self) -> bool:
        old, new = self.f.labels, self.matrix.row_labels
        return (
            old is not None and new is not None and bool((old.astype(str) != new[self.old].astype(str)).any())
        )

    def _change_of_old_entries(self, verify_all: bool) -> str | None:
        """Why the old entries cannot be taken for those that were factorized."""
        if "probes" not in self.f.extras:
            return "the factorization keeps no record of its matrix"
        row = first_changed_row(self.f, self.symmetric, None if verify_all else self.marks, self.job)
        if row is None:
            return None
        require_made_alike(self.f, self.matrix)
        return f"old entries have changed, first in row {row:,}"
