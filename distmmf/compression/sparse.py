"""A sparse matrix with short rows is its own best compression: it is only rounded and coded."""

from __future__ import annotations

from math import sqrt

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import reverse_cuthill_mckee

from distmmf.compression.basis import Basis
from distmmf.compression.error import SparseGauge
from distmmf.compression.fitting import Fit, fit
from distmmf.compression.goal import Goal, step_range
from distmmf.runtime import Runner


def round_sparse(matrix: csr_array, goal: Goal, norm: float, runner: Runner) -> Fit:
    """In the matrix's own order of rows, or in one that shortens the gaps between columns, whichever is better."""
    entries = matrix.nnz + matrix.shape[0]
    steps = step_range(norm, entries, goal.least_error, (goal.tolerance or 0.01) * norm * sqrt(12 / entries))

    def in_order(rows: np.ndarray) -> Fit:
        basis = Basis.unrotated(rows.astype(np.int64))
        gauge = SparseGauge(matrix, basis, norm)
        return fit(basis, gauge.parts, goal, steps, gauge)

    orders = np.arange(matrix.shape[0]), reverse_cuthill_mckee(matrix, symmetric_mode=True)
    with runner.on_driver():
        fits = runner.map("Rounding", in_order, orders)
    return min(fits, key=lambda found: goal.cost(found.error, found.nbytes))
