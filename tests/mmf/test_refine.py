import networkx as nx
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import zarr

import distmmf
from distmmf.jobs.job import Job
from distmmf.jobs.scratch import Scratch
from distmmf.linalg.streaming import pass_in_memory
from distmmf.mmf import refinement
from distmmf.mmf.engine.random_matrix import SEARCHED, random_rows
from distmmf.mmf.refine.descent import Descent, exact_objective, refit_rotations
from distmmf.mmf.refine.residual import ScaledLevels, kept_part, missed_by_row
from distmmf.mmf.refine.sketched import SketchTiles
from distmmf.mmf.refine.turns import turned
from distmmf.mmf.refinement import refine
from distmmf.runtime import Runner
from distmmf.sources import open_matrix, open_table
from tests.mmf.random_mmf import (
    dense_basis,
    dense_truth,
    grid_laplacian,
    random_factorization,
    spatial_kernel,
    symmetric,
)

assert_close = np.testing.assert_allclose


def refined(f, matrix, sweeps=1, client=None, scratch=None):
    with Runner(client) as runner:
        job = Job(runner, Scratch(scratch), resumable=scratch is not None)
        return refine(f, open_matrix(matrix).prepare(job), None, job, sweeps)


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csc_array])
@pytest.mark.parametrize("order", [2, 3, 4, 7])
def test_the_gradient_matches_finite_differences(form, order):
    matrix = grid_laplacian(13).toarray() + np.diag(np.arange(169) / 50)
    f, _ = random_factorization(matrix, order)
    levels = ScaledLevels(np.array(f.tuples), np.array(f.rotations), len(matrix), 1.0)
    squares, gradient = missed_by_row(
        np.arange(169), form(matrix), levels, *kept_part(np.arange(169), form(matrix), levels), True
    )
    assert_close(squares.sum(), (f.relative_error * f.norm) ** 2)

    is_member = f.tuples >= 0
    turns = (
        np.random.default_rng(0).normal(size=f.rotations.shape) * is_member[:, None] * is_member[..., None]
    )
    turns = 1e-6 * (turns - turns.mT)
    ahead, behind = (
        dense_truth(matrix, f.tuples, f.rotations + sign * turns @ f.rotations)[0] for sign in (1, -1)
    )
    difference = (ahead.relative_error**2 - behind.relative_error**2) * f.norm**2 / 2
    assert_close(np.vdot(gradient, turns), difference, rtol=1e-5)


@pytest.mark.parametrize("form", [np.array, np.float32, scipy.sparse.csr_array])
@pytest.mark.parametrize("first_level", [None, 0, 60, 94])
def test_every_field_is_true_afterwards(form, first_level):
    matrix = np.float32(spatial_kernel(100)).astype(float)
    f, _ = random_factorization(matrix, 5, first_level=first_level)
    result = refined(f, form(matrix))
    truth, dense = dense_truth(matrix, result.tuples, result.rotations, first_level)
    assert result.relative_error < 0.95 * f.relative_error
    assert (result.tuples == f.tuples).all()
    assert_close(result.rotations @ result.rotations.mT, np.tile(np.eye(5), (95, 1, 1)), atol=1e-13)
    assert_close(result.rotations[f.tuples < 0], f.rotations[f.tuples < 0], atol=0)
    assert_close(result.to_dense(), dense, atol=1e-12)
    assert_close(result.relative_error, np.linalg.norm(matrix - dense) / np.linalg.norm(matrix))
    if first_level is not None:
        assert_close(result.trunk.matrix, truth.trunk.matrix, atol=1e-12)
        assert_close(result.level_errors[first_level:], truth.level_errors[first_level:], atol=1e-14)


@pytest.mark.parametrize("scale", [2.0**-498, 2.0**498])
def test_extreme_scales_refine_alike(scale):
    matrix = spatial_kernel(60)
    f, _ = random_factorization(matrix)
    scaled = f.replace(core=f.core * scale, wavelet_diagonal=f.wavelet_diagonal * scale, norm=f.norm * scale)
    plain, extreme = refined(f, matrix), refined(scaled, matrix * scale)
    assert_close(extreme.relative_error, plain.relative_error)
    assert_close(extreme.to_dense() / scale, dense_truth(matrix, f.tuples, extreme.rotations)[1], atol=1e-12)


def test_it_finds_an_exact_factorization_from_nearby():
    exact, matrix = random_factorization(symmetric(24, definite=False), order=3, core_size=4)
    is_member = exact.tuples >= 0
    turns = (
        np.random.default_rng(1).normal(size=exact.rotations.shape)
        * is_member[:, None]
        * is_member[..., None]
    )
    nearby = scipy.linalg.expm(1e-4 * (turns - turns.mT)) @ exact.rotations
    before = dense_truth(matrix, exact.tuples, nearby)[0].relative_error
    after = dense_truth(matrix, exact.tuples, refit_rotations(matrix, exact.tuples, nearby, 100))[
        0
    ].relative_error
    assert after < 1e-3 * before


