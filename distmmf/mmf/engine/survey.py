"""What one pass learns of each row of an active matrix."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from distmmf.errors import InputError
from distmmf.jobs.job import Arrays
from distmmf.kernels.entries import find_strongest
from distmmf.mmf.engine.random_matrix import HELD_OUT_COLUMNS, held_out_entries
from distmmf.mmf.result.probes import PROBE_COUNT, probe_vectors
from distmmf.sources import Source, describe_entry

NEIGHBOURS = 8
COORDINATES = 16


@dataclass(frozen=True)
class Survey:
    """Arrays by row."""

    squares: np.ndarray
    """(m,) squared norms."""
    products: np.ndarray
    """(m, 4) products with the probe vectors."""
    diagonal: np.ndarray
    """(m,)."""
    neighbours: np.ndarray
    """(m, 8) columns of the strongest entries beside the diagonal, the strongest first."""
    strengths: np.ndarray
    """(m, 8) their squares; zero where a row has fewer."""
    coordinates: np.ndarray
    """(m, 16) random projections, in which similar rows lie close together."""

    @classmethod
    def joined(cls, parts: Sequence[Arrays]) -> Survey:
        return cls(*(np.concatenate([part[field] for part in parts]) for field in cls.__annotations__))

    def asymmetry(self) -> float:
        """An estimate of `‖C − Cᵀ‖ / ‖C‖`: for probes u and v, `uᵀCv − vᵀCu` has the variance `‖C − Cᵀ‖²`."""
        forms = probe_vectors(len(self.squares)).T @ self.products
        mean_square = np.square(forms - forms.T).sum() / (PROBE_COUNT * (PROBE_COUNT - 1))
        return float(np.sqrt(mean_square / (self.squares.sum() or 1)))

    def twins(self) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of rows that are multiples of each other, as their products show. They retire without error."""
        lengths = np.linalg.norm(self.products, axis=1)
        rows = np.flatnonzero(lengths)
        marks = np.abs(np.c_[self.products, np.sqrt(self.squares)][rows]) / lengths[rows, None]
        order = np.argsort(marks[:, 0], kind="stable")
        alike = np.abs(np.diff(marks[order], axis=0)).max(axis=1) < 1e-5
        return rows[order[:-1][alike]], rows[order[1:][alike]]


def coordinates_of(held_out: np.ndarray) -> np.ndarray:
    """Rows' coordinates, folded from their held-out columns of the sketch."""
    return held_out.reshape(-1, HELD_OUT_COLUMNS // COORDINATES, COORDINATES).sum(axis=1, dtype=np.float64)


def strongest_links(strip: csr_array, first_row: int) -> Arrays:
    """The `neighbours` and `strengths` of some sparse rows."""
    neighbours, strengths = (
        np.zeros((strip.shape[0], NEIGHBOURS), dtype) for dtype in (np.int32, np.float64)
    )
    pointers, columns = strip.indptr.astype(np.int64), strip.indices.astype(np.int32, copy=False)
    find_strongest(pointers, columns, strip.data, first_row, neighbours, strengths)
    return {"neighbours": neighbours, "strengths": strengths}


def survey_sparse_rows(strip: csr_array, first_row: int, seed: int = 0) -> Arrays:
    """The part of a `Survey` that some sparse rows give."""
    height, size = strip.shape
    cells = np.repeat(np.arange(height), np.diff(strip.indptr))
    places, signs = held_out_entries(seed, size)
    coordinates = np.bincount(
        cells * COORDINATES + (places % COORDINATES)[strip.indices],
        strip.data * signs[strip.indices],
        height * COORDINATES,
    )
    return strongest_links(strip, first_row) | {
        "squares": np.bincount(cells, np.square(strip.data), height),
        "products": strip @ probe_vectors(size),
        "diagonal": np.pad(diagonal := strip.diagonal(first_row), (0, height - len(diagonal))),
        "coordinates": coordinates.reshape(height, COORDINATES),
    }


def require_finite(source: Source, parts: Sequence[Arrays]) -> None:
    """Name the first entry that a task found not to be finite."""
    for part in parts:
        if "fault" in part:
            place = describe_entry(source, *part["fault"])
            raise InputError(f"{source.name} has {part['value']} at {place}; entries must be finite.")
