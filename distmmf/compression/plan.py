"""What a compression will take. The result's size is known only once the random block has been tried."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from distmmf.compression.collecting import GROUP_BYTES
from distmmf.mmf.engine.options import Options
from distmmf.mmf.engine.plan import nonzeros_if_sparse, plan_matrix
from distmmf.runtime import format_bytes, require_memory
from distmmf.runtime.memory import machine_memory
from distmmf.sources import Source

BLOCK_SIZE = 1024
BYTES_PER_COUPLING, BYTES_PER_FACTOR_ENTRY, BYTES_PER_ROW = 80, 32, 2000
"""What the driver holds at its peak, while it rounds and codes the result."""
BYTES_PER_CANDIDATE = 30
"""The same for each coupling that is collected. About one in three is kept."""
SPILLED_SHARE = 1.5
"""Of the matrix's bytes: what goes to scratch if no entry of `Q C` is small."""
FULLEST_ROW, LEAST_DENSITY = 64, 1 / 256
"""Rotations would fill in a sparse matrix with emptier rows; and a pass over its zeros would take too long."""


def stays_sparse(matrix: Source) -> bool:
    """Whether the result is the sparse matrix itself, rounded."""
    size, nonzeros = matrix.shape[0], nonzeros_if_sparse(matrix)
    return (
        nonzeros is not None
        and size > BLOCK_SIZE
        and nonzeros < size * max(FULLEST_ROW, LEAST_DENSITY * size)
    )


def memory_for(size: int, rank: int, couplings: float) -> float:
    return size * (BYTES_PER_ROW + BYTES_PER_FACTOR_ENTRY * rank) + BYTES_PER_COUPLING * couplings


def memory_for_result(task_bytes: int, slots: int) -> int:
    """The result is put together on the driver, which may use as much as all tasks, up to half its machine."""
    return min(task_bytes * slots, machine_memory() // 2)


@dataclass(frozen=True)
class CompressionPlan:
    """Sizes are in bytes."""

    size: int
    matrix_bytes: int
    passes: int
    """Over the input, unless a prediction misses and a pass is repeated."""
    tasks_per_pass: int
    task_bytes: int
    driver_bytes: int
    """Without the result."""
    scratch_bytes: int
    """The least. Couplings add to it."""
    most_scratch_bytes: int

    def summary(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        return "\n".join(
            [
                f"Compression of a {self.size:,} × {self.size:,} matrix ({format_bytes(self.matrix_bytes)})",
                f"  passes over input  {self.passes}, of {self.tasks_per_pass:,} tasks each",
                f"  memory per task    {format_bytes(self.task_bytes)}",
                f"  memory on driver   {format_bytes(self.driver_bytes)}, and {BYTES_PER_COUPLING} bytes a coupling",
                f"  scratch space      {format_bytes(self.scratch_bytes)} to {format_bytes(self.most_scratch_bytes)}",
            ]
        )


def plan_compression(matrix: Source, memory: int) -> CompressionPlan:
    """What the job takes with this much memory for a task; `TooLargeError` if that is too little."""
    size = matrix.shape[0]
    if stays_sparse(matrix):
        held = BYTES_PER_COUPLING * (size + (nonzeros_if_sparse(matrix) or 0) // 2)
        require_memory(held, machine_memory(), f"Rounding {matrix.name}", "use a larger machine")
        return CompressionPlan(size, matrix.nbytes, 1, 1, min(held, memory), held, 0, 0)
    engine = plan_matrix(matrix, Options(initial_size=BLOCK_SIZE), memory)
    dense_bytes = size * size * matrix.dtype.itemsize
    return CompressionPlan(
        size=size,
        matrix_bytes=matrix.nbytes,
        passes=max(engine.passes, 2),
        tasks_per_pass=engine.tasks_per_pass,
        task_bytes=min(memory, engine.task_bytes + min(GROUP_BYTES, dense_bytes) // 2),
        driver_bytes=engine.driver_bytes + BYTES_PER_ROW * size,
        scratch_bytes=engine.scratch_bytes,
        most_scratch_bytes=engine.scratch_bytes + int(2 * SPILLED_SHARE * dense_bytes),
    )
