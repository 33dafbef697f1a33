import dask.array
import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr
from scipy.sparse.csgraph import laplacian as scipy_laplacian
from scipy.spatial.distance import cdist, pdist
from sklearn.gaussian_process.kernels import RBF, Matern

import distmmf
from distmmf import InputError
from distmmf.sources.protocol import spans
from tests.sources.reading import in_job, whole

RNG = np.random.default_rng(0)


def computed(source, **options):
    """The matrix as the engine gets it."""

    def body(job):
        prepared = source.prepare(job)
        return np.hstack(job.runner.map("read", read_columns, spans(source.shape[1], 256), prepared))

    return in_job(body, **options)


def read_columns(columns, source):
    return source.read(slice(None), columns)


@pytest.mark.parametrize("shape", [(30, 600), (5000, 20), (700, 700), (2, 1)])
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 3e-6), ("f8", 1e-11)])
def test_covariance_and_correlation_with_a_large_mean(shape, dtype, tolerance):
    table = (RNG.standard_normal(shape) + 1e4).astype(dtype)
    for derive, truth in [(distmmf.covariance, np.cov), (distmmf.correlation, np.corrcoef)]:
        source, expected = derive(table), np.atleast_2d(truth(table.T.astype(float)))
        assert source.dtype == dtype
        np.testing.assert_allclose(computed(source), expected, atol=tolerance)
        np.testing.assert_allclose(
            source.read(slice(1, 9), slice(3, None)), expected[1:9, 3:], atol=tolerance
        )
        factor = whole(source.factor())
        np.testing.assert_allclose(factor @ factor.T, expected, atol=1e-11)


def test_blocks_add_up_over_strips_of_samples(tmp_path, monkeypatch):
    for module in ("staging", "derived.gram"):
        monkeypatch.setattr(f"distmmf.sources.{module}.BLOCK_BYTES", 2**14)
    table = RNG.standard_normal((900, 300)) + np.linspace(0, 50, 900)[:, None]
    source = distmmf.covariance(zarr.create_array(tmp_path / "a", data=table, chunks=(70, 110)), ddof=0)
    np.testing.assert_allclose(whole(source), np.cov(table.T, ddof=0), rtol=1e-12)


def test_gaps_are_named_or_filled_by_the_rule():
    frame = pd.DataFrame(RNG.standard_normal((40, 4)), columns=list("abcd"))
    frame.iloc[5:20, 1] = frame["d"] = np.nan
    with pytest.raises(InputError, match=r"gap at row 0, column 3 \('d'\).*--gaps mean"):
        computed(distmmf.covariance(frame))
    centred = (frame - frame.mean()).fillna(0) / np.sqrt((frame.count() - 1).clip(1))
    matrix = computed(distmmf.covariance(frame, gaps="mean"))
    np.testing.assert_allclose(matrix, centred.T @ centred, atol=1e-14)
    np.testing.assert_allclose(matrix.diagonal()[:3], frame.var()[:3])
    frame.iloc[7, 0] = np.inf
    with pytest.raises(InputError, match="inf at row 7"):
        computed(distmmf.correlation(frame, gaps="mean"))


def test_a_constant_column_is_named_or_zero():
    frame = pd.DataFrame({"a": RNG.random(30), "flat": 0.1, "b": RNG.random(30)})
    with pytest.raises(InputError, match=r"'flat'.* is constant"):
        computed(distmmf.correlation(frame))
    source = distmmf.correlation(frame, constant="zero")
    np.testing.assert_allclose(computed(source), frame.corr().fillna(0), atol=1e-14)
    assert source.row_labels.tolist() == source.column_labels.tolist() == ["a", "flat", "b"]


