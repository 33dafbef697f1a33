"""The measuring pass: the exact `H` and error of given levels, with no transposition of the matrix.

Each task rotates the rows of a panel, `R = Q C[:, J]`. The wavelets' rows give the panel's share of the diagonal and
of the error at once. Only the few rows that were never retired go through scratch, to be rotated from the other side.

Usually half the matrix is enough. With `L` its lower triangle and half its diagonal, `QCQᵀ` is `QLQᵀ` plus the
transpose of that. The error is then a difference of large sums, so a very small one is measured on the whole matrix.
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
from distmmf.kernels.apply.measuring import Pool, Slab, measure_slab
from distmmf.kernels.apply.rotate import read_only, rotate_rows, rotation_scratch
from distmmf.kernels.apply.schedule import Schedule, depth_first
from distmmf.mmf.engine.products import projections_of, thin_factor
from distmmf.mmf.engine.rows import take_rows, transposed_copy
from distmmf.mmf.engine.scaling import scaled
from distmmf.runtime import workspace
from distmmf.runtime.memory import panel_budget
from distmmf.sources import Panels, Source, open_panels
from distmmf.sources.passes import add
from distmmf.sources.protocol import spans
from distmmf.store.files import CONCURRENT_FILES

Hook = Callable[[slice, np.ndarray], Arrays]
"""It runs on a worker with some columns `J` and `Q C[:, J]`, which it may overwrite."""

ACROSS_WIDTH = 128
"""So many of the remaining rows are rotated from the other side by one task."""
WIDEST_SLAB = 256
POOL_BYTES_PER_ROW = 256
"""A slab is as wide as fits into this much for each row of the matrix."""
FACTOR_WIDTH = 64
ROUNDING = 1e-14
"""An error below this share of the squares that it was taken from counts as zero."""
LEAST_ERROR_FROM_A_TRIANGLE = 1000
"""In units of the dtype's precision. One triangle gives a squared relative error of this size to four digits."""
_DIAGONAL = -1
"""The receiver that adds up the diagonal. Each of the others takes a run of rows."""


@dataclass(frozen=True)
class Measurement:
    """Parts of `QCQᵀ`, divided by 2 to the power that `measure` was given."""

    diagonal: np.ndarray
    """The entry of each level's wavelet."""
    rows: np.ndarray
    """The rows that are never retired, ascending."""
    block: np.ndarray
    """The entries among those rows."""
    squared_error: float
    """The squares of all other entries."""
    hooked: list[Arrays]
    """What the hook returned, in the order of the columns."""


def measure(
    source: Source,
    tuples: np.ndarray,
    rotations: np.ndarray,
    job: Job,
    exponent: int = 0,
    hook: Hook | None = None,
    expected_error: float = 0.0,
) -> Measurement:
    """Measure a prepared symmetric source, divided by 2 to the power `exponent`, in the basis of these levels.

    `expected_error` is a rough guess of their squared relative error. It tells whether one triangle is enough.
    """
    size, factor = source.shape[0], thin_factor(source)
    remaining = np.delete(np.arange(size), tuples[:, 0])
    if factor is not None and not exponent and hook is None:
        return _measure_factor(factor, np.array(tuples), np.array(rotations), remaining, job)
    is_triangle = hook is None and expected_error > LEAST_ERROR_FROM_A_TRIANGLE * np.finfo(source.dtype).eps
    schedule = depth_first(tuples, size)
    room = panel_bytes(source, tuples.shape[1], job.runner.memory)
    panels = open_panels(scaled(source, exponent), job, room)
    # Under a tolerance, a job that resumes with other memory may come here with other levels.
    name = f"measure-{len(tuples)}"
    folder = job.new_folder(name)
    tasks = _Tasks(panels, schedule, rotations[schedule.levels], remaining, is_triangle, job.scratch, folder)

    parts = job.step(name, "Measuring", tasks.measure_panel, enumerate(tasks.files), hook)
    receivers = range(_DIAGONAL, len(spans(len(remaining), ACROSS_WIDTH)))
    summed, *runs = job.step(f"{name}-across", "Measuring the last rows", tasks.finish, receivers)
    job.scratch.discard(folder)

    diagonal, block = np.empty(len(tuples)), np.hstack([run["block"] for run in runs], dtype=np.float64)
    diagonal[schedule.levels] = summed["diagonal"]
    squares = sum(float(part.pop(".squares")) for part in [*parts, *runs])
    own_squares = sum(float(part.pop(".diagonal squares")) for part in parts)
    if is_triangle:
        # ‖C‖² is 2‖L‖² and half the squares of C's diagonal.
        squares = 2 * (squares + np.vdot(block, block)) + own_squares / 2
        diagonal, block = 2 * diagonal, block + block.T
        kept = np.vdot(diagonal, diagonal) + np.vdot(block, block)
    else:
        block, kept = (block + block.T) / 2, np.vdot(diagonal, diagonal)
    return Measurement(diagonal, remaining, block, _missed(squares, float(kept)), parts)


def _missed(squares: float, kept: float) -> float:
    return float(squares - kept) if squares - kept > ROUNDING * kept else 0.0


def held_bytes(size: int, order: int) -> int:
    """What a task holds beside its panel: the rotations in both precisions, their schedule, and the pool."""
    return size * (12 * order**2 + 8 * order + 56 + POOL_BYTES_PER_ROW)


def panel_bytes(source: Source, order: int, memory: int) -> int:
    """What a panel may take of a task's memory. It is never narrower than a run of the remaining rows."""
    size = source.shape[0]
    room = min(panel_budget(memory), int(0.8 * (memory - held_bytes(size, order))))
    return max(room, ACROSS_WIDTH * size * source.dtype.itemsize)


