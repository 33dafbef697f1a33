"""The first pass over the input: it checks the entries, surveys the rows and picks out the random block's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.sparse import csr_array

from distmmf.errors import InputError
from distmmf.jobs.job import Arrays, Job
from distmmf.jobs.scratch import Scratch
from distmmf.mmf.engine.active import Active
from distmmf.mmf.engine.dense import ColumnPanels, DenseMatrix, read_panel, survey_columns
from distmmf.mmf.engine.factored import use_factor
from distmmf.mmf.engine.sparse import DENSE_SHARE, SparseMatrix, Strips, survey_rows, task_count
from distmmf.mmf.engine.survey import Survey
from distmmf.sources import Panels, Source, describe_entry, open_panels
from distmmf.sources.protocol import spans
from distmmf.sources.sparse import SparseRows

PIECES_PER_TASK = 8


@dataclass(frozen=True)
class FirstPass:
    active: Active
    magnitude: float
    """The largest entry's, or the largest row's norm."""
    block: np.ndarray
    project: Callable[[np.ndarray], np.ndarray]
    """Multiplies the block's columns, all m rows of them, by a matrix."""


def nonzeros_if_sparse(source: Source) -> int | None:
    """None if the dense route is the one to take."""
    if isinstance(source, SparseRows) and source.nnz <= DENSE_SHARE * source.shape[0] ** 2:
        return source.nnz
    return None


def first_pass(
    source: Source, job: Job, panel_bytes: int, order: int, block_rows: np.ndarray, exponent: int
) -> FirstPass:
    """Read a prepared source, divided by 2 to the power `exponent`."""
    size, nonzeros = source.shape[0], nonzeros_if_sparse(source)

    def survey(task: Callable[..., Arrays], pieces: ColumnPanels | Strips, transposed: bool) -> list[Arrays]:
        parts = job.step(
            "survey", "Surveying", task, range(len(pieces.bounds)), pieces, block_rows, job.scratch
        )
        for part in parts:
            if "fault" in part:
                place = describe_entry(source, *(part["fault"][::-1] if transposed else part["fault"]))
                raise InputError(f"{source.name} has {part['value']} at {place}; entries must be finite.")
        return parts

    if nonzeros is None:
        panels = ScaledPanels(open_panels(source, job, panel_bytes), exponent)
        parts = survey(_survey_panel, panels, panels.panels.transposed)
        factor = None if exponent else source.factor()
        active = use_factor(DenseMatrix(panels, Survey.joined(parts), panel_bytes), factor)
    else:
        height = -(-size // task_count(size, nonzeros, order, panel_bytes))
        strips = _ScaledStrips(
            source, exponent, size, [(span.start, span.stop) for span in spans(size, height)]
        )
        parts = survey(_survey_strip, strips, False)
        active = SparseMatrix(strips, Survey.joined(parts), nonzeros, panel_bytes, order, size)
    block = np.hstack([part["block"] for part in parts], dtype=np.float64)
    magnitude = max(float(part["magnitude"]) for part in parts)
    return FirstPass(active, magnitude, block, partial(_project, job, range(len(parts))))


@dataclass
class ScaledPanels:
    panels: Panels
    exponent: int

    def __post_init__(self) -> None:
        self.size, self.dtype, self.bounds = self.panels.size, self.panels.dtype, self.panels.bounds

    def read(self, index: int, out: np.ndarray) -> np.ndarray:
        panel = self.panels.read(index, out)
        return np.ldexp(panel, -self.exponent, out=panel) if self.exponent else panel


@dataclass
class _ScaledStrips:
    source: Source
    exponent: int
    size: int
    bounds: list[tuple[int, int]]

    def read(self, index: int) -> csr_array:
        strip = self.source.read_sparse(slice(*self.bounds[index]))
        strip.data = np.ldexp(strip.data, -self.exponent)
        return strip


def _within(rows: np.ndarray, start: int, stop: int) -> np.ndarray:
    return rows[(start <= rows) & (rows < stop)] - start


def _survey_panel(index: int, panels: ColumnPanels, block_rows: np.ndarray, scratch: Scratch) -> Arrays:
    panel, (start, stop) = read_panel(panels, index), panels.bounds[index]
    part = survey_columns(panel, start)
    magnitude = np.sqrt(part["squares"].max())
    if not 1e-15 < magnitude < np.inf:  # Squares that vanished or overflowed tell nothing.
        magnitude = np.maximum(panel.max(), -panel.min())
    if not np.isfinite(magnitude):
        row, column = divmod(int(np.isfinite(panel).argmin()), stop - start)
        return {"fault": np.array([row, start + column]), "value": np.array(panel[row, column])}
    landmarks = panel[block_rows]
    scratch.write(f"landmarks/{index}", {"dense": landmarks})
    return part | {"magnitude": np.array(magnitude), "block": landmarks[:, _within(block_rows, start, stop)]}


def _survey_strip(index: int, strips: Strips, block_rows: np.ndarray, scratch: Scratch) -> Arrays:
    strip, (start, stop) = strips.read(index), strips.bounds[index]
    magnitude = np.abs(strip.data).max(initial=0)
    if not np.isfinite(magnitude):
        entries, bad = strip.tocoo(), np.isfinite(strip.data).argmin()
        return {"fault": np.array([start + entries.row[bad], entries.col[bad]]), "value": entries.data[bad]}
    with np.errstate(over="ignore"):  # The magnitude will call for scaling.
        part = survey_rows(strip, start)
    landmarks = strip[:, block_rows]
    scratch.write(
        f"landmarks/{index}", {key: getattr(landmarks, key) for key in ("data", "indices", "indptr")}
    )
    return part | {
        "magnitude": np.array(magnitude),
        "block": landmarks[_within(block_rows, start, stop)].toarray().T,
    }


def _project(job: Job, indices: range, basis: np.ndarray) -> np.ndarray:
    batches = [indices[span] for span in spans(len(indices), PIECES_PER_TASK)]
    parts = job.step("coordinates", "Finding coordinates", _project_pieces, batches, basis, job.scratch)
    job.scratch.remove("landmarks/")
    return np.ascontiguousarray(np.concatenate([part["coordinates"] for part in parts]), np.float64)


def _project_pieces(indices: range, basis: np.ndarray, scratch: Scratch) -> Arrays:
    products = []
    for index in indices:
        stored = scratch.read_all(f"landmarks/{index}")
        if "dense" in stored:
            # Unlike BLAS, this sums each column in one order, whatever the panel's width.
            products.append((csr_array(basis.T) @ stored["dense"]).T)
        else:
            products.append(
                csr_array(tuple(stored.values()), shape=(len(stored["indptr"]) - 1, len(basis))) @ basis
            )
    return {"coordinates": np.concatenate(products, dtype=np.float32)}
