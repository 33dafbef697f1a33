"""Choose the rows whose combination with a given one makes the best wavelet.

For a fixed `λ`, a wavelet's error is the quadratic form of `M = G − 2λA + λ²I`. Partners are therefore
chosen by forward selection, which is a partial Cholesky factorization of `M`.

Siblings, the scaling rows of one level that no later level has touched, can still be mixed at no cost by
amending that level's rotation. So a wavelet's *support* may exceed the order, if it spans no more families.
"""

from typing import NamedTuple

import numpy as np

from distmmf.kernels.jit import inner_kernel
from distmmf.kernels.lanes import load, multiply_add, store, zeros
from distmmf.kernels.memory import aligned_zeros
from distmmf.kernels.search.branch import LANES, Branch, padded_width
from distmmf.kernels.search.level import polish_wavelet

SLOT_BITS = (1 << 16) - 1


class Trial(NamedTuple):
    """The candidate being tried, and scratch for it."""

    slots: np.ndarray
    wavelet: np.ndarray
    small: np.ndarray
    """(3, support + 1, support): the candidate's `A`, its `G`, and work."""
    factor: np.ndarray
    """(support + 2, n): the Cholesky factor's rows; then the residual row of `M`, and its pivots."""


def new_trial(size: int, support: int) -> Trial:
    return Trial(
        np.zeros(support, np.int64),
        np.zeros(support),
        np.zeros((3, support + 1, support)),
        aligned_zeros((support + 2, padded_width(size)), np.float64),
    )


@inner_kernel
def select_partners(
    branch: Branch,
    active: int,
    tuples: np.ndarray,
    trial: Trial,
    given: int,
    shift: float,
    order: int,
    most: int,
) -> int:
    """Extend `trial.slots[:given]` greedily to `most` rows of `order` families; set the wavelet; return the size."""
    slots, factor, squares = trial.slots, trial.factor, branch.diagonals[1]
    residual, pivots, first = factor[-2], factor[-1], slots[0]
    for j in range(active):
        residual[j] = branch.gram[first, j] - 2 * shift * branch.block[first, j]
    for j in range(active):
        pivots[j] = squares[j] - 2 * shift * branch.diagonals[0, j] + shift * shift
    error, pivots[first] = pivots[first], -1.0
    negligible = 1e-15 * (squares[first] + shift * shift)

    size, families = 1, 1
    while size < most and error > negligible:
        if size < given:
            partner = slots[size]
        elif families < order:
            partner = _best_partner(residual, pivots, squares, active)
        else:
            partner = _best_sibling(branch, tuples, trial, size)
        if partner < 0 or _gain(residual[partner], pivots[partner], squares[partner]) == 0:
            break
        pivot = np.sqrt(pivots[partner])
        explained = residual[partner] / pivot
        _eliminate(branch, active, factor, size - 1, partner, shift, 1 / pivot, explained)
        factor[size - 1, partner], factor[size - 1, first], pivots[partner] = pivot, explained, -1.0
        error -= explained * explained
        families += not _has_sibling(branch.last_level, slots, size, partner)
        slots[size] = partner
        size += 1
    _regress(factor, slots, size, trial.wavelet)
    return size


@inner_kernel
def select_twin(branch: Branch, active: int, trial: Trial) -> bool:
    """Whether another row is a multiple of `trial.slots[0]`; if so, the trial becomes that pair.

    Wider supports are as exact, but mix rows whose own twins are still to come.
    """
    first, squares, pivots = trial.slots[0], branch.diagonals[1], trial.factor[-1]
    for j in range(active):
        pivots[j] = squares[j]
    pivots[first] = -1.0
    twin = _best_partner(branch.gram[first], pivots, squares, active)
    if not _gain(branch.gram[first, twin], pivots[twin], squares[twin]) > (1 - 1e-13) * abs(squares[first]):
        return False
    slope = branch.gram[first, twin] / squares[twin]
    trial.slots[1], trial.wavelet[0], trial.wavelet[1] = (
        twin,
        1 / np.hypot(1.0, slope),
        -slope / np.hypot(1.0, slope),
    )
    return True


