"""`factorize`: the main job."""

from __future__ import annotations

import logging
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

from distmmf.jobs.job import Job, run_job
from distmmf.mmf.engine.block import factorize_block
from distmmf.mmf.engine.compiling import compile_ahead
from distmmf.mmf.engine.insertion import insert_rows
from distmmf.mmf.engine.intake import take_in
from distmmf.mmf.engine.options import DEFAULT_ORDER, Options
from distmmf.mmf.engine.plan import Plan, most_scratch, plan_matrix
from distmmf.mmf.record import keeping, search_figures, with_probes, with_record
from distmmf.mmf.refinement import refine, require_room_to_refine
from distmmf.mmf.result.factorization import Factorization
from distmmf.runtime import format_bytes
from distmmf.runtime.native import single_threaded_blas
from distmmf.sources import Source, check_absent_chunks, open_matrix
from distmmf.sources.symmetry import Symmetrize, mending_of
from distmmf.store import Contents
from distmmf.store.folder import Location

if TYPE_CHECKING:
    from distributed import Client

POOR_ERROR = 0.5

logger = logging.getLogger("distmmf")


def factorize(
    source: Any,
    out: Location | None = None,
    *,
    order: int = DEFAULT_ORDER,
    core_size: int | None = None,
    tolerance: float | None = None,
    initial_size: int | None = None,
    refine: int = 0,
    seed: int = 0,
    symmetrize: Symmetrize = False,
    appendable: bool = False,
    max_error: float | None = None,
    memory_limit: str | int | None = None,
    scratch: Location | None = None,
    client: Client | None = None,
    overwrite: bool = False,
    **file_options: Any,
) -> Factorization:
    """Find a multiresolution factorization `C ≈ QᵀHQ` of a symmetric matrix, which may be larger than memory.

    Parameters
    ----------
    source
        A path or URL; a NumPy, Zarr, Dask, xarray, pandas or SciPy sparse object; or a derived matrix such as
        `distmmf.kernel(points)`.
    out : path or URL, optional
        The store to write. An interrupted job with an `out` resumes when it is called again.
    order : int
        The most rows that one level rotates, from 2 to 32. A higher order is more accurate, and slower.
    core_size : int, optional
        The rows that are never retired. By default 64, or a quarter of a small matrix.
    tolerance : float, optional
        In place of `core_size`: retire rows for as long as the relative error stays within this.
    initial_size : int, optional
        The rows of the random block that is factorized first. By default a tenth, from 32 to 256. Its tuples
        stand if it has at least a quarter of the rows.
    refine : int
        Sweeps that refit the rotations with the tuples fixed.
    seed : int
        With the same seed and options, the graph is the same on any number of workers.
    symmetrize : bool or {"lower", "upper", "average"}
        Average an unsymmetric matrix with its transpose, or mirror it if only one triangle is filled. A word
        names the triangle to mirror, or asks for the average in any case.
    appendable : bool
        Keep the matrix's sketch with the result, so that `insert` needs none of its old entries.
    max_error : float, optional
        Fail, and store nothing, if the relative error is above this.
    memory_limit : str or int, optional
        For each worker, such as "4GB"; without a cluster, for this process.
    scratch : path or URL, optional
        A folder that all workers see. By default it lies inside `out`, or else is a temporary one.
    client : distributed.Client, optional
        By default the current one, or else threads. No process is started.
    overwrite : bool
        Replace a result in `out`, once the new one is complete.
    **file_options
        How to read a file, such as `variable=`, `sheet=` or `allow_absent=`.

    Examples
    --------
    >>> import numpy as np, distmmf
    >>> x = np.linspace(0, 1, 200)
    >>> f = distmmf.factorize(np.exp(-abs(x - x[:, None])), core_size=16)
    >>> f.tuples.shape, f.relative_error < 0.01
    ((184, 4), True)
    """
    options = Options(order, core_size, tolerance, initial_size, refine, seed, symmetrize)
    matrix = open_matrix(source, **file_options)

    def body(job: Job) -> Contents:
        return factorize_source(matrix, job, options, appendable=appendable).to_contents()

    contents = run_job(
        body,
        out=out,
        input_bytes=most_scratch(matrix, options.order),
        plan=partial(plan_factorization, matrix, options),
        client=client,
        memory_limit=memory_limit,
        scratch=scratch,
        overwrite=overwrite,
        max_error=max_error,
    )
    result = Factorization.from_contents(contents)
    _point_to_compress(result, matrix)
    return result


def _point_to_compress(f: Factorization, matrix: Source) -> None:
    """A plain MMF keeps only a diagonal and a core, which does not suit every matrix."""
    size = 8 * f.stored_numbers
    if f.relative_error > POOR_ERROR:
        flaw = f"A plain MMF leaves a relative error of {f.relative_error:.2g} in {matrix.name}"
    elif size > matrix.nbytes:
        flaw = f"The MMF takes {format_bytes(size)}, more than the {format_bytes(matrix.nbytes)} of {matrix.name}"
    else:
        return
    logger.warning("%s. For a small and accurate operator, use `distmmf compress` (distmmf.compress).", flaw)


def plan_factorization(matrix: Source, options: Options, memory: int) -> Plan:
    """What the job takes with this much memory for a task; `TooLargeError` if that is too little."""
    if options.refine:
        require_room_to_refine(matrix, options, memory)
    return plan_matrix(matrix, options, memory)


def factorize_source(
    matrix: Source, job: Job, options: Options, prepared: Source | None = None, appendable: bool = False
) -> Factorization:
    """Factorize an opened matrix within a running job, which may have prepared it already."""
    job.require_scratch(plan_factorization(matrix, options, job.runner.memory).scratch_bytes)
    absent, marks = check_absent_chunks(matrix), matrix.marks()
    compile_ahead(job, matrix.shape[0], options.order)
    with single_threaded_blas():
        intake = take_in(prepared or matrix.prepare(job), job, options)
        rule = factorize_block(intake.block, intake.block_rows, matrix.shape[0], job, options.order)
        result = insert_rows(intake.active, rule, job, options, intake.exponent)
        result = refine(result, intake.source, intake.sketch, job, options.refine)
    info = {"options": asdict(options), "siblings": rule.siblings, "last_search": search_figures(result)}
    result = with_record(result.annotated(info), matrix, marks, absent, mending_of(intake.source))
    result = with_probes(result, intake.active.survey, options.seed, intake.exponent, intake.source)
    return keeping(result, intake.sketch or intake.source) if appendable else result
