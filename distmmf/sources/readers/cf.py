"""The CF conventions: packed values, gaps, dates and attributes. xarray unpacks values and decodes dates.

xarray knows neither valid ranges nor NetCDF's default fill values, so those are applied here, to files and to
xarray's own objects alike.
"""

from __future__ import annotations

import base64
import logging
import re
import struct
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf, isfinite
from typing import Any, Literal

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.labels import as_labels, with_coordinates
from distmmf.sources.options import ReadOptions
from distmmf.sources.protocol import Source
from distmmf.sources.views import Decoded, Decoding

Attrs = Mapping[str, Any]
Trust = Literal["none", "doubted", "usual", "full"]
"""How far a valid range is believed. It outlives arithmetic, as in the anomalies of a field, and is then wrong."""

_MOST_INVALID_SHARE, _FEW_FLAGS, _MOST_FLAGS = 0.1, 8, 64

_DEFAULT_FILL = {"f4": 9.969209968386869e36, "f8": 9.969209968386869e36}
_DEFAULT_FILL |= {
    "i2": 1 - 2**15,
    "i4": 1 - 2**31,
    "i8": 2 - 2**63,
    "u2": 2**16 - 1,
    "u4": 2**32 - 1,
    "u8": 2**64 - 2,
}
"""What NetCDF writes where nothing else was. Bytes are left out, as all their values may be data."""
_STORAGE_ATTRS = re.compile(
    r"missing_value|scale_factor|add_offset|valid_(range|min|max)|actual_range|coordinates|bounds|climatology"
    r"|CLASS|NAME|(_|DIMENSION_|encoding-|distmmf_).*"
)
"""The attributes that say how values were stored, or that name variables which an output will not have."""

logger = logging.getLogger("distmmf")


@dataclass(frozen=True)
class Coordinate:
    """A coordinate whose values are decoded, and whose attributes are still as they were given."""

    dims: tuple[str, ...]
    values: np.ndarray
    attrs: Attrs


@dataclass(frozen=True)
class Packing:
    """How the values of a variable were turned into its stored type."""

    stored: np.dtype
    attrs: dict[str, Any]
    """Those that xarray needs, in the form that it knows. There are none if the values are stored as they are."""

    @classmethod
    def of(cls, attrs: Attrs, stored: np.dtype, name: str) -> Packing:
        found: dict[str, Any] = {}
        for key in ("scale_factor", "add_offset") & attrs.keys():
            if len(values := numbers(attrs[key])) != 1:
                raise InputError(f"the {key} of {name} is {attrs[key]!r}, not a number")
            # xarray unpacks in the attributes' precision, and single precision would round wider types.
            is_narrow = values.dtype == np.float32 and np.can_cast(stored, np.float32)
            found[key] = values[0] if is_narrow else float(values[0])
        if (found.get("scale_factor", 1), found.get("add_offset", 0)) == (1, 0):
            found.clear()
        if (stored.kind, flag := text(attrs.get("_Unsigned")).lower()) in (("i", "true"), ("u", "false")):
            found["_Unsigned"] = flag
        return cls(stored.newbyteorder("="), dict(sorted(found.items())))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """What stored values stand for."""
        if not self.attrs:
            return values
        import xarray

        dims = [f"axis_{axis}" for axis in range(values.ndim)]
        with np.errstate(invalid="ignore", over="ignore"):
            variable = xarray.Variable(dims, values.astype(self.stored), self.attrs)
            return xarray.conventions.decode_cf_variable("values", variable, decode_times=False).values

    def as_stored(self, values: np.ndarray) -> np.ndarray:
        """An attribute's numbers in the stored type. Under `_Unsigned`, files write 255 either so or as -1."""
        return values.astype(np.int64).astype(self.stored) if "_Unsigned" in self.attrs else values


