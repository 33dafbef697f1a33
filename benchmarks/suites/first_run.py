"""What a newcomer waits for: the demo with and without compiled kernels, and small matrices in memory."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import distmmf
from benchmarks.harness import Row, run_command, timed
from benchmarks.inputs import COMMAND
from distmmf.gallery import spatial_kernel


def run(folder: Path, large: bool) -> Iterator[Row]:
    for size in (100, 1000, 2000, 3000, 4096):
        matrix = spatial_kernel(size).read(slice(None), slice(None)).astype(float)
        yield Row(f"{size:,} rows of float64 in memory", timed(partial(distmmf.factorize, matrix), 5)[0])
    if large:
        with patch.dict(os.environ, NUMBA_CACHE_DIR=str(folder / "kernels")):
            cold, warm = (run_command([*COMMAND, "demo"])[0] for _ in range(2))
        yield Row("distmmf demo, the first time", cold, "the second time", warm)
