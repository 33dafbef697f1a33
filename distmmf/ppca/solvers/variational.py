"""Variational Bayes on the observed entries of a table (Ilin and Raiko, JMLR 2010): one step of it.

Maximum likelihood overfits a feature that is seen a few times. Here each feature's loadings and mean,
`θ = (w, μ)`, have a Gaussian posterior under a prior `θ = m + Lu`, `u ~ N(0, I)`, which all features share
and which is learned from them. A step is a pass, which infers each row's latent vector `x`, and then an
update of every feature. Neither can lower the bound on the table's log-likelihood.

Below, `z = (x, 1)` has k = q + 1 entries, and a symmetric k×k matrix is packed into p numbers.
"""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from distmmf.ppca.gaussian import GAP_NOISE_FLOOR, Gaussian
from distmmf.ppca.packed import congruent, diagonal, outer_products, unpack
from distmmf.ppca.pooling import fit_noise_prior, noise_penalty
from distmmf.ppca.solvers.patterns import contrast_sums
from distmmf.sources.moments import tiles

# Beyond this k, regressing the prior, which has k² unknowns, costs more than the steps that it saves.
_LARGEST_EXPANDED = 41
# Between these counts, leaning on the other features' means ceases to improve a fill by much.
_COUNTS_FOR_OWN_MEAN = (20, 50)


class Expectations(NamedTuple):
    """Sums over rows, in which `y` is whitened."""

    moments: np.ndarray
    """(p, d) `E[zzᵀ]` over the rows that have each feature."""
    products: np.ndarray
    """(k, d) `E[z] y`."""
    squares: np.ndarray
    """(d,) `y²`."""
    latent: np.ndarray
    """(p,) `E[zzᵀ]` over all rows, each weighted by its discount."""
    gain: np.ndarray
    """What inferring `x` adds to the bound."""
    contrasts: np.ndarray
    """(2,) see `contrast_sums`."""


