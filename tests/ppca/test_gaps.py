import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.stats import gamma, multivariate_normal, norm
from sklearn.exceptions import ConvergenceWarning

from distmmf import PPCA, FactorAnalysis
from distmmf.ppca.estimators import NoiseFloorWarning
from distmmf.ppca.gaussian import Gaussian
from distmmf.ppca.packed import unpack
from distmmf.ppca.solvers.variational import Problem, expect
from tests.ppca import truth
from tests.ppca.truth import smooth, table, under_clouds, with_gaps

both = pytest.mark.parametrize("estimator", [PPCA, FactorAnalysis])


def misses(model, rows, values):
    """The root mean square error of the fills, and the share of them within their 95% intervals."""
    filled, variances = model.impute(rows, return_variance=True)
    gaps = np.isnan(rows) & np.isfinite(filled)
    errors = (filled - values)[gaps]
    return np.sqrt(np.mean(errors**2)), np.mean(abs(errors) < 1.96 * np.sqrt(variances[gaps]))


@both
def test_a_well_observed_table_gives_the_maximum_of_the_likelihood(estimator):
    rows = with_gaps(table(2000, 6, rank=2, noise=1, seed=2), 0.1)
    model = estimator(2).fit(rows)
    groups = [
        (seen, rows[(~np.isnan(rows) == seen).all(axis=1)][:, seen])
        for seen in np.unique(~np.isnan(rows), axis=0)
    ]

    def cost(flat):
        mean, loadings, noise = flat[:6], flat[6:18].reshape(6, 2), np.exp(flat[18:])
        full = loadings @ loadings.T + noise * np.eye(6)
        return -sum(
            multivariate_normal(mean[seen], full[seen][:, seen]).logpdf(part).sum() for seen, part in groups
        )

    ours = np.r_[model.mean_, model.loadings_.ravel(), np.log(model.noise_variance_)]
    # A statistical error of one deviation in each parameter would cost a half for each.
    assert cost(ours) - minimize(cost, ours, options={"maxiter": 8}).fun < len(ours) / 4
    assert model.log_likelihood_ == pytest.approx(-cost(ours) / 2000, abs=1e-3)


@pytest.mark.parametrize("isotropic", [True, False])
def test_the_bound_is_what_sampling_from_the_posterior_gives(isotropic):
    rows, random, draws = with_gaps(table(12, 5, rank=2), 0.3), np.random.default_rng(0), 20_000
    seen, means = ~np.isnan(rows), np.nanmean(rows, axis=0)
    problem = Problem(2, isotropic, seen.sum(axis=0), means, np.ones(5), np.ones(5))
    belief, no_patterns = problem.start(Gaussian(means, random.standard_normal((5, 2)), np.ones(5))), seen[:0]
    for _ in range(3):
        belief = problem.update(belief, expect(rows, problem.model(belief, 1), no_patterns), expand=True)
    model = problem.model(belief, 1)

    def draw(centres, covariances):
        posteriors = list(map(multivariate_normal, centres, unpack(covariances)))
        values = np.array([each.rvs(draws, random) for each in posteriors])
        ratio = sum(each.entropy() for each in posteriors) + norm.logpdf(values).sum(axis=(0, 2))
        return values, ratio

    posterior = model.infer(rows)
    (latent, first), (standard, second) = (
        draw(posterior.means.T, posterior.covariances),
        draw(belief.means.T, belief.covariances),
    )
    parameters = standard @ belief.prior[:, :-1].T + belief.prior[:, -1]
    fitted = (
        np.einsum("nsk,dsk->snd", latent, parameters[..., :2]) + parameters[..., 2].T[:, None] + means.mean()
    )
    noise, total = model.noise[None], first + second
    if not isotropic:
        (shape, rate), halves = np.exp(belief.log_noise_prior), seen.sum(axis=0) / 2
        precisions = gamma(shape + halves, scale=1 / (model.noise * (shape + halves)))
        noise = 1 / precisions.rvs((draws, 5), random)
        total += precisions.entropy().sum() + gamma(shape, scale=1 / rate).logpdf(1 / noise).sum(axis=1)
    total += norm(fitted, np.sqrt(noise[:, None])).logpdf(rows)[:, seen].sum(axis=1)
    bound = problem.bound(belief, model, expect(rows, model, no_patterns))
    assert bound == pytest.approx(total.mean(), abs=4 * total.std() / np.sqrt(draws))


