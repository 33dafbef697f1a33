"""The measuring pass: the exact `H` and error of given levels, with no transposition of the matrix.

Each task rotates the rows of a panel, `R = Q C[:, J]`. The wavelets' rows give the panel's share of the diagonal and
of the error at once. Only the few rows that were never retired go through scratch, to be rotated from the other side.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from distmmf.jobs.job import Arrays, Job
from distmmf.jobs.scratch import Scratch
from distmmf.jobs.shuffle import receive_parts, send_parts
from distmmf.kernels.apply.rotate import rotate_rows
from distmmf.kernels.diagonal import COLUMNS, Paths, Work, add_diagonal, paths_of, squares_of_rows
from distmmf.mmf.engine.products import moments_of, thin_factor
from distmmf.mmf.engine.rows import take_rows, transposed
from distmmf.mmf.engine.scaling import scaled
from distmmf.runtime import workspace
from distmmf.runtime.memory import panel_budget
from distmmf.sources import Panels, Source, open_panels
from distmmf.sources.passes import add
from distmmf.sources.protocol import spans
from distmmf.store.files import CONCURRENT_FILES

Hook = Callable[[slice, np.ndarray], Arrays]
"""Runs on a worker with some columns `J` and `Q C[:, J]`, which it may overwrite."""

ACROSS_WIDTH = 128
"""So many of the remaining rows are rotated from the other side by one task."""
CACHED_LEVELS = 512
"""After so many levels, their wavelets are still in the cache to be summed."""
FACTOR_WIDTH = 64
ROUNDING = 1e-14
"""The wavelets' squares less their diagonal's count as zero below this share of them."""
_DIAGONAL = -1
"""The receiver that adds up the diagonal. Each of the others takes a run of rows."""


@dataclass(frozen=True)
class Measurement:
    """Of `QCQᵀ`, divided by 2 to the power that `measure` was given."""

    diagonal: np.ndarray
    """At each level's wavelet."""
    rows: np.ndarray
    """Those never retired, ascending."""
    block: np.ndarray
    """On those rows."""
    squared_error: float
    """The squares of all other entries."""
    hooked: list[Arrays]
    """What the hook returned, in the order of the columns."""


@dataclass(frozen=True)
class _Transform:
    """The levels, and the rows that they never retire."""

    tuples: np.ndarray
    rotations: np.ndarray
    rows: np.ndarray

    def rotate(self, panel: np.ndarray) -> float:
        """Rotate a panel's rows, and return the squares of its wavelets."""
        rotations, wavelets, squares = self.rotations.astype(panel.dtype), self.tuples[:, 0].copy(), 0.0
        for run in spans(len(wavelets), CACHED_LEVELS):
            rotate_rows(panel, self.tuples[run], rotations[run])
            squares += squares_of_rows(panel, wavelets[run])
        return squares


def measure(
    source: Source,
    tuples: np.ndarray,
    rotations: np.ndarray,
    job: Job,
    exponent: int = 0,
    hook: Hook | None = None,
) -> Measurement:
    """Measure a prepared symmetric source, divided by 2 to the power `exponent`, in the basis of these levels."""
    size, factor = source.shape[0], thin_factor(source)
    levels = _Transform(np.array(tuples), np.array(rotations), np.delete(np.arange(size), tuples[:, 0]))
    if factor is not None and not exponent and hook is None:
        return _measure_factor(factor, levels, job)
    panels = open_panels(
        scaled(source, exponent), job, panel_bytes(source, tuples.shape[1], job.runner.memory)
    )
    # Under a tolerance, a job that resumes with other memory may come here with other levels.
    name = f"measure-{len(tuples)}"
    folder, runs = job.new_folder(name), spans(len(levels.rows), ACROSS_WIDTH)
    files = [f"{folder}/{start}-{stop}" for start, stop in panels.bounds]
    shared = panels, levels, paths_of(levels.tuples, size), job.scratch, hook
    parts = job.step(name, "Measuring", _measure_panel, enumerate(files), *shared)
    shared_too = levels, job.scratch, files, panels
    diagonal, *columns = job.step(
        f"{name}-across", "Measuring the last rows", _finish, range(_DIAGONAL, len(runs)), *shared_too
    )
    job.scratch.discard(folder)

    squares, kept = sum(float(part.pop(".squares")) for part in parts), np.square(diagonal["diagonal"]).sum()
    error = (squares - kept if squares - kept > ROUNDING * kept else 0.0) + sum(
        part["squares"] for part in columns
    )
    block = np.hstack([part["block"] for part in columns], dtype=np.float64)
    return Measurement(diagonal["diagonal"], levels.rows, (block + block.T) / 2, float(error), parts)