def expect(rows: np.ndarray, model: Gaussian, patterns: np.ndarray) -> Expectations:
    """A block's share of a pass. The residuals are contrasted along `patterns`, if there are any."""
    from distmmf.kernels.gaps import add_outer_products

    total, patterns = None, patterns.astype(float)
    width, rank = model.loadings.shape
    for part in tiles((len(rows), 2 * max(width, rank**2 // 2)), least=64):
        white, seen = model.whiten(rows[part])
        means, covariances, gains = model.infer_whitened(white, seen)
        add_outer_products(covariances, means)
        moments = np.vstack([covariances, means, np.ones(len(white))])
        squares = np.einsum("ij,ij->j", white, white)
        discounts, contrasts = model.discounts(seen), np.zeros(2)
        if len(patterns):
            contrasts = contrast_sums(model.residuals(white, seen, means), seen, patterns)
        products = moments[-rank - 1 :] @ white
        sums = moments @ seen, products, squares, moments @ discounts, gains @ discounts, contrasts
        if total is None:
            total = Expectations(*map(np.asarray, sums))
        else:
            for field, more in zip(total, sums, strict=True):
                field += more
    assert total is not None
    return total


@dataclass(frozen=True)
class Belief:
    """The posterior of all features' parameters, in the units of a `Problem`."""

    means: np.ndarray
    """(k, d) of `u`."""
    covariances: np.ndarray
    """(p, d) of `u`."""
    prior: np.ndarray
    """(k, k + 1) `L`, and `m` beside it."""
    log_noise_prior: np.ndarray
    """In factor analysis, of the shape and rate of the gamma prior on the noise precisions."""
    log_noise: np.ndarray
    """(d,), or (1,) if all features share it."""

    @property
    def parameters(self) -> np.ndarray:
        """(k, d) the means of `θ`."""
        return self.prior[:, :-1] @ self.means + self.prior[:, -1:]

    @property
    def noise(self) -> np.ndarray:
        # Momentum may have carried it anywhere.
        noise = np.exp(self.log_noise.clip(np.log(GAP_NOISE_FLOOR) - 5, 50))
        return np.broadcast_to(noise, self.means.shape[1:])

    @cached_property
    def divergences(self) -> np.ndarray:
        """(d,) of each posterior from the prior; not finite unless its covariance is positive definite."""
        from distmmf.kernels.gaps import log_determinants

        spread = (self.means**2 + diagonal(self.covariances) - 1).sum(axis=0)
        return (spread - log_determinants(self.covariances, len(self.means))) / 2

    def flatten(self) -> np.ndarray:
        return np.concatenate([getattr(self, each.name).ravel() for each in fields(self)])


@dataclass(frozen=True)
class Problem:
    """What stays the same from step to step. The arrays are (d,)."""

    rank: int
    isotropic: bool
    counts: np.ndarray
    means: np.ndarray
    """Of the observed entries."""
    units: np.ndarray
    """Features are divided by these before they share a prior."""
    importance: np.ndarray

    def start(self, model: Gaussian) -> Belief:
        """A belief that is certain of `model`, so that its bound is −∞."""
        parameters = np.vstack([model.loadings.T, model.mean - self._origin]) / self.units
        noise = np.maximum(model.noise / self.units**2, GAP_NOISE_FLOOR)
        size, centre = len(parameters), parameters.mean(axis=1, keepdims=True)
        lengths = np.sqrt(parameters.var(axis=1) + noise.mean() / self.counts.mean())
        # The means may differ by far more than the loadings. As the first of `u`, they cost the rest no digits.
        return Belief(
            np.roll((parameters - centre) / lengths[:, None], 1, axis=0),
            np.zeros((size * (size + 1) // 2, len(noise))),
            np.hstack([np.roll(np.diag(lengths), 1, axis=1), centre]),
            np.log([2, 2 * np.median(noise)]),
            np.log([noise.mean()] if self.isotropic else noise),
        )

    def belief(self, flat: np.ndarray) -> Belief:
        """The inverse of `Belief.flatten`."""
        size, width = self.rank + 1, len(self.counts)
        lengths = [size * width, size * (size + 1) // 2 * width, size * (size + 1), 2]
        means, covariances, prior, *noise = np.split(flat, np.cumsum(lengths))
        return Belief(
            means.reshape(size, -1), covariances.reshape(-1, width), prior.reshape(size, -1), *noise
        )

    def model(self, belief: Belief, redundancy: float) -> Gaussian:
        """The belief in the table's own units."""
        parameters = belief.parameters * self.units
        uncertainty = congruent(belief.prior[:, :-1], belief.covariances)
        uncertainty *= self.units**2
        mean, noise = self._origin + parameters[-1], belief.noise * self.units**2
        return Gaussian(mean, parameters[:-1].T, noise, self.importance, uncertainty, redundancy)

    def final_model(self, belief: Belief, redundancy: float, own_means: np.ndarray) -> Gaussian:
        """The model to keep. A feature with many values has its own mean, as it would in a complete table."""
        model = self.model(belief, redundancy)
        if not self.isotropic:
            # The uncertainty of a noise variance widens a fill just as that of the mean does.
            assert model.uncertainty is not None
            model.uncertainty[-1] += model.noise / (np.exp(belief.log_noise_prior[0]) + self.counts / 2 - 1)
        own = np.interp(self.counts, _COUNTS_FOR_OWN_MEAN, (0, 1))
        return replace(model, mean=model.mean + own * (own_means - model.mean))

    def own_means(self, belief: Belief, sums: Expectations) -> np.ndarray:
        """The mean that each feature would have without the prior, with latent vectors that average zero."""
        size, parameters = len(belief.means), belief.parameters
        latent = sums.moments[-size:-1] / self.counts - sums.latent[-size:-1, None] / sums.latent[-1]
        return self.means - self.units * (parameters[:-1] * latent).sum(axis=0)

    def bound(self, belief: Belief, model: Gaussian, sums: Expectations) -> float:
        """On the log-likelihood of the table, with the parameters and the latent vectors integrated out."""
        assert model.uncertainty is not None
        excess = self.importance * (model.uncertainty[-1] / model.noise + GAP_NOISE_FLOOR / belief.noise)
        misfit = sums.squares.sum() + self.counts @ (model.log_scales + excess)
        divergence = self.importance @ belief.divergences
        if not self.isotropic:
            divergence += noise_penalty(self.counts, belief.noise, np.exp(belief.log_noise_prior))
        return float(sums.gain - misfit / 2 - divergence)

    def update(self, belief: Belief, sums: Expectations, expand: bool) -> Belief:
        """The best belief, given the latent vectors that a pass inferred from this one.

        With `expand`, a variance of the prior that is on its way to zero gets there in a few steps.
        """
        noise, size = belief.noise, len(belief.means)
        scale = np.sqrt(noise / self.importance)
        products, squares = sums.products * scale, sums.squares * scale**2
        means, covariances = np.empty_like(belief.means), np.empty_like(sums.moments)
        residuals = np.empty(len(noise))
        for part in tiles((len(noise), 4 * size**2), least=32):
            sides = (
                sums.moments[:, part],
                products[:, part],
                squares[part],
                noise[part],
                belief.means[:, part],
            )
            means[:, part], covariances[:, part], residuals[part] = _regress(*sides, belief.prior)
        residuals = np.maximum(residuals, 0) + GAP_NOISE_FLOOR * self.counts
        if self.isotropic:
            noise_prior = np.exp(belief.log_noise_prior)
            noise = np.atleast_1d(self.importance @ residuals / (self.importance @ self.counts))
        else:
            shape, rate = noise_prior = fit_noise_prior(
                self.counts, residuals, np.exp(belief.log_noise_prior)
            )
            noise = (rate + residuals / 2) / (shape + self.counts / 2)

        prior = belief.prior
        if expand and size <= _LARGEST_EXPANDED:
            products += sums.moments[-size:] * belief.parameters[-1]
            prior = _regress_prior(prior, sums.moments, products, means, covariances, self.importance / noise)

        # Refitting the prior makes `u` standard again.
        shares = self.importance / self.importance.sum()
        centre = means @ shares
        means -= centre[:, None]
        root = np.linalg.cholesky(unpack((covariances @ shares)[:, None])[0] + (means * shares) @ means.T)
        prior = prior @ np.block([[root, centre[:, None]], [np.zeros(size), 1]])
        inverse = np.linalg.inv(root)
        return Belief(
            inverse @ means,
            congruent(inverse, covariances),
            _standardizer(sums.latent) @ prior,
            np.log(noise_prior),
            np.log(noise),
        )

    @cached_property
    def _origin(self) -> float:
        return float(np.average(self.means, weights=(self.units.min() / self.units) ** 2))


def _regress(
    moments: np.ndarray,
    products: np.ndarray,
    squares: np.ndarray,
    noise: np.ndarray,
    means: np.ndarray,
    prior: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Some features' new means and covariances of `u`, and their expected squared residuals.

    The sums are of deviations from the old mean, and it solves for the change, so large means do no harm.
    """
    from distmmf.kernels.gaps import multiply_packed, solve_posteriors

    root, moments = prior[:, :-1], np.ascontiguousarray(moments)
    fitted = root @ means + prior[:, -1:]
    fitted[-1] = 0
    change = root.T @ (products - multiply_packed(moments, fitted)) / noise - means
    covariances = congruent(root.T, moments) / noise
    solve_posteriors(covariances, change, np.empty(len(noise)))
    fitted += root @ change
    residuals = squares + (fitted * (multiply_packed(moments, fitted) - 2 * products)).sum(axis=0)
    residuals += noise * (len(root) - diagonal(covariances).sum(axis=0))
    return means + change, covariances, residuals


def _regress_prior(
    prior: np.ndarray,
    moments: np.ndarray,
    products: np.ndarray,
    means: np.ndarray,
    covariances: np.ndarray,
    precisions: np.ndarray,
) -> np.ndarray:
    """The `L` and `m` that fit the table best while every `u` and `x` keeps its posterior."""
    size = len(means)
    regressors = (
        np.vstack([covariances + outer_products(means), means, np.ones(len(precisions))]) * precisions
    )
    # The normal equations are the sum over features of E[zzᵀ] ⊗ E[(u, 1)(u, 1)ᵀ].
    blocks = unpack(unpack(moments @ regressors.T).reshape(-1, size**2)).reshape(size, size, size + 1, -1)
    normal = blocks.transpose(0, 2, 1, 3).reshape(prior.size, -1)
    gradient = (products @ regressors[-size - 1 :].T).ravel() - normal @ prior.ravel()
    return prior + np.linalg.solve(normal, gradient).reshape(prior.shape)


def _standardizer(latent: np.ndarray) -> np.ndarray:
    """The map of `θ` that leaves every `θᵀz` as it is when `x` is given mean 0 and covariance `I`.

    This parameter expansion takes at once a step for which plain updates need hundreds at small noise.
    """
    moments = unpack(latent[:, None])[0] / latent[-1]
    centre = moments[-1, :-1]
    mapping = np.eye(len(moments))
    mapping[:-1, :-1] = np.linalg.cholesky(moments[:-1, :-1] - np.outer(centre, centre)).T
    mapping[-1, :-1] = centre
    return mapping
