"""From a first pass over a table to a solution with so many components, by whichever method suits the table."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from distmmf.errors import InputError
from distmmf.jobs.job import Job
from distmmf.linalg.eigensolver import RESOLUTION, Subspace
from distmmf.ppca.gaussian import GAP_NOISE_FLOOR, Gaussian
from distmmf.ppca.model import ModelSolution, Outcome, select_active
from distmmf.ppca.plan import eigensolver_within, plan_table, require_gap_memory
from distmmf.ppca.pooling import pooled_deviations
from distmmf.ppca.request import VARIATIONAL, FitRequest
from distmmf.ppca.solvers.ascent import Ascent
from distmmf.ppca.solvers.factors import fit_factors
from distmmf.ppca.solvers.patterns import Patterns, find_patterns, merge_patterns
from distmmf.ppca.solvers.products import CovarianceProduct, multiply_covariance
from distmmf.ppca.solvers.spectrum import Spectrum
from distmmf.ppca.solvers.survey import survey_rows
from distmmf.ppca.solvers.variational import Expectations, Problem, expect
from distmmf.ppca.solvers.wide import survey_columns
from distmmf.ppca.summary import Summary
from distmmf.ppca.weights import Scaling
from distmmf.runtime.native import single_threaded_blas
from distmmf.sources import Source
from distmmf.sources.moments import tiles
from distmmf.sources.passes import Passes, add

log = logging.getLogger("distmmf")

_SMALLEST_VARIANCE = 1e-270
_PASSES_FOR_A_START = 3
# A component shows from a signal-to-noise ratio of √(d/n) on. One with under this share of that has vanished.
_VANISHED = 0.25


class TooFewSamplesError(InputError):
    """More rows could put this right."""


def require_enough(request: FitRequest, samples: int, features: int) -> int:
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
    """Fits models to a table of which `seen` is known.

    `rows` opens the table for further passes. `spectrum` is given where it is known without a root.
    """

    def __init__(
        self,
        request: FitRequest,
        weights: np.ndarray | None,
        seen: Summary,
        rows: Callable[[], Passes],
        spectrum: Spectrum | None = None,
    ) -> None:
        self.request, self.weights, self.seen, self.active = request, weights, seen, seen.observed > 0
        self.samples, self.width = int(seen.samples), int(self.active.sum())
        self.most = require_enough(request, self.samples, self.width)
        self.summary, self.rows = seen.select(self.active), cache(rows)
        if not self.summary.squares.sum() > _SMALLEST_VARIANCE * self.samples:
            raise TooFewSamplesError(
                "every feature is constant, or too small to square; there is no variance to model"
            )
        self.is_variational = seen.has_gaps or not (request.isotropic or seen.has_root)
        self._shown = Scaling.of(
            self.summary, None if weights is None else weights[self.active], request.standardize
        )
        # Factor analysis is the same at any scale, and variational Bayes starts best with features alike.
        is_scale_free = self.is_variational and not request.isotropic
        self.scaling = Scaling.of(self.summary, None, True) if is_scale_free else self._shown
        self._scaled = self.summary if self.scaling.is_trivial else self.summary.scaled(self.scaling.factors)
        self.exact = spectrum
        """The whole spectrum of the scaled features, with any gaps filled by means."""
        if seen.has_root:
            # Only a large SVD gains from threads.
            with single_threaded_blas() if min(self.samples, self.width) < 1024 else nullcontext():
                self.exact = Spectrum.of_root(self._scaled.root, self.samples)

    @classmethod
    def survey(
        cls,
        job: Job,
        source: Source,
        request: FitRequest,
        weights: np.ndarray | None,
        keep_root: bool = False,
        digested: bool = False,
    ) -> Solver:
        """Make the first pass over a prepared table."""
        # Factor analysis needs the root to be done in one pass, so it takes that wherever it fits.
        wants_root = (keep_root or not request.isotropic) and request.solver == "auto"
        plan = plan_table(source, request.n_components, job.runner.memory, request.solver, wants_root)
        log.debug("%s", plan)
        rows = cache(lambda: Passes(job, source))
        if plan.route != "columns":
            return cls(request, weights, survey_rows(rows(), plan.route == "rows", digested), rows)
        scaling = (weights, request.standardize) if request.isotropic else (None, True)
        seen, spectrum = survey_columns(Passes(job, source, axis=1), *scaling)
        return cls(request, weights, seen, rows, spectrum)

    def fit(self, count: int) -> ModelSolution:
        """The model with `count` components. After variational Bayes, its log-likelihood is still the bound."""
        if self.is_variational:
            return self._ascend(count)
        spectrum, space = (self.exact, None) if self.exact else self._iterate(count, self.request.max_iter)
        scaled, axes = spectrum.solve(self.summary.mean, count)
        if not self.request.isotropic:
            return self._find_factors(scaled, spectrum)
        model, score = self._undo_scaling(scaled, spectrum.log_likelihood(scaled))
        floored = self.width * int(scaled.noise[0] <= spectrum.floor)
        if space is None:
            outcome = Outcome("svd", score, floored_features=floored)
        else:
            reached, tolerance = float(space.residual), self.request.tolerance("lanczos")
            outcome = Outcome(
                "lanczos", score, int(space.passes), reached <= tolerance, reached, tolerance, floored
            )
        return ModelSolution(model, self._shown.factors, axes, spectrum.values, outcome)

    def scored(self, solution: ModelSolution) -> ModelSolution:
        """The solution with the table's log-likelihood in place of a bound on it, which takes a pass."""
        if not self.is_variational:
            return solution
        sums = self.rows().map("Scoring", _score, self.active, solution.gaussian.predictive)
        return replace(solution, outcome=replace(solution.outcome, log_likelihood=sum(sums) / self.samples))

    @cached_property
    def patterns(self) -> np.ndarray:
        """Which features were observed in each of a few rows with gaps."""
        if not self.seen.has_gaps:
            return np.empty((0, self.width), bool)
        rows = self.rows()

        def find() -> Patterns:
            return rows.reduce("patterns", "Finding gaps", Patterns, _patterns, merge_patterns, self.active)

        return rows.job.checkpoint("patterns", find, Patterns).seen

    def _undo_scaling(self, scaled: Gaussian, log_likelihood: float) -> tuple[Gaussian, float]:
        model = self.scaling.undo(scaled, self.request.isotropic)
        return model, log_likelihood - float(
            (model.importance * np.log(model.noise / scaled.noise)).sum()
        ) / 2

    def _find_factors(self, start: Gaussian, spectrum: Spectrum) -> ModelSolution:
        tolerance = self.request.tolerance("quasi-newton")
        found = fit_factors(self._scaled, start, tolerance, self.request.max_iter)
        model, score = self._undo_scaling(found.model, found.log_likelihood)
        outcome = Outcome(
            "quasi-newton", score, found.iterations, found.converged, None, tolerance, found.floored
        )
        return ModelSolution.turned(model, self._shown.factors, outcome, spectrum=spectrum.values)

    def _iterate(self, count: int, most_passes: int) -> tuple[Spectrum, Subspace]:
        rows, tolerance, factors = self.rows(), self.request.tolerance("lanczos"), self.scaling.factors
        solver = eigensolver_within(rows.source, self.width, count, rows.job.runner.memory)

        def advance(space: Subspace) -> Subspace:
            shared = (self.active, self.summary.mean, space.trial * factors, self.seen.has_gaps)
            product = rows.reduce(
                "product", "Multiplying", CovarianceProduct, _multiply, add, *shared, takes_sparse=True
            )
            space = solver.advance(space, product.values * (factors / self.samples))
            log.info("Lanczos pass %d: relative residual %.2g", space.passes, space.residual)
            return space

        def is_final(space: Subspace) -> bool:
            return bool(space.residual <= tolerance or space.passes >= most_passes or not len(space.trial))

        def axes(first: int) -> np.ndarray:
            if self.scaling.is_trivial:
                return space.vectors(first)
            # In a product with the covariance, a feature of tiny weight has an entry that is exact on its scale.
            return np.linalg.qr(space.products(first).T)[0].T

        space = rows.job.iterate(f"lanczos-{count}", solver.start, advance, is_final, Subspace)
        values = np.maximum(space.values[:count], 0)
        # The remainder is a difference of sums, and so resolves less than an SVD does.
        remainder = max(self._scaled.squares.sum() / self.samples - values.sum(), 0)
        return Spectrum(values, axes, remainder, RESOLUTION), space

    def _ascend(self, count: int) -> ModelSolution:
        rows, tolerance, problem = self.rows(), self.request.tolerance(VARIATIONAL), self._problem(count)
        require_gap_memory(rows.source, count, rows.job.runner.memory)
        patterns, entries_a_sample = self.patterns, self.summary.observed.sum() / self.samples

        def start() -> Ascent:
            log.info("Starting variational Bayes with %d components", count)
            spectrum = self.exact or self._iterate(count, _PASSES_FOR_A_START)[0]
            scaled = spectrum.solve(self.summary.mean, count)[0]
            # Many components in few samples leave too little noise, which would then rise only slowly.
            noise = spectrum.noise(min(count, (self.samples - 1) // 2), self.width)
            scaled = replace(scaled, noise=np.full(self.width, noise))
            return Ascent.start(problem.start(self.scaling.undo(scaled, self.request.isotropic)))

        def advance(ascent: Ascent) -> Ascent:
            trial = ascent.trial(problem)
            model = problem.model(trial, float(ascent.redundancy))
            shared = self.active, model, patterns if ascent.measures_redundancy else patterns[:0]
            sums = rows.reduce("sums", "Inferring", Expectations, _expect, add, *shared)
            ascent = ascent.advance(problem, trial, problem.bound(trial, model, sums), sums)
            if len(ascent.bounds) and ascent.passes % 10 == 0:
                bound = ascent.bounds[-1] * entries_a_sample
                log.info("Pass %d with %d components: bound %.10g a sample", ascent.passes, count, bound)
            return ascent

        def is_final(ascent: Ascent) -> bool:
            if not len(ascent.bounds):
                return False
            return bool(ascent.gain <= tolerance or ascent.passes >= self.request.max_iter)

        ascent = rows.job.iterate(f"ascent-{count}", start, advance, is_final, Ascent)
        belief, bounds = problem.belief(ascent.latest), ascent.bounds * entries_a_sample
        model = problem.final_model(belief, float(ascent.redundancy), ascent.own_means)
        outcome = Outcome(
            VARIATIONAL,
            float(bounds[-1]),
            int(ascent.passes),
            bool(ascent.gain <= tolerance),
            float(ascent.gain) if np.isfinite(ascent.gain) else None,
            tolerance,
            int((belief.noise <= 100 * GAP_NOISE_FLOOR).sum()),
            int((model.signal_to_noise > _VANISHED * np.sqrt(self.width / self.samples)).sum()),
        )
        return ModelSolution.turned(model, self._shown.factors, outcome, log_likelihoods=bounds)

    def _problem(self, count: int) -> Problem:
        summary, units, importance = self.summary, self.scaling.units, self.scaling.importance
        if not self.request.isotropic:
            units = pooled_deviations(summary.observed, summary.squares)
        # In these units the features' variances average 1, which gives the noise floor its meaning.
        units = units * np.sqrt((importance @ (summary.squares / units**2)) / (importance @ summary.observed))
        return Problem(count, self.request.isotropic, summary.observed, summary.mean, units, importance)


def _patterns(block: np.ndarray, origin: tuple[int, int], active: np.ndarray) -> Patterns:
    return find_patterns(select_active(block, active), origin[0])


def _expect(
    block: np.ndarray, _: object, active: np.ndarray, model: Gaussian, patterns: np.ndarray
) -> Expectations:
    return expect(select_active(block, active), model, patterns)


def _score(block: np.ndarray, _: object, active: np.ndarray, model: Gaussian) -> float:
    parts = tiles((len(block), max(model.loadings.shape[1] ** 2, block.shape[1])), least=64)
    return float(sum(model.log_likelihoods(select_active(block[part], active)).sum() for part in parts))


def _multiply(
    block: np.ndarray, _: object, active: np.ndarray, mean: np.ndarray, vectors: np.ndarray, has_gaps: bool
) -> CovarianceProduct:
    return multiply_covariance(select_active(block, active), mean, vectors, has_gaps)
