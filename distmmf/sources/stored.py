"""A result's lazy array as a source."""

import numpy as np

from distmmf.runtime import workspace
from distmmf.sources.protocol import Source
from distmmf.store.lazy import StoredArray


class StoredSource(Source):
    """Workers read the store themselves, a chunk of whole rows at a time."""

    def __init__(self, array: StoredArray, name: str) -> None:
        self._array, self.name = array, name
        self.shape, self.dtype, self.chunks = array.shape, array.dtype, (array.chunk_rows, array.shape[1])

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        if out.shape[1] == self.shape[1]:
            return self._array.read(rows, out)
        out[...] = self._array.read(rows, workspace((len(out), self.shape[1]), self.dtype))[:, columns]
        return out

    def fingerprint(self) -> str:
        return self._array.fingerprint()
