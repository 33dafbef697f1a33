"""The tall-skinny reduction: all that a Gaussian model needs to know of a set of rows.

A *root* of rows `Y` is any `R` with `RᵀR = YᵀY` and no more rows than columns. It has the singular values and
right singular vectors of `Y`, and keeps the small ones, which `YᵀY` itself loses to rounding.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg.lapack import dpocon

from distmmf.errors import InputError
from distmmf.sources.moments import Moments, block_moments, rough_mean, shifted_tiles, tiles

# If the inverse of a normalized Gram matrix has a norm below this, its eigenvalues are good to about 1e-10.
_TRUSTED_INVERSE_NORM = 1e5
GRAM_TILE_ROWS = 2048
"""Enough to outweigh the d×d result that each product writes."""


class Summary(NamedTuple):
    """Of n rows and d features. A gap counts as its feature's mean."""

    samples: np.ndarray
    """n, as an array of no dimensions."""
    observed: np.ndarray
    """(d,) how many of each feature's entries are not gaps."""
    mean: np.ndarray
    squares: np.ndarray
    """(d,) summed squared deviations from the mean."""
    root: np.ndarray
    """(min(n − 1, d), d) root of the centred rows; (0, 0) where it was not asked for."""
    digests: np.ndarray = np.empty(0, np.uint64)
    """(n,) of the rows, where those were asked for."""

    @classmethod
    def of(cls, samples: int, moments: Moments, root: np.ndarray) -> Summary:
        return cls(np.asarray(samples), moments.count, moments.mean, moments.squares, root)

    @property
    def moments(self) -> Moments:
        return Moments(self.observed, self.mean, self.squares)

    @property
    def has_root(self) -> bool:
        return self.root.shape[1] > 0

    @property
    def has_gaps(self) -> bool:
        """Whether any feature is missing from some rows but not from all."""
        return bool(((self.observed > 0) & (self.observed < self.samples)).any())

    def scaled(self, factors: np.ndarray) -> Summary:
        """The summary of the rows with each feature's deviations from its mean multiplied by a factor."""
        root = self.root * factors if self.has_root else self.root
        return self._replace(squares=self.squares * factors**2, root=root)

    def select(self, features: np.ndarray) -> Summary:
        """The summary of the features that a boolean mask picks."""
        if features.all():
            return self
        root = root_of(self.root[:, features]) if self.has_root else self.root
        return Summary(
            self.samples, self.observed[features], self.mean[features], self.squares[features], root
        )


@np.errstate(over="ignore", invalid="ignore")
def summarize(
    block: Any, origin: tuple[int, int] = (0, 0), with_root: bool = True, compiled: bool = False
) -> Summary:
    """Summarize rows: an array, or without a root a CSR array. For a root, gaps are filled in place.

    `origin` places the block in the table, for messages. `compiled` says that there is enough such work to repay
    the loading of a kernel.
    """
    count, width = block.shape
    is_tall = with_root and count > width
    if is_tall and (found := _tall_root(block, compiled)):
        return Summary.of(count, *found)
    moments = checked_moments(block, origin)
    if not with_root:
        return Summary.of(count, moments, np.empty((0, 0)))
    fill_gaps(block, moments)
    found = _tall_root(block, compiled) if is_tall else (moments, contrasts(block))
    if found is None:
        raise overflow_error()
    return Summary.of(count, moments, found[1])


@np.errstate(over="ignore", invalid="ignore")
def merge(first: Summary, second: Summary) -> Summary:
    """The summary of both sets of rows."""
    if not (first.samples and second.samples):
        return first if first.samples else second
    moments, root = first.moments + second.moments, first.root
    if not np.isfinite(moments.squares.sum()):
        raise overflow_error()
    if first.has_root:
        root = root_of(np.vstack([first.root, second.root, first.moments.between(second.moments)]))
    total = Summary.of(int(first.samples + second.samples), moments, root)
    return total._replace(digests=np.concatenate([first.digests, second.digests]))


def root_of(rows: np.ndarray) -> np.ndarray:
    """A root of float64 rows, which are taken as they are, not centred."""
    if len(rows) <= rows.shape[1]:
        return rows
    return _root(rows.T @ rows, lambda: (rows[part] for part in tiles(rows.shape, GRAM_TILE_ROWS)))


