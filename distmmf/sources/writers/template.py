"""All that an output holds but its values: names, dimensions, coordinates and attributes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.protocol import Coordinate

if TYPE_CHECKING:
    import xarray


@dataclass(frozen=True)
class Variable:
    """An array whose first dimension counts the rows."""

    name: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    attrs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Template:
    """Variables that share their rows. A format that holds one table takes the first."""

    variables: list[Variable]
    coords: dict[str, Coordinate]

    @classmethod
    def like(cls, arrays: Iterable[xarray.DataArray]) -> Template:
        """From named arrays, whose values are not touched."""
        variables, coords = [], dict[str, Coordinate]()
        for array in arrays:
            dims = tuple(map(str, array.dims))
            variables.append(Variable(str(array.name), dims, array.shape, array.dtype, array.attrs))
            coords |= {str(name): Coordinate.of(each) for name, each in array.coords.items()}
        return cls(variables, coords)

    def with_plain_names(self) -> Template:
        """For NetCDF and Zarr, where a name is a step in a path, and names one array alone."""

        def renamed(dims: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(map(_plain, dims))

        variables = [
            replace(each, name=_plain(each.name), dims=renamed(each.dims)) for each in self.variables
        ]
        coords = {_plain(name): each._replace(dims=renamed(each.dims)) for name, each in self.coords.items()}
        names = Counter([*(each.name for each in variables), *map(_plain, self.coords)])
        if twice := [name for name, count in names.items() if count > 1]:
            raise InputError(
                f"the output would have two arrays called {twice[0]!r}; rename the one in the input"
            )
        return Template(variables, coords)

    def attributes(self, variable: Variable) -> dict[str, Any]:
        """A variable's own, and the one by which CF names its coordinates that are no dimensions."""
        others = [
            name
            for name, coordinate in self.coords.items()
            if name not in variable.dims and set(coordinate.dims) <= set(variable.dims)
        ]
        return variable.attrs | ({"coordinates": " ".join(others)} if others else {})

    def coordinate_dataset(self) -> xarray.Dataset:
        import xarray

        return xarray.Dataset({name: _storable(each) for name, each in self.coords.items()})

    def row_labels(self) -> np.ndarray | None:
        """Those of a flat table. Dates of a model calendar become text."""
        labels = self._labels(self.variables[0].dims[0])
        return labels.astype(str) if labels is not None and labels.dtype == object else labels

    def column_names(self) -> list[str]:
        """Those of a flat table. A cell of a grid is named by its coordinates."""
        variable = self.variables[0]
        dims = variable.dims[1:]
        axes = [self._labels(dim) for dim in dims]
        if len(dims) == 1 and (axes[0] is None or axes[0].tolist() == list(range(variable.shape[1]))):
            return [f"{variable.name}_{index}" for index in range(variable.shape[1])]
        texts = [
            _texts(np.arange(size) if axis is None else axis)
            for axis, size in zip(axes, variable.shape[1:], strict=True)
        ]
        if len(dims) < 2:
            return texts[0] if dims else [variable.name]
        return [" ".join(map("{}={}".format, dims, cell)) for cell in product(*texts)]

    def _labels(self, dim: str) -> np.ndarray | None:
        coordinate = self.coords.get(dim)
        return coordinate.values if coordinate and coordinate.dims == (dim,) else None


def _plain(name: str) -> str:
    return re.sub(r"[/\\\x00-\x1f]|^\W|\s$|(?<=^zarr)\.", "_", name) or "_"


def _storable(coordinate: Coordinate) -> xarray.Variable:
    variable = coordinate.as_variable()
    if variable.dtype.kind == "U":
        # Zarr specifies only text of variable length.
        return variable.astype(object)
    if variable.dtype.kind == "M" and not variable.encoding:
        years = variable.values[~np.isnat(variable.values)].astype("M8[Y]").astype(int) + 1970
        # Readers decode most units to nanoseconds, which span only these years.
        if ((years < 1678) | (years > 2261)).any():
            variable = variable.astype("M8[us]")
            variable.encoding = {"units": "microseconds since 1970-01-01", "calendar": "proleptic_gregorian"}
    return variable


def _texts(labels: np.ndarray) -> list[str]:
    return (
        np.datetime_as_string(labels, "auto") if labels.dtype.kind == "M" else labels.astype(str)
    ).tolist()
