"""Tables whose rows must be decoded in order, as those of text and Parquet files must.

Opening one finds only its shape and labels. The workers of a job then decode it once, into scratch.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise, product
from math import ceil
from typing import NamedTuple

import numpy as np

from distmmf.errors import ChangedInputError
from distmmf.jobs.job import Job
from distmmf.runtime import workspace
from distmmf.runtime.threads import read_ahead, reading_threads
from distmmf.sources.protocol import Source, digest, spans
from distmmf.sources.readers.failures import reading
from distmmf.sources.readers.input_file import InputFile
from distmmf.sources.readers.raw import file_fingerprint
from distmmf.sources.staging import Block, ScratchCopy, block_shape
from distmmf.store.files import Mark

_LEAST_TASKS, _LEAST_COLUMNS = 4, 8


class Stream(NamedTuple):
    """The rows of one file. They lie in pieces, such as row groups, each of which is decoded from its top."""

    file: InputFile
    mark: Mark
    """The file must stay as it was when its rows were counted."""
    tops: np.ndarray
    """The first row of each piece, and then the number of rows."""
    columns: np.ndarray
    """Which of the file's columns the table takes."""
    decode: Callable[[range, np.ndarray], Iterable[np.ndarray]]
    """Gives some columns of some pieces, a few rows at a time."""
    choices: str
    """A digest of whatever else decides the entries."""
    most_columns: int | None = None
    """How many columns to decode at once, where each is stored by itself and needs buffers of its own."""

    def is_unchanged(self) -> bool:
        return self.file.place.mark()[:2] == self.mark[:2]

    def strips(self, start: int, stop: int, columns: np.ndarray) -> Iterator[np.ndarray]:
        pieces = overlapping(self.tops, start, stop)
        top = int(self.tops[pieces.start])
        with reading(self.file.name):
            for strip in self.decode(pieces, self.columns[columns]) if self.is_unchanged() else ():
                yield strip[max(start - top, 0) : stop - top]
                if (top := top + len(strip)) >= stop:
                    return
        raise ChangedInputError(
            f"{self.file.name} has changed since it was opened; run again once it is complete"
        )


class Streamed(Source):
    """The rows of one or more streams, one below the other."""

    def __init__(self, streams: Sequence[Stream], dtype: np.dtype, name: str) -> None:
        self.streams, self._tops = streams, np.cumsum([0, *(stream.tops[-1] for stream in streams)])
        self.name, self.shape, self.dtype = name, (int(self._tops[-1]), len(streams[0].columns)), dtype
        self.chunks = (1, self.shape[1])
        # A compressed file can be entered only at its top.
        entries = (stream.tops[: -1 if stream.file.is_seekable else 1] for stream in streams)
        self._starts = np.concatenate([own + top for own, top in zip(entries, self._tops, strict=False)])

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)

        def fill(task: Block) -> None:
            (run, band), top = task, task[0].start - rows.start
            for strip in self.strips(run, band):
                out[top : top + len(strip), band.start - columns.start : band.stop - columns.start] = strip
                top += len(strip)

        if out.size:
            deque(read_ahead(fill, self._tasks(rows, columns, 1, reading_threads())), maxlen=0)
        return out

    def fingerprint(self) -> str:
        choices = (digest(each.choices, each.tops, each.columns) for each in self.streams)
        return digest(*choices, *(file_fingerprint(each.file) for each in self.streams))

    def prepare(self, job: Job) -> Source:
        height = block_shape(self.shape, self.chunks, self.dtype.itemsize)[0]
        # The tasks must not depend on the machine, or another one could not resume the job.
        tasks = self._tasks(slice(0, self.shape[0]), slice(0, self.shape[1]), height, _LEAST_TASKS)
        copy = ScratchCopy(self, job, self.fingerprint(), (height, tasks[0][1].stop))
        label = f"Reading {self.name}"
        job.require_scratch(self.nbytes)
        if all(answer is True for answer in job.runner.everywhere(self._sees_its_files).values()):
            job.step(f"parse-{copy.fingerprint()}", label, _copy_rows, tasks, self, copy)
            return copy
        # The workers do not see the files that this process sees.
        with job.runner.timed(label, len(tasks)) as advance:
            for _ in read_ahead(lambda task: _copy_rows(task, self, copy), tasks):
                advance()
        return copy

    def _sees_its_files(self) -> bool:
        return self.streams[0].is_unchanged() and self.streams[-1].is_unchanged()

    def strips(self, rows: slice, columns: slice) -> Iterator[np.ndarray]:
        for place in overlapping(self._tops, rows.start, rows.stop):
            top, bottom = self._tops[place : place + 2].tolist()
            own = max(rows.start - top, 0), min(rows.stop, bottom) - top
            yield from self.streams[place].strips(*own, np.arange(columns.start, columns.stop))

    def _tasks(self, rows: slice, columns: slice, height: int, least: int) -> list[Block]:
        """Runs of whole blocks of this height, each of which begins soon after a piece does.

        Where the format allows, the columns are shared out too, so that there are at least `least` tasks.
        """
        cuts = np.unique(-(-self._starts // height) * height)
        edges = [rows.start, *cuts[(rows.start < cuts) & (cuts < rows.stop)].tolist(), rows.stop]
        width = columns.stop - columns.start
        if limits := [stream.most_columns for stream in self.streams if stream.most_columns]:
            width = min(*limits, max(_LEAST_COLUMNS, ceil(width / ceil(least / (len(edges) - 1)))))
        bands = pairwise([*range(columns.start, columns.stop, width), columns.stop])
        return [(slice(*run), slice(*band)) for run, band in product(pairwise(edges), bands)]


def overlapping(tops: np.ndarray, start: int, stop: int) -> range:
    """Which of the parts that begin at `tops` hold these rows."""
    return range(int(np.searchsorted(tops, start, "right")) - 1, int(np.searchsorted(tops, stop)))


def _copy_rows(task: Block, source: Streamed, copy: ScratchCopy) -> dict[str, np.ndarray]:
    rows, columns = task
    strips, rest = source.strips(rows, columns), np.empty((0, columns.stop - columns.start))
    for band in spans(rows.stop - rows.start, copy.chunks[0]):
        block, filled = workspace((band.stop - band.start, rest.shape[1]), source.dtype), 0
        while filled < len(block):
            rest = rest if len(rest) else next(strips)
            taken, rest = rest[: len(block) - filled], rest[len(block) - filled :]
            block[filled : filled + len(taken)] = taken
            filled += len(taken)
        copy.write((slice(rows.start + band.start, rows.start + band.stop), columns), block)
    return {}
