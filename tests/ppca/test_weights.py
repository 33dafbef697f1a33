"""Weights, standardizing, rotations and what else describes a model's components."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.optimize import minimize_scalar
from scipy.sparse.linalg import LinearOperator
from sklearn.decomposition import PCA

import distmmf
from distmmf import PPCA, FactorAnalysis, InputError
from distmmf.cli.commands.ppca import ppca
from distmmf.ppca import plan
from tests.ppca import truth
from tests.ppca.truth import table, with_gaps

both = pytest.mark.parametrize("estimator", [PPCA, FactorAnalysis])


def globe(samples=60):
    coords = {"time": pd.date_range("2020", periods=samples), "lat": np.linspace(90, -90, 7), "lon": range(7)}
    values = 280 + table(samples, 49).reshape(-1, 7, 7)
    return xr.DataArray(values, coords, ("time", "lat", "lon"), "sst", {"units": "K"})


def assert_same_but_for_signs(found, expected, atol=1e-7):
    signs = np.sign((found * expected).sum(axis=0))
    np.testing.assert_allclose(found, expected * signs, atol=atol)


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("route", ["rows", "wide", "columns", "iterative"])
def test_the_components_are_those_of_the_scaled_table(route, standardize, monkeypatch):
    if route == "columns":
        monkeypatch.setattr(plan, "_LARGEST_WIDE_ROOT_BYTES", 0)
    cube = globe(60 if route == "rows" else 30)
    options = {"solver": "iterative" if route == "iterative" else "auto", "tol": 1e-10}
    model = PPCA(3, weights="coslat", standardize=standardize, **options).fit(cube)
    anomalies = cube - cube.mean("time")
    scaled = anomalies * np.sqrt(np.cos(np.deg2rad(cube.lat))) / (cube.std("time") if standardize else 1)
    theirs, flat = PCA(3, svd_solver="full"), scaled.values.reshape(-1, 49)
    scores = theirs.fit_transform(flat)
    assert_same_but_for_signs(model.components_.values.reshape(3, -1).T, theirs.components_.T)
    assert_same_but_for_signs(model.project(cube).values, scores, atol=1e-6)
    np.testing.assert_allclose(model.explained_variance_ratio_, theirs.explained_variance_ratio_)
    assert model.score(cube) == pytest.approx(model.log_likelihood_)
    # The poles have no weight, yet their loadings are their covariances with the latent vectors, in kelvin.
    covariances = xr.dot(anomalies, model.transform(cube), dim="time") / len(cube)
    np.testing.assert_allclose(model.loadings_, covariances, atol=1e-5)


@both
@pytest.mark.parametrize("standardize", [False, True])
def test_gaps_and_weights_together(estimator, standardize):
    cube = globe(400)
    gappy = cube.copy(data=with_gaps(cube.values))
    model, complete = (
        estimator(3, weights="coslat", standardize=standardize).fit(each) for each in (gappy, cube)
    )
    np.testing.assert_allclose(model.components_, complete.components_, atol=0.02)
    np.testing.assert_allclose(model.explained_variance_, complete.explained_variance_, rtol=0.03)
    filled, variance = model.impute(gappy, return_variance=True)
    errors = (filled - cube).where(gappy.isnull())
    assert (errors.std(["time", "lon"]) < 0.4).all()
    assert (abs(errors) < 1.96 * np.sqrt(variance)).sum() / gappy.isnull().sum() > 0.88
    assert (filled.units, variance.units, model.mean_.units) == ("K", "(K)^2", "K")


def test_a_feature_counts_as_so_many_copies_as_its_weight_squared():
    rows, copies = with_gaps(table(500, 6, rank=2)), np.array([1, 2, 0, 1, 1, 1])
    weighted = PPCA(2, weights=np.sqrt(copies), tol=1e-10).fit(rows)
    repeated = PPCA(2, tol=1e-10).fit(rows.repeat(copies, axis=1))
    np.testing.assert_allclose(
        weighted.impute(rows).repeat(copies, axis=1), repeated.impute(rows.repeat(copies, axis=1)), atol=1e-3
    )


def test_weights_are_matched_by_their_labels(out):
    frame, weights = pd.DataFrame(table()).add_prefix("c"), np.arange(1.0, 13)
    expected = PPCA(3, weights=weights).fit(frame)
    named = pd.Series(weights, frame.columns)[::-1]
    PPCA(3, weights=named).fit(frame[:100]).save(out)
    np.testing.assert_allclose(distmmf.load(out).partial_fit(frame[100:]).components_, expected.components_)
    by_name, by_place = (PPCA(2, weights=each).fit(globe()) for each in (globe().lon + 1, [np.arange(1, 8)]))
    xr.testing.assert_identical(by_name.components_, by_place.components_)


@pytest.mark.parametrize(
    ("weights", "given", "message"),
    [
        ("coslat", table(), "needs one latitude"),
        ("area", globe(), "array or"),
        (np.ones(7), globe(), r"shape \(7,\)"),
        (globe().lat[::-1] ** 2, globe(), "'lat' has other values"),
        (globe(), globe(), "dimensions"),
        (-np.ones(12), table(), "negative"),
        (np.r_[np.nan, np.ones(11)], table(), "NaN for a weight"),
        (pd.Series({"c0": 1}), pd.DataFrame(table()).add_prefix("c"), "none for the feature 'c1'"),
    ],
)
def test_bad_weights(weights, given, message):
    with pytest.raises(InputError, match=message):
        PPCA(2, weights=weights).fit(given)


@pytest.mark.parametrize("name", ["w.npy", "w.nc", "w.csv"])
def test_the_command_takes_weights_from_a_file(name, tmp_path, out):
    cube = xr.DataArray(table(), {"site": list("abcdefghijkl")}, ("time", "site"), "level")
    weights = xr.DataArray(np.arange(1.0, 13), cube.site.coords, name="weight")
    cube.to_netcdf(tmp_path / "t.nc")
    np.save(tmp_path / "w.npy", weights)
    weights.to_netcdf(tmp_path / "w.nc")
    weights.to_series()[::-1].to_csv(tmp_path / "w.csv")
    options = (
        "-q",
        3,
        "--weights",
        tmp_path / name,
        "--standardize",
        "--rotation",
        "promax",
        "--scores",
        tmp_path / "s.npy",
    )
    ppca.main(list(map(str, (tmp_path / "t.nc", out, *options))), standalone_mode=False)
    expected = PPCA(3, weights=weights, standardize=True, rotation="promax").fit(cube)
    np.testing.assert_allclose(np.load(tmp_path / "s.npy"), expected.project(cube), atol=1e-9)


def test_features_without_weight_or_variance_have_no_say_in_a_rotation():
    more = np.c_[table(), table(seed=1), np.full(300, 0.1)]
    model = PPCA(3, weights=np.r_[np.ones(12), np.zeros(12), 1], rotation="varimax").fit(more)
    np.testing.assert_allclose(
        model.components_[:, :12], PPCA(3, rotation="varimax").fit(table()).components_, atol=1e-5
    )


def test_vanished_components_take_no_part_in_a_rotation():
    few, many = (PPCA(count, rotation="promax").fit(with_gaps(table(60, 8))) for count in (3, 6))
    np.testing.assert_allclose(many.components_[:3], few.components_, atol=0.01)


def test_varimax_finds_the_angle_of_the_simplest_loadings():
    plain = PPCA(2).fit(table())
    loadings, rotated = plain.components_.T * np.sqrt(plain.explained_variance_), plain.rotate("varimax")

    def simplicity(columns):
        return (columns**2 / (columns**2).sum(axis=1, keepdims=True)).var(axis=0).sum()

    def lack(angle):
        return -simplicity(loadings @ [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])

    found = simplicity(rotated.components_.T * np.sqrt(rotated.explained_variance_))
    assert found == pytest.approx(-minimize_scalar(lack, (0, 0.1)).fun)
    np.testing.assert_allclose(
        np.cov(rotated.project(table()).T, ddof=0), np.diag(rotated.explained_variance_), atol=1e-9
    )


@both
def test_promax_recovers_factors_that_correlate(estimator):
    random, groups = np.random.default_rng(0), np.eye(2).repeat([7, 5], axis=1)
    factors = random.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], 5000)
    model = estimator(2, rotation="promax").fit(factors @ groups + 0.3 * random.standard_normal((5000, 12)))
    np.testing.assert_allclose(model.loadings_, groups.T, atol=0.1)
    assert model.latent_correlation_[0, 1] == pytest.approx(0.5, abs=0.1)


@both
@pytest.mark.parametrize("rotation", ["varimax", "promax"])
def test_a_rotation_changes_no_fill_and_is_stored(estimator, rotation, out):
    cube = globe().copy(data=with_gaps(globe().values))
    plain = estimator(3, weights="coslat").fit(cube)
    plain.rotate(rotation).save(out)
    model = distmmf.load(out)
    xr.testing.assert_allclose(
        model.components_, estimator(3, weights="coslat", rotation=rotation).fit(cube).components_
    )
    xr.testing.assert_allclose(model.rotate(None).components_, plain.components_)
    xr.testing.assert_allclose(model.inverse_transform(model.transform(cube)), plain.reconstruct(cube))
    assert (model.components_.name, model.components_.component.values.tolist()) == ("components", [0, 1, 2])
    assert (np.diff(model.explained_variance_) < 0).all()
    scores, latent = model.project(cube), model.transform(cube)
    assert (xr.corr(scores, latent, "time") > 0.99).all()


@both
@pytest.mark.parametrize("share", [0, 0.2])
def test_the_covariance_is_that_by_which_rows_are_scored(estimator, share):
    rows = with_gaps(table(40), share)
    model = estimator(3, standardize=True, rotation="promax").fit(rows)
    covariance = model.get_covariance()
    np.testing.assert_allclose(
        model.score_samples(rows), truth.log_likelihoods(model.mean_, covariance, rows)
    )
    np.testing.assert_allclose(model.get_precision() @ covariance, np.eye(12), atol=1e-6)
    np.testing.assert_allclose(model.get_covariance(as_operator=True) @ np.eye(12), covariance)


def test_the_covariance_is_scikit_learns_but_for_the_divisor():
    ours, theirs = PPCA(3).fit(table()), PCA(3, svd_solver="full").fit(table())
    np.testing.assert_allclose(ours.get_covariance() * 300 / 299, theirs.get_covariance())
    np.testing.assert_allclose(ours.get_precision() * 299 / 300, theirs.get_precision())


def test_a_large_covariance_is_an_operator_that_passes_over_land():
    values, vector = table(10, 50_000), np.r_[np.nan, np.ones(49_999)]
    values[:, 0] = np.nan
    model = PPCA(2).fit(values)
    assert isinstance(model.get_covariance(), LinearOperator)
    np.testing.assert_allclose(model.get_precision() @ (model.get_covariance() @ vector), vector, rtol=1e-6)
