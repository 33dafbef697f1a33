import pickle

import dask
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.linalg import LinearOperator, eigsh

import distmmf
from distmmf import InputError
from tests.mmf.random_mmf import dense_basis, dense_truth, random_factorization, symmetric

assert_close = np.testing.assert_allclose


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.integers(1, 40), st.integers(2, 12), st.integers(1, 40), st.booleans(), st.integers(0, 99))
def test_every_operation_matches_the_dense_approximation(size, order, core_size, definite, seed):
    f, dense = random_factorization(symmetric(size, seed, definite), order, min(core_size, size), seed)
    basis = dense_basis(f.tuples, f.rotations, size)
    shifted = dense + 0.3 * np.eye(size)
    for shape in [(size,), (size, 1), (size, 0), (size, 70)]:
        x = np.random.default_rng(seed).normal(size=shape)
        assert_close(f @ x, dense @ x, atol=1e-11)
        assert_close(f.transform(x), basis @ x, atol=1e-12)
        assert_close(f.inverse_transform(x), basis.T @ x, atol=1e-12)
        assert_close(shifted @ f.solve(x, shift=0.3, check=False), x, atol=1e-8)
    assert_close(f.to_dense(), dense, atol=1e-11)
    assert_close(f.wavelets().toarray(), basis, atol=1e-12)
    assert_close(f.slogdet(0.3, check=False), np.linalg.slogdet(shifted), atol=1e-8)
    assert_close(np.sort(f.eigenvalues), np.linalg.eigvalsh(dense), atol=1e-11)
    assert_close(f.power(2, shift=0.3).to_dense(), shifted @ shifted, atol=1e-10)


def test_it_is_a_scipy_operator_for_any_kind_of_operand():
    f, dense = random_factorization(symmetric(30))
    x = np.arange(60).reshape(30, 2)
    assert isinstance(f, LinearOperator)
    assert_close(eigsh(f, 1, which="LA")[0], np.linalg.eigvalsh(dense)[-1])
    assert_close((2 * f.T + f @ f).matvec(x[:, 0]), (2 * dense + dense @ dense) @ x[:, 0])
    assert_close(x.T @ f, x.T @ dense)
    assert_close(f @ (x * (1 + 2j)), dense @ (x * (1 + 2j)))
    assert_close(f @ scipy.sparse.csr_array(x), dense @ x)
    assert_close(f @ np.asfortranarray(x, ">f4"), dense @ x)
    with pytest.raises(InputError, match="30 rows"):
        f.solve(np.ones(29))


def test_inverse_square_root_whitens():
    f, dense = random_factorization(symmetric(30))
    root = pickle.loads(pickle.dumps(f.power(-0.5))).to_dense()
    assert_close(root, root.T, atol=1e-14)
    assert_close(root @ dense @ root, np.eye(30), atol=1e-12)
    assert_close(f.logdet(), np.linalg.slogdet(dense)[1])


def test_indefinite_and_singular_approximations_are_named():
    indefinite, _ = random_factorization(symmetric(20, definite=False))
    for action in (indefinite.logdet, lambda: indefinite.power(0.5)):
        with pytest.raises(InputError, match="not positive definite"):
            action()
    singular, dense = random_factorization(np.ones((6, 6)), core_size=6)
    for action in (singular.logdet, singular.slogdet, lambda: singular.solve(np.ones(6))):
        with pytest.raises(InputError, match="singular: 5 of its 6"):
            action()
    assert_close(singular.power(0.5).to_dense(), dense / np.sqrt(6))
    assert_close(singular.solve(np.ones(6), shift=1), np.full(6, 1 / 7))


@pytest.mark.parametrize("scale", [1e-150, 1e150])
def test_extreme_scales(scale):
    f, dense = random_factorization(symmetric(20))
    scaled, _ = random_factorization(symmetric(20) * scale)
    assert_close(scaled.solve(np.ones(20)) * scale, np.linalg.solve(dense, np.ones(20)))
    assert_close(scaled.logdet(), f.logdet() + 20 * np.log(scale))


def test_pandas_operands_are_matched_by_label():
    labels = [f"row {i}" for i in range(12)]
    f, dense = random_factorization(symmetric(12), labels=labels)
    x = pd.Series(np.arange(12.0), labels)
    assert_close((f @ x[::-1])[labels], dense @ x.to_numpy())
    assert_close(f.solve(x[::-1].to_frame("b")).loc[labels, "b"], np.linalg.solve(dense, x))
    assert_close((f @ x[::-1].to_xarray()).sel(index=labels), dense @ x.to_numpy())
    with pytest.raises(InputError, match="row 3"):
        f @ x.rename({"row 3": "other"})


def test_truncation_equals_stopping_early():
    matrix = symmetric(40)
    f, _ = random_factorization(matrix, first_level=15)
    for core_size in (5, 12, 25):
        _, dense = dense_truth(matrix, f.tuples[: 40 - core_size], f.rotations[: 40 - core_size])
        truncated = f.truncate(core_size)
        assert_close(truncated.to_dense(), dense, atol=1e-12)
        assert_close(truncated.relative_error, np.linalg.norm(matrix - dense) / np.linalg.norm(matrix))
    for core_size in (4, 26):
        with pytest.raises(InputError, match="5 to 25"):
            f.truncate(core_size)


def test_lazy_reconstruction(tmp_path, client):
    f, dense = random_factorization(symmetric(100))
    assert_close(f.to_dask(rows=33).compute(scheduler="threads"), dense, atol=1e-12)
    with dask.config.set(scheduler=client):
        f.to_zarr(tmp_path / "dense.zarr")
    with pytest.raises(InputError, match="exists"):
        f.power(2).to_zarr(tmp_path / "dense.zarr")
    assert_close(zarr.open_array(tmp_path / "dense.zarr", mode="r")[:], dense, atol=1e-12)


def test_every_product_matches_labels():
    names = list("abcdefgh")
    frame = pd.DataFrame(np.cov(np.random.default_rng(0).random((8, 20))), names, names)
    x = frame["c"] + np.arange(8)
    for operator in (distmmf.factorize(frame, core_size=2), distmmf.preconditioner(frame)):
        expected = operator @ x.to_numpy()
        for product in (operator.dot, operator.matvec, operator.rmatvec):
            np.testing.assert_allclose(product(x[::-1])[names], expected)
        np.testing.assert_allclose(operator.matmat(x.to_frame()[::-1])["c"][names], expected)
