"""What comes of a fit."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from distmmf.ppca.features import Features
from distmmf.ppca.gaussian import Gaussian, leading_signs
from distmmf.ppca.held.ledger import Ledger
from distmmf.ppca.request import NAMES, FitRequest
from distmmf.ppca.rotation import find_rotation
from distmmf.ppca.summary import Summary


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
    supported_components: int | None = None
    """In variational Bayes, how many components kept their loadings. The others' went to zero."""


@dataclass(frozen=True)
class ModelSolution:
    """A model of the features that were observed at all."""

    gaussian: Gaussian
    scale: np.ndarray
    """(d,) multiplies each feature. Axes, eigenvalues and explained variances are those of the products."""
    axes: np.ndarray
    """(q, d) unit rows, along which the scaled loadings' columns lie."""
    spectrum: np.ndarray
    """Those eigenvalues of the covariance that the solver came to know."""
    outcome: Outcome
    log_likelihoods: np.ndarray = field(default_factory=lambda: np.empty(0))
    """The bound after each step of variational Bayes."""

    @classmethod
    def turned(cls, model: Gaussian, scale: np.ndarray, outcome: Outcome, **known: Any) -> ModelSolution:
        """The latent space has no axes of its own; take those that make the loadings' columns orthogonal."""
        axes, _, turn = np.linalg.svd(model.loadings * scale[:, None], full_matrices=False)
        signs = leading_signs(axes.T)
        solution = cls(model.turned(turn.T * signs), scale, (axes * signs).T, np.empty(0), outcome)
        known.setdefault("spectrum", solution.explained_variance)
        return replace(solution, **known)

    @property
    def supported(self) -> int:
        """How many components have not vanished."""
        supported = self.outcome.supported_components
        return len(self.axes) if supported is None else supported

    @property
    def strengths(self) -> np.ndarray:
        """The lengths of the scaled loadings' columns."""
        return np.linalg.norm(self.gaussian.loadings * self.scale[:, None], axis=0)

    @property
    def explained_variance(self) -> np.ndarray:
        gaussian = self.gaussian
        noise = gaussian.noise / gaussian.importance + (gaussian.predictive.noise - gaussian.noise)
        return self.strengths**2 + self.axes**2 @ (noise * self.scale**2)

    @property
    def total_variance(self) -> float:
        return float(self.gaussian.variances @ self.scale**2)

    @property
    def explained_share(self) -> float:
        return float(self.explained_variance.sum() / self.total_variance)


class Components(NamedTuple):
    """A model's components as the user sees them, after any rotation."""

    axes: np.ndarray
    """(q, d) unit rows."""
    loadings: np.ndarray
    variances: np.ndarray
    to_latent: np.ndarray
    """(q, q) takes the solution's latent vector to theirs."""
    to_scores: np.ndarray
    """(d, q) takes a row's deviations from the mean to its principal component scores."""


@dataclass(frozen=True)
class Model:
    """A solution, with all that is remembered of the table and the job."""

    request: FitRequest
    solution: ModelSolution
    features: Features
    seen: Summary
    ledger: Ledger
    run: dict[str, Any] = field(default_factory=dict)
    """Timings and provenance."""
    known_rotation: np.ndarray | None = None
    """The rotation, where a store has it."""

    @cached_property
    def rotation(self) -> np.ndarray | None:
        """(q, q) multiplies the loadings. Components that have vanished stay as they are."""
        method, axes, count = self.request.rotation, self.solution.axes, self.solution.supported
        if self.known_rotation is not None or method is None or count < 2:
            return self.known_rotation
        turn, loadings = np.eye(len(axes)), axes.T * self._rotated_lengths
        turn[:count, :count] = find_rotation(loadings[:, :count], method, self.request.promax_power)
        return turn

    @cached_property
    def components(self) -> Components:
        solution, turn = self.solution, self.rotation
        axes, loadings = solution.axes, solution.gaussian.loadings
        to_scores = axes.T * solution.scale[:, None]
        if turn is None:
            return Components(axes, loadings, solution.explained_variance, np.eye(len(axes)), to_scores)
        rotated, inverse = axes.T * self._rotated_lengths @ turn, np.linalg.inv(turn)
        lengths = np.linalg.norm(rotated, axis=0)
        to_scores = to_scores / self._rotated_lengths @ inverse.T * lengths
        return Components((rotated / lengths).T, loadings @ turn, lengths**2, inverse, to_scores)

    @property
    def _rotated_lengths(self) -> np.ndarray:
        """By custom, PCA rotates axes as long as their standard deviations, and factor analysis its loadings."""
        deviations = np.sqrt(self.solution.explained_variance)
        return (
            deviations if self.request.isotropic else np.maximum(self.solution.strengths, 1e-4 * deviations)
        )

    @property
    def active(self) -> np.ndarray:
        """Which features the model covers. The others were always missing."""
        return self.seen.observed > 0

    def restore(self, values: np.ndarray) -> np.ndarray:
        return restore_masked(values, self.active)

    def cautions(self) -> dict[str, str]:
        """What the user must be told about this fit, under "convergence", "noise" or "components"."""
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
        wanted, share = self.request.n_components, self.solution.explained_share
        if isinstance(wanted, float) and share < wanted and outcome.supported_components is not None:
            cautions["components"] = (
                f"The components that the data support hold {share:.1%} of the variance, not {wanted:.1%}."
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
            "explained_variance": self.components.variances.tolist(),
            "explained_fraction": solution.explained_share,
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
        if outcome.supported_components not in (None, facts["n_components"]):
            rows["components"] += f"; the data support {outcome.supported_components}"
        if self.request.rotation:
            rows["rotation"] = self.request.rotation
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
