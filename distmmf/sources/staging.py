"""A copy in the job's scratch space, for input that workers cannot read, or not cheaply."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import pairwise, product

import numpy as np

from distmmf.jobs.job import Job
from distmmf.jobs.shuffle import receive_parts, send_parts
from distmmf.runtime import workspace
from distmmf.sources.protocol import Source, digest, spans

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
    """Whole chunks that make up about `BLOCK_BYTES`, and at least 64 rows where the chunks allow."""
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
        tiles = (
            (left, np.ascontiguousarray(values[:, left - columns.start : right - columns.start], self.dtype))
            for left, right in self._tiles(columns)
        )
        send_parts(self._scratch, self._file(rows.start, columns.start), tiles)

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        height = self._block_shape[0]
        tops = range(rows.start - rows.start % height, rows.stop, height)
        for left, right in self._tiles(columns):
            target = out[:, max(left - columns.start, 0) : right - columns.start]
            # Tiles that cannot be read straight into their place pass through a workspace, a few at a time.
            for batch in spans(
                len(tops), max(1, BLOCK_BYTES // (height * (right - left) * self.dtype.itemsize))
            ):
                places = [target[max(top - rows.start, 0) : top - rows.start + height] for top in tops[batch]]
                shapes = [(min(height, self.shape[0] - top), right - left) for top in tops[batch]]
                tiles = [
                    place
                    if place.shape == shape and place.flags.c_contiguous
                    else workspace(shape, self.dtype)
                    for place, shape in zip(places, shapes, strict=True)
                ]
                receive_parts(self._scratch, [self._file(top, left) for top in tops[batch]], left, tiles)
                for top, tile, place in zip(tops[batch], tiles, places, strict=True):
                    if tile is not place:
                        inside = tile[max(rows.start - top, 0) :, max(columns.start - left, 0) :]
                        place[...] = inside[: place.shape[0], : place.shape[1]]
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
    block = block_shape(source.shape, source.chunks, source.dtype.itemsize)
    # The driver's copy has no checkpoints, so nothing needs to tell it from that of an earlier run.
    copy = ScratchCopy(
        source, job, job.new_folder("copy") if on_driver else source.fingerprint(), block, tile_width
    )
    blocks = copy.blocks()
    if on_driver:
        with job.runner.timed("Copying the input to scratch", len(blocks)) as advance:
            for each in blocks:
                _copy_block(each, source, copy)
                advance()
    else:
        job.step(f"rechunk-{copy.fingerprint()}", "Rechunking", _copy_block, blocks, source, copy)
    return copy


def read_reused(source: Source, rows: slice, columns: slice) -> np.ndarray:
    """A block in a workspace. The slices lie within the source."""
    shape = (rows.stop - rows.start, columns.stop - columns.start)
    return source.read(rows, columns, workspace(shape, source.dtype))


def _copy_block(block: Block, source: Source, copy: ScratchCopy) -> dict[str, np.ndarray]:
    copy.write(block, read_reused(source, *block))
    return {}
