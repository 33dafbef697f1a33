import tracemalloc

import dask.array
import numpy as np
import pytest
import scipy.sparse
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.decomposition import PCA

from distmmf import PPCA, TooLargeError
from distmmf.kernels.gram import shifted_products
from distmmf.ppca import plan
from distmmf.ppca.held import digests
from distmmf.ppca.summary import merge, summarize
from distmmf.sources import open_table, passes
from tests.ppca.truth import assert_is_the_svd_fit, table, with_gaps


def stored(path, values, chunks):
    zarr.create_array(path, data=values, chunks=chunks)
    return path


@pytest.fixture(params=["blas", "kernel"])
def either_product(request, monkeypatch):
    if request.param == "kernel":
        monkeypatch.setattr(digests, "_ENTRIES_WORTH_A_KERNEL", 0)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(passes, "BLOCK_BYTES", 4096)


@pytest.mark.parametrize("count", [0, 1, 5, 11])
def test_fit_is_the_maximum_likelihood_one(count):
    assert_is_the_svd_fit(PPCA(count).fit(table()), table())


def test_variances_are_those_of_scikit_learn_but_for_the_divisor():
    ours, theirs = PPCA(3).fit(table()), PCA(3, svd_solver="full").fit(table())
    np.testing.assert_allclose(ours.explained_variance_ * 300 / 299, theirs.explained_variance_)
    np.testing.assert_allclose(ours.noise_variance_ * 300 / 299, theirs.noise_variance_)
    np.testing.assert_allclose(ours.explained_variance_ratio_, theirs.explained_variance_ratio_)


@pytest.mark.usefixtures("either_product")
def test_float32_with_a_large_mean_keeps_its_eigenvalues():
    values = (table(60_000, 40) + 1e4).astype(np.float32)
    assert_is_the_svd_fit(PPCA(39).fit(values), values, axes_atol=1e-6)


@pytest.mark.parametrize("condition", [1e2, 1e4, 1e8])
@pytest.mark.parametrize("shape", [(20_000, 30), (31, 3000)])
@pytest.mark.usefixtures("either_product")
def test_small_singular_values_survive(shape, condition):
    random = np.random.default_rng(0)
    left, right = random.standard_normal((shape[0], 30)), random.standard_normal((shape[1], 30))
    singular_values = np.geomspace(1, 1 / condition, 30)
    values = np.linalg.qr(left - left.mean(axis=0))[0] * singular_values @ np.linalg.qr(right)[0].T
    model = PPCA(29).fit(values)
    np.testing.assert_allclose(np.sqrt(model.spectrum_ * shape[0]), singular_values, rtol=1e-7)
    assert not model.noise_floored_


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("chunks", [(1001, 12), (250, 12), (7, 5), (1001, 1)])
def test_chunking_changes_nothing_not_even_signs(tmp_path, chunks):
    values = table(1001)  # The last block may be a single row.
    assert_is_the_svd_fit(PPCA(4).fit(stored(tmp_path, values, chunks)), values)
    assert_is_the_svd_fit(
        PPCA(4).fit(dask.array.from_array(values, (max(chunks[0], 100), chunks[1]))), values
    )


def test_signs_of_tied_entries_do_not_depend_on_rounding():
    values = table(200, 2, rank=1)
    values = (values - values.mean(axis=0)) / values.std(axis=0)
    values[:, 1] *= -np.sign(values[:, 0] @ values[:, 1])
    for seed in range(10):
        assert PPCA(1).fit(np.random.default_rng(seed).permutation(values)).components_[0, 0] > 0


@pytest.mark.usefixtures("small_blocks")
def test_column_chunks_are_rechunked_once_when_a_strip_is_too_tall(tmp_path, monkeypatch):
    monkeypatch.setattr(passes, "_TALLEST_STRIP_BYTES", 10_000)
    values = table(2000)
    model = PPCA(3).fit(stored(tmp_path, values, (2000, 1)))
    assert any("rechunk" in label.lower() for label in model.summary()["timings"])
    assert_is_the_svd_fit(model, values)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.integers(1, 12), st.integers(0, 12))
@settings(max_examples=60)
def test_merged_summaries_hold_the_scatter_of_all_rows(heights, width, rank):
    values = table(sum(heights), width, rank, noise=0)
    blocks = np.split(values.copy(), np.cumsum(heights)[:-1])
    total = summarize(blocks[0])
    for block in blocks[1:]:
        total = merge(total, summarize(block))
    centred = values - values.mean(axis=0)
    assert total.root.shape == (min(len(values) - 1, width), width)
    np.testing.assert_allclose(total.root.T @ total.root, centred.T @ centred, atol=1e-6)
    np.testing.assert_allclose(total.squares, (centred**2).sum(axis=0), atol=1e-6)


@given(st.integers(1, 250), st.integers(1, 70))
@settings(max_examples=40)
def test_the_gram_kernel_at_every_edge_of_a_patch(samples, features):
    values, shift = table(samples, features).astype(np.float32), np.linspace(-1, 1, features)
    gram, total = shifted_products(values, shift)
    np.testing.assert_allclose(gram, (values - shift).T @ (values - shift), atol=1e-9)
    np.testing.assert_allclose(total, (values - shift).sum(axis=0), atol=1e-10)


