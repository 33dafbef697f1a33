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
    DamagedStoreError,
    InputError,
    NotAccurateEnoughError,
    TooLargeError,
    TryAgainError,
)
from distmmf.jobs.checkpoints import checkpoint_folder, remove_checkpoints
from distmmf.jobs.identity import Identity, digest_of
from distmmf.jobs.records import RECORDS, Arrays, Records, run_recorded
from distmmf.jobs.scratch import DamagedScratchError, Scratch, noting_writes
from distmmf.runtime import Runner, format_bytes
from distmmf.runtime.provenance import provenance
from distmmf.store import Contents, read_store
from distmmf.store.folder import Folder, Location, open_folder
from distmmf.store.generations import Output, digest, open_output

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

    def __init__(self, runner: Runner, scratch: Scratch, resumable: bool = False) -> None:
        self.runner, self.scratch = runner, scratch
        self._records = Records(scratch) if resumable else None
        self._folders: Counter[str] = Counter()
        self.resumed_tasks = 0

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
        fresh = self.runner.map(label, run_recorded, tasks, self.scratch, function, *shared)
        results.update(zip(pending, fresh, strict=True))
        return [results[index] for index in range(len(items))]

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
    out: Location | None = None,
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
    out : path or URL, optional
        The store to write. If an identical job has finished there, its contents are returned at once.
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
        Refuse a result whose `relative_error` attribute is larger.
    """
    started = time.perf_counter()
    if max_error is not None and not max_error >= 0:
        raise InputError(f"max_error must be zero or more, not {max_error}")
    identity = Identity(body)
    with ExitStack() as stack:
        output = None if out is None else stack.enter_context(open_output(out, identity.origins))
        name = None if out is None and scratch is None else identity.digest()
        identity.watch_files()
        finished = _finished(output, name, update) if output and not overwrite else None
        if finished is not None:
            _require_accuracy(finished, max_error)
            # A kill just after the commit leaves checkpoints, which this removes.
            stack.enter_context(checkpoint_folder("finished", output, scratch))
            return cast(T, finished)

        runner = stack.enter_context(Runner(client, memory_limit))
        if plan is not None:
            plan(runner.memory)
        folder = None
        if name is not None:
            base = output.pointer.current if update and output and output.pointer else None
            folder = stack.enter_context(checkpoint_folder(digest([name, base]), output, scratch))
        fits_in_memory = runner.in_process and input_bytes <= min(_IN_MEMORY_BYTES, runner.memory // 2)
        if folder is None and not fits_in_memory:
            temporary = tempfile.TemporaryDirectory(prefix="distmmf-", ignore_cleanup_errors=True)
            folder = open_folder(stack.enter_context(temporary))
        job, result = _run_body(body, runner, folder, resumable=name is not None)
        identity.require_unchanged()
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
    """A damaged scratch file is made again by the task that wrote it. Failing that, all of scratch is, once."""
    repaired: set[str | None] = set()
    has_started_over = False
    while True:
        scratch = Scratch(folder.url if folder else None)
        _require_visible(scratch, runner)
        if resumable and not repaired and scratch.names(RECORDS):
            log.info("Resuming from the checkpoints in %s", scratch.url(""))
        job = Job(runner, scratch, resumable)
        try:
            return job, body(job)
        except DamagedScratchError as error:
            # To a worker that joined late and cannot see it, sound scratch looks damaged.
            _require_visible(Scratch(folder.url if folder else None), runner)
            if has_started_over or folder is None:
                raise TryAgainError(f"{error}, though it was just written; check that storage") from None
            is_new = error.name not in repaired and len(repaired) < _MOST_REPAIRS
            repaired.add(error.name)
            if resumable and is_new and Records(scratch).forget_writer_of(error.name):
                log.warning("Redoing some tasks, because %s", error)
            else:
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
