"""Following a few rows through the levels, in time that grows only with the levels that they meet."""

import heapq
from typing import Any

import numpy as np

from distmmf.kernels.apply.rotate import tuple_size
from distmmf.kernels.jit import kernel, strict_kernel


@kernel
def level_links(tuples: np.ndarray, size: int, backward: Any) -> tuple[np.ndarray, np.ndarray]:
    """The next level to rotate each member of each tuple, and the first to rotate each row; -1 for none."""
    links, first = np.full(tuples.shape, -1), np.full(size, -1)
    for step in range(len(tuples)):
        level = step if backward else len(tuples) - 1 - step
        for a in range(tuple_size(tuples, level)):
            links[level, a] = first[tuples[level, a]]
            first[tuples[level, a]] = level
    return links, first


@strict_kernel
def reach_levels(links: np.ndarray, starts: np.ndarray, seen: np.ndarray, reached: np.ndarray) -> int:
    """Put the levels that `starts` lead to in `reached`, in no order, and count them. `seen` stays all false."""
    count, done, found = 0, 0, starts
    while True:
        for level in found:
            if level >= 0 and not seen[level]:
                seen[level], reached[count] = True, level
                count += 1
        if done == count:
            break
        found = links[reached[done]]
        done += 1
    for index in range(count):
        seen[reached[index]] = False
    return count


@kernel
def sparse_basis(
    tuples: np.ndarray, rotations: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """CSR values, unsorted columns and row starts. Row i is `Qᵀeᵢ`, found by undoing only the levels it meets."""
    earlier, last = level_links(tuples, size, np.bool_(True))
    values, columns = [0.0][:0], [0][:0]
    starts = np.zeros(size + 1, np.int64)
    x, before = np.zeros(size), np.empty(tuples.shape[1])
    queued_for = np.full(len(tuples), -1)
    for row in range(size):
        x[row] = 1.0
        pending = [-last[row]]  # negated, so that the heap yields the latest level
        if last[row] < 0:
            pending.pop()
            values.append(1.0)
            columns.append(row)
            x[row] = 0.0
        while pending:
            level = -heapq.heappop(pending)
            members = tuple_size(tuples, level)
            for b in range(members):
                before[b] = x[tuples[level, b]]
            for a in range(members):
                member, source, value = tuples[level, a], earlier[level, a], 0.0
                for b in range(members):
                    value += rotations[level, b, a] * before[b]
                x[member] = value if source >= 0 else 0.0
                if value != 0 and source < 0:
                    values.append(value)
                    columns.append(member)
                elif value != 0 and queued_for[source] != row:
                    queued_for[source] = row
                    heapq.heappush(pending, -source)
        starts[row + 1] = len(values)
    return np.array(values), np.array(columns), starts
