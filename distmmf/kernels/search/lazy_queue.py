"""Each row's best candidate tuple, renewed only when it comes to the front."""

from typing import NamedTuple

import numpy as np

from distmmf.kernels.jit import inlined, inner_kernel
from distmmf.kernels.search.branch import Branch
from distmmf.kernels.search.partners import (
    SLOT_BITS,
    Trial,
    fit_wavelet,
    ranked,
    select_partners,
    select_twin,
)

SCOUTS = 2
SHIFT_SPREAD = 0.6
"""`λ` has local minima, so one scout starts on each side of a row's diagonal entry. Their distance from it is this
share of the norm of the row's other entries."""
STANDING_MARGIN = 1.1
"""A challenger beats a standing tuple only with an error this many times lower."""
QUEUE_SLACK = 1.1
"""A renewed candidate is taken without looking further if its error grew by no more than this."""
SWAPS = 8
"""So many of the winning tuple's members are each offered up for a better one."""


class Queue(NamedTuple):
    """Each row's best candidate. `errors` goes by slot, the rest by row."""

    errors: np.ndarray
    members: np.ndarray
    wavelets: np.ndarray
    sizes: np.ndarray
    found_at: np.ndarray
    """The level at which the candidate was found; it is stale if a member has changed since."""
    changed_at: np.ndarray
    standing: np.ndarray
    """(n, order): the standing tuple whose wavelet each row is, or -1."""
    is_standing: np.ndarray
    protected: int
    """Rows below this have no candidate, and never retire."""


def new_queue(size: int, order: int, support: int, standing: np.ndarray, protected: int) -> Queue:
    by_wavelet = np.full((size, order), -1)
    by_wavelet[standing[:, 0]] = standing
    return Queue(
        errors=np.where(np.arange(size) < protected, np.inf, 0.0),
        members=np.zeros((size, support), np.int64),
        wavelets=np.zeros((size, support)),
        sizes=np.zeros(size, np.int64),
        found_at=np.full(size, -1),
        changed_at=np.zeros(size, np.int64),
        standing=by_wavelet,
        is_standing=np.zeros(size, bool),
        protected=protected,
    )


@inlined
def take_best(
    branch: Branch, active: int, tuples: np.ndarray, queue: Queue, trial: Trial, level: int
) -> tuple[int, float]:
    """Put the best candidate into the trial, after trying to swap its members. Return its row and its error."""
    row = _next_row(branch, active, tuples, queue, trial, level)
    error, shift = fit_wavelet(branch, trial, _seat_candidate(branch, queue, row, trial))
    if queue.is_standing[row] or queue.sizes[row] < 3:
        return row, error
    for member in range(1, min(queue.sizes[row], SWAPS + 1)):
        given = _seat_candidate(branch, queue, row, trial) - 1
        for a in range(member, given):
            trial.slots[a] = trial.slots[a + 1]
        size = select_partners(branch, active, tuples, trial, given, shift, tuples.shape[1], len(trial.slots))
        swapped_error, swapped_shift = fit_wavelet(branch, trial, size)
        if swapped_error < 0.999 * error:
            error, shift = swapped_error, swapped_shift
            _enqueue(branch, queue, trial, size, error, False)
    return row, fit_wavelet(branch, trial, _seat_candidate(branch, queue, row, trial))[0]


@inner_kernel
def _seat_candidate(branch: Branch, queue: Queue, row: int, trial: Trial) -> int:
    for a in range(queue.sizes[row]):
        trial.slots[a], trial.wavelet[a] = branch.slot[queue.members[row, a]], queue.wavelets[row, a]
    return queue.sizes[row]


@inlined
def _next_row(branch: Branch, active: int, tuples: np.ndarray, queue: Queue, trial: Trial, level: int) -> int:
    """The row with the best candidate, renewing stale ones as they come to the front."""
    while True:
        front = ranked(queue.errors[0], 0)
        for j in range(active):
            front = min(front, ranked(queue.errors[j], j))
        slot = front & SLOT_BITS
        row, least = branch.row[slot], queue.errors[slot]
        is_fresh = queue.found_at[row] >= 0
        for a in range(queue.sizes[row]):
            is_fresh &= queue.changed_at[queue.members[row, a]] <= queue.found_at[row]
        if is_fresh:
            return row
        _renew(branch, active, tuples, queue, trial, slot)
        queue.found_at[row] = level
        if queue.errors[slot] <= QUEUE_SLACK * least:
            return row


@inlined
def _renew(branch: Branch, active: int, tuples: np.ndarray, queue: Queue, trial: Trial, slot: int) -> None:
    """Find the best candidate of the row in `slot`: short scouts for `λ`, a full search, then the standing tuple."""
    row, order, support = branch.row[slot], queue.standing.shape[1], len(trial.slots)
    trial.slots[0] = slot
    if select_twin(branch, active, trial):
        _enqueue(branch, queue, trial, 2, 0.0, False)
        return
    diagonal = branch.diagonals[0, slot]
    spread = SHIFT_SPREAD * np.sqrt(max(branch.diagonals[1, slot] - diagonal * diagonal, 0.0))
    best, best_shift = np.inf, diagonal
    for attempt in range(SCOUTS + 1):
        is_scout = attempt < SCOUTS
        start = diagonal + (2 * attempt - 1) * spread if is_scout else best_shift
        most = min(order, max(4, 1 + order // 2)) if is_scout else support
        size = select_partners(branch, active, tuples, trial, 1, start, order, most)
        error, shift = fit_wavelet(branch, trial, size)
        if attempt == 0 or error < best:
            best, best_shift = error, shift
            _enqueue(branch, queue, trial, size, error, False)

    given = _seat_standing(branch, queue.standing[row], trial.slots)
    if given:
        size = select_partners(branch, active, tuples, trial, given, best_shift, given, support)
        error = fit_wavelet(branch, trial, size)[0] / STANDING_MARGIN
        if error < best:
            _enqueue(branch, queue, trial, size, error, True)


@inner_kernel
def _enqueue(branch: Branch, queue: Queue, trial: Trial, size: int, error: float, is_standing: bool) -> None:
    row = branch.row[trial.slots[0]]
    queue.errors[trial.slots[0]], queue.sizes[row], queue.is_standing[row] = error, size, is_standing
    for a in range(size):
        queue.members[row, a], queue.wavelets[row, a] = branch.row[trial.slots[a]], trial.wavelet[a]


@inner_kernel
def _seat_standing(branch: Branch, members: np.ndarray, slots: np.ndarray) -> int:
    """Put a standing tuple's slots in `slots`; return their number, or 0 if it has been knocked out."""
    size = 0
    while size < len(members) and members[size] >= 0:
        slots[size] = branch.slot[members[size]]
        if slots[size] < 0:
            return 0
        size += 1
    return size
