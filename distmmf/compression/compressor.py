"""From a matrix that has been taken in to a finished compression: choose designs, and carry out the promising ones."""

from __future__ import annotations

import logging
from dataclasses import replace

import numpy as np

from distmmf.compression.basis import CORE_SIZE, Basis, search_rule
from distmmf.compression.collecting import collect_couplings, collect_entries
from distmmf.compression.deflation import eigenpairs_of_block, leading_eigenpairs, no_low_rank, without
from distmmf.compression.design import Designer
from distmmf.compression.error import DenseGauge, products
from distmmf.compression.fitting import Fit, fit
from distmmf.compression.forecast import Design, Sample
from distmmf.compression.goal import Goal, rounded_up, step_range
from distmmf.compression.plan import BYTES_PER_CANDIDATE, BYTES_PER_COUPLING, memory_for_result
from distmmf.compression.rounding import Unrounded
from distmmf.compression.separation import Remainder, diagonal_of, hidden_count, plus_low_rank, separated
from distmmf.errors import TooLargeError
from distmmf.jobs.job import Arrays, Job
from distmmf.kernels.search.greedy import Levels
from distmmf.linalg.low_rank import LowRank
from distmmf.mmf.engine.dense import dense_active
from distmmf.mmf.engine.held import HELD_SIZE
from distmmf.mmf.engine.insertion import insert_rows
from distmmf.mmf.engine.intake import Intake
from distmmf.mmf.engine.options import Options
from distmmf.mmf.engine.random_matrix import SEARCHED
from distmmf.mmf.engine.scaling import scaled
from distmmf.mmf.engine.sketch import deflated
from distmmf.mmf.engine.sketched import sketched
from distmmf.runtime import format_bytes
from distmmf.sources import Source

log = logging.getLogger("distmmf")

MARGIN = 1.1
"""A forecast is good to about this factor."""
HIGHEST_SEPARATED_RANK = 128
LONGEST_RETREAT = 1000
"""The most that a floor is lowered from one pass to the next."""


