"""How much memory there is, and how much of it a task may take."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
from rich.filesize import decimal

from distmmf.errors import InputError, TooLargeError

USABLE_SHARE = 0.8
"""Dask pauses a worker above this share of its limit."""
RESTING_BYTES = 300_000_000
"""What a worker holds once it has imported Dask, Zarr, SciPy and Numba and loaded the kernels."""
PANEL_SHARE = 0.7


def parse_bytes(size: str | int) -> int:
    """Read a size such as "1GB" or "512MiB"."""
    if isinstance(size, str):
        import dask.utils

        try:
            size = dask.utils.parse_bytes(size or "nothing")
        except (ValueError, OverflowError):
            raise InputError(f"{size!r} is not a size; write it like 4GB or 512MiB") from None
    if size <= 0:
        raise InputError(f"a size must be positive, not {size}")
    return int(size)


def format_bytes(size: float) -> str:
    """Write a size in decimal units."""
    return decimal(int(size))


def task_memory(memory_limit: str | int | None, threads: int = 1, workers: int | None = None) -> int:
    """The bytes that one task may allocate on a worker process.

    Without a limit, this machine's memory is divided among `workers` (by default, one for each core).
    """
    if memory_limit is None:
        memory_limit = machine_memory() // (workers or default_workers())
    limit = parse_bytes(memory_limit)
    usable = int(limit * USABLE_SHARE) - RESTING_BYTES
    if usable <= 0:
        raise TooLargeError(
            f"a worker limited to {format_bytes(limit)} has no room beside its libraries; "
            "raise the memory limit to 500MB or more"
        )
    return usable // threads


def worker_limit(task_bytes: int) -> int:
    """The least memory limit under which a worker with one thread can run such a task."""
    return int((task_bytes + RESTING_BYTES) / USABLE_SHARE)


def require_memory(needed: float, available: float, what: str, remedy: str) -> None:
    """Refuse work that cannot fit."""
    if needed > available:
        raise TooLargeError(
            f"{what} needs {format_bytes(needed)} of memory, but {format_bytes(available)} is available; "
            + remedy
        )


def core_count() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_workers() -> int:
    """One for each core, as long as each gets a gigabyte."""
    from dask.system import CPU_COUNT

    return max(1, min(CPU_COUNT, machine_memory() // 10**9))


@cache
def machine_memory() -> int:
    """Physical memory, or less if SLURM or a container allows less."""
    return min(
        [psutil.virtual_memory().total, *_cgroup_limits(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))]
    )


def _cgroup_limits(membership: Path, mount: Path) -> list[int]:
    """The limits on this process's control group and on those above it. Dask looks only at the topmost."""
    limits = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controller, group = line.split(":", 2)
        file = "memory.limit_in_bytes" if controller else "memory.max"
        for folder in (Path(group), *Path(group).parents):
            with suppress(OSError, ValueError):
                limits.append(int((mount / controller / folder.relative_to("/") / file).read_text()))
    return limits


def panel_budget(memory: int) -> int:
    """The bytes that a panel may take in a task with this much memory."""
    return int(PANEL_SHARE * memory)
