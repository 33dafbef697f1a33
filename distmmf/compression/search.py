"""From a prepared source to a finished compression: choose designs, and carry out the promising ones."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from functools import partial
from math import sqrt

import numpy as np
from scipy.sparse.csgraph import reverse_cuthill_mckee

from distmmf.compression.basis import Basis
from distmmf.compression.collecting import collect_couplings, collect_entries
from distmmf.compression.deflation import eigenpairs_of_block, leading_eigenpairs, no_low_rank, without
from distmmf.compression.design import CORE_SIZE, Design, Sample, search_rule, shortlist
from distmmf.compression.error import Estimate, Probes, measure_error, sparse_error, sparse_parts
from distmmf.compression.fitting import Fit, fit
from distmmf.compression.goal import Goal, rounded_up, step_range
from distmmf.compression.plan import BLOCK_SIZE, BYTES_PER_COUPLING, driver_memory
from distmmf.compression.rounding import Unrounded
from distmmf.errors import TooLargeError
from distmmf.jobs.job import Job
from distmmf.linalg.low_rank import LowRank
from distmmf.mmf.engine.dense import dense_active
from distmmf.mmf.engine.held import HELD_SIZE
from distmmf.mmf.engine.insertion import insert_rows
from distmmf.mmf.engine.intake import Intake
from distmmf.mmf.engine.options import Options
from distmmf.mmf.engine.scaling import scaled
from distmmf.mmf.engine.sketch import deflated
from distmmf.mmf.engine.sketched import sketched
from distmmf.runtime import format_bytes
from distmmf.sources import Source
from distmmf.sources.sparse import in_memory

log = logging.getLogger("distmmf")

TRUST = 1.1
"""A second design is carried out only if it is predicted to beat the first one's result by this factor."""
BYTES_PER_CANDIDATE = BYTES_PER_COUPLING // 3
"""A collected coupling that is not kept takes less memory."""


def round_sparse(intake: Intake, goal: Goal, norm: float, job: Job) -> Fit:
    """The sparse matrix itself, in its own order of rows or in one that makes the gaps between columns short."""
    matrix = in_memory(scaled(intake.source, intake.exponent)).matrix

    def in_order(rows: np.ndarray) -> Fit:
        basis = Basis.unrotated(rows.astype(np.int64))
        parts = sparse_parts(matrix, basis)
        error = partial(sparse_error, parts, norm=norm)
        entries = matrix.nnz + len(rows)
        steps = step_range(
            norm, entries, goal.least_error, (goal.tolerance or 0.01) * norm * sqrt(12 / entries)
        )
        return fit(basis, parts, goal, steps, lambda approximation: Estimate(error(approximation), 0), error)

    orders = np.arange(matrix.shape[0]), reverse_cuthill_mckee(matrix, symmetric_mode=True)
    with job.runner.on_driver():
        fits = job.runner.map("Rounding", in_order, orders)
    return min(fits, key=lambda found: goal.cost(found.error, found.nbytes))