@pytest.mark.parametrize("coordinates", [1, 3, 40])
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 6e-7), ("f8", 1e-12)])
def test_radial_kernels_match_scikit_learn(coordinates, dtype, tolerance):
    points = (RNG.random((520, coordinates)) + 1000).astype(dtype)
    points[7] = points[300]
    centred = points.astype(float) - 1000
    for scale in (0.003, 0.7):
        for options, truth in [({}, RBF(scale))] + [
            ({"kind": "matern", "nu": n}, Matern(scale, nu=n)) for n in (0.5, 1.5, 2.5)
        ]:
            matrix = computed(distmmf.kernel(points, length_scale=scale, **options))
            np.testing.assert_allclose(matrix, truth(centred), atol=tolerance, rtol=0)
            assert matrix[7, 300] == matrix[7, 7] == 1


def test_the_default_length_scale_is_the_median_distance():
    points = RNG.random((200, 2))
    expected = RBF(np.median(pdist(points)))(points)
    np.testing.assert_allclose(computed(distmmf.kernel(points, dtype="f4")), expected, atol=1e-6)


def test_inner_product_kernels():
    points = RNG.standard_normal((60, 5))
    np.testing.assert_allclose(computed(distmmf.kernel(points, "linear")), points @ points.T, atol=1e-13)
    cosines = 1 - cdist(points, points, "cosine")
    np.testing.assert_allclose(computed(distmmf.kernel(points, "cosine")), cosines, atol=1e-13)
    points[4] = 0
    with pytest.raises(InputError, match=r"row 4 .* is zero"):
        computed(distmmf.kernel(points, "cosine"))
    points[9, 1] = np.nan
    with pytest.raises(InputError, match="gap at row 9, column 1"):
        computed(distmmf.kernel(points))


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "poly"},
        {"length_scale": 0},
        {"kind": "matern", "nu": 1},
        {"nu": 0.5},
        {"dtype": "i4"},
        {"kind": "linear", "length_scale": 1},
    ],
)
def test_bad_kernel_options(options):
    with pytest.raises(InputError):
        distmmf.kernel(np.eye(3), **options)


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("wrap", [np.asarray, sp.csc_array, nx.from_numpy_array])
def test_laplacian_with_loops_and_isolated_nodes(wrap, normalized):
    weights = sp.random_array((80, 80), density=0.02, rng=1).toarray()
    weights[:2] = weights[:, :2] = 0
    weights += weights.T + np.diag(np.arange(80) % 2)
    source = distmmf.laplacian(wrap(weights), normalized)
    assert source.is_sparse == (wrap is not np.asarray)
    np.testing.assert_allclose(computed(source), scipy_laplacian(weights, normalized), atol=1e-14)


def test_laplacian_of_untidy_sparse_entries():
    heads, tails = np.array([[0, 0, 1, 2, 3], [1, 1, 2, 3, 3]], np.int64)
    graph = sp.coo_array((np.array([100, 100, 5, 0, 9], np.int8), (heads, tails)), shape=(4, 4))
    rows = distmmf.laplacian(graph).read_sparse(slice(1, 4))
    assert rows.toarray().tolist() == [[-200, 205, -5, 0], [0, -5, 5, 0], [0, 0, 0, 0]]
    assert rows.nnz == 5


@pytest.mark.parametrize("wrap", [np.array, sp.csr_array])
def test_bad_graphs(wrap):
    with pytest.raises(InputError, match="weight -1 at row 0, column 1"):
        computed(distmmf.laplacian(wrap([[0, -1], [-1, 0]])))
    with pytest.raises(InputError, match="not symmetric"):
        computed(distmmf.laplacian(wrap([[0, 1], [3, 0]])))
    assert computed(distmmf.laplacian(wrap([[0, 1], [3, 0]]), symmetrize=True)).tolist() == [[2, -2], [-2, 2]]


def test_workers_compute_the_blocks(client):
    table = RNG.standard_normal((1900, 600))
    lazy = dask.array.from_array(table, (500, 600))
    np.testing.assert_allclose(
        computed(distmmf.correlation(table), client=client), np.corrcoef(table.T), atol=1e-12
    )
    np.testing.assert_allclose(
        computed(distmmf.covariance(lazy[:, :40]), client=client), np.cov(table.T[:40]), atol=1e-12
    )
    points = table[:600, :2]
    affinity = distmmf.laplacian(distmmf.kernel(points, length_scale=1))
    np.testing.assert_allclose(computed(affinity, client=client), scipy_laplacian(RBF(1)(points)), atol=1e-10)


