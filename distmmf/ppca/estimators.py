"""PPCA and factor analysis as scikit-learn estimators."""

from __future__ import annotations

import warnings
from copy import copy
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning, NotFittedError

from distmmf.errors import InputError
from distmmf.ppca import stored
from distmmf.ppca.features import Features
from distmmf.ppca.fit import add_rows, fit, solve_summary
from distmmf.ppca.model import Model, Request
from distmmf.ppca.outputs.tables import answer, from_latent, open_for
from distmmf.ppca.solvers.methods import TooFewSamplesError
from distmmf.runtime.native import single_threaded_blas
from distmmf.sources import open_table
from distmmf.store import Contents, write_store
from distmmf.store.folder import Location

if TYPE_CHECKING:
    from distributed import Client


class NoiseFloorWarning(UserWarning):
    """A noise variance came out as next to zero, and is held above a floor."""


_WARNINGS = {"convergence": ConvergenceWarning, "noise": NoiseFloorWarning}

_REFERENCE = """

    Parameters
    ----------
    n_components : int, float or "evidence"
        How many components; or the share of the variance that they must hold; or as many as the data support.
    solver : {"auto", "exact", "iterative"}
        "auto" is exact unless both sides of the table are large. Gaps are always fitted by EM.
    tol : float, optional
        For the iterative solver, the relative residual of the eigenpairs (1e-7). For EM, the gain in
        log-likelihood per observed entry over four steps (1e-9). For factor analysis, the gradient (1e-8).
    max_iter : int
        The most passes, or iterations. Stopping short of `tol` gives a `ConvergenceWarning`.
    sample_dim : str, optional
        The dimension of an xarray or NetCDF input that counts the samples. The others are the features.
    client, memory_limit, scratch : optional
        The Dask client (by default the current one, else threads), a worker's memory, a scratch folder.

    Attributes
    ----------
    mean_ : (d,)
    components_ : (q, d)
        Orthonormal rows. Like every attribute over the features, they are NaN where a feature is always
        missing, and maps after a fit on xarray.
    loadings_ : (d, q)
    explained_variance_, explained_variance_ratio_ : (q,)
        The model's variance along each component, with divisor n, and its share of the total.
    noise_variance_ : float for PPCA, (d,) for factor analysis
    posterior_covariance_ : (q, q)
        Of the latent vector, given a complete row.
    spectrum_ : array
        The covariance's eigenvalues: all of them after an exact fit, else the leading q.
    log_likelihood_, log_likelihoods_ : float, array
        Of the fitted table, per sample: at the end, and after each step of EM.
    converged_, n_iter_, residual_ : bool, int, float or None
        How the solver ended, and what it reached of what `tol` bounds.
    noise_floored_ : bool
    n_components_, n_samples_seen_, n_features_in_ : int
    """


