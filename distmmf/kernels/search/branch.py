"""A branch while it is searched: its block `A` and its Gram matrix `G`, with the active rows in the leading slots."""

from typing import NamedTuple

import numpy as np

from distmmf.kernels.jit import inner_kernel
from distmmf.kernels.lanes import load, multiply_add, store, zeros
from distmmf.kernels.memory import aligned_zeros

LANES = 8


class Branch(NamedTuple):
    """Arrays indexed by slot. Retiring a row moves the last active one into its slot."""

    block: np.ndarray
    gram: np.ndarray
    diagonals: np.ndarray
    """(2, n): those of `A` and `G`, contiguous."""
    row: np.ndarray
    """The row in each slot."""
    slot: np.ndarray
    """The slot of each row."""
    last_level: np.ndarray
    """The level that last rotated each slot; negative and distinct before any has. Equal ones are *siblings*."""
    is_sketched: bool
    """Whether retired columns stay in `G`."""


def padded_width(size: int) -> int:
    """Whole cache lines, so that loops need no tail; an odd number, so that a column spreads over the cache."""
    return LANES * (-(-size // LANES) | 1)


def new_branch(block: np.ndarray, gram: np.ndarray, is_sketched: bool) -> Branch:
    size = len(block)
    padded = aligned_zeros((2, size, padded_width(size)), np.float64)
    padded[0, :, :size], padded[1, :, :size] = block, gram
    diagonals = aligned_zeros((2, padded_width(size)), np.float64)
    diagonals[:, :size] = np.diagonal(block), np.diagonal(gram)
    return Branch(
        padded[0], padded[1], diagonals, np.arange(size), np.arange(size), -1 - np.arange(size), is_sketched
    )


@inner_kernel
def rotate_branch(
    branch: Branch, active: int, slots: np.ndarray, size: int, rotation: np.ndarray, work: np.ndarray
) -> None:
    """Rotate the rows and columns `slots[:size]` of `A` and `G`. `work` is scratch of size + 1 rows like theirs."""
    _rotate_symmetric(branch.block, active, slots, size, rotation, work)
    _rotate_symmetric(branch.gram, active, slots, size, rotation, work)
    for a in range(size):
        branch.diagonals[0, slots[a]] = branch.block[slots[a], slots[a]]
        branch.diagonals[1, slots[a]] = branch.gram[slots[a], slots[a]]


@inner_kernel
def _rotate_symmetric(
    matrix: np.ndarray, active: int, slots: np.ndarray, size: int, rotation: np.ndarray, work: np.ndarray
) -> None:
    width = matrix.shape[1]
    for a in range(size):
        for j in range(0, active, LANES):
            total = zeros(matrix)
            for b in range(size):
                total = multiply_add(rotation[a, b], load(matrix, slots[b] * width + j, LANES), total)
            store(work, a * width + j, LANES, total)
        for b in range(size):
            corner = 0.0
            for c in range(size):
                corner += rotation[b, c] * work[a, slots[c]]
            work[size, b] = corner
        for b in range(size):
            work[a, slots[b]] = work[size, b]
    for a in range(size):
        for j in range(0, active, LANES):
            store(matrix, slots[a] * width + j, LANES, load(work, a * width + j, LANES))
    for a in range(size):
        column = slots[a]
        for j in range(active):
            matrix[j, column] = work[a, j]


@inner_kernel
def retire(branch: Branch, active: int, slot: int, column: np.ndarray) -> float:
    """Take a row out of `A` and its column out of `G`; return the squares of its entries beside the diagonal."""
    block, gram, last = branch.block, branch.gram, active - 1
    for j in range(active):
        column[j] = block[slot, j]
    column[slot] = column[last]
    for j in range(active):
        block[slot, j], gram[slot, j] = block[last, j], gram[last, j]
    for j in range(last):
        block[j, slot], gram[j, slot] = block[j, last], gram[j, last]
    branch.slot[branch.row[last]] = slot
    branch.slot[branch.row[slot]] = -1
    branch.row[slot], branch.last_level[slot] = branch.row[last], branch.last_level[last]
    branch.diagonals[0, slot], branch.diagonals[1, slot] = block[slot, slot], gram[slot, slot]

    squares = 0.0
    for i in range(0 if branch.is_sketched else last):
        entry, start = column[i], i * gram.shape[1]
        if entry != 0:
            squares += entry * entry
            for j in range(0, last, LANES):
                store(
                    gram,
                    start + j,
                    LANES,
                    multiply_add(-entry, load(column, j, LANES), load(gram, start + j, LANES)),
                )
            branch.diagonals[1, i] = gram[i, i]
    return squares
