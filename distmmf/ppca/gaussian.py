"""The model `y = Wx + μ + ε`, with `x ~ N(0, I)` and `ε ~ N(0, diag ψ)`, and what it infers from rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from distmmf.ppca.packed import congruent, diagonal, outer_products, pack, traces, unpack

LOG_TWO_PI = np.log(2 * np.pi)
# A row with gaps goes through normal equations, which resolve no smaller share of noise than this.
GAP_NOISE_FLOOR = 1e-12


class Posterior(NamedTuple):
    """Of the latent vectors of n rows."""

    means: np.ndarray
    """(q, n)"""
    covariances: np.ndarray
    """(q(q + 1)/2, n) packed; one column for all if the rows are complete."""


@dataclass(frozen=True)
class Gaussian:
    """A model of d features, in their own units."""

    mean: np.ndarray
    """(d,)"""
    loadings: np.ndarray
    """(d, q)"""
    noise: np.ndarray
    """(d,) variances."""
    importance: np.ndarray | float = 1.0
    """(d,) with a mean of 1. In a row's likelihood, each feature counts as so many copies of itself."""
    uncertainty: np.ndarray | None = None
    """The packed covariance of each feature's loadings and mean, where the fit gave them a posterior."""
    redundancy: float = 1.0
    """How many entries of a row that is nearly all gaps are worth one independent entry."""

    @cached_property
    def predictive(self) -> Gaussian:
        """The Gaussian with the mean and covariance of a new row. Uncertain parameters act on it as noise."""
        if self.uncertainty is None:
            return self
        noise = self.noise + diagonal(self.uncertainty).sum(axis=0)
        return Gaussian(self.mean, self.loadings, noise, self.importance)

    @cached_property
    def variances(self) -> np.ndarray:
        return _row_products(self.loadings, self.loadings) + self.predictive.noise

    @cached_property
    def log_scales(self) -> np.ndarray:
        """`−2 log` of each feature's density where it has no noise."""
        return self.importance * (np.log(self.noise) + LOG_TWO_PI)

    @cached_property
    def posterior_covariance(self) -> np.ndarray:
        """Of a complete row."""
        return unpack(self.infer(self.mean[None]).covariances)[0]

    @cached_property
    def signal_to_noise(self) -> np.ndarray:
        """(q,) along the loadings' principal directions, for a complete row."""
        return self._white_svd[1] ** 2

    def infer(self, rows: np.ndarray) -> Posterior:
        """The posterior of rows in which NaN marks a gap. A row's result does not depend on the others."""
        complete = ~np.isnan(rows).any(axis=1) & (self.uncertainty is None)
        if complete.all():
            return self._infer_complete(rows)
        means, covariances, _ = self._for_gaps.infer_whitened(*self._for_gaps.whiten(rows))
        if complete.any():
            means[:, complete], covariances[:, complete] = self._infer_complete(rows[complete])
        return Posterior(means, covariances)

    def log_likelihoods(self, rows: np.ndarray) -> np.ndarray:
        """Of each row's observed entries."""
        model, complete = self.predictive, ~np.isnan(rows).any(axis=1)
        if complete.all():
            return model._score_complete(rows)
        scores = model._for_gaps._score_gaps(rows)
        if complete.any():
            scores[complete] = model._score_complete(rows[complete])
        return scores

    def whiten(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Deviations from the mean in units of the noise, with zeros in the gaps; and 1 or 0 for seen or not."""
        from distmmf.kernels.gaps import whiten

        white, seen = np.empty((2, *rows.shape))
        whiten(np.ascontiguousarray(rows), self.mean, self._whitener, white, seen)
        return white, seen

    def infer_whitened(
        self, white: np.ndarray, seen: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The posterior means and covariances, and what inferring them adds to each row's log-likelihood."""
        means, covariances, pulls, log_determinants = self._solve(white, seen)
        return means, covariances, (_row_products(pulls.T, means.T) - log_determinants) / 2

    def discounts(self, seen: np.ndarray) -> np.ndarray:
        """What divides each row's evidence: 1 for a complete row, and up to `redundancy` as its gaps grow."""
        if self.redundancy == 1:
            return np.ones(len(seen))
        shares = seen @ np.broadcast_to(self.importance, self.mean.shape) / len(self.mean)
        return self.redundancy - (self.redundancy - 1) * shares

    def residuals(self, white: np.ndarray, seen: np.ndarray, means: np.ndarray) -> np.ndarray:
        """What the latent vectors (q, n) leave of whitened rows, with zeros in the gaps."""
        residuals = means.T @ self._white_loadings.T
        residuals *= seen
        return np.subtract(white, residuals, out=residuals)

    def predict(self, latent: np.ndarray) -> np.ndarray:
        """`Wx + μ` for each row of (n, q)."""
        return latent @ self.loadings.T + self.mean

    def predictive_variances(self, posterior: Posterior) -> np.ndarray:
        """For each row and feature, the variance of an entry that was not seen."""
        means, covariances = posterior
        spread = traces(covariances, self._loading_products)
        if self.uncertainty is not None:
            moments = np.vstack([covariances + outer_products(means), means, np.ones(means.shape[1])])
            spread += traces(moments, self.uncertainty)
        return np.maximum(spread, 0) + self.noise

    def turned(self, turn: np.ndarray) -> Gaussian:
        """The same model with the loadings `W turn`, for an orthogonal matrix."""
        if self.uncertainty is None:
            return replace(self, loadings=self.loadings @ turn)
        mapping = np.eye(len(turn) + 1)
        mapping[:-1, :-1] = turn.T
        return replace(self, loadings=self.loadings @ turn, uncertainty=congruent(mapping, self.uncertainty))

    def _solve(self, white: np.ndarray, seen: np.ndarray) -> tuple[np.ndarray, ...]:
        """A row's precision is `I + Σ E[wwᵀ]`, and `Σ E[w(y − μ)]` pulls on it, over its whitened entries."""
        from distmmf.kernels.gaps import solve_posteriors

        sums, pulls = self._white_moments @ seen.T, self._white_loadings.T @ white.T
        covariances = sums[: len(pulls) * (len(pulls) + 1) // 2]
        if self.uncertainty is not None:
            pulls -= sums[len(covariances) :]
        if self.redundancy > 1:
            discounts = self.discounts(seen)
            covariances /= discounts
            pulls /= discounts
        means, log_determinants = pulls.copy(), np.empty(len(white))
        solve_posteriors(covariances, means, log_determinants)
        return means, covariances, pulls, log_determinants

    def _infer_complete(self, rows: np.ndarray) -> Posterior:
        _, strengths, turn = self._white_svd
        along = (rows - self.mean) @ self._whitening_axes
        covariance = turn.T / (1 + strengths**2) @ turn
        return Posterior((along * (strengths / (1 + strengths**2)) @ turn).T, pack(covariance)[:, None])

    def _score_complete(self, rows: np.ndarray) -> np.ndarray:
        axes, strengths, _ = self._white_svd
        white = rows - self.mean
        white *= self._whitener
        along = white @ axes
        white -= along @ axes.T
        distances = _row_products(white, white) + along**2 @ (1 / (1 + strengths**2))
        return -0.5 * (self.log_scales.sum() + np.log1p(strengths**2).sum() + distances)

    def _score_gaps(self, rows: np.ndarray) -> np.ndarray:
        white, seen = self.whiten(rows)
        means, _, _, log_determinants = self._solve(white, seen)
        # The misfit is measured directly. As a difference of squares, it would lose its digits at small noise.
        residuals = self.residuals(white, seen, means)
        distances = _row_products(residuals, residuals) + _row_products(means.T, means.T)
        return -0.5 * (seen @ self.log_scales + log_determinants + distances)

    @cached_property
    def _for_gaps(self) -> Gaussian:
        # This lies below the floor of a fit with gaps, so such a model is used as it was fitted.
        floor = GAP_NOISE_FLOOR / 10 * np.minimum(self.variances, self.variances.mean())
        return replace(self, noise=np.maximum(self.noise, floor))

    @cached_property
    def _whitener(self) -> np.ndarray:
        return np.sqrt(self.importance / self.noise)

    @cached_property
    def _white_loadings(self) -> np.ndarray:
        return self.loadings * self._whitener[:, None]

    @cached_property
    def _white_svd(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return np.linalg.svd(self._white_loadings, full_matrices=False)

    @cached_property
    def _whitening_axes(self) -> np.ndarray:
        return self._white_svd[0] * self._whitener[:, None]

    @cached_property
    def _loading_products(self) -> np.ndarray:
        return outer_products(self.loadings.T)

    @cached_property
    def _white_moments(self) -> np.ndarray:
        """`E[wwᵀ]`, and beneath it `Cov(w, μ)` if that is not zero, of the whitened features."""
        products = outer_products(np.ascontiguousarray(self._white_loadings.T))
        if self.uncertainty is None:
            return products
        moments = self.uncertainty[:-1] * self._whitener**2
        moments[: len(products)] += products
        return moments


def leading_signs(axes: np.ndarray) -> np.ndarray:
    """The sign of each row's largest entry. Of entries that tie to rounding, the first decides."""
    sizes = np.abs(axes)
    leading = (sizes >= (1 - 1e-6) * sizes.max(axis=1, keepdims=True)).argmax(axis=1)
    return np.sign(axes[np.arange(len(axes)), leading])


def _row_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", first, second)
