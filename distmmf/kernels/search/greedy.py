"""Greedy MMF of one branch: at each level, the best candidate of a lazy queue that holds one per row."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distmmf.kernels.jit import inlined, inner_kernel, strict_kernel
from distmmf.kernels.search.branch import Branch, new_branch, retire, rotate_branch
from distmmf.kernels.search.lazy_queue import Queue, new_queue, take_best
from distmmf.kernels.search.partners import Trial, new_trial
from distmmf.kernels.search.small_rotations import smallest_rotation, turn_rows

RENEWED_AT_ONCE = 8
"""So many of a tuple's rows go to the front of the queue, as rotating may have made them cheap. The rest wait."""


def renumbered(tuples: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Tuples with row `i` called `rows[i]`. Padding stays -1."""
    return np.where(tuples < 0, -1, rows[tuples])


class Levels(NamedTuple):
    """Levels in the order in which they apply."""

    tuples: np.ndarray
    """(levels, order) rows, the wavelet first, padded with -1."""
    rotations: np.ndarray
    """(levels, order, order)."""
    diagonal: np.ndarray
    """`H[w, w]` of each wavelet."""
    errors: np.ndarray
    """Squared errors."""

    def select(self, which: slice | np.ndarray) -> "Levels":
        return Levels(*(field[which] for field in self))

    def renumbered(self, rows: np.ndarray) -> "Levels":
        """With row `i` called `rows[i]`."""
        return self._replace(tuples=renumbered(self.tuples, rows))

    @staticmethod
    def allocate(count: int, order: int) -> "Levels":
        return Levels(
            np.full((count, order), -1), np.tile(np.eye(order), (count, 1, 1)), *np.zeros((2, count))
        )

    @staticmethod
    def joined(parts: "Sequence[Levels]") -> "Levels":
        return Levels(*map(np.concatenate, zip(*parts, strict=True)))


def search_branch(
    block: np.ndarray,
    gram: np.ndarray,
    count: int,
    order: int,
    standing: np.ndarray,
    siblings: int,
    exact: float = 0.0,
    protected: int = 0,
    sketched: bool = False,
) -> tuple[Levels, np.ndarray]:
    """Retire `count` rows of a branch.

    Parameters
    ----------
    block, gram : (n, n) float64
        The branch's `A`, and the Gram matrix of its rows over all active columns.
    standing : (any, order) int
        Tuples to prefer while their members are active.
    siblings : int
        How far a wavelet's support may exceed the order.
    exact : float
        Go on past `count` while a level's error is no more than this.
    protected : int
        So many leading rows are rotated, but never retired.
    sketched : bool
        The block is an estimate, whose columns are too noisy to take out of `gram` as their rows retire.

    Returns
    -------
    levels
        Their errors are the part inside the branch, which is exact; or zero, if `sketched`.
    estimates
        Each level's whole error, as `gram` has it.
    """
    size = len(block)
    support = order + siblings
    queue = new_queue(size, order, support, standing, protected)
    most = size - 1 if exact > 0 else count
    levels = Levels.allocate(most, order)
    estimates, branch, trial = np.zeros(most), new_branch(block, gram, sketched), new_trial(size, support)
    found = _search(branch, queue, trial, levels, estimates, count, exact, np.zeros(2, np.int64))
    return levels.select(slice(found)), estimates[:found]


@strict_kernel
def _search(
    branch: Branch,
    queue: Queue,
    trial: Trial,
    levels: Levels,
    estimates: np.ndarray,
    count: int,
    exact: float,
    pair: np.ndarray,
) -> int:
    most, order = levels.tuples.shape
    slots, wavelet = trial.slots, trial.wavelet
    for level in range(most):
        active = len(branch.row) - level
        row, estimates[level] = take_best(branch, active, levels.tuples, queue, trial, level)
        size = queue.sizes[row]
        if level >= count and estimates[level] > exact:
            return level
        for a in range(size):
            queue.changed_at[branch.row[slots[a]]] = level + 1
        while size > order:
            _merge_siblings(branch, active, trial, size, levels, pair)
            size -= 1
        if not (queue.is_standing[row] or queue.protected):
            _lead_with_largest(slots, wavelet, size)

        smallest_rotation(wavelet, size, levels.rotations[level])
        rotate_branch(branch, active, slots, size, levels.rotations[level], trial.factor)
        for a in range(size):
            levels.tuples[level, a] = branch.row[slots[a]]
            branch.last_level[slots[a]] = level
        for a in range(min(size, RENEWED_AT_ONCE)):
            if branch.row[slots[a]] >= queue.protected:
                queue.errors[slots[a]] = 0.0
        levels.diagonal[level] = branch.diagonals[0, slots[0]]
        levels.errors[level] = 2 * retire(branch, active, slots[0], trial.factor[0])
        queue.errors[slots[0]] = queue.errors[active - 1]
    return most


@inner_kernel
def _lead_with_largest(slots: np.ndarray, wavelet: np.ndarray, size: int) -> None:
    """Retire the row that the wavelet most resembles, so that the others turn least."""
    for a in range(1, size):
        if abs(wavelet[a]) > abs(wavelet[0]):
            slots[0], slots[a] = slots[a], slots[0]
            wavelet[0], wavelet[a] = wavelet[a], wavelet[0]


@inlined
def _merge_siblings(
    branch: Branch, active: int, trial: Trial, size: int, levels: Levels, pair: np.ndarray
) -> None:
    """Shrink the support by one row: turn its weight into a sibling, by the least angle, in their last level."""
    slots, wavelet = trial.slots, trial.wavelet
    kept, dropped, least = 0, 0, np.inf
    for a in range(size):
        for b in range(1, size):
            tangent = abs(wavelet[b]) / (abs(wavelet[a]) + 1e-300)
            if a != b and branch.last_level[slots[a]] == branch.last_level[slots[b]] and tangent < least:
                kept, dropped, least = a, b, tangent
    tangent, turn = wavelet[dropped] / np.copysign(abs(wavelet[kept]) + 1e-300, wavelet[kept]), trial.small[0]
    turn[0, 0], turn[0, 1], turn[1, 0], turn[1, 1] = 1.0, 0.0, 0.0, 1.0
    turn_rows(turn, 0, 1, 2, tangent)
    pair[0], pair[1] = slots[kept], slots[dropped]
    rotate_branch(branch, active, pair, 2, turn, trial.factor)
    wavelet[kept] = turn[0, 0] * wavelet[kept] + turn[0, 1] * wavelet[dropped]
    slots[dropped], wavelet[dropped] = slots[size - 1], wavelet[size - 1]

    level = branch.last_level[pair[0]]
    members, rotation = levels.tuples[level], levels.rotations[level]
    first = second = 0
    for a in range(len(members)):
        if members[a] == branch.row[pair[0]]:
            first = a
        if members[a] == branch.row[pair[1]]:
            second = a
    turn_rows(rotation, first, second, len(members), tangent)
