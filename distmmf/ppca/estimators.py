"""PPCA and factor analysis as scikit-learn estimators."""

from __future__ import annotations

import warnings
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning, NotFittedError

from distmmf.errors import InputError
from distmmf.ppca import stored
from distmmf.ppca.append import add_rows, solve_summary
from distmmf.ppca.covariance import covariance
from distmmf.ppca.features import Features
from distmmf.ppca.fit import fit
from distmmf.ppca.held.ledger import Ledger
from distmmf.ppca.model import Model
from distmmf.ppca.outputs.tables import answer, from_latent, open_for
from distmmf.ppca.request import FitRequest
from distmmf.ppca.solvers.methods import TooFewSamplesError
from distmmf.runtime.native import single_threaded_blas
from distmmf.store import Contents, write_store
from distmmf.store.folder import Location

if TYPE_CHECKING:
    from distributed import Client


class NoiseFloorWarning(UserWarning):
    """A noise variance came out as next to zero, and is held above a floor."""


_WARNINGS = {"convergence": ConvergenceWarning, "noise": NoiseFloorWarning, "components": UserWarning}

_REFERENCE = """

    Parameters
    ----------
    n_components : int, float, "evidence" or "held-out"
        How many components; or the share of the variance that they must hold; or as many as the data support; or
        as many as best fill entries that were hidden.
    standardize : bool
        Divide each feature by its standard deviation.
    weights : array, Series, DataArray or "coslat", optional
        Multiply each feature by this. "coslat" is the square root of the cosine of the latitude.
    rotation : {"varimax", "promax"}, optional
    promax_power : float
        The higher, the more the components of promax may correlate.
    solver : {"auto", "exact", "iterative"}
        "auto" is exact unless both sides of the table are large. Gaps are always fitted by variational Bayes.
    tol : float, optional
        For the iterative solver, the relative residual of the eigenpairs (1e-7). For variational Bayes, the bound's
        gain per observed entry over four steps (1e-6). For factor analysis, the gradient (1e-8).
    max_iter : int
        The most passes, or iterations. Stopping short of `tol` gives a `ConvergenceWarning`.
    sample_dim : str, optional
        The dimension of an xarray or NetCDF input that counts the samples. The others are the features.
    client, memory_limit, scratch : optional
        The Dask client (by default the current one, else threads), a worker's memory, a scratch folder.

    Attributes
    ----------
    mean_ : (d,)
    scale_ : (d,)
        What `standardize` and `weights` multiply each feature by. The components, their variances and the spectrum
        are those of the scaled features; all else is in the table's units.
    components_ : (q, d)
        Unit rows, orthogonal unless rotated. Like every attribute over the features, they are NaN where a feature
        is always missing, and maps after a fit on xarray.
    loadings_ : (d, q)
    explained_variance_, explained_variance_ratio_ : (q,)
        The model's variance along each component, with divisor n, and its share of the total.
    noise_variance_ : float, or (d,) for factor analysis and with `standardize`
    latent_correlation_ : (q, q)
        The identity, except after promax.
    posterior_covariance_ : (q, q)
        Of the latent vector, given a complete row.
    spectrum_ : array
        The covariance's eigenvalues: all of them after an exact fit, else the leading q.
    log_likelihood_ : float
        Of the fitted table, per sample.
    log_likelihoods_ : array
        The lower bound on it after each step of variational Bayes, with the parameters integrated out.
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
        standardize: bool = False,
        weights: Any = None,
        rotation: str | None = None,
        promax_power: float = 4,
        solver: str = "auto",
        tol: float | None = None,
        max_iter: int = 1000,
        sample_dim: str | None = None,
        client: Client | None = None,
        memory_limit: str | int | None = None,
        scratch: Location | None = None,
    ) -> None:
        self.n_components, self.solver, self.tol, self.max_iter = n_components, solver, tol, max_iter
        self.standardize, self.weights, self.sample_dim = standardize, weights, sample_dim
        self.rotation, self.promax_power = rotation, promax_power
        self.client, self.memory_limit, self.scratch = client, memory_limit, scratch

    def fit(self, X: Any, y: None = None, *, out: Location | None = None, overwrite: bool = False) -> Self:
        """Fit the model to a table of samples by features, in which NaN marks a gap.

        With `out`, the model is stored there, and an interrupted fit resumes from its checkpoints.
        """
        request, source = self._request(), open_for(X, None, self.sample_dim)
        return self._adopt(fit(source, request, out=out, overwrite=overwrite, **self._cluster))

    def partial_fit(self, X: Any, y: None = None) -> Self:
        """Add rows, with the result of one fit on all rows so far. Rows with gaps are refused.

        Until there are rows enough for the components, they are only remembered.
        """
        request = self._request()
        seen, features, ledger = getattr(self, "_history", (None, None, Ledger()))
        source = open_for(X, features, self.sample_dim)
        features = features or Features.of(source)
        features.require_in(source, type(self).__name__)
        seen, ledger = add_rows(source, seen, ledger, **self._cluster)
        try:
            return self._adopt(solve_summary(request, seen, features, ledger))
        except TooFewSamplesError:
            if self.__sklearn_is_fitted__():
                raise
        self._history = seen, features, ledger
        return self

    def transform(self, X: Any, *, out: Location | None = None, overwrite: bool = False) -> Any:
        """The posterior mean of each row's latent vector, (n, q).

        Like the methods below, it is lazy for a Dask array or a stored table, and labelled for xarray. With
        `out`, the result is streamed to a Zarr group there, and returned as read lazily from it.
        """
        return self._answer(X, ("latent",), out, overwrite)[0]

    def project(self, X: Any, *, out: Location | None = None, overwrite: bool = False) -> Any:
        """The plain principal component scores, (n, q), of the rows with any gaps filled.

        Their variances are `explained_variance_`, whereas `transform` shrinks towards a variance of 1.
        """
        return self._answer(X, ("scores",), out, overwrite)[0]

    def posterior(self, X: Any, *, out: Location | None = None, overwrite: bool = False) -> tuple[Any, Any]:
        """The means (n, q) and covariances (n, q, q) of the latent vectors. Gaps widen a row's covariance."""
        means, covariances = self._answer(X, ("latent", "latent_covariance"), out, overwrite)
        return means, covariances

    def score_samples(self, X: Any, *, out: Location | None = None, overwrite: bool = False) -> Any:
        """The log-likelihood of each row's observed entries, (n,)."""
        return self._answer(X, ("log_likelihood",), out, overwrite)[0]

    def score(self, X: Any, y: None = None) -> float:
        """The mean log-likelihood of the rows."""
        return float(self.score_samples(X).mean())

    def reconstruct(self, X: Any, *, out: Location | None = None, overwrite: bool = False) -> Any:
        """Each row without its noise, `W E[x] + μ`, (n, d)."""
        return self._answer(X, ("reconstructed",), out, overwrite)[0]

    def impute(
        self, X: Any, *, return_variance: bool = False, out: Location | None = None, overwrite: bool = False
    ) -> Any:
        """The table with each gap filled by its conditional mean; features that were always missing stay so.

        With `return_variance`, also each entry's conditional variance, which is zero where it was observed.
        """
        results = self._answer(
            X, ("imputed", "variance") if return_variance else ("imputed",), out, overwrite
        )
        return tuple(results) if return_variance else results[0]

    def inverse_transform(self, X: Any) -> Any:
        """`Wx + μ` for each row of latent vectors (n, q)."""
        return from_latent(self._fitted(), X)

    def sample(self, n_samples: int = 1, seed: int | np.random.Generator | None = None) -> Any:
        """Draw (n, d) new rows from the model, noise included."""
        model, random = self._fitted(), np.random.default_rng(seed)
        if not (isinstance(n_samples, int | np.integer) and n_samples >= 0):
            raise InputError(f"the number of samples must be a whole number, zero or more, not {n_samples!r}")
        gaussian = model.solution.gaussian.predictive
        width, count = gaussian.loadings.shape
        rows = gaussian.predict(random.standard_normal((n_samples, count)))
        rows += np.sqrt(gaussian.noise) * random.standard_normal((n_samples, width))
        return model.features.label(model.restore(rows), None, "sample", in_units=True)

    def rotate(self, rotation: str | None = "varimax", promax_power: float = 4) -> Self:
        """A copy of the fitted model with another rotation, or with none. The table is not read."""
        model = self._fitted()
        request = replace(model.request, rotation=rotation, promax_power=promax_power)
        rotated = copy(self).set_params(rotation=rotation, promax_power=promax_power, client=self.client)
        return rotated._adopt(replace(model, request=request, known_rotation=None), warn=False)

    def get_covariance(self, as_operator: bool | None = None) -> Any:
        """The covariance of a new row, (d, d), in the table's units; NaN for features that were always missing.

        Above 4,096 features it is by default a SciPy `LinearOperator`, which takes no more memory than the model.
        """
        return covariance(self._fitted(), False, as_operator)

    def get_precision(self, as_operator: bool | None = None) -> Any:
        """The inverse of `get_covariance`, in the same form."""
        return covariance(self._fitted(), True, as_operator)

    def save(self, store: Location, overwrite: bool = False) -> None:
        """Write the model to a path or URL, from which `distmmf.load` reads it."""
        write_store(store, stored.to_contents(self._fitted()), overwrite=overwrite)

    def summary(self) -> dict[str, Any]:
        """The fit in a few numbers, as `distmmf ppca --json` prints them."""
        return self._fitted().summary()

    @property
    def _cluster(self) -> dict[str, Any]:
        return {"client": self.client, "memory_limit": self.memory_limit, "scratch": self.scratch}

    def _request(self) -> FitRequest:
        return FitRequest(
            self._kind, **{name: getattr(self, name) for name in FitRequest().options() if name != "kind"}
        )

    def _fitted(self) -> Model:
        if not self.__sklearn_is_fitted__():
            advice = "give partial_fit more rows" if hasattr(self, "_history") else "call fit first"
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet; {advice}")
        return self._model

    def _answer(self, table: Any, names: tuple[str, ...], out: Location | None, overwrite: bool) -> list[Any]:
        return answer(self._fitted(), table, names, self.sample_dim, out, overwrite, **self._cluster)

    @single_threaded_blas()
    def _adopt(self, model: Model, warn: bool = True) -> Self:
        solution, features = model.solution, model.features
        gaussian, outcome = solution.gaussian, solution.outcome

        components, along = model.components, features.component_dim

        def over_features(values: np.ndarray, name: str, *dims: str, in_units: bool = False) -> Any:
            return features.label(model.restore(values), name, *dims, in_units=in_units)

        self._model, self._history = model, (model.seen, features, model.ledger)
        self.mean_ = over_features(gaussian.mean, "mean", in_units=True)
        self.scale_ = over_features(solution.scale, "scale")
        self.components_ = over_features(components.axes, "components", along)
        loadings = over_features(components.loadings.T, "loadings", along)
        self.loadings_ = loadings.transpose(..., along) if features.layout else loadings.T
        is_shared = model.request.isotropic and not model.request.standardize
        self.noise_variance_ = (
            float(gaussian.noise[0]) if is_shared else over_features(gaussian.noise, "noise_variance")
        )
        self.explained_variance_ = components.variances
        self.explained_variance_ratio_ = components.variances / solution.total_variance
        self.latent_correlation_ = components.to_latent @ components.to_latent.T
        self.posterior_covariance_ = (
            components.to_latent @ gaussian.posterior_covariance @ components.to_latent.T
        )
        self.spectrum_ = solution.spectrum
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
    options = model.request.options()
    estimator = PPCA if options.pop("kind") == "ppca" else FactorAnalysis
    return estimator(**options)._adopt(model, warn=False)
