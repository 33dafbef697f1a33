"""From a first pass over a table to a solution, by whichever method suits what the pass found."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache

import numpy as np

from distmmf.errors import InputError
from distmmf.linalg.eigensolver import RESOLUTION, Eigensolver, Subspace
from distmmf.ppca.gaussian import Gaussian
from distmmf.ppca.model import Outcome, Request, Solution, select_active
from distmmf.ppca.plan import require_em_memory
from distmmf.ppca.solvers import em, products
from distmmf.ppca.solvers.spectrum import Spectrum, first_that
from distmmf.ppca.solvers.summary import Summary
from distmmf.runtime.native import single_threaded_blas
from distmmf.sources.passes import Passes, add

log = logging.getLogger("distmmf")

_SMALLEST_VARIANCE = 1e-270
_PASSES_FOR_A_START = 3


class TooFewSamplesError(InputError):
    """More rows could put this right."""


def require_enough(request: Request, samples: int, features: int) -> int:
    """Check a table's size against the request, and return the most components that it allows."""
    wanted = request.n_components if isinstance(request.n_components, int) else 1
    if wanted >= features:
        raise InputError(
            f"the table has {features} feature(s) with values, so at most {max(features - 1, 0)} components "
            f"leave room for noise; {wanted} are too many"
        )
    if samples < 2:
        raise TooFewSamplesError("the table has 1 sample, which has no variance; at least 2 rows are needed")
    if wanted >= samples:
        raise TooFewSamplesError(
            f"the table's {samples} samples span at most {samples - 1} components; {wanted} are too many"
        )
    return min(samples, features) - 1


