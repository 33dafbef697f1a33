"""The two halves of a step of preconditioned MINRES, for several systems at once.

`vectors` is (7, systems, m) and `scalars` is (systems, 6); the constants below name their entries. Row j of
`image` belongs to the system `active[j]`. Between the halves, the caller preconditions `image`.
"""

import numpy as np

from distmmf.kernels.jit import kernel
from distmmf.kernels.sparse_products import multiply_rows

SEARCH, LANCZOS, PREVIOUS, DIRECTION, LAST_DIRECTION, SOLUTION, RESIDUAL = range(7)
BETA, REMAINING, COSINE, SINE, ABOVE, FAR_ABOVE = range(6)


@kernel
def _inverse(value: float) -> float:
    """Zero for a system whose iteration has ended exactly."""
    return 1 / value if value != 0 else 0.0


@kernel
def _dot(first: np.ndarray, second: np.ndarray) -> float:
    total = 0.0
    for i in range(len(first)):
        total += first[i] * second[i]
    return total


@kernel
def extend_lanczos(
    image: np.ndarray,
    shift: float,
    active: np.ndarray,
    vectors: np.ndarray,
    scalars: np.ndarray,
    record: np.ndarray,
) -> None:
    """Turn `image = C v` into the next Lanczos vector of `C + shift I`, unscaled, and note α in `record[:, 0]`."""
    for j, system in enumerate(active):
        row, search, lanczos = image[j], vectors[SEARCH, system], vectors[LANCZOS, system]
        previous, beta, alpha = vectors[PREVIOUS, system], scalars[system, BETA], 0.0
        for i in range(len(row)):
            row[i] += shift * search[i] - beta * previous[i]
            alpha += search[i] * row[i]
        for i in range(len(row)):
            row[i] -= alpha * lanczos[i]
            previous[i] = lanczos[i]
        record[system, 0] = alpha


@kernel
def improve_solution(
    image: np.ndarray,
    preconditioned: np.ndarray,
    active: np.ndarray,
    vectors: np.ndarray,
    scalars: np.ndarray,
    record: np.ndarray,
    norms: np.ndarray,
) -> None:
    """Extend the QR factors of the Lanczos matrix by one Givens rotation, and update the solution by it.

    `record[:, 1:]` gets β and the residual's preconditioned norm, and `norms` its plain one.
    """
    for j, system in enumerate(active):
        row, next_search, own = image[j], preconditioned[j], scalars[system]
        alpha, beta = record[system, 0], np.sqrt(max(_dot(row, next_search), 0.0))
        delta = own[COSINE] * own[ABOVE] + own[SINE] * alpha
        pivot, far_above = own[SINE] * own[ABOVE] - own[COSINE] * alpha, own[FAR_ABOVE]
        own[FAR_ABOVE], own[ABOVE] = own[SINE] * beta, -own[COSINE] * beta
        by_beta, by_gamma = _inverse(beta), _inverse(np.hypot(pivot, beta))
        cosine, sine = pivot * by_gamma, beta * by_gamma
        length, remaining = cosine * own[REMAINING], sine * own[REMAINING]
        own[BETA], own[REMAINING], own[COSINE], own[SINE] = beta, remaining, cosine, sine

        search, solution = vectors[SEARCH, system], vectors[SOLUTION, system]
        direction, last = vectors[DIRECTION, system], vectors[LAST_DIRECTION, system]
        for i in range(len(row)):
            fresh = (search[i] - far_above * last[i] - delta * direction[i]) * by_gamma
            last[i], direction[i] = direction[i], fresh
            solution[i] += length * fresh
        lanczos, residual, squares = vectors[LANCZOS, system], vectors[RESIDUAL, system], 0.0
        for i in range(len(row)):
            search[i] = next_search[i] * by_beta
        for i in range(len(row)):
            lanczos[i] = row[i] * by_beta
            residual[i] = sine * sine * residual[i] - remaining * cosine * lanczos[i]
            squares += residual[i] * residual[i]
        record[system, 1], record[system, 2], norms[system] = beta, remaining, np.sqrt(squares)


@kernel
def take_sparse_steps(
    pointers: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    shift: float,
    inverse_diagonals: np.ndarray,
    active: np.ndarray,
    vectors: np.ndarray,
    scalars: np.ndarray,
    records: np.ndarray,
    norms: np.ndarray,
    goals: np.ndarray,
) -> int:
    """Whole steps on a CSR matrix, for one or two systems that each have a diagonal preconditioner.

    It takes a step for each of the `records`, or stops when a system meets its goal. It returns how many it took.
    """
    image, preconditioned = np.empty_like(inverse_diagonals), np.empty_like(inverse_diagonals)
    for taken in range(len(records)):
        multiply_rows(pointers, indices, values, vectors[SEARCH], image, 0, image.shape[1])
        extend_lanczos(image, shift, active, vectors, scalars, records[taken])
        for system in active:
            for i in range(image.shape[1]):
                preconditioned[system, i] = image[system, i] * inverse_diagonals[system, i]
        improve_solution(image, preconditioned, active, vectors, scalars, records[taken], norms)
        if not (norms[0] > goals[0] and norms[-1] > goals[-1]):
            return taken + 1
    return len(records)
