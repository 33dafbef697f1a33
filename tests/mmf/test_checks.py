"""Solves and determinants are refused where the approximation says nothing of the true ones."""

import re
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import distmmf
from distmmf import NotAccurateEnoughError
from distmmf.mmf.record import _with_confirmed_error
from tests.engine.truth import random_graph

POINTS = np.random.default_rng(0).random((500, 2))
SMOOTH = np.exp(-cdist(POINTS, POINTS, "sqeuclidean") / 0.02)
B = np.random.default_rng(1).standard_normal(500)


def true_residual(matrix, x, b, shift):
    return np.linalg.norm(matrix @ x + shift * x - b) / np.linalg.norm(b)


@pytest.mark.parametrize("scale", [1, 1e150, 1e-150])
def test_a_solve_is_refused_by_its_true_residual(scale):
    f = distmmf.factorize(SMOOTH * scale, core_size=32)
    with pytest.raises(NotAccurateEnoughError, match=r"distmmf\.solve.*check=False") as refusal:
        f.solve(B, shift=1e-3 * scale)
    residual = true_residual(SMOOTH, f.solve(B, shift=1e-3 * scale, check=False) * scale, B, 1e-3)
    stated = float(re.search(r"about (\S+) times", str(refusal.value))[1])
    assert residual > 3
    assert residual / 3 < stated < 3 * residual
    assert true_residual(SMOOTH, f.solve(B, shift=2 * scale) * scale, B, 2) < 0.5


def test_each_column_is_judged_by_its_own_norm():
    f = distmmf.factorize(SMOOTH, core_size=32)
    easy = f.inverse_transform(np.isin(np.arange(500), f.core_indices))
    easy = np.c_[f @ easy, np.zeros(500)]
    assert true_residual(SMOOTH, f.solve(easy, shift=1e-3), easy, 1e-3) < 0.5
    with pytest.raises(NotAccurateEnoughError):
        f.solve(np.c_[easy, 1e-9 * B], shift=1e-3)


def test_determinants_are_refused_where_they_are_far_off():
    f, eigenvalues = distmmf.factorize(SMOOTH, core_size=32), np.linalg.eigvalsh(SMOOTH)
    assert f.logdet(1e-4, check=False) - np.log(eigenvalues + 1e-4).sum() > 500
    for determinant in (f.logdet, f.slogdet):
        with pytest.raises(NotAccurateEnoughError, match=r"distmmf\.logdet.*check=False"):
            determinant(1e-4)
    assert f.logdet(2) == pytest.approx(np.log(eigenvalues + 2).sum(), rel=0.02)


def test_an_exact_factorization_passes_however_ill_conditioned():
    f = distmmf.factorize(SMOOTH.astype(np.float32), core_size=500)
    assert true_residual(SMOOTH.astype(np.float32), f.solve(B, shift=1e-9), B, 1e-9) < 1e-3


def test_results_of_the_papers_algorithm_and_without_products_are_checked():
    matrix = np.exp(-cdist(POINTS[:30], POINTS[:30], "sqeuclidean"))
    f = distmmf.incremental_mmf(matrix, order=2)
    for result in (f, f.replace(extras={})):
        assert true_residual(matrix, result.solve(B[:30], shift=5), B[:30], 5) < 0.5
        with pytest.raises(NotAccurateEnoughError):
            result.solve(B[:30])


def test_a_store_of_format_1_is_checked():
    f = distmmf.load(Path(__file__).parents[1] / "operations/stores/format-1/mmf.zarr")
    assert f.solve(np.ones(16)).shape == (16,)
    with pytest.raises(NotAccurateEnoughError, match="about"):
        f.solve(B[:16], shift=1e-6 - f.eigenvalues.min())


def test_a_sparse_results_stated_error_gives_way_to_random_products():
    graph = random_graph(400, 8)
    f, source = distmmf.factorize(graph, order=2), distmmf.open_matrix(graph)
    assert f.standard_error == 0
    mended = _with_confirmed_error(f.replace(level_errors=1.1 * f.level_errors), source, 0)
    assert mended.relative_error == pytest.approx(np.linalg.norm(graph - f.to_dense()) / f.norm, rel=0.015)
    assert mended.standard_error > 0
