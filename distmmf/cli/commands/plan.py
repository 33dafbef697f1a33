"""`distmmf plan`."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import click

from distmmf.cli.mmf_options import mmf_options
from distmmf.cli.options import json_option
from distmmf.cli.session import report
from distmmf.cli.source_options import source_or_shape_options

if TYPE_CHECKING:
    from distmmf.sources import Source

ASSUMED_LIMIT = "8GB"


@click.command()
@mmf_options
@click.option(
    "--shape", metavar="ROWS[xCOLUMNS]", help="Plan for float32 in 1024 × 1024 chunks, without a SOURCE."
)
@click.option("--components", type=click.IntRange(min=0), metavar="Q", help="Plan a PPCA of a table instead.")
@click.option("--compress", is_flag=True, help="Plan a compression instead.")
@click.option("--workers", type=click.IntRange(min=1), metavar="N", help="[default: one a core]")
@click.option(
    "--memory-limit",
    metavar="SIZE",
    help=f"For each worker.  [default: this machine's share; {ASSUMED_LIMIT} for more workers than it has cores]",
)
@json_option
@source_or_shape_options
def plan(
    source: Source | None,
    shape: str | None,
    components: int | None,
    compress: bool,
    workers: int | None,
    memory_limit: str | None,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Print the memory, scratch space and passes that a job would take, without running it.

    Give SOURCE, or a --shape alone.
    """
    from distmmf.runtime import format_bytes, parse_bytes, task_memory
    from distmmf.runtime.memory import core_count, default_workers, machine_memory, worker_limit

    if (source is None) == (shape is None):
        raise click.UsageError("give either SOURCE or --shape")
    if compress and components is not None:
        raise click.UsageError("give either --compress or --components")
    workers = workers or default_workers()
    limit = parse_bytes(
        memory_limit or (ASSUMED_LIMIT if workers > core_count() else machine_memory() // workers)
    )
    planned = _plan(source or _imagined(str(shape)), components, compress, task_memory(limit), arguments)
    needed = worker_limit(planned.task_bytes)
    text = (
        f"{planned}\n  workers            {workers:,}, limited to {format_bytes(limit)} each\n"
        f"  memory per worker  {format_bytes(needed)}, with its libraries and headroom"
    )
    report(
        planned.summary() | {"workers": workers, "memory_limit": limit, "worker_bytes": needed}, text, as_json
    )


def _imagined(shape: str) -> Source:
    import numpy as np

    from distmmf.sources.arrays import ArraySource

    if not (sides := re.fullmatch(r"(\d{1,8})(?:x(\d{1,8}))?", shape.replace(",", "").replace("_", ""))):
        raise click.BadParameter("write it like 1000000 or 1000000x256", param_hint="--shape")
    rows, columns = int(sides[1]), int(sides[2] or sides[1])
    zeros = ArraySource(np.broadcast_to(np.float32(0), (rows, columns)), "the shape")
    return zeros.replace(chunks=(min(rows, 1024), min(columns, 1024)))


def _plan(
    source: Source, components: int | None, compress: bool, memory: int, arguments: dict[str, Any]
) -> Any:
    from distmmf.sources import open_matrix, open_table

    if compress:
        from distmmf.compression.plan import plan_compression

        return plan_compression(open_matrix(source), memory)
    if components is not None:
        from distmmf.ppca.plan import plan_table

        return plan_table(open_table(source), components, memory)
    from distmmf.mmf.engine.options import Options
    from distmmf.mmf.factorize import plan_factorization

    return plan_factorization(open_matrix(source), Options(**arguments), memory)
