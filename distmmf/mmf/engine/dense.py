"""A dense active matrix, read in column panels. By symmetry a panel's columns are rows too."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np

from distmmf.jobs.job import Arrays
from distmmf.jobs.scratch import Scratch
from distmmf.kernels.apply.rotate import rotate_rows
from distmmf.kernels.blocks import transpose_block
from distmmf.kernels.panels import BAND, PROBES, cut_out, sketch_panel, squares_outside, survey_panel
from distmmf.mmf.engine.active import Blocks, Compression, Stage, even_groups
from distmmf.mmf.engine.options import BRANCH_SIZE
from distmmf.mmf.engine.route import Routing
from distmmf.mmf.engine.survey import NEIGHBOURS, Survey, probe_vectors
from distmmf.runtime import workspace

SKETCH_SIZE = 1024
"""The columns outside a branch are summed into so many, with random signs. That leaves `vᵀGv` right to 4% for
any `v`, however much cancels in it, and the search needs no more: the error is measured afterwards."""
LARGE_SIZE = 4096
"""Above this, passes cost more than searches, and a stage keeps a quarter of the rows instead of half."""


class ColumnPanels(Protocol):
    size: int
    dtype: np.dtype
    bounds: list[tuple[int, int]]

    def read(self, index: int, out: np.ndarray) -> np.ndarray: ...


def read_panel(panels: ColumnPanels, index: int) -> np.ndarray:
    """A panel, in this thread's buffer."""
    start, stop = panels.bounds[index]
    return panels.read(index, workspace((panels.size, stop - start), panels.dtype))


@dataclass
class ScratchPanels:
    """The panels that a stage has left in scratch."""

    scratch: Scratch
    folder: str
    size: int
    dtype: np.dtype
    bounds: list[tuple[int, int]]

    def read(self, index: int, out: np.ndarray) -> np.ndarray:
        return self.scratch.read(f"{self.folder}/{index}", "panel", out)


@dataclass(frozen=True)
class DenseMatrix:
    panels: ColumnPanels
    survey: Survey
    panel_bytes: int

    @property
    def surviving_share(self) -> float:
        return surviving_share(self.panels.size)

    def group_size(self, branches: int, slots: int) -> int:
        return even_groups(
            branches, largest_group(self.panels.size, self.panels.dtype, self.panel_bytes), slots
        )

    def gather(self, stage: Stage) -> Blocks:
        scratch, folder, count = stage.job.scratch, stage.name("branches"), len(self.panels.bounds)
        shared = self.panels, stage.routing, (stage.seed, stage.number), scratch, folder
        stage.job.step(folder, stage.label("gather"), _gather_panel, range(count), *shared)
        return partial(_branch_blocks, scratch, folder, self.panels.bounds)

    def compress(self, stage: Stage, compression: Compression, spent: float) -> tuple[DenseMatrix, float]:
        job, panels, survivors = stage.job, self.panels, compression.survivors
        compression = replace(compression, rotations=compression.rotations.astype(panels.dtype))
        halfway = stage.name("halfway")
        result = ScratchPanels(
            job.scratch, stage.name("matrix"), len(survivors.rows), panels.dtype, compression.bounds
        )
        shared = panels, compression, job.scratch, halfway
        rows = job.step(
            halfway, stage.label("rotate rows"), _rotate_panel, range(len(panels.bounds)), *shared
        )
        shared_too = panels.bounds, compression, halfway, result
        columns = job.step(
            result.folder, stage.label("rotate columns"), _rotate_group, survivors.groups, *shared_too
        )
        job.scratch.remove(f"{halfway}/")
        error = sum(float(part["error"]) for part in rows + columns)
        return replace(self, panels=result, survey=Survey.joined(columns)), error

    def to_array(self) -> np.ndarray:
        matrix = np.empty((self.panels.size,) * 2)
        for index, (start, stop) in enumerate(self.panels.bounds):
            matrix[:, start:stop] = read_panel(self.panels, index)
        return matrix


def surviving_share(size: int) -> float:
    return 0.25 if size > LARGE_SIZE else 0.5


