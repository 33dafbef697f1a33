"""Tasks on the workers of a Dask cluster."""

import asyncio
import pickle
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import suppress
from functools import partial
from itertools import chain, cycle
from typing import Any

import cloudpickle
import dask.config
from dask.utils import parse_timedelta
from distributed import Client, Future, KilledWorker
from distributed.client import ClosedClientError
from distributed.comm import CommClosedError

from distmmf.errors import TryAgainError
from distmmf.runtime.memory import machine_memory, task_memory
from distmmf.runtime.native import keep_freed_memory, single_threaded_blas
from distmmf.runtime.progress import Advance, log
from distmmf.runtime.workspaces import release_workspaces

DEFAULT_TIMEOUT = 600
_INLINE_BYTES = 32_000
_BUSY_CPU_PERCENT = 15
_UNQUEUED_PER_SLOT = 2
_LARGEST_BATCH = 8


def stall_timeout() -> float:
    """The seconds for which a job waits on a cluster that does nothing."""
    return parse_timedelta(dask.config.get("distmmf.timeout", DEFAULT_TIMEOUT))


def _run(work: Callable[..., Any], *arguments: Any) -> Any:
    keep_freed_memory(True)
    with single_threaded_blas():
        return work(*arguments)


def _run_pickled(item: bytes, work: bytes | Callable[[Any], Any]) -> Any:
    """Items travel pickled because Dask would search lists and tuples for keys and tasks."""
    return _run(pickle.loads(work) if isinstance(work, bytes) else work, pickle.loads(item))


