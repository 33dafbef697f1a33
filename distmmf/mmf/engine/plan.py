"""What a factorization will take, worked out before it starts."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from math import ceil, isqrt
from typing import Any

from distmmf.mmf.engine import measure, sketched, sparse
from distmmf.mmf.engine.held import HELD_SIZE
from distmmf.mmf.engine.options import MEASURED_SIZE, STEPS_PER_SWEEP, Options
from distmmf.mmf.engine.random_matrix import WIDTH
from distmmf.mmf.engine.rows import dealer_runs
from distmmf.mmf.engine.tiles import plan_strips
from distmmf.runtime import format_bytes, require_memory
from distmmf.runtime.memory import panel_budget, worker_limit
from distmmf.sources import Source, plan_panels
from distmmf.sources.sparse import SparseRows

LEAST_SPARSE_BYTES = 4_000_000
CORE_COPIES = 4
BLOCK_COPIES = 6
DRIVER_BYTES_PER_ROW = 1000
REQUESTS_PER_READ = 2
"""A part of a scratch file takes one request for the file's index, and one for the part."""


def nonzeros_if_sparse(source: Source) -> int | None:
    """The nonzeros of a matrix that takes the sparse route, and None for any other."""
    if isinstance(source, SparseRows) and source.nnz <= sparse.DENSE_SHARE * source.shape[0] ** 2:
        return source.nnz
    return None