@inner_kernel
def _eliminate(
    branch: Branch,
    active: int,
    factor: np.ndarray,
    step: int,
    partner: int,
    shift: float,
    scale: float,
    explained: float,
) -> None:
    """Add the partner's row to the Cholesky factor, and take it out of the residual and the pivots."""
    width, zero = factor.shape[1], zeros(factor)
    residual, pivots, start = factor[-2], factor[-1], partner * width
    for j in range(0, active, LANES):
        row = multiply_add(
            -2 * shift, load(branch.block, start + j, LANES), load(branch.gram, start + j, LANES)
        )
        for earlier in range(step):
            row = multiply_add(-factor[earlier, partner], load(factor, earlier * width + j, LANES), row)
        row, negated = multiply_add(scale, row, zero), multiply_add(-scale, row, zero)
        store(factor, step * width + j, LANES, row)
        store(residual, j, LANES, multiply_add(explained, negated, load(residual, j, LANES)))
        store(pivots, j, LANES, multiply_add(negated, row, load(pivots, j, LANES)))


@inner_kernel
def _gain(residual: float, pivot: float, squares: float) -> float:
    """How far a partner lowers `vᵀMv`; nothing if only rounding is left of it."""
    return residual * residual / pivot if pivot > 1e-13 * abs(squares) + 1e-290 else 0.0


@inner_kernel
def ranked(value: float, slot: int) -> int:
    """Floats from zero up sort like their bits. With the slot in the lowest ones, a vectorized max is an argmax."""
    return (int(np.float64(value).view(np.int64)) & ~SLOT_BITS) | slot


@inner_kernel
def _best_partner(residual: np.ndarray, pivots: np.ndarray, squares: np.ndarray, active: int) -> int:
    best = 0
    for j in range(active):
        best = max(best, ranked(_gain(residual[j], pivots[j], squares[j]), j))
    return best & SLOT_BITS


@inner_kernel
def _best_sibling(branch: Branch, tuples: np.ndarray, trial: Trial, size: int) -> int:
    best, best_gain = -1, 0.0
    for a in range(size):
        level = branch.last_level[trial.slots[a]]
        if level < 0 or _has_sibling(branch.last_level, trial.slots, a, trial.slots[a]):
            continue
        for b in range(1, tuples.shape[1]):
            j = branch.slot[tuples[level, b]] if tuples[level, b] >= 0 else -1
            if j >= 0 and branch.last_level[j] == level:
                gain = _gain(trial.factor[-2, j], trial.factor[-1, j], branch.diagonals[1, j])
                if gain > best_gain:
                    best, best_gain = j, gain
    return best


@inner_kernel
def _has_sibling(last_level: np.ndarray, slots: np.ndarray, size: int, slot: int) -> bool:
    found = False
    for a in range(size):
        found |= last_level[slots[a]] == last_level[slot]
    return found


@inner_kernel
def _regress(factor: np.ndarray, slots: np.ndarray, size: int, wavelet: np.ndarray) -> None:
    """The unit vector along (1, −β), with β the coefficients of the first row on its partners."""
    wavelet[0] = squares = 1.0
    for a in range(size - 1, 0, -1):
        value = -factor[a - 1, slots[0]]
        for b in range(a + 1, size):
            value -= factor[a - 1, slots[b]] * wavelet[b]
        wavelet[a] = value / factor[a - 1, slots[a]]
        squares += wavelet[a] * wavelet[a]
    scale = 1 / np.sqrt(squares)
    for a in range(size):
        wavelet[a] *= scale


@inner_kernel
def fit_wavelet(branch: Branch, trial: Trial, size: int) -> tuple[float, float]:
    """Polish the trial's wavelet on its support; return its error and its `λ = vᵀAv`."""
    slots, wavelet, block, gram = trial.slots, trial.wavelet, trial.small[0], trial.small[1]
    for a in range(size):
        for b in range(size):
            block[a, b] = branch.block[slots[a], slots[b]]
            gram[a, b] = branch.gram[slots[a], slots[b]]
    error = polish_wavelet(block, gram, wavelet, size, trial.small[2])
    shift = 0.0
    for a in range(size):
        for b in range(size):
            shift += wavelet[a] * block[a, b] * wavelet[b]
    return error, shift
