"""The active matrix of a stage. Sketched, held and sparse ones differ only in these methods."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from distmmf.jobs.job import Job
from distmmf.mmf.engine.route import Routing
from distmmf.mmf.engine.survey import Survey

BranchBlocks = Callable[[int, Routing], Iterator[tuple[np.ndarray, np.ndarray]]]
"""A function that a worker calls to get the block `A` and the Gram matrix `G` of each branch of a group."""


@dataclass(frozen=True)
class Stage:
    """One round of routing, search and retirement."""

    job: Job
    folder: str
    """The folder in scratch that all stages of one search share."""
    number: int
    routing: Routing
    seed: int
    kept_levels: int = 0
    """How many levels this attempt keeps. Under a tolerance, one that costs too much is repeated with fewer."""

    def name(self, part: str) -> str:
        """The name of one of its steps, and of that step's folder in scratch."""
        return f"{self.folder}/stage-{self.number}-{len(self.routing.rows)}/{part}"

    @property
    def attempt_folder(self) -> str:
        """Where this attempt writes, apart from all others."""
        return self.name(f"levels-{self.kept_levels}")

    def output(self, part: str) -> str:
        return f"{self.attempt_folder}/{part}"

    def label(self, action: str) -> str:
        return f"Stage {self.number} ({len(self.routing.rows):,} rows): {action}"


@dataclass(frozen=True)
class Retirement:
    """The levels that a stage keeps, branch after branch, and the rows that survive them."""

    routing: Routing
    tuples: np.ndarray
    rotations: np.ndarray
    diagonal: np.ndarray
    survivors: Routing
    """The next active matrix has these rows, in this order."""

    def levels(self, branches: range) -> slice:
        """Where the levels of consecutive branches lie."""
        ends = [branches.start, branches.stop]
        return slice(*(self.routing.branch_edges[ends] - self.survivors.branch_edges[ends]))

    @property
    def bounds(self) -> list[tuple[int, int]]:
        """The rows of the next matrix that each group leaves."""
        return [(int(span.start), int(span.stop)) for span in map(self.survivors.span, self.routing.groups)]

    def new_rows(self, branch: int) -> np.ndarray:
        """For each row of a branch, its number in the next matrix, or -1 for a wavelet."""
        rows = np.full(len(self.routing.members(branch)), -1)
        rows[self.routing.within(branch, self.survivors.members(branch))] = range(
            *self.survivors.branch_edges[branch : branch + 2]
        )
        return rows


def heirs(retirement: Retirement) -> np.ndarray:
    """For each row, the survivor that has most of it, by its number in the next matrix.

    A wavelet's heir is the partner that it was turned into most, or that partner's heir.
    """
    tuples, heir = retirement.tuples, np.arange(len(retirement.routing.rows))
    partners = tuples[np.arange(len(tuples)), 1 + np.abs(retirement.rotations[:, 1:, 0]).argmax(axis=1)]
    # A level of one row passes nothing on, and any survivor will do.
    heir[tuples[:, 0]] = np.where(partners < 0, retirement.survivors.rows[0], partners)
    while not np.array_equal(further := heir[heir], heir):
        heir = further
    number = np.empty_like(heir)
    number[retirement.survivors.rows] = np.arange(len(retirement.survivors.rows))
    return number[heir]


class Active(Protocol):
    """A symmetric matrix that workers can read, and that has been surveyed."""

    @property
    def survey(self) -> Survey: ...

    @property
    def is_exact(self) -> bool:
        """Whether the blocks that it gathers are the matrix's own, and not estimates."""

    @property
    def branch_size(self) -> int:
        """The most rows in a branch."""

    @property
    def surviving_share(self) -> float:
        """The share of the rows that a stage should keep. Keeping more is more accurate, and takes more stages."""

    def group_size(self, branches: int, slots: int) -> int:
        """How many of so many branches one task should take, where `slots` tasks run at once."""

    def gather(self, stage: Stage) -> BranchBlocks:
        """Bring each group's rows together."""

    def retire(self, stage: Stage, retirement: Retirement, spent: float) -> tuple[Active, float]:
        """Apply the levels. Return the survivors' matrix, and the squared error outside the branches' own blocks.

        `spent` is the squared error that is certain so far.
        """

    def to_array(self) -> np.ndarray:
        """The whole matrix, in float64."""
