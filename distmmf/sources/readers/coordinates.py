"""What labels a variable: its coordinates, their dates, and the attributes that an output should keep."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from distmmf.sources.labels import as_labels
from distmmf.sources.protocol import Coordinate, Layout, Source
from distmmf.sources.readers.cf import Attrs, Packing, text

_MOST_GRID_LABELS = 2**18
_STORAGE_ATTRS = re.compile(
    r"missing_value|scale_factor|add_offset|valid_(range|min|max)|actual_range|coordinates|bounds|climatology"
    r"|CLASS|NAME|(_|DIMENSION_|encoding-|distmmf_).*"
)
"""The attributes that say how values were stored, or that name variables which an output will not have."""


def decode_coordinate(dims: tuple[str, ...], values: np.ndarray, attrs: Attrs) -> Coordinate:
    """A stored coordinate as numbers, dates or text."""
    if values.dtype == "S1" and values.ndim > len(dims):
        values = np.ascontiguousarray(values).view(f"S{values.shape[-1]}")[..., 0]
    if values.dtype.kind not in "iuf":
        return Coordinate(dims, values, attrs)
    packing = Packing.of(attrs, values.dtype, "a coordinate")
    is_gap = np.isin(values, np.array(packing.markers(attrs)).astype(packing.stored))
    values = packing(values.astype(packing.stored))
    values = np.where(is_gap, np.nan, values) if values.dtype.kind == "f" else values
    if "since" in (units := text(attrs.get("units"))):
        import xarray

        # Nanoseconds, which are xarray's default, span only the years 1678 to 2261.
        coder = xarray.coders.CFDatetimeCoder(time_unit="us" if "microseconds" in units else "ns")
        dating = {"units": units, "calendar": text(attrs.get("calendar", "standard"))}
        # Such units as months have no fixed length. Their numbers still label the rows.
        with warnings.catch_warnings(action="ignore"), suppress(ValueError, OverflowError):
            values = coder.decode(xarray.Variable(dims, values, dating)).values
    return Coordinate(dims, values, attrs)


def with_layout(
    source: Source, variable: Any, name: str | None, sample_axis: int, coords: Mapping[str, Coordinate]
) -> Source:
    """A source with the labels and the layout of its variable, which has `dims`, `shape` and `attrs`."""
    dims, shape = variable.dims, variable.shape
    plain = {key: as_labels(each.values.ravel()).reshape(each.values.shape) for key, each in coords.items()}
    axes = [
        plain[dim] if dim in plain and plain[dim].shape == (size,) else None
        for dim, size in zip(dims, shape, strict=True)
    ]
    features = [axis for axis in range(len(dims)) if axis != sample_axis]
    columns = axes[features[0]] if len(features) == 1 else None
    if len(features) > 1 and source.shape[1] <= _MOST_GRID_LABELS:
        ticks = {axis: range(shape[axis]) if (known := axes[axis]) is None else known for axis in features}
        columns = _grid_labels(
            tuple(tuple(f"{dims[axis]}={tick!s}" for tick in ticks[axis]) for axis in features)
        )
    layout = Layout(
        dims[sample_axis],
        tuple(dims[axis] for axis in features),
        tuple(shape[axis] for axis in features),
        {key: (each.dims, plain[key]) for key, each in coords.items()},
        name,
        _plain_attrs(variable.attrs),
        {key: _coordinate_attrs(each) for key, each in coords.items()},
    )
    return source.replace(row_labels=axes[sample_axis], column_labels=columns, layout=layout)


@lru_cache(maxsize=1)
def _grid_labels(axes: tuple[tuple[str, ...], ...]) -> np.ndarray:
    """Labels such as "lat=10 lon=20". The many files of one table share their grid, and so this array."""
    labels = np.array(axes[0])
    for ticks in axes[1:]:
        labels = np.char.add(labels[:, None], [f" {tick}" for tick in ticks]).ravel()
    return labels


def _coordinate_attrs(coordinate: Coordinate) -> dict[str, Any]:
    """cftime's dates become text, so text has a calendar exactly if it was such dates."""
    attrs, values = _plain_attrs(coordinate.attrs), coordinate.values
    if values.dtype.kind in "OSTU":
        attrs.pop("calendar", None)
    calendar = getattr(values.flat[0], "calendar", None) if values.size else None
    return attrs | {"calendar": calendar} if calendar else attrs


def _plain_attrs(attrs: Attrs) -> dict[str, Any]:
    """Those that describe the values, in a form that JSON and NetCDF can both hold."""
    plain: dict[str, Any] = {}
    for key, value in attrs.items():
        with suppress(ValueError):
            values = np.ravel(value)
            if _STORAGE_ATTRS.fullmatch(str(key)) or not len(values):
                continue
            if all(isinstance(item, str | bytes) for item in values):
                items = list(map(text, values))
            elif values.dtype.kind in "iuf" and np.isfinite(values).all():
                items = values.tolist()
            else:
                continue
            plain[str(key)] = items[0] if len(items) == 1 else items
    return plain