def _batches(items: Sequence[Any], slots: int) -> Iterator[Sequence[Any]]:
    """Items go in batches, as a task costs the scheduler milliseconds. The last are small, so workers end together."""
    start = 0
    while start < len(items):
        size = min(max(1, (len(items) - start) // (3 * slots)), _LARGEST_BATCH)
        yield items[start : start + size]
        start += size


def _run_batch(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    return [work(item) for item in items]


def _restore_worker() -> None:
    release_workspaces()
    keep_freed_memory(False)


def _in_background(function: Callable[[], Any]) -> futures.Future:
    """Call a function on a thread of its own. Dask's calls can wait for ever, and that thread can be abandoned."""
    outcome: futures.Future = futures.Future()

    def call() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=call, name="distmmf-wait", daemon=True).start()
    return outcome


class Workers:
    """The scheduler reruns whatever a lost worker held. This class notices when nothing moves any more."""

    def __init__(self, client: Client, memory_limit: int | None) -> None:
        self._client = client
        self._timeout = stall_timeout()
        self._last_sign_of_life = time.monotonic()
        self.slots = 1
        while not (workers := self._workers()):
            log.info("Waiting for a worker to join")
            # A pending task also makes an adaptive cluster grow.
            self.map("wait", bool, [0], lambda: None)
        self.slots = sum(worker["nthreads"] for worker in workers)
        self.memory = min(
            task_memory(
                min(
                    filter(None, [worker["memory_limit"], memory_limit]),
                    default=machine_memory() // len(workers),
                ),
                worker["nthreads"],
            )
            for worker in workers
        )

    def map(
        self, label: str, work: Callable[[Any], Any], items: Sequence[Any], advance: Advance
    ) -> list[Any]:
        batches = list(_batches(items, self.slots))
        tasks = self._submit(label, partial(_run_batch, work), batches)
        sizes = {task.key: len(batch) for task, batch in zip(tasks, batches, strict=True)}
        return list(chain.from_iterable(self._gather(label, tasks, sizes, tasks, advance)))

    def reduce(
        self,
        label: str,
        work: Callable[[Any], Any],
        items: Sequence[Any],
        combine: Callable[[Any, Any], Any],
        advance: Advance,
    ) -> Any:
        level = leaves = self._submit(label, work, items)
        while len(level) > 1:
            pairs = len(level) // 2
            keys = _keys("combine", pairs)
            merged = self._client.map(partial(_run, combine), level[:-1:2], level[1::2], key=keys, priority=1)
            level = merged + level[2 * pairs :]
        return self._gather(label, leaves, {}, level, advance)[0]

    def everywhere(self, function: Callable[[], Any]) -> dict[str, Any]:
        """Call a function on every worker that answers promptly."""
        with suppress(TimeoutError):
            return _in_background(partial(self._client.run, function, on_error="return")).result(10)
        return {}

    def free_workspaces(self) -> None:
        with suppress(Exception):
            _in_background(partial(self._client.run, _restore_worker, on_error="ignore")).result(1)

    def _submit(self, label: str, work: Callable[[Any], Any], items: Sequence[Any]) -> list[Future]:
        payload = cloudpickle.dumps(work)
        shared: bytes | Future = payload
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            if len(payload) > _INLINE_BYTES and len(items) > 1:
                # Unlike scattered data, a task's result is made again when its worker dies.
                shared = self._client.submit(pickle.loads, payload, key=_keys("shared", 1)[0])
            pickled = [cloudpickle.dumps(item) for item in items]
            keys = _keys(label, len(items))
            if shared is payload or len(items) > _UNQUEUED_PER_SLOT * self.slots:
                return self._client.map(_run_pickled, pickled, [shared] * len(items), key=keys)
            # Dask spreads many tasks evenly, but sends a few all to the worker that holds what they share.
            homes = cycle([worker["address"] for worker in self._workers()] or [None])
            return [
                self._client.submit(
                    _run_pickled, item, shared, key=key, workers=home, allow_other_workers=home is not None
                )
                for item, key, home in zip(pickled, keys, homes, strict=False)
            ]

    def _gather(
        self, label: str, tasks: list[Future], sizes: dict[Any, int], results: list[Future], advance: Advance
    ) -> list[Any]:
        """Wait for the results. Each task that ends advances the progress by its entry in `sizes`, or else by one."""
        wanted = {result.key for result in results}

        def on_end(task: Future) -> None:
            if task.status == "finished":
                self._last_sign_of_life = time.monotonic()
                for _ in range(sizes.get(task.key, 1)):
                    advance()
                if task.key not in wanted:
                    task.release()

        for task in tasks:
            task.add_done_callback(on_end)
        try:
            return self._await(label, _in_background(partial(self._client.gather, results)))
        except KilledWorker:
            raise TryAgainError(
                f"{label}: one task's workers died again and again, probably for lack of memory; "
                "give them more and run the job again"
            ) from None
        except (futures.CancelledError, asyncio.CancelledError, ClosedClientError, CommClosedError):
            raise TryAgainError(f"{label}: the scheduler went away; run the job again") from None
        finally:
            for task in (*tasks, *results):
                task.release()

    def _await(self, label: str, outcome: futures.Future) -> Any:
        self._last_sign_of_life = time.monotonic()
        heartbeats: set[tuple[str, float]] = set()
        while not futures.wait([outcome], timeout=min(5, self._timeout / 4)).done:
            workers = self._workers()
            # A long task shows as a fresh heartbeat of a worker that is using its processor.
            busy = {
                (worker["id"], worker["last_seen"])
                for worker in workers
                if worker["status"] == "running" and worker["metrics"]["cpu"] > _BUSY_CPU_PERCENT
            }
            if busy - heartbeats:
                self._last_sign_of_life = time.monotonic()
            heartbeats = busy
            if time.monotonic() - self._last_sign_of_life > self._timeout and not outcome.done():
                cause = (
                    f"all {len(workers)} workers have stalled"
                    if workers
                    else "the cluster has had no workers"
                )
                raise TryAgainError(
                    f"{label}: {cause} for {self._timeout:g} s; check the cluster and run the job again"
                )
        return outcome.result()

    def _workers(self) -> list[dict[str, Any]]:
        try:
            asking = _in_background(lambda: self._client.sync(self._client.scheduler.identity, n_workers=-1))
            return [
                worker | {"address": address}
                for address, worker in asking.result(self._timeout)["workers"].items()
            ]
        except (OSError, AttributeError, RuntimeError):
            raise TryAgainError(
                "the scheduler does not answer; check the cluster and run the job again"
            ) from None


def _keys(label: str, count: int) -> list[tuple[str, int]]:
    """Keys are never used twice, because Dask would return its earlier result even if a file has changed since."""
    group = f"{label.replace(' ', '_')}-{uuid.uuid4().hex}"
    return [(group, index) for index in range(count)]