class Compressor:
    """All its numbers are in the intake's scale."""

    def __init__(self, intake: Intake, goal: Goal, norm: float, seed: int, job: Job) -> None:
        self.intake, self.goal, self.norm, self.seed, self.job = intake, goal, norm, seed, job
        self.matrix, self.size = scaled(intake.source, intake.exponent), intake.source.shape[0]
        self.memory = memory_for_result(job.runner.memory, job.runner.slots)
        self.gauge = DenseGauge(self.matrix, intake.sketch, norm, job)
        self.ran_out_of_memory = False

    def run(self) -> Fit:
        """A second design is carried out only if the first one's result is worse than the second's forecast."""
        chosen = self.job.checkpoint("designs", self._choose)
        low_rank = LowRank(chosen["vectors"], chosen["values"])
        first, *others = (
            Design(int(rank), int(order), *rest) for rank, order, *rest in chosen["designs"].tolist()
        )
        best = self._carry_out(first, low_rank.leading(first.rank))
        for design in others:
            if MARGIN * self._cost(design) < self._cost(best):
                best = min(best, self._carry_out(design, low_rank.leading(design.rank)), key=self._cost)
        if self.ran_out_of_memory and best.error > (self.goal.tolerance or np.inf):
            raise self._too_large(MARGIN * best.error)
        return best

    def _cost(self, outcome: Design | Fit) -> float:
        return self.goal.cost(outcome.error, outcome.nbytes)

    def _choose(self) -> Arrays:
        """The shortlist, and the eigenpairs that it needs."""
        low_rank, tolerance = self._find_low_rank(), self.goal.tolerance
        designs = self._designer(low_rank).shortlist()
        if (apart := self._separate(low_rank, designs)) is not None:
            others = self._designer(apart).shortlist()
            if min(map(self._cost, others)) < min(map(self._cost, designs)):
                low_rank, designs = apart, others
        if tolerance is not None:
            if (least := min(design.error for design in designs)) > MARGIN * tolerance:
                raise self._too_large(MARGIN * least)
            designs = [design for design in designs if design.error <= max(tolerance, least)]
        vectors, values = low_rank.leading(max(design.rank for design in designs))
        return {"designs": np.array(designs), "vectors": vectors.copy(), "values": values}

    def _designer(self, low_rank: LowRank) -> Designer:
        on_block = low_rank._replace(vectors=low_rank.vectors[self.intake.block_rows].astype(np.float64))
        sample = Sample(self.intake.block, on_block, self.size, self.norm)
        return Designer(sample, self.goal, self.memory, self.job.runner)

    def _separate(self, low_rank: LowRank, designs: list[Design]) -> LowRank | None:
        """Another low-rank part, if this one leaves a mostly sparse remainder whose dense part is what costs."""
        best, sketch = min(designs, key=self._cost), self.intake.sketch
        highest = min(HIGHEST_SEPARATED_RANK, self.size // 8, len(low_rank.values))
        rank = min(max(1, *(design.rank for design in designs)), highest // 2)
        if not rank:
            return None
        count = hidden_count(self.size, self.memory)
        # The forecast cannot decide this: in a small block, rotations hide a dense part that a large matrix keeps.
        remainder = Remainder.of(self._designer(low_rank).sample, rank, count)
        error = min(best.error, self.goal.tolerance or 1) * self.norm
        if not error / 2 < remainder.dense_norm < remainder.sparse_norm:
            return None
        leading = low_rank.leading(rank)
        large = collect_entries(without(self.matrix, leading), remainder.floor, 2 * count, self.job).couplings
        with self.job.runner.timed("Separating the sparse part"):
            random, images = products(self.matrix, sketch, SEARCHED)
            # The sparse part may have hidden some weak directions.
            start = low_rank.vectors[:, : min(2 * rank + 8, highest)]
            hidden, diagonal = plus_low_rank(large, leading), self.intake.active.survey.diagonal
            return separated(start, random, images, hidden, diagonal, error)

    def _find_low_rank(self) -> LowRank:
        block, sketch = self.intake.block, self.intake.sketch
        if sketch is None:
            return eigenpairs_of_block(block, self.size)
        if not self._designer(no_low_rank(self.size)).might_want_low_rank():
            return no_low_rank(self.size)
        with self.job.runner.timed("Finding eigenvectors"):
            return leading_eigenpairs(self.intake, sketch, self.memory)

    def _too_large(self, reachable: float) -> TooLargeError:
        remedy = "Raise the memory limit (--memory-limit)"
        if reachable < 0.9:
            remedy += f", or the tolerance: about {rounded_up(reachable):g} can be reached"
        return TooLargeError(
            f"{self.intake.source.name} does not compress to a tolerance of {self.goal.tolerance:g} within the "
            f"{format_bytes(self.memory)} of memory that the job has. {remedy}."
        )

    def _carry_out(self, design: Design, low_rank: LowRank) -> Fit:
        """Collect couplings down to the design's floor, and again further down while that proves too high."""
        rotations = f"order {design.order}" if design.order else "no rotations"
        outlook = f"{format_bytes(design.nbytes)} and a relative error of {design.error:.2g}"
        log.info(
            "Using rank %d and %s, for which the random block predicts %s", design.rank, rotations, outlook
        )
        rest, goal, floor = without(self.matrix, low_rank), self.goal, design.floor
        basis = self._find_basis(design, rest, low_rank)
        steps = step_range(self.norm, self.size**2, goal.least_error, design.step)
        while True:
            parts, reached = self._collect(rest, basis, low_rank, floor)
            finest = max(reached, steps.finest)
            # The driver's peak comes now, while the workers are idle.
            self.job.runner.free_workspaces()
            with self.job.runner.timed("Rounding"):
                found = fit(basis, parts, goal, replace(steps, finest=finest), self.gauge)
            shortfall = goal.shortfall(found.error, found.nbytes)
            if found.approximation.step > finest or finest == steps.finest or shortfall <= 1:
                return found
            if reached > floor:
                self.ran_out_of_memory = True
                return found
            steps = replace(steps, guess=max(floor / min(shortfall, LONGEST_RETREAT), steps.finest))
            floor = steps.guess / 2

    def _find_basis(self, design: Design, rest: Source, low_rank: LowRank) -> Basis:
        if not design.order:
            return Basis.unrotated(np.arange(self.size))
        job, sketch = self.job, self.intake.sketch
        if sketch is None or self.size <= HELD_SIZE:
            active = dense_active(rest, job, self.seed)
        else:
            # The levels are wanted in the sketch's own scale.
            sketch = replace(sketch, exponent=0)
            active = sketched(deflated(sketch, *low_rank, job) if design.rank else sketch)
        # A refit would turn every scaling row, and all those angles would have to be stored.
        options = Options(design.order, CORE_SIZE, seed=self.seed)
        f = insert_rows(active, search_rule(design.order), job, options, refit_steps=0)
        levels = Levels(
            np.array(f.tuples), np.array(f.rotations), f.wavelet_diagonal, f.level_errors * f.norm**2
        )
        return Basis.rounded(levels, self.size, design.angle_step)

    def _collect(
        self, rest: Source, basis: Basis, low_rank: LowRank, floor: float
    ) -> tuple[Unrounded, float]:
        """The parts, and the floor above which their couplings are complete."""
        most = self.memory // BYTES_PER_CANDIDATE
        if basis.order:
            diagonal, collected = collect_couplings(rest, basis, floor, most, self.job)
        else:
            diagonal = self.intake.active.survey.diagonal - diagonal_of(low_rank)
            collected = collect_entries(rest, floor, most, self.job)
        couplings, reached = collected
        # A finer step would keep far more of these candidates than the driver can round and code.
        if (excess := couplings.nnz - self.memory // BYTES_PER_COUPLING) > 0:
            reached = max(reached, float(np.partition(np.abs(couplings.data), excess - 1)[excess - 1]))
        return Unrounded(low_rank, diagonal, couplings), reached
