"""The paper's search: fit a rotation to each candidate tuple, and keep the one of least error.

A rotation has the wavelet in its first row. `dictionary[size]` holds orthogonal matrices of that size in the
leading corners of a (count, order, order) array.
"""

import numpy as np

from distmmf.kernels.jit import kernel
from distmmf.kernels.search.level import level_error, polish_wavelet
from distmmf.kernels.search.small_rotations import smallest_rotation

DICTIONARY, EIGENVECTORS, OPTIMAL = range(3)
JACOBI_SWEEPS = 30


@kernel
def following_tuples(first: np.ndarray, rows: int, tuples: np.ndarray) -> None:
    """Fill `tuples` with the combinations of `range(rows)` in lexicographic order, beginning at `first`."""
    count, size = tuples.shape
    for a in range(size):
        tuples[0, a] = first[a]
    for index in range(1, count):
        carry = size - 1
        while tuples[index - 1, carry] == rows - size + carry:
            carry -= 1
        for a in range(size):
            tuples[index, a] = tuples[index - 1, a] if a < carry else tuples[index - 1, carry] + 1 + a - carry


@kernel
def best_candidate(
    matrix: np.ndarray,
    gram: np.ndarray,
    candidates: np.ndarray,
    rule: int,
    dictionary: np.ndarray,
    rotation: np.ndarray,
) -> tuple[int, float]:
    """The index and error of the first best row of `candidates`; its fit goes to `rotation`, for `settle`."""
    size = candidates.shape[1]
    block, block_gram, trial = np.empty((size, size)), np.empty((size, size)), np.empty((size, size))
    work = np.empty((size + 1, size))
    best, least = 0, np.inf
    for index in range(len(candidates)):
        for a in range(size):
            for b in range(size):
                block[a, b] = matrix[candidates[index, a], candidates[index, b]]
                block_gram[a, b] = gram[candidates[index, a], candidates[index, b]]
        if rule == DICTIONARY:
            row, error = _fit_from_dictionary(block, block_gram, dictionary[size], trial)
        else:
            row, error = _fit_from_eigenvectors(block, block_gram, rule, trial, work)
        if error < least:
            best, least = index, error
            for a in range(size):
                for b in range(size):
                    rotation[a, b] = trial[(row + a) % size, b]
    return best, least


@kernel
def _fit_from_dictionary(
    block: np.ndarray, gram: np.ndarray, entries: np.ndarray, rotation: np.ndarray
) -> tuple[int, float]:
    size = len(block)
    best, best_row, least = 0, 0, np.inf
    for entry in range(len(entries)):
        for row in range(size):
            error = level_error(block, gram, entries[entry, row], size)
            if error < least:
                best, best_row, least = entry, row, error
    for a in range(size):
        for b in range(size):
            rotation[a, b] = entries[best, a, b]
    return best_row, least


@kernel
def _fit_from_eigenvectors(
    block: np.ndarray, gram: np.ndarray, rule: int, vectors: np.ndarray, work: np.ndarray
) -> tuple[int, float]:
    """The best eigenvector of the block, or the best of the minima of the error that they lead down to."""
    size = len(block)
    _eigenvectors(block, vectors, work)
    best, least = 0, np.inf
    for row in range(size):
        if rule == OPTIMAL:
            error = polish_wavelet(block, gram, vectors[row], size, work)
        else:
            error = level_error(block, gram, vectors[row], size)
        if error < least:
            best, least = row, error
    return best, least


@kernel
def _eigenvectors(block: np.ndarray, vectors: np.ndarray, work: np.ndarray) -> None:
    """Cyclic Jacobi: the rows of `vectors` become the eigenvectors of `block`."""
    size = len(block)
    negligible = 0.0
    for a in range(size):
        for b in range(size):
            work[a, b] = block[a, b]
            vectors[a, b] = a == b
            negligible = max(negligible, 1e-14 * abs(block[a, b]))
    for _ in range(JACOBI_SWEEPS):
        diagonal = True
        for p in range(size):
            for q in range(p):
                if abs(work[p, q]) > negligible:
                    diagonal = False
                    _annihilate(work, vectors, p, q)
        if diagonal:
            break


@kernel
def _annihilate(block: np.ndarray, vectors: np.ndarray, p: int, q: int) -> None:
    gap, coupling = block[q, q] - block[p, p], 2 * block[p, q]
    tangent = coupling / (gap + np.copysign(np.hypot(gap, coupling), gap))
    cosine = 1 / np.sqrt(1 + tangent * tangent)
    sine = tangent * cosine
    for a in range(len(vectors)):
        x, y = block[p, a], block[q, a]
        block[p, a], block[q, a] = cosine * x - sine * y, sine * x + cosine * y
        x, y = vectors[p, a], vectors[q, a]
        vectors[p, a], vectors[q, a] = cosine * x - sine * y, sine * x + cosine * y
    for a in range(len(vectors)):
        x, y = block[a, p], block[a, q]
        block[a, p], block[a, q] = cosine * x - sine * y, sine * x + cosine * y


@kernel
def settle(
    members: np.ndarray, rotation: np.ndarray, size: int, rule: int, choose_wavelet: bool | np.bool_
) -> None:
    """Turn a fit into a level. Which row of a rotation replaces which member is free: each takes the nearest.

    With `choose_wavelet` the member that weighs most in the wavelet moves to the front, to be retired.
    """
    if choose_wavelet:
        heaviest = 0
        for a in range(size):
            if abs(rotation[0, a]) > abs(rotation[0, heaviest]):
                heaviest = a
        members[0], members[heaviest] = members[heaviest], members[0]
        for a in range(size):
            rotation[a, 0], rotation[a, heaviest] = rotation[a, heaviest], rotation[a, 0]
    if rule == OPTIMAL:
        smallest_rotation(rotation[0].copy(), size, rotation)
        return
    for slot in range(1, size):
        nearest = slot
        for row in range(slot, size):
            if abs(rotation[row, slot]) > abs(rotation[nearest, slot]):
                nearest = row
        for b in range(size):
            rotation[slot, b], rotation[nearest, b] = rotation[nearest, b], rotation[slot, b]
    for slot in range(size):
        if rotation[slot, slot] < 0:
            for b in range(size):
                rotation[slot, b] = -rotation[slot, b]
