"""The digest of each row of a block, at the speed of memory."""

import numpy as np

from distmmf.kernels.jit import strict_kernel
from distmmf.kernels.mixing import mix

_mix = strict_kernel(mix)


@strict_kernel
def sum_mixed(block: np.ndarray, keys: np.ndarray, gap_bits: np.uint64, digests: np.ndarray) -> None:
    """Set each digest to the sum of `mix` over its row's entries, as float64 with one zero and one NaN."""
    for row in range(block.shape[0]):
        total = np.uint64(0)
        for column in range(block.shape[1]):
            value = np.float64(block[row, column]) + 0.0
            total += _mix(np.float64(value).view(np.uint64) if value == value else gap_bits, keys[column])
        digests[row] = total