@both
@pytest.mark.parametrize("count", [1, 4, 7, "evidence", "held-out"])
def test_clouds_over_few_days_are_filled_safely(estimator, count):
    patterns = np.tensordot(np.random.default_rng(0).standard_normal((8, 2)), smooth((2, 40, 40), 8, 1), 1)
    values = (18 + smooth((1, 40, 40), 5, 2) + 0.6 * patterns + 0.3 * smooth((8, 40, 40), 3, 3)).reshape(
        8, -1
    )
    rows = under_clouds(values.reshape(8, 40, 40), 0.6).reshape(8, -1)
    assert (np.isfinite(rows).sum(axis=0) == 1).sum() > 50
    model = estimator(count).fit(rows)
    error, coverage = misses(model, rows, values)
    seen = np.isfinite(rows).any(axis=0)
    assert error < np.sqrt(
        np.mean((np.nanmean(rows[:, seen], axis=0) - values[:, seen])[np.isnan(rows[:, seen])] ** 2)
    )
    assert coverage > 0.8
    assert model.converged_
    assert model.n_iter_ < 100


@both
def test_the_fills_of_features_seen_once_are_as_uncertain_as_they_say(estimator):
    values = table(200, 150)
    rows = values.copy()
    rows[:, 50:][np.arange(200)[:, None] != np.arange(100)] = np.nan
    error, coverage = misses(estimator(3).fit(rows), rows, values)
    assert error < values[:, 50:].std()
    assert 0.9 < coverage < 0.99


@both
def test_one_gap_leaves_the_other_features_their_own_means(estimator):
    rows = np.random.default_rng(0).standard_normal((400, 6))
    rows[7, 0] = np.nan
    np.testing.assert_allclose(estimator(1).fit(rows).mean_[1:], rows[:, 1:].mean(axis=0), atol=1e-12)


def test_only_gaps_in_patches_discount_a_row():
    values = smooth((20, 40, 40), 3, 0)
    scattered, patchy = (
        PPCA(2).fit(each.reshape(20, -1)) for each in (with_gaps(values), under_clouds(values))
    )
    assert scattered._model.solution.gaussian.redundancy == 1
    assert patchy._model.solution.gaussian.redundancy > 10


def test_components_many_orders_apart_all_emerge():
    random = np.random.default_rng(0)
    values = random.standard_normal((60, 5)) * 10.0 ** -np.arange(5) @ random.standard_normal((5, 300))
    values += 1e-5 * random.standard_normal(values.shape)
    assert misses(PPCA().fit(with_gaps(values)), with_gaps(values), values)[0] < 1.2e-5


def test_components_that_the_data_do_not_support_are_reported(caplog):
    model = PPCA(6).fit(with_gaps(table()))
    assert model.summary()["supported_components"] in (3, 4)
    assert "of the 6 components" in caplog.text
    with pytest.warns(UserWarning, match="not 99.9%"):
        assert PPCA(0.999).fit(with_gaps(table(12, 200))).n_components_ < 6


@both
@pytest.mark.parametrize("share", [0, 0.2])
def test_held_out_entries_find_the_rank(estimator, share, caplog):
    caplog.set_level("INFO")
    assert estimator("held-out").fit(with_gaps(table(400, 30, rank=5), share)).n_components_ == 5
    assert "Trying 5 components" in caplog.text


def test_held_out_entries_see_through_noise_that_neighbours_share():
    patterns = np.tensordot(np.random.default_rng(0).standard_normal((60, 3)), smooth((3, 30, 30), 4, 1), 1)
    values = (patterns + 0.5 * smooth((60, 30, 30), 2, 2)).reshape(60, -1)
    assert PPCA("evidence").fit(values).n_components_ > 20
    assert PPCA("held-out").fit(values).n_components_ in (3, 4)


