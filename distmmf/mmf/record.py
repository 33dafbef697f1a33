"""What a result records of its matrix, for the appends to come."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import numpy as np

from distmmf.mmf.result.factorization import Factorization
from distmmf.sources import Source
from distmmf.sources.protocol import Marks

MARK_PREFIX = "mark_"


def search_figures(f: Factorization) -> dict[str, float]:
    """What appends are measured against."""
    return {"size": f.shape[0], "core_size": f.core_size, "relative_error": f.relative_error, "norm": f.norm}


def with_record(
    f: Factorization, matrix: Source, marks: Marks | None, probes: np.ndarray, info: dict[str, Any]
) -> Factorization:
    """Add the labels, how the matrix was made, and what tells whether it is still the same."""
    extras = {"probes": probes} | {MARK_PREFIX + key: values for key, values in (marks or {}).items()}
    recipe = matrix.recipe and asdict(matrix.recipe)
    return f.replace(
        labels=matrix.row_labels,
        info=info | {"source": matrix.name, "recipe": recipe, "found_core_size": f.core_size},
        extras=extras,
    )


def stored_marks(f: Factorization) -> Marks:
    return {
        key.removeprefix(MARK_PREFIX): values
        for key, values in f.extras.items()
        if key.startswith(MARK_PREFIX)
    }
