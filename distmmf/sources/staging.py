"""A copy in the job's scratch space, for input that workers cannot read, or not cheaply."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import pairwise, product
from typing import TYPE_CHECKING

import numpy as np

from distmmf.runtime import workspace
from distmmf.sources.protocol import Source, digest, require_unchanged, spans

if TYPE_CHECKING:
    from distmmf.jobs.job import Job

BLOCK_BYTES = 2**25
"""The size of the blocks in which input is copied."""
SENT_BYTES = 2**23
"""Data up to this size travels to the workers with their tasks."""
PANEL_WIDTH = 1024

Block = tuple[slice, slice]


def preferred_width(size: int) -> int:
    """The panel width that the engine works best with."""
    return size if size < 512 else min(PANEL_WIDTH, -(-size // 4))


def block_shape(shape: tuple[int, int], chunks: tuple[int, int], itemsize: int) -> tuple[int, int]:
    """Whole chunks that make up about `BLOCK_BYTES`, no flatter than a sixteenth of a panel's width."""
    height, width = min(chunks[0], shape[0]), min(chunks[1], shape[1])
    items = BLOCK_BYTES // itemsize
    width = min(shape[1], width * max(1, items // (max(height, PANEL_WIDTH // 16) * width)))
    return min(shape[0], height * max(1, items // (height * width))), width


class ScratchCopy(Source):
    """One scratch file for each block of a regular grid, cut into tiles at multiples of `tile_width` columns."""

    def __init__(
        self, like: Source, job: Job, key: str, block: tuple[int, int], tile_width: int | None = None
    ) -> None:
        self._describe_like(like)
        columns = self.shape[1]
        tile_width = tile_width or preferred_width(columns)
        self.chunks = (block[0], tile_width)
        self._scratch, self._block_shape, self._key = job.scratch, block, digest(key, block, tile_width)
        self._edges = sorted({*range(0, columns, tile_width), *range(0, columns, block[1]), columns})

    def blocks(self) -> list[Block]:
        return list(
            product(spans(self.shape[0], self._block_shape[0]), spans(self.shape[1], self._block_shape[1]))
        )

    def write(self, block: Block, values: np.ndarray) -> None:
        rows, columns = block
        tiles = {
            str(left): np.ascontiguousarray(
                values[:, left - columns.start : right - columns.start], self.dtype
            )
            for left, right in self._tiles(columns)
        }
        self._scratch.write(self._file(rows.start, columns.start), tiles)

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        height = self._block_shape[0]
        tops = range(rows.start - rows.start % height, rows.stop, height)
        for top, (left, right) in product(tops, self._tiles(columns)):
            shape = (min(height, self.shape[0] - top), right - left)
            row_offset, column_offset = top - rows.start, left - columns.start
            target = out[
                max(row_offset, 0) : row_offset + shape[0], max(column_offset, 0) : column_offset + shape[1]
            ]
            direct = target.shape == shape and target.flags.c_contiguous
            tile = target if direct else workspace(shape, self.dtype)
            tile = self._scratch.read(self._file(top, left), str(left), out=tile)
            if tile is not target:
                inside = tile[max(-row_offset, 0) :, max(-column_offset, 0) :]
                target[...] = inside[: target.shape[0], : target.shape[1]]
        return out

    def fingerprint(self) -> str:
        return self._key

    def _tiles(self, columns: slice) -> Iterable[tuple[int, int]]:
        edges = self._edges
        return pairwise(edges[bisect_right(edges, columns.start) - 1 : bisect_left(edges, columns.stop) + 1])

    def _file(self, top: int, column: int) -> str:
        return f"input/{self._key}/{top}.{column // self._block_shape[1]}"


def copy_to_scratch(
    source: Source, job: Job, *, tile_width: int | None = None, on_driver: bool = False
) -> Source:
    """Copy a source to scratch, decoding each chunk once: on the workers, or here if only this process can."""
    fingerprint = source.fingerprint()
    block = block_shape(source.shape, source.chunks, source.dtype.itemsize)
    staged = ScratchCopy(source, job, fingerprint, block, tile_width)
    blocks = staged.blocks()
    if on_driver:
        with job.runner.timed("Copying the input to scratch", len(blocks)) as advance:
            for each in blocks:
                _copy_block(each, source, staged)
                advance()
    else:
        step = f"rechunk-{staged.fingerprint()}"
        job.step(step, "Rechunking", _copy_block, blocks, source, staged)
    require_unchanged(source, fingerprint)
    return staged


def read_reused(source: Source, rows: slice, columns: slice) -> np.ndarray:
    """A block in a workspace. The slices lie within the source."""
    shape = (rows.stop - rows.start, columns.stop - columns.start)
    return source.read(rows, columns, workspace(shape, source.dtype))


def _copy_block(block: Block, source: Source, staged: ScratchCopy) -> dict[str, np.ndarray]:
    staged.write(block, read_reused(source, *block))
    return {}
