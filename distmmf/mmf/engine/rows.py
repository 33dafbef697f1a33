"""The long rows of a sketch, in scratch or in memory: in their own order, and dealt out to the groups of a stage."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from distmmf.jobs.job import Arrays, Job
from distmmf.jobs.scratch import Scratch
from distmmf.jobs.shuffle import read_each, receive_parts, send_parts
from distmmf.kernels.blocks import transpose_block
from distmmf.kernels.memory import aligned_empty
from distmmf.mmf.engine.active import Stage
from distmmf.mmf.engine.route import Routing
from distmmf.runtime import workspace
from distmmf.sources import Source
from distmmf.sources.arrays import ArraySource
from distmmf.sources.protocol import digest, spans

MOST_DEALERS = 32
"""Every group reads from every dealer's file, so their number is bounded however large the matrix is."""
LEAST_DEALT_ROWS = 2048


class ScratchRows(Source):
    """An array in scratch, of which each task writes one of the `runs` of rows."""

    def __init__(self, scratch: Scratch, folder: str, runs: list[slice], width: int, dtype: np.dtype) -> None:
        self.scratch, self.name, self.dtype = scratch, folder, dtype
        self._edges = np.array([0, *(run.stop for run in runs)])
        self.shape, self.chunks = (int(self._edges[-1]), width), (int(np.diff(self._edges).max()), width)

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        runs = range(self._edges.searchsorted(rows.start, "right") - 1, self._edges.searchsorted(rows.stop))

        def read_run(run: int) -> None:
            start, stop = self._edges[run : run + 2].tolist()
            first, last, shape = max(start, rows.start), min(stop, rows.stop), (stop - start, self.shape[1])
            target = out[first - rows.start : last - rows.start]
            whole = target if target.shape == shape else workspace(shape, self.dtype)
            self.scratch.read(f"{self.name}/{start}-{stop}", "rows", whole)
            if whole is not target:
                target[:] = whole[first - start : last - start, columns]

        read_each(self.scratch, read_run, runs)
        return out

    def fingerprint(self) -> str:
        return digest(self.name, self._edges)

    def room(self, run: slice) -> np.ndarray:
        """Where a task best prepares what it will `write`."""
        return workspace((run.stop - run.start, self.shape[1]), self.dtype)

    def write(self, run: slice, rows: np.ndarray) -> None:
        self.scratch.write(
            f"{self.name}/{run.start}-{run.stop}", {"rows": rows.astype(self.dtype, copy=False)}
        )


class HeldRows(ArraySource):
    """The same in memory, for tasks that run in this process and keep no checkpoints."""

    def __init__(self, runs: list[slice], width: int, dtype: np.dtype) -> None:
        super().__init__(aligned_empty((runs[-1].stop, width), dtype), "the sketch")
        self.chunks = max(run.stop - run.start for run in runs), width

    def room(self, run: slice) -> np.ndarray:
        return self.array[run]

    def write(self, run: slice, rows: np.ndarray) -> None:
        self.array[run] = rows


Rows = ScratchRows | HeldRows


def new_rows(job: Job, folder: str, runs: list[slice], width: int, dtype: np.dtype) -> Rows:
    """An array for a step's tasks to fill, wherever the job keeps its scratch."""
    if job.scratch.in_memory:
        return HeldRows(runs, width, dtype)
    return ScratchRows(job.scratch, folder, runs, width, dtype)


@dataclass(frozen=True)
class Dealt:
    """The rows of an array, in a file for each run of them, sorted there by group."""

    scratch: Scratch
    folder: str
    runs: list[slice]
    width: int
    dtype: np.dtype

    def branches(self, group: int, routing: Routing) -> Iterator[tuple[int, np.ndarray]]:
        """Each branch of a group, and its rows."""
        members = np.sort(routing.rows[routing.span(group)])
        edges = members.searchsorted([0, *(run.stop for run in self.runs)])
        rows = workspace((len(members), self.width), self.dtype)
        runs = np.flatnonzero(np.diff(edges)).tolist()
        places = [rows[edges[run] : edges[run + 1]] for run in runs]
        receive_parts(self.scratch, [f"{self.folder}/{run}" for run in runs], group, places)
        for branch in routing.branches(group):
            yield branch, take_rows(rows, members.searchsorted(routing.members(branch)))


@dataclass(frozen=True)
class Undealt:
    """Rows in memory need no dealing."""

    array: np.ndarray

    def branches(self, group: int, routing: Routing) -> Iterator[tuple[int, np.ndarray]]:
        for branch in routing.branches(group):
            yield branch, take_rows(self.array, routing.members(branch))


def dealer_runs(size: int, chunk: int = 1) -> list[slice]:
    """The rows that each dealer takes, in whole chunks."""
    return spans(size, chunk * -(-max(LEAST_DEALT_ROWS, -(-size // MOST_DEALERS)) // chunk))


def dealt_at(stage: Stage, source: Source) -> Dealt | Undealt:
    """Where the groups of a stage find a source's rows, once `deal` has run."""
    if isinstance(source, ArraySource):
        return Undealt(source.array)
    runs = dealer_runs(source.shape[0], source.chunks[0])
    return Dealt(stage.job.scratch, stage.name("branches"), runs, source.shape[1], source.dtype)


def deal(stage: Stage, source: Source) -> Dealt | Undealt:
    """Sort a source's rows by the groups that they are routed to."""
    dealt, routing = dealt_at(stage, source), stage.routing
    if isinstance(dealt, Dealt):
        group_of = routing.branch_of // routing.group_size
        hands = [(number, run, group_of[run]) for number, run in enumerate(dealt.runs)]
        stage.job.step(dealt.folder, stage.label("gather"), partial(_deal_run, source, dealt), hands)
    return dealt


def _deal_run(source: Source, dealt: Dealt, hand: tuple[int, slice, np.ndarray]) -> Arrays:
    number, run, group_of = hand
    rows = source.read(run, slice(None), workspace((len(group_of), dealt.width), dealt.dtype))
    shares = ((group, take_rows(rows, np.flatnonzero(group_of == group))) for group in np.unique(group_of))
    send_parts(dealt.scratch, f"{dealt.folder}/{number}", shares)
    return {}


def take_rows(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`array[rows]`, in a workspace."""
    return np.take(array, rows, axis=0, mode="clip", out=workspace((len(rows), array.shape[1]), array.dtype))


def transposed_copy(array: np.ndarray) -> np.ndarray:
    """`array.T`, contiguous in a workspace."""
    result = workspace(array.T.shape, array.dtype)
    transpose_block(array, result, 0)
    return result
