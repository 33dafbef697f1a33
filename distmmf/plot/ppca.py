"""A PPCA or factor analysis: its spectrum and its latent space."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from distmmf.errors import InputError
from distmmf.linalg.operands import as_rows
from distmmf.plot import canvas
from distmmf.plot.canvas import BLUE, GREY, INK, ORANGE
from distmmf.plot.categories import categories_of, is_categorical

# Beyond this, points hide one another.
SCATTERED_SAMPLES = 5000


def component_title(word: str, number: int, model: Any) -> str:
    share = "" if model is None else f" ({model.explained_variance_ratio_[number]:.1%} of the variance)"
    return f"{word} {number + 1}{share}"


def spectrum(model: Any, ax: Axes | None = None) -> Axes:
    """Draw the variance along each principal axis that a fitted model knows of, and the noise variance."""
    ax = canvas.axes(ax)
    values, kept = np.asarray(model.spectrum_), model.n_components_
    ranks = np.arange(1, len(values) + 1)
    few = len(values) <= 200
    ax.plot(ranks[:kept], values[:kept], "o-", color=BLUE, markersize=5, label=f"{kept} kept")
    if len(values) > kept:
        name = f"{len(values) - kept:,} discarded"
        ax.plot(ranks[kept:], values[kept:], "o-" if few else "-", color="grey", markersize=3, label=name)
    if (noise := float(np.nanmean(np.ravel(model.noise_variance_) * np.ravel(model.scale_) ** 2))) > 0:
        name = "noise variance" if np.ndim(model.noise_variance_) == 0 else "mean noise variance"
        ax.axhline(noise, color=ORANGE, linestyle="--", label=f"{name} {noise:.3g}")
    if values.max() > 0:
        ax.set_yscale("log")
        # Eigenvalues that are zero but for rounding would flatten the rest.
        ax.set_ylim(max(ax.get_ylim()[0], 1e-12 * values.max()), 2 * values.max())
    if few:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    else:
        ax.set_xscale("log")
    ax.set(xlabel="component", ylabel="variance")
    ax.legend(frameon=False)
    return ax


def latent(
    coordinates: ArrayLike,
    color: ArrayLike | None = None,
    path: bool = False,
    ax: Axes | None = None,
    *,
    model: Any = None,
) -> Axes:
    """Draw samples on their first two latent coordinates: as points or, if they are many, as a density.

    Parameters
    ----------
    coordinates : (n, q) array or DataFrame
        From `model.transform(table)`. With one component, it is drawn against the sample's number. A few
        samples are named by a DataFrame's index.
    color : (n,) numbers or categories, optional
        A value for each sample, such as its time or class. Text, booleans and pandas categories get a legend.
    path : bool
        Join the samples in their order.
    ax : matplotlib.axes.Axes, optional
    model : PPCA or FactorAnalysis, optional
        With it, the axes give each component's share of the variance.
    """
    points = np.asarray(coordinates, float)
    if points.ndim != 2 or not points.size or (color is not None and np.shape(color) != points.shape[:1]):
        raise InputError(
            f"Give (n, q) latent coordinates and, if any, n colours; not an array of {points.shape}."
        )
    names = coordinates.index if isinstance(coordinates, pd.DataFrame) else None
    known, values = None, None
    if color is not None and is_categorical(color):
        known = categories_of(color, len(points), None if names is None else names.to_numpy())
    elif color is not None:
        values = as_rows(color, len(points), None if names is None else names.to_numpy())[0].astype(float)
    ax, area = canvas.axes(ax, 5.6 if known is None else 7, 4.6), 22 if len(points) < 500 else 6
    if points.shape[1] == 1:
        x, y = np.arange(len(points)), points[:, 0]
        ax.set(xlabel="sample", ylabel=component_title("latent", 0, model))
    else:
        x, y = points[:, :2].T
        ax.set(xlabel=component_title("latent", 0, model), ylabel=component_title("latent", 1, model))
    if path:
        ax.plot(x, y, color=GREY, linewidth=1, zorder=0)
    if known is not None:
        # In a random order, no category hides the others.
        shown = np.random.default_rng(0).permutation(len(points))[: 10 * SCATTERED_SAMPLES]
        ax.scatter(x[shown], y[shown], area, known.colours[shown], linewidths=0, rasterized=True)
        known.add_legend(ax, loc="upper left", bbox_to_anchor=(1, 1))
    elif len(points) > SCATTERED_SAMPLES:
        cells = ax.hexbin(x, y, values, gridsize=60, mincnt=1, bins="log" if values is None else None, lw=0.2)
        ax.figure.colorbar(cells, ax=ax, label="samples" if values is None else "mean value")
    elif values is None:
        ax.scatter(x, y, area, BLUE, linewidths=0)
    else:
        ax.figure.colorbar(ax.scatter(x, y, area, values, linewidths=0), ax=ax)
    if len(points) <= canvas.NAMED_ROWS and names is not None:
        for name, across, up in zip(names, x, y, strict=True):
            text = canvas.short_name(name)
            ax.annotate(
                text, (across, up), (4, 3), textcoords="offset points", size=8, color=INK, parse_math=False
            )
    return ax
