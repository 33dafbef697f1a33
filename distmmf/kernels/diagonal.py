"""The share of some columns `J` in the diagonal of `QCQᵀ`, which is `Σ_j R[a, j] Q[a, j]` with `R = QC`."""

from typing import NamedTuple

import numpy as np

from distmmf.kernels.jit import inner_kernel, kernel, strict_kernel
from distmmf.kernels.lanes import load, multiply_add, store, zeros

COLUMNS = 16
"""So many columns of `Q` are formed at once."""


class Paths(NamedTuple):
    """How rows pass from level to level. A column of `Q` is sparse, and these lead to its entries."""

    first_level: np.ndarray
    """(m,) the first level that rotates each row, or the number of levels."""
    next_level: np.ndarray
    """(levels, order) the same for each member, after that level."""


def paths_of(tuples: np.ndarray, size: int) -> Paths:
    count, order = tuples.shape
    rows = np.where(tuples < 0, size, tuples).ravel()
    uses = np.argsort(rows, kind="stable")
    is_repeat = rows[uses[1:]] == rows[uses[:-1]]
    first_level, next_level = np.full(size + 1, count, np.int32), np.full(tuples.size, count, np.int32)
    next_level[uses[:-1][is_repeat]] = uses[1:][is_repeat] // order
    first_level[rows[uses[::-1]]] = uses[::-1] // order
    return Paths(first_level[:size], next_level.reshape(count, order))


class Work(NamedTuple):
    """Scratch for `add_diagonal`."""

    basis: np.ndarray
    """(m, 16) columns of `Q`; zero between calls."""
    is_due: np.ndarray
    """A byte for each level, in whole words; zero between calls."""
    before: np.ndarray
    """(order, 16): a tuple's rows of `basis`."""
    places: np.ndarray
    """(2, any): the levels of some entries of `Q`, and the places in `R` of their partners."""
    entries: np.ndarray


@strict_kernel
def add_diagonal(
    rotated: np.ndarray,
    first_column: int,
    columns: np.ndarray,
    tuples: np.ndarray,
    rotations: np.ndarray,
    paths: Paths,
    diagonal: np.ndarray,
    work: Work,
) -> None:
    """Add to each level's `diagonal` entry the share of the `columns` of `rotated`, which begins at `first_column`.

    The columns are best ordered by their first level, so that those formed together take the same levels.
    """
    basis, is_due, words, held = work.basis, work.is_due, work.is_due.view(np.uint64), 0
    for left in range(0, len(columns), COLUMNS):
        count = min(COLUMNS, len(columns) - left)
        for j in range(count):
            row = first_column + columns[left + j]
            if paths.first_level[row] < len(tuples):
                basis[row, j], is_due[paths.first_level[row]] = 1.0, 1
        for word in range(len(words)):
            for level in range(8 * word, 8 * word + 8 if words[word] else 0):
                if not is_due[level]:
                    continue
                is_due[level], wavelet = 0, tuples[level, 0]
                _rotate_basis(tuples[level], rotations[level], work)
                for j in range(count):
                    work.places[0, held], work.places[1, held] = (
                        level,
                        wavelet * rotated.shape[1] + columns[left + j],
                    )
                    work.entries[held] = basis[wavelet, j]
                    held += basis[wavelet, j] != 0
                _pass_on(tuples, level, paths, basis, is_due)
                if held + COLUMNS > len(work.entries):
                    held = _add_held(rotated, work, held, diagonal)
    _add_held(rotated, work, held, diagonal)


@inner_kernel
def _rotate_basis(members: np.ndarray, rotation: np.ndarray, work: Work) -> None:
    size, half = 0, COLUMNS // 2
    while size < len(members) and members[size] >= 0:
        for j in range(0, COLUMNS, half):
            store(work.before, size * COLUMNS + j, half, load(work.basis, members[size] * COLUMNS + j, half))
        size += 1
    for a in range(size):
        left = right = zeros(work.basis)
        for b in range(size):
            left = multiply_add(rotation[a, b], load(work.before, b * COLUMNS, half), left)
            right = multiply_add(rotation[a, b], load(work.before, b * COLUMNS + half, half), right)
        store(work.basis, members[a] * COLUMNS, half, left)
        store(work.basis, members[a] * COLUMNS + half, half, right)


@inner_kernel
def _add_held(rotated: np.ndarray, work: Work, held: int, diagonal: np.ndarray) -> int:
    """Each partner is a miss of the cache. In a loop of their own, many are fetched at once."""
    for i in range(held):
        work.entries[i] *= rotated.flat[work.places[1, i]]
    for i in range(held):
        diagonal[work.places[0, i]] += work.entries[i]
    return 0


@inner_kernel
def _pass_on(tuples: np.ndarray, level: int, paths: Paths, basis: np.ndarray, is_due: np.ndarray) -> None:
    """Mark the levels that take this one's rows next, and clear the rows that no level takes."""
    for member in range(tuples.shape[1]):
        if tuples[level, member] < 0:
            break
        following = paths.next_level[level, member]
        if following < len(tuples):
            is_due[following] = 1
        else:
            for j in range(COLUMNS):
                basis[tuples[level, member], j] = 0.0


@kernel
def squares_of_rows(panel: np.ndarray, rows: np.ndarray) -> float:
    """The sum of squares of some rows, in float64."""
    total = 0.0
    for row in rows:
        entries, squares = panel[row], 0.0
        for j in range(len(entries)):
            squares += np.float64(entries[j]) * np.float64(entries[j])
        total += squares
    return total
