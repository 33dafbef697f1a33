"""`QᵀHQ` as a linear operator. Everything here is exact for that approximation, not for the matrix behind it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from scipy.sparse import csr_array

from distmmf.errors import InputError
from distmmf.kernels.apply.basis import sparse_basis
from distmmf.kernels.apply.rotate import rotate_rows, unrotate_rows
from distmmf.linalg.operands import ImmutableOperator, map_columns, require_finite_shift

if TYPE_CHECKING:
    import dask.array

EPSILON = float(np.finfo(np.float64).eps)


def frozen(values: ArrayLike, dtype: DTypeLike | None = None) -> np.ndarray:
    """A read-only copy, so that neither the caller nor a reader can change a result."""
    copy = np.array(values, order="C")
    if dtype is not None:
        copy = copy.astype(dtype, casting="same_kind" if copy.size else "unsafe", copy=False)
    return _sealed(copy)


def _sealed(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    # Unlike its owner, a view cannot be made writable again.
    return array.view()


class MultiresolutionOperator(ImmutableOperator):
    """The immutable operator `QᵀHQ`: `Q` is a product of small rotations, and `H` is diagonal but for its core.

    Operands are (m,) or (m, n) arrays. Pandas and xarray objects are matched to `labels`, and come back labelled.
    """

    def __init__(
        self,
        tuples: ArrayLike,
        rotations: ArrayLike,
        wavelet_diagonal: ArrayLike,
        core_indices: ArrayLike,
        core: ArrayLike,
        labels: ArrayLike | None = None,
    ) -> None:
        self.tuples = frozen(tuples, np.int64)
        self.rotations = frozen(rotations, np.float64)
        self.wavelet_diagonal = frozen(wavelet_diagonal, np.float64)
        self.core_indices = frozen(core_indices, np.int64)
        self.core = frozen(core, np.float64)
        self.labels = None if labels is None else frozen(labels)
        size = len(self.tuples) + len(self.core_indices)
        super().__init__(np.float64, (size, size))
        self._validate()
        self._is_built = True

    def __reduce__(self) -> tuple[Any, ...]:
        # Through the constructor, as unpickled arrays would be writable.
        parts = self.tuples, self.rotations, self.wavelet_diagonal, self.core_indices, self.core, self.labels
        return MultiresolutionOperator, parts

    @staticmethod
    def _require(holds: Any, fault: str) -> None:
        if not holds:
            raise InputError(f"Not a valid MMF: {fault}.")

    def _validate(self) -> None:
        """The kernels check no index, so every one is checked here."""
        tuples, size = self.tuples, self.shape[0]
        self._require(tuples.ndim == 2 and tuples.shape[1] > 0, "the tuples are not a table")
        self._require(
            self.rotations.shape == (*tuples.shape, self.order)
            and self.wavelet_diagonal.shape == (self.levels,)
            and self.core_indices.ndim == 1
            and self.core.shape == (self.core_size,) * 2
            and (self.labels is None or self.labels.shape == (size,)),
            "the shapes of its arrays disagree",
        )
        self._require(((tuples >= -1) & (tuples < size)).all(), "a tuple names a row outside the matrix")
        padding = tuples < 0
        self._require((padding[:, :-1] <= padding[:, 1:]).all(), "a tuple is padded before its end")
        self._require(
            np.array_equal(np.sort(np.r_[tuples[:, 0], self.core_indices]), np.arange(size))
            and (np.diff(self.core_indices) > 0).all(),
            "the wavelets and the ascending core do not name each row once",
        )
        ordered = np.sort(tuples, axis=1)
        self._require(((np.diff(ordered) > 0) | (ordered[:, 1:] < 0)).all(), "a tuple names a row twice")
        still_active = self.retirement_levels()[tuples] >= np.arange(self.levels)[:, None]
        self._require((still_active | padding).all(), "a tuple rotates a retired row")

    @property
    def order(self) -> int:
        """The most rows that a level rotates."""
        return self.tuples.shape[1]

    @property
    def levels(self) -> int:
        """The number of levels, each of which retires one row."""
        return len(self.tuples)

    @property
    def core_size(self) -> int:
        """The number of rows never retired."""
        return len(self.core_indices)

    @property
    def stored_numbers(self) -> int:
        """The floating-point numbers in the rotations and in `H`."""
        return int(((self.tuples >= 0).sum(axis=1) ** 2).sum()) + self.levels + self.core.size

    def retirement_levels(self) -> np.ndarray:
        """For each row, the level that retires it; `levels` for the core."""
        retired = np.full(self.shape[0], self.levels)
        retired[self.tuples[:, 0]] = np.arange(self.levels)
        return retired

    def active_rows(self, level: int) -> np.ndarray:
        """The rows that are active before a level, ascending."""
        return np.flatnonzero(self.retirement_levels() >= level)

    @cached_property
    def _diagonal(self) -> np.ndarray:
        return self._by_row(self.wavelet_diagonal)

    def _by_row(self, by_level: np.ndarray) -> np.ndarray:
        column = np.ones((self.shape[0], 1))
        column[self.tuples[:, 0], 0] = by_level
        return column

    def _between_transforms(self, x: Any, diagonal: np.ndarray, on_core: Callable[[np.ndarray], Any]) -> Any:
        def apply(tile: np.ndarray) -> None:
            rotate_rows(tile, self.tuples, self.rotations)
            tile *= diagonal
            tile[self.core_indices] = on_core(tile[self.core_indices])
            unrotate_rows(tile, self.tuples, self.rotations)

        return map_columns(apply, x, self.shape[0], self.labels)

    def _matmat(self, x: Any) -> Any:
        return self._between_transforms(x, self._diagonal, self.core.dot)

    def transform(self, x: Any) -> Any:
        """The wavelet transform `Q x`. Entry i belongs to the wavelet or core function that row i became."""
        return map_columns(
            lambda tile: rotate_rows(tile, self.tuples, self.rotations), x, self.shape[0], self.labels
        )

    def inverse_transform(self, coefficients: Any) -> Any:
        """`Qᵀ c`, which undoes `transform`."""
        return map_columns(
            lambda tile: unrotate_rows(tile, self.tuples, self.rotations),
            coefficients,
            self.shape[0],
            self.labels,
        )

    def wavelets(self) -> csr_array:
        """`Q` as a sparse matrix. Row `tuples[level, 0]` is that level's wavelet; the core's rows are the rest."""
        basis = csr_array(sparse_basis(self.tuples, self.rotations, self.shape[0]), shape=self.shape)
        basis.sort_indices()
        return basis

    @cached_property
    def _core_eigenpairs(self) -> tuple[np.ndarray, np.ndarray]:
        return np.linalg.eigh(self.core)

    @cached_property
    def eigenvalues(self) -> np.ndarray:
        """The approximation's eigenvalues: the wavelets' by level, then the core's, ascending."""
        return _sealed(np.r_[self.wavelet_diagonal, self._core_eigenpairs[0]])

    def _shifted_eigenvalues(self, shift: float, allow_singular: bool = False) -> np.ndarray:
        """Those of `QᵀHQ + shift I`; ones that cannot be told from zero are zero."""
        require_finite_shift(shift)
        values = self.eigenvalues + shift
        rounding = EPSILON * max(self.core_size, 16) * np.abs(self.eigenvalues).max()
        negligible = np.abs(values) <= rounding
        if negligible.any():
            if not allow_singular:
                raise InputError(
                    f"The approximation QᵀHQ + {shift:g} I is singular: {negligible.sum()} of its "
                    f"{len(values)} eigenvalues are zero to within rounding. Give a larger shift."
                )
            values[negligible] = 0
        return values

    @staticmethod
    def _require_no_negative(values: np.ndarray, shift: float, remedy: str) -> None:
        if values.min() < 0:
            raise InputError(
                f"The approximation QᵀHQ + {shift:g} I is not positive definite: its least eigenvalue is "
                f"{values.min():.3g}. Give a shift above {shift - values.min():.3g}, or {remedy}."
            )

    def solve(self, b: Any, shift: float = 0.0) -> Any:
        """Solve the *approximate* system `(QᵀHQ + shift I) x = b`, exactly.

        A singular approximation raises `InputError`; an indefinite one is solved.
        """
        inverses = 1 / self._shifted_eigenvalues(shift)
        vectors, of_core = self._core_eigenpairs[1], inverses[self.levels :, None]
        return self._between_transforms(
            b, self._by_row(inverses[: self.levels]), lambda rows: vectors @ (of_core * (vectors.T @ rows))
        )

    def slogdet(self, shift: float = 0.0) -> tuple[float, float]:
        """The sign, and the logarithm of the magnitude, of the *approximation's* `det(QᵀHQ + shift I)`."""
        values = self._shifted_eigenvalues(shift)
        return float(np.prod(np.sign(values))), float(np.log(np.abs(values)).sum())

    def logdet(self, shift: float = 0.0) -> float:
        """`log det(QᵀHQ + shift I)` of a positive definite *approximation*. The true matrix's can be far off."""
        values = self._shifted_eigenvalues(shift)
        self._require_no_negative(values, shift, "use slogdet")
        return float(np.log(values).sum())

    def power(self, exponent: float, shift: float = 0.0) -> MultiresolutionOperator:
        """The *approximation's* symmetric power `(QᵀHQ + shift I)^exponent`, as an operator with the same `Q`.

        -1 gives the inverse and -0.5 the inverse square root. Only whole powers of an indefinite one are real.
        """
        if not np.isfinite(exponent):
            raise InputError(f"The exponent must be a finite number, not {exponent}.")
        values = self._shifted_eigenvalues(shift, allow_singular=exponent >= 0)
        if exponent != round(exponent):
            self._require_no_negative(values, shift, "a whole exponent")
        with np.errstate(over="ignore"):
            powers = values**exponent
        if not np.isfinite(powers).all():
            raise InputError(f"The power {exponent:g} overflows float64; scale the matrix first.")
        return self.with_eigenvalues(powers)

    def with_eigenvalues(self, values: ArrayLike) -> MultiresolutionOperator:
        """The operator with these in place of `eigenvalues`: `np.exp(-f.eigenvalues)` gives `exp(−QᵀHQ)`."""
        values = np.asarray(values)
        self._require(values.shape == self.shape[:1], f"it needs {self.shape[0]} eigenvalues")
        vectors = self._core_eigenpairs[1]
        core = (vectors * values[self.levels :]) @ vectors.T
        return MultiresolutionOperator(
            self.tuples, self.rotations, values[: self.levels], self.core_indices, core, self.labels
        )

    def to_dense(self) -> np.ndarray:
        """`QᵀHQ` as an (m, m) array. For one beyond memory, use `to_dask` or `to_zarr`."""
        from distmmf.mmf.result.reconstruct import to_dense

        return to_dense(self)

    def to_dask(self, rows: int | None = None) -> dask.array.Array:
        """`QᵀHQ` as a lazy Dask array of strips, each `rows` high (by default about 64 MB)."""
        from distmmf.mmf.result.reconstruct import to_dask

        return to_dask(self, rows)

    def to_zarr(self, store: str | PathLike[str], dtype: DTypeLike = np.float64) -> None:
        """Write `QᵀHQ` to a new Zarr array, strip by strip, on the current Dask client or on threads.

        Whatever an interrupted run has not written reads as NaN.
        """
        from distmmf.mmf.result.reconstruct import to_zarr

        to_zarr(self, store, dtype)
