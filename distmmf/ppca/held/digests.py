"""64 bits for each row, which change with any of its entries. Stores keep them, so the formula is fixed.

A digest is a sum over the row's entries, to which zeros add nothing. It is thus the same in either precision,
dense or sparse, and the digests of blocks of columns add up to that of the row.
"""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from distmmf.kernels.mixing import ODD_MULTIPLIER, mix
from distmmf.sources import Source
from distmmf.sources.moments import tiles

_GAP_BITS = np.uint64(0x7FF8 << 48)
# Importing Numba takes as long as a kernel saves on about so many entries.
_ENTRIES_WORTH_A_KERNEL = 2**26


def is_worth_a_kernel(source: Source) -> bool:
    return prod(source.shape) >= _ENTRIES_WORTH_A_KERNEL


def digest_rows(block: Any, origin: tuple[int, int] = (0, 0), compiled: bool = False) -> np.ndarray:
    """Of an array or a CSR array whose first column is `origin[1]` of the table."""
    keys = mix(np.arange(block.shape[1], dtype=np.uint64) + np.uint64(origin[1] + 1), ODD_MULTIPLIER) | 1
    if not isinstance(block, np.ndarray):
        sums = np.r_[np.uint64(0), mix(_bits(block.data), keys[block.indices]).cumsum()]
        return np.diff(sums[block.indptr])
    digests = np.empty(len(block), np.uint64)
    if compiled:
        from distmmf.kernels.digests import sum_mixed

        sum_mixed(block, keys, _GAP_BITS, digests)
        return digests
    for part in tiles((len(block), 8 * len(keys)), least=1):
        digests[part] = mix(_bits(block[part]), keys).sum(axis=1)
    return digests


def _bits(values: np.ndarray) -> np.ndarray:
    # Adding zero turns −0 into 0.
    bits = np.add(values, 0.0, dtype=np.float64).view(np.uint64)
    bits[np.isnan(values)] = _GAP_BITS
    return bits
