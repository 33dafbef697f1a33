"""The matrix itself, in the order of the hierarchy."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import SymLogNorm
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from distmmf.answers.scoring import require_same_rows
from distmmf.errors import InputError
from distmmf.mmf.graph.export import row_names
from distmmf.mmf.graph.hierarchy import hierarchy
from distmmf.mmf.result.factorization import Factorization
from distmmf.plot import canvas, thumbnail
from distmmf.plot.categories import Categories, categories_of
from distmmf.sources import open_matrix
from distmmf.sources.symmetry import Symmetrize

PIXELS = 256
_MOST_BOUNDARIES = 64


def matrix(
    f: Factorization,
    source: Any = None,
    ax: Axes | None = None,
    *,
    color: Any = None,
    clusters: int | None = None,
    symmetrize: Symmetrize = False,
    **cluster: Any,
) -> Axes:
    """Draw the matrix with its rows and columns in the order of the hierarchy. A large one shows block means.

    Parameters
    ----------
    f : Factorization
    source : path, URL or array, optional
        The matrix that was factorized, which is read once. Without it, the approximation `QᵀHQ` is drawn.
    ax : matplotlib.axes.Axes, optional
    color : (m,) categories, optional
        What each row is known to be. It is shown in a band above the matrix.
    clusters : int, optional
        Order the rows by this many clusters, and outline those. By default the top groups are outlined.
    symmetrize, **cluster
        As for `distmmf.factorize`, with its `client`, `memory_limit` and `scratch`.
    """
    size, (order, edges) = f.shape[0], _order_and_edges(f, clusters)
    known = None if color is None else categories_of(color, size, f.labels)
    means = thumbnail.averaging(order, min(size, PIXELS))
    if source is None:
        image, title = thumbnail.approximation_means(f, means), "The approximation"
    else:
        require_same_rows(f, opened := open_matrix(source))
        image, title = thumbnail.source_means(opened, means, symmetrize, **cluster), "The matrix"
        if not np.isfinite(image).all():
            raise InputError(f"{opened.name} holds NaN or infinity; give the matrix that was factorized.")
    side = max(5.6, 2.2 + 0.14 * size) if size <= canvas.NAMED_ROWS else 5.6
    ax = canvas.axes(ax, side + 0.9, side + (0 if known is None else 1))
    extent = (-0.5, size - 0.5, size - 0.5, -0.5)
    drawn = ax.imshow(image, extent=extent, interpolation="none", **_colour_scale(image))
    what = "entry" if size <= PIXELS else f"mean of a block about {size / PIXELS:,.0f} rows wide"
    ax.figure.colorbar(drawn, ax=ax, label=what, shrink=0.8)
    _outline(ax, edges)
    _name_rows(ax, f, order)
    if known is not None:
        _draw_band(ax, known, order)
    ax.spines[:].set_visible(True)
    ax.set_title(f"{title}, in the order of the hierarchy", fontsize=11, pad=6 if known is None else 20)
    return ax


def _order_and_edges(f: Factorization, clusters: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The rows in order, and the places at which groups begin and end."""
    tree = hierarchy(f)
    if clusters is None:
        return tree.order, np.r_[np.flatnonzero(tree.parents[tree.order] < 0), f.shape[0]]
    numbers = np.asarray(tree.clusters(clusters))
    return tree.order[np.argsort(numbers[tree.order], kind="stable")], np.r_[0, np.bincount(numbers).cumsum()]


def _outline(ax: Axes, edges: np.ndarray) -> None:
    for group in np.argsort(-np.diff(edges), kind="stable")[:_MOST_BOUNDARIES]:
        start, stop = edges[group : group + 2] - 0.5
        ax.add_patch(
            Rectangle((start, start), stop - start, stop - start, fill=False, color=canvas.INK, linewidth=0.6)
        )


def _name_rows(ax: Axes, f: Factorization, order: np.ndarray) -> None:
    if len(order) <= canvas.NAMED_ROWS:
        names = [canvas.short_name(name) for name in row_names(f)[order]]
        canvas.name_ticks(ax.yaxis, names)
        canvas.name_ticks(ax.xaxis, names, rotation=0 if f.labels is None and len(order) <= 24 else 90)
        return
    for axis in ax.xaxis, ax.yaxis:
        axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axis.set_major_locator(MaxNLocator(5, integer=True))


def _draw_band(ax: Axes, known: Categories, order: np.ndarray) -> None:
    band = ax.inset_axes((0, 1.005, 1, 0.035))
    pixel_of_row = np.argsort(order) * min(len(order), 4 * PIXELS) // len(order)
    band.imshow(known.commonest(pixel_of_row)[None], aspect="auto", interpolation="none")
    band.set_axis_off()
    known.add_legend(ax.figure, loc="outside lower center", ncols=3)


def _colour_scale(image: np.ndarray) -> dict[str, Any]:
    """Cover every entry. Where a few would leave the others pale, the scale is logarithmic above those."""
    largest = np.abs(image).max() or 1.0
    scale: dict[str, Any] = {"cmap": "RdBu_r", "vmin": -largest, "vmax": largest}
    if 0 <= image.min() < image.max():
        scale = {"cmap": "Reds", "vmin": image.min(), "vmax": largest}
    sizes = np.abs(image[np.abs(image) > 1e-9 * largest])
    if len(sizes) and (usual := np.quantile(sizes, 0.8)) < largest / 10:
        linear_below = 10 ** np.floor(np.log10(max(usual, largest / 1000)))
        scale["norm"] = SymLogNorm(linear_below, vmin=scale.pop("vmin"), vmax=scale.pop("vmax"))
    return scale
