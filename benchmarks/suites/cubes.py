"""Gridded fields: area-weighted components beside xeofs, and fits under clouds.

xeofs is no dependency. It is used if XEOFS_PYTHON names a Python that has it.
"""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import dask.array
import numpy as np
import xarray
from scipy.ndimage import gaussian_filter

from benchmarks.harness import Row, run_command, timed
from distmmf import PPCA

GRID = (180, 360)
DAYS_IN_A_CHUNK = 100

# Each runs in a process of its own; the clock starts after the imports. Both end with components and scores.
_SCRIPT = """
import json, sys, time, xarray
import {package}
path, start = sys.argv[1], time.perf_counter()
{fit}
print(json.dumps([time.perf_counter() - start, shares.tolist()]))
"""
_FITS = {
    "distmmf": """
model = distmmf.PPCA(10, weights="coslat", memory_limit="2GB").fit(path)
scores, shares = model.project(path).values, model.explained_variance_ratio_
""",
    "xeofs": """
model = xeofs.single.EOF(10, use_coslat=True).fit(xarray.open_zarr(path, consolidated=False).field, "time")
scores, shares = model.scores().values, model.explained_variance_ratio().values
""",
}


def run(folder: Path, large: bool) -> Iterator[Row]:
    yield beside_xeofs(write_cube(folder / "cube.zarr", 10_000 if large else 500))
    yield under_clouds()


def smooth_fields(count: int, length: float, seed: int) -> np.ndarray:
    noise = np.random.default_rng(seed).standard_normal((count, *GRID), np.float32)
    fields = gaussian_filter(noise, (0, length, length), mode="wrap")
    return fields / fields.std()


def write_cube(path: Path, days: int) -> Path:
    """Forty smooth patterns of slowly falling strength, in noise."""
    patterns = smooth_fields(40, 8, 0) / np.arange(1, 41, dtype=np.float32)[:, None, None] ** 0.5

    def chunk(block_id: tuple[int, ...]) -> np.ndarray:
        random = np.random.default_rng([1, block_id[0]])
        signal = np.tensordot(random.standard_normal((DAYS_IN_A_CHUNK, 40), np.float32), patterns, 1)
        return 280 + signal + random.standard_normal(signal.shape, np.float32)

    chunks = ((DAYS_IN_A_CHUNK,) * (days // DAYS_IN_A_CHUNK), GRID[:1], GRID[1:])
    values = dask.array.map_blocks(chunk, chunks=chunks, meta=np.empty((0, 0, 0), np.float32))
    coords = {"time": np.arange(days), "lat": np.arange(GRID[0]) - 89.5, "lon": np.arange(GRID[1])}
    cube = xarray.DataArray(values, coords, name="field")
    cube.to_dataset().to_zarr(path, encoding={"field": {"compressors": None}}, consolidated=False)
    return path


def beside_xeofs(path: Path) -> Row:
    cube = xarray.open_zarr(path, consolidated=False).field
    case = f"10 area-weighted components and their scores, {len(cube):,} days, {cube.nbytes / 1e9:.1f} GB"
    seconds, memory, shares = _alone("distmmf", sys.executable, path)
    if not (python := os.environ.get("XEOFS_PYTHON")):
        return Row(case, seconds, note=f"{memory:.2f} GB; xeofs not run: set XEOFS_PYTHON")
    theirs, their_memory, their_shares = _alone("xeofs", python, path)
    apart = np.abs(their_shares / shares - 1).max()
    note = f"{memory:.2f} GB; theirs {their_memory:.2f} GB; the variance shares differ by {apart:.1g}"
    return Row(case, seconds, "xeofs on Dask", theirs, note)


def under_clouds() -> Row:
    values = sum(length**0.3 * smooth_fields(33, length, length) for length in (2, 6, 20))
    values += np.tensordot(np.random.default_rng(0).standard_normal((33, 5)), 2 * smooth_fields(5, 15, 0), 1)
    rows = np.where(smooth_fields(33, 8, 1) > 0.25, np.nan, values).reshape(33, -1)
    PPCA(1).fit(rows[:, ::100])
    complete, _ = timed(lambda: PPCA(5).fit(values.reshape(33, -1)), 2)
    seconds, model = timed(lambda: PPCA(5).fit(rows))
    note = f"{model.n_iter_} passes and {seconds:.1f} s to converge"
    return Row(
        "a step under 40% clouds, 33 × 64,800, q = 5",
        seconds / model.n_iter_,
        "a complete fit",
        complete,
        note,
    )


def _alone(package: str, python: str, path: Path) -> tuple[float, float, np.ndarray]:
    script = _SCRIPT.format(package=package, fit=_FITS[package])
    _, gigabytes, output = run_command([python, "-W", "ignore", "-c", script, str(path)])
    seconds, shares = json.loads(output)
    return seconds, gigabytes, np.array(shares)
