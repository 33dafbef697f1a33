"""`compress` keeps its promises, with the parts that suit the matrix."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import distmmf
from distmmf.compression import compressor
from distmmf.compression.basis import search_rule
from distmmf.compression.design import Designer
from tests.compression.matrices import (
    assert_honest,
    grid_laplacian,
    low_rank,
    noise,
    spatial_kernel,
    true_error,
    wide_kernel,
)

SMALL = {
    "spatial": spatial_kernel(300),
    "wide": wide_kernel(300),
    "indefinite": low_rank(300, 6, [1, -1] * 3) + spatial_kernel(300),
    "noise": noise(120),
}


@pytest.mark.parametrize("kind", SMALL)
@pytest.mark.parametrize("tolerance", [0.2, 1e-3, 1e-9])
def test_the_tolerance_is_met_and_used(kind, tolerance):
    c = distmmf.compress(SMALL[kind], tolerance=tolerance)
    assert_honest(c, SMALL[kind], tolerance)
    assert c.relative_error > 0.9 * tolerance


@pytest.mark.parametrize("kind", SMALL)
def test_the_budget_is_met_and_beats_eigenpairs_and_thresholding(kind):
    matrix, words = SMALL[kind], 16
    c = distmmf.compress(matrix, max_bytes=4 * words * len(matrix))
    assert 0.95 < c.nbytes / (4 * words * len(matrix)) <= 1
    assert_honest(c, matrix)
    by_eigenpairs = np.sort(np.linalg.eigvalsh(matrix) ** 2)[:-words].sum()
    by_entries = np.sort(matrix**2, axis=None)[: -words * len(matrix)].sum()
    assert c.relative_error < 0.5 * np.sqrt(min(by_eigenpairs, by_entries)) / np.linalg.norm(matrix)


@settings(max_examples=40)
@given(st.integers(1, 40), st.integers(0, 99), st.sampled_from([0.5, 1e-2, 1e-5]), st.integers(-280, 280))
def test_any_small_matrix_at_any_scale(size, seed, tolerance, power):
    random = np.random.default_rng(seed)
    entries = random.normal(size=(size, size)) ** 3 * (random.random((size, size)) < random.random())
    matrix = entries + entries.T + np.eye(size) * (seed % 2) + (seed % 3 == 0)
    c = distmmf.compress(matrix * 10.0**power, tolerance=tolerance)
    missed = np.linalg.norm(c.to_dense() / 10.0**power - matrix)
    assert missed <= tolerance * np.linalg.norm(matrix)
    assert missed == pytest.approx(c.relative_error * np.linalg.norm(matrix), rel=0.02, abs=1e-13)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_sketched_matrix_of_tiny_entries_compresses_as_well():
    matrix = spatial_kernel(2100).astype(np.float32)
    tiny = distmmf.compress(np.ldexp(matrix, -80), tolerance=1e-3)
    assert tiny.nbytes == pytest.approx(distmmf.compress(matrix, tolerance=1e-3).nbytes, rel=0.02)


def test_a_matrix_of_zeros():
    c = distmmf.compress(np.zeros((50, 50)))
    assert (c.relative_error, c.is_semidefinite, c.to_dense().any()) == (0, True, False)


def test_a_spatial_kernel_takes_rotations_and_no_eigenvectors():
    matrix = spatial_kernel(2100)
    c = distmmf.compress(matrix, tolerance=1e-6)
    assert_honest(c, matrix, 1e-6)
    assert c.rank == 0 < c.order
    assert c.nbytes < 2100 * 1000


def test_a_kernel_with_common_factors_takes_all_three_parts():
    matrix = (0.05 * low_rank(2100, 20) + spatial_kernel(2100)).astype(np.float32)
    c = distmmf.compress(matrix, tolerance=3e-3)
    assert_honest(c, matrix, 3e-3)
    assert min(c.rank, c.order, c.summary()["coupling_count"]) > 0


def test_a_correlation_becomes_its_thin_factor():
    table = np.random.default_rng(0).normal(size=(30, 1200))
    c = distmmf.compress(distmmf.correlation(table), tolerance=1e-3)
    assert_honest(c, np.corrcoef(table.T), 1e-3)
    assert (c.rank, c.order, c.is_semidefinite) == (29, 0, True)
    assert c.nbytes < table.size * 1.6


@pytest.mark.parametrize("size", [400, 1200])
def test_a_factor_model_is_separated_from_its_sparse_part(size):
    families = np.random.default_rng(0).permutation(size) // 4
    matrix = 0.02 * low_rank(size, 5) + (families[:, None] == families) + np.eye(size)
    c = distmmf.compress(matrix, tolerance=1e-3)
    assert_honest(c, matrix, 1e-3)
    assert c.nbytes < 25 * size


def test_it_is_separated_too_where_the_forecast_shows_few_couplings(monkeypatch):
    def hopeful(designer):
        return [design._replace(coupling_bytes=0.0) for design in shortlist(designer)]

    shortlist = Designer.shortlist
    monkeypatch.setattr(Designer, "shortlist", hopeful)
    test_a_factor_model_is_separated_from_its_sparse_part(1200)


def test_a_sparse_matrix_stays_sparse():
    matrix = grid_laplacian(40)
    c = distmmf.compress(matrix, tolerance=1e-3)
    assert_honest(c, matrix, 1e-3)
    assert (c.rank, c.order, c.couplings.nnz) == (0, 0, matrix.nnz)
    assert c.nbytes < 2 * matrix.nnz


def test_a_large_sparse_matrix_is_never_made_dense():
    size = 200_000
    matrix = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(size, size), format="csr")
    c = distmmf.compress(matrix, max_bytes="50kB", memory_limit="1GB")
    x = np.random.default_rng(0).normal(size=size)
    assert np.linalg.norm(c @ x - matrix @ x) < 1e-9 * np.linalg.norm(x)


@pytest.mark.parametrize("goal", [{"tolerance": 1e-4}, {"max_bytes": 40_000}])
def test_a_prediction_that_is_far_off_costs_only_time(monkeypatch, goal):
    matrix, shortlist = SMALL["spatial"], Designer.shortlist
    usual = distmmf.compress(matrix, **goal)

    def too_coarse(*arguments):
        return [each._replace(step=300 * each.step, floor=300 * each.floor) for each in shortlist(*arguments)]

    monkeypatch.setattr(Designer, "shortlist", too_coarse)
    c = distmmf.compress(matrix, **goal)
    assert c.nbytes == pytest.approx(usual.nbytes, rel=0.05)
    assert true_error(c, matrix) == pytest.approx(usual.relative_error, rel=0.15)


@pytest.mark.parametrize(
    ("dtype", "arguments", "message"),
    [
        (np.float32, {"tolerance": 1e-8}, r"precision.*float32.*1e-06 can be reached"),
        (np.float16, {"tolerance": 1e-4}, r"precision.*float16.*0.001 can be reached"),
        (np.float64, {"tolerance": 0}, r"precision.*1e-12 can be reached"),
        (np.float64, {"tolerance": 1}, "between 0 and 1"),
        (np.float64, {"tolerance": np.nan}, "between 0 and 1"),
        (np.float64, {"tolerance": 0.1, "max_bytes": 1000}, "not both"),
        (np.float64, {"max_bytes": -5}, "is a size"),
        (np.float64, {"max_bytes": "much"}, "not a size"),
        (np.float64, {"max_bytes": 50}, "too small.*bytes at any error"),
        (np.float64, {"max_bytes": 1000, "max_error": 1e-6}, "above the most allowed"),
    ],
)
def test_what_cannot_be_done_is_refused(dtype, arguments, message, tmp_path):
    with pytest.raises(distmmf.InputError, match=message):
        distmmf.compress(spatial_kernel(60).astype(dtype), tmp_path / "c.zarr", **arguments)
    assert not (tmp_path / "c.zarr" / "zarr.json").exists()


def test_a_tolerance_below_the_asymmetry_is_refused():
    matrix = spatial_kernel(60) + 1e-9 * np.random.default_rng(0).normal(size=(60, 60))
    with pytest.raises(distmmf.InputError, match="differs from its transpose"):
        distmmf.compress(matrix, tolerance=1e-10)


def test_a_matrix_that_does_not_compress_within_memory_names_a_tolerance_that_does():
    matrix, limit = noise(1600).astype(np.float32), "70MB"
    with pytest.raises(distmmf.TooLargeError, match="does not compress") as refusal:
        distmmf.compress(matrix, memory_limit=limit)
    reachable = float(str(refusal.value).partition("about ")[2].split()[0])
    assert_honest(distmmf.compress(matrix, tolerance=reachable, memory_limit=limit), matrix, reachable)


def test_couplings_that_overflow_memory_unforeseen(monkeypatch, caplog):
    monkeypatch.setattr(compressor, "BYTES_PER_CANDIDATE", 100_000)
    matrix = SMALL["noise"]
    with pytest.raises(distmmf.TooLargeError, match="does not compress"):
        distmmf.compress(matrix, memory_limit="200MB")
    assert_honest(distmmf.compress(matrix, max_bytes=20_000, memory_limit="200MB"), matrix)
    assert "well below max_bytes" in caplog.text


def test_no_more_couplings_are_kept_than_the_driver_can_round(monkeypatch):
    monkeypatch.setattr(compressor, "BYTES_PER_COUPLING", 160_000)
    c = distmmf.compress(SMALL["noise"], max_bytes=20_000, memory_limit="200MB")
    assert_honest(c, SMALL["noise"])
    assert 500 < c.summary()["coupling_count"] < 2500


def test_one_triangle_is_mirrored_on_request():
    matrix = spatial_kernel(80)
    with pytest.raises(distmmf.InputError, match="symmetr"):
        distmmf.compress(np.tril(matrix))
    assert_honest(distmmf.compress(np.tril(matrix), symmetrize=True), matrix, 0.01)


def test_labels_count_towards_the_budget(tmp_path):
    names = [f"a long name for row {row}" for row in range(300)]
    c = distmmf.compress(pd.DataFrame(SMALL["spatial"], names, names), tmp_path / "c.zarr", max_bytes=20_000)
    chunks = [
        path for path in (tmp_path / "c.zarr").rglob("*") if path.is_file() and path.name != "zarr.json"
    ]
    assert 19_000 < c.nbytes <= 20_000
    assert sum(path.stat().st_size for path in chunks) == pytest.approx(c.nbytes, abs=40)


def test_a_narrow_trunk_needs_fewer_couplings(monkeypatch):
    matrix = spatial_kernel(1000)
    narrow = distmmf.compress(matrix, tolerance=1e-3)
    monkeypatch.setattr(compressor, "search_rule", lambda order: replace(search_rule(order), may_widen=True))
    assert narrow.nbytes < 0.97 * distmmf.compress(matrix, tolerance=1e-3).nbytes
