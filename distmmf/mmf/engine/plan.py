"""What a factorization will take, worked out before it starts."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from math import ceil, isqrt
from typing import Any

from distmmf.mmf.engine import sketched, sparse
from distmmf.mmf.engine.held import HELD_SIZE
from distmmf.mmf.engine.options import BRANCH_SIZE, MEASURED_SIZE, STEPS_PER_SWEEP, Options
from distmmf.mmf.engine.random_matrix import WIDTH
from distmmf.runtime import format_bytes, require_memory
from distmmf.runtime.memory import panel_budget, worker_limit
from distmmf.sources import Source, plan_panels
from distmmf.sources.sparse import SparseRows

LEAST_SPARSE_BYTES = 4_000_000
CORE_COPIES = 4
TRUNK_COPIES = 6
DRIVER_BYTES_PER_ROW = 1000


def nonzeros_if_sparse(source: Source) -> int | None:
    """None if the dense route is the one to take."""
    if isinstance(source, SparseRows) and source.nnz <= sparse.DENSE_SHARE * source.shape[0] ** 2:
        return source.nnz
    return None


def largest_core(memory: int) -> int:
    return isqrt(memory // (8 * CORE_COPIES))


@dataclass(frozen=True)
class Plan:
    """Sizes are in bytes."""

    size: int
    matrix_bytes: int
    stage_sizes: list[int]
    """The active rows at each stage, and last the trunk's."""
    passes: int
    """Over the input."""
    tasks_per_pass: int
    task_bytes: int
    panel_bytes: int
    """The part of a task's memory that its columns, or sparse entries, may take."""
    driver_bytes: int
    scratch_bytes: int
    result_bytes: int

    def summary(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        stages = " → ".join(f"{size:,}" for size in self.stage_sizes)
        return "\n".join(
            [
                f"MMF of a {self.size:,} × {self.size:,} matrix ({format_bytes(self.matrix_bytes)})",
                f"  active rows        {stages}",
                f"  passes over input  {self.passes}, of {self.tasks_per_pass:,} tasks each",
                f"  memory per task    {format_bytes(self.task_bytes)}",
                f"  memory on driver   {format_bytes(self.driver_bytes)}",
                f"  scratch space      {format_bytes(self.scratch_bytes)}",
                f"  result             {format_bytes(self.result_bytes)}",
            ]
        )


def plan_matrix(source: Source, options: Options, memory: int) -> Plan:
    """Plan for tasks with `memory` bytes, or refuse. A tolerance counts as the least core; fill-in is a guess."""
    size, nonzeros = source.shape[0], nonzeros_if_sparse(source)
    least_panel = (
        min(size, BRANCH_SIZE) * size * source.dtype.itemsize if nonzeros is None else LEAST_SPARSE_BYTES
    )
    panel_bytes = max(panel_budget(memory), least_panel)
    while True:
        plan = _plan(source, nonzeros, options, panel_bytes)
        if plan.task_bytes <= memory or panel_bytes == least_panel:
            break
        panel_bytes = max(int(0.9 * panel_bytes), least_panel)
    needed = format_bytes(1.05 * worker_limit(plan.task_bytes))
    remedy = f"raise the memory limit (--memory-limit): a worker needs {needed}"
    if plan.stage_sizes[-1] > 1024:
        remedy += ", or a smaller core"
    require_memory(plan.task_bytes, memory, f"A task on {size:,} rows", remedy)
    return plan


def most_scratch(source: Source, order: int) -> int:
    """What a job's scratch could come to. A small sparse matrix can fill in entirely."""
    nonzeros = nonzeros_if_sparse(source)
    return (
        source.nbytes
        if nonzeros is None
        else 16 * min(sparse.spread(order) ** 2 * nonzeros, source.shape[0] ** 2)
    )


def _plan(source: Source, nonzeros: int | None, options: Options, panel_bytes: int) -> Plan:
    size, order = source.shape[0], options.order
    trunk, sizes = options.trunk_size(size), [size]
    while sizes[-1] > trunk:
        share = sketched.surviving_share(sizes[-1]) if nonzeros is None else sparse.SURVIVING_SHARE
        sizes.append(max(trunk, ceil(share * sizes[-1])))
    level_bytes = 8 * (size - options.least_core(size)) * (order**2 + order + 2)
    result_bytes = level_bytes + 16 * trunk**2
    in_one_piece = 8 * max(TRUNK_COPIES * options.block_size(size) ** 2, CORE_COPIES * trunk**2)
    passes = (
        _dense_passes(source, sizes, panel_bytes)
        if nonzeros is None
        else _sparse_passes(size, nonzeros, order, panel_bytes)
    )
    return Plan(
        size=size,
        matrix_bytes=source.nbytes,
        stage_sizes=sizes,
        passes=passes.count + (2 * STEPS_PER_SWEEP * options.refine + 4 if options.refine else 0),
        tasks_per_pass=passes.tasks,
        task_bytes=max(in_one_piece, passes.task_bytes + level_bytes),
        panel_bytes=panel_bytes,
        driver_bytes=3 * result_bytes + DRIVER_BYTES_PER_ROW * size,
        scratch_bytes=passes.scratch_bytes,
        result_bytes=result_bytes,
    )


@dataclass(frozen=True)
class _Passes:
    count: int
    tasks: int
    task_bytes: int
    scratch_bytes: int


def _sparse_passes(size: int, nonzeros: int, order: int, panel_bytes: int) -> _Passes:
    tasks = sparse.task_count(size, nonzeros, order, panel_bytes)
    filled_bytes = sparse.BYTES_PER_ENTRY * min(
        max(sparse.spread(order) * nonzeros, sparse.LEAST_FILL), size * size // 2
    )
    # Later stages, and the dense route, take as much of the panel's share as their fill-in calls for.
    task_bytes = min(
        panel_bytes, sparse.BYTES_PER_ENTRY * sparse.MOST_ENTRIES, sparse.spread(order) * filled_bytes
    )
    return _Passes(count=2, tasks=tasks, task_bytes=task_bytes, scratch_bytes=filled_bytes)


def _dense_passes(source: Source, sizes: list[int], panel_bytes: int) -> _Passes:
    size, item = source.shape[0], source.dtype.itemsize
    if size <= HELD_SIZE:
        return _Passes(count=1, tasks=1, task_bytes=0, scratch_bytes=0)
    panels = plan_panels(source.shape, source.chunks, source.dtype, panel_bytes)
    measured = max(MEASURED_SIZE, sizes[-1])
    return _Passes(
        count=2 + panels.rechunk,
        tasks=len(panels.bounds),
        task_bytes=panels.width * (size + measured + 2 * WIDTH) * item + panels.read_bytes,
        scratch_bytes=size * item * (panels.rechunk * size + WIDTH + max(2 * WIDTH, measured + WIDTH // 2)),
    )
