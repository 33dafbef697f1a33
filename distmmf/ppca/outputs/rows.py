"""What a model says of each row of a block, as plain arrays."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from distmmf.errors import InputError
from distmmf.ppca.gaussian import Gaussian, Posterior
from distmmf.ppca.model import Components, restore_masked, select_active
from distmmf.ppca.packed import congruent, unpack
from distmmf.ppca.summary import refuse_infinities
from distmmf.sources.moments import tiles

# Output: what each row's result runs over.
AXES = {
    "latent": ("components",),
    "scores": ("components",),
    "latent_covariance": ("components", "components"),
    "log_likelihood": (),
    "reconstructed": ("features",),
    "imputed": ("features",),
    "variance": ("features",),
}


@dataclass(frozen=True)
class Outputs:
    """Turns a block of rows into the named results, flattened and side by side."""

    gaussian: Gaussian
    components: Components
    active: np.ndarray
    names: tuple[str, ...]

    def shape(self, name: str) -> tuple[int, ...]:
        sizes = {"components": self.gaussian.loadings.shape[1], "features": len(self.active)}
        return tuple(sizes[axis] for axis in AXES[name])

    @property
    def columns(self) -> dict[str, slice]:
        """Where each result lies in the flattened one."""
        stops = np.cumsum([prod(self.shape(name)) for name in self.names]).tolist()
        return dict(zip(self.names, map(slice, [0, *stops], stops), strict=False))

    @property
    def width(self) -> int:
        return self.columns[self.names[-1]].stop

    @np.errstate(over="ignore", invalid="ignore")
    def __call__(self, block: np.ndarray, origin: tuple[int, int] = (0, 0)) -> np.ndarray:
        result, columns = np.empty((len(block), self.width)), self.columns
        if not self.active.all():
            refuse_infinities(block, origin)
        rank = self.gaussian.loadings.shape[1]
        for part in tiles((len(block), max(block.shape[1], rank**2)), least=16):
            rows = _RowResults(self, block[part])
            for name, place in columns.items():
                values = getattr(rows, name)
                result[part, place] = values.reshape(len(values), place.stop - place.start)
            if not rows.is_finite:
                refuse_infinities(block, origin)
                raise InputError(
                    "some rows lie so far from the model that the result overflows; check their units"
                )
        return result


class _RowResults:
    """A few rows, with a property for each output. What several outputs need is computed once."""

    def __init__(self, outputs: Outputs, rows: np.ndarray) -> None:
        self._gaussian, self._components, self._active = outputs.gaussian, outputs.components, outputs.active
        self._rows, self._modelled = rows, select_active(rows, outputs.active)
        self.is_finite = True
        """Whether all that was computed so far is."""

    @property
    def latent(self) -> np.ndarray:
        return self._posterior.means.T @ self._components.to_latent.T

    @property
    def latent_covariance(self) -> np.ndarray:
        return unpack(congruent(self._components.to_latent, self._posterior.covariances))

    @property
    def scores(self) -> np.ndarray:
        rows, gaps = self._modelled, np.isnan(self._modelled)
        if gaps.any():
            rows = np.where(gaps, self._predicted, rows)
        return self._checked((rows - self._gaussian.mean) @ self._components.to_scores)

    @property
    def log_likelihood(self) -> np.ndarray:
        return self._checked(self._gaussian.log_likelihoods(self._modelled))

    @property
    def reconstructed(self) -> np.ndarray:
        return restore_masked(self._predicted, self._active)

    @property
    def imputed(self) -> np.ndarray:
        return np.where(np.isnan(self._rows), self.reconstructed, self._rows)

    @property
    def variance(self) -> np.ndarray:
        variances = restore_masked(self._gaussian.predictive_variances(self._posterior), self._active)
        return np.where(np.isnan(self._rows), variances, 0.0)

    @cached_property
    def _posterior(self) -> Posterior:
        posterior = self._gaussian.infer(self._modelled)
        self._checked(posterior.means)
        return posterior

    @property
    def _predicted(self) -> np.ndarray:
        return self._gaussian.predict(self._posterior.means.T)

    def _checked(self, values: np.ndarray) -> np.ndarray:
        self.is_finite &= bool(np.isfinite(values).all())
        return values