def contrasts(block: np.ndarray) -> np.ndarray:
    """n − 1 rows with the Gram matrix of the n centred ones: a reflection takes the mean into row 0."""
    rows = np.subtract(block[1:], block[0], dtype=np.float64)
    rows -= rows.sum(axis=0) / (len(block) + np.sqrt(len(block)))
    return rows


def refuse_infinities(block: np.ndarray, origin: tuple[int, int]) -> None:
    infinite = np.isinf(block)
    if infinite.any():
        row, column = np.add(np.unravel_index(infinite.argmax(), block.shape), origin)
        raise InputError(
            f"the table has an infinite value at row {row}, column {column} (counted from 0); "
            "replace it with NaN to treat it as missing"
        )


def overflow_error() -> InputError:
    return InputError("the table's values are so large that their squares overflow; rescale them")


def checked_moments(block: Any, origin: tuple[int, int]) -> Moments:
    moments = block_moments(block)
    if not np.isfinite(moments.squares.sum()):
        if isinstance(block, np.ndarray):
            refuse_infinities(block, origin)
        raise overflow_error()
    return moments


def fill_gaps(block: np.ndarray, moments: Moments) -> None:
    """Overwrite each NaN with its column's mean."""
    if (moments.count < len(block)).any():
        np.copyto(block, moments.mean, where=np.isnan(block), casting="same_kind")


def _tall_root(block: np.ndarray, compiled: bool) -> tuple[Moments, np.ndarray] | None:
    """The moments and a root from one product, or None if the rows turn out to hold more than finite numbers."""
    shift = rough_mean(block)
    if not np.isfinite(shift).all():
        return None
    gram, total = _products(block, shift, compiled)
    moments = Moments.about(shift, np.full(len(shift), len(block)), total, gram.diagonal())
    if not np.isfinite(moments.squares.sum()):
        return None
    drift = total / len(block)
    gram -= np.outer(total, drift)

    def centred() -> Iterator[np.ndarray]:
        return (np.subtract(tile, drift, out=tile) for tile in shifted_tiles(block, shift, GRAM_TILE_ROWS))

    return moments, _root(gram, centred)


def _products(block: np.ndarray, shift: np.ndarray, compiled: bool) -> tuple[np.ndarray, np.ndarray]:
    """The Gram matrix and the column sums of `block − shift`."""
    if compiled:
        from distmmf.kernels.gram import beats_blas, shifted_products

        if beats_blas(len(shift)):
            return shifted_products(block, shift)
    gram, total = np.zeros((len(shift), len(shift))), np.zeros(len(shift))
    for tile in shifted_tiles(block, shift, GRAM_TILE_ROWS):
        gram += tile.T @ tile
        total += np.ones(len(tile)) @ tile
    return gram, total


def _root(gram: np.ndarray, rows: Callable[[], Iterator[np.ndarray]]) -> np.ndarray:
    """A root of the rows with this Gram matrix: its Cholesky factor, if that can be trusted.

    Otherwise the rows are turned onto the Gram matrix's eigenvectors. The columns are then nearly
    orthogonal, each short one is measured on its own scale, and a second Gram matrix is as accurate as
    Householder QR at a fraction of the cost.
    """
    unit, norms = _unit_diagonal(gram)
    try:
        factor = np.linalg.cholesky(unit).T
        if dpocon(factor, 1.0)[0] * _TRUSTED_INVERSE_NORM > 1:
            return factor * norms
    except np.linalg.LinAlgError:
        pass
    axes = np.linalg.eigh(unit)[1]
    basis = axes / np.where(norms > 0, norms, 1)[:, None]
    turned = np.zeros_like(gram)
    for tile in rows():
        tile = tile @ basis
        turned += tile.T @ tile
    unit, turned_norms = _unit_diagonal(turned)
    unit[np.diag_indices_from(unit)] += 16 * len(unit) * np.finfo(float).eps
    return (np.linalg.cholesky(unit).T * turned_norms) @ axes.T * norms


def _unit_diagonal(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The Gram matrix of the normalized columns, with 1 for a zero column too, and their norms."""
    norms = np.sqrt(np.maximum(gram.diagonal(), 0))
    inverse = np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0)
    unit = gram * inverse
    unit *= inverse[:, None]
    np.fill_diagonal(unit, 1)
    return unit, norms
