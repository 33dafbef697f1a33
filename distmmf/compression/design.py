"""Choose the rank, the order and the step by compressing the random block, and scaling up what that takes.

Without rotations the block's entries are a fair sample of the matrix's. With them, couplings grow more slowly than
the matrix, at a rate that a quarter of the block shows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from math import log, log2, sqrt
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from distmmf.compression.basis import Basis
from distmmf.compression.coding import encode, zigzag
from distmmf.compression.goal import Goal, Steps, step_range
from distmmf.compression.plan import memory_for
from distmmf.compression.rounding import WEAKEST_VECTOR, encode_couplings, rounded_couplings, triangle
from distmmf.kernels.apply.rotate import rotate_both_sides
from distmmf.linalg.low_rank import LowRank
from distmmf.mmf.engine.search import NARROW, SearchRule

CORE_SIZE = 8
LOW_ORDER, USUAL_ORDER, HIGH_ORDER = 2, 4, 8
HIGH_ORDER_GAIN = 1.15
"""The high order doubles the time of the job and of a product's rotations, so it must gain this much."""
RANK_GAIN = 1.02
"""Likewise for each higher rank."""
FADING = 1.5
"""Couplings a row that grow as the power p ≤ 1 of the rows in the block grow about as p to this beyond it."""
FINEST_FLOOR, COARSEST_FLOOR, SPARE_COUPLINGS = 0.45, 0.8, 4
"""In steps, the least coupling that a pass collects. It is raised where it would bring many times the needed ones."""
TELLING_COUPLINGS = 4
"""With fewer than this many a row, the block has too few close rows to show what rotations can gain."""
_SLACK = 0.02
_EMPTY_BYTES = 100


class Design(NamedTuple):
    """A way to compress the matrix, and what it is predicted to give."""

    rank: int
    order: int
    """0 for no rotations."""
    step: float
    floor: float
    """The least coupling to collect."""
    angle_step: float
    error: float
    nbytes: float
    coupling_bytes: float
    couplings: float


class _Forecast(NamedTuple):
    error: float
    couplings: float
    rank: int


Map = Callable[[Callable[[tuple[int, int]], Design], list[tuple[int, int]]], Iterable[Design]]


@dataclass(frozen=True)
class Sample:
    """A random block of a matrix with `size` rows and the Frobenius norm `norm`."""

    block: np.ndarray
    low_rank: LowRank
    """The matrix's leading eigenpairs, on the block's rows."""
    size: int
    norm: float

    def without(self, rank: int) -> np.ndarray:
        vectors, values = self.low_rank.leading(rank)
        return self.block - (vectors * values) @ vectors.T


def search_rule(order: int) -> SearchRule:
    return SearchRule(order, 0, np.empty((0, order), np.int64)).with_siblings(NARROW)


