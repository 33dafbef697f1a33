"""A symmetric matrix as a sequence of column panels, read so that no chunk is decoded twice."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from distmmf.sources.protocol import Source, spans
from distmmf.sources.staging import block_shape, copy_to_scratch, preferred_width, read_reused
from distmmf.sources.views import transpose_into

if TYPE_CHECKING:
    from distmmf.jobs.job import Job

_BAND_BYTES = 2**23


@dataclass(frozen=True)
class PanelPlan:
    """How a matrix will be cut and read."""

    width: int
    bounds: list[tuple[int, int]]
    transposed: bool
    """Whether panels are read as rows."""
    rechunk: bool
    """Whether one pass first copies the matrix to scratch."""
    read_bytes: int
    """The memory that reading takes beside the panel."""


def plan_panels(
    shape: tuple[int, int], chunks: tuple[int, int], dtype: DTypeLike, panel_bytes: int
) -> PanelPlan:
    """Choose panels of whole chunks, each within `panel_bytes` (but at least one column wide)."""
    size, itemsize = shape[0], np.dtype(dtype).itemsize
    affordable = max(1, panel_bytes // (size * itemsize))
    target = min(preferred_width(size), affordable)
    useful = size if size < 512 else (size - 1) // 3
    widest = min(affordable, useful)
    height, width = min(chunks[0], size), min(chunks[1], size)
    # Memory has no say in this: rows and columns may differ by rounding, and would give different graphs.
    transposed = width > min(useful, 2 * preferred_width(size)) and height < width
    step = height if transposed else width
    rechunk = step > widest
    if rechunk:
        panel_width, transposed = target, False
        read_bytes = 3 * int(np.prod(block_shape(shape, chunks, itemsize))) * itemsize
    else:
        panel_width = step * min(max(1, round(target / step)), widest // step)
        read_bytes = 2 * height * width * itemsize
        if transposed:
            band = _band_shape(size, (height, width), itemsize)
            read_bytes += min(band[0], panel_width) * band[1] * itemsize
    bounds = [(span.start, span.stop) for span in spans(size, panel_width)]
    return PanelPlan(panel_width, bounds, transposed, rechunk, read_bytes)


class Panels:
    """The column panels of a prepared symmetric source. It pickles as small as the source."""

    def __init__(self, source: Source, plan: PanelPlan) -> None:
        self.source, self.size, self.dtype = source, source.shape[0], source.dtype
        self.width, self.bounds, self.transposed = plan.width, plan.bounds, plan.transposed

    def read(self, index: int, out: np.ndarray, top: int = 0) -> None:
        """Fill a C-contiguous array with panel `index`, from row `top` on."""
        start, stop = self.bounds[index]
        if not self.transposed:
            self.source.read(slice(top, self.size), slice(start, stop), out)
            return
        height, width = _band_shape(self.size, self.source.chunks, self.dtype.itemsize)
        for band in spans(stop - start, height):
            rows = slice(start + band.start, start + band.stop)
            for left in range(top - top % width, self.size, width):
                columns = slice(max(left, top), min(left + width, self.size))
                place = out[columns.start - top : columns.stop - top]
                transpose_into(read_reused(self.source, rows, columns), place, band.start)


def open_panels(prepared: Source, job: Job, panel_bytes: int) -> Panels:
    """The panels of a symmetric matrix, after a rechunking pass if its chunks do not fit into them."""
    chunks = prepared.chunks
    plan = plan_panels(prepared.shape, chunks, prepared.dtype, panel_bytes)
    if plan.rechunk and not prepared.reads_part_of_a_chunk:
        prepared = copy_to_scratch(prepared, job, tile_width=plan.width)
    return Panels(prepared, plan)


def _band_shape(size: int, chunks: tuple[int, int], itemsize: int) -> tuple[int, int]:
    """Whole chunks to transpose at once: high enough to fill cache lines, and small enough to stay in cache."""
    height = chunks[0] * -(-64 // chunks[0])
    return height, min(size, chunks[1] * max(1, _BAND_BYTES // (height * chunks[1] * itemsize)))
