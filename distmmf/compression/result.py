"""The result of `compress`, and its stored form."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from os import PathLike
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike
from scipy.sparse import csr_array, diags_array

from distmmf.compression.approximation import Approximation
from distmmf.compression.basis import Basis
from distmmf.compression.coding import require
from distmmf.compression.entries import CompressedSource, take_entries
from distmmf.compression.rounding import Rounded
from distmmf.errors import DamagedStoreError
from distmmf.linalg.operands import ImmutableOperator, map_columns
from distmmf.mmf.result import reconstruct
from distmmf.mmf.result.operator import frozen
from distmmf.runtime import format_bytes
from distmmf.sources.protocol import Source, digest
from distmmf.store import Contents, write_store

if TYPE_CHECKING:
    import dask.array

KIND = "compressed"
PARTS = ("low_rank", "basis", "diagonal", "couplings")
_DESCRIBED = ("shape", "rank", "order", "coupling_count", "nbytes", "bytes_by_part", "labelled")
_VERDICTS = {True: "yes", False: "no", None: "not established"}


def label_bytes(labels: np.ndarray | None) -> int:
    """What a store spends on labels. Text is UTF-8, with four bytes for its length."""
    if labels is None or labels.dtype.kind not in "OUST":
        return 0 if labels is None else labels.nbytes
    return sum(4 + len(str(label).encode()) for label in labels.tolist())


def stored_form(
    approximation: Approximation,
    coded: Mapping[str, np.ndarray],
    labels: np.ndarray | None,
    attrs: Mapping[str, Any],
) -> Contents:
    """`attrs` holds the `step`, the `norm`, the `relative_error` and whether the result `is_semidefinite`."""
    arrays: dict[str, Any] = {part: ((f"{part}_byte",), coded[part]) for part in PARTS}
    sizes = {part: len(coded[part]) for part in PARTS}
    if labels is not None:
        arrays["labels"], sizes["labels"] = (("row",), labels), label_bytes(labels)
    figures = len(approximation.factor), approximation.basis.order, approximation.couplings.nnz
    described = [approximation.size] * 2, *figures, sum(sizes.values()), sizes, labels is not None
    return Contents(arrays, {"kind": KIND, **dict(zip(_DESCRIBED, described, strict=True)), **attrs})


class Compressed(ImmutableOperator):
    """A compressed symmetric matrix: the immutable SciPy `LinearOperator` `UΛUᵀ + QᵀHQ`.

    Operands are (m,) or (m, n) arrays. Pandas and xarray objects are matched to `labels`, and come back labelled.
    `c[rows, columns]` gives entries as NumPy would, and also takes labels. Whatever takes a matrix takes this.

    Attributes
    ----------
    relative_error : float
        `‖C − UΛUᵀ − QᵀHQ‖_F / ‖C‖_F`, within 2% of its true value.
    norm : float
        `‖C‖_F`.
    nbytes : int
        What a store takes, less a few kilobytes of metadata.
    is_semidefinite : bool or None
        Whether no eigenvalue is negative; None if that could not be established.
    labels : (m,) array or None
        The rows' names.
    """

    def __init__(self, contents: Contents) -> None:
        arrays = {name: values for name, (_, values) in contents.arrays.items()}
        self._attrs, self._coded = (
            copy.deepcopy(contents.attrs),
            {part: frozen(arrays[part]) for part in PARTS},
        )
        self.labels = frozen(arrays["labels"]) if "labels" in arrays else None
        self.relative_error, self.norm = float(self._attrs["relative_error"]), float(self._attrs["norm"])
        self.nbytes, self.is_semidefinite = int(self._attrs["nbytes"]), self._attrs["is_semidefinite"]
        basis, rounded = Basis.decode(self._coded["basis"]), Rounded.decode(self._coded, self._attrs["step"])
        size = len(rounded.diagonal)
        require(
            len(basis.rows) == size and (self.labels is None or len(self.labels) == size),
            "its sizes disagree",
        )
        self._approximation = Approximation(basis, rounded)
        super().__init__(np.float64, (size, size))
        self._is_built = True

    @classmethod
    def from_contents(cls, contents: Contents) -> Compressed:
        """The inverse of `to_contents`."""
        try:
            return cls(contents)
        except (IndexError, KeyError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            raise DamagedStoreError(
                f"The store holds no usable compressed matrix ({cause}); compress again."
            ) from error

    def to_contents(self) -> Contents:
        """The arrays and attributes that a store holds."""
        return stored_form(self._approximation, self._coded, self.labels, copy.deepcopy(self._attrs))

    def save(self, store: str | PathLike[str], overwrite: bool = False) -> None:
        """Write a versioned, checksummed Zarr store, at a path or URL, that `distmmf.load` opens."""
        write_store(store, self.to_contents(), overwrite=overwrite)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compressed, (self.to_contents(),)

    @property
    def rank(self) -> int:
        """The columns of `U`."""
        return len(self._approximation.factor)

    @property
    def order(self) -> int:
        """The most rows that a level of `Q` rotates; 0 if there are no rotations."""
        return self._approximation.basis.order

    @property
    def vectors(self) -> np.ndarray:
        """`U`, (m, rank). Its columns have unit length, and are orthogonal but for their rounding."""
        factor = self._approximation.factor
        return factor.T / np.linalg.norm(factor, axis=1)

    @property
    def values(self) -> np.ndarray:
        """The diagonal of `Λ`."""
        approximation = self._approximation
        return approximation.step * (approximation.weights * np.square(approximation.factor).sum(axis=1))

    @property
    def couplings(self) -> csr_array:
        """All of `H`: its diagonal and both triangles. Its rows are those of `transform`, the coarsest first."""
        approximation = self._approximation
        upper = approximation.couplings.astype(np.float64)
        return csr_array((upper + upper.T + diags_array(approximation.diagonal)) * approximation.step)

    @property
    def info(self) -> Mapping[str, Any]:
        """The summary, the options and the provenance."""
        return MappingProxyType(copy.deepcopy(self._attrs))

    def _matmat(self, x: Any) -> Any:
        return map_columns(self._approximation.apply, x, self.shape[0], self.labels)

    def _columns(self, span: slice) -> np.ndarray:
        return self._approximation.columns(np.r_[span])

    def transform(self, x: Any) -> np.ndarray:
        """`Q x`, as a plain array."""

        def apply(tile: np.ndarray) -> None:
            tile[...] = self._approximation.transform(tile)

        return np.asarray(map_columns(apply, x, self.shape[0], self.labels))

    def inverse_transform(self, coefficients: np.ndarray) -> np.ndarray:
        """`Qᵀ c`, which undoes `transform`."""
        untransform = self._approximation.untransform
        return map_columns(
            lambda tile: untransform(tile.copy(), tile), np.asarray(coefficients), self.shape[0], None
        )

    def __getitem__(self, key: Any) -> Any:
        return take_entries(self._approximation, self.labels, key)

    def as_source(self) -> Source:
        """What `open_matrix` makes of this."""
        mark = digest(self._approximation.step, *self._coded.values())
        return CompressedSource(self, self._approximation, self.labels, mark)

    def to_dense(self) -> np.ndarray:
        """All entries as an (m, m) array. For one beyond memory, use `to_dask` or `to_zarr`."""
        return reconstruct.to_dense(self)

    def to_dask(self, rows: int | None = None) -> dask.array.Array:
        """All entries as a lazy Dask array of strips, each `rows` high (by default about 64 MB)."""
        return reconstruct.to_dask(self, rows)

    def to_zarr(self, store: str | PathLike[str], dtype: DTypeLike = np.float64) -> None:
        """Write all entries to a new Zarr array, strip by strip, on the current Dask client or on threads."""
        reconstruct.to_zarr(self, store, dtype)

    def summary(self) -> dict[str, Any]:
        """The headline figures, as JSON values."""
        names = "kind", *_DESCRIBED, "relative_error", "norm", "is_semidefinite"
        return {name: self.info[name] for name in names} | {"memory_bytes": self._approximation.nbytes}

    def __repr__(self) -> str:
        size = self.shape[0]
        return f"<Compressed {size}×{size}, {format_bytes(self.nbytes)}, relative error {self.relative_error:.4g}>"

    def __str__(self) -> str:
        size, count = self.shape[0], self._approximation.couplings.nnz
        notes = {
            "low_rank": f"rank {self.rank:,}",
            "basis": f"rotations of order {self.order}" if self.order else "no rotations",
            "couplings": f"{count:,} ({count / size:.3g} a row)",
        }
        lines = [
            f"Compressed {size:,} × {size:,} matrix",
            f"  relative error  {self.relative_error:.4g}",
            f"  semidefinite    {_VERDICTS[self.is_semidefinite]}",
            f"  in memory       {format_bytes(self._approximation.nbytes)}",
            f"  stored          {format_bytes(self.nbytes)} ({self.nbytes / size:,.1f} bytes a row)",
        ]
        for part, nbytes in self._attrs["bytes_by_part"].items():
            share = f"{format_bytes(nbytes):>10} {nbytes / self.nbytes:4.0%}"
            lines.append(f"    {part.replace('_', ' '):<10}{share}  {notes.get(part, '')}".rstrip())
        return "\n".join(lines)
