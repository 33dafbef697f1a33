"""Products of a source with vectors, in float64, by the cheapest route that the source allows."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import combinations
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from distmmf.errors import InputError
from distmmf.jobs.job import Job
from distmmf.jobs.records import Arrays
from distmmf.kernels.products import tile_products
from distmmf.kernels.sparse_products import multiply_columns, multiply_rows
from distmmf.linalg.linear_solver import Product
from distmmf.runtime import workspace
from distmmf.runtime.native import single_threaded_blas
from distmmf.sources import Source, describe_entry
from distmmf.sources.arrays import ArraySource
from distmmf.sources.passes import Strip, StripPasses
from distmmf.sources.protocol import spans
from distmmf.sources.sparse import SparseRows, SparseSource, in_memory
from distmmf.sources.staging import BLOCK_BYTES, copy_to_scratch, preferred_width
from distmmf.sources.views import Transposed, transpose_into

# Up to these sizes, a product on the driver takes less time than a round trip to the workers.
_DRIVER_ENTRIES = 2**22
_DRIVER_NONZEROS = 2**24
_HELD_BYTES = 2**30
COST_WORTH_THREADS = 10**6
_TALLEST_CHUNK = 4096
_MOST_VECTORS_WITHOUT_BLAS = 64
_CONVERTED_ROWS = 256
_WIDE_CHUNK = 256
_LABEL = "Multiplying"

# Reading one triangle returns each row once for every band. That suits only a few workers and vectors.
_BANDS, _MOST_SLOTS_TO_MIRROR, _MOST_VECTORS_TO_MIRROR = 8, 16, 128

# Rough nanoseconds of one core. Only their ratios matter, and no clock is read, so that runs repeat exactly.
FLOP_COST = 0.012
_HELD_BYTE_COST, _COPIED_BYTE_COST, _COMPUTED_ENTRY_COST = 0.06, 0.15, 1.2
_OPERATOR_ROW_COST = 30
_NONZERO_COST, _NONZERO_COST_PER_VECTOR = 0.6, 0.15


class Multiplier:
    """Called with rows `x` (n, columns), it gives `x Cᵀ` (n, rows) for a prepared source `C`.

    Rows stay rows: a matrix that is symmetric only within rounding is not taken for its transpose.

    Attributes
    ----------
    passes : int
        How often it has been called.
    is_small : bool
        Whether the matrix is simply kept on the driver.
    """

    def __init__(self, source: Source, job: Job, repeats: bool = True) -> None:
        """Unless it `repeats`, nothing is copied for the sake of later products, and each task has a checkpoint."""
        self._source, self._job, self._repeats = source, job, repeats
        self.passes, self.is_small = 0, source.shape[0] * source.shape[1] <= _DRIVER_ENTRIES

    def __call__(self, x: np.ndarray) -> np.ndarray:
        self.passes += 1
        return self._route(x)

    def cost(self, vectors: int) -> float:
        """What a product with this many vectors costs."""
        source = self._source
        if source.operator is not None:
            return vectors * _OPERATOR_ROW_COST * source.shape[0]
        if isinstance(source, SparseRows):
            return (_NONZERO_COST + vectors * _NONZERO_COST_PER_VECTOR) * source.nnz
        if (factor := self._factor) is not None:
            return 2 * factor.cost(vectors)
        return self.reading_cost() + 2 * FLOP_COST * vectors * source.shape[0] * source.shape[1]

    def reading_cost(self) -> float:
        """What it costs to read each entry of a dense source once."""
        source = self._source
        if _array_of(source) is not None or self._is_held:
            each = _HELD_BYTE_COST * source.dtype.itemsize
        elif source.operator is not None:
            return self.cost(source.shape[0])
        elif (factor := source.factor()) is not None:
            each = 2 * FLOP_COST * factor.shape[1]
        elif source.reads_part_of_a_chunk:
            each = _COPIED_BYTE_COST * source.dtype.itemsize
        else:
            each = _COMPUTED_ENTRY_COST
        return each * source.shape[0] * source.shape[1]

    @cached_property
    def _factor(self) -> Multiplier | None:
        factor = None if self.is_small else self._source.factor()
        return None if factor is None else Multiplier(factor, self._job, self._repeats)

    @cached_property
    def _is_held(self) -> bool:
        """Whether to keep a copy in memory. Fresh memory costs more than rereading a plain local file."""
        source, runner = self._source, self._job.runner
        is_cheap_to_read = source.reads_part_of_a_chunk or _array_of(source) is not None
        fits = runner.in_process and source.nbytes <= min(_HELD_BYTES, runner.memory // 4)
        return self.is_small or (self._repeats and fits and not is_cheap_to_read and source.factor() is None)

    @cached_property
    def readable(self) -> Source:
        """The source in the form that is cheapest to read again and again."""
        source = self._source
        if isinstance(source, SparseRows):
            return in_memory(source) if source.nnz <= _DRIVER_NONZEROS else source
        if self._is_held and _array_of(source) is None:
            return _held(source, self._job, self.is_small)
        if self._repeats and source.chunks[0] > _TALLEST_CHUNK and not source.reads_part_of_a_chunk:
            self._job.require_scratch(source.nbytes)
            return copy_to_scratch(source, self._job)
        return source

    @cached_property
    def sparse_matrix(self) -> csr_array | None:
        """The matrix, if it is sparse and the driver multiplies by it."""
        source = self.readable if self._source.is_sparse else None
        if not isinstance(source, SparseSource):
            return None
        _require_finite(source, source.matrix, 0, 0)
        return source.matrix

    @cached_property
    def _route(self) -> Product:
        source, job = self._source, self._job
        if (operator := source.operator) is not None:
            return lambda x: (operator @ x.T).T
        if (outer := self._factor) is not None:
            inner = Multiplier(Transposed(outer.readable), job, self._repeats)
            return lambda x: outer(inner(x))
        if (matrix := self.sparse_matrix) is not None:
            return partial(self._by_sparse_matrix, matrix)
        source = self.readable
        if self.is_small and not source.is_sparse:
            ((_, array),) = tiles_of(Strip(source, 0, slice(0, source.shape[0])))
            return partial(_by_small_array, source, array.astype(np.float64, copy=False))
        passes = row_strips(source, job)
        has_tiles = not source.is_sparse and _array_of(source) is None and max(source.chunks) <= passes.length
        may_mirror = source.is_symmetric and has_tiles and job.runner.slots <= _MOST_SLOTS_TO_MIRROR
        # A worker holds all the vectors, and while they arrive some copies of them.
        most_vectors = (
            sys.maxsize if job.runner.in_process else max(1, job.runner.memory // (32 * source.shape[1]))
        )

        def multiply(x: np.ndarray) -> np.ndarray:
            x = np.ascontiguousarray(x)
            if len(x) > most_vectors:
                return np.vstack([multiply(x[part]) for part in spans(len(x), most_vectors)])
            if may_mirror and len(x) <= _MOST_VECTORS_TO_MIRROR:
                return self._by_triangle(passes, x)
            return np.hstack([part["rows"] for part in self._map(_multiply_strip, passes.spans, source, x)])

        return multiply

    def _by_sparse_matrix(self, matrix: csr_array, x: np.ndarray) -> np.ndarray:
        """With more than two vectors, the product is fastest if they lie side by side in memory."""
        size, runner, are_rows = matrix.shape[0], self._job.runner, len(x) in (1, 2)
        given = np.ascontiguousarray(x if are_rows else x.T, np.float64)
        out = np.empty((len(x), size) if are_rows else (size, len(x)))
        kernel = multiply_rows if are_rows else multiply_columns

        def multiply(rows: slice) -> None:
            kernel(matrix.indptr, matrix.indices, matrix.data, given, out, rows.start, rows.stop)

        if runner.in_process and self.cost(len(x)) > COST_WORTH_THREADS:
            runner.map(_LABEL, multiply, spans(size, -(-size // (2 * runner.slots))))
        else:
            multiply(slice(0, size))
        return out if are_rows else out.T

    def _by_triangle(self, passes: StripPasses, x: np.ndarray) -> np.ndarray:
        """Read only the lower triangle. A task takes a pair of bands, and returns the rows of those two."""
        strips, product = passes.spans, np.zeros_like(x)
        bands = [strips[group] for group in spans(len(strips), -(-len(strips) // _BANDS))]
        # The pairs on the diagonal are half the work, so they come last and fill the gaps.
        pairs = [*combinations(bands[::-1], 2), *zip(bands, bands, strict=True)]
        for pair, parts in zip(pairs, self._map(_multiply_pair, pairs, passes.source, x), strict=True):
            for band, side in zip(pair, ("direct", "mirrored"), strict=True):
                product[:, band[0].start : band[-1].stop] += parts[side]
        return product

    def _map(self, function: Callable[..., Arrays], items: list[Any], *shared: Any) -> list[Arrays]:
        if self._repeats:
            return self._job.runner.map(_LABEL, function, items, *shared)
        return self._job.step("product", _LABEL, function, items, *shared)


def row_strips(source: Source, job: Job) -> StripPasses:
    """Passes over strips of rows. They are lower where chunks are so wide that a tile would be large."""
    if source.is_sparse:
        return StripPasses(job, source, length=-(-source.shape[0] // (4 * job.runner.slots)))
    affordable = max(1, BLOCK_BYTES // (source.chunks[1] * source.dtype.itemsize))
    return StripPasses(job, source, length=min(preferred_width(source.shape[0]), affordable))


def tiles_of(strip: Strip, start: int = 0, stop: int | None = None) -> Iterator[tuple[slice, np.ndarray]]:
    """`strip.tiles`, but the whole rows of an array in memory are not copied."""
    array = _array_of(strip.source)
    if array is not None and start == 0 and stop is None:
        return iter([(slice(0, array.shape[1]), array[strip.span])])
    # A chunk that makes a tile by itself is read in place.
    return strip.tiles(start, stop, 0) if strip.source.chunks[1] >= _WIDE_CHUNK else strip.tiles(start, stop)


def _array_of(source: Source) -> np.ndarray | None:
    if (
        isinstance(source, ArraySource)
        and source.array.dtype == source.dtype
        and source.array.flags.c_contiguous
    ):
        return source.array
    return None


def _held(source: Source, job: Job, is_small: bool) -> Source:
    array = np.empty(source.shape, source.dtype)
    if is_small:
        source.read(slice(None), slice(None), array)
    else:
        row_strips(source, job).map("Reading", _read_into, array)
    return ArraySource(array, source.name).replace(
        row_labels=source.row_labels, column_labels=source.column_labels
    )


def _read_into(strip: Strip, array: np.ndarray) -> None:
    strip.source.read(strip.span, slice(None), array[strip.span])


def _by_small_array(source: Source, array: np.ndarray, x: np.ndarray) -> np.ndarray:
    # NumPy's threads would spin on after the product, and hold up those of SciPy's Cholesky factorization.
    with single_threaded_blas(), np.errstate(invalid="ignore"):
        product = x @ array.T
    if not np.isfinite(product).all():
        _require_finite(source, array, 0, 0)
    return product


def _multiply_strip(span: slice, source: Source, x: np.ndarray) -> Arrays:
    strip, top = Strip(source, 0, span), span.start
    if source.is_sparse:
        rows = source.read_sparse(strip.span)
        _require_finite(source, rows, top, 0)
        return {"rows": (rows @ x.T).T}
    product = np.zeros((len(x), strip.span.stop - top))
    for part, tile in tiles_of(strip):
        _add_checked(source, tile, top, part.start, x, product)
    return {"rows": product}


def _multiply_pair(pair: tuple[list[slice], list[slice]], source: Source, x: np.ndarray) -> Arrays:
    (top, bottom), (left, right) = ((band[0].start, band[-1].stop) for band in pair)
    direct, mirrored = np.zeros((len(x), bottom - top)), np.zeros((len(x), right - left))
    for rows in pair[0]:
        strip, own = Strip(source, 0, rows), direct[:, rows.start - top : rows.stop - top]
        for part, tile in tiles_of(strip, left, min(right, rows.start)):
            _add_checked(source, tile, rows.start, part.start, x, own)
            transpose_into(tile, mirror := workspace(tile.shape[::-1], tile.dtype))
            _add_products(mirror, x, rows.start, mirrored[:, part.start - left : part.stop - left])
        if top == left:
            _add_checked(source, strip.read(rows), rows.start, rows.start, x, own)
    return {"direct": direct, "mirrored": mirrored}


def _add_checked(
    source: Source, tile: np.ndarray, top: int, left: int, x: np.ndarray, product: np.ndarray
) -> None:
    with np.errstate(invalid="ignore"):
        _add_products(tile, x, left, product)
    if not np.isfinite(product).all():
        _require_finite(source, tile, top, left)


def _add_products(tile: np.ndarray, x: np.ndarray, left: int, product: np.ndarray) -> None:
    if len(x) <= _MOST_VECTORS_WITHOUT_BLAS:
        product += tile_products(tile, x, left)
    elif tile.dtype == np.float64:
        product += x[:, left : left + tile.shape[1]] @ tile.T
    else:
        # Sums in float32 would be wrong in the seventh digit, so each piece is widened while it is in cache.
        side = max(_CONVERTED_ROWS, min(len(x), 1024))
        room = workspace((side, side), np.float64)
        for rows in spans(len(tile), side):
            for columns in spans(tile.shape[1], side):
                piece = room[: rows.stop - rows.start, : columns.stop - columns.start]
                piece[...] = tile[rows, columns]
                product[:, rows] += x[:, left + columns.start : left + columns.stop] @ piece.T


def _require_finite(source: Source, block: np.ndarray | csr_array, top: int, left: int) -> None:
    if np.isfinite(block if isinstance(block, np.ndarray) else block.data).all():
        return
    if isinstance(block, np.ndarray):
        row, column = divmod(int(np.isfinite(block).argmin()), block.shape[1])
    else:
        row, column = (int(axis[np.isfinite(block.data).argmin()]) for axis in block.tocoo().coords)
    place = describe_entry(source, top + row, left + column)
    raise InputError(f"{source.name} has {block[row, column]} at {place}; entries must be finite")