@pytest.mark.parametrize("shape", [(400, 12), (40, 600)])
def test_pairwise_gaps_give_what_pandas_gives(shape):
    table = pd.DataFrame(1e4 + RNG.standard_normal(shape) + 3 * RNG.standard_normal((shape[0], 1)))
    table = table.mask(RNG.random(shape) < 0.2)
    np.testing.assert_allclose(computed(distmmf.correlation(table, gaps="pairwise")), table.corr(), atol=1e-9)
    np.testing.assert_allclose(computed(distmmf.covariance(table, gaps="pairwise")), table.cov(), atol=1e-9)


def test_pairs_without_a_value_are_refused_by_name_or_zero():
    table = pd.DataFrame(RNG.standard_normal((40, 4)), columns=list("abcd")).assign(d=1.0)
    table.loc[:19, "a"] = table.loc[20:, "b"] = np.nan
    with pytest.raises(InputError, match=r"--gaps pairwise.*--gaps mean"):
        computed(distmmf.correlation(table))
    with pytest.raises(InputError, match=r"'a'.*'b'.* 0 samples.*--undefined zero"):
        computed(distmmf.covariance(table, gaps="pairwise"))
    found = computed(distmmf.correlation(table, gaps="pairwise", constant="zero", undefined="zero"))
    np.testing.assert_allclose(found, table.corr().fillna(0), atol=1e-12)
    found = computed(distmmf.correlation(table[["c", "d"]], gaps="pairwise", constant="zero"))
    np.testing.assert_allclose(found, [[1, 0], [0, 0]])


@pytest.mark.parametrize("wrap", [np.asarray, sp.csr_array])
def test_diffusion_is_a_power_of_the_lazy_walk(wrap):
    weights = nx.to_numpy_array(nx.gnm_random_graph(70, 90, seed=0))
    expected = np.linalg.matrix_power(np.eye(70) - scipy_laplacian(weights, True) / 2, 5)
    source = distmmf.diffusion(wrap(weights), 5)
    np.testing.assert_allclose(computed(source), expected, atol=1e-14)
    np.testing.assert_allclose(source.read(slice(3, 60), slice(20, 30)), expected[3:60, 20:30], atol=1e-14)
    x = RNG.standard_normal((70, 3))
    np.testing.assert_allclose(distmmf.multiply(source, x), expected @ x, atol=1e-14)


def test_answers_about_a_diffusion_need_only_its_products(monkeypatch):
    graph = nx.to_scipy_sparse_array(nx.gnm_random_graph(2100, 9000, seed=0))
    source, b = distmmf.diffusion(graph, 4), np.ones(2100)
    monkeypatch.setattr(type(source), "read", None)
    walk = sp.eye_array(2100) - scipy_laplacian(graph, True) / 2
    values, vectors = distmmf.eigenpairs(source, 2)
    np.testing.assert_allclose(walk @ vectors, vectors * values**0.25, atol=1e-5)
    x = distmmf.solve(source, b, 0.5).x
    np.testing.assert_allclose(walk @ (walk @ (walk @ (walk @ x))) + x / 2, b, rtol=1e-6)


@pytest.mark.parametrize("kind", ["rbf", "matern", "cosine", "linear"])
def test_a_kernel_at_new_points_matches_their_coordinates_by_name(kind):
    points = pd.DataFrame(RNG.standard_normal((80, 3)), columns=list("xyz"))
    new = points.iloc[[50, 7, 20]][["z", "x", "y"]]
    source = distmmf.kernel(points, kind, new_points=new)
    found = in_job(lambda job: whole(source.prepare(job)))
    np.testing.assert_allclose(found, whole(distmmf.kernel(points, kind))[[50, 7, 20]], atol=1e-12)
    assert source.row_labels.tolist() == [50, 7, 20]
    with pytest.raises(InputError, match="coordinates are"):
        distmmf.kernel(points, kind, new_points=new.rename(columns={"z": "w"}))
