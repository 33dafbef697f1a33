"""Stores that earlier releases wrote must go on opening. They are never rewritten; a new format adds its own.

To add those of a new format N: python -m tests.operations.test_released_formats tests/operations/stores/format-N
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import distmmf
from distmmf.mmf.engine.random_matrix import random_rows

STORES = Path(__file__).parent / "stores"
each_format = pytest.mark.parametrize("folder", sorted(path.name for path in STORES.glob("format-*")))


def matrix(size):
    points = np.arange(size) * 0.618 % 1
    labels = [f"row {row}" for row in range(size)]
    return pd.DataFrame(np.exp(-3 * abs(points - points[:, None])), labels, labels)


def table():
    return np.sin(np.outer(np.arange(30), np.arange(1, 6)) ** 1.5) * np.arange(1, 6)


def smooth_table():
    return np.sin(np.arange(40)[:, None] + np.arange(6)) + 0.01 * np.cos(np.arange(240).reshape(40, 6) ** 2)


def with_gaps(values):
    return np.where(np.arange(values.size).reshape(values.shape) % 7 == 0, np.nan, values)


def true_error(f):
    truth = matrix(f.shape[0]).to_numpy()
    return np.linalg.norm(truth - f.to_dense()) / np.linalg.norm(truth)


@each_format
def test_a_factorization_opens(folder):
    f = distmmf.load(STORES / folder / "mmf.zarr")
    assert f.labels.tolist() == matrix(16).index.tolist()
    assert 0 < f.relative_error < 0.1
    assert f.relative_error == pytest.approx(true_error(f))


@each_format
def test_a_factorization_takes_new_rows(folder, out):
    shutil.copytree(STORES / folder / "mmf.zarr", out)
    f = distmmf.insert(out, matrix(18))
    assert f.shape == (18, 18)
    assert f.relative_error == pytest.approx(true_error(f))


@each_format
def test_a_model_opens(folder):
    model = distmmf.load(STORES / folder / "ppca.zarr")
    eigenvalues = np.linalg.eigvalsh(np.cov(table().T, ddof=0))[::-1]
    np.testing.assert_allclose(model.explained_variance_, eigenvalues[:2])
    np.testing.assert_allclose(model.noise_variance_, eigenvalues[2:].mean())


def test_the_kinds_that_format_2_adds_open():
    compressed = distmmf.load(STORES / "format-2/compressed.zarr")
    truth = matrix(60).to_numpy()
    assert np.linalg.norm(compressed.to_dense() - truth) < 1e-3 * np.linalg.norm(truth)
    assert compressed.labels.tolist() == matrix(60).index.tolist()
    filled = distmmf.load(STORES / "format-2/gaps.zarr").impute(with_gaps(smooth_table()))
    np.testing.assert_allclose(filled, smooth_table(), atol=0.1)


def test_a_kept_matrix_takes_a_strip_of_rows(out):
    shutil.copytree(STORES / "format-2/mmf.zarr", out)
    f = distmmf.insert(out, rows=matrix(18).iloc[16:])
    assert f.shape == (18, 18)
    assert f.relative_error == pytest.approx(true_error(f))


def test_the_random_matrix_of_a_stored_sketch_stays_the_same():
    """A store holds only its seed, and a store with such a sketch is too large to keep here."""
    rows = random_rows(7, np.array([0, 1, 10**6]))
    assert (rows @ np.arange(rows.shape[1])).tolist() == [517.0, 2069.5, 1086.5]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    distmmf.factorize(matrix(16), folder / "mmf.zarr", core_size=4, appendable=True)
    distmmf.compress(matrix(60), folder / "compressed.zarr", tolerance=1e-3)
    distmmf.PPCA(n_components=2).fit(table(), out=folder / "ppca.zarr")
    distmmf.PPCA(n_components=2, standardize=True).fit(with_gaps(smooth_table()), out=folder / "gaps.zarr")
