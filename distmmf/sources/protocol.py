"""What the engines know of their input: a matrix that can be read in blocks."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from xxhash import xxh3_128

from distmmf.errors import InputError

if TYPE_CHECKING:
    import xarray
    from scipy.sparse import csr_array
    from scipy.sparse.linalg import LinearOperator

    from distmmf.jobs.job import Job
    from distmmf.sources.recipe import Recipe

Marks = dict[str, np.ndarray]

_MOST_LABEL_BYTES_SENT = 2**18
_DATING = ("units", "calendar")


class Coordinate(NamedTuple):
    """Decoded values along some dimensions. Dates keep their file's `units` and `calendar` among the attributes."""

    dims: tuple[str, ...]
    values: np.ndarray
    attrs: Mapping[str, Any]

    @classmethod
    def of(cls, variable: Any) -> Coordinate:
        """From xarray's variable."""
        dating = {key: variable.encoding[key] for key in _DATING if key in variable.encoding}
        return cls(tuple(map(str, variable.dims)), variable.values, variable.attrs | dating)

    def as_variable(self) -> xarray.Variable:
        """As xarray would have read it. Text that has a calendar becomes dates of that calendar."""
        import xarray

        values, attrs = self.values, dict(self.attrs)
        if values.dtype.kind == "U" and "calendar" in attrs:
            date = xarray.date_range("2000", periods=1, calendar=attrs["calendar"], use_cftime=True).date_type
            dates = [date(*map(int, re.findall(r"^-\d+|\d+", text))) for text in values.flat]
            values = np.array(dates, object).reshape(values.shape)
        encoding = {key: attrs.pop(key) for key in _DATING if key in attrs and values.dtype.kind in "MmO"}
        return xarray.Variable(self.dims, values, attrs, encoding)


@dataclass(frozen=True)
class Layout:
    """The named dimensions that a table came from. Its features are `feature_shape`, flattened in C order."""

    sample_dim: str
    feature_dims: tuple[str, ...]
    feature_shape: tuple[int, ...]
    coords: dict[str, tuple[tuple[str, ...], np.ndarray]]
    """Each coordinate's dimensions and values. Dates are datetime64, or text if they belong to a model calendar."""
    name: str | None = None
    attrs: dict[str, Any] = field(default_factory=dict)
    """The variable's units and other attributes, as JSON can hold them, without those that said how it was stored."""
    coord_attrs: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The same for each coordinate. Dates keep their file's `units` and `calendar` here."""

    def coordinates(self, *dims: str) -> dict[str, xarray.Variable]:
        """The coordinates that lie within these dimensions, by default all, as xarray would have read them."""
        return {
            name: Coordinate(own, values, self.coord_attrs.get(name, {})).as_variable()
            for name, (own, values) in self.coords.items()
            if not dims or set(own) <= set(dims)
        }


