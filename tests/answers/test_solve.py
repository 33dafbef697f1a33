import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import zarr
from scipy.sparse.linalg import aslinearoperator

import distmmf
from distmmf import InputError, NotAccurateEnoughError
from tests.answers.matrices import dense, points, random_graph, smooth_kernel, with_spectrum
from tests.mmf.random_mmf import grid_laplacian, spatial_kernel, symmetric

assert_close = np.testing.assert_allclose


def residual(matrix, x, b, shift=0.0):
    return (np.linalg.norm(b - matrix @ x - shift * x, axis=0) / np.linalg.norm(b, axis=0)).max()


@pytest.mark.parametrize(
    "matrix",
    [
        symmetric(60),
        symmetric(60, definite=False),
        np.kron([[0, 1.0], [1, 0]], symmetric(30)),
        np.array([[-2.0]]),
        np.diag(10.0 ** np.arange(-20, 20)),
        1e150 * symmetric(60),
        1e-150 * symmetric(60),
        np.float32(symmetric(60)),
    ],
)
def test_the_true_system_is_solved(matrix):
    b = np.random.default_rng(0).normal(size=(len(matrix), 3)) * [1, 1e100, 1e-100]
    solution = distmmf.solve(matrix, b, core_size=8)
    assert solution.residual <= 1e-8
    assert_close(solution.residual, residual(matrix, solution.x, b), atol=1e-13)
    assert_close(solution, np.linalg.solve(matrix.astype(float), b), rtol=1e-3)


@pytest.mark.parametrize("chunks", [(128, 128), (32, 530), None])
def test_streaming_on_workers(large, client, tmp_path, chunks):
    b = np.random.default_rng(0).normal(size=529)
    if chunks is None:
        source = matrix = grid_laplacian(23) + 30 * scipy.sparse.eye_array(529)
    else:
        # Symmetric only within rounding, so that the transpose's solution would not pass.
        matrix = np.float32(spatial_kernel(529) * np.random.default_rng(0).normal(1, 1e-7, (529, 529)))
        source = zarr.create_array(tmp_path / "matrix.zarr", data=matrix, chunks=chunks)
    solution = distmmf.solve(source, b, shift=0.01, rtol=1e-11, client=client)
    assert residual(matrix, solution.x, b, 0.01) <= 1e-11


def test_a_derived_matrix():
    table, b = np.random.default_rng(0).normal(size=(20, 50)), np.ones(50)
    solution = distmmf.solve(distmmf.correlation(table), b, shift=0.1, core_size=16)
    assert residual(np.corrcoef(table.T), solution.x, b, 0.1) <= 1e-8


def test_singular_systems():
    path = scipy.sparse.csgraph.laplacian(scipy.sparse.eye_array(50, k=1) + scipy.sparse.eye_array(50, k=-1))
    balanced = np.arange(50) - 24.5
    assert residual(path, distmmf.solve(path, balanced).x, balanced) <= 1e-8
    for matrix in (path, np.zeros((50, 50))):
        with pytest.raises(NotAccurateEnoughError, match="singular"):
            distmmf.solve(matrix, balanced + 1, max_steps=200)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_tiny_singular_system_fails_for_its_own_reason(size):
    with pytest.raises(NotAccurateEnoughError, match="singular"):
        distmmf.solve(np.diag(np.arange(size)), np.ones(size), max_steps=50)


def test_a_given_preconditioner_and_zero_columns():
    matrix, b = symmetric(40), np.outer(np.ones(40), [0, 1])
    solution = distmmf.solve(matrix, b, preconditioner=aslinearoperator(np.linalg.inv(matrix)))
    assert solution.steps == 1
    assert_close(solution.x, np.linalg.solve(matrix, b))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"b": np.ones(5)}, "4 rows"),
        ({"b": [1, 2, np.nan, 4]}, "row 2"),
        ({"source": np.triu(np.ones((4, 4)))}, "not symmetric"),
        ({"shift": np.nan}, "shift"),
        ({"rtol": 0}, "rtol"),
    ],
)
def test_bad_input(changes, complaint):
    with pytest.raises(InputError, match=complaint):
        distmmf.solve(**{"source": np.eye(4), "b": np.ones(4)} | changes)


def test_the_passes_of_a_solve_show_as_one_step(large, caplog):
    with caplog.at_level("DEBUG", "distmmf"):
        solution = distmmf.solve(spatial_kernel(200), np.ones(200))
    assert solution.passes > solution.steps > 3
    assert sum(message.startswith(("Solving", "Multiplying")) for message in caplog.messages) == 1


@pytest.mark.parametrize(
    ("matrix", "method"),
    [
        (lambda: np.diag(np.arange(1.0, 601)) + 0.01, "diagonal"),
        (lambda: spatial_kernel(600), "neighbours"),
        (lambda: smooth_kernel(600), "low rank and neighbours"),
        (lambda: with_spectrum(np.r_[np.geomspace(1, 1e4, 40), np.zeros(560)]), "low rank"),
    ],
)
@pytest.mark.parametrize("columns", [1, 70])
def test_a_matrix_gets_the_preconditioner_that_suits_it(large, matrix, method, columns):
    matrix, b = matrix(), np.random.default_rng(0).normal(size=(600, columns))
    solution = distmmf.solve(matrix, b, 0.01)
    assert residual(matrix, solution.x, b, 0.01) <= 1e-8
    assert solution.steps <= 30
    assert columns > 1 or solution.method.startswith(method)


def test_an_indefinite_matrix_on_the_large_route(large):
    matrix, b = spatial_kernel(300) - with_spectrum(np.r_[100, 50, np.zeros(298)]), np.ones(300)
    assert np.linalg.eigvalsh(matrix)[1] < -10
    assert residual(matrix, distmmf.solve(matrix, b).x, b) <= 1e-8


