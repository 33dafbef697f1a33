"""A sparse active matrix, read in strips of rows, at a cost that follows its nonzeros."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from math import log2
from typing import Protocol

import numpy as np
from scipy.sparse import csr_array, vstack

from distmmf.jobs.job import Arrays
from distmmf.jobs.scratch import Scratch
from distmmf.kernels.entries import ENTRY, add_gram_outside, find_strongest, rotate_entries, sort_entries
from distmmf.mmf.engine.active import Active, Blocks, Compression, Stage, even_groups
from distmmf.mmf.engine.dense import DenseMatrix
from distmmf.mmf.engine.options import BRANCH_SIZE
from distmmf.mmf.engine.route import Routing
from distmmf.mmf.engine.shuffle import Sent, joined, send
from distmmf.mmf.engine.survey import NEIGHBOURS, Survey
from distmmf.mmf.result.probes import probe_vectors
from distmmf.runtime import workspace

SURVIVING_SHARE = 0.5
DENSE_SHARE = 1 / 12
"""Above this share of nonzeros, the dense route is the cheaper one."""
DROPPED_SHARE = 0.008
"""All the fill-in that is ever dropped is at most this share of the error in norm, so it cannot change it by more."""
BYTES_PER_ENTRY = 40
"""With its copies while it is sorted."""
MOST_ENTRIES = 2**24
"""That one task may have to hold."""
TILE_WIDTH = 32
EXPONENTS = 2048


class Strips(Protocol):
    size: int
    bounds: list[tuple[int, int]]

    def read(self, index: int) -> csr_array: ...


@dataclass
class ScratchStrips:
    """The strips that a stage has left in scratch, less the entries below `threshold`."""

    scratch: Scratch
    files: list[str]
    size: int
    bounds: list[tuple[int, int]]
    threshold: float = 0.0

    def read(self, index: int) -> csr_array:
        stored, (start, stop) = self.scratch.read_all(self.files[index]), self.bounds[index]
        stored["data"][np.abs(stored["data"]) < self.threshold] = 0
        strip = csr_array(
            (stored["data"], stored["indices"], stored["indptr"]), shape=(stop - start, self.size)
        )
        strip.eliminate_zeros()
        return strip


class StripPanels:
    """Strips as dense column panels of at most `width` columns."""

    dtype = np.dtype(np.float64)

    def __init__(self, strips: Strips, width: int) -> None:
        self.strips, self.size = strips, strips.size
        cuts = [(index, left) for index, bounds in enumerate(strips.bounds) for left in range(*bounds, width)]
        self.bounds = [(left, min(left + width, strips.bounds[index][1])) for index, left in cuts]
        self._strip_of = [index for index, _ in cuts]

    def read(self, index: int, out: np.ndarray) -> np.ndarray:
        strip = self._strip_of[index]
        start, stop = (edge - self.strips.bounds[strip][0] for edge in self.bounds[index])
        self.strips.read(strip)[start:stop].toarray(out=out.T)
        return out


@dataclass(frozen=True)
class SparseMatrix:
    strips: Strips
    survey: Survey
    nonzeros: int
    panel_bytes: int
    order: int
    first_size: int
    surviving_share = SURVIVING_SHARE

    def or_dense(self) -> Active:
        size = self.strips.size
        if self.nonzeros <= DENSE_SHARE * size**2:
            return self
        width = max(1, min(1024, self.panel_bytes // (8 * size)))
        return DenseMatrix(StripPanels(self.strips, width), self.survey, self.panel_bytes)

    def group_size(self, branches: int, slots: int) -> int:
        least_tasks = task_count(self.strips.size, self.nonzeros, self.order, self.panel_bytes)
        return even_groups(branches, max(1, branches // least_tasks), slots)

    def gather(self, stage: Stage) -> Blocks:
        gathered = self._gathered(stage)
        shared = self.strips, stage.routing, gathered
        stage.job.step(
            stage.name("branches"), stage.label("gather"), _gather_strip, range(len(gathered.files)), *shared
        )
        return partial(_branch_blocks, gathered)

    def _gathered(self, stage: Stage) -> Sent:
        return Sent(
            stage.job.scratch, [stage.name(f"branches/{index}") for index in range(len(self.strips.bounds))]
        )

    def compress(self, stage: Stage, compression: Compression, spent: float) -> tuple[Active, float]:
        job, groups, size = stage.job, stage.routing.groups, len(compression.survivors.rows)
        batch = min(MOST_ENTRIES, self.panel_bytes // BYTES_PER_ENTRY) // 8
        rotation = _Rotation(
            compression, self._gathered(stage), stage.routing.branch_of, stage.name("halfway"), batch
        )
        rows = job.step(rotation.folder, stage.label("rotate rows"), _rotate_rows, groups, rotation)
        halfway = Sent(job.scratch, [rotation.file(start) for part in rows for start in part["starts"]])

        column_branch = stage.routing.branch_of[compression.survivors.rows]
        rotation = _Rotation(compression, halfway, column_branch, stage.name("matrix"), batch)
        columns = job.step(rotation.folder, stage.label("rotate columns"), _rotate_columns, groups, rotation)
        job.scratch.remove(stage.name("halfway/"))
        starts = [int(start) for part in columns for start in part["starts"]]
        result = ScratchStrips(
            job.scratch, list(map(rotation.file, starts)), size, list(pairwise([*starts, size]))
        )

        error = sum(float(part["error"]) for part in rows + columns)
        most_stages = max(1, log2(self.first_size / BRANCH_SIZE))
        droppable = (DROPPED_SHARE / most_stages) ** 2 * (spent + error)
        counts, squares = (sum(part[key] for part in columns) for key in ("counts", "sums"))
        exponent = min(int(np.searchsorted(np.cumsum(squares), droppable, "right")), EXPONENTS - 2)
        result.threshold = float(np.int64(exponent << 52).view(np.float64))
        nonzeros = int(np.sum(np.asarray(counts)[exponent:]))
        return replace(
            self, strips=result, survey=Survey.joined(columns), nonzeros=nonzeros
        ).or_dense(), error

    def to_array(self) -> np.ndarray:
        return vstack([self.strips.read(index) for index in range(len(self.strips.bounds))]).toarray()


def spread(order: int) -> int:
    """About how many survivors a row ends up in: the most that rotating the rows multiplies the nonzeros by."""
    return min(order * order // 2, BRANCH_SIZE // 2)


def task_count(size: int, nonzeros: int, order: int, panel_bytes: int) -> int:
    """Enough tasks for each to fit in memory."""
    entries = min(spread(order) * nonzeros, size * size // 2)
    per_task = min(MOST_ENTRIES, panel_bytes // BYTES_PER_ENTRY)
    return max(-(-entries // per_task), -(-size // 32768))


def survey_rows(strip: csr_array, first_row: int) -> Arrays:
    """A strip's part of a `Survey`."""
    height, size = strip.shape
    neighbours, strengths = np.zeros((height, NEIGHBOURS), np.int32), np.zeros((height, NEIGHBOURS))
    pointers, columns = strip.indptr.astype(np.int64), strip.indices.astype(np.int32, copy=False)
    find_strongest(pointers, columns, strip.data, first_row, neighbours, strengths)
    squares = np.bincount(np.repeat(np.arange(height), np.diff(pointers)), np.square(strip.data), height)
    products = strip @ probe_vectors(size)
    return {"squares": squares, "products": products, "neighbours": neighbours, "strengths": strengths}


