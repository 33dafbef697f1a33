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
from distmmf.kernels.entries import ENTRY, add_gram_outside, sort_entries
from distmmf.mmf.engine.active import Active, BranchBlocks, Retirement, Stage
from distmmf.mmf.engine.dense import dense_active
from distmmf.mmf.engine.fill_in import Rotated, SideRotation, bin_edge
from distmmf.mmf.engine.options import BRANCH_SIZE
from distmmf.mmf.engine.route import Routing
from distmmf.mmf.engine.sent_entries import Sent, send
from distmmf.mmf.engine.survey import Survey, survey_sparse_rows
from distmmf.sources import Source
from distmmf.sources.protocol import digest

SURVIVING_SHARE = 0.5
DENSE_SHARE = 1 / 12
"""Above this share of nonzeros, the dense route is the cheaper one."""
DROPPED_SHARE = 0.008
"""Fill-in whose norm is this share of the error, over all stages, is dropped even where there is room for it."""
BYTES_PER_ENTRY = 40
"""The memory that an entry takes, with the copies that sorting makes."""
MOST_ENTRIES = 2**24
"""One task never has to hold more entries than this."""
LEAST_FILL = 2**22
"""So many entries are cheap, however few the input has."""
THINNED_SHARE = 1 / 8
"""A matrix that outgrows the most nonzeros is thinned to this share of them, as it would outgrow them again."""
THINNING_COST = 0.25
"""Beyond what the bound demands, thinning drops at most this share of the squared error so far."""
HALFWAY_FILL = 4
"""With only its rows rotated, a thinned matrix keeps this many times as many entries."""
BINS_OF_SLACK = 2
"""After a thinning, the next stage keeps entries down to this many bins below its threshold."""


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


class _StripSource(Source):
    """The strips of a symmetric matrix as a source."""

    is_sparse = reads_part_of_a_chunk = True

    def __init__(self, strips: Strips) -> None:
        self.strips, self.name, self.dtype = strips, "the active matrix", np.dtype(np.float64)
        self.shape, self.chunks = (strips.size, strips.size), (1, 1)

    def read_sparse(self, rows: slice) -> csr_array:
        parts = [
            self.strips.read(index)[max(rows.start - start, 0) : rows.stop - start]
            for index, (start, stop) in enumerate(self.strips.bounds)
            if start < rows.stop and rows.start < stop
        ]
        return vstack(parts, "csr")

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        self.read_sparse(columns)[:, rows].toarray(out=out.T)
        return out

    def fingerprint(self) -> str:
        return digest(self.strips.bounds)


