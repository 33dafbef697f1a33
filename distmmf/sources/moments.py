"""The count, mean and scatter of each column, measured in blocks and merged without losing digits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from distmmf.sources.protocol import spans

_TILE_ENTRIES = 2**17


@dataclass(frozen=True)
class Moments:
    """For each column: how many values it has, their mean, and the sum of their squared deviations."""

    count: np.ndarray
    mean: np.ndarray
    squares: np.ndarray

    @classmethod
    def about(cls, origin: np.ndarray, count: np.ndarray, total: np.ndarray, squares: np.ndarray) -> Moments:
        """From the sums of the values' distances from `origin`, and of their squares."""
        drift = total / np.maximum(count, 1)
        return cls(count, origin + drift, np.maximum(squares - total * drift, 0))

    def between(self, other: Moments) -> np.ndarray:
        """The row whose outer product the distance between the means adds to the scatter of both parts."""
        return np.sqrt(self.count * self._share_of(other)) * (other.mean - self.mean)

    def __add__(self, other: Moments) -> Moments:
        mean = self.mean + self._share_of(other) * (other.mean - self.mean)
        return Moments(
            self.count + other.count, mean, self.squares + other.squares + self.between(other) ** 2
        )

    def _share_of(self, other: Moments) -> np.ndarray:
        return other.count / np.maximum(self.count + other.count, 1)


@np.errstate(over="ignore", invalid="ignore")
def block_moments(block: Any) -> Moments:
    """Of an array, in which NaN marks a gap, or of a CSR array. Infinity or overflow shows in `squares`."""
    if not isinstance(block, np.ndarray):
        return _sparse_moments(block)
    origin = rough_mean(block)
    if (unknown := np.isnan(origin)).any():
        origin[unknown] = np.nan_to_num(np.fmax.reduce(block)[unknown])
    count, (total, squares) = np.full(len(origin), len(block)), np.zeros((2, len(origin)))
    for tile in shifted_tiles(block, origin, least=1):
        if np.isnan(sums := tile.sum(axis=0)).any():
            gaps = np.isnan(tile)
            np.copyto(tile, 0, where=gaps)
            count, sums = count - gaps.sum(axis=0), tile.sum(axis=0)
        total += sums
        squares += np.einsum("ij,ij->j", tile, tile)
    return Moments.about(origin, count, total, squares)


def rough_mean(block: np.ndarray) -> np.ndarray:
    """That of a few rows, which is near enough to measure from. It is exact for a constant column."""
    probe = block[:: max(1, len(block) // 16)]
    origin = np.nan_to_num(probe[0])
    return origin + np.subtract(probe, origin, dtype=np.float64).mean(axis=0)


def tiles(shape: tuple[int, ...], least: int) -> list[slice]:
    """Runs of at least `least` rows that stay in the processor's cache while they are converted and multiplied."""
    return spans(shape[0], max(least, _TILE_ENTRIES // max(shape[1], 1)))


def shifted_tiles(block: np.ndarray, origin: np.ndarray, least: int) -> Iterator[np.ndarray]:
    """`block − origin` in float64, tile after tile in the same memory."""
    parts = tiles(block.shape, least)
    work = np.empty((parts[0].stop, block.shape[1]))
    for part in parts:
        tile = work[: part.stop - part.start]
        tile[:] = block[part]
        tile -= origin
        yield tile


def _sparse_moments(block: Any) -> Moments:
    count, width = block.shape
    mean = block.sum(axis=0) / count
    zeros = count - np.bincount(block.indices, minlength=width)
    squares = np.bincount(block.indices, (block.data - mean[block.indices]) ** 2, width) + zeros * mean**2
    return Moments(np.full(width, count), mean, squares)