def _gather_strip(index: int, strips: Strips, routing: Routing, gathered: Sent) -> Arrays:
    strip = strips.read(index).tocoo()
    entries = np.empty(strip.nnz, ENTRY)
    entries["row"], entries["column"], entries["value"] = (
        strip.row + strips.bounds[index][0],
        strip.col,
        strip.data,
    )
    send(entries, routing, gathered.scratch, gathered.files[index])
    return {}


def _branch_blocks(gathered: Sent, group: int, routing: Routing) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for branch, entries in gathered.receive(group, routing):
        block, gram = np.zeros((2, size := len(routing.members(branch)), size))
        add_gram_outside(entries, routing.place_of, routing.branch_edges[branch], block, gram)
        block = (block + block.T) / 2
        yield block, (gram + gram.T) / 2 + block @ block.T


@dataclass(frozen=True)
class _Rotation:
    """One side of a compression."""

    compression: Compression
    source: Sent
    column_branch: np.ndarray
    folder: str
    batch_entries: int
    """Fill-in cannot be foreseen, so a task writes it out whenever it holds this much."""

    def file(self, first_row: int) -> str:
        return f"{self.folder}/{first_row}"

    def batches(self, group: int) -> Iterator[tuple[range, np.ndarray, float]]:
        """Runs of a group's survivors: their new numbers, their entries transposed, and their wavelets' squares."""
        routing, edges = self.compression.routing, self.compression.survivors.branch_edges
        first, parts, error = routing.branches(group).start, [], 0.0
        for branch, entries in self.source.receive(group, routing):
            for part, squares in self._rotate(branch, entries):
                parts.append(part)
                error += squares
            if sum(map(len, parts)) >= self.batch_entries or branch == routing.branches(group)[-1]:
                entries, parts = joined(parts), []
                yield range(edges[first], edges[branch + 1]), entries, error
                first, error = branch + 1, 0.0

    def _rotate(self, branch: int, entries: np.ndarray) -> Iterator[tuple[np.ndarray, float]]:
        compression = self.compression
        levels, new_row = compression.levels(range(branch, branch + 1)), compression.new_rows(branch)
        tuples, rotations = (
            compression.routing.within(branch, compression.tuples[levels]),
            compression.rotations[levels],
        )
        tile = workspace((len(new_row), TILE_WIDTH), np.float64)
        out = workspace(16 * BRANCH_SIZE * TILE_WIDTH, ENTRY)
        while len(entries):
            read, written, squares = rotate_entries(
                entries, tuples, rotations, new_row, self.column_branch, branch, tile, out
            )
            yield joined([out[:written]]), squares
            entries = entries[read:]


