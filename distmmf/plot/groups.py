"""A large graph in summary: a dendrogram of its largest groups of rows."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from distmmf.mmf.graph.export import row_names
from distmmf.mmf.graph.hierarchy import Hierarchy
from distmmf.mmf.result.factorization import Factorization
from distmmf.plot import canvas
from distmmf.plot.canvas import GREY, INK
from distmmf.plot.categories import Categories

GROUPS = 100


def group_name(f: Factorization, row: int, size: float) -> str:
    return f"{canvas.short_name(row_names(f)[row])} ({size:,.0f})"


def draw_groups(ax: Axes, f: Factorization, tree: Hierarchy, known: Categories | None) -> None:
    """One line for each group, until it joins a larger one, retires, or reaches the core."""
    sizes, joins, last_rows = _follow_groups(f, tree)
    groups, positions = np.argsort(-sizes, kind="stable")[:GROUPS], tree.positions
    groups = groups[np.argsort(positions[groups])]
    heights = np.full(f.shape[0], -1)
    heights[groups] = np.arange(len(groups))
    # A group that is too small to draw counts for the one that it joins.
    places_of_rows = heights.copy()
    for group in np.argsort(-sizes, kind="stable").tolist():
        if heights[group] < 0:
            places_of_rows[group] = places_of_rows[joins[group]] if joins[group] >= 0 else len(groups)
    sizes, joins, last_rows, places = sizes[groups], joins[groups], last_rows[groups], heights[groups]
    right, joined = max(f.core_size, 1) / 1.1, joins >= 0
    ends = np.r_[canvas.active_after(f), right][f.retirement_levels()[last_rows]]

    root_numbers = _root_numbers(tree, groups)
    palette = np.array(plt.color_sequences["tab10"])
    colours = palette[np.unique(root_numbers, return_inverse=True)[1] % len(palette)]
    if known is not None:
        colours = known.commonest(places_of_rows)[places]
    widths = 0.5 + 2.5 * np.sqrt(sizes / sizes.max())
    ax.hlines(places, f.shape[0], ends, color=colours, linewidth=widths)
    ax.vlines(
        ends[joined], places[joined], heights[joins[joined]], color=colours[joined], linewidth=widths[joined]
    )
    in_core = ends == right
    ax.scatter(ends[in_core], places[in_core], 14, INK, marker="s", zorder=3)
    canvas.count_active_rows(ax, min(f.shape[0], 2 * ends.max()), f.core_size)

    named: list[int] = []
    for place in sorted(places[~joined], key=lambda place: -sizes[place]):
        if all(abs(place - other) > 1 for other in named):
            named.append(place)
    ax.hlines(named, ends[named], right, GREY, ":", linewidth=1)
    canvas.name_ticks(ax.yaxis, [group_name(f, last_rows[at], sizes[at]) for at in named], places=named)
    ax.tick_params(axis="y", labelleft=False, labelright=True, labelsize=8)
    ax.set_ylim(len(groups), -1)
    draw_boundaries(ax, tree, groups)
    ax.spines["left"].set_visible(False)
    ax.set_title(
        f"the {len(groups)} largest groups, of {sizes.min():,} rows or more\nrow (size of its whole group)",
        fontsize=10,
    )


def draw_boundaries(ax: Axes, tree: Hierarchy, rows: np.ndarray) -> None:
    """Shade every other top group among the rows that are drawn, from top to bottom."""
    edges = np.r_[0, np.flatnonzero(np.diff(_root_numbers(tree, rows))) + 1, len(rows)] - 0.5
    for top, bottom in zip(edges[1::2], edges[2::2], strict=False):
        ax.axhspan(top, bottom, color=GREY, alpha=0.2, linewidth=0, zorder=0)


def _root_numbers(tree: Hierarchy, rows: np.ndarray) -> np.ndarray:
    return np.cumsum(tree.parents[tree.order] < 0)[tree.positions[rows]]


def _follow_groups(f: Factorization, tree: Hierarchy) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row begins a group. Its final size, the group that it joins (or -1), and the row whose level ends it.

    Of two groups that meet, the larger goes on, whichever row retires: handing a group from one row to the next
    is no branching.
    """
    size, parents = f.shape[0], tree.parents.tolist()
    group_of, sizes, joins, last_rows = list(range(size)), [1] * size, [-1] * size, list(range(size))
    for wavelet in f.tuples[:, 0].tolist():
        if (parent := parents[wavelet]) >= 0:
            smaller, larger = sorted((group_of[wavelet], group_of[parent]), key=sizes.__getitem__)
            sizes[larger] += sizes[smaller]
            joins[smaller] = group_of[parent] = larger
            last_rows[smaller], last_rows[larger] = wavelet, parent
    return np.array(sizes), np.array(joins), np.array(last_rows)
