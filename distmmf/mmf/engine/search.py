"""Search a stage's branches on the workers, and keep their best levels."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import ceil

import numpy as np

from distmmf.jobs.job import Arrays
from distmmf.kernels.search.greedy import Levels, search_branch
from distmmf.mmf.engine.active import Active, BranchBlocks, Stage
from distmmf.mmf.engine.route import Routing

SPARE_SHARE = 0.4
"""A branch also searches this share of the rows that an average one keeps, in case its levels are cheap."""
EXACT = 1e-13
"""An error below this share of the squares of a branch's rows is rounding."""
NARROW, MIDDLE, SPARSE, WIDE = 0, 1, 2, 8
"""How many siblings may join a wavelet's support. They lower its level's error, but they spread the scaling rows,
and later levels pay for that: much in a kernel, less in a graph, and little in a matrix of low rank."""


@dataclass(frozen=True)
class SearchRule:
    """How tuples are sought."""

    order: int
    siblings: int
    standing: np.ndarray
    """(any, order) tuples of active rows, which stand until knocked out."""
    may_widen: bool = True
    """Whether the trunk tries more siblings than the stages had."""

    def with_siblings(self, siblings: int) -> SearchRule:
        """A pair leaves one scaling row, which has no siblings."""
        return replace(self, siblings=min(siblings, self.order) if self.order > 2 else 0)

    def in_one_piece(self, matrix: np.ndarray, count: int) -> Levels:
        """Batch MMF of a matrix in memory. Its errors are exact."""
        return search_branch(matrix, matrix @ matrix.T, count, self.order, self.standing, self.siblings)[0]


@dataclass(frozen=True)
class Found:
    """All the levels that the branches offer, branch after branch."""

    levels: Levels
    estimates: np.ndarray
    """Each level's whole error, where `levels.errors` is the part inside its branch."""
    ranking: np.ndarray
    """Indices of levels, the cheapest first. Any leading part takes a leading part of each branch's."""
    exact: int
    """How many of the levels have no error."""

    def affordable(self, budget: float) -> int:
        return int(np.searchsorted(np.cumsum(self.estimates[self.ranking]), budget, "right"))

    def best(self, count: int) -> tuple[Levels, np.ndarray]:
        kept = np.sort(self.ranking[:count])
        return self.levels.select(kept), self.estimates[kept]


def search_stage(stage: Stage, active: Active, rule: SearchRule, wanted: int) -> Found:
    """Let every branch offer more than its share of the `wanted` levels."""
    share = wanted / len(stage.routing.rows)
    # Where few levels are wanted, few spare ones are searched.
    share += min(SPARE_SHARE * (1 - share), max(share, 0.1))
    shared = active.gather(stage), stage.routing, rule, share, not active.is_exact
    parts = stage.job.step(
        stage.name("search"), stage.label("search"), _search_group, stage.routing.groups, *shared
    )
    found = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    levels = Levels(*(found[field] for field in Levels._fields))
    exact = int(np.count_nonzero(found["costs"] == 0))
    return Found(levels, found["estimates"], np.argsort(found["costs"], kind="stable"), exact)


def _search_group(
    group: int, blocks: BranchBlocks, routing: Routing, rule: SearchRule, share: float, sketched: bool
) -> Arrays:
    # A standing tuple is defended in the branch that holds all its members, if there is one.
    standing = rule.standing
    homes = np.where(standing < 0, routing.branch_of[standing[:, :1]], routing.branch_of[standing])
    home = np.where((homes == homes[:, :1]).all(axis=1), homes[:, 0], -1)
    levels, estimates, costs = [], [], []
    for branch, (block, gram) in zip(routing.branches(group), blocks(group, routing), strict=True):
        own = routing.within(branch, standing[home == branch])
        count = min(ceil(share * len(block)), len(block) - 1)
        exact = max(EXACT * gram.diagonal().mean(), 1e-300)
        found, errors = search_branch(
            block, gram, count, rule.order, own, rule.siblings, exact, sketched=sketched
        )
        levels.append(found.renumbered(routing.members(branch)))
        estimates.append(errors)
        costs.append(np.sort(np.where(errors > exact, errors, 0)))
    joined = Levels.joined(levels)._asdict()
    return joined | {"estimates": np.concatenate(estimates), "costs": np.concatenate(costs)}
