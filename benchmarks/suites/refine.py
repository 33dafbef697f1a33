"""What refinement gains and costs, beside the same factorization without it."""

import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import networkx as nx
from sklearn.datasets import load_digits

import distmmf
from benchmarks.harness import Row, run_command, timed
from distmmf.gallery import shuffled_grid, spatial_kernel


def run(folder: Path, large: bool) -> Iterator[Row]:
    size, side = (16384, 100) if large else (1024, 30)
    stored = folder / "kernel.zarr"
    distmmf.convert(spatial_kernel(size), stored)
    karate = nx.normalized_laplacian_matrix(nx.karate_club_graph(), weight=None)
    images = load_digits().data[: None if large else 400]
    cases = [
        ("Karate club Laplacian", karate, 8, 8),
        (f"correlation of {len(images):,} digit images", distmmf.correlation(images.T), 8, 64),
        (f"sparse {side} × {side} grid", shuffled_grid(side), 4, 64),
        (f"kernel, m = {size:,}, from Zarr", stored, 4, 64),
    ]
    for name, source, order, core_size in cases:
        factorize = partial(distmmf.factorize, source, order=order, core_size=core_size)
        plain_seconds, plain = timed(factorize, 2)
        for sweeps in (1, 10):
            seconds, f = timed(partial(factorize, refine=sweeps), 1 + (source is karate))
            note = (
                f"relative error {plain.relative_error:.4f} → {f.relative_error:.4f} "
                f"(× {f.relative_error / plain.relative_error:.2f}), absolute {f.relative_error * f.norm:.3g}"
            )
            yield Row(f"{name}, order {order}, refine={sweeps}", seconds, "refine=0", plain_seconds, note)

    command = [sys.executable, "-m", "distmmf", "factorize", str(stored), "--workers", "2", "--json"]
    plain_seconds = run_command([*command, str(folder / "plain.zarr")])[0]
    seconds, peak, output = run_command([*command, str(folder / "refined.zarr"), "--refine", "1"])
    note = f"relative error {json.loads(output)['relative_error']:.4f}, {peak:.2f} GB"
    yield Row(
        f"distmmf factorize --refine 1, m = {size:,}, two workers", seconds, "--refine 0", plain_seconds, note
    )
