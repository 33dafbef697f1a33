"""Add a tile of a matrix to the sketch and the survey of its columns.

What is found of a column does not depend on the others, so a tile's width never changes a graph.
"""

from typing import NamedTuple

import numpy as np

from distmmf.kernels.jit import strict_kernel
from distmmf.kernels.lanes import lane_count, load, maximum, multiply_add, store, zeros
from distmmf.kernels.links import keep_strongest

PROBES = 4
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

    Its row `i`, times `weights[i, k]`, is added to the bucket `places[i, k]`. `probes` is (height, 4), and `work`
    is scratch of (5 + bands, strip width).
    """
    (height, width), strip_width = tile.shape, totals.buckets.shape[2]
    for strip in range(len(totals.buckets)):
        start = strip * strip_width
        count = min(strip_width, width - start)
        for first in range(0, height, BAND):
            last = min(first + BAND, height)
            _sum_band(tile, first, last, start, count, probes, work)
            for kind in range(PROBES + 1):
                sums, partial = totals.sums[kind, start:], work[kind]
                for j in range(count):
                    sums[j] += partial[j]
            _scatter_band(tile, first, last, start, count, places, weights, totals.buckets[strip])
        for j in range(count):
            _keep_links(tile, top, left, start + j, work[PROBES + 1 :, j], totals)


@strict_kernel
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
        for kind, total in enumerate((a, b, c, d, squares)):
            store(work, kind * stride + j, lanes, total)
        store(work, (PROBES + 1 + first // BAND) * stride + j, lanes, peak)


@strict_kernel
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
    lanes = lane_count(tile)
    for row in range(first, last):
        origin = row * tile.shape[1] + start
        for k in range(places.shape[1]):
            target, weight = places[row, k] * buckets.shape[1], weights[row, k]
            for j in range(0, count, lanes):
                x = load(tile, origin + j, count - j)
                store(buckets, target + j, lanes, multiply_add(weight, x, load(buckets, target + j, lanes)))


@strict_kernel
def _keep_links(
    tile: np.ndarray, top: int, left: int, column: int, peaks: np.ndarray, totals: Totals
) -> None:
    """Look into the bands that hold a new record.

    Entries of sorted data grow towards the diagonal. The search starts on that side, or each would be a record.
    """
    height, bands = len(tile), -(-len(tile) // BAND)
    neighbours, strengths = totals.neighbours[column], totals.strengths[column]
    weakest, is_above = strengths[-1], top + height <= left + column
    for step in range(bands):
        band = bands - 1 - step if is_above else step
        if peaks[band] > weakest:
            for row in range(band * BAND, min((band + 1) * BAND, height)):
                square = tile[row, column] * tile[row, column]
                if square > weakest and top + row != left + column:
                    weakest = keep_strongest(neighbours, strengths, top + row, square)
