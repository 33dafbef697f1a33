"""Predict a design's error and bytes by compressing the random block, and scaling up what that takes.

Without rotations the block's entries are a fair sample of the matrix's. With them, couplings grow more slowly than
the matrix, at a rate that a quarter of the block shows.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache
from math import log, log2, sqrt
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from distmmf.compression.basis import CORE_SIZE, Basis, search_rule
from distmmf.compression.coding import encode, zigzag
from distmmf.compression.goal import Goal, StepRange, step_range
from distmmf.compression.plan import memory_for
from distmmf.compression.rounding import WEAKEST_VECTOR, encode_couplings, rounded_couplings, triangle
from distmmf.kernels.apply.rotate import rotate_both_sides
from distmmf.linalg.low_rank import LowRank

FADING = 1.5
"""Where couplings a row grow as the power p ≤ 1 of the block's rows, beyond it they grow as about p to this."""
OVERESTIMATE = 2
"""Even so, the prediction can be this many times too high, which must not get a job refused."""
TELLING_SHARE = 1 / 8
"""A block that keeps less of its entries has too few close rows to show how far rotations will slow that growth."""
FLOORS = 0.45, 0.6, 0.8
"""In steps, the least coupling to collect: the first of these that brings at most `SPARE` times those needed."""
SPARE = 4
ANGLE_SHARE, COARSEST_ANGLE = 0.3, 0.04
"""A wrong angle leaks its share of a scaling row into the wavelet, so its step is a share of the relative error."""
FACTOR_NOISE = 0.18
"""The squared error, in steps, that rounding an entry of `UΛ` leaves in the matrix."""
_SLACK, _ROUGH_SLACK = 0.02, 0.1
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


@dataclass(frozen=True)
class Sample:
    """A random block of a matrix with `size` rows and the Frobenius norm `norm`."""

    block: np.ndarray
    low_rank: LowRank
    """The matrix's leading eigenpairs, on the block's rows."""
    size: int
    norm: float

    @property
    def ratio(self) -> float:
        return self.size / len(self.block)

    def without(self, rank: int) -> np.ndarray:
        vectors, values = self.low_rank.leading(rank)
        return self.block - (vectors * values) @ vectors.T


def rotation_bytes(order: int, angle_step: float) -> float:
    """A level's: a little over a byte for each member, and about as many angles."""
    return 1 + order * (1.3 + log2(2 / angle_step) / 8) if order else 0.0


def forecast(sample: Sample, goal: Goal, memory: int, rank: int, order: int) -> Design:
    """The design with this rank and order, at the step that meets the goal or else fills the memory."""
    rest, values, ratio = sample.without(rank), sample.low_rank.values[:rank], sample.ratio
    model = _Model(sample, _Block(rest, order), values, order, growth=ratio)
    guess = 10 * (goal.tolerance or 0.01) * sample.norm / sample.size
    steps = step_range(sample.norm, sample.size**2, goal.least_error, guess)
    if order and ratio > 1:
        model = replace(model, growth=1)
        step, rows = goal.find_step(model.error, model.nbytes, steps, _ROUGH_SLACK), len(rest) // 4
        power = _growth_power(model.block, _Block(rest[:rows, :rows], order), model.block_step(step))
        model = replace(model, growth=ratio**power**FADING)
        steps = replace(steps, guess=step / sqrt(model.growth))
    step = goal.find_step(model.error, model.nbytes, steps, _SLACK)
    return model.design(replace(steps, finest=step, guess=step).finest_within(model.memory, memory, _SLACK))


class _Block:
    """A block's `H`, and what it takes at any step."""

    def __init__(self, matrix: np.ndarray, order: int) -> None:
        size, self.norm = len(matrix), float(np.linalg.norm(matrix))
        if order:
            basis = Basis.rounded(search_rule(order).in_one_piece(matrix, size - CORE_SIZE), size, 1e-9)
            matrix = rotate_both_sides(matrix[np.ix_(basis.rows, basis.rows)], basis.tuples, basis.rotations)
        is_upper, starts, columns = _upper_triangle(size)
        self.diagonal, self.couplings = matrix.diagonal().copy(), triangle(starts, columns, matrix[is_upper])
        self._latest: dict[float, tuple[csr_array, float]] = {}

    def rounded(self, step: float) -> tuple[csr_array, float]:
        """The couplings kept, and the squared error beside the diagonal."""
        if step not in self._latest:
            self._latest = {step: rounded_couplings(self.couplings, step)}
        return self._latest[step]

    def coupling_bytes(self, step: float) -> int:
        return max(0, len(encode_couplings(self.rounded(step)[0])) - _EMPTY_BYTES)


