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
from distmmf.sources.protocol import spans

# A Gram matrix of unit columns whose inverse is below this norm holds every eigenvalue to about 1e-10.
_TRUSTED_INVERSE_NORM = 1e5
_TILE_ENTRIES = 2**17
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
    block: np.ndarray, origin: tuple[int, int] = (0, 0), with_root: bool = True, compiled: bool = False
) -> Summary:
    """Summarize rows. Gaps are filled in place; `origin` places the block in the table, for messages.

    `compiled` says that there is enough such work to repay the loading of a kernel.
    """
    if not isinstance(block, np.ndarray):
        return _summarize_sparse(block)
    # The mean of a few rows is close enough to centre on, and saves a pass. The rest is the drift.
    probe = block[:: max(1, len(block) // 256)]
    if np.isfinite(probe).all():
        summary = _summarize_finite(block, probe, with_root, compiled)
        if summary is not None:
            return summary
    observed = fill_gaps(block, origin)
    summary = _summarize_finite(block, probe, with_root, compiled)
    if summary is None:
        raise overflow_error()
    return summary._replace(observed=observed)


@np.errstate(over="ignore", invalid="ignore")
def merge(first: Summary, second: Summary) -> Summary:
    """The summary of both sets of rows."""
    observed = first.observed + second.observed
    share = second.observed / np.maximum(observed, 1)
    step = second.mean - first.mean
    between = np.sqrt(first.observed * share) * step
    squares = first.squares + second.squares + between**2
    if not np.isfinite(squares.sum()):
        raise overflow_error()
    root = root_of(np.vstack([first.root, second.root, between])) if first.has_root else first.root
    return Summary(
        np.asarray(first.samples + second.samples), observed, first.mean + share * step, squares, root
    )


def root_of(rows: np.ndarray) -> np.ndarray:
    """A root of float64 rows, which are taken as they are, not centred."""
    if len(rows) <= rows.shape[1]:
        return rows
    return _root(rows.T @ rows, lambda: (rows[part] for part in tiles(rows.shape)))


def contrasts(block: np.ndarray) -> np.ndarray:
    """n − 1 rows with the Gram matrix of the n centred ones: a reflection takes the mean into row 0."""
    rows = np.subtract(block[1:], block[0], dtype=np.float64)
    rows -= rows.sum(axis=0) / (len(block) + np.sqrt(len(block)))
    return rows


def tiles(shape: tuple[int, ...], least: int = GRAM_TILE_ROWS) -> list[slice]:
    """Runs of rows that stay in the processor's cache while they are converted and multiplied."""
    return spans(shape[0], max(least, _TILE_ENTRIES // max(shape[1], 1)))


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


def fill_gaps(block: np.ndarray, origin: tuple[int, int]) -> np.ndarray:
    """Overwrite each NaN with its column's mean, and count the other entries by column."""
    from distmmf.kernels.gaps import fill_with_means

    refuse_infinities(block, origin)
    observed = np.zeros(block.shape[1], np.int64)
    fill_with_means(block, observed)
    return observed


def _summarize_finite(
    block: np.ndarray, probe: np.ndarray, with_root: bool, compiled: bool
) -> Summary | None:
    """None if a sum turns out not to be finite."""
    count, width = block.shape
    shift = probe[0] + np.subtract(probe, probe[0], dtype=np.float64).mean(axis=0)
    tall = with_root and count > width
    products, total = _products(block, shift, compiled) if tall else _squares(block, shift)
    drift = total / count
    squares = np.maximum((products.diagonal() if tall else products) - total * drift, 0)
    if not np.isfinite(squares.sum()):
        return None
    if tall:
        products -= np.outer(total, drift)
        root = _root(
            products, lambda: (np.subtract(tile, drift, out=tile) for tile in _shifted(block, shift))
        )
    else:
        root = contrasts(block) if with_root else np.empty((0, 0))
    return Summary(np.asarray(count), np.full(width, count), shift + drift, squares, root)


def _products(block: np.ndarray, shift: np.ndarray, compiled: bool) -> tuple[np.ndarray, np.ndarray]:
    """The Gram matrix and the column sums of `block − shift`."""
    if compiled:
        from distmmf.kernels.gram import beats_blas, shifted_products

        if beats_blas(len(shift)):
            return shifted_products(block, shift)
    gram, total = np.zeros((len(shift), len(shift))), np.zeros(len(shift))
    for tile in _shifted(block, shift):
        gram += tile.T @ tile
        total += np.ones(len(tile)) @ tile
    return gram, total


def _squares(block: np.ndarray, shift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same with only the Gram matrix's diagonal."""
    squares, total = np.zeros((2, len(shift)))
    for tile in _shifted(block, shift, least=1):
        squares += np.einsum("ij,ij->j", tile, tile)
        total += tile.sum(axis=0)
    return squares, total


def _summarize_sparse(block: Any) -> Summary:
    """Without a root, of a CSR array of finite entries."""
    count, width = block.shape
    mean = block.sum(axis=0) / count
    zeros = count - np.bincount(block.indices, minlength=width)
    squares = np.bincount(block.indices, (block.data - mean[block.indices]) ** 2, width) + zeros * mean**2
    if not np.isfinite(squares.sum()):
        raise overflow_error()
    return Summary(np.asarray(count), np.full(width, count), mean, squares, np.empty((0, 0)))


def _shifted(block: np.ndarray, shift: np.ndarray, least: int = GRAM_TILE_ROWS) -> Iterator[np.ndarray]:
    """`block − shift` in float64, tile after tile in the same memory."""
    parts = tiles(block.shape, least)
    work = np.empty((parts[0].stop, block.shape[1]))
    for part in parts:
        tile = work[: part.stop - part.start]
        tile[:] = block[part]
        tile -= shift
        yield tile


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
