import numpy as np
import pytest
import scipy.sparse
import zarr

import distmmf
from distmmf import InputError, NotAccurateEnoughError
from tests.answers.matrices import dense, random_graph, smooth_kernel, with_spectrum
from tests.mmf.random_mmf import grid_laplacian, spatial_kernel


def truth(matrix, shift=0.0):
    return np.linalg.slogdet(dense(matrix) + shift * np.eye(matrix.shape[0]))[1]


def test_the_standard_error_is_honest(large, monkeypatch):
    monkeypatch.setattr(distmmf.linalg.products, "_DRIVER_NONZEROS", 10**6)
    scores = []
    for matrix, shift in ((spatial_kernel(260), 0.01), (random_graph(300, 6), 9)):
        exact = truth(matrix, shift)
        found = [distmmf.logdet(matrix, shift, standard_error=1, seed=seed) for seed in range(50)]
        assert all(0 < each.standard_error <= 1 for each in found)
        scores += [(each.value - exact) / each.standard_error for each in found]
    assert 0.89 <= np.mean(np.abs(scores) < 2) < 1
    assert 0.75 < np.std(scores) < 1.25


def test_a_smaller_error_takes_more_probes(large):
    matrix = smooth_kernel(300)
    loose, tight = (distmmf.logdet(matrix, 0.01, standard_error=error) for error in (3, 0.3))
    assert tight.probes > loose.probes
    assert tight.method == "low rank and neighbours"
    assert abs(float(tight) - truth(matrix, 0.01)) < 4 * tight.standard_error <= 1.2
    with pytest.raises(NotAccurateEnoughError, match=r"is -\d+.* with a standard error of"):
        distmmf.logdet(matrix, 0.01, standard_error=1e-9)


def test_exact_factors_have_no_error():
    table = np.random.default_rng(0).normal(size=(20, 300))
    covariance, grid = distmmf.covariance(table), grid_laplacian(40)
    for source, matrix in ((spatial_kernel(90),) * 2, (covariance, np.cov(table.T)), (grid, grid)):
        found = distmmf.logdet(source, 0.1)
        assert (found.value, found.standard_error) == (pytest.approx(truth(matrix, 0.1), rel=1e-11), 0)


def repeated_row():
    return spatial_kernel(300)[np.ix_(*[np.r_[np.arange(299), 7]] * 2)]


@pytest.mark.parametrize("route", ["small", "large"])
@pytest.mark.parametrize(
    "source",
    [
        lambda: with_spectrum(np.r_[-1e-3, np.linspace(1, 2, 299)]),
        lambda: np.diag(np.arange(300.0)),
        repeated_row,
        lambda: distmmf.covariance(np.random.default_rng(0).normal(size=(20, 300))),
        lambda: distmmf.laplacian(random_graph(300, 6)),
        lambda: scipy.sparse.csgraph.laplacian(random_graph(300, 20)),
    ],
)
def test_a_matrix_that_is_not_positive_definite_is_refused(request, route, source):
    if route == "large":
        request.getfixturevalue("large")
    with pytest.raises(InputError, match="not positive definite"):
        distmmf.logdet(source())


def test_too_few_steps_are_reported(large):
    with pytest.raises(NotAccurateEnoughError, match="after 2 steps"):
        distmmf.logdet(
            with_spectrum(np.geomspace(1, 1e4, 300)),
            max_steps=2,
            preconditioner=distmmf.preconditioner(np.eye(300)),
        )


def test_it_resumes_on_workers(large, interrupt, client, tmp_path):
    matrix = np.float32(smooth_kernel(520))
    stored = zarr.create_array(tmp_path / "matrix.zarr", data=matrix, chunks=(260, 260))
    options = {"shift": 0.01, "standard_error": 3, "scratch": tmp_path / "scratch"}
    unbroken = distmmf.logdet(stored, **options)
    assert abs(unbroken.value - truth(matrix, 0.01)) < 4 * unbroken.standard_error
    interrupt(lambda: distmmf.logdet(stored, **options), unbroken.passes - 1)
    resumed = distmmf.logdet(stored, **options, client=client)
    assert (resumed.value, resumed.passes) == (pytest.approx(unbroken.value, rel=1e-10), 2)
