"""Entries so large or so small that their powers would leave floating point are scaled by a power of two."""

from __future__ import annotations

from math import frexp

import numpy as np
from scipy.sparse import csr_array

from distmmf.sources import Source
from distmmf.sources.views import View

SAFE_EXPONENTS = {"float32": 20, "float64": 100}
"""Entries within 2 to ± this can be raised to the powers that the search takes."""


def safe_exponent(magnitude: float, dtype: np.dtype) -> int:
    """The power of 2 by which entries of this magnitude must be divided, or 0."""
    exponent = frexp(magnitude)[1]
    return exponent if abs(exponent) > SAFE_EXPONENTS[dtype.name] else 0


def scaled(source: Source, exponent: int) -> Source:
    """The source divided by 2 to the power `exponent`."""
    return _Scaled(source, exponent) if exponent else source


class _Scaled(View):
    def __init__(self, base: Source, exponent: int) -> None:
        super().__init__(base, exponent)
        self.is_sparse, self._exponent = base.is_sparse, exponent

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        block = self.base.read(rows, columns, out)
        return np.ldexp(block, -self._exponent, out=block)

    def read_sparse(self, rows: slice) -> csr_array:
        strip = self.base.read_sparse(rows)
        return csr_array((np.ldexp(strip.data, -self._exponent), strip.indices, strip.indptr), strip.shape)
