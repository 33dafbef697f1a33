"""Ever better approximations of `C + shift I`, each built only when it would save more than it costs.

An iteration starts with the diagonal. When its own progress forecasts more steps than the next rung costs, that
rung is built and the iteration starts again. For a dense matrix the rungs are: each row's neighbours; a low-rank
part, with the neighbours of what it leaves; and a compression, without and with its couplings. An exact factor takes
their place where it is cheaper. For a sparse matrix they are an exact factor, an incomplete one, and an MMF.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from scipy.sparse import csr_array

from distmmf.answers.approximations import Approximations
from distmmf.answers.matrix import Matrix
from distmmf.answers.multiresolution import CompressedParts, Multiresolution
from distmmf.compression.result import Compressed
from distmmf.errors import InputError, TooLargeError
from distmmf.jobs.identity import digest_of
from distmmf.jobs.records import Arrays
from distmmf.linalg.cholesky import (
    BYTES_PER_FACTOR_ENTRY,
    LEAST_ORDERING_COST,
    Band,
    DenseCholesky,
    Elimination,
)
from distmmf.linalg.products import FLOP_COST
from distmmf.linalg.whitening import Diagonal, Whitening, WithLowRank
from distmmf.mmf.engine.options import Options

logger = logging.getLogger("distmmf")

LARGEST_FACTOR_BYTES = 3 * 2**29
"""The most that an exact factor may take. OpenBLAS's threaded Cholesky factorization can crash on larger ones."""
_SHORTEST_TRIAL = 4
# About this many steps remain with a preconditioner that is good, but not exact.
_USUAL_STEPS = 20

# Costs for each row, in the units of `Multiplier.cost`.
_STEP_COST = 3
_NEIGHBOURS_COST = 15_000
_MMF_COST = 100_000
_COUPLINGS_COST = 2_000_000


class Attempt(Protocol):
    """An iteration with given preconditioners."""

    def finish(self, patience: float) -> bool:
        """Go on to the end, unless that would take many more than `patience` steps. Say whether it was reached."""


A = TypeVar("A", bound=Attempt)


class Rung(NamedTuple):
    """It is built unless the iteration will end within its `cost`, or within `least_patience` steps."""

    cost: float
    build: Callable[[], list[Whitening]] = list
    """The default builds nothing. Such a rung stands for work that is needed to learn the next rung's cost."""
    least_patience: float = 0


