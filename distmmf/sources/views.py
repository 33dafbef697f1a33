"""Sources that show another source's entries decoded or rearranged."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from distmmf.jobs.job import Job
from distmmf.sources.protocol import Marks, Source, clip, digest, spans
from distmmf.sources.staging import BLOCK_BYTES, PANEL_WIDTH, read_reused

BlockCheck = Callable[[Source, Any, int, int], None]
"""Takes a source, a dense or sparse block of it, and the block's first row and column. It may raise an error."""

_DECODED_ENTRIES = 2**17
_MIRRORED_COLUMNS = 256


def transpose_into(block: np.ndarray, target: np.ndarray, left: int = 0) -> None:
    """Write the transpose of a block into `target` from column `left` on. Both are C-contiguous."""
    if block.size < 2**18:
        target[:, left : left + len(block)] = block.T
        return
    from distmmf.kernels.blocks import transpose_block

    transpose_block(block, target, left)


class View(Source):
    """A source computed from `base` and a few parameters."""

    def __init__(self, base: Source, *parameters: object) -> None:
        self._describe_like(base)
        self.base, self._parameters = base, digest(type(self).__name__, *parameters)

    def fingerprint(self) -> str:
        return digest(self._parameters, self.base.fingerprint())

    def prepare(self, job: Job) -> Source:
        base = self.base.prepare(job)
        return self if base is self.base else self.replace(base=base, chunks=self._chunks_over(base))

    def _chunks_over(self, base: Source) -> tuple[int, int]:
        return base.chunks


class Entrywise(View):
    """A view that leaves each entry in its place, and so is read as its base is."""

    def __init__(self, base: Source, *parameters: object) -> None:
        super().__init__(base, *parameters)
        self.grid_shape, self.is_symmetric = base.grid_shape, base.is_symmetric

    def marks(self) -> Marks | None:
        return self.base.marks()


class Watched(Entrywise):
    """A source whose blocks are searched for faults as they are read, which spares a pass."""

    def __init__(self, base: Source, check: BlockCheck) -> None:
        super().__init__(base)
        self._check, self.reads_part_of_a_chunk = check, base.reads_part_of_a_chunk

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        self._check(self.base, self.base.read(rows, columns, out), rows.start, columns.start)
        return out

    def fingerprint(self) -> str:
        return self.base.fingerprint()


@dataclass(frozen=True)
class Decoding:
    """Turns the rows of a block of stored values, in place, into what they stand for."""

    markers: tuple[float, ...]
    """The stored values that stand for gaps."""
    unpack: Callable[[np.ndarray], np.ndarray] | None = None
    find_invalid: Callable[[np.ndarray], np.ndarray] | None = None
    """Tells which of the unpacked values are gaps too."""

    def __call__(self, block: np.ndarray) -> None:
        with np.errstate(over="ignore"):
            markers = np.array(self.markers, block.dtype)
        for rows in spans(len(block), max(1, _DECODED_ENTRIES * len(block) // max(block.size, 1))):
            values, gaps = block[rows], np.zeros(block[rows].shape, bool)
            for marker in markers:
                gaps |= values == marker
            if self.unpack:
                values[...] = self.unpack(values)
            np.copyto(values, np.nan, where=gaps)
            if self.find_invalid:
                np.copyto(values, np.nan, where=self.find_invalid(values))


class Decoded(Entrywise):
    """Stored values with their gaps as NaN, and their packing undone."""

    def __init__(self, base: Source, decoding: Decoding) -> None:
        super().__init__(base, decoding)
        self.decoding = decoding

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        self.decoding(out := self.base.read(rows, columns, out))
        return out

    def decode(self, value: float) -> float:
        self.decoding(values := np.array([value], self.dtype))
        return float(values[0])


class Transposed(View):
    """Rows for columns."""

    def __init__(self, base: Source) -> None:
        super().__init__(base)
        self.shape, self.chunks, self.layout = base.shape[::-1], base.chunks[::-1], None
        self.row_labels, self.column_labels = base.column_labels, base.row_labels

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        transpose_into(self.base.read(columns, rows), out)
        return out

    def _chunks_over(self, base: Source) -> tuple[int, int]:
        return base.chunks[::-1]


class Mirrored(View):
    """The symmetric matrix of one triangle. Whatever `base` gives on the other side of its diagonal is ignored."""

    is_symmetric = True

    def __init__(self, base: Source, is_lower: bool = True) -> None:
        super().__init__(base, is_lower)
        self.chunks, self._is_lower = self._chunks_over(base), is_lower

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        if columns.start < rows.stop if self._is_lower else rows.start < columns.stop:
            self.base.read(rows, columns, out)
        for place in spans(out.shape[1], _MIRRORED_COLUMNS):
            band = slice(columns.start + place.start, columns.start + place.stop)
            # In these rows of the block, counted from its top, the band crosses the diagonal.
            crossing = clip(slice(max(band.start - rows.start, 0), max(band.stop - rows.start, 0)), len(out))
            lacking = slice(0, crossing.stop) if self._is_lower else slice(crossing.start, len(out))
            if lacking.start < lacking.stop:
                own, diagonal = out[crossing, place].copy(), rows.start + crossing.start - band.start
                mirror = read_reused(
                    self.base, band, slice(rows.start + lacking.start, rows.start + lacking.stop)
                )
                transpose_into(mirror, out[lacking], place.start)
                is_below = np.tri(len(own), own.shape[1], diagonal, dtype=bool)
                np.copyto(out[crossing, place], own, where=is_below if self._is_lower else ~is_below)
        return out

    def _chunks_over(self, base: Source) -> tuple[int, int]:
        side = min(PANEL_WIDTH, self.shape[0])
        return side, side


class ColumnsTaken(View):
    """Some of a source's columns, in any order."""

    def __init__(self, base: Source, columns: np.ndarray) -> None:
        super().__init__(base, columns)
        self.shape, self._columns, self.layout = (base.shape[0], len(columns)), columns, None
        self.chunks = self._chunks_over(base)
        self.column_labels = None if base.column_labels is None else base.column_labels[columns]

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        if not out.size:
            return out
        wanted = self._columns[columns]
        reach, height = slice(int(wanted.min()), int(wanted.max()) + 1), self.base.chunks[0]
        height *= max(1, BLOCK_BYTES // (height * (reach.stop - reach.start) * self.dtype.itemsize))
        for band in spans(len(out), height):
            band_rows = slice(rows.start + band.start, rows.start + band.stop)
            out[band] = self.base.read(band_rows, reach)[:, wanted - reach.start]
        return out

    def _chunks_over(self, base: Source) -> tuple[int, int]:
        return base.chunks[0], self.shape[1]
