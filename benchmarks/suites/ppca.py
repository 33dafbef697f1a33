"""PPCA and factor analysis beside scikit-learn and dask-ml.

dask-ml is no dependency. It is used if this Python has it, or if DASK_ML_PYTHON names one that does.
"""

import os
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import zarr
from sklearn import decomposition

from benchmarks.harness import Row, run_command, timed
from distmmf import PPCA, FactorAnalysis

COMPONENTS = 16

# Each runs in a process of its own, whose peak memory is its own; the clock starts after the imports.
_SCRIPT = """
import sys, time, zarr
{imports}
path, times = sys.argv[1], []
for _ in range({repeats}):
    start = time.perf_counter()
    {fit}
    times.append(time.perf_counter() - start)
print(min(times))
"""
_FITS = {
    "distmmf": ("from distmmf import PPCA", f"PPCA({COMPONENTS}).fit(path)"),
    "scikit-learn": (
        "from sklearn.decomposition import PCA",
        f"PCA({COMPONENTS}).fit(zarr.open(path, mode='r')[:])",
    ),
    "dask-ml": (
        "import dask.array; from dask_ml.decomposition import PCA",
        f"PCA({COMPONENTS}, svd_solver='full').fit(dask.array.from_zarr(path))",
    ),
}


def run(folder: Path, large: bool) -> Iterator[Row]:
    samples = 1_000_000 if large else 100_000
    yield from _tall(folder, samples)
    yield from _gaps(folder, samples)
    yield from _in_memory(large)
    yield from _both_sides_large(folder, (100_000, 20_000) if large else (6000, 3000))


def _rows(samples: int, features: int, seed: int = 0, gaps: float = 0) -> np.ndarray:
    """Components of slowly falling strength, the same for every seed, in unit noise."""
    loadings = np.random.default_rng(0).standard_normal((2 * COMPONENTS, features), np.float32)
    loadings /= np.arange(1, len(loadings) + 1)[:, None] ** 0.5
    random = np.random.default_rng([1, seed])
    rows = random.standard_normal((samples, len(loadings)), np.float32) @ loadings
    rows += random.standard_normal(rows.shape, np.float32)
    if gaps:
        rows[random.random(rows.shape, np.float32) < gaps] = np.nan
    return rows


def _store(path: Path, shape: tuple[int, int], height: int, gaps: float = 0, repeats: int = 1) -> Path:
    """With Zarr's default compression. `repeats` links the same chunks again, to spare the disk."""
    array = zarr.create_array(path, shape=shape, chunks=(height, shape[1]), dtype=np.float32)
    for top in range(0, shape[0], height):
        array[top : top + height] = _rows(min(height, shape[0] - top), shape[1], top, gaps)
    array.resize((shape[0] * repeats, shape[1]))
    count = shape[0] // height
    for index in range(count, count * repeats):
        (path / f"c/{index}").mkdir()
        (path / f"c/{index}/0").hardlink_to(path / f"c/{index % count}/0")
    return path


def _alone(name: str, path: Path, repeats: int = 1, python: str = sys.executable) -> tuple[float, float]:
    imports, fit = _FITS[name]
    script = _SCRIPT.format(imports=imports, fit=fit, repeats=repeats)
    _, gigabytes, output = run_command([python, "-c", script, str(path)])
    return float(output), gigabytes


def _tall(folder: Path, samples: int) -> Iterator[Row]:
    path, case = _store(folder / "tall", (samples, 256), 20_000), f"fit {samples:,} × 256 float32 from Zarr"
    seconds, memory = _alone("distmmf", path, 3)
    theirs, their_memory = _alone("scikit-learn", path, 3)
    yield Row(
        case, seconds, "scikit-learn, load included", theirs, f"{memory:.2f} GB; theirs {their_memory:.2f} GB"
    )
    if python := os.environ.get("DASK_ML_PYTHON") or (find_spec("dask_ml") and sys.executable):
        theirs, their_memory = _alone("dask-ml", path, python=python)
        yield Row(
            case,
            seconds,
            "dask-ml, full SVD",
            theirs,
            f"{theirs / seconds:.1f} times as fast; theirs {their_memory:.2f} GB",
        )
    else:
        yield Row(case, seconds, note="dask-ml not run: install it, or set DASK_ML_PYTHON")

    longer, longer_memory = _alone("distmmf", _store(folder / "taller", (samples, 256), 20_000, repeats=10))
    yield Row(
        "the same with ten times the rows", longer, "a tenth of them", seconds, f"{longer_memory:.2f} GB"
    )
    command = [
        sys.executable,
        "-m",
        "distmmf",
        "ppca",
        str(path),
        str(folder / "model"),
        "-q",
        str(COMPONENTS),
    ]
    whole, memory, _ = run_command([*command, "--log-level", "warning"])
    yield Row(
        "the first as a command, start-up included", whole, "the library call", seconds, f"{memory:.2f} GB"
    )


def _gaps(folder: Path, samples: int) -> Iterator[Row]:
    complete, model = timed(lambda: PPCA(COMPONENTS).fit(folder / "tall"), 2)
    seconds, _ = timed(lambda: model.transform(folder / "tall", out=folder / "latent"))
    yield Row("transform it, streamed to Zarr", seconds, "the fit", complete)

    path = _store(folder / "gaps", (samples, 256), 20_000, gaps=0.2)
    PPCA(1).fit(_rows(50, 8, gaps=0.2))
    seconds, model = timed(lambda: PPCA(COMPONENTS).fit(path))
    step = model.summary()["timings"]["Inferring"] / model.n_iter_
    note = f"{model.n_iter_} steps and {seconds:.1f} s to converge"
    yield Row(f"a step with 20% gaps, q = {COMPONENTS}", step, "a complete fit", complete, note)


def _in_memory(large: bool) -> Iterator[Row]:
    for shape in [(1000, 50), (50, 200_000)]:
        rows = _rows(*shape).astype(float)
        seconds, _ = timed(lambda: PPCA(COMPONENTS).fit(rows), 3)  # noqa: B023
        theirs, _ = timed(lambda: decomposition.PCA(COMPONENTS, svd_solver="full").fit(rows), 2)  # noqa: B023
        yield Row(f"fit {shape[0]:,} × {shape[1]:,} in memory", seconds, "scikit-learn, full SVD", theirs)

    rows = _rows(100_000 if large else 5000, 256).astype(float) * np.linspace(0.5, 2, 256)
    seconds, ours = timed(lambda: FactorAnalysis(COMPONENTS).fit(rows))
    theirs, peer = timed(lambda: decomposition.FactorAnalysis(COMPONENTS).fit(rows))
    note = f"log-likelihood a sample higher by {ours.score(rows) - peer.score(rows):.2g}"
    yield Row(f"factor analysis of {len(rows):,} × 256 in memory", seconds, "scikit-learn", theirs, note)


def _both_sides_large(folder: Path, shape: tuple[int, int]) -> Iterator[Row]:
    path = _store(folder / "large", shape, 500)
    seconds, model = timed(lambda: PPCA(COMPONENTS).fit(path))
    array = zarr.open_array(path, mode="r")
    reading, _ = timed(lambda: [array[top : top + 2000].shape for top in range(0, shape[0], 2000)])
    note = f"{model.n_iter_} passes after the first, to a residual of {model.residual_:.1g}"
    yield Row(f"fit {shape[0]:,} × {shape[1]:,} iteratively", seconds, "one plain Zarr read", reading, note)
