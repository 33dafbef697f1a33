"""How often the true log-determinant lies within two standard errors of the estimate."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import distmmf
from benchmarks.harness import Row, timed
from benchmarks.systems import by_cholesky, dense_systems


def run(folder: Path, large: bool) -> Iterator[Row]:
    """Each matrix's seeds share one preconditioner, which is built in too little memory for an exact factor."""
    size, seeds = 2500, 60 if large else 10
    for name, matrix, shift in dense_systems(size):
        kept = distmmf.preconditioner(matrix, shift=shift, memory_limit="240MB")
        estimate = partial(distmmf.logdet, matrix, shift, preconditioner=kept)
        seconds, found = timed(lambda: [estimate(seed=seed) for seed in range(seeds)])  # noqa: B023
        truth = by_cholesky(matrix, shift)[1]
        scores = np.array([(each.value - truth) / each.standard_error for each in found])
        note = f"{(abs(scores) < 2).sum()} of {seeds} within two standard errors; their mean is {scores.mean():+.2f}"
        yield Row(f"logdet, {name}, m = {size:,}", seconds / seeds, note=note)
