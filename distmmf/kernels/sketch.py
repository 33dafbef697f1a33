"""Add a tile of a matrix to the sketch and the survey of its columns.

What is found of a column does not depend on the others, so a tile's width never changes a graph.
"""

from typing import NamedTuple

import numpy as np

from distmmf.kernels.jit import inner_kernel, strict_kernel
from distmmf.kernels.lanes import lane_count, load, maximum, multiply_add, store, zeros
from distmmf.kernels.links import keep_strongest

PROBES = 4
PEAKS = PROBES + 1
"""The row of the scratch space where the bands' largest squares begin."""
BAND = 16
"""So many rows are summed in the tile's own precision, in registers."""
STRIP_BYTES = 512
"""Columns are taken in strips this wide, so that a strip's buckets stay in the second-level cache."""


class Totals(NamedTuple):
    """What the tiles so far have shown of some columns. All start at zero."""

    buckets: np.ndarray
    """(strips, buckets, strip width): the sketch, transposed and cut into strips."""
    sums: np.ndarray
    """(5, width) float64: the products with the four probes, then the squares."""
    neighbours: np.ndarray
    """(width, any): the rows of the strongest entries beside the diagonal, the strongest first."""
    strengths: np.ndarray
    """(width, any): their squares."""


@strict_kernel
def add_tile(
    tile: np.ndarray,
    top: int,
    left: int,
    places: np.ndarray,
    weights: np.ndarray,
    probes: np.ndarray,
    totals: Totals,
    work: np.ndarray,
) -> None:
    """Take in the tile whose first entry is `C[top, left]`.

    Its row `i`, times `weights[i, k]`, is added to the bucket `places[i, k]`, for five `k`. `probes` is (height, 4),
    and `work` is scratch of (5 + bands, strip width).
    """
    (height, width), strip_width = tile.shape, totals.buckets.shape[2]
    for strip in range(len(totals.buckets)):
        start = strip * strip_width
        count = min(strip_width, width - start)
        for first in range(0, height, BAND):
            last = min(first + BAND, height)
            _scatter_band(tile, first, last, start, count, places, weights, totals.buckets[strip])
            _sum_band(tile, first, last, start, count, probes, work)
            for kind in range(PROBES + 1):
                sums, partial = totals.sums[kind, start:], work[kind]
                for j in range(count):
                    sums[j] += partial[j]
        _keep_links(tile, top, left, start, count, work, totals)


@inner_kernel
def _scatter_band(
    tile: np.ndarray,
    first: int,
    last: int,
    start: int,
    count: int,
    places: np.ndarray,
    weights: np.ndarray,
    buckets: np.ndarray,
) -> None:
    lanes, stride = lane_count(tile), buckets.shape[1]
    for row in range(first, last):
        origin, p, w = row * tile.shape[1] + start, places[row], weights[row]
        p0, p1, p2, p3, p4 = p[0] * stride, p[1] * stride, p[2] * stride, p[3] * stride, p[4] * stride
        w0, w1, w2, w3, w4 = w[0], w[1], w[2], w[3], w[4]
        for j in range(0, count, lanes):
            x = load(tile, origin + j, count - j)
            store(buckets, p0 + j, lanes, multiply_add(w0, x, load(buckets, p0 + j, lanes)))
            store(buckets, p1 + j, lanes, multiply_add(w1, x, load(buckets, p1 + j, lanes)))
            store(buckets, p2 + j, lanes, multiply_add(w2, x, load(buckets, p2 + j, lanes)))
            store(buckets, p3 + j, lanes, multiply_add(w3, x, load(buckets, p3 + j, lanes)))
            store(buckets, p4 + j, lanes, multiply_add(w4, x, load(buckets, p4 + j, lanes)))


@inner_kernel
def _sum_band(
    tile: np.ndarray, first: int, last: int, start: int, count: int, probes: np.ndarray, work: np.ndarray
) -> None:
    """Put the band's five sums into the first rows of `work`, and its largest squares into its own row."""
    width, stride, lanes, zero = tile.shape[1], work.shape[1], lane_count(tile), zeros(tile)
    for j in range(0, count, lanes):
        a = b = c = d = squares = peak = zero
        for row in range(first, last):
            x = load(tile, row * width + start + j, count - j)
            a, b = multiply_add(probes[row, 0], x, a), multiply_add(probes[row, 1], x, b)
            c, d = multiply_add(probes[row, 2], x, c), multiply_add(probes[row, 3], x, d)
            squares, peak = multiply_add(x, x, squares), maximum(multiply_add(x, x, zero), peak)
        store(work, j, lanes, a)
        store(work, stride + j, lanes, b)
        store(work, 2 * stride + j, lanes, c)
        store(work, 3 * stride + j, lanes, d)
        store(work, 4 * stride + j, lanes, squares)
        store(work, (PEAKS + first // BAND) * stride + j, lanes, peak)


@inner_kernel
def _keep_links(
    tile: np.ndarray, top: int, left: int, start: int, count: int, work: np.ndarray, totals: Totals
) -> None:
    """Look into the bands that hold a new record for a column.

    Entries of sorted data grow towards the diagonal. The search starts on that side, or each would be a record.
    """
    height, bands, lanes = len(tile), -(-len(tile) // BAND), lane_count(tile)
    for j in range(0, count, lanes):
        peak = zeros(tile)
        for band in range(bands):
            peak = maximum(load(work, (PEAKS + band) * work.shape[1] + j, lanes), peak)
        store(work, j, lanes, peak)
    for j in range(count):
        column = start + j
        weakest, is_above = totals.strengths[column, -1], top + height <= left + column
        for step in range(bands if work[0, j] > weakest else 0):
            band = bands - 1 - step if is_above else step
            if work[PEAKS + band, j] > weakest:
                for row in range(band * BAND, min((band + 1) * BAND, height)):
                    square = tile[row, column] * tile[row, column]
                    if square > weakest and top + row != left + column:
                        weakest = keep_strongest(
                            totals.neighbours[column], totals.strengths[column], top + row, square
                        )
