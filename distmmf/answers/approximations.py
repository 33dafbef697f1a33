"""The cheap approximations of a dense `C + shift I`: each row's neighbours, and a low-rank part."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from distmmf.answers.matrix import Matrix
from distmmf.linalg.low_rank import LowRank, Spikes
from distmmf.linalg.neighbours import NEIGHBOURS, Neighbourhoods, neighbourhood_bytes
from distmmf.linalg.whitening import Diagonal, Whitening, WithLowRank
from distmmf.mmf.engine.random_matrix import SEARCH_COLUMNS

# A remainder's diagonal is a difference, so below this share of the whole it is only rounding.
_LEAST_REMAINDER = 1e-9
# A matrix counts as local if a low-rank part lowers its neighbours' log-determinant by less than this for each row.
_LOCAL_GAIN = 0.03


class Approximations:
    """They share the passes that read the neighbours. `sizes` are the magnitudes of the shifted diagonal.

    Attributes
    ----------
    is_local : bool
        False once a low-rank part has proved to add much to the neighbours.
    """

    def __init__(self, matrix: Matrix, shift: float, sizes: np.ndarray) -> None:
        self._matrix, self._shift, self._sizes, self.is_local = matrix, shift, sizes, True

    @cached_property
    def _neighbourhoods(self) -> Neighbourhoods:
        matrix, count = self._matrix, NEIGHBOURS
        while count > 1 and neighbourhood_bytes(matrix.source, count) > matrix.memory:
            count //= 2
        return Neighbourhoods.of(matrix.multiply.readable, matrix.job, self._sizes**-0.5, count, matrix.seed)

    @cached_property
    def neighbours(self) -> Whitening:
        return self._neighbourhoods.inverse(self._matrix.job, self._shift)

    @cached_property
    def rank(self) -> int:
        """A power of two, or zero where no useful one fits."""
        size = self._matrix.size
        most = min(SEARCH_COLUMNS, size // 8, self._matrix.memory // (8 * size))
        return 0 if most < 16 else 2 ** (most.bit_length() - 1)

    @property
    def sketch_width(self) -> int:
        """Spare columns bring the low-rank part near the best of its rank."""
        return min(2 * self.rank, SEARCH_COLUMNS)

    def with_low_rank(self) -> list[Whitening]:
        """The low-rank part with the neighbours of what it leaves, and then the low-rank part alone."""

        def find() -> LowRank:
            found = self._matrix.low_rank(self.sketch_width)
            # If the sketch has more columns than the matrix has rank, it holds the whole matrix.
            return found if len(found.values) < self.sketch_width else found.leading(self.rank)

        job, size = self._matrix.job, self._matrix.size
        found = job.checkpoint(f"low-rank-{self.rank}", find, LowRank)
        if not len(found.values):
            return []
        magnitudes = np.abs(found.values)
        floor = 0.99 * magnitudes[-1] if len(magnitudes) == self.rank else 0
        spikes = Spikes.above(floor, found)
        left = np.abs(self._matrix.diagonal + self._shift - spikes.diagonal())
        neighbours = self._neighbourhoods.inverse(job, self._shift, spikes)
        built: list[Whitening] = [WithLowRank(neighbours, spikes.factor, "low rank and neighbours")]
        self.is_local = self.neighbours.logdet - built[0].logdet < _LOCAL_GAIN * size
        # Nyström's preconditioner stands on the shift alone. If the remainder is far larger, its level may do better.
        level = np.maximum(left, _LEAST_REMAINDER * self._sizes).mean()
        if self._shift > _LEAST_REMAINDER * self._sizes.mean():
            to_full_height = np.sqrt(magnitudes / (magnitudes - floor))
            built.append(
                WithLowRank(Diagonal.level(self._shift, size), spikes.factor, "low rank", to_full_height)
            )
        if level > 10 * self._shift:
            built.append(WithLowRank(Diagonal.level(level, size), spikes.factor, "low rank"))
        return built
