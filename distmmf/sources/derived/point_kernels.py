"""Kernel matrices of points."""

from __future__ import annotations

import logging
from math import sqrt
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
from numpy.typing import DTypeLike

from distmmf.errors import InputError
from distmmf.runtime import workspace
from distmmf.sources.derived.gram import Gram
from distmmf.sources.derived.measured import Measured, column_blocks, measure_columns, row_blocks, sum_over
from distmmf.sources.objects import is_instance
from distmmf.sources.opening import open_table
from distmmf.sources.protocol import Source, describe_index, digest, spans
from distmmf.sources.recipe import remembered
from distmmf.sources.staging import read_reused
from distmmf.sources.views import ColumnsTaken, View

if TYPE_CHECKING:
    from distmmf.jobs.job import Job

# By Matérn's ν, with the RBF as its limit: what scales distances, and a and b of (1 + a t + b t²) exp(−t).
_PROFILES = {0.5: (1.0, 0, 0), 1.5: (sqrt(3), 1, 0), 2.5: (sqrt(5), 1, 1 / 3), np.inf: (sqrt(0.5), 0, 0)}
_MOST_COORDINATES_BY_DIFFERENCES = 6
_BAND_COORDINATES = 2**19
_CACHED_ENTRIES = 2**18
_MEDIAN_POINTS = 1000
_GAP_REMEDY = "a kernel needs every coordinate; fill it in or leave it out"

logger = logging.getLogger("distmmf")


@remembered
def kernel(
    points: Any,
    kind: Literal["rbf", "matern", "cosine", "linear"] = "rbf",
    *,
    length_scale: float | None = None,
    nu: float | None = None,
    dtype: DTypeLike | None = None,
    new_points: Any = None,
    **options: Any,
) -> Source:
    """The kernel matrix of points, computed in blocks when it is read.

    Parameters
    ----------
    points : path, URL or object, shape (points, coordinates)
        Anything that `open_table` accepts, or a vector of points on a line.
    kind : {"rbf", "matern", "cosine", "linear"}
        The RBF kernel is exp(−d² / 2ℓ²) at distance d. Matérn's with ν = 0.5 is exp(−d / ℓ).
    length_scale : float, optional
        ℓ. By default, the median distance between distinct points, estimated from 1,000 of them.
    nu : {0.5, 1.5, 2.5}, optional
        The smoothness ν of the Matérn kernel; by default 1.5.
    dtype : float32 or float64, optional
        The precision of the entries; by default that of the points. float32 factorizes about twice as fast.
    new_points : path, URL or object, shape (new points, coordinates), optional
        Give the kernel between these, as rows, and `points`, as columns. Named coordinates are matched by name.
    **options
        For `open_table`, on both tables.

    Returns
    -------
    Source, shape (points, points) or (new points, points)
    """
    if kind not in ("rbf", "matern", "cosine", "linear"):
        raise InputError(f"{kind!r} is not a kernel; choose rbf, matern, cosine or linear")
    if length_scale is not None and kind in ("cosine", "linear"):
        raise InputError(f"the {kind} kernel has no length scale")
    if length_scale is not None and not 0 < length_scale < np.inf:
        raise InputError(f"the length scale must be positive and finite, not {length_scale}")
    if nu is not None and kind != "matern":
        raise InputError(f"the {kind} kernel has no nu; pass --kernel matern (kind='matern')")
    if nu is not None and nu not in _PROFILES:
        raise InputError(f"nu must be 0.5, 1.5 or 2.5, not {nu}")
    if dtype is not None and np.dtype(dtype) not in (np.float32, np.float64):
        raise InputError(f"a kernel's entries are float32 or float64, not {dtype}")
    table = _open_points(points, options)
    precision, name = np.dtype(dtype or table.dtype), f"the {kind} kernel of {table.name}"
    new = (
        None
        if new_points is None
        else _in_order_of(table, _open_points(new_points, options | {"labels": None}))
    )
    square: Gram | RadialKernel
    if kind in ("cosine", "linear"):
        square = Gram(Vectors(table, unit=kind == "cosine"), precision, name)
    else:
        square = RadialKernel(
            table, np.inf if kind == "rbf" else float(nu or 1.5), length_scale, precision, name
        )
    return square if new is None else CrossKernel(square, Vectors(new, unit=kind == "cosine"))


def _open_points(points: Any, options: dict[str, Any]) -> Source:
    if is_instance(points, "pandas", "Series"):
        points = points.to_frame()
    elif isinstance(points, np.ndarray) and points.ndim == 1:
        points = points[:, None]
    return open_table(points, **options)


def _in_order_of(table: Source, new: Source) -> Source:
    """New points with their coordinates in the order of the table's."""
    if new.shape[1] != table.shape[1]:
        raise InputError(
            f"the new points have {new.shape[1]:,} coordinates, but the points {table.shape[1]:,}"
        )
    names, given = table.column_labels, new.column_labels
    if names is None or given is None or np.array_equal(names, given):
        return new
    places = {name: place for place, name in enumerate(given.tolist())}
    if len(places) < len(given) or places.keys() != set(names.tolist()):
        raise InputError(
            f"the new points' coordinates are {given.tolist()[:8]}, but the points' {names.tolist()[:8]}"
        )
    return ColumnsTaken(new, np.array([places[name] for name in names.tolist()]))


