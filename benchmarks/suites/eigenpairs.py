"""The ten largest eigenpairs of a stored kernel beside ARPACK and Dask, and a Laplacian's smallest beside ARPACK."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import dask
import dask.array as da
import numpy as np
from scipy.sparse.linalg import LinearOperator, eigsh

import distmmf
from benchmarks.harness import Row, timed
from benchmarks.inputs import write_kernel
from distmmf.gallery import shuffled_grid

COUNT, RTOL = 10, 1e-6
# Of the settings tried for Dask, the fastest that reach the same residual.
OVERSAMPLES, POWER_ITERATIONS = 86, 2


def run(folder: Path, large: bool) -> Iterator[Row]:
    stored = write_kernel(folder / "kernel.zarr", 32_768 if large else 4096)
    yield from beside_peers(stored, {"eigsh over a Dask array": by_arpack, "dask's svd_compressed": by_dask})
    yield from laplacians(200 if large else 50)


def beside_peers(stored: Path, peers: dict) -> Iterator[Row]:
    matrix = da.from_zarr(stored)
    seconds, found = timed(lambda: distmmf.eigenpairs(stored, COUNT, rtol=RTOL), 2)
    for name, peer in peers.items():
        peer_seconds, (values, vectors) = timed(partial(peer, matrix))
        residual = np.linalg.norm(distmmf.multiply(stored, vectors) / values - vectors, axis=0).max()
        note = f"{found.passes} passes; residuals {(found.residuals / found.values).max():.0e} and {residual:.0e}"
        yield Row(f"eigenpairs, m = {len(matrix):,}, from Zarr", seconds, name, peer_seconds, note)


def by_arpack(matrix: da.Array) -> tuple[np.ndarray, np.ndarray]:
    """In float32, which spares Dask a conversion in every product."""
    operator = LinearOperator(matrix.shape, lambda x: matrix.dot(x).compute(), dtype=matrix.dtype)
    return eigsh(operator, COUNT, tol=RTOL, v0=np.random.default_rng(0).random(len(matrix), np.float32))


def by_dask(matrix: da.Array) -> tuple[np.ndarray, np.ndarray]:
    settings = {"iterator": "QR", "n_power_iter": POWER_ITERATIONS, "n_oversamples": OVERSAMPLES, "seed": 0}
    _, values, vectors = da.linalg.svd_compressed(matrix, COUNT, **settings)
    values, vectors = dask.compute(values, vectors)
    return values, vectors.T


def laplacians(side: int) -> Iterator[Row]:
    source = distmmf.laplacian(shuffled_grid(side))
    matrix = source.read_sparse(slice(None))
    seconds, found = timed(lambda: distmmf.eigenpairs(source, COUNT), 2)
    peers = {"eigsh": {"which": "SA"}, "eigsh with shift-invert": {"sigma": -1e-6}}
    for name, settings in peers.items():
        peer_seconds, (values, _) = timed(partial(eigsh, matrix, COUNT, tol=RTOL, **settings))
        note = f"values {np.abs(np.sort(values) - found.values).max():.0e} apart"
        yield Row(f"smallest eigenpairs, {side} × {side} grid", seconds, name, peer_seconds, note)
