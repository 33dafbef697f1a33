"""The pass that collects the large entries of `H = Q (C − UΛUᵀ) Qᵀ`, with no transposition of the matrix.

The measuring pass gives the rows of `Q C`, a panel at a time, and only their large entries go to scratch. Each
row is then rotated from the other side. It yields its couplings with *finer* functions only: those hardly feel the
small entries that were dropped, whereas a coarser function would add up thousands of them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csr_array

from distmmf.compression.basis import Basis
from distmmf.compression.rounding import triangle
from distmmf.jobs.job import Arrays, Job
from distmmf.jobs.scratch import Scratch
from distmmf.jobs.shuffle import read_each
from distmmf.kernels.apply.rotate import rotate_rows
from distmmf.kernels.compression.sifting import mark_columns, scatter_across, sift_rows, spread_marks
from distmmf.kernels.search.greedy import renumbered
from distmmf.linalg.operands import TILE_WIDTH
from distmmf.mmf.engine.measure import measure
from distmmf.mmf.engine.sketch import symmetric_strips
from distmmf.runtime import workspace
from distmmf.sources import Source
from distmmf.sources.passes import Strip
from distmmf.sources.protocol import spans

GROUP_BYTES = 2**27
"""What a group's rows of `Q C` would take if none of their entries were dropped."""
SMALL_SIZE, SMALL_SHARE = 8192, 1 / 3
"""Up to this size a matrix can afford to spill entries down to this share of the floor, which gains a few percent."""
BINS_PER_OCTAVE, BINS = 8, 512


class Collected(NamedTuple):
    couplings: csr_array
    floor: float
    """All couplings above this are there. It is higher than was asked if they would have been too many."""


def collect_entries(rest: Source, floor: float, most: int, job: Job) -> Collected:
    """Without rotations, the couplings are the entries of one triangle."""
    shelf = _Shelf(job.scratch, job.new_folder("couplings"), floor)
    passes = symmetric_strips(rest, job)
    return shelf.gather(passes.spans, passes.step("entries", "Collecting entries", _sift_strip, shelf), most)


def collect_couplings(
    rest: Source, basis: Basis, floor: float, most: int, job: Job
) -> tuple[np.ndarray, Collected]:
    """The exact diagonal of `H`, and up to `most` of its couplings."""
    share = SMALL_SHARE if len(basis.rows) <= SMALL_SIZE else 1
    spill = _Spill(job.scratch, job.new_folder("spill"), basis.rows, _groups(rest), share * floor, rest.dtype)
    measured = measure(rest, renumbered(basis.tuples, basis.rows), basis.rotations, job, hook=spill)
    diagonal, shelf = np.empty(len(basis.rows)), _Shelf(job.scratch, job.new_folder("couplings"), floor)
    diagonal[basis.tuples[:, 0]], diagonal[basis.places[measured.rows]] = (
        measured.diagonal,
        measured.block.diagonal(),
    )

    origins = np.array([part["origin"] for part in measured.hooked])
    sizes = np.transpose([part["sizes"] for part in measured.hooked])
    # The next step has no use for the panels' memory, and needs as much of its own.
    job.runner.free_workspaces()
    tasks = zip(spill.groups, sizes, strict=True)
    tallies = job.step(
        "couplings", "Collecting couplings", _couple_group, tasks, spill, origins, basis, shelf
    )
    job.scratch.remove(f"{spill.folder}/")
    return diagonal, shelf.gather(spill.groups, tallies, most)


@dataclass(frozen=True)
class _Shelf:
    """Couplings in scratch, by runs of rows. Their tallies by magnitude tell how many the driver can take."""

    scratch: Scratch
    folder: str
    floor: float

    def put(self, rows: slice, pieces: list[tuple[np.ndarray, np.ndarray, np.ndarray]], size: int) -> Arrays:
        """Each piece is (rows, columns, values), and may reach below the diagonal."""
        heads, tails, values = (np.concatenate(parts) for parts in zip(*pieces, strict=True))
        upper = tails > heads
        strip = coo_array(
            (values[upper], (heads[upper] - rows.start, tails[upper])), (rows.stop - rows.start, size)
        ).tocsr()
        arrays = {
            "counts": np.diff(strip.indptr),
            "columns": strip.indices.astype(np.int32),
            "values": strip.data,
        }
        self.scratch.write(f"{self.folder}/{rows.start}", arrays)
        bins = np.clip(BINS_PER_OCTAVE * np.log2(np.abs(strip.data) / self.floor), 0, BINS - 1).astype(
            np.int64
        )
        return {"tally": np.bincount(bins, minlength=BINS)}

    def gather(self, runs: list[slice], tallies: list[Arrays], most: int) -> Collected:
        from_bin_on = np.cumsum(np.sum([part["tally"] for part in tallies], axis=0)[::-1])
        floor = self.floor * 2 ** (np.count_nonzero(from_bin_on > most) / BINS_PER_OCTAVE)

        def take(first: int) -> tuple[np.ndarray, ...]:
            arrays = self.scratch.read_all(f"{self.folder}/{first}")
            counts, columns, values = arrays["counts"], arrays["columns"], arrays["values"]
            if floor == self.floor:
                return counts, columns, values
            kept = np.flatnonzero(np.abs(values) > floor)
            return np.diff(np.searchsorted(kept, np.cumsum(counts)), prepend=0), columns[kept], values[kept]

        counts, columns, values = map(
            np.concatenate, zip(*read_each(self.scratch, take, [run.start for run in runs]), strict=True)
        )
        return Collected(triangle(np.r_[0, np.cumsum(counts)], columns, values), floor)


