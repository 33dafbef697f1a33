"""Inserts beside fresh runs: ten appends of 1% each to a store, and a matrix built up from strips."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import mean

import numpy as np
import zarr

import distmmf
from benchmarks.harness import Row, timed
from benchmarks.inputs import write_kernel
from benchmarks.suites.accuracy import public_matrices
from distmmf.gallery import spatial_kernel

STRIPS = 18


def run(folder: Path, large: bool) -> Iterator[Row]:
    for size in (32768, 65536) if large else (8192,):
        yield from ten_appends(write_kernel(folder / "matrix", size), folder)
    for name, matrix in public_matrices():
        if np.count_nonzero(matrix) > matrix.size / 2:
            yield in_strips(name, matrix.astype(float))


def ten_appends(source: Path, folder: Path) -> Iterator[Row]:
    """Grow the kernel in a Zarr array, and update one store from that array and one from its new rows."""
    array = zarr.open_array(source)
    size = first = array.shape[0]
    grown = spatial_kernel(first + 10 * (first // 100))
    stores = {"the grown matrix": folder / "from-matrix", "the new rows": folder / "from-rows"}
    f = distmmf.factorize(source, stores["the grown matrix"], core_size=256, appendable=True, overwrite=True)
    f.save(stores["the new rows"], overwrite=True)
    runs: dict[str, list[tuple[float, distmmf.Factorization]]] = {given: [] for given in stores}
    for _ in range(10):
        old, size = size, size + first // 100
        rows = grown.read(slice(old, size), slice(0, size))
        array.resize((size, size))
        array[old:], array[:old, old:] = rows, rows[:, :old].T
        runs["the grown matrix"].append(timed(lambda: distmmf.insert(stores["the grown matrix"], source)))
        runs["the new rows"].append(
            timed(lambda rows=rows: distmmf.insert(stores["the new rows"], rows=rows))
        )

    fresh_seconds, fresh = timed(
        lambda: distmmf.factorize(source, folder / "fresh", core_size=256, overwrite=True), 2
    )
    for given, appends in runs.items():
        last, cheap = (
            appends[-1][1],
            [seconds for seconds, f in appends if f.info["append"]["route"] == "appended"],
        )
        note = (
            f"{len(cheap)} cheap moves of {mean(cheap or [0]):.2f} s; error {last.relative_error:.4f} ± "
            f"{last.standard_error:.4f}, {last.relative_error / fresh.relative_error - 1:+.1%} beside a fresh run's"
        )
        case = f"mean of ten 1% appends to {first:,} rows, from {given}"
        yield Row(case, mean(seconds for seconds, _ in appends), "a fresh run", fresh_seconds, note)


def in_strips(name: str, matrix: np.ndarray) -> Row:
    """From a random tenth of the rows to all of them."""
    order = np.random.default_rng(0).permutation(len(matrix))
    matrix = matrix[np.ix_(order, order)]
    edges = np.linspace(len(matrix) // 10, len(matrix), STRIPS + 1).astype(int)

    def build() -> distmmf.Factorization:
        f = distmmf.factorize(matrix[: edges[0], : edges[0]], core_size=64, appendable=True)
        for start, stop in pairwise(edges):
            f = distmmf.insert(f, rows=matrix[start:stop, :stop])
        return f

    (seconds, f), (fresh_seconds, fresh) = (
        timed(build),
        timed(lambda: distmmf.factorize(matrix, core_size=64)),
    )
    error = np.linalg.norm(matrix - f.to_dense()) / np.linalg.norm(matrix)
    note = (
        f"true error {error:.4f} (stated {f.relative_error:.4f}), "
        f"{error / fresh.relative_error - 1:+.1%} beside a fresh run's"
    )
    return Row(f"{name}, in {STRIPS} strips", seconds, "a fresh run", fresh_seconds, note)
