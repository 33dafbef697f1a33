import numpy as np
import pytest
import scipy.sparse

import distmmf
from distmmf.kernels.sparse_products import is_exactly_symmetric
from distmmf.linalg import products
from distmmf.linalg.cholesky import Band, Elimination
from tests.answers.matrices import random_graph

assert_close = np.testing.assert_allclose


def definite(size, degree):
    graph = random_graph(size, degree)
    return scipy.sparse.csr_array(scipy.sparse.diags_array(graph.sum(axis=1) + 0.5) - 0.9 * graph)


@pytest.mark.parametrize("vectors", [0, 1, 2, 3, 8, 9, 16, 21])
def test_products_of_any_width(monkeypatch, vectors):
    matrix = scipy.sparse.random_array((70, 50), density=0.05, rng=0)
    x = np.random.default_rng(0).normal(size=(50, vectors))
    assert_close(distmmf.multiply(matrix, x), matrix @ x, atol=1e-14)
    monkeypatch.setattr(products, "COST_WORTH_THREADS", 0)
    assert_close(distmmf.multiply(matrix, x), matrix @ x, atol=1e-14)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
@pytest.mark.parametrize("smallest", [False, True])
def test_eigenpairs_at_an_extreme_scale(scale, smallest):
    matrix = random_graph(70, 6)
    values = np.linalg.eigvalsh(matrix.toarray())
    found = distmmf.eigenpairs(matrix * scale, 3, smallest=smallest)
    assert_close(found.values / scale, values[:3] if smallest else values[:-4:-1])


def test_any_changed_entry_spoils_symmetry():
    whole = random_graph(9, 3).toarray()
    for place, value in np.ndindex(81, 2):
        changed = whole.copy()
        changed.flat[place] = 7 * value
        matrix, diagonal = scipy.sparse.csr_array(changed), np.zeros(9)
        found = is_exactly_symmetric(matrix.indptr, matrix.indices, matrix.data, diagonal)
        assert found == (changed == changed.T).all()
        assert not found or (diagonal == changed.diagonal()).all()


@pytest.mark.parametrize(("size", "degree"), [(1, 0), (60, 1), (60, 6)])
@pytest.mark.parametrize("vectors", [1, 9, 11])
def test_the_complete_factor_is_exact(size, degree, vectors):
    matrix, b = definite(size, degree), np.random.default_rng(0).normal(size=(vectors, size))
    elimination = Elimination.of(matrix, Band(matrix).least_fill_order(), 10**6)
    factor, shifted = elimination.cholesky(-1e3, 0.1), matrix.toarray() + 0.1 * np.eye(size)
    assert_close(factor.solve(b) @ shifted, b, atol=1e-12)
    assert_close(factor.logdet, np.linalg.slogdet(shifted)[1])
    order = elimination.order
    assert elimination.counts.sum() == np.count_nonzero(np.linalg.cholesky(shifted[order][:, order]))


def test_the_incomplete_factor_matches_the_matrix_on_its_entries():
    matrix, order = definite(60, 6), np.random.default_rng(0).permutation(60)
    assert Elimination.of(matrix, order, 12 * matrix.nnz) is None
    product = np.linalg.inv(Elimination.without_fill(matrix, order).cholesky(0).solve(np.eye(60)))
    assert_close(product[matrix.nonzero()], matrix.data)
    assert not np.allclose(product, matrix.toarray())