class Solver:
    """`rows` opens the table for further passes. `spectrum` is given where it is known without a root."""

    def __init__(
        self, request: Request, seen: Summary, rows: Callable[[], Passes], spectrum: Spectrum | None = None
    ) -> None:
        self.request, self.seen, self.active = request, seen, seen.observed > 0
        self.samples, self.width = int(seen.samples), int(self.active.sum())
        self.most = require_enough(request, self.samples, self.width)
        self.summary = seen.select(self.active)
        if not self.summary.squares.sum() > _SMALLEST_VARIANCE * self.samples:
            raise TooFewSamplesError(
                "every feature is constant, or too small to square; there is no variance to model"
            )
        self._rows = cache(rows)
        # The whole spectrum, with any gaps filled by means. Only a large SVD gains from threads.
        self.exact = spectrum
        if self.summary.has_root:
            with single_threaded_blas() if min(self.samples, self.width) < 1024 else nullcontext():
                self.exact = Spectrum.of_root(self.summary.root, self.samples)

    # Between passes the matrices are small, and the thread pools of NumPy and SciPy only hinder each other.
    @single_threaded_blas()
    def solve(self) -> Solution:
        wanted, fit = self.request.n_components, cache(self._fit)
        if isinstance(wanted, int):
            return fit(wanted)
        if self.request.isotropic and self.exact and not self.seen.has_gaps:
            if isinstance(wanted, float):
                return fit(min(self.exact.count_for_fraction(wanted), self.most))
            return fit(self.exact.count_by_evidence(self.samples, self.width))
        if isinstance(wanted, float):
            return fit(
                first_that(lambda count: fit(count).explained_variance_ratio.sum() >= wanted, self.most)
            )
        return fit(first_that(lambda count: self._no_better(fit(count), fit, count), self.most))

    def _no_better(self, solution: Solution, fit: Callable[[int], Solution], count: int) -> bool:
        """Whether one more component would lower the evidence, as Schwarz's criterion approximates it."""
        if solution.outcome.floored_features == self.width:
            return True
        gain = fit(count + 1).outcome.log_likelihood - solution.outcome.log_likelihood
        return self.samples * gain < (self.width - count) / 2 * np.log(max(self.samples, self.width))

    def _fit(self, count: int) -> Solution:
        if self.seen.has_gaps or not (self.request.isotropic or self.summary.has_root):
            return self._climb(count)
        spectrum, space = (self.exact, None) if self.exact else self._iterate(count, self.request.max_iter)
        gaussian, axes = spectrum.solve(self.summary.mean, count)
        if not self.request.isotropic:
            return self._find_factors(gaussian, spectrum)
        score, floored = (
            spectrum.log_likelihood(gaussian),
            self.width * int(gaussian.noise[0] <= spectrum.floor),
        )
        if space is None:
            outcome = Outcome("svd", score, floored_features=floored)
        else:
            reached, tolerance = float(space.residual), self.request.tolerance("lanczos")
            outcome = Outcome(
                "lanczos", score, int(space.passes), reached <= tolerance, reached, tolerance, floored
            )
        return Solution(gaussian, axes, spectrum.values, outcome)

    def _find_factors(self, start: Gaussian, spectrum: Spectrum) -> Solution:
        from distmmf.ppca.solvers.factors import fit_factors

        tolerance = self.request.tolerance("quasi-newton")
        found = fit_factors(self.summary, start, tolerance, self.request.max_iter)
        outcome = Outcome(
            "quasi-newton",
            found.log_likelihood,
            found.iterations,
            found.converged,
            None,
            tolerance,
            found.floored,
        )
        return Solution.turned(found.model, outcome, spectrum=spectrum.values)

    def _iterate(self, count: int, most_passes: int) -> tuple[Spectrum, Subspace]:
        rows, tolerance = self._rows(), self.request.tolerance("lanczos")
        solver = Eigensolver(self.width, count)

        def advance(space: Subspace) -> Subspace:
            shared = (self.active, self.summary.mean, space.trial, self.seen.has_gaps)
            name = f"lanczos-{count}-{space.passes}"
            product = rows.reduce(
                name, "Multiplying", products.Product, _multiply, add, *shared, takes_sparse=True
            )
            space = solver.advance(space, product.values / self.samples)
            log.info("Lanczos pass %d: relative residual %.2g", space.passes, space.residual)
            return space

        space = rows.job.iterate(
            f"lanczos-{count}",
            solver.start,
            advance,
            lambda space: bool(
                space.residual <= tolerance or space.passes >= most_passes or not len(space.trial)
            ),
            Subspace,
        )
        values = np.maximum(space.values[:count], 0)
        # The remainder is a difference of sums, and so resolves less than an SVD does.
        remainder = max(self.summary.squares.sum() / self.samples - values.sum(), 0)
        return Spectrum(values, space.vectors, remainder, RESOLUTION), space

    def _climb(self, count: int) -> Solution:
        rows, tolerance = self._rows(), self.request.tolerance("em")
        require_em_memory(rows.source, count, rows.job.runner.memory)
        climber = em.Climber(self.summary, self.request.isotropic, tolerance)
        entries_a_sample = self.summary.observed.sum() / self.samples

        def start() -> em.Climb:
            spectrum = self.exact or self._iterate(count, _PASSES_FOR_A_START)[0]
            return climber.start(spectrum.solve(self.summary.mean, count)[0])

        def advance(climb: em.Climb) -> em.Climb:
            name, shared = f"em-{count}-{climb.passes}", (self.active, climber.model(climb.trial))
            climb = climber.advance(climb, rows.reduce(name, "EM", em.Expectations, _expect, add, *shared))
            if climb.passes % 10 == 1:
                log.info(
                    "EM pass %d: log-likelihood %.10g",
                    climb.passes,
                    climb.log_likelihoods[-1] * entries_a_sample,
                )
            return climb

        def is_final(climb: em.Climb) -> bool:
            return bool(climb.settled or climb.passes >= self.request.max_iter)

        climb = rows.job.iterate(f"em-{count}", start, advance, is_final, em.Climb)
        gaussian, scores = climber.model(climb.points[-1]), climb.log_likelihoods * entries_a_sample
        floored = int((gaussian.noise <= 2 * climber.floor).sum())
        outcome = Outcome(
            "em",
            float(scores[-1]),
            int(climb.passes),
            bool(climb.settled),
            float(climb.gain) if len(scores) > 1 else None,
            tolerance,
            floored,
        )
        return Solution.turned(gaussian, outcome, log_likelihoods=scores)


def _expect(block: np.ndarray, _: object, active: np.ndarray, model: Gaussian) -> em.Expectations:
    return em.expect(select_active(block, active), model)


def _multiply(
    block: np.ndarray, _: object, active: np.ndarray, mean: np.ndarray, vectors: np.ndarray, has_gaps: bool
) -> products.Product:
    return products.multiply(select_active(block, active), mean, vectors, has_gaps)
