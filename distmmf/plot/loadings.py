"""A model's components: as maps for a grid, and otherwise as loadings."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from distmmf.errors import InputError
from distmmf.plot import canvas
from distmmf.plot.ppca import component_title

_SHOWN = 6


def components(model: Any, count: int | None = None) -> Figure:
    """Draw a fitted model's first components, each with its share of the variance.

    Parameters
    ----------
    model : PPCA or FactorAnalysis
        The components of a grid with two dimensions are drawn as maps.
    count : int, optional
        How many to draw; by default up to six.
    """
    axes_of_model = model.components_
    count = min(len(axes_of_model), _SHOWN) if count is None else count
    if not 1 <= count <= len(axes_of_model):
        raise InputError(f"The model has {len(axes_of_model)} components, so {count} cannot be drawn.")
    if isinstance(axes_of_model, xr.DataArray):
        axes_of_model = axes_of_model.squeeze(
            [dim for dim in axes_of_model.dims[1:] if axes_of_model.sizes[dim] == 1]
        )
    is_map = isinstance(axes_of_model, xr.DataArray) and axes_of_model.ndim == 3
    columns = count if count <= 3 else 2
    rows = -(-count // columns)
    figure, panels = plt.subplots(
        rows,
        columns,
        figsize=(5.4 * columns, 3 * rows + 1.2 * (not is_map)),
        sharex=True,
        sharey=True,
        squeeze=False,
        layout="constrained",
    )
    for number, ax in enumerate(panels.flat[:count]):
        if is_map:
            _draw_map(ax, axes_of_model[number])
        else:
            _draw_loadings(canvas.axes(ax), np.asarray(axes_of_model)[number].ravel(), _feature_names(model))
        ax.set_title(component_title("component", number, model), fontsize=11)
        ax.label_outer()
    for ax in panels.flat[count:]:
        ax.set_visible(False)
    return figure


def _draw_map(ax: Axes, component: xr.DataArray) -> None:
    ax.set_facecolor(canvas.GREY)
    down, across = component.dims
    # Maps have the longitude across, however the file is laid out.
    if str(down).lower() in ("x", "lon", "longitude"):
        component = component.transpose(across, down)
    component.plot.pcolormesh(ax=ax, cmap="RdBu_r", center=0, cbar_kwargs={"label": ""}, rasterized=True)


def _feature_names(model: Any) -> pd.Index | None:
    axes_of_model = model.components_
    if isinstance(axes_of_model, xr.DataArray) and axes_of_model.ndim == 2:
        return axes_of_model.get_index(axes_of_model.dims[1])
    names = getattr(model, "feature_names_in_", None)
    return None if names is None else pd.Index(names)


def _draw_loadings(ax: Axes, values: np.ndarray, names: pd.Index | None) -> None:
    ax.axhline(0, color=canvas.GREY, linewidth=1)
    ax.set_ylabel("loading")
    if len(values) <= canvas.NAMED_ROWS:
        ax.bar(np.arange(len(values)), values, color=canvas.BLUE)
        texts = map(canvas.short_name, range(len(values)) if names is None else names)
        canvas.name_ticks(ax.xaxis, texts, rotation=0 if names is None else 90)
    else:
        is_scale = names is not None and names.dtype.kind in "iuf" and names.is_monotonic_increasing
        ax.plot(
            np.asarray(names) if is_scale else np.arange(len(values)), values, color=canvas.BLUE, linewidth=1
        )
        ax.set_xlabel("feature")
