"""True solves and determinants beside a read pass, Cholesky and Jacobi, and the preconditioner's steps.

PyAMG is used if it is installed. Public matrices and tables are looked for by name below the folder BENCHMARK_DATA.
"""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import zarr
from scipy.sparse import csr_array, diags_array, eye_array
from scipy.sparse.linalg import LinearOperator, cg

import distmmf
from benchmarks.harness import Row, run_command, timed
from benchmarks.inputs import COMMAND, READ_PASS, public_files, read_pass, write_kernel
from benchmarks.systems import CHOLESKY, SHIFT, by_cholesky, dense_systems
from distmmf.gallery import shuffled_grid

RTOL = 1e-8


def run(folder: Path, large: bool) -> Iterator[Row]:
    yield from beside_cholesky(write_kernel(folder / "kernel.zarr", 16_384 if large else 3000))
    yield from beside_a_read_pass(write_kernel(folder / "kernel.zarr", 32_768 if large else 4096), folder)
    yield from thin_factors()
    yield from sparse_systems(200 if large else 50)
    yield from preconditioners(5000 if large else 2500)
    yield from couplings(write_kernel(folder / "kernel.zarr", 32_768 if large else 4096))


def _random(size: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=size)


def _note(found: Any) -> str:
    return f"{found.method}; {found.steps} steps, {found.passes} products, residual {found.residual:.1e}"


def beside_cholesky(stored: Path) -> Iterator[Row]:
    """Cholesky needs float64 to reach the residual. Neither its reading nor its triangular solves are counted."""
    b = _random(size := zarr.open_array(stored).shape[0])
    seconds, found = timed(lambda: distmmf.solve(stored, b, SHIFT), 3)
    estimate_seconds, estimate = timed(lambda: distmmf.logdet(stored, SHIFT), 2)
    direct, truth = by_cholesky(np.asarray(zarr.open_array(stored)[:], np.float64), SHIFT)
    yield Row(f"solve, m = {size:,}, from Zarr", seconds, CHOLESKY, direct, _note(found))
    note = f"{estimate.value:.1f} ± {estimate.standard_error:.2g}, against {truth:.1f}"
    yield Row("logdet, the same", estimate_seconds, CHOLESKY, direct, note)


def beside_a_read_pass(stored: Path, folder: Path) -> Iterator[Row]:
    b, read = _random(size := zarr.open_array(stored).shape[0]), read_pass(stored)
    seconds, found = timed(lambda: distmmf.solve(stored, b, SHIFT))
    yield Row(f"solve, m = {size:,}, from Zarr", seconds, READ_PASS, read, _note(found))
    seconds, estimate = timed(lambda: distmmf.logdet(stored, SHIFT))
    yield Row(
        "logdet, the same", seconds, READ_PASS, read, f"{estimate.value:.1f} ± {estimate.standard_error:.2g}"
    )
    np.save(folder / "b.npy", b)
    files = [str(path) for path in (stored, folder / "b.npy", folder / "x.npy")]
    seconds, peak, _ = run_command([*COMMAND, "solve", *files, "--shift", str(SHIFT), "--overwrite"])
    yield Row("distmmf solve, the same, with start-up", seconds, READ_PASS, read, f"{peak:.2f} GB")


def thin_factors() -> Iterator[Row]:
    for path in public_files("chr22.bed"):
        correlation = partial(distmmf.correlation, path, gaps="mean")
        b = _random(correlation().shape[0])
        seconds, found = timed(lambda: distmmf.solve(correlation(), b, SHIFT), 2)  # noqa: B023
        yield Row(f"solve, correlation of {len(b):,} variants, from {path.name}", seconds, note=_note(found))