@pytest.mark.filterwarnings("ignore")
@given(
    st.sampled_from([PPCA, FactorAnalysis]),
    st.integers(0, 5),
    st.floats(0.05, 0.8),
    st.sampled_from([0, 1e-4, 1]),
    st.integers(0, 99),
)
@settings(max_examples=25)
def test_the_bound_never_falls_and_all_stays_finite(estimator, count, share, noise, seed):
    rows = with_gaps(table(40, 8, noise=noise, seed=seed), share, seed)
    model = estimator(count, max_iter=60).fit(rows)
    assert (np.diff(model.log_likelihoods_) >= 0).all()
    assert model.score(rows) == pytest.approx(model.log_likelihood_)
    for result in (*model.impute(rows, return_variance=True), *model.posterior(rows)):
        assert np.isfinite(result).all()


@both
def test_imputations_and_posteriors_are_the_gaussian_conditionals(estimator):
    rows = with_gaps(table(60, 9), 0.15)
    rows[5] = np.nan
    model = estimator(3).fit(table(60, 9))
    filled, variances = model.impute(rows, return_variance=True)
    means, covariances = model.posterior(rows)
    full, loadings = truth.covariance(model), model.loadings_
    assert 0 < np.isnan(rows).any(axis=1).sum() < len(rows)
    np.testing.assert_allclose(
        model.score_samples(rows), truth.log_likelihoods(model.mean_, full, rows), atol=1e-6
    )
    for index, (row, seen) in enumerate(zip(rows, ~np.isnan(rows), strict=True)):
        precision = np.linalg.inv(full[np.ix_(seen, seen)])
        pull, across = precision @ (row - model.mean_)[seen], full[:, seen]
        np.testing.assert_array_equal(filled[index, seen], row[seen])
        np.testing.assert_allclose(filled[index], model.mean_ + across @ pull, atol=1e-7)
        np.testing.assert_allclose(variances[index], np.diag(full - across @ precision @ across.T), atol=1e-7)
        np.testing.assert_allclose(means[index], loadings[seen].T @ pull, atol=1e-7)
        np.testing.assert_allclose(
            covariances[index], np.eye(3) - loadings[seen].T @ precision @ loadings[seen], atol=1e-7
        )


def test_imputation_variances_match_its_errors():
    values = table(4000, 20)
    rows = with_gaps(values)
    filled, variances = PPCA(3).fit(rows).impute(rows, return_variance=True)
    gaps = np.isnan(rows)
    assert np.mean((filled - values)[gaps] ** 2 / variances[gaps]) == pytest.approx(1, abs=0.05)


def test_small_noise_does_not_slow_the_fit():
    model = PPCA(3).fit(with_gaps(table(500, 30, noise=1e-3)))
    assert model.n_iter_ < 40
    assert model.noise_variance_ == pytest.approx(1e-6, rel=0.1)


def test_noise_free_rows_are_completed_exactly():
    values = table(200, 20, noise=0)
    with pytest.warns(NoiseFloorWarning):
        model = PPCA(3).fit(with_gaps(values))
    np.testing.assert_allclose(model.impute(with_gaps(values)), values, atol=1e-6)


def test_not_converging_is_said():
    with pytest.warns(ConvergenceWarning, match="did NOT converge: variational Bayes stopped"):
        model = PPCA(3, max_iter=3).fit(with_gaps(table()))
    assert not model.converged_


@both
@pytest.mark.parametrize("share", [0, 0.1])
def test_features_that_are_always_missing_are_masked_and_restored(estimator, share):
    ocean = with_gaps(table(), share)
    rows, land = np.insert(ocean, [0, 4], np.nan, axis=1), [0, 5]
    model, plain = estimator(3).fit(rows), estimator(3).fit(ocean)
    assert (model.summary()["method"] == "variational Bayes") == (share > 0)
    np.testing.assert_allclose(model.transform(rows), plain.transform(ocean), atol=1e-5)
    for restored, expected in [
        (model.components_, plain.components_),
        (model.impute(rows), plain.impute(ocean)),
    ]:
        assert np.isnan(restored[:, land]).all()
        np.testing.assert_allclose(np.delete(restored, land, axis=1), expected, atol=1e-5)


def test_a_feature_missing_from_whole_blocks_is_a_gap_not_a_mask():
    values = table(60_000, 12)
    rows = values.copy()
    rows[:45_000, 2] = np.nan
    model = PPCA(3).fit(rows)
    assert model.summary()["gaps"] == 45_000
    np.testing.assert_allclose(model.loadings_, PPCA(3).fit(values).loadings_, atol=0.02)
