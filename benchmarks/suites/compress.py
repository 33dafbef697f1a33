"""`compress` beside `factorize`, the dense product, samplets and a thin factor."""

import json
import os
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import click
import numpy as np
import zarr
from scipy.sparse import load_npz

import distmmf
from benchmarks.harness import Row, run_command, timed
from benchmarks.inputs import COMMAND, public_files, write_kernel
from distmmf.compression.goal import Goal
from distmmf.compression.sparse import round_sparse
from distmmf.gallery import spatial_kernel
from distmmf.runtime import Runner

TOLERANCES = "1e-2", "1e-3", "1e-4"
LENGTH = 0.1


def run(folder: Path, large: bool) -> Iterator[Row]:
    distmmf.compress(spatial_kernel(2500))
    distmmf.factorize(spatial_kernel(2500))
    yield from main_job(write_kernel(folder / "matrix", 32768 if large else 4096), folder)
    shutil.rmtree(folder / "matrix")
    yield from growth((16384, 65536) if large else (8192,))
    for dimension in 2, 3:
        yield from beside_samplets(6000 if large else 2000, dimension, folder)
    yield from linkage()


def describe(c: distmmf.Compressed) -> str:
    return f"{c.nbytes / c.shape[0]:.0f} bytes a row, error {c.relative_error:.3g}, rank {c.rank}, order {c.order}"


def main_job(source: Path, folder: Path) -> Iterator[Row]:
    out, stored = folder / "out", zarr.open_array(source, mode="r")
    case = f"{stored.shape[0]:,} rows to 1e-3"
    factorizing, _ = timed(partial(distmmf.factorize, source, out, core_size=256, overwrite=True), 2)
    seconds, c = timed(partial(distmmf.compress, source, out, tolerance=1e-3, overwrite=True), 2)
    yield Row(f"{case}, two threads", seconds, "factorize", factorizing, describe(c))

    options = [source, out, "--workers=2", "--memory-limit=1GB", "--overwrite"]
    factorizing, _, _ = run_command([*COMMAND, "factorize", *options, "--core-size=256"])
    seconds, peak, _ = run_command([*COMMAND, "compress", *options, "--tolerance=1e-3"])
    yield Row(
        f"{case}, the command on two 1 GB workers", seconds, "factorize", factorizing, f"peak {peak:.2f} GB"
    )

    dense, x = stored[...], np.random.default_rng(0).standard_normal(c.shape[0], np.float32)
    yield Row(
        "c @ x", timed(lambda: c @ x, 50)[0], "the dense float32 product", timed(lambda: dense @ x, 5)[0]
    )


def growth(sizes: tuple[int, ...]) -> Iterator[Row]:
    for size in sizes:
        seconds, c = timed(partial(distmmf.compress, spatial_kernel(size), tolerance=1e-3))
        yield Row(f"{size:,} rows to 1e-3, from the points' kernel", seconds, note=describe(c))


def beside_samplets(size: int, dimension: int, folder: Path) -> Iterator[Row]:
    """Samplets count eight bytes an entry; and again, as few as this project's coding of those entries takes."""
    points = np.random.default_rng(0).random((size, dimension))
    matrix, counts = distmmf.kernel(points, kind="matern", nu=0.5, length_scale=LENGTH), None
    if python := os.environ.get("SAMPLETS_PYTHON"):
        np.save(folder / "points.npy", points)
        script = Path(__file__).parents[1] / "samplets.py"
        output = run_command([python, script, folder / "points.npy", str(LENGTH), folder, *TOLERANCES])[2]
        counts = json.loads(output.splitlines()[-1])
    else:
        click.echo("Skipped samplets: set SAMPLETS_PYTHON to a Python that has fmca and SciPy.", err=True)
    for tolerance in TOLERANCES:
        seconds, c = timed(partial(distmmf.compress, matrix, tolerance=float(tolerance)))
        note = describe(c)
        if counts:
            # The peer's entries have spent a quarter of the squared error.
            entries, goal = (
                load_npz(folder / f"{tolerance}.npz"),
                Goal(float(tolerance) * 0.75**0.5, None, 1e-12),
            )
            with Runner() as runner:
                coded = round_sparse(entries, goal, c.norm, runner).nbytes
            note += f"; samplets {8 * counts[tolerance] / size:.0f}, or {coded / size:.0f} with our coding"
        yield Row(f"{size:,} points in {dimension} dimensions, to {tolerance}", seconds, note=note)


def linkage() -> Iterator[Row]:
    for path in public_files("chr22.bed"):
        samples, variants = distmmf.open_table(path).shape
        seconds, c = timed(partial(distmmf.compress, distmmf.correlation(path)))
        note = (
            f"{c.nbytes / 1e6:.1f} MB (its float32 factor: {4e-6 * samples * variants:.1f} MB); {describe(c)}"
        )
        yield Row(f"Correlation of {variants:,} variants, to 1e-2", seconds, note=note)
