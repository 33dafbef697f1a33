"""The vectors and blocks that operators act on: checked, matched to labels, and taken a tile at a time."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from scipy.sparse.linalg import LinearOperator

from distmmf.errors import InputError

# Narrow enough that a branch's rows stay in cache from one level to the next.
TILE_WIDTH = 64


class SymmetricOperator(LinearOperator):
    """SciPy strips an operand of its labels. Here they reach `_matmat`, which takes vectors too."""

    def dot(self, x: Any) -> Any:
        """The product, which `@` also gives."""
        return super().dot(x) if isinstance(x, LinearOperator) or np.isscalar(x) else self._matmat(x)

    def matvec(self, x: Any) -> Any:
        return self._matmat(x) if is_pandas(x) or _is_xarray(x) else super().matvec(x)

    def matmat(self, x: Any) -> Any:
        return self._matmat(x) if is_pandas(x) or _is_xarray(x) else super().matmat(x)

    def _columns(self, span: slice) -> np.ndarray:
        """The entries of up to `TILE_WIDTH` neighbouring columns."""
        return self._matmat(np.eye(self.shape[0], span.stop - span.start, -span.start, np.int8))

    def _adjoint(self) -> Self:
        return self

    rmatvec, rmatmat, _transpose = matvec, matmat, _adjoint


class ImmutableOperator(SymmetricOperator):
    """No attribute changes once the constructor has set `_is_built`."""

    def __setattr__(self, name: str, value: Any) -> None:
        if "_is_built" in vars(self):
            raise AttributeError(f"A {type(self).__name__} is immutable: {name!r} cannot be changed.")
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)


def require_finite_shift(shift: float) -> None:
    if not np.isfinite(shift):
        raise InputError(f"The shift must be a finite number, not {shift}.")


def is_pandas(values: Any) -> bool:
    return hasattr(values, "iloc")


def _is_xarray(values: Any) -> bool:
    return hasattr(values, "coords") and hasattr(values, "to_pandas")


def as_rows(
    values: Any, size: int, labels: np.ndarray | None
) -> tuple[np.ndarray, Callable[[np.ndarray], Any]]:
    """A (size,) or (size, n) array in the matrix's row order, and a function that labels a result likewise."""
    if _is_xarray(values) and values.ndim in (1, 2):
        if values.dims[0] not in values.coords:
            # An axis without a coordinate has no index to match.
            values = (
                values
                if labels is None or len(values) != size
                else values.assign_coords({values.dims[0]: labels})
            )
        array, relabel = as_rows(values.to_pandas(), size, labels)
        return array, lambda result: type(values)(relabel(result), dims=values.dims)
    if is_pandas(values) and len(values) == size:
        values = _in_row_order(values) if labels is None else _in_label_order(values, labels)
    array = values.toarray() if issparse(values) else np.asarray(values)
    if array.ndim not in (1, 2) or len(array) != size:
        raise InputError(f"Expected a vector or block of {size} rows, but its shape is {array.shape}.")
    if array.dtype.kind not in "biufc":
        raise InputError(f"Expected a vector or block of numbers, but its dtype is {array.dtype}.")
    if not is_pandas(values):
        return array, lambda result: result
    naming = {"name": values.name} if array.ndim == 1 else {"columns": values.columns}
    return array, lambda result: type(values)(result, index=values.index, **naming)


def as_real_rows(
    values: Any, size: int, labels: np.ndarray | None, name: str
) -> tuple[np.ndarray, Callable[[np.ndarray], Any]]:
    """Finite vectors as the (n, size) rows of a float64 array, and a function that gives such rows their form."""
    array, relabel = as_rows(values, size, labels)
    if array.dtype.kind == "c":
        raise InputError(f"The {name} is complex; give its two parts as two columns.")
    if not np.isfinite(array).all():
        raise InputError(f"The {name} has NaN or infinity in row {np.argwhere(~np.isfinite(array))[0, 0]}.")
    rows = np.ascontiguousarray(np.atleast_2d(array.T), np.float64)
    return rows, lambda result: relabel(result.T.reshape(array.shape))


def _in_row_order(values: Any) -> Any:
    """Rows without labels are known by their numbers. Any other index has nothing to match, and goes by position."""
    numbers = values.index.map(str)
    places = numbers.get_indexer(np.arange(len(values)).astype(str)) if numbers.is_unique else [-1]
    return values if min(places) < 0 else values.iloc[places]


def _in_label_order(values: Any, labels: np.ndarray) -> Any:
    import pandas as pd

    # Labels read from a file are text, whatever they were when it was written, and a date has many spellings.
    sides = [values.index, pd.Index(labels)]
    if any(side.dtype.kind == "M" for side in sides) and not any(side.dtype.kind in "biuf" for side in sides):
        with suppress(TypeError, ValueError):
            sides = [pd.to_datetime(side, format="ISO8601", utc=True).tz_localize(None) for side in sides]
    given, wanted = (side.map(str) for side in sides)
    if given.equals(wanted):
        return values
    if given.is_unique and wanted.is_unique and wanted.isin(given).all():
        return values.iloc[given.get_indexer(wanted)]
    missing = wanted.difference(given)
    fault = f"lacks the label {missing[0]!r}" if len(missing) else "repeats labels, in another order"
    raise InputError(
        f"The operand's index {fault}; index it as the matrix's rows are, or pass a plain array "
        "(`.to_numpy()`), which goes by position."
    )


def map_columns(
    apply: Callable[[np.ndarray], None], values: Any, size: int, labels: np.ndarray | None
) -> Any:
    """Run a real linear map, which works in place on C-contiguous float64 tiles, on a copy of `values`."""
    array, relabel = as_rows(values, size, labels)
    if array.dtype.kind == "c":
        real, imaginary = (map_columns(apply, part, size, None) for part in (array.real, array.imag))
        return relabel(real + 1j * imaginary)
    result = np.empty(array.shape)
    given, columns = (array[:, None], result[:, None]) if array.ndim == 1 else (array, result)
    width = columns.shape[1]
    memory = np.empty(size * TILE_WIDTH) if width > TILE_WIDTH else result.reshape(-1)
    for start in range(0, width, TILE_WIDTH):
        span = slice(start, min(start + TILE_WIDTH, width))
        tile = memory[: size * (span.stop - start)].reshape(size, -1)
        tile[...] = given[:, span]
        apply(tile)
        if width > TILE_WIDTH:
            columns[:, span] = tile
    return relabel(result)
