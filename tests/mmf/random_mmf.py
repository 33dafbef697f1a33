"""Factorizations with random graphs, and their dense truth, made without the engine or its kernels."""

import numpy as np
import scipy.sparse

from distmmf.mmf.result.factorization import Factorization, Trunk
from distmmf.mmf.result.probes import probe_vectors


def dense_basis(tuples, rotations, size):
    basis = np.eye(size)
    for members, rotation in zip(tuples, rotations, strict=True):
        rows = members[members >= 0]
        basis[rows] = rotation[: len(rows), : len(rows)] @ basis[rows]
    return basis


def dense_truth(matrix, tuples, rotations, first_level=None, labels=None):
    """The factorization that these levels give, and its approximation as an array."""
    size = len(matrix)
    basis = dense_basis(tuples, rotations, size)
    rotated = basis @ matrix @ basis.T
    norm = np.linalg.norm(matrix)
    active, errors = np.ones(size, bool), []
    for wavelet in tuples[:, 0]:
        active[wavelet] = False
        errors.append(2 * np.sum((rotated[wavelet, active] / norm) ** 2))
    kept = np.where(np.outer(active, active) | np.eye(size, dtype=bool), rotated, 0)
    trunk = None
    if first_level is not None:
        rows = np.setdiff1d(np.arange(size), tuples[:first_level, 0])
        fine = dense_basis(tuples[:first_level], rotations[:first_level], size)[rows]
        trunk = Trunk(first_level, rows, fine @ matrix @ fine.T)
    factorization = Factorization(
        tuples=tuples,
        rotations=rotations,
        wavelet_diagonal=rotated.diagonal()[tuples[:, 0]],
        core_indices=np.flatnonzero(active),
        core=rotated[np.ix_(active, active)],
        level_errors=errors,
        norm=norm,
        trunk=trunk,
        labels=labels,
        extras={"probes": matrix @ probe_vectors(size)},
    )
    return factorization, basis.T @ kept @ basis


def random_factorization(matrix, order=4, core_size=5, seed=0, **options):
    rng = np.random.default_rng(seed)
    levels = len(matrix) - core_size
    tuples, rotations = np.full((levels, order), -1), np.tile(np.eye(order), (levels, 1, 1))
    active = list(range(len(matrix)))
    for level in range(levels):
        size = min(len(active), order if level % 3 else rng.integers(1, order + 1))
        tuples[level, :size] = rng.choice(active, size, replace=False)
        rotations[level, :size, :size] = np.linalg.qr(rng.normal(size=(size, size)))[0]
        active.remove(tuples[level, 0])
    return dense_truth(matrix, tuples, rotations, **options)


def symmetric(size, seed=0, definite=True):
    factor = np.random.default_rng(seed).normal(size=(size, size))
    return factor @ factor.T / size + np.eye(size) if definite else factor + factor.T


def spatial_kernel(size, seed=0):
    points = np.random.default_rng(seed).random((size, 2))
    return np.exp(-np.linalg.norm(points[:, None] - points, axis=2) / 0.1)


def grid_laplacian(side):
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.csr_array(scipy.sparse.kronsum(line, line))
