"""A job from start to end: the lock, the checkpoints, the work, the commit and the cleaning up."""

from __future__ import annotations

import logging
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from distmmf import __version__
from distmmf.errors import (
    ChangedInputError,
    DamagedStoreError,
    InputError,
    NotAccurateEnoughError,
    TooLargeError,
    TryAgainError,
)
from distmmf.jobs.checkpoints import RECORDS, checkpoint_folder, remove_checkpoints
from distmmf.jobs.scratch import DamagedScratchError, Scratch
from distmmf.runtime import Runner, format_bytes
from distmmf.runtime.provenance import provenance
from distmmf.store import Contents, read_store
from distmmf.store.folder import Folder, Location, open_folder
from distmmf.store.generations import Output, digest, open_output

if TYPE_CHECKING:
    from distributed import Client

log = logging.getLogger("distmmf")

T = TypeVar("T")
Arrays = dict[str, np.ndarray]

_IN_MEMORY_BYTES = 512 << 20


class Job:
    """What a job's body works with. If `resumable`, finished work is recorded and not done again."""

    def __init__(self, runner: Runner, scratch: Scratch, resumable: bool = False) -> None:
        self.runner, self.scratch = runner, scratch
        self._resumable = resumable
        self._recorded = set(scratch.names(RECORDS)) if resumable else set()
        self._uses: Counter[str] = Counter()
        self.resumed_tasks = 0
        if self._recorded:
            log.info("Resuming from the checkpoints in %s", scratch.url(""))

    def step(
        self, name: str, label: str, function: Callable[..., Arrays], items: Iterable[Any], *shared: Any
    ) -> list[Arrays]:
        """`runner.map` with a checkpoint for each task. Tasks return little; bulk data goes to scratch."""
        if not self._resumable:
            return self.runner.map(label, function, items, *shared)
        record = self._record(name)
        present = set(self.scratch.names(f"{RECORDS}/{record}")) if record in self._recorded else set()
        results: dict[str, Arrays] = {}
        tasks, pending = [], {}
        for index, item in enumerate(items):
            tasks.append(task := f"{RECORDS}/{record}/{index}")
            if str(index) in present:
                results[task] = self.scratch.read_all(task)
            else:
                pending[task] = item
        self.resumed_tasks += len(results)
        fresh = self.runner.map(label, _run_recorded, pending.items(), self.scratch, function, *shared)
        results.update(zip(pending, fresh, strict=True))
        return [results[task] for task in tasks]

    def checkpoint(self, name: str, compute: Callable[[], Arrays]) -> Arrays:
        """What `compute` returns, or returned before the job was interrupted."""
        if not self._resumable:
            return compute()
        record = self._record(name)
        if record in self._recorded:
            self.resumed_tasks += 1
            return self.scratch.read_all(f"{RECORDS}/{record}")
        result = compute()
        self.scratch.write(f"{RECORDS}/{record}", result)
        return result

    def require_scratch(self, needed: float) -> None:
        """Refuse, before any work, a job whose scratch cannot fit its disk. Its own checkpoints count as room."""
        room = self.scratch.room()
        if room is not None and needed > room:
            raise TooLargeError(
                f"the job needs {format_bytes(needed)} of scratch space, but {self.scratch.url('')} has room for "
                f"{format_bytes(room)}; point --scratch (scratch=) at a larger disk"
            )

    def _record(self, name: str) -> str:
        self._uses[name] += 1
        return f"{name.replace('/', '.')}.{self._uses[name]}"


def _run_recorded(
    task: tuple[str, Any], scratch: Scratch, function: Callable[..., Arrays], *shared: Any
) -> Arrays:
    name, item = task
    result = function(item, *shared)
    scratch.write(name, result)
    return result


