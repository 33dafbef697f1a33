import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import distmmf
from distmmf.kernels.search.greedy import search_branch
from tests.engine.truth import assert_same_graph, assert_valid, indefinite, kernel, write_zarr


@settings(max_examples=60)
@given(
    size=st.integers(1, 60),
    order=st.integers(2, 32),
    core=st.integers(1, 70),
    kind=st.sampled_from(["kernel", "indefinite", "ties"]),
    seed=st.integers(0, 99),
)
def test_levels_are_orthogonal_and_nested_and_the_error_is_true(size, order, core, kind, seed):
    matrix = kernel(size, seed) if kind == "kernel" else indefinite(size, seed)
    matrix = np.round(matrix / 4) if kind == "ties" else matrix
    f = distmmf.factorize(matrix, order=order, core_size=core, seed=seed)
    assert f.tuples.shape == (max(size - core, 0), order)
    assert_valid(f, matrix)


@pytest.mark.parametrize(("order", "core", "dtype"), [(2, 1, "f8"), (4, 64, "f4"), (7, 600, "f8")])
def test_error_is_true_over_several_stages(order, core, dtype):
    matrix = kernel(1300).astype(dtype)
    f = distmmf.factorize(matrix, order=order, core_size=core)
    assert f.core_size == core
    assert_valid(f, matrix)


def test_error_is_true_under_a_dominant_diagonal_in_float32():
    matrix = (kernel(700) + 1e4 * np.eye(700)).astype("f4")
    assert_valid(distmmf.factorize(matrix), matrix, floor=0)


def test_a_kernel_beats_as_many_eigenvectors_as_take_the_same_storage():
    matrix = kernel(1300)
    f, values = distmmf.factorize(matrix, core_size=128), np.linalg.eigvalsh(matrix)
    assert f.relative_error < np.linalg.norm(values[: -f.stored_numbers // 1300]) / np.linalg.norm(values)


@pytest.mark.parametrize(("noise", "expected"), [(1.02, [0, 2]), (1.5, [0, 1])])
def test_a_standing_tuple_stands_unless_clearly_beaten(noise, expected):
    # Rows 1 and 2 are row 0 plus noise in columns outside the branch, row 2 with a little more or much more.
    rows = np.array([[10, 0, 0], [10, 0.1, 0], [10, 0, 0.1 * noise]])
    levels, _ = search_branch(np.zeros((3, 3)), rows @ rows.T, 1, 2, np.array([[0, 2], [1, 2]]), 0)
    assert sorted(levels.tuples[0]) == expected


def duplicates(distinct, size):
    rows = np.random.default_rng(1).permutation(np.arange(size) % distinct)
    return indefinite(distinct)[np.ix_(rows, rows)]


@pytest.mark.parametrize(
    ("matrix", "core"),
    [
        pytest.param(lambda: np.zeros((700, 700)), 1, id="zero"),
        pytest.param(lambda: np.full((1500, 1500), 3.0), 1, id="constant"),
        pytest.param(lambda: np.diag(np.arange(-400.0, 400)), 1, id="diagonal"),
        pytest.param(lambda: np.pad(indefinite(30), (300, 400)), 30, id="zero rows"),
        pytest.param(lambda: duplicates(7, 60), 7, id="few duplicates"),
        pytest.param(lambda: duplicates(40, 1400), 40, id="many duplicates"),
        pytest.param(lambda: duplicates(1100, 1500), 1100, id="scattered pairs"),
        pytest.param(lambda: np.array([[-2.0]]), 1, id="1x1"),
        pytest.param(lambda: np.array([[1.0, 2], [2, -1]]), 1, id="2x2"),
    ],
)
@pytest.mark.parametrize("order", [2, 5])
def test_exact_where_the_core_holds_the_distinct_rows(matrix, core, order):
    f = distmmf.factorize(matrix := matrix(), order=order, core_size=core)
    assert f.relative_error < 1e-6
    assert_valid(f, matrix)


@pytest.mark.parametrize(
    ("scale", "dtype"), [(2.0**500, "f8"), (2.0**-500, "f8"), (2.0**120, "f4"), (2.0**-100, "f4")]
)
def test_any_scale(scale, dtype):
    matrix = kernel(600).astype(dtype)
    f = distmmf.factorize(matrix * scale)
    assert f.relative_error == pytest.approx(distmmf.factorize(matrix).relative_error, rel=0.05)
    assert_valid(f, matrix * scale)


@pytest.mark.parametrize("tolerance", [0, 0.002, 0.03, 0.1])
def test_tolerance_is_met_and_used(tolerance):
    matrix = kernel(1500)
    f = distmmf.factorize(matrix, tolerance=tolerance)
    assert 0.9 * tolerance <= f.relative_error <= tolerance
    assert_valid(f, matrix)


def test_tolerance_beyond_memory_names_the_reachable_error():
    with pytest.raises(
        distmmf.TooLargeError, match=r"needs a core of about 1,\d+ rows.*relative error is 0\.\d+"
    ):
        distmmf.factorize(indefinite(1500), tolerance=0.01, memory_limit="40MB")


def test_same_graph_from_any_container_chunking_memory_and_cluster(tmp_path, client):
    matrix = kernel(1300).astype("f4")
    expected = distmmf.factorize(matrix)
    for source, options in [
        (write_zarr(tmp_path / "tiles", matrix, (100, 90), compressors=None), {"client": client}),
        (write_zarr(tmp_path / "rows", matrix, (7, 1300), zarr_format=2), {"memory_limit": "40MB"}),
        (zarr.open(write_zarr(tmp_path / "shards", matrix, (50, 50), shards=(650, 650))), {}),
        (da.from_array(matrix, 400), {"client": client}),
        (xr.DataArray(matrix, dims=("a", "b")), {}),
    ]:
        assert_same_graph(distmmf.factorize(source, **options), expected)


def test_the_seed_chooses_the_block():
    first, second = (distmmf.factorize(kernel(300), initial_size=150, seed=seed) for seed in (0, 1))
    assert not np.array_equal(first.tuples, second.tuples)


def test_store_holds_the_result_and_no_scratch(tmp_path):
    matrix = np.round(100 * kernel(600)).astype("i2")
    f = distmmf.factorize(write_zarr(tmp_path / "in", matrix), tmp_path / "out", scratch=tmp_path / "scratch")
    assert_same_graph(distmmf.load(tmp_path / "out"), f)
    assert_valid(distmmf.load(tmp_path / "out"), matrix)
    assert not [path for path in (tmp_path / "scratch").rglob("*") if path.is_file()]


def test_a_thin_factor_gives_what_the_stored_matrix_gives(client):
    random = np.random.default_rng(0)
    table = random.standard_normal((60, 8)) @ random.standard_normal((8, 1400)) + random.standard_normal(
        (60, 1400)
    )
    f = distmmf.factorize(distmmf.correlation(table))
    assert_valid(f, np.corrcoef(table.T))
    assert f.relative_error == pytest.approx(distmmf.factorize(np.corrcoef(table.T)).relative_error, rel=0.02)
    assert_same_graph(distmmf.factorize(distmmf.correlation(table), client=client), f)


@pytest.mark.parametrize(
    ("matrix", "flaw"),
    [(indefinite(200), "relative error of 0."), (kernel(12), "more than the 1.2 kB"), (kernel(200), None)],
)
def test_a_poor_result_points_to_compress(matrix, flaw, caplog):
    distmmf.factorize(matrix)
    assert [flaw in message for message in caplog.messages if "distmmf compress" in message] == [True] * bool(
        flaw
    )
