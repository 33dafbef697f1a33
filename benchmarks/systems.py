"""Dense positive definite systems of the kinds that users solve."""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import cholesky
from scipy.spatial.distance import pdist
from threadpoolctl import threadpool_limits

import distmmf
from benchmarks.harness import timed
from benchmarks.inputs import public_files
from distmmf.gallery import spatial_kernel
from distmmf.runtime.memory import core_count

SHIFT = 0.01
CHOLESKY = "SciPy's Cholesky in memory"
EVERYTHING = slice(None), slice(None)


def dense_systems(size: int) -> Iterator[tuple[str, np.ndarray, float]]:
    """Each with its name and its shift."""
    yield "spatial kernel", spatial_kernel(size).read(*EVERYTHING).astype(np.float64), SHIFT
    for path in public_files("protein.csv.gz", "elevators.csv.gz"):
        points = np.loadtxt(path, delimiter=",", max_rows=size)[:, :-1]
        points = (points - points.mean(axis=0)) / (points.std(axis=0) + 1e-12)
        kernel = distmmf.kernel(points, "matern", length_scale=np.median(pdist(points[:1000])), missing=())
        yield f"Matérn kernel of {path.name.partition('.')[0]}", kernel.read(*EVERYTHING), SHIFT
    for path in public_files("chr22.bed"):
        correlation = distmmf.correlation(path, gaps="mean").read(slice(0, size), slice(0, size))
        yield "correlation of variants", correlation.astype(np.float64), 1.0


def by_cholesky(matrix: np.ndarray, shift: float) -> tuple[float, float]:
    """The seconds of a Cholesky factorization in place, and the log-determinant.

    OpenBLAS's threaded one crashes at 16,384 rows, so one thread does it, and is credited with a perfect speed-up.
    """
    matrix[np.diag_indices_from(matrix)] += shift
    with threadpool_limits(1):
        seconds, root = timed(lambda: cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False))
    return seconds / core_count(), 2 * np.log(root.diagonal()).sum()
