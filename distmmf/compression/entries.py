"""The entries of a compressed matrix: by index, and as a source."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from distmmf.compression.approximation import Approximation
from distmmf.linalg.operands import TILE_WIDTH
from distmmf.sources.protocol import Source, digest, spans

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator


def take_entries(approximation: Approximation, labels: np.ndarray | None, key: Any) -> Any:
    """What NumPy would give for `dense[key]`. Text is looked up in the labels."""
    keys = (*key, slice(None)) if isinstance(key, tuple) and len(key) == 1 else key
    keys = keys if isinstance(keys, tuple) else (keys, slice(None))
    if len(keys) != 2:
        raise IndexError(f"A matrix takes two indices, not {len(keys)}.")
    keys = tuple(slice(None) if each is Ellipsis else each for each in keys)
    rows, columns = (np.arange(approximation.size)[_positions(each, labels)] for each in keys)
    if any(isinstance(each, slice) for each in keys):
        return take_block(approximation, rows.reshape(-1), columns.reshape(-1)).reshape(
            rows.shape + columns.shape
        )[()]
    rows, columns = np.broadcast_arrays(rows, columns)
    return _take_pairs(approximation, rows.reshape(-1), columns.reshape(-1)).reshape(rows.shape)[()]


def _positions(key: Any, labels: np.ndarray | None) -> Any:
    if isinstance(key, slice) or (names := np.asarray(key)).dtype.kind not in "UOT":
        return key
    if labels is None:
        raise IndexError("This matrix has no labels; index it by position.")
    known, firsts, counts = np.unique(labels.astype(str), return_index=True, return_counts=True)
    names = names.astype(str)
    places = np.minimum(np.searchsorted(known, names), len(known) - 1)
    if (is_bad := (known[places] != names) | (counts[places] > 1)).any():
        raise KeyError(f"{str(names[is_bad].flat[0])!r} is not the label of exactly one row")
    return firsts[places]


def take_block(
    approximation: Approximation, rows: np.ndarray, columns: np.ndarray, out: np.ndarray | None = None
) -> np.ndarray:
    """Each row or column costs a product, so the shorter side is computed."""
    out = np.empty((len(rows), len(columns))) if out is None else out
    target, picked, computed = (out, rows, columns) if len(columns) <= len(rows) else (out.T, columns, rows)
    for span in spans(len(computed), TILE_WIDTH):
        target[:, span] = approximation.columns(computed[span])[picked]
    return out


def _take_pairs(approximation: Approximation, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    if len(np.unique(rows)) < len(np.unique(columns)):
        rows, columns = columns, rows
    computed, lanes = np.unique(columns, return_inverse=True)
    order, entries = np.argsort(lanes), np.empty(len(rows))
    for span in spans(len(computed), TILE_WIDTH):
        own = order[slice(*np.searchsorted(lanes, [span.start, span.stop], sorter=order))]
        entries[own] = approximation.columns(computed[span])[rows[own], lanes[own] - span.start]
    return entries


class CompressedSource(Source):
    """A compressed matrix as an input. What needs only products takes them from `operator`."""

    is_symmetric = True

    def __init__(
        self, operator: LinearOperator, approximation: Approximation, labels: np.ndarray | None, mark: str
    ) -> None:
        self.name, self.shape, self.dtype = "the compressed matrix", operator.shape, np.dtype(np.float64)
        self.operator, self._approximation, self._mark = operator, approximation, mark
        self.chunks, self.row_labels, self.column_labels = (self.shape[0], 1), labels, labels

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        return take_block(self._approximation, np.r_[rows], np.r_[columns], out)

    def fingerprint(self) -> str:
        return digest(type(self).__name__, self._mark)