@dataclass(frozen=True)
class ValidRange:
    """The least and the greatest valid value of a variable, after unpacking."""

    low: float
    high: float
    name: str
    trust: Trust

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Which values are gaps. Flags and strays are, but a wide spread of values shows that the range is stale."""
        with np.errstate(over="ignore"):
            low, high = np.array([self.low, self.high], values.dtype)
        is_outside = (values < low) | (values > high)
        if self.trust == "full" or not (count := np.count_nonzero(is_outside)):
            return is_outside
        is_common = count > _MOST_INVALID_SHARE * np.count_nonzero(values == values)
        most_flags = np.clip(count // 2, _FEW_FLAGS, _MOST_FLAGS)
        if self.trust == "doubted" or (is_common and len(np.unique(values[is_outside])) > most_flags):
            raise InputError(
                f"{self.name} has values such as {values[is_outside][0]:g} outside its valid range, {low:g} to "
                f"{high:g}, which may date from before they were changed; pass --missing none to keep them, or "
                "--missing invalid if they are gaps (missing=() or missing='invalid', which open_table takes too)"
            )
        return is_outside


def trust_in_range(options: ReadOptions, otherwise: Trust = "usual") -> Trust:
    return "none" if options.missing == () else "full" if "invalid" in options.gap_texts else otherwise


def text(value: Any) -> str:
    if isinstance(value, np.ndarray | list) and len(value := np.ravel(value)) == 1:
        value = value[0]
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def numbers(value: Any) -> np.ndarray:
    """An attribute's numbers, in their own type. xarray writes a float fill value to Zarr 3 in base64."""
    if isinstance(value, str) and value.endswith("="):
        return np.array(struct.unpack("<d", base64.b64decode(value)))
    values = np.ravel(() if value is None else value)
    with suppress(TypeError, ValueError):
        return values.astype(values.dtype.newbyteorder("=") if values.dtype.kind in "iuf" else float)
    return np.empty(0)


def decoded(source: Source, attrs: Attrs, is_netcdf: bool, trust: Trust) -> Source:
    """Stored values with their packing undone, and NaN for each gap."""
    packing = Packing.of(attrs, source.stored_dtype or source.dtype, source.name)
    markers = _markers(attrs, packing, is_netcdf)
    valid = _valid_range(attrs, packing, source.name, trust)
    if not (markers or packing.attrs or valid):
        return source
    return Decoded(source, Decoding(markers, packing if packing.attrs else None, valid))


def masked(source: Source, attrs: Attrs, stored: np.dtype, is_netcdf: bool, trust: Trust) -> Source:
    """Values that xarray has decoded by these attributes, with NaN for the gaps that it has left."""
    packing = Packing.of(attrs, stored, source.name)
    markers = _markers(attrs, packing, is_netcdf)
    if stored.kind != "f" or numbers(attrs.get("missing_value", stored.type(0))).dtype == stored:
        # xarray has applied the declared markers. It misses only those whose precision is not the values'.
        markers = () if "_FillValue" in attrs else _markers({}, packing, is_netcdf)
    valid = _valid_range(attrs, packing, source.name, trust)
    if not (markers or valid):
        return source
    return Decoded(source, Decoding(tuple(packing(np.array(markers)).tolist()), None, valid))


def is_default_fill(value: Any, dtype: np.dtype) -> bool:
    return dtype.str[1:] in _DEFAULT_FILL and bool(value == dtype.type(_DEFAULT_FILL[dtype.str[1:]]))


def _markers(attrs: Attrs, packing: Packing, is_netcdf: bool) -> tuple[float, ...]:
    """The stored values that stand for gaps."""
    markers = [*numbers(attrs.get("_FillValue")), *numbers(attrs.get("missing_value"))]
    if is_netcdf and "_FillValue" not in attrs and "_Unsigned" not in packing.attrs:
        markers += [_DEFAULT_FILL.get(packing.stored.str[1:], np.nan)]
    known = np.array([marker for marker in map(float, markers) if marker == marker])
    return tuple(dict.fromkeys(map(float, packing.as_stored(known))))


