"""A job from start to end: the lock, the checkpoints, the work, the commit and the cleaning up."""

from __future__ import annotations

import logging
import math
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from distmmf.errors import (
    DamagedStoreError,
    InputError,
    NotAccurateEnoughError,
    TooLargeError,
    TryAgainError,
)
from distmmf.jobs.checkpoints import job_folders, remove_checkpoints, remove_leftovers
from distmmf.jobs.identity import Identity, digest_of
from distmmf.jobs.records import RECORDS, Arrays, Records, run_recorded, wait_for_records
from distmmf.jobs.scratch import DamagedScratchError, Scratch, noting_writes
from distmmf.jobs.visibility import blind_worker, require_visible_scratch
from distmmf.runtime import Runner, format_bytes
from distmmf.runtime.provenance import provenance
from distmmf.store import Contents
from distmmf.store.folder import Folder, Location, open_folder
from distmmf.store.generations import ResultStore
from distmmf.store.outputs import Output
from distmmf.store.publishing import Draft

if TYPE_CHECKING:
    from distributed import Client

log = logging.getLogger("distmmf")

T = TypeVar("T")

_IN_MEMORY_BYTES = 512 << 20
_TASKS_IN_A_ROUND = 32
_MOST_REPAIRS = 32
_POSITION = ".position"


class Job:
    """What a job's body works with. If `resumable`, finished work is recorded and not done again.

    A saved value is a dictionary of arrays, or a NamedTuple or dataclass of arrays whose class is given as
    `kind`. Names need not be unique: they are counted, within the checkpoint or iteration that encloses them.
    """

    draft: Folder
    """Where the body prepares an output that is published as it lies, not encoded from `Contents`."""

    def __init__(self, runner: Runner, scratch: Scratch, resumable: bool = False) -> None:
        self.runner, self.scratch = runner, scratch
        self._records = Records(scratch) if resumable else None
        self._folders: Counter[str] = Counter()
        self.resumed_tasks = 0
        self.on_confirmed: Callable[[str], None] = lambda digest: None

    def new_folder(self, name: str) -> str:
        """A folder in scratch for this use of a name alone. A resumed job gets the same one."""
        self._folders[name] += 1
        return self._records.name(f"{name}-files") if self._records else f"{name}.{self._folders[name]}"

    def step(
        self, name: str, label: str, function: Callable[..., Arrays], items: Iterable[Any], *shared: Any
    ) -> list[Arrays]:
        """`runner.map` with a checkpoint for each task. Tasks return little; bulk data goes to scratch.

        A task is done again if its item has changed, or if a scratch file that it wrote is lost.
        """
        if self._records is None:
            return self.runner.map(label, function, items, *shared)
        items = list(items)
        record, marks = self._records.name(name), [digest_of(item) for item in items]
        results = self._records.read_tasks(record, marks)
        self.resumed_tasks += len(results)
        pending = [index for index in range(len(items)) if index not in results]
        tasks = [(f"{record}/{index}", marks[index], items[index]) for index in pending]
        try:
            fresh = self.runner.map(label, run_recorded, tasks, self.scratch, function, *shared)
        finally:
            if self.scratch.is_remote:
                self._wait_for_records()
        results.update(zip(pending, fresh, strict=True))
        return [results[index] for index in range(len(items))]

    def _wait_for_records(self) -> None:
        """Otherwise one could be written after it has been removed."""
        wait_for_records()
        # Where the cluster is lost, the step's own error says so.
        with suppress(Exception):
            self.runner.everywhere(wait_for_records)

    def checkpoint(self, name: str, compute: Callable[[], T], kind: Callable[..., Any] = dict) -> T:
        """What `compute` returns, or returned before the job was interrupted."""
        if self._records is None:
            return compute()
        record = self._records.name(name)
        if (saved := self._resume(record)) is not None:
            return kind(**saved)
        with self._records.inside(record), noting_writes() as files:
            result = compute()
        self._records.write(record, _fields(result), files)
        return result

    def iterate(
        self,
        name: str,
        start: Callable[[], T],
        advance: Callable[[T], T],
        is_final: Callable[[T], bool],
        kind: Callable[..., Any] = dict,
    ) -> T:
        """Advance a state until it is final. Only the latest is kept, so scratch does not grow."""
        if self._records is None:
            state = start()
            while not is_final(state):
                state = advance(state)
            return state
        record, turn = self._records.name(name), 0
        if (saved := self._resume(record)) is None:
            with self._records.inside(f"{record}.start"):
                state = start()
        else:
            turn, state = int(saved.pop(_POSITION)), kind(**saved)
        while not is_final(state):
            with self._records.inside(f"{record}.{turn}"):
                state = advance(state)
            self._records.write(record, _fields(state) | {_POSITION: np.asarray(turn + 1)})
            self._records.remove_inside(f"{record}.{turn}")
            turn += 1
        return state

    def fold(
        self,
        name: str,
        label: str,
        function: Callable[..., T],
        spans: list[slice],
        combine: Callable[[T, T], T],
        *shared: Any,
        kind: Callable[..., Any] = dict,
    ) -> T:
        """`runner.reduce` over consecutive spans. A long fold goes in rounds, and saves its total after each.

        It resumes at the position that it had reached, even if the spans are now cut otherwise.
        """
        total: Any = None
        record = self._records.name(name) if self._records else ""
        if (saved := self._resume(record)) is not None:
            done, total = int(saved.pop(_POSITION)), kind(**saved)
            spans = [slice(max(span.start, done), span.stop) for span in spans if span.stop > done]
        size = max(_TASKS_IN_A_ROUND, 4 * self.runner.slots)
        for first in range(0, len(spans), size):
            part = self.runner.reduce(label, function, spans[first : first + size], combine, *shared)
            total = part if total is None else combine(total, part)
            if self._records and first + size < len(spans):
                self._records.write(
                    record, _fields(total) | {_POSITION: np.asarray(spans[first + size].start)}
                )
        return total

    def confirm_input(self, digest: str) -> None:
        """Add to the job's identity the digest of an input whose content is known only once it is computed."""
        self.on_confirmed(digest)
        if self._records:
            self._records.confirm(digest)

    def require_scratch(self, needed: float) -> None:
        """Refuse, before any work, a job whose scratch cannot fit its disk. Its own checkpoints count as room."""
        room = self.scratch.room()
        if room is not None and needed > room:
            raise TooLargeError(
                f"the job needs {format_bytes(needed)} of scratch space, but {self.scratch.url('')} has room for "
                f"{format_bytes(room)}; point --scratch (scratch=) at a larger disk"
            )

    def _resume(self, record: str) -> Arrays | None:
        saved = self._records.read(record) if self._records else None
        self.resumed_tasks += saved is not None
        return saved


