"""The one shuffle through scratch. A sender writes one file, and each receiver reads only its own part of it."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from distmmf.jobs.scratch import Scratch
from distmmf.store.files import concurrently

T = TypeVar("T")


def send_parts(scratch: Scratch, file: str, parts: Iterable[tuple[int, np.ndarray]]) -> None:
    """Write an array for each receiver, by its number. They are taken in turn, so may share a buffer."""
    scratch.write(file, ((str(receiver), part) for receiver, part in parts))


def receive_parts(
    scratch: Scratch, files: Sequence[str], receiver: int, into: Sequence[np.ndarray | None] | None = None
) -> list[np.ndarray]:
    """One receiver's part of each file, in the arrays of `into` where it has any."""

    def read(index: int) -> np.ndarray:
        return scratch.read(files[index], str(receiver), into[index] if into else None)

    return read_each(scratch, read, range(len(files)))


def read_each(scratch: Scratch, read: Callable[[int], T], files: Iterable[int]) -> list[T]:
    """Read many files of scratch. Over a network they are requested together, to hide the latency."""
    return concurrently(read, files) if scratch.is_remote else list(map(read, files))
