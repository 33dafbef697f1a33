"""How well a factorization fits: by level, by block, and by row."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import SymLogNorm
from matplotlib.ticker import MaxNLocator, StrMethodFormatter
from numpy.typing import ArrayLike

from distmmf.errors import InputError
from distmmf.mmf.graph.export import row_names
from distmmf.mmf.graph.hierarchy import hierarchy
from distmmf.mmf.result.factorization import Factorization
from distmmf.plot import canvas
from distmmf.plot.canvas import BLUE, GREY, ORANGE

PIXELS = 256
HIGHEST_SCORES = 25


def errors(f: Factorization, ax: Axes | None = None) -> Axes:
    """Draw the relative error as the levels add to it. The curve shows what a larger core would give."""
    ax, total = canvas.axes(ax), np.sqrt(f.level_errors.cumsum())
    if f.shape[0] <= canvas.NAMED_ROWS:
        ax.bar(np.arange(f.levels), np.sqrt(f.level_errors), color=GREY, label="of the level alone")
        ax.plot(total, "o-", color=BLUE, markersize=4, label="up to the level")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.set_xlabel("level")
    else:
        active, exact_from = canvas.active_after(f), max(f.trunk.first_level - 1, 0) if f.trunk else 0
        if exact_from:
            fine = slice(exact_from + 1)
            ax.plot(active[fine], total[fine], "--", color=BLUE, label="before the trunk (estimated)")
        ax.plot(active[exact_from:], total[exact_from:], color=BLUE, label="up to the level")
        canvas.count_active_rows(ax, f.shape[0], f.core_size)
    ax.set(ylabel="relative error", ylim=(0, None))
    ax.set_title(canvas.caption(f), fontsize=11)
    ax.legend(frameon=False)
    return ax


def matrix(
    f: Factorization, source: Any = None, ax: Axes | None = None, *, symmetrize: bool = False, **cluster: Any
) -> Axes:
    """Draw the matrix with its rows and columns in the order of the hierarchy. A large one shows block means.

    Parameters
    ----------
    f : Factorization
    source : path, URL or array, optional
        The matrix that was factorized, which is read once. Without it, the approximation `QᵀHQ` is drawn.
    ax : matplotlib.axes.Axes, optional
    symmetrize, **cluster
        As for `distmmf.factorize`, with its `client`, `memory_limit` and `scratch`.
    """
    from distmmf.answers.scoring import require_same_rows
    from distmmf.plot import thumbnail
    from distmmf.sources import open_matrix

    size, order = f.shape[0], hierarchy(f).order
    means = thumbnail.averaging(order, min(size, PIXELS))
    if source is None:
        image, title = thumbnail.approximation_means(f, means), "The approximation"
    else:
        require_same_rows(f, opened := open_matrix(source))
        image, title = thumbnail.source_means(opened, means, symmetrize, **cluster), "The matrix"
        if not np.isfinite(image).all():
            raise InputError(f"{opened.name} holds NaN or infinity; give the matrix that was factorized.")
    side = max(5.6, 2.2 + 0.14 * size) if size <= canvas.NAMED_ROWS else 5.6
    ax = canvas.axes(ax, side + 0.9, side)
    edges = (-0.5, size - 0.5, size - 0.5, -0.5)
    drawn = ax.imshow(image, extent=edges, interpolation="none", **_colour_scale(image))
    what = "entry" if size <= PIXELS else f"mean of a block about {size / PIXELS:,.0f} rows wide"
    ax.figure.colorbar(drawn, ax=ax, label=what, extend="both", shrink=0.8)
    if size <= canvas.NAMED_ROWS:
        names = [canvas.short_name(name) for name in row_names(f)[order]]
        canvas.name_ticks(ax.yaxis, names)
        canvas.name_ticks(ax.xaxis, names, rotation=0 if f.labels is None and size <= 24 else 90)
    else:
        for axis in ax.xaxis, ax.yaxis:
            axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
            axis.set_major_locator(MaxNLocator(5, integer=True))
    ax.spines[:].set_visible(True)
    ax.set_title(f"{title}, in the order of the hierarchy", fontsize=11)
    return ax


def _colour_scale(image: np.ndarray) -> dict[str, Any]:
    """Leave out the diagonal and a few outliers, beside which every other entry would be pale."""
    sizes = np.abs(image[~np.eye(len(image), dtype=bool)])
    nonzero = sizes[sizes > 1e-9 * np.abs(image).max()]
    limit = np.quantile(nonzero, 0.99) if len(nonzero) else np.abs(image).max() or 1
    if len(nonzero) and len(image) > canvas.NAMED_ROWS and np.median(sizes) < limit / 1000:
        linear_below = 10 ** (np.floor(np.log10(limit)) - 1)
        return {"cmap": "RdBu_r", "norm": SymLogNorm(linear_below, vmin=-limit, vmax=limit)}
    if 0 < image.min() < 0.99 * limit:
        return {"cmap": "Reds", "vmin": image.min(), "vmax": limit}
    return {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}


def scores(values: ArrayLike, ax: Axes | None = None) -> Axes:
    """Draw the highest of the rows' scores by name and, where there are more, all of them by rank.

    Parameters
    ----------
    values : (m,) array or Series
        From `distmmf.scores` or `distmmf.leverage_scores`.
    ax : matplotlib.axes.Axes, optional
    """
    if np.ndim(values) != 1 or not np.size(values):
        raise InputError(f"Give one score for each row, not an array of shape {np.shape(values)}.")
    ranked = pd.Series(values).sort_values(ascending=False, kind="stable")
    shown = ranked if len(ranked) <= canvas.NAMED_ROWS else ranked.iloc[:HIGHEST_SCORES]
    ax = canvas.axes(ax, 6.4 if shown is ranked else 9, canvas.height_for(len(shown)))
    ax.barh(np.arange(len(shown)), shown, color=BLUE)
    canvas.name_ticks(ax.yaxis, map(canvas.short_name, shown.index))
    ax.set(xlabel="score", ylim=(len(shown) - 0.4, -0.6))
    if shown is not ranked:
        ax.set_title(f"the {len(shown)} highest", fontsize=10)
        every = canvas.split_off(ax)
        every.semilogx(np.arange(1, len(ranked) + 1), ranked.to_numpy(), color=BLUE)
        every.axhline(ranked.median(), color=ORANGE, linestyle="--", label="median")
        every.set(xlabel="rank", ylabel="score", ylim=(0, None))
        every.set_title(f"all {len(ranked):,}", fontsize=10)
        every.legend(frameon=False)
    return ax
