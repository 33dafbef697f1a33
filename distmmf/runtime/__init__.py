"""Running tasks on threads or on a Dask cluster, within a memory budget and with progress."""

from distmmf.runtime.memory import format_bytes, parse_bytes, require_memory, task_memory
from distmmf.runtime.runner import Runner
from distmmf.runtime.workspaces import workspace

__all__ = ["Runner", "format_bytes", "parse_bytes", "require_memory", "task_memory", "workspace"]
