"""The basis `Q` in few bytes: rounded angles, and rows numbered so that neighbours have close numbers.

A level's rotation is the smallest one that yields its wavelet, which takes k − 1 numbers, followed by turns among
its scaling rows, most of which are zero. Rounded angles still give an exactly orthogonal `Q`.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from distmmf.compression.coding import decode, encode, require, unzigzag, zigzag
from distmmf.kernels.compression.tree import walk_tree
from distmmf.kernels.search.greedy import Levels, renumbered
from distmmf.mmf.engine.options import LARGEST_ORDER
from distmmf.mmf.engine.search import NARROW, SearchRule

CORE_SIZE = 8
"""Couplings make a large core needless."""
SCALE_RATIO = 4
"""Functions whose rows of `H` are about as long, within this factor, share a scale. The longer, the coarser."""


def search_rule(order: int) -> SearchRule:
    """Wide wavelets lower a plain MMF's error, but they spread the scaling rows, which then need more couplings."""
    return SearchRule(order, NARROW, np.empty((0, order), np.int64), may_widen=False)


@dataclass(frozen=True)
class Basis:
    """`Q` lists its functions from the coarsest scale to the finest, and by neighbourhood within a scale."""

    coded: np.ndarray
    """The stored bytes, from which all the rest follows."""
    rows: np.ndarray
    """(m,): the row that became each function. `Q x` is `x[rows]`, rotated by the levels."""
    tuples: np.ndarray
    """(levels, order) places in `rows`."""
    rotations: np.ndarray

    @property
    def order(self) -> int:
        """The most rows that a level rotates; 0 without levels."""
        return self.tuples.shape[1] if len(self.tuples) else 0

    @property
    def places(self) -> np.ndarray:
        """The inverse of `rows`."""
        return _inverse(self.rows)

    @classmethod
    def unrotated(cls, rows: np.ndarray) -> Basis:
        """A basis that only takes the rows in another order."""
        return cls._of(
            rows, np.zeros(len(rows), np.int64), np.empty((0, 2), np.int64), np.empty((0, 2, 2)), 1
        )

    @classmethod
    def rounded(cls, levels: Levels, size: int, angle_step: float) -> Basis:
        """The basis of these levels, with each angle rounded to about `angle_step` radians."""
        walk = walk_tree(levels.tuples, levels.rotations, size)
        tuples, scales = renumbered(levels.tuples, _inverse(walk)), _scales(levels, size)[walk]
        return cls._of(walk, scales, tuples, levels.rotations, round(1 / angle_step))

    @classmethod
    def _of(
        cls, walk: np.ndarray, scales: np.ndarray, tuples: np.ndarray, rotations: np.ndarray, per_radian: int
    ) -> Basis:
        """`scales` and `tuples` refer to places in `walk`."""
        tilts, turns = (np.rint(per_radian * angles) for angles in _angles(rotations))
        turned = np.flatnonzero(turns)
        coded = encode(
            np.array([tuples.shape[1], per_radian]),
            zigzag(np.diff(walk, prepend=0)),
            scales,
            zigzag(np.diff(tuples[:, 0], prepend=0)),
            np.where(tuples[:, 1:] < 0, 0, zigzag(tuples[:, 1:] - tuples[:, :1])),
            zigzag(tilts),
            np.diff(turned, prepend=-1) - 1,
            zigzag(turns.reshape(-1)[turned]),
        )
        return cls.decode(coded)

    @classmethod
    def decode(cls, coded: np.ndarray) -> Basis:
        (order, per_radian), strides, scales, wavelets, partners, tilts, gaps, turned = decode(coded)
        walk, size = np.cumsum(unzigzag(strides)), len(strides)
        require(
            2 <= order <= LARGEST_ORDER and per_radian > 0, "its order or its angles' step is out of range"
        )
        require(np.array_equal(np.sort(walk), np.arange(size)), "its basis does not name each row once")
        require(len(scales) == size, "its basis lacks scales")

        wavelets = np.cumsum(unzigzag(wavelets))[:, None]
        offsets = unzigzag(partners).reshape(len(wavelets), order - 1)
        tuples = np.c_[wavelets, wavelets + offsets]
        is_padding = np.c_[np.zeros_like(wavelets, bool), offsets == 0]
        require(((tuples >= 0) & (tuples < size)).all(), "a tuple names a row outside the matrix")
        require((is_padding[:, :-1] <= is_padding[:, 1:]).all(), "a tuple is padded before its end")
        tuples[is_padding] = -1

        turns = np.zeros((len(tuples), len(_scaling_pairs(order))))
        turns.reshape(-1)[np.cumsum(gaps + 1) - 1] = unzigzag(turned)
        rotations = _rotations(unzigzag(tilts).reshape(offsets.shape) / per_radian, turns / per_radian)
        by_scale = np.argsort(-scales, kind="stable")
        return cls(coded, walk[by_scale], renumbered(tuples, _inverse(by_scale)), rotations)