@dataclass
class Search:
    """All numbers are in the intake's scale."""

    intake: Intake
    goal: Goal
    norm: float
    seed: int
    job: Job

    def __post_init__(self) -> None:
        intake, runner = self.intake, self.job.runner
        self.matrix, self.size = scaled(intake.source, intake.exponent), intake.source.shape[0]
        self.memory = driver_memory(runner.memory, runner.slots)

    def run(self) -> Fit:
        low_rank = self.job.checkpoint("low-rank", self._find_low_rank, LowRank)
        table = self.job.checkpoint("designs", partial(self._choose, low_rank))["designs"]
        designs = [Design(int(rank), int(order), *map(float, rest)) for rank, order, *rest in table]
        low_rank = LowRank(
            *(part.copy() for part in low_rank.leading(max(design.rank for design in designs)))
        )
        best = None
        for design in designs:
            if best is None or TRUST * self._cost(design) < self._cost(best):
                found = self._carry_out(design, low_rank.leading(design.rank))
                best = min(found, best or found, key=self._cost)
        assert best is not None
        return best

    def _cost(self, outcome: Design | Fit) -> float:
        return self.goal.cost(outcome.error, outcome.nbytes)

    def _shortlist(self, sample: Sample) -> list[Design]:
        with self.job.runner.on_driver():
            return shortlist(sample, self.goal, self.memory, partial(self.job.runner.map, "Trying designs"))

    def _find_low_rank(self) -> LowRank:
        block, sketch = self.intake.block, self.intake.sketch
        if len(block) == self.size or sketch is None:
            return eigenpairs_of_block(block, self.size)
        # A block's own eigenvectors flatter low rank. If even they lose, the matrix's are not worth finding.
        half = block[::2, ::2]
        if self.size > HELD_SIZE and not any(
            design.rank
            for design in self._shortlist(
                Sample(half, eigenpairs_of_block(half, self.size), self.size, self.norm)
            )[:1]
        ):
            return no_low_rank(self.size)
        with self.job.runner.timed("Finding eigenvectors"):
            return leading_eigenpairs(self.intake, sketch, self.memory)

    def _choose(self, low_rank: LowRank) -> dict[str, np.ndarray]:
        on_block = low_rank._replace(vectors=low_rank.vectors[self.intake.block_rows].astype(np.float64))
        designs = self._shortlist(Sample(self.intake.block, on_block, self.size, self.norm))
        least = min(design.error for design in designs)
        if self.goal.tolerance is not None:
            if least > self.goal.tolerance:
                raise self._too_large(least * TRUST)
            designs = [design for design in designs if design.error <= self.goal.tolerance]
        return {"designs": np.array(designs)}

    def _too_large(self, reachable: float) -> TooLargeError:
        remedy = (
            f"A tolerance of about {rounded_up(reachable):g} can be reached; or raise"
            if reachable < 0.9
            else "Raise"
        )
        return TooLargeError(
            f"{self.intake.source.name} does not compress to a tolerance of {self.goal.tolerance:g} within the "
            f"{format_bytes(self.memory)} of memory that the job has. {remedy} the memory limit (--memory-limit)."
        )

    def _carry_out(self, design: Design, low_rank: LowRank) -> Fit:
        """Collect couplings down to the design's floor, and again further down if that was too high."""
        log.info(
            "Trying rank %d and %s: about %s for a relative error of %.2g",
            design.rank,
            f"order {design.order}" if design.order else "no rotations",
            format_bytes(design.nbytes),
            design.error,
        )
        rest = without(self.matrix, low_rank)
        basis = self._find_basis(design, rest, low_rank)
        steps = step_range(self.norm, self.size**2, self.goal.least_error, design.step)
        probes, floor = self._probes(), design.floor
        exact_error = partial(measure_error, self.matrix, norm=self.norm, job=self.job)
        while True:
            parts, reached = self._collect(rest, basis, low_rank, floor)
            finest = max(reached, steps.finest)
            with self.job.runner.timed("Rounding"):
                found = fit(
                    basis, parts, self.goal, replace(steps, finest=finest), probes.estimate, exact_error
                )
            shortfall = self.goal.shortfall(found.error, found.nbytes)
            if found.approximation.step > finest or finest == steps.finest or shortfall <= 1:
                return found
            if reached > floor:
                if self.goal.tolerance is not None:
                    raise self._too_large(found.error)
                return found
            steps = replace(steps, guess=max(floor / min(shortfall, 1000), steps.finest))
            floor = steps.guess / 2

    def _probes(self) -> Probes:
        if self.intake.sketch is None or self.size <= BLOCK_SIZE:
            return Probes(
                np.eye(self.size, dtype=np.int8), self.matrix.read(slice(None), slice(None)), self.norm
            )
        return Probes.held_out(self.intake.sketch, self.norm)

    def _find_basis(self, design: Design, rest: Source, low_rank: LowRank) -> Basis:
        if not design.order:
            return Basis.unrotated(np.arange(self.size))
        job, sketch = self.job, self.intake.sketch
        if sketch is None or self.size <= HELD_SIZE:
            active = dense_active(rest, job, self.seed)
        else:
            active = sketched(deflated(sketch, *low_rank, job) if design.rank else sketch)
        # A refit would turn every scaling row, and those angles cost more than they save.
        options = Options(design.order, CORE_SIZE, seed=self.seed)
        f = insert_rows(active, search_rule(design.order), job, options, refit_steps=0)
        return Basis.rounded(np.array(f.tuples), np.array(f.rotations), self.size, design.angle_step)

    def _collect(
        self, rest: Source, basis: Basis, low_rank: LowRank, floor: float
    ) -> tuple[Unrounded, float]:
        most = self.memory // BYTES_PER_CANDIDATE
        if basis.order:
            diagonal, collected = collect_couplings(rest, basis, floor, most, self.job)
        else:
            diagonal = (
                self.intake.active.survey.diagonal
                - np.square(low_rank.vectors, dtype=float) @ low_rank.values
            )
            collected = collect_entries(rest, floor, most, self.job)
        return Unrounded(low_rank, diagonal, collected.couplings), collected.floor
