"""What labels a variable: its coordinates, their dates, and the attributes that an output should keep."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from distmmf.sources.labels import as_labels, with_coordinates
from distmmf.sources.protocol import Coordinate, Source
from distmmf.sources.readers.cf import Attrs, Packing, text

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
    arrays = {
        key: (each.dims, as_labels(each.values.ravel()).reshape(each.values.shape))
        for key, each in coords.items()
    }
    source = with_coordinates(source, variable.dims, variable.shape, sample_axis, arrays)
    assert source.layout
    coord_attrs = {key: _coordinate_attrs(each) for key, each in coords.items()}
    layout = replace(source.layout, name=name, attrs=_plain_attrs(variable.attrs), coord_attrs=coord_attrs)
    return source.replace(layout=layout)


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
