"""What is asked of a fit, and what comes of it."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np

from distmmf.errors import InputError
from distmmf.ppca.features import Features
from distmmf.ppca.gaussian import Gaussian
from distmmf.ppca.solvers.summary import Summary

NAMES = {"ppca": "PPCA", "factor_analysis": "FactorAnalysis"}
SOLVERS = ("auto", "exact", "iterative")
_DEFAULT_TOLERANCES = {"lanczos": 1e-7, "em": 1e-9, "quasi-newton": 1e-8}


@dataclass(frozen=True)
class Request:
    """The options of a fit, checked. The estimators document them."""

    kind: str = "ppca"
    n_components: int | float | str = "evidence"
    solver: str = "auto"
    tol: float | None = None
    max_iter: int = 1000

    def __post_init__(self) -> None:
        wanted = self.n_components
        if isinstance(wanted, Integral) and not isinstance(wanted, bool) and wanted >= 0:
            object.__setattr__(self, "n_components", int(wanted))
        elif isinstance(wanted, Real) and 0 < wanted < 1:
            object.__setattr__(self, "n_components", float(wanted))
        elif not (isinstance(wanted, str) and wanted == "evidence"):
            raise InputError(
                'the components must be a count, a share of the variance between 0 and 1, or "evidence", '
                f"not {wanted!r}"
            )
        if self.solver not in SOLVERS:
            raise InputError(f"the solver must be one of {', '.join(SOLVERS)}, not {self.solver!r}")
        if self.tol is not None and not (isinstance(self.tol, Real) and 0 <= self.tol < np.inf):
            raise InputError(f"the tolerance must be a finite number, zero or more, not {self.tol!r}")
        if not (isinstance(self.max_iter, Integral) and self.max_iter >= 1):
            raise InputError(f"the limit on iterations must be a whole number from 1, not {self.max_iter!r}")

    @property
    def isotropic(self) -> bool:
        return self.kind == "ppca"

    def tolerance(self, method: str) -> float:
        return _DEFAULT_TOLERANCES[method] if self.tol is None else float(self.tol)


@dataclass(frozen=True)
class Outcome:
    """How a solver fared."""

    method: str
    log_likelihood: float
    """Of the observed entries, per sample."""
    iterations: int = 1
    converged: bool = True
    reached: float | None = None
    """What an iterative method got its measure of error down to."""
    tolerance: float | None = None
    floored_features: int = 0
    """How many have their noise variance at its floor."""


@dataclass(frozen=True)
class Solution:
    """A model of the features that were observed at all."""

    gaussian: Gaussian
    axes: np.ndarray
    """(q, d) unit rows, along which the loadings' columns lie."""
    spectrum: np.ndarray
    """Those eigenvalues of the covariance that the solver came to know."""
    outcome: Outcome
    log_likelihoods: np.ndarray = field(default_factory=lambda: np.empty(0))
    """After each step of EM."""

    @classmethod
    def turned(cls, model: Gaussian, outcome: Outcome, **known: np.ndarray) -> Solution:
        """The latent space has no axes of its own; take those that make the loadings' columns orthogonal."""
        axes, strengths = model.principal_axes()
        gaussian = Gaussian(model.mean, axes.T * strengths, model.noise)
        spectrum = known.pop("spectrum", strengths**2 + axes**2 @ model.noise)
        return cls(gaussian, axes, spectrum, outcome, **known)

    @property
    def explained_variance(self) -> np.ndarray:
        return (self.gaussian.loadings**2).sum(axis=0) + self.axes**2 @ self.gaussian.noise

    @property
    def explained_variance_ratio(self) -> np.ndarray:
        return self.explained_variance / self.gaussian.variances.sum()


@dataclass(frozen=True)
class Model:
    """A solution, with all that is remembered of the table and the job."""

    request: Request
    solution: Solution
    features: Features
    seen: Summary
    batches: list[dict[str, Any]] = field(default_factory=list)
    """What recognizes each table that the samples came from."""
    run: dict[str, Any] = field(default_factory=dict)
    """Timings and provenance."""

    @property
    def active(self) -> np.ndarray:
        """Which features the model covers. The others were always missing."""
        return self.seen.observed > 0

    def restore(self, values: np.ndarray) -> np.ndarray:
        return restore_masked(values, self.active)

    def cautions(self) -> dict[str, str]:
        """What the user must be told about this fit, under "convergence" or "noise"."""
        outcome, cautions = self.solution.outcome, {}
        if not outcome.converged:
            reached = "" if outcome.reached is None else f" at {outcome.reached:.2g}"
            cautions["convergence"] = (
                f"The fit did NOT converge: {outcome.method} stopped{reached} after {outcome.iterations} "
                f"iterations, with a tolerance of {outcome.tolerance:.2g}. Raise max_iter (--max-iter), "
                "or ask for fewer components."
            )
        if outcome.floored_features:
            whose = "" if self.request.isotropic else f" of {outcome.floored_features} of the features"
            cautions["noise"] = (
                f"The noise variance{whose} is next to zero, and is held above a floor (at "
                f"{self.solution.gaussian.noise.min():.2g}): the components leave nothing unexplained, so "
                "likelihoods may mean little. Ask for fewer, or drop constant and duplicate features."
            )
        return cautions

    def summary(self) -> dict[str, Any]:
        """The fit in a few numbers, as JSON."""
        solution, samples = self.solution, int(self.seen.samples)
        return {
            "kind": self.request.kind,
            "samples": samples,
            "features": self.features.count,
            "masked_features": int((~self.active).sum()),
            "gaps": int((samples - self.seen.observed[self.active]).sum()),
            "n_components": len(solution.axes),
            "explained_variance": solution.explained_variance.tolist(),
            "explained_fraction": float(solution.explained_variance_ratio.sum()),
            "noise_variance": float(solution.gaussian.noise.mean()),
            **asdict(solution.outcome),
            **self.run,
        }

    def __str__(self) -> str:
        facts, outcome = self.summary(), self.solution.outcome
        method = outcome.method
        if outcome.tolerance is not None:
            state = "converged" if outcome.converged else "NOT converged"
            reached = "" if outcome.reached is None else f" to {outcome.reached:.2g}"
            method += f", {state}{reached} in {outcome.iterations} iterations"
        rows = {
            "components": f"{facts['n_components']}, with {facts['explained_fraction']:.2%} of the variance",
            "noise variance": f"{'' if self.request.isotropic else 'mean '}{facts['noise_variance']:.6g}",
            "log-likelihood": f"{outcome.log_likelihood:.6g} a sample",
            "gaps": f"{facts['gaps']:,}, and {facts['masked_features']:,} features always missing",
            "method": method,
        }
        heading = (
            f"{NAMES[self.request.kind]} of {facts['samples']:,} samples × {facts['features']:,} features"
        )
        return "\n".join([heading, *(f"  {name:<16}{text}" for name, text in rows.items())])


def restore_masked(values: np.ndarray, active: np.ndarray) -> np.ndarray:
    """Widen the last axis from the active features to all of them, with NaN for the others."""
    if active.all():
        return values
    restored = np.full((*values.shape[:-1], len(active)), np.nan)
    restored[..., active] = values
    return restored


def select_active(rows: np.ndarray, active: np.ndarray) -> np.ndarray:
    if active.all():
        return rows
    return rows.compress(active, axis=-1) if isinstance(rows, np.ndarray) else rows[:, active]