def held_bytes(size: int, order: int) -> int:
    """What a task holds beside its panel: the levels in both precisions, their paths, and 16 columns of `Q`."""
    return size * (12 * order**2 + 12 * order + 8 * COLUMNS + 40)


def panel_bytes(source: Source, order: int, memory: int) -> int:
    """What a panel may take of a task's memory. It is never narrower than a run of the remaining rows."""
    size = source.shape[0]
    room = min(panel_budget(memory), int(0.8 * (memory - held_bytes(size, order))))
    return max(room, ACROSS_WIDTH * size * source.dtype.itemsize)


def _measure_panel(
    task: tuple[int, str],
    panels: Panels,
    levels: _Transform,
    paths: Paths,
    scratch: Scratch,
    hook: Hook | None,
) -> Arrays:
    """Send on the panel's share of the diagonal, and its rotated rows that were never retired, transposed."""
    index, file = task
    start, stop = panels.bounds[index]
    panel = panels.read(index, workspace((panels.size, stop - start), panels.dtype))
    squares = levels.rotate(panel)
    shares = _diagonal_shares(panel, start, levels, paths)
    touched = np.flatnonzero(shares)
    runs = (transposed(take_rows(panel, levels.rows[run])) for run in spans(len(levels.rows), ACROSS_WIDTH))
    send_parts(scratch, file, enumerate(chain([np.array([touched, shares[touched]])], runs), _DIAGONAL))
    return (hook(slice(start, stop), panel) if hook else {}) | {".squares": np.array(squares)}


def _diagonal_shares(rotated: np.ndarray, first_column: int, levels: _Transform, paths: Paths) -> np.ndarray:
    shares, basis = np.zeros(len(levels.tuples)), workspace((len(rotated), COLUMNS), np.float64)
    basis.fill(0)
    is_due, held = np.zeros(8 * -(-len(shares) // 8), np.uint8), 64 * COLUMNS
    work = Work(
        basis,
        is_due,
        np.empty((levels.tuples.shape[1], COLUMNS)),
        np.empty((2, held), np.int64),
        np.empty(held),
    )
    columns = np.argsort(paths.first_level[first_column : first_column + rotated.shape[1]], kind="stable")
    add_diagonal(rotated, first_column, columns, levels.tuples, levels.rotations, paths, shares, work)
    return shares


def _finish(receiver: int, levels: _Transform, scratch: Scratch, files: list[str], panels: Panels) -> Arrays:
    """Add up the diagonal, or rotate one run of the remaining rows from the other side."""
    if receiver == _DIAGONAL:
        diagonal = np.zeros(len(levels.tuples))
        for batch in spans(len(files), CONCURRENT_FILES):
            for touched, shares in receive_parts(scratch, files[batch], receiver):
                diagonal[touched.astype(np.int64)] += shares
        return {"diagonal": diagonal}
    width = min(ACROSS_WIDTH, len(levels.rows) - receiver * ACROSS_WIDTH)
    columns = workspace((panels.size, width), panels.dtype)
    receive_parts(scratch, files, receiver, [columns[start:stop] for start, stop in panels.bounds])
    squares = levels.rotate(columns)
    return {"block": columns[levels.rows], "squares": np.array(squares)}


class _Kept(NamedTuple):
    diagonal: np.ndarray
    block: np.ndarray


def _measure_factor(factor: Source, levels: _Transform, job: Job) -> Measurement:
    """For `C = Z Zᵀ` with a thin `Z`, `QCQᵀ` is the Gram matrix of `QZ`, and no entry need be computed."""
    kept = job.fold(
        "measure",
        "Measuring",
        _kept_part,
        spans(factor.shape[1], FACTOR_WIDTH),
        add,
        factor,
        levels,
        kind=_Kept,
    )
    squares = np.square(moments_of(factor, job).inner).sum()
    error = squares - np.square(kept.diagonal).sum() - np.square(kept.block).sum()
    return Measurement(
        kept.diagonal, levels.rows, kept.block, float(error) if error > ROUNDING * squares else 0.0, []
    )


def _kept_part(columns: slice, factor: Source, levels: _Transform) -> _Kept:
    rotated = factor.read(
        slice(None), columns, workspace((factor.shape[0], columns.stop - columns.start), float)
    )
    rotate_rows(rotated, levels.tuples, levels.rotations)
    remaining = rotated[levels.rows]
    return _Kept(np.einsum("ij,ij->i", rotated, rotated)[levels.tuples[:, 0]], remaining @ remaining.T)
