"""One way to run tasks, wherever they run."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from distmmf.runtime import progress
from distmmf.runtime.memory import machine_memory, parse_bytes
from distmmf.runtime.threads import Threads
from distmmf.runtime.workspaces import release_workspaces

if TYPE_CHECKING:
    from distributed import Client, Worker

    from distmmf.runtime.workers import Workers

T = TypeVar("T")

_MOST_STREAMED = 16


def _call(function: Callable[..., T], shared: tuple[Any, ...], item: Any) -> T:
    return function(item, *shared)


def _current_client() -> Client | None:
    if "distributed" in sys.modules:
        from distributed import default_client

        with suppress(ValueError):
            return default_client()
    return None


def _current_worker() -> Worker | None:
    """The Dask worker in one of whose tasks this is called."""
    if "distributed" in sys.modules:
        from distributed import get_worker

        with suppress(ValueError):
            return get_worker()
    return None


class Runner:
    """Runs tasks on the given Dask client, else on the current one, else on threads. It starts no process.

    Inside a Dask task, waiting for other tasks could take the last free thread. So there it runs them on that
    task's own share of the worker, or, if it is given a client, gives the task's thread back.

    Attributes
    ----------
    slots : int
        How many tasks run at once.
    memory : int
        The bytes that one task may allocate.
    in_process : bool
        Whether tasks share the driver's memory.
    timings : dict
        Seconds spent so far, by label.
    """

    def __init__(self, client: Client | None = None, memory_limit: str | int | None = None) -> None:
        worker = _current_worker()
        self.client = client or (None if worker else _current_client())
        self.in_process = self.client is None
        self.timings: dict[str, float] = {}
        limit = None if memory_limit is None else parse_bytes(memory_limit)
        self._backend: Threads | Workers
        if self.client is None and worker:
            share = (worker.memory_manager.memory_limit or machine_memory()) // worker.state.nthreads
            self._backend = Threads(min(limit or share, share), most_threads=1)
        elif self.client is None:
            self._backend = Threads(limit)
        else:
            from distributed import secede

            from distmmf.runtime import workers

            if worker:
                # Dask raises this if an earlier job of the same task has seceded.
                with suppress(KeyError):
                    secede()
            self._backend = workers.Workers(self.client, limit)
        self.slots, self.memory = self._backend.slots, self._backend.memory

    def map(self, label: str, function: Callable[..., T], items: Iterable[Any], *shared: Any) -> list[T]:
        """`[function(item, *shared) for item in items]`. A task may run twice; it must not alter `shared`."""
        items = list(items)
        if not items:
            return []
        with self.timed(label, len(items)) as advance:
            return self._backend.map(label, partial(_call, function, shared), items, advance)

    def stream(
        self, label: str, function: Callable[..., T], items: Iterable[Any], *shared: Any
    ) -> Generator[T]:
        """`map` for results too large to hold together: they come in order, a few at a time."""
        items, work = list(items), partial(_call, function, shared)
        size = min(self.slots, _MOST_STREAMED)
        with self.timed(label, len(items)) as advance:
            for first in range(0, len(items), size):
                yield from self._backend.map(label, work, items[first : first + size], advance)

    def reduce(
        self,
        label: str,
        function: Callable[..., T],
        items: Iterable[Any],
        combine: Callable[[T, T], T],
        *shared: Any,
    ) -> T:
        """Fold `map`'s results with `combine(earlier, later)`, in a tree fixed by the number of items."""
        items = list(items)
        if not items:
            raise ValueError(f"{label}: nothing to reduce")
        with self.timed(label, len(items)) as advance:
            return self._backend.reduce(label, partial(_call, function, shared), items, combine, advance)

    @contextmanager
    def on_driver(self) -> Iterator[None]:
        """Run tasks on this process's threads meanwhile: for work that is smaller than a cluster's round trips."""
        if isinstance(self._backend, Threads):
            yield
            return
        cluster, self._backend = self._backend, Threads(None)
        try:
            yield
        finally:
            self._backend.close()
            self._backend = cluster

    def everywhere(self, function: Callable[[], T]) -> dict[str, T | Exception]:
        """What a quick function returns or raises in each worker process, by address."""
        return {} if isinstance(self._backend, Threads) else self._backend.everywhere(function)

    @contextmanager
    def timed(self, label: str, total: int = 1) -> Iterator[progress.Advance]:
        """Show and time a piece of work. It yields what to call as each of `total` parts ends."""
        started = time.perf_counter()
        with progress.display.get()(label, total) as advance:
            yield advance
        self.timings[label] = self.timings.get(label, 0.0) + time.perf_counter() - started

    def free_workspaces(self) -> None:
        """Give back the memory that tasks keep for reuse, here and on the workers."""
        if not isinstance(self._backend, Threads):
            self._backend.free_workspaces()
        release_workspaces()

    def close(self) -> None:
        if isinstance(self._backend, Threads):
            self._backend.close()
        self.free_workspaces()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
