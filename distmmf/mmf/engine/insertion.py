"""The one operation: insert the rows of an active matrix into a graph of standing tuples."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from math import ceil, inf, sqrt

import numpy as np

from distmmf.errors import TooLargeError
from distmmf.jobs.job import Job
from distmmf.kernels.apply.rotate import rotate_rows
from distmmf.kernels.search.greedy import Levels, renumbered
from distmmf.mmf.engine.active import Active, Compression, Stage
from distmmf.mmf.engine.options import Options
from distmmf.mmf.engine.route import Routing, route
from distmmf.mmf.engine.search import search_stage
from distmmf.mmf.engine.start import Start
from distmmf.mmf.engine.trunk import REFIT_STEPS, assemble, factorize_trunk
from distmmf.mmf.result.factorization import Factorization

CAUTION = 0.9
"""The share of the remaining tolerance that a stage plans to use, as its errors are estimates."""
DRIVER_SIZE = 2048
"""So few survivors are finished sooner on the driver than a cluster could be told about them."""
WORTHWHILE_SHARE = 0.02
"""Under a tolerance, stages end once one retires less of the rows than this."""


class Insertion:
    """The state between stages. Errors are squared, and in the active matrix's scale."""

    def __init__(self, start: Start, job: Job, options: Options, largest_core: int) -> None:
        self.job, self.options, self.largest_core, self.exponent = job, options, largest_core, start.exponent
        self.active: Active = start.active
        self.search, self.coordinates = start.search, start.coordinates
        self.squared_norm = float(self.active.survey.squares.sum())
        self.rows = np.arange(len(self.coordinates))
        """The input's number of each active row."""
        self.stages: list[Levels] = []
        self.spent = 0.0
        # A resumed job must cut its work as its checkpoints are cut, whatever its cluster.
        self.slots = int(job.checkpoint("slots", lambda: {"count": np.array(job.runner.slots)})["count"])

    def run(
        self, core_size: int, trunk_size: int, tolerance: float | None, refit_steps: int = REFIT_STEPS
    ) -> Factorization:
        """Retire rows until `core_size` are left, or until one more would exceed the relative error `tolerance`."""
        budget = inf if tolerance is None else tolerance**2 * self.squared_norm
        with ExitStack() as stack:
            while len(self.rows) > trunk_size:
                size = len(self.rows)
                retired = self._run_stage(trunk_size, budget)
                if (
                    tolerance is not None
                    and retired < WORTHWHILE_SHARE * size
                    and size - retired > trunk_size
                ):
                    self._require_core_in_memory()
                    core_size = len(self.rows)
                    break
                if retired and len(self.rows) <= DRIVER_SIZE:
                    stack.enter_context(self.job.runner.on_driver())
            return self._finish(core_size, budget, refit_steps)

    def _run_stage(self, least_size: int, budget: float) -> int:
        """Route, search and compress; return how many rows were retired."""
        size, number = len(self.rows), len(self.stages) + 1
        wanted = size - max(least_size, ceil(self.active.surviving_share * size))
        with self.job.runner.timed(f"Stage {number} ({size:,} rows): route"):
            rows, edges = route(self.active.survey, self.coordinates)
        routing = Routing(rows, edges, self.active.group_size(len(edges) - 1, self.slots))
        stage = Stage(self.job, number, routing, self.options.seed)
        found = search_stage(stage, self.active.gather(stage), self.search, wanted)

        # Duplicates in different branches meet in the next stage, so a nearly exact stage stays exact.
        count = min(wanted, found.exact if 2 * found.exact >= wanted else len(found.ranking))
        count = min(count, found.affordable(CAUTION * (budget - self.spent)))
        while count:
            levels, estimates = found.best(count)
            compression = Compression(
                routing, levels.tuples, levels.rotations, routing.without(levels.tuples[:, 0])
            )
            inside = float(levels.errors.sum())
            active, outside = self.active.compress(stage, compression, self.spent + inside)
            if self.spent + inside + outside <= budget:
                self._advance(active, compression, _with_error_outside(levels, estimates, outside))
                break
            count = count * 2 // 3
        self._remove_inputs(number, compressed=count > 0)
        return count

    def _advance(self, active: Active, compression: Compression, levels: Levels) -> None:
        survivors = compression.survivors.rows
        self.stages.append(levels.renumbered(self.rows))
        self.spent += float(levels.errors.sum())
        rotate_rows(self.coordinates, levels.tuples, levels.rotations)
        self.search = replace(
            self.search, standing=surviving_tuples(self.search.standing, survivors, len(self.rows))
        )
        self.active, self.rows, self.coordinates = active, self.rows[survivors], self.coordinates[survivors]

    def _remove_inputs(self, number: int, compressed: bool) -> None:
        self.job.scratch.remove(f"stage-{number}/branches/")
        if compressed:
            self.job.scratch.remove(f"stage-{number - 1}/")

    def _require_core_in_memory(self) -> None:
        if len(self.rows) <= self.largest_core:
            return
        needed = len(self.rows)
        while len(self.rows) > self.largest_core:
            self._run_stage(self.largest_core, inf)
        raise TooLargeError(
            f"The tolerance {self.options.tolerance:g} needs a core of about {needed:,} rows, but memory holds one of "
            f"{self.largest_core:,}, whose relative error is {sqrt(self.spent / self.squared_norm):.3g}. "
            "Raise the tolerance, the order or the memory limit."
        )

    def _finish(self, core_size: int, budget: float, refit_steps: int) -> Factorization:
        """Search the trunk in one task, and put the result together."""
        order = np.argsort(self.rows)
        matrix = self.job.checkpoint("trunk", lambda: {"matrix": self.active.to_array()})["matrix"]
        matrix = matrix[np.ix_(order, order)]
        matrix, rows = (matrix + matrix.T) / 2, self.rows[order]
        search = replace(self.search, standing=surviving_tuples(self.search.standing, order, len(rows)))
        last, core = factorize_trunk(
            matrix, search, len(rows) - core_size, budget - self.spent, refit_steps, self.job
        )

        levels = Levels.joined([*self.stages, last.renumbered(rows)])
        return assemble(levels, rows, matrix, core, self.squared_norm, self.exponent)


def surviving_tuples(tuples: np.ndarray, survivors: np.ndarray, size: int) -> np.ndarray:
    """The tuples none of whose members has been retired, with rows numbered by their place in `survivors`."""
    place = np.full(size, -1)
    place[survivors] = np.arange(len(survivors))
    placed = renumbered(tuples, place)
    return placed[((placed >= 0) | (tuples < 0)).all(axis=1)]


def _with_error_outside(levels: Levels, estimates: np.ndarray, outside: float) -> Levels:
    """Share out the error that was measured outside the branches, as the estimates have it."""
    shares = np.maximum(estimates - levels.errors, 0)
    shares = shares / shares.sum() if shares.any() else np.full(len(shares), 1 / len(shares))
    return levels._replace(errors=levels.errors + outside * shares)