def test_no_step_raises_the_error():
    matrix = symmetric(40, definite=False)
    f, _ = random_factorization(matrix, 6)
    descent = Descent(
        np.array(f.tuples),
        40,
        exact_objective(
            ScaledLevels(np.array(f.tuples), np.array(f.rotations), 40, 1.0), pass_in_memory(matrix)
        ),
    )
    state, errors = descent.start(np.array(f.rotations)), [f.relative_error]
    for _ in range(30):
        state = descent.advance(state, 1)
        errors.append(dense_truth(matrix, f.tuples, state["rotations"])[0].relative_error)
    assert (np.diff(errors) <= 0).all()
    assert errors[-1] < 0.9 * errors[0]


def test_workers_threads_and_a_resumed_job_agree_exactly(client, tmp_path, monkeypatch):
    matrix = spatial_kernel(300)
    stored = zarr.create_array(tmp_path / "matrix.zarr", data=matrix, chunks=(128, 128))
    f, _ = random_factorization(matrix, first_level=260)
    folder = str(tmp_path / "scratch")
    on_threads, on_workers = refined(f, stored), refined(f, stored, 1, client, folder)
    start = Descent.start  # Only the trunk's descent may start afresh.
    monkeypatch.setattr(Descent, "start", lambda *given: start(*given) if len(given[1]) < f.levels else None)
    resumed = refined(f, stored, 1, None, folder)
    assert on_threads.relative_error < 0.95 * f.relative_error
    for other in (on_workers, resumed):
        np.testing.assert_array_equal(other.rotations, on_threads.rotations)
        np.testing.assert_array_equal(other.core, on_threads.core)


@pytest.mark.parametrize("order", [2, 4, 7])
def test_the_gradient_on_a_sketch_matches_finite_differences(order):
    matrix, random = symmetric(50), random_rows(0, slice(0, 50))[:, SEARCHED]
    f, _ = random_factorization(matrix, order)
    y, wavelets = matrix @ random, f.tuples[:, 0]

    def missed(rotations):
        basis = dense_basis(f.tuples, rotations, 50)[wavelets]
        return 2 * np.square(basis @ y - f.wavelet_diagonal[:, None] * (basis @ random)).sum()

    with Runner() as runner:
        tiles = SketchTiles.read(open_table(y, missing=()), random, np.float64, runner)
        found = tiles.objective(np.array(f.tuples), f.wavelet_diagonal, f.core)(np.array(f.rotations), None)
    is_angle = (f.tuples >= 0)[:, np.triu_indices(order, 1)[1]]
    angles = 1e-6 * np.random.default_rng(0).normal(size=is_angle.shape) * is_angle
    difference = (missed(turned(f.rotations, angles)) - missed(turned(f.rotations, -angles))) / 2
    assert_close(np.vdot(found["gradient"], angles), difference, rtol=1e-5)
    assert 0.9 * missed(f.rotations) < found["error"][0] < missed(f.rotations)


def test_a_large_matrix_is_refined_from_its_sketch(client, tmp_path, monkeypatch):
    monkeypatch.setattr(refinement, "LEAST_COARSE_SIZE", 1000)
    matrix, passes, measure = np.float32(spatial_kernel(2100)), [], refinement.measure
    monkeypatch.setattr(
        refinement, "measure", lambda *given, **options: passes.append(1) or measure(*given, **options)
    )
    monkeypatch.setattr(refinement, "pass_under", None)
    plain, f = distmmf.factorize(matrix), distmmf.factorize(matrix, tmp_path / "out", refine=2, client=client)
    assert len(passes) == 1
    assert f.relative_error == pytest.approx(
        np.linalg.norm(matrix - f.to_dense()) / np.linalg.norm(matrix), rel=1e-3
    )
    assert f.relative_error < 0.9 * plain.relative_error
    assert (f.rotations[0] != plain.rotations[0]).any()


@pytest.mark.parametrize(
    "matrix",
    [np.zeros((9, 9)), np.ones((9, 9)), np.eye(9), np.ones((1, 1)), np.kron(symmetric(6), np.ones((2, 2)))],
)
def test_degenerate_matrices(matrix):
    result = distmmf.factorize(matrix, core_size=1, refine=2)
    missed = np.linalg.norm(matrix - result.to_dense())
    assert_close(missed, result.relative_error * result.norm, atol=1e-6)


def test_the_karate_club():
    laplacian = nx.normalized_laplacian_matrix(nx.karate_club_graph(), weight=None)
    f = distmmf.factorize(laplacian, order=8, core_size=8, refine=10)
    assert np.linalg.norm(laplacian.toarray() - f.to_dense()) <= 0.15
