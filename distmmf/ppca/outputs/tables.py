"""A model's answers, in the form of the table that was asked about."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.utils import check_array

from distmmf.errors import InputError
from distmmf.ppca.features import Features
from distmmf.ppca.model import Model
from distmmf.ppca.outputs.apply import apply_model, labelled
from distmmf.ppca.outputs.rows import AXES
from distmmf.ppca.outputs.streaming import stream_outputs
from distmmf.sources import Source, open_table
from distmmf.sources.objects import is_instance
from distmmf.store.folder import Location, open_folder


def open_for(table: Any, features: Features | None, sample_dim: str | None) -> Source:
    """Open a table for a model. If it has the model's grid, whatever dimension is left counts the samples."""
    grid = features.layout if features else None
    if isinstance(table, np.ndarray):
        _refuse_like_scikit_learn(table)
    if grid and is_instance(table, "xarray", "DataArray") and set(grid.feature_dims) <= set(table.dims):
        if table.ndim == len(grid.feature_dims):
            table = table.expand_dims(grid.sample_dim)
        table = table.transpose(..., *grid.feature_dims)
        return open_table(table, sample_dim=table.dims[0])
    if features and (isinstance(table, np.ndarray | list) or is_instance(table, "dask.array", "Array")):
        return open_table(table)
    source = open_table(table, sample_dim=sample_dim)
    if grid and source.layout and grid.sample_dim in source.layout.feature_dims:
        return open_table(table, sample_dim=grid.sample_dim)
    return source


def answer(
    model: Model,
    table: Any,
    names: tuple[str, ...],
    sample_dim: str | None,
    out: Location | None,
    overwrite: bool,
    **job_options: Any,
) -> list[Any]:
    """The named outputs of `model` for `table`."""
    source = open_for(table, model.features, sample_dim)
    if out is not None:
        stream_outputs(model, source, names, out, overwrite=overwrite, **job_options)
        if not (place := open_folder(out)).is_file():
            import xarray

            group = xarray.open_zarr(place.zarr_store(), consolidated=False)
            return [group[name] if source.layout else group[name].data for name in names]
    results = apply_model(model, source, names, **job_options)
    return [_like(table, model, source, *each) for each in zip(names, results, strict=True)]


def from_latent(model: Model, latent: Any) -> Any:
    """`Wx + μ`, lazily if the latent vectors are lazy."""
    gaussian, grid = model.solution.gaussian, model.features.layout
    is_labelled = is_instance(latent, "xarray", "DataArray")
    if is_labelled and model.features.component_dim in latent.dims:
        latent = latent.transpose(..., model.features.component_dim)
    values = latent.data if is_labelled else latent
    if not is_instance(values, "dask.array", "Array"):
        values = np.asarray(values, float)
        if not np.isfinite(values).all():
            raise InputError("the latent vectors hold NaN or infinity; every entry must be a number")
    if values.ndim != 2 or values.shape[1] != gaussian.loadings.shape[1]:
        raise InputError(
            f"latent vectors must have shape (n, {gaussian.loadings.shape[1]}), not {values.shape}"
        )
    rows = values @ model.restore(model.components.loadings.T) + model.restore(gaussian.mean)
    if grid is None or not is_labelled:
        return rows
    along = latent.dims[0]
    coords = {name: coord for name, coord in latent.coords.items() if coord.dims == (along,)}
    return model.features.label(rows, "reconstructed", along, in_units=True).assign_coords(coords)


def _refuse_like_scikit_learn(array: np.ndarray) -> None:
    """Its users, and its own checks, know its words for an array that is no table of real numbers."""
    if array.ndim == 1 or not array.size or array.dtype.kind in "cO":
        try:
            check_array(array, ensure_all_finite=False, allow_nd=True)
        except ValueError as error:
            raise InputError(str(error)) from None


def _like(table: Any, model: Model, source: Source, name: str, values: Any) -> Any:
    has_features = AXES[name] == ("features",)
    if source.layout:
        result = labelled(model, source, name, values)
        same_dims = is_instance(table, "xarray", "DataArray") and set(table.dims) == set(result.dims)
        return result.transpose(*table.dims) if has_features and same_dims else result
    if has_features and is_instance(table, "pandas", "DataFrame") and table.shape == values.shape:
        return type(table)(values, table.index, table.columns)
    return values
