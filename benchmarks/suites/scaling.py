"""What would cap a large cluster: the driver's share of a job, as the matrix grows."""

import pickle
import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

import distmmf
from benchmarks.harness import Row, timed
from benchmarks.inputs import write_kernel
from distmmf.runtime import Runner
from distmmf.runtime.cluster import local_cluster


def run(folder: Path, large: bool) -> Iterator[Row]:
    with local_cluster(2, None) as client:
        factorize = partial(
            distmmf.factorize, out=folder / "out", core_size=256, client=client, overwrite=True
        )
        factorize(write_kernel(folder / "matrix", 2048))
        for size in (8192, 16384, 32768, 49152) if large else (4096, 8192):
            source, steps = write_kernel(folder / "matrix", size), []
            with patch.object(Runner, "map", _recording(Runner.map, steps)):
                seconds, _ = timed(partial(factorize, source))
            shutil.rmtree(source)
            serial = seconds - sum(elapsed for elapsed, tasks, _ in steps if tasks > 1)
            traffic = sum(len(pickle.dumps(sent)) for *_, sent in steps)
            note = (
                f"{sum(tasks for _, tasks, _ in steps)} tasks in {len(steps)} steps; "
                f"{traffic / 1e6:.0f} MB through the driver ({traffic / (4 * size**2):.1%} of the matrix)"
            )
            yield Row(f"{size:,} rows: outside parallel steps", serial, "the whole job", seconds, note)
    yield _on_many_workers(folder, 16 if large else 4, 16384 if large else 4096)


def _on_many_workers(folder: Path, workers: int, size: int) -> Row:
    """With more workers than cores this shows no gain, only what so many cost."""
    source, results = write_kernel(folder / "matrix", size), []
    for count in (workers, 2):
        with local_cluster(count, "1GB") as client:
            factorize = partial(distmmf.factorize, source, folder / "out", core_size=256, overwrite=True)
            results.append(timed(partial(factorize, client=client), repeats=3))
    (many, f), (two, other) = results
    note = f"the same graph: {np.array_equal(f.rotations, other.rotations)}"
    return Row(f"{size:,} rows on {workers} worker processes", many, "two workers", two, note)


def _recording(run_step, steps: list):
    def recorded(runner, label, function, items, *shared):
        started = time.perf_counter()
        results = run_step(runner, label, function, items, *shared)
        steps.append((time.perf_counter() - started, len(results), (shared, results)))
        return results

    return recorded