class Vectors(Measured):
    """A table's rows in float64, perhaps scaled to unit length. `read` also takes a float32 `out`."""

    def __init__(self, table: Source, unit: bool) -> None:
        super().__init__(table, unit)
        self.dtype, self._unit = np.dtype(np.float64), unit

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        rows, columns, out = self._block(rows, columns, out)
        lengths = self.measured[rows, None]
        return np.divide(read_reused(self.base, rows, columns), lengths, out=out)

    def _measure(self, job: Job | None) -> np.ndarray:
        measure_columns(self.base, job, _GAP_REMEDY)
        if not self._unit:
            return np.ones(self.shape[0])
        lengths = np.concatenate(
            sum_over(job, "Measuring points", _lengths, row_blocks(self.base), self.base)
        )
        if not lengths.all():
            row = describe_index(self.row_labels, int(lengths.argmin()))
            raise InputError(f"row {row} of {self.name} is zero, so it has no cosine with the others")
        return lengths


class RadialKernel(Measured):
    """A function of distance. Points are centred and scaled in float64."""

    is_symmetric = True

    def __init__(
        self, table: Source, nu: float, length_scale: float | None, dtype: np.dtype, name: str
    ) -> None:
        super().__init__(table, nu, length_scale, dtype)
        self.name, self.shape, self.dtype, self.chunks = name, (table.shape[0], table.shape[0]), dtype, (1, 1)
        self.column_labels, self.layout, self.stored_dtype = table.row_labels, None, None
        self._nu, self._length_scale = nu, length_scale

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        return self.against(self.base, *self._block(rows, columns, out))

    def against(self, others: Source, rows: slice, columns: slice, out: np.ndarray) -> np.ndarray:
        """The kernel between some rows of `others` and some of its own points."""
        from distmmf.kernels import radial

        profile = radial.radial_profile(self._nu != np.inf, *_PROFILES[self._nu][1:], self.dtype)
        right, step = self._points(self.base, columns), others.chunks[0]
        by_axis, norms = np.ascontiguousarray(right.T), np.einsum("ij,ij->i", right, right)
        for band in spans(len(out), step * max(1, _BAND_COORDINATES // (step * len(by_axis)))):
            points = self._points(others, slice(rows.start + band.start, rows.start + band.stop))
            for part in spans(len(points), max(64, _CACHED_ENTRIES // max(1, len(right)))):
                left, block = points[part], out[band][part]
                if len(by_axis) <= _MOST_COORDINATES_BY_DIFFERENCES:
                    radial.distances_by_differences(left, by_axis, block)
                else:
                    products = np.matmul(left, by_axis, out=workspace(block.shape, float))
                    radial.distances_by_products(products, left, right, norms, block)
                radial.apply_profile(block.reshape(-1), profile)
        return out

    def _points(self, table: Source, rows: slice) -> np.ndarray:
        centre, length_scale = self.measured
        block = read_reused(table, rows, slice(0, table.shape[1]))
        points = np.subtract(block, centre, out=workspace(block.shape, np.float64))
        points *= _PROFILES[self._nu][0] / length_scale
        return points

    def _measure(self, job: Job | None) -> tuple[np.ndarray, float]:
        centre = measure_columns(self.base, job, _GAP_REMEDY).mean
        if self._length_scale is not None:
            return centre, self._length_scale
        from scipy.spatial.distance import pdist

        size, coordinates = self.base.shape
        count = min(size, _MEDIAN_POINTS, max(2, 2**23 // coordinates))
        chosen = np.sort(np.random.default_rng(0).choice(size, count, replace=False))
        sample = np.concatenate(
            sum_over(job, "Sampling points", _chosen_rows, row_blocks(self.base), self.base, chosen)
        )
        distances = pdist(sample)
        median = float(np.median(distances[distances > 0])) if distances.any() else 1.0
        logger.info("The length scale is the median distance, %.6g", median)
        return centre, median

    def _chunks_over(self, base: Source) -> tuple[int, int]:
        return 1, 1


class CrossKernel(View):
    """A kernel between new points, as rows, and its own, as columns."""

    def __init__(self, square: Gram | RadialKernel, new: Source) -> None:
        super().__init__(square.base)
        self._describe_like(square)
        self.name, self.shape = f"{square.name} at {new.name}", (new.shape[0], square.shape[0])
        self.row_labels, self._square, self._new = new.row_labels, square, new

    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        return self._square.against(self._new, *self._block(rows, columns, out))

    def fingerprint(self) -> str:
        return digest("new points", self._square.fingerprint(), self._new.fingerprint())

    def prepare(self, job: Job) -> Source:
        if isinstance(self._square, Gram):
            square: Gram | RadialKernel = self._square.replace(base=self._square.base.prepare(job))
        else:
            square = cast(RadialKernel, self._square.prepare(job))
        return self.replace(base=square.base, _square=square, _new=self._new.prepare(job))


def _lengths(rows: slice, table: Source) -> list[np.ndarray]:
    squares = np.zeros(rows.stop - rows.start)
    for columns in column_blocks(table):
        block = read_reused(table, rows, columns)
        squares += np.einsum("ij,ij->i", block, block, dtype=np.float64)
    return [np.sqrt(squares)]


def _chosen_rows(rows: slice, table: Source, chosen: np.ndarray) -> list[np.ndarray]:
    inside = chosen[(chosen >= rows.start) & (chosen < rows.stop)] - rows.start
    return [table.read(rows, slice(None))[inside]] if len(inside) else []
