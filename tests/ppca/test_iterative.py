import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

from distmmf import PPCA, FactorAnalysis
from distmmf.ppca.estimators import NoiseFloorWarning
from tests.ppca.truth import assert_is_the_svd_fit, table, with_gaps


@pytest.mark.parametrize(
    ("shape", "count"), [((900, 500), 3), ((900, 500), 8), ((200, 700), 5), ((90, 20), 19), ((90, 20), 0)]
)
def test_it_reaches_the_exact_fit_even_among_the_noise(shape, count):
    values = table(*shape)
    model = PPCA(count, solver="iterative").fit(values)
    assert model.converged_
    assert_is_the_svd_fit(model, values, rtol=1e-8, axes_atol=1e-4)
    assert model.log_likelihood_ == pytest.approx(model.score(values))


def test_the_reported_residual_is_the_true_one():
    values = table(600, 300)
    with pytest.warns(ConvergenceWarning, match="did NOT converge: lanczos stopped at"):
        model = PPCA(6, solver="iterative", max_iter=3).fit(values)
    images = model.components_ @ np.cov(values.T, bias=True)
    residuals = np.linalg.norm(images / model.explained_variance_[:, None] - model.components_, axis=1)
    assert (model.converged_, model.n_iter_) == (False, 3)
    assert model.residual_ == pytest.approx(residuals.max())


def test_more_components_than_the_rank():
    with pytest.warns(NoiseFloorWarning):
        model = PPCA(6, solver="iterative").fit(table(300, 200, noise=0))
    assert model.converged_
    np.testing.assert_allclose(model.components_ @ model.components_.T, np.eye(6), atol=1e-12)


def test_it_also_serves_fractions_gaps_and_factor_analysis():
    values = table(300, 80)
    assert PPCA(0.95, solver="iterative").fit(values).n_components_ == PPCA(0.95).fit(values).n_components_
    # Without a root, factor analysis is by variational Bayes, which is near the maximum of the likelihood.
    for estimator, rows, near in ((PPCA, with_gaps(values), 1e-4), (FactorAnalysis, values, 0.05)):
        iterative, exact = estimator(3, solver="iterative").fit(rows), estimator(3).fit(rows)
        assert iterative.log_likelihood_ == pytest.approx(exact.log_likelihood_, abs=near)
