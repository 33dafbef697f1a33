"""The hash of one entry. It is plain NumPy on arrays, and Numba compiles the same lines for single numbers."""

from typing import Any

import numpy as np

ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def mix(bits: Any, key: Any) -> Any:
    """Scramble 64 bits under an odd key. Different bits give different results, and only zero gives zero."""
    bits = (bits ^ (bits >> np.uint64(32))) * key
    bits = (bits ^ (bits >> np.uint64(29))) * ODD_MULTIPLIER
    return bits ^ (bits >> np.uint64(32))
