"""A table's columns: their names or their grid, which later tables must share."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distmmf.errors import InputError
from distmmf.sources import Layout, Source


@dataclass(frozen=True)
class Features:
    count: int
    labels: np.ndarray | None = None
    layout: Layout | None = None
    """With only the coordinates that do not vary from sample to sample."""

    @classmethod
    def of(cls, source: Source) -> Features:
        layout = source.layout
        if layout is not None:
            dims = set(layout.feature_dims)
            coords = {
                name: entry for name, entry in layout.coords.items() if entry[0] and set(entry[0]) <= dims
            }
            attrs = {name: each for name, each in layout.coord_attrs.items() if name in coords}
            layout = replace(layout, coords=coords, coord_attrs=attrs)
        # A grid's labels only spell out its coordinates.
        is_grid = layout is not None and len(layout.feature_dims) > 1
        return cls(source.shape[1], None if is_grid else source.column_labels, layout)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.feature_shape if self.layout else (self.count,)

    @property
    def component_dim(self) -> str:
        """The name of the latent dimension; the table may itself be the output of a model."""
        taken = (
            {self.layout.sample_dim, *self.layout.feature_dims, *self.layout.coords} if self.layout else ()
        )
        name = "component"
        while name in taken:
            name += "_"
        return name

    def coordinates(self) -> dict[str, Any]:
        """The grid's, as xarray variables."""
        return self.layout.coordinates() if self.layout else {}

    def label(self, values: np.ndarray, name: str | None, *dims: str, in_units: bool = False) -> Any:
        """Values whose last axis runs over the features: as maps, if the features form a grid.

        With `in_units` they are quantities of the table's kind, and take its attributes.
        """
        if self.layout is None:
            return values
        from xarray import DataArray

        maps, coords = values.reshape(*values.shape[:-1], *self.shape), self.coordinates()
        if self.component_dim in dims:
            coords[self.component_dim] = np.arange(len(values))
        attrs = self.layout.attrs if in_units else {}
        return DataArray(maps, coords, (*dims, *self.layout.feature_dims), name, attrs)

    def require_in(self, source: Source, model_name: str) -> None:
        """Refuse a table with other columns than these. Only what both sides know can be compared."""
        other = Features.of(source)
        if other.count != self.count:
            raise InputError(
                f"X has {other.count} features, but {model_name} is expecting {self.count} features as "
                f"input; give {source.name} the columns that the model was fitted on"
            )
        if self.layout and other.layout and (difference := _layout_difference(self.layout, other.layout)):
            raise InputError(
                f"{source.name} is not on the model's grid: {difference}; align it with the fitted one"
            )
        if self.labels is not None and other.labels is not None and not (self.layout and other.layout):
            fitted, given = self.labels.astype(str), other.labels.astype(str)
            if (differs := fitted != given).any() and not np.array_equal(self.labels, other.labels):
                place = int(differs.argmax())
                remedy = "put them in its order" if set(fitted) == set(given) else "give it the same columns"
                raise InputError(
                    f"column {place} of {source.name} is {str(given[place])!r}, but the model was fitted "
                    f"with {str(fitted[place])!r} there; {remedy}"
                )


def same_coordinate(first: np.ndarray, second: np.ndarray) -> bool:
    if first.dtype.kind == second.dtype.kind == "f":
        # A grid is often kept in single precision in one file and in double in another.
        return np.array_equal(first.astype(np.float32), second.astype(np.float32), equal_nan=True)
    return np.array_equal(first, second) or np.array_equal(first.astype(str), second.astype(str))


def _layout_difference(fitted: Layout, given: Layout) -> str | None:
    sizes = [dict(zip(side.feature_dims, side.feature_shape, strict=True)) for side in (fitted, given)]
    if list(sizes[0].items()) != list(sizes[1].items()):
        return f"its features are {sizes[1]}, not {sizes[0]}"
    for name in fitted.coords.keys() & given.coords.keys():
        if not same_coordinate(fitted.coords[name][1], given.coords[name][1]):
            return f"its coordinate {name!r} has other values"
    return None
