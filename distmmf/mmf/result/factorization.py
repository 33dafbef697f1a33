"""The result of a factorization: its arrays, and their stored form."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Integral
from os import PathLike
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from distmmf.errors import DamagedStoreError, InputError
from distmmf.kernels.apply.rotate import rotate_both_sides
from distmmf.linalg.operands import as_rows
from distmmf.mmf.result.operator import MultiresolutionOperator, frozen
from distmmf.mmf.result.probes import MissedPart, probe_vectors
from distmmf.runtime import format_bytes
from distmmf.store import Contents, write_store
from distmmf.store.lazy import LazyArray

if TYPE_CHECKING:
    import xarray

# The stored arrays and their dimensions. No array names a dimension twice: xarray would index it wrongly.
DIMENSIONS = {
    "tuples": ("level", "member"),
    "rotations": ("level", "rotated_member", "member"),
    "wavelet_diagonal": ("level",),
    "level_errors": ("level",),
    "core_indices": ("core_row",),
    "core": ("core_row", "core_column"),
}
EXTRA_PREFIX = "extra_"
_SUMMARIZED = ("order", "levels", "core_size", "relative_error", "norm", "stored_numbers")
_OWN_ATTRIBUTES = {"kind", "shape", *_SUMMARIZED, "labelled", "appendable", "trunk_first_level"}


@dataclass(frozen=True, eq=False)
class Trunk:
    """The active matrix before level `first_level`, on the rows `indices` (ascending)."""

    first_level: int
    indices: np.ndarray
    matrix: np.ndarray

    def __post_init__(self) -> None:
        vars(self).update(
            first_level=int(self.first_level),
            indices=frozen(self.indices, np.int64),
            matrix=frozen(self.matrix, np.float64),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Trunk, (self.first_level, self.indices, self.matrix)

    def renumber(self, rows: np.ndarray) -> np.ndarray:
        """Row numbers of the whole matrix as positions in this one. Padding stays -1."""
        return np.where(rows < 0, -1, np.searchsorted(self.indices, rows))


class Factorization(MultiresolutionOperator):
    """A multiresolution factorization `C ≈ QᵀHQ`, and the immutable SciPy `LinearOperator` `QᵀHQ`.

    Products, solves, determinants and powers are exact for the approximation `QᵀHQ`. A solve or a determinant
    that would say nothing of `C` is refused; `distmmf.solve` and `distmmf.logdet` answer for `C` itself.

    Attributes
    ----------
    tuples : (levels, order) int64
        The rows that each level rotates, the wavelet first, padded at the end with -1.
    rotations : (levels, order, order) float64
        `x[t] = O[:len(t), :len(t)] @ x[t]`, level after level, gives `Q @ x`.
    wavelet_diagonal : (levels,) float64
        `H` at each level's wavelet.
    core_indices : (core_size,) int64
        The rows never retired, ascending.
    core : (core_size, core_size) float64
        `H` on those rows.
    level_errors : (levels,) float64
        Each level's share of the squared relative error: exact in the trunk, and in sum before it.
    norm : float
        `‖C‖_F`.
    labels : (m,) array or None
        The rows' names.
    trunk : Trunk or None
        The active matrix from which the last levels were found.
    info : mapping
        Options and provenance.
    extras : mapping of arrays
        What the checks of solves and appends need to know of the matrix.
    lazy : mapping
        An appendable result's sketch. A store's is read only by `insert`.
    """

    def __init__(
        self,
        *,
        tuples: ArrayLike,
        rotations: ArrayLike,
        wavelet_diagonal: ArrayLike,
        core_indices: ArrayLike,
        core: ArrayLike,
        level_errors: ArrayLike,
        norm: float,
        labels: ArrayLike | None = None,
        trunk: Trunk | None = None,
        info: Mapping[str, Any] = MappingProxyType({}),
        extras: Mapping[str, np.ndarray] = MappingProxyType({}),
        lazy: Mapping[str, LazyArray] = MappingProxyType({}),
    ) -> None:
        self.level_errors = frozen(level_errors, np.float64)
        self.norm = float(norm)
        self.trunk = trunk
        self._info = copy.deepcopy(dict(info))
        self.extras = MappingProxyType({name: frozen(values) for name, values in extras.items()})
        self.lazy = MappingProxyType(dict(lazy))
        super().__init__(tuples, rotations, wavelet_diagonal, core_indices, core, labels)
        self._require(self.level_errors.shape == (self.levels,), "there is not one error for each level")
        if trunk is not None:
            self._require(
                0 <= trunk.first_level <= self.levels
                and np.array_equal(trunk.indices, self.active_rows(trunk.first_level))
                and trunk.matrix.shape == (len(trunk.indices),) * 2,
                "the trunk does not hold the rows that are active at its level",
            )

    @property
    def info(self) -> Mapping[str, Any]:
        return MappingProxyType(copy.deepcopy(self._info))

    @property
    def novelty(self) -> np.ndarray | None:
        """After an `insert`: how badly the standing hierarchy explained each new row, from 0 to 1."""
        return self.extras.get("novelty")

    @property
    def is_appendable(self) -> bool:
        """Whether it keeps a sketch, so that `insert` needs only the new rows."""
        return "sketch" in self.lazy

    @property
    def sketch_bytes(self) -> int:
        """What being appendable adds to its size."""
        return sum(array.nbytes for array in self.lazy.values())

    @property
    def fine_levels(self) -> int:
        """The number of levels before the trunk. Where no level follows the trunk, it is the core."""
        return self.levels if self.trunk is None else self.trunk.first_level

    @property
    def standard_error(self) -> float:
        """That of `relative_error`, where an `insert` has estimated it from the sketch. Zero if it is measured."""
        return float(self._info.get("standard_error", 0))

    @cached_property
    def relative_error(self) -> float:
        """`‖C − QᵀHQ‖_F / ‖C‖_F`."""
        return float(np.sqrt(self.level_errors.sum()))

    @cached_property
    def _remainder(self) -> MissedPart:
        probes = self.extras.get("probes")
        products = None if probes is None else probes - self @ probe_vectors(self.shape[0])
        if products is not None and "missed_probes" in self.extras:
            products = np.c_[products, self.extras["missed_probes"] * np.float64(self.norm)]
        return MissedPart(self.relative_error * self.norm, products)

    def solve(self, b: Any, shift: float = 0.0, check: bool = True) -> Any:
        """Solve the *approximate* system `(QᵀHQ + shift I) x = b`, exactly.

        The residual of `x` in the true system is estimated from stored random products. Where it exceeds `‖b‖`,
        this raises `NotAccurateEnoughError`, unless `check` is false. `distmmf.solve` solves the true system.
        """
        columns, relabel = as_rows(b, self.shape[0], self.labels)
        x = super().solve(columns, shift)
        if check and x.size:
            self._remainder.require_small_residual(columns, x)
        return relabel(x)

    def slogdet(self, shift: float = 0.0, check: bool = True) -> tuple[float, float]:
        """The sign, and the logarithm of the magnitude, of `det(QᵀHQ + shift I)`. `check` is as for `logdet`."""
        found = super().slogdet(shift)
        if check:
            self._require_close_spectrum(shift)
        return found

    def logdet(self, shift: float = 0.0, check: bool = True) -> float:
        """`log det(QᵀHQ + shift I)` of a positive definite *approximation*.

        Where that says nothing of the true determinant, this raises `NotAccurateEnoughError`, unless `check` is
        false. `distmmf.logdet` estimates the true one.
        """
        found = super().logdet(shift)
        if check:
            self._require_close_spectrum(shift)
        return found

    def _require_close_spectrum(self, shift: float) -> None:
        solve = partial(self.solve, shift=shift, check=False)
        self._remainder.require_close_spectrum(self.eigenvalues + shift, solve)

    def _arguments(self) -> dict[str, Any]:
        named = {name: getattr(self, name) for name in (*DIMENSIONS, "norm", "labels", "trunk")}
        return {**named, "info": dict(self.info), "extras": dict(self.extras), "lazy": dict(self.lazy)}

    def replace(self, **changes: Any) -> Factorization:
        """A new factorization with some of the constructor's arguments changed."""
        return Factorization(**{**self._arguments(), **changes})

    def annotated(
        self,
        info: Mapping[str, Any] = MappingProxyType({}),
        extras: Mapping[str, np.ndarray] = MappingProxyType({}),
        lazy: Mapping[str, LazyArray] | None = None,
    ) -> Factorization:
        """The same levels with more `info` and `extras`, or another sketch. They are not copied or checked again."""
        other = object.__new__(Factorization)
        other.__dict__.update(
            vars(self),
            _info=self._info | copy.deepcopy(dict(info)),
            extras=MappingProxyType({**self.extras, **{name: frozen(part) for name, part in extras.items()}}),
            lazy=self.lazy if lazy is None else MappingProxyType(dict(lazy)),
        )
        other.__dict__.pop("_remainder", None)
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self._arguments(),)

    def truncate(self, core_size: int) -> Factorization:
        """Undo the last levels, for a larger core and a smaller error. The core can grow to the trunk's size."""
        trunk = self.trunk
        largest = self.core_size if trunk is None else len(trunk.indices)
        if not isinstance(core_size, Integral) or not self.core_size <= core_size <= largest:
            raise InputError(
                f"This factorization holds what is needed for a core of {self.core_size} to {largest} rows, "
                f"not {core_size}; factorize again for that."
            )
        if trunk is None or core_size == self.core_size:
            return self
        levels = self.shape[0] - core_size
        kept, core_indices = slice(trunk.first_level, levels), self.active_rows(levels)
        rotated = rotate_both_sides(trunk.matrix, trunk.renumber(self.tuples[kept]), self.rotations[kept])
        rows = trunk.renumber(core_indices)
        core = rotated[np.ix_(rows, rows)]
        by_level = ("tuples", "rotations", "wavelet_diagonal", "level_errors")
        return self.replace(
            **{name: getattr(self, name)[:levels] for name in by_level},
            core_indices=core_indices,
            core=(core + core.T) / 2,
            extras={name: values for name, values in self.extras.items() if name != "missed_probes"},
        )

    def summary(self) -> dict[str, Any]:
        """The headline figures, as JSON values."""
        return {
            "kind": "mmf",
            "shape": list(self.shape),
            **{name: getattr(self, name) for name in _SUMMARIZED},
            "labelled": self.labels is not None,
            "appendable": self.is_appendable,
        }

    def __repr__(self) -> str:
        return (
            f"<Factorization {self.shape[0]}×{self.shape[1]}, order {self.order}, core {self.core_size}, "
            f"relative error {self.relative_error:.4g}>"
        )

    def __str__(self) -> str:
        size = self.shape[0]
        lines = [
            f"MMF of a {size:,} × {size:,} matrix",
            f"  order           {self.order}",
            f"  levels          {self.levels:,}",
            f"  core            {self.core_size:,} of {size:,} rows",
            f"  relative error  {self.relative_error:.4g}"
            + (f" ± {self.standard_error:.2g}" if self.standard_error else ""),
            f"  stored numbers  {self.stored_numbers:,} ({100 * self.stored_numbers / size**2:.3g}% of the matrix's)",
        ]
        if self.is_appendable:
            lines.append(f"  appendable      with a sketch of {format_bytes(self.sketch_bytes)}")
        if self.labels is not None:
            shown = ", ".join(repr(label) for label in self.labels[:4].tolist())
            lines.append(f"  labels          {shown}{', …' if size > 4 else ''}")
        return "\n".join(lines)

    def to_contents(self) -> Contents:
        """The arrays and attributes that a store holds."""
        arrays = {name: (dims, getattr(self, name)) for name, dims in DIMENSIONS.items()}
        attrs = {**self.info, **self.summary()}
        if self.labels is not None:
            arrays["labels"] = (("row",), self.labels)
        if self.trunk is not None:
            arrays["trunk_indices"] = (("trunk_row",), self.trunk.indices)
            arrays["trunk_matrix"] = (("trunk_row", "trunk_column"), self.trunk.matrix)
            attrs["trunk_first_level"] = self.trunk.first_level
        for name, values in self.extras.items():
            stored = EXTRA_PREFIX + name
            arrays[stored] = (tuple(f"{stored}_{axis}" for axis in range(values.ndim)), values)
        lazy: dict[str, tuple[tuple[str, ...], LazyArray]] = {
            name: ((f"{name}_row", f"{name}_column"), array) for name, array in self.lazy.items()
        }
        return Contents(arrays, attrs, lazy)

    @classmethod
    def from_contents(cls, contents: Contents) -> Factorization:
        """The inverse of `to_contents`. Attributes that it does not know become `info`."""
        arrays = {name: values for name, (_, values) in contents.arrays.items()}
        attrs = contents.attrs
        try:
            trunk = None
            if "trunk_first_level" in attrs:
                trunk = Trunk(attrs["trunk_first_level"], arrays["trunk_indices"], arrays["trunk_matrix"])
            result = cls(
                **{name: arrays[name] for name in DIMENSIONS},
                norm=attrs["norm"],
                labels=arrays.get("labels"),
                trunk=trunk,
                info={name: value for name, value in attrs.items() if name not in _OWN_ATTRIBUTES},
                extras={
                    name.removeprefix(EXTRA_PREFIX): values
                    for name, values in arrays.items()
                    if name.startswith(EXTRA_PREFIX)
                },
                lazy={name: array for name, (_, array) in contents.lazy.items()},
            )
            result._validate_values()
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            raise DamagedStoreError(f"The store holds no usable MMF ({cause}); factorize again.") from error
        return result

    def _validate_values(self) -> None:
        numbers = [self.rotations, self.wavelet_diagonal, self.core, self.level_errors]
        self._require(all(np.isfinite(array).all() for array in numbers), "it holds NaN or infinity")
        self._require((self.level_errors >= 0).all(), "a level's error is negative")

    def to_xarray(self) -> xarray.Dataset:
        """The stored arrays, with named dimensions."""
        return self.to_contents().to_xarray()

    def save(self, store: str | PathLike[str], overwrite: bool = False) -> None:
        """Write a versioned, checksummed Zarr store, at a path or URL, that `distmmf.load` opens."""
        write_store(store, self.to_contents(), overwrite=overwrite)


def _rebuild(arguments: dict[str, Any]) -> Factorization:
    return Factorization(**arguments)