def test_a_rival_that_finishes_first_takes_over(large):
    """Three distinct eigenvalues take three steps, but scaling by the diagonal spreads them."""
    matrix = with_spectrum(np.repeat([1, 1e2, 1e4], 50))
    b = np.random.default_rng(0).normal(size=(150, 2))
    for columns in (b[:, 0], b):
        solution = distmmf.solve(matrix, columns, rtol=1e-6)
        assert (solution.method, solution.steps) == ("none", 3)
        assert residual(matrix, solution.x, columns) <= 1e-6


@pytest.mark.parametrize("columns", [1, 2, 40])
def test_a_sparse_solve_is_never_behind_no_preconditioner(columns):
    matrix = scipy.sparse.block_diag([with_spectrum(np.repeat([1, 1e2, 1e4], 10))] * 20, "csr")
    b = np.random.default_rng(0).normal(size=(600, columns))
    solution = distmmf.solve(matrix, b, rtol=1e-6)
    assert (solution.method, solution.steps) == ("none", 3)
    assert residual(matrix, solution.x, b) <= 1e-6


@pytest.mark.parametrize("form", [scipy.sparse.csr_array, dense])
def test_an_easy_first_column_does_not_decide_the_race(large, form):
    """The constant vector is an eigenvector, which no preconditioner solves in one step. Jacobi's wins on the rest."""
    weights = random_graph(300, 20)
    scale = scipy.sparse.diags_array(np.geomspace(1, 300, 300))
    matrix = scipy.sparse.csgraph.laplacian(scale @ weights @ scale) + 100 * scipy.sparse.eye_array(300)
    b = np.c_[np.ones(300), np.random.default_rng(0).normal(size=300)]
    solution = distmmf.solve(form(matrix), b)
    jacobi = aslinearoperator(scipy.sparse.diags_array(1 / matrix.diagonal()))
    assert solution.steps <= distmmf.solve(matrix, b, preconditioner=jacobi).steps
    assert residual(matrix, solution.x, b) <= 1e-8


def test_a_sparse_system_is_factorized_only_when_that_pays():
    easy, hard = grid_laplacian(60) + 9 * scipy.sparse.eye_array(3600), grid_laplacian(60)
    for matrix, columns, method in ((easy, 1, "diagonal"), (hard, 1, "Cholesky"), (hard, 9, "Cholesky")):
        b = np.random.default_rng(0).normal(size=(3600, columns))
        solution = distmmf.solve(matrix, b)
        assert (solution.method, solution.steps == 1) == (method, method == "Cholesky")
        assert residual(matrix, solution.x, b) <= 1e-8


@pytest.mark.parametrize("shift", [1e-3, -0.5])
def test_a_thin_matrix_is_solved_through_its_factor(large, monkeypatch, shift):
    table = np.random.default_rng(0).normal(size=(60, 900)) * np.geomspace(1, 100, 60)[:, None]
    source, b = distmmf.correlation(table), np.random.default_rng(1).normal(size=900)
    monkeypatch.setattr(type(source), "read", None)
    solution = distmmf.solve(source, b, shift)
    assert residual(np.corrcoef(table.T), solution.x, b, shift) <= 1e-8
    assert shift < 0 or (solution.method, solution.steps) == ("thin factor", 1)


def test_many_right_hand_sides_in_little_memory(large):
    source, b = distmmf.kernel(points(300, 2), "matern"), np.random.default_rng(0).normal(size=(300, 90))
    solution = distmmf.solve(source, b, 0.1, memory_limit="5MB")
    assert residual(source.read(slice(None), slice(None)), solution.x, b, 0.1) <= 1e-8
    assert solution.passes > 2 * solution.steps


def test_an_interrupted_solve_resumes(large, interrupt, tmp_path):
    matrix, b = smooth_kernel(600), np.ones(600)
    unbroken = distmmf.solve(matrix, b, 0.01)
    interrupt(lambda: distmmf.solve(matrix, b, 0.01, scratch=tmp_path), unbroken.passes - 2)
    resumed = distmmf.solve(matrix, b, 0.01, scratch=tmp_path)
    assert (resumed.passes, resumed.steps) == (3, unbroken.steps)
    assert_close(resumed.x, unbroken.x, rtol=1e-9)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("labels", [None, range(6), range(1, 7)])
def test_a_pandas_operand_is_matched_by_its_index(labels):
    matrix, b = pd.DataFrame(symmetric(6), labels, labels), pd.Series([3.0, 1, 4, 2, 9, 5], labels)
    x = distmmf.solve(matrix, b.sort_values()).x
    assert_close(x[b.index], np.linalg.solve(matrix, b))


def test_a_plain_index_is_not_taken_for_other_labels():
    matrix = pd.DataFrame(symmetric(3), [2, 3, 1], [2, 3, 1])
    with pytest.raises(InputError, match="lacks the label '3'"):
        distmmf.solve(matrix, pd.Series([1.0, 2, 3]))


@pytest.mark.parametrize("is_sparse", [False, True])
def test_faults_in_a_large_matrix_are_named(large, is_sparse):
    matrix, form = spatial_kernel(150), scipy.sparse.csr_array if is_sparse else np.asarray
    with pytest.raises(InputError, match="lower triangle"):
        distmmf.solve(form(np.tril(matrix)), np.ones(150))
    if not is_sparse:
        mended = distmmf.solve(np.tril(matrix), np.ones(150), symmetrize=True)
        assert residual(matrix, mended.x, np.ones(150)) <= 1e-8
    matrix[140, 3] = np.nan
    with pytest.raises(InputError, match="nan at row 140, column 3"):
        distmmf.solve(form(matrix), np.ones(150))
