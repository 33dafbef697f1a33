"""Each answer and derived matrix, on inputs that no other suite uses, beside the usual way to do it in memory."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import cho_factor, cho_solve
from scipy.sparse import csr_array, diags_array, eye_array
from scipy.sparse.csgraph import laplacian
from scipy.sparse.linalg import cg, eigsh, matrix_power, splu
from sklearn.cluster import SpectralClustering
from sklearn.datasets import make_blobs
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.neighbors import kneighbors_graph

import distmmf
from benchmarks.harness import Row, run_command, timed
from benchmarks.inputs import COMMAND
from benchmarks.systems import EVERYTHING

SHIFT = 0.1
LOAD = "import sys, numpy as np; C, b = map(np.load, sys.argv[1:3]);"
FACTOR = f"from scipy.linalg import *; C[np.diag_indices_from(C)] += {SHIFT}; L = cho_factor(C.T, overwrite_a=True);"
SCRIPTS = {
    "solve": f"{LOAD} {FACTOR} np.save(sys.argv[3], cho_solve(L, b))",
    "logdet": f"{LOAD} {FACTOR} print(2 * np.log(L[0].diagonal()).sum())",
    "eigenpairs": f"{LOAD} from scipy.sparse.linalg import eigsh; np.save(sys.argv[3], eigsh(C, 10, tol=1e-6)[1])",
    "multiply": f"{LOAD} np.save(sys.argv[3], C @ b)",
}


def run(folder: Path, large: bool) -> Iterator[Row]:
    for size in (500, 6000) if large else (500,):
        yield from dense(size)
        yield from derived(size)
        yield from sparse(8 * size)
    yield from clusters(8000 if large else 1000)
    yield from commands(folder, 12_000 if large else 500)


def _row(case: str, ours: Callable[[], Any], peer: str, theirs: Callable[[], Any]) -> Row:
    seconds, found = timed(ours, 2)
    return Row(case, seconds, peer, timed(theirs, 2)[0], getattr(found, "method", ""))


def _points(size: int, dimensions: int) -> np.ndarray:
    return make_blobs(size, dimensions, centers=6, cluster_std=3, random_state=1)[0] / 5


def _random(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=shape)


def _cholesky(matrix: np.ndarray) -> Any:
    shifted = matrix.copy()
    shifted[np.diag_indices_from(shifted)] += SHIFT
    return cho_factor(shifted.T, overwrite_a=True, check_finite=False)


def _solved(matrix: np.ndarray, b: np.ndarray) -> np.ndarray:
    return cho_solve(_cholesky(matrix), b, check_finite=False)


def _graph(size: int) -> csr_array:
    graph = csr_array(kneighbors_graph(_points(size, 3), 10).tocsc())
    return graph.maximum(graph.T)


def dense(size: int) -> Iterator[Row]:
    matrix = rbf_kernel(_points(size, 8), gamma=0.5)
    f, frame, cholesky = distmmf.factorize(matrix), pd.DataFrame(matrix), partial(_cholesky, matrix)
    for b in _random(size), _random(size, 50):
        case = f"RBF kernel of {size:,} rows by {b.size // size} columns"
        yield _row(
            f"solve, {case}",
            partial(distmmf.solve, matrix, b, SHIFT),
            "Cholesky",
            partial(_solved, matrix, b),
        )
        yield _row("multiply", partial(distmmf.multiply, matrix, b), "NumPy", partial(np.matmul, matrix, b))
    yield _row("preconditioner", partial(distmmf.preconditioner, matrix, shift=SHIFT), "Cholesky", cholesky)
    yield _row("logdet", partial(distmmf.logdet, matrix, SHIFT), "Cholesky", cholesky)
    for case, given in ("eigenpairs", matrix), ("eigenpairs of a DataFrame", frame):
        yield _row(
            case, partial(distmmf.eigenpairs, given, 10), "eigsh", partial(eigsh, matrix, 10, tol=1e-6)
        )
    yield _row(
        "scores",
        partial(distmmf.scores, f, matrix),
        "to_dense",
        lambda: np.linalg.norm(matrix - f.to_dense(), axis=1),
    )


def derived(size: int) -> Iterator[Row]:
    points, table, b = _points(size, 8), _points(400, size), _random(size)
    kernels = partial(distmmf.kernel, points, length_scale=1), partial(rbf_kernel, points, gamma=0.5)
    yield from _derived_rows(f"kernel of {size:,} points", *kernels, "rbf_kernel", b)
    correlations = partial(distmmf.correlation, table), partial(np.corrcoef, table.T)
    yield from _derived_rows(f"correlation of 400 × {size:,}", *correlations, "corrcoef", b)


def _derived_rows(case: str, ours: Any, theirs: Any, peer: str, b: np.ndarray) -> Iterator[Row]:
    yield _row(case, lambda: ours().read(*EVERYTHING), peer, theirs)
    yield _row(
        "solve", lambda: distmmf.solve(ours(), b, SHIFT), f"{peer} and Cholesky", lambda: _solved(theirs(), b)
    )
    yield _row(
        "eigenpairs",
        lambda: distmmf.eigenpairs(ours(), 10),
        f"{peer} and eigsh",
        lambda: eigsh(theirs(), 10, tol=1e-6),
    )


def sparse(size: int) -> Iterator[Row]:
    graph, b = _graph(size), _random(size)
    matrix = csr_array(laplacian(graph)) + SHIFT * eye_array(size)
    factor = partial(splu, matrix.tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
    jacobi, some = diags_array(1 / matrix.diagonal()), partial(eigsh, k=10, tol=1e-6)
    yield _row(
        f"Laplacian of {size:,} nodes",
        partial(distmmf.laplacian, graph),
        "csgraph",
        partial(laplacian, graph),
    )
    yield _row(
        "solve",
        partial(distmmf.solve, matrix, b),
        "Jacobi with CG",
        partial(cg, matrix, b, rtol=1e-8, M=jacobi),
    )
    yield _row("logdet", partial(distmmf.logdet, matrix), "splu", factor)
    yield _row("preconditioner", partial(distmmf.preconditioner, matrix), "splu", factor)
    yield _row(
        "largest eigenpairs", partial(distmmf.eigenpairs, graph), "eigsh", partial(some, graph, which="LA")
    )
    smallest = partial(distmmf.eigenpairs, distmmf.laplacian(graph))
    yield _row("smallest eigenpairs", smallest, "eigsh", partial(some, matrix, which="SA"))
    yield _row("multiply", partial(distmmf.multiply, graph, b), "SciPy", lambda: graph @ b)


def clusters(size: int) -> Iterator[Row]:
    graph = _graph(size)
    walk = eye_array(size, format="csr") - csr_array(laplacian(graph, normed=True)) / 2
    entries = partial(distmmf.diffusion(graph, 8).read, *EVERYTHING)
    yield _row(f"8-step diffusion on {size:,} nodes", entries, "matrix_power", partial(matrix_power, walk, 8))
    yield _row(
        "clusters from 16 steps",
        lambda: distmmf.hierarchy(distmmf.factorize(distmmf.diffusion(graph), order=8)).clusters(6),
        "SpectralClustering",
        partial(SpectralClustering(6, affinity="precomputed").fit, graph),
    )


def commands(folder: Path, size: int) -> Iterator[Row]:
    matrix, b, out = (str(folder / f"{name}.npy") for name in ("matrix", "b", "out"))
    np.save(matrix, rbf_kernel(_points(size, 8), gamma=0.5))
    np.save(b, _random(size))
    shift, written = ["--shift", str(SHIFT)], [out, "--overwrite"]
    words = {
        "solve": [b, *written, *shift],
        "logdet": shift,
        "eigenpairs": written,
        "multiply": [b, *written],
    }
    for name, script in SCRIPTS.items():
        seconds, peak, _ = run_command([*COMMAND, name, matrix, *words[name]])
        peer_seconds, peer_peak, _ = run_command(
            [sys.executable, "-c", script, matrix, b, str(folder / "peer.npy")]
        )
        yield Row(
            f"distmmf {name}, {size:,} rows",
            seconds,
            "a script",
            peer_seconds,
            f"{peak:.2f} GB against {peer_peak:.2f}",
        )
