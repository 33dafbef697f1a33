"""What a user may say about an input, in the library and on the command line alike."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from distmmf.errors import InputError

Role = Literal["matrix", "table", "graph", "any"]
"""What the input is wanted as. It settles what a file alone leaves open."""

_TEXTS, _GROUPS = ("csv", "edges", "excel"), ("zarr", "hdf5", "netcdf3", "xarray")
_APPLIES_TO = {
    "variable": (*_GROUPS, *_TEXTS, "npz"),
    "sheet": ("excel",),
    "sample_dim": _GROUPS,
    "header": _TEXTS,
    "index_column": (*_TEXTS, "parquet", "DataFrame"),
    "skip_rows": _TEXTS,
    "totals": _TEXTS,
}


@dataclass(frozen=True)
class ReadOptions:
    """How to read an input. None leaves the choice to the reader."""

    format: str | None = None
    variable: str | None = None
    sheet: str | int | None = None
    sample_dim: str | None = None
    header: bool | None = None
    index_column: str | int | Literal[False] | None = None
    skip_rows: int = 0
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8-sig"
    totals: bool | None = None
    missing: Sequence[float | str] | None = None
    drop: Sequence[str | int] = ()
    transpose: bool = False
    labels: str | os.PathLike[str] | Sequence[Any] | None = None
    allow_absent: bool = False

    def __post_init__(self) -> None:
        for name in ("missing", "drop"):
            if isinstance(value := getattr(self, name), str | int | float):
                object.__setattr__(self, name, (value,))

    @property
    def gap_texts(self) -> frozenset[str]:
        return frozenset(marker for marker in self.missing or () if isinstance(marker, str))

    @property
    def gap_numbers(self) -> tuple[float, ...]:
        return tuple(float(marker) for marker in self.missing or () if not isinstance(marker, str))

    def require_use(self, kind: str, name: str) -> None:
        """Refuse an option that this kind of input would ignore."""
        for option, kinds in _APPLIES_TO.items():
            value = getattr(self, option)
            if kind not in kinds and value is not False and value != getattr(ReadOptions, option):
                raise InputError(f"--{option.replace('_', '-')} ({option}=) does not apply to {name}")
