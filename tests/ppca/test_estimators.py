import pickle

import dask.array
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from sklearn import datasets, decomposition
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import distmmf
from distmmf import PPCA, FactorAnalysis, InputError, open_table
from distmmf.ppca.estimators import NoiseFloorWarning
from distmmf.ppca.solvers import factors
from tests.ppca import truth
from tests.ppca.truth import assert_is_the_svd_fit, table, with_gaps

both = pytest.mark.parametrize("estimator", [PPCA, FactorAnalysis])


def cube():
    values = table(40, 20).reshape(40, 4, 5)
    values[:, 0, :2] = np.nan
    coords = {"time": pd.date_range("2020", periods=40), "lat": np.arange(4.0), "lon": list("abcde")}
    return xr.DataArray(values, coords, ("time", "lat", "lon"))


def forbid_computing(*_, **__):
    raise AssertionError("a lazy result was computed")


@both
def test_answers_for_new_rows_follow_the_formulas(estimator):
    model, rows = estimator(3).fit(table()), table()[:20] + 3
    full = truth.covariance(model)
    gain = np.linalg.solve(full, model.loadings_)
    latent = (rows - model.mean_) @ gain
    np.testing.assert_allclose(model.transform(rows), latent)
    np.testing.assert_allclose(model.posterior_covariance_, np.eye(3) - model.loadings_.T @ gain, atol=1e-12)
    np.testing.assert_allclose(model.score_samples(rows), truth.log_likelihoods(model.mean_, full, rows))
    np.testing.assert_allclose(model.reconstruct(rows), latent @ model.loadings_.T + model.mean_)
    np.testing.assert_allclose(model.inverse_transform(latent), model.reconstruct(rows))
    np.testing.assert_array_equal(estimator(3).fit_transform(table()), model.transform(table()))
    assert model.log_likelihood_ == pytest.approx(model.score(table()))


