"""How a table will be read and solved, and what that takes, from its shape alone."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import asdict, dataclass
from typing import Any

from distmmf.errors import TooLargeError
from distmmf.linalg.eigensolver import Eigensolver
from distmmf.ppca.summary import GRAM_TILE_ROWS
from distmmf.runtime import format_bytes, require_memory
from distmmf.sources import Source
from distmmf.sources.passes import plan_reading
from distmmf.sources.staging import BLOCK_BYTES

EXACT_SIDE = 2048
"""Up to this shorter side, an exact fit is also the quicker one."""
_LARGEST_WIDE_ROOT_BYTES = 256 << 20
# A merge holds two roots, their stack, and the Gram matrices and eigenvectors that join them.
_ROOT_COPIES = 12
_ROUTES = {
    "rows": "exactly, in one pass over blocks of rows",
    "columns": "exactly, in two passes over blocks of columns",
    "iterative": "iteratively, with a pass for each step",
}


@dataclass(frozen=True)
class TablePlan:
    """What a fit will do. Memory is that of one task, and does not grow with the number of rows."""

    samples: int
    features: int
    route: str
    block_length: int
    rechunk: bool
    task_bytes: int
    gap_task_bytes: int
    """What a pass of variational Bayes takes instead, should the table turn out to have gaps."""
    available_bytes: int

    def summary(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        unit = "columns" if self.route == "columns" else "rows"
        return (
            f"{self.samples:,} samples of {self.features:,} features, fitted {_ROUTES[self.route]}\n"
            f"blocks: {self.block_length:,} {unit}{', after a copy to scratch' if self.rechunk else ''}\n"
            f"memory for a task: {format_bytes(self.task_bytes)} ({format_bytes(self.gap_task_bytes)} with "
            f"gaps), of {format_bytes(self.available_bytes)}"
        )


def plan_table(
    source: Source,
    n_components: int | float | str,
    memory: int,
    solver: str = "auto",
    wants_root: bool = False,
) -> TablePlan:
    """Choose the first suitable route that fits into `memory` bytes a task, or raise `TooLargeError`.

    `wants_root` prefers the route that adding samples, or factor analysis in one pass, requires.
    """
    samples, features = source.shape
    short = min(samples, features)
    count = min(n_components, short) if isinstance(n_components, int) else 1
    exact = ["rows"]
    if samples < features:
        small = 8 * samples * features <= _LARGEST_WIDE_ROOT_BYTES
        exact = ["rows", "columns"] if small or wants_root else ["columns"]
    if solver == "exact":
        routes = exact
    elif solver == "iterative":
        routes = ["iterative"]
    elif short <= max(EXACT_SIDE, 8 * count) or wants_root or not isinstance(n_components, int):
        routes = [*exact, "iterative"]
    else:
        routes = ["iterative", *exact]

    plans = []
    for route in routes:
        reading = plan_reading(source, int(route == "columns"), memory)
        if route == "iterative":
            needed = reading.task_bytes + eigensolver_within(source, features, count, memory).nbytes
        else:
            needed = reading.task_bytes + _working_bytes(route, samples, features, count)
        with_gaps = plan_reading(source, 0, memory).task_bytes + _gap_bytes(features, count)
        plans.append(
            TablePlan(samples, features, route, reading.length, reading.rechunk, needed, with_gaps, memory)
        )
        if needed <= memory:
            return plans[-1]
    raise TooLargeError(
        f"fitting {source.name} needs {format_bytes(min(plan.task_bytes for plan in plans))} of memory "
        f"a task, but {format_bytes(memory)} is available; raise the memory limit"
        + (", or store it in smaller chunks" if "iterative" in routes else ', or use solver "auto"')
    )


def eigensolver_within(source: Source, features: int, count: int, memory: int) -> Eigensolver:
    """The one with the largest basis that fits into a task's memory, or else the smallest."""
    spare = memory - plan_reading(source, 0, memory).task_bytes
    solvers = [Eigensolver(features, count, most_blocks=blocks) for blocks in (12, 8, 6, 4)]
    return next((solver for solver in solvers if solver.nbytes <= spare), solvers[-1])


def require_gap_memory(source: Source, count: int, memory: int) -> None:
    needed = plan_reading(source, 0, memory).task_bytes + _gap_bytes(source.shape[1], count)
    work = f"variational Bayes with {count} components"
    require_memory(needed, memory, work, "ask for fewer, or raise the memory limit")


def most_components_with_gaps(source: Source, memory: int) -> int:
    """The most that `require_gap_memory` allows, but at least 1."""
    spare, width = memory - plan_reading(source, 0, memory).task_bytes, source.shape[1]
    return max(1, bisect_right(range(1, width), spare, key=lambda count: _gap_bytes(width, count)))


def require_root_memory(source: Source, samples: int, memory: int) -> None:
    needed = plan_reading(source, 0, memory).task_bytes + _working_bytes("rows", samples, source.shape[1], 0)
    require_memory(needed, memory, "adding samples", "fit all the rows together, or raise the memory limit")


def _working_bytes(route: str, samples: int, features: int, count: int) -> int:
    if route == "columns":
        return 8 * (_ROOT_COPIES * samples**2 + 4 * count * features + 2 * BLOCK_BYTES // 4)
    return 8 * features * (_ROOT_COPIES * features + GRAM_TILE_ROWS if samples > features else 4 * samples)


def _gap_bytes(features: int, count: int) -> int:
    """Each feature has a covariance of its own in the beliefs, the model and the sums, and a place in a tile."""
    return 8 * features * (6 * (count + 2) ** 2 + 4 * 64)
