"""Matrices whose answers NumPy can check."""

import numpy as np
import scipy.sparse
from scipy.spatial.distance import cdist


def with_spectrum(values):
    vectors = np.linalg.qr(np.random.default_rng(0).normal(size=(len(values),) * 2))[0]
    matrix = (vectors * values) @ vectors.T
    return (matrix + matrix.T) / 2


def points(size, dimension):
    return np.random.default_rng(0).random((size, dimension))


def smooth_kernel(size):
    """Matérn's 3/2 in six dimensions, as in regression: most of it lies in a few eigenvectors."""
    distances = cdist(points(size, 6), points(size, 6))
    return (1 + distances) * np.exp(-distances)


def wide_correlation(size, samples):
    return np.corrcoef(np.random.default_rng(0).normal(size=(size, samples)))


def random_graph(size, degree):
    ends = np.random.default_rng(0).integers(0, size, (2, size * degree // 2))
    weights = scipy.sparse.coo_array((np.ones(ends.shape[1]), ends), shape=(size, size))
    return scipy.sparse.csr_array(weights + weights.T)


def dense(matrix):
    return matrix.toarray() if scipy.sparse.issparse(matrix) else np.asarray(matrix, float)