def _rotate_rows(group: int, rotation: _Rotation) -> Arrays:
    starts, total = [], 0.0
    for rows, entries, error in rotation.batches(group):
        send(entries, rotation.compression.routing, rotation.source.scratch, rotation.file(rows.start))
        starts.append(rows.start)
        total += error
    return {"starts": np.array(starts), "error": np.array(total)}


def _rotate_columns(group: int, rotation: _Rotation) -> Arrays:
    """Write and survey strips of the next matrix, and count their entries and squares by binary exponent."""
    starts, surveys, total, counts, sums = [], [], 0.0, np.zeros(EXPONENTS), np.zeros(EXPONENTS)
    for rows, entries, error in rotation.batches(group):
        entries, pointers = sort_entries(entries, entries["column"] - rows.start, len(rows))
        stored = {
            "data": entries["value"].copy(),
            "indices": entries["row"].copy(),
            "indptr": pointers.astype(np.int32),
        }
        rotation.source.scratch.write(rotation.file(rows.start), stored)
        strip = csr_array(tuple(stored.values()), shape=(len(rows), len(rotation.column_branch)))
        exponents = np.abs(strip.data).view(np.int64) >> 52
        counts += np.bincount(exponents, None, EXPONENTS)
        sums += np.bincount(exponents, np.square(strip.data), EXPONENTS)
        starts.append(rows.start)
        surveys.append(survey_rows(strip, rows.start))
        total += error
    return vars(Survey.joined(surveys)) | {
        "starts": np.array(starts),
        "error": np.array(total),
        "counts": counts,
        "sums": sums,
    }