def _sift(block: np.ndarray, rows: np.ndarray, floor: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where each row's large entries end, their columns and their values."""
    room, ends = len(rows) * block.shape[1], np.empty(len(rows), np.int64)
    columns = workspace(room, np.uint16 if block.shape[1] <= 2**16 else np.uint32)
    values = workspace(room, block.dtype)
    sift_rows(block, rows, block.dtype.type(floor), ends, columns, values)
    count = ends[-1] if len(ends) else 0
    return ends, columns[:count], values[:count]


def _sift_entries(block: np.ndarray, first: int, floor: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows, columns and values of the large entries, from row `first` on."""
    rows = np.arange(first, len(block))
    ends, columns, values = _sift(block, rows, floor)
    return np.repeat(rows.astype(np.int32), np.diff(ends, prepend=0)), columns.astype(np.int32), values.copy()


def _sift_strip(strip: Strip, shelf: _Shelf) -> Arrays:
    pieces = []
    for part, tile in strip.tiles(strip.span.start):
        rows, columns, values = _sift_entries(tile, 0, shelf.floor)
        along, across = (rows, columns) if strip.axis == 0 else (columns, rows)
        pieces.append((along + strip.span.start, across + part.start, values))
    return shelf.put(strip.span, pieces, strip.source.shape[0])


def _groups(matrix: Source) -> list[slice]:
    """Runs of functions. They begin short, because the coarsest functions keep the most entries."""
    size = matrix.shape[0]
    longest = TILE_WIDTH * max(1, min(GROUP_BYTES // (size * matrix.dtype.itemsize), size // 4) // TILE_WIDTH)
    edges = [0]
    while edges[-1] < size:
        edges.append(min(size, edges[-1] + min(longest, max(2 * TILE_WIDTH, edges[-1]))))
    return [slice(*bounds) for bounds in pairwise(edges)]


@dataclass(frozen=True)
class _Spill:
    """The large entries of `Q C` in scratch: a file for each panel, with one array of bytes for each group."""

    scratch: Scratch
    folder: str
    rows: np.ndarray
    groups: list[slice]
    floor: float
    dtype: np.dtype

    def __call__(self, columns: slice, rotated: np.ndarray) -> Arrays:
        sizes = []

        def pieces() -> Iterator[tuple[str, np.ndarray]]:
            for group in self.groups:
                ends, places, values = _sift(rotated, self.rows[group], self.floor)
                sizes.append(len(values))
                yield (
                    str(group.start),
                    np.concatenate([part.view(np.uint8) for part in (ends, values, places)]),
                )

        self.scratch.write(f"{self.folder}/{columns.start}", pieces())
        return {"origin": np.array(columns.start), "sizes": np.array(sizes)}

    def read(
        self, group: slice, origins: np.ndarray, sizes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A row of CSR starts for each panel, and the columns within their panels and values that they point to."""
        height, firsts = group.stop - group.start, np.r_[0, np.cumsum(sizes)]
        starts = np.repeat(firsts[:-1, None], height + 1, axis=1)
        columns, values = workspace(firsts[-1], np.uint16), workspace(firsts[-1], self.dtype)

        def receive(panel: int) -> None:
            piece = self.scratch.read(f"{self.folder}/{origins[panel]}", str(group.start))
            own = slice(*firsts[panel : panel + 2])
            ends, held, places = np.split(piece, [8 * height, 8 * height + values[own].nbytes])
            starts[panel, 1:] += ends.view(np.int64)
            values[own], columns[own] = held.view(values.dtype), places.view(np.uint16)

        read_each(self.scratch, receive, range(len(origins)))
        return starts, columns, values


def _couple_group(
    task: tuple[slice, np.ndarray], spill: _Spill, origins: np.ndarray, basis: Basis, shelf: _Shelf
) -> Arrays:
    """Rotate a group's rows from the other side, a tile at a time, through only the levels that they reach."""
    group, sizes = task
    starts, columns, values = spill.read(group, origins, sizes)
    size, places, rotations = len(basis.rows), basis.places, basis.rotations.astype(values.dtype)
    is_reached, slots, pieces = np.empty(len(rotations), bool), np.empty(size, np.int64), []
    for lanes in spans(group.stop - group.start, TILE_WIDTH):
        own, is_used = starts[:, lanes.start : lanes.stop + 1].copy(), np.zeros(size, bool)
        mark_columns(own, origins, columns, is_used)
        is_touched = np.r_[is_used[basis.rows], False]
        spread_marks(basis.tuples, is_touched, is_reached)
        touched = np.flatnonzero(is_touched).astype(np.int32)
        slots[touched] = np.arange(len(touched))

        tile = workspace((len(touched), TILE_WIDTH), values.dtype)
        tile.fill(0)
        scatter_across(own, origins, columns, values, slots[places], tile)
        rotate_rows(tile, renumbered(basis.tuples[is_reached], slots), rotations[is_reached])
        first = group.start + lanes.start
        finer, coarser, found = _sift_entries(tile, int(np.searchsorted(touched, first)), shelf.floor)
        pieces.append((coarser + first, touched[finer], found))
    return shelf.put(group, pieces, size)