class Source(ABC):
    """A real two-dimensional array. Once prepared it pickles small, without secrets, and any worker reads it."""

    name: str
    """What messages call it."""
    shape: tuple[int, int]
    dtype: np.dtype
    """What `read` gives: native float32 or float64."""
    chunks: tuple[int, int]
    """The least that a read decodes; (1, 1) where any block costs only its own size."""
    row_labels: np.ndarray | None = None
    column_labels: np.ndarray | None = None
    is_sparse: bool = False
    """Whether `read_sparse` costs only the nonzeros."""
    is_symmetric: bool = False
    """Whether it is symmetric by construction. Blocks on or below the diagonal are then the cheapest to read."""
    operator: LinearOperator | None = None
    """The matrix as an operator in memory, where its products cost far less than reading its entries."""
    is_laplacian: bool = False
    """Whether it is a graph's Laplacian, of which the smallest eigenvalues matter most."""
    is_lazy: bool = False
    """Whether reading computes a Dask graph, which a job should do only once."""
    reads_part_of_a_chunk: bool = False
    """Whether a block within a chunk costs little more than its own size."""
    layout: Layout | None = None
    grid_shape: tuple[int, ...] = ()
    """The shape that an array had before it was flattened to two dimensions."""
    stored_dtype: np.dtype | None = None
    """What the entries were kept in, where that may be coarser than `dtype`."""
    origin: str | None = None
    """The path or URL that the entries come from, which must not be overwritten."""
    other_origins: tuple[str, ...] = ()
    """The same for the rest of many files."""
    recipe: Recipe | None = None
    """How it was opened and derived."""
    has_dropped: bool = False
    """Whether the reader has left out the columns to drop, as it must where they may be text."""
    allow_absent: bool = False
    """Whether the user has vouched for chunks that are not stored."""

    @property
    def nbytes(self) -> int:
        """About how many bytes one pass reads."""
        return self.shape[0] * self.shape[1] * self.dtype.itemsize

    @abstractmethod
    def read(self, rows: slice, columns: slice, out: np.ndarray | None = None) -> np.ndarray:
        """A block, in `out` (C-contiguous, of the block's shape and this dtype) or a new array. Thread-safe."""

    @abstractmethod
    def fingerprint(self) -> str:
        """A digest that changes when the entries do. It is taken afresh, and lists a store once."""

    def prepare(self, job: Job) -> Source:
        """Do whatever must happen once before the job's workers can read, and return what they should read."""
        return self

    def read_sparse(self, rows: slice) -> csr_array:
        """Whole rows in float64, with sorted indices and neither duplicates nor stored zeros."""
        from scipy.sparse import csr_array

        return csr_array(self.read(rows, slice(0, self.shape[1])), dtype=np.float64)

    def read_runs(self, starts: np.ndarray, out: np.ndarray) -> None:
        """Fill each row of `out` from a source of one column, beginning at its own row. The starts ascend."""
        for start, run in zip(starts.tolist(), out, strict=True):
            self.read(slice(start, start + len(run)), slice(0, 1), run[:, None])

    def factor(self) -> Source | None:
        """`Z` such that this matrix is `Z Zᵀ`, where it is known to have one."""
        return None

    def marks(self) -> Marks | None:
        """The marks of a store's chunks, as the latest fingerprint found them; see `compare_marks`."""
        return None

    def replace(self, **attributes: Any) -> Self:
        """A shallow copy with these attributes changed."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **attributes)
        return copy

    def _block(self, rows: slice, columns: slice, out: np.ndarray | None) -> tuple[slice, slice, np.ndarray]:
        """The arguments of `read`, with the slices' ends spelled out and `out` allocated."""
        rows, columns = clip(rows, self.shape[0]), clip(columns, self.shape[1])
        if out is None:
            out = np.empty((rows.stop - rows.start, columns.stop - columns.start), self.dtype)
        return rows, columns, out

    def _describe_like(self, other: Source) -> None:
        """Take another source's name, shape, type and labels."""
        self.name, self.shape, self.dtype, self.chunks = other.name, other.shape, other.dtype, other.chunks
        self.row_labels, self.column_labels, self.layout = other.row_labels, other.column_labels, other.layout
        self.stored_dtype, self.allow_absent = other.stored_dtype, other.allow_absent
        self.origin, self.other_origins, self.is_lazy = other.origin, other.other_origins, other.is_lazy

    def __getstate__(self) -> dict[str, Any]:
        # Workers need labels only to word a message; long ones stay with the driver.
        state = {**vars(self), "layout": None}
        for side in ("row_labels", "column_labels"):
            if (labels := state.get(side)) is not None and labels.nbytes > _MOST_LABEL_BYTES_SENT:
                state[side] = None
        return state

    def __repr__(self) -> str:
        return f"<{self.name}: {self.shape[0]:,} × {self.shape[1]:,} {self.dtype}>"


def clip(span: slice, size: int) -> slice:
    """The same span, with both ends within 0 to `size`."""
    start, stop, _ = span.indices(size)
    return slice(start, max(start, stop))


def spans(size: int, step: int) -> list[slice]:
    """Consecutive slices of `step` items that cover `size`."""
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def shared_indices(rows: slice, columns: slice) -> np.ndarray:
    """Where a block meets the diagonal."""
    return np.arange(max(rows.start, columns.start), min(rows.stop, columns.stop))


def working_dtype(stored: np.dtype, name: str) -> np.dtype:
    """float32 for floats of at most that precision; float64 for all other real numbers."""
    if stored.kind == "c":
        raise InputError(f"{name} is complex; only real numbers are supported")
    if stored.kind not in "biuf":
        raise InputError(f"{name} holds {stored} values, not numbers")
    return np.dtype(np.float32 if stored.kind == "f" and stored.itemsize <= 4 else np.float64)


def digest(*parts: object) -> str:
    """A fingerprint of arrays, by content, and of plain values."""
    state = xxh3_128()
    for part in parts:
        if not isinstance(part, np.ndarray):
            state.update(repr(part).encode())
            continue
        state.update(repr((part.shape, part.dtype.str)).encode())
        for rows in spans(len(part), max(1, 2**22 * len(part) // max(part.nbytes, 1))):
            state.update(np.ascontiguousarray(part[rows]).reshape(-1).view(np.uint8).data)
    return state.hexdigest()


def describe_entry(source: Source, row: int, column: int) -> str:
    """An entry's place, counted from 0, with its labels where there are any."""
    return (
        f"row {describe_index(source.row_labels, row)}, column {describe_index(source.column_labels, column)}"
    )


def describe_index(labels: np.ndarray | None, index: int) -> str:
    return str(index) if labels is None else f"{index} ({show_label(labels[index])})"


def show_label(label: Any) -> str:
    text = np.datetime_as_string(label, "auto") if isinstance(label, np.datetime64) else label
    return repr(str(text)[:60])
