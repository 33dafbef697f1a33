"""Expectation-maximization on the observed entries of a table with gaps.

Plain EM crawls when the noise is small or the gaps are many. Two things speed it up without letting the
likelihood fall: each step also refits the latent mean and covariance and folds them into the model (parameter
expansion), and the last few steps are extrapolated (Anderson), a guess being kept only if it scores higher.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distmmf.ppca.gaussian import GAP_NOISE_FLOOR, Gaussian, unpack
from distmmf.ppca.solvers.summary import Summary, tiles

EXTRAPOLATED_STEPS = 8
_STEPS_TO_SETTLE = 4


class Expectations(NamedTuple):
    """Sums over rows. `z` is the latent vector with a 1 appended, and `y` is whitened."""

    moments: np.ndarray
    """(packed, d) `E[zzᵀ]` over the rows that have each feature."""
    products: np.ndarray
    """(q + 1, d) `E[z] y`."""
    squares: np.ndarray
    """(d,) `y²`."""
    latent: np.ndarray
    """(packed,) `E[zzᵀ]` over all rows."""
    log_likelihood: np.ndarray


def expect(rows: np.ndarray, model: Gaussian) -> Expectations:
    """The E step."""
    from distmmf.kernels.gaps import add_outer_products

    width, rank = model.loadings.shape
    packed = (rank + 1) * (rank + 2) // 2
    sums = Expectations(*map(np.zeros, [(packed, width), (rank + 1, width), width, packed, ()]))
    for part in tiles((len(rows), 2 * max(width, packed)), least=64):
        white, seen = model.whiten(rows[part])
        means, covariances, log_likelihoods = model.infer_whitened(white, seen)
        add_outer_products(covariances, means)
        moments = np.vstack([covariances, means, np.ones(len(white))])
        sums.moments[...] += moments @ seen
        sums.products[...] += moments[-rank - 1 :] @ white
        sums.squares[...] += np.einsum("ij,ij->j", white, white)
        sums.latent[...] += moments.sum(axis=1)
        sums.log_likelihood[...] += log_likelihoods.sum()
    return sums


def maximize(model: Gaussian, sums: Expectations, isotropic: bool, floor: np.ndarray) -> Gaussian:
    """The M step: regress each feature on `z`, then make the latent vector standard again."""
    counts = sums.moments[-1]
    fitted = np.linalg.solve(unpack(sums.moments), sums.products.T[:, :, None])[:, :, 0]
    left = (sums.squares - np.einsum("ji,ij->j", fitted, sums.products)) * model.noise
    noise = np.maximum(left.sum() / counts.sum() if isotropic else left / counts, floor)
    fitted /= model.weights[:, None]
    loadings, offset = fitted[:, :-1], fitted[:, -1]
    latent = unpack(sums.latent[:, None])[0] / sums.latent[-1]
    centre = latent[-1, :-1]
    spread = np.linalg.cholesky(latent[:-1, :-1] - np.outer(centre, centre))
    return Gaussian(model.mean + offset + loadings @ centre, loadings @ spread, noise)


class Climb(NamedTuple):
    """All that EM carries from one pass to the next. Models are flattened, by `Climber`."""

    trial: np.ndarray
    """What the next pass scores."""
    points: np.ndarray
    """The last few models that were kept, the best at the end."""
    images: np.ndarray
    """Where a plain step takes each of them."""
    log_likelihoods: np.ndarray
    """Of every model kept, per observed entry."""
    gain: np.ndarray
    """What the last few steps together added to them."""
    passes: np.ndarray
    settled: np.ndarray


@dataclass(frozen=True)
class Climber:
    """Steers EM on a table of which `summary` is known."""

    summary: Summary
    isotropic: bool
    tolerance: float

    @property
    def floor(self) -> np.ndarray:
        return GAP_NOISE_FLOOR * self._scales**2

    def start(self, model: Gaussian) -> Climb:
        trial = self._flatten(model)
        nothing = np.empty((0, len(trial)))
        return Climb(trial, nothing, nothing, np.empty(0), np.asarray(0.0), np.asarray(0), np.asarray(False))

    def advance(self, climb: Climb, sums: Expectations) -> Climb:
        """Take in the pass that scored `climb.trial`."""
        climb = climb._replace(passes=np.asarray(climb.passes + 1))
        score = sums.log_likelihood / self.summary.observed.sum()
        if len(climb.points) and not score >= climb.log_likelihoods[-1]:
            if not np.array_equal(climb.trial, climb.images[-1]):
                return climb._replace(trial=climb.images[-1])
            # A plain step cannot lose, so if one does, only rounding is left to gain.
            return climb._replace(
                gain=np.asarray(climb.log_likelihoods[-1] - score), settled=np.asarray(True)
            )
        image = self._flatten(maximize(self.model(climb.trial), sums, self.isotropic, self.floor))
        points = np.vstack([climb.points[-EXTRAPOLATED_STEPS:], climb.trial])
        images = np.vstack([climb.images[-EXTRAPOLATED_STEPS:], image])
        scores = np.append(climb.log_likelihoods, score)
        gain = np.asarray(score - scores[-1 - _STEPS_TO_SETTLE :][0])
        settled = np.asarray(len(scores) > _STEPS_TO_SETTLE and gain < self.tolerance)
        return Climb(_extrapolate(points, images), points, images, scores, gain, climb.passes, settled)

    def model(self, point: np.ndarray) -> Gaussian:
        table = point.reshape(len(self.summary.mean), -1)
        scales = self._scales
        log_noise = table[0, 1] if self.isotropic else table[:, 1]
        noise = np.maximum(np.exp(np.minimum(log_noise, 10)) * scales**2, self.floor)
        return Gaussian(self.summary.mean + table[:, 0] * scales, table[:, 2:] * scales[:, None], noise)

    def _flatten(self, model: Gaussian) -> np.ndarray:
        scales = self._scales
        log_noise = np.log(np.maximum(model.noise, self.floor) / scales**2)
        offset = (model.mean - self.summary.mean) / scales
        return np.column_stack([offset, log_noise, model.loadings / scales[:, None]]).ravel()

    @property
    def _scales(self) -> np.ndarray:
        """The unit of each feature: its own deviation if it has a noise of its own, else the common one."""
        variances = self.summary.squares / self.summary.observed
        return np.sqrt(np.where(self.isotropic | (variances == 0), variances.mean(), variances))


def _extrapolate(points: np.ndarray, images: np.ndarray) -> np.ndarray:
    """The mixture of the images whose mixed step is shortest."""
    steps = images - points
    weights = np.linalg.lstsq(np.diff(steps, axis=0).T, steps[-1], rcond=1e-8)[0]
    return images[-1] - weights @ np.diff(images, axis=0)
