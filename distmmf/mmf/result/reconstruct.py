"""The entries of an operator, in memory, lazily, or in a Zarr array."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import psutil
from numpy.typing import DTypeLike

from distmmf.errors import InputError, TooLargeError
from distmmf.jobs.job import Job, run_job
from distmmf.jobs.records import Arrays
from distmmf.linalg.operands import TILE_WIDTH, SymmetricOperator
from distmmf.sources.protocol import spans
from distmmf.sources.writers import Variable
from distmmf.sources.writers.zarr_stores import ChunkWriter, as_result, draft_folder, gather_draft
from distmmf.store.publishing import Draft, ZarrOutput

if TYPE_CHECKING:
    import dask.array

STRIP_BYTES = 64 * 2**20
CHUNK_ENTRIES = 2**20


def _strip(operator: SymmetricOperator, start: int, stop: int) -> np.ndarray:
    """Rows `start:stop`, which by symmetry are those columns."""
    strip = np.empty((stop - start, operator.shape[0]))
    for span in spans(stop - start, TILE_WIDTH):
        strip[span] = operator._columns(slice(start + span.start, start + span.stop)).T
    return strip


def to_dense(operator: SymmetricOperator) -> np.ndarray:
    size = operator.shape[0]
    if 8 * size**2 > psutil.virtual_memory().available:
        raise TooLargeError(
            f"A dense {size:,} × {size:,} matrix needs {8 * size**2 / 1e9:,.1f} GB, more than is free; "
            "use to_dask or to_zarr."
        )
    return _strip(operator, 0, size)


def to_dask(operator: SymmetricOperator, rows: int | None) -> dask.array.Array:
    import dask
    import dask.array

    size = operator.shape[0]
    if rows is None:
        rows = _strip_rows(size)
    if rows < 1:
        raise InputError(f"A strip needs at least one row, not {rows}.")
    # As a task's argument the operator is in the graph once, not once for each strip.
    shared = dask.delayed(operator, traverse=False)
    name = f"reconstruct-{shared.key}-{rows}"
    bounds = [(start, min(start + rows, size)) for start in range(0, size, rows)]
    graph = {(name, index, 0): (_strip, shared.key, *bound) for index, bound in enumerate(bounds)}
    chunks = tuple(stop - start for start, stop in bounds), (size,)
    return dask.array.Array({**shared.dask, **graph}, name, chunks, meta=np.empty((0, 0)))


def to_zarr(operator: SymmetricOperator, store: str | os.PathLike[str], dtype: DTypeLike) -> None:
    if np.dtype(dtype).kind != "f":
        raise InputError(f"The entries need a floating-point dtype, not {np.dtype(dtype)}.")
    output, size = ZarrOutput(store, "reconstruction"), operator.shape[0]
    height = min(size, _strip_rows(size))
    # A strip is a whole row of chunks, so no two tasks write to the same one.
    chunks = (height, min(size, CHUNK_ENTRIES // height))
    variable = Variable("", ("row", "column"), (size, size), np.dtype(dtype))

    def body(job: Job) -> Draft:
        folder, step = draft_folder(job, chunks)
        writer = ChunkWriter(folder, variable, chunks, compress=True)
        draft = gather_draft(
            folder, job.step(step, "Writing", _write_strip, spans(size, height), operator, writer)
        )
        return replace(draft, root=writer.metadata({}))

    output.check()
    if output.is_taken:
        raise InputError(f"{output.folder.url} exists already; remove it or choose another name.")
    run_job(body, out=output, input_bytes=0)


def _write_strip(rows: slice, operator: SymmetricOperator, writer: ChunkWriter) -> Arrays:
    return as_result(writer.write(_strip(operator, rows.start, rows.stop), rows.start))


def _strip_rows(size: int) -> int:
    return min(max(STRIP_BYTES // (8 * size), 1), 1024)
