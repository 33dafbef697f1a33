"""What one pass learns of each row of an active matrix."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from distmmf.jobs.job import Arrays
from distmmf.kernels.panels import PROBES
from distmmf.mmf.result.probes import probe_vectors

NEIGHBOURS = 8


@dataclass(frozen=True)
class Survey:
    """Arrays by row."""

    squares: np.ndarray
    """(m,) squared norms."""
    products: np.ndarray
    """(m, 4) products with the probe vectors."""
    neighbours: np.ndarray
    """(m, 8) columns of the strongest entries beside the diagonal, the strongest first."""
    strengths: np.ndarray
    """(m, 8) their squares; zero where a row has fewer."""

    @classmethod
    def joined(cls, parts: Sequence[Arrays]) -> Survey:
        return cls(*(np.concatenate([part[field] for part in parts]) for field in cls.__annotations__))

    def asymmetry(self) -> float:
        """An estimate of `‖C − Cᵀ‖ / ‖C‖`: for probes u and v, `uᵀCv − vᵀCu` has the variance `‖C − Cᵀ‖²`."""
        forms = probe_vectors(len(self.squares)).T @ self.products
        mean_square = np.square(forms - forms.T).sum() / (PROBES * (PROBES - 1))
        return float(np.sqrt(mean_square / (self.squares.sum() or 1)))

    def twins(self) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of rows that are multiples of each other, as their products show. They retire without error."""
        rows = np.flatnonzero(self.squares)
        marks = np.abs(self.products[rows]) / np.sqrt(self.squares[rows, None])
        order = np.argsort(marks[:, 0], kind="stable")
        alike = np.abs(np.diff(marks[order], axis=0)).max(axis=1) < 1e-5
        return rows[order[:-1][alike]], rows[order[1:][alike]]
