"""A first run spends most of its time compiling. The slowest kernels are compiled while the matrix is being read."""

from __future__ import annotations

from threading import Thread
from typing import TYPE_CHECKING

import numpy as np

from distmmf.jobs.job import Job
from distmmf.kernels.search.greedy import Levels
from distmmf.mmf.engine.held import HELD_SIZE
from distmmf.mmf.engine.search import SearchRule
from distmmf.mmf.engine.trunk import refit

if TYPE_CHECKING:
    from distributed import Client

_MATRIX = 1 / (1 + np.abs(np.subtract.outer(np.arange(4.0), np.arange(4.0))))


def compile_ahead(job: Job, size: int, order: int) -> None:
    """Start compiling the search and, on a cluster, the refit. A small matrix is read too soon for that to help."""
    if size > HELD_SIZE:
        compile_search_ahead()
        if job.runner.client is not None:
            _compile_refit_ahead(job.runner.client, order)


def compile_search_ahead() -> None:
    """Compile the search in the background. Workers that share this process's cache will load it from there."""
    Thread(target=_search, name="distmmf-compile").start()


def _compile_refit_ahead(client: Client, order: int) -> None:
    """Have one worker compile the trunk's refit for the driver, as a process compiles one kernel at a time."""
    from distributed import fire_and_forget

    fire_and_forget(client.submit(_refit, order, pure=False))


def _search() -> None:
    SearchRule(2, 0, np.empty((0, 2), np.int64)).in_one_piece(_MATRIX, 1)


def _refit(order: int) -> None:
    levels = Levels.allocate(1, order)
    levels.tuples[0, :2], levels.errors[0] = (0, 1), 1.0
    refit(_MATRIX, levels, 1)