def largest_core(memory: int) -> int:
    return isqrt(memory // (8 * CORE_COPIES))


@dataclass(frozen=True)
class Plan:
    """The stages, passes, memory and scratch of a factorization."""

    size: int
    matrix_bytes: int
    stage_sizes: list[int]
    """The active rows at each stage, and last the trunk's."""
    passes: int
    tasks_per_pass: int
    chunk_reads: int | None
    """The chunks that all passes read; None for a source that has no chunks."""
    task_bytes: int
    driver_bytes: int
    scratch_bytes: int
    scratch_requests: int | None
    """Reads and writes; None for a sparse matrix, whose fill-in decides them."""
    result_bytes: int

    def summary(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        stages = " → ".join(f"{size:,}" for size in self.stage_sizes)
        reads = f", and {self.chunk_reads:,} reads of chunks in all" if self.chunk_reads else ""
        requests = f", in about {self.scratch_requests:,} requests" if self.scratch_requests else ""
        return "\n".join(
            [
                f"MMF of a {self.size:,} × {self.size:,} matrix ({format_bytes(self.matrix_bytes)})",
                f"  active rows        {stages}",
                f"  passes over input  {self.passes}, of {self.tasks_per_pass:,} tasks each{reads}",
                f"  memory per task    {format_bytes(self.task_bytes)}",
                f"  memory on driver   {format_bytes(self.driver_bytes)}",
                f"  scratch space      {format_bytes(self.scratch_bytes)}{requests}",
                f"  result             {format_bytes(self.result_bytes)}",
            ]
        )


def plan_matrix(source: Source, options: Options, memory: int) -> Plan:
    """Plan for tasks with `memory` bytes, or refuse. A tolerance counts as the least core; fill-in is a guess."""
    size, nonzeros, trunk = source.shape[0], nonzeros_if_sparse(source), options.trunk_size(source.shape[0])
    if nonzeros is not None:
        work = _sparse_work(size, nonzeros, options, memory)
    elif size <= HELD_SIZE:
        work = _Work(_halving(size, trunk), passes=1, tasks=1, held_size=size)
    else:
        work = _sketched_work(source, options, memory)
    passes, unread = work.passes, work.unread_share
    if options.refine and work.requests:
        passes, unread = passes + 1, 2 * unread
    elif options.refine:
        passes += 2 * STEPS_PER_SWEEP * options.refine + 4
    chunks = ceil(size / source.chunks[0]) * ceil(size / source.chunks[1])
    result_bytes = _level_bytes(size, options) + 16 * trunk**2
    in_one_piece = 8 * max(BLOCK_COPIES * options.block_size(size) ** 2, CORE_COPIES * trunk**2)
    plan = Plan(
        size=size,
        matrix_bytes=source.nbytes,
        stage_sizes=work.sizes,
        passes=passes,
        tasks_per_pass=work.tasks,
        chunk_reads=round((passes - unread) * chunks)
        if nonzeros is None and min(source.chunks) > 1
        else None,
        task_bytes=max(in_one_piece, work.task_bytes),
        driver_bytes=3 * result_bytes + DRIVER_BYTES_PER_ROW * size + 8 * CORE_COPIES * work.held_size**2,
        scratch_bytes=work.scratch_bytes,
        scratch_requests=work.requests,
        result_bytes=result_bytes,
    )
    needed = format_bytes(1.05 * worker_limit(plan.task_bytes))
    remedy = f"raise the memory limit (--memory-limit): a worker needs {needed}"
    if trunk > MEASURED_SIZE:
        remedy += ", or a smaller core"
    require_memory(plan.task_bytes, memory, f"A task on {size:,} rows", remedy)
    return plan


def sparse_panel_bytes(size: int, options: Options, memory: int) -> int:
    """The part of a task's memory that sparse entries may take."""
    return max(min(panel_budget(memory), memory - _level_bytes(size, options)), LEAST_SPARSE_BYTES)


def most_scratch(source: Source, order: int) -> int:
    """What a job's scratch could come to. A small sparse matrix can fill in entirely."""
    nonzeros = nonzeros_if_sparse(source)
    return (
        source.nbytes
        if nonzeros is None
        else 16 * min(sparse.spread(order) ** 2 * nonzeros, source.shape[0] ** 2)
    )


@dataclass(frozen=True)
class _Work:
    """The part of a plan that depends on the kind of matrix."""

    sizes: list[int]
    passes: int
    tasks: int
    held_size: int
    """The rows of the largest matrix that the driver holds."""
    task_bytes: int = 0
    scratch_bytes: int = 0
    requests: int | None = None
    unread_share: float = 0.0
    """The part of the matrix above the diagonal, which a measuring pass usually leaves out."""


def _level_bytes(size: int, options: Options) -> int:
    return 8 * (size - options.least_core(size)) * (options.order**2 + options.order + 2)


def _halving(size: int, trunk: int) -> list[int]:
    return [size, *_halving(max(trunk, ceil(size / 2)), trunk)] if size > trunk else [size]


def _sparse_work(size: int, nonzeros: int, options: Options, memory: int) -> _Work:
    panel_bytes, spread = sparse_panel_bytes(size, options, memory), sparse.spread(options.order)
    filled_bytes = sparse.BYTES_PER_ENTRY * min(max(spread * nonzeros, sparse.LEAST_FILL), size * size // 2)
    # Later stages take as much of the panel's share as their fill-in calls for.
    entry_bytes = min(panel_bytes, sparse.BYTES_PER_ENTRY * sparse.MOST_ENTRIES, spread * filled_bytes)
    return _Work(
        _halving(size, options.trunk_size(size)),
        passes=2,
        tasks=sparse.task_count(size, nonzeros, options.order, panel_bytes),
        held_size=min(size // 2, HELD_SIZE),
        task_bytes=entry_bytes + _level_bytes(size, options),
        scratch_bytes=filled_bytes,
    )


def _sketched_work(source: Source, options: Options, memory: int) -> _Work:
    size, item, trunk = source.shape[0], source.dtype.itemsize, options.trunk_size(source.shape[0])
    sizes, measured = [size], max(MEASURED_SIZE, trunk)
    while sizes[-1] > measured:
        sizes.append(max(measured, ceil(sketched.surviving_share(sizes[-1]) * sizes[-1])))
    strips = plan_strips(source, memory)
    panels = plan_panels(
        source.shape, source.chunks, source.dtype, measure.panel_bytes(source, options.order, memory)
    )
    is_copied = panels.rechunk and not source.reads_part_of_a_chunk
    panel_task = panels.width * size * item + panels.read_bytes + measure.held_bytes(size, options.order)

    # A task writes a file and its checkpoint. A group reads from every dealer: once to search, and once to rotate.
    files, receivers = ceil(size / strips.length), 1 + ceil(measured / measure.ACROSS_WIDTH)
    requests = 2 * files + len(panels.bounds) * (2 + REQUESTS_PER_READ * receivers) + receivers
    for rows in (rows for rows in sizes[:-1] if rows > HELD_SIZE):
        branches = ceil(rows / (sketched.USUAL_FILL * sketched.branch_size(rows)))
        dealers = len(dealer_runs(rows, ceil(rows / files)))
        groups = ceil(branches / sketched.group_size(branches))
        requests += REQUESTS_PER_READ * (files + 2 * dealers * groups) + 2 * dealers + 3 * groups
        files = groups
    if any(rows <= HELD_SIZE for rows in sizes[:-1]):  # The driver fetches the rows of the last stages.
        requests += REQUESTS_PER_READ * files
    return _Work(
        sizes[:-1] + _halving(measured, trunk),
        passes=2 + is_copied,
        tasks=len(panels.bounds),
        held_size=measured,
        task_bytes=max(strips.task_bytes, panel_task),
        scratch_bytes=size * item * (is_copied * size + WIDTH + max(2 * WIDTH, measured + WIDTH // 2)),
        requests=requests,
        unread_share=sum(start * (stop - start) for start, stop in panels.bounds) / size**2,
    )
