import pickle

import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.linalg import cg
from scipy.spatial.distance import cdist

import distmmf
from distmmf.answers import ladder
from tests.answers.matrices import points, smooth_kernel, wide_correlation, with_spectrum
from tests.mmf.random_mmf import grid_laplacian, spatial_kernel


def cg_steps(matrix, preconditioner):
    steps = []
    b = np.random.default_rng(5).normal(size=matrix.shape[0])
    cg(matrix, b, rtol=1e-8, maxiter=400, M=preconditioner, callback=steps.append)
    return len(steps)


def nystrom_inverse(matrix, shift, rank):
    columns = matrix[:, :rank]
    approximation = columns @ np.linalg.pinv(columns[:rank], hermitian=True, rtol=1e-10) @ columns.T
    return np.linalg.inv(approximation + shift * np.eye(len(matrix)))


@pytest.mark.parametrize(
    ("matrix", "shift"),
    [
        (lambda: spatial_kernel(520), 0.01),
        (lambda: smooth_kernel(520), 0.01),
        (lambda: wide_correlation(520, 40), 1),
        (lambda: wide_correlation(520, 100), 1e-3),
        (lambda: wide_correlation(520, 900), 0.01),
        (lambda: with_spectrum(np.repeat([1, 1e2], 260)), 1),
    ],
)
def test_it_never_takes_more_steps_than_a_simple_one(large, matrix, shift):
    matrix = matrix()
    shifted = matrix + shift * np.eye(len(matrix))
    found = distmmf.preconditioner(matrix, shift=shift)
    rivals = None, np.diag(1 / shifted.diagonal()), nystrom_inverse(matrix, shift, found.rank)
    assert cg_steps(shifted, found) <= min(cg_steps(shifted, rival) for rival in rivals)
    inverse = found @ np.eye(len(matrix))
    np.testing.assert_allclose(inverse, inverse.T, atol=1e-9 * np.abs(inverse).max())
    assert np.linalg.eigvalsh(inverse)[0] > 0


def badly_scaled(matrix):
    scale = scipy.sparse.diags_array(10 ** np.random.default_rng(0).uniform(-2, 2, matrix.shape[0]))
    return scale @ matrix @ scale


def test_without_room_for_a_factor_a_sparse_matrix_gets_an_incomplete_one(large):
    matrix = badly_scaled(grid_laplacian(20))
    found = distmmf.preconditioner(matrix)
    assert found.method == "incomplete Cholesky"
    assert cg_steps(matrix, found) < 0.4 * cg_steps(matrix, scipy.sparse.diags_array(1 / matrix.diagonal()))


def test_an_mmf_wins_on_an_indefinite_differential_operator(large, monkeypatch):
    monkeypatch.setattr(ladder, "_MMF_COST", 0)
    matrix, b = -badly_scaled(grid_laplacian(20)), np.ones(400)
    found = distmmf.preconditioner(matrix)
    assert found.method == "MMF"
    assert cg_steps(-matrix, found) < 0.5 * cg_steps(
        -matrix, scipy.sparse.diags_array(1 / -matrix.diagonal())
    )
    assert distmmf.solve(matrix, b, preconditioner=found, rtol=1e-6).method == "MMF"


def test_couplings_save_steps_where_they_are_worth_their_cost(large, monkeypatch):
    matrix, b = np.exp(-cdist(points(600, 3), points(600, 3))), np.ones(600)
    shifted, without = matrix + 1e-4 * np.eye(600), distmmf.preconditioner(matrix, shift=1e-4)
    monkeypatch.setattr(ladder, "_COUPLINGS_COST", 0)
    found = pickle.loads(pickle.dumps(distmmf.preconditioner(matrix, shift=1e-4)))
    assert without.method.endswith("neighbours")
    assert found.method.endswith("coupled MMF")
    assert cg_steps(shifted, found) < 0.75 * cg_steps(shifted, without)
    np.testing.assert_allclose(shifted @ distmmf.solve(matrix, b, 1e-4, preconditioner=found).x, b, atol=1e-6)
    estimate = distmmf.logdet(matrix, 1e-4, preconditioner=found)
    assert abs(estimate.value - np.linalg.slogdet(shifted)[1]) < 4 * estimate.standard_error


def test_checkpoints_of_another_shift_are_not_resumed(large, interrupt, tmp_path):
    matrix = smooth_kernel(300)
    interrupt(lambda: distmmf.preconditioner(matrix, shift=0.01, scratch=tmp_path), 8)
    assert any(path.is_file() for path in tmp_path.rglob("*"))
    resumed, fresh = (distmmf.preconditioner(matrix, shift=10, scratch=place) for place in (tmp_path, None))
    np.testing.assert_allclose(resumed @ matrix[0], fresh @ matrix[0])


def test_one_serves_solves_and_determinants_even_at_another_shift():
    matrix, b = spatial_kernel(200), np.ones(200)
    found = distmmf.preconditioner(matrix, shift=0.1)
    assert distmmf.solve(matrix, b, 0.1, preconditioner=found).steps == 1
    estimate = distmmf.logdet(matrix, 0.2, preconditioner=found)
    assert (
        abs(estimate.value - np.linalg.slogdet(matrix + 0.2 * np.eye(200))[1])
        < 4 * estimate.standard_error
        < 1
    )
