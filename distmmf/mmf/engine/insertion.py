"""The one operation: insert the rows of an active matrix into a graph of standing tuples."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from math import ceil, inf, sqrt

import numpy as np

from distmmf.errors import TooLargeError
from distmmf.jobs.job import Job
from distmmf.jobs.scratch import Scratch
from distmmf.kernels.search.greedy import Levels, renumbered
from distmmf.mmf.engine.active import Active, Retirement, Stage, heirs
from distmmf.mmf.engine.estimates import shared_out, with_held_out_error
from distmmf.mmf.engine.held import HELD_SIZE, HeldMatrix
from distmmf.mmf.engine.measure import Measurement, measure
from distmmf.mmf.engine.options import MEASURED_SIZE, Options
from distmmf.mmf.engine.plan import largest_core
from distmmf.mmf.engine.route import Routing, route
from distmmf.mmf.engine.search import SearchRule, search_stage
from distmmf.mmf.engine.sketched import SketchedMatrix
from distmmf.mmf.engine.sparse import SparseMatrix
from distmmf.mmf.engine.trunk import REFIT_STEPS, assemble, factorize_trunk
from distmmf.mmf.result.factorization import Factorization
from distmmf.sources import Source

CAUTION = 0.9
"""The share of the remaining tolerance that a stage plans to use, as its errors are estimates."""
SKETCH_CAUTION = 0.9
"""All stages from the sketch together plan to use this share. Exceeding the tolerance would cost another pass."""
WORTHWHILE_SHARE = 0.02
"""Under a tolerance, stages end once one retires less of the rows than this."""


def insert_rows(
    active: Active,
    rule: SearchRule,
    job: Job,
    options: Options,
    exponent: int = 0,
    refit_steps: int = REFIT_STEPS,
) -> Factorization:
    """Find all levels of a matrix that has been divided by 2 to the power `exponent`.

    The rule's standing tuples are kept unless they are knocked out. Rows retire until the options' core is left, or
    until one more would exceed their tolerance. From a sketch without its source, `H` and the errors are estimates,
    and `info["standard_error"]` is that of the relative error.
    """
    return _Insertion(active, rule, job, options).run(exponent, refit_steps)


class _Insertion:
    """The state between stages. Errors are squared, and in the active matrix's scale."""

    def __init__(self, active: Active, rule: SearchRule, job: Job, options: Options) -> None:
        self.active, self.rule, self.job, self.options = active, rule, job, options
        self.size, self.squared_norm = len(active.survey.squares), float(active.survey.squares.sum())
        self.budget = inf if options.tolerance is None else options.tolerance**2 * self.squared_norm
        self.rows = np.arange(self.size)
        """The input's number of each active row."""
        self.levels = Levels.allocate(0, rule.order)
        self.folder, self.stage_count = job.new_folder("search"), 0
        self.small_job = Job(job.runner, Scratch())
        """For stages that the driver finishes sooner than it could tell a cluster, or a checkpoint, about them."""
        self.last_output: str | None = None
        self.largest_core = largest_core(job.runner.memory)
        self.slots = job.runner.slots
        if isinstance(active, SparseMatrix):
            # Its groups follow the cluster, but a resumed job must cut them as its checkpoints are cut.
            self.slots = int(job.checkpoint("slots", lambda: {"count": np.array(self.slots)})["count"])

    @property
    def spent(self) -> float:
        return float(self.levels.errors.sum())

    def run(self, exponent: int, refit_steps: int) -> Factorization:
        core_size, trunk_size = self.options.least_core(self.size), self.options.trunk_size(self.size)
        if not self._run_stages(trunk_size, self.budget):
            self._require_core_in_memory()
            core_size = len(self.rows)
        f = self._finish(core_size, exponent, refit_steps)
        if isinstance(self.active, SketchedMatrix):
            return with_held_out_error(f, self.active.sketch, self.job)
        return f

    def _run_stages(self, least_size: int, budget: float) -> bool:
        """Run stages until so few rows are left. False if the budget ends them sooner."""
        is_worthwhile = True
        while True:
            # A sparse matrix that fills in is sketched too, so this can happen after any stage.
            if isinstance(self.active, SketchedMatrix) and self.active.source is not None:
                self._sketch_and_measure(self.active.source, self.active.sketch.exponent, least_size, budget)
            elif len(self.rows) <= least_size or not is_worthwhile:
                return len(self.rows) <= least_size
            is_worthwhile = len(self.rows) > least_size and self._run_stage(least_size, budget)

    def _sketch_and_measure(self, source: Source, exponent: int, least_size: int, budget: float) -> None:
        """Take the fine levels from the sketch. One pass then makes them exact, and gives the survivors' matrix."""
        earlier, rows, size = self.levels, self.rows, max(least_size, MEASURED_SIZE)
        allowed = budget - self.spent
        planned = self.spent + SKETCH_CAUTION * allowed
        while len(self.rows) > size and self._run_stage(size, planned):
            pass
        while len(self.rows) > (fitting := max(size, self.largest_core)):
            self._run_stage(fitting, inf)

        number = np.full(self.size, -1)
        number[rows] = np.arange(len(rows))
        found = self.levels.select(slice(len(earlier.tuples), None)).renumbered(number)
        found, exact = self._measured_within(source, exponent, found, allowed)
        found = found._replace(diagonal=exact.diagonal, errors=shared_out(exact.squared_error, found.errors))
        place = np.searchsorted(exact.rows, number[self.rows])
        self.rule = replace(self.rule, standing=renumbered(self.rule.standing, place))
        self.levels, self.rows = Levels.joined([earlier, found.renumbered(rows)]), rows[exact.rows]
        self.active = HeldMatrix(exact.block.astype(source.dtype), self.options.seed)
        if exact.squared_error > allowed:
            raise self._too_large("more rows than memory holds, which is")

    def _measured_within(
        self, source: Source, exponent: int, levels: Levels, allowed: float
    ) -> tuple[Levels, Measurement]:
        """Measure levels. If their estimates were too hopeful, which is rare, give up the last ones and repeat."""
        least = max(source.shape[0] - self.largest_core, 0)
        while True:
            expected = levels.errors.sum() / (self.squared_norm or 1)
            exact = measure(source, *levels[:2], self.job, exponent, expected_error=expected)
            if exact.squared_error <= allowed or len(levels.tuples) <= least:
                return levels, exact
            shares = np.cumsum(shared_out(1.0, levels.errors))
            count = np.searchsorted(shares, CAUTION * allowed / exact.squared_error)
            levels = levels.select(slice(max(count, least)))

    def _run_stage(self, least_size: int, budget: float) -> bool:
        """Route, search and retire. Return whether that retired enough rows to be worth another stage."""
        size, self.stage_count = len(self.rows), self.stage_count + 1
        wanted = size - max(least_size, ceil(self.active.surviving_share * size))
        is_small = size <= HELD_SIZE or isinstance(self.active, HeldMatrix)
        job = self.small_job if is_small else self.job
        with job.runner.on_driver() if is_small else nullcontext():
            with job.runner.timed(f"Stage {self.stage_count} ({size:,} rows): route"):
                rows, edges = route(self.active.survey, self.active.branch_size)
            routing = Routing(rows, edges, self.active.group_size(len(edges) - 1, self.slots))
            stage = Stage(job, self.folder, self.stage_count, routing, self.options.seed)
            count = self._search_and_retire(stage, wanted, budget)
        return budget == inf or count >= WORTHWHILE_SHARE * size

    def _search_and_retire(self, stage: Stage, wanted: int, budget: float) -> int:
        """Retire up to `wanted` rows, and return their number."""
        before, spent, routing = self.active, self.spent, stage.routing
        found = search_stage(stage, before, self.rule, wanted)
        # Duplicates in different branches meet in the next stage, so a nearly exact stage stays exact.
        count = min(wanted, found.exact if 2 * found.exact >= wanted else len(found.ranking))
        count = min(count, found.affordable(CAUTION * (budget - spent)))
        while count:
            stage, (levels, estimates) = replace(stage, kept_levels=count), found.best(count)
            survivors = routing.without(levels.tuples[:, 0])
            retirement = Retirement(routing, levels.tuples, levels.rotations, levels.diagonal, survivors)
            inside = float(levels.errors.sum())
            active, outside = before.retire(stage, retirement, spent + inside)
            if spent + inside + outside <= budget:
                errors = levels.errors + shared_out(outside, np.maximum(estimates - levels.errors, 0))
                self._advance(active, retirement, levels._replace(errors=errors))
                break
            stage.job.scratch.discard(stage.attempt_folder)
            count = count * 2 // 3
        stage.job.scratch.discard(stage.name("branches"))
        if count and self.last_output is not None:
            stage.job.scratch.discard(self.last_output)
        if count:
            # A sparse matrix that has turned dense is read again: to be measured, or when the job resumes.
            self.last_output = stage.attempt_folder if type(self.active) is type(before) else None
        return count

    def _advance(self, active: Active, retirement: Retirement, levels: Levels) -> None:
        self.levels = Levels.joined([self.levels, levels.renumbered(self.rows)])
        self.rule = replace(self.rule, standing=_inherited(self.rule.standing, heirs(retirement)))
        self.active, self.rows = active, self.rows[retirement.survivors.rows]

    def _require_core_in_memory(self) -> None:
        if (needed := len(self.rows)) > self.largest_core:
            self._run_stages(self.largest_core, inf)
            raise self._too_large(f"about {needed:,} rows, but memory holds one of")

    def _too_large(self, need: str) -> TooLargeError:
        return TooLargeError(
            f"The tolerance {self.options.tolerance:g} needs a core of {need} "
            f"{len(self.rows):,}, whose relative error is {sqrt(self.spent / self.squared_norm):.3g}. "
            "Raise the tolerance, the order or the memory limit, or use compress."
        )

    def _finish(self, core_size: int, exponent: int, refit_steps: int) -> Factorization:
        """Search the trunk in one piece, and put the result together."""
        order = np.argsort(self.rows)
        matrix = self.active.to_array()[np.ix_(order, order)]
        matrix, rows = (matrix + matrix.T) / 2, self.rows[order]
        rule = replace(self.rule, standing=renumbered(self.rule.standing, np.argsort(order)))
        with self.job.runner.on_driver():
            last, core = factorize_trunk(
                matrix, rule, len(rows) - core_size, self.budget - self.spent, refit_steps, self.job
            )
        levels = Levels.joined([self.levels, last.renumbered(rows)])
        return assemble(levels, rows, matrix, core, self.squared_norm, exponent)


def _inherited(tuples: np.ndarray, heir: np.ndarray) -> np.ndarray:
    """The standing tuples of the next matrix. A retired member's heir takes its place, unless it is a member too."""
    placed = renumbered(tuples, heir)
    members = np.sort(placed, axis=1)
    return placed[~((members[:, 1:] == members[:, :-1]) & (members[:, 1:] >= 0)).any(axis=1)]
