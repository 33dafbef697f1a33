"""What a user may say about an input, in the library and on the command line alike."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

from distmmf.errors import InputError

Role = Literal["matrix", "table", "graph", "part", "any"]
"""What the input is wanted as, which settles what a file alone leaves open. A part is one of a table's many files."""

_TEXTS, _GROUPS = ("csv", "excel"), ("zarr", "hdf5", "netcdf3", "xarray")
_ANY_TEXT = (*_TEXTS, "table", "edges", "triangle", "condensed")
_EDGE_HOLDERS = (*_TEXTS, "edges", "parquet")
# A reader that finds a table, edges or a triangle in its file asks again, under that word.
_APPLIES_TO = {
    "variable": (*_GROUPS, *_EDGE_HOLDERS, "npz", "matlab", "cool", "anndata"),
    "sheet": ("excel", "table", "edges", "triangle"),
    "sample_dim": _GROUPS,
    "header": (*_TEXTS, "table", "edges", "condensed"),
    "index_column": (*_EDGE_HOLDERS, "table", "condensed", "DataFrame"),
    "skip_rows": _ANY_TEXT,
    "skip_lines": (*_ANY_TEXT, "parquet", "DataFrame"),
    "rows": _ANY_TEXT,
    "totals": (*_TEXTS, "table"),
    "nodes": _EDGE_HOLDERS,
    "bipartite": _EDGE_HOLDERS,
    "ignore_case": _EDGE_HOLDERS,
    "diagonal": (*_TEXTS, "triangle"),
    "overlap": (),
}


@dataclass(frozen=True)
class ReadOptions:
    """How to read an input; see `open_matrix`. None leaves the choice to the reader."""

    format: str | None = None
    variable: str | None = None
    sheet: str | int | None = None
    sample_dim: str | None = None
    header: bool | None = None
    index_column: str | int | Literal[False] | None = None
    skip_rows: int = 0
    skip_lines: Sequence[int] | None = None
    rows: int | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8-sig"
    totals: bool | None = None
    missing: Sequence[float | str] | None = None
    drop: Sequence[str | int] = ()
    nodes: Sequence[str | int] | None = None
    bipartite: bool | None = None
    ignore_case: bool | None = None
    diagonal: bool | None = None
    overlap: Literal["first", "last", "keep"] | None = None
    transpose: bool = False
    labels: str | os.PathLike[str] | Sequence[Any] | None = None
    allow_absent: bool = False

    def __post_init__(self) -> None:
        for name in ("missing", "drop", "skip_lines", "nodes"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, (value,) if isinstance(value, str | Real) else tuple(value))
        for name, is_valid, expected in (
            ("decimal", self.decimal in (None, ".", ","), "'.' or ','"),
            ("rows", self.rows is None or _counts_from_one(self.rows), "a count from 1 on"),
            ("skip_lines", all(map(_counts_from_one, self.skip_lines or ())), "line numbers from 1 on"),
            ("nodes", self.nodes is None or len(self.nodes) == 2, "two columns"),
            ("overlap", self.overlap in (None, "first", "last", "keep"), "'first', 'last' or 'keep'"),
        ):
            if not is_valid:
                raise InputError(f"{_spelled(name)} takes {expected}, not {getattr(self, name)!r}")

    @property
    def gap_texts(self) -> frozenset[str]:
        return frozenset(marker for marker in self.missing or () if isinstance(marker, str))

    @property
    def keeps_suspects(self) -> bool:
        """Whether the user has said that nothing else marks gaps, however much it looks so."""
        return self.missing == () or "none" in self.gap_texts

    @property
    def gap_numbers(self) -> tuple[float, ...]:
        return tuple(float(marker) for marker in self.missing or () if not isinstance(marker, str))

    @property
    def given_index(self) -> tuple[str | int, ...]:
        """The column of labels, if one is named."""
        return () if self.index_column is None or self.index_column is False else (self.index_column,)

    @property
    def wants_edges(self) -> bool:
        return self.format == "edges" or self.nodes is not None or self.bipartite is True

    def require_use(self, kind: str, name: str) -> None:
        """Refuse an option that this kind of input would ignore. To say no, or none, is always harmless."""
        for option, kinds in _APPLIES_TO.items():
            value = getattr(self, option)
            if kind not in kinds and value is not False and value not in ((), getattr(ReadOptions, option)):
                raise InputError(f"{_spelled(option)} does not apply to {name}")


def _counts_from_one(value: object) -> bool:
    return isinstance(value, Integral) and int(value) >= 1


def _spelled(option: str) -> str:
    return f"--{'skip-line' if option == 'skip_lines' else option.replace('_', '-')} ({option}=)"