def _scales(levels: Levels, size: int) -> np.ndarray:
    """Each row's, from 0 for the finest. Very short rows have no couplings, and need not be told apart."""
    lengths = np.sqrt(np.square(levels.diagonal) + levels.errors / 2)
    shortest = max(np.median(lengths) / SCALE_RATIO**2, 1e-12 * lengths.max()) or 1
    of_levels = (np.log(np.maximum(lengths / shortest, 1)) / np.log(SCALE_RATIO)).astype(np.int64)
    scales = np.full(size, of_levels.max() + 1)
    scales[levels.tuples[:, 0]] = of_levels
    return scales


def _inverse(permutation: np.ndarray) -> np.ndarray:
    inverse = np.empty(len(permutation), np.int64)
    inverse[permutation] = np.arange(len(permutation))
    return inverse


def _scaling_pairs(order: int) -> list[tuple[int, int]]:
    return list(combinations(range(1, order), 2))


def _angles(rotations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each wavelet's stereographic coordinates, its *tilts*, and the angles of the turns that follow."""
    wavelets = rotations[:, 0] * np.where(rotations[:, 0, :1] < 0, -1, 1)
    tilts = 2 * wavelets[:, 1:] / (1 + wavelets[:, :1])
    rest, pairs = rotations @ _smallest_rotations(tilts).mT, _scaling_pairs(rotations.shape[1])
    turns = np.empty((len(rotations), len(pairs)))
    for index, (a, b) in enumerate(pairs):
        turns[:, index] = np.arctan2(rest[:, b, a], rest[:, a, a])
        _turn(rest, a, b, turns[:, index])
    return tilts, turns


def _rotations(tilts: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """The inverse of `_angles`."""
    rotations = _smallest_rotations(tilts)
    for index, (a, b) in reversed(list(enumerate(_scaling_pairs(rotations.shape[1])))):
        _turn(rotations, a, b, -turns[:, index])
    return rotations


def _smallest_rotations(tilts: np.ndarray) -> np.ndarray:
    """The reflection whose normal is `(2, tilts)`, with its first row negated."""
    normals = np.c_[np.full(len(tilts), 2.0), tilts]
    scaled = 2 * normals / np.square(normals).sum(axis=1, keepdims=True)
    rotations = np.eye(normals.shape[1]) - scaled[:, :, None] * normals[:, None, :]
    rotations[:, 0] *= -1
    return rotations


def _turn(matrices: np.ndarray, a: int, b: int, angles: np.ndarray) -> None:
    """Turn each matrix's row `a` towards its row `b`."""
    which = np.flatnonzero(np.abs(angles) > 1e-14)
    cosines, sines = np.cos(angles[which, None]), np.sin(angles[which, None])
    upper, lower = matrices[which, a], matrices[which, b]
    matrices[which, a], matrices[which, b] = cosines * upper + sines * lower, cosines * lower - sines * upper
