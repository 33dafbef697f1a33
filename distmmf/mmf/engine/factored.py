"""An active matrix `Z Zᵀ` with a thin factor. Only its survey computes entries; the rest works on `Z`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from distmmf.jobs.job import Arrays
from distmmf.jobs.scratch import Scratch
from distmmf.kernels.apply.rotate import rotate_rows
from distmmf.mmf.engine.active import Active, Blocks, Compression, Stage
from distmmf.mmf.engine.dense import ColumnPanels, DenseMatrix, read_panel, survey_columns
from distmmf.mmf.engine.route import Routing
from distmmf.mmf.engine.survey import Survey
from distmmf.sources import Source, open_panels
from distmmf.sources.derived.gram import Gram
from distmmf.sources.protocol import spans

DEEPEST_FACTOR = 2048
GROUP_SIZE = 8
"""Fixed, like the strips' height, because sums run over them."""
STRIP_HEIGHT = 2048


def use_factor(matrix: DenseMatrix, factor: Source | None) -> Active:
    """The matrix by way of its factor, if that is thin enough to pay."""
    if factor is None or factor.shape[1] > min(DEEPEST_FACTOR, factor.shape[0] // 4):
        return matrix
    return FactoredMatrix(matrix, factor)


@dataclass(frozen=True)
class FactoredMatrix:
    product: DenseMatrix
    factor: Source

    @property
    def survey(self) -> Survey:
        return self.product.survey

    @property
    def surviving_share(self) -> float:
        return self.product.surviving_share

    def group_size(self, branches: int, slots: int) -> int:
        return min(GROUP_SIZE, max(1, branches // 4))

    def gather(self, stage: Stage) -> Blocks:
        rows = self._gathered(stage)
        total = _summed(
            stage, "gather", _gather_strip, range(len(rows.strips)), self.factor, stage.routing, rows
        )
        return partial(_branch_blocks, rows, total["inner"])

    def compress(self, stage: Stage, compression: Compression, spent: float) -> tuple[Active, float]:
        job, old = stage.job, self.product
        factor = _ScratchRows(job.scratch, stage.name("matrix"), compression.bounds, self.factor.shape[1])
        total = _summed(
            stage, "rotate", _rotate_group, stage.routing.groups, compression, self._gathered(stage), factor
        )
        # The wavelets' rows against all columns, and the survivors' rows against the wavelets' columns.
        error = np.vdot(total["wavelets"], total["wavelets"] + 2 * total["survivors"]) - total["inside"]
        panels = open_panels(Gram(factor, old.panels.dtype, factor.name), job, old.panel_bytes)
        parts = job.step(
            stage.name("survey"), stage.label("survey"), _survey, range(len(panels.bounds)), panels
        )
        return use_factor(DenseMatrix(panels, Survey.joined(parts), old.panel_bytes), factor), max(
            float(error), 0.0
        )

    def to_array(self) -> np.ndarray:
        rows = self.factor.read(slice(None), slice(None))
        return rows @ rows.T

    def _gathered(self, stage: Stage) -> _Gathered:
        return _Gathered(stage.job.scratch, stage.name("branches"), spans(self.factor.shape[0], STRIP_HEIGHT))


@dataclass(frozen=True)
class _Gathered:
    """The factor's rows in scratch, by strip and group."""

    scratch: Scratch
    folder: str
    strips: list[slice]

    def branches(self, group: int, routing: Routing) -> Iterator[tuple[int, np.ndarray]]:
        members = routing.rows[routing.span(group)]
        rows = np.concatenate(
            [
                self.scratch.read(f"{self.folder}/{strip}", str(group))
                for strip in np.unique(members // STRIP_HEIGHT)
            ]
        )
        members = np.sort(members)
        for branch in routing.branches(group):
            yield branch, rows[np.searchsorted(members, routing.members(branch))]


class _ScratchRows(Source):
    """The survivors' factor."""

    def __init__(self, scratch: Scratch, folder: str, bounds: list[tuple[int, int]], depth: int) -> None:
        self.scratch, self.name, self.bounds = scratch, folder, bounds
        self.shape, self.chunks, self.dtype = (bounds[-1][1], depth), (1, depth), np.dtype(np.float64)

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        for group, (start, stop) in enumerate(self.bounds):
            first, last = max(start, rows.start), min(stop, rows.stop)
            if first < last:
                piece = self.scratch.read(f"{self.name}/{group}", "rows")
                out[first - rows.start : last - rows.start] = piece[first - start : last - start, columns]
        return out

    def fingerprint(self) -> str:
        return self.name


def _summed(
    stage: Stage, action: str, task: Callable[..., Arrays], items: Iterable[int], *shared: Any
) -> Arrays:
    reduce = partial(stage.job.runner.reduce, stage.label(action), task, items, _add, *shared)
    return stage.job.checkpoint(stage.name(action), reduce)


def _add(earlier: Arrays, later: Arrays) -> Arrays:
    return {key: earlier[key] + later[key] for key in earlier}


def _gather_strip(strip: int, factor: Source, routing: Routing, gathered: _Gathered) -> Arrays:
    rows = factor.read(gathered.strips[strip], slice(None))
    groups = routing.branch_of[gathered.strips[strip]] // routing.group_size
    gathered.scratch.write(
        f"{gathered.folder}/{strip}", ((str(group), rows[groups == group]) for group in np.unique(groups))
    )
    return {"inner": rows.T @ rows}


def _branch_blocks(
    gathered: _Gathered, inner: np.ndarray, group: int, routing: Routing
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for _, rows in gathered.branches(group, routing):
        gram = rows @ inner @ rows.T
        yield rows @ rows.T, (gram + gram.T) / 2


def _rotate_group(group: int, compression: Compression, gathered: _Gathered, result: _ScratchRows) -> Arrays:
    """Write the surviving rows. Return `ZᵀZ` of them and of the wavelets, and what those count within branches."""
    routing, kept, retired, inside = compression.routing, [], [], 0.0
    for branch, rows in gathered.branches(group, routing):
        levels = compression.levels(range(branch, branch + 1))
        rotate_rows(rows, routing.within(branch, compression.tuples[levels]), compression.rotations[levels])
        survives = compression.new_rows(branch) >= 0
        kept.append(rows[survives])
        retired.append(rows[~survives])
        inside += np.square(retired[-1] @ rows.T).sum(axis=0) @ (1 + survives)
    survivors, wavelets = np.concatenate(kept), np.concatenate(retired)
    result.scratch.write(f"{result.name}/{group}", {"rows": survivors})
    return {
        "survivors": survivors.T @ survivors,
        "wavelets": wavelets.T @ wavelets,
        "inside": np.array(inside),
    }


def _survey(index: int, panels: ColumnPanels) -> Arrays:
    return survey_columns(read_panel(panels, index), panels.bounds[index][0])
