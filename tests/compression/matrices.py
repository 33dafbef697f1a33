"""Matrices of the kinds that `compress` treats differently."""

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist


def spatial_kernel(size, dimension=2, length=0.1):
    points = np.random.default_rng(0).random((size, dimension))
    return np.exp(-cdist(points, points) / length)


def wide_kernel(size):
    points = np.random.default_rng(1).normal(size=(size, 6))
    distances = cdist(points, points) / 3
    return (1 + distances) * np.exp(-distances)


def low_rank(size, rank, signs=1):
    factor = np.random.default_rng(2).normal(size=(size, rank))
    return (factor * signs) @ factor.T


def noise(size):
    entries = np.random.default_rng(3).normal(size=(size, size))
    return entries + entries.T


def grid_laplacian(side):
    """With random weights, and its nodes in random order."""
    random = np.random.default_rng(4)
    path = sparse.eye_array(side, k=1)
    edges = sparse.csr_array(sparse.kronsum(path, path))
    edges.data = random.uniform(0.1, 1, edges.nnz)
    order = random.permutation(side * side)
    return sparse.csr_array(sparse.csgraph.laplacian(edges + edges.T))[order][:, order]


def true_error(c, matrix):
    dense = matrix.toarray() if sparse.issparse(matrix) else matrix
    return np.linalg.norm(c.to_dense() - dense) / np.linalg.norm(dense.astype(float))


def assert_honest(c, matrix, tolerance=1):
    error = true_error(c, matrix)
    assert error <= tolerance
    assert abs(c.relative_error - error) <= 0.02 * error + 1e-15
