"""The graph as the paper draws it: rows against levels."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from distmmf.errors import InputError
from distmmf.mmf.graph.export import row_names
from distmmf.mmf.graph.hierarchy import Hierarchy, hierarchy
from distmmf.mmf.result.factorization import Factorization
from distmmf.plot import canvas
from distmmf.plot.canvas import BLUE, GREY, INK
from distmmf.plot.categories import categories_of
from distmmf.plot.groups import draw_boundaries, draw_groups, group_name


def graph(f: Factorization, last_level: int | None = None, *, color: Any = None) -> Figure:
    """Draw the graph: each row is a line that ends at the level that retires it, and each tuple is joined.

    A dot's size is its row's weight in the wavelet. Where the rows are too many to name, this picture shows as
    many levels as fit, beside a tree of the largest groups of rows.

    Parameters
    ----------
    f : Factorization
    last_level : int, optional
        The level at which the picture ends. By default the last.
    color : (m,) categories, optional
        What each row is known to be. It colours a row's name, or a group by most of its rows.
    """
    if last_level is not None and not 0 <= last_level < f.levels:
        raise InputError(f"There is no level {last_level}: this graph has {f.levels:,}, counted from 0.")
    tree, stop = hierarchy(f), f.levels if last_level is None else last_level + 1
    known = None if color is None else categories_of(color, f.shape[0], f.labels)
    if f.shape[0] <= canvas.NAMED_ROWS:
        ax = canvas.axes(None, max(6.4, 2.5 + 0.16 * stop), canvas.height_for(f.shape[0]))
        figure, levels, rows = ax.get_figure(root=True), range(stop), tree.order
        names = [canvas.short_name(name) for name in row_names(f)[rows]]
    else:
        levels, rows = _levels_that_fit(f, stop, tree)
        figure, (overview, ax) = plt.subplots(
            1,
            2,
            figsize=(12, canvas.height_for(canvas.NAMED_ROWS)),
            layout="constrained",
            gridspec_kw={"wspace": 0.08},
        )
        draw_groups(canvas.axes(overview), f, tree, known)
        earlier = f.tuples[levels.start :, 0]
        sizes = tree.sizes - np.bincount(tree.parents[earlier] + 1, tree.sizes[earlier], f.shape[0] + 1)[1:]
        names = [group_name(f, row, sizes[row]) for row in rows]
        ax.set_title(
            f"{len(levels)} of the {f.levels:,} levels\nrow (size of its group before them)", fontsize=10
        )
    assert isinstance(figure, Figure)
    draw_levels(canvas.axes(ax), f, levels, rows, np.full(len(levels), BLUE))
    canvas.name_ticks(ax.yaxis, names)
    draw_boundaries(ax, tree, rows)
    if known is not None:
        for name, colour in zip(ax.get_yticklabels(), known.colours[rows], strict=True):
            name.set_color(colour)
        known.add_legend(figure, loc="outside right upper")
    figure.suptitle(canvas.caption(f), fontsize=11)
    add_legend(figure, {"tuple": BLUE})
    return figure


def draw_levels(ax: Axes, f: Factorization, levels: range, rows: np.ndarray, colours: np.ndarray) -> None:
    """Draw some levels, each in its colour, with `rows` from top to bottom. A row of -1 leaves a gap."""
    left, right = levels.start - 0.6, levels.stop + 0.1
    present = np.flatnonzero(rows >= 0)
    heights = np.full(f.shape[0] + 1, np.nan)
    heights[rows[present]] = present
    retired = f.retirement_levels()[rows[present]]
    ax.hlines(present, left, np.where(retired < levels.stop, retired, right), GREY, linewidth=1, zorder=1)
    in_core = present[retired == f.levels]
    ax.scatter(np.full(len(in_core), right), in_core, 26, INK, marker="s", clip_on=False, zorder=3)

    scale = 1.0 if max(len(rows), len(levels)) <= 20 else 0.5
    members = heights[f.tuples[levels.start : levels.stop]]
    weights = np.abs(f.rotations[levels.start : levels.stop, 0])
    ax.vlines(
        levels, np.nanmin(members, axis=1), np.nanmax(members, axis=1), color=colours, linewidth=1.5, zorder=2
    )
    areas = scale * (24 + 90 * weights)
    ax.scatter(
        np.repeat(levels, f.order), members.ravel(), areas.ravel(), colours.repeat(f.order), lw=0, zorder=3
    )
    ax.scatter(levels, members[:, 0], scale * 210, facecolor="none", edgecolor=INK, linewidth=1.3, zorder=4)

    ax.set(xlim=(left, right + 0.2), ylim=(len(rows) - 0.3, -0.7), xlabel="level")
    ticks = MaxNLocator(12 if levels.stop < 100 else 4, integer=True).tick_values(left, right)
    ax.set_xticks([tick for tick in ticks if levels.start <= tick < levels.stop])
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    ax.spines["left"].set_visible(False)


def add_legend(figure: Figure, tuples: dict[str, str]) -> None:
    handles = [
        *(Line2D([], [], color=colour, marker="o", label=name) for name, colour in tuples.items()),
        Line2D([], [], color=INK, marker="o", markersize=11, fillstyle="none", linestyle="", label="wavelet"),
        Line2D([], [], color=INK, marker="s", markersize=5, linestyle="", label="core"),
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)


def _levels_that_fit(f: Factorization, stop: int, tree: Hierarchy) -> tuple[range, np.ndarray]:
    start, shown = stop, set[int]()
    while start > 0 and len(grown := shown | set(f.tuples[start - 1].tolist()) - {-1}) <= canvas.NAMED_ROWS:
        start, shown = start - 1, grown
    return range(start, stop), tree.order[np.isin(tree.order, list(shown))]
