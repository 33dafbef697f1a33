"""What the order and the core of an MMF cost in error, storage and time. See docs/choosing.md."""

import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from scipy.stats import gmean

import distmmf
from benchmarks.frontier import matrices, mmf_bytes
from benchmarks.harness import Row
from distmmf.mmf.engine.options import DEFAULT_CORE_SIZE, DEFAULT_ORDER

DEFAULT = (DEFAULT_ORDER, DEFAULT_CORE_SIZE)


def run(folder: Path, large: bool) -> Iterator[Row]:
    settings = [(2, 64), (4, 16), DEFAULT, (4, 256), (8, 64), (16, 64)]
    if large:
        settings = list(product((2, 4, 8, 16), (16, 64, 256)))
    costs: dict[tuple[int, int], list[tuple[float, ...]]] = {setting: [] for setting in settings}
    for _, matrix in matrices():
        distmmf.factorize(matrix)
        for order, core_size in settings:
            start = time.process_time()
            f = distmmf.factorize(matrix, order=order, core_size=core_size)
            costs[order, core_size].append((f.relative_error, mmf_bytes(f), time.process_time() - start))

    default = gmean(costs[DEFAULT])
    for (order, core_size), measured in costs.items():
        mean = gmean(measured)
        note = "error × {:.2f}, storage × {:.2f}".format(*(mean / default)[:2])
        case = f"CPU time, geometric mean, order {order}, core {core_size}"
        yield Row(case, mean[2], "the defaults", default[2], note)
