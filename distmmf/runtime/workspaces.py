"""Work arrays whose memory is used again, because fresh pages cost more than the arithmetic done on them.

Memory returns to its thread's pool only when the last view of it is gone, so two live arrays never overlap.
"""

import math
import threading
import weakref
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from distmmf.kernels.memory import aligned_empty

_LEAST_POOLED_BYTES = 2**16
_MOST_OVERSIZE = 4
_idle: dict[int, dict[int, np.ndarray]] = {}


def workspace(shape: int | Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """An uninitialized, aligned array that belongs to the caller for as long as it keeps any view of it."""
    lengths = tuple(map(int, shape if isinstance(shape, Sequence) else (shape,)))
    size = math.prod(lengths) * np.dtype(dtype).itemsize
    if size < _LEAST_POOLED_BYTES:
        return aligned_empty(lengths, dtype)
    pool = _idle.setdefault(threading.get_ident(), {})
    memory = _take(pool, size)
    # NumPy makes this the base of every later view, as it does not look through a memoryview.
    lease = np.frombuffer(memory.data, np.uint8, size)
    weakref.finalize(lease, pool.__setitem__, id(memory), memory)
    return lease.view(dtype).reshape(lengths)


def _take(pool: dict[int, np.ndarray], size: int) -> np.ndarray:
    """The smallest idle memory that suits, or else new memory in place of what it outgrows."""
    sizes = {key: memory.size for key, memory in pool.copy().items()}
    if suitable := [key for key in sizes if size <= sizes[key] <= _MOST_OVERSIZE * size]:
        return pool.pop(min(suitable, key=sizes.__getitem__))
    for key in sizes:
        if size // _MOST_OVERSIZE <= sizes[key] < size:
            del pool[key]
    return aligned_empty((size,), np.uint8)


def release_workspaces() -> None:
    """Free every thread's idle memory. What is in use is freed when its owner lets go of it."""
    for pool in _idle.copy().values():
        pool.clear()
    _idle.clear()
