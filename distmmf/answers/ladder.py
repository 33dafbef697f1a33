"""Ever better approximations of `C + shift I`, each built only when it would save more than it costs.

An iteration starts with the diagonal. When its own progress forecasts more steps than the next rung costs, that
rung is built and the iteration starts again. The rungs are: each row's neighbours; a low-rank part, with the
neighbours of what it leaves; and an MMF of what it leaves. An exact factor takes their place where it is cheaper.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from distmmf.answers.matrix import Matrix
from distmmf.answers.multiresolution import InBasis, Multiresolution
from distmmf.compression.result import Compressed
from distmmf.errors import InputError
from distmmf.linalg.low_rank import Spikes
from distmmf.linalg.neighbours import NEIGHBOURS, Neighbourhoods, neighbourhood_bytes
from distmmf.linalg.products import FLOP_COST
from distmmf.linalg.whitening import Band, DenseCholesky, Diagonal, Whitening, WithLowRank
from distmmf.mmf.engine.options import Options
from distmmf.mmf.engine.random_matrix import SEARCH_COLUMNS
from distmmf.sources.sparse import in_memory

logger = logging.getLogger("distmmf")

LARGEST_FACTOR_BYTES = 2**30
"""Of an exact factor."""
_SHORTEST_TRIAL = 4
# A remainder's diagonal is a difference, so below this share of the whole it is only rounding.
_LEAST_REMAINDER = 1e-9

# Costs for each row, in the units of `Multiplier.cost`.
_STEP_COST = 3
_NEIGHBOURS_COST = 15_000
_MMF_COST = 100_000


class Attempt(Protocol):
    """An iteration with given preconditioners."""

    def finish(self, patience: float) -> bool:
        """Go on to the end, unless that would take many more than `patience` steps. Say whether it was reached."""


A = TypeVar("A", bound=Attempt)


class Rung(NamedTuple):
    cost: float
    build: Callable[[], list[Whitening]]
    least_patience: float = 0


class Ladder:
    """The approximations of one matrix and shift.

    Parameters
    ----------
    options : Options
        For the MMF.
    is_kept : bool
        Whether the result is to serve many solves. It may then cost more to build, but must be small.
    needs_definite : bool
        Refuse a matrix whose Cholesky factorization fails.
    """

    def __init__(
        self,
        matrix: Matrix,
        shift: float,
        options: Options,
        is_kept: bool = False,
        needs_definite: bool = False,
    ) -> None:
        self._matrix, self._shift, self._options = matrix, shift, options
        self._is_kept, self._needs_definite = is_kept, needs_definite
        self._sizes = self._remainder_sizes = matrix.row_sizes(shift)
        self._spikes: Spikes | None = None
        self._most_bytes = min(LARGEST_FACTOR_BYTES, matrix.memory)

    def climb(self, begin: Callable[[list[Whitening]], A], vectors: int, repeats: float = 1) -> A:
        """The first attempt that finishes, or else the last. It multiplies `vectors`, and is made `repeats` times.

        `begin` gets the approximations built so far, the most promising first.
        """
        matrix, attempt = self._matrix, None
        step_cost = repeats * self._step_cost(vectors)
        candidates: list[Whitening] = [Diagonal(self._sizes, "diagonal")]
        # A rival is nearly free where reading the matrix is most of a step's cost.
        plain = [Diagonal(np.full(matrix.size, self._sizes.mean()), "none")] if np.ptp(self._sizes) else []
        if self._is_kept or not matrix.source.is_sparse:
            candidates, plain = candidates + plain, []
        for rung in self._rungs():
            patience = max(rung.cost / step_cost, rung.least_patience)
            if patience >= _SHORTEST_TRIAL:
                attempt = attempt or begin(candidates)
                if attempt.finish(patience):
                    return attempt
            if built := rung.build():
                logger.debug("Built a preconditioner: %s", built[-1].method)
                if built[-1].is_exact:
                    candidates, attempt = built, None
                    break
                # All have about the matrix's own trace after whitening, so the least determinant is the closest.
                candidates = sorted([*candidates, *plain, *built], key=lambda each: each.logdet)
                plain, attempt = [], None
        attempt = attempt or begin(candidates)
        attempt.finish(np.inf)
        return attempt

    def exact(self) -> Whitening | None:
        """The Cholesky factor, if the matrix is definite, and either small or narrow."""
        if self._matrix.source.is_sparse:
            return self._band.cholesky(self._shift) if self._band.nbytes <= self._most_bytes else None
        return self._dense_cholesky() if self._matrix.is_small else None

    def _step_cost(self, vectors: int) -> float:
        return self._matrix.multiply.cost(vectors) + _STEP_COST * vectors * self._matrix.size

    def _rungs(self) -> Iterator[Rung]:
        matrix, size = self._matrix, self._matrix.size
        if width := matrix.thin_width:
            yield Rung(size * width * (2 * FLOP_COST * width + 5), self._woodbury)
            return
        if isinstance(compressed := matrix.source.operator, Compressed) and not matrix.is_small:
            yield Rung(0, partial(self._own_parts, compressed))
        elif matrix.source.is_sparse:
            # Even learning the width of the band can cost as much as a hundred steps with one vector.
            yield Rung(150 * self._step_cost(1), list)
            if self._band.nbytes <= self._most_bytes:
                yield Rung(self._band.cost, partial(self._exactly, self.exact))
            yield self._mmf_rung(0)
        else:
            yield from self._dense_rungs()

    def _dense_rungs(self) -> Iterator[Rung]:
        matrix, size = self._matrix, self._matrix.size
        reading, rungs = matrix.multiply.reading_cost(), []
        if size > self._options.least_core(size):
            rungs.append(Rung(2 * reading + _NEIGHBOURS_COST * size, self._neighbours))
            if width := self._sketch_width:
                arithmetic = FLOP_COST * width * (10 * size * self._rank + 30 * width**2)
                rungs.append(Rung(2 * reading + arithmetic, self._low_rank))
        if matrix.is_small or (not self._is_kept and 8 * size**2 <= self._most_bytes // 2):
            cost = 0 if matrix.is_small else size**2 * (FLOP_COST * size / 2 + 5)
            exact = Rung(cost, partial(self._exactly, self._dense_cholesky))
            rungs.insert(sum(rung.cost < cost for rung in rungs), exact)
        yield from rungs
        yield self._mmf_rung(2 * reading + 2 * FLOP_COST * size**2 * self._rank)

    def _mmf_rung(self, reading: float) -> Rung:
        """An MMF seldom halves the steps of the rungs below, so one solve builds it only when in trouble."""
        if self._is_kept:
            return Rung(0, self._mmf, least_patience=12)
        return Rung(reading + _MMF_COST * self._matrix.size, self._mmf, least_patience=100)

    def _exactly(self, factorize: Callable[[], Whitening | None]) -> list[Whitening]:
        if (factor := factorize()) is None and self._needs_definite:
            raise not_definite(self._matrix.source.name, self._shift, "it has no Cholesky factor")
        return [] if factor is None else [factor]

    @cached_property
    def _band(self) -> Band:
        return Band(in_memory(self._matrix.source).matrix)

    def _dense_cholesky(self) -> Whitening | None:
        entries = self._matrix.entries()
        entries[np.diag_indices_from(entries)] += self._shift
        return DenseCholesky.of(entries)

    def _woodbury(self) -> list[Whitening]:
        """Exact for a positive shift, and still close for any other."""
        level = max(abs(self._shift), 1e-13 * self._sizes.sum())
        base = Diagonal(np.full(self._matrix.size, level), "none")
        return [WithLowRank(base, self._matrix.thin_factor(), "thin factor", level == self._shift)]

    def _own_parts(self, compressed: Compressed) -> list[Whitening]:
        """A compressed matrix is a low-rank part plus an MMF already."""
        sizes = np.abs(compressed.couplings.diagonal() + self._shift)
        found = InBasis(compressed, np.maximum(sizes, _LEAST_REMAINDER * self._sizes))
        if not compressed.rank:
            return [found]
        return [
            WithLowRank(found, compressed.vectors * np.sqrt(np.abs(compressed.values)), "low rank and MMF")
        ]

    @cached_property
    def _neighbourhoods(self) -> Neighbourhoods:
        matrix, count = self._matrix, NEIGHBOURS
        while count > 1 and neighbourhood_bytes(matrix.source, count) > matrix.memory:
            count //= 2
        return Neighbourhoods.of(matrix.multiply.readable, matrix.job, self._sizes**-0.5, count, matrix.seed)

    def _neighbours(self) -> list[Whitening]:
        return [self._neighbourhoods.inverse(self._matrix.job, self._shift)]

    @cached_property
    def _rank(self) -> int:
        """A power of two, or zero where no useful one fits."""
        size = self._matrix.size
        most = min(SEARCH_COLUMNS, size // 8, self._matrix.memory // (8 * size))
        return 0 if most < 16 else 2 ** (most.bit_length() - 1)

    @property
    def _sketch_width(self) -> int:
        """Spare columns bring the low-rank part near the best of its rank."""
        return min(2 * self._rank, SEARCH_COLUMNS)

    def _low_rank(self) -> list[Whitening]:
        def find() -> Spikes:
            found, rank = self._matrix.low_rank(self._sketch_width), self._rank
            return Spikes.above(
                abs(found.values[rank - 1]) if len(found.values) >= rank else 0, found.leading(rank)
            )

        job = self._matrix.job
        spikes = job.checkpoint(f"low-rank-{self._rank}", find, Spikes)
        if not len(spikes.signs):
            return []
        left = np.abs(self._matrix.diagonal + self._shift - spikes.diagonal())
        self._spikes, self._remainder_sizes = spikes, np.maximum(left, _LEAST_REMAINDER * self._sizes)
        level = Diagonal(np.full(len(left), self._remainder_sizes.mean()), "none")
        neighbours = self._neighbourhoods.inverse(job, self._shift, spikes)
        return [
            WithLowRank(level, spikes.factor, "low rank"),
            WithLowRank(neighbours, spikes.factor, "low rank and neighbours"),
        ]

    def _mmf(self) -> list[Whitening]:
        spikes = self._spikes
        found = Multiresolution.of(self._matrix, self._shift, self._remainder_sizes, spikes, self._options)
        return [found if spikes is None else WithLowRank(found, spikes.factor, "low rank and MMF")]


def not_definite(name: str, shift: float, evidence: str) -> InputError:
    return InputError(
        f"With a shift of {shift:g}, {name} is not positive definite, or is singular to within rounding: "
        f"{evidence}. Give a larger shift."
    )