@both
def test_samples_have_the_models_moments(estimator):
    model = estimator(3).fit(table(noise=2))
    drawn = model.sample(100_000, seed=0)
    whitened = np.linalg.solve(np.linalg.cholesky(truth.covariance(model)), (drawn - model.mean_).T)
    np.testing.assert_allclose(whitened @ whitened.T / len(drawn), np.eye(12), atol=0.02)
    np.testing.assert_array_equal(model.sample(2, seed=1), model.sample(2, seed=1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits", "wide"])
def test_factor_analysis_is_at_least_as_likely_as_scikit_learns(name, count):
    values = table(25, 60) if name == "wide" else getattr(datasets, f"load_{name}")().data[:300]
    theirs = decomposition.FactorAnalysis(count, svd_method="lapack", tol=1e-4, max_iter=200).fit(values)
    ours = FactorAnalysis(count).fit(values)
    assert ours.score(values) >= max(theirs.score(values), PPCA(count).fit(values).score(values)) - 1e-6


@pytest.mark.parametrize("shape", [(900, 330), (330, 900)])
def test_factor_analysis_of_a_large_table_ends_where_dense_eigenvectors_do(shape, monkeypatch):
    values = table(*shape, noise=np.linspace(0.5, 2, shape[1]))
    with monkeypatch.context() as patch:
        patch.delattr(factors, "_leading")
        iterated = FactorAnalysis(3).fit(values)
    monkeypatch.setattr(factors, "_MOST_PASSES", 1)
    dense = FactorAnalysis(3).fit(values)
    np.testing.assert_allclose(iterated.noise_variance_, dense.noise_variance_, rtol=1e-5)
    assert iterated.log_likelihood_ == pytest.approx(dense.score(values), abs=1e-8)


def test_factor_analysis_finds_each_features_noise():
    noise = np.linspace(0.5, 2, 12)
    np.testing.assert_allclose(
        FactorAnalysis(3).fit(table(50_000, noise=noise)).noise_variance_, noise**2, rtol=0.1
    )


@pytest.mark.parametrize("seed", range(5))
def test_evidence_is_minkas(seed):
    values = np.random.default_rng(seed).standard_normal((80, 15)) * np.geomspace(3, 1, 15)
    assert PPCA("evidence").fit(values).n_components_ == decomposition.PCA("mle").fit(values).n_components_


@both
@pytest.mark.parametrize(("shape", "share"), [((400, 20), 0), ((400, 20), 0.2), ((60, 300), 0)])
def test_evidence_finds_the_rank(estimator, shape, share):
    assert estimator("evidence").fit(with_gaps(table(*shape, rank=5), share)).n_components_ == 5


@pytest.mark.parametrize("share", [0, 0.1])
@pytest.mark.parametrize("fraction", [0.3, 0.9, 0.995])
def test_a_fraction_takes_the_fewest_components_that_hold_it(fraction, share):
    rows = with_gaps(table(), share)
    model = PPCA(fraction).fit(rows)
    fewer = PPCA(model.n_components_ - 1).fit(rows)
    assert fewer.explained_variance_ratio_.sum() < fraction <= model.explained_variance_ratio_.sum()


def test_partial_fit_equals_one_fit_whatever_the_batches():
    values, model = table(), PPCA(4)
    for batch in np.split(values, [1, 3]):
        with pytest.raises(NotFittedError):
            model.transform(values)
        model.partial_fit(batch[:200])
    assert_is_the_svd_fit(model.partial_fit(values[203:299]).partial_fit(values[299:]), values)
    grown = FactorAnalysis(3).fit(values[:100]).partial_fit(values[100:])
    np.testing.assert_allclose(grown.loadings_, FactorAnalysis(3).fit(values).loadings_, atol=1e-5)


def test_partial_fit_is_refused_where_it_would_differ_and_loses_nothing():
    values, model = table(), PPCA(3).fit(table()[:200])
    lacks_a_feature = np.where(np.arange(12) == 3, np.nan, values)
    for rows in (with_gaps(values), lacks_a_feature):
        with pytest.raises(InputError, match="have gaps"):
            model.partial_fit(rows)
    assert_is_the_svd_fit(model.partial_fit(values[200:]), values)
    for unable in (PPCA(3).fit(with_gaps(values)), PPCA(3, solver="iterative").fit(values)):
        with pytest.raises(InputError, match="cannot be added exactly"):
            unable.partial_fit(values)


@both
def test_pipelines_and_cross_validation(estimator):
    values = table(150)
    search = GridSearchCV(estimator(), {"n_components": [1, 3, 8]}, cv=3).fit(with_gaps(values))
    assert search.best_params_ == {"n_components": 3}
    pipeline = make_pipeline(StandardScaler(), estimator(3), Ridge())
    assert cross_val_score(pipeline, with_gaps(values[:, 1:]), values[:, 0], cv=3).min() > 0.8
    frame = estimator(2).set_output(transform="pandas").fit_transform(pd.DataFrame(values).add_prefix("c"))
    assert list(frame) == [f"{estimator.__name__.lower()}{index}" for index in range(2)]


@both
@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_own_checks(estimator):
    check_estimator(estimator(1))


def test_a_client_is_shared_by_clones_and_left_out_of_pickles(client):
    model = PPCA(2, client=client)
    assert clone(model).client is client
    assert pickle.loads(pickle.dumps(model)).client is None
    assert model.client is client


def test_lazy_and_stored_tables_give_lazy_results(tmp_path):
    rows = with_gaps(table())
    model = PPCA(3).fit(rows)
    array = zarr.create_array(tmp_path, data=rows, chunks=(70, 5))
    for lazy in (dask.array.from_array(rows, (70, 5)), array, tmp_path):
        with dask.config.set(scheduler=forbid_computing):
            results = [*model.posterior(lazy), model.score_samples(lazy), model.impute(lazy)]
            results.append(model.inverse_transform(results[0]))
        expected = [
            *model.posterior(rows),
            model.score_samples(rows),
            model.impute(rows),
            model.reconstruct(rows),
        ]
        for result, values in zip(results, expected, strict=True):
            np.testing.assert_allclose(result.compute(), values, atol=1e-12)


def test_outputs_stream_to_zarr_and_replace_nothing(tmp_path):
    rows, out = with_gaps(table(50_000), 0.05), tmp_path / "out"
    model = PPCA(3).fit(rows)
    for _ in range(2):
        model.impute(rows, return_variance=True, out=out)
    (tmp_path / "notes.txt").write_text("mine")
    for place, reason in [(out, "already holds"), (tmp_path, "never overwritten")]:
        with pytest.raises(InputError, match=reason):
            model.transform(rows, out=place)
    group = zarr.open_group(out, mode="r")
    assert group["imputed"].nchunks > 1
    np.testing.assert_allclose(
        [group["imputed"][:], group["variance"][:]], model.impute(rows, return_variance=True)
    )
    np.testing.assert_allclose(model.project(rows, out=out, overwrite=True), model.project(rows))


@pytest.mark.parametrize("chunked", [False, True])
def test_a_cube_gives_maps(chunked, tmp_path):
    given = cube().transpose("lat", "time", "lon")
    given = given.chunk(time=15, lon=2) if chunked else given
    ocean = cube().values.reshape(40, 20)[:, 2:]
    model, flat = PPCA(3, sample_dim="time").fit(given), PPCA(3).fit(ocean)
    assert dict(model.components_.sizes) == {"component": 3, "lat": 4, "lon": 5}
    np.testing.assert_allclose(model.components_.values.reshape(3, 20)[:, 2:], flat.components_)
    xr.testing.assert_allclose(model.mean_, cube().mean("time"))
    xr.testing.assert_allclose(model.impute(given), given)
    xr.testing.assert_allclose(model.impute(given, out=tmp_path / "filled"), cube())
    latent = model.transform(given.transpose("lon", "lat", "time"))
    xr.testing.assert_allclose(
        latent,
        xr.DataArray(
            flat.transform(ocean), {"time": given.time, "component": range(3)}, ("time", "component")
        ),
    )
    xr.testing.assert_allclose(model.inverse_transform(latent), model.reconstruct(cube()))
    assert model.sample(2).dims == ("sample", "lat", "lon")
    assert model.score(given.assign_coords(lat=given.lat.astype(np.float32))) == model.score(given)
    with pytest.raises(InputError, match="coordinate 'lat' has other values"):
        model.transform(given.isel(lat=slice(None, None, -1)))


@both
@pytest.mark.parametrize("make", [table, cube, lambda: pd.DataFrame(with_gaps(table())).add_prefix("é")])
def test_models_save_and_load(estimator, make, tmp_path):
    model = estimator(3).fit(make())
    model.save(tmp_path / "model")
    loaded = distmmf.load(tmp_path / "model")
    assert (type(loaded), loaded.get_params(), loaded.summary()) == (
        estimator,
        model.get_params(),
        model.summary(),
    )
    assert type(loaded.components_) is type(model.components_)
    np.testing.assert_array_equal(loaded.impute(make()), model.impute(make()))
    np.testing.assert_array_equal(loaded.score_samples(make()), model.score_samples(make()))


def test_names_that_clash_with_the_stores_own_survive(tmp_path):
    awkward = cube().rename(lat="component", lon="a/b").assign_coords(mean=("component", np.arange(4)))
    model = PPCA(2).fit(awkward, out=tmp_path / "model")
    xr.testing.assert_identical(distmmf.load(tmp_path / "model").components_, model.components_)
    assert model.components_.dims == ("component_", "component", "a/b")


def spoiled(value):
    values = table()
    values[7, 3] = value
    return values


@both
@pytest.mark.parametrize(
    ("options", "values", "message"),
    [
        ({"n_components": 12}, table(), "at most 11 components"),
        ({"n_components": 5}, table(5), "at most 4 components"),
        ({"n_components": 1}, table(1), "1 sample"),
        ({"n_components": -1}, table(), "must be a count"),
        ({"n_components": 1.5}, table(), "must be a count"),
        ({"solver": "fast"}, table(), "solver must be"),
        ({"tol": np.nan}, table(), "tolerance must be"),
        ({"max_iter": 0}, table(), "limit on iterations"),
        ({}, spoiled(-np.inf), "infinite value at row 7, column 3"),
        ({}, open_table(spoiled(1e200), missing=()), "overflow"),
        ({}, np.full((9, 4), 0.1), "constant"),
        ({}, np.full((9, 4), np.nan), "0 feature"),
    ],
)
def test_bad_input_to_fit(estimator, options, values, message):
    with pytest.raises(InputError, match=message):
        estimator(**options).fit(values)


def test_bad_input_to_transform():
    frame = pd.DataFrame(table()).add_prefix("c")
    model = PPCA(3).fit(frame)
    for rows, message in [
        (table()[:, 1:], "11 features, but PPCA is expecting 12"),
        (frame.iloc[:, ::-1], "put them in its order"),
        (frame.rename(columns={"c4": "x"}), "column 4 .* is 'x'"),
        (spoiled(np.inf), "infinite value at row 7"),
        (open_table(spoiled(1e300), missing=()), "overflows"),
    ]:
        with pytest.raises(InputError, match=message):
            model.score_samples(rows)
    with pytest.raises(InputError, match=r"shape \(n, 3\)"):
        model.inverse_transform(np.ones((2, 4)))


@both
@pytest.mark.parametrize("count", [3, 6])
@pytest.mark.parametrize("scale", [1e-100, 1, 1e100])
def test_zero_noise_is_floored_and_reported(estimator, count, scale):
    values = table(noise=0) * scale
    with pytest.warns(NoiseFloorWarning):
        model = estimator(count).fit(values)
    assert model.noise_floored_
    rows = np.vstack([values, with_gaps(table(seed=1), 0.7) * scale])
    assert np.isfinite(model.score_samples(rows)).all()
    np.testing.assert_allclose(model.reconstruct(rows)[:300] / scale, values / scale, atol=1e-6)