@pytest.mark.parametrize("condition", [1e3, 1e6])
@pytest.mark.parametrize("shape", [(600, 300), (301, 600)])
def test_many_features_keep_their_digits_at_any_condition(shape, condition):
    random = np.random.default_rng(0)
    noise = random.normal(size=(shape[0], 300))
    left, right = (
        np.linalg.qr(noise - noise.mean(axis=0))[0],
        np.linalg.qr(random.normal(size=(shape[1], 300)))[0],
    )
    singular_values = np.geomspace(1, 1 / condition, 300)
    model = PPCA(5).fit(left * singular_values @ right.T)
    np.testing.assert_allclose(model.spectrum_[:300], singular_values**2 / shape[0], rtol=1e-8)
    np.testing.assert_allclose(np.abs(model.components_ @ right[:, :5]), np.eye(5), atol=1e-10)


def test_slowly_decaying_spectrum():
    values = np.random.default_rng(0).standard_normal((2000, 100)) * np.arange(1, 101) ** -0.1
    assert_is_the_svd_fit(PPCA(10).fit(values), values)


@pytest.mark.parametrize("solver", ["exact", "iterative"])
def test_sparse_input(solver):
    values = scipy.sparse.random_array((200, 30), density=0.2, rng=0, format="csr")
    assert_is_the_svd_fit(PPCA(3, solver=solver).fit(values), values.toarray())
    values.data[0] = np.nan
    assert PPCA(3, solver=solver).fit(values).summary()["gaps"] == 1


def test_wide_data_counts_its_zero_eigenvalues_and_builds_no_square_matrix():
    values = table(50, 200_000)
    tracemalloc.start()
    model = PPCA(3).fit(values)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * values.nbytes
    assert_is_the_svd_fit(model, values)


@pytest.mark.usefixtures("small_blocks")
def test_wide_data_too_large_to_hold_goes_by_columns(tmp_path, monkeypatch):
    values = table(20, 900)
    values[:, 100:600] = np.nan
    gappy = with_gaps(values, 0.02)
    in_memory = PPCA(2).fit(values), PPCA(2).fit(gappy)
    monkeypatch.setattr(plan, "_LARGEST_WIDE_ROOT_BYTES", 0)
    by_columns = PPCA(2).fit(stored(tmp_path, values, (5, 100))), PPCA(2).fit(gappy)
    assert "Projecting" in by_columns[0].summary()["timings"]
    np.testing.assert_allclose(by_columns[0].loadings_, in_memory[0].loadings_, atol=1e-10)
    np.testing.assert_allclose(by_columns[0].noise_variance_, in_memory[0].noise_variance_)
    np.testing.assert_allclose(by_columns[1].log_likelihood_, in_memory[1].log_likelihood_)


def test_memory_is_within_the_plan_and_grows_only_by_the_rows_digests(tmp_path, monkeypatch):
    monkeypatch.setattr(passes, "BLOCK_BYTES", 1 << 20)
    peaks = []
    for samples in (40_000, 400_000):
        values = np.random.default_rng(0).standard_normal((samples, 32), np.float32)
        source = open_table(stored(tmp_path / str(samples), values, (8192, 32)))
        tracemalloc.start()
        slots = PPCA(3, memory_limit="1GB").fit(source).summary()["provenance"]["slots"]
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert peaks[-1] < slots * plan.plan_table(source, 3, 10**9).task_bytes
    # The driver keeps a digest of 8 bytes for each row, and holds it twice while merging.
    assert peaks[1] - 16 * samples < 1.5 * peaks[0]


@pytest.mark.parametrize(
    ("shape", "route"),
    [
        ((10**9, 256), "rows"),
        ((50, 200_000), "rows"),
        ((1000, 10**6), "columns"),
        ((100_000, 20_000), "iterative"),
    ],
)
def test_plan_follows_the_shape(shape, route):
    source = open_table(np.broadcast_to(np.float32(0), shape), missing=())
    planned = plan.plan_table(source, 8, 2 * 10**9)
    assert planned.route == route
    assert f"{shape[0]:,} samples" in str(planned)
    with pytest.raises(TooLargeError, match="raise the memory limit"):
        plan.plan_table(source, 8, 10**6)


def test_worker_processes_give_the_same_fits(client, tmp_path):
    values = table(30_000, 24)
    path = stored(tmp_path / "complete", values, (4000, 10))
    model = PPCA(3, client=client).fit(path)
    assert_is_the_svd_fit(model, values)
    assert_is_the_svd_fit(PPCA(3, solver="iterative", client=client).fit(path), values)
    np.testing.assert_allclose(
        model.transform(path, out=tmp_path / "latent").compute(), model.transform(values)
    )

    path = stored(tmp_path / "gappy", with_gaps(values), (4000, 10))
    np.testing.assert_allclose(
        PPCA(3, client=client).fit(path).loadings_, PPCA(3).fit(path).loadings_, atol=1e-9
    )
