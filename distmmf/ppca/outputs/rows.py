"""What a model says of each row of a block, as plain arrays."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

import numpy as np

from distmmf.errors import InputError
from distmmf.ppca.gaussian import Gaussian, Posterior, unpack
from distmmf.ppca.model import restore_masked, select_active
from distmmf.ppca.solvers.summary import refuse_infinities, tiles

# Output: what each row's result runs over.
AXES = {
    "latent": ("components",),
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
            rows = block[part]
            posterior = self.gaussian.infer(select_active(rows, self.active), "log_likelihood" in self.names)
            if not (np.isfinite(posterior.means).all() and np.isfinite(posterior.log_likelihoods).all()):
                refuse_infinities(block, origin)
                raise InputError(
                    "some rows lie so far from the model that the result overflows; check their units"
                )
            for name, place in columns.items():
                values = self._compute(name, rows, posterior)
                result[part, place] = values.reshape(len(values), place.stop - place.start)
        return result

    def _compute(self, name: str, rows: np.ndarray, posterior: Posterior) -> np.ndarray:
        if name == "latent":
            return posterior.means.T
        if name == "latent_covariance":
            return unpack(posterior.covariances)
        if name == "log_likelihood":
            return posterior.log_likelihoods
        if name == "variance":
            variances = restore_masked(self.gaussian.predictive_variances(posterior), self.active)
            return np.where(np.isnan(rows), variances, 0.0)
        predicted = restore_masked(self.gaussian.predict(posterior.means.T), self.active)
        return np.where(np.isnan(rows), predicted, rows) if name == "imputed" else predicted
