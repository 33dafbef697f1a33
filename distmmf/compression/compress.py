"""`compress`: the job."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import partial
from math import ldexp, sqrt
from typing import TYPE_CHECKING, Any

from distmmf.compression.compressor import Compressor
from distmmf.compression.definiteness import is_semidefinite
from distmmf.compression.fitting import Fit
from distmmf.compression.goal import Goal, rounded_up
from distmmf.compression.plan import BLOCK_SIZE, plan_compression, stays_sparse
from distmmf.compression.result import Compressed, label_bytes, stored_form
from distmmf.compression.sparse import round_sparse
from distmmf.errors import InputError, NotAccurateEnoughError
from distmmf.jobs.job import Job, run_job
from distmmf.mmf.engine.intake import take_in
from distmmf.mmf.engine.options import Options
from distmmf.mmf.engine.scaling import scaled
from distmmf.runtime import format_bytes
from distmmf.runtime.native import single_threaded_blas
from distmmf.sources import Source, check_absent_chunks, open_matrix
from distmmf.sources.sparse import in_memory
from distmmf.sources.symmetry import Symmetrize, mending_of
from distmmf.store import Contents
from distmmf.store.folder import Location

if TYPE_CHECKING:
    from distributed import Client

log = logging.getLogger("distmmf")


def compress(
    source: Any,
    out: Location | None = None,
    *,
    tolerance: float | None = None,
    max_bytes: str | int | None = None,
    seed: int = 0,
    symmetrize: Symmetrize = False,
    max_error: float | None = None,
    memory_limit: str | int | None = None,
    scratch: Location | None = None,
    client: Client | None = None,
    overwrite: bool = False,
    **file_options: Any,
) -> Compressed:
    """Compress a symmetric matrix, which may be larger than memory, as `C ≈ UΛUᵀ + QᵀHQ` with a sparse `H`.

    It chooses the rank of `U`, the order of the rotations in `Q`, and which couplings `H` keeps.

    Parameters
    ----------
    source
        Whatever `factorize` takes.
    out : path or URL, optional
        The store to write. An interrupted job with an `out` resumes when it is called again.
    tolerance : float, optional
        The relative Frobenius error to stay within, in as few bytes as can be. By default 0.01.
    max_bytes : str or int, optional
        In place of `tolerance`: the size to stay within, such as "50MB", with as small an error as can be.
    seed : int
        Of the random block and the sketch.
    max_error : float, optional
        With `max_bytes`: fail, and store nothing, if the relative error is above this.
    symmetrize, memory_limit, scratch, client, overwrite, **file_options
        As for `factorize`.

    Raises
    ------
    InputError
        If the tolerance is below the input's precision, or nothing fits into `max_bytes`.
    TooLargeError
        If the result would not fit into memory. The message names a tolerance that can be reached.

    Examples
    --------
    >>> import numpy as np, distmmf
    >>> x = np.linspace(0, 1, 500)
    >>> c = distmmf.compress(np.exp(-abs(x - x[:, None])), tolerance=1e-4)
    >>> c.relative_error <= 1e-4, c.nbytes < 20_000, round(float(c[0, -1]), 2)
    (True, True, 0.37)
    """
    options = Options(order=2, initial_size=BLOCK_SIZE, seed=seed, symmetrize=symmetrize)
    matrix = open_matrix(source, **file_options)
    goal = Goal.of(matrix, tolerance, max_bytes)
    contents = run_job(
        partial(_compress, matrix, goal, options),
        out=out,
        input_bytes=matrix.nbytes if stays_sparse(matrix) else matrix.shape[0] ** 2 * matrix.dtype.itemsize,
        plan=partial(plan_compression, matrix),
        client=client,
        memory_limit=memory_limit,
        scratch=scratch,
        overwrite=overwrite,
        max_error=max_error,
    )
    result = Compressed.from_contents(contents)
    if result.nbytes < 0.7 * (goal.max_bytes or 0) and result.relative_error > 2 * goal.least_error:
        log.warning("The result is well below max_bytes; a higher memory limit may let it use more.")
    return result


def compress_within(job: Job, matrix: Source, max_bytes: int, seed: int) -> Compressed:
    """Compress a matrix within a running job. Any asymmetry is averaged away."""
    options = Options(order=2, initial_size=BLOCK_SIZE, seed=seed, symmetrize="average")
    return Compressed.from_contents(_compress(matrix, Goal.of(matrix, None, max_bytes), options, job))


def _compress(matrix: Source, asked: Goal, options: Options, job: Job) -> Contents:
    job.require_scratch(plan_compression(matrix, job.runner.memory).scratch_bytes)
    labels, absent, goal = matrix.row_labels, check_absent_chunks(matrix), asked
    if asked.max_bytes is not None:
        goal = replace(asked, max_bytes=max(asked.max_bytes - label_bytes(labels), 1))
    with single_threaded_blas():
        prepared = matrix.prepare(job)
        is_sparse = stays_sparse(prepared)
        intake = take_in(prepared, job, options, with_sketch=not is_sparse and matrix.shape[0] > BLOCK_SIZE)
        survey = intake.active.survey
        goal = goal.limited_to(
            survey.asymmetry(), f"the rounding by which {matrix.name} differs from its transpose"
        )
        norm = sqrt(survey.squares.sum())
        if is_sparse or not norm:
            entries = in_memory(scaled(intake.source, intake.exponent)).matrix
            found = round_sparse(entries, goal, norm or 1, job.runner)
        else:
            found = Compressor(intake, goal, norm, options.seed, job).run()
        _require_met(goal, found, matrix)
        with job.runner.timed("Checking definiteness"):
            verdict = is_semidefinite(found.approximation)
    attrs = {
        "relative_error": found.error,
        "norm": ldexp(norm, intake.exponent),
        "is_semidefinite": verdict,
        "step": ldexp(found.approximation.step, intake.exponent),
        "options": {
            "tolerance": asked.tolerance,
            "max_bytes": asked.max_bytes,
            "seed": options.seed,
            "symmetrize": options.symmetrize,
        },
        "source": matrix.name,
        "absent_chunks": absent,
        "mending": mending_of(intake.source),
    }
    return stored_form(found.approximation, found.coded, labels, attrs)


def _require_met(goal: Goal, found: Fit, matrix: Source) -> None:
    if goal.is_met(found.error, found.nbytes):
        return
    if goal.tolerance is not None:
        raise NotAccurateEnoughError(
            f"Rounding keeps {matrix.name} from a tolerance of {goal.tolerance:g}. "
            f"A tolerance of {rounded_up(found.error):g} can be reached."
        )
    labels = label_bytes(matrix.row_labels)
    raise InputError(
        f"max_bytes is too small: {matrix.name} takes more than {found.nbytes + labels:,} bytes at any error"
        + (f", {format_bytes(labels)} of them for its labels." if labels else ".")
    )