def run_job(
    body: Callable[[Job], T],
    *,
    out: Location | None = None,
    identity: Callable[[], Any],
    input_bytes: int,
    client: Client | None = None,
    memory_limit: str | int | None = None,
    scratch: Location | None = None,
    overwrite: bool = False,
    update: bool = False,
    max_error: float | None = None,
    inputs: Iterable[Location | None] = (),
) -> T:
    """Run `body`, resuming where an identical job stopped, and commit the `Contents` that it returns.

    Parameters
    ----------
    body : callable
        The work. Whatever it returns other than `Contents` is handed back, and nothing is stored.
    out : path or URL, optional
        The store to write. If an identical job has finished there, its contents are returned at once.
    identity : callable
        Gives JSON that tells this input and these options from all others. With an `out` or a `scratch`
        it is called before the work and after it, and the job fails if the two differ.
    input_bytes : int
        The input's size, which decides whether scratch may stay in memory.
    client, memory_limit
        As for `Runner`.
    scratch : path or URL, optional
        Where to make the job's scratch folder; by default inside `out`, else in a temporary folder.
    overwrite : bool
        Do the work even if `out` holds a result, and replace that.
    update : bool
        `out` must hold a result, which `body` reads and the new one replaces.
    max_error : float, optional
        Refuse a result whose `relative_error` attribute is larger.
    inputs : paths or URLs
        What the job reads. An `out` that is one of them, holds one or lies in one is refused.
    """
    started = time.perf_counter()
    if max_error is not None and not max_error >= 0:
        raise InputError(f"max_error must be zero or more, not {max_error}")
    with ExitStack() as stack:
        output = None if out is None else stack.enter_context(open_output(out, inputs))
        name = None if out is None and scratch is None else digest([__version__, identity()])
        finished = _finished(output, name, update) if output and not overwrite else None
        folder = None
        if name is not None:
            base = output.pointer.current if update and output and output.pointer else None
            folder = stack.enter_context(checkpoint_folder(digest([name, base]), output, scratch))
        if finished is not None:
            _require_accuracy(finished, max_error)
            return cast(T, finished)

        runner = stack.enter_context(Runner(client, memory_limit))
        fits_in_memory = runner.in_process and input_bytes <= min(_IN_MEMORY_BYTES, runner.memory // 2)
        if folder is None and not fits_in_memory:
            temporary = tempfile.TemporaryDirectory(prefix="distmmf-", ignore_cleanup_errors=True)
            folder = open_folder(stack.enter_context(temporary))
        job, result = _run_body(body, runner, folder, resumable=name is not None)
        if name is not None and name != digest([__version__, identity()]):
            raise ChangedInputError("the input changed while the job read it; run again once it is complete")
        if not isinstance(result, Contents):
            return result

        _require_accuracy(result, max_error)
        run = {
            "timings": runner.timings | {"total": time.perf_counter() - started},
            "provenance": provenance() | {"slots": runner.slots, "resumed_tasks": job.resumed_tasks},
        }
        contents = replace(result, attrs=result.attrs | run)
        if output is not None:
            with runner.timed("store"):
                output.commit(contents, name)
        return cast(T, contents)


def _finished(output: Output, name: str | None, update: bool) -> Contents | None:
    """The result of an identical job. Any other result is refused, unless it is to be updated."""
    if output.pointer is not None and output.pointer.job == name:
        try:
            contents = read_store(output.folder.url)
        except DamagedStoreError:
            if update:
                raise
            log.warning("%s holds a damaged result of this job; making it again", output.folder.url)
            return None
        log.info("%s already holds the result of this job", output.folder.url)
        return contents
    if not update:
        output.require_vacant()
    return None


def _require_accuracy(contents: Contents, max_error: float | None) -> None:
    if max_error is not None and not (error := contents.attrs["relative_error"]) <= max_error:
        raise NotAccurateEnoughError(
            f"the relative error {error:.4g} is above the most allowed, {max_error:g}, so the output is "
            "unchanged; raise the order or the core size"
        )


def _run_body(
    body: Callable[[Job], T], runner: Runner, folder: Folder | None, resumable: bool
) -> tuple[Job, T]:
    """Damaged scratch is thrown away and made again, once."""
    has_started_over = False
    while True:
        scratch = Scratch(folder.url if folder else None)
        _require_visible(scratch, runner)
        job = Job(runner, scratch, resumable)
        try:
            return job, body(job)
        except DamagedScratchError as error:
            # To a worker that joined late and cannot see it, sound scratch looks damaged.
            _require_visible(Scratch(folder.url if folder else None), runner)
            if has_started_over or folder is None:
                raise TryAgainError(f"{error}, though it was just written; check that storage") from None
            log.warning("Starting over, because %s", error)
            remove_checkpoints(folder)
            has_started_over = True


def _require_visible(scratch: Scratch, runner: Runner) -> None:
    if runner.in_process:
        return
    probe = f"probe-{uuid.uuid4().hex}"
    scratch.write(probe, {})
    outcomes = runner.everywhere(partial(_probe, scratch, probe, __version__))
    scratch.remove("probe-")
    for worker, outcome in outcomes.items():
        if isinstance(outcome, ImportError):
            raise InputError(f"the worker at {worker} needs the driver's packages: {outcome}")
        if isinstance(outcome, InputError):
            raise InputError(
                f"the worker at {worker} cannot use the scratch folder {scratch.url('')} ({outcome}); "
                "point --scratch (scratch=) at a shared folder or an S3 URL"
            )


def _probe(scratch: Scratch, name: str, version: str) -> Exception | None:
    if version != __version__:
        return ImportError(f"it has distmmf {__version__}, not {version}")
    try:
        if not scratch.exists(name):
            return InputError("it does not see the driver's files")
        scratch.write(f"{name}-{uuid.uuid4().hex}", {})
    except (OSError, InputError, TryAgainError) as error:
        return InputError(str(error))
    return None