def _fields(value: Any) -> Arrays:
    if isinstance(value, dict):
        return value
    return value._asdict() if isinstance(value, tuple) and hasattr(value, "_asdict") else vars(value)


def run_job(
    body: Callable[[Job], T],
    *,
    out: Location | Output | None = None,
    input_bytes: int,
    plan: Callable[[int], object] | None = None,
    client: Client | None = None,
    memory_limit: str | int | None = None,
    scratch: Location | None = None,
    overwrite: bool = False,
    update: bool = False,
    max_error: float | None = None,
) -> T:
    """Run `body`, resuming where an identical job stopped, and commit the `Contents` that it returns.

    Parameters
    ----------
    body : callable
        The work. Whatever it returns other than `Contents` is handed back, and nothing is stored.
        All that it captures (as a closure, a `partial` or a method) makes the job's identity, so it should
        capture nothing that only says where the job runs. The job fails if a source among those changes
        meanwhile, and an `out` that is such a source, holds one or lies in one is refused.
    out : path, URL or Output, optional
        The store to write. If an identical job has finished there, its contents are returned at once.
        Another kind of `Output` publishes the `Draft` that the body returns.
    input_bytes : int
        The input's size, which decides whether scratch may stay in memory.
    plan : callable, optional
        Takes the bytes that a task may use, and refuses a job that cannot fit. It is called before any
        checkpoint is touched.
    client, memory_limit
        As for `Runner`.
    scratch : path or URL, optional
        Where to make the job's scratch folder; by default inside `out`, else in a temporary folder.
    overwrite : bool
        Do the work even if `out` holds a result, and replace that.
    update : bool
        `out` must hold a result, which `body` reads and the new one replaces.
    max_error : float, optional
        Refuse a result whose `relative_error` attribute is larger. The result records it, for later updates.
    """
    started = time.perf_counter()
    if max_error is not None and not max_error >= 0:
        raise InputError(f"max_error must be zero or more, not {max_error}")
    identity = Identity(body)
    output = out if out is None or isinstance(out, Output) else ResultStore(out)

    def run_and_commit(job: Job) -> Any:
        claim.reset()
        job.on_confirmed = claim.extend
        result = body(job)
        identity.require_unchanged()
        if isinstance(result, Contents):
            _require_accuracy(result, max_error)
            run: dict[str, Any] = {
                "timings": job.runner.timings | {"total": time.perf_counter() - started},
                "provenance": provenance() | {"slots": job.runner.slots, "resumed_tasks": job.resumed_tasks},
            }
            if max_error is not None:
                run["max_error"] = max_error if math.isfinite(max_error) else None
            result = replace(result, attrs=result.attrs | run)
            if output is None:
                return result.apart_from_scratch()
        elif output is None or not isinstance(result, Draft):
            return result
        claim.settle(is_final=True)
        # Workers that share only the scratch folder leave the writing to the driver.
        has_tasks = scratch is not None and isinstance(result, Contents) and result.lazy
        runner = None if has_tasks and blind_worker(output.work, job.runner) else job.runner
        with job.runner.timed("store"):
            return output.commit(result, claim.name, runner)

    with output.locked(identity.origins) if output else nullcontext(), ExitStack() as stack:
        is_resumable = output is not None or scratch is not None
        claim = _Claim(identity.digest() if is_resumable else "", None if overwrite else output, update)
        identity.watch_files()
        try:
            claim.settle()
            runner = stack.enter_context(Runner(client, memory_limit))
            if plan is not None:
                plan(runner.memory)
            folder = draft = None
            if is_resumable:
                name = digest_of([claim.name, output.version if update and output else None])
                folder, draft = stack.enter_context(job_folders(name, output, scratch))
            elif not runner.in_process or input_bytes > min(_IN_MEMORY_BYTES, runner.memory // 2):
                temporary = tempfile.TemporaryDirectory(prefix="distmmf-", ignore_cleanup_errors=True)
                folder = open_folder(stack.enter_context(temporary))
            return _run_repairing(run_and_commit, runner, folder, draft)
        except _AlreadyFinished as finished:
            assert output is not None
            _require_accuracy(finished.result, max_error)
            log.info("%s already holds the result of this job", output.folder.url)
            remove_leftovers(output, scratch)
            return finished.result


class _AlreadyFinished(BaseException):
    """Unwinds a job whose result is there. No handler of errors on the way should catch it."""

    def __init__(self, result: Any) -> None:
        self.result = result


class _Claim:
    """A job's name, held against that of the job whose result the output holds. Any other result is refused.

    The name grows by a digest for each lazy input, so a stored name that begins alike puts the answer off.
    """

    def __init__(self, name: str, output: Output | None, update: bool) -> None:
        self.name = self._first_name = name
        self._output, self._update = output, update

    def reset(self) -> None:
        self.name = self._first_name

    def extend(self, digest: str) -> None:
        self.name += f".{digest}"
        self.settle()

    def settle(self, is_final: bool = False) -> None:
        output = self._output
        if output is None or (not is_final and (output.job or "").startswith(f"{self.name}.")):
            return
        self._output = None
        if output.job == self.name:
            try:
                raise _AlreadyFinished(output.read())
            except DamagedStoreError:
                if self._update:
                    raise
                log.warning("%s holds a damaged result of this job; making it again", output.folder.url)
        elif not self._update:
            output.require_vacant()


def _require_accuracy(contents: Contents, max_error: float | None) -> None:
    if max_error is not None and not (error := contents.attrs["relative_error"]) <= max_error:
        raise NotAccurateEnoughError(
            f"the relative error {error:.4g} is above the most allowed, {max_error:g}, so the output is "
            "unchanged; raise the order or the core size"
        )


def _run_repairing(
    body: Callable[[Job], T], runner: Runner, folder: Folder | None, draft: Folder | None
) -> T:
    """A damaged scratch file is made again by the task that wrote it. Failing that, all of scratch is, once."""
    if folder is None:
        return body(Job(runner, Scratch()))
    repaired: set[str | None] = set()
    has_started_over = False
    while True:
        scratch = Scratch(folder.url)
        require_visible_scratch(folder, runner)
        job = Job(runner, scratch, resumable=draft is not None)
        if draft is not None:
            job.draft = draft
            if not repaired and scratch.names(RECORDS):
                log.info("Resuming from the checkpoints in %s", folder.url)
        try:
            return body(job)
        except DamagedScratchError as error:
            # To a worker that joined late and cannot see it, sound scratch looks damaged.
            folder.create()
            require_visible_scratch(folder, runner)
            if has_started_over:
                raise TryAgainError(f"{error}, though it was just written; check that storage") from None
            is_new = error.name not in repaired and len(repaired) < _MOST_REPAIRS
            repaired.add(error.name)
            if is_new and Records(scratch).forget_writer_of(error.name):
                log.warning("Redoing some tasks, because %s", error)
            else:
                log.warning("Starting over, because %s", error)
                remove_checkpoints(folder)
                has_started_over = True
