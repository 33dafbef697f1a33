"""A factorization in progress, in memory, and the greedy search for its next level."""

from math import comb
from typing import Any

import numpy as np

from distmmf.kernels.search.candidates import best_candidate, following_tuples, settle
from distmmf.kernels.search.greedy import renumbered
from distmmf.kernels.search.knockout import apply_level, float_row
from distmmf.mmf.paper.method import Method
from distmmf.mmf.result.factorization import Factorization
from distmmf.mmf.result.probes import probe_vectors
from distmmf.runtime import Runner

# About a twentieth of a second: long beside the overhead of a task.
STEPS_PER_BATCH = 50_000_000


class LevelBuilder:
    """The levels found so far for the leading rows of `matrix`, and what they leave of those rows."""

    def __init__(self, matrix: np.ndarray, method: Method, runner: Runner, size: int) -> None:
        self.method, self.runner = method, runner
        self.random = np.random.default_rng(method.seed)
        # Entries are squared, and would overflow near 1e±150. A power of two scales them without rounding.
        self.exponent = int(np.frexp(np.abs(matrix).max())[1])
        self.matrix = np.ldexp(matrix, -self.exponent)
        self.rotated = self.matrix[:size, :size].copy()
        self.count = 0
        self.tuples = np.full((len(matrix), method.order), -1, np.int64)
        self.rotations = np.tile(np.eye(method.order), (len(matrix), 1, 1))
        self.diagonal, self.errors = np.zeros(len(matrix)), np.zeros(len(matrix))

    @property
    def active(self) -> np.ndarray:
        return np.delete(np.arange(len(self.rotated)), self.tuples[: self.count, 0])

    def descend(self, core_size: int) -> None:
        """Batch: add the best level, again and again, until `core_size` rows are active."""
        while len(active := self.active) > core_size:
            size, level = min(self.method.order, len(active)), self.count
            if self.method.search == "exhaustive":
                members, rotation = self._search_exhaustively(active, size)
            else:
                members, rotation = self._search_by_correlation(active, size)
            settle(members, rotation, size, self.method.rule, True)
            self.tuples[level, :size], self.rotations[level, :size, :size] = members, rotation
            self.diagonal[level], self.errors[level] = apply_level(
                self.rotated, self.tuples, self.rotations, level
            )
            self.count += 1

    def insert_next_row(self, core_size: int) -> None:
        """InsertRow: the next row floats through the standing levels, and a new level follows them."""
        row = len(self.rotated)
        self.rotated = self.matrix[: row + 1, : row + 1].copy()
        standing, method = self.tuples[: self.count], self.method
        float_row(
            self.rotated,
            row,
            standing,
            self.rotations,
            self.diagonal,
            self.errors,
            method.rule,
            method.dictionary,
        )
        self.descend(core_size)

    def _search_exhaustively(self, active: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        block = self.rotated[np.ix_(active, active)]
        shared = (block, block @ block, size, self.method.rule, self.method.dictionary)
        total, step = comb(len(active), size), max(STEPS_PER_BATCH // self.method.fit_steps, 1)
        batches = [(start, min(start + step, total)) for start in range(0, total, step)]
        if len(batches) == 1:
            winners = [_best_of_batch(batches[0], *shared)]
        else:
            winners = self.runner.map("candidates", _best_of_batch, batches, *shared)
        _, members, rotation = min(winners, key=lambda winner: winner[0])
        return active[members], rotation.copy()

    def _search_by_correlation(self, active: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        first = self.random.integers(len(active))
        products = np.abs(self.rotated @ self.rotated[active[first]])[active]
        norms = np.sqrt(np.einsum("ij,ij->i", self.rotated, self.rotated))[active]
        affinity = products / np.where(norms > 0, norms, 1)
        affinity[first] = np.inf
        members = active[np.argsort(-affinity, kind="stable")[:size]]
        rows = self.rotated[members]
        block = np.ascontiguousarray(rows[:, members])
        return members, _best_of_batch(
            (0, 1), block, rows @ rows.T, size, self.method.rule, self.method.dictionary
        )[2]

    def result(self, labels: np.ndarray | None, info: dict[str, Any], rows: np.ndarray) -> Factorization:
        """The factorization of the matrix whose row `rows[i]` is row `i` here."""
        tuples, active = self.tuples[: self.count], self.active
        active = active[np.argsort(rows[active])]
        norm, probes = np.linalg.norm(self.matrix), np.empty_like(probe_vectors(len(rows)), np.float64)
        probes[rows] = self.matrix @ probe_vectors(len(rows))[rows]
        return Factorization(
            tuples=renumbered(tuples, rows),
            rotations=self.rotations[: self.count],
            wavelet_diagonal=np.ldexp(self.diagonal[: self.count], self.exponent),
            core_indices=rows[active],
            core=np.ldexp(self.rotated[np.ix_(active, active)], self.exponent),
            level_errors=self.errors[: self.count] / (norm**2 or 1),
            norm=float(np.ldexp(norm, self.exponent)),
            labels=labels,
            info=info,
            extras={"probes": np.ldexp(probes, self.exponent)},
        )


def _best_of_batch(
    ranks: tuple[int, int], block: np.ndarray, gram: np.ndarray, size: int, rule: int, dictionary: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """The error, members and fit of the best among a range of the lexicographically ordered tuples."""
    start, stop = ranks
    candidates, rotation = np.empty((stop - start, size), np.int64), np.empty((size, size))
    following_tuples(_combination(start, len(block), size), len(block), candidates)
    index, error = best_candidate(block, gram, candidates, rule, dictionary, rotation)
    return error, candidates[index].copy(), rotation


def _combination(rank: int, rows: int, size: int) -> np.ndarray:
    members: list[int] = []
    for row in range(rows):
        if len(members) == size:
            break
        with_row = comb(rows - row - 1, size - len(members) - 1)
        if rank < with_row:
            members.append(row)
        else:
            rank -= with_row
    return np.array(members, np.int64)
