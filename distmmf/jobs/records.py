"""The files in scratch that say what a job has finished, what that returned, and which files it wrote."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from distmmf.jobs.scratch import DamagedScratchError, Scratch, noting_writes
from distmmf.store.files import CONCURRENT_FILES, concurrently

Arrays = dict[str, np.ndarray]

RECORDS = "steps"
_FILES, _ITEM = ".files", ".item"
_INSIDE = "+"
_INPUT = "confirmed-input"
_LONGEST_WAIT_SECONDS = 8

_writers = ThreadPoolExecutor(CONCURRENT_FILES, "distmmf-records")
_unwritten: set[Future[None]] = set()


class Records:
    """A step has a folder with a record for each task; anything else has one record. A damaged one is absent."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._present = set(scratch.names(RECORDS))
        self._uses: Counter[str] = Counter()
        self._scope = ""

    def name(self, name: str) -> str:
        """The record for this use of a name."""
        name = self._scope + name.replace("/", ".").replace(_INSIDE, ".")
        self._uses[name] += 1
        return f"{name}.{self._uses[name]}"

    @contextmanager
    def inside(self, record: str) -> Iterator[None]:
        """Count names apart meanwhile, because a resumed job may skip all of this."""
        outer, self._scope = self._scope, record + _INSIDE
        try:
            yield
        finally:
            self._scope = outer

    def read(self, record: str) -> Arrays | None:
        saved = self._read(record) if record in self._present else None
        return None if saved is None else _returned(saved)

    def read_tasks(self, record: str, marks: list[str]) -> dict[int, Arrays]:
        """What a step's finished tasks returned, by index. Records of other items than `marks` are removed."""
        names = self._tasks(record) if record in self._present else []
        self._present.add(record)
        results = {}
        for name, saved in zip(names, concurrently(self._read, names), strict=True):
            index = int(name.rpartition("/")[2])
            if saved is not None and index < len(marks) and saved[_ITEM] == marks[index]:
                results[index] = _returned(saved)
            else:
                # The task that takes its place may overwrite its files.
                self._remove(name)
        return results

    def write(self, record: str, arrays: Arrays, files: Iterable[str] = ()) -> None:
        _write(self._scratch, record, arrays, files)
        self._present.add(record)

    def confirm(self, digest: str) -> None:
        """Record what an input holds, and forget all work that may have been done on other contents."""
        record = self.name(_INPUT)
        saved = self.read(record)
        if saved is None or saved["digest"] != digest:
            for name in [name for name in self._present if _INPUT not in name]:
                self._remove(name)
            self.write(record, {"digest": np.array(digest)})

    def remove_inside(self, record: str) -> None:
        for name in [name for name in self._present if name.startswith(record + _INSIDE)]:
            self._remove(name)

    def forget_writer_of(self, file: str | None) -> bool:
        """Have a file made again, with all others that its step has lost. False if no record claims it."""
        for record in sorted(self._present):
            names = self._tasks(record) or [record]
            written = {
                name: saved[_FILES].tolist()
                for name, saved in zip(names, concurrently(self._read, names), strict=True)
                if saved is not None
            }
            if any(file in files for files in written.values()):
                for outer in [name for name in self._present if record.startswith(name + _INSIDE)]:
                    self._remove(outer)
                for name, files in written.items():
                    if file in files or not all(map(self._scratch.exists, files)):
                        self._remove(name)
                return True
        return False

    def _tasks(self, record: str) -> list[str]:
        return [f"{record}/{name}" for name in self._scratch.names(f"{RECORDS}/{record}") if name.isdigit()]

    def _read(self, record: str) -> Arrays | None:
        with suppress(DamagedScratchError, IsADirectoryError):
            return self._scratch.read_all(f"{RECORDS}/{record}")
        return None

    def _remove(self, record: str) -> None:
        self._scratch.discard(f"{RECORDS}/{record}")
        self._present.discard(record)


def run_recorded(
    task: tuple[str, str, Any], scratch: Scratch, function: Callable[..., Arrays], *shared: Any
) -> Arrays:
    """One task of a step: its record's name, its item's digest and its item."""
    record, mark, item = task
    with noting_writes() as files:
        result = function(item, *shared)
    write = partial(_write, scratch, record, result | {_ITEM: np.array(mark)}, files)
    if scratch.is_remote:
        # The next task need not wait for the network. A record that fails costs only this task, if the job resumes.
        _unwritten.add(future := _writers.submit(write))
        future.add_done_callback(_unwritten.discard)
    else:
        write()
    return result


def wait_for_records() -> None:
    """Wait for the remote records of this process's finished tasks."""
    wait(list(_unwritten), _LONGEST_WAIT_SECONDS)


def _write(scratch: Scratch, record: str, arrays: Arrays, files: Iterable[str]) -> None:
    written = np.array([name for name in files if not name.startswith(f"{RECORDS}/")], str)
    scratch.write(f"{RECORDS}/{record}", arrays | {_FILES: written})


def _returned(saved: Arrays) -> Arrays:
    return {key: array for key, array in saved.items() if key not in (_FILES, _ITEM)}
