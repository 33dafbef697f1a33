"""pMMF, the C++ peer, through a command that the user supplies.

PMMF_COMMAND is run as `COMMAND MATRIX ORDER CORE`, where MATRIX is a float64 .npy file or a symmetric sparse Matrix
Market file. It factorizes on two threads and prints one JSON object with "seconds" (without loading) and
"relative_error" (in the Frobenius norm).
"""

import json
import os
import shlex
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from threading import Event

import numpy as np
import psutil
from scipy.io import mmwrite

from benchmarks.harness import Row, run_command, timed
from distmmf.mmf.result.factorization import Factorization
from distmmf.sources import Source


@dataclass(frozen=True)
class Figures:
    seconds: float
    relative_error: float
    gigabytes: float

    def __str__(self) -> str:
        return f"error {self.relative_error:.4f}, {self.gigabytes:.2f} GB"


def measure(factorize: Callable[[], Factorization]) -> Figures:
    """distmmf's figures. Memory is the peak resident sum of this process and its cluster, resting use included."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    finished = Event()

    def watch() -> int:
        peak = 0
        while not finished.wait(0.02):
            peak = max(peak, sum(member.memory_info().rss for member in family))
        return peak

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            seconds, f = timed(factorize)
        finally:
            finished.set()
    return Figures(seconds, f.relative_error, watching.result() / 1e9)


def pmmf(matrix: Source, order: int, core_size: int, folder: Path) -> Figures | None:
    """pMMF's figures on a matrix, or None where PMMF_COMMAND is not set."""
    command = os.environ.get("PMMF_COMMAND")
    if not command:
        return None
    everything = slice(0, matrix.shape[0])
    if matrix.is_sparse:
        path = folder / "peer.mtx"
        mmwrite(path, matrix.read_sparse(everything), symmetry="symmetric")
    else:
        path = folder / "peer.npy"
        np.save(path, matrix.read(everything, everything).astype(np.float64))
    _, gigabytes, output = run_command([*shlex.split(command), str(path), str(order), str(core_size)])
    path.unlink()
    figures = json.loads(output)
    return Figures(figures["seconds"], figures["relative_error"], gigabytes)


def beside_pmmf(case: str, ours: Figures, peer: Figures | None = None) -> Row:
    if peer is None:
        return Row(case, ours.seconds, note=str(ours))
    return Row(case, ours.seconds, "pMMF, in memory", peer.seconds, f"{ours}; pMMF: {peer}")
