"""The values of a variable under the CF conventions: how they are packed, and which of them are gaps.

xarray unpacks them. It knows neither valid ranges nor NetCDF's default fill values, so those are applied here, to
files and to xarray's own objects alike.
"""

from __future__ import annotations

import base64
import logging
import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.arrays import DaskSource
from distmmf.sources.options import ReadOptions
from distmmf.sources.protocol import Source
from distmmf.sources.views import Decoded, Decoding

Attrs = Mapping[str, Any]

RANGE_ATTRS = ("valid_range", "valid_min", "valid_max")
CODING_ATTRS = ("scale_factor", "add_offset", "_Unsigned", "_FillValue", "missing_value")
_MOST_INVALID_SHARE, _FEW_FLAGS, _MOST_FLAGS = 0.1, 8, 64
_DEFAULT_FILL = {
    **dict.fromkeys(("f4", "f8"), 9.969209968386869e36),
    **{"i2": 1 - 2**15, "i4": 1 - 2**31, "i8": 2 - 2**63, "u2": 2**16 - 1, "u4": 2**32 - 1, "u8": 2**64 - 2},
}
"""What NetCDF writes where nothing else was. Bytes are left out, as all their values may be data."""

logger = logging.getLogger("distmmf")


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

    def is_whole(self, values: np.ndarray) -> np.ndarray:
        """Which unpacked values stand for a whole stored number, within the rounding of single precision."""
        scale, offset = self.attrs.get("scale_factor", 1), self.attrs.get("add_offset", 0)
        nearest = ((values.astype(float) - offset) / scale).round() * scale + offset
        return np.abs(values - nearest) <= (3e-7 * (np.abs(values) + abs(offset)) if self.attrs else 0)

    def markers(self, attrs: Attrs) -> tuple[float, ...]:
        """The stored values that these attributes declare to be gaps."""
        markers = np.r_[
            numbers(attrs.get("_FillValue")).tolist(), numbers(attrs.get("missing_value")).tolist()
        ]
        return tuple(dict.fromkeys(map(float, self.as_stored(markers[markers == markers]))))


@dataclass(frozen=True)
class ValidRange:
    """The least and the greatest valid value of a variable, after unpacking.

    CF makes gaps of the values outside, and xarray keeps them. A range often outlives the values that it described,
    so those outside are gaps only if they look like flags or strays, and are refused if they look like the rest.
    """

    low: float
    high: float
    name: str
    is_vouched_for: bool
    """Whether the user has said that all values outside are gaps."""
    packing: Packing

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Which values are gaps."""
        with np.errstate(over="ignore", invalid="ignore"):
            low, high = np.array([self.low, self.high], values.dtype)
            is_outside = (values < low) | (values > high)
            if self.is_vouched_for or not is_outside.any():
                return is_outside
            measured = self._like_measurements(values[is_outside], values[(low <= values) & (values <= high)])
        if len(measured):
            raise InputError(
                f"{self.name} has values such as {measured[0]!s} outside its valid range, {low:g} to {high:g}, which "
                "may date from before they were changed; pass --missing none to keep them, or --missing invalid if "
                "they are gaps (missing=() or missing='invalid', which open_table takes too)"
            )
        return is_outside

    def _like_measurements(self, outside: np.ndarray, inside: np.ndarray) -> np.ndarray:
        """Those that are common and varied, or that carry on where the valid ones end, and are no few whole numbers."""
        distinct, is_common = (
            np.unique(outside),
            len(outside) > _MOST_INVALID_SHARE * (len(outside) + len(inside)),
        )
        if is_common and len(distinct) > np.clip(len(outside) // 2, _FEW_FLAGS, _MOST_FLAGS):
            return distinct
        if not len(inside):
            return inside
        least, greatest = inside.min(), inside.max()
        near = distinct[np.abs(distinct - (least + greatest) / 2) < greatest - least]
        return near if len(near) > _FEW_FLAGS else near[~self.packing.is_whole(near)]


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


def decoded(
    source: Source, attrs: Attrs, options: ReadOptions, is_netcdf: bool, unpacked_from: np.dtype | None = None
) -> Source:
    """Stored values with their packing undone, and NaN for each gap.

    If xarray has already unpacked them from a type, only the gaps that it has left are added.
    """
    packing = Packing.of(attrs, unpacked_from or source.stored_dtype or source.dtype, source.name)
    # xarray applies the declared markers, but misses one whose precision is not that of the floats.
    declared = attrs
    if unpacked_from:
        missing = numbers(attrs.get("missing_value"))
        declared = (
            {"missing_value": missing}
            if packing.stored.kind == "f" and missing.dtype != packing.stored
            else {}
        )
    markers = packing.markers(declared)
    if is_netcdf and "_FillValue" not in attrs and "_Unsigned" not in packing.attrs:
        markers += packing.markers({"_FillValue": _DEFAULT_FILL.get(packing.stored.str[1:])})
    valid = _valid_range(attrs, packing, source.name, options)
    if unpacked_from:
        decoding = Decoding(tuple(packing(np.array(markers)).tolist()), None, valid)
    else:
        decoding = Decoding(markers, packing if packing.attrs else None, valid)
    if decoding == Decoding(()):
        return source
    return source.mapped(decoding) if isinstance(source, DaskSource) else Decoded(source, decoding)


def is_default_fill(value: Any, dtype: np.dtype) -> bool:
    return dtype.str[1:] in _DEFAULT_FILL and bool(value == dtype.type(_DEFAULT_FILL[dtype.str[1:]]))


def _valid_range(attrs: Attrs, packing: Packing, name: str, options: ReadOptions) -> ValidRange | None:
    is_vouched_for = "invalid" in options.gap_texts
    if options.keeps_suspects and not is_vouched_for:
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
    logger.info("Values of %s outside %g to %g are gaps; --missing none keeps them", name, low, high)
    return ValidRange(low - margin, high + margin, name, is_vouched_for, packing)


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
