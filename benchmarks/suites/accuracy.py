"""Errors at a core of 64, as ratios to pMMF's; with `--large`, also after ten sweeps of refinement.

The files are looked for by name below the folder BENCHMARK_DATA. The two .npy files hold the class weights of
timm/resnet50.a1_in1k and 4,000 token embeddings of sentence-transformers/all-MiniLM-L6-v2.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from scipy.spatial.distance import pdist, squareform
from sklearn.datasets import load_digits

import distmmf
from benchmarks.harness import Row, timed
from benchmarks.inputs import public_files
from distmmf.gallery import spatial_kernel

ORDERS = (2, 4, 8)
# The least that pMMF (881aa0e) reached in up to four settings, from its fastest to one cluster for the whole matrix.
PMMF_ERRORS = {
    "wide digits kernel": (0.1446, 0.09399, 0.04524),
    "narrow digits kernel": (0.3905, 0.2811, 0.1931),
    "spatial kernel": (0.3943, 0.2665, 0.1357),
    "resnet50_class_weights.npy": (0.1216, 0.117, 0.102),
    "minilm_token_embeddings.npy": (0.8274, 0.7774, 0.6755),
    "road-minnesota.mtx": (0.3658, 0.264, 0.2066),
    "cora.cites": (0.2475, 0.2665, 0.2737),
    "bcsstk13.mtx": (0.1992, 0.2213, 0.08698),
    "1138_bus.mtx": (0.018, 0.01106, 0.007171),
}


def run(folder: Path, large: bool) -> Iterator[Row]:
    matrices = {name: matrix.astype(float) for name, matrix in public_matrices()}
    for sweeps in (0, 10) if large else (0,):
        ratios, total = [], 0.0
        for name, matrix in matrices.items():
            runs = [
                timed(partial(distmmf.factorize, matrix, order=k, core_size=64, refine=sweeps))
                for k in ORDERS
            ]
            ratios += [
                f.relative_error / error for (_, f), error in zip(runs, PMMF_ERRORS[name], strict=True)
            ]
            total += (seconds := sum(elapsed for elapsed, _ in runs))
            note = "error / pMMF's: " + ", ".join(f"{ratio:.2f}" for ratio in ratios[-len(ORDERS) :])
            yield Row(f"{name}, orders 2, 4 and 8, refine={sweeps}", seconds, note=note)
        note = f"geometric mean {geometric_mean(ratios):.3f}, worst {max(ratios):.3f}"
        yield Row(f"all, refine={sweeps}", total, note=note)


def public_matrices() -> Iterator[tuple[str, np.ndarray]]:
    everything = slice(None), slice(None)
    squares = squareform(pdist(load_digits().data, "sqeuclidean"))
    yield "wide digits kernel", np.exp(-squares / np.median(squares))
    yield "narrow digits kernel", np.exp(-8 * squares / np.median(squares))
    yield "spatial kernel", spatial_kernel(4000).read(*everything)
    for path in public_files("resnet50_class_weights.npy"):
        yield path.name, np.cov(np.load(path).astype(float))
    for path in public_files("minilm_token_embeddings.npy"):
        yield path.name, np.corrcoef(np.load(path).astype(float))
    for path in public_files("road-minnesota.mtx", "cora.cites"):
        weights = distmmf.open_matrix(path).read(*everything)
        yield (
            path.name,
            distmmf.laplacian((weights + weights.T != 0) * 1.0, normalized=True).read(*everything),
        )
    for path in public_files("bcsstk13.mtx", "1138_bus.mtx"):
        yield path.name, distmmf.open_matrix(path).read(*everything)
