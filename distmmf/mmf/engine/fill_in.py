"""Rotate one side of a sparse matrix through scratch, and keep its fill-in within a bound.

Each rotation spreads an entry over several smaller ones. In a graph with locality they fall on each other. In one
without, their number grows at every stage, so the smallest are dropped and counted as error.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import inf

import numpy as np

from distmmf.jobs.job import Arrays
from distmmf.kernels.entries import BIN_SHIFT, BINS, ENTRY, drop_small_entries, rotate_entries
from distmmf.mmf.engine.active import Retirement, Stage
from distmmf.mmf.engine.options import BRANCH_SIZE
from distmmf.mmf.engine.sent_entries import Sent, joined
from distmmf.runtime import workspace

COLUMNS_AT_ONCE = 32

Writer = Callable[["SideRotation", range, np.ndarray], Arrays]
"""It stores the entries of a run of surviving rows, and returns arrays by row."""


@dataclass(frozen=True)
class Histogram:
    """Entries by magnitude, in bins a quarter of an octave wide."""

    counts: np.ndarray
    squares: np.ndarray

    def count_from(self, least_bin: int) -> int:
        return int(self.counts[least_bin:].sum())

    def squares_below(self, least_bin: int) -> float:
        return float(self.squares[:least_bin].sum())

    def bin_that_keeps(self, count: int) -> int:
        """The lowest bin from which there are at most so many entries."""
        return BINS - int(np.searchsorted(np.cumsum(self.counts[::-1]), count, "right"))

    def bin_that_drops(self, squares: float) -> int:
        """The highest bin below which the squares sum to at most this."""
        affordable = int(np.searchsorted(np.cumsum(self.squares), squares, "right"))
        return min(affordable, int(np.flatnonzero(self.counts).max(initial=0)) + 1)


def bin_edge(least_bin: int) -> float:
    """The smallest magnitude in a bin."""
    return float(np.int64(least_bin << BIN_SHIFT).view(np.float64))


@dataclass(frozen=True)
class Rotated:
    """What the rotation of one side has left in scratch."""

    folder: str
    starts: list[int]
    """The first row of each file."""
    by_row: list[Arrays]
    """What the writer returned for each group."""
    wavelet_squares: float
    """The squares of the wavelets' entries outside their own branches."""
    histogram: Histogram
    """It counts all the survivors' entries, whether they were written or not."""
    least_bin: int
    """Entries below this bin were not written."""

    @property
    def files(self) -> list[str]:
        return [f"{self.folder}/{start}" for start in self.starts]


@dataclass(frozen=True)
class SideRotation:
    """The rotation of the entries in `source` by a stage's levels. The survivors' entries come out transposed."""

    retirement: Retirement
    source: Sent
    column_branch: np.ndarray
    write: Writer
    folder: str
    batch_entries: int
    """A task writes its entries out whenever it holds this many."""
    least_bin: int = 0
    room: float = inf
    """The entries that one task may write. Beyond that it only counts them."""

    def file(self, rows: range) -> str:
        return f"{self.folder}/{rows.start}"

    def run(self, stage: Stage, action: str, most: int, least_bin: Callable[[Rotated], int]) -> Rotated:
        """Write the entries if they are at most `most`, and else those from the bin that `least_bin` chooses.

        Fill-in cannot be foreseen. So each task may write its share, and if one has more, all run again.
        """
        groups = stage.routing.groups
        rotated, is_whole = replace(self, room=most / len(groups))._attempt(stage, action)
        if is_whole:
            return rotated
        stage.job.scratch.remove(f"{self.folder}/")
        least = least_bin(rotated) if rotated.histogram.count_from(self.least_bin) > most else self.least_bin
        return replace(self, folder=f"{self.folder}-thinned", least_bin=least)._attempt(stage, action)[0]

    def _attempt(self, stage: Stage, action: str) -> tuple[Rotated, bool]:
        parts = stage.job.step(self.folder, stage.label(action), _rotate_group, stage.routing.groups, self)
        histogram = Histogram(*(np.sum([part[key] for part in parts], axis=0) for key in ("counts", "sums")))
        starts = [int(start) for part in parts for start in part["starts"]]
        squares = sum(float(part["error"]) for part in parts)
        rotated = Rotated(self.folder, starts, parts, squares, histogram, self.least_bin)
        return rotated, all(part["is_whole"] for part in parts)

    def rotate_branch(
        self, branch: int, entries: np.ndarray, histogram: Histogram
    ) -> Iterator[tuple[np.ndarray, float]]:
        """Pieces of a branch's surviving entries, each with its wavelets' squares. The next one overwrites it."""
        retirement = self.retirement
        levels, new_row = retirement.levels(range(branch, branch + 1)), retirement.new_rows(branch)
        tuples = retirement.routing.within(branch, retirement.tuples[levels])
        rotations = retirement.rotations[levels]
        tile = workspace((len(new_row), COLUMNS_AT_ONCE), np.float64)
        out = workspace(16 * BRANCH_SIZE * COLUMNS_AT_ONCE, ENTRY)
        bits = out["value"].view(np.int64)
        while len(entries):
            read, written, squares = rotate_entries(
                entries, tuples, rotations, new_row, self.column_branch, branch, tile, out
            )
            kept = drop_small_entries(
                out[:written], bits, self.least_bin, histogram.counts, histogram.squares
            )
            yield out[:kept], squares
            entries = entries[read:]


def _rotate_group(group: int, rotation: SideRotation) -> Arrays:
    routing, edges = rotation.retirement.routing, rotation.retirement.survivors.branch_edges
    histogram, branches = Histogram(*np.zeros((2, BINS))), routing.branches(group)
    first, held, starts, by_row = branches.start, [], [], []
    count, error = 0, 0.0
    for branch, entries in rotation.source.receive(group, routing):
        for piece, squares in rotation.rotate_branch(branch, entries, histogram):
            count, error = count + len(piece), error + squares
            if count <= rotation.room:
                held.append(joined([piece]))
        if count <= rotation.room and (
            sum(map(len, held)) >= rotation.batch_entries or branch == branches[-1]
        ):
            rows, batch, held = range(edges[first], edges[branch + 1]), joined(held), []
            by_row.append(rotation.write(rotation, rows, batch))
            starts.append(rows.start)
            first = branch + 1
    return {key: np.concatenate([part[key] for part in by_row]) for key in (by_row or [{}])[0]} | {
        "starts": np.array(starts, np.int64),
        "error": np.array(error),
        "counts": histogram.counts,
        "sums": histogram.squares,
        "is_whole": np.array(count <= rotation.room),
    }
