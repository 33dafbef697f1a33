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

STORES = Path(__file__).parent / "stores"
each_format = pytest.mark.parametrize("folder", sorted(path.name for path in STORES.glob("format-*")))


def matrix(size):
    points = np.arange(size) * 0.618 % 1
    labels = [f"row {row}" for row in range(size)]
    return pd.DataFrame(np.exp(-3 * abs(points - points[:, None])), labels, labels)


def table():
    return np.sin(np.outer(np.arange(30), np.arange(1, 6)) ** 1.5) * np.arange(1, 6)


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


if __name__ == "__main__":
    distmmf.factorize(matrix(16), Path(sys.argv[1], "mmf.zarr"), core_size=4)
    distmmf.PPCA(n_components=2).fit(table(), out=Path(sys.argv[1], "ppca.zarr"))