def sparse_systems(side: int) -> Iterator[Row]:
    systems = {f"Poisson on a {side} × {side} grid": 4 * eye_array(side**2) - shuffled_grid(side)}
    for path in public_files("1138_bus.mtx", "bcsstk13.mtx", "Trefethen_2000.mtx"):
        systems[path.stem] = scipy.io.mmread(path)
    for path in public_files("cora.cites", "CA-GrQc.txt", "Email-Enron.txt", "fe_4elt2.mtx"):
        laplacian = distmmf.laplacian(path).read_sparse(slice(None))
        systems[f"Laplacian of {path.stem} + {SHIFT} I"] = laplacian + SHIFT * eye_array(laplacian.shape[0])
    peers = {"Jacobi with CG": _jacobi} | ({"PyAMG with CG": _multigrid} if find_spec("pyamg") else {})
    for name, given in systems.items():
        matrix = csr_array(given, dtype=float)
        seconds, found = timed(partial(distmmf.solve, matrix, _random(matrix.shape[0])), 5)
        for peer, build in peers.items():
            peer_seconds, steps = timed(lambda: _cg_steps(matrix, build(matrix), 5000), 5)  # noqa: B023
            yield Row(f"solve, {name}", seconds, peer, peer_seconds, f"{_note(found)}; against {steps} steps")


def preconditioners(size: int) -> Iterator[Row]:
    """The seconds are the set-up's. The steps are those of SciPy's `cg`, cut off at 300."""
    for name, matrix, shift in dense_systems(size):
        seconds, found = timed(partial(distmmf.preconditioner, matrix, shift=shift))
        rank, shifted = found.rank or 512, matrix + shift * np.eye(size)
        rivals = {"none": None, "Jacobi": _jacobi(shifted), f"Nyström {rank}": _nystrom(matrix, shift, rank)}
        steps = ", ".join(f"{rival} {_cg_steps(shifted, each, 300)}" for rival, each in rivals.items())
        note = f"{found.method}: {_cg_steps(shifted, found, 300)} steps; {steps}"
        yield Row(f"preconditioner, {name}, m = {size:,}", seconds, note=note)


def couplings(stored: Path) -> Iterator[Row]:
    """Many solves repay a compression, and a matrix that is compressed already has its couplings for nothing."""
    b = _random(zarr.open_array(stored).shape[0])
    alone, found = timed(partial(distmmf.solve, stored, b, SHIFT))
    seconds, kept = timed(partial(distmmf.preconditioner, stored, shift=SHIFT))
    yield Row(f"preconditioner, m = {len(b):,}", seconds, "one solve", alone, _note(found))
    seconds, found = timed(partial(distmmf.solve, stored, b, SHIFT, preconditioner=kept))
    yield Row("a solve with it", seconds, "one without", alone, _note(found))
    seconds, found = timed(partial(distmmf.solve, distmmf.compress(stored, tolerance=1e-4), b, SHIFT))
    yield Row("solve of its compression to 1e-4", seconds, "that of the matrix", alone, _note(found))


def _cg_steps(matrix: Any, preconditioner: Any, most: int) -> int:
    steps: list[np.ndarray] = []
    cg(matrix, _random(matrix.shape[0]), rtol=RTOL, maxiter=most, M=preconditioner, callback=steps.append)
    return len(steps)


def _jacobi(matrix: Any) -> Any:
    return diags_array(1 / matrix.diagonal())


def _nystrom(matrix: np.ndarray, shift: float, rank: int) -> LinearOperator:
    """From random columns, inverted by Woodbury's identity."""
    chosen = np.random.default_rng(0).choice(len(matrix), rank, replace=False)
    values, turn = np.linalg.eigh(matrix[np.ix_(chosen, chosen)])
    is_kept = values > 1e-12 * values[-1]
    vectors, roots, _ = np.linalg.svd(
        matrix[:, chosen] @ (turn[:, is_kept] / np.sqrt(values[is_kept])), False
    )
    return LinearOperator(matrix.shape, lambda x: x - vectors @ (x @ vectors * roots**2 / (roots**2 + shift)))


def _multigrid(matrix: csr_array) -> Any:
    import pyamg

    # PyAMG wants 32-bit indices, and sorts what it is given in place.
    narrow = csr_array((matrix.data.copy(), matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)))
    return pyamg.smoothed_aggregation_solver(narrow).aspreconditioner()
