"""The main job, from Zarr to a store: on threads and on workers, and as it grows."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import zarr

import distmmf
from benchmarks.harness import Row, timed
from benchmarks.inputs import READ_PASS, read_pass, write_kernel
from distmmf.runtime.cluster import local_cluster
from distmmf.sources.protocol import spans


def run(folder: Path, large: bool) -> Iterator[Row]:
    size = 32768 if large else 8192
    source, out = write_kernel(folder / "matrix", size), folder / "out"
    factorize = partial(distmmf.factorize, out=out, order=4, core_size=256, overwrite=True)
    baseline = read_pass(source)
    on_threads, f = timed(partial(factorize, source), repeats=3)
    note = f"error {f.relative_error:.4f}; by probes {_probed_error(f, source):.4f}"
    yield Row(f"{size:,} rows, threads", on_threads, READ_PASS, baseline, note)

    # The clusters take turns, as the cost of fresh pages for scratch drifts from one minute to the next.
    with local_cluster(1, None) as one, local_cluster(2, None) as two:
        runs = [[timed(partial(factorize, source, client=client)) for client in (one, two)] for _ in range(8)]
    seconds = {workers: median(pair[workers - 1][0] for pair in runs[1:]) for workers in (1, 2)}
    other = runs[-1][-1][1]
    note = f"the same graph: {np.array_equal(f.tuples, other.tuples)}"
    yield Row(f"{size:,} rows, two workers", seconds[2], READ_PASS, baseline, note)
    yield Row(f"{size:,} rows, one worker", seconds[1], "two workers", seconds[2])

    half = write_kernel(folder / "half", size // 2)
    halved = timed(partial(factorize, half, out=folder / "half.mmf"), repeats=3)[0]
    yield Row(f"{size:,} rows, threads", on_threads, f"{size // 2:,} rows", halved)


def _probed_error(f: distmmf.Factorization, source: Path) -> float:
    array, probes = (
        zarr.open_array(source),
        np.random.default_rng(1).standard_normal((f.shape[0], 64), np.float32),
    )
    strips = (array[rows] for rows in spans(f.shape[0], 1024))
    products, squares = zip(
        *((strip @ probes, np.square(strip).sum(dtype=float)) for strip in strips), strict=True
    )
    return np.linalg.norm(np.concatenate(products) - f @ probes) / np.sqrt(64 * sum(squares))
