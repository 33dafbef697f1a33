"""Batch MMF, InsertRow, and the incremental algorithm made of the two."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from distmmf.errors import InputError
from distmmf.jobs.job import Job, run_job
from distmmf.mmf.engine.options import Options
from distmmf.mmf.paper.levels import LevelBuilder
from distmmf.mmf.paper.method import Method, RotationChoice, TupleChoice, require_feasible
from distmmf.mmf.result.factorization import Factorization
from distmmf.runtime import require_memory
from distmmf.sources import Source, check_absent_chunks, describe_entry, ensure_symmetric, open_matrix

if TYPE_CHECKING:
    from distributed import Client

# The matrix as read, scaled and rotated, then the active block and its Gram matrix.
MATRIX_COPIES = 5


def batch_mmf(
    source: Any,
    order: int = 3,
    core_size: int | None = None,
    *,
    search: TupleChoice = "exhaustive",
    rotations: RotationChoice = "optimal",
    dictionary_size: int = 100,
    seed: int = 0,
    client: Client | None = None,
) -> Factorization:
    """The paper's batch MMF: at each level, the tuple and rotation of least error.

    For small matrices, held in memory. `distmmf.factorize` is the one to use for work.

    Parameters
    ----------
    source : path, URL or array
        A symmetric matrix.
    order : int
        The rows in a tuple.
    core_size : int, optional
        The rows never retired. The default, `order - 1`, is the paper's full depth.
    search : {"exhaustive", "correlation"}
        Every tuple of active rows, in batches on the workers; or one random row and the rows of largest
        normalized inner product with it.
    rotations : {"optimal", "eigenvectors", "dictionary"}
        The wavelet is a minimum of the level's error, sought from each eigenvector of the tuple's block; or
        the best of those eigenvectors; or the best row in a dictionary of random orthogonal matrices.
    dictionary_size : int
        The matrices in that dictionary.
    seed : int
        Fixes the dictionary and every random choice of rows.
    client : distributed.Client, optional
        The cluster. By default the current one, else threads.

    Raises
    ------
    TooLargeError
        Before reading the matrix, if the job would take more than about an hour.
    """
    method = Method(order, search, rotations, dictionary_size, seed)
    matrix = open_matrix(source)
    size = matrix.shape[0]
    core = _core_size(core_size, method.order, size)

    def body(job: Job) -> Factorization:
        slots = job.runner.slots if search == "exhaustive" else 1
        require_feasible(method.batch_steps(size, core) // slots, size, order)
        levels = LevelBuilder(_read(matrix, job), method, job.runner, size)
        levels.descend(core)
        return levels.result(matrix.row_labels, _info("batch", method), np.arange(size))

    return _run(body, matrix, client)


def incremental_mmf(
    source: Any,
    order: int = 3,
    core_size: int | None = None,
    *,
    initial_size: int | None = None,
    search: TupleChoice = "exhaustive",
    rotations: RotationChoice = "optimal",
    dictionary_size: int = 100,
    seed: int = 0,
    client: Client | None = None,
) -> Factorization:
    """The paper's algorithm 3: batch MMF of a random block, then `insert_row` for the rest, in random order.

    Parameters
    ----------
    initial_size : int, optional
        The rows of the block. The default is a tenth of the matrix's, and at least the order.
    source, order, core_size, search, rotations, dictionary_size, seed, client
        As for `batch_mmf`. `search` finds the block's levels and the last level of each insertion.
    """
    method = Method(order, search, rotations, dictionary_size, seed)
    matrix = open_matrix(source)
    size = matrix.shape[0]
    core = _core_size(core_size, method.order, size)
    start = min(Options(initial_size=initial_size).initial_size or max(size // 10, method.order), size)
    # A standing tuple never grows, so the short tuples below full depth wait until every row is in.
    standing_core = max(core, method.order - 1)

    def body(job: Job) -> Factorization:
        steps = method.batch_steps(start, min(standing_core, start)) // job.runner.slots
        require_feasible(steps + method.insert_steps(start, size, standing_core), size, order)
        rows = np.random.default_rng(seed).permutation(size)
        levels = LevelBuilder(_read(matrix, job)[np.ix_(rows, rows)], method, job.runner, start)
        levels.descend(standing_core)
        for _ in range(start, size):
            levels.insert_next_row(standing_core)
        levels.descend(core)
        return levels.result(matrix.row_labels, {**_info("incremental", method), "initial_size": start}, rows)

    return _run(body, matrix, client)


def insert_row(
    factorization: Factorization,
    source: Any,
    *,
    search: TupleChoice = "exhaustive",
    rotations: RotationChoice = "optimal",
    dictionary_size: int = 100,
    seed: int = 0,
    client: Client | None = None,
) -> Factorization:
    """The paper's InsertRow, for each row that `source` has beyond those of `factorization`, one at a time.

    At each level the standing tuple competes with those that have one member replaced by the floating row. A
    wavelet that is knocked out floats in its turn. Only the graph is kept: every rotation is fitted afresh.

    Parameters
    ----------
    factorization : Factorization
        Of the leading rows of `source`, from any algorithm. Its order and core size carry over.
    source : path, URL or array
        The grown matrix, the new rows last.
    search, rotations, dictionary_size, seed, client
        As for `batch_mmf`. `search` finds the last level of each insertion.
    """
    method = Method(factorization.order, search, rotations, dictionary_size, seed)
    matrix = open_matrix(source)
    start, size, core = factorization.shape[0], matrix.shape[0], factorization.core_size
    if size <= start:
        raise InputError(
            f"{matrix.name} has {size:,} rows; give a matrix that extends the {start:,} factorized."
        )
    old, new = factorization.labels, matrix.row_labels
    if old is not None and new is not None and old.tolist() != new[:start].tolist():
        raise InputError(
            f"{matrix.name} does not begin with the factorized rows' labels; put the new rows last."
        )

    def body(job: Job) -> Factorization:
        require_feasible(method.insert_steps(start, size, core), size, method.order)
        levels = LevelBuilder(_read(matrix, job), method, job.runner, start)
        levels.count = factorization.levels
        levels.tuples[: levels.count] = factorization.tuples
        for _ in range(start, size):
            levels.insert_next_row(core)
        return levels.result(new, _info("insert_row", method), np.arange(size))

    return _run(body, matrix, client)


def _core_size(core_size: int | None, order: int, size: int) -> int:
    return min(Options(core_size=core_size).core_size or order - 1, size)


def _info(algorithm: str, method: Method) -> dict[str, Any]:
    return {"algorithm": algorithm, "options": asdict(method)}


def _run(body: Callable[[Job], Factorization], matrix: Source, client: Client | None) -> Factorization:
    return run_job(body, input_bytes=matrix.nbytes, client=client)


def _read(matrix: Source, job: Job) -> np.ndarray:
    everything = slice(0, matrix.shape[0])
    needed = MATRIX_COPIES * 8 * matrix.shape[0] ** 2
    require_memory(needed, job.runner.memory, "The paper's algorithm", "use distmmf.factorize")
    check_absent_chunks(matrix)
    prepared = matrix.prepare(job)
    entries = prepared.read(everything, everything).astype(np.float64)
    if not np.isfinite(entries).all():
        row, column = np.argwhere(~np.isfinite(entries))[0]
        raise InputError(
            f"{matrix.name} holds {entries[row, column]} at {describe_entry(matrix, row, column)}; "
            "fill or drop that row."
        )
    if np.array_equal(entries, entries.T):
        return entries
    ensure_symmetric(prepared, job, False)
    return entries / 2 + entries.T / 2