def _valid_range(attrs: Attrs, packing: Packing, name: str, trust: Trust) -> ValidRange | None:
    if trust == "none":
        return None
    if len(both := numbers(attrs.get("valid_range"))) == 2:
        ends = [both[:1], both[1:]]
    else:
        ends = [numbers(attrs.get(key))[:1] for key in ("valid_min", "valid_max")]
    if not len(given := np.concatenate([end for end in ends if len(end)] or ends)) or np.isnan(given).any():
        return None
    scale, margin = float(packing.attrs.get("scale_factor", 1)), 0.0
    if packing.attrs and packing.stored.kind != "f":
        # Half a step keeps a valid end from being lost to rounding.
        margin = abs(scale) / 2
    if packing.attrs and _is_in_stored_units(given, packing):
        ends = [packing(_within_type(end, packing)) for end in ends][:: -1 if scale < 0 else 1]
    low, high = (float(end[0]) if len(end) else limit for end, limit in zip(ends, (-inf, inf), strict=True))
    if not low < high:
        return None
    logger.info(
        "Values of %s outside %g to %g are gaps, by its attributes; --missing none keeps them",
        name,
        low,
        high,
    )
    return ValidRange(low - margin, high + margin, name, trust)


def _is_in_stored_units(ends: np.ndarray, packing: Packing) -> bool:
    """CF puts a valid range in the stored type. Many files give floats, which mean unpacked values if they can."""
    if ends.dtype.kind != "f" or packing.stored.kind == "f":
        return True
    limits = np.iinfo(packing.stored)
    reach = packing(np.array([limits.min, -1, limits.max // 2 + 1, limits.max]))
    can_be_unpacked = reach.min() <= ends.min() and ends.max() <= reach.max()
    can_be_stored = (ends == ends.round()).all() and limits.min <= ends.min() and ends.max() < 2**limits.bits
    return bool(can_be_stored and not can_be_unpacked)


def _within_type(values: np.ndarray, packing: Packing) -> np.ndarray:
    if packing.stored.kind == "f" or "_Unsigned" in packing.attrs:
        return packing.as_stored(values)
    return values.astype(float).clip(np.iinfo(packing.stored).min, np.iinfo(packing.stored).max)


def decode_coordinate(dims: tuple[str, ...], values: np.ndarray, attrs: Attrs) -> Coordinate:
    """A stored coordinate as numbers, dates or text."""
    if values.dtype == "S1" and values.ndim > len(dims):
        values = np.ascontiguousarray(values).view(f"S{values.shape[-1]}")[..., 0]
    if values.dtype.kind in "iuf":
        packing = Packing.of(attrs, values.dtype, "a coordinate")
        is_gap = np.isin(values, np.array(_markers(attrs, packing, False)).astype(packing.stored))
        values = packing(values.astype(packing.stored))
        values = np.where(is_gap, np.nan, values) if values.dtype.kind == "f" else values
        if "since" in text(attrs.get("units")):
            return _with_dates(Coordinate(dims, values, attrs))
    return Coordinate(dims, values, attrs)


def _with_dates(coordinate: Coordinate) -> Coordinate:
    import xarray

    attrs = {key: text(coordinate.attrs[key]) for key in coordinate.attrs.keys() & {"units", "calendar"}}
    # Nanoseconds, which are xarray's default, span only the years 1678 to 2261.
    coder = xarray.coders.CFDatetimeCoder(time_unit="us" if "microseconds" in attrs["units"] else "ns")
    try:
        with warnings.catch_warnings(action="ignore"):
            dates = coder.decode(xarray.Variable(coordinate.dims, coordinate.values, attrs)).values
    except (ValueError, OverflowError):
        # Such units as months have no fixed length. Their numbers still label the rows.
        return coordinate
    return replace(coordinate, values=dates)


def labelled(
    source: Source,
    variable: str | None,
    dims: tuple[str, ...],
    attrs: Attrs,
    sample_axis: int,
    coords: Mapping[str, Coordinate],
    shape: tuple[int, ...],
) -> Source:
    """A source with the labels and the layout of its variable."""
    arrays = {name: (each.dims, _plain_values(each.values)) for name, each in coords.items()}
    source = with_coordinates(source, dims, shape, sample_axis, arrays)
    assert source.layout
    coord_attrs = {name: _coordinate_attrs(each) for name, each in coords.items()}
    layout = replace(source.layout, name=variable, attrs=_plain_attrs(attrs), coord_attrs=coord_attrs)
    return source.replace(layout=layout)


def _plain_values(values: np.ndarray) -> np.ndarray:
    return as_labels(values.ravel()).reshape(values.shape)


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
            elif values.dtype.kind in "iuf" and all(map(isfinite, values)):
                items = values.tolist()
            else:
                continue
            plain[str(key)] = items[0] if len(items) == 1 else items
    return plain