def largest_group(size: int, dtype: np.dtype, panel_bytes: int) -> int:
    """A group's survivors become a panel. It and its own survivors must fit in memory."""
    affordable = 2 * panel_bytes // (3 * size * dtype.itemsize)
    return max(1, min(affordable, size, 2048) // BRANCH_SIZE)


def survey_columns(panel: np.ndarray, first_column: int) -> Arrays:
    """A panel's part of a `Survey`."""
    size, width = panel.shape
    bands = BAND * np.random.default_rng(size).permutation(-(-size // BAND))
    sums, work = np.zeros((PROBES + 1, width)), np.zeros((PROBES + 3, width), panel.dtype)
    neighbours, strengths = (
        np.zeros((width, NEIGHBOURS), np.int32),
        np.zeros((width, NEIGHBOURS), panel.dtype),
    )
    probes = probe_vectors(size).astype(panel.dtype, copy=False)
    survey_panel(panel, first_column, bands, probes, sums, neighbours, strengths, work)
    return {
        "squares": sums[PROBES],
        "products": sums[:PROBES].T,
        "neighbours": neighbours,
        "strengths": strengths,
    }


def _gather_panel(
    index: int, panels: ColumnPanels, routing: Routing, seed: tuple[int, int], scratch: Scratch, folder: str
) -> Arrays:
    """Write, for each group, a line for each of its rows in this panel: its branch's entries, then its sketch."""
    panel, (start, stop) = read_panel(panels, index), panels.bounds[index]
    columns = np.argsort(routing.place_of[start:stop])
    edges = np.searchsorted(routing.place_of[start + columns], routing.branch_edges)
    sketch = workspace((min(SKETCH_SIZE, len(panel)), stop - start), panel.dtype)
    lines = np.zeros((stop - start, BRANCH_SIZE + len(sketch)), panel.dtype)
    for branch in np.flatnonzero(np.diff(edges)).tolist():
        own = slice(edges[branch], edges[branch + 1])
        cut_out(panel, routing.members(branch), columns[own], lines[own])

    random = np.random.default_rng(seed)
    signs = random.choice(np.array([-1, 1], panel.dtype), len(panel))
    sketch_panel(panel, random.permutation(len(panel)), signs, sketch)
    by_column = workspace(sketch.T.shape, panel.dtype)
    transpose_block(sketch, by_column, 0)
    lines[:, BRANCH_SIZE:] = by_column[columns]

    spans = {group: routing.branches(group) for group in routing.groups}
    pieces = {str(group): lines[edges[span.start] : edges[span.stop]] for group, span in spans.items()}
    scratch.write(f"{folder}/{index}", {group: piece for group, piece in pieces.items() if len(piece)})
    return {}


def _branch_blocks(
    scratch: Scratch, folder: str, bounds: list[tuple[int, int]], group: int, routing: Routing
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    span = routing.span(group)
    panel_of = np.searchsorted([stop for _, stop in bounds], routing.rows[span], "right")
    lines = np.concatenate([scratch.read(f"{folder}/{index}", str(group)) for index in np.unique(panel_of)])
    line_of = np.argsort(np.argsort(panel_of, kind="stable"))
    for branch in routing.branches(group):
        first, last = routing.branch_edges[branch : branch + 2] - span.start
        rows = lines[line_of[first:last]].astype(np.float64, copy=False)
        block = rows[:, : last - first]
        block[:] = (block + block.T) / 2
        yield block, rows @ rows.T


def _rotate_panel(
    index: int, panels: ColumnPanels, compression: Compression, scratch: Scratch, folder: str
) -> Arrays:
    """Rotate a panel's rows, and write each group's survivors, transposed."""
    panel, errors = read_panel(panels, index), []
    column_branch = compression.routing.branch_of[slice(*panels.bounds[index])]

    def pieces() -> Iterator[tuple[str, np.ndarray]]:
        for group in compression.routing.groups:
            errors.append(_rotate_and_measure(panel, column_branch, compression, group))
            kept = _take_rows(panel, compression.survivors.rows[compression.survivors.span(group)])
            piece = workspace(kept.T.shape, panel.dtype)
            transpose_block(kept, piece, 0)
            yield str(group), piece

    scratch.write(f"{folder}/{index}", pieces())
    return {"error": np.array(sum(errors))}


def _rotate_group(
    group: int, bounds: list[tuple[int, int]], compression: Compression, halfway: str, result: ScratchPanels
) -> Arrays:
    """Collect a group's surviving columns, rotate their rows, and write and survey the next matrix's panel."""
    routing, survivors = compression.routing, compression.survivors
    column_branch = routing.branch_of[survivors.rows[survivors.span(group)]]
    panel = workspace((len(routing.rows), len(column_branch)), result.dtype)
    for index, (start, stop) in enumerate(bounds):
        result.scratch.read(f"{halfway}/{index}", str(group), panel[start:stop])
    error = sum(_rotate_and_measure(panel, column_branch, compression, other) for other in routing.groups)
    kept = _take_rows(panel, survivors.rows)
    result.scratch.write(f"{result.folder}/{group}", {"panel": kept})
    return survey_columns(kept, result.bounds[group][0]) | {"error": np.array(error)}


def _rotate_and_measure(
    panel: np.ndarray, column_branch: np.ndarray, compression: Compression, group: int
) -> float:
    """Apply a group's levels, and sum the squares of its wavelets while they are in the cache."""
    levels = compression.levels(compression.routing.branches(group))
    tuples = compression.tuples[levels]
    rotate_rows(panel, tuples, compression.rotations[levels])
    return squares_outside(panel, tuples[:, 0].copy(), compression.routing.branch_of, column_branch)


def _take_rows(panel: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.take(panel, rows, axis=0, mode="clip", out=workspace((len(rows), panel.shape[1]), panel.dtype))
