"""Products beside dense ones, and scores beside NumPy and ARPACK."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import dask.array
import numpy as np
from scipy.sparse.linalg import eigsh

import distmmf
from benchmarks.harness import Row, run_command, timed
from distmmf.gallery import spatial_kernel


def run(folder: Path, large: bool) -> Iterator[Row]:
    size = 16_384 if large else 2048
    stored = folder / "kernel.zarr"
    distmmf.convert(spatial_kernel(size), stored)
    f = distmmf.factorize(stored, folder / "f.zarr", order=4, core_size=256)
    matrix = dask.array.from_zarr(stored, "matrix").compute()
    yield from _products(f, matrix)
    yield from _scores(f, matrix, folder)


def _products(f: distmmf.Factorization, matrix: np.ndarray) -> Iterator[Row]:
    size = len(matrix)
    for columns in (1, 64):
        x = np.random.default_rng(0).normal(size=(size, columns)).squeeze()
        dense = timed(partial(np.matmul, matrix, x.astype(matrix.dtype)), 5)[0]
        for name, action in (("f @ x", f.dot), ("f.solve", f.solve)):
            seconds = timed(partial(action, x), 20)[0]
            case = f"{name}, m = {size:,}, order 4, {columns} columns"
            yield Row(case, seconds, "dense float32 product", dense, f"{dense / seconds:.0f} times as fast")
    seconds, wavelets = timed(f.wavelets, 2)
    yield Row(f"f.wavelets, m = {size:,}", seconds, note=f"{wavelets.nnz / size:.0f} nonzeros a row")


def _scores(f: distmmf.Factorization, matrix: np.ndarray, folder: Path) -> Iterator[Row]:
    stored, case = folder / "kernel.zarr", f"m = {len(matrix):,}, from Zarr"
    read = timed(dask.array.from_zarr(stored, "matrix").sum().compute, 2)[0]
    yield Row(f"scores, {case}", timed(lambda: distmmf.scores(f, stored), 2)[0], "one Dask read pass", read)
    command = [sys.executable, "-m", "distmmf", "scores", str(folder / "f.zarr"), str(stored)]
    seconds, peak, _ = run_command(command)
    yield Row(f"distmmf scores, {case}", seconds, note=f"{peak:.2f} GB")
    seconds, leverage = timed(lambda: distmmf.leverage_scores(stored, 10))
    arpack, (_, vectors) = timed(lambda: eigsh(matrix, 10))
    difference = np.abs(leverage - (vectors**2).sum(axis=1)).max() / leverage.max()
    yield Row(
        f"leverage, rank 10, {case}", seconds, "eigsh, float32 in memory", arpack, f"{difference:.0e} apart"
    )
