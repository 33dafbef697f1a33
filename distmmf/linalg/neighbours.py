"""A sparse factor of a matrix's inverse, from each row's strongest neighbours (Vecchia's approximation).

The rows take turns in a random order. Each is regressed on the most correlated of those before it, and the
scaled errors of these regressions are nearly uncorrelated. The early rows' neighbours lie far apart and the
late ones' close, so all scales are covered. It takes one pass to choose them and half a pass to read their entries.
"""

from __future__ import annotations

from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from distmmf.jobs.job import Job
from distmmf.jobs.records import Arrays
from distmmf.kernels.neighbours import gather_entries, keep_earlier_neighbours, regress_on_neighbours
from distmmf.linalg.low_rank import Spikes
from distmmf.linalg.products import row_strips, tiles_of
from distmmf.linalg.whitening import SparseInverse
from distmmf.sources import Source
from distmmf.sources.passes import Strip
from distmmf.sources.protocol import spans

NEIGHBOURS = 31
NEIGHBOURS_BESIDE_LOW_RANK = 15
"""More than these saved no steps once the smooth part was gone, and their cost grows with their square."""
_TASK_ROWS = 2048
_CACHED_ROWS = 8


class Neighbourhoods(NamedTuple):
    """For each row, k rows (itself among them) and the matrix's entries on those."""

    members: np.ndarray
    """(m, k) ascending. A row that has too few neighbours repeats itself."""
    positions: np.ndarray
    """(m, k) places in `members`, from the weakest neighbour to the strongest, and last the row itself."""
    blocks: np.ndarray
    """(m, k, k) lower triangles."""

    @classmethod
    def of(cls, source: Source, job: Job, scale: np.ndarray, count: int, seed: int) -> Neighbourhoods:
        """Read a dense symmetric source. `scale` brings its diagonal to one."""
        size, passes = source.shape[0], row_strips(source, job)
        turns = np.random.default_rng(seed).permutation(size).astype(np.int32)
        weights = (scale / scale.max()).astype(source.dtype)
        parts = passes.step(f"neighbours-{count}", "Choosing neighbours", _choose, weights, turns, count)
        chosen = np.concatenate([part["chosen"] for part in parts])
        members = np.sort(chosen, axis=1)
        positions = (members[:, None, :] < chosen[:, :, None]).sum(axis=2, dtype=np.int32)
        blocks = np.empty((size, count + 1, count + 1), source.dtype)
        for part in passes.step(f"blocks-{count}", "Reading neighbours", _gather, members):
            blocks.reshape(-1, count + 1)[part["places"]] = part["entries"]
        return cls(members, positions, blocks)

    def inverse(self, job: Job, shift: float, removed: Spikes | None = None) -> SparseInverse:
        """The factor for `C + shift I`, less what is `removed`."""
        size = len(self.members)
        positions = (
            self.positions if removed is None else self.positions[:, -NEIGHBOURS_BESIDE_LOW_RANK - 1 :]
        )
        columns, weights = np.take_along_axis(self.members, positions, axis=1), np.empty(positions.shape)

        def regress(rows: slice) -> None:
            local = np.empty((0, 0, 0)) if removed is None else _local_products(removed, columns[rows])
            regress_on_neighbours(self.blocks[rows], positions[rows].copy(), shift, local, weights[rows])

        with job.runner.on_driver():
            job.runner.map("Regressing on neighbours", regress, spans(size, _TASK_ROWS))
        # A row with a zero diagonal has no scale of its own.
        weights[weights[:, -1] == 0, -1] = np.median(weights[:, -1]) or 1.0
        pointers = np.arange(size + 1) * positions.shape[1]
        return SparseInverse(csr_array((weights.ravel(), columns.ravel(), pointers), shape=(size, size)))


def neighbourhood_bytes(source: Source, count: int) -> int:
    """The driver's memory while `Neighbourhoods` are read."""
    return source.shape[0] * (count + 1) ** 2 * (2 * source.dtype.itemsize + 1)


def _local_products(spikes: Spikes, columns: np.ndarray) -> np.ndarray:
    signs = None if (spikes.signs > 0).all() else spikes.signs
    gathered = (spikes.factor[columns[rows]] for rows in spans(len(columns), _CACHED_ROWS))
    return np.concatenate([(rows if signs is None else rows * signs) @ rows.mT for rows in gathered])


def _choose(strip: Strip, weights: np.ndarray, turns: np.ndarray, count: int) -> Arrays:
    top, own = strip.span.start, np.arange(strip.span.start, strip.span.stop, dtype=np.int32)[:, None]
    strengths, columns = np.zeros((len(own), count), weights.dtype), np.repeat(own, count, axis=1)
    # In sorted data the strongest entries lie near the diagonal. Starting there keeps the others out of the heaps.
    start = top - top % strip.source.chunks[1]
    for part, tile in chain(tiles_of(strip, start), tiles_of(strip, 0, start)):
        keep_earlier_neighbours(tile, top, part.start, weights, turns, strengths, columns)
    return {"chosen": np.hstack([np.take_along_axis(columns, strengths.argsort(axis=1), axis=1), own])}


def _gather(strip: Strip, members: np.ndarray) -> Arrays:
    flat = members.ravel()
    places = np.flatnonzero((flat >= strip.span.start) & (flat < strip.span.stop))
    # Requests for the same row follow each other, so that it stays in cache.
    places = places[np.argsort(flat[places], kind="stable")]
    done, entries = (
        np.zeros(len(places), np.int32),
        np.zeros((len(places), members.shape[1]), strip.source.dtype),
    )
    stop = min(len(members), strip.span.stop + -strip.span.stop % strip.source.chunks[1])
    for part, tile in tiles_of(strip, 0, stop):
        gather_entries(tile, strip.span.start, part.start, members, places, done, entries)
    return {"places": places, "entries": entries}
