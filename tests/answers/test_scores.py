import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr

import distmmf
from distmmf import InputError
from distmmf.sources.sparse import SparseRows
from tests.mmf.random_mmf import grid_laplacian, random_factorization, spatial_kernel, symmetric

assert_close = np.testing.assert_allclose


def dense_leverage(matrix, rank):
    values, vectors = np.linalg.eigh(matrix)
    return (vectors[:, np.argsort(-abs(values))[:rank]] ** 2).sum(axis=1)


@pytest.mark.parametrize("chunks", [(128, 128), (32, 530)])
def test_both_scores_on_workers(client, tmp_path, chunks):
    matrix = spatial_kernel(530)
    f, dense = random_factorization(matrix)
    f.save(tmp_path / "f.zarr")
    stored = zarr.create_array(tmp_path / "matrix.zarr", data=matrix, chunks=chunks)
    scores = distmmf.scores(tmp_path / "f.zarr", stored, client=client)
    assert_close(scores, np.linalg.norm(matrix - dense, axis=1))
    assert_close(distmmf.leverage_scores(stored, 4, client=client), dense_leverage(matrix, 4), atol=1e-8)


def test_a_sparse_matrix_is_never_read_densely(monkeypatch):
    matrix = grid_laplacian(33) + scipy.sparse.diags_array(np.random.default_rng(0).pareto(2, 33**2))
    f, dense = random_factorization(matrix.toarray(), order=3)
    monkeypatch.setattr(SparseRows, "read", None)
    assert_close(distmmf.scores(f, matrix), np.linalg.norm(matrix.toarray() - dense, axis=1))
    assert_close(distmmf.leverage_scores(matrix, 5), dense_leverage(matrix.toarray(), 5), atol=1e-7)


def test_a_sparse_matrix_on_workers(client):
    matrix = grid_laplacian(40)
    f = distmmf.factorize(matrix, order=3)
    assert_close(
        distmmf.scores(f, matrix, client=client), np.linalg.norm(matrix - f.to_dense(), axis=1), atol=1e-12
    )


def test_a_derived_matrix():
    table = np.random.default_rng(0).normal(size=(200, 30))
    matrix = np.corrcoef(table.T)
    f, dense = random_factorization(matrix)
    assert_close(distmmf.scores(f, distmmf.correlation(table)), np.linalg.norm(matrix - dense, axis=1))


@pytest.mark.parametrize("scale", [1e-150, 1e150])
def test_extreme_scales(scale):
    matrix = symmetric(90, definite=False)
    f, dense = random_factorization(matrix)
    scaled = f.replace(core=f.core * scale, wavelet_diagonal=f.wavelet_diagonal * scale, norm=f.norm * scale)
    assert_close(distmmf.scores(scaled, matrix * scale) / scale, np.linalg.norm(matrix - dense, axis=1))
    assert_close(distmmf.leverage_scores(matrix * scale, 3), dense_leverage(matrix, 3), atol=1e-7)


@pytest.mark.parametrize("size", [5, 300])
def test_leverage_leaves_out_the_null_space(size):
    factor = np.random.default_rng(0).normal(size=(size, 2))
    assert_close(
        distmmf.leverage_scores(factor @ factor.T, 5), dense_leverage(factor @ factor.T, 2), atol=1e-9
    )
    assert not distmmf.leverage_scores(np.zeros((size, size)), 2).any()


def test_the_wrong_matrix_is_noticed(caplog):
    labels = list("abcdefgh")
    frame = pd.DataFrame(symmetric(8), labels, labels)
    f, _ = random_factorization(frame.to_numpy(), labels=labels)
    assert list(distmmf.scores(f, frame).index) == labels
    assert_close(distmmf.scores(f, np.tril(frame), symmetrize=True), distmmf.scores(f, frame))
    assert "not the matrix" not in caplog.text
    distmmf.scores(f, symmetric(8, seed=1))
    assert "not the matrix" in caplog.text
    for source, complaint in [
        (np.eye(9), "9 rows"),
        (frame.iloc[::-1, ::-1], "Row 0"),
        (np.tril(frame), "lower triangle"),
        (frame.mask(np.eye(8, dtype=bool)), "nan"),
    ]:
        with pytest.raises(InputError, match=f"(?i){complaint}"):
            distmmf.scores(f, source)


def test_picking_features():
    scores = pd.Series([1.0, 0.0, 6.0, 3.0], list("abcd"))
    assert list(distmmf.pick_features(scores, 3)) == ["c", "d", "a"]
    assert list(distmmf.pick_features(scores.to_numpy(), 1)) == [2]
    draws = np.array([distmmf.pick_features(scores, 4, sample=True, seed=seed) for seed in range(2000)])
    assert (draws[:, -1] == "b").all()
    assert_close([(draws[:, 0] == name).mean() for name in "acd"], [0.1, 0.6, 0.3], atol=0.03)
    with pytest.raises(InputError, match="1 to 4"):
        distmmf.pick_features(scores, 5)


def test_the_command(run_cli, tmp_path):
    labels = ["=cmd()", *"bcdefgh"]
    matrix = symmetric(8)
    pd.DataFrame(matrix, labels, labels).to_csv(tmp_path / "matrix.csv")
    f, dense = random_factorization(matrix, labels=labels)
    f.save(tmp_path / "f.zarr")
    arguments = "scores", tmp_path / "f.zarr", tmp_path / "matrix.csv", tmp_path / "scores.csv"
    summary = json.loads(
        run_cli(*arguments, "--leverage", 2, "--pick", 3, "--by", "leverage", "--json").stdout
    )
    table = pd.read_csv(tmp_path / "scores.csv")
    assert list(table.label) == ["'=cmd()", *"bcdefgh"]
    assert_close(table.mmf_score, np.linalg.norm(matrix - dense, axis=1))
    assert_close(table.leverage, dense_leverage(matrix, 2))
    assert summary["picked"] == [labels[row] for row in np.argsort(-table.leverage)[:3]]
    assert "--overwrite" in run_cli(*arguments, code=2).stderr


@pytest.mark.parametrize(("rank", "is_tied"), [(1, False), (2, True), (3, False)])
def test_leverage_warns_of_a_tie_at_its_rank(caplog, rank, is_tied):
    distmmf.leverage_scores(np.diag([9, 5, -5, *np.linspace(0, 1, 40)]), rank)
    assert ("equal in magnitude" in caplog.text) == is_tied


@pytest.mark.parametrize(("standard_error", "warns"), [(0.01, False), (0.0, True)])
def test_an_estimated_error_may_be_off_by_its_standard_error(caplog, standard_error, warns):
    matrix = spatial_kernel(200)
    f, _ = random_factorization(matrix)
    estimated = {"standard_error": standard_error * f.relative_error}
    distmmf.scores(f.replace(level_errors=1.03**2 * f.level_errors, info=estimated), matrix)
    assert ("not the matrix that was factorized" in caplog.text) == warns