@dataclass(frozen=True)
class _Tasks:
    """The two steps of a measuring pass."""

    panels: Panels
    schedule: Schedule
    rotations: np.ndarray
    """In the schedule's order."""
    remaining: np.ndarray
    is_triangle: bool
    scratch: Scratch
    folder: str

    @property
    def files(self) -> list[str]:
        return [f"{self.folder}/{start}-{stop}" for start, stop in self.panels.bounds]

    def measure_panel(self, task: tuple[int, str], hook: Hook | None) -> Arrays:
        """Send on the panel's share of the diagonal, and its rotated rows that never retire, transposed."""
        (index, file), panels = task, self.panels
        start, stop = panels.bounds[index]
        top = start if self.is_triangle else 0
        panel = workspace((panels.size, stop - start), panels.dtype)
        panels.read(index, panel[top:], top)
        own_squares = np.square(panel[start:stop].diagonal(), dtype=np.float64).sum()
        if self.is_triangle:
            panel[self.remaining[self.remaining < top]] = 0
            _halve(panel[start:stop])

        squares, shares = self._rotate(panel, top, start, keeps_wavelets=hook is not None)
        touched = np.flatnonzero(shares)
        runs = spans(len(self.remaining), ACROSS_WIDTH)
        rows = (transposed_copy(take_rows(panel, self.remaining[run])) for run in runs)
        send_parts(
            self.scratch, file, enumerate(chain([np.array([touched, shares[touched]])], rows), _DIAGONAL)
        )
        sums = {".squares": np.array(squares), ".diagonal squares": np.array(own_squares)}
        return (hook(slice(start, stop), panel) if hook else {}) | sums

    def finish(self, receiver: int) -> Arrays:
        """Add up the diagonal, or rotate one run of the remaining rows from the other side."""
        files, panels = self.files, self.panels
        if receiver == _DIAGONAL:
            diagonal = np.zeros(len(self.rotations))
            for batch in spans(len(files), CONCURRENT_FILES):
                for touched, shares in receive_parts(self.scratch, files[batch], receiver):
                    diagonal[touched.astype(np.int64)] += shares
            return {"diagonal": diagonal}
        width = min(ACROSS_WIDTH, len(self.remaining) - receiver * ACROSS_WIDTH)
        columns = workspace((panels.size, width), panels.dtype)
        receive_parts(self.scratch, files, receiver, [columns[start:stop] for start, stop in panels.bounds])
        squares, _ = self._rotate(columns, 0, panels.size, keeps_wavelets=False)
        return {"block": columns[self.remaining], ".squares": np.array(squares)}

    def _rotate(
        self, panel: np.ndarray, top: int, diagonal_row: int, keeps_wavelets: bool
    ) -> tuple[float, np.ndarray]:
        """Rotate a panel slab by slab. Return its wavelets' squares, and its share of their diagonal entries."""
        (_, slots, arrivals, count), order = self.schedule, self.rotations.shape[1]
        affordable = POOL_BYTES_PER_ROW * len(panel) // (max(count, 1) * (8 + panel.itemsize))
        width = min(WIDEST_SLAB, 32 * -(-panel.shape[1] // 32), 32 * max(affordable // 32, 1))
        pool = Pool(
            workspace((count, width), panel.dtype),
            workspace((count + order, width), np.float64),
            np.zeros(width, np.int64),
            np.empty((count, 2), np.int64),
        )
        pool.basis.fill(0)
        arrivals, slots = read_only(arrivals), read_only(slots)
        rounded, exact = read_only(self.rotations.astype(panel.dtype)), read_only(self.rotations)
        squares, shares = 0.0, np.zeros(len(slots))
        scratch = rotation_scratch(panel, slots) if order > 4 else None
        for columns in spans(panel.shape[1], width):
            left = columns.start
            slab = Slab(left, columns.stop - left, top, diagonal_row + left, keeps_wavelets)
            squares += measure_slab(panel, slab, pool, arrivals, slots, rounded, exact, shares, scratch)
        return squares, shares


def _halve(square: np.ndarray) -> None:
    """Leave of a symmetric block its lower triangle and half its diagonal."""
    square *= np.tri(len(square), dtype=bool)
    np.fill_diagonal(square, square.diagonal() / 2)


class _Kept(NamedTuple):
    diagonal: np.ndarray
    block: np.ndarray


def _measure_factor(
    factor: Source, tuples: np.ndarray, rotations: np.ndarray, remaining: np.ndarray, job: Job
) -> Measurement:
    """For `C = Z Zᵀ` with a thin `Z`, `QCQᵀ` is the Gram matrix of `QZ`, and no entry need be computed."""
    runs, shared = spans(factor.shape[1], FACTOR_WIDTH), (factor, tuples, rotations, remaining)
    diagonal, block = job.fold("measure", "Measuring", _kept_part, runs, add, *shared, kind=_Kept)
    squares = np.square(projections_of(factor, job).inner).sum()
    kept = np.square(diagonal).sum() + np.square(block).sum()
    return Measurement(diagonal, remaining, block, _missed(squares, kept), [])


def _kept_part(
    columns: slice, factor: Source, tuples: np.ndarray, rotations: np.ndarray, remaining: np.ndarray
) -> _Kept:
    room = workspace((factor.shape[0], columns.stop - columns.start), float)
    rotated = factor.read(slice(None), columns, room)
    rotate_rows(rotated, tuples, rotations)
    rows = rotated[remaining]
    return _Kept(np.einsum("ij,ij->i", rotated, rotated)[tuples[:, 0]], rows @ rows.T)