@cache
def _upper_triangle(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    is_upper = ~np.tri(size, dtype=bool)
    return is_upper, np.r_[0, np.cumsum(is_upper.sum(axis=1))], np.nonzero(is_upper)[1].astype(np.int32)


def _growth_power(block: _Block, quarter: _Block, step: float) -> float:
    """From 0 to 1: the power of the rows as which the bytes a row grow, at the same relative error."""
    if not (lost := block.rounded(step)[1] / 16):
        return 0.0
    steps = StepRange(step / 64, step, 64 * step)
    matching = steps.coarsest_within(lambda at: quarter.rounded(at)[1], lost, _ROUGH_SLACK)
    fourfold = (block.coupling_bytes(step) + 1) / (4 * quarter.coupling_bytes(matching) + 1)
    return float(np.clip(log(fourfold, 4), 0, 1))


@dataclass(frozen=True)
class _Model:
    """What the whole matrix takes at any step."""

    sample: Sample
    block: _Block
    values: np.ndarray
    order: int
    growth: float
    """The matrix's couplings a row, over the block's."""

    def block_step(self, step: float) -> float:
        """A step's square is the error that one more bit saves. Errors grow as the entries, bits as the couplings."""
        return step * sqrt(self.growth / self.sample.ratio)

    def rank(self, step: float) -> int:
        return int(np.count_nonzero(np.abs(self.values) > WEAKEST_VECTOR * step * sqrt(self.sample.size)))

    def couplings(self, step: float) -> float:
        return self.sample.ratio * self.growth * self.block.rounded(self.block_step(step))[0].nnz

    def error(self, step: float) -> float:
        sample, diagonal, rank = self.sample, self.block.diagonal, self.rank(step)
        of_couplings = sample.ratio**2 * self.block.rounded(self.block_step(step))[1]
        of_diagonal = sample.ratio * np.square(diagonal - step * np.rint(diagonal / step)).sum()
        of_factor = np.square(self.values[rank:]).sum() + FACTOR_NOISE * rank * sample.size * step**2
        return sqrt(of_couplings + of_diagonal + of_factor) / sample.norm

    def angle_step(self, step: float) -> float:
        relative_to_rest = self.error(step) * self.sample.norm / (self.sample.ratio * self.block.norm or 1)
        return float(np.clip(ANGLE_SHARE * relative_to_rest, 1e-9, COARSEST_ANGLE))

    def coupling_bytes(self, step: float) -> float:
        return self.sample.ratio * self.growth * self.block.coupling_bytes(self.block_step(step))

    def other_bytes(self, step: float) -> float:
        """The entries of an eigenvector are taken to be Gaussian, and to be coded at their entropy."""
        variances = np.square(self.values[: self.rank(step)] / step) / self.sample.size + 1 / 12
        of_row = np.log2(math.tau * math.e * variances).sum() / 16 + rotation_bytes(
            self.order, self.angle_step(step)
        )
        return self.sample.size * of_row + self.sample.ratio * len(
            encode(zigzag(np.rint(self.block.diagonal / step)))
        )

    def nbytes(self, step: float) -> float:
        return self.coupling_bytes(step) + self.other_bytes(step)

    def memory(self, step: float) -> float:
        """The least that the result may need, as no job is to be refused on a guess."""
        entries = self.growth * self.sample.ratio * self.block.couplings.nnz
        if self.order and self.couplings(step) < TELLING_SHARE * entries:
            fewest = self.couplings(step) / self.growth
        else:
            fewest = self.couplings(step) / min(OVERESTIMATE, self.sample.ratio / self.growth)
        return memory_for(self.sample.size, self.rank(step), fewest)

    def floor(self, step: float) -> float:
        sizes = np.abs(self.block.couplings.data) / self.block_step(step)
        most = SPARE * (self.couplings(step) + self.sample.size) / (self.sample.ratio * self.growth)
        return step * next((floor for floor in FLOORS if np.count_nonzero(sizes > floor) <= most), FLOORS[-1])

    def design(self, step: float) -> Design:
        choices = len(self.values), self.order, step, self.floor(step), self.angle_step(step)
        coupling_bytes = self.coupling_bytes(step)
        nbytes = coupling_bytes + self.other_bytes(step)
        return Design(*choices, self.error(step), nbytes, coupling_bytes, self.couplings(step))
