import json

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import zarr
from scipy.sparse.linalg import aslinearoperator, cg

import distmmf
from distmmf import InputError, NotAccurateEnoughError
from tests.mmf.random_mmf import grid_laplacian, spatial_kernel, symmetric

assert_close = np.testing.assert_allclose


def residual(matrix, x, b, shift=0.0):
    return (np.linalg.norm(b - matrix @ x - shift * x, axis=0) / np.linalg.norm(b, axis=0)).max()


def cg_steps(matrix, preconditioner):
    steps = []
    b = np.random.default_rng(0).normal(size=matrix.shape[0])
    assert cg(matrix, b, rtol=1e-8, M=preconditioner, callback=steps.append)[1] == 0
    return len(steps)


@pytest.mark.parametrize("sparse", [True, False])
def test_the_preconditioner_beats_jacobi_on_a_badly_scaled_matrix(sparse):
    scale = scipy.sparse.diags_array(10 ** np.random.default_rng(0).uniform(-2, 2, 900))
    matrix = scale @ grid_laplacian(30) @ scale
    preconditioner = distmmf.preconditioner(matrix if sparse else matrix.toarray(), core_size=64)
    assert cg_steps(matrix, preconditioner) < 0.7 * cg_steps(
        matrix, scipy.sparse.diags_array(1 / matrix.diagonal())
    )


def test_the_preconditioner_of_a_shifted_kernel():
    kernel = spatial_kernel(600)
    shifted = kernel + 0.01 * np.eye(600)
    preconditioner = distmmf.preconditioner(kernel, shift=0.01, core_size=64)
    assert cg_steps(shifted, preconditioner) < 0.2 * cg_steps(shifted, None)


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
def test_streaming_on_workers(client, tmp_path, chunks):
    b = np.random.default_rng(0).normal(size=529)
    if chunks is None:
        source = matrix = grid_laplacian(23)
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


def test_the_command_matches_rows_by_label(run_cli, tmp_path):
    labels = list("abcdefgh")
    matrix, b = symmetric(8), pd.Series(np.arange(8) + 0.5, labels, name="load")
    pd.DataFrame(matrix, labels, labels).to_csv(tmp_path / "matrix.csv")
    b[::-1].to_csv(tmp_path / "b.csv")
    inputs = "solve", tmp_path / "matrix.csv", tmp_path / "b.csv"
    assert json.loads(run_cli(*inputs, tmp_path / "x.csv", "--shift", 1, "--json").stdout)["residual"] <= 1e-8
    x = pd.read_csv(tmp_path / "x.csv", index_col="label").load
    assert_close(x[labels], np.linalg.solve(matrix + np.eye(8), b))
    for name in ("matrix.csv", "b.csv"):
        assert "is the input" in run_cli(*inputs, tmp_path / name, "--overwrite", code=2).stderr


def test_the_command_on_plain_arrays(run_cli, tmp_path):
    scipy.io.mmwrite(tmp_path / "matrix.mtx", grid_laplacian(5))
    np.save(tmp_path / "b.npy", np.ones(25))
    run_cli("solve", tmp_path / "matrix.mtx", tmp_path / "b.npy", tmp_path / "x.npy")
    assert_close(grid_laplacian(5) @ np.load(tmp_path / "x.npy"), np.ones(25))


@pytest.mark.parametrize("top", ["", "0\n", "load\n"])
def test_the_size_settles_the_header_of_a_right_hand_side(run_cli, tmp_path, top):
    np.save(tmp_path / "matrix.npy", np.diag([1.0, 2, 4]))
    (tmp_path / "b.csv").write_text(top + "0\n-999\n6\n")
    run_cli("solve", tmp_path / "matrix.npy", tmp_path / "b.csv", tmp_path / "x.npy")
    assert_close(np.load(tmp_path / "x.npy").ravel(), [0, -499.5, 1.5], atol=1e-6)


def test_the_passes_of_a_solve_show_as_one_step(client, caplog):
    with caplog.at_level("DEBUG", "distmmf"):
        solution = distmmf.solve(grid_laplacian(6), np.ones(36), order=2, core_size=4, client=client)
    assert solution.steps > 3
    assert sum(message.startswith("Solving") for message in caplog.messages) == 1
