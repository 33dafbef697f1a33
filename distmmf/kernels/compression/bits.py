"""The processor's instructions that count zero bits."""

from typing import Any

from numba.cpython.unsafe import numbers

# Numba's annotations count the typing context among an intrinsic's arguments.
leading_zeros: Any = numbers.leading_zeros
trailing_zeros: Any = numbers.trailing_zeros
