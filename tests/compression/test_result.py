"""What can be done with a compressed matrix."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import zarr
from scipy import sparse

import distmmf
from distmmf.compression import approximation
from distmmf.compression.coding import decode, encode
from tests.compression.matrices import grid_laplacian, low_rank, spatial_kernel

SIZE = 300
NAMES = [f"row {row}" for row in range(SIZE)]


@pytest.fixture(scope="module")
def c():
    matrix = spatial_kernel(SIZE) + low_rank(SIZE, 5)
    return distmmf.compress(pd.DataFrame(matrix, NAMES, NAMES), tolerance=1e-3)


@pytest.fixture(scope="module")
def dense(c):
    """From the documented parts alone."""
    basis = c.transform(np.eye(SIZE))
    return (c.vectors * c.values) @ c.vectors.T + basis.T @ c.couplings @ basis


def test_products_agree_with_the_parts(c, dense):
    assert c.rank > 0 < c.order
    for shape in (SIZE,), (SIZE, 1), (SIZE, 11), (SIZE, 130), (SIZE, 0):
        x = np.random.default_rng(0).normal(size=shape)
        assert np.allclose(c @ x, dense @ x, rtol=0, atol=1e-10)
        assert np.allclose(c.inverse_transform(c.transform(x)), x)
    assert np.allclose(c.to_dense(), dense, rtol=0, atol=1e-12)


def test_operands_are_matched_by_label(c, dense):
    x = pd.Series(np.arange(SIZE), NAMES)
    pd.testing.assert_series_equal(c @ x[::-1], pd.Series(dense @ x, NAMES))


@pytest.mark.parametrize(
    "key",
    [
        np.s_[3, -1],
        np.s_[5],
        np.s_[10:200, 7],
        np.s_[::-7, 3:5],
        np.s_[..., [4, 4, 1]],
        np.s_[5:5, :],
        np.s_[np.arange(150), np.arange(150)[::-1]],
        np.ix_([9, 2, 2], [0, 299]),
        np.s_[np.arange(SIZE) % 50 == 0, :9],
    ],
)
def test_entries_are_numpys(c, dense, key):
    assert np.shape(c[key]) == np.shape(dense[key])
    assert np.allclose(c[key], dense[key], rtol=0, atol=1e-12)


@pytest.mark.parametrize("share", [0, np.inf])
def test_columns_are_the_same_from_all_couplings_and_from_those_that_they_meet(c, monkeypatch, share):
    monkeypatch.setattr(approximation, "_SPARSE_SHARE", share)
    np.testing.assert_allclose(c.to_dense(), c @ np.eye(c.shape[0]), atol=1e-12 * c.norm)


def test_entries_by_label(c, dense):
    assert np.allclose(c[["row 7", "row 100"], "row 3"], dense[[7, 100], 3])
    with pytest.raises(KeyError, match="row x"):
        c["row x", 0]
    with pytest.raises(IndexError):
        c[SIZE, 0]


def test_it_is_immutable(c):
    for copy in c, pickle.loads(pickle.dumps(c)):
        with pytest.raises(AttributeError, match="immutable"):
            copy.relative_error = 0
        with pytest.raises(ValueError, match="read-only"):
            copy.labels[0] = "other"
        copy.couplings.data[:] = copy.vectors[:] = 0
        assert copy[0, 0] == pytest.approx(c[0, 0]) != 0


def test_it_is_stored_and_written_out(c, dense, tmp_path):
    c.save(tmp_path / "c.zarr")
    loaded = distmmf.load(tmp_path / "c.zarr")
    assert (loaded.summary(), loaded.labels.tolist()) == (c.summary(), NAMES)
    assert np.array_equal(loaded.to_dense(), c.to_dense())
    c.to_zarr(tmp_path / "dense.zarr")
    assert np.allclose(zarr.open_array(tmp_path / "dense.zarr", mode="r")[:], dense)


def test_the_summary_accounts_for_every_byte(c):
    assert sum(c.summary()["bytes_by_part"].values()) == c.nbytes
    assert all(part in str(c) for part in ("low rank", "basis", "couplings", "labels", "semidefinite"))


@pytest.mark.parametrize(
    ("part", "which"), [("basis", 1), ("basis", 3), ("basis", 4), ("couplings", 0), ("couplings", 1)]
)
def test_indices_outside_the_matrix_are_refused(c, part, which):
    contents = c.to_contents()
    dimensions, coded = contents.arrays[part]
    lists = decode(coded)
    lists[which][-1] += 4 * SIZE
    with pytest.raises(distmmf.DamagedStoreError, match="no usable compressed matrix"):
        distmmf.Compressed.from_contents(
            replace(contents, arrays=contents.arrays | {part: (dimensions, encode(*lists))})
        )


def test_it_is_a_source(c, dense):
    b, shifted = np.random.default_rng(0).normal(size=SIZE), dense + np.eye(SIZE)
    assert np.allclose(distmmf.solve(c, b, shift=1).x, np.linalg.solve(shifted, b), atol=1e-6)
    assert np.allclose(distmmf.eigenpairs(c, 3).values, np.linalg.eigvalsh(dense)[:-4:-1])
    determinant = distmmf.logdet(c, shift=1)
    assert abs(determinant.value - np.linalg.slogdet(shifted)[1]) <= 4 * determinant.standard_error + 1e-6
    assert distmmf.factorize(c).labels.tolist() == NAMES


def test_answers_on_an_indefinite_result_are_right_or_refused():
    c = distmmf.compress(low_rank(SIZE, 280), tolerance=0.1)
    dense, b = c.to_dense() + 1e-3 * np.eye(SIZE), np.ones(SIZE)
    assert c.is_semidefinite is False
    assert np.linalg.eigvalsh(dense)[0] < 0
    with pytest.raises(distmmf.InputError, match="definite"):
        distmmf.logdet(c, shift=1e-3)
    assert np.allclose(dense @ distmmf.solve(c, b, shift=1e-3).x, b, atol=1e-5)


@pytest.mark.parametrize(("shift", "expected"), [(0.3, True), (-0.05, False)])
def test_semidefiniteness_of_a_large_matrix_without_a_dominant_diagonal(shift, expected):
    laplacian = grid_laplacian(36)
    c = distmmf.compress(laplacian @ laplacian + shift * sparse.eye_array(36 * 36), tolerance=1e-4)
    assert c.is_semidefinite is expected is bool(np.linalg.eigvalsh(c.to_dense())[0] > 0)
