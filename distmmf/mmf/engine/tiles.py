"""Read a strip of a matrix once, and sum its sketch and its survey on the way."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from distmmf.jobs.job import Arrays, Job
from distmmf.kernels.sketch import BAND, PEAKS, PROBES, STRIP_BYTES, Totals, add_tile
from distmmf.mmf.engine.random_matrix import HELD_OUT, WIDTH, random_entries
from distmmf.mmf.engine.survey import NEIGHBOURS, coordinates_of, survey_sparse_rows
from distmmf.mmf.result.probes import probe_vectors
from distmmf.runtime import workspace
from distmmf.runtime.memory import panel_budget
from distmmf.sources import Source
from distmmf.sources.passes import Strip, StripPasses
from distmmf.sources.protocol import spans
from distmmf.sources.staging import preferred_width
from distmmf.sources.views import transpose_into

TILE_HEIGHT = 1024
TILES_IN_A_LONG_READ = 8
WIDEST_PRODUCT = 3072
"""A strip of `Z Zᵀ` may be this wide, because each one reads all of `Z`."""
NO_ROWS = np.empty(0, np.int64)


class StripPlan(NamedTuple):
    """How one pass cuts a symmetric matrix."""

    axis: int
    length: int
    task_bytes: int


def plan_strips(source: Source, memory: int) -> StripPlan:
    """Choose strips of columns. If the chunks are wide and flat, choose rows, which are the same by symmetry.

    A task holds only tiles, so memory seldom has a say, unless a chunk runs the whole length of a strip.
    """
    size, item, (height, width) = source.shape[0], source.dtype.itemsize, source.chunks
    axis = 0 if source.is_sparse or width > max(height, 2 * preferred_width(size)) else 1
    chunk = 1 if source.reads_part_of_a_chunk else source.chunks[axis]
    line_bytes = item * (min(size, _read_length(source, axis)) + TILE_HEIGHT + 2 * WIDTH)
    usual = preferred_width(size)
    if source.factor() is not None:
        usual = min(WIDEST_PRODUCT, max(usual, size // 16))
    wanted = max(1, round(usual / chunk))
    length = chunk * max(1, min(wanted, panel_budget(memory) // (chunk * line_bytes)))
    return StripPlan(axis, length, min(length, size) * line_bytes + 2 * height * width * item)


def symmetric_strips(source: Source, job: Job) -> StripPasses:
    """The strips in which one pass best reads a symmetric matrix."""
    plan = plan_strips(source, job.runner.memory)
    return StripPasses(job, source, plan.axis, length=plan.length)


def _read_length(source: Source, axis: int) -> int:
    """How much of a strip is read at once, in whole chunks.

    It is several tiles where a read is slow to start: over a network, or where rows of a factor must be fetched.
    """
    is_slow_to_start = "://" in (source.origin or "") or source.factor() is not None
    chunk, tiles = source.chunks[1 - axis], TILES_IN_A_LONG_READ if is_slow_to_start else 1
    return chunk * -(-tiles * TILE_HEIGHT // chunk)


def even_tiles(strip: Strip) -> Iterator[tuple[int, np.ndarray]]:
    """A strip as columns, in tiles that are valid until the next, each with its first row.

    They are `TILE_HEIGHT` rows high whatever the chunks, so that no sum over them depends on the chunking.
    """
    size, length = strip.source.shape[1 - strip.axis], _read_length(strip.source, strip.axis)
    parts = spans(size, length)
    if strip.axis == 1 and length % TILE_HEIGHT == 0:
        for part in parts:
            block = strip.read(part)
            yield from ((part.start + tile.start, block[tile]) for tile in spans(len(block), TILE_HEIGHT))
        return
    tile = workspace((min(size, TILE_HEIGHT), strip.span.stop - strip.span.start), strip.source.dtype)
    for part in parts:
        block = strip.read(part)
        for top in range(part.start - part.start % TILE_HEIGHT, part.stop, TILE_HEIGHT):
            first, last = max(top, part.start), min(top + TILE_HEIGHT, part.stop)
            inside, target = slice(first - part.start, last - part.start), tile[first - top : last - top]
            if strip.axis == 1:
                target[:] = block[inside]
            else:
                transpose_into(np.ascontiguousarray(block[:, inside]), target)
            if last in (top + TILE_HEIGHT, size):
                yield top, tile[: last - top]


def sum_strip(
    strip: Strip, seed: int, sample: np.ndarray = NO_ROWS, corner: tuple[int, int] = (0, 0)
) -> Arrays:
    """Sum a strip's rows or columns. The source is a part of a symmetric matrix, and begins at `corner`.

    The result holds their part of a `Survey`, their rows of the "sketch", the "magnitude" of their entries, and their
    columns of the "block" on the rows `sample`. If an entry is not finite, it holds only that "fault" and its "value".
    """
    dtype, width = strip.source.dtype, strip.span.stop - strip.span.start
    first_row, left = corner[1 - strip.axis], corner[strip.axis] + strip.span.start
    probes = probe_vectors(first_row + strip.source.shape[1 - strip.axis])
    totals = _new_totals(width, dtype)
    diagonal, block, largest = np.zeros(width), [], 0.0
    for top, tile in even_tiles(strip):
        rows = slice(first_row + top, first_row + top + len(tile))
        _add(tile, rows, left, seed, probes[rows], totals)
        magnitude = np.sqrt(totals.sums[PROBES].max())
        if not 1e-15 < magnitude < np.inf:  # Squares that vanished or overflowed tell nothing.
            magnitude = np.maximum(tile.max(), -tile.min())
        if not np.isfinite(magnitude):
            row, column = divmod(int(np.isfinite(tile).argmin()), width)
            place = np.array([top + row, strip.span.start + column])
            return {"fault": place if strip.axis else place[::-1], "value": np.array(tile[row, column])}
        largest = max(largest, float(magnitude))
        entries = tile.diagonal(rows.start - left)
        diagonal[max(rows.start - left, 0) :][: len(entries)] = entries
        block.append(tile[np.ix_(within(sample, rows), within(sample, strip.span))])
    sketch = _by_column(totals.buckets)[:width]
    with np.errstate(over="ignore", invalid="ignore"):  # The magnitude will call for scaling.
        coordinates = coordinates_of(sketch[:, HELD_OUT])
    return {
        "squares": totals.sums[PROBES],
        "products": totals.sums[:PROBES].T,
        "diagonal": diagonal,
        "neighbours": totals.neighbours,
        "strengths": totals.strengths,
        "coordinates": coordinates,
        "sketch": sketch,
        "magnitude": np.array(largest),
        "block": np.concatenate(block),
    }


def sum_sparse_rows(rows: csr_array, span: slice, sample: np.ndarray, seed: int) -> Arrays:
    """The same for some rows of a sparse matrix, without their sketch."""
    magnitude = np.abs(rows.data).max(initial=0)
    if not np.isfinite(magnitude):
        entries, bad = rows.tocoo(), np.isfinite(rows.data).argmin()
        return {
            "fault": np.array([span.start + entries.row[bad], entries.col[bad]]),
            "value": entries.data[bad],
        }
    with np.errstate(over="ignore", invalid="ignore"):  # The magnitude will call for scaling.
        survey = survey_sparse_rows(rows, span.start, seed)
    return survey | {
        "magnitude": np.array(magnitude),
        "block": rows[within(sample, span)][:, sample].toarray().T,
    }


def within(rows: np.ndarray, span: slice) -> np.ndarray:
    """Those of the rows that lie in a span, numbered from its start."""
    return rows[(span.start <= rows) & (rows < span.stop)] - span.start


def _new_totals(width: int, dtype: np.dtype) -> Totals:
    strip_width = STRIP_BYTES // dtype.itemsize
    buckets = workspace((-(-width // strip_width), WIDTH, strip_width), dtype)
    buckets.fill(0)
    links = np.zeros((width, NEIGHBOURS), np.int32), np.zeros((width, NEIGHBOURS), dtype)
    return Totals(buckets, np.zeros((PROBES + 1, width)), *links)


def _add(tile: np.ndarray, rows: slice, left: int, seed: int, probes: np.ndarray, totals: Totals) -> None:
    places, weights = _tile_entries(seed, rows.start, rows.stop, tile.dtype)
    work = workspace((PEAKS + -(-len(tile) // BAND), totals.buckets.shape[2]), tile.dtype)
    add_tile(tile, rows.start, left, places, weights, probes.astype(tile.dtype), totals, work)


@lru_cache(maxsize=128)
def _tile_entries(seed: int, top: int, bottom: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """A tile's rows of `W`, which every strip needs again."""
    places, weights = random_entries(seed, slice(top, bottom))
    return places, weights.astype(dtype)


def _by_column(buckets: np.ndarray) -> np.ndarray:
    strips, bucket_count, strip_width = buckets.shape
    rows = workspace((strips, strip_width, bucket_count), buckets.dtype)
    for strip, target in zip(buckets, rows, strict=True):
        target[:] = strip.T
    return rows.reshape(-1, bucket_count)
