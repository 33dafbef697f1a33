"""A row's links are its strongest entries beside the diagonal."""

import numpy as np

from distmmf.kernels.jit import inner_kernel


@inner_kernel
def keep_strongest(neighbours: np.ndarray, strengths: np.ndarray, row: int, strength: float) -> float:
    """Insert into a descending list in place of its weakest, and return the new weakest."""
    place = len(strengths) - 1
    while place > 0 and strengths[place - 1] < strength:
        neighbours[place], strengths[place] = neighbours[place - 1], strengths[place - 1]
        place -= 1
    neighbours[place], strengths[place] = row, strength
    return strengths[-1]
