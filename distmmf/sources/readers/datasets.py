"""Named arrays with attributes, as Zarr groups, HDF5 and NetCDF hold them: which to read, and what it means."""

from __future__ import annotations

import base64
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from posixpath import basename, dirname, join
from typing import Any

import numpy as np

from distmmf.errors import InputError
from distmmf.sources.labels import as_labels, find_sample_axis, with_coordinates
from distmmf.sources.options import ReadOptions
from distmmf.sources.protocol import Source
from distmmf.sources.views import Decoded

_PACKING = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")


@dataclass(frozen=True)
class Variable:
    """One array of a dataset, or one sparse matrix, not yet read."""

    shape: tuple[int, ...]
    dims: tuple[str, ...] | None
    attrs: Mapping[str, Any]
    load: Callable[[], Any]
    open: Callable[[str, int], Source]
    """Takes the source's name and its sample axis."""


def choose_variable(shapes: Mapping[str, tuple[int, ...]], wanted: str | None, name: str) -> str:
    """The variable asked for, or else the only one with two dimensions or more."""
    candidates = [key for key, shape in shapes.items() if len(shape) >= 2]
    if wanted is not None and wanted.strip("/") in shapes:
        return wanted.strip("/")
    if wanted is None and len(candidates) == 1:
        return candidates[0]
    if not candidates:
        raise InputError(f"{name} holds no array with rows and columns")
    listed = ", ".join(f"{key!r} {shapes[key]}" for key in sorted(candidates)[:12])
    fault = "several arrays" if wanted is None else f"no variable {wanted!r}"
    raise InputError(f"{name} has {fault}; choose with --variable (variable=) among {listed}")


def read_dataset(variables: Mapping[str, Variable], name: str, options: ReadOptions) -> Source:
    """One variable, decoded and labelled."""
    auxiliary = {
        join(dirname(key), other)
        for key, variable in variables.items()
        for other in " ".join(
            _text(variable.attrs.get(kind, "")) for kind in ("bounds", "coordinates")
        ).split()
    }
    shapes = {
        key: each.shape for key, each in variables.items() if key not in auxiliary or key == options.variable
    }
    key = choose_variable(shapes, options.variable, name)
    variable = variables[key]
    name = f"{key!r} in {name}" if key else name
    axis = find_sample_axis(variable.dims, options.sample_dim, name)
    source = decoded(variable.open(name, axis), variable.attrs)
    if variable.dims is None:
        return _with_anndata_labels(source, key, variables)
    coords = {}
    for other in (*variable.dims, *_text(variable.attrs.get("coordinates", "")).split()):
        found = variables.get(join(dirname(key), other)) or variables.get(other)
        dims = found and (found.dims or (other,))[: len(found.shape)]
        if found and found is not variable and dims and dims[0] in variable.dims:
            values = _coordinate(found)
            if set(dims[: values.ndim]) <= set(variable.dims):
                coords[basename(other)] = (dims[: values.ndim], values)
    return with_coordinates(source, variable.dims, variable.shape, axis, coords)


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _numbers(value: Any) -> list[float]:
    """An attribute's numbers. xarray writes a float fill value to Zarr 3 in base64."""
    if isinstance(value, str) and value.endswith("="):
        return list(struct.unpack("<d", base64.b64decode(value)))
    return [float(each) for each in np.ravel(() if value is None else value)]


def decoded(source: Source, attrs: Mapping[str, Any]) -> Source:
    """Undo CF packing, and turn fill values into NaN."""
    markers = [*_numbers(attrs.get("_FillValue")), *_numbers(attrs.get("missing_value"))]
    missing = tuple(dict.fromkeys(marker for marker in markers if marker == marker))
    (scale,), (offset,) = _numbers(attrs.get("scale_factor", 1)), _numbers(attrs.get("add_offset", 0))
    stored = source.stored_dtype or source.dtype
    wrap = 256**stored.itemsize if _text(attrs.get("_Unsigned")) == "true" and stored.kind == "i" else 0
    return (
        Decoded(source, missing, scale, offset, wrap)
        if missing or wrap or (scale, offset) != (1, 0)
        else source
    )


def _coordinate(variable: Variable) -> np.ndarray:
    values = np.asarray(variable.load())
    if values.dtype == "S1" and values.ndim > 1:
        values = np.ascontiguousarray(values).view(f"S{values.shape[-1]}")[..., 0]
    if values.dtype.kind not in "iuf":
        return as_labels(values.ravel()).reshape(values.shape)
    values = values.astype(values.dtype.newbyteorder("="))
    attrs = {key: _text(variable.attrs[key]) for key in ("units", "calendar") if key in variable.attrs}
    attrs |= {key: _numbers(variable.attrs[key])[0] for key in _PACKING[2:4] if key in variable.attrs}  # type: ignore[misc]
    if "since" not in attrs.get("units", "") and attrs.keys() <= {"units", "calendar"}:
        return values
    import xarray

    try:
        dataset = xarray.Dataset({"values": (list(map(str, range(values.ndim))), values, attrs)})
        # At xarray's default of nanoseconds, dates before 1678 would need cftime.
        coder = xarray.coders.CFDatetimeCoder(
            time_unit="us" if "microseconds" in attrs.get("units", "") else "ns"
        )
        return as_labels(xarray.decode_cf(dataset, decode_times=coder)["values"].values.ravel()).reshape(
            values.shape
        )
    except (ValueError, ImportError):
        return values  # A calendar that needs cftime: its numbers still label the rows.


def _with_anndata_labels(source: Source, key: str, variables: Mapping[str, Variable]) -> Source:
    """anndata keeps the names of observations and variables in the index columns of `obs` and `var`."""
    frames = {"obsp": ("obs", "obs"), "varp": ("var", "var"), "obsm": ("obs", ""), "varm": ("var", "")}
    rows, columns = frames.get(dirname(key), ("obs", "var"))
    for side, frame, size in (
        ("row_labels", rows, source.shape[0]),
        ("column_labels", columns, source.shape[1]),
    ):
        if frame in variables and (index := variables[frame].attrs.get("_index")):
            found = variables.get(f"{frame}/{_text(index)}/values") or variables.get(
                f"{frame}/{_text(index)}"
            )
            if found and found.shape == (size,):
                setattr(source, side, as_labels(found.load()))
    return source