class _LatentGaussian(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    _kind: ClassVar[str]

    def __init__(
        self,
        n_components: int | float | str = "evidence",
        *,
        solver: str = "auto",
        tol: float | None = None,
        max_iter: int = 1000,
        sample_dim: str | None = None,
        client: Client | None = None,
        memory_limit: str | int | None = None,
        scratch: Location | None = None,
    ) -> None:
        self.n_components, self.solver, self.tol, self.max_iter = n_components, solver, tol, max_iter
        self.sample_dim = sample_dim
        self.client, self.memory_limit, self.scratch = client, memory_limit, scratch

    def fit(self, X: Any, y: None = None, *, out: Location | None = None, overwrite: bool = False) -> Self:
        """Fit the model to a table of samples by features, in which NaN marks a gap.

        With `out`, the model is stored there, and an interrupted fit resumes from its checkpoints.
        """
        request, source = self._request(), open_table(X, sample_dim=self.sample_dim)
        return self._adopt(fit(source, request, out=out, overwrite=overwrite, **self._cluster))

    def partial_fit(self, X: Any, y: None = None) -> Self:
        """Add rows, with the result of one fit on all rows so far. Rows with gaps are refused.

        Until there are rows enough for the components, they are only remembered.
        """
        request = self._request()
        seen, features, batches = getattr(self, "_history", (None, None, []))
        source = open_for(X, features, self.sample_dim)
        features = features or Features.of(source)
        features.require_in(source, type(self).__name__)
        seen, batch = add_rows(source, seen, **self._cluster)
        try:
            return self._adopt(solve_summary(request, seen, features, [*batches, batch]))
        except TooFewSamplesError:
            if self.__sklearn_is_fitted__():
                raise
        self._history = seen, features, [*batches, batch]
        return self

    def transform(self, X: Any, *, out: Location | None = None) -> Any:
        """The posterior mean of each row's latent vector, (n, q).

        Like the methods below, it is lazy for a Dask array or a stored table, and labelled for xarray. With
        `out`, the result is streamed to a Zarr group there, and returned as read lazily from it.
        """
        return self._answer(X, ("latent",), out)[0]

    def posterior(self, X: Any, *, out: Location | None = None) -> tuple[Any, Any]:
        """The means (n, q) and covariances (n, q, q) of the latent vectors. Gaps widen a row's covariance."""
        means, covariances = self._answer(X, ("latent", "latent_covariance"), out)
        return means, covariances

    def score_samples(self, X: Any, *, out: Location | None = None) -> Any:
        """The log-likelihood of each row's observed entries, (n,)."""
        return self._answer(X, ("log_likelihood",), out)[0]

    def score(self, X: Any, y: None = None) -> float:
        """The mean log-likelihood of the rows."""
        return float(self.score_samples(X).mean())

    def reconstruct(self, X: Any, *, out: Location | None = None) -> Any:
        """Each row without its noise, `W E[x] + μ`, (n, d)."""
        return self._answer(X, ("reconstructed",), out)[0]

    def impute(self, X: Any, *, return_variance: bool = False, out: Location | None = None) -> Any:
        """The table with each gap filled by its conditional mean; features that were always missing stay so.

        With `return_variance`, also each entry's conditional variance, which is zero where it was observed.
        """
        results = self._answer(X, ("imputed", "variance") if return_variance else ("imputed",), out)
        return tuple(results) if return_variance else results[0]

    def inverse_transform(self, X: Any) -> Any:
        """`Wx + μ` for each row of latent vectors (n, q)."""
        return from_latent(self._fitted(), X)

    def sample(self, n_samples: int = 1, seed: int | np.random.Generator | None = None) -> Any:
        """Draw (n, d) new rows from the model, noise included."""
        model, random = self._fitted(), np.random.default_rng(seed)
        if not (isinstance(n_samples, int | np.integer) and n_samples >= 0):
            raise InputError(f"the number of samples must be a whole number, zero or more, not {n_samples!r}")
        gaussian = model.solution.gaussian
        width, count = gaussian.loadings.shape
        rows = gaussian.predict(random.standard_normal((n_samples, count)))
        rows += np.sqrt(gaussian.noise) * random.standard_normal((n_samples, width))
        return model.features.label(model.restore(rows), "sample")

    def save(self, store: Location, overwrite: bool = False) -> None:
        """Write the model to a path or URL, from which `distmmf.load` reads it."""
        write_store(store, stored.to_contents(self._fitted()), overwrite=overwrite)

    def summary(self) -> dict[str, Any]:
        """The fit in a few numbers, as `distmmf ppca --json` prints them."""
        return self._fitted().summary()

    @property
    def _cluster(self) -> dict[str, Any]:
        return {"client": self.client, "memory_limit": self.memory_limit, "scratch": self.scratch}

    def _request(self) -> Request:
        return Request(self._kind, self.n_components, self.solver, self.tol, self.max_iter)

    def _fitted(self) -> Model:
        if not self.__sklearn_is_fitted__():
            advice = "give partial_fit more rows" if hasattr(self, "_history") else "call fit first"
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet; {advice}")
        return self._model

    def _answer(self, table: Any, names: tuple[str, ...], out: Location | None) -> list[Any]:
        return answer(self._fitted(), table, names, self.sample_dim, out, **self._cluster)

    @single_threaded_blas()
    def _adopt(self, model: Model, warn: bool = True) -> Self:
        solution, features = model.solution, model.features
        gaussian, outcome = solution.gaussian, solution.outcome

        def over_features(values: np.ndarray, *dims: str) -> Any:
            return features.label(model.restore(values), *dims)

        self._model, self._history = model, (model.seen, features, model.batches)
        self.mean_ = over_features(gaussian.mean)
        self.components_ = over_features(solution.axes, features.component_dim)
        loadings = over_features(gaussian.loadings.T, features.component_dim)
        self.loadings_ = loadings.transpose(..., features.component_dim) if features.layout else loadings.T
        self.noise_variance_ = (
            float(gaussian.noise[0]) if model.request.isotropic else over_features(gaussian.noise)
        )
        self.explained_variance_ = solution.explained_variance
        self.explained_variance_ratio_ = solution.explained_variance_ratio
        self.posterior_covariance_, self.spectrum_ = gaussian.posterior_covariance, solution.spectrum
        self.log_likelihood_, self.log_likelihoods_ = outcome.log_likelihood, solution.log_likelihoods
        self.converged_, self.n_iter_, self.residual_ = outcome.converged, outcome.iterations, outcome.reached
        self.noise_floored_ = outcome.floored_features > 0
        self.n_components_ = self._n_features_out = len(solution.axes)
        self.n_samples_seen_, self.n_features_in_ = int(model.seen.samples), features.count
        if features.labels is not None and features.labels.dtype.kind == "U":
            self.feature_names_in_ = features.labels.astype(object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        for topic, caution in model.cautions().items() if warn else ():
            warnings.warn(caution, _WARNINGS[topic], stacklevel=4)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __sklearn_clone__(self) -> Self:
        # A client can be shared but not copied; `__getstate__` leaves it out of the copy.
        return BaseEstimator.__sklearn_clone__(copy(self)).set_params(client=self.client)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"client": None}


class PPCA(_LatentGaussian):
    __doc__ = "Probabilistic PCA: `y = Wx + μ + ε`, with one noise variance for all features." + _REFERENCE
    _kind = "ppca"


class FactorAnalysis(_LatentGaussian):
    __doc__ = "Factor analysis: `y = Wx + μ + ε`, with a noise variance for each feature." + _REFERENCE
    _kind = "factor_analysis"


def from_contents(contents: Contents) -> PPCA | FactorAnalysis:
    """The fitted estimator that a store holds."""
    model = stored.from_contents(contents)
    options = asdict(model.request)
    estimator = PPCA if options.pop("kind") == "ppca" else FactorAnalysis
    return estimator(**options)._adopt(model, warn=False)
