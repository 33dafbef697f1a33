"""The loops of a sparse inverse factor: choose each row's neighbours, gather their entries, and regress on them."""

import numpy as np

from distmmf.kernels.jit import kernel

_RUN = 64
# A row that its neighbours explain to within this share is, but for rounding, a combination of them.
_LEAST_PIVOT = 1e-12


@kernel
def _replace_weakest(strengths: np.ndarray, columns: np.ndarray, strength: float, column: int) -> None:
    """The pair is a heap with the weakest first."""
    place = 0
    while 2 * place + 1 < len(strengths):
        child = 2 * place + 1
        if child + 1 < len(strengths) and strengths[child + 1] < strengths[child]:
            child += 1
        if strengths[child] >= strength:
            break
        strengths[place], columns[place] = strengths[child], columns[child]
        place = child
    strengths[place], columns[place] = strength, column


@kernel
def keep_earlier_neighbours(
    tile: np.ndarray,
    top: int,
    left: int,
    scale: np.ndarray,
    turns: np.ndarray,
    strengths: np.ndarray,
    columns: np.ndarray,
) -> None:
    """Update each row's heap (h, k) of the largest `|C[i, j]| scale[j]` among the j with `turns[j] < turns[i]`."""
    width = tile.shape[1]
    weights, others = scale[left : left + width], turns[left : left + width]
    for i in range(len(tile)):
        turn, weakest = turns[top + i], strengths[i, 0]
        for start in range(0, width, _RUN):
            # Few entries get in, so a run is first tested as a whole, which vectorizes.
            run = slice(start, start + _RUN)
            entries, run_weights, run_turns, found = tile[i, run], weights[run], others[run], False
            for j in range(len(entries)):
                found |= (abs(entries[j]) * run_weights[j] > weakest) & (run_turns[j] < turn)
            for j in range(len(entries) if found else 0):
                strength = abs(entries[j]) * run_weights[j]
                if (strength > weakest) & (run_turns[j] < turn):
                    _replace_weakest(strengths[i], columns[i], strength, left + start + j)
                    weakest = strengths[i, 0]


@kernel
def gather_entries(
    tile: np.ndarray,
    top: int,
    left: int,
    members: np.ndarray,
    places: np.ndarray,
    done: np.ndarray,
    out: np.ndarray,
) -> None:
    """For each flat place `(i, p)` in `members` (m, k), copy `C[members[i, p], members[i, : p + 1]]` to `out`.

    Each row of `members` ascends, and tiles come from the left, so `done` counts the entries copied so far.
    """
    right = left + tile.shape[1]
    for request in range(len(places)):
        i, position = divmod(places[request], members.shape[1])
        row, wanted, count = tile[members[i, position] - top], members[i], done[request]
        while count <= position and wanted[count] < right:
            out[request, count] = row[wanted[count] - left]
            count += 1
        done[request] = count


@kernel
def regress_on_neighbours(
    blocks: np.ndarray, positions: np.ndarray, shift: float, removed: np.ndarray, out: np.ndarray
) -> None:
    """Rows `out` (n, q) of the inverse factor: the last row of `L⁻¹`, where `L Lᵀ` is a row's local matrix.

    That matrix is `blocks[i]` (k, k; its lower triangle) on the rows `positions[i]` (q), the row itself last, plus
    the shift and less `removed[i]` (q, q) if there is any. A neighbour that adds nothing is left out. If the row's
    own pivot is not positive, it is only scaled.
    """
    size = positions.shape[1]
    root = np.empty((size, size))
    for i in range(len(blocks)):
        block, chosen, weights, magnitude = blocks[i], positions[i], out[i], 0.0
        for j in range(size):
            row = root[j]
            for p in range(size):
                row[p] = block[max(chosen[j], chosen[p]), min(chosen[j], chosen[p])]
            row[j] += shift
            magnitude = abs(row[j])
            for p in range(size if len(removed) else 0):
                row[p] -= removed[i, j, p]
            for earlier in range(j):
                factor, other = root[earlier, j], root[earlier]
                for p in range(size):
                    row[p] -= factor * other[p]
            is_padding = j < size - 1 and chosen[j] == chosen[-1]
            scale = row[j] ** -0.5 if row[j] > _LEAST_PIVOT * magnitude and not is_padding else 0.0
            for p in range(size):
                row[p] *= scale
        if root[-1, -1] == 0:
            weights[:] = 0
            weights[-1] = magnitude**-0.5 if magnitude else 0.0
            continue
        for j in range(size - 1, -1, -1):
            total = 1.0 if j == size - 1 else 0.0
            for p in range(j + 1, size):
                total -= root[j, p] * weights[p]
            weights[j] = total / root[j, j] if root[j, j] else 0.0