@dataclass(frozen=True)
class SparseMatrix:
    strips: Strips
    survey: Survey
    nonzeros: int
    panel_bytes: int
    order: int
    first_size: int
    first_nonzeros: int | None = None
    """The input's nonzeros; None in the first stage."""
    least_bin: int = 0
    """Once a stage has been thinned, the next one drops entries below this bin as they arise."""
    surviving_share = SURVIVING_SHARE
    branch_size = BRANCH_SIZE
    is_exact = True

    @property
    def most_nonzeros(self) -> int:
        """The bound on a stage's matrix. The plan's scratch and memory follow from it."""
        return max(spread(self.order) * (self.first_nonzeros or self.nonzeros), LEAST_FILL)

    def or_dense(self, stage: Stage) -> Active:
        """This matrix, or a dense one with its entries if it has filled in."""
        if self.nonzeros <= DENSE_SHARE * self.strips.size**2:
            return self
        return dense_active(_StripSource(self.strips), stage.job, stage.seed)

    def group_size(self, branches: int, slots: int) -> int:
        least_tasks = task_count(self.strips.size, self.nonzeros, self.order, self.panel_bytes)
        largest = max(1, branches // least_tasks)
        # Each slot gets the same number of groups, and at least two.
        rounds = max(2, -(-branches // (largest * slots)))
        return -(-branches // (rounds * slots))

    def gather(self, stage: Stage) -> BranchBlocks:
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

    def retire(self, stage: Stage, retirement: Retirement, spent: float) -> tuple[Active, float]:
        scratch, branch_of, survivors = stage.job.scratch, stage.routing.branch_of, retirement.survivors.rows
        batch = min(MOST_ENTRIES, self.panel_bytes // BYTES_PER_ENTRY) // 8
        most, thinned = self.most_nonzeros, int(THINNED_SHARE * self.most_nonzeros)
        rotation = SideRotation(
            retirement,
            self._gathered(stage),
            branch_of,
            _send_halfway,
            stage.output("halfway"),
            batch,
            self.least_bin,
        )
        rows = rotation.run(
            stage, "rotate rows", most, partial(_thinning, most, HALFWAY_FILL * thinned, spent)
        )
        error = rows.wavelet_squares + rows.histogram.squares_below(rows.least_bin)

        rotation = replace(
            rotation,
            source=Sent(scratch, rows.files),
            column_branch=branch_of[survivors],
            write=_write_strip,
            folder=stage.output("matrix"),
        )
        thinning = partial(_thinning, most, thinned, spent + error)
        columns = rotation.run(stage, "rotate columns", most, thinning)
        scratch.remove(f"{rows.folder}/")
        histogram, error = columns.histogram, error + columns.wavelet_squares

        most_stages = max(1, log2(self.first_size / BRANCH_SIZE))
        least = histogram.bin_that_drops((DROPPED_SHARE / most_stages) ** 2 * (spent + error))
        if is_thinned := bool(rows.least_bin or columns.least_bin):
            least = max(least, columns.least_bin, thinning(columns))
        bounds = list(pairwise([*columns.starts, len(survivors)]))
        result = replace(
            self,
            strips=ScratchStrips(scratch, columns.files, len(survivors), bounds, bin_edge(least)),
            survey=Survey.joined(columns.by_row),
            nonzeros=histogram.count_from(least),
            first_nonzeros=self.first_nonzeros or self.nonzeros,
            least_bin=max(least - BINS_OF_SLACK, 0) if is_thinned else 0,
        )
        return result.or_dense(stage), error + histogram.squares_below(least)

    def to_array(self) -> np.ndarray:
        return vstack([self.strips.read(index) for index in range(len(self.strips.bounds))]).toarray()


def _thinning(most: int, wanted: int, spent: float, rotated: Rotated) -> int:
    """The least bin that keeps the `wanted` count, or up to `most` where the error would suffer."""
    histogram = rotated.histogram
    affordable = histogram.bin_that_drops(THINNING_COST * (spent + rotated.wavelet_squares))
    return max(histogram.bin_that_keeps(most), min(histogram.bin_that_keeps(wanted), affordable))


def spread(order: int) -> int:
    """About how many survivors a row ends up in: the most that rotating the rows multiplies the nonzeros by."""
    return min(order * order // 2, BRANCH_SIZE // 2)


def task_count(size: int, nonzeros: int, order: int, panel_bytes: int) -> int:
    """Enough tasks for each to fit in memory."""
    entries = min(spread(order) * nonzeros, size * size // 2)
    per_task = min(MOST_ENTRIES, panel_bytes // BYTES_PER_ENTRY)
    return max(-(-entries // per_task), -(-size // 32768))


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


def _send_halfway(rotation: SideRotation, rows: range, entries: np.ndarray) -> Arrays:
    send(entries, rotation.retirement.routing, rotation.source.scratch, rotation.file(rows))
    return {}


def _write_strip(rotation: SideRotation, rows: range, entries: np.ndarray) -> Arrays:
    """Write and survey a strip of the next matrix."""
    entries, pointers = sort_entries(entries, entries["column"] - rows.start, len(rows))
    stored = {
        "data": entries["value"].copy(),
        "indices": entries["row"].copy(),
        "indptr": pointers.astype(np.int32),
    }
    rotation.source.scratch.write(rotation.file(rows), stored)
    return survey_sparse_rows(
        csr_array(tuple(stored.values()), shape=(len(rows), len(rotation.column_branch))), rows.start
    )