class Ladder:
    """The approximations of one matrix and shift.

    Parameters
    ----------
    options : Options
        For the MMF of a sparse matrix.
    is_kept : bool
        Whether the result is to serve many solves. It may then cost more to build.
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
        self._sizes = matrix.row_sizes(shift)
        runner = matrix.job.runner
        self._most_bytes = min(LARGEST_FACTOR_BYTES, matrix.memory, runner.memory * runner.slots // 2)

    def climb(self, begin: Callable[[list[Whitening]], A], vectors: int, repeats: float = 1) -> A:
        """The first attempt that finishes, or else the last. It multiplies `vectors`, and is made `repeats` times.

        `begin` gets the approximations built so far, the most promising first.
        """
        matrix, attempt = self._matrix, None
        step_cost = repeats * self._step_cost(vectors)
        candidates: list[Whitening] = [Diagonal(self._sizes)]
        if np.ptp(self._sizes):
            candidates.append(Diagonal.level(self._sizes.mean(), matrix.size))
        for rung in self._rungs(step_cost):
            patience = max(rung.cost / step_cost, rung.least_patience)
            if patience >= _SHORTEST_TRIAL:
                attempt = attempt or begin(candidates)
                if attempt.finish(patience):
                    return attempt
            if built := rung.build():
                logger.debug("Built a preconditioner: %s", built[0].method)
                if built[0].is_exact:
                    candidates, attempt = built, None
                    break
                candidates, attempt = [*built, *candidates], None
                if vectors > 1:
                    candidates = self._closest_first(candidates)
        attempt = attempt or begin(candidates)
        attempt.finish(np.inf)
        return attempt

    def exact(self, vectors: int, most_steps: int) -> Whitening | None:
        """The Cholesky factor, if the matrix is definite, and either small or sparse.

        That of a sparse one may cost up to `most_steps` steps with these `vectors`.
        """
        if not self._matrix.source.is_sparse:
            return self._dense_cholesky() if self._matrix.is_small else None
        for rung in self._complete_factor_rungs(self._matrix.sparse, self._sparse_cholesky):
            if rung.cost > most_steps * self._step_cost(vectors):
                break
            if built := rung.build():
                return built[0]
        return None

    def _closest_first(self, candidates: list[Whitening]) -> list[Whitening]:
        plain = [each for each in candidates if isinstance(each, Diagonal)]
        if len(tried := [each for each in candidates if each not in plain]) < 2:
            return candidates
        name = f"closeness-{digest_of([each.mark for each in tried])}"
        cosines = self._matrix.job.checkpoint(name, partial(self._closeness, tried))["cosines"]
        return [tried[place] for place in np.argsort(-cosines, kind="stable")] + plain

    def _closeness(self, tried: list[Whitening]) -> Arrays:
        """The closer an approximation is, the less the whitened matrix turns random vectors. This takes one pass."""
        probes = np.random.default_rng(self._matrix.seed).standard_normal((2, self._matrix.size))
        spread = np.vstack([each.backward(probes) for each in tried])
        products = np.split(self._matrix.multiply(spread) + self._shift * spread, len(tried))
        images = (each.forward(product) for each, product in zip(tried, products, strict=True))
        return {
            "cosines": np.array([abs(np.vdot(probes, image)) / np.linalg.norm(image) for image in images])
        }

    def _step_cost(self, vectors: int) -> float:
        return self._matrix.multiply.cost(vectors) + _STEP_COST * vectors * self._matrix.size

    def _rungs(self, step_cost: float) -> Iterator[Rung]:
        matrix, size = self._matrix, self._matrix.size
        if width := matrix.thin_width:
            yield Rung(size * width * (2 * FLOP_COST * width + 5), self._woodbury)
        elif isinstance(compressed := matrix.source.operator, Compressed) and not matrix.is_small:
            yield from self._compressed_rungs(CompressedParts(compressed, self._shift, np.ones(size)))
        elif matrix.source.is_sparse:
            yield from self._sparse_rungs()
        else:
            yield from self._dense_rungs(step_cost)

    def _dense_rungs(self, step_cost: float) -> Iterator[Rung]:
        matrix, size = self._matrix, self._matrix.size
        reading, cheap, rungs = (
            matrix.multiply.reading_cost(),
            Approximations(matrix, self._shift, self._sizes),
            [],
        )
        if size > self._options.least_core(size):
            rungs.append(Rung(2 * reading + _NEIGHBOURS_COST * size, lambda: [cheap.neighbours]))
            if width := cheap.sketch_width:
                arithmetic = 2 * FLOP_COST * width * (10 * size * cheap.rank + 30 * width**2)
                rungs.append(Rung(2 * reading + arithmetic, cheap.with_low_rank))
        fits = matrix.is_small or 8 * size**2 <= self._most_bytes
        cost = 0 if matrix.is_small else size**2 * (FLOP_COST * size / 3 + 3)
        exact = Rung(cost, partial(self._exactly, self._dense_cholesky))
        # A kept preconditioner should be small, so it is a dense factor only if the small ones do poorly.
        is_last_resort = self._is_kept and not matrix.is_small
        if fits and not is_last_resort:
            rungs.insert(sum(rung.cost + _USUAL_STEPS * step_cost < cost for rung in rungs), exact)
        yield from rungs
        # About five steps remain even with couplings. Unless the matrix is local, they help only where all else fails.
        patience = max((4 * reading + _COUPLINGS_COST * size) / step_cost, 5 if cheap.is_local else 100)
        if fits and is_last_resort:
            yield exact._replace(least_patience=min(patience, _USUAL_STEPS))
        yield Rung(0, least_patience=patience)
        with suppress(TooLargeError):
            parts = CompressedParts.of(matrix, self._shift, self._sizes)
            yield from self._compressed_rungs(parts)

    def _compressed_rungs(self, parts: CompressedParts) -> Iterator[Rung]:
        yield Rung(0, parts.plain)
        # The finest wavelets, which come last in H, have the fewest couplings. An incomplete factor that begins
        # with them is as good as a complete one, unless it breaks down.
        incomplete = Elimination.without_fill(parts.couplings, np.arange(self._matrix.size)[::-1])
        yield Rung(incomplete.cost)
        if coupled := parts.coupled(incomplete):
            yield Rung(0, coupled.copy)
        else:
            for rung in self._complete_factor_rungs(parts.couplings, parts.coupled):
                yield rung._replace(least_patience=_USUAL_STEPS)

    def _sparse_rungs(self) -> Iterator[Rung]:
        matrix = self._matrix
        complete = self._complete_factor_rungs(matrix.sparse, self._sparse_cholesky)
        # An incomplete factor or an MMF leaves a third of the steps or more, and makes each a few times as dear.
        # So a single solve builds them only when it is in trouble.
        patience = 12 if self._is_kept else 1000
        incomplete = [Rung(LEAST_ORDERING_COST * matrix.sparse.nnz, self._incomplete_cholesky, patience)]
        yield from chain(incomplete, complete) if self._is_kept else chain(complete, incomplete)
        yield Rung(_MMF_COST * matrix.size, self._mmf, patience)

    def _complete_factor_rungs(
        self, matrix: csr_array, build: Callable[[Elimination], list[Whitening]]
    ) -> Iterator[Rung]:
        """The cost of a sparse factor is learned in stages, each taken only if the iteration is still too slow."""
        if 2 * BYTES_PER_FACTOR_ENTRY * matrix.nnz > self._most_bytes:
            return
        yield Rung(LEAST_ORDERING_COST * matrix.nnz)
        band = Band(matrix)
        yield Rung(band.ordering_cost)
        if (elimination := Elimination.of(matrix, band.least_fill_order(), self._most_bytes)) is not None:
            yield Rung(elimination.cost, partial(build, elimination))

    def _sparse_cholesky(self, elimination: Elimination) -> list[Whitening]:
        return self._exactly(partial(elimination.cholesky, self._shift))

    def _incomplete_cholesky(self) -> list[Whitening]:
        """Where dropped entries make it break down, a larger diagonal usually mends it."""
        matrix = self._matrix.sparse
        incomplete = Elimination.without_fill(matrix, Band(matrix).order)
        sizes = self._sizes[incomplete.order]
        factor = incomplete.cholesky(*(self._shift + lift * sizes for lift in (0, 0.01, 0.1, 1)))
        return [] if factor is None else [factor]

    def _exactly(self, factorize: Callable[[], Whitening | None]) -> list[Whitening]:
        if (factor := factorize()) is None and self._needs_definite:
            raise not_definite(self._matrix.source.name, self._shift, "it has no Cholesky factor")
        return [] if factor is None else [factor]

    def _dense_cholesky(self) -> Whitening | None:
        return DenseCholesky.of(self._matrix.entries(), self._shift)

    def _woodbury(self) -> list[Whitening]:
        """Exact for a positive shift, and still close for any other."""
        level = max(abs(self._shift), 1e-13 * self._sizes.sum())
        found = WithLowRank(
            Diagonal.level(level, self._matrix.size), self._matrix.thin_factor(), "thin factor"
        )
        found.is_exact = level == self._shift
        return [found]

    def _mmf(self) -> list[Whitening]:
        return [Multiresolution.of(self._matrix, self._shift, self._sizes, self._options)]


def not_definite(name: str, shift: float, evidence: str) -> InputError:
    return InputError(
        f"With a shift of {shift:g}, {name} is not positive definite, or is singular to within rounding: "
        f"{evidence}. Give a larger shift."
    )
