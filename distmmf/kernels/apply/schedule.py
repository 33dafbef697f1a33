"""Run levels on a pool that holds each row only from its first level until it retires.

Taken depth first, the levels need so few rows at a time that those in use stay in the processor's cache.
"""

from typing import NamedTuple

import numpy as np

from distmmf.kernels.jit import strict_kernel


class Schedule(NamedTuple):
    """An order for some levels, and a slot in the pool for each of their rows."""

    levels: np.ndarray
    """The level at each step. It comes after all earlier levels that share a row with it."""
    slots: np.ndarray
    """(steps, order): each step's tuple, by its rows' slots. A retired row's slot is used again."""
    arrivals: np.ndarray
    """(rows that are rotated, 3): the step before which a row enters the pool, the row, and its slot."""
    slot_count: int


def depth_first(tuples: np.ndarray, size: int) -> Schedule:
    """The schedule in which each level closely follows those that it depends on."""
    tuples, count = np.array(tuples), len(tuples)
    earlier, slots = np.full((2, *tuples.shape), -1)
    levels, stack, visited = np.full((3, count), -1)
    last_level, slot_of, free = np.full((3, size), -1)
    _sort_levels(tuples, last_level, earlier, visited, stack, levels)
    arrivals = np.empty((np.count_nonzero(last_level >= 0), 3), np.int64)
    return Schedule(levels, slots, arrivals, _assign_slots(tuples[levels], slot_of, free, slots, arrivals))


@strict_kernel
def _sort_levels(
    tuples: np.ndarray,
    last_level: np.ndarray,
    earlier: np.ndarray,
    visited: np.ndarray,
    stack: np.ndarray,
    levels: np.ndarray,
) -> None:
    """List each level after the `earlier` ones of its members. `visited` counts those that have been looked at."""
    for level in range(len(tuples)):
        for a in range(tuples.shape[1]):
            row = tuples[level, a]
            if row >= 0:
                earlier[level, a], last_level[row] = last_level[row], level
    count = 0
    for root in range(len(tuples) - 1, -1, -1):
        if visited[root] >= 0:
            continue
        stack[0], visited[root], depth = root, 0, 1
        while depth:
            level = stack[depth - 1]
            if visited[level] == tuples.shape[1]:
                levels[count] = level
                count, depth = count + 1, depth - 1
                continue
            before = earlier[level, visited[level]]
            visited[level] += 1
            if before >= 0 and visited[before] < 0:
                stack[depth], visited[before] = before, 0
                depth += 1


@strict_kernel
def _assign_slots(
    tuples: np.ndarray, slot_of: np.ndarray, free: np.ndarray, slots: np.ndarray, arrivals: np.ndarray
) -> int:
    """Fill `slots` and `arrivals`, and return how many slots they use."""
    count = unused = arrived = 0
    for step in range(len(tuples)):
        for a in range(tuples.shape[1]):
            row = tuples[step, a]
            if row < 0:
                break
            if slot_of[row] < 0:
                if not unused:
                    free[0], unused, count = count, 1, count + 1
                unused -= 1
                slot_of[row] = free[unused]
                arrivals[arrived, 0], arrivals[arrived, 1], arrivals[arrived, 2] = step, row, slot_of[row]
                arrived += 1
            slots[step, a] = slot_of[row]
        free[unused] = slots[step, 0]
        unused += 1
    return count