def shortlist(sample: Sample, goal: Goal, memory: int, run: Map) -> list[Design]:
    """The best design with rotations and the best without, the more promising first."""

    def cost(design: Design) -> float:
        return goal.cost(design.error, design.nbytes)

    def best(ranks: Iterable[int], order: int) -> Design:
        designs = run(
            lambda choice: _appraise(sample, *choice, goal, memory), [(r, order) for r in sorted(ranks)]
        )
        return min(enumerate(designs), key=lambda pair: cost(pair[1]) * RANK_GAIN ** pair[0])[1]

    most, rows = len(sample.low_rank.values), len(sample.block)
    plain = best({0, most, *(2**power for power in range(most.bit_length()))}, 0)
    if rows <= 2 * CORE_SIZE or plain.coupling_bytes + plain.rank * sample.size < 4 * sample.size:
        return [plain]

    # Rotations take over part of the eigenvectors' work.
    rotated = best({0, plain.rank // 8, plain.rank // 3}, USUAL_ORDER)
    rotation_bytes = sample.size * _rotation_bytes(USUAL_ORDER, rotated.angle_step)
    if rotated.coupling_bytes > 2 * rotation_bytes:
        higher = best([rotated.rank], HIGH_ORDER)
        rotated = higher if HIGH_ORDER_GAIN * cost(higher) < cost(rotated) else rotated
    elif rotated.coupling_bytes < rotation_bytes / 2:
        rotated = min(rotated, best([rotated.rank], LOW_ORDER), key=cost)

    is_blind = rows < sample.size and plain.couplings * rows / sample.size**2 < TELLING_COUPLINGS
    if is_blind and plain.coupling_bytes > 2 * rotation_bytes:
        return [rotated, plain]
    return sorted([plain, rotated], key=cost)


def _appraise(sample: Sample, rank: int, order: int, goal: Goal, memory: int) -> Design:
    rest = sample.without(rank)
    ratio, values = sample.size / len(rest), sample.low_rank.values[:rank]
    model = _Model(_Block.of(rest, order), values, order, sample, ratio * float(np.linalg.norm(rest)), ratio)
    guess = (goal.tolerance or 0.01) * sample.norm * 10 / sample.size
    steps = step_range(sample.norm, sample.size**2, goal.least_error, guess)
    if order and ratio > 1:
        step = goal.find_step(*replace(model, growth=1).curves(), steps, 5 * _SLACK)
        quarter = len(rest) // 4
        growth = _growth(model.block, _Block.of(rest[:quarter, :quarter], order), step / sqrt(ratio), ratio)
        model, steps = replace(model, growth=growth), replace(steps, guess=step / sqrt(growth))
    step = goal.find_step(*model.curves(), steps, _SLACK)
    within_memory = replace(steps, finest=step, guess=step)
    return model.design(within_memory.finest_within(model.memory_at, memory, _SLACK))


@dataclass(frozen=True)
class _Block:
    """A block's `H`, and what it takes at any step."""

    diagonal: np.ndarray
    couplings: csr_array

    @classmethod
    def of(cls, matrix: np.ndarray, order: int) -> _Block:
        size = len(matrix)
        if order:
            levels = search_rule(order).in_one_piece(matrix, size - CORE_SIZE)
            basis = Basis.rounded(levels.tuples, levels.rotations, size, angle_step=1e-9)
            matrix = rotate_both_sides(matrix[np.ix_(basis.rows, basis.rows)], basis.tuples, basis.rotations)
        is_upper, starts, columns = _upper_triangle(size)
        return cls(matrix.diagonal().copy(), triangle(starts, columns, matrix[is_upper]))

    def loss(self, step: float) -> tuple[float, int]:
        """The squared error beside the diagonal, and the couplings kept."""
        kept, lost = rounded_couplings(self.couplings, step)
        return lost, kept.nnz

    def coupling_bytes(self, step: float) -> int:
        return max(0, len(encode_couplings(rounded_couplings(self.couplings, step)[0])) - _EMPTY_BYTES)


@cache
def _upper_triangle(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    is_upper = ~np.tri(size, dtype=bool)
    return is_upper, np.r_[0, np.cumsum(is_upper.sum(axis=1))], np.nonzero(is_upper)[1].astype(np.int32)


def _growth(block: _Block, quarter: _Block, step: float, ratio: float) -> float:
    """How many times the block's couplings a row the matrix will need, at the same relative error."""
    lost = block.loss(step)[0] / 16
    if not lost:
        return 1.0
    matching = Steps(step / 64, step, 64 * step).coarsest_within(
        lambda at: quarter.loss(at)[0], lost, 5 * _SLACK
    )
    fourfold = (block.coupling_bytes(step) + 1) / (4 * quarter.coupling_bytes(matching) + 1)
    return ratio ** float(np.clip(log(fourfold, 4), 0, 1)) ** FADING


@dataclass(frozen=True)
class _Model:
    """The whole matrix's error and bytes at any step."""

    block: _Block
    values: np.ndarray
    order: int
    sample: Sample
    rest_norm: float
    growth: float
    """The matrix's couplings a row, over the block's."""

    @property
    def ratio(self) -> float:
        return self.sample.size / len(self.block.diagonal)

    def block_step(self, step: float) -> float:
        """A step's square is the error that one more bit saves. Errors grow as the entries, bits as the couplings."""
        return step * sqrt(self.growth / self.ratio)

    def curves(self) -> tuple[Callable[[float], float], Callable[[float], float]]:
        return lambda step: self.forecast(step).error, lambda step: self.design(step).nbytes

    def forecast(self, step: float) -> _Forecast:
        size, diagonal = self.sample.size, self.block.diagonal
        lost, count = self.block.loss(self.block_step(step))
        rank = np.count_nonzero(np.abs(self.values) > WEAKEST_VECTOR * step * sqrt(size))
        of_diagonal = np.square(diagonal - step * np.rint(diagonal / step)).sum()
        of_vectors = np.square(self.values[rank:]).sum() + 0.18 * rank * size * step**2
        squares = self.ratio**2 * lost + self.ratio * of_diagonal + of_vectors
        return _Forecast(sqrt(squares) / self.sample.norm, count * self.ratio * self.growth, int(rank))

    def memory_at(self, step: float) -> float:
        forecast = self.forecast(step)
        return memory_for(self.sample.size, forecast.rank, forecast.couplings)

    def design(self, step: float) -> Design:
        size, (error, couplings, rank) = self.sample.size, self.forecast(step)
        # A wrong angle leaks its share of a scaling row into the wavelet.
        angle_step = float(np.clip(0.5 * error * self.sample.norm / (self.rest_norm or 1), 1e-9, 0.1))
        coupling_bytes = self.ratio * self.growth * self.block.coupling_bytes(self.block_step(step))
        variances = np.square(self.values[:rank] / step) / size + 1 / 12
        nbytes = (
            coupling_bytes
            + self.ratio * len(encode(zigzag(np.rint(self.block.diagonal / step))))
            + size
            * (np.log2(2 * np.pi * np.e * variances).sum() / 16 + _rotation_bytes(self.order, angle_step))
        )
        floor = self._floor(step, couplings)
        return Design(
            len(self.values), self.order, step, floor, angle_step, error, nbytes, coupling_bytes, couplings
        )

    def _floor(self, step: float, couplings: float) -> float:
        sizes, wanted = np.abs(self.block.couplings.data), SPARE_COUPLINGS * (couplings + self.sample.size)
        for floor in np.arange(FINEST_FLOOR, COARSEST_FLOOR, 0.1):
            if self.ratio * self.growth * np.count_nonzero(sizes > floor * self.block_step(step)) <= wanted:
                return floor * step
        return COARSEST_FLOOR * step


def _rotation_bytes(order: int, angle_step: float) -> float:
    """A level's: a little over a byte for each member, and about as many angles."""
    return 1 + order * (1.3 + log2(2 / angle_step) / 8) if order else 0.0
