"""Split whole numbers into tokens, which an entropy coder shrinks, and low bits, which nothing can.

A number below 16 is its own token. A larger one's token holds its length and its two bits after the leading one.
"""

import numpy as np

from distmmf.kernels.compression.bits import leading_zeros
from distmmf.kernels.jit import strict_kernel

LARGEST_BITS = 56
"""A number's low bits must fit into a 64-bit word beside seven pending ones."""


@strict_kernel
def split_numbers(numbers: np.ndarray, tokens: np.ndarray, low_bits: np.ndarray) -> int:
    """Fill the uint8 `tokens` and `low_bits` from int64 `numbers`, and return how many bytes the bits take."""
    pending = filled = written = 0
    for index, number in enumerate(numbers):
        if number < 16:
            tokens[index] = number
            continue
        count = 61 - leading_zeros(number)
        tokens[index] = 4 * (count + 1) + (number >> count)
        pending |= (number & ((1 << count) - 1)) << filled
        filled += count
        while filled >= 8:
            low_bits[written] = pending & 255
            pending, filled, written = pending >> 8, filled - 8, written + 1
    if filled:
        low_bits[written] = pending
    return written + (filled > 0)


@strict_kernel
def join_numbers(tokens: np.ndarray, low_bits: np.ndarray, numbers: np.ndarray) -> bool:
    """Undo `split_numbers`, and say whether the tokens and the bits fit together."""
    pending = filled = read = 0
    for index in range(len(tokens)):
        token = int(tokens[index])
        if token < 16:
            numbers[index] = token
            continue
        count = token // 4 - 2
        if count > LARGEST_BITS - 3 or count - filled > 8 * (len(low_bits) - read):
            return False
        while filled < count:
            pending |= int(low_bits[read]) << filled
            filled, read = filled + 8, read + 1
        numbers[index] = (4 + token % 4) << count | pending & ((1 << count) - 1)
        pending, filled = pending >> count, filled - count
    return read == len(low_bits)
