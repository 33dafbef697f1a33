"""Which chunks of a stored matrix have been written since its marks were taken."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class ChunkChanges:
    """Rewritten, new or removed chunks as rows of (top, bottom, left, right), cut to the old leading block."""

    changed: np.ndarray
    """Chunks that lie wholly within the old block, which an append had no reason to touch."""
    extended: np.ndarray
    """Chunks that the new rows or columns reach into. Only their content can tell whether old entries changed."""


def compare_marks(
    old: Mapping[str, np.ndarray] | None, new: Mapping[str, np.ndarray] | None
) -> ChunkChanges | None:
    """Compare `Source.marks()` before and after an append. None if either is missing or the chunking differs."""
    if not old or not new or not np.array_equal(old["chunks"], new["chunks"]):
        return None
    # Stores of format 1 hold no change times.
    fields = [key for key in ("cells", "sizes", "stamps", "change_times") if key in old and key in new]
    records = np.concatenate([np.column_stack([marks[key] for key in fields]) for marks in (old, new)])
    distinct, counts = np.unique(records, axis=0, return_counts=True)
    starts = np.unique(distinct[counts == 1, :2], axis=0) * old["chunks"]
    starts = starts[(starts < old["shape"]).all(axis=1)]
    stops = np.minimum(starts + old["chunks"], old["shape"])
    grew = (np.minimum(starts + old["chunks"], new["shape"]) > stops).any(axis=1)
    boxes = np.c_[starts, stops][:, [0, 2, 1, 3]]
    return ChunkChanges(changed=boxes[~grew], extended=boxes[grew])
