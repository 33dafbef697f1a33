import tracemalloc
from collections import Counter

import numpy as np
import pytest
import scipy.sparse as sp

import distmmf
from distmmf.gallery import shuffled_grid
from distmmf.jobs.scratch import Scratch
from distmmf.mmf.engine import sparse
from tests.engine.truth import assert_same_graph, assert_valid, random_graph


def star_and_islands():
    """A hub with a thousand leaves, small components, isolated nodes and self-loops."""
    star = sp.coo_array((np.ones(1000), (np.zeros(1000, int), np.arange(1000))), shape=(1000, 1000))
    return sp.block_diag([star + star.T, random_graph(500, degree=1), sp.csr_array((50, 50))], format="csr")


@pytest.mark.parametrize("order", [2, 4])
@pytest.mark.parametrize(
    "matrix", [lambda: shuffled_grid(40), star_and_islands, lambda: random_graph(1400, 12)]
)
def test_error_is_true_and_close_to_the_dense_routes(matrix, order):
    f = distmmf.factorize(matrix := matrix(), order=order)
    assert_valid(f, matrix)
    assert f.relative_error == pytest.approx(
        distmmf.factorize(matrix.toarray(), order=order).relative_error, rel=0.04
    )


def test_duplicate_and_stored_zero_entries_and_wide_indices():
    matrix = random_graph(900)
    entries = matrix.tocoo()
    rows, columns = (np.r_[ends, ends, 7].astype(np.int64) for ends in entries.coords)
    messy = sp.coo_array((np.r_[entries.data / 2, entries.data / 2, 0], (rows, columns)), shape=matrix.shape)
    assert_same_graph(distmmf.factorize(messy), distmmf.factorize(matrix))


def test_same_graph_on_a_cluster_and_in_little_memory(client):
    matrix = random_graph(2500, 8)
    expected = distmmf.factorize(matrix)
    assert_same_graph(distmmf.factorize(matrix, client=client), expected)
    assert_same_graph(distmmf.factorize(matrix, memory_limit="20MB"), expected)


@pytest.mark.parametrize("scale", [1e150, 1e-150])
def test_any_scale(scale):
    matrix = random_graph(700) * scale
    assert_valid(distmmf.factorize(matrix), matrix)


def test_a_large_graph_is_never_dense():
    matrix = shuffled_grid(150)
    distmmf.factorize(shuffled_grid(30), order=2)
    tracemalloc.start()
    f = distmmf.factorize(matrix, order=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * matrix.shape[0] ** 2 / 40
    probes = np.random.default_rng(0).standard_normal((matrix.shape[0], 16))
    assert np.linalg.norm(matrix @ probes - f @ probes) / 4 / f.norm == pytest.approx(
        f.relative_error, rel=0.01
    )


def test_fill_in_stays_within_the_memory_limit():
    matrix = random_graph(5000, 10)
    distmmf.factorize(random_graph(1200, 10), order=6)
    tracemalloc.start()
    distmmf.factorize(matrix, order=6, memory_limit="80MB")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 80e6


@pytest.mark.parametrize("options", [{}, {"tolerance": 0.5}])
def test_a_graph_without_locality_keeps_to_its_bound_and_a_true_error(options, monkeypatch, client):
    matrix = random_graph(3000, 8) + 3 * sp.eye_array(3000)
    unbounded, write, written = distmmf.factorize(matrix, **options), Scratch.write, Counter()
    monkeypatch.setattr(sparse, "LEAST_FILL", 0)
    on_cluster = distmmf.factorize(matrix, client=client, **options)

    def counting(scratch, name, arrays):
        written[name.rpartition("/")[0]] += len(arrays.get("data", ())) if isinstance(arrays, dict) else 0
        write(scratch, name, arrays)

    monkeypatch.setattr(Scratch, "write", counting)
    f = distmmf.factorize(matrix, **options)
    assert any("thinned" in folder for folder in written)
    assert max(written.values()) <= 8 * matrix.nnz
    assert_same_graph(f, on_cluster)
    assert f.relative_error == pytest.approx(
        sp.linalg.norm(matrix - sp.csr_array(f.to_dense())) / f.norm, rel=0.01
    )
    assert f.relative_error < options.get("tolerance", 1.03 * unbounded.relative_error)
